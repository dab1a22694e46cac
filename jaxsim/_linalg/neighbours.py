"""Each row's nearest other rows by cosine distance, without an n x n array."""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from jaxsim._linalg.basics import divide, eps, matmul, unit_rows
from jaxsim._linalg.blocks import Blocks
from jaxsim._linalg.centring import Counted

_SCORES = 2**22  # similarities held at once
_ROWS = 256  # but never of fewer rows than make an efficient product


class Directions(NamedTuple):
    """Unit vectors. A zero row has no direction, and lies at cosine distance 1 from every other."""

    unit: Float[Array, "n d"]
    zero: Bool[Array, " n"]
    usable: Bool[Array, ""]
    """False if a counted value is not finite, or if all rows point the same way."""

    @staticmethod
    def of(z: Float[Array, "n d"], counted: Counted) -> "Directions":
        z = counted.zero_others(z)
        finite = jnp.isfinite(z).all()
        z = jnp.where(finite, z, 0)
        unit = unit_rows(z)
        spread = jnp.sum(counted.zero_others(unit - unit[counted.mask.argmax()][None]) ** 2, axis=1).max()
        return Directions(unit, counted.mask & jnp.all(z == 0, axis=1), spread > (4 * eps(z)) ** 2)


def search_blocks(queries: int, samples: int) -> Blocks:
    return Blocks.of(queries, max(_SCORES // samples, _ROWS))


def nearest(
    directions: Directions,
    counted: Counted,
    k: int,
    queries: Int[Array, " m"],
    then: Callable[[Int[Array, "rows k"]], Array] = lambda found: found,
) -> Array:
    """The k nearest counted others of the consecutive rows `queries`, nearest first. Ties go to the lower index.

    `then` maps them a block of rows at a time, so that they need not all be held.
    """
    x, bias = _search_space(directions, counted)
    blocks = search_blocks(len(queries), len(x))

    def block(i: Array) -> Array:
        own = blocks.cut(queries, i)
        scores = matmul(lax.dynamic_slice_in_dim(x, own[0], len(own)), x.T) + bias[None]
        return then(lax.top_k(jnp.where(own[:, None] == jnp.arange(len(x))[None], -jnp.inf, scores), k)[1])

    return blocks.join(lax.map(block, jnp.arange(blocks.count)))


def _search_space(directions: Directions, counted: Counted) -> tuple[Float[Array, "n d"], Float[Array, " n"]]:
    """Vectors and a bias such that xᵢ·xⱼ + biasⱼ orders the j as the cosine does.

    Where all rows point nearly the same way, their cosines round to a few values near 1. The distances of
    the unit vectors give the same order, and keep their digits once the mean is removed.
    """
    unit = lax.stop_gradient(directions.unit)
    mean = divide(unit.sum(axis=0), counted.count.astype(unit.dtype))
    narrow = (jnp.sum(mean * mean) > 0.9) & ~directions.zero.any()
    x = unit - jnp.where(narrow, mean, 0)[None]
    return x, jnp.where(counted.mask, jnp.where(narrow, -jnp.sum(x * x, axis=1) / 2, 0), -jnp.inf)
