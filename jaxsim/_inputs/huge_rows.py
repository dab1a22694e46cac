"""Warns where outliers hold most of a layer's variance, for the functions that compute their formula on all rows.

It applies the rule of `census.py` outside any program. NumPy reads the layers that lie on the host, so that nothing
more is compiled for them. Any other layer stays on its devices, which send only its row norms and column sums.
"""

import math
from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool, Float

from jaxsim._inputs.arrays import is_on_the_host, is_traced, to_numpy
from jaxsim._inputs.census import FACTOR, MIN_WIDTH, is_dense
from jaxsim._inputs.layers import Layers
from jaxsim._inputs.rows import Inputs, Layout, as_stack
from jaxsim._warn import warn


class _Stack(NamedTuple):
    """Some layers of one shape, with what it takes to name them."""

    array: Any
    axis: int | None
    layers: Layers
    first: int
    """The index of the first of them in `layers`."""


def warn_if_outliers_dominate(sets: list[Layers], inputs: Inputs, *, sees_lengths: bool = True) -> bool:
    """Warn of the first such layer whose values can be read, and return whether there was one.

    The inputs must still have their offsets. `sees_lengths` says whether huge rows can decide the caller's result.
    """
    if not sees_lengths and inputs.layout.reduce != "mean":  # They can always decide a mean of positions.
        return False
    if max(map(max, inputs.widths)) < MIN_WIDTH or is_traced(inputs.mask):
        return False
    if jax.sharding.get_abstract_mesh().manual_axes:  # Under `shard_map`, no program can run at once.
        return False
    for stack, square_norms in _uneven_stacks(sets, inputs):
        shares = _shares_of_outliers(stack, square_norms, inputs)
        for index in np.flatnonzero(shares > 0.5).tolist():
            # The text holds no count, so that Python shows it only a few times for a loop over batches.
            warn(
                f"In {stack.layers.describe(stack.first + index)}, rows that are over {FACTOR:.0f} times as long as "
                f"the median hold {min(shares[index], 0.99):.0%} of the variance, so they can decide the result alone. "
                f"To leave them out, {_remedy(inputs)}."
            )
            return True
    return False


def _remedy(inputs: Inputs) -> str:
    """Return how to mask the outliers of this call, with code that can be pasted."""
    layout = inputs.layout
    mask = inputs.mask
    positions = {layout.positions(shape) for side in inputs.layer_shapes for shape in side}
    options = "" if mask is None else ", mask=mask"
    if layout.feature_axis != -1:
        options += f", feature_axis={layout.feature_axis}"
    stacking = "" if inputs.axes[0] is None else f", layer_axis={inputs.axes[0]}"

    if layout.reduce in ("tokens", "mean") or positions == {()}:
        ordinary = f"~jaxsim.outliers(layers{options}{stacking})"
        ordinary_ndim = 1 + max(map(len, positions))
    else:
        pooled = f"jaxsim.pool(layers, reduce={layout.reduce!r}{options}{stacking})"
        ordinary = f"~jaxsim.outliers({pooled}{stacking})"
        ordinary_ndim = 1
    if mask is not None:
        counted = "np.asarray(mask, bool)" + _new_axes(ordinary_ndim - mask.ndim)
        ordinary = f"{counted} & {ordinary}{_new_axes(mask.ndim - ordinary_ndim)}"
    if layout.reduce == "mean" and len(positions) > 1:
        return f"first pool the layers of each shape on their own, with mask={ordinary}"
    return f"pass mask={ordinary}"


def _new_axes(count: int) -> str:
    """Return the index that gives a vector so many more axes, as text."""
    return f"[:{', None' * count}]" if count > 0 else ""


def _uneven_stacks(sets: list[Layers], inputs: Inputs) -> Iterator[tuple[_Stack, Float[np.ndarray, "layers *rows"]]]:
    """Yield the stacks in which some row is far longer than the shortest, with the squared norms of their rows."""
    layout = inputs.layout
    on_devices = []
    for layers, side in zip(sets, inputs.sides, strict=True):
        for number, (x, shape) in enumerate(zip(side, layers.shapes, strict=False)):
            if layout.width(shape) < MIN_WIDTH or is_traced(x):
                continue
            if not is_on_the_host(x):
                if x.is_fully_addressable:
                    on_devices.append(_Stack(x, layers.axis, layers, number))
                continue
            for index, layer in enumerate(as_stack(np.asarray(x), layers.axis), start=number):
                square_norms = _square_norms_on_the_host(layer[None], layout)
                if _is_uneven(square_norms):
                    yield _Stack(layer, None, layers, index), square_norms

    if on_devices:
        arrays = [stack.array for stack in on_devices]
        with jax.ensure_compile_time_eval():
            all_square_norms, are_uneven = _survey(arrays, tuple(stack.axis for stack in on_devices), layout)
        for index in np.flatnonzero(np.asarray(are_uneven)):
            yield on_devices[index], np.asarray(all_square_norms[index])


def _is_uneven(square_norms: Any) -> Any:
    """Return whether there may be outliers, at far less cost than a median. NaN, as in a masked row, gives true."""
    return ~(square_norms.max() / FACTOR**2 <= square_norms.min())


def _square_norms_on_the_host(stack: np.ndarray, layout: Layout) -> Float[np.ndarray, "layers *rows"]:
    axes = list(range(stack.ndim))
    feature_axes = layout.feature_axes_of_stack(stack.ndim)
    row_axes = [axis for axis in axes if axis not in feature_axes]
    # `einsum` makes no copy of the layer, whatever its type and layout.
    return np.einsum(stack, axes, stack, axes, row_axes, dtype=np.float32, casting="unsafe")


@partial(jax.jit, static_argnums=(1, 2))
def _survey(arrays: list[Any], axes: tuple[int | None, ...], layout: Layout) -> tuple[list[Any], Any]:
    """Return the squared norms of the rows of each array, and whether they are uneven."""
    stacks = [as_stack(x, axis).astype(np.float32) for x, axis in zip(arrays, axes, strict=True)]
    square_norms = [jnp.sum(stack * stack, layout.feature_axes_of_stack(stack.ndim)) for stack in stacks]
    return square_norms, jnp.stack([_is_uneven(entries) for entries in square_norms])


def _shares_of_outliers(
    stack: _Stack, square_norms: Float[np.ndarray, "layers *rows"], inputs: Inputs
) -> Float[np.ndarray, " layers"]:
    """Return the share of each layer's variance that its outliers hold. A layer that is not finite gives 0 or NaN."""
    row_shape = square_norms.shape[1:]
    counted = _counted_rows(inputs, row_shape).ravel()
    square_norms = np.where(counted, square_norms.reshape(len(square_norms), -1), 0).astype(np.float64)
    is_non_zero = square_norms > 0
    non_zero_rows = is_non_zero.sum(axis=1)
    # The zeros and NaN are sorted to the end, and the median is the lower of two middle values.
    by_size = np.sort(np.where(is_non_zero, square_norms, np.inf), axis=1)
    medians = by_size[np.arange(len(by_size)), (non_zero_rows - 1) // 2]
    is_huge = square_norms > FACTOR**2 * medians[:, None]
    if not is_huge.any():
        return np.zeros(len(is_huge))

    masks = [counted.reshape(1, *row_shape), is_huge.reshape(-1, *row_shape)]
    sums_of = _sums if isinstance(stack.array, np.ndarray) else _sums_on_devices
    with jax.ensure_compile_time_eval(), np.errstate(all="ignore"):
        results = sums_of(stack.array, masks, stack.axis, inputs.layout)
        total, total_of_huge, active = (np.asarray(result, np.float64).reshape(len(is_huge), -1) for result in results)
        mean = total / counted.sum()
        square_of_mean = np.vecdot(mean, mean)
        variance = square_norms.sum(axis=1) - counted.sum() * square_of_mean
        variance_of_huge = np.sum(square_norms + square_of_mean[:, None], axis=1, where=is_huge)
        variance_of_huge -= 2 * np.vecdot(mean, total_of_huge)
        dense_rows = np.sum(is_non_zero & is_dense(active, width=total.shape[1]), axis=1)
        return np.where(2 * dense_rows > non_zero_rows, variance_of_huge / variance, 0)


def _sums(x: Any, masks: list[Any], layer_axis: int | None, layout: Layout) -> list[Any]:
    """Return the column sums of the rows under each of the `masks`, and then the active units of each row."""
    stack = as_stack(x, layer_axis)
    feature_axes = layout.feature_axes_of_stack(stack.ndim)
    row_axes = tuple(axis for axis in range(1, stack.ndim) if axis not in feature_axes)
    with_features = tuple(None if axis in feature_axes else slice(None) for axis in range(stack.ndim))
    column_sums = [stack.sum(row_axes, np.float32, where=mask[with_features]) for mask in masks]
    return [*column_sums, (stack > 0).sum(feature_axes, np.int32)]


_sums_on_devices = jax.jit(_sums, static_argnums=(2, 3))


def _counted_rows(inputs: Inputs, row_shape: tuple[int, ...]) -> Bool[np.ndarray, "sequences positions"]:
    """Return the positions of a layer that enter the result. Under "first" and "last", a sequence has one at most."""
    shape = (row_shape[0], math.prod(row_shape[1:]))
    mask = np.ones(shape, bool) if inputs.mask is None else to_numpy(inputs.mask).reshape(shape[0], -1)
    if mask.shape != shape:
        mask = np.broadcast_to(mask.any(axis=1, keepdims=True), shape)
    if inputs.layout.reduce == "first":
        return mask & (mask.cumsum(axis=1) == 1)
    if inputs.layout.reduce == "last":
        return mask & (mask[:, ::-1].cumsum(axis=1) == 1)[:, ::-1]
    return mask
