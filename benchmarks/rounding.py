"""The rounding of tensor cores, simulated, so that a CPU can check an accelerator's plan."""

import math
import os
from contextlib import contextmanager
from functools import partial
from unittest import mock

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from jaxsim._linalg import basics
from jaxsim._linalg.basics import ONE_PASS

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
    """XY, for matrices or stacks of them."""
    nothing = jnp.zeros((*x.shape[:-1], y.shape[-1]), x.dtype)
    if algorithm == ONE_PASS:  # its operands are cast, which rounds them to nearest on any hardware
        p, q, small = _cut(x, 7, "rounded"), _cut(y, 7, "rounded"), nothing
    elif algorithm == lax.DotAlgorithmPreset.TF32_TF32_F32:
        p, q, small = _cut(x, 10, mode), _cut(y, 10, mode), nothing
    else:
        assert algorithm == lax.DotAlgorithmPreset.BF16_BF16_F32_X3
        p, q = _cut(x, 7, mode), _cut(y, 7, mode)
        small = basics.matmul(_cut(x - p, 7, mode), q) + basics.matmul(p, _cut(y - q, 7, mode))
    return _truncated_sums(small, p, q) if mode == "truncated sums" else small + basics.matmul(p, q)


# `product` as a primitive of JAX, so that the products of a backward pass are simulated too.
_simulated = Primitive("simulated_product")
_simulated.def_impl(product)
_simulated.def_abstract_eval(lambda x, y, **_: jax.core.ShapedArray((*x.shape[:-1], y.shape[-1]), x.dtype))
mlir.register_lowering(_simulated, mlir.lower_fun(product, multiple_results=False))


def _transposed(cotangent, x, y, **options):
    cotangent = ad.instantiate_zeros(cotangent)
    if ad.is_undefined_primal(x):
        return _simulated.bind(cotangent, y.mT, **options), None
    return None, _simulated.bind(x.mT, cotangent, **options)


def _batched(operands, axes, **options):
    size = next(z.shape[axis] for z, axis in zip(operands, axes, strict=True) if axis is not None)
    stacks = (batching.bdim_at_front(z, axis, size) for z, axis in zip(operands, axes, strict=True))
    return _simulated.bind(*stacks, **options), 0


ad.defjvp(
    _simulated,
    lambda dx, x, y, **options: _simulated.bind(dx, y, **options),
    lambda dy, x, y, **options: _simulated.bind(x, dy, **options),
)
ad.primitive_transposes[_simulated] = _transposed
batching.primitive_batchers[_simulated] = _batched


def _dot_general(x, y, dimensions, algorithm, mode):
    """As one stack of matrix products."""
    (x_summed, y_summed), (x_batch, y_batch) = dimensions
    x_free = [axis for axis in range(x.ndim) if axis not in (*x_summed, *x_batch)]
    y_free = [axis for axis in range(y.ndim) if axis not in (*y_summed, *y_batch)]

    def stacked(z, *groups):
        sizes = [math.prod(z.shape[axis] for axis in group) for group in groups]
        return z.transpose([axis for group in groups for axis in group]).reshape(sizes)

    operands = stacked(x, x_batch, x_free, x_summed), stacked(y, y_batch, y_summed, y_free)
    shape = [x.shape[axis] for axis in (*x_batch, *x_free)] + [y.shape[axis] for axis in y_free]
    return _simulated.bind(*operands, algorithm=algorithm, mode=mode).reshape(shape)


@contextmanager
def simulated(mode, hardware="gpu"):
    """Runs that hardware's plan with the operands of its fast products rounded to nearest, or truncated.

    "truncated sums" truncates the operands, and the running sums too.
    """
    jax.clear_caches()
    try:
        with (
            mock.patch.dict(os.environ, JAXSIM_HARDWARE=hardware),
            mock.patch.object(basics, "on_tensor_cores", partial(_dot_general, mode=mode)),
            mock.patch.object(basics, "unless_on_a_cpu", lambda fast, at_full_precision, *operands: fast(*operands)),
        ):
            yield
    finally:
        jax.clear_caches()
