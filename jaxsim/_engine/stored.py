"""The moments of a stream as a source of layers, so that the cross route's loops serve any number of their pairs."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from jaxsim._devices import Devices
from jaxsim._engine.bank import Bank, Members, switch
from jaxsim._engine.comparison import Comparison
from jaxsim._engine.cross_plans import known_plan
from jaxsim._engine.problem import ProblemShape
from jaxsim._engine.storage import group_by_width
from jaxsim._hardware import Hardware
from jaxsim._inputs.pairs import PairArray
from jaxsim._linalg.basics import pad_to
from jaxsim._linalg.centring import RowMask
from jaxsim._measures.base import MomentMeasure, Sums
from jaxsim._moments.covariance import Covariance
from jaxsim._moments.moments import Moments
from jaxsim._moments.score import mapped_cross

# In a solver, a column of padding costs this many times d² operations.
_SOLVER_COST_OF_COLUMN = 10


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class MomentSource:
    """Moments that hold every layer's XᵀX. Where a set meets itself, a pair's product may be held the other way."""

    moments: Moments
    hardware: Hardware

    def sums(self, measure: MomentMeasure, pairs: PairArray, derivative: bool) -> Sums:
        widths = self.moments.contents.widths
        missing = set(map(tuple, pairs.tolist())) - set(self.moments.contents.pairs)
        both_ways = any(i != j or measure.diagonal is None for i, j in missing)
        cost_of_column = None
        if measure.may_pad:
            cost_of_column = _SOLVER_COST_OF_COLUMN * min(map(max, widths)) ** 2

        sides = []
        for side, side_widths in enumerate(widths):
            groups = group_by_width(side_widths, cost_of_column, samples=1)
            sides.append([self._bank(side, members, both_ways, derivative) for members in groups])
        nominal_rows = max(map(max, widths)) + 1  # With more rows than any width, no layer is factored.
        problem = ProblemShape(measure, self.hardware, nominal_rows, widths, len(pairs), derivative=derivative)
        row_mask = RowMask(None, nominal_rows, Devices(), self.moments.totals.rows)
        return Comparison(problem, known_plan(problem), sides, row_mask, pairs).sums()

    def _bank(self, side: int, members: Members, both_ways: bool, derivative: bool) -> Bank:
        """Return these layers of a side, padded to one width."""
        moments = self.moments

        def view(handle: tuple[Array, Array]) -> _StoredLayer:
            matrix, place = handle
            return _StoredLayer(matrix, place, moments, members, both_ways=both_ways, precise=derivative)

        width = max(moments.contents.widths[side][i] for i in members)
        numbers = np.array(members) + sum(moments.contents.sizes[:side])
        matrices = jnp.stack([pad_to(moments.products.covariances[i], width, width) for i in numbers])
        scale = moments.totals.scales_for_scores[numbers]
        return Bank(
            members=members,
            width=width,
            scale=scale,
            finite=moments.totals.finite[numbers],
            offset=jnp.zeros_like(scale),
            handles=(matrices, jnp.array(members)),
            view=view,
        )


@dataclass(frozen=True)
class _StoredLayer(Covariance):
    """Stands in for a `Layer` in a bank.

    Attributes:
        place: The layer's place in its side. It may be traced, so the layer can be any member of its bank.
        moments: They hold the layer's cross-covariances.
        members: The layers of its bank.
        both_ways: Whether the layer can meet itself, or a layer before it in its own set, although only its products
            with the later layers are held.
        precise: Whether a derivative needs the smallest entries of its mapped cross-covariances.
        axes: The map that the layer has been given, if any.
    """

    place: Int[Array, ""]
    moments: Moments
    members: Members
    both_ways: bool
    precise: bool
    axes: Float[Array, "d r"] | None = None

    def trace(self) -> Float[Array, ""]:
        return jnp.trace(self.matrix)

    def covariance(self, axes: Float[Array, "d r"] | None = None) -> Float[Array, "r r"]:
        return Covariance(super().covariance(self.axes)).covariance(axes)

    def mapped(self, axes: Float[Array, "d r"]) -> Self:
        return replace(self, axes=axes)

    def cross(self, other: "_StoredLayer", rows: int) -> Float[Array, "d e"]:
        """Return XᵀY of the layers as they are mapped. It is formed already, so the block size `rows` is not used."""
        cross = self._stored_cross(other)
        if self.both_ways:
            cross = jnp.where(self.place < other.place, cross, other._stored_cross(self).T)
            if self.members == other.members:
                cross = jnp.where(self.place == other.place, self.matrix, cross)
        return mapped_cross(cross, self.axes, other.axes, self.precise)

    def _stored_cross(self, other: "_StoredLayer") -> Float[Array, "d e"]:
        """Return XᵀY, padded to the widths of the two banks.

        The result is meaningful only if the product is held this way round.
        """
        contents = self.moments.contents
        shape = (len(self.matrix), len(other.matrix))
        columns = np.arange(len(other.matrix))
        y_widths = np.array(contents.widths[-1])
        y_starts = np.cumsum(y_widths) - y_widths
        other_start = jnp.asarray(y_starts)[other.place]
        other_width = jnp.asarray(y_widths)[other.place]

        # These strips pair a layer of this bank with one of the other bank, so any of them may hold the product.
        candidates = [
            index
            for index, strip in enumerate(contents.strips)
            if strip.layer in self.members and set(strip.partners) & set(other.members)
        ]
        if not candidates:
            return jnp.zeros(shape, self.matrix.dtype)

        def block_from(index: int) -> Array:
            start = other_start - y_starts[contents.strips[index].partners.start]
            return pad_to(jnp.take(self.moments.products.crosses[index], start + columns, axis=1, mode="clip"), *shape)

        strips = [contents.strips[index] for index in candidates]
        layers = np.array([strip.layer for strip in strips])
        partner_starts = np.array([strip.partners.start for strip in strips])
        partner_stops = np.array([strip.partners.stop for strip in strips])
        holds_product = (layers == self.place) & (partner_starts <= other.place) & (other.place < partner_stops)
        block = switch([partial(block_from, index) for index in candidates], jnp.argmax(holds_product))
        # The block is as wide as the other bank, so it may reach into the columns of the next layers.
        return jnp.where((columns < other_width)[None], block, 0)
