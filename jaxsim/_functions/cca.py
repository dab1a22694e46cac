"""The public functions of the measures that whiten their layers."""

from jaxtyping import Array, Float

from jaxsim._engine import score_pair
from jaxsim._inputs.rows import Reduce
from jaxsim._measures.cca import CCA, PWCCA, SVCCA, LinearR2
from jaxsim._measures.registry import register
from jaxsim._measures.ridge import GULP, RidgeCCA
from jaxsim._types import ArrayInput


@register(CCA)
def cca(
    x: ArrayInput,
    y: ArrayInput,
    *,
    power: float = 1,
    mask: ArrayInput | None = None,
    reduce: Reduce = "flatten",
    feature_axis: int = -1,
) -> Float[Array, ""]:
    """Return the mean canonical correlation of two representations.

    The score is the mean of ρ^power over the canonical correlations ρ. Those are the min(rx, ry) singular values of
    UxᵀUy, where Ux and Uy are orthonormal bases of the centred columns of `x` and `y`, and rx and ry are their ranks.
    Once all columns have one norm, directions below 1e-6 of a side's largest count as null. The score is 1 for any data
    once a rank reaches n − 1.

    Translating either side, or putting it through any invertible linear map, does not change it. It has first
    derivatives only. For n samples of width d, it costs an SVD of each side, and about n·d·m + m³ more, with
    m = min(n, d).

    Args:
        x: A representation, with the samples on its first axis.
        y: Another representation of the same samples. Its width may differ.
        power: The power to which each correlation is raised. It is positive, and cannot be traced.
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
        JaxsimWarning: If a side has at least n − 1 features, so that at full rank the score is 1, or nearly, for any
            data. If an input looks like a mistake, such as a symmetric matrix in place of features.

    >>> x = np.random.default_rng(0).normal(size=(200, 8))
    >>> round(float(cca(x[:, :4], x[:, 2:6] * 100)), 3)
    0.535
    """
    return score_pair(CCA(power), x, y, mask, reduce, feature_axis)


@register(SVCCA)
def svcca(
    x: ArrayInput,
    y: ArrayInput,
    *,
    variance: float = 0.99,
    mask: ArrayInput | None = None,
    reduce: Reduce = "flatten",
    feature_axis: int = -1,
) -> Float[Array, ""]:
    """Return the mean canonical correlation of two representations' leading components (Raghu et al. 2017).

    Each side is centred, and cut to the fewest leading principal components that hold the share `variance` of its
    variance. Components that tie with the last one are kept too. The score is the mean of the singular values of UxᵀUy,
    where Ux and Uy are orthonormal bases of what is kept. It jumps where the number of components changes, and a few
    huge directions can leave it only a handful.

    Translating, rotating or scaling either side does not change it. It has first derivatives only. For n samples of
    width d, it costs an SVD of each side, and about n·d·m + m³ more, with m = min(n, d).

    Args:
        x: A representation, with the samples on its first axis.
        y: Another representation of the same samples. Its width may differ.
        variance: The share of each side's variance to keep. It is above 0 and at most 1, and cannot be traced.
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
        JaxsimWarning: If a side has at least n − 1 features, so that at full rank the score is 1, or nearly, for any
            data. If an input looks like a mistake, such as a symmetric matrix in place of features.

    >>> x = np.random.default_rng(0).normal(size=(200, 8))
    >>> round(float(svcca(x[:, :4], x[:, 2:6] * [9, 9, 1, 1], variance=0.9)), 2)
    1.0
    """
    return score_pair(SVCCA(variance), x, y, mask, reduce, feature_axis)


@register(PWCCA)
def pwcca(
    x: ArrayInput, y: ArrayInput, *, mask: ArrayInput | None = None, reduce: Reduce = "flatten", feature_axis: int = -1
) -> Float[Array, ""]:
    """Return the mean canonical correlation, with each weighted by its share of `x` (Morcos et al. 2018).

    Ux and Uy are orthonormal bases of the centred columns of `x` and `y`, and X is `x` with its columns centred. With
    the SVD UxᵀUy = P diag(ρ) Qᵀ, the weight of the correlation ρᵢ is Σⱼ |(PᵀUxᵀX)ᵢⱼ|. So the score is not symmetric,
    and equal correlations have arbitrary weights. Once all columns have one norm, directions below 1e-6 of a side's
    largest count as null.

    Translating or scaling either side does not change it, and nor does any invertible linear map of `y`. Rotating `x`
    does change it. It has no gradient. It costs an SVD of each side, and one of the pair.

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
        NotImplementedError: Under any derivative.

    Warns:
        JaxsimWarning: If a side has at least n − 1 features, so that at full rank the score is 1, or nearly, for any
            data. If the two widths add up to more than the n samples, which makes several correlations equal to 1. If
            equal correlations leave the weights to rounding, which can be seen only outside `jit`. If an input looks
            like a mistake, such as a symmetric matrix in place of features.

    >>> x = np.random.default_rng(0).normal(size=(200, 8))
    >>> round(float(pwcca(x[:, :4] * [1, 1, 9, 9], x[:, 2:6] + x[:, 4:])), 2)
    0.72
    """
    return score_pair(PWCCA(), x, y, mask, reduce, feature_axis)


@register(LinearR2)
def linear_r2(
    x: ArrayInput, y: ArrayInput, *, mask: ArrayInput | None = None, reduce: Reduce = "flatten", feature_axis: int = -1
) -> Float[Array, ""]:
    """Return the share of the variance of `y` that a linear fit from `x` explains, on the samples of the fit.

    The score is ‖UxᵀY‖² / ‖Y‖², where Ux is an orthonormal basis of the centred columns of `x`, and Y is `y` with its
    columns centred. It is not symmetric. Unrelated data scores rx / (n − 1), where rx is the rank of `x`. Once all
    columns of `x` have one norm, directions below 1e-6 of its largest count as null.

    Translating, rotating or scaling either side does not change it, and nor does any invertible linear map of `x`. It
    has first derivatives only. For n samples of widths dx and dy, it costs an SVD of `x`, and n·dx·dy.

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
        JaxsimWarning: If `x` has at least n − 1 features, so that at full rank the score is 1, or nearly, for any data.
            If an input looks like a mistake, such as a symmetric matrix in place of features.

    >>> x = np.random.default_rng(0).normal(size=(200, 8))
    >>> round(float(linear_r2(x, x[:, :4])), 3), round(float(linear_r2(x[:, :4], x)), 3)
    (1.0, 0.486)
    """
    return score_pair(LinearR2(), x, y, mask, reduce, feature_axis)


@register(RidgeCCA)
def ridge_cca(
    x: ArrayInput,
    y: ArrayInput,
    *,
    ridge: float = 1e-3,
    mask: ArrayInput | None = None,
    reduce: Reduce = "flatten",
    feature_axis: int = -1,
) -> Float[Array, ""]:
    """Return the NBS of two partly whitened representations, which is the CCA to train on (Williams et al. 2021).

    Let X = USVᵀ be the thin SVD of a side with its columns centred, and e = s² / ‖X‖² the share of its variance that
    each direction holds. The partly whitened side is Z = U diag(√(e / (e + ridge))). The score is
    ‖ZxᵀZy‖* / (‖Zx‖‖Zy‖), where ‖·‖* is the sum of singular values. Directions that hold more than `ridge` of a side's
    variance count alike, and the others count less. So the score runs from CCA at a `ridge` of 0 toward NBS.

    Translating, rotating or scaling either side does not change it. It has first derivatives only. Those are finite for
    dead units, low rank and fewer samples than features, and they take a side's rank as fixed. For n samples of width
    d, it costs an SVD of each side, and about n·d·m + m³ more, with m = min(n, d).

    Args:
        x: A representation, with the samples on its first axis.
        y: Another representation of the same samples. Its width may differ.
        ridge: The share of a side's variance below which a direction counts less. It is 0 or more, and cannot be
            traced.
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
        JaxsimWarning: If `ridge` is 0 and a side has at least n − 1 features, so that at full rank the score is 1, or
            nearly, for any data. If an input looks like a mistake, such as a symmetric matrix in place of features.

    >>> x = np.random.default_rng(0).normal(size=(200, 8))
    >>> round(float(ridge_cca(x, x * [1, 1, 1, 1, 5, 5, 5, 5])), 3)
    1.0
    """
    return score_pair(RidgeCCA(ridge), x, y, mask, reduce, feature_axis)


@register(GULP)
def gulp(
    x: ArrayInput,
    y: ArrayInput,
    *,
    ridge: float = 1e-2,
    mask: ArrayInput | None = None,
    reduce: Reduce = "flatten",
    feature_axis: int = -1,
) -> Float[Array, ""]:
    """Return GULP, a metric of how far ridge regressions on two representations differ (Boix-Adsera et al. 2022).

    Let X = USVᵀ be the thin SVD of a side with its columns centred, and e = s² / ‖X‖² the share of its variance that
    each direction holds. The partly whitened side is Z = U diag(√(e / (e + ridge))). The distance is ‖ZxZxᵀ − ZyZyᵀ‖,
    and is not squared. In float32 it is 0 below about 1e-3 of ‖ZᵀZ‖.

    Translating, rotating or scaling either side does not change it. It has first derivatives only. For n samples of
    width d, it costs n·d² + d³.

    Args:
        x: A representation, with the samples on its first axis.
        y: Another representation of the same samples. Its width may differ.
        ridge: The share of a side's variance below which a direction counts less. It is 0 or more, and cannot be
            traced.
        mask: One entry for each sample, or for each position. Only those above 0 count. By default, all count.
        reduce: What becomes of any position axes, such as tokens or pixels. "flatten" makes them features, "mean",
            "first" and "last" pool them, and "tokens" makes each position a sample.
        feature_axis: The axis of the features, such as 1 for NCHW images.

    Returns:
        The distance, from 0 to at most 1 / √(2 ridge). It is NaN if a side is constant, if a counted value is not
        finite, or if fewer than 2 samples count.

    Raises:
        TypeError: If an input is not one array of real numbers.
        ValueError: If the shapes of the inputs do not agree, if an option is invalid, or if the work needs too much
            memory.
        NotImplementedError: Under a second derivative.

    Warns:
        JaxsimWarning: If a few huge rows hold most of a layer's variance (see `jaxsim.outliers`), or if an input looks
            like a mistake, such as a symmetric matrix in place of features.

    >>> x = np.random.default_rng(0).normal(size=(200, 8))
    >>> round(float(gulp(x, x[:, :4])), 2)
    1.85
    """
    return score_pair(GULP(ridge), x, y, mask, reduce, feature_axis)
