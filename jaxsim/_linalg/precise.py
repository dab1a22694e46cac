"""A product with more digits than float32 sums keep, for a small result of huge terms."""

import math

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from jaxsim._linalg.basics import matmul, two_sum, with_value


def _leading(x: Array, axis: int) -> Array:
    """The leading bits of `x`, on one grid along `axis`: so few that sums of their products are exact."""
    digits = jnp.finfo(x.dtype).nmant + 1
    kept = (digits - math.ceil(math.log2(x.shape[axis]))) // 2
    huge = jnp.abs(x).max(axis=axis, keepdims=True) * 2.0 ** (digits - kept + 1)
    return (x + huge) - huge


def _product(x: Float[Array, "i j"], y: Float[Array, "j k"]) -> tuple[Array, Array]:
    """XY as a rounded value and a remainder, together about 7 bits better than one product (Ozaki et al. 2012)."""
    p, q = _leading(x, 1), _leading(y, 0)
    return two_sum(matmul(p, q), matmul(p, y - q) + matmul(x - p, y))


def in_axes(c: Float[Array, "d e"], u: Float[Array, "d r"], v: Float[Array, "e s"]) -> Float[Array, "r s"]:
    """UᵀCV. In plain products, the rounding of C's huge entries would drown the small entries of the result."""
    fixed_c, fixed_u, fixed_v = lax.stop_gradient((c, u, v))
    high, low = _product(fixed_c, fixed_v)
    first, second = _product(fixed_u.T, high)
    return with_value(matmul(u.T, matmul(c, v)), first + (second + matmul(fixed_u.T, low)))
