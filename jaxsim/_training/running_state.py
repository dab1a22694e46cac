"""The state of a running loss. The fields are a stored format: see docs/formats.md."""

import json
import zlib
from dataclasses import dataclass
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from jaxsim._inputs.pairs import pair_labels
from jaxsim._measures.bures import NBS
from jaxsim._moments.moments import Contents, Frame, Moments, Products, Totals
from jaxsim._results import LayerSeries, pytree
from jaxsim._streaming.restoring import Restorable
from jaxsim._streaming.state import Spec
from jaxsim._training.loss import mean_loss
from jaxsim._training.pooled import Pooling
from jaxsim._types import Scalar

VERSION = 1
"""The version of the stored format."""


@dataclass(frozen=True)
class Options:
    """The static part of a running state, which `running_init` fixes."""

    spec: Spec
    pooling: Pooling
    decay: float
    refresh: int
    drop_outliers: bool
    repel: bool = False

    def loss(self, scores: Float[Array, " pairs"], weights: Float[Array, " pairs"]) -> Scalar:
        """Return the loss that follows from the pairs' scores."""
        measure = self.pooling.measure
        alignment = mean_loss(scores, measure, weights)
        if not self.repel:
            return alignment
        return -alignment if measure.is_distance else 1 - alignment

    @property
    def pairs_checksum(self) -> int:
        """A number that stands for the layers' names and their pairs, and fits an int32."""
        description = json.dumps([self.spec.names, self.pooling.contents.pairs])
        return zlib.crc32(description.encode()) // 2

    @property
    def keeps_polar_factors(self) -> bool:
        """Whether the state keeps the polar factor Q of each XᵀY from one refresh to the next.

        It does for NBS and its distances, whose nuclear norm is then ⟨Q, XᵀY⟩.
        """
        return isinstance(self.pooling.measure, NBS)

    @property
    def keeps_slopes(self) -> bool:
        """Whether the state keeps the loss's slopes from one refresh to the next.

        It does for every measure without polar factors whose score costs more than a pass over its moments.
        """
        measure = self.pooling.measure
        is_costly = measure.solver is not None or bool(measure.maps)
        return is_costly and not self.keeps_polar_factors


class StoredFrame(NamedTuple):
    """A `Frame` whose scale is the layer's spread."""

    mean: Float[Array, "2 features"]
    spread: Scalar
    finite: Bool[Array, ""]


class StoredTotals(NamedTuple):
    """`Totals` whose unit of weight is the total weight."""

    rows: Scalar
    weight: Scalar
    frames: tuple[StoredFrame, ...]


class Pooled(NamedTuple):
    """The stored form of `Moments` that are `normalised`."""

    totals: StoredTotals
    moments: Products

    @staticmethod
    def empty(contents: Contents, dtype: np.dtype) -> "Pooled":
        """Return the moments of no rows."""
        zero = jnp.zeros((), dtype)
        frames = tuple(
            StoredFrame(jnp.zeros((2, width), dtype), zero, jnp.bool(True)) for width in contents.layer_widths
        )
        return Pooled(StoredTotals(zero, zero, frames), Products.zeros(contents, dtype))

    @staticmethod
    def of(moments: Moments, flags: Bool[Array, " layers"]) -> "Pooled":
        """Store the moments. They are always finite, so their frames have room for these `flags`."""
        totals = moments.totals
        frames = tuple(
            StoredFrame(frame.mean, frame.scale, flag) for frame, flag in zip(totals.frames, flags, strict=True)
        )
        return Pooled(StoredTotals(totals.rows, totals.weight, frames), moments.products)

    def restored(self, contents: Contents) -> tuple[Moments, Bool[Array, " layers"]]:
        """Return the moments and the flags that were stored."""
        rows, weight, stored_frames = self.totals
        frames = tuple(Frame(frame.mean, frame.spread, finite=jnp.bool(True)) for frame in stored_frames)
        moments = Moments(contents, Totals(rows, weight, weight_unit=weight, frames=frames), self.moments)
        return moments, jnp.stack([frame.finite for frame in stored_frames])


@pytree("options")
@dataclass(frozen=True, repr=False, eq=False)
class RunningState(Restorable):
    """The state that `running_init` returns and `running_loss` carries from step to step.

    It is a pytree of fixed shape, so it can be passed through `jit` and `scan`, and saved like an optimiser's state.
    Read the result from `scores`. The fields are its stored format, in which the layers are numbered through the
    students and on through the teachers, without those that are in no pair.

    Attributes:
        options: What `running_init` was given, such as the measure and the layers' names and widths. It is static, and
            holds none of the pytree's leaves.
        version: The version of the stored format.
        pairs_checksum: A checksum of the layers' names and pairs. A checkpoint holds only arrays, so this is what shows
            that it was restored into a state for other pairs.
        steps: The number of batches in the moments. A batch that is left out does not count, and the number starts
            again if the moments do.
        weights: The weight of each pair.
        values: The score of each pair.
        pooled: The running means, spreads and second moments of the layers. A layer's spread is the square root of its
            total variance. Its flag `finite` is false if the last batch was far from these moments in that layer.
        first_spreads: Each layer's spread after the first five steps, or when it first was not constant. With `repel`
            it is the spread of the first batch of several rows, and at least 1e-12.
        polar_factors: For NBS and its distances, the polar factor of each pair's cross-covariance at the last refresh.
            Otherwise None.
        slopes: For the other built-in measures that need a solver or whiten a layer, the loss's derivative for each
            moment at the last refresh. Otherwise None.
        measure_arrays: The array fields of a user's measure, if it has any.
    """

    options: Options
    version: Int[Array, ""]
    pairs_checksum: Int[Array, ""]
    steps: Int[Array, ""]
    weights: Float[Array, " pairs"]
    values: Float[Array, " pairs"]
    pooled: Pooled
    first_spreads: Float[Array, " layers"]
    polar_factors: tuple[Float[Array, "d e"], ...] | None
    slopes: Products | None
    measure_arrays: tuple[Array, ...] | None

    @property
    def scores(self) -> LayerSeries:
        """The score of each pair at the running moments, as it enters the loss."""
        pooling = self.options.pooling
        labels = pair_labels(self.options.spec.names, pooling.contents.pairs)
        return LayerSeries(self.values, labels, pooling.measure.name)

    def __repr__(self) -> str:
        return f"RunningState(measure={self.options.pooling.measure.name!r}, names={self.options.spec.names})"


def empty_state(
    options: Options, dtype: np.dtype, weights: Array | None, measure_arrays: tuple[Array, ...] | None
) -> RunningState:
    """Return a state that has seen no rows."""
    pooling = options.pooling
    pooled = Pooled.empty(pooling.contents, dtype)
    zeros = pooled.moments
    pair_count = len(pooling.contents.pairs)
    return RunningState(
        options=options,
        version=jnp.int32(VERSION),
        pairs_checksum=jnp.int32(options.pairs_checksum),
        steps=jnp.int32(0),
        weights=jnp.ones(pair_count, dtype) if weights is None else weights.astype(dtype),
        values=jnp.full(pair_count, pooling.undefined, dtype),
        pooled=pooled,
        first_spreads=jnp.zeros_like(zeros.traces),
        polar_factors=zeros.crosses if options.keeps_polar_factors else None,
        slopes=zeros if options.keeps_slopes else None,
        measure_arrays=measure_arrays,
    )
