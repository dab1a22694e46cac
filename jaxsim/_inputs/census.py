"""The rule that calls a row an outlier, and the counts from which it follows.

A row is an *outlier* if its norm is above `FACTOR` times the median norm of the layer's counted, non-zero rows. The
norms are those of the raw rows, since huge rows would move a mean.

In a narrow or sparse layer, rare rows carry the signal: a standardised attribute that is 1 in a tenth of the samples
has a ratio of 9. So such a layer has no outliers. A unit counts as *active* where it is positive, which also recognises
one-hot and binary layers after they were centred.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int, Real

from jaxsim._linalg.basics import reduce_partly

FACTOR = 5.0
"""The ordinary rows of GPT-2, BERT, DINOv2 and ResNet-50 stay below 4, and GPT-2's first tokens are above 10."""
MIN_WIDTH = 16
"""A layer with fewer features is narrow."""

# A row is *dense* if it has this many active units, and this share of all units. A layer is sparse unless most of its
# non-zero rows are dense.
_MIN_ACTIVE = 6
_MIN_ACTIVE_SHARE = 0.05

# A norm's bin is its float32 exponent and the first bits of its fraction. So each bin is at most 3% wide.
_FRACTION_BITS = 5
_BINS_PER_OCTAVE = 2**_FRACTION_BITS
_OCTAVES = 256
_BINS = _OCTAVES * _BINS_PER_OCTAVE
_DROPPED_BITS = 23 - _FRACTION_BITS
# One of these two factors keeps the squares within float32, for any entries from 1e-28 to the largest.
_ENLARGEMENT = 2.0**32
_REDUCTION = 2.0**-72


def is_dense(active: Any, width: int) -> Any:
    """Return whether rows with so many active units are dense."""
    return active >= max(_MIN_ACTIVE, _MIN_ACTIVE_SHARE * width)


class RowSizes(NamedTuple):
    """What one pass over a layer tells of each row."""

    norms: Float[Array, "*rows"]
    """They are NaN for a row that is not finite."""
    active: Float[Array, "*rows"]
    """The number of active units."""

    @staticmethod
    def of(x: Real[Array, "..."], feature_axes: Sequence[int], on_one_cpu: bool) -> "RowSizes":
        x = x.astype(jnp.float32)
        terms = [jnp.square(x * _ENLARGEMENT), jnp.square(x * _REDUCTION), jnp.float32(x > 0)]
        if on_one_cpu and feature_axes:
            terms = reduce_partly(terms, ("sum", "sum", "sum"), feature_axes[-1])
        enlarged, reduced, active = (jnp.sum(term, feature_axes) for term in terms)
        norms = jnp.where(enlarged < jnp.inf, jnp.sqrt(enlarged) / _ENLARGEMENT, jnp.sqrt(reduced) / _REDUCTION)
        norms = jnp.where(reduced < jnp.inf, jnp.minimum(norms, np.finfo(np.float32).max), jnp.nan)
        return RowSizes(norms, active)


class Census(NamedTuple):
    """How many counted rows of each layer have each size. The counts of devices or of processes add up.

    Attributes:
        counts: For each layer, the non-zero rows in each bin of norms. Three more columns hold the rows with at most
            one active unit, those with several, and the dense ones. All stand in one array, for a single exchange.
    """

    counts: Int[Array, "layers columns"]

    @staticmethod
    def of(sizes: Sequence[RowSizes], counted: Sequence[Bool[Array, "*rows"]], widths: Sequence[int]) -> "Census":
        """Count the rows of each layer where its mask is true. Rows that are not finite are left out."""
        columns = _BINS + 3
        entries_by_shape: dict[tuple[int, ...], list[tuple[Array, Array]]] = {}
        for layer, ((norms, active), keep, width) in enumerate(zip(sizes, counted, widths, strict=True)):
            norm_bin = lax.bitcast_convert_type(norms, jnp.int32) >> _DROPPED_BITS
            activity_bin = _BINS + jnp.int32(active > 1) + jnp.int32(is_dense(active, width))
            entries = entries_by_shape.setdefault(norms.shape, [])
            for column, is_counted in ((norm_bin, keep & (norms > 0)), (activity_bin, keep & (norms >= 0))):
                entries.append((layer * columns + jnp.where(is_counted, column, 0), jnp.int32(is_counted)))

        # Each scatter is an exchange between devices, so the layers share one. No row axis is reshaped for it.
        counts = jnp.zeros(len(sizes) * columns, jnp.int32)
        for entries in entries_by_shape.values():
            places, ones = (jnp.stack(part) for part in zip(*entries, strict=True))
            counts = counts.at[places].add(ones, mode="promise_in_bounds", wrap_negative_indices=False)
        return Census(counts.reshape(len(sizes), columns))

    @property
    def rows(self) -> Int[Array, " layers"]:
        """The number of rows, including the zero ones."""
        return self.counts[:, _BINS:].sum(axis=1)

    @property
    def dense_rows(self) -> Int[Array, " layers"]:
        return self.counts[:, -1]

    @property
    def like_labels(self) -> Bool[Array, " layers"]:
        """Whether half of the rows or more have one active unit at most, as one-hot labels and attributes do."""
        return 2 * self.counts[:, _BINS] >= self.rows

    def may_copy_labels(self, sizes: Sequence[int], in_use: Bool[Array, " layers"]) -> Bool[Array, " layers"]:
        """Return which layers of a loss are trained on labels, so that their rare rows may carry the signal too.

        Those are all students if a teacher is like labels, and with a single set of layers, all if any is. `sizes`
        holds the number of layers on each side.
        """
        numbers = np.arange(sum(sizes))
        is_student = numbers < sizes[0]
        is_teacher = numbers >= sum(sizes[:-1])
        return jnp.any(self.like_labels & in_use & is_teacher) & is_student

    def limits(self, factor: float | Array) -> Float[Array, " layers"]:
        """Return the norm above which a row is an outlier. It is infinite for a sparse layer."""
        by_octave = self.counts[:, :_BINS].reshape(-1, _OCTAVES, _BINS_PER_OCTAVE)
        octave_counts = by_octave.sum(axis=2)
        non_zero_rows = octave_counts.sum(axis=1)

        # The median is found in two steps, since a running sum over all bins would slow a small batch down.
        octave, rank = _locate(octave_counts, rank=(non_zero_rows - 1) // 2)
        bin_counts = jnp.take_along_axis(by_octave, octave[:, None, None], axis=1, mode="clip")[:, 0]
        place, rank = _locate(bin_counts, rank)
        rows_in_bin = jnp.take_along_axis(bin_counts, place[:, None], axis=1, mode="clip")[:, 0]

        # The rows of the median's bin are taken to be spread evenly over it.
        share_of_bin = (jnp.float32(rank) + 0.5) / jnp.float32(jnp.maximum(rows_in_bin, 1))
        bits = ((octave * _BINS_PER_OCTAVE + place) << _DROPPED_BITS) + jnp.int32(share_of_bin * 2**_DROPPED_BITS)
        median = lax.bitcast_convert_type(bits, jnp.float32)
        return jnp.where(2 * self.dense_rows > non_zero_rows, factor * median, jnp.inf)


def _locate(
    counts: Int[Array, "layers bins"], rank: Int[Array, " layers"]
) -> tuple[Int[Array, " layers"], Int[Array, " layers"]]:
    """Return the bin that holds the row of this rank, counted from 0, and the row's rank within that bin."""
    is_before = jnp.cumsum(counts, axis=1) <= rank[:, None]
    return is_before.sum(axis=1, dtype=jnp.int32), rank - jnp.sum(counts, axis=1, where=is_before)
