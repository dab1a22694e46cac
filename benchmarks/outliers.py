"""What the search for huge rows adds to a loss, and the warning of them to `pairwise`."""

import time
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

import jaxsim
from benchmarks.activations import synthetic
from benchmarks.harness import ON_CPU, seconds
from benchmarks.speed import two_sets
from jaxsim import objectives
from jaxsim._inputs.checks import checked_inputs
from jaxsim._inputs.huge_rows import warn_if_outliers_dominate
from jaxsim._inputs.layers import layer_sets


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
            _warning(bench, f"CKA outside jit, 13 x 13, n = {len(a[0]):,}, {title}", *sets, notes)


def _warning(bench, work, a, b, notes):
    """The check is timed alone, since it is smaller than the noise in the time of the whole call."""
    sets = layer_sets(None, a=a, b=b)
    check = partial(warn_if_outliers_dominate, sets, checked_inputs(sets, None, "flatten", -1))
    whole, part = _medians(bench, partial(jaxsim.pairwise, a, b), check)
    _add(bench, work, whole, whole - part, notes)


def _losses(bench, x, y, notes):
    size = f"{len(x):,} x {x.shape[1]:,} and {y.shape[1]:,}"
    x, y = jax.device_put((x, y))
    for work, step in (("a running NBS step", _running_step), ("alignment_loss by CKA", _alignment_step)):
        _add(bench, f"{work}, {size}", *_medians(bench, step(x, y, True), step(x, y, False)), notes)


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


def _medians(bench, *calls):
    """The differences are small, so single calls take turns for some seconds."""
    jax.block_until_ready([call() for call in calls])
    deadline = time.perf_counter() + (6 if ON_CPU else 1)
    times = []
    while not times or (time.perf_counter() < deadline and not bench.quick):
        times.append(seconds(calls, 1, once=True))
    return np.median(times, axis=0)


def _add(bench, work, with_it, without_it, notes):
    peer = {"name": "without it", "seconds": without_it, "ratio": without_it / with_it}
    bench.add(work=work, seconds=with_it, peers=[peer], **notes)
