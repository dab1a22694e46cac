"""What the engine needs to know of a measure."""

from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple, Protocol

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from jaxsim._devices import Devices
from jaxsim._linalg.basics import sum_squares


class Summary(NamedTuple):
    """What is known of each layer alone. All but `scale` describe the centred layer divided by `scale`."""

    scale: Float[Array, "..."]
    finite: Bool[Array, "..."]
    trace: Float[Array, "..."]
    square: Float[Array, "..."]
    """The layer's core with itself, for the measures that normalise by it; 0 where it is rounding error."""

    def take(self, layers: Any) -> "Summary":
        return Summary(*(field[layers] for field in self))


class Sums(NamedTuple):
    """All that a score needs: each pair's core, its two layers, and the number of counted rows."""

    core: Float[Array, "..."]
    x: Summary
    y: Summary
    samples: Int[Array, ""] | Float[Array, ""]
    gap: Float[Array, "..."] | None = None
    """1 − NBS, where it is known more exactly than from the core."""


class Moments(Protocol):
    """One centred layer, as far as `prepare` can see it."""

    def covariance(self, axes: Float[Array, "d r"] | None = None) -> Float[Array, "r r"]:
        """XᵀX, or that of X @ axes."""
        ...

    def triangle(self) -> Float[Array, "d d"]:
        """A constant R with RᵀR = XᵀX, as accurate as X itself where the rows are at hand."""
        ...


class Work(NamedTuple):
    """The facts of a job from which a measure picks its solver."""

    pairs: int
    widths: tuple[tuple[int, ...], ...]
    """Of each layer, by side."""
    samples: int
    cached: bool
    """Whether prepared layers stay in memory."""
    derivative: bool

    @property
    def width(self) -> int:
        """The shorter side of the largest cross-covariance, were no layer replaced by its factor."""
        return min(map(max, self.widths))


@dataclass(frozen=True)
class Measure:
    """A score in three steps: `prepare` once a layer, `compare` once a pair, and `finish`."""

    name: ClassVar[str]
    routes: ClassVar[tuple[str, ...]] = ("cross",)
    """How the cores can be reached: from Gram "tiles", from whole "kernels", or from "cross"-covariances."""
    min_rows: ClassVar[int] = 2
    distance: ClassVar[bool] = False
    needs_square: ClassVar[bool] = False
    unbiased: ClassVar[bool] = False
    """Whether Gram matrices are U-centred."""
    only_grades: ClassVar[bool] = False
    """Whether `prepare` has nothing to do for a factor that is graded already."""
    solves: ClassVar[bool] = False
    """Whether `compare` costs more than the product before it."""
    pair_buffers: ClassVar[int] = 2
    pair_vectors: ClassVar[int] = 0
    """The memory of `compare`: so many cross-covariances, and so many of their rows."""

    def tuned(self, work: Work) -> "Measure":
        return self

    def prepares(self, side: int) -> bool:
        """Whether the layers of the first set (0) or the second (1) go through `prepare`."""
        return False

    @property
    def vectorises(self) -> bool:
        """False if `compare` branches, since `vmap` would run both branches."""
        return True

    def prepare(self, layer: Moments) -> Float[Array, "d d"]:
        """The map that a layer's features go through before any product, if the measure `prepares`."""
        raise NotImplementedError

    def kernel(self, x: Float[Array, "n d"], keep: Bool[Array, " n"], devices: Devices) -> Float[Array, "n m"]:
        """This device's rows of the centred kernel, for the route "kernels"."""
        raise NotImplementedError

    def compare(self, cross: Float[Array, "pairs i j"], traces: Float[Array, " pairs"]) -> Float[Array, " pairs"]:
        """The cores from cross-covariances; `traces` is tr K · tr L."""
        return sum_squares(cross)

    def own_core(self, layer: Summary) -> Float[Array, "..."]:
        """The core of a layer with itself."""
        return layer.square if self.needs_square else layer.trace

    def finish(self, sums: Sums) -> tuple[Float[Array, "..."], Bool[Array, "..."]]:
        """Finite scores with finite derivatives, and where they are defined."""
        raise NotImplementedError

    def score(self, sums: Sums, undefined: float = jnp.nan) -> Float[Array, "..."]:
        """The scores. NaN or infinity in the input gives NaN whatever `undefined` is."""
        value, defined = self.finish(sums)
        value = jnp.where(defined & (sums.samples >= self.min_rows), value, undefined)
        return jnp.where(sums.x.finite & sums.y.finite, value, jnp.nan)
