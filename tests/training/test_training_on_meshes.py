"""The losses on four CPU devices, in every layout and under every transformation, against float64."""

import subprocess
import sys
from functools import partial
from pathlib import Path

import jax
import numpy as np
import pytest
from collectives import races
from data import close, related, relative, slow
from jax.sharding import AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxsim
from benchmarks import reference
from benchmarks.programs import collectives
from jaxsim import objectives
from jaxsim._linalg import basics, contraction

pytestmark = pytest.mark.skipif(jax.device_count() != 4, reason="needs four devices: set JAX_PLATFORMS=cpu")
X, Y = (z.reshape(4, 64, -1) for z in related(256, (6, 8)))
MASK = np.arange(64) < np.array([[0], [64], [30], [50]])  # the first device holds only padding
LAYOUTS = {
    "batch": (dict(data=4), P("data")),
    "sequence": (dict(data=4), P(None, "data")),
    "batch and sequence": (dict(data=2, model=2), P("data", "model")),
    "batch and features": (dict(data=2, model=2), P("data", None, "model")),
    "a data axis of size 1": (dict(data=1, model=4), P("data")),
    "one device": (dict(data=1), P("data")),
}


def mesh_of(sizes, kind):
    devices = np.reshape(jax.devices()[: np.prod(list(sizes.values()))], tuple(sizes.values()))
    return Mesh(devices, tuple(sizes), axis_types=(AxisType[kind],) * len(sizes))


def placed(layout, kind, *arrays):
    sizes, spec = LAYOUTS[layout]
    return [jax.device_put(x, NamedSharding(mesh_of(sizes, kind), P(*spec[: x.ndim]))) for x in arrays]


def check(name, value, gradient, x=X, y=Y, mask=MASK):
    close(value, 1 - getattr(reference, name)(x[mask], y[mask]))
    assert relative(np.asarray(gradient)[mask], -getattr(reference, f"{name}_gradient")(x[mask], y[mask])) < 1e-5
    assert not np.asarray(gradient)[~mask].any()


def loss_of(name, **fixed):
    return lambda x, y, mask: objectives.alignment_loss([x], [y], measure=name, mask=mask, reduce="tokens", **fixed)


@pytest.mark.parametrize(
    "name, layout, kind",
    [
        ("cka", "batch and features", "Explicit"),
        ("cka", "sequence", "Auto"),
        *(slow("cka", layout, "Explicit") for layout in ("batch and sequence", "a data axis of size 1", "one device")),
        *(slow(name, "batch and features", "Auto") for name in ("nbs", "debiased_cka")),
        *(slow(name, "batch and sequence", "Explicit") for name in ("nbs", "debiased_cka")),
    ],
)
def test_every_layout(name, layout, kind):
    arguments = placed(layout, kind, X, Y, MASK)
    compiled = jax.jit(jax.value_and_grad(loss_of(name))).lower(*arguments).compile()
    value, gradient = compiled(*arguments)
    check(name, value, gradient)
    assert gradient.sharding.is_equivalent_to(arguments[0].sharding, 3) and not races(compiled)
    if "features" not in layout:  # nothing larger than moments, or a number for each row, travels
        assert all(entries <= 64 * 8 for _, entries in collectives(compiled))


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["Auto", "Explicit"])
@pytest.mark.parametrize("name", ["cka", "nbs"])
def test_a_wide_batch_with_sharded_features(name, kind):
    x, y = (z.reshape(4, 4, -1) for z in related(16, (20, 40)))
    mask = np.ones((4, 4), bool)
    check(
        name, *jax.jit(jax.value_and_grad(loss_of(name)))(*placed("batch and features", kind, x, y, mask)), x, y, mask
    )


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["Auto", "Explicit"])
@pytest.mark.parametrize("remat", [jax.checkpoint, lambda f: f], ids=["remat", "saved"])
def test_under_scan_and_vmap(kind, remat):
    mesh = mesh_of(dict(data=2, model=2), kind)
    x, y = jax.device_put(
        (X[None, None].repeat(2, 1), Y), (NamedSharding(mesh, P(None, "model", "data")), NamedSharding(mesh, P("data")))
    )

    def loss(x):
        step = remat(lambda total, x: (total + jax.vmap(lambda x: loss_of("cka")(x, y, MASK))(x).mean(), None))
        return jax.lax.scan(step, 0.0, x)[0]

    with jax.set_mesh(mesh):
        value, gradient = jax.jit(jax.value_and_grad(loss))(x)
    check("cka", value, np.asarray(gradient).sum(axis=(0, 1)))


@pytest.mark.parametrize(
    "name, kind, axes, size",
    [
        ("cka", "Explicit", ("data",), 64),
        slow("nbs", "Auto", ("data",), 64),
        slow("cka", "Explicit", ("data",), 2),
        *(slow(name, "Auto", ("data", "model"), 64) for name in ("cka", "debiased_cka")),
    ],
    ids=str,
)
def test_under_shard_map(name, kind, axes, size):
    """Over the batch, with the features left to the compiler; or over the batch and the sequence."""
    x, y, mask = X[:, :size], Y[:, :size], MASK[:, :size]
    arguments = placed("batch and features" if len(axes) == 1 else "batch and sequence", kind, x, y, mask)
    mesh = arguments[0].sharding.mesh
    loss = jax.shard_map(
        loss_of(name, axis_name=axes), mesh=mesh, in_specs=P(*axes), out_specs=P(), axis_names=set(axes)
    )
    with jax.set_mesh(mesh):
        check(name, *jax.jit(jax.value_and_grad(loss))(*arguments), x, y, mask)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["cka", "gram_mse"])
@pytest.mark.parametrize("per_example, d", [(True, 70), (False, 6), (False, 300)])
def test_weights_and_examples(name, per_example, d):
    x, y = (z.reshape(4, 64, -1) for z in related(256, (d, d)))
    weights = np.float32([0, 1, 3, 2])

    def loss(x, y, weights, axis_name=None):
        options = dict(sample_weight=weights, per_example=per_example, axis_name=axis_name)
        return objectives.alignment_loss([x], [y], measure=name, reduce="tokens", **options)

    expected, gradient = jax.jit(jax.value_and_grad(loss))(x, y, weights)
    arguments = placed("batch", "Explicit", x, y, weights)
    mesh = arguments[0].sharding.mesh
    for f in (loss, jax.shard_map(partial(loss, axis_name="data"), mesh=mesh, in_specs=P("data"), out_specs=P())):
        with jax.set_mesh(mesh):
            found = jax.jit(jax.value_and_grad(f))(*arguments)
        close(found[0], expected)
        assert relative(found[1], np.asarray(gradient)) < 1e-5


@pytest.mark.slow
@pytest.mark.parametrize("reduce", ["mean", "last"])
def test_pooling_gathers_no_tokens(reduce):
    x, y = (z.reshape(32, 8, -1) for z in (X, Y))
    mask = np.arange(8) <= np.arange(32)[:, None]
    arguments = placed("batch and sequence", "Auto", x, y, mask)
    f = jax.jit(jax.value_and_grad(lambda x, y, mask: objectives.cka_loss(x, y, mask=mask, reduce=reduce)))
    compiled = f.lower(*arguments).compile()
    pooled = (np.asarray(jaxsim.pool(z, mask=mask, reduce=reduce)) for z in (x, y))
    close(compiled(*arguments)[0], 1 - reference.cka(*pooled))
    assert all(entries < x.size / 4 for _, entries in collectives(compiled))


@pytest.mark.slow
@pytest.mark.parametrize(
    "shape, spec", [((24, 512), P("data")), ((1, 20_000), P(None, "data")), ((4, 4099), P("data"))]
)
def test_sums_in_runs_move_no_tokens(shape, spec, plan, monkeypatch):
    """The products of an accelerator, which a CPU would replace by one of its own."""
    plan("gpu")
    monkeypatch.setattr(basics, "on_tensor_cores", lambda x, y, dimensions, _: jax.lax.dot_general(x, y, dimensions))
    monkeypatch.setattr(basics, "unless_on_a_cpu", lambda fast, _, *operands: fast(*operands))
    x, y = related(np.prod(shape), (6, 8))
    assert len(x) > 4 * contraction.RUN
    sharding = NamedSharding(mesh_of(dict(data=4), "Auto"), spec)
    arguments = jax.device_put([z.reshape(*shape, -1) for z in (x, y)], sharding)
    compiled = jax.jit(partial(objectives.cka_loss, reduce="tokens")).lower(*arguments).compile()
    close(compiled(*arguments), 1 - reference.cka(x, y), 3e-6)
    assert all(kind == "all-reduce" and entries <= 64 for kind, entries in collectives(compiled))


@pytest.mark.slow
@pytest.mark.parametrize("hardware", ["cpu", "gpu"])
@pytest.mark.parametrize("devices", [1, 4])
def test_no_size_is_refused_or_crashes(hardware, devices, plan):
    """A value and its derivative may take different routes, each with thresholds of its own."""
    plan(hardware)
    mesh = mesh_of(dict(data=devices), "Auto")
    by_name = jax.shard_map(
        partial(objectives.cka_loss, axis_name="data"), mesh=mesh, in_specs=P("data"), out_specs=P()
    )
    for n in (64, 1024, 2048, 4096, 4100, 8192, 131_072):
        x, y = (jax.ShapeDtypeStruct((n, d), "bfloat16", sharding=NamedSharding(mesh, P("data"))) for d in (2048, 4096))
        for f in (objectives.cka_loss, by_name, jaxsim.cka):
            assert jax.eval_shape(jax.grad(f), x, y).shape == x.shape


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:The derivative of")
def test_a_value_by_tiles_with_a_derivative_by_pairs_that_are_dealt_out():
    mesh = mesh_of(dict(data=4), "Auto")
    a = jax.ShapeDtypeStruct((200, 256, 32), "float32", sharding=NamedSharding(mesh, P(None, "data")))
    y = jax.ShapeDtypeStruct((256, 256), "float32", sharding=NamedSharding(mesh, P("data")))
    gradient = jax.grad(lambda a, y: jaxsim.pairwise(a, [y], layer_axis=0, memory_limit=2**24).values.sum())
    assert jax.eval_shape(gradient, a, y).shape == a.shape


@pytest.mark.slow
def test_arguments_that_are_sharded_in_different_ways():
    x, mask = placed("sequence", "Auto", X, MASK)
    (y,) = placed("batch", "Explicit", Y)
    close(objectives.cka_loss(x, y, mask=mask, reduce="tokens"), 1 - reference.cka(X[MASK], Y[MASK]))
    (mask,) = placed("sequence", "Explicit", MASK)
    x, weights = placed("batch", "Explicit", X, np.ones(4))
    found = jax.jit(lambda x, y, m, w: objectives.cka_loss(x, y, mask=m, sample_weight=w, reduce="tokens"))
    close(found(x, y, mask, weights), 1 - reference.cka(X[MASK], Y[MASK]))


@pytest.mark.slow
@pytest.mark.timeout(120, method="thread")
def test_every_device_solves_without_a_deadlock():
    layers = related(600, [128] * 8)
    a, b = (placed("batch", "Explicit", *side) for side in (layers[:4], layers[4:]))
    expected = 1 - np.mean(list(map(reference.nbs, layers[:4], layers[4:])))
    for _ in range(5):
        close(objectives.alignment_loss(a, b, measure="nbs"), expected, 2e-6)


@pytest.mark.slow
def test_a_large_models_size_on_64_virtual_devices():
    subprocess.run([sys.executable, "-m", "benchmarks.meshes"], cwd=Path(__file__).parents[2], check=True)
