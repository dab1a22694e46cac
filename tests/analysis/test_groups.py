"""`groups=` in the statistics, the way to it from a loader, and `stats.difference`."""

import jax
import numpy as np
import pandas as pd
import pytest
from data import close, normal, related, slow

import jaxsim
from benchmarks import calibration, reference
from jaxsim import JaxsimWarning, capture, stats
from jaxsim._engine import Shuffles
from jaxsim._inputs.groups import Groups

KEY = jax.random.key(0)
MASK = np.arange(4) < (np.arange(20) % 4 + 1)[:, None]
TOKENS = [z.reshape(20, 4, -1) for z in related(80, (5, 6))]
IDS = np.nonzero(MASK)[0]
# The rows of the groups are interleaved, and each group keeps its own order.
MIXED = np.argsort(np.nonzero(MASK)[1], kind="stable")
X, Y = (z[MASK][MIXED] for z in TOKENS)
GROUPS = np.array([f"text {i:02}" for i in IDS[MIXED]])


def orders(codes, mask, count=19):
    shuffles = Shuffles(jax.random.split(KEY, count), len(mask), Groups(np.int32(codes), codes.max() + 1))
    return np.asarray(jax.jit(jax.vmap(shuffles.order, (0, None)))(np.arange(1, count + 1), mask.ravel()))


def test_whole_groups_change_places_with_groups_of_their_size():
    codes, mask = IDS[MIXED], np.arange(50) != 49
    sizes = np.bincount(codes[mask])
    found = orders(codes, mask)
    assert (np.sort(found) == np.arange(50)[None]).all() and (found[:, 49] == 49).all()
    assert (found != np.arange(50)[None]).mean() > 0.7
    for order in found:
        for group in range(20):
            rows = order[(codes == group) & mask]
            assert len(set(codes[rows])) == 1 and sizes[codes[rows[0]]] == sizes[group] and (np.diff(rows) > 0).all()


def test_grouped_tokens_keep_their_positions():
    mask = np.arange(4) < np.tile([1, 3, 2, 2], 5)[:, None]  # Every group has four tokens, in one of two patterns.
    found = orders(np.arange(80) // 8, mask)
    assert (found % 4 == np.arange(80)[None] % 4).all() and (found != np.arange(80)[None]).any()


@pytest.mark.parametrize("name", ["cka", slow("heldout_r2")])
def test_the_null_is_that_of_recomputing_each_permutation(name):
    options = {"groups": GROUPS} if name == "heldout_r2" else {}
    null = [getattr(reference, name)(X, Y[order], **options) for order in orders(IDS[MIXED], np.ones(50, bool))]
    test = stats.pairwise_permutation_test([X], [Y], key=KEY, groups=GROUPS, permutations=19, measure=name)
    close([test.null_mean[0, 0], test.null_std[0, 0]], [np.mean(null), np.std(null)], 2e-6)


@pytest.mark.slow
@pytest.mark.parametrize(
    "statistic",
    [
        stats.interval,
        stats.influence,
        lambda x, y, **options: stats.pairwise_standard_error([x], [y], key=KEY, **options),
        lambda x, y, **options: stats.difference(x, x[..., :2], y, key=KEY, measure="heldout_r2", **options),
    ],
    ids=["interval", "influence", "standard error", "difference"],
)
def test_groups_give_what_padded_sequences_give(statistic):
    close(statistic(X, Y, groups=GROUPS), np.asarray(statistic(*TOKENS, mask=MASK, reduce="tokens")), 5e-6)


def test_a_difference_is_paired(tmp_path):
    x, y = related(200, (6, 5))
    rival = x + 0.2 * normal(200, 6, seed=5)
    found = stats.difference(x, rival, y, key=KEY)
    close(found.value, reference.cka(x, y) - reference.cka(rival, y))
    close(found.high - found.value, 2.10 * found.standard_error, 0, 5e-3)
    close(found.low + found.high, 2 * found.value)
    assert 0 < found.standard_error < stats.pairwise_standard_error([x], [y], key=KEY)[0, 0] / 3
    jaxsim.io.save_result(tmp_path / "difference.json", found)
    assert jaxsim.io.load_result(tmp_path / "difference.json") == found
    assert stats.difference(x, x, y, key=KEY) == (0, 0, 0, 0)
    with pytest.raises(ValueError, match=r"x2 has shape \(9, 6\)"):
        stats.difference(x, x[:9], y, key=KEY)


@pytest.mark.slow
def test_calibration_on_groups_of_unequal_sizes():
    assert abs(calibration.false_positives("unequal groups", 400) - 0.05) < 3 * np.sqrt(0.05 * 0.95 / 400)
    assert 0.9 <= calibration.difference_coverage("nbs", 200, design="unequal groups") < 1


def loader(seed):
    """Batches of padded sequences, whose tokens share a topic on each side. The two sides are unrelated."""
    rng = np.random.default_rng(seed)
    for length in (6, 8, 8):
        x, y = (rng.normal(size=(16, 1, 8)) + 0.5 * rng.normal(size=(16, length, 8)) for _ in "xy")
        yield dict(x=x, y=y, mask=np.arange(length) < rng.integers(4, length + 1, (16, 1)))


def test_from_a_loader_to_a_test(tmp_path):
    readers = (lambda batch: batch["x"]), (lambda batch: batch["y"])
    x, y, groups = capture.collect(loader(0), *readers, keep=lambda b: b["mask"], with_groups=True, directory=tmp_path)
    lengths = np.concatenate([batch["mask"].sum(axis=1) for batch in loader(0)])
    assert np.array_equal(groups, np.repeat(np.arange(48), lengths))
    assert np.array_equal(jaxsim.io.load(tmp_path / "2")["values"], groups)
    assert stats.permutation_test(x, y, key=KEY, groups=groups).p_value > 0.05
    with pytest.warns(JaxsimWarning, match="In x and y, neighbouring rows resemble each other"):
        assert stats.permutation_test(x, y, key=KEY).p_value < 0.01
    stats.permutation_test(x, normal(*y.shape), key=KEY)  # One side of independent rows keeps the test exact.


def test_without_keep_each_sample_is_a_group():
    _, groups = capture.collect([np.ones((3, 2)), np.ones((2, 2))], lambda batch: batch, with_groups=True)
    assert groups.tolist() == [0, 1, 2, 3, 4]


@pytest.mark.parametrize(
    "groups, message",
    [
        (IDS[:9], r"groups has shape \(9,\), but x needs one id a sample"),
        (np.zeros(50, int), "at least two ids, but every counted sample has 0"),
        (np.where(IDS == 3, np.nan, IDS), "groups has a missing value"),
        (pd.Series([None, *GROUPS[1:]]), "groups has a missing value"),
    ],
)
def test_wrong_groups_are_refused(groups, message):
    with pytest.raises(ValueError, match=message):
        stats.interval(X, Y, groups=groups)


def test_groups_that_cannot_be_traced_shuffled_or_padded():
    with pytest.raises(TypeError, match="groups .* cannot be traced"):
        jax.eval_shape(lambda groups: stats.influence(X, Y, groups=groups), IDS)
    with pytest.warns(JaxsimWarning, match="these 7 are of 7 kinds, which leaves 49 of 49 rows"):
        jax.eval_shape(lambda: stats.permutation_test(X[:49], Y[:49], key=KEY, groups=np.int32(np.arange(49) ** 0.5)))
    x = np.broadcast_to(np.float32(1), (200_000, 8))
    with pytest.raises(ValueError, match="Padding 100,000 groups to the 100,001 rows of the largest"):
        stats.influence(x, x, groups=np.minimum(np.arange(200_000), 99_999))


@pytest.mark.slow
def test_a_function_with_an_argument_of_that_name_still_gets_it():
    def of_first_columns(x, y, groups):
        return jaxsim.cka(x[:, :groups], y)

    with pytest.warns(JaxsimWarning, match="groups goes to your measure"):
        test = stats.permutation_test(X, Y, key=KEY, measure=of_first_columns, groups=2, permutations=19)
    close(test.value, reference.cka(X[:, :2], Y))


@pytest.mark.slow
def test_the_warning_reads_pooled_stacked_and_sharded_layers():
    # The noise keeps the neighbours from being copies, which have a warning of their own.
    x, y = (normal(16, 3, 40, seed=seed).repeat(4, axis=0) + normal(64, 3, 40, seed=seed + 2) / 10 for seed in (0, 1))
    rows = jax.NamedSharding(jax.make_mesh((jax.device_count(),), ("data",)), jax.P("data"))
    with pytest.warns(JaxsimWarning, match="neighbouring rows resemble each other"):
        stats.interval(*jax.device_put((x, y), rows), reduce="mean", mask=np.tile([1, 1, 0], (64, 1)))
    with pytest.warns(JaxsimWarning, match="In layer '1' of a and layer '1' of b, neighbouring rows"):
        jaxsim.pairwise(x, y, measure="heldout_r2", layer_axis=1)


@pytest.mark.slow
def test_ids_keep_their_own_order_whatever_their_type():
    expected = np.asarray(stats.influence(X, Y, groups=IDS))
    for ids in (IDS.astype(object), pd.MultiIndex.from_arrays([IDS // 12, IDS % 12]), pd.to_datetime(IDS)):
        close(stats.influence(X, Y, groups=ids), expected, 0, 0)
    assert stats.influence(X, Y, groups=[*IDS[:-1], None], mask=np.arange(50) < 49).shape == (20,)


def test_one_group_that_holds_most_rows_warns_of_little_power():
    with pytest.warns(JaxsimWarning, match="leaves 40 of 50 rows in their places"):
        jax.eval_shape(lambda: stats.permutation_test(X, Y, key=KEY, groups=np.minimum(np.arange(50), 10)))
