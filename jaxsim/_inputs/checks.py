"""From a call's arguments to `Inputs`, with the layers checked against each other and the mask."""

import math
from collections.abc import Callable
from dataclasses import replace
from itertools import chain
from typing import Any, TypeVar

import jax
import numpy as np

from jaxsim._hardware import hardware_of
from jaxsim._inputs.arrays import AnyArray, as_mask, loses_digits, side_by_side
from jaxsim._inputs.layers import Layers, one_layer
from jaxsim._inputs.offsets import without_offsets
from jaxsim._inputs.rows import Inputs, Layout, Shape

T = TypeVar("T")
_LARGE = 2**24  # entries


def checked_inputs(sets: list[Layers], mask: Any, reduce: str, feature_axis: int) -> Inputs:
    """Check the layers against each other and the options."""
    layout = Layout(reduce, feature_axis)
    sides, mask = side_by_side((tuple(s.arrays for s in sets), _check(sets, as_mask(mask), layout)))
    return Inputs(sides, mask, tuple(s.axis for s in sets), layout, hardware_of(chain(*sides)))


def gather_inputs(sets: list[Layers], mask: Any, reduce: str, feature_axis: int, *, shift: bool = True) -> Inputs:
    """`checked_inputs`, narrowed. With `shift`, for measures that ignore translation, offsets go first."""
    return _narrowed(checked_inputs(sets, mask, reduce, feature_axis), shift)


def on_narrowed(f: Callable[[Inputs], T], inputs: Inputs, shift: bool = True) -> T:
    """`f` of checked inputs once they are narrowed. Where that is a large copy, `f` may refuse their shapes first."""
    copied = sum(x.size for x in chain(*inputs.sides) if loses_digits(x))
    if copied > _LARGE:
        jax.eval_shape(f, inputs)
    return f(_narrowed(inputs, shift) if copied else inputs)


def _narrowed(inputs: Inputs, shift: bool) -> Inputs:
    if shift:
        return without_offsets(inputs)[0]
    with np.errstate(over="ignore"):  # padding may hold anything
        sides = jax.tree.map(lambda x: x.astype(np.float32) if loses_digits(x) else x, inputs.sides)
    return replace(inputs, sides=sides)


def pair_inputs(
    x: Any, y: Any, mask: Any, reduce: str, feature_axis: int, names: tuple[str, str] = ("x", "y")
) -> Inputs:
    return gather_inputs([one_layer(x, names[0]), one_layer(y, names[1])], mask, reduce, feature_axis)


def _check(sets: list[Layers], mask: AnyArray | None, layout: Layout) -> AnyArray | None:
    expected = layout.samples(sets[0].shapes[0])
    if mask is not None and layout.reduce == "tokens" and mask.shape == (math.prod(expected),):
        mask = mask.reshape(expected)
    for layers in sets:
        shapes = layers.shapes
        for shape in dict.fromkeys(shapes):
            if problem := _problem(shape, expected, None if mask is None else mask.shape, layout, sets[0]):
                raise ValueError(f"{layers.describe(shapes.index(shape))} has shape {shape}, {problem}")
    return mask


def _problem(shape: Shape, expected: Shape, mask: Shape | None, layout: Layout, first: Layers) -> str | None:
    axis, samples = layout.feature_axis, shape[0]
    if len(shape) > 1 and not 0 < abs(axis) < len(shape):
        return f"so feature_axis={axis} is not one of its axes after the samples."
    if layout.samples(shape)[0] != expected[0]:
        return (
            f"so {samples} samples, but {first.describe(0)} has {expected[0]}. "
            "Every layer needs the same samples in the same order, on its first axis."
        )
    if layout.samples(shape) != expected:
        return (
            f"but {first.describe(0)} has shape {first.shapes[0]}. reduce='tokens' needs the same positions "
            "(one tokeniser) in every layer; otherwise use reduce='mean', or pool each side first."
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
    if layout.reduce in ("mean", "first", "last") and not positions and mask[0] == samples:
        return None  # a layer that is already pooled, beside layers that are not
    choices = f"{shape[:1]}, one entry a sample" + (f", or {shape[:1] + positions}" if positions else "")
    return f"but the mask has shape {mask}. It must be {choices}. For two masks, pool each side first."
