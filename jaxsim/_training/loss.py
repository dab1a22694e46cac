"""The loss of one batch: the checks and warnings on the host in their order, and the program that scores it."""

from collections.abc import Hashable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxsim._devices import Devices
from jaxsim._engine import CallOptions, scores
from jaxsim._inputs.arrays import AnyArray
from jaxsim._inputs.checks import checked_inputs, narrowed, refuse_before_reading
from jaxsim._inputs.layers import Layers, one_layer
from jaxsim._inputs.leaves import refuse_detaching
from jaxsim._inputs.mistakes import warn_if_mask_holds_weights
from jaxsim._inputs.pairs import Indices, in_order_of_names
from jaxsim._inputs.rows import Inputs
from jaxsim._inputs.tokens import Tokens
from jaxsim._inputs.weights import are_valid
from jaxsim._measures.adapters import UserRows, split_arrays
from jaxsim._measures.base import BaseMeasure
from jaxsim._measures.checks import (
    checked_measure,
    described,
    ready_for_moments,
    warn_if_outliers_decide,
    warn_if_saturated,
)
from jaxsim._moments.batch import Batch
from jaxsim._moments.moments import Contents
from jaxsim._moments.route import Route, choose_route
from jaxsim._outliers import can_have_outliers
from jaxsim._placement import unsharded, without_constant_folding
from jaxsim._streaming.inputs import batch_inputs
from jaxsim._streaming.state import Spec
from jaxsim._training import arguments, ranks
from jaxsim._training.examples import mean_over_examples
from jaxsim._training.outliers import layers_in_use, search_all_ranks
from jaxsim._training.planned import planned_scores
from jaxsim._training.pooled import Pooling
from jaxsim._types import ArrayInput, Scalar


class BatchOptions(NamedTuple):
    """The arguments that all losses of one batch share, as the user gave them. `memory_limit` is checked."""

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
    return mean_loss(pair_scores(sets, None, measure, batch_options), measure, weights=None)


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
        sets, pairs, order = in_order_of_names(sets, pairs or ((0, 0),), measure.symmetric)
        if weights is not None:
            weights = weights[order]
        sorted_scores = _pair_scores_in_a_group(sets, pairs, measure, batch_options, weights, undefined)
        return sorted_scores[np.argsort(order)]

    per_example = bool(batch_options.per_example)
    memory_limit = batch_options.memory_limit
    inputs = checked_inputs(sets, batch_options.mask, _reduce(sets, batch_options), batch_options.feature_axis)
    warn_if_mask_holds_weights(batch_options.mask)
    inputs = arguments.with_sample_weight(inputs, batch_options.sample_weight, measure, per_example, memory_limit)

    if undefined is None:
        undefined = arguments.undefined_score(measure, inputs.widths)
    options = CallOptions(
        pairs=pairs or ((0, 0),),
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
    )
    scores_of = partial(_batch_scores, measure=measure, options=options, per_example=per_example)
    refuse_before_reading(scores_of, inputs)
    if drops_outliers:
        inputs = _without_outliers(inputs, pairs or ((0, 0),), weights, options.axis_name)
    else:
        warn_if_outliers_decide(measure, sets, inputs)
    return scores_of(narrowed(inputs, remove_offsets=measure.centred))


def mean_loss(
    scores: Float[Array, " pairs"], measure: BaseMeasure, weights: Float[AnyArray, " pairs"] | None
) -> Float[Array, ""]:
    """Return the weighted mean over the pairs of 1 minus a similarity, or of a distance."""
    return _mean_loss(scores, measure.is_distance, weights)


@partial(jax.jit, static_argnums=1)
def _mean_loss(scores: Array, is_distance: bool, weights: Array | None) -> Array:
    losses = scores if is_distance else 1 - scores
    if weights is None:
        return losses.mean()
    weights = weights.astype(losses.dtype)
    # A pair of weight 0 is left out even if its loss is not finite, although 0 times that would be NaN.
    losses = jnp.where((weights == 0) & ~jnp.isfinite(losses), 0, losses)
    total_weight = weights.sum()
    return jnp.sum(weights * losses) / jnp.where(total_weight == 0, 1, total_weight)


def _batch_scores(
    inputs: Inputs, measure: BaseMeasure, options: CallOptions, per_example: bool
) -> Float[Array, " pairs"]:
    """Return the score of each of the call's pairs. The mask must leave out the rows of weight 0."""
    is_plain_batch = not per_example and inputs.weights is None
    if is_plain_batch and _route(inputs, measure, options) is None:
        return scores(inputs, measure, options).reshape(-1)  # The planner takes the arrays as they are, with no copy.
    return _scores_as_tokens(inputs, measure, options, per_example)


@partial(jax.jit, static_argnums=(2, 3))
def _scores_as_tokens(inputs: Inputs, measure: BaseMeasure, options: CallOptions, per_example: bool) -> Array:
    """Score the batch as whole layers. Weights that are negative or not finite make every score NaN."""
    devices = Devices.named(options.axis_name)

    def body(inputs: Inputs, measure: BaseMeasure) -> Array:
        tokens = Tokens.of(inputs, devices, keep_offset=not measure.centred)
        if per_example:
            values = mean_over_examples(_token_scores, tokens, inputs.weights, measure, options)
        else:
            values = _token_scores(tokens, inputs.weights, measure, options)
        if inputs.weights is None:
            return values
        return jnp.where(are_valid(inputs.weights, devices), values, jnp.nan)

    return unsharded(body, without_constant_folding(inputs), measure)


def _token_scores(
    tokens: Tokens, weights: Array | None, measure: BaseMeasure, options: CallOptions
) -> Float[Array, " pairs"]:
    """Score each pair over all rows of `tokens`."""
    assert options.pairs is not None
    if weights is not None:
        tokens = tokens.weighted(weights)
    route = _route(tokens.as_inputs(), measure, options)
    if route is None:
        return planned_scores(tokens, measure, options)
    return measure.score(route(tokens, measure, options.pairs), options.undefined)


def _route(inputs: Inputs, measure: BaseMeasure, options: CallOptions) -> Route | None:
    """Return the direct route of a batch, or None for the planner, which alone can keep to a `memory_limit`."""
    assert options.pairs is not None
    if options.memory_limit is not None:
        return None
    return choose_route(inputs, Devices.named(options.axis_name), measure, options.pairs, single=options.single)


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
    ranks.note_layout(Spec.of("exact", sets, inputs.layout, None, pairs), measure.name)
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
    pooling = Pooling(measure, Contents.for_measure(measure, widths, pairs), undefined)
    return ranks.group_scores(pooling, measure_arrays, Batch.of(inputs))
