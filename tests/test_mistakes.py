"""Inputs on which a plausible number would be wrong: each gives the right one, or a warning that names the cause."""

import re
import warnings
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from data import close, compilations, hard_layers, normal, related, shapes, slow
from scipy.spatial.distance import pdist, squareform

import jaxsim
from benchmarks import reference
from jaxsim import JaxsimWarning, gram, objectives, stats, streaming

KEY = jax.random.key(0)
X, Y = related(30, (5, 6))


@pytest.mark.parametrize("name", ["cca", slow("pwcca"), slow("linear_r2")])
@pytest.mark.parametrize(
    "n, classes", [(4000, 2), slow(4000, 300), pytest.param(300_000, 10, marks=[pytest.mark.slow, pytest.mark.large])]
)
def test_one_hot_labels_have_a_null_direction(name, n, classes):
    x = np.eye(classes, dtype=np.float32)[np.arange(n) % classes]
    y = np.hstack([x[:, : classes // 2] + normal(n, classes // 2, seed=1) / 3, normal(n, classes + 6)])
    close(getattr(jaxsim, name)(x, y), getattr(reference, name)(x, y), 2e-5 if name == "pwcca" else 2e-6)


def in_two_units(n=500):
    """Tiny columns that drive y, beside larger ones of noise and a constant; and the same columns in one unit."""
    plain = np.hstack([normal(n, 20), normal(n, 12, seed=1), np.full((n, 1), 0.1, np.float32)])
    y = plain[:, :20] @ normal(20, 8, seed=2) + normal(n, 8, seed=3)
    return plain * np.float32([[1e-13] * 20 + [1e-5] * 13]), plain, y


@pytest.mark.parametrize("name, options", [("cca", {}), slow("linear_r2", {}), slow("ridge_cca", {"ridge": 0})])
def test_whitening_ignores_the_units_of_columns(name, options):
    x, plain, y = in_two_units()
    expected = getattr(reference, name)(plain, y, **options)
    close(getattr(jaxsim, name)(x, y, **options), expected, 2e-6)
    state = streaming.accumulate(dict(a=[x[at::2]], b=[y[at::2]]) for at in (0, 1))
    close(streaming.compute(state, measure=name, **options)[0, 0], expected, 2e-6)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["cca", "linear_r2"])
def test_a_loss_ignores_them_too(name):
    x, plain, y = in_two_units()
    step = jax.jit(jax.value_and_grad(lambda x: objectives.alignment_loss([x], [y], measure=name)))
    (value, gradient), (_, expected) = step(x), step(plain)
    close(1 - value, getattr(reference, name)(plain, y), 2e-6)
    close(gradient * x, np.asarray(expected * plain), 1e-7)
    state = objectives.running_init([x], [y], measure=name, decay=0.5)
    for half in (np.s_[:250], np.s_[250:]):
        value, state = objectives.running_loss(state, [x[half]], [y[half]])
    close(1 - value, getattr(reference, name)(plain, y), 2e-6)


@pytest.mark.slow
def test_a_wide_layer_in_the_set_does_not_change_that():
    x, plain, y = in_two_units(45)
    with pytest.warns(JaxsimWarning, match="too wide"):
        found = jaxsim.pairwise([x, normal(45, 46)], [y], measure="cca")
    close(found[0, 0], reference.cca(plain, y), 2e-6)


def test_pwcca_warns_where_two_layers_must_share_directions():
    with pytest.warns(JaxsimWarning, match="x and y are together 70 wide, too wide for 64 samples"):
        jax.eval_shape(jaxsim.pwcca, *shapes(64, (40, 30)))
    jax.eval_shape(jaxsim.pwcca, *shapes(64, (40, 24)))


@pytest.mark.slow
def test_svcca_keeps_directions_that_tie():
    x = hard_layers(400)["one-hot"]
    y = x + normal(400, 8)
    close(jaxsim.svcca(x, y, variance=0.5), reference.svcca(x, y, 0.5), 2e-6)


@pytest.mark.slow
def test_a_stream_warns_of_directions_that_it_cannot_resolve():
    noise = normal(1000, 64)
    x = normal(8, 64, seed=1)[np.arange(1000) % 8] + np.float32(1e-3) * noise
    state = streaming.accumulate([dict(a={"collapsed": x}, b=[noise])])
    with pytest.warns(JaxsimWarning, match="resolve only 7 directions of layer 'collapsed' of a.*linear_r2 is wrong"):
        streaming.compute(state, measure="linear_r2")
    close(jaxsim.linear_r2(x, noise), reference.linear_r2(x, noise), 2e-5)
    streaming.compute(streaming.accumulate([dict(a=[noise], b=[x])]), measure="linear_r2")


@pytest.mark.slow
@pytest.mark.parametrize("classes", [30, 100])
def test_a_stream_of_one_hot_labels(classes):
    x = np.eye(classes, dtype=np.float32)[np.arange(4000) % classes]
    y = np.hstack([x + normal(4000, classes) / 4, normal(4000, 5, seed=1)])
    found = streaming.compute(streaming.accumulate([dict(a=[x], b=[y])]), measure="cca")
    close(found[0, 0], reference.cca(x, y), 5e-6)


@pytest.mark.slow
def test_a_stream_keeps_many_small_directions():
    y = normal(500, 10)
    x = normal(500, 1, seed=1) + np.float32(5e-3) * y
    found = streaming.compute(streaming.accumulate([dict(a=[x], b=[y])]), measure="cca")
    close(found[0, 0], reference.cca(x, y), 1e-2)


@pytest.mark.slow
def test_whole_numbers_that_are_nearly_parallel_keep_their_ties():
    x = 30 + np.random.default_rng(0).integers(0, 2, (40, 6), np.int8)
    close(jaxsim.rsa(x, x[:, ::-1], distance="cosine"), 1)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["distance_correlation", "mutual_knn"])
def test_nearly_equal_rows_in_one_entry_of_a_vmap(name):
    x = np.stack([hard_layers(100)["clustered"], normal(100, 8)])
    y = x + np.float32(1e-3) * normal(2, 100, 8, seed=1)
    close(jax.vmap(getattr(jaxsim, name))(x, y), list(map(getattr(reference, name), x, y)), 2e-6)


def test_ties_among_neighbours_draw_a_warning():
    x = hard_layers(200)["few-valued"]
    with pytest.warns(JaxsimWarning, match="In y, 100% of the samples .* mutual_knn depends on the order"):
        jaxsim.mutual_knn(normal(200, 8), x)
    with pytest.warns(JaxsimWarning, match="In z, 100% of the samples .* label entropy depends on the order"):
        jaxsim.label_order(x, np.arange(200) // 100)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["mutual_knn", "cknna"])
def test_memory_grows_in_proportion_to_k(name):
    x, y = related(300, (8, 8))
    close(getattr(jaxsim, name)(x, y, k=250), getattr(reference, name)(x, y, k=250), 2e-6)
    f = jax.jit(lambda a, b: jaxsim.pairwise([a], [b], measure=name, k=500, memory_limit=2**30))
    assert f.lower(*shapes(10_000, (768, 768))).compile().memory_analysis().temp_size_in_bytes < 2**30


@pytest.mark.parametrize("n, options", [(5, {}), slow(22, {"measure": "mutual_knn"})])
def test_halves_that_always_score_1_give_no_standard_error(n, options):
    with pytest.warns(JaxsimWarning, match=f"{n} samples are too few"):
        assert np.isnan(stats.pairwise_standard_error([X[:n]], [Y[:n]], key=KEY, **options)).all()


def test_one_index_in_two_orders():
    x, y = pd.DataFrame(X), pd.DataFrame(Y)
    backwards = y.iloc[::-1]
    with pytest.raises(ValueError, match="x and y have the same index in different orders"):
        jaxsim.cka(x, backwards)
    with pytest.raises(ValueError, match="layer 'u' of a and layer '0' of b have"):
        streaming.init({"u": x}, [backwards])
    with pytest.raises(ValueError, match="z and labels have"):
        jaxsim.fisher_ratio(x, backwards[0] > 0)
    with pytest.raises(ValueError, match="x and mask have"):
        jaxsim.cka(x, y, mask=backwards[0] > 0)
    close(jaxsim.cka(x, y.set_index(y.index + 100)), reference.cka(X, Y))
    close(jaxsim.cka(x, y.set_index(pd.MultiIndex.from_product([range(5), range(6)]))), reference.cka(X, Y))


@pytest.mark.parametrize(
    "names",
    [
        ("epoch0.25", "epoch0.5", "epoch0.75"),
        ("p0.05", "p0.1", "p2", "p10"),
        ("layer1.2", "layer1.10", "layer1.11", "layer2.0"),
        ("h.2", "h.10"),
    ],
)
def test_numbers_in_sorted_names(names):
    result = jax.eval_shape(jaxsim.adjacent, dict.fromkeys(sorted(names), X))
    assert result.names == names[1:]


def test_numbers_that_can_be_read_both_ways_are_a_guess():
    with pytest.warns(JaxsimWarning, match="true order is unknown. Using: layer3.5, layer3.15"):
        jax.eval_shape(jaxsim.adjacent, dict.fromkeys(["layer3.15", "layer3.5"], X))


def test_a_function_is_read_as_it_is_now():
    settings = {"power": 1, "weights": np.ones(5, np.float32)}

    def f(x, y):
        weighted = jax.jit(lambda x: x @ settings["weights"])(x)
        return jnp.abs(weighted - y[:, 0]).mean() ** settings["power"]

    for power, weight in ((1, 1), (2, 1), (2, 3)):
        settings["power"] = power
        settings["weights"][:] = weight
        close(jaxsim.pairwise([X], [Y], measure=f)[0, 0], np.abs(weight * X.sum(axis=1) - Y[:, 0]).mean() ** power)
    with compilations() as compiled:
        jaxsim.pairwise([X], [Y], measure=f)
    assert not compiled


def test_a_wrapped_distance_is_tested_as_a_distance():
    test = partial(stats.permutation_test, X, Y, key=KEY, permutations=49)
    close(test(measure=partial(jaxsim.shape_distance, method="svd")).p_value, 0.02)
    with pytest.warns(JaxsimWarning, match="If it is a distance, test its negative"):
        stats.permutation_test(X, X + 0.1, key=KEY, measure=lambda x, y: jnp.mean((x - y) ** 2))


def test_the_second_derivative_of_the_roots_of_kernels():
    k, l = (np.float32(reference.gram(z)) for z in (X, Y))
    with pytest.raises(NotImplementedError, match="sqrt_cka has first derivatives only"):
        jax.eval_shape(jax.grad(jax.grad(lambda t: gram.sqrt_cka(k + t * l, l))), 0.1)
    with pytest.warns(JaxsimWarning, match="envelope's sqrt_cka has first derivatives only"):
        jax.eval_shape(jax.grad(jax.grad(lambda t: gram.envelope(k + t * l, l).nbs)), 0.1)


@pytest.mark.parametrize("compare", ["spearman", "pearson", "cosine"])
def test_distance_matrices(compare):
    k, l = (squareform(pdist(z)) for z in (X, Y))
    with pytest.warns(JaxsimWarning, match="x is a symmetric 30 x 30 matrix.*jaxsim.gram.rsa"):
        jax.eval_shape(lambda: jaxsim.rsa(k, l))
    expected = reference.rsa(X, Y, "euclidean", compare)
    found = gram.rsa(np.stack([k, -k, k * np.nan]), l, compare=compare)
    close(found, [expected, -expected, np.nan], nan=True)


def test_many_batch_lengths_draw_a_warning_with_the_remedy():
    def pool(n):
        return jax.eval_shape(jaxsim.pool, jax.ShapeDtypeStruct((n, 1237), np.float32))

    for n in range(2, 51):
        pool(n)
    with pytest.warns(JaxsimWarning, match="50 different batch shapes.*mask=.*clear_caches"):
        pool(51)


def test_a_sparse_matrix_is_refused_with_the_remedy():
    with pytest.raises(TypeError, match=r"layer '0' of a is a sparse matrix. Pass its toarray\(\)"):
        jaxsim.pairwise([scipy.sparse.csr_array(X)])


def test_the_size_that_a_loss_names_is_enough_for_its_gradient():
    def gradient(limit):
        loss = partial(objectives.redundancy_loss, measure="nbs", memory_limit=limit)
        return jax.eval_shape(jax.grad(loss), shapes(1024, [96] * 5))

    with pytest.raises(ValueError, match="needs about") as refusal:
        gradient(2**15)
    with warnings.catch_warnings(action="ignore"):  # of the copies that a derivative keeps
        assert len(gradient(int(re.findall(r"\(([\d,]+) bytes", str(refusal.value))[0].replace(",", "")))) == 5


def test_lengths_or_indices_in_place_of_a_mask():
    for lengths in (np.arange(30) % 7, jnp.arange(30) % 7):
        with pytest.raises(ValueError, match="lengths or indices"):
            jaxsim.cka(X, Y, mask=lengths)
    jaxsim.cka(X, Y, mask=np.uint8(255 * (np.arange(30) % 7 > 0)))
    segment_ids = np.arange(30).reshape(5, 6) % 3
    jaxsim.cka(X.reshape(5, 6, -1), Y.reshape(5, 6, -1), mask=segment_ids, reduce="tokens")


def test_paired_layers_whose_names_partly_agree():
    with pytest.warns(JaxsimWarning, match="'h.2' is in both sets, but at different positions"):
        jaxsim.paired({"h.0": X, "h.2": Y}, {"h.2": Y, "h.4": X})
    jaxsim.paired({"h.0": X, "h.1": Y}, {"h.0": Y, "h.4": X})
