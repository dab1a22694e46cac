"""The arrays of a call, and what the options `mask`, `reduce` and `feature_axis` do to them inside `jit`.

A *side* is one set of layers. A call has two sides, or one if a set is compared with itself.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, TypeVar, get_args

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Real

from jaxsim._devices import Devices
from jaxsim._hardware import Hardware
from jaxsim._inputs.arrays import AnyArray, compute_dtype
from jaxsim._linalg.basics import fused_sum
from jaxsim._linalg.centring import RowMask, unit_layer

Reduce = Literal["flatten", "mean", "first", "last", "tokens"]
Shape = tuple[int, ...]
T = TypeVar("T")

_REDUCTIONS = get_args(Reduce)


def x_and_y(sides: Sequence[T]) -> tuple[T, T]:
    """Return the side that plays x (role 0) and the side that plays y (role 1). A single side plays both."""
    return sides[0], sides[-1]


@dataclass(frozen=True)
class Layout:
    """How the axes of a layer become samples and features."""

    reduce: str = "flatten"
    feature_axis: int = -1

    def __post_init__(self) -> None:
        if self.reduce not in _REDUCTIONS:
            raise ValueError(f"reduce must be one of {_REDUCTIONS}, but is {self.reduce!r}.")
        if not isinstance(self.feature_axis, int | np.integer):
            raise TypeError(f"feature_axis must be an integer, but is {self.feature_axis!r}.")

    def positions(self, shape: Shape) -> Shape:
        """Return the sizes of the axes that are neither samples nor features."""
        return tuple(size for i, size in enumerate(shape) if i not in (0, self.feature_axis % len(shape)))

    def feature_axes(self, ndim: int) -> Shape:
        """Return the axes of a layer that hold a row's features. Under "flatten", those are all but the first."""
        if self.reduce == "flatten" or ndim == 1:
            return tuple(range(1, ndim))
        return (self.feature_axis % ndim,)

    def feature_axes_of_stack(self, ndim: int) -> Shape:
        """Return the `feature_axes` of an array with so many axes, of which the first holds the layers."""
        return tuple(1 + axis for axis in self.feature_axes(ndim - 1))

    def width(self, shape: Shape) -> int:
        """Return the number of features that a layer of this shape has once it is reduced."""
        if self.reduce == "flatten" or len(shape) == 1:
            return math.prod(shape[1:])
        return shape[self.feature_axis]

    def samples(self, shape: Shape) -> Shape:
        """Return the sizes of the axes that become rows."""
        if self.reduce == "tokens":
            return shape[:1] + self.positions(shape)
        return shape[:1]

    def arrange(self, stack: AnyArray) -> Any:
        """Reshape (layers, *shape) to (layers, sequences, positions, features). "flatten" leaves one position."""
        if self.reduce != "flatten" and stack.ndim > 3:
            xp: Any = np if isinstance(stack, np.ndarray) else jnp
            stack = xp.moveaxis(stack, 1 + self.feature_axis % (stack.ndim - 1), -1)
            return stack.reshape(*stack.shape[:2], -1, stack.shape[-1])
        return stack.reshape(*stack.shape[:2], 1, -1)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Inputs:
    """The checked arrays of a call. The layers' names stay outside, so that they cause no compilation."""

    sides: tuple[tuple[Any, ...], ...]
    """Each side is one array a layer, or a single array that stacks its layers."""
    mask: Any
    axes: tuple[int | None, ...] = field(metadata={"static": True})
    """For each side, the axis of its arrays that holds the layers, or None if they have no such axis."""
    layout: Layout = field(metadata={"static": True})
    hardware: Hardware = field(metadata={"static": True})
    weights: Any = None
    """One weight for each sample or, under "tokens", for each position. Only losses and streams take them."""
    position_masks: dict[int, Any] | None = None
    """Under "mean", one mask cannot leave the outliers out of layers with different numbers of positions. Then this
    holds a mask of (sequences, positions) for each such number, and `mask` is for whole samples."""

    @property
    def dtype(self) -> np.dtype:
        """The dtype in which the call computes."""
        return compute_dtype(*jax.tree.leaves(self.sides))

    @property
    def sequences(self) -> int:
        """The length of the sample axis, before any positions join it."""
        sample_axis = 1 if self.axes[0] == 0 else 0
        return self.sides[0][0].shape[sample_axis]

    @property
    def layer_shapes(self) -> tuple[tuple[Shape, ...], ...]:
        def shapes_in(x: Any, axis: int | None) -> list[Shape]:
            if axis is None:
                return [x.shape]
            return [x.shape[:axis] + x.shape[axis + 1 :]] * x.shape[axis]

        return tuple(
            tuple(shape for x in side for shape in shapes_in(x, axis))
            for side, axis in zip(self.sides, self.axes, strict=True)
        )

    @property
    def samples(self) -> int:
        """The number of rows that the layers have once they are reduced."""
        return math.prod(self.layout.samples(self.layer_shapes[0][0]))

    @property
    def widths(self) -> tuple[tuple[int, ...], ...]:
        """The number of features of each layer, by side."""
        return tuple(tuple(map(self.layout.width, side)) for side in self.layer_shapes)

    @property
    def sizes(self) -> tuple[int, ...]:
        """The number of layers on each side."""
        return tuple(map(len, self.layer_shapes))

    def stacks(self) -> list[list[Any]]:
        """Return every array as (layers, sequences, positions, features)."""
        return [
            [self.layout.arrange(as_stack(x, axis)) for x in side]
            for side, axis in zip(self.sides, self.axes, strict=True)
        ]

    def reduced(self, *, keep_offset: bool = False) -> "Inputs":
        """Reduce the positions, so that every array is (layers, samples, features) and the mask is (samples,).

        The engine calls the result `rows`. It has no weights. Unless `keep_offset` is set, means over the positions
        come without their common offset, which would cost them digits.
        """
        stacks = self.stacks()
        mask = None
        if self.mask is not None:
            mask = self.mask.reshape(self.mask.shape[0], -1)
        sides = tuple(tuple(self._reduce(x, mask, keep_offset) for x in side) for side in stacks)

        if mask is not None and self.layout.reduce == "tokens":
            mask = jnp.broadcast_to(mask, stacks[0][0].shape[1:3]).ravel()
        elif mask is not None:
            mask = mask.any(axis=1)
        return Inputs(sides, mask, axes=(0,) * len(sides), layout=Layout(), hardware=self.hardware)

    def row_mask(self, devices: Devices) -> RowMask:
        """Return the mask of inputs that are reduced."""
        return RowMask.of(self.mask, self.samples, devices)

    def unit_pair(self, devices: Devices) -> list[Float[Array, "samples features"]]:
        """Return the two layers of a single reduced pair, centred and of norm 1."""
        return [unit_layer(side[0][0].astype(self.dtype), self.row_mask(devices)) for side in self.sides]

    def row_weights(self) -> Real[AnyArray, " samples"]:
        """Return the weights with one entry for each reduced row."""
        rows_per_weight = self.samples // self.weights.size
        return self.weights.reshape(-1).repeat(rows_per_weight)

    def _reduce(
        self,
        x: Real[Array, "layers sequences positions features"],
        mask: Bool[Array, "sequences #positions"] | None,
        keep_offset: bool,
    ) -> Real[Array, "layers samples features"]:
        if self.layout.reduce == "tokens" or x.shape[2] == 1:
            return x.reshape(x.shape[0], -1, x.shape[3])
        if self.position_masks is not None:
            mask = self.position_masks[x.shape[2]]
        if mask is not None:
            mask = jnp.broadcast_to(mask, x.shape[1:3])
        if self.layout.reduce != "mean":
            return _first_or_last(x, mask, is_first=self.layout.reduce == "first")

        # XLA for CPUs writes out the terms of a plain sum if they are masked, cast or transposed.
        is_transposed = self.layout.feature_axis != -1 or any(self.axes)
        is_plain = mask is None and x.dtype == self.dtype and not is_transposed
        return _mean(x.astype(self.dtype), mask, keep_offset, plain_sum=self.hardware.batches or is_plain)


def as_stack(x: AnyArray, axis: int | None) -> Any:
    """Move the layer axis to the front, or give a single layer such an axis."""
    if axis is None:
        return x[None]
    return x.transpose(axis, *(i for i in range(x.ndim) if i != axis))


def _first_or_last(
    x: Real[Array, "layers sequences positions features"],
    mask: Bool[Array, "sequences positions"] | None,
    is_first: bool,
) -> Real[Array, "layers sequences features"]:
    if mask is None:
        return x[:, :, 0 if is_first else -1]
    if is_first:
        position = jnp.argmax(mask, axis=1)
    else:
        position = x.shape[2] - 1 - jnp.argmax(mask[:, ::-1], axis=1)
    return jnp.take_along_axis(x, position[None, :, None, None], axis=2)[:, :, 0]


def _mean(
    x: Float[Array, "layers sequences positions features"],
    mask: Bool[Array, "sequences positions"] | None,
    keep_offset: bool,
    plain_sum: bool,
) -> Float[Array, "layers sequences features"]:
    """Average over the counted positions.

    The first counted vector is subtracted before the sum, so that a constant layer stays exactly constant.
    """
    sequence, position = (0, 0) if mask is None else jnp.unravel_index(jnp.argmax(mask), mask.shape)
    # The indices are arrays, since XLA would gather a sharded layer whole to take a slice at a traced place.
    offset = lax.stop_gradient(x[:, jnp.array([sequence]), jnp.array([position])])
    offset = jnp.where(jnp.isfinite(offset), offset, 0)
    terms = x - offset[:, None]
    count = x.shape[2]
    if mask is not None:
        terms = jnp.where(mask[None, :, :, None], terms, 0)
        count = jnp.maximum(mask.sum(axis=1), 1).astype(x.dtype)[None, :, None]
    total = terms.sum(axis=2) if plain_sum else fused_sum(terms, 2)
    mean = total / count
    return mean + offset if keep_offset else mean
