"""Each row's nearest other rows by cosine distance, without an n x n array.

Rows are ranked by a score that comes from one matrix product. Where rounding leaves the order of those scores in
doubt, the row is ranked again from the differences of the unit vectors.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from jaxsim._linalg.basics import eps, matmul, safe_divide, safe_sqrt
from jaxsim._linalg.blocks import Blocks
from jaxsim._linalg.centring import RowMask
from jaxsim._linalg.distances import by_differences, for_each_marked

# A block of queries holds this many scores at once, but never has fewer rows than make an efficient product.
_SCORES_PER_BLOCK = 2**22
_MIN_BLOCK_ROWS = 256
# A GPU finds at most this many largest entries without sorting whole rows.
_GPU_TOP_K = 16

# The scores of unmasked rows lie between −6 and 4. A masked row gets a bias that puts it far below them, and a row
# that must not be chosen at all gets a score that is lower still.
_MASKED_BIAS = -100
_EXCLUDED_SCORE = 2 * _MASKED_BIAS
_MIN_UNMASKED_SCORE = _MASKED_BIAS / 2

# Two scores within this many rounding errors do not show which of their rows is nearer.
_SCORE_TOLERANCE = 4
# Two distances within this many rounding errors are tied.
_TIE_TOLERANCE = 16
# Two unit vectors within this many rounding errors point the same way.
_DIRECTION_TOLERANCE = 4
# Unit vectors whose mean has a larger squared norm than this point nearly the same way (see `_search_space`).
_NARROW_MEAN_SQUARED_NORM = 0.9


class Directions(NamedTuple):
    """The rows of a layer as unit vectors.

    Attributes:
        unit: The unit vectors. Zero rows and masked rows are zero.
        zero: Which unmasked rows are zero. Such a row has no direction, and lies at cosine distance 1 from every other.
        usable: False if an unmasked value is not finite, or if all rows point the same way.
    """

    unit: Float[Array, "n d"]
    zero: Bool[Array, " n"]
    usable: Bool[Array, ""]

    @staticmethod
    def of(z: Float[Array, "n d"], row_mask: RowMask) -> "Directions":
        """Scale the unmasked rows of `z` to length 1. If any of their values is not finite, all rows become zero."""
        z = row_mask.zero_masked(z)
        # One pass finds each row's scale, the zero rows, and whether all values are finite.
        largest = lax.stop_gradient(jnp.where(jnp.isnan(z), jnp.inf, jnp.abs(z))).max(axis=1)
        finite = jnp.isfinite(largest).all()
        z = jnp.where(finite, z, 0) * safe_divide(1, largest)[:, None]
        unit = z * safe_divide(1, safe_sqrt(jnp.sum(z * z, axis=1, keepdims=True)))

        first = row_mask.first_row(lambda index: unit[index])
        squared_spread = jnp.sum(row_mask.zero_masked(unit - first[None]) ** 2, axis=1).max()
        return Directions(
            unit=unit,
            zero=row_mask.mask & ((largest == 0) | ~finite),
            usable=squared_spread > (_DIRECTION_TOLERANCE * eps(z)) ** 2,
        )


def search_blocks(queries: int, samples: int) -> Blocks:
    """Return the blocks in which `nearest` searches for the neighbours of `queries` rows among `samples` rows."""
    return Blocks.of(queries, max(_SCORES_PER_BLOCK // samples, _MIN_BLOCK_ROWS))


def nearest(
    directions: Directions,
    row_mask: RowMask,
    sizes: Sequence[int],
    queries: Int[Array, " m"],
    then: Callable[[Int[Array, "rows k"]], Array] = lambda neighbours: neighbours,
) -> tuple[Array, Bool[Array, " m"]]:
    """Find the nearest unmasked other rows of each query. Ties go to the lower index.

    Args:
        directions: All rows, as unit vectors.
        row_mask: The rows that may be neighbours.
        sizes: The sizes of the neighbourhoods. For each size k, a query's first k neighbours are its k nearest.
        queries: The indices of consecutive rows whose neighbours are wanted.
        then: A function that maps the neighbours of one block of queries at a time, so that they need not all be held.

    Returns:
        The indices of each query's `max(sizes)` neighbours, or what `then` makes of them; and for each query, whether
        a tie decided which rows they are.
    """
    x = _search_space(directions, row_mask)
    blocks = search_blocks(len(queries), len(x))
    boundaries = np.array(sizes)

    def search_block(block_index: Array) -> tuple[Array, Array]:
        block_queries = blocks.cut(queries, block_index)
        vectors = lax.dynamic_slice_in_dim(x, block_queries[0], len(block_queries))
        # A 1 in place of the query's own bias makes the product add the bias of the other row.
        scores = matmul(vectors.at[:, -1].set(1), x.T)
        scores = scores.at[jnp.arange(len(block_queries)), block_queries].set(_EXCLUDED_SCORE)
        top_scores, neighbours = _largest_and_next(scores, max(sizes))

        # A vector from which the mean was removed has the bias −‖x‖² / 2. Any other is taken to have norm 1.
        biases = vectors[:, -1]
        squared_norms = jnp.where(biases < 0, -2 * biases, 1)
        noise = _SCORE_TOLERANCE * eps(x) * (squared_norms + jnp.abs(top_scores[:, 0]))

        # A neighbourhood is in doubt if its last row and the first unmasked row outside it score alike.
        last_inside = top_scores[:, boundaries - 1]
        first_outside = top_scores[:, boundaries]
        is_close = (last_inside - first_outside <= noise[:, None]) & (first_outside > _MIN_UNMASKED_SCORE)
        is_unsure = is_close.any(axis=1) & row_mask.mask[block_queries] & directions.usable

        def rank_again(row: Array, results: tuple[Array, Array]) -> tuple[Array, Array]:
            neighbours, is_tied = results
            last_neighbour_score = top_scores[row, -2]
            candidates = scores[row] >= jnp.maximum(last_neighbour_score - noise[row], _MIN_UNMASKED_SCORE)
            row_neighbours, row_is_tied = _nearest_among(candidates, block_queries[row], x, directions.zero, sizes)
            return neighbours.at[row].set(row_neighbours), is_tied.at[row].set(row_is_tied)

        neighbours, is_tied = for_each_marked(is_unsure, rank_again, (neighbours, jnp.zeros_like(is_unsure)))
        return then(neighbours), is_tied

    per_block = lax.map(search_block, jnp.arange(blocks.count))
    return jax.tree.map(blocks.join, per_block)


def _nearest_among(
    candidates: Bool[Array, " n"],
    query: Int[Array, ""],
    x: Float[Array, "n columns"],
    is_zero: Bool[Array, " n"],
    sizes: Sequence[int],
) -> tuple[Int[Array, " k"], Bool[Array, ""]]:
    """Return the nearest `candidates` of one row of the search space `x`, and whether a tie decided which they are.

    The distances come from the differences of the unit vectors, which keep the digits of small angles.
    """
    distances = by_differences(x[query, :-1], x, candidates)
    # A zero row lies at cosine distance 1, which is a squared distance of 2 between unit vectors.
    distances = jnp.where(candidates & (is_zero | is_zero[query]), 2, distances)
    negated_smallest, _ = _largest(-distances, max(sizes))
    smallest = -negated_smallest

    is_tied = jnp.bool(False)
    for size in sizes:
        # Distances that tie with the neighbourhood's radius are made equal to it, so that the lower index wins.
        radius = smallest[size - 1]
        distances = jnp.where(jnp.abs(distances - radius) <= _TIE_TOLERANCE * eps(x) * radius, radius, distances)
        is_tied |= (jnp.sum(distances <= radius) > size) & jnp.isfinite(radius)
    _, neighbours = _largest(-distances, max(sizes))
    return neighbours, is_tied


def _largest_and_next(scores: Float[Array, "m n"], k: int) -> tuple[Float[Array, "m k+1"], Int[Array, "m k"]]:
    """Return the k + 1 largest scores of each row, and the indices of the first k."""
    if k not in (_GPU_TOP_K, scores.shape[1]):
        values, indices = _largest(scores, k + 1)
        return values, indices[:, :k]
    # Asking for one more would make a GPU sort whole rows, or would exceed the row. So a maximum finds the next score.
    values, indices = _largest(scores, k)
    others = scores.at[jnp.arange(len(scores))[:, None], indices].set(_EXCLUDED_SCORE)
    return jnp.concatenate([values, others.max(axis=1, keepdims=True)], axis=1), indices


def _largest(x: Float[Array, "... n"], k: int) -> tuple[Float[Array, "... k"], Int[Array, "... k"]]:
    """Return `lax.top_k(x, k)`, behind optimisation barriers.

    XLA writes `top_k` as a slice of a sort, and would sort in full if it merged a later slice with that one.
    """
    values, indices = lax.top_k(x, k)
    # Each result has its own barrier, since XLA aborts if one barrier takes both results in a sharded program.
    return lax.optimization_barrier(values), lax.optimization_barrier(indices)


def _search_space(directions: Directions, row_mask: RowMask) -> Float[Array, "n columns"]:
    """Return vectors, with a bias in a last column, such that xᵢ·xⱼ + biasⱼ orders the rows j as the cosine does.

    If all rows point nearly the same way, their cosines round to a few values near 1. The distances of the unit
    vectors give the same order, and keep their digits once the mean is removed. The bias is then −‖xⱼ‖² / 2.
    """
    unit = lax.stop_gradient(directions.unit)
    mean = safe_divide(unit.sum(axis=0), row_mask.count.astype(unit.dtype))
    is_narrow = (jnp.sum(mean * mean) > _NARROW_MEAN_SQUARED_NORM) & ~directions.zero.any()
    x = unit - jnp.where(is_narrow, mean, 0)[None]
    bias = jnp.where(is_narrow, -jnp.sum(x * x, axis=1) / 2, 0)
    bias = jnp.where(row_mask.mask, bias, _MASKED_BIAS)
    # The two parts are padded and added, since a concatenation would copy x.
    return jnp.pad(x, ((0, 0), (0, 1))) + jnp.pad(bias[:, None], ((0, 0), (x.shape[1], 0)))
