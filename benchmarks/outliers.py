"""What the search for huge rows adds to a loss, and the warning of them to `pairwise`."""

from functools import partial
from unittest import mock

import jax
import jax.numpy as jnp

import jaxsim
from benchmarks.activations import synthetic
from benchmarks.harness import ON_CPU, seconds
from benchmarks.speed import two_sets
from jaxsim import objectives
from jaxsim._measures import checks


def outliers(bench):
    for samples in (64, 4096):
        (x,), (y,), notes = two_sets(bench, (1, 1), samples)
        _losses(bench, x, y, notes)
    if not ON_CPU:
        x, y = synthetic(bench.size(8192), [bench.size(2048), bench.size(4096)])
        _losses(bench, x.astype(jnp.bfloat16), y.astype(jnp.bfloat16), {"data": "synthetic"})
    for samples in (128, 512, 2048):
        a, b, notes = two_sets(bench, (13, 13), samples)
        if not ON_CPU:
            a, b = jax.device_put((a, b))
        # If the second model has no huge rows, all its layers are read.
        for title, sets in (("both models", (a, b)), ("the second with itself", (b, b[::-1]))):
            call = partial(jaxsim.pairwise, *sets)
            work = f"CKA outside jit, 13 x 13, n = {len(a[0]):,}, {title}"
            _compare(bench, work, call, partial(_without_the_warning, call), notes)


def _without_the_warning(call):
    with mock.patch.object(checks, "warn_if_outliers_dominate", lambda *_: False):
        return call()


def _losses(bench, x, y, notes):
    size = f"{len(x):,} x {x.shape[1]:,} and {y.shape[1]:,}"
    x, y = jax.device_put((x, y))
    for work, step in (("a running NBS step", _running_step), ("alignment_loss by CKA", _alignment_step)):
        _compare(bench, f"{work}, {size}", step(x, y, True), step(x, y, False), notes)


def _running_step(x, y, drop_outliers):
    """A step between two refreshes."""

    @jax.jit
    def step(state, x, y):
        return jax.grad(lambda x: objectives.running_loss(state, [x], [y]), has_aux=True)(x)

    state = objectives.running_init([x], [y], drop_outliers=drop_outliers)
    for _ in range(6):
        _, state = step(state, x, y)
    return partial(step, state, x, y)


def _alignment_step(x, y, drop_outliers):
    step = jax.value_and_grad(lambda x, y: objectives.alignment_loss([x], [y], drop_outliers=drop_outliers))
    return partial(jax.jit(step), x, y)


def _compare(bench, work, with_it, without_it, notes):
    jax.block_until_ready((with_it(), without_it()))
    own, other = seconds([with_it, without_it], 1 if bench.quick else 8 if ON_CPU else 2, once=bench.quick)
    bench.add(work=work, seconds=own, peers=[{"name": "without it", "seconds": other, "ratio": other / own}], **notes)
