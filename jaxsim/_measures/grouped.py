"""Debiased CKA of rows that come in groups. It leaves out the pairs of rows within a group, and not only the diagonal.

A layer's *kernel* is then Kᵢⱼ + uᵢ + uⱼ between rows of different groups, and 0 within a group. The offsets u make each
of its rows sum to 0. `_engine/debiased/grouped.py` has the route.
"""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from jaxsim._inputs.arrays import AnyArray
from jaxsim._inputs.groups import NO_GROUP, Groups
from jaxsim._linalg.basics import ceil_div, safe_divide
from jaxsim._measures.base import BaseMeasure, Finished, Sums
from jaxsim._measures.debiased import DebiasedCKA

MIN_GROUPS = DebiasedCKA.min_rows
_BLOCK_ROWS = 128  # Larger blocks would mostly form entries that lie between small groups, and are not needed.


@dataclass(frozen=True)
class GroupedCKA(BaseMeasure):
    """The measure, with the places in the Gram matrices at which the rows of one group meet.

    Attributes:
        groups: The group of each row.
        blocks: The rows, sorted by group and cut into blocks. `NO_GROUP` fills the last block.
        tiles: The pairs of blocks that share a group, each pair once.
        forms_all_entries: Whether to sum the entries between groups one by one. Otherwise those within groups are
            subtracted from plain CKA's sums, which is far quicker, but loses digits where they are most of those sums.
    """

    groups: Groups
    blocks: Int[AnyArray, "blocks rows"]
    tiles: Int[AnyArray, "tiles 2"]
    forms_all_entries: bool = False

    name = DebiasedCKA.name
    title = DebiasedCKA.title
    invariances = DebiasedCKA.invariances
    range = DebiasedCKA.range
    diagonal = DebiasedCKA.diagonal
    min_rows = DebiasedCKA.min_rows
    traced = ("groups", "blocks", "tiles")

    def finish(self, sums: Sums) -> Finished:
        return DebiasedCKA().finish(sums)


def between_groups(groups: Groups) -> DebiasedCKA | GroupedCKA:
    """Return debiased CKA for these groups, which is the plain one if no group has two rows."""
    sizes = groups.sizes()
    if sizes.max() <= 1:
        return DebiasedCKA()
    if np.count_nonzero(sizes) < MIN_GROUPS:
        raise ValueError(
            f"debiased_cka compares rows of different groups, and needs at least {MIN_GROUPS} groups, but the counted "
            f"rows are in {np.count_nonzero(sizes)}."
        )
    codes = np.asarray(groups.codes)
    rows = np.flatnonzero(codes != NO_GROUP)
    rows = rows[np.argsort(codes[rows], kind="stable")]
    block_rows = min(len(rows), _BLOCK_ROWS)
    block_count = ceil_div(len(rows), block_rows)
    blocks = np.full((block_count, block_rows), NO_GROUP, np.int32)
    blocks.flat[: len(rows)] = rows

    # A block meets itself, and the later blocks that start with the group in which it ends.
    first_groups = codes[blocks[:, 0]]
    last_groups = np.where(blocks == NO_GROUP, NO_GROUP, codes[blocks]).max(axis=1)
    ends = np.searchsorted(first_groups, last_groups, side="right")
    tiles = [(block, other) for block, end in enumerate(ends) for other in range(block, end)]
    return GroupedCKA(groups, blocks, np.array(tiles, np.int32))


def kernel_offsets(outside: Float[Array, " rows"], codes: Int[Array, " rows"], count: int) -> Float[Array, " rows"]:
    """Return the offsets u that make each row of a layer's kernel sum to 0.

    Let row i lie in a group of m of the n rows. Let aᵢ be Σⱼ Kᵢⱼ over the rows j `outside` that group, U the sum of
    the group's offsets, and T the sum of all offsets. The row sums to 0 if

        aᵢ + (n − m) uᵢ + (T − U) = 0.                                                      (1)

    Summing (1) over the group, with A = Σ aᵢ and D = n − 2m, gives

        A + D U + m T = 0.                                                                  (2)

    D can be 0 only for the largest group, which is marked by a star. So (2) gives U for the others, and U* is what
    they leave of T. Putting that into (2) for the largest group gives, with sums over the others,

        T = −(A* + D* Σ A / D) / Σ m (D + D*) / D.                                          (3)

    Args:
        outside: aᵢ for each row.
        codes: Each row's group, or `NO_GROUP` if it is masked. Its offset is then 0.
        count: The number of groups.
    """
    sizes = jax.ops.segment_sum(jnp.ones_like(outside), codes, count)  # m
    group_outside = jax.ops.segment_sum(outside, codes, count)  # A
    rows = sizes.sum()
    margins = rows - 2 * sizes  # D
    largest = jnp.argmax(sizes)
    is_other = jnp.arange(count) != largest
    inverse_margins = jnp.where(is_other, safe_divide(1, margins), 0)

    numerator = group_outside[largest] + margins[largest] * jnp.sum(group_outside * inverse_margins)
    total = -safe_divide(numerator, jnp.sum(sizes * (margins + margins[largest]) * inverse_margins))  # T, by (3)
    group_offsets = -(group_outside + sizes * total) * inverse_margins  # U, by (2)
    other_offsets = jnp.where(is_other, total - group_offsets, group_offsets.sum())  # T − U
    offsets = -safe_divide(outside + other_offsets[codes], rows - sizes[codes])  # uᵢ, by (1)
    return jnp.where(codes == NO_GROUP, 0, offsets)
