"""Narrows float64 host arrays to float32 without losing their digits to an offset."""

from dataclasses import replace

import numpy as np

from jaxsim._inputs.arrays import is_traced, loses_digits
from jaxsim._inputs.rows import Inputs, as_stack


def without_offsets(inputs: Inputs) -> tuple[Inputs, list[list[np.ndarray | None]]]:
    """Narrow wide host arrays after subtracting their first counted vector, and return those vectors too."""
    sides, offsets = [], []
    for side, axis in zip(inputs.sides, inputs.axes, strict=True):
        done = [_narrow(x, axis, inputs) if loses_digits(x) else (x, None) for x in side]
        sides.append(tuple(x for x, _ in done))
        offsets.append([offset for _, offset in done])
    return replace(inputs, sides=tuple(sides)), offsets


def _narrow(x: np.ndarray, axis: int | None, inputs: Inputs) -> tuple[np.ndarray, np.ndarray]:
    stack, layout = as_stack(x, axis), inputs.layout
    arranged = layout.arrange(stack)
    if inputs.mask is None:
        offset = arranged[:, 0, -1 if layout.reduce == "last" else 0]
    elif is_traced(inputs.mask):
        offset = np.nanmedian(arranged, axis=(1, 2))
    else:
        counted = np.asarray(inputs.mask).reshape(len(inputs.mask), -1)
        sequence, position = np.unravel_index(counted.argmax(), counted.shape)
        offset = arranged[:, sequence, min(position, arranged.shape[2] - 1)]
    offset = np.where(np.isfinite(offset), offset, 0).astype(np.float64)
    features = range(2, stack.ndim) if layout.reduce == "flatten" else [1 + layout.feature_axis % (stack.ndim - 1)]
    shape = [size if i == 0 or (i in features and i > 1) else 1 for i, size in enumerate(stack.shape)]
    narrowed = np.empty(x.shape, np.float32)
    with np.errstate(over="ignore", invalid="ignore"):  # padding may hold anything
        np.subtract(stack, offset.reshape(shape), out=as_stack(narrowed, axis), casting="same_kind")
    return narrowed, offset
