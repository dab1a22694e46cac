"""The measures at their limits: near 0 and 1, in narrow dtypes and at extreme shapes. `contract/` has the rest."""

import jax.numpy as jnp
import numpy as np
import pytest
from data import close, normal, related, rotation

import jaxsim
from benchmarks import reference
from jaxsim import JaxsimWarning

X = normal(64, 32)
Y = X + normal(64, 32, seed=1)


def test_the_rounding_of_the_svd_cancels_in_sqrt_cka():
    close([jaxsim.sqrt_cka(x, x) for x in normal(500, 64, 16)], 1, atol=6e-7, rtol=0)


@pytest.mark.parametrize("f", [jaxsim.cca, jaxsim.linear_r2])
def test_a_layer_as_wide_as_the_samples_draws_a_warning(f):
    with pytest.warns(JaxsimWarning, match="x is 32 wide, too wide for 33 samples"):
        close(f(X[:33], normal(33, 32, seed=5)), 1)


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


@pytest.mark.slow
@pytest.mark.parametrize("shape", [(100_000, 16), (32, 200_000)])
@pytest.mark.parametrize("name", ["cka", "nbs"])
def test_work_is_done_on_the_smaller_side(shape, name):
    x, y = related(shape[0], shape[1:] * 2)
    close(getattr(jaxsim, name)(x, y), getattr(reference, name)(x, y), atol=1.5e-6)
