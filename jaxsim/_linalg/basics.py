"""Full-precision products, guarded scalar operations and loops that sum."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, ArrayLike, Float

PRECISION = lax.Precision.HIGHEST


def matmul(x: Float[Array, "... i j"], y: Float[Array, "... j k"]) -> Float[Array, "... i k"]:
    """The library's only matrix product. The default precision is TF32 on GPUs and bfloat16 on TPUs."""
    return jnp.matmul(x, y, precision=PRECISION)


def transposed(x: Float[Array, "i j"]) -> Float[Array, "j i"]:
    """Xᵀ as a copy of its own, which makes each of several products with it faster on a CPU."""
    return lax.optimization_barrier(lax.optimization_barrier(x).T)


@jax.custom_jvp
def gram(x: Float[Array, "... n d"]) -> Float[Array, "... n n"]:
    """XXᵀ, with a derivative that takes one product instead of two."""
    return matmul(x, x.mT)


@gram.defjvp
def _gram_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    half = matmul(tangents[0], primals[0].mT)
    return gram(primals[0]), half + half.mT


def eps(x: Array) -> float:
    return float(jnp.finfo(x.dtype).eps)


def sum_squares(x: Float[Array, "... i j"]) -> Float[Array, "..."]:
    return jnp.sum(x * x, axis=(-2, -1))


def divide(x: ArrayLike, y: Array) -> Array:
    """x / y where y is positive, and 0 with a zero derivative elsewhere."""
    return jnp.where(y > 0, x / jnp.where(y > 0, y, 1), 0)


def root(x: Array) -> Array:
    """√x where x is positive, and 0 with a zero derivative elsewhere."""
    return jnp.where(x > 0, jnp.sqrt(jnp.where(x > 0, x, 1)), 0)


def with_value(x: Array, value: Array) -> Array:
    """Exactly `value`, with the derivatives of `x`."""
    return lax.stop_gradient(value) + (x - lax.stop_gradient(x))


def clip(x: Array, low: float, high: float | None) -> Array:
    """Remove rounding error beyond a range, without flattening the derivatives at its ends."""
    return with_value(x, jnp.clip(x, low, high))


def two_sum(x: Array, y: Array) -> tuple[Array, Array]:
    """The rounded sum and its exact rounding error."""
    total = x + y
    part = total - x
    return total, (x - (total - part)) + (y - part)


def loop(step: Callable[[Any], Any], xs: Any) -> Any:
    """`lax.map` that keeps no step's work for the backward pass."""
    if len(jax.tree.leaves(xs)[0]) == 1:
        return jax.tree.map(lambda y: y[None], step(jax.tree.map(lambda x: x[0], xs)))
    return lax.map(jax.checkpoint(step, prevent_cse=False), xs)


def fold(step: Callable[[Any], Any], count: int, combine: Callable[[Any, Any], Any] | None = None) -> Any:
    """Sum (or `combine`) `step(i)` over `range(count)`, keeping no step's work for the backward pass."""
    if count == 1:
        return step(0)
    combine = combine or (lambda total, term: jax.tree.map(jnp.add, total, term))
    step = jax.checkpoint(step, prevent_cse=False)
    # Only the type of this call is used. Under shard_map it includes the axes over which the terms vary.
    zeros = jax.tree.map(jnp.zeros_like, step(jnp.int32(0)))
    indices = jnp.arange(count, dtype=jnp.int32)
    return lax.scan(lambda total, i: (combine(total, step(i)), None), zeros, indices)[0]


def compensated_fold(step: Callable[[Any], Array], count: int) -> Array:
    """`fold` for many small terms: the rounding error does not grow with `count`."""

    def add(total: tuple[Array, Array], term: tuple[Array, Array]) -> tuple[Array, Array]:
        return two_sum(total[0], total[1] + term[0])

    return fold(lambda i: (step(i),) * 2, count, add)[0]
