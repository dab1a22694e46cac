"""Narrows wide host arrays to float32 without losing their digits to an offset.

Where a measure needs the offset, so that it cannot be subtracted, this module warns of the lost digits instead.
"""

from dataclasses import replace
from types import ModuleType
from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from jaxsim._inputs.arrays import AnyArray, is_traced, loses_digits, to_numpy
from jaxsim._inputs.layers import Layers
from jaxsim._inputs.rows import Inputs, as_stack
from jaxsim._warn import warn

# The offset is the median of this many vectors, so that two of them may be outliers.
_MEDIAN_VECTORS = 5
# The rounding to float32 is tried on at most this many vectors of a layer.
_PROBE_VECTORS = 64
# A layer draws a warning if rounding moves its vectors by more than this share of the differences between them.
_ROUNDING_TOLERANCE = 1e-3


def without_offsets(inputs: Inputs) -> tuple[Inputs, list[list[AnyArray | None]]]:
    """Subtract a typical vector from each wide host array, and then narrow the array to float32.

    Return the new inputs, and the vectors that were subtracted from each array of each side. Those are in the two
    parts of `_split_high_low`, or None for an array that is left as it is.
    """
    sides = []
    offsets = []
    for side, axis in zip(inputs.sides, inputs.axes, strict=True):
        side_arrays = []
        side_offsets = []
        for x in side:
            offset = None
            if loses_digits(x):
                with np.errstate(over="ignore", invalid="ignore"):  # Padding may hold anything.
                    x, offset = _narrow(x, axis, inputs)
            side_arrays.append(x)
            side_offsets.append(offset)
        sides.append(tuple(side_arrays))
        offsets.append(side_offsets)
    return replace(inputs, sides=tuple(sides)), offsets


def warn_if_blurred(sets: list[Layers], inputs: Inputs, measure: str) -> None:
    """Warn if rounding to float32 would move the rows of a layer by much of the distances between them.

    This check is for a measure that keeps the offset.
    """
    for layers, side in zip(sets, inputs.sides, strict=True):
        for array_index, x in enumerate(side):
            if not loses_digits(x):
                continue
            arranged = inputs.layout.arrange(as_stack(x, layers.axis))
            rows = _probe_vectors(arranged, inputs.mask).astype(np.float64)
            with np.errstate(all="ignore"):
                rounding_error = np.linalg.norm(rows - rows.astype(np.float32), axis=(1, 2))
                spread = np.linalg.norm(rows - rows[:, :1], axis=(1, 2))
                blurred = np.flatnonzero((spread > 0) & (rounding_error > _ROUNDING_TOLERANCE * spread))
            if blurred.size:
                # A side is one stack of layers or one array for each layer, so one of these two terms is 0.
                layer_index = array_index + blurred[0]
                warn(
                    f"{layers.describe(layer_index)} lies so far from 0 that float32 keeps under three digits "
                    f"of the differences between its rows, so its {measure} may be wrong. Turn on JAX's x64 mode, or "
                    "subtract the mean if it carries no meaning."
                )
                return


def _probe_vectors(
    arranged: Float[np.ndarray, "layers sequences positions features"], mask: Any
) -> Float[np.ndarray, "layers vectors features"]:
    """Return evenly spaced unmasked vectors of each layer. A traced mask is ignored."""
    sequences, positions = arranged.shape[1:3]
    unmasked = np.ones((sequences, positions), bool) if mask is None or is_traced(mask) else to_numpy(mask)
    places = np.argwhere(unmasked.reshape(len(unmasked), -1))
    stride = len(places) // _PROBE_VECTORS + 1
    sequence, position = places[::stride].T
    # A layer that is already pooled has one position, even if the mask has more.
    return arranged[:, sequence, np.minimum(position, positions - 1)]


def _narrow(x: np.ndarray, axis: int | None, inputs: Inputs) -> tuple[AnyArray, AnyArray]:
    """Return `x` minus a typical vector of each of its layers in float32, and those vectors in two parts."""
    stack = as_stack(x, axis)
    offset_shape = _offset_shape(stack.shape, inputs)

    if is_traced(inputs.mask):
        # The unmasked rows are known only at run time, so both parts go to the device and lose their offsets there.
        parts = jnp.asarray(_split_high_low(stack))
        offset = jnp.stack([_typical_vector(part, inputs, jnp) for part in parts])
        high, low = parts - offset.reshape(2, *offset_shape)
        shifted = high + low
        if axis is None:
            return shifted[0], offset
        return jnp.moveaxis(shifted, 0, axis), offset

    offset = _typical_vector(stack, inputs, np).astype(np.float64)
    narrowed = np.empty(x.shape, np.float32)
    # NumPy subtracts in float64 and rounds as it writes, so there is no wide copy of the array.
    np.subtract(stack, offset.reshape(offset_shape), out=as_stack(narrowed, axis), casting="same_kind")
    return narrowed, _split_high_low(offset)


def _offset_shape(stack_shape: tuple[int, ...], inputs: Inputs) -> list[int]:
    """Return the shape in which one vector for each layer broadcasts against a stack of (layers, samples, ...)."""
    ndim = len(stack_shape)
    feature_axes = inputs.layout.feature_axes_of_stack(ndim)
    shape = [stack_shape[0], 1]
    for axis in range(2, ndim):
        shape.append(stack_shape[axis] if axis in feature_axes else 1)
    return shape


def _typical_vector(stack: Any, inputs: Inputs, xp: ModuleType) -> Float[Any, "layers features"]:
    """Return the median of one vector from each of the first unmasked sequences. One alone could be an outlier.

    If there are too few sequences, they are used again in turn. An entry that is not finite becomes 0.
    """
    arranged = inputs.layout.arrange(stack)
    sequences, positions = arranged.shape[1:3]
    ranks = np.arange(_MEDIAN_VECTORS)
    if inputs.mask is None:
        sequence = ranks % sequences
        position = -1 if inputs.layout.reduce == "last" else 0
    else:
        mask = xp.asarray(inputs.mask).reshape(len(inputs.mask), -1)
        unmasked_so_far = mask.any(axis=1).cumsum()
        ranks = ranks % xp.maximum(unmasked_so_far[-1], 1)
        # The running count reaches r + 1 at the unmasked sequence of rank r. If all are masked, the search runs off
        # the end, and the remainder turns that into sequence 0.
        sequence = xp.searchsorted(unmasked_so_far, ranks + 1) % len(mask)
        position = mask[sequence].argmax(axis=1)
    vectors = arranged[:, sequence, xp.minimum(position, positions - 1)]
    median = xp.sort(vectors, axis=1)[:, _MEDIAN_VECTORS // 2]
    return xp.where(xp.isfinite(median), median, 0)


def _split_high_low(x: np.ndarray) -> Float[np.ndarray, "2 ..."]:
    """Split `x` into two float32 parts on a new first axis: the nearest float32, and the remainder."""
    high = x.astype(np.float32)
    low = (x.astype(np.float64) - high).astype(np.float32)
    return np.stack([high, low])
