"""From a call's arguments to `Inputs`, with the layers checked against each other and the mask."""

import math
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from itertools import chain
from typing import Any

import jax
import numpy as np

from jaxsim._hardware import hardware_of
from jaxsim._inputs.arrays import AnyArray, as_mask, colocate, loses_digits
from jaxsim._inputs.huge_rows import warn_if_outliers_dominate
from jaxsim._inputs.layers import Layers, indexes_of, require_one_order
from jaxsim._inputs.mistakes import warn_if_many_lengths
from jaxsim._inputs.offsets import without_offsets
from jaxsim._inputs.rows import Inputs, Layout, Shape
from jaxsim._warn import warn

_LARGE_COPY = 2**24  # entries. A smaller copy takes less time than a trace
_LARGE_READ = 2**30  # entries. So does a smaller search for huge rows
_LISTED = 30  # layers in a message


def checked_inputs(sets: list[Layers], mask: Any, reduce: str, feature_axis: int) -> Inputs:
    """Check the layers against each other and the options, and collect their arrays."""
    layout = Layout(reduce, feature_axis)
    pandas_indexes = [index for layers in sets for index in layers.indexes]
    require_one_order([*pandas_indexes, *indexes_of({"mask": mask})])
    mask = _checked_mask(sets, as_mask(mask), layout)
    sides, mask = colocate((tuple(layers.arrays for layers in sets), mask))
    axes = tuple(layers.axis for layers in sets)
    return Inputs(sides, mask, axes, layout, hardware_of(chain(*sides)))


def refuse_before_reading(run: Callable[[Inputs], Any], inputs: Inputs) -> None:
    """Trace `run` if the host's layers would take long to copy or to read, so that work which cannot fit is refused."""
    on_the_host = [x for x in chain(*inputs.sides) if isinstance(x, np.ndarray)]
    read = sum(x.size for x in on_the_host)
    copied = sum(x.size for x in on_the_host if loses_digits(x))
    if read > _LARGE_READ or copied > _LARGE_COPY:
        jax.eval_shape(run, inputs)


def narrowed(inputs: Inputs, *, remove_offsets: bool) -> Inputs:
    """Copy the host arrays that hold more digits than the call computes in, such as float64 ones, to float32.

    `remove_offsets` says whether to subtract a typical row first, for a measure that ignores translation.
    """
    warn_if_many_lengths(inputs)
    if not any(map(loses_digits, chain(*inputs.sides))):
        return inputs
    if remove_offsets:
        return without_offsets(inputs)[0]
    with np.errstate(over="ignore"):  # Masked rows may hold anything.
        sides = jax.tree.map(lambda x: x.astype(np.float32) if loses_digits(x) else x, inputs.sides)
    return replace(inputs, sides=sides)


def gather_inputs(
    sets: list[Layers], mask: Any, reduce: str, feature_axis: int, *, shift: bool = True, sees_lengths: bool = True
) -> Inputs:
    """Check and narrow the layers in one step. With `shift`, their offsets are removed.

    `sees_lengths` says whether huge rows can decide the caller's result.
    """
    inputs = checked_inputs(sets, mask, reduce, feature_axis)
    warn_if_outliers_dominate(sets, inputs, sees_lengths=sees_lengths)
    return narrowed(inputs, remove_offsets=shift)


def _checked_mask(sets: list[Layers], mask: AnyArray | None, layout: Layout) -> AnyArray | None:
    """Check the shapes of the layers and the mask, and return the mask in the shape of the rows."""
    _check_samples(sets)
    if mask is None and layout.reduce == "flatten" and layout.feature_axis == -1:  # Any shape will do.
        return None
    row_shape = layout.samples(sets[0].shapes[0])
    if mask is not None and layout.reduce == "tokens" and mask.shape == (math.prod(row_shape),):
        mask = mask.reshape(row_shape)
    mask_shape = None if mask is None else mask.shape
    for layers in sets:
        shapes = layers.shapes
        for shape in dict.fromkeys(shapes):
            problem = _problem_with(shape, row_shape, mask_shape, layout, sets[0])
            if problem:
                raise ValueError(f"{layers.describe(shapes.index(shape))} has shape {shape}, {problem}")
    if layout.reduce != "flatten":
        _warn_if_layouts_differ(sets, layout)
        _warn_if_channels_come_first(sets, layout)
    return mask


def _check_samples(sets: list[Layers]) -> None:
    """Refuse layers with different numbers of samples, and blame those that differ from the majority."""
    if len({shape[0] for layers in sets for shape in layers.shapes}) == 1:
        return
    described = [(layers.describe(i), shape) for layers in sets for i, shape in enumerate(layers.shapes)]
    usual_samples = Counter(shape[0] for _, shape in described).most_common(1)[0][0]
    usual_layer = next(layer for layer, shape in described if shape[0] == usual_samples)
    odd_ones = [(layer, shape) for layer, shape in described if shape[0] != usual_samples]
    layer, shape = odd_ones[0]
    others = odd_ones[1:]

    message = f"{layer} has shape {shape}, so {shape[0]} samples, but {usual_layer} has {usual_samples}. "
    if others:
        message += "These differ too: " + ", ".join(f"{layer} {shape}" for layer, shape in others[:_LISTED])
        if len(others) > _LISTED:
            message += f" and {len(others) - _LISTED} more"
        message += ". "
    message += "Every layer needs the same samples in the same order, on its first axis."
    if any(len({shape[0] for shape in layers.shapes}) > 1 for layers in sets):
        message += " If they come from jaxsim.capture, choose them with layers=capture.blocks."
    raise ValueError(message)


def _warn_if_layouts_differ(sets: list[Layers], layout: Layout) -> None:
    """Warn of layers with different numbers of axes: images often have their features before their positions."""
    by_axes = {len(shape): (layers, i) for layers in sets for i, shape in enumerate(layers.shapes) if len(shape) > 2}
    if len(by_axes) < 2:
        return
    described = [f"{layers.describe(i)} has {axes} axes" for axes, (layers, i) in by_axes.items()]
    warn(
        f"{described[0]} and {described[1]}, but feature_axis={layout.feature_axis} applies to both. If their features "
        "are on different axes, as for NCHW images beside tokens, pool each with its own feature_axis first."
    )


def _warn_if_channels_come_first(sets: list[Layers], layout: Layout) -> None:
    """Warn of a layer of square feature maps whose last axis, by default, is taken for the features."""
    has_tokens = any(len(shape) == 3 for layers in sets for shape in layers.shapes)  # That has its own warning.
    if layout.feature_axis != -1 or has_tokens:
        return
    for layers in sets:
        for i, shape in enumerate(layers.shapes):
            if len(shape) == 4 and shape[1] != shape[2] == shape[3]:
                warn(
                    f"{layers.describe(i)} has shape {shape}, like images with their channels first, but its last axis "
                    "is read as the features. Pass feature_axis=1, or feature_axis=3 if that axis is meant."
                )
                return


def _problem_with(shape: Shape, row_shape: Shape, mask: Shape | None, layout: Layout, first: Layers) -> str | None:
    """Say why a layer of this shape does not suit the first layer or the mask, as the end of a sentence."""
    if len(shape) > 1 and not 0 < abs(layout.feature_axis) < len(shape):
        return f"so feature_axis={layout.feature_axis} is not one of its axes after the samples."
    if layout.samples(shape) != row_shape:
        return (
            f"but {first.describe(0)} has shape {first.shapes[0]}. reduce='tokens' needs the same positions "
            "(one tokeniser) in every layer, and so does per_example. For two grids of patches, drop any class token "
            "and resample one grid with jax.image.resize. To compare whole samples instead, use reduce='mean'."
        )
    if mask is None or mask == shape[:1]:
        return None
    positions = layout.positions(shape)
    if layout.reduce == "flatten" and positions and mask == shape[:1] + positions:
        return (
            f"and the mask {mask} has an entry for each position, which is ambiguous with reduce='flatten'. "
            "Choose reduce='tokens', 'mean', 'first' or 'last'."
        )
    if layout.reduce != "flatten" and mask == shape[:1] + positions:
        return None
    is_pooled_already = layout.reduce in ("mean", "first", "last") and not positions
    if is_pooled_already and mask[:1] == shape[:1]:
        return None
    choices = f"{shape[:1]}, one entry a sample"
    if positions:
        choices += f", or {shape[:1] + positions}"
    return f"but the mask has shape {mask}. It must be {choices}. For two masks, pool each side first."
