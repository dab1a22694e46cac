"""The public functions of the Bures family."""

from jaxtyping import Array, Float

from jaxsim._engine import score_pair
from jaxsim._inputs.rows import Reduce
from jaxsim._linalg.nuclear import Method
from jaxsim._measures.bures import NBS, ProcrustesDistance, ShapeDistance
from jaxsim._measures.registry import register
from jaxsim._types import ArrayInput


@register(NBS)
def nbs(
    x: ArrayInput,
    y: ArrayInput,
    *,
    method: Method = "auto",
    mask: ArrayInput | None = None,
    reduce: Reduce = "flatten",
    feature_axis: int = -1,
) -> Float[Array, ""]:
    """Return the normalised Bures similarity (NBS) of two representations (Harvey, Larsen and Williams 2023).

    The score is ‖XᵀY‖* / √(tr K tr L), where X and Y are `x` and `y` with their columns centred, and K = XXᵀ and
    L = YYᵀ are their Gram matrices. ‖·‖* is the sum of singular values. Quantum information calls the square of this
    score "the fidelity".

    Translating, rotating or scaling either side does not change it. It has first and second derivatives. For n samples
    of width d, it costs about n·d·m + m³, with m = min(n, d).

    Args:
        x: A representation, with the samples on its first axis.
        y: Another representation of the same samples. Its width may differ.
        method: The solver: "auto", "eigh", "svd" or "polar". It changes the cost and the last digits, but not the
            meaning.
        mask: One entry for each sample, or for each position. Only those above 0 count. By default, all count.
        reduce: What becomes of any position axes, such as tokens or pixels. "flatten" makes them features, "mean",
            "first" and "last" pool them, and "tokens" makes each position a sample.
        feature_axis: The axis of the features, such as 1 for NCHW images.

    Returns:
        The score, from 0 to 1. It is NaN if a side is constant, if a counted value is not finite, or if fewer than 2
        samples count.

    Raises:
        TypeError: If an input is not one array of real numbers.
        ValueError: If the shapes of the inputs do not agree, if an option is invalid, or if the work needs too much
            memory.

    Warns:
        JaxsimWarning: If a few huge rows hold most of a layer's variance (see `jaxsim.outliers`), or if an input looks
            like a mistake, such as a symmetric matrix in place of features.

    >>> x = np.random.default_rng(0).normal(size=(200, 8))
    >>> round(float(nbs(x, x[:, :4])), 3)
    0.697
    """
    return score_pair(NBS(method), x, y, mask, reduce, feature_axis)


@register(ShapeDistance)
def shape_distance(
    x: ArrayInput,
    y: ArrayInput,
    *,
    method: Method = "auto",
    mask: ArrayInput | None = None,
    reduce: Reduce = "flatten",
    feature_axis: int = -1,
) -> Float[Array, ""]:
    """Return the Riemannian shape distance between two representations, which is a metric.

    The distance is the angle arccos NBS. NBS is ‖XᵀY‖* / (‖X‖‖Y‖), where X and Y are `x` and `y` with their columns
    centred, and ‖·‖* is the sum of singular values.

    Translating, rotating or scaling either side does not change it. It has first and second derivatives. Below 1e-5 in
    float32, the distance and its gradient are 0. For n samples of width d, it costs about n·d·m + m³, with
    m = min(n, d).

    Args:
        x: A representation, with the samples on its first axis.
        y: Another representation of the same samples. Its width may differ.
        method: The solver: "auto", "eigh", "svd" or "polar". It changes the cost and the last digits, but not the
            meaning.
        mask: One entry for each sample, or for each position. Only those above 0 count. By default, all count.
        reduce: What becomes of any position axes, such as tokens or pixels. "flatten" makes them features, "mean",
            "first" and "last" pool them, and "tokens" makes each position a sample.
        feature_axis: The axis of the features, such as 1 for NCHW images.

    Returns:
        The distance in radians, from 0 to π/2. It is NaN if a side is constant, if a counted value is not finite, or if
        fewer than 2 samples count.

    Raises:
        TypeError: If an input is not one array of real numbers.
        ValueError: If the shapes of the inputs do not agree, if an option is invalid, or if the work needs too much
            memory.

    Warns:
        JaxsimWarning: If a few huge rows hold most of a layer's variance (see `jaxsim.outliers`), or if an input looks
            like a mistake, such as a symmetric matrix in place of features.

    >>> x = np.random.default_rng(0).normal(size=(200, 8))
    >>> round(float(shape_distance(x, 5 * x[:, ::-1])), 3)
    0.0
    """
    return score_pair(ShapeDistance(method), x, y, mask, reduce, feature_axis)


@register(ProcrustesDistance)
def procrustes_distance(
    x: ArrayInput,
    y: ArrayInput,
    *,
    method: Method = "auto",
    mask: ArrayInput | None = None,
    reduce: Reduce = "flatten",
    feature_axis: int = -1,
) -> Float[Array, ""]:
    """Return the orthogonal Procrustes distance between two representations, which is a metric that sees scale.

    The distance is the least ‖X − YQ‖ over orthogonal Q, where X and Y are `x` and `y` with their columns centred, and
    the narrower one is padded with zeros. It equals the Bures distance between the Gram matrices XXᵀ and YYᵀ.

    Translating or rotating either side does not change it, but scaling does. It has first and second derivatives. Below
    1e-5 of the sides' size in float32, the distance and its gradient are 0. For n samples of width d, it costs about
    n·d·m + m³, with m = min(n, d).

    Args:
        x: A representation, with the samples on its first axis.
        y: Another representation of the same samples. Its width may differ.
        method: The solver: "auto", "eigh", "svd" or "polar". It changes the cost and the last digits, but not the
            meaning.
        mask: One entry for each sample, or for each position. Only those above 0 count. By default, all count.
        reduce: What becomes of any position axes, such as tokens or pixels. "flatten" makes them features, "mean",
            "first" and "last" pool them, and "tokens" makes each position a sample.
        feature_axis: The axis of the features, such as 1 for NCHW images.

    Returns:
        The distance, which is 0 or more. If one side is constant, it is the norm of the other, centred. It is NaN if a
        counted value is not finite, or if fewer than 2 samples count.

    Raises:
        TypeError: If an input is not one array of real numbers.
        ValueError: If the shapes of the inputs do not agree, if an option is invalid, or if the work needs too much
            memory.

    Warns:
        JaxsimWarning: If a few huge rows hold most of a layer's variance (see `jaxsim.outliers`), or if an input looks
            like a mistake, such as a symmetric matrix in place of features.

    >>> x = np.random.default_rng(0).normal(size=(200, 8))
    >>> round(float(procrustes_distance(x, x[:, :4])), 3)
    28.251
    """
    return score_pair(ProcrustesDistance(method), x, y, mask, reduce, feature_axis)
