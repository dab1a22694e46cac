"""One contract for every measure of a pair, and the published values."""

import itertools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from data import MEASURES, SIMILARITIES, close, normal, related, rotation

import jaxsim
from benchmarks import reference
from jaxsim import streaming

X = normal(64, 32)
Y = X + normal(64, 32, seed=1)
ALL = np.ones(64, bool)
each_measure = pytest.mark.parametrize("name", MEASURES)


def score(name, x, y, mask=ALL):
    """Always with a mask, so that the tests of a measure share one compiled program."""
    return getattr(jaxsim, name)(x, y, mask=mask)


def expected(name, x=X, y=Y):
    return getattr(reference, name)(x, y)


def test_published_values():
    random = np.random.RandomState(1337)
    x = random.randn(100, 10)
    y = random.randn(100, 10) + x
    values = dict(cka=0.55761, debiased_cka=0.51346, nbs=0.73626, sqrt_cka=0.55891, shape_distance=0.74328)
    for name, value in values.items():
        close(getattr(jaxsim, name)(x, y), value, atol=1e-5)
    close(jaxsim.rbf_cka(x, y, bandwidth=0.5), 0.65483, atol=1e-5)
    close(jaxsim.procrustes_distance(x, y), 30.0833, atol=1e-4)


@each_measure
def test_value_symmetry_and_rotation(name):
    assert score(name, X, Y).dtype == np.float32
    close(score(name, X, Y), expected(name))
    close(score(name, Y, X), expected(name))
    close(score(name, X @ rotation(32), Y), expected(name))


@each_measure
def test_wide_against_narrow_under_jit_and_vmap(name):
    x, y, z = related(20, (50, 7, 7))
    values = jax.jit(jax.vmap(getattr(jaxsim, name), (None, 0)))(x, np.stack([y, z]))
    close(values, [expected(name, x, y), expected(name, x, z)])


@each_measure
@pytest.mark.parametrize("scale", [1e-25, 1e-7, 1e4, 1e25])
def test_scale(name, scale):
    if name == "procrustes_distance":
        close(score(name, X * scale, Y * scale) / scale, expected(name))
    else:
        close(score(name, X * scale, Y * scale), expected(name))
        close(score(name, X * scale, Y / scale), expected(name))


@each_measure
def test_offset(name):
    for offset in (30, 100, 1e5):
        close(score(name, X + offset, Y - offset), expected(name, X + offset, Y - offset))
    close(score(name, X.astype(np.float64) + 1e9, Y), expected(name))


@each_measure
def test_masked_rows_are_deleted_whatever_they_hold(name):
    mask = np.arange(64) % 3 > 0
    x, y = np.where(mask[:, None], X, np.nan), np.where(mask[:, None], Y.astype(np.float64), 1e300)
    close(score(name, x, y, mask * 0.5), expected(name, X[mask], Y[mask]))


@each_measure
def test_undefined_is_nan(name):
    for bad in (np.nan, np.inf):
        assert np.isnan(score(name, X, np.where(np.eye(64, 32, 31), np.float32(bad), Y)))
    for rows in range(4 if name == "debiased_cka" else 2):
        assert np.isnan(score(name, X, Y, np.arange(64) < rows))
    constant = score(name, np.broadcast_to(X[0] + 0.1, X.shape), Y)
    close(constant, np.linalg.norm(reference.center(Y)) if name == "procrustes_distance" else np.nan, nan=True)


def test_vanishing_kernels_are_nan():
    outlier = np.where(np.arange(64)[:, None] == 0, X, X[1])
    assert np.isnan(score("debiased_cka", outlier, Y))
    assert np.isnan(score("rbf_cka", outlier, Y))
    assert np.isnan(jaxsim.debiased_cka(np.eye(64), Y))
    assert np.isnan(jaxsim.debiased_cka(np.eye(400, 3, 2) * 0.3, normal(400, 3)))


@pytest.mark.parametrize("name", [name for name in SIMILARITIES if name != "cka_chance"])
def test_similarity_never_exceeds_one(name):
    for seed in range(10):
        x = normal(64, 32, seed=seed)
        assert 1 - 3e-6 < score(name, x, x @ rotation(32, seed)) <= 1


@pytest.mark.parametrize("name", ["shape_distance", "procrustes_distance"])
def test_distances_resolve_small_differences(name):
    for x in (X, X * np.logspace(0, -4, 32), X[:, :1] @ Y[:1]):
        assert score(name, x, x @ rotation(32)) == 0
    near = X + 1e-4 * Y
    close(score(name, X, near), expected(name, X, near), atol=0, rtol=5e-3)


@pytest.mark.parametrize("dtype", [jnp.float16, jnp.bfloat16, np.int8, bool])
def test_narrow_dtypes_are_computed_in_float32(dtype):
    x, y = (np.maximum(z * 20, 0).astype(dtype) for z in (X, Y))
    assert jaxsim.cka(x, y).dtype == np.float32
    close(jaxsim.cka(x, y), reference.cka(x, y))


@each_measure
def test_float64_is_kept(name, x64):
    x, y = related(30, (5, 40), dtype=np.float64)
    close(getattr(jaxsim, name)(x, y), expected(name, x, y), atol=1e-12, rtol=1e-12)


def test_unbiased_hsic_is_the_u_statistic():
    x, y = (normal(8, 3, seed=seed).astype(float) * np.arange(1, 9)[:, None] for seed in (2, 3))
    hsic = reference.hsic_by_quadruples
    close(jaxsim.debiased_cka(x, y), hsic(x, y) / np.sqrt(hsic(x, x) * hsic(y, y)))


def test_chance_is_the_mean_over_all_permutations():
    x, y = related(6, (3, 4))
    mean = np.mean([reference.cka(x, y[list(order)]) for order in itertools.permutations(range(6))])
    close(jaxsim.cka_chance(x, y), mean)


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


@pytest.mark.parametrize("shape", [(100_000, 16), (32, 200_000)])
@pytest.mark.parametrize("name", ["cka", "nbs"])
def test_work_is_done_on_the_smaller_side(shape, name):
    x, y = related(shape[0], shape[1:] * 2)
    close(getattr(jaxsim, name)(x, y), expected(name, x, y), atol=1e-5)


@pytest.mark.parametrize("n, widths", [(64, (32, 32)), (64, (5, 9)), (6, (12, 10))])
def test_align(n, widths):
    x, y = related(n, widths)
    q = np.asarray(jaxsim.align(x, y))
    assert q.shape == widths[::-1]
    close(np.linalg.svd(q, compute_uv=False), 1, atol=1e-5)
    close(np.trace(reference.center(x).T @ reference.center(y) @ q), reference.fidelity(x, y), rtol=1e-5)
    assert np.isnan(jaxsim.align(x * 0, y)).all()


LABELS = np.arange(80) % 3
LOWERED = {name: getattr(jaxsim, name) for name in [*MEASURES, "align"]} | {
    "eigh": lambda x, y: jaxsim.nbs(x, y, method="eigh"),
    "svd": lambda x, y: jaxsim.nbs(x, y, method="svd"),
    "pairwise": lambda x, y: jaxsim.pairwise([x, y], measure="debiased_cka").values.sum(),
    "gram": lambda x, y: sum(jaxsim.gram.envelope(jaxsim.gram.linear(x), jaxsim.gram.rbf(y))[:3]),
    "stream": lambda x, y: streaming.compute(streaming.update(streaming.init([x, y]), [x, y]), measure="nbs").values,
    "interval": lambda x, y: jaxsim.stats.interval(x, y).low,
    "envelope": lambda x, y: jaxsim.envelope(x, y).tight_upper,
    "profile": lambda x, y: sum(map(jnp.sum, jax.tree.leaves(jaxsim.profile([x, y], LABELS)))),
}


@pytest.mark.parametrize("name", LOWERED)
def test_lowers_for_accelerators_at_full_precision(name):
    def value_and_gradient(x, y):
        return LOWERED[name](x, y), jax.grad(lambda x: LOWERED[name](x, y).sum())(x)

    traced = jax.jit(value_and_gradient).trace(normal(80, 70), normal(80, 100))
    for platform in ("cuda", "tpu"):
        text = traced.lower(lowering_platforms=(platform,)).as_text()
        products = re.findall(r"stablehlo\.dot_general.*", text)
        assert products and all("precision = [HIGHEST, HIGHEST]" in line for line in products)
        assert "lapack" not in text
