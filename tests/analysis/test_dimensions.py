"""`effective_rank`, and sets of layers in the functions of one layer."""

from functools import partial

import jax
import numpy as np
import pytest
from collectives import races
from data import close, ignore_huge_rows, normal, related, relative, slow
from differences import check_first_derivatives
from lowering import check_lowering

import jaxsim
from benchmarks import reference
from benchmarks.activations import synthetic
from benchmarks.programs import collectives
from jaxsim import effective_rank

X = np.random.default_rng(0).normal(size=(60, 8)) * 0.7 ** np.arange(8)
four_devices = pytest.mark.skipif(jax.device_count() != 4, reason="needs four devices: set JAX_PLATFORMS=cpu")


@pytest.mark.parametrize(
    "options, value", [({}, 6.39706080), slow({"power": 2}, 4.36590431), ({"center": False}, 6.39388863)]
)
def test_the_conventions(options, value):
    for scale in (1, 1e-25, 1e25):
        close(effective_rank(X * scale, **options), value, 0, 1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("center", [True, False])
@ignore_huge_rows
def test_wide_low_rank_dominated_and_collapsed_layers(center):
    low_rank = normal(500, 4) @ normal(4, 200, seed=1)
    layers = [low_rank, *synthetic(500, [200, 700]), np.eye(8, dtype=np.float32)[np.arange(500) % 8]]
    mask = np.arange(500) % 9 > 0
    expected = [reference.effective_rank(x[mask], centred=center) for x in layers]
    found = effective_rank(
        [*layers, np.full_like(low_rank, 0.1), 0 * low_rank, np.nan * low_rank], center=center, mask=mask
    )
    close(found, [*expected, 0 if center else 1, 0, np.nan], 0, 2e-5, nan=True)
    assert np.isnan(effective_rank(X, center=center, mask=np.zeros(60)))


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, {"power": 2, "center": False}], ids=str)
def test_derivatives(options, x64):
    check_first_derivatives(lambda x, y: effective_rank([x, y], **options).values.sum(), 9, (4, 12))


def test_the_gradient_is_finite_at_collapse_and_at_equal_singular_values():
    gradient = jax.jit(jax.grad(effective_rank))
    assert not np.any(gradient(np.ones((16, 4), np.float32)))
    close(gradient(np.float32(np.kron([[1], [-1], [1], [-1]], np.eye(4)))), 0, 1e-6)
    assert np.isfinite(gradient(normal(16, 1) @ normal(1, 4))).all()


@pytest.mark.slow
@four_devices
@pytest.mark.parametrize("kind", ["Auto", "Explicit"])
def test_in_a_sharded_step(kind):
    mesh = jax.make_mesh((2, 2), ("data", "model"), (jax.sharding.AxisType[kind],) * 2)
    (x,) = related(512, [16])
    x = x.reshape(8, 64, 16)
    step = jax.jit(jax.value_and_grad(partial(effective_rank, reduce="tokens")))
    sharded = jax.device_put(x, jax.NamedSharding(mesh, jax.P("data", None, "model")))
    compiled = step.lower(sharded).compile()
    value, gradient = compiled(sharded)
    close(value, reference.effective_rank(x.reshape(512, 16)), 0, 2e-6)
    assert relative(gradient, np.asarray(step(x)[1])) < 2e-5
    assert not races(compiled) and all(entries < x.size for _, entries in collectives(compiled))


@pytest.mark.slow
@four_devices
def test_under_shard_map():
    mesh = jax.make_mesh((4,), ("data",), (jax.sharding.AxisType.Auto,))
    f = jax.shard_map(partial(effective_rank, axis_name="data"), mesh=mesh, in_specs=jax.P("data"), out_specs=jax.P())
    value, gradient = jax.jit(jax.value_and_grad(f))(X)
    close(value, reference.effective_rank(X), 0, 2e-6)
    assert relative(gradient, np.asarray(jax.grad(effective_rank)(X))) < 2e-5


@pytest.mark.slow
def test_it_lowers_for_a_gpu(plan):
    plan("gpu")
    check_lowering(lambda x, y: effective_rank([x, y]).values, "gpu")


def test_a_wrong_power_is_refused():
    with pytest.raises(ValueError, match="power must be a positive number"):
        effective_rank(X, power=0)


LABELS = np.arange(60) % 3
WITH_REFERENCES = {
    "participation_ratio": (jaxsim.participation_ratio, reference.participation_ratio),
    "fisher_ratio": (partial(jaxsim.fisher_ratio, labels=LABELS), partial(reference.fisher_ratio, labels=LABELS)),
    "cosine_separation": [partial(x.cosine_separation, labels=LABELS) for x in (jaxsim, reference)],
    "label_entropy": (
        partial(jaxsim.label_entropy, labels=LABELS, k=(3, 9)),
        lambda z: [reference.label_entropies(z, LABELS, k).mean() for k in (3, 9)],
    ),
    "label_order": [partial(jaxsim.label_order, labels=LABELS, k=5)] * 2,
}


@pytest.mark.slow
@pytest.mark.parametrize("name", WITH_REFERENCES)
def test_a_set_of_layers_gives_a_series(name):
    f, of_one_layer = WITH_REFERENCES[name]
    layers = dict(zip("ba", related(60, (5, 9)), strict=True))
    series = f(layers)
    assert series.names == ("b", "a") and series.measure == name
    for layer, z in layers.items():
        close(series[layer], of_one_layer(z), 2e-6, 2e-6)


def test_a_stack_is_a_set_and_nested_lists_are_one_layer():
    assert jax.eval_shape(lambda x: effective_rank(x, layer_axis=1), normal(9, 3, 4)).names == ("0", "1", "2")
    assert jax.eval_shape(lambda: effective_rank(X.tolist())).shape == ()
