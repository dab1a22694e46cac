"""From the layers and options of a loss to its scores: the checks and warnings on the host, in their order."""

from collections.abc import Hashable
from functools import partial
from typing import NamedTuple

from jaxtyping import Array, Float

from jaxsim._devices import Devices
from jaxsim._engine import CallOptions, Indices
from jaxsim._inputs.arrays import AnyArray
from jaxsim._inputs.checks import checked_inputs, narrowed
from jaxsim._inputs.layers import Layers, one_layer
from jaxsim._inputs.leaves import refuse_detaching
from jaxsim._inputs.rows import Inputs
from jaxsim._inputs.weights import warn_if_mask_holds_weights
from jaxsim._limits import check_limit
from jaxsim._measures.adapters import UserRows, split_arrays
from jaxsim._measures.base import BaseMeasure
from jaxsim._measures.checks import (
    checked_measure,
    described,
    ready_for_moments,
    warn_if_outliers_decide,
    warn_if_saturated,
)
from jaxsim._outliers import can_have_outliers
from jaxsim._streaming.inputs import Batch, batch_inputs
from jaxsim._training import arguments, ranks
from jaxsim._training.batch import batch_scores, mean_loss
from jaxsim._training.outliers import layers_in_use, search_all_ranks
from jaxsim._training.pooled import Pooling, Scalar
from jaxsim._types import ArrayInput


class BatchOptions(NamedTuple):
    """The arguments that all losses of one batch share, as the user gave them."""

    sample_weight: ArrayInput | None
    per_example: bool
    axis_name: Hashable | None
    mask: ArrayInput | None
    reduce: str | None
    feature_axis: int
    memory_limit: int | None = None
    drop_outliers: bool = False


def loss_of_one_pair(
    student: ArrayInput, teacher: ArrayInput, measure: BaseMeasure, batch_options: BatchOptions
) -> Scalar:
    """Return the loss of two of the user's arrays. This is the body of `cka_loss` and the losses like it."""
    allow_empty = ranks.is_in_a_group()  # A rank may have no rows while the others have some.
    sets = [
        one_layer(student, "student", allow_empty=allow_empty),
        one_layer(teacher, "teacher", allow_empty=allow_empty),
    ]
    refuse_detaching(student, teacher)
    scores = pair_scores(sets, None, measure, batch_options)
    return mean_loss(scores, measure, weights=None)


def pair_scores(
    sets: list[Layers],
    pairs: Indices | None,
    measure: BaseMeasure,
    batch_options: BatchOptions,
    weights: Float[AnyArray, " pairs"] | None = None,
    undefined: float | None = None,
) -> Float[Array, " pairs"]:
    """Check the call, and return a score for each pair of layers.

    Args:
        sets: One or two sets of named layers.
        pairs: The pairs to score, or None for two single layers.
        measure: The resolved measure.
        batch_options: The user's other arguments, not yet checked.
        weights: The weights of the pairs. The outliers of a layer that is only in pairs of weight 0 are ignored.
        undefined: The score of an undefined pair. By default it is the worst score for aligning the layers.
    """
    if ranks.is_in_a_group():
        return _pair_scores_in_a_group(sets, pairs or ((0, 0),), measure, batch_options, weights, undefined)

    per_example = bool(batch_options.per_example)
    memory_limit = check_limit(batch_options.memory_limit)
    inputs = checked_inputs(sets, batch_options.mask, _reduce(sets, batch_options), batch_options.feature_axis)
    warn_if_mask_holds_weights(batch_options.mask)
    inputs = arguments.with_sample_weight(inputs, batch_options.sample_weight, measure, per_example, memory_limit)

    if undefined is None:
        undefined = arguments.undefined_score(measure, inputs.widths)
    options = CallOptions(
        pairs=pairs,
        memory_limit=memory_limit,
        axis_name=batch_options.axis_name,
        undefined=undefined,
        single=pairs is None,
        is_loss=True,
    )
    takes_mask = not isinstance(measure, UserRows) or measure.takes_mask
    drops_outliers = batch_options.drop_outliers and takes_mask and can_have_outliers(inputs)
    measure = checked_measure(
        measure,
        sets,
        inputs,
        pairs=pairs,
        axis_name=options.axis_name,
        per_example=per_example,
        adds_mask=drops_outliers,
        keeps_outliers=not drops_outliers,
    )
    if drops_outliers:
        inputs = _without_outliers(inputs, pairs or ((0, 0),), weights, options.axis_name)
    scores_of = partial(batch_scores, measure=measure, options=options, per_example=per_example)
    return scores_of(narrowed(inputs, remove_offsets=measure.centred, trace_first=scores_of))


def _reduce(sets: list[Layers], batch_options: BatchOptions) -> str:
    """Return what becomes of the position axes."""
    if batch_options.per_example:
        return arguments.reduce_for_examples(sets, batch_options.reduce, batch_options.feature_axis)
    if batch_options.reduce is not None:
        return batch_options.reduce
    shards = ranks.group_size() * Devices.named(batch_options.axis_name).size
    return arguments.default_reduce(sets, batch_options.feature_axis, shards)


def _without_outliers(
    inputs: Inputs, pairs: Indices, weights: Float[AnyArray, " pairs"] | None, axis_name: Hashable | None
) -> Inputs:
    return search_all_ranks(inputs, layers_in_use(inputs.sizes, pairs, weights), axis_name).applied_to(inputs)


def _pair_scores_in_a_group(
    sets: list[Layers],
    pairs: Indices,
    measure: BaseMeasure,
    batch_options: BatchOptions,
    weights: Float[AnyArray, " pairs"] | None,
    undefined: float | None,
) -> Float[Array, " pairs"]:
    """Check the call, and score each pair over the rows of all ranks of the group that `for_torch` was given."""
    if batch_options.per_example:
        raise ValueError(
            "A loss with per_example is a mean over examples, which the ranks average anyway: give no group."
        )
    if batch_options.axis_name is not None or batch_options.memory_limit is not None:
        raise ValueError("With a group, a loss takes neither axis_name nor memory_limit.")
    measure = arguments.require_moments(measure, "A loss with a group")
    if batch_options.sample_weight is not None:
        arguments.require_row_weights(measure)

    reduce = _reduce(sets, batch_options)
    inputs = batch_inputs(sets, batch_options.mask, batch_options.sample_weight, reduce, batch_options.feature_axis)
    warn_if_mask_holds_weights(batch_options.mask)
    warn_if_saturated(measure, described(sets, inputs), inputs.samples * ranks.group_size())
    if not batch_options.drop_outliers:
        warn_if_outliers_decide(measure, sets, inputs)
    elif can_have_outliers(inputs):
        inputs = _without_outliers(inputs, pairs, weights, axis_name=None)

    widths = inputs.widths
    if undefined is None:
        undefined = arguments.undefined_score(measure, widths)
    measure = ready_for_moments(measure, widths, pairs, inputs.dtype)
    measure, measure_arrays = split_arrays(measure)
    pooling = Pooling(measure=measure, widths=widths, pairs=tuple(pairs), undefined=undefined, is_exact=True)
    return ranks.group_scores(pooling, measure_arrays, Batch.of(inputs))
