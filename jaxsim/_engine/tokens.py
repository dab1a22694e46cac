"""Whole layers that keep their batch and position axes, so that XLA can partition the work on them in any layout.

`Tokens` holds the layers. One pass over a layer, `column_statistics`, gives its `Columns`. From those follows a
`Shift`, which turns the layer into a `Shifted` one: near 0, of magnitude 1, and ready for its products.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Real

from jaxsim._devices import Devices
from jaxsim._engine.sharding import is_on_one_cpu
from jaxsim._hardware import Hardware
from jaxsim._inputs.arrays import compute_dtype
from jaxsim._inputs.rows import Inputs, Layout, as_stack
from jaxsim._linalg.basics import contract_rows, gram, power_of_two_above, reduce_partly, safe_divide, safe_sqrt
from jaxsim._linalg.contraction import Operand, Passes, to_bfloat16_digits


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

    def map(self, f: Callable[[Array], Any]) -> list[list[Any]]:
        """Return `f` of every layer, by side."""
        return [[f(x) for x in side] for side in self.sides]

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

    def stays_bfloat16(self, x: Array, passes: Passes) -> bool:
        """Return whether the layer `x` can enter its products as a single bfloat16 term."""
        return passes.three_pass is not None and x.dtype == jnp.bfloat16 and self.weights is None

    def zero_masked(self, x: Float[Array, "*rows features"]) -> Float[Array, "*rows features"]:
        """Set the rows that do not count to zero."""
        return x if self.keep is None else jnp.where(self.keep[..., None], x, 0)

    def column_sums(self, x: Float[Array, "*rows features"]) -> Float[Array, " features"]:
        """Sum each column over the rows of all devices."""
        return self.devices.sum(x.sum(axis=_row_axes(x)))

    def gram_rows(self, x: Float[Array, "*rows features"]) -> Float[Array, "local_rows all_rows"]:
        """Return this device's rows of XXᵀ."""
        x = x.reshape(-1, x.shape[-1])
        if self.devices.split:
            return contract_rows(x.T, self.devices.gather(x).T)
        return gram(x)

    def sum_of_squares(self, x: Float[Array, "*rows features"]) -> Float[Array, ""]:
        """Return ‖X‖² over the rows of all devices."""
        return self.devices.sum(jnp.sum(x * x, axis=-1).sum())

    def times_root_weights(self, x: Float[Array, "*rows features"]) -> Float[Array, "*rows features"]:
        """Multiply each row by the square root of its weight, so that a product XᵀY of two such layers is weighted."""
        return x if self.weights is None else x * safe_sqrt(self.weights)[..., None]


def _row_axes(x: Float[Array, "*rows features"]) -> tuple[int, ...]:
    return tuple(range(x.ndim - 1))


class Columns(NamedTuple):
    """What one pass over the counted rows of a layer tells of each column. No derivative passes through these arrays.

    Attributes:
        low: The smallest entry of each column.
        high: The largest entry of each column.
        mean: The mean of each column. It is rounded, but lies within the range, so it is exact for a constant column.
        finite: Whether all counted entries are finite. If not, or if no row counts, the other arrays are zero.
    """

    low: Float[Array, " features"]
    high: Float[Array, " features"]
    mean: Float[Array, " features"]
    finite: Bool[Array, ""]

    def shift_by(self, row: Float[Array, " features"]) -> "Shift":
        """Return the shift that subtracts `row` from the layer, and scales the difference to magnitude 1."""
        largest = jnp.max(jnp.maximum(self.high - row, row - self.low))
        scale = jnp.where(self.finite, power_of_two_above(largest), 0)
        return Shift(row=row, scale=scale, finite=self.finite)


class Shift(NamedTuple):
    """The constants that bring a layer near 0, and to magnitude 1.

    Attributes:
        row: The row that is subtracted from every row of the layer.
        scale: A power of two that bounds the difference; or 0, if the layer is constant or not finite.
        finite: Whether all counted entries of the layer are finite.
        offset: The row whose addition makes the difference bfloat16 numbers again, or None where that is not wanted.
    """

    row: Float[Array, " features"]
    scale: Float[Array, ""]
    finite: Bool[Array, ""]
    offset: Float[Array, " features"] | None = None

    def apply(self, x: Real[Array, "*rows features"], tokens: Tokens) -> "Shifted":
        """Shift, mask, scale and weigh the layer `x` of `tokens`."""
        values = x.astype(tokens.dtype) - lax.broadcast(self.row, tokens.shape)
        values = jnp.where(self.finite, tokens.zero_masked(values), 0) * safe_divide(1, self.scale)
        offset = None if self.offset is None else safe_divide(self.offset, self.scale)
        return Shifted(values=tokens.times_root_weights(values), scale=self.scale, finite=self.finite, offset=offset)


def column_statistics(x: Real[Array, "*rows features"], tokens: Tokens) -> Columns:
    """Find the range and the weighted mean of each column of `x`, over the counted rows of all devices."""
    x = lax.stop_gradient(x).astype(tokens.dtype)
    tokens = lax.stop_gradient(tokens)
    terms = x if tokens.weights is None else x * tokens.weights[..., None]
    highs = x
    negated_lows = -x
    if tokens.keep is not None:
        keep = tokens.keep[..., None]
        highs = jnp.where(keep, highs, -jnp.inf)
        negated_lows = jnp.where(keep, negated_lows, -jnp.inf)
        terms = jnp.where(keep, terms, 0)
        if is_on_one_cpu(x, tokens.hardware):
            as_rows = [part.reshape(-1, x.shape[-1]) for part in (highs, negated_lows, terms)]
            highs, negated_lows, terms = reduce_partly(as_rows, ("max", "max", "sum"), axis=0)
    high = tokens.devices.max(jnp.max(highs, _row_axes(highs), initial=-jnp.inf))
    low = -tokens.devices.max(jnp.max(negated_lows, _row_axes(highs), initial=-jnp.inf))
    mean = safe_divide(tokens.column_sums(terms), tokens.count)

    # NaN is looked for in the mean, since a kernel for `max` may drop NaN, but a sum does not.
    finite = jnp.all((high < jnp.inf) & (low > -jnp.inf) & ~jnp.isnan(mean))
    is_usable = finite & (low <= high)  # The range is empty where no row counts.
    low = jnp.where(is_usable, low, 0)
    high = jnp.where(is_usable, high, 0)
    mean = jnp.where(is_usable, mean, 0)
    return Columns(low=low, high=high, mean=jnp.clip(mean, low, high), finite=finite)


class Shifted(NamedTuple):
    """A layer less a constant row near its mean, divided by `scale`, with each row times the root of its weight.

    What is left of the mean is small, and `remaining_mean` gives it.

    Attributes:
        values: The rows. Those that do not count are zero, and so is all of a layer that is constant or not finite.
        scale: What the layer was divided by.
        finite: Whether all counted entries of the layer are finite.
        offset: A constant row whose addition makes every entry of `values` a bfloat16 number, or None.
    """

    values: Float[Array, "*rows features"]
    scale: Float[Array, ""]
    finite: Bool[Array, ""]
    offset: Float[Array, " features"] | None = None

    @property
    def operand(self) -> Operand:
        """The layer as one side of a product."""
        return Operand(self.values, self.offset)

    def remaining_mean(self, tokens: Tokens) -> Float[Array, " features"]:
        """Return the weighted mean that the shift has left in the layer, in units of `scale`."""

        def by_product(x: Array) -> Array:
            # For a product, XLA for CPUs reads the copy of the layer that it makes for XᵀX. For a sum it would make
            # another copy. The ones are not a constant, so that `vmap` maps them like the layer.
            ones = jnp.full_like(x[..., :1], self.finite)
            return contract_rows(x, ones)[:, 0]

        def by_sum(x: Array) -> Array:
            return x.sum(axis=_row_axes(x))

        sums = lax.platform_dependent(tokens.times_root_weights(self.values), cpu=by_product, default=by_sum)
        return safe_divide(tokens.devices.sum(sums), tokens.count)

    def centred(self, tokens: Tokens) -> Float[Array, "*rows features"]:
        """Return `values` with the remaining mean removed too."""
        mean = lax.broadcast(self.remaining_mean(tokens), tokens.shape)
        return self.values - tokens.times_root_weights(tokens.zero_masked(mean))


def shifts_of(tokens: Tokens, passes: Passes) -> list[list[Shift]]:
    """Return the shift of every layer, by side.

    A layer is shifted by its mean. One that stays in bfloat16 is shifted so that the tensor cores can take it exactly.
    """

    def shift_of(x: Array) -> Shift:
        columns = column_statistics(x, tokens)
        if not tokens.stays_bfloat16(x, passes):
            return columns.shift_by(columns.mean)
        # The difference of two bfloat16 numbers is the sum of two others. It is a single one if they lie within a
        # factor of 2 (Sterbenz's lemma), so a column of that kind needs no offset however far from 0 it lies.
        row = to_bfloat16_digits(columns.mean)
        is_near = (columns.low >= jnp.minimum(row / 2, 2 * row)) & (columns.high <= jnp.maximum(row / 2, 2 * row))
        return columns.shift_by(row)._replace(offset=jnp.where(is_near, 0, row))

    # The barrier puts all column statistics before all products, so that XLA joins their small exchanges between
    # devices.
    return lax.optimization_barrier(tokens.map(shift_of))


def shifted(tokens: Tokens, passes: Passes) -> list[list[Shifted]]:
    """Return every layer with its shift applied, by side."""
    return [
        [shift.apply(x, tokens) for x, shift in zip(layers, shifts, strict=True)]
        for layers, shifts in zip(tokens.sides, shifts_of(tokens, passes), strict=True)
    ]
