"""The public functions of a layer's class structure. They use the raw vectors at full width."""

from typing import Any

from jaxtyping import Array, Float

from jaxsim._analysis.labels.per_layer import cosine_separations, fisher_ratios, neighbourhoods
from jaxsim._inputs.checks import gather_inputs
from jaxsim._inputs.labels import as_sizes, with_labels
from jaxsim._inputs.layers import one_or_many
from jaxsim._inputs.rows import Reduce
from jaxsim._results import LayerSeries, per_layer_result
from jaxsim._types import ArrayInput, LayerSet

Scalar = Float[Array, ""]


def fisher_ratio(
    z: ArrayInput | LayerSet,
    labels: ArrayInput,
    *,
    num_classes: int | None = None,
    mask: ArrayInput | None = None,
    reduce: Reduce = "flatten",
    feature_axis: int = -1,
    layer_axis: int | None = None,
) -> Scalar | LayerSeries:
    """Compute the Fisher ratio ‖μ₁ − μ₂‖² / (v₁ + v₂), with μ a class's mean and v its mean of ‖z − μ‖².

    For more classes, the numerator and the denominator are each averaged over all pairs of classes. The ratio is
    unchanged by translation, rotation and scaling. It is differentiable, and costs n·d.

    Args:
        z: A representation with the samples first, or a list, tuple or mapping of such layers.
        labels: The class of each sample, as integers, booleans or strings. With `reduce="tokens"` there is one label a
            position, or one a sequence.
        num_classes: The number of classes. It is needed only for traced integer labels, which must then run from 0 to
            `num_classes` − 1.
        mask: The samples or positions that count.
        reduce: What becomes of the position axes: "flatten", "mean", "first", "last" or "tokens".
        feature_axis: The axis of the features.
        layer_axis: The axis of the layers, if `z` is one array that stacks them.

    Returns:
        The ratio, from 0 up. Classes that collapse to points give a large finite value. It is NaN for a constant
        layer, or if no class has two samples.
        A set of layers gives a `LayerSeries`, whose last axis is the layers.

    Raises:
        TypeError: If the labels are not integers, booleans or strings.
        ValueError: If the labels or the mask do not fit the layer, a label is missing, there is only one class or more
            than `num_classes`, traced labels lack `num_classes`, or an option is invalid.

    Warns:
        JaxsimWarning: If a few huge rows hold most of a layer's variance. `jaxsim.outliers` finds them.

    >>> round(float(fisher_ratio(np.array([0.0, 2.0, 4.0, 6.0]), ["a", "a", "b", "b"])), 3)
    8.0
    """
    layers, is_set = one_or_many(z, "z", layer_axis)
    inputs = gather_inputs([layers], mask, reduce, feature_axis, shift=True)
    inputs, checked_labels = with_labels(inputs, labels, num_classes, layers)
    ratios = fisher_ratios(inputs, checked_labels)
    return per_layer_result(ratios, layers.names, "fisher_ratio", is_set)


def cosine_separation(
    z: ArrayInput | LayerSet,
    labels: ArrayInput,
    *,
    num_classes: int | None = None,
    mask: ArrayInput | None = None,
    reduce: Reduce = "flatten",
    feature_axis: int = -1,
    layer_axis: int | None = None,
) -> Scalar | LayerSeries:
    """Compute the mean cosine distance between classes, divided by that within classes.

    The ratio is unchanged by rotation and by scaling any row, but not by translation. It costs n·d.

    Args:
        z: A representation with the samples first, or a list, tuple or mapping of such layers.
        labels: The class of each sample, as integers, booleans or strings. With `reduce="tokens"` there is one label a
            position, or one a sequence.
        num_classes: The number of classes. It is needed only for traced integer labels, which must then run from 0 to
            `num_classes` − 1.
        mask: The samples or positions that count.
        reduce: What becomes of the position axes: "flatten", "mean", "first", "last" or "tokens".
        feature_axis: The axis of the features.
        layer_axis: The axis of the layers, if `z` is one array that stacks them.

    Returns:
        The ratio, for which 1 means no separation. It is NaN if all rows point the same way, or if no class has two
        samples.
        A set of layers gives a `LayerSeries`, whose last axis is the layers.

    Raises:
        TypeError: If the labels are not integers, booleans or strings.
        ValueError: If the labels or the mask do not fit the layer, a label is missing, there is only one class or more
            than `num_classes`, traced labels lack `num_classes`, or an option is invalid.

    Warns:
        JaxsimWarning: If `reduce="mean"` and a few huge positions hold most of a layer's variance.

    >>> z = np.array([[1.0, 0.0], [1.0, 1.0], [-1.0, 0.0], [-1.0, -1.0]])
    >>> round(float(cosine_separation(z, [0, 0, 1, 1])), 3)
    6.328
    """
    layers, is_set = one_or_many(z, "z", layer_axis)
    inputs = gather_inputs([layers], mask, reduce, feature_axis, shift=False, sees_lengths=False)
    inputs, checked_labels = with_labels(inputs, labels, num_classes, layers)
    ratios = cosine_separations(inputs, checked_labels)
    return per_layer_result(ratios, layers.names, "cosine_separation", is_set)


def label_entropy(
    z: ArrayInput | LayerSet,
    labels: ArrayInput,
    *,
    k: int | tuple[int, ...] = 16,
    per_sample: bool = False,
    num_classes: int | None = None,
    mask: ArrayInput | None = None,
    reduce: Reduce = "flatten",
    feature_axis: int = -1,
    layer_axis: int | None = None,
) -> Float[Array, "..."] | LayerSeries:
    """Compute LLE(k), the mean entropy of the labels of each sample's k nearest others by cosine distance.

    Ties go to the lower index. The entropy is unchanged by rotation and by scaling any row, but not by translation.
    It costs one search of n²d, however many k there are.

    Args:
        z: A representation with the samples first, or a list, tuple or mapping of such layers.
        labels: The class of each sample, as integers, booleans or strings. With `reduce="tokens"` there is one label a
            position, or one a sequence.
        k: The number of neighbours, or a tuple of such numbers.
        per_sample: Whether to return each sample's entropy in place of their mean.
        num_classes: The number of classes. It is needed only for traced integer labels, which must then run from 0 to
            `num_classes` − 1.
        mask: The samples or positions that count.
        reduce: What becomes of the position axes: "flatten", "mean", "first", "last" or "tokens".
        feature_axis: The axis of the features.
        layer_axis: The axis of the layers, if `z` is one array that stacks them.

    Returns:
        The entropy in bits, from 0 to log₂(classes). It is NaN for k ≥ n, or if all rows point the same way. A tuple
        of k adds a leading axis. `per_sample` adds a last axis, which holds NaN for the masked samples.
        A set of layers gives a `LayerSeries`, whose last axis is the layers.

    Raises:
        TypeError: If the labels are not integers, booleans or strings.
        ValueError: If the labels or the mask do not fit the layer, a label is missing, there is only one class or more
            than `num_classes`, traced labels lack `num_classes`, or an option is invalid.

    Warns:
        JaxsimWarning: If ties decide the neighbours of many samples. Under `jit` that goes unnoticed.
        JaxsimWarning: If `reduce="mean"` and a few huge positions hold most of a layer's variance.

    >>> z = np.array([[1.0, 0.0], [1.0, 0.1], [1.0, 0.2], [0.0, 1.0], [0.1, 1.0], [0.2, 1.0]])
    >>> label_entropy(z, [0, 0, 0, 1, 1, 1], k=(2, 4, 6))
    Array([ 0.,  1., nan], dtype=float32)
    """
    layers, is_set = one_or_many(z, "z", layer_axis)
    inputs = gather_inputs([layers], mask, reduce, feature_axis, shift=False, sees_lengths=False)
    inputs, checked_labels = with_labels(inputs, labels, num_classes, layers)
    result = neighbourhoods(layers, inputs, checked_labels, as_sizes(k))
    entropies = result.per_sample if per_sample else result.entropy
    return per_layer_result(_shaped_like_k(entropies, k), layers.names, "label_entropy", is_set, k=list(as_sizes(k)))


def label_order(
    z: ArrayInput | LayerSet,
    labels: ArrayInput,
    *,
    k: int | tuple[int, ...] = 16,
    num_classes: int | None = None,
    mask: ArrayInput | None = None,
    reduce: Reduce = "flatten",
    feature_axis: int = -1,
    layer_axis: int | None = None,
) -> Float[Array, "..."] | LayerSeries:
    """Compute 1 − LLE(k) / its exact mean under shuffled labels, where LLE(k) is the `label_entropy`.

    Neighbours go by cosine distance, and ties go to the lower index. The order is unchanged by rotation and by
    scaling any row, but not by translation. It costs one search of n²d, however many k there are.

    Args:
        z: A representation with the samples first, or a list, tuple or mapping of such layers.
        labels: The class of each sample, as integers, booleans or strings. With `reduce="tokens"` there is one label a
            position, or one a sequence.
        k: The number of neighbours, or a tuple of such numbers.
        num_classes: The number of classes. It is needed only for traced integer labels, which must then run from 0 to
            `num_classes` − 1.
        mask: The samples or positions that count.
        reduce: What becomes of the position axes: "flatten", "mean", "first", "last" or "tokens".
        feature_axis: The axis of the features.
        layer_axis: The axis of the layers, if `z` is one array that stacks them.

    Returns:
        The order, which is 1 for pure neighbourhoods, 0 at chance, and negative where labels mix more than by chance.
        It is NaN for k = 1, for k ≥ n, or if all rows point the same way. A tuple of k adds a leading axis.
        A set of layers gives a `LayerSeries`, whose last axis is the layers.

    Raises:
        TypeError: If the labels are not integers, booleans or strings.
        ValueError: If the labels or the mask do not fit the layer, a label is missing, there is only one class or more
            than `num_classes`, traced labels lack `num_classes`, or an option is invalid.

    Warns:
        JaxsimWarning: If ties decide the neighbours of many samples. Under `jit` that goes unnoticed.
        JaxsimWarning: If `reduce="mean"` and a few huge positions hold most of a layer's variance.

    >>> z = np.array([[1.0, 0.0], [1.0, 0.1], [1.0, 0.2], [0.0, 1.0], [0.1, 1.0], [0.2, 1.0]])
    >>> float(label_order(z, [0, 0, 0, 1, 1, 1], k=2))
    1.0
    """
    layers, is_set = one_or_many(z, "z", layer_axis)
    inputs = gather_inputs([layers], mask, reduce, feature_axis, shift=False, sees_lengths=False)
    inputs, checked_labels = with_labels(inputs, labels, num_classes, layers)
    result = neighbourhoods(layers, inputs, checked_labels, as_sizes(k))
    return per_layer_result(_shaped_like_k(result.order, k), layers.names, "label_order", is_set, k=list(as_sizes(k)))


def _shaped_like_k(values: Float[Array, "layers k ..."], k: Any) -> Array:
    """Drop the axis of k if the user gave one number."""
    if isinstance(k, tuple | list | range):
        return values
    return values[:, 0]
