"""Warns where valid inputs show that the call will not do what the user meant."""

from collections import defaultdict
from collections.abc import Hashable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import ArrayLike, Float

from jaxsim._inputs.arrays import as_array, is_on_the_host, is_traced
from jaxsim._inputs.layers import Layers
from jaxsim._inputs.rows import Inputs
from jaxsim._warn import warn

# A layer draws a warning if more than this share of its rows have tied neighbours.
_MANY_TIES = 0.1
# Only this many rows and columns of a square layer are read to see whether it is symmetric.
_CORNER_SIZE = 32
# A square layer with fewer rows than this is not tested for symmetry.
_SMALLEST_MATRIX = 5
# This many batch shapes draw a warning. A program takes 50 to 500 memory maps, and Linux allows a process 65,530.
_MANY_LENGTHS = 50

TIED_NEIGHBOURS = (
    "In {layer}, {share:.0%} of the samples have several equally near rows for their last neighbour. The first of "
    "those are taken, so {measure} depends on the order of the rows, and unrelated data can score high. Remove "
    "repeated rows, or shuffle the samples and use a permutation test."
)

# This maps the widths of a call's first and last array to the shapes in which the first array has come.
_lengths_seen: dict[Hashable, set[Hashable]] = defaultdict(set)


def warn_if_square_matrices(sets: list[Layers]) -> None:
    """Warn of a symmetric layer, which most likely holds the distances or the inner products of its samples."""
    for layers in sets:
        if layers.axis is not None:
            continue
        for i, x in enumerate(layers.arrays):
            if is_symmetric_matrix(x):
                warn(
                    f"{layers.describe(i)} is a symmetric {len(x):,} x {len(x):,} matrix, but its columns are read as "
                    "features. To compare distance matrices, use jaxsim.gram.rsa, and for kernels, jaxsim.gram.cka."
                )
                return


def is_symmetric_matrix(x: Any) -> bool:
    """Return whether `x` is square and on the host, and its top left corner is symmetric and not constant."""
    if x.ndim != 2 or x.shape[0] != x.shape[1] or len(x) < _SMALLEST_MATRIX or not is_on_the_host(x):
        return False
    corner = np.asarray(x)[:_CORNER_SIZE, :_CORNER_SIZE].astype(float)
    above_diagonal = corner[np.triu_indices(len(corner), 1)]
    varies = (above_diagonal != above_diagonal[0]).any()
    return varies and np.allclose(corner, corner.T, rtol=1e-4, atol=0)


def warn_if_tied(
    sets: list[Layers], message: str, measure: str, pairs: np.ndarray, shares: Float[ArrayLike, "pairs k"]
) -> None:
    """Warn with `message` if many rows of some layer are tied.

    `shares` holds the share of tied rows for each layer in `pairs`. Under `jit` the shares cannot be read, so there
    is no warning.
    """
    if is_traced(shares):
        return
    shares = np.asarray(shares)
    share_by_layer = {}
    for pair, side in np.argwhere(shares > _MANY_TIES):
        layers = sets[0] if side == 0 else sets[-1]
        share_by_layer.setdefault(layers.describe(pairs[pair, side]), shares[pair, side])
    if share_by_layer:
        description, share = next(iter(share_by_layer.items()))
        if len(share_by_layer) > 1:
            description += f" (and {len(share_by_layer) - 1} more)"
        warn(message.format(layer=description, share=share, measure=measure))


def warn_if_many_lengths(inputs: Inputs) -> None:
    """Record the shape of this batch, and warn once when the same layers have come in many shapes.

    JAX keeps a compiled program for every shape, until the process can map no more memory and crashes.
    """
    # This runs at every call, so the same layers are recognised by the widths of their first and last array alone.
    first_shape = inputs.sides[0][0].shape
    last_shape = inputs.sides[-1][-1].shape
    axis = inputs.layout.feature_axis
    first_width = first_shape[axis] if len(first_shape) > 1 else 1
    last_width = last_shape[axis] if len(last_shape) > 1 else 1
    shapes_seen = _lengths_seen[first_width, last_width]
    if first_shape in shapes_seen:
        return
    shapes_seen.add(first_shape)
    if len(shapes_seen) == _MANY_LENGTHS:
        warn(
            f"These layers have now come in {_MANY_LENGTHS} different batch shapes, and JAX compiles and keeps a "
            "program for each. That is slow, and after some hundreds the process can crash. Pad the batches to a few "
            "shapes and pass mask=, or call jax.clear_caches() now and then."
        )


def warn_if_mask_holds_weights(mask: Any) -> None:
    """Warn if a mask of floats has several positive values. Under `jit` they cannot be read."""
    if mask is None or is_traced(mask):
        return
    mask = as_array(mask, "mask", allow_empty=True)
    if not (jnp.issubdtype(mask.dtype, jnp.floating) and getattr(mask, "is_fully_addressable", True)):
        return
    values = np.asarray(mask)
    if len(np.unique(values[values > 0])) > 1:
        warn(
            "mask holds several values above 0, and they all count alike. To weigh the rows, pass it as sample_weight. "
            "If it only marks the rows that count, pass mask > 0."
        )
