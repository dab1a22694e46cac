"""The losses and their gradients: timed beside those written by hand, and their errors on tensor cores."""

import importlib.util
from contextlib import nullcontext
from functools import cache, partial

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks import by_hand, peers, reference, rounding
from benchmarks.activations import synthetic
from benchmarks.harness import ON_CPU, Peer, seconds
from benchmarks.speed import two_sets
from jaxsim import objectives
from jaxsim._inputs.arrays import to_numpy

LOSSES = {
    "cka": ("CKA", objectives.cka_loss),
    "nbs": ("NBS", objectives.nbs_loss),
    "debiased_cka": ("debiased CKA", partial(objectives.cka_loss, debiased=True)),
}
VALUE_BOUND = 1e-5
FLOAT32_GRADIENT_BOUNDS = {"cka": 5e-4, "debiased_cka": 5e-4, "nbs": 1e-3}


def relative_error(found, exact):
    return np.linalg.norm(to_numpy(found).astype(np.float64) - exact) / np.linalg.norm(exact)


def losses(bench):
    for samples in (256, 4096):
        (x,), (y,), notes = two_sets(bench, (1, 1), samples)
        for name in LOSSES:
            _timed(bench, name, x, y, notes)
    _timed(bench, "nbs", np.ascontiguousarray(x[:, : x.shape[1] // 3]), y, notes)
    _timed_running(bench, x, y, notes)
    if not ON_CPU:  # a training step of a large model. Its float64 reference would take longer than all the rest
        x, y = synthetic(bench.size(8192), [bench.size(2048), bench.size(4096)])
        for name in LOSSES:
            for dtype in (jnp.bfloat16, np.float32):
                _timed(bench, name, x.astype(dtype), y.astype(dtype), {"data": "synthetic"}, with_errors=False)
        _timed_running(bench, x.astype(jnp.bfloat16), y.astype(jnp.bfloat16), {"data": "synthetic"})
    if importlib.util.find_spec("torch"):
        ((student, teacher),) = peers.tensors(synthetic(64, [32, 48]))

        def own(x, y):
            return objectives.cka_loss(jnp.tanh(x), y)

        def step(loss):
            loss(student.requires_grad_(), teacher).backward()

        losses = {"the CKA loss": objectives.cka_loss, "your own jitted loss": jax.jit(own), "your own loss": own}
        for title, loss in losses.items():
            run = partial(step, objectives.for_torch(loss))
            run()
            bench.add(work=f"a for_torch step of {title}, 64 x 32", seconds=seconds([run], 4)[0])


def _timed(bench, name, x, y, notes, with_errors=True):
    title, loss = LOSSES[name]
    errors, gradient_error = {}, None
    if with_errors:
        gradient_error = partial(relative_error, exact=-getattr(reference, f"{name}_gradient")(x, y))
        errors["error"] = lambda result: abs(1 - float(result[0]) - getattr(reference, name)(x, y))
        errors["gradient_error"] = lambda result: gradient_error(result[1])
    others = [
        Peer("JAX by hand", partial(peers.jax_loss, getattr(by_hand, f"{name}_loss"), x, y), 1, gradient_error),
        Peer("PyTorch by hand", partial(peers.torch_loss, name, x, y), gradient_error=gradient_error),
    ]
    size = f"{len(x):,} x {x.shape[1]:,}" + ("" if x.shape == y.shape else f" and {y.shape[1]:,}")
    if not with_errors:
        size += f", {x.dtype}"
    work = f"{title} loss and gradient, {size}"
    bench.run(work, jax.value_and_grad(loss), x, y, peers=others, rounds=8 if ON_CPU else 2, **errors, **notes)


def _timed_running(bench, x, y, notes, refresh=20):
    """The mean of the steps from one run of the solver to the next."""

    @partial(jax.jit, donate_argnums=0)
    def step(state, x, y):
        (_, state), gradient = jax.value_and_grad(lambda x: objectives.running_loss(state, [x], [y]), has_aux=True)(x)
        return state, gradient

    def cycle():
        nonlocal state
        for _ in range(refresh):
            state, _ = jax.block_until_ready(step(state, x, y))

    state = objectives.running_init([x], [y], refresh=refresh)
    x, y = jax.device_put((x, y))
    peer = peers.jax_loss(by_hand.nbs_loss, x, y)
    jax.block_until_ready((cycle(), peer()))
    own, other = seconds([cycle, peer], 1 if bench.quick else 4, once=bench.quick)
    row = {"name": "JAX by hand, with an SVD", "seconds": other, "ratio": other * refresh / own}
    bench.add(work=f"a mean running NBS step, {len(x):,} x {x.shape[1]:,}", seconds=own / refresh, peers=[row], **notes)


def with_mean(x, times=15):
    """Each column with a mean of so many times its own spread, of either sign."""
    signs = np.random.default_rng(0).choice([-1, 1], x.shape[1])
    return np.float32(reference.center(x) + times * signs * x.std(axis=0, dtype=np.float64))


@cache
def _step(name):
    return jax.jit(jax.value_and_grad(LOSSES[name][1]))


def errors_of(name, x, y):
    """The error of the value; the relative one of the gradient; and the bound on that, for the layers' dtype."""
    value, gradient = _step(name)(x, y)
    exact = -getattr(reference, f"{name}_gradient")(x, y)
    bound = FLOAT32_GRADIENT_BOUNDS[name] if x.dtype == np.float32 else 2 * relative_error(exact.astype(x.dtype), exact)
    return abs(1 - float(value) - getattr(reference, name)(x, y)), relative_error(gradient, exact), bound


def loss_errors(bench):
    """On an accelerator, or on a CPU with the worst of its simulated roundings."""
    for samples in (4096, 65_536)[: 1 if bench.quick else 2]:
        (x,), (y,), notes = two_sets(bench, (1, 1), samples)
        with rounding.simulated("truncated sums") if ON_CPU else nullcontext():
            for name in ("cka", "nbs"):
                for dtype in (np.float32, jnp.bfloat16):
                    for shifted, pair in (("", (x, y)), (", with a mean", (with_mean(x), with_mean(y)))):
                        value, gradient, _ = errors_of(name, *(z.astype(dtype) for z in pair))
                        work = f"{name} loss, n = {len(x):,}, {np.dtype(dtype)}{shifted}"
                        bench.add(work=work, error=value, gradient_error=gradient, **notes)
