import jax
import numpy as np
import pytest
from data import close, ignore_ties, normal, related

import jaxsim
from benchmarks import reference

LABELS = np.arange(60) ** 2 % 7
Z = normal(60, 6) + normal(7, 6, seed=1)[LABELS] + 1
KS = (1, 4, 16)


def measures(z, labels, **options):
    labelled = [f(z, labels, **options) for f in (jaxsim.fisher_ratio, jaxsim.cosine_separation)]
    return np.array([*labelled, *jaxsim.label_entropy(z, labels, k=KS, **options)])


def expected(z, labels):
    entropies = [reference.label_entropies(z, labels, k).mean() for k in KS]
    return [reference.fisher_ratio(z, labels), reference.cosine_separation(z, labels), *entropies]


@pytest.mark.parametrize("labels", [LABELS, LABELS * 1000 - 5, LABELS.astype(str), LABELS > 1])
def test_values(labels):
    for scale in (1, 1e-25, 1e25):
        close(measures(Z * scale, labels), expected(Z, labels))


@pytest.mark.slow
def test_mask_and_traced_labels():
    mask = np.arange(60) % 5 > 0
    z, labels = np.where(mask[:, None], Z, np.nan), np.where(mask, LABELS, -100)
    close(measures(z, labels, mask=mask), expected(Z[mask], LABELS[mask]))
    traced = jax.jit(lambda labels: jaxsim.label_entropy(z, labels, k=4, per_sample=True, num_classes=9, mask=mask))
    close(traced(labels)[mask], reference.label_entropies(Z[mask], LABELS[mask], 4))
    assert np.isnan(traced(labels)[~mask]).all()
    assert np.isnan(traced(labels * 0)).all() and np.isnan(traced(labels + 8)).all()


def test_token_labels():
    tokens, labels = Z.reshape(12, 5, 6), LABELS.reshape(12, 5)
    close(jaxsim.fisher_ratio(tokens, labels, reduce="tokens"), reference.fisher_ratio(Z, LABELS))
    close(jaxsim.fisher_ratio(tokens, labels[:, 1], reduce="tokens"), reference.fisher_ratio(Z, labels[:, 1].repeat(5)))


@ignore_ties
def test_ties_zero_rows_and_nearly_parallel_rows():
    for z in (np.eye(6, dtype=np.float32)[np.arange(60) % 6], Z * (np.arange(60) % 9 > 0)[:, None], Z + 3000):
        close(measures(z, LABELS), expected(z, LABELS), rtol=2e-5)


@pytest.mark.slow
def test_undefined_and_collapsed_layers():
    assert np.isnan(measures(np.ones_like(Z), LABELS)).all()
    assert np.isnan(measures(np.where(np.eye(60, 6), np.nan, Z), LABELS)).all()
    signs = np.arange(60) % 2
    for z, labels in ((Z[LABELS], LABELS), (np.float32(signs), signs)):  # The second has no rounding error at all.
        value, gradient = jax.value_and_grad(jaxsim.fisher_ratio)(z, labels)
        assert 1e10 < value < np.inf and np.isfinite(gradient).all()
    assert np.isnan(jaxsim.label_order(Z, LABELS, k=(1, 4, 59, 60, 10**9))).tolist() == [True, False, False, True, True]


@pytest.mark.slow
def test_the_chance_level():
    chance = jaxsim.profile([normal(200, 3)], np.arange(200) % 2).label_entropy_chance
    close(chance, [0.7844, 0.9062, 0.9570, 0.9807, 0.9923], atol=6e-5)


@pytest.mark.slow
def test_order_is_zero_on_average_over_real_shuffles():
    rng = np.random.default_rng(0)
    shuffles = np.stack([rng.permutation(LABELS) for _ in range(2000)])
    orders = jax.vmap(lambda labels: jaxsim.label_order(Z, labels, k=(3, 16, 55), num_classes=7))(shuffles)
    assert np.all(np.abs(orders.mean(axis=0)) < 4 * orders.std(axis=0) / np.sqrt(2000))


@pytest.mark.slow
def test_the_search_runs_in_blocks():
    z, labels = normal(2500, 8), np.arange(2500) % 3
    close(jaxsim.label_entropy(z, labels, k=5, per_sample=True), reference.label_entropies(z, labels, 5))
    large = jax.jit(lambda z, labels: jaxsim.label_order(z, labels, k=(4, 64), num_classes=10))
    compiled = large.lower(jax.ShapeDtypeStruct((50_000, 768), np.float32), np.zeros(50_000, np.int32)).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 2**30


def test_profile():
    layers = [np.ones((60, 3)), Z, *related(60, (9, 80))]
    result = jaxsim.profile(layers, LABELS, k=KS)
    found = np.column_stack([result.fisher_ratio, result.cosine_separation, result.label_entropy])
    close(found, [[np.nan] * 5, *(expected(z, LABELS) for z in layers[1:])], nan=True)
    close(result.participation_ratio, [np.nan, *map(reference.participation_ratio, layers[1:])], nan=True)
    for values, f in ((result.adjacent_cka, reference.cka), (result.adjacent_nbs, reference.nbs)):
        close(values, [np.nan, f(*layers[1:3]), f(*layers[2:])], nan=True)
    assert result.to_pandas().loc["2", "label_order(4)"] == result.label_order[2, 1]
    assert len(repr(result).splitlines()) == 5


@pytest.mark.parametrize(
    "labels, options, message",
    [
        (LABELS[:9], {}, r"labels has shape \(9,\)"),
        (LABELS * 0, {}, "at least two classes"),
        (LABELS, dict(mask=LABELS == 1), "at least two classes"),
        (LABELS * 0.5, {}, "integers, booleans or strings"),
        (LABELS, dict(num_classes=2), "holds 4 classes"),
        *((LABELS, dict(k=k), "k must be a positive integer") for k in (0, 2.5, True, (), (4, -1))),
    ],
)
def test_errors(labels, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        jaxsim.label_entropy(Z, labels, **options)


@pytest.mark.parametrize("missing", [None, np.nan])
def test_a_missing_label_is_no_class(missing):
    z, labels = np.array([0.0, 2.0, 4.0, 6.0, 9.0]), np.array(["a", "a", "None", "None", missing], object)
    with pytest.raises(ValueError, match="missing value"):
        jaxsim.fisher_ratio(z, labels)
    close(jaxsim.fisher_ratio(z, labels, mask=np.arange(5) < 4), 8)


def test_classes_of_one_sample_have_no_fisher_ratio():
    assert np.isnan(jaxsim.fisher_ratio(Z, np.arange(len(Z))))
