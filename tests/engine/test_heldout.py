"""Held-out ridge fits against refitting in float64. The contract suite has what all measures share."""

from dataclasses import replace
from functools import partial

import jax
import numpy as np
import pytest
from data import close, ignore_huge_rows, normal, related, slow
from sklearn.linear_model import Ridge
from sklearn.model_selection import LeaveOneGroupOut, cross_val_predict

import jaxsim
from benchmarks import reference
from jaxsim import JaxsimWarning, heldout_r2, probe_accuracy
from jaxsim._engine import driver, heldout_plans

RNG = np.random.default_rng(0)
X = RNG.normal(size=(60, 8)) * 0.7 ** np.arange(8)
Y = np.tanh(X @ RNG.normal(size=(8, 6))) + 0.1 * RNG.normal(size=(60, 6))
UNEQUAL = np.minimum(RNG.geometric(0.15, 60), 14)
LABELS = np.array(["low", "middle", "high"])[np.digitize(Y[:, 0], [-0.5, 0.5])]


def test_the_values_of_scikit_learn():
    close(heldout_r2(X, Y, ridge=1e-3), 0.87150643)
    close(heldout_r2(X, Y, ridge=1e-3, groups=np.arange(60) // 5), 0.87361070)
    model = Ridge(1e-3 * np.sum(reference.center(X) ** 2))
    predicted = cross_val_predict(model, X, Y, groups=UNEQUAL, cv=LeaveOneGroupOut())
    expected = 1 - np.sum((Y - predicted) ** 2) / np.sum(reference.center(Y) ** 2)
    close(reference.heldout_r2(X, Y, 1e-3, UNEQUAL), expected, 1e-12, 1e-12)


@pytest.fixture
def only_plans(monkeypatch):
    """`only_plans(**fields)` makes the route run its first plan with these fields."""

    def choose(**fields):
        monkeypatch.setattr(
            driver, "make_plan", lambda problem, route: replace(heldout_plans.plans(problem)[0], **fields)
        )
        jax.clear_caches()

    yield choose
    jax.clear_caches()


@pytest.mark.slow
@pytest.mark.parametrize("fields", [{}, {"uses_form": True}, {"block_bins": 2}, {"keeps_fits": True}], ids=str)
@pytest.mark.parametrize("groups", [None, UNEQUAL], ids=["rows", "groups"])
def test_every_plan_with_more_and_fewer_samples_than_features(fields, groups, only_plans):
    only_plans(**fields)
    a, b = [X, np.hstack([X, 0.1 * normal(60, 90)])], [Y, Y[:, :2] ** 2]
    mask = np.arange(60) % 7 > 0
    kept = None if groups is None else groups[mask]
    for x in a:  # In one call, the narrow layer would be padded to the width of the other.
        expected = [[reference.heldout_r2(x[mask], y[mask], groups=kept) for y in b]]
        close(jaxsim.pairwise([x], b, measure="heldout_r2", groups=groups, mask=mask), expected, 5e-6)


@pytest.mark.slow
@pytest.mark.parametrize("uses_form", [False, True])
def test_a_mask_that_leaves_fewer_rows_than_features(uses_form, only_plans):
    """The fit is then nearly exact on the rows that it sees. A repeated row keeps the layer from spanning them all."""
    only_plans(uses_form=uses_form)
    x, y = related(400, (100, 5))
    repeated = np.concatenate([x[1:2], x[1:]])
    found = jaxsim.pairwise([x, repeated], [y], measure="heldout_r2", ridge=1e-5, mask=np.arange(400) < 50)
    close(found[0, 0], reference.heldout_r2(x[:50], y[:50], 1e-5), 5e-6)
    close(found[1, 0], reference.heldout_r2(repeated[:50], y[:50], 1e-5), 2e-3)


@pytest.mark.slow
@pytest.mark.parametrize("fields", [{}, {"uses_form": True}, {"block_bins": 2}], ids=str)
@pytest.mark.parametrize("groups", [None, np.arange(200) ** 2 // 900], ids=["rows", "groups"])
@ignore_huge_rows
def test_huge_rows_with_directions_of_their_own(fields, groups, only_plans):
    only_plans(**fields)
    x = normal(200, 50)
    y = x[:, :5] + 0.1 * normal(200, 5, seed=1)
    x[:, -2:] = 0
    x[[0, 150], [-1, -2]] = 3000, 500
    close(heldout_r2(x, y, groups=groups), reference.heldout_r2(x, y, groups=groups), 5e-6)
    if "uses_form" not in fields:  # That gives squared errors, so the planner never offers it to a probe.
        close(probe_accuracy(x, y[:, 0] > 1, groups=groups), reference.probe_accuracy(x, y[:, 0] > 1, groups=groups))


def test_a_penalty_that_rounding_would_decide_gives_nan():
    def with_exact_rows(count):
        """Each of the first rows has a feature to itself."""
        return np.hstack([X, np.eye(60, 36) * (np.arange(36) < count)[None]])

    close(heldout_r2(with_exact_rows(3), Y, ridge=1e-10), reference.heldout_r2(with_exact_rows(3), Y, 1e-10), 2e-6)
    assert np.isnan(heldout_r2(with_exact_rows(36), Y, ridge=1e-10))


@pytest.mark.slow
def test_tokens_are_left_out_by_sequence_unless_groups_say_otherwise():
    x, y = X.reshape(12, 5, 8), Y.reshape(12, 5, 6)
    mask = np.arange(5) < (np.arange(12) % 6)[:, None]
    sequences = np.nonzero(mask)[0]
    for groups, ids in ((None, sequences), (np.arange(12) // 2, sequences // 2)):
        found = heldout_r2(x, y, groups=groups, mask=mask, reduce="tokens")
        close(found, reference.heldout_r2(x[mask], y[mask], groups=ids), 2e-6)
    bound = jaxsim.paired([x], [y], measure=partial(heldout_r2, ridge="auto"), mask=mask, reduce="tokens")
    close(bound[0], reference.heldout_r2(x[mask], y[mask], groups=sequences), 2e-6)
    one_sequence = np.zeros((12, 5), bool)
    one_sequence[3] = True
    assert np.isnan(heldout_r2(x, y, mask=one_sequence, reduce="tokens"))
    with pytest.raises(ValueError, match="one sequence at a time, but there is only one"):
        heldout_r2(X[None], Y[None], reduce="tokens")


@pytest.mark.slow
@pytest.mark.parametrize("wrapped", [lambda x, y: heldout_r2(x, y), jax.jit(heldout_r2)], ids=["lambda", "jit"])
def test_a_wrapped_fit_warns_where_it_would_split_a_sequence(wrapped):
    x, y = X.reshape(12, 5, 8), Y.reshape(12, 5, 6)
    for _ in range(2):  # The second call finds the program already traced.
        with pytest.warns(JaxsimWarning, match="one row at a time.*same sequence"):
            jaxsim.paired([x], [y], measure=wrapped, reduce="tokens")


@pytest.mark.slow
def test_a_wrapped_fit_does_not_silently_split_the_groups_of_a_statistic():
    test = partial(jaxsim.stats.permutation_test, X, Y, groups=np.arange(60) // 5, key=jax.random.key(0))
    with pytest.warns(JaxsimWarning, match="one row at a time.*same group"):
        test(measure=lambda x, y: heldout_r2(x, y), permutations=20)
    with pytest.warns(JaxsimWarning, match="groups goes to your measure"), pytest.raises(TypeError, match="traced"):
        test(measure=jax.jit(heldout_r2), permutations=20)


@pytest.mark.slow
def test_a_wrapped_fit_that_splits_no_group_is_not_warned_of():
    x, y = X.reshape(12, 5, 8), Y.reshape(12, 5, 6)
    sequences = np.arange(60) // 5
    grouped = jaxsim.paired([x], [y], measure=lambda x, y: heldout_r2(x, y, groups=sequences), reduce="tokens")
    close(grouped[0], reference.heldout_r2(X, Y, groups=sequences), 2e-6)
    close(jaxsim.paired([X], [Y], measure=lambda x, y: heldout_r2(x, y))[0], reference.heldout_r2(X, Y), 2e-6)


@pytest.mark.slow
def test_chosen_pairs_of_unequal_widths():
    layers = related(40, (4, 900, 6, 900))
    expected = list(map(reference.heldout_r2, layers[:-1], layers[1:]))
    close(jaxsim.adjacent(layers, measure="heldout_r2"), expected, 2e-6)


@pytest.mark.parametrize("ridge", [0, -1, "best", np.inf, None])
def test_a_wrong_penalty_is_refused(ridge):
    with pytest.raises(ValueError, match="ridge must be 'auto' or a positive number"):
        heldout_r2(X, Y, ridge=ridge)


@pytest.mark.parametrize("options", [{"groups": UNEQUAL}, slow({"ridge": 0.1})], ids=["groups", "ridge"])
def test_probe_accuracy(options):
    layers = {"all": X, "wide": np.hstack([X, 0.1 * normal(60, 90)]), "dead": X * 0}
    found = probe_accuracy(layers, LABELS, **options)
    assert found.names == tuple(layers) and found.measure == "probe_accuracy"
    expected = [reference.probe_accuracy(layers[name], LABELS, **options) for name in ("all", "wide")]
    close(found, [*expected, np.nan], nan=True)


@pytest.mark.slow
def test_probes_of_images_and_tokens():
    images, labels = X.reshape(15, 2, 2, 8).transpose(0, 3, 1, 2), LABELS.reshape(15, 2, 2)
    found = probe_accuracy(images, labels, reduce="tokens", feature_axis=1)
    close(found, reference.probe_accuracy(X, LABELS, groups=np.arange(60) // 4))
    found = probe_accuracy(images, labels[:, 0, 0], reduce="mean", feature_axis=1, mask=np.arange(15) > 0)
    close(found, reference.probe_accuracy(images.mean(axis=(2, 3))[1:], labels[1:, 0, 0]))


@pytest.mark.slow
def test_traced_labels():
    codes = np.unique(LABELS, return_inverse=True)[1]
    f = jax.jit(lambda labels: probe_accuracy(X, labels, num_classes=3))
    close(f(codes), reference.probe_accuracy(X, LABELS))
    assert np.isnan(f(codes + 1))
    rows = jax.NamedSharding(jax.make_mesh((jax.device_count(),), ("data",)), jax.P("data"))
    close(f(jax.device_put(codes, rows)), reference.probe_accuracy(X, LABELS))


@pytest.mark.slow
@pytest.mark.parametrize("width, options", [(8, {"ridge": 1e-2}), (8, {"groups": UNEQUAL}), (100, {})])
def test_a_ridge_map_is_scikit_learns(width, options):
    x, y = np.hstack([X, 0.1 * normal(60, 92)])[:, :width] * 30 + 7, Y - 4
    ridges = [options["ridge"]] if "ridge" in options else 10.0 ** np.arange(-6, 1)
    ridge = max(ridges, key=lambda ridge: reference.heldout_r2(x, y, ridge, options.get("groups")))
    new = 30 * normal(5, width)
    expected = Ridge(ridge * np.sum(reference.center(x) ** 2)).fit(x, y).predict(np.float64(new))
    close(jaxsim.fit_map(x, y, kind="ridge", **options)(new), expected, 5e-5)
