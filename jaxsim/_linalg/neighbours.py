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
_FAR = -100  # the bias of a row that does not count; all other scores lie between −6 and 4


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
        spread = jnp.sum(counted.zero_others(unit - counted.first_row(lambda row: unit[row])[None]) ** 2, axis=1).max()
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
    x = _search_space(directions, counted)
    blocks, places = search_blocks(len(queries), len(x)), jnp.arange(k)[None]

    def block(i: Array) -> Array:
        own = blocks.cut(queries, i)
        scores = matmul(lax.dynamic_slice_in_dim(x, own[0], len(own)).at[:, -1].set(1), x.T)
        # A row is left out of its own results, which saves a pass over the scores.
        found = lax.top_k(scores, min(k + 1, len(x)))[1]
        itself = jnp.where(found == own[:, None], jnp.arange(found.shape[1])[None], k).min(axis=1, keepdims=True)
        return then(jnp.take_along_axis(found, places + (places >= itself), axis=1, mode="clip"))

    return blocks.join(lax.map(block, jnp.arange(blocks.count)))


def _search_space(directions: Directions, counted: Counted) -> Float[Array, "n d+1"]:
    """Vectors, and in a last column a bias, such that xᵢ·xⱼ + biasⱼ orders the j as the cosine does.

    Where all rows point nearly the same way, their cosines round to a few values near 1. The distances of
    the unit vectors give the same order, and keep their digits once the mean is removed.
    """
    unit = lax.stop_gradient(directions.unit)
    mean = divide(unit.sum(axis=0), counted.count.astype(unit.dtype))
    narrow = (jnp.sum(mean * mean) > 0.9) & ~directions.zero.any()
    x = unit - jnp.where(narrow, mean, 0)[None]
    bias = jnp.where(counted.mask, jnp.where(narrow, -jnp.sum(x * x, axis=1) / 2, 0), _FAR)
    return jnp.pad(x, ((0, 0), (0, 1))) + jnp.pad(bias[:, None], ((0, 0), (x.shape[1], 0)))  # a join would copy x
