"""Published values, and what is particular to one measure. What all must do is in `contract/`."""

import itertools

import jax.numpy as jnp
import numpy as np
import pytest
from data import close, ignore_ties, normal, related, rotation

import jaxsim
from benchmarks import reference
from jaxsim import JaxsimWarning

X = normal(64, 32)
Y = X + normal(64, 32, seed=1)


@pytest.mark.slow
def test_published_values():
    random = np.random.RandomState(1337)
    x = random.randn(100, 10)
    y = random.randn(100, 10) + x
    values = dict(cka=0.55761, debiased_cka=0.51346, nbs=0.73626, sqrt_cka=0.55891, shape_distance=0.74328)
    for name, value in values.items():
        close(getattr(jaxsim, name)(x, y), value, atol=1e-5)
    close(jaxsim.rbf_cka(x, y, bandwidth=0.5), 0.65483, atol=1e-5)
    close(jaxsim.procrustes_distance(x, y), 30.0833, atol=1e-4)


@pytest.mark.slow
def test_the_values_of_other_libraries():
    """sim_metric's CCA, ReSi's linear regression and platonic-rep's mutual k-NN."""
    rng = np.random.default_rng(0)
    x = rng.normal(size=(60, 8)) * 0.7 ** np.arange(8)
    y = np.tanh(x @ rng.normal(size=(8, 6))) + 0.1 * rng.normal(size=(60, 6))
    close([jaxsim.cca(x, y), jaxsim.cca(x, y, power=2)], [0.79761000, 0.68263811])
    close([jaxsim.linear_r2(x, y), jaxsim.linear_r2(y, x)], [0.91099523, 0.78079514])
    close(jaxsim.mutual_knn(x, y), 0.62)
    close(jaxsim.cca(x, y, power=0.5), reference.cca(x, y, 0.5))


def test_the_rounding_of_the_svd_cancels_in_sqrt_cka():
    close([jaxsim.sqrt_cka(x, x) for x in normal(500, 64, 16)], 1, atol=6e-7, rtol=0)


@pytest.mark.parametrize("f", [jaxsim.cca, jaxsim.linear_r2])
def test_a_layer_as_wide_as_the_samples_draws_a_warning(f):
    with pytest.warns(JaxsimWarning, match="x is 32 wide, too wide for 33 samples"):
        close(f(X[:33], normal(33, 32, seed=5)), 1)


@ignore_ties
def test_tied_neighbours_go_to_the_lower_index():
    x = np.repeat(X[:8], 8, axis=0)
    close(jaxsim.mutual_knn(x, Y, k=3), reference.mutual_knn(x, Y, 3))


@pytest.mark.slow
def test_vanishing_kernels_are_nan():
    outlier = np.where(np.arange(64)[:, None] == 0, X, X[1])
    assert np.isnan(jaxsim.debiased_cka(outlier, Y))
    assert np.isnan(jaxsim.rbf_cka(outlier, Y))
    assert np.isnan(jaxsim.debiased_cka(np.eye(64), Y))
    assert np.isnan(jaxsim.debiased_cka(np.eye(400, 3, 2) * 0.3, normal(400, 3)))


@pytest.mark.parametrize("name", ["shape_distance", "procrustes_distance"])
def test_distances_resolve_small_differences(name):
    for x in (X, X * np.logspace(0, -4, 32), X[:, :1] @ Y[:1]):
        assert getattr(jaxsim, name)(x, x @ rotation(32)) == 0
    near = X + 1e-4 * Y
    close(getattr(jaxsim, name)(X, near), getattr(reference, name)(X, near), atol=0, rtol=5e-3)


def test_the_distance_of_a_masked_low_rank_layer_from_a_noisy_copy():
    x, mask = X[:, :2] @ Y[:2], np.arange(64) % 3 > 0
    for noise in (1e-3, 1e-2, 3e-2, 0.1):
        y = x + noise * normal(64, 32, seed=7)
        close(jaxsim.shape_distance(x, y, mask=mask), reference.shape_distance(x[mask], y[mask]), 2e-7)


@pytest.mark.parametrize("dtype", [jnp.float16, jnp.bfloat16, np.int8, bool])
def test_narrow_dtypes_are_computed_in_float32(dtype):
    x, y = (np.maximum(z * 20, 0).astype(dtype) for z in (X, Y))
    assert jaxsim.cka(x, y).dtype == np.float32
    close(jaxsim.cka(x, y), reference.cka(x, y))


def test_unbiased_hsic_is_the_u_statistic():
    x, y = (normal(8, 3, seed=seed).astype(float) * np.arange(1, 9)[:, None] for seed in (2, 3))
    hsic = reference.hsic_by_quadruples
    close(jaxsim.debiased_cka(x, y), hsic(x, y) / np.sqrt(hsic(x, x) * hsic(y, y)))


def test_chance_is_the_mean_over_all_permutations():
    x, y = related(6, (3, 4))
    mean = np.mean([reference.cka(x, y[list(order)]) for order in itertools.permutations(range(6))])
    close(jaxsim.cka_chance(x, y), mean)


@pytest.mark.slow
@pytest.mark.parametrize(
    "n, d, values",
    [
        (64, 768, (0.92, 0, 0.978)),
        (256, 256, (0.498, 0, 0.751)),
        (256, 32, (0.109, 0, 0.298)),
        (64, 4096, (0.985, 0, 0.996)),
    ],
)
def test_unrelated_data(n, d, values):
    x, y = normal(2, n, d)
    close([jaxsim.cka(x, y), jaxsim.nbs(x, y)], values[::2], atol=0.01)
    close(jaxsim.debiased_cka(x, y), 0, atol=4 / n)


@pytest.mark.slow
@pytest.mark.parametrize("shape", [(100_000, 16), (32, 200_000)])
@pytest.mark.parametrize("name", ["cka", "nbs"])
def test_work_is_done_on_the_smaller_side(shape, name):
    x, y = related(shape[0], shape[1:] * 2)
    close(getattr(jaxsim, name)(x, y), getattr(reference, name)(x, y), atol=1.5e-6)


@pytest.mark.parametrize("n, widths", [(64, (32, 32)), (64, (5, 9)), (6, (12, 10))])
def test_align(n, widths):
    x, y = related(n, widths)
    q = np.asarray(jaxsim.align(x, y))
    assert q.shape == widths[::-1]
    close(np.linalg.svd(q, compute_uv=False), 1, atol=4e-6)
    close(np.trace(reference.center(x).T @ reference.center(y) @ q), reference.fidelity(x, y))
    assert np.isnan(jaxsim.align(x * 0, y)).all()
