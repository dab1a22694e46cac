"""Groups of rows that are not independent, such as the tokens of one sequence or the repeats of one stimulus."""

import math
from dataclasses import dataclass, field, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Int

from jaxsim._inputs.arrays import AnyArray, is_traced, to_numpy
from jaxsim._inputs.dependence import warn_if_rows_are_dependent
from jaxsim._inputs.labels import is_missing, unmasked_rows
from jaxsim._inputs.layers import Layers, indexes_of, require_one_order
from jaxsim._inputs.rows import Inputs, Layout
from jaxsim._limits import allowed_bytes, require_memory

_PADDED_COPIES = 4  # gathered, centred, and the two factors of a kernel

NO_GROUP = -1
"""The group of a row that is known to be masked, and of a place that holds no row."""


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Groups:
    """The group of each reduced row.

    Attributes:
        codes: The rank of each row's id among the sorted ids, or `NO_GROUP`.
        count: The number of distinct ids.
    """

    codes: Int[AnyArray, " rows"]
    count: int = field(metadata={"static": True})

    def sizes(self) -> Int[np.ndarray, " groups"]:
        codes = np.asarray(self.codes)
        return np.bincount(codes[codes != NO_GROUP], minlength=self.count)

    def padded(self) -> Int[np.ndarray, "groups largest"]:
        """Return the rows of each group in their order, followed by `NO_GROUP` up to the size of the largest."""
        return self._placed(np.arange(self.count), np.zeros(self.count, int))

    def packed(self) -> Int[np.ndarray, "bins largest"]:
        """Like `padded`, but small groups share a *bin*, so that at least about half of the places hold a row."""
        sizes = self.sizes()
        capacity = sizes.max()
        bins = np.zeros(self.count, int)
        starts = np.zeros(self.count, int)
        current_bin = 0
        filled = 0
        for group in np.argsort(-sizes, kind="stable"):
            if filled + sizes[group] > capacity:
                current_bin += 1
                filled = 0
            bins[group] = current_bin
            starts[group] = filled
            filled += sizes[group]
        return self._placed(bins, starts)

    def _placed(self, bins: np.ndarray, starts: np.ndarray) -> Int[np.ndarray, "bins largest"]:
        """Write the rows of each group into its bin, from its start on."""
        codes = np.asarray(self.codes)
        sizes = self.sizes()
        rows = np.flatnonzero(codes != NO_GROUP)
        rows = rows[np.argsort(codes[rows], kind="stable")]
        groups = codes[rows]
        ranks = np.arange(len(rows)) - (np.cumsum(sizes) - sizes)[groups]
        places = np.full((bins.max() + 1, max(sizes.max(), 1)), NO_GROUP, np.int32)
        places[bins[groups], starts[groups] + ranks] = rows
        return places


def as_groups(groups: Any, layers: Layers, inputs: Inputs) -> Groups | None:
    """Check the user's ids against the layers, and number them. Masked rows may have any id, or none.

    With reduce="tokens" there may be one id for each position, or one for each sequence.
    """
    if groups is None:
        return None
    if is_traced(groups):
        raise TypeError(
            "groups decides the shapes of the work, so it cannot be traced. Under jit, close over a NumPy array."
        )
    require_one_order([*layers.indexes, *indexes_of({"groups": groups})])
    ids = to_numpy(groups)
    shape = inputs.layout.samples(layers.shapes[0])
    rows = math.prod(shape)
    if ids.shape not in (shape, shape[:1], (rows,)):
        raise ValueError(
            f"groups has shape {ids.shape}, but {layers.describe(0)} needs one id a sample: shape {shape}."
        )
    ids = ids.ravel().repeat(rows // ids.size)

    is_counted = np.zeros(rows, bool)
    is_counted[unmasked_rows(inputs, shape)] = True
    if ids.dtype == object:
        has_id = np.array([not is_missing(entry) for entry in ids])
    else:
        has_id = ids == ids  # This is false for NaN, and for a date that is missing.
    if np.any(is_counted & ~has_id):
        raise ValueError("groups has a missing value (None or NaN). Give that sample an id, or mask it out.")

    codes = np.full(rows, NO_GROUP)
    distinct, codes[has_id] = _sorted_ids(ids[has_id])
    present = distinct[np.unique(codes[is_counted])]
    if len(present) == 1:
        raise ValueError(f"groups needs at least two ids, but every counted sample has {present.tolist()[0]!r}.")
    return Groups(np.where(is_counted, codes, NO_GROUP).astype(np.int32), max(len(distinct), 2))


def _sorted_ids(ids: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the distinct ids and the rank of each id. Objects that cannot be compared are sorted as text."""
    try:
        return np.unique(ids, return_inverse=True)
    except TypeError:
        return np.unique([repr(entry) for entry in ids], return_inverse=True)


def groups_or_warning(groups: Any, sets: list[Layers], inputs: Inputs) -> Groups | None:
    """Check the ids as `as_groups` does. Without any, warn if the rows look as if they needed some."""
    if groups is None:
        warn_if_rows_are_dependent(sets, inputs)
    return as_groups(groups, sets[0], inputs)


def padded_groups(groups: Groups | None, inputs: Inputs) -> Int[np.ndarray, "groups largest"] | None:
    """Return the argument of `as_sequences`, or refuse groups whose padded copy would be far larger than the layers."""
    if groups is None:
        return None
    largest = int(groups.sizes().max())
    row_bytes = sum(map(sum, inputs.widths)) * inputs.dtype.itemsize
    require_memory(
        _PADDED_COPIES * groups.count * largest * row_bytes,
        allowed_bytes(None, inputs.samples * row_bytes),
        f"Padding {groups.count:,} groups to the {largest:,} rows of the largest",
        "Mask some rows of the largest groups, or use stats.pairwise_standard_error, which does not pad.",
    )
    return groups.padded()


def as_sequences(inputs: Inputs, padded: Int[AnyArray, "groups largest"] | None) -> Inputs:
    """Arrange the rows so that each group is a padded sequence of tokens. None leaves the inputs as they are."""
    if padded is None:
        return inputs
    rows = inputs.reduced()
    sides = jax.tree.map(lambda x: jnp.take(x, padded, axis=1, mode="clip"), rows.sides)
    mask = padded != NO_GROUP
    if rows.mask is not None:
        mask &= jnp.take(rows.mask, padded, mode="clip")
    return replace(rows, sides=sides, mask=mask, layout=Layout("tokens"))
