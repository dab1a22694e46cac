"""Measures of one pair of representations.

X (n x dx) and Y (n x dy) are `x` and `y` with their columns centred, and K = XXᵀ, L = YYᵀ.
"""

from typing import Any

from jaxtyping import Array, Float

from jaxsim._engine.job import Task
from jaxsim._engine.limits import require
from jaxsim._engine.residual import alignment
from jaxsim._engine.run import scores
from jaxsim._inputs.checks import pair_inputs
from jaxsim._inputs.rows import Reduce
from jaxsim._measures.bures import NBS, Method, ProcrustesDistance, ShapeDistance
from jaxsim._measures.cka import CKA, ChanceCKA, DebiasedCKA, SqrtCKA
from jaxsim._measures.rbf import rbf_measure

Scalar = Float[Array, ""]
_ONE_PAIR = Task(single=True)


def cka(x: Any, y: Any, *, mask: Any = None, reduce: Reduce = "flatten", feature_axis: int = -1) -> Scalar:
    """Linear centred kernel alignment, tr(KL) / (‖K‖‖L‖), from 0 to 1 (Kornblith et al. 2019).

    Unchanged by translating, rotating or scaling either side. NaN for a constant side, a counted value that
    is not finite, or fewer than 2 samples. Costs about n·d·min(n, d). Unrelated data scores near 1 when n is
    small beside d: see `cka_chance` and `debiased_cka`.

    >>> x = np.random.default_rng(0).normal(size=(200, 8))
    >>> round(float(cka(x, x[:, :4])), 3)
    0.679
    """
    return scores(pair_inputs(x, y, mask, reduce, feature_axis), CKA(), _ONE_PAIR)


def debiased_cka(x: Any, y: Any, *, mask: Any = None, reduce: Reduce = "flatten", feature_axis: int = -1) -> Scalar:
    """CKA from the unbiased HSIC of Song et al. 2012: from −1 to 1, and near 0 for unrelated data.

    It has the invariances and the cost of `cka`. NaN where `cka` is, for fewer than 4 samples, and where a
    U-centred kernel vanishes (distinct one-hot rows, or equal rows but for one).

    >>> x = np.random.default_rng(0).normal(size=(200, 8))
    >>> round(float(debiased_cka(x[:, 4:], x[:, :4])), 3)
    0.001
    """
    return scores(pair_inputs(x, y, mask, reduce, feature_axis), DebiasedCKA(), _ONE_PAIR)


def rbf_cka(
    x: Any, y: Any, *, bandwidth: float = 1.0, mask: Any = None, reduce: Reduce = "flatten", feature_axis: int = -1
) -> Scalar:
    """CKA of the kernels exp(−D / (2 · bandwidth² · median D)), from 0 to 1.

    D holds all n² squared distances. It has the invariances of `cka`. NaN where `cka` is, and where the median
    distance is 0. Costs n²d, and the memory of about ten n x n matrices. Above 8 GiB (some 14,000 samples) it
    is refused: use `pairwise` with a `memory_limit`.

    >>> x = np.random.default_rng(0).normal(size=(200, 8))
    >>> round(float(rbf_cka(x, x**2, bandwidth=0.5)), 3)
    0.372
    """
    return scores(pair_inputs(x, y, mask, reduce, feature_axis), rbf_measure(bandwidth), _ONE_PAIR)


def sqrt_cka(x: Any, y: Any, *, mask: Any = None, reduce: Reduce = "flatten", feature_axis: int = -1) -> Scalar:
    """CKA of the kernels' square roots, tr(K^½ L^½) / √(tr K tr L), from 0 to `nbs`.

    It has the invariances and the NaN cases of `cka`, and first derivatives only. Costs an SVD of each side.

    >>> x = np.random.default_rng(0).normal(size=(200, 8))
    >>> round(float(sqrt_cka(x, x[:, :4])), 3)
    0.695
    """
    return scores(pair_inputs(x, y, mask, reduce, feature_axis), SqrtCKA(), _ONE_PAIR)


def cka_chance(x: Any, y: Any, *, mask: Any = None, reduce: Reduce = "flatten", feature_axis: int = -1) -> Scalar:
    """The mean of `cka` over all permutations of the rows, tr K tr L / ((n − 1) ‖K‖‖L‖), from 0 to 1.

    It has the invariances, the NaN cases and the cost of `cka`.

    >>> x = np.random.default_rng(0).normal(size=(200, 8))
    >>> round(float(cka_chance(x[:10], x[:10])), 3)
    0.482
    """
    return scores(pair_inputs(x, y, mask, reduce, feature_axis), ChanceCKA(), _ONE_PAIR)


def nbs(
    x: Any, y: Any, *, method: Method = "auto", mask: Any = None, reduce: Reduce = "flatten", feature_axis: int = -1
) -> Scalar:
    """Normalised Bures similarity, ‖XᵀY‖* / √(tr K tr L), from 0 to 1 (Harvey, Larsen and Williams 2023).

    ‖·‖* is the sum of singular values; quantum information calls the square of this score "the fidelity".
    It has the invariances and the NaN cases of `cka`. Costs about n·d·m + m³ with m = min(n, d). `method` is
    "auto", "eigh", "svd" or "polar"; it changes the cost, not the meaning.

    >>> x = np.random.default_rng(0).normal(size=(200, 8))
    >>> round(float(nbs(x, x[:, :4])), 3)
    0.697
    """
    return scores(pair_inputs(x, y, mask, reduce, feature_axis), NBS(method), _ONE_PAIR)


def shape_distance(
    x: Any, y: Any, *, method: Method = "auto", mask: Any = None, reduce: Reduce = "flatten", feature_axis: int = -1
) -> Scalar:
    """The Riemannian shape distance, arccos NBS, from 0 to π/2.

    It has the invariances, the NaN cases and the cost of `nbs`. Below 1e-5 in float32, the distance and its
    gradient are 0.

    >>> x = np.random.default_rng(0).normal(size=(200, 8))
    >>> round(float(shape_distance(x, 5 * x[:, ::-1])), 3)
    0.0
    """
    return scores(pair_inputs(x, y, mask, reduce, feature_axis), ShapeDistance(method), _ONE_PAIR)


def procrustes_distance(
    x: Any, y: Any, *, method: Method = "auto", mask: Any = None, reduce: Reduce = "flatten", feature_axis: int = -1
) -> Scalar:
    """The least ‖X − YQ‖ over orthogonal Q, the narrower side being padded with zeros.

    It equals the Bures distance of K and L. Unchanged by translating or rotating either side, but not by
    scaling. A constant side gives the other side's norm; the other NaN cases and the cost are those of `nbs`.
    Below 1e-5 of the layers' size in float32, the distance and its gradient are 0.

    >>> x = np.random.default_rng(0).normal(size=(200, 8))
    >>> round(float(procrustes_distance(x, x[:, :4])), 3)
    28.251
    """
    return scores(pair_inputs(x, y, mask, reduce, feature_axis), ProcrustesDistance(method), _ONE_PAIR)


def align(
    x: Any, y: Any, *, mask: Any = None, reduce: Reduce = "flatten", feature_axis: int = -1
) -> Float[Array, "dy dx"]:
    """The Q that maximises tr(XᵀYQ), orthonormal along its shorter side: YQ is Y turned onto X.

    Where XᵀY lacks full rank, Q is one of many. All NaN where `cka` is NaN. Costs n·d² + d³.

    >>> x = np.random.default_rng(0).normal(size=(200, 8))
    >>> y = x[:, ::-1]
    >>> np.allclose(y @ align(x, y), x, atol=1e-4)
    True
    """
    inputs = pair_inputs(x, y, mask, reduce, feature_axis)
    widths = [inputs.layout.width(side[0].shape) for side in inputs.sides]
    size = 8 * max(widths) ** 2 * inputs.dtype.itemsize
    require(size, None, f"align of {widths[0]:,} and {widths[1]:,} features", "Pool or project the layers first.")
    return alignment(inputs)
