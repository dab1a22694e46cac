"""Debiased CKA where a few samples hold nearly all of a layer."""

import jax
import numpy as np
import pytest
from data import close, ignore_huge_rows, normal, related, relative, slow
from jax.sharding import AxisType

import jaxsim
from benchmarks import reference
from benchmarks.activations import synthetic
from jaxsim import objectives, stats, streaming
from jaxsim._engine import CallOptions, scores
from jaxsim._inputs.checks import gather_inputs
from jaxsim._inputs.layers import layer_sets
from jaxsim._measures.debiased import DebiasedCKA

Y = normal(512, 8) * (np.arange(8) > 0)[None]


def spiked(x, *sizes, first=3):
    """With a huge entry in some rows, each in a column of its own."""
    x = x.copy()
    x[first + np.arange(len(sizes)), np.arange(len(sizes))] = sizes
    return x


X, Z = spiked(Y, 1000), spiked(np.tanh(Y + normal(512, 8, seed=1)), 1e6, 2e3, first=0)


@pytest.mark.slow
@pytest.mark.parametrize(
    "route, limit",
    [("cross", 100_000), ("cross", None), ("tiles", None), ("tiles", 400_000)],
)
def test_every_route(route, limit):
    a, b, mask = [X, Z + 50, Y[:, :5]], [Y, spiked(Z, 1e5)], np.arange(512) % 7 < 6
    inputs = gather_inputs(
        layer_sets(None, a=[np.where(mask[:, None], x, np.nan) for x in a], b=b), mask, "flatten", -1
    )
    expected = reference.matrix(reference.debiased_cka, *([x[mask] for x in s] for s in (a, b)))
    close(scores(inputs, DebiasedCKA(), CallOptions(None, limit, route=route)), expected)


def test_a_spike_that_no_other_row_shares_changes_nothing():
    close(jaxsim.debiased_cka(X, Y), 1)


def test_float64_loses_no_digits_to_a_huge_first_row():
    x, y = X.astype(np.float64), Y.astype(np.float64)
    x[0] *= 1e6
    y[0] *= 1e6
    close(jaxsim.debiased_cka(x, y), reference.debiased_cka(x, y))


@pytest.mark.slow
@ignore_huge_rows
def test_few_samples():
    x, y = synthetic(8, [48, 48])
    for n in range(4, 9):
        close(jaxsim.debiased_cka(x, y, mask=np.arange(8) < n), reference.debiased_cka(x[:n], y[:n]))


@pytest.mark.slow
def test_a_minibatch_stream_and_the_statistics():
    z = spiked(np.tanh(Y), 1e4, first=0)
    expected = reference.debiased_cka(X, z)
    close(streaming.compute(streaming.accumulate([dict(a=[X, z])], estimator="minibatch")).values[0, 1], expected)
    test = stats.permutation_test(X, z, key=jax.random.key(0), measure="debiased_cka", permutations=19)
    close([test.value, test.p_value], [expected, 1 / 20])
    assert abs(test.null_mean) < 0.01


@pytest.mark.slow
def test_the_gradient_under_jit():
    x, y = (spiked(z, 3000) for z in related(200, (6, 5)))
    value, gradient = jax.jit(jax.value_and_grad(lambda x: objectives.cka_loss(x, y, debiased=True)))(x)
    close(value, 1 - reference.debiased_cka(x, y))
    steps = normal(5, 200, 6, seed=2).astype(np.float64) * 1e-2
    slopes = [(reference.debiased_cka(x - step, y) - reference.debiased_cka(x + step, y)) / 2 for step in steps]
    assert relative(np.sum(gradient[None] * steps, axis=(1, 2)), np.array(slopes)) < 2e-4


@pytest.mark.skipif(jax.device_count() != 4, reason="needs four devices: set JAX_PLATFORMS=cpu")
@pytest.mark.parametrize("kind", [slow(AxisType.Explicit), slow(AxisType.Auto)])
def test_sharded(kind):
    layers = [X, spiked(Z, 1e4, first=400), Y]
    rows = jax.NamedSharding(jax.make_mesh((4,), ("data",), (kind,)), jax.P("data"))
    found = jax.jit(lambda a: jaxsim.pairwise(a, measure="debiased_cka"))(jax.device_put(layers, rows))
    close(found, reference.matrix(reference.debiased_cka, layers, layers))
