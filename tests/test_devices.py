"""Four CPU devices, and two processes, against one device."""

import re
import socket
import subprocess
import sys
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from data import close, normal, related, relative
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxsim
from benchmarks import reference
from jaxsim import objectives, streaming

pytestmark = pytest.mark.skipif(jax.device_count() != 4, reason="needs four devices: set JAX_PLATFORMS=cpu")
A = related(256, (6, 10, 10, 10, 10))
MASK = (np.arange(256) >= 64) & (np.arange(256) % 5 > 0)  # the first device holds only padding
each_mesh = pytest.mark.parametrize("kind", [AxisType.Explicit, AxisType.Auto])


def sharded(tree, kind, shape=(4,)):
    mesh = jax.make_mesh(shape, ("data", "model")[: len(shape)], (kind,) * len(shape))
    return jax.device_put(tree, NamedSharding(mesh, P("data")))


def test_the_pairs_are_dealt_out():
    """6 pairs on 4 devices: each solves 2."""
    f = jax.jit(lambda a, b: jaxsim.pairwise(a, b, measure="nbs"))
    text = f.lower(*sharded((A[:3], A[3:]), AxisType.Auto)).compile().as_text()
    assert re.findall(r"= \(f32\[(\d+),10,10\].*lapack_sgesdd", text) == ["2"]


@each_mesh
def test_wide_layers_two_axes_and_pooling(kind):
    x, y = normal(8, 3, 20), normal(8, 3, 30, seed=1)
    a = sharded([x, y, x**2], kind, (2, 2))
    pooled = [z.mean(axis=1) for z in (x, y, x**2)]
    close(jaxsim.pairwise(a, measure="nbs", reduce="mean"), reference.matrix(reference.nbs, pooled, pooled))
    close(
        jaxsim.pairwise(a[:1], a[1:2], measure=lambda x, y: jnp.sum(x.T @ y)),
        [[np.sum(x.sum((1, 2)) * y.sum((1, 2)))]],
        1e-3,
    )


def test_a_layer_on_one_device_joins_layers_elsewhere():
    x = jax.device_put(A[0], jax.devices()[1])
    for y in (jax.device_put(A[1], jax.devices()[2]), sharded(A[1], AxisType.Auto)):
        close(jaxsim.cka(x, y), reference.cka(*A[:2]))


@each_mesh
def test_single_pairs_and_gradients(kind):
    x, y = sharded(A[:2], kind)
    close(jaxsim.procrustes_distance(x, y), reference.procrustes_distance(*A[:2]))
    assert jaxsim.procrustes_distance(x, x[:, ::-1]) == 0
    with jax.set_mesh(x.sharding.mesh):
        gradient = jax.jit(jax.grad(objectives.nbs_loss))(x, y)
    assert relative(gradient, -reference.nbs_gradient(*A[:2])) < 1e-5
    assert gradient.sharding.shard_shape(x.shape) == (64, 6)


def test_the_other_functions_accept_sharded_arrays():
    x, y = sharded(A[:2], AxisType.Explicit)
    labels = np.arange(256) % 3
    close(jaxsim.envelope(x, y), np.array(jaxsim.envelope(*A[:2])), 1e-5)
    close(jaxsim.align(x, y), np.asarray(jaxsim.align(*A[:2])), 1e-4)
    close(jaxsim.label_entropy(x, labels), reference.label_entropies(A[0], labels, 16).mean())
    close(jaxsim.stats.influence(x, y)[0], reference.cka(*A[:2]) - reference.cka(A[0][1:], A[1][1:]))
    close(jaxsim.pool(x, mask=MASK), np.where(MASK[:, None], A[0], np.nan), nan=True)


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
    [("cka", 48), ("cka", 8), ("procrustes", 48), ("nbs", 8), ("alignment", 48), ("alignment", 8), ("redundancy", 48)],
)
def test_axis_name_gives_the_one_device_gradient(name, n):
    (x, y), w, mask = related(n, (9, 10)), normal(9, 5), np.arange(n) >= n // 4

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
        assert relative(found[1], np.asarray(gradient)) < 1e-4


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
np.save(sys.argv[4], [jaxsim.pairwise(a, measure="nbs"), jaxsim.streaming.compute(state, measure="nbs")])
"""


def test_two_processes(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    np.save(tmp_path / "a.npy", A[1:])
    command = [sys.executable, "-c", WORKER, address]
    workers = [subprocess.Popen([*command, str(i), tmp_path / "a.npy", tmp_path / f"{i}.npy"]) for i in range(2)]
    try:
        assert [worker.wait(timeout=180) for worker in workers] == [0, 0]
    finally:
        for worker in workers:
            worker.kill()
    for i in range(2):
        close(np.load(tmp_path / f"{i}.npy"), [reference.matrix(reference.nbs, A[1:], A[1:])] * 2)
