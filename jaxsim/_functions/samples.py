"""The public functions of the measures that compare samples with each other."""

from jaxtyping import Array, Float

from jaxsim._engine import score_pair
from jaxsim._inputs.rows import Reduce
from jaxsim._measures.cosines import GramMSE, RowCosine
from jaxsim._measures.knn import CKNNA, JaccardKNN, MutualKNN
from jaxsim._measures.registry import register
from jaxsim._measures.rsa import RSA, Compare, Distance
from jaxsim._types import ArrayInput


@register(GramMSE)
def gram_mse(
    x: ArrayInput, y: ArrayInput, *, mask: ArrayInput | None = None, reduce: Reduce = "flatten", feature_axis: int = -1
) -> Float[Array, ""]:
    """Return the mean squared difference between the cosines that two representations give each pair of samples.

    The distance is the mean of (UUᵀ − VVᵀ)² over all n² entries, where U and V are `x` and `y` with each row scaled to
    length 1. The rows are not centred, and a zero row stays zero. This is the Gram anchoring of DINOv3.

    Rotating either side, or scaling any row by a positive number, does not change it. Unlike `cka`, it sees a vector
    that is added to all rows. It has first and second derivatives. For n samples of width d, it costs n²d, and the
    memory of a few n x n matrices.

    Args:
        x: A representation, with the samples on its first axis.
        y: Another representation of the same samples. Its width may differ.
        mask: One entry for each sample, or for each position. Only those above 0 count. By default, all count.
        reduce: What becomes of any position axes, such as tokens or pixels. "flatten" makes them features, "mean",
            "first" and "last" pool them, and "tokens" makes each position a sample.
        feature_axis: The axis of the features, such as 1 for NCHW images.

    Returns:
        The distance, from 0 to 2. It is NaN if no row counts, or if a counted value is not finite.

    Raises:
        TypeError: If an input is not one array of real numbers.
        ValueError: If the shapes of the inputs do not agree, if an option is invalid, or if the work needs too much
            memory.

    Warns:
        JaxsimWarning: If a NumPy input lies so far from 0 that float32 keeps under three digits of the differences
            between its rows. If an input looks like a mistake, such as a symmetric matrix in place of features.

    >>> x = np.random.default_rng(0).normal(size=(200, 8))
    >>> round(float(gram_mse(x, 3 * x[:, ::-1])), 3), round(float(gram_mse(x, x + 1)), 2)
    (0.0, 0.33)
    """
    return score_pair(GramMSE(), x, y, mask, reduce, feature_axis)


@register(RowCosine)
def row_cosine(
    x: ArrayInput, y: ArrayInput, *, mask: ArrayInput | None = None, reduce: Reduce = "flatten", feature_axis: int = -1
) -> Float[Array, ""]:
    """Return the mean cosine between each row of `x` and the same row of `y`.

    The score is the mean of xᵢ·yᵢ / (‖xᵢ‖‖yᵢ‖) over the rows i, which are not centred. A zero row counts as 0. One
    minus the score is the loss of REPA.

    Scaling any row by a positive number does not change it, but rotating or translating one side does. So it suits two
    layers of one residual stream, or a student behind a learned projection. It has first and second derivatives. For n
    samples of width d, it costs n·d.

    Args:
        x: A representation, with the samples on its first axis.
        y: Another representation of the same samples, and of the same width.
        mask: One entry for each sample, or for each position. Only those above 0 count. By default, all count.
        reduce: What becomes of any position axes, such as tokens or pixels. "flatten" makes them features, "mean",
            "first" and "last" pool them, and "tokens" makes each position a sample.
        feature_axis: The axis of the features, such as 1 for NCHW images.

    Returns:
        The score, from −1 to 1. It is NaN if no row counts, or if a counted value is not finite.

    Raises:
        TypeError: If an input is not one array of real numbers.
        ValueError: If the widths differ, if the other shapes do not agree, if an option is invalid, or if the work
            needs too much memory.

    Warns:
        JaxsimWarning: If a NumPy input lies so far from 0 that float32 keeps under three digits of the differences
            between its rows. If an input looks like a mistake, such as a symmetric matrix in place of features.

    >>> x = np.random.default_rng(0).normal(size=(200, 8))
    >>> round(float(row_cosine(x, -3 * x)), 3)
    -1.0
    """
    return score_pair(RowCosine(), x, y, mask, reduce, feature_axis)


@register(MutualKNN)
def mutual_knn(
    x: ArrayInput,
    y: ArrayInput,
    *,
    k: int = 10,
    mask: ArrayInput | None = None,
    reduce: Reduce = "flatten",
    feature_axis: int = -1,
) -> Float[Array, ""]:
    """Return the mean share of a sample's `k` nearest neighbours that two representations have in common.

    The score is the mean of c / k over the samples, where the two sides share c of a sample's k nearest others.
    Nearness is the cosine between rows, which are not centred. Ties go to the lower index. Unrelated data without ties
    scores k / (n − 1).

    Rotating either side, or scaling any row by a positive number, does not change it, but translation does. It has no
    gradient. For n samples of width d, it costs n²d, and needs no n x n array.

    Args:
        x: A representation, with the samples on its first axis.
        y: Another representation of the same samples. Its width may differ.
        k: The number of neighbours of each sample, a positive integer.
        mask: One entry for each sample, or for each position. Only those above 0 count. By default, all count.
        reduce: What becomes of any position axes, such as tokens or pixels. "flatten" makes them features, "mean",
            "first" and "last" pool them, and "tokens" makes each position a sample.
        feature_axis: The axis of the features, such as 1 for NCHW images.

    Returns:
        The score, from 0 to 1. It is NaN if all rows of a side point the same way (as in a constant side), if a counted
        value is not finite, or if no more than `k` samples count.

    Raises:
        TypeError: If an input is not one array of real numbers.
        ValueError: If the shapes of the inputs do not agree, if an option is invalid, or if the work needs too much
            memory.
        NotImplementedError: Under any derivative.

    Warns:
        JaxsimWarning: If over a tenth of a side's samples have a tie for their last neighbour, which can be seen only
            outside `jit`. If a NumPy input lies so far from 0 that float32 keeps under three digits of the differences
            between its rows. If an input looks like a mistake, such as a symmetric matrix in place of features.

    >>> x = np.random.default_rng(0).normal(size=(200, 8))
    >>> round(float(mutual_knn(x, x[:, :6])), 2)
    0.53
    """
    return score_pair(MutualKNN(k), x, y, mask, reduce, feature_axis)


@register(JaccardKNN)
def jaccard_knn(
    x: ArrayInput,
    y: ArrayInput,
    *,
    k: int = 10,
    mask: ArrayInput | None = None,
    reduce: Reduce = "flatten",
    feature_axis: int = -1,
) -> Float[Array, ""]:
    """Return the mean Jaccard index of the `k` nearest neighbours that two representations give each sample.

    The score is the mean of c / (2k − c) over the samples, where the two sides share c of a sample's k nearest others.
    Nearness is the cosine between rows, which are not centred. Ties go to the lower index. Unrelated data without ties
    scores about half of k / (n − 1).

    Rotating either side, or scaling any row by a positive number, does not change it, but translation does. It has no
    gradient. For n samples of width d, it costs n²d, and needs no n x n array.

    Args:
        x: A representation, with the samples on its first axis.
        y: Another representation of the same samples. Its width may differ.
        k: The number of neighbours of each sample, a positive integer.
        mask: One entry for each sample, or for each position. Only those above 0 count. By default, all count.
        reduce: What becomes of any position axes, such as tokens or pixels. "flatten" makes them features, "mean",
            "first" and "last" pool them, and "tokens" makes each position a sample.
        feature_axis: The axis of the features, such as 1 for NCHW images.

    Returns:
        The score, from 0 to 1. It is NaN if all rows of a side point the same way (as in a constant side), if a counted
        value is not finite, or if no more than `k` samples count.

    Raises:
        TypeError: If an input is not one array of real numbers.
        ValueError: If the shapes of the inputs do not agree, if an option is invalid, or if the work needs too much
            memory.
        NotImplementedError: Under any derivative.

    Warns:
        JaxsimWarning: If over a tenth of a side's samples have a tie for their last neighbour, which can be seen only
            outside `jit`. If a NumPy input lies so far from 0 that float32 keeps under three digits of the differences
            between its rows. If an input looks like a mistake, such as a symmetric matrix in place of features.

    >>> x = np.random.default_rng(0).normal(size=(200, 8))
    >>> round(float(jaccard_knn(x, x[:, :6])), 2)
    0.38
    """
    return score_pair(JaccardKNN(k), x, y, mask, reduce, feature_axis)


@register(CKNNA)
def cknna(
    x: ArrayInput,
    y: ArrayInput,
    *,
    k: int = 10,
    mask: ArrayInput | None = None,
    reduce: Reduce = "flatten",
    feature_axis: int = -1,
) -> Float[Array, ""]:
    """Return the debiased CKA of the rows' cosines, on the pairs that are neighbours on both sides (Huh et al. 2024).

    Let A and B hold the cosines between the rows of `x` and of `y`, with 0 at (i, j) unless j is among the k nearest
    others of i on both sides. The score is the unbiased HSIC of A and B, divided by the geometric mean of what each
    side gives with itself. It is not quite symmetric, since being a neighbour is not mutual. Nearness is the cosine
    between rows, which are not centred. Ties go to the lower index.

    Rotating either side, or scaling any row by a positive number, does not change it, but translation does. It has no
    gradient. For n samples of width d, it costs n²d, and needs no n x n array.

    Args:
        x: A representation, with the samples on its first axis.
        y: Another representation of the same samples. Its width may differ.
        k: The number of neighbours of each sample, a positive integer.
        mask: One entry for each sample, or for each position. Only those above 0 count. By default, all count.
        reduce: What becomes of any position axes, such as tokens or pixels. "flatten" makes them features, "mean",
            "first" and "last" pool them, and "tokens" makes each position a sample.
        feature_axis: The axis of the features, such as 1 for NCHW images.

    Returns:
        The score, which is near 0 for unrelated data and 1 for equal data, but can pass either. It is NaN if all rows
        of a side point the same way (as in a constant side), if a counted value is not finite, or if fewer than
        max(k + 1, 4) samples count.

    Raises:
        TypeError: If an input is not one array of real numbers.
        ValueError: If the shapes of the inputs do not agree, if an option is invalid, or if the work needs too much
            memory.
        NotImplementedError: Under any derivative.

    Warns:
        JaxsimWarning: If over a tenth of a side's samples have a tie for their last neighbour, which can be seen only
            outside `jit`. If a NumPy input lies so far from 0 that float32 keeps under three digits of the differences
            between its rows. If an input looks like a mistake, such as a symmetric matrix in place of features.

    >>> x = np.random.default_rng(0).normal(size=(200, 8))
    >>> round(float(cknna(x, x[:, :6])), 2)
    0.56
    """
    return score_pair(CKNNA(k), x, y, mask, reduce, feature_axis)


@register(RSA)
def rsa(
    x: ArrayInput,
    y: ArrayInput,
    *,
    distance: Distance = "correlation",
    compare: Compare = "spearman",
    mask: ArrayInput | None = None,
    reduce: Reduce = "flatten",
    feature_axis: int = -1,
) -> Float[Array, ""]:
    """Return the correlation of the distances between the rows of each side (Kriegeskorte et al. 2008).

    Representational similarity analysis (RSA) takes the n(n − 1)/2 distances between the rows of `x`, which are not
    centred over the samples, and compares them with those of `y`. To compare distances that you hold already, use
    `gram.rsa`.

    Scaling either side does not change it, and nor does anything that keeps the distances: scaling a row by a positive
    number for "correlation" and "cosine", rotation for all but "correlation", and translation for the two Euclidean
    distances. It has no gradient with "spearman", and otherwise first and second derivatives. For n samples of width d,
    it costs n²d, and the memory of about five n x n matrices.

    Args:
        x: A representation, with the samples on its first axis.
        y: Another representation of the same samples. Its width may differ.
        distance: The distance between two rows: "correlation", "cosine", "euclidean" or "sqeuclidean". By the first
            two, a row without a direction lies at distance 1 from every other.
        compare: How the two sets of distances are compared: "spearman" (with ties averaged), "pearson" or "cosine".
        mask: One entry for each sample, or for each position. Only those above 0 count. By default, all count.
        reduce: What becomes of any position axes, such as tokens or pixels. "flatten" makes them features, "mean",
            "first" and "last" pool them, and "tokens" makes each position a sample.
        feature_axis: The axis of the features, such as 1 for NCHW images.

    Returns:
        The score, from −1 to 1. It is NaN if a side is constant, if a counted value is not finite, if fewer than 3
        samples count, or if equal distances leave no correlation.

    Raises:
        TypeError: If an input is not one array of real numbers.
        ValueError: If the shapes of the inputs do not agree, if there are more than 65,535 samples, if an option is
            invalid, or if the work needs too much memory.
        NotImplementedError: Under any derivative, if `compare` is "spearman".

    Warns:
        JaxsimWarning: If a NumPy input lies so far from 0 that float32 keeps under three digits of the differences
            between its rows. If an input looks like a mistake, such as a symmetric matrix in place of features.

    >>> x = np.random.default_rng(0).normal(size=(200, 8))
    >>> round(float(rsa(x, x[:, :6])), 2)
    0.81
    """
    return score_pair(RSA(distance=distance, compare=compare), x, y, mask, reduce, feature_axis)
