"""Centres, scales and weighs whole layers, for every loss and stream.

One pass over a layer, `column_statistics`, gives its `Columns`. From those follows a `Shift`, which turns the layer
into a `Shifted` one: near 0, of magnitude 1, and ready for its products.
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Real

from jaxsim._inputs.tokens import Tokens, row_axes
from jaxsim._linalg.basics import contract_rows, eps, power_of_two_above, reduce_partly, safe_divide, to_bfloat16_digits
from jaxsim._linalg.contraction import Operand, Passes
from jaxsim._measures.base import Summary
from jaxsim._placement import is_on_one_cpu

# In float32, a gradient can be multiplied by this scale and divided by it again.
_MIN_SCALE = 2.0**-64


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

    def shift_by(self, row: Float[Array, " features"], largest: Float[Array, ""] | None = None) -> "Shift":
        """Return the shift that subtracts `row` from the layer, and scales the `largest` difference to magnitude 1.

        Equal rows, such as a single one, may be part of more data, and then their gradient matters. A scale of 0 would
        pass none, so they get one below their own rounding error.
        """
        if largest is None:
            largest = jnp.max(jnp.maximum(self.high - row, row - self.low))
        below_rounding = jnp.maximum(jnp.abs(row).max() * eps(row) ** 2, _MIN_SCALE)
        scale = power_of_two_above(jnp.where(largest > 0, largest, below_rounding))
        finite = self.finite & (scale < jnp.inf)
        return Shift(row=row, scale=jnp.where(finite, scale, 0), finite=finite)


class Shift(NamedTuple):
    """The constants that bring a layer near 0, and to magnitude 1.

    Attributes:
        row: The row that is subtracted from every row of the layer.
        scale: A power of two that bounds the weighted difference; or 0, if the layer is not finite.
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
        return Shifted(tokens.times_root_weights(values), self.row, self.scale, self.finite, offset)


def column_statistics(x: Real[Array, "*rows features"], tokens: Tokens) -> Columns:
    """Find the range and the weighted mean of each column of `x`, over the counted rows of all devices."""
    x = lax.stop_gradient(x)
    tokens = lax.stop_gradient(tokens)
    terms = x.astype(tokens.dtype)
    # In bfloat16 the range takes so few registers that a GPU finds it in the same kernel as the sum.
    highs = x if tokens.hardware.batches and x.dtype == jnp.bfloat16 else terms
    negated_lows = -highs
    if tokens.weights is not None:
        terms = terms * tokens.weights[..., None]
    if tokens.keep is not None:
        keep = tokens.keep[..., None]
        highs = jnp.where(keep, highs, -jnp.inf)
        negated_lows = jnp.where(keep, negated_lows, -jnp.inf)
        terms = jnp.where(keep, terms, 0)
    if is_on_one_cpu(x, tokens.hardware):
        as_rows = [part.reshape(-1, x.shape[-1]) for part in (highs, negated_lows, terms)]
        highs, negated_lows, terms = reduce_partly(as_rows, ("max", "max", "sum"), axis=0)
    high = tokens.devices.max(jnp.max(highs, row_axes(highs), initial=-jnp.inf).astype(tokens.dtype))
    low = -tokens.devices.max(jnp.max(negated_lows, row_axes(highs), initial=-jnp.inf).astype(tokens.dtype))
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
        row: What was subtracted from the layer.
        scale: What it was then divided by.
        finite: Whether all counted entries of the layer are finite.
        offset: A constant row whose addition makes every entry of `values` a bfloat16 number, or None.
    """

    values: Float[Array, "*rows features"]
    row: Float[Array, " features"]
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
            return x.sum(axis=row_axes(x))

        sums = lax.platform_dependent(tokens.times_root_weights(self.values), cpu=by_product, default=by_sum)
        return safe_divide(tokens.devices.sum(sums), tokens.count)

    def centred(self, tokens: Tokens) -> Float[Array, "*rows features"]:
        """Return `values` with the remaining mean removed too."""
        mean = lax.broadcast(self.remaining_mean(tokens), tokens.shape)
        return self.values - tokens.times_root_weights(tokens.zero_masked(mean))


def shifted(tokens: Tokens, passes: Passes) -> list[Shifted]:
    """Return every layer, by its number, shifted by its mean.

    One that stays in bfloat16 is shifted so that the tensor cores can take it exactly.
    """
    # The barrier puts all column statistics before all products, so that XLA joins their small exchanges between
    # devices.
    shifts = lax.optimization_barrier([_shift_of(x, tokens, tokens.stays_bfloat16(x, passes)) for x in tokens.layers])
    return [shift.apply(x, tokens) for x, shift in zip(tokens.layers, shifts, strict=True)]


def _shift_of(x: Real[Array, "*rows features"], tokens: Tokens, stays_bfloat16: bool) -> Shift:
    columns = column_statistics(x, tokens)
    if tokens.weights is not None:
        return _weighted_shift(lax.stop_gradient(x), lax.stop_gradient(tokens), columns)
    if not stays_bfloat16:
        return columns.shift_by(columns.mean)
    # The difference of two bfloat16 numbers is the sum of two others. It is a single one if they lie within a factor of
    # 2 (Sterbenz's lemma), so a column of that kind needs no offset however far from 0 it lies.
    row = to_bfloat16_digits(columns.mean)
    is_near = (columns.low >= jnp.minimum(row / 2, 2 * row)) & (columns.high <= jnp.maximum(row / 2, 2 * row))
    return columns.shift_by(row)._replace(offset=jnp.where(is_near, 0, row))


def _weighted_shift(x: Real[Array, "*rows features"], tokens: Tokens, columns: Columns) -> Shift:
    """Return a shift that suits weights of very different sizes, such as those of a softmax.

    If one row has nearly all the weight, then even the rounding of the mean would outweigh the other rows. So the mean
    is corrected once. And the range would give far too large a scale, so that comes from the weighted rows.
    """

    def differences_from(row: Array) -> Array:
        return tokens.times_root_weights(tokens.zero_masked(x.astype(tokens.dtype) - lax.broadcast(row, tokens.shape)))

    remainder = tokens.column_sums(tokens.times_root_weights(differences_from(columns.mean)))
    row = jnp.clip(columns.mean + safe_divide(remainder, tokens.count), columns.low, columns.high)
    row = jnp.where(columns.finite, row, 0)
    return columns.shift_by(row, largest=tokens.devices.max(jnp.abs(differences_from(row)).max()))


def summary_of(layers: list[Shifted], traces: Float[Array, " layers"], terms: Any = ()) -> Summary:
    """Return the summary of these layers, with an entry for each."""
    scales = jnp.stack([layer.scale for layer in layers])
    return Summary(scale=scales, finite=jnp.stack([layer.finite for layer in layers]), trace=traces, terms=terms)
