"""The means and the centred second moments of some rows, which are all that CKA, NBS and their like need to know.

Layers are *numbered* through the first side and on through the second. For two of them, with the means μ and ν, the
product that `Moments` holds is

    Σ w (x − μ)(y − ν)ᵀ / (weight_unit · x's scale · y's scale).

The units are free. They keep the products near 1, so that no size of a layer or of the weights can overflow them.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from jaxsim._inputs.rows import x_and_y
from jaxsim._inputs.tokens import Tokens
from jaxsim._linalg.basics import add_compensated, outer, safe_divide, safe_sqrt
from jaxsim._linalg.contraction import BFLOAT16_RUN, Operand, Passes, cross_product, self_product
from jaxsim._measures.adapters import UserMeasure
from jaxsim._measures.base import MomentMeasure
from jaxsim._moments.shift import Shifted, shifted
from jaxsim._types import Scalar

# A stream of narrower layers gains no time from the tensor cores, so it keeps the digits that whitening may need.
_MIN_STREAM_WIDTH = 128


class Strip(NamedTuple):
    """The products of one layer with several consecutive layers, side by side in one matrix.

    Attributes:
        layer: The place of the one layer in x's side.
        partners: The places of the others in y's side.
    """

    layer: int
    partners: range


@jax.tree_util.register_static
@dataclass(frozen=True)
class Contents:
    """Which products a `Moments` holds.

    Attributes:
        widths: The width of each layer, by side.
        strips: The layers of each cross-covariance. A loss has a strip for each pair. A stream of all pairs has one for
            each layer, which keeps its program small.
        has_covariance: For each layer by its number, whether its XᵀX is held, and not only the trace of that.
    """

    widths: tuple[tuple[int, ...], ...]
    strips: tuple[Strip, ...]
    has_covariance: tuple[bool, ...]

    @staticmethod
    def for_measure(
        measure: MomentMeasure, widths: tuple[tuple[int, ...], ...], pairs: Sequence[Sequence[int]]
    ) -> "Contents":
        """Return no more than the measure reads to score these pairs."""
        roles_by_side = [{0}, {1}] if len(widths) == 2 else [{0, 1}]
        has_covariance = []
        for roles, side in zip(roles_by_side, widths, strict=True):
            trace_is_enough = roles.issubset(measure.only_traces)
            has_covariance.extend(not trace_is_enough for _ in side)
        strips = tuple(Strip(int(i), range(j, j + 1)) for i, j in pairs)
        return Contents(widths, strips, tuple(has_covariance))

    @property
    def sizes(self) -> list[int]:
        """The number of layers on each side."""
        return [len(side) for side in self.widths]

    @property
    def layer_widths(self) -> list[int]:
        """The width of each layer, by its number."""
        return [width for side in self.widths for width in side]

    @property
    def pairs(self) -> list[tuple[int, int]]:
        """The pairs, by their places in x's side and in y's."""
        return [(strip.layer, j) for strip in self.strips for j in strip.partners]

    @property
    def numbered_pairs(self) -> list[tuple[int, int]]:
        """The pairs, by the layers' numbers."""
        return [(i, self.y_start + j) for i, j in self.pairs]

    @property
    def y_start(self) -> int:
        """The number of the first layer of y's side."""
        return sum(self.sizes[:-1])

    def side_by_side(self, per_layer: Sequence[Array]) -> Callable[[Strip], Array]:
        """Return the function that joins the arrays of a strip's partners along their last axis.

        All strips are cut from one array, since XLA compiles a join for each of them slowly.
        """
        y_side = per_layer[self.y_start :]
        starts = np.cumsum([0, *self.widths[-1]])
        joined = jnp.concatenate(y_side, axis=-1)

        def of_strip(strip: Strip) -> Array:
            if len(strip.partners) == 1:
                return y_side[strip.partners.start]
            return joined[..., starts[strip.partners.start] : starts[strip.partners.stop]]

        return of_strip


class Frame(NamedTuple):
    """The origin and the unit of one layer's moments.

    Attributes:
        mean: The layer's weighted mean, as a rounded value and its rounding error.
        scale: What the layer is divided by. It is 0 if the layer is not finite, and may be 0 if it is constant.
        finite: Whether all counted entries are finite. If not, the layer counts as zeros.
    """

    mean: Float[Array, "2 features"]
    scale: Scalar
    finite: Bool[Array, ""]


class Totals(NamedTuple):
    """All that is known of some rows beside their second moments. It is small.

    Attributes:
        rows: The number of counted rows.
        weight: The sum of their weights.
        weight_unit: What the weights are divided by in the products.
        frames: One for each layer.
    """

    rows: Scalar
    weight: Scalar
    weight_unit: Scalar
    frames: tuple[Frame, ...]

    @property
    def scales(self) -> Float[Array, " layers"]:
        return jnp.stack([frame.scale for frame in self.frames])

    @property
    def finite(self) -> Bool[Array, " layers"]:
        return jnp.stack([frame.finite for frame in self.frames])

    @property
    def scales_for_scores(self) -> Float[Array, " layers"]:
        """The scales that go with weights of mean 1, which are those that a measure takes."""
        return self.scales * safe_sqrt(self.rows * safe_divide(self.weight_unit, self.weight))


class Products(NamedTuple):
    """The second moments. The same class holds a loss's *slopes*, which are its derivatives for each of them.

    The names of the fields are part of the stored format of a `RunningState`.

    Attributes:
        traces: The trace of each layer's XᵀX.
        covariances: XᵀX for each layer, or None where it is not held.
        crosses: XᵀY for each strip.
    """

    traces: Float[Array, " layers"]
    covariances: tuple[Float[Array, "d d"] | None, ...]
    crosses: tuple[Float[Array, "d e"], ...]

    @staticmethod
    def zeros(contents: Contents, dtype: np.dtype) -> "Products":
        """Return the products of no rows."""
        widths = contents.layer_widths
        covariances = []
        for width, is_held in zip(widths, contents.has_covariance, strict=True):
            covariances.append(jnp.zeros((width, width), dtype) if is_held else None)
        crosses = []
        for strip in contents.strips:
            columns = sum(contents.widths[-1][j] for j in strip.partners)
            crosses.append(jnp.zeros((widths[strip.layer], columns), dtype))
        return Products(jnp.zeros(len(widths), dtype), tuple(covariances), tuple(crosses))

    def dot(self, other: "Products") -> Scalar:
        """Return the inner product over all traces and matrices."""
        return sum(map(jnp.sum, jax.tree.leaves(self.dots(other))))  # pyright: ignore[reportReturnType]

    def dots(self, other: "Products") -> "Products":
        """Return the inner product of each matrix with its counterpart in `other`, and the product of each trace."""

        def inner_product(x: Array, y: Array) -> Scalar:
            return jnp.sum(x * y)

        covariances = jax.tree.map(inner_product, self.covariances, other.covariances)
        crosses = jax.tree.map(inner_product, self.crosses, other.crosses)
        return Products(self.traces * other.traces, covariances, crosses)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Moments:
    """All that the scores need to know of some rows.

    Attributes:
        contents: Which products are held.
        totals: The rows' number, weight and means, and the units of the products.
        products: The centred second moments.
        errors: Their rounding errors, which a stream keeps so that they do not grow with its length; or None.
    """

    contents: Contents
    totals: Totals
    products: Products
    errors: Products | None = None

    @staticmethod
    def of(tokens: Tokens, contents: Contents, passes: Passes) -> "Moments":
        """Return the moments of the rows of all devices. They have a derivative for the rows and their weights."""
        return Moments.of_shifted(shifted(tokens, passes), tokens, contents, passes)

    @staticmethod
    def of_shifted(layers: list[Shifted], tokens: Tokens, contents: Contents, passes: Passes) -> "Moments":
        """Return the moments of the `layers` of `tokens`, which are shifted already.

        Each is one plain product of whole layers. XLA partitions it for any layout, and only d x d sums travel.
        """
        count = tokens.count
        means = [layer.remaining_mean(tokens) for layer in layers]

        def centred(product: Array, x_mean: Array, y_mean: Array) -> Array:
            return tokens.devices.sum(product) - outer(count * x_mean, y_mean)

        frames = []
        traces = []
        covariances = []
        for layer, mean, is_held in zip(layers, means, contents.has_covariance, strict=True):
            row = jnp.stack([layer.row, jnp.zeros_like(layer.row)])
            frames.append(Frame(add_compensated(row, layer.scale * mean), layer.scale, layer.finite))
            traces.append(jnp.sum(tokens.column_sums(layer.values**2) - count * mean**2))
            covariances.append(centred(self_product(layer.operand, passes), mean, mean) if is_held else None)

        partner_rows = _partner_operands(layers, contents)
        partner_means = contents.side_by_side(means)
        crosses = []
        for strip in contents.strips:
            product = cross_product(layers[strip.layer].operand, partner_rows(strip), passes)
            crosses.append(centred(product, means[strip.layer], partner_means(strip)))

        totals = Totals(rows=count, weight=count, weight_unit=jnp.ones_like(count), frames=tuple(frames))
        return Moments(contents, totals, Products(jnp.stack(traces), tuple(covariances), tuple(crosses)))

    def weighted(self, factor: Scalar) -> "Moments":
        """Return the moments of the same rows with every weight multiplied by `factor`."""
        totals = self.totals._replace(weight=factor * self.totals.weight, weight_unit=factor * self.totals.weight_unit)
        return replace(self, totals=totals)

    def finite_only_if(self, condition: Bool[Array, ""]) -> "Moments":
        """Return the same moments, in which no layer counts as finite unless the `condition` holds."""
        frames = tuple(frame._replace(finite=frame.finite & condition) for frame in self.totals.frames)
        return replace(self, totals=self.totals._replace(frames=frames))

    def select(self, contents: Contents, places: list[list[int]]) -> "Moments":
        """Return a part of these moments. `places` says, by side, which of their layers the new `contents` has."""
        x_places, y_places = x_and_y(places)
        numbers = list(x_places)
        if len(places) == 2:
            numbers += [self.contents.y_start + j for j in y_places]
        covariances = []
        for number, is_held in zip(numbers, contents.has_covariance, strict=True):
            covariances.append(self.products.covariances[number] if is_held else None)

        y_widths = self.contents.widths[-1]
        blocks = {}
        for strip, matrix in zip(self.contents.strips, self.products.crosses, strict=True):
            for j in strip.partners:
                start = sum(y_widths[strip.partners.start : j])
                blocks[strip.layer, j] = (matrix, slice(start, start + y_widths[j]))
        crosses = []
        for i, j in contents.pairs:
            stored_pair = x_places[i], y_places[j]
            matrix, columns = blocks[stored_pair]
            crosses.append(matrix[:, columns])

        totals = self.totals._replace(frames=tuple(self.totals.frames[number] for number in numbers))
        products = Products(self.products.traces[np.array(numbers)], tuple(covariances), tuple(crosses))
        return Moments(contents, totals, products)


def _partner_operands(layers: list[Shifted], contents: Contents) -> Callable[[Strip], Operand]:
    """Return the function that gives a strip's partners side by side, as one side of a product."""
    values_of = contents.side_by_side([layer.values for layer in layers])
    y_side = layers[contents.y_start :]

    def of_strip(strip: Strip) -> Operand:
        offsets = [y_side[j].offset for j in strip.partners]
        if any(offset is None for offset in offsets):
            return Operand(values_of(strip))
        return Operand(values_of(strip), jnp.concatenate(offsets))  # pyright: ignore[reportArgumentType]

    return of_strip


def passes_for(tokens: Tokens, measure: MomentMeasure | None) -> Passes:
    """Choose the precision of the products for a measure, or for a stream, whose measure is named only later."""
    if tokens.dtype != np.float32:
        return Passes()
    passes = Passes(tokens.hardware.three_pass)
    if measure is None:
        is_narrow = max(map(max, tokens.widths)) < _MIN_STREAM_WIDTH
        return Passes() if is_narrow else passes
    # Whitening magnifies every error of the moments, so a measure that maps its layers, or may, keeps full precision.
    if measure.maps or isinstance(measure, UserMeasure):
        return Passes()
    if measure.solver is None and all(tokens.stays_bfloat16(x, passes) for x in tokens.layers):
        return replace(passes, run=BFLOAT16_RUN)
    return passes
