"""The public functions that ask what a layer predicts of samples that the fit has not seen."""

from dataclasses import replace

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxsim._engine import CallOptions, score_pair, scores
from jaxsim._inputs.arrays import AnyArray, is_traced
from jaxsim._inputs.checks import checked_inputs, narrowed
from jaxsim._inputs.dependence import warn_if_rows_are_repeated
from jaxsim._inputs.groups import as_groups
from jaxsim._inputs.huge_rows import warn_if_outliers_dominate
from jaxsim._inputs.labels import Labels, with_labels
from jaxsim._inputs.layers import one_or_many
from jaxsim._inputs.rows import Inputs, Reduce
from jaxsim._limits import allowed_bytes, check_limit, require_memory
from jaxsim._measures.heldout import HeldOutR2, ProbeAccuracy
from jaxsim._measures.registry import plain_options, register
from jaxsim._results import LayerSeries, per_layer_result
from jaxsim._types import ArrayInput, LayerSet


@register(HeldOutR2)
def heldout_r2(
    x: ArrayInput,
    y: ArrayInput,
    *,
    ridge: float | str = "auto",
    groups: ArrayInput | None = None,
    mask: ArrayInput | None = None,
    reduce: Reduce = "flatten",
    feature_axis: int = -1,
) -> Float[Array, ""]:
    """Return the share of the variance of `y` that a ridge fit from `x` explains, on samples that it has not seen.

    The score is 1 − ‖Y − Ŷ‖² / ‖Y‖². Each row of Ŷ comes from a fit, with its own intercept, to all other groups.
    That is exact, and needs no refitting: one SVD of `x` serves every group and penalty, and in `pairwise` every
    target. There may be more features than samples. The score is not symmetric, and is near 0 for unrelated data.

    Translating, rotating or scaling either side does not change it. It has no gradient. Beyond the SVD it costs
    n·dx·dy for each penalty, and n·m·(dx + dy + m) if the largest group has m rows.

    Args:
        x: The representation that predicts, with the samples on its first axis.
        y: What it predicts, such as a recording or another layer. Its width may differ.
        ridge: The penalty, as a share of the total variance ‖X‖². "auto" takes the best score of 1e-6, 1e-5, ... 1,
            and of 3% of the median direction's variance if that is less. This choice is slightly optimistic.
        groups: An id for each sample, or with `reduce="tokens"` for each sequence or position. Samples with the same
            id, such as the repeats of a stimulus, are left out together. By default each entry of the first axis is a
            group, and so with `reduce="tokens"` each sequence. The ids cannot be traced.
        mask: One entry for each sample, or for each position. Only those above 0 count. By default, all count.
        reduce: What becomes of any position axes, such as tokens or pixels. "flatten" makes them features, "mean",
            "first" and "last" pool them, and "tokens" makes each position a sample.
        feature_axis: The axis of the features, such as 1 for NCHW images.

    Returns:
        The score, which is at most 1. It is NaN if a side is constant, if a counted value is not finite, if fewer than
        2 groups count, or if `ridge` is so small that rounding would decide the fit of many groups.

    Raises:
        TypeError: If an input is not one array of real numbers, or `groups` is traced.
        ValueError: If the shapes of the inputs do not agree, if an option is invalid, if there is only one group or an
            id is missing, or if the work needs too much memory.
        NotImplementedError: Under a derivative.

    Warns:
        JaxsimWarning: If there are no `groups`, but neighbouring rows resemble each other on both sides.
        JaxsimWarning: If a few huge rows hold most of a layer's variance (see `jaxsim.outliers`), or if an input looks
            like a mistake, such as a symmetric matrix in place of features.

    >>> x = np.random.default_rng(0).normal(size=(200, 300))
    >>> round(float(heldout_r2(x[:, :8], x[:, :4])), 3), round(float(heldout_r2(x[:, 4:], x[:, :4])), 2)
    (1.0, -0.01)
    """
    return score_pair(HeldOutR2(ridge, groups), x, y, mask, reduce, feature_axis)


def probe_accuracy(
    x: ArrayInput | LayerSet,
    labels: ArrayInput,
    *,
    ridge: float | str = "auto",
    groups: ArrayInput | None = None,
    num_classes: int | None = None,
    memory_limit: int | None = None,
    mask: ArrayInput | None = None,
    reduce: Reduce = "flatten",
    feature_axis: int = -1,
    layer_axis: int | None = None,
) -> Float[Array, ""] | LayerSeries:
    """Return the accuracy of a linear probe on samples that it has not seen.

    The probe is the fit of `heldout_r2` to the one-hot labels, and it answers with its largest prediction. Compare the
    result with the share of the largest class. A layer that says nothing of the labels can score below that, since a
    class that is left out is rarer in the fit.

    Translating, rotating or scaling the layer does not change it. It has no gradient, and costs an SVD of each layer.

    Args:
        x: A representation with the samples first, or a list, tuple or mapping of such layers.
        labels: The class of each sample, as integers, booleans or strings. With `reduce="tokens"` there is one label a
            position, or one a sequence.
        ridge: The penalty, as a share of the layer's total variance. "auto" takes the best accuracy among those that
            `heldout_r2` tries, which is slightly optimistic.
        groups: An id for each sample, or with `reduce="tokens"` for each sequence or position. Samples with the same
            id are left out together. By default each entry of the first axis is a group. The ids cannot be traced.
        num_classes: The number of classes. It is needed only for traced integer labels, which must then run from 0 to
            `num_classes` − 1.
        memory_limit: The working memory in bytes, beyond the inputs and the one-hot labels.
        mask: The samples or positions that count.
        reduce: What becomes of the position axes: "flatten", "mean", "first", "last" or "tokens".
        feature_axis: The axis of the features.
        layer_axis: The axis of the layers, if `x` is one array that stacks them.

    Returns:
        The share of the samples that are classed rightly, or for a set of layers a `LayerSeries` of those. It is NaN
        for a constant layer, a counted value that is not finite, or a traced label that is out of range.

    Raises:
        TypeError: If the labels are not integers, booleans or strings, or `groups` is traced.
        ValueError: If the labels, the groups or the mask do not fit the layers, a label or an id is missing, there is
            only one class or group, an option is invalid, or the work cannot fit in `memory_limit`.
        NotImplementedError: Under a derivative.

    Warns:
        JaxsimWarning: If there are no `groups`, but many rows of a layer are copies of others.
        JaxsimWarning: If a few huge rows hold most of a layer's variance. `jaxsim.outliers` finds them.

    >>> x = np.random.default_rng(0).normal(size=(200, 8))
    >>> probe_accuracy({"all": x, "rest": x[:, 1:]}, x[:, 0] > 0).values.round(1)
    Array([1. , 0.5], dtype=float32)
    """
    layers, is_set = one_or_many(x, "x", layer_axis)
    inputs = checked_inputs([layers], mask, reduce, feature_axis)
    inputs, checked_labels = with_labels(inputs, labels, num_classes, layers)
    measure = ProbeAccuracy(ridge).with_groups(as_groups(groups, layers, inputs), inputs)
    one_hot = _one_hot_layer(checked_labels, inputs)
    if groups is None:
        warn_if_rows_are_repeated([layers], inputs)
    warn_if_outliers_dominate([layers], inputs)
    inputs = narrowed(inputs, remove_offsets=True)
    inputs = replace(inputs, sides=(*inputs.sides, (one_hot,)), axes=(*inputs.axes, None))
    accuracies = scores(inputs, measure, CallOptions(memory_limit=check_limit(memory_limit)))[:, 0]
    return per_layer_result(accuracies, layers.names, measure.name, is_set, **plain_options(measure))


def _one_hot_layer(labels: Labels, inputs: Inputs) -> AnyArray:
    """Return the one-hot labels in a shape that the call's `reduce` and `feature_axis` turn into a row a sample."""
    input_bytes = sum(x.size for x in inputs.sides[0]) * inputs.dtype.itemsize
    require_memory(
        len(labels.codes) * labels.classes * inputs.dtype.itemsize,
        allowed_bytes(None, input_bytes, inputs.hardware.capacity),
        f"A probe for {labels.classes:,} classes of {len(labels.codes):,} samples",
        "Use fewer samples, or only the frequent classes.",
    )
    one_hot = labels.codes[:, None] == np.arange(labels.classes)[None, :]
    if is_traced(one_hot):  # A label that is out of range makes its row NaN, and so the result.
        one_hot = jnp.where(one_hot.any(axis=1, keepdims=True), one_hot, np.float32("nan"))
    layer_shape = max(inputs.layer_shapes[0], key=len)
    if len(layer_shape) <= 2:
        return one_hot
    row_shape = inputs.layout.samples(layer_shape)
    # Where the positions are pooled or flattened, the labels have one of them.
    one_hot = one_hot.reshape(row_shape + (1,) * (len(layer_shape) - 1 - len(row_shape)) + (labels.classes,))
    axes = list(range(one_hot.ndim - 1))
    axes.insert(inputs.layout.feature_axis % one_hot.ndim, one_hot.ndim - 1)
    return one_hot.transpose(axes)
