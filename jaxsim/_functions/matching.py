"""The public function that matches the units of two layers."""

from jaxtyping import Array, Float

from jaxsim._engine import score_pair
from jaxsim._inputs.rows import Reduce
from jaxsim._measures.matching import UnitMatching
from jaxsim._measures.registry import register
from jaxsim._types import ArrayInput


@register(UnitMatching)
def unit_matching(
    x: ArrayInput, y: ArrayInput, *, mask: ArrayInput | None = None, reduce: Reduce = "flatten", feature_axis: int = -1
) -> Float[Array, ""]:
    """Return the mean correlation of matched units, in the one-to-one matching with the largest sum.

    Every unit of the narrower side gets a partner. A constant unit correlates 0 with all others, and signs count. The
    best of many partners correlates well even by chance, so compare the score with that of a rotated layer.

    Reordering units, or shifting or positively scaling any of them, does not change it. Rotation does. It is
    differentiable wherever the best matching is unique. It costs n·dx·dy, and up to d³ for the matching.

    Args:
        x: A representation, with the samples on its first axis.
        y: Another representation of the same samples. Its width may differ.
        mask: One entry for each sample, or for each position. Only those above 0 count. By default, all count.
        reduce: What becomes of any position axes, such as tokens or pixels. "flatten" makes them features, "mean",
            "first" and "last" pool them, and "tokens" makes each position a sample.
        feature_axis: The axis of the features, such as 1 for NCHW images.

    Returns:
        The score, from −1 to 1. It is NaN if a whole side is constant, if a counted value is not finite, or if fewer
        than 2 samples count.

    Raises:
        TypeError: If an input is not one array of real numbers.
        ValueError: If the shapes of the inputs do not agree, if an option is invalid, or if the work needs too much
            memory.

    Warns:
        JaxsimWarning: If a few huge rows hold most of a layer's variance (see `jaxsim.outliers`), or if an input looks
            like a mistake, such as a symmetric matrix in place of features.

    >>> x = np.random.default_rng(0).normal(size=(200, 2))
    >>> rotated = x @ np.array([[1, 1], [-1, 1]])
    >>> round(float(unit_matching(x, x[:, ::-1])), 2), round(float(unit_matching(x, rotated)), 1)
    (1.0, 0.7)
    """
    return score_pair(UnitMatching(), x, y, mask, reduce, feature_axis)
