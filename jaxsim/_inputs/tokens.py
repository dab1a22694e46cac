"""Whole layers that keep their batch and position axes, so that XLA can partition the work on them in any layout."""

import math
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Real

from jaxsim._devices import Devices
from jaxsim._hardware import Hardware
from jaxsim._inputs.arrays import compute_dtype
from jaxsim._inputs.pairs import Indices
from jaxsim._inputs.rows import Inputs, Layout, as_stack
from jaxsim._linalg.basics import contract_rows, gram, safe_divide, safe_sqrt
from jaxsim._linalg.centring import RowMask
from jaxsim._linalg.contraction import Passes

T = TypeVar("T")


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Tokens:
    """Layers of shape (*rows, features): `rows` is (sequences, *positions) under "tokens", and otherwise (samples,).

    Attributes:
        sides: This device's rows of each layer, by side.
        keep: The mask of the rows that count, or None if all do.
        weights: A weight for each row, or None. The weights have mean 1 over the counted rows of all devices, and are 0
            for the other rows.
        hardware: The kind of device that the program is compiled for.
        devices: The devices among which the rows are split.
    """

    sides: tuple[tuple[Real[Array, "*rows features"], ...], ...]
    keep: Bool[Array, "*rows"] | None
    weights: Float[Array, "*rows"] | None
    hardware: Hardware = field(metadata={"static": True})
    devices: Devices = field(metadata={"static": True})

    @staticmethod
    def of(inputs: Inputs, devices: Devices, *, keep_offset: bool) -> "Tokens":
        """Return the layers of `inputs`, each as an array of its own, with their mask but without weights.

        Under "tokens" the positions stay. Otherwise they are reduced, and unless `keep_offset` is set, means over the
        positions come without their common offset.
        """
        if inputs.layout.reduce != "tokens":
            # Split rows always keep their offset, since each device would remove another.
            rows = inputs.reduced(keep_offset=keep_offset or devices.split)
            sides = tuple(tuple(layer for stack in side for layer in jnp.unstack(stack)) for side in rows.sides)
            return Tokens(sides, keep=rows.mask, weights=None, hardware=inputs.hardware, devices=devices)

        def with_features_last(layer: Array) -> Array:
            if layer.ndim == 1:
                return layer[:, None]
            return jnp.moveaxis(layer, inputs.layout.feature_axis, -1)

        def layers_in(x: Array, layer_axis: int | None) -> list[Array]:
            layers = [x] if layer_axis is None else jnp.unstack(as_stack(x, layer_axis))
            return [with_features_last(layer) for layer in layers]

        sides = tuple(
            tuple(layer for x in side for layer in layers_in(x, layer_axis))
            for side, layer_axis in zip(inputs.sides, inputs.axes, strict=True)
        )
        tokens = Tokens(sides, keep=None, weights=None, hardware=inputs.hardware, devices=devices)
        if inputs.mask is None:
            return tokens
        return replace(tokens, keep=tokens.for_each_row(inputs.mask))

    def as_inputs(self) -> Inputs:
        """Return the same layers and mask for the planner's routes, which take no weights."""
        axes = (None,) * len(self.sides)
        return Inputs(self.sides, mask=self.keep, axes=axes, layout=Layout("tokens"), hardware=self.hardware)

    def weighted(self, weights: Real[Array, "..."]) -> "Tokens":
        """Return these layers with a weight for each sample or each row. A row of weight 0 must be masked already."""
        weights = self.for_each_row(weights.astype(self.dtype))
        if self.keep is not None:
            weights = jnp.where(self.keep, weights, 0)
        # The weights are first divided by the largest, so that their sum cannot overflow.
        largest = self.devices.max(lax.stop_gradient(weights).max())
        weights = safe_divide(weights, largest)
        return replace(self, weights=safe_divide(weights * self.count, self.devices.sum(weights.sum())))

    def for_each_row(self, x: Array) -> Array:
        """Broadcast an array with an entry for each sample to the shape of the rows, unless it has that already."""
        return lax.broadcast_in_dim(x, self.shape, range(x.ndim))

    @property
    def layers(self) -> list[Real[Array, "*rows features"]]:
        """The layers of all sides. Their places in this list are their *numbers*."""
        return [x for side in self.sides for x in side]

    def numbered(self, pairs: Indices) -> list[tuple[int, int]]:
        """Return these pairs by the layers' numbers."""
        y_start = len(self.layers) - len(self.sides[-1])
        return [(i, y_start + j) for i, j in pairs]

    def by_side(self, per_layer: list[T]) -> list[list[T]]:
        """Split a list with an entry for each layer into one for each side."""
        entries = iter(per_layer)
        return [[next(entries) for _ in side] for side in self.sides]

    @property
    def widths(self) -> tuple[tuple[int, ...], ...]:
        """The number of features of each layer, by side."""
        return tuple(tuple(x.shape[-1] for x in side) for side in self.sides)

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of this device's rows, which is that of any layer without its features."""
        return self.sides[0][0].shape[:-1]

    @property
    def dtype(self) -> Any:
        """The dtype in which the call computes."""
        return compute_dtype(*jax.tree.leaves(self.sides))

    @property
    def count(self) -> Float[Array, ""]:
        """The number of counted rows on all devices."""
        if self.keep is None:
            return jnp.asarray(math.prod(self.shape) * self.devices.shards, self.dtype)
        return self.devices.sum(self.keep.sum(dtype=self.dtype))

    @property
    def row_mask(self) -> RowMask:
        """The mask with all row axes merged."""
        return RowMask.of(None if self.keep is None else self.keep.ravel(), math.prod(self.shape), self.devices)

    def stays_bfloat16(self, x: Array, passes: Passes) -> bool:
        """Return whether the layer `x` can enter its products as a single bfloat16 term."""
        return passes.three_pass is not None and x.dtype == jnp.bfloat16 and self.weights is None

    def zero_masked(self, x: Float[Array, "*rows features"]) -> Float[Array, "*rows features"]:
        """Set the rows that do not count to zero."""
        return x if self.keep is None else jnp.where(self.keep[..., None], x, 0)

    def column_sums(self, x: Float[Array, "*rows features"]) -> Float[Array, " features"]:
        """Sum each column over the rows of all devices."""
        return self.devices.sum(x.sum(axis=row_axes(x)))

    def gram_rows(self, x: Float[Array, "*rows features"]) -> Float[Array, "local_rows all_rows"]:
        """Return this device's rows of XXᵀ."""
        x = x.reshape(-1, x.shape[-1])
        if self.devices.split:
            return contract_rows(x.T, self.devices.gather(x).T)
        return gram(x)

    def inner_product(self, x: Float[Array, "rows ..."], y: Float[Array, "rows ..."]) -> Float[Array, ""]:
        """Return the sum of `x * y` over the rows of all devices."""
        return self.devices.sum(jnp.sum(x * y, axis=-1).sum())

    def sum_of_squares(self, x: Float[Array, "*rows features"]) -> Float[Array, ""]:
        """Return ‖X‖² over the rows of all devices."""
        return self.inner_product(x, x)

    def times_root_weights(self, x: Float[Array, "*rows features"]) -> Float[Array, "*rows features"]:
        """Multiply each row by the square root of its weight, so that a product XᵀY of two such layers is weighted."""
        return x if self.weights is None else x * safe_sqrt(self.weights)[..., None]


def row_axes(x: Float[Array, "*rows features"]) -> tuple[int, ...]:
    """Return all axes of a layer but that of its features."""
    return tuple(range(x.ndim - 1))
