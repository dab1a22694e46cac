"""Narrows float64 host arrays to float32 without losing their digits to an offset, or warns where it must stay."""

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

_SOME = 5  # vectors, so that two may be outliers
_PROBES = 64  # vectors of a layer on which the rounding is tried
_BLURRED = 1e-3  # of the differences between vectors


def without_offsets(inputs: Inputs) -> tuple[Inputs, list[list[AnyArray | None]]]:
    """Narrow wide host arrays after subtracting a typical vector of each, and return those vectors in `_halves`."""
    sides, offsets = [], []
    for side, axis in zip(inputs.sides, inputs.axes, strict=True):
        with np.errstate(over="ignore", invalid="ignore"):  # padding may hold anything
            done = [_narrow(x, axis, inputs) if loses_digits(x) else (x, None) for x in side]
        sides.append(tuple(x for x, _ in done))
        offsets.append([offset for _, offset in done])
    return replace(inputs, sides=tuple(sides)), offsets


def warn_if_blurred(sets: list[Layers], inputs: Inputs, measure: str) -> None:
    """For a measure that keeps the offset: whether rounding would move the rows by much of their distances."""
    for layers, side in zip(sets, inputs.sides, strict=True):
        for number, x in enumerate(side):
            if not loses_digits(x):
                continue
            rows = _probes(inputs.layout.arrange(as_stack(x, layers.axis)), inputs.mask).astype(np.float64)
            with np.errstate(all="ignore"):
                lost, spread = (np.linalg.norm(rows - z, axis=(1, 2)) for z in (rows.astype(np.float32), rows[:, :1]))
                blurred = np.flatnonzero((spread > 0) & (lost > _BLURRED * spread))
            if blurred.size:
                return warn(
                    f"{layers.describe(number + blurred[0])} lies so far from 0 that float32 keeps under three digits "
                    f"of the differences between its rows, so its {measure} may be wrong. Turn on JAX's x64 mode, or "
                    "subtract the mean if it carries no meaning."
                )


def _probes(arranged: np.ndarray, mask: Any) -> np.ndarray:
    """Evenly spaced counted vectors of each layer."""
    counted = np.ones(arranged.shape[1:3], bool) if mask is None or is_traced(mask) else to_numpy(mask)
    places = np.argwhere(counted.reshape(len(counted), -1))
    sequence, position = places[:: len(places) // _PROBES + 1].T
    return arranged[:, sequence, np.minimum(position, arranged.shape[2] - 1)]


def _narrow(x: np.ndarray, axis: int | None, inputs: Inputs) -> tuple[AnyArray, AnyArray]:
    stack, layout = as_stack(x, axis), inputs.layout
    features = range(2, stack.ndim) if layout.reduce == "flatten" else [1 + layout.feature_axis % (stack.ndim - 1)]
    shape = [size if i == 0 or (i in features and i > 1) else 1 for i, size in enumerate(stack.shape)]
    if is_traced(inputs.mask):  # the row is only known at run time, so both halves go to the device
        halves = jnp.asarray(_halves(stack))
        offset = jnp.stack([_typical(half, inputs, jnp) for half in halves])
        high, low = halves - offset.reshape(2, *shape)
        return (high + low)[0] if axis is None else jnp.moveaxis(high + low, 0, axis), offset
    offset, narrowed = _typical(stack, inputs, np).astype(np.float64), np.empty(x.shape, np.float32)
    np.subtract(stack, offset.reshape(shape), out=as_stack(narrowed, axis), casting="same_kind")
    return narrowed, _halves(offset)


def _typical(stack: Any, inputs: Inputs, xp: ModuleType) -> Float[Any, "layers features"]:
    """The median of a vector from each of the first counted sequences. One alone could be an outlier."""
    arranged, some = inputs.layout.arrange(stack), np.arange(_SOME)
    sequence, position = some % arranged.shape[1], -1 if inputs.layout.reduce == "last" else 0
    if inputs.mask is not None:
        counted = xp.asarray(inputs.mask).reshape(len(inputs.mask), -1)
        so_far = counted.any(axis=1).cumsum()
        sequence = xp.searchsorted(so_far, some % xp.maximum(so_far[-1], 1) + 1) % len(counted)
        position = counted[sequence].argmax(axis=1)
    vector = xp.sort(arranged[:, sequence, xp.minimum(position, arranged.shape[2] - 1)], axis=1)[:, _SOME // 2]
    return xp.where(xp.isfinite(vector), vector, 0)


def _halves(x: np.ndarray) -> Float[np.ndarray, "2 ..."]:
    """The nearest float32, and the rest."""
    high = x.astype(np.float32)
    return np.stack([high, (x.astype(np.float64) - high).astype(np.float32)])
