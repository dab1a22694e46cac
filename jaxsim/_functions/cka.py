"""The public functions of CKA and its relatives."""

from jaxtyping import Array, Float

from jaxsim._engine import score_pair
from jaxsim._inputs.rows import Reduce
from jaxsim._measures.cka import CKA, ChanceCKA
from jaxsim._measures.dcor import DistanceCorrelation
from jaxsim._measures.debiased import DebiasedCKA
from jaxsim._measures.rbf import RbfCKA
from jaxsim._measures.registry import register
from jaxsim._measures.sketched import SketchedCKA
from jaxsim._measures.sqrt_cka import SqrtCKA
from jaxsim._types import ArrayInput


@register(CKA)
def cka(
    x: ArrayInput, y: ArrayInput, *, mask: ArrayInput | None = None, reduce: Reduce = "flatten", feature_axis: int = -1
) -> Float[Array, ""]:
    """Return the linear centred kernel alignment (CKA) of two representations (Kornblith et al. 2019).

    The score is tr(KL) / (‖K‖‖L‖), where X and Y are `x` and `y` with their columns centred, and K = XXᵀ and L = YYᵀ
    are their Gram matrices. Unrelated data scores near 1 when there are few samples beside the width: see `cka_chance`
    and `debiased_cka`.

    Translating, rotating or scaling either side does not change it. It has first and second derivatives. For n samples
    of width d, it costs about n·d·min(n, d).

    Args:
        x: A representation, with the samples on its first axis.
        y: Another representation of the same samples. Its width may differ.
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
    >>> round(float(cka(x, x[:, :4])), 3)
    0.679
    """
    return score_pair(CKA(), x, y, mask, reduce, feature_axis)


@register(ChanceCKA)
def cka_chance(
    x: ArrayInput, y: ArrayInput, *, mask: ArrayInput | None = None, reduce: Reduce = "flatten", feature_axis: int = -1
) -> Float[Array, ""]:
    """Return the chance level of linear CKA, which is its mean over all permutations of one side's rows.

    That mean is tr K tr L / ((n − 1) ‖K‖‖L‖), where X and Y are `x` and `y` with their columns centred, and K = XXᵀ and
    L = YYᵀ are their Gram matrices.

    Translating, rotating or scaling either side does not change it. It has first and second derivatives. For n samples
    of width d, it costs about n·d·min(n, d).

    Args:
        x: A representation, with the samples on its first axis.
        y: Another representation of the same samples. Its width may differ.
        mask: One entry for each sample, or for each position. Only those above 0 count. By default, all count.
        reduce: What becomes of any position axes, such as tokens or pixels. "flatten" makes them features, "mean",
            "first" and "last" pool them, and "tokens" makes each position a sample.
        feature_axis: The axis of the features, such as 1 for NCHW images.

    Returns:
        The chance level, from 0 to 1. It is NaN if a side is constant, if a counted value is not finite, or if fewer
        than 2 samples count.

    Raises:
        TypeError: If an input is not one array of real numbers.
        ValueError: If the shapes of the inputs do not agree, if an option is invalid, or if the work needs too much
            memory.

    Warns:
        JaxsimWarning: If a few huge rows hold most of a layer's variance (see `jaxsim.outliers`), or if an input looks
            like a mistake, such as a symmetric matrix in place of features.

    >>> x = np.random.default_rng(0).normal(size=(200, 8))
    >>> round(float(cka_chance(x[:10], x[:10])), 3)
    0.482
    """
    return score_pair(ChanceCKA(), x, y, mask, reduce, feature_axis)


@register(DebiasedCKA)
def debiased_cka(
    x: ArrayInput,
    y: ArrayInput,
    *,
    groups: ArrayInput | None = None,
    mask: ArrayInput | None = None,
    reduce: Reduce = "flatten",
    feature_axis: int = -1,
) -> Float[Array, ""]:
    """Return linear CKA from the unbiased HSIC of Song et al. 2012, which is near 0 for unrelated data.

    The score is HSIC(K, L) / √(HSIC(K, K) HSIC(L, L)), where X and Y are `x` and `y` with their columns centred, and
    K = XXᵀ and L = YYᵀ are their Gram matrices. The unbiased HSIC leaves out each sample's product with itself.
    With `groups` it leaves out all products within a group, since those rows are alike in any two layers.

    Translating, rotating or scaling either side does not change it. It has first and second derivatives. For n samples
    of width d, it costs about n·d·min(n, d), and a few times that where single samples dominate a side. Groups of
    m rows add n·d·m. Where most of a Gram matrix lies within groups, the cost is n²d.

    Args:
        x: A representation, with the samples on its first axis.
        y: Another representation of the same samples. Its width may differ.
        groups: An id for each sample, or with `reduce="tokens"` for each sequence or position. Give one id to rows
            that are not independent, such as the tokens of a text. There must be at least 4, and they cannot be traced.
        mask: One entry for each sample, or for each position. Only those above 0 count. By default, all count.
        reduce: What becomes of any position axes, such as tokens or pixels. "flatten" makes them features, "mean",
            "first" and "last" pool them, and "tokens" makes each position a sample.
        feature_axis: The axis of the features, such as 1 for NCHW images.

    Returns:
        The score, from −1 to 1. It is NaN if a side is constant, if a counted value is not finite, if fewer than 4
        samples count, or if no two samples of a side are more alike than any other two (distinct one-hot rows, or equal
        rows but for one).

    Raises:
        TypeError: If an input is not one array of real numbers.
        ValueError: If the shapes of the inputs do not agree, if an option is invalid, or if the work needs too much
            memory.

    Warns:
        JaxsimWarning: If, without `groups`, many rows are copies of others, as the repeats of a stimulus are.
        JaxsimWarning: If a few huge rows hold most of a layer's variance (see `jaxsim.outliers`), or if an input looks
            like a mistake, such as a symmetric matrix in place of features.

    >>> x = np.random.default_rng(0).normal(size=(200, 8))
    >>> round(float(debiased_cka(x[:, 4:], x[:, :4])), 3)
    0.001
    """
    return score_pair(DebiasedCKA(), x, y, mask, reduce, feature_axis, groups)


@register(SketchedCKA)
def sketched_cka(
    x: ArrayInput,
    y: ArrayInput,
    *,
    width: int = 256,
    seed: int = 0,
    mask: ArrayInput | None = None,
    reduce: Reduce = "flatten",
    feature_axis: int = -1,
) -> Float[Array, ""]:
    """Estimate linear CKA from `width` columns of each side, for many pairs of layers with very many samples.

    The quantity that is estimated is tr(KL) / (‖K‖‖L‖), where X and Y are `x` and `y` with their columns centred, and
    K = XXᵀ and L = YYᵀ are their Gram matrices. Half of a sketch's columns are the side's leading directions, and the
    others are drawn at random. The estimate is exact for sides no wider than `width`. Otherwise its error is about 1e-3
    on a language model's layers, and far larger where all directions vary alike. Another `seed` shows the error, and
    swapping `x` and `y` moves the estimate as much.

    Translating, rotating or scaling either side does not change it beyond that error. It has no gradient. For n samples
    of width d, a pair costs n·width², and each side's sketch n·d·width.

    Args:
        x: A representation, with the samples on its first axis.
        y: Another representation of the same samples. Its width may differ.
        width: The number of columns in each side's sketch, an integer of at least 4.
        seed: The integer from which the random columns are drawn.
        mask: One entry for each sample, or for each position. Only those above 0 count. By default, all count.
        reduce: What becomes of any position axes, such as tokens or pixels. "flatten" makes them features, "mean",
            "first" and "last" pool them, and "tokens" makes each position a sample.
        feature_axis: The axis of the features, such as 1 for NCHW images.

    Returns:
        The estimate, from 0 to 1. It is NaN if a side is constant, if a counted value is not finite, or if fewer than 2
        samples count.

    Raises:
        TypeError: If an input is not one array of real numbers.
        ValueError: If the shapes of the inputs do not agree, if an option is invalid, or if the work needs too much
            memory.
        NotImplementedError: Under any derivative.

    Warns:
        JaxsimWarning: If a few huge rows hold most of a layer's variance (see `jaxsim.outliers`), or if an input looks
            like a mistake, such as a symmetric matrix in place of features.

    >>> x = np.random.default_rng(0).normal(size=(1000, 300)) / np.arange(1, 301)
    >>> round(float(sketched_cka(x, x[:, 1:], width=64)), 3), round(float(jaxsim.cka(x, x[:, 1:])), 3)
    (0.288, 0.288)
    """
    return score_pair(SketchedCKA(width=width, seed=seed), x, y, mask, reduce, feature_axis)


@register(SqrtCKA)
def sqrt_cka(
    x: ArrayInput, y: ArrayInput, *, mask: ArrayInput | None = None, reduce: Reduce = "flatten", feature_axis: int = -1
) -> Float[Array, ""]:
    """Return the CKA of the square roots of two representations' Gram matrices.

    The score is tr(K^½ L^½) / √(tr K tr L), where X and Y are `x` and `y` with their columns centred, and K = XXᵀ and
    L = YYᵀ are their Gram matrices. It is a lower bound on `nbs`.

    Translating, rotating or scaling either side does not change it. It has first derivatives only. It costs an SVD of
    each side.

    Args:
        x: A representation, with the samples on its first axis.
        y: Another representation of the same samples. Its width may differ.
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
        NotImplementedError: Under a second derivative.

    Warns:
        JaxsimWarning: If a few huge rows hold most of a layer's variance (see `jaxsim.outliers`), or if an input looks
            like a mistake, such as a symmetric matrix in place of features.

    >>> x = np.random.default_rng(0).normal(size=(200, 8))
    >>> round(float(sqrt_cka(x, x[:, :4])), 3)
    0.695
    """
    return score_pair(SqrtCKA(), x, y, mask, reduce, feature_axis)


@register(RbfCKA)
def rbf_cka(
    x: ArrayInput,
    y: ArrayInput,
    *,
    bandwidth: float = 1.0,
    mask: ArrayInput | None = None,
    reduce: Reduce = "flatten",
    feature_axis: int = -1,
) -> Float[Array, ""]:
    """Return the CKA of two representations under Gaussian (RBF) kernels.

    The score is tr(KL) / (‖K‖‖L‖). Each side's kernel is exp(−D / (2 · bandwidth² · median D)), double-centred, where D
    holds all n² squared distances between its rows.

    Translating, rotating or scaling either side does not change it. It has first and second derivatives. For n samples
    of width d, it costs n²d, and the memory of about ten n x n matrices. Above 8 GiB (some 14,000 samples) it is
    refused, unless an accelerator has the room: use `pairwise` with a `memory_limit`.

    Args:
        x: A representation, with the samples on its first axis.
        y: Another representation of the same samples. Its width may differ.
        bandwidth: The width of the kernel, in median distances. It is positive, and may be traced.
        mask: One entry for each sample, or for each position. Only those above 0 count. By default, all count.
        reduce: What becomes of any position axes, such as tokens or pixels. "flatten" makes them features, "mean",
            "first" and "last" pool them, and "tokens" makes each position a sample.
        feature_axis: The axis of the features, such as 1 for NCHW images.

    Returns:
        The score, from 0 to 1. It is NaN if a side is constant, if a counted value is not finite, if fewer than 2
        samples count, or if the median distance of a side is 0.

    Raises:
        TypeError: If an input is not one array of real numbers.
        ValueError: If the shapes of the inputs do not agree, if there are more than 65,535 samples, if an option is
            invalid, or if the work needs too much memory.

    Warns:
        JaxsimWarning: If a few huge rows hold most of a layer's variance (see `jaxsim.outliers`), or if an input looks
            like a mistake, such as a symmetric matrix in place of features.

    >>> x = np.random.default_rng(0).normal(size=(200, 8))
    >>> round(float(rbf_cka(x, x**2, bandwidth=0.5)), 3)
    0.372
    """
    return score_pair(RbfCKA(bandwidth), x, y, mask, reduce, feature_axis)


@register(DistanceCorrelation)
def distance_correlation(
    x: ArrayInput, y: ArrayInput, *, mask: ArrayInput | None = None, reduce: Reduce = "flatten", feature_axis: int = -1
) -> Float[Array, ""]:
    """Return the distance correlation of two representations (Székely et al. 2007).

    The score is √(tr(AB) / (‖A‖‖B‖)), where A and B hold the double-centred Euclidean distances between the rows of
    each side. That is the square root of their CKA. It sees dependence that is not linear. Like `cka`, it is high for
    unrelated data when there are few samples beside the width.

    Translating, rotating or scaling either side does not change it. It has first and second derivatives. Two equal rows
    add nothing to the gradient through their distance. For n samples of width d, it costs n²d, and the memory of about
    ten n x n matrices. Above 8 GiB (some 14,000 samples) it is refused, unless an accelerator has the room: use
    `pairwise` with a `memory_limit`.

    Args:
        x: A representation, with the samples on its first axis.
        y: Another representation of the same samples. Its width may differ.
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

    >>> x = np.random.default_rng(0).normal(size=(200, 1))
    >>> round(float(distance_correlation(x, x**2)), 2), round(float(jaxsim.cka(x, x**2)), 2)
    (0.55, 0.01)
    """
    return score_pair(DistanceCorrelation(), x, y, mask, reduce, feature_axis)
