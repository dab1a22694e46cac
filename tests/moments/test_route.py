"""The direct forms of a loss: which one a batch takes, and that each gives the values of float64."""

import sys
from functools import partial
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from data import close, ignore_huge_rows, related, relative, rotation, shapes, slow
from differences import check_second_derivatives

import jaxsim
from benchmarks import reference, rounding
from benchmarks.activations import synthetic
from jaxsim import objectives, streaming
from jaxsim._linalg import contraction

SOURCE = Path(jaxsim.__file__).parent


def files_passed(f, *arguments):
    """The library's files in which a function runs while `f` is traced."""
    files = set()
    jax.clear_caches()
    sys.setprofile(lambda frame, *_: files.add(frame.f_code.co_filename))
    try:
        jax.eval_shape(f, *arguments)
    finally:
        sys.setprofile(None)
    return {Path(name).relative_to(SOURCE) for name in files if Path(name).is_relative_to(SOURCE)}


@pytest.mark.parametrize("loss", [objectives.cka_loss, objectives.nbs_loss])
@pytest.mark.parametrize(
    "n, widths", [(4096, (768, 768)), (256, (768, 768)), slow(512, (256, 768)), slow(50_000, (60_000, 70_000))], ids=str
)
def test_a_loss_of_one_pair_takes_a_short_way(loss, n, widths):
    files = files_passed(jax.grad(loss), *shapes(n, widths))
    assert Path("_moments/route.py") in files and len(files) <= 28
    assert not any(path.is_relative_to("_engine") for path in files)


def weighted_loss(name, x, y, weights):
    roots = np.sqrt(weights.astype(float))[:, None]
    a, b = (roots * (z - np.average(np.float64(z), 0, weights)[None]) for z in (x, y))
    # With their mirror images added, these rows are centred.
    return 1 - getattr(reference, name)(np.vstack([a, -a]), np.vstack([b, -b]))


@pytest.mark.parametrize(
    "name, widths, options",
    [
        ("nbs", (20, 30), {}),
        ("nbs", (4, 30), {}),
        slow("cka", (20, 30), {}),
        *(slow(name, (4, 30), dict(memory_limit=2**22)) for name in ("cka", "nbs")),
    ],
    ids=str,
)
def test_weights_with_few_rows(name, widths, options):
    """The weights are not whole numbers in any unit, and one layer lies far from 0."""
    x, y = related(12, widths)
    x += 100
    weights = np.float32(np.random.default_rng(0).random(12) ** 3)

    def loss(x):
        return objectives.alignment_loss([x], [y], measure=name, sample_weight=weights, **options)

    expected = partial(weighted_loss, name, y=y, weights=weights)
    value, gradient = jax.jit(jax.value_and_grad(loss))(x)
    close(value, expected(x))
    steps = 1e-5 * np.random.default_rng(1).normal(size=(6, *x.shape))
    slopes = [(expected(x + step) - expected(x - step)) / 2 for step in steps]
    assert relative(np.tensordot(steps, gradient, 2), np.array(slopes)) < 2e-5


@pytest.mark.parametrize("width", [4, slow(32)])
def test_a_huge_row_of_next_to_no_weight(width):
    """Times the root of its weight, it is as large as the others."""
    x, y = related(24, (width, width))
    weights = np.float32(np.where(np.arange(24) == 3, 1e-20, 1))
    x[3] *= 1e10
    value, gradient = jax.jit(jax.value_and_grad(lambda x: objectives.cka_loss(x, y, sample_weight=weights)))(x)
    close(value, weighted_loss("cka", x, y, weights))
    assert np.isfinite(gradient).all() and gradient[0].all()


@pytest.mark.parametrize("width", [4, slow(32)])
def test_one_row_with_nearly_all_the_weight(width):
    x, y = related(24, (width, width))
    weights = np.float32(np.where(np.arange(24) == 3, 1, 1e-26))
    value, gradient = jax.jit(jax.value_and_grad(lambda x: objectives.cka_loss(x, y, sample_weight=weights)))(x)
    close(value, weighted_loss("cka", x - x[3:4], y - y[3:4], weights), 2e-6)
    assert 1e-3 < np.linalg.norm(gradient) < 1


@pytest.mark.slow
@pytest.mark.parametrize("loss", [objectives.cka_loss, objectives.nbs_loss])
@pytest.mark.parametrize("widths", [(9, 11), (3, 11)], ids=str)
def test_second_derivatives_with_few_rows(loss, widths, x64):
    check_second_derivatives(loss, 6, widths)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [jnp.bfloat16, np.float32])
def test_the_triangle_of_a_wide_layer_on_tensor_cores(dtype, monkeypatch):
    """The teacher has four blocks and the student three, of which the last is narrower."""
    monkeypatch.setattr(contraction, "_MIN_BLOCK", 50)
    x, y = ((z + 5).astype(dtype) for z in related(600, (170, 256)))
    with rounding.simulated("truncated sums"):
        value, gradient = jax.jit(jax.value_and_grad(objectives.cka_loss))(x, y)
        state = streaming.accumulate([dict(a=[x], b=[y])])
    close([1 - value, streaming.compute(state)[0, 0]], reference.cka(x, y), 2e-6)
    assert relative(gradient, -reference.cka_gradient(x, y)) < (1e-4 if dtype == np.float32 else 2**-8)
    covariance = state.sides[0].own[0][0] * state.sides[0].scale[0] ** 2
    assert relative(covariance, reference.center(x).T @ reference.center(x)) < 1e-5


@pytest.mark.slow
@ignore_huge_rows
@pytest.mark.skipif(jax.device_count() != 4, reason="needs four devices: set JAX_PLATFORMS=cpu")
def test_a_score_that_is_mapped_over_a_mesh_keeps_the_digits_that_a_loss_gives_up():
    x, y = (np.float32(z @ rotation(128)) for z in synthetic(2000, [128, 128]))
    sharding = jax.NamedSharding(jax.sharding.Mesh(jax.devices()[:2], ("data",)), jax.P("data"))
    stacks = jax.device_put((np.stack([x, x]), np.stack([y, y])), sharding)
    gradient = jax.jit(jax.grad(lambda x, y: jax.vmap(jaxsim.nbs)(x, y).sum()))(*stacks)
    assert relative(gradient[0], reference.nbs_gradient(x, y)) < 1e-4


@pytest.mark.slow
@pytest.mark.parametrize("method", ["eigh", "svd", "polar"])
@pytest.mark.parametrize("n", [40, 300])
def test_each_method_gives_the_value(method, n):
    x, y = related(n, (48, 64))
    close(jax.jit(partial(objectives.nbs_loss, method=method))(x, y), 1 - reference.nbs(x, y), 2e-6)
