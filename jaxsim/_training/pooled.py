"""The moments of rows from many batches: how they are pooled, and the scores that follow from them.

Each layer has a *frame*: its mean, and its *spread*, which is the square root of its total variance. Moments are
weighted means over the rows, taken about the frames' means and in units of their spreads. So no size of a layer or of
the weights can overflow them, and a layer's covariance has a trace of 1.

The fields of `Frame`, `Moments`, `Totals` and `Pooled` are part of the stored format of a `RunningState`.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from jaxsim._engine import MatrixSource, OwnMoments, pair_sums
from jaxsim._hardware import Hardware
from jaxsim._linalg.basics import add_compensated, safe_divide, safe_sqrt
from jaxsim._measures.adapters import join_arrays
from jaxsim._measures.base import MomentMeasure

Scalar = Float[Array, ""]


@jax.tree_util.register_static
@dataclass(frozen=True)
class Pooling:
    """Which moments are pooled, and for what. Layers are numbered through the first side and on through the second."""

    measure: MomentMeasure
    """A user's measure stands here without its arrays, since this class is static."""
    widths: tuple[tuple[int, ...], ...]
    """The width of each layer, by side."""
    pairs: tuple[tuple[int, int], ...]
    """The pairs of layers, by their places in x's side and in y's."""
    undefined: float
    """The score of an undefined pair."""
    is_exact: bool
    """Whether a solver's gradient must be that of the plain loss, which needs every covariance and full precision."""

    @property
    def sizes(self) -> list[int]:
        """The number of layers on each side."""
        return [len(side) for side in self.widths]

    @property
    def layer_widths(self) -> list[int]:
        """The width of each layer, by its number."""
        return [width for side in self.widths for width in side]

    @property
    def layer_pairs(self) -> list[tuple[int, int]]:
        """The pairs, by the layers' numbers."""
        y_start = len(self.widths[0]) if len(self.widths) == 2 else 0
        return [(i, y_start + j) for i, j in self.pairs]

    @property
    def reads_covariance(self) -> list[bool]:
        """For each layer, whether the score depends on more of its covariance than the trace."""
        roles_by_side = [{0}, {1}] if len(self.widths) == 2 else [{0, 1}]
        reads = []
        for roles, side in zip(roles_by_side, self.widths, strict=True):
            trace_is_enough = roles.issubset(self.measure.only_traces)
            reads.extend(not trace_is_enough for _ in side)
        return reads

    @property
    def keeps_covariance(self) -> list[bool]:
        """For each layer, whether its covariance is pooled: to be read by the score, or to grade the layer."""
        return [is_read or self.grades_layers for is_read in self.reads_covariance]

    @property
    def grades_layers(self) -> bool:
        """Whether the layers are rotated so that their columns fall in size, for a solver's exact gradient."""
        return self.is_exact and self.measure.solver is not None


class Frame(NamedTuple):
    """The origin and the unit in which one layer's moments are taken."""

    mean: Float[Array, "2 features"]
    """A rounded value and its rounding error."""
    spread: Scalar
    """It is 0 for a layer that is constant or not finite."""
    finite: Bool[Array, ""]


class Moments(NamedTuple):
    """Second moments in the frames' units. The same class holds a loss's *slopes*: its derivatives for each moment."""

    traces: Float[Array, " layers"]
    covariances: tuple[Float[Array, "d d"] | None, ...]
    """One for each layer, or None where it is not needed."""
    crosses: tuple[Float[Array, "d e"], ...]
    """The cross-covariance of each pair."""

    def dot(self, other: "Moments") -> Scalar:
        """Return the inner product over all traces and matrices."""
        products = jax.tree.leaves(self.dots(other))
        return sum(map(jnp.sum, products))  # pyright: ignore[reportReturnType]

    def dots(self, other: "Moments") -> "Moments":
        """Return the inner product of each matrix with its counterpart in `other`, and the product of each trace."""

        def inner_product(x: Array, y: Array) -> Scalar:
            return jnp.sum(x * y)

        covariances = jax.tree.map(inner_product, self.covariances, other.covariances)
        crosses = jax.tree.map(inner_product, self.crosses, other.crosses)
        return Moments(self.traces * other.traces, covariances, crosses)

    def select_covariances(self, is_kept: list[bool]) -> "Moments":
        """Return these moments with None in place of each covariance that is not kept."""
        covariances = tuple(matrix if keep else None for matrix, keep in zip(self.covariances, is_kept, strict=True))
        return self._replace(covariances=covariances)


class Totals(NamedTuple):
    """All that is known of some rows beside their second moments. It is small."""

    rows: Scalar
    """The number of counted rows."""
    weight: Scalar
    """The total weight of those rows, which is their number if they have no weights."""
    frames: tuple[Frame, ...]
    """One for each layer."""


class Pooled(NamedTuple):
    """All that the scores need to know of some rows."""

    totals: Totals
    moments: Moments

    @staticmethod
    def empty(pooling: Pooling, dtype: np.dtype) -> "Pooled":
        """Return the totals and moments of no rows."""
        widths = pooling.layer_widths
        zero = jnp.zeros((), dtype)
        frames = tuple(Frame(mean=jnp.zeros((2, width), dtype), spread=zero, finite=jnp.bool(True)) for width in widths)
        moments = Moments(
            traces=jnp.zeros(len(widths), dtype),
            covariances=tuple(jnp.zeros((width, width), dtype) for width in widths),
            crosses=tuple(jnp.zeros((widths[i], widths[j]), dtype) for i, j in pooling.layer_pairs),
        )
        totals = Totals(rows=zero, weight=zero, frames=frames)
        return Pooled(totals, moments.select_covariances(pooling.keeps_covariance))

    def with_read_moments(self, read_moments: Moments) -> "Pooled":
        """Replace the moments that the score reads. The covariances that only serve to grade a layer stay."""
        covariances = tuple(
            old if new is None else new
            for new, old in zip(read_moments.covariances, self.moments.covariances, strict=True)
        )
        return self._replace(moments=read_moments._replace(covariances=covariances))


def common_frame(parts: Frame, shares: Float[Array, " parts"]) -> Frame:
    """Return a layer's frame over several parts of the rows, from their stacked frames and their shares of weight."""

    def gaps_from(origin: Float[Array, "2 d"]) -> Float[Array, "parts d"]:
        return jax.vmap(_gap, in_axes=(0, None, 0))(parts.mean, origin, shares)

    # The steps start from the mean of the heaviest part, so that their rounding is small beside it.
    heaviest_mean = parts.mean[jnp.argmax(shares)]
    steps = shares[:, None] * gaps_from(heaviest_mean)
    mean = add_compensated(heaviest_mean, steps.sum(axis=0))

    # The total variance is Σ share · (spread² + ‖gap‖²). The lengths are scaled to 1, so that no square overflows.
    gaps = gaps_from(mean)
    lengths = safe_sqrt(shares)[:, None] * jnp.concatenate([parts.spread[:, None], gaps], axis=1)
    largest = jnp.abs(lengths).max()
    spread = largest * safe_sqrt(jnp.sum(safe_divide(lengths, largest) ** 2))
    return Frame(mean=mean, spread=spread, finite=parts.finite.all())


def _gap(mean: Float[Array, "2 d"], origin: Float[Array, "2 d"], share: Scalar) -> Float[Array, " d"]:
    """Return a part's `mean` minus `origin`. A part of no weight has no mean, so its gap is 0."""
    return jnp.where(share > 0, (mean[0] - origin[0]) + (mean[1] - origin[1]), 0)


def contribution(pooling: Pooling, part: Pooled, share: Scalar, frames: tuple[Frame, ...]) -> Moments:
    """Return a part's term in the moments of the whole, which has these `frames`.

    The terms of all parts add up to the moments of the whole. Each is the part's `share` of the weight times the sum
    of its own moment and the outer product of the gaps between its means and the common ones.
    """
    factors = []
    gaps = []
    for part_frame, whole_frame in zip(part.totals.frames, frames, strict=True):
        root_share = safe_sqrt(share)
        factors.append(safe_divide(root_share * part_frame.spread, whole_frame.spread))
        gaps.append(safe_divide(root_share * _gap(part_frame.mean, whole_frame.mean, share), whole_frame.spread))

    def in_common_frames(matrix: Array, i: int, j: int) -> Array:
        return factors[i] * factors[j] * matrix + jnp.outer(gaps[i], gaps[j])

    traces = jnp.stack(factors) ** 2 * part.moments.traces + jnp.stack([jnp.sum(gap**2) for gap in gaps])
    covariances = []
    for i, matrix in enumerate(part.moments.covariances):
        covariances.append(None if matrix is None else in_common_frames(matrix, i, i))
    crosses = []
    for matrix, (i, j) in zip(part.moments.crosses, pooling.layer_pairs, strict=True):
        crosses.append(in_common_frames(matrix, i, j))
    return Moments(traces, tuple(covariances), tuple(crosses))


def scales_of(totals: Totals) -> Float[Array, " layers"]:
    """Return each layer's spread times the square root of the number of rows.

    A measure takes sums over the rows, in units of a scale. With these scales, the pooled moments are such sums.
    """
    return jnp.stack([frame.spread for frame in totals.frames]) * safe_sqrt(totals.rows)


def pooled_scores(pooling: Pooling, measure_arrays: Any, pooled: Pooled, hardware: Hardware) -> Float[Array, " pairs"]:
    """Score each pair by the engine's driver. `measure_arrays` are those that `split_arrays` took from the measure."""
    totals, moments = pooled
    scales = scales_of(totals)

    def own_moments(number: int, width: int) -> OwnMoments:
        matrix = moments.covariances[number]
        if matrix is None:
            matrix = jnp.zeros((width, width), scales.dtype)  # The measure never reads this placeholder.
        finite = totals.frames[number].finite
        return OwnMoments(scale=scales[number], finite=finite, matrix=matrix, trace=moments.traces[number])

    sides = []
    first_number = 0
    for widths in pooling.widths:
        sides.append([own_moments(number, width) for number, width in enumerate(widths, start=first_number)])
        first_number += len(widths)
    crosses = dict(zip(pooling.pairs, moments.crosses, strict=True))
    source = MatrixSource(sides=sides, crosses=crosses, samples=totals.rows, hardware=hardware)
    measure = join_arrays(pooling.measure, measure_arrays)
    return measure.score(pair_sums(source, measure, np.array(pooling.pairs)), pooling.undefined)
