"""float32 against float64, on the spectrum of a language model and on layers of low rank."""

import jax
import numpy as np
import pytest
from data import close, ignore_huge_rows, normal, relative, rotation, slow

import jaxsim
from benchmarks import reference
from benchmarks.activations import synthetic
from jaxsim._linalg import nuclear
from jaxsim._linalg.precise import in_axes

pytestmark = ignore_huge_rows


def hard_sets(n, d=256):
    low = [normal(n, rank, seed=rank) @ normal(rank, d) for rank in (1, 3, d // 4)]
    flat = normal(n, d, seed=9) * np.arange(1, d + 1, dtype=np.float32) ** -0.5
    return [*synthetic(n, [d] * 3), *low], [*synthetic(n, [d] * 3, seed=1), flat, low[-1]]


@pytest.mark.parametrize("n", [200, slow(1500)])
@pytest.mark.parametrize(
    "name, options, atol",
    [
        ("cka", {}, 3e-6),
        ("debiased_cka", {}, 3e-6),
        ("sqrt_cka", {}, 1e-5),
        *(("nbs", {"method": method}, 1e-5) for method in ("eigh", "polar")),
        *(slow("nbs", {"method": method}, 1e-5) for method in ("auto", "svd")),
    ],
)
def test_values(n, name, options, atol):
    a, b = hard_sets(n)
    close(jaxsim.pairwise(a, b, measure=name, **options), reference.matrix(getattr(reference, name), a, b), atol, 0)


@pytest.mark.slow
@pytest.mark.parametrize("swap", [False, True])
def test_eigh_rarely_needs_an_svd_with_one_side_graded(swap, monkeypatch):
    a, b = (synthetic(700, [250] * count, seed=count) for count in ((2, 4) if swap else (4, 2)))
    monkeypatch.setattr(nuclear, "by_svd", lambda c: np.float32(np.nan))
    close(jaxsim.pairwise(a, b, measure="nbs", method="eigh"), reference.matrix(reference.nbs, a, b), 1e-5, 0)


@pytest.mark.slow
def test_layers_that_share_some_factors_exactly():
    """Their cross-covariance has a lower rank than either layer, which is the worst case for squaring it."""
    factors = np.linalg.qr(reference.center(normal(128, 12)))[0]
    a = [factors[:, i : i + 3] @ normal(3, 128, seed=i) for i in range(10)]
    close(jaxsim.pairwise(a, measure="nbs", method="eigh"), reference.matrix(reference.nbs, a, a), 2e-6, 0)


@pytest.mark.parametrize("n", [200, 600])
def test_nbs_gradient(n):
    x, y = synthetic(n, [256, 256])
    assert relative(jax.grad(jaxsim.nbs)(x, y), reference.nbs_gradient(x, y)) < 1e-4


@pytest.mark.parametrize("n", [slow(200), 600])
def test_a_rotated_copy_is_at_distance_zero(n):
    (x,) = synthetic(n, [256])
    y = x @ rotation(256)
    assert jaxsim.procrustes_distance(x, y) == 0
    assert relative(reference.center(y) @ np.asarray(jaxsim.align(x, y)), reference.center(x)) < 4e-6


def test_a_huge_product_keeps_its_small_entries_in_new_axes():
    x, y = (reference.center(z) @ rotation(256) for z in synthetic(600, [256, 256]))
    c, u, v = (np.float32(z) for z in (x.T @ y, *(np.linalg.svd(z)[2].T for z in (x, y))))
    exact = (u.T.astype(float) @ c @ v)[128:, 128:]
    assert relative(jax.jit(in_axes)(c, u, v)[128:, 128:], exact) < relative((u.T @ (c @ v))[128:, 128:], exact) / 20
