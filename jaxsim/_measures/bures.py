"""The Bures family: scores whose core is the nuclear norm of the cross-covariance."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Literal, get_args

import jax
import jax.numpy as jnp
from jax import lax
from jax.tree_util import register_static
from jaxtyping import Array, Float

from jaxsim._devices import Devices
from jaxsim._linalg.axes import graded_axes
from jaxsim._linalg.basics import clip, divide, matmul, root, sum_squares, with_value
from jaxsim._linalg.nuclear import nuclear_norm
from jaxsim._linalg.polar import polar
from jaxsim._measures.base import Measure, Moments, Summary, Sums, Work

Method = Literal["auto", "eigh", "svd", "polar"]


@register_static
@dataclass(frozen=True)
class NBS(Measure):
    """The core is NBS itself: the nuclear norm for layers of unit norm."""

    method: str = "auto"
    solvers: tuple[str, str] = ("svd", "polar")
    """The methods on a CPU and elsewhere."""
    graded: tuple[int, ...] = ()
    """The sides whose layers are graded."""

    name = "nbs"
    only_grades = True
    solves = True
    pair_buffers = 5
    pair_vectors = 1000  # the quadrature of "eigh"

    def __post_init__(self) -> None:
        if self.method not in get_args(Method):
            raise ValueError(f"method must be one of {get_args(Method)}, but is {self.method!r}.")

    def tuned(self, work: Work) -> "NBS":
        solvers = (self.method, self.method)
        if self.method == "auto":
            solvers = _method_on_cpu(work), method_on_accelerator(min(work.samples, work.width))
        graded = (0, 1) if work.derivative else _graded_for_eigh(work) if "eigh" in solvers else ()
        return replace(self, solvers=solvers, graded=graded)

    def prepares(self, side: int) -> bool:
        return side in self.graded

    @property
    def vectorises(self) -> bool:
        return self.solvers[0] != "eigh" or jax.default_backend() != "cpu"

    def prepare(self, layer: Moments) -> Float[Array, "d d"]:
        return graded_axes(layer.covariance())

    def compare(self, cross: Float[Array, "pairs i j"], traces: Float[Array, " pairs"]) -> Float[Array, " pairs"]:
        cross = cross * divide(1, root(traces))[:, None, None]
        if len(self.graded) == 1:
            solvers = [name.replace("eigh", "eigh by rows") for name in self.solvers]
            return nuclear_norm(cross.mT if self.graded[0] else cross, *solvers)
        return nuclear_norm(cross, *self.solvers)

    def own_core(self, layer: Summary) -> Array:
        return jnp.ones_like(layer.trace)

    def finish(self, sums: Sums) -> tuple[Array, Array]:
        return clip(sums.core, 0, 1), (sums.x.trace > 0) & (sums.y.trace > 0)


def method_on_accelerator(size: int) -> str:
    """CUDA batches the SVD only up to 32 x 32."""
    return "svd" if size <= 32 else "polar"


def _graded_for_eigh(work: Work) -> tuple[int, ...]:
    """Grading the smaller set is enough if every cross-covariance is square."""
    if len(work.widths) == 2 and work.width < work.samples and len({*work.widths[0], *work.widths[1]}) == 1:
        return (int(len(work.widths[1]) < len(work.widths[0])),)
    return (0, 1)


def _method_on_cpu(work: Work) -> str:
    """Choose "eigh" where the time it saves on the pairs pays for grading. Wide layers come graded."""
    if work.width >= work.samples:
        return "eigh" if work.samples >= 192 else "svd"
    layers = sum(len(widths) for side, widths in enumerate(work.widths) if side in _graded_for_eigh(work))
    grading = layers * (1 + 0.4 * work.samples / work.width)
    return "eigh" if work.width >= 384 and work.cached and work.pairs > grading else "svd"


@dataclass(frozen=True)
class Distance(NBS):
    """A distance is a function of the gap 1 − NBS, which one pair can supply more exactly than NBS does."""

    distance = True

    def finish(self, sums: Sums) -> tuple[Array, Array]:
        gap = 1 - sums.core if sums.gap is None else with_value(1 - sums.core, sums.gap)
        return self.from_gap(clip(gap, 0, 1), sums)

    def from_gap(self, gap: Array, sums: Sums) -> tuple[Array, Array]:
        raise NotImplementedError


@register_static
@dataclass(frozen=True)
class ShapeDistance(Distance):
    name = "shape_distance"

    def from_gap(self, gap: Array, sums: Sums) -> tuple[Array, Array]:
        angle = 2 * jnp.arcsin(root(gap / 2))
        return clip(angle, 0, _QUARTER_TURN[angle.dtype.itemsize]), NBS.finish(self, sums)[1]


# π/2 rounds up in float32.
_QUARTER_TURN = {4: 1.5707962512969971, 8: jnp.pi / 2}


@register_static
@dataclass(frozen=True)
class ProcrustesDistance(Distance):
    name = "procrustes_distance"

    def from_gap(self, gap: Array, sums: Sums) -> tuple[Array, Array]:
        square, unit = squared_distance(gap, sums)
        return root(square) * unit, jnp.ones_like(gap, bool)


@register_static
@dataclass(frozen=True)
class ProcrustesLoss(Distance):
    """The squared distance per sample."""

    name = "procrustes_distance"

    def from_gap(self, gap: Array, sums: Sums) -> tuple[Array, Array]:
        square, unit = squared_distance(gap, sums)
        return divide(square, sums.samples.astype(square.dtype)) * unit * unit, jnp.ones_like(gap, bool)


def squared_distance(gap: Array, sums: Sums) -> tuple[Array, Array]:
    """(‖X‖ − ‖Y‖)² + 2‖X‖‖Y‖ (1 − NBS), in a unit that keeps it from overflowing, and that unit."""
    unit = lax.stop_gradient(jnp.maximum(sums.x.scale, sums.y.scale))
    x, y = (root(side.trace) * divide(side.scale, unit) for side in (sums.x, sums.y))
    square = (x - y) ** 2 + 2 * x * y * gap
    return with_value(square, jnp.where(square > resolution(gap) ** 2 * x * y, square, 0)), unit


def resolution(x: Array) -> float:
    """The distance, relative to a layer's size, below which two layers count as the same."""
    return 1e-5 if x.dtype == jnp.float32 else 1e-12


def refined_gap(nbs: Float[Array, ""], factors: Callable[[], Sequence[Array]], devices: Devices) -> Float[Array, ""]:
    """1 − NBS as a constant, given a way to get the two graded factors of norm 1.

    The subtraction keeps no digits of a small gap, so that comes from the residual instead:
    2 (1 − NBS) = ‖A − BQ‖² + ‖B − BQQᵀ‖², the second term being the part of B that Q leaves out.
    """
    gap = 1 - lax.stop_gradient(devices.agree(nbs))

    def from_residual() -> Array:
        a, b = lax.stop_gradient(factors())
        q = polar(devices.sum(matmul(b.T, a)))
        turned = matmul(b, q)
        square = devices.sum(sum_squares(a - turned) + sum_squares(b - matmul(turned, q.T)))
        return devices.agree(jnp.where(square > resolution(square) ** 2, square / 2, 0))

    return lax.cond(gap < 5e-3, from_residual, lambda: gap)
