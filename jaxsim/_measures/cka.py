"""Linear CKA: scores whose core is the inner product of two centred Gram matrices.

X (n x dx) and Y (n x dy) are `x` and `y` with their columns centred, and K = XXᵀ, L = YYᵀ.
"""

from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from jaxsim._engine import score_pair
from jaxsim._inputs.rows import Reduce
from jaxsim._linalg.basics import divide, eps, sum_squares
from jaxsim._linalg.nuclear import Solver
from jaxsim._measures.base import Edge, Facts, Finished, GramMeasure, Measure, Moments, Pairs, Prepared, Sums
from jaxsim._measures.registry import register


class _Linear(GramMeasure):
    invariances = {"translation", "rotation", "padding", "scale"}

    def prepare(self, layer: Moments, facts: Facts) -> Prepared:
        return Prepared(own=sum_squares(layer.covariance()))


@dataclass(frozen=True)
class CKA(_Linear):
    name = "cka"
    title = "CKA"
    diagonal = 1

    def chance(self) -> Measure:
        return ChanceCKA()


@register(CKA)
def cka(x: Any, y: Any, *, mask: Any = None, reduce: Reduce = "flatten", feature_axis: int = -1) -> Float[Array, ""]:
    """Linear centred kernel alignment, tr(KL) / (‖K‖‖L‖), from 0 to 1 (Kornblith et al. 2019).

    Unchanged by translating, rotating or scaling either side. NaN for a constant side, a counted value that
    is not finite, or fewer than 2 samples. Costs about n·d·min(n, d). Unrelated data scores near 1 when n is
    small beside d: see `cka_chance` and `debiased_cka`.

    >>> x = np.random.default_rng(0).normal(size=(200, 8))
    >>> round(float(cka(x, x[:, :4])), 3)
    0.679
    """
    return score_pair(CKA(), x, y, mask, reduce, feature_axis)


@dataclass(frozen=True)
class ChanceCKA(_Linear):
    name = "cka_chance"
    title = "CKA by chance"

    def finish(self, sums: Sums) -> Finished:
        expected = divide(sums.x.trace * sums.y.trace, (sums.samples - 1).astype(sums.x.trace.dtype))
        return self.cosine(expected, sums.x.own, sums.y.own)


@register(ChanceCKA)
def cka_chance(
    x: Any, y: Any, *, mask: Any = None, reduce: Reduce = "flatten", feature_axis: int = -1
) -> Float[Array, ""]:
    """The mean of `cka` over all permutations of the rows, tr K tr L / ((n − 1) ‖K‖‖L‖), from 0 to 1.

    It has the invariances, the NaN cases and the cost of `cka`.

    >>> x = np.random.default_rng(0).normal(size=(200, 8))
    >>> round(float(cka_chance(x[:10], x[:10])), 3)
    0.482
    """
    return score_pair(ChanceCKA(), x, y, mask, reduce, feature_axis)


@dataclass(frozen=True)
class DebiasedCKA(_Linear):
    """The Gram matrices are U-centred: their diagonals are left out, and the rest is centred without them.

    One that is then all rounding error, as for one-hot rows or a lone outlier, counts as zero. That error is of
    order eps in each entry where the entries are U-centred, and in the whole sum where a sum is corrected.
    """

    name = "debiased_cka"
    title = "debiased CKA"
    range = (-1, 1)
    diagonal = 1
    fewest_rows = 4
    also_undefined = "its U-centred kernel vanishes"
    needs_rows = True

    def prepare(self, layer: Moments, facts: Facts) -> Prepared:
        assert facts.diagonal is not None
        square = unbiased_core(sum_squares(layer.covariance()), facts.diagonal, facts.trace**2, facts.samples)
        return Prepared(own=jnp.where(square > 64 * eps(square) * lax.stop_gradient(facts.diagonal), square, 0))

    def compare(self, cross: Float[Array, "pairs i j"], pairs: Pairs, solver: Solver) -> Float[Array, " pairs"]:
        assert pairs.diagonals is not None
        return unbiased_core(sum_squares(cross), pairs.diagonals, pairs.x.trace * pairs.y.trace, pairs.samples)

    def entries(self, tile: Float[Array, "i j"], rows: Edge, columns: Edge, trace: Array, samples: Array) -> Array:
        tile += u_offsets(rows.norm, trace, samples) + u_offsets(columns.norm, trace, samples)
        return jnp.where((rows.index >= 0) & (columns.index >= 0) & (rows.index != columns.index), tile, 0)

    def own_square(self, square: Array, diagonal: Array, samples: Array) -> Array:
        noise = (8 * eps(square)) ** 2 * samples.astype(square.dtype) * lax.stop_gradient(diagonal)
        return jnp.where(square > noise, square, 0)


@register(DebiasedCKA)
def debiased_cka(
    x: Any, y: Any, *, mask: Any = None, reduce: Reduce = "flatten", feature_axis: int = -1
) -> Float[Array, ""]:
    """CKA from the unbiased HSIC of Song et al. 2012: from −1 to 1, and near 0 for unrelated data.

    It has the invariances and the cost of `cka`. NaN where `cka` is, for fewer than 4 samples, and where a
    U-centred kernel vanishes (distinct one-hot rows, or equal rows but for one).

    >>> x = np.random.default_rng(0).normal(size=(200, 8))
    >>> round(float(debiased_cka(x[:, 4:], x[:, :4])), 3)
    0.001
    """
    return score_pair(DebiasedCKA(), x, y, mask, reduce, feature_axis)


def u_offsets(diagonal: Float[Array, "..."], trace: Array, samples: Array) -> Float[Array, "..."]:
    """u such that Kᵢⱼ + uᵢ + uⱼ, off the diagonal, is the U-centred form of a centred K."""
    n = jnp.maximum(samples, 3).astype(diagonal.dtype)
    return (diagonal - trace / (2 * (n - 1))) / (n - 2)


def unbiased_core(core: Array, diagonals: Array, traces: Array, samples: Array) -> Array:
    """The inner product of U-centred kernels, from tr KL, Σ Kᵢᵢ Lᵢᵢ and tr K · tr L."""
    n = jnp.maximum(samples, 3).astype(core.dtype)
    return core - n / (n - 2) * diagonals + traces / (n - 1) / (n - 2)
