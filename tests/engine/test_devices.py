"""Four CPU devices, and two processes, against one device."""

import socket
import subprocess
import sys
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from collectives import races
from data import close, normal, related, relative, slow
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxsim
from benchmarks import reference
from benchmarks.programs import steps
from jaxsim import objectives, streaming

pytestmark = pytest.mark.skipif(jax.device_count() != 4, reason="needs four devices: set JAX_PLATFORMS=cpu")
A = related(256, (6, 10, 10, 10, 10))
MASK = (np.arange(256) >= 64) & (np.arange(256) % 5 > 0)  # the first device holds only padding
each_mesh = pytest.mark.parametrize("kind", [AxisType.Explicit, slow(AxisType.Auto)])


def sharded(tree, kind, shape=(4,)):
    mesh = jax.make_mesh(shape, ("data", "model")[: len(shape)], (kind,) * len(shape))
    return jax.device_put(tree, NamedSharding(mesh, P("data")))


def test_the_pairs_are_dealt_out():
    """6 pairs on 4 devices: each solves 2."""
    f = jax.jit(lambda a, b: jaxsim.pairwise(a, b, measure="nbs"))
    program = f.trace(*sharded((A[:3], A[3:]), AxisType.Auto)).jaxpr.jaxpr
    assert sum(times for step, times in steps(program, "cpu") if step.primitive.name == "svd") == 2


@each_mesh
def test_wide_layers_two_axes_and_pooling(kind):
    x, y = normal(8, 3, 20), normal(8, 3, 30, seed=1)
    a = sharded([x, y, x**2], kind, (2, 2))
    pooled = [z.mean(axis=1) for z in (x, y, x**2)]
    close(jaxsim.pairwise(a, measure="nbs", reduce="mean"), reference.matrix(reference.nbs, pooled, pooled))
    close(
        jaxsim.pairwise(a[:1], a[1:2], measure=lambda x, y: jnp.sum(x.T @ y)),
        [[np.sum(x.sum((1, 2)) * y.sum((1, 2)))]],
        2e-4,
    )


@pytest.mark.slow
def test_the_gradient_of_gulp_beside_a_wide_layer():
    (x, y), gradient = related(64, (5, 80)), jax.jit(jax.grad(jaxsim.gulp))
    assert relative(gradient(*sharded((x, y), AxisType.Explicit)), np.asarray(gradient(x, y))) < 1e-5


def test_a_layer_on_one_device_joins_layers_elsewhere():
    x = jax.device_put(A[0], jax.devices()[1])
    for y in (jax.device_put(A[1], jax.devices()[2]), sharded(A[1], AxisType.Auto)):
        close(jaxsim.cka(x, y), reference.cka(*A[:2]))


@pytest.mark.slow
@each_mesh
def test_single_pairs_and_gradients(kind):
    x, y = sharded(A[:2], kind)
    close(jaxsim.procrustes_distance(x, y), reference.procrustes_distance(*A[:2]))
    assert jaxsim.procrustes_distance(x, x[:, ::-1]) == 0
    with jax.set_mesh(x.sharding.mesh):
        gradient = jax.jit(jax.grad(objectives.nbs_loss))(x, y)
    assert relative(gradient, -reference.nbs_gradient(*A[:2])) < 4e-6
    assert gradient.sharding.shard_shape(x.shape) == (64, 6)


@pytest.mark.slow
def test_the_other_functions_accept_sharded_arrays():
    x, y = sharded(A[:2], AxisType.Explicit)
    labels = np.arange(256) % 3
    close(jaxsim.envelope(x, y), np.array(jaxsim.envelope(*A[:2])), 2e-6, 2e-6)
    close(jaxsim.align(x, y), np.asarray(jaxsim.align(*A[:2])), 6e-6)
    close(jaxsim.label_entropy(x, labels), reference.label_entropies(A[0], labels, 16).mean())
    close(jaxsim.stats.influence(x, y)[0], reference.cka(*A[:2]) - reference.cka(A[0][1:], A[1][1:]))
    close(jaxsim.pool(x, mask=MASK), np.where(MASK[:, None], A[0], np.nan), nan=True)


@pytest.mark.slow
@each_mesh
@pytest.mark.parametrize("estimator, f", [("exact", reference.cka), ("minibatch", reference.debiased_cka)])
def test_streaming(kind, estimator, f):
    a, b, mask = sharded((A[:2], A[3:], MASK), kind)
    state = streaming.update(streaming.init(a, b, estimator=estimator), a, b, mask=mask)
    assert state.count == MASK.sum()
    close(streaming.compute(state), reference.matrix(f, [x[MASK] for x in A[:2]], [y[MASK] for y in A[3:]]))


LOSSES = {
    "cka": partial(objectives.cka_loss, debiased=True),
    "procrustes": objectives.procrustes_loss,
    "nbs": objectives.nbs_loss,
    "alignment": lambda x, y, **options: objectives.alignment_loss([x, x**2], [y, y], measure="nbs", **options),
    "redundancy": lambda x, y, **options: objectives.redundancy_loss([x, x**2, y], **options),
}


@pytest.mark.parametrize(
    "name, n",
    [
        ("nbs", 8),
        ("redundancy", 48),
        slow("procrustes", 48),
        *(slow(f, n) for f in ("cka", "alignment") for n in (8, 48)),
    ],
)
def test_axis_name_gives_the_one_device_gradient(name, n, request):
    (x, y), w, mask = related(n, (9, 10)), normal(9, 5), np.arange(n) >= n // 4
    if name == "procrustes":  # a difference of larger terms, which float32 rounds by more than a route may differ
        request.getfixturevalue("x64")
        x, y, w = (np.float64(z) for z in (x, y, w))

    def step(w, x, y, mask, axis="data"):
        value, gradient = jax.value_and_grad(lambda w: LOSSES[name](x @ w, y, mask=mask, axis_name=axis))(w)
        return value, jax.lax.pmean(gradient, axis) if axis else gradient

    value, gradient = jax.jit(partial(step, axis=None))(w, x, y, mask)
    mesh = jax.make_mesh((4,), ("data",), (AxisType.Auto,))
    mapped = jax.jit(jax.shard_map(step, mesh=mesh, in_specs=(P(), *[P("data")] * 3), out_specs=P()))(w, x, y, mask)
    split = jax.pmap(step, "data", in_axes=(None, 0, 0, 0))(
        w, *(z.reshape(4, n // 4, *z.shape[1:]) for z in (x, y, mask))
    )
    for found in (mapped, [np.asarray(z)[3] for z in split]):
        close(found[0], value)
        assert relative(found[1], np.asarray(gradient)) < 7e-6


@pytest.mark.slow
def test_real_sizes_called_again_and_again():
    x, y, z = related(3000, [768] * 3)
    a, b = sharded(([x, y], [z]), AxisType.Explicit)
    expected = reference.matrix(reference.cka, [x, y], [z])
    for _ in range(10):
        close(jaxsim.pairwise(a, b), expected, 2e-6)


PROGRAMS = {
    "discrepancy": jaxsim.discrepancy,
    "one distance": lambda a, b: jaxsim.shape_distance(a[0], b[0]),
    "minibatch": lambda a, b: streaming.update(streaming.init(a, b, estimator="minibatch"), a, b),
    **{
        name: jax.grad(partial(objectives.alignment_loss, measure=name), (0, 1))
        for name in ("cka", "nbs", "debiased_cka")
    },
}


@pytest.mark.slow
@pytest.mark.parametrize("name", PROGRAMS)
def test_no_collective_can_overtake_another(name):
    rows = sharded(A[0], AxisType.Auto).sharding
    a, b = (
        [jax.ShapeDtypeStruct((6000, d), np.float32, sharding=rows) for d in s] for s in ([768, 768, 64], [768, 64, 64])
    )
    assert not races(jax.jit(PROGRAMS[name]).lower(a, b).compile())


def test_a_race_would_be_seen():
    def f(x):
        return jax.lax.map(lambda row: jax.lax.psum(row, "data"), x).sum() + jax.lax.pmax(x.max(), "data")

    x = sharded(A[0], AxisType.Auto)
    assert races(jax.jit(jax.shard_map(f, mesh=x.sharding.mesh, in_specs=P("data"), out_specs=P())).lower(x).compile())


WORKER = """
import sys, jax, numpy as np
jax.config.update("jax_num_cpu_devices", 2)
rank = int(sys.argv[2])
options = dict(coordinator_bind_address=sys.argv[1], cluster_detection_method="deactivate")
jax.distributed.initialize(sys.argv[1], 2, rank, **options)
import jaxsim
sharding = jax.NamedSharding(jax.make_mesh((4,), ("data",)), jax.P("data"))
a = [jax.make_array_from_process_local_data(sharding, np.split(x, 2)[rank]) for x in np.load(sys.argv[3])]
state = jaxsim.streaming.update(jaxsim.streaming.init(a), a)
labels, mask = (jax.make_array_from_process_local_data(sharding, np.arange(128) % k > 0) for k in (2, 5))
scores = jaxsim.pairwise(a, measure="nbs"), jaxsim.streaming.compute(state, measure="nbs")
np.savez(sys.argv[4], scores=scores, fisher=jaxsim.fisher_ratio(a[0], labels, mask=mask))
"""


@pytest.mark.slow
def test_two_processes(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    np.save(tmp_path / "a.npy", A[1:])
    command = [sys.executable, "-c", WORKER, address]
    workers = [subprocess.Popen([*command, str(i), tmp_path / "a.npy", tmp_path / f"{i}.npz"]) for i in range(2)]
    try:
        assert [worker.wait(timeout=180) for worker in workers] == [0, 0]
    finally:
        for worker in workers:
            worker.kill()
    labels, mask = (np.tile(np.arange(128) % k > 0, 2) for k in (2, 5))
    for found in (np.load(tmp_path / f"{i}.npz") for i in range(2)):
        close(found["scores"], [reference.matrix(reference.nbs, A[1:], A[1:])] * 2)
        close(found["fisher"], reference.fisher_ratio(A[1][mask], labels[mask]))
