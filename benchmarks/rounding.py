"""The rounding of tensor cores, simulated, so that a CPU can check an accelerator's plan."""

import os
from contextlib import contextmanager
from functools import partial
from unittest import mock

import jax
import jax.numpy as jnp
from jax import lax

from jaxsim._linalg import basics

MODES = ("rounded", "truncated", "truncated sums")
_TERMS = 8  # that a tensor core adds before it cuts its running sum: 8 in TF32, and 16 in bfloat16


def _cut(x, bits, mode):
    """`x` with so many bits of its fraction."""
    if mode == "rounded":
        return lax.reduce_precision(x, 8, bits)
    return lax.bitcast_convert_type(lax.bitcast_convert_type(x, jnp.int32) & -(1 << 23 - bits), jnp.float32)


def _truncated_sums(start, x, y):
    """start + XY, with the running sum cut toward zero."""
    terms = x.shape[-1] + -x.shape[-1] % _TERMS
    x, y = (jnp.moveaxis(basics.pad_to(z, terms).reshape(*z.shape[:-1], -1, _TERMS), -2, 0) for z in (x, y.mT))

    def add(total, pieces):
        total, error = basics.two_sum(total, basics.matmul(pieces[0], pieces[1].mT))
        too_large = jnp.sign(error) * jnp.sign(total) < 0
        return lax.bitcast_convert_type(lax.bitcast_convert_type(total, jnp.int32) - too_large, jnp.float32), None

    return lax.scan(add, start, (x, y))[0]


def product(x, y, algorithm, mode):
    if algorithm == lax.DotAlgorithmPreset.TF32_TF32_F32:
        p, q = _cut(x, 10, mode), _cut(y, 10, mode)
        small = jnp.zeros((*x.shape[:-1], y.shape[-1]), x.dtype)
    else:
        assert algorithm == lax.DotAlgorithmPreset.BF16_BF16_F32_X3
        p, q = _cut(x, 7, mode), _cut(y, 7, mode)
        small = basics.matmul(_cut(x - p, 7, mode), q) + basics.matmul(p, _cut(y - q, 7, mode))
    return _truncated_sums(small, p, q) if mode == "truncated sums" else small + basics.matmul(p, q)


@contextmanager
def simulated(mode, hardware="gpu"):
    """Runs that hardware's plan with the operands of its fast products rounded to nearest, or truncated.

    "truncated sums" truncates the operands, and the running sums too.
    """
    jax.clear_caches()
    try:
        with (
            mock.patch.dict(os.environ, JAXSIM_HARDWARE=hardware),
            mock.patch.object(basics, "on_tensor_cores", partial(product, mode=mode)),
        ):
            yield
    finally:
        jax.clear_caches()
