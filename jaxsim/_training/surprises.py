"""Recognises a batch that does not belong with a running loss's past.

Moments are means of squares. So one batch at a hundred times the usual size, or a past at a hundred times the present
size, would outweigh all else for a thousand steps. Two ratios show such a batch. Each compares a root mean square of
its rows with that of the past's rows, about the past's mean or about 0. While the data stays the same, the square of
each has a mean of 1, however small or correlated the batches are.
"""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from jaxsim._inputs.census import MIN_WIDTH, Census
from jaxsim._linalg.basics import safe_divide
from jaxsim._moments.moments import Contents, Frame, Totals

# In a wide and dense layer, a batch is a surprise if a ratio is beyond this factor.
_TOLERANCE = 3.0
# A narrow or sparse layer varies more from batch to batch.
_LOOSE_TOLERANCE = 15.0
# So does a batch with fewer rows than this. The tolerance grows in proportion to the shortfall.
_ENOUGH_ROWS = 8


class Surprise(NamedTuple):
    """For each layer, how a batch differs from the past."""

    is_far: Bool[Array, " layers"]
    """Its rows lie far out, so that they would swamp the moments."""
    is_small: Bool[Array, " layers"]
    """Its rows are so small that the past would swamp them."""


def surprise_of(
    batch: Totals, past: Totals, census: Census, contents: Contents, in_use: Bool[Array, " layers"]
) -> Surprise:
    """Compare the totals of a batch, whose rows the `census` describes, with the past's in the layers `in_use`.

    Both must be `normalised`, so that each layer's scale is its spread.
    """
    spread, gap, size = (jnp.stack(part) for part in zip(*map(_ratios, batch.frames, past.frames), strict=True))
    distance = jnp.hypot(spread, gap)
    few_rows = jnp.maximum(safe_divide(_ENOUGH_ROWS, batch.rows), 1)

    # With a rare attribute or class, one batch may be constant and the next a hundred times its size. So in labels,
    # and in the layers that learn them, no size is a surprise.
    has_any_size = census.like_labels | census.may_copy_labels(contents.sizes, in_use)
    is_dense = (2 * census.dense_rows > census.rows) & (np.array(contents.layer_widths) >= MIN_WIDTH)
    tolerance = few_rows * jnp.select([has_any_size, is_dense], [jnp.inf, _TOLERANCE], _LOOSE_TOLERANCE)

    # Rare rows would widen a batch more than they move its mean. So a move of the whole batch shows in any layer.
    has_moved = (spread > 0) & (gap > few_rows * _TOLERANCE * jnp.maximum(spread, 1))
    is_compared = in_use & (past.scales > 0)
    return Surprise(
        is_far=is_compared & ((distance > tolerance) | has_moved),
        is_small=is_compared & (jnp.minimum(distance, size) < 1 / tolerance),
    )


def _ratios(batch: Frame, past: Frame) -> tuple[Float[Array, ""], Float[Array, ""], Float[Array, ""]]:
    """Return the batch's spread and the gap between the means, in units of the past's spread; and its relative size."""

    def length(vector: Float[Array, " d"]) -> Float[Array, ""]:
        return jnp.linalg.norm(safe_divide(vector, past.scale))

    spread = safe_divide(batch.scale, past.scale)
    gap = length((batch.mean - past.mean).sum(axis=0))
    size = jnp.hypot(spread, length(batch.mean[0])) / jnp.hypot(1, length(past.mean[0]))
    return spread, gap, size
