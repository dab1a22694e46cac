"""Scores of whitened layers: canonical correlations, and the variance that one layer explains of another.

X = USVᵀ is the thin SVD of a centred layer without its null directions, and r is its rank.
"""

import math
import numbers
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxsim._engine import score_pair
from jaxsim._inputs.rows import Reduce
from jaxsim._linalg.axes import inverse_weights
from jaxsim._linalg.basics import clip, divide, matmul, root, sum_squares
from jaxsim._linalg.nuclear import Solver, nuclear_norm
from jaxsim._linalg.svd import singular_values
from jaxsim._measures.base import CovarianceMeasure, Facts, Finished, Moments, Pairs, Prepared, Sums, option
from jaxsim._measures.registry import register

# Of the largest singular value. LayerNorm leaves a null direction at 6e-8, and GPT-2 has a real one at 6e-6.
_NULL = 1e-6


def _whitened(layer: Moments) -> Prepared:
    """The map from X to U, and the rank."""
    s, v = layer.spectrum()
    real = s > _NULL * s[0]
    return Prepared(
        matmul(v, inverse_weights(layer.covariance(v), jnp.where(real, s, 0), False)), real.sum(dtype=s.dtype)
    )


@dataclass(frozen=True)
class CCA(CovarianceMeasure):
    power: float = option(1.0, "the power of each canonical correlation")

    name = "cca"
    title = "CCA"
    invariances = {"translation", "rotation", "padding", "scale", "linear map"}
    diagonal = 1
    derivatives = 1
    saturating = (0, 1)
    maps = (0, 1)

    def __post_init__(self) -> None:
        if not (isinstance(self.power, numbers.Real) and 0 < self.power < math.inf):
            raise ValueError(f"power must be a positive number that is not traced, but is {self.power!r}.")

    @property
    def solver(self) -> str | None:
        return {1: "auto", 2: None}.get(self.power, "svd")  # pyright: ignore[reportCallIssue, reportArgumentType]

    def prepare(self, layer: Moments, facts: Facts) -> Prepared:
        return _whitened(layer)

    def compare(self, cross: Float[Array, "pairs i j"], pairs: Pairs, solver: Solver) -> Float[Array, " pairs"]:
        if self.power == 2:
            return sum_squares(cross)
        if self.power == 1:
            norms = root(pairs.x.own * pairs.y.own)
            return norms * nuclear_norm(cross * divide(1, norms)[:, None, None], solver)
        rho = singular_values(cross)
        real = (jnp.arange(rho.shape[1])[None] < jnp.minimum(pairs.x.own, pairs.y.own)[:, None]) & (rho > 0)
        return jnp.where(real, jnp.where(real, rho, 1) ** float(self.power), 0).sum(axis=1)

    def finish(self, sums: Sums) -> Finished:
        count = jnp.minimum(sums.x.own, sums.y.own)
        return clip(divide(sums.core, count), 0, 1), count > 0


@register(CCA)
def cca(
    x: Any, y: Any, *, power: float = 1, mask: Any = None, reduce: Reduce = "flatten", feature_axis: int = -1
) -> Float[Array, ""]:
    """The mean of ρ^power over the min(rx, ry) canonical correlations ρ, the singular values of UxᵀUy; from 0 to 1.

    Unchanged by translating either side, and by any invertible linear map of it; directions below 1e-6 of a
    layer's largest count as null. It is 1 for any data once a rank reaches n − 1, and warns where the shapes
    allow that. It has the NaN cases of `cka`, and first derivatives only. Costs an SVD of each side, and `nbs`.

    >>> x = np.random.default_rng(0).normal(size=(200, 8))
    >>> round(float(cca(x[:, :4], x[:, 2:6] * 100)), 3)
    0.535
    """
    return score_pair(CCA(power), x, y, mask, reduce, feature_axis)


@dataclass(frozen=True)
class LinearR2(CovarianceMeasure):
    name = "linear_r2"
    title = "linear R²"
    invariances = {"translation", "rotation", "padding", "scale"}
    symmetric = False
    diagonal = 1
    derivatives = 1
    saturating = (0,)
    maps = (0,)

    def prepare(self, layer: Moments, facts: Facts) -> Prepared:
        return _whitened(layer) if facts.side == 0 else Prepared()

    def finish(self, sums: Sums) -> Finished:
        return clip(divide(sums.core, sums.y.trace), 0, 1), (sums.x.own > 0) & (sums.y.trace > 0)


@register(LinearR2)
def linear_r2(
    x: Any, y: Any, *, mask: Any = None, reduce: Reduce = "flatten", feature_axis: int = -1
) -> Float[Array, ""]:
    """‖UxᵀY‖² / ‖Y‖²: the share of the variance of `y` that a linear fit from `x` explains, in sample; from 0 to 1.

    Not symmetric. It has the invariances of `cca` in `x`, and those of `cka` in `y`. Unrelated data scores
    rx / (n − 1), and it warns where the shapes allow that to be 1. It has the NaN cases of `cka`, and first
    derivatives only. Costs an SVD of `x`, and n·dx·dy.

    >>> x = np.random.default_rng(0).normal(size=(200, 8))
    >>> round(float(linear_r2(x, x[:, :4])), 3), round(float(linear_r2(x[:, :4], x)), 3)
    (1.0, 0.486)
    """
    return score_pair(LinearR2(), x, y, mask, reduce, feature_axis)
