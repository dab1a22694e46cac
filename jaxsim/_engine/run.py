"""From a call's checked layers to its scores: the steps on the host, and the programs that they compile."""

from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import jax
from jax import lax
from jaxtyping import Array, Bool, Float

from jaxsim._devices import Devices
from jaxsim._engine.debiased.accurate import accurately_if_needed, lost_precision
from jaxsim._engine.driver import RowSource, pair_sums, switch_under_derivative
from jaxsim._engine.host import stacked
from jaxsim._engine.problem import CallOptions
from jaxsim._engine.shuffles import Shuffles
from jaxsim._inputs.arrays import is_traced
from jaxsim._inputs.checks import checked_inputs
from jaxsim._inputs.dependence import warn_if_rows_are_repeated
from jaxsim._inputs.groups import as_groups
from jaxsim._inputs.layers import Layers, one_layer
from jaxsim._inputs.mistakes import warn_if_tied
from jaxsim._inputs.pairs import as_matrix
from jaxsim._inputs.rows import Inputs, Reduce
from jaxsim._inputs.tokens import Tokens
from jaxsim._limits import naming_the_memory_limit
from jaxsim._measures.adapters import UserMeasure, UserRows
from jaxsim._measures.base import BaseMeasure, BreaksTies, GramMeasure
from jaxsim._measures.bures import NBS, BuresDistance, with_refined_gap
from jaxsim._measures.checks import checked_measure, inputs_for
from jaxsim._measures.debiased import DebiasedCKA
from jaxsim._measures.grouped import GroupedCKA
from jaxsim._measures.heldout import HeldOutFit
from jaxsim._moments.route import choose_route, follows_from_moments
from jaxsim._placement import (
    all_rows,
    is_mapped_on_a_mesh,
    local_rows,
    on_devices,
    rows_for_users_code,
    unsharded,
    without_constant_folding,
)

_ONE_PAIR = CallOptions(single=True)
_MOST_MAPPED_ROWS = 8192  # Under `vmap`, more rows than this are split among the devices, whose memory they need.


class _Result(NamedTuple):
    scores: Float[Array, "..."]
    lost_precision: Bool[Array, ""] | None = None
    """For debiased CKA, whether it must be computed again by its accurate route."""
    tied_shares: Float[Array, "pairs 2"] | None = None
    """For a measure that breaks ties."""


def score_pair(
    measure: BaseMeasure, x: Any, y: Any, mask: Any, reduce: Reduce, feature_axis: int, groups: Any = None
) -> Float[Array, ""]:
    """Score one pair of the user's arrays. This is the body of each measure's public function."""
    sets = [one_layer(x, "x"), one_layer(y, "y")]
    return score_sets(sets, checked_inputs(sets, mask, reduce, feature_axis), measure, _ONE_PAIR, groups)


def score_sets(
    sets: list[Layers], inputs: Inputs, measure: BaseMeasure, options: CallOptions, groups: Any = None
) -> Float[Array, "..."]:
    """Score the checked layers of a call, with the errors and warnings that name a layer.

    `groups` holds the user's ids, for a measure that leaves groups out.
    """
    measure = checked_measure(measure, sets, inputs, pairs=options.pairs, groups=as_groups(groups, sets[0], inputs))
    if isinstance(measure, DebiasedCKA) and groups is None and len(sets) == 2:
        warn_if_rows_are_repeated(sets, inputs)
    inputs = inputs_for(partial(scores, measure=measure, options=options), measure, sets, inputs)
    result = _run(inputs, measure, options, None)
    if result.tied_shares is not None and isinstance(measure, BreaksTies):
        pairs = options.pair_array(inputs.sizes, measure.symmetric)
        warn_if_tied(sets, measure.tie_warning, measure.name, pairs, result.tied_shares)
    return result.scores


def scores(
    inputs: Inputs, measure: BaseMeasure, options: CallOptions, shuffles: Shuffles | None = None
) -> Float[Array, "..."]:
    """Return the matrix of scores, or one score for each of the chosen pairs.

    With `shuffles` the result gains a first axis: the observed order of the rows, and then each permutation.
    """
    return _run(inputs, measure, options, shuffles).scores


@naming_the_memory_limit
def _run(inputs: Inputs, measure: BaseMeasure, options: CallOptions, shuffles: Shuffles | None) -> _Result:
    """Take the last steps on the host, and call the compiled program that suits the measure."""
    if shuffles is None and is_mapped_on_a_mesh(inputs):
        # The mesh may shard the mapped axis, so the compiler should place the work.
        if _suits_whole_layers(inputs, measure, options):
            return _Result(_scores_of_whole_layers(inputs, measure, options))
        samples = inputs.samples * Devices.named(options.axis_name).shards
        options = replace(options, mapped=options.mapped or samples <= _MOST_MAPPED_ROWS)
    if shuffles is None:
        inputs, options = stacked(inputs, options, may_merge_sides=isinstance(measure, GramMeasure))
    if isinstance(measure, DebiasedCKA):
        return _Result(_debiased_scores(inputs, measure, options, shuffles))
    if isinstance(measure, GroupedCKA):
        return _Result(_grouped_scores(inputs, measure, options, shuffles))
    return _planned_scores(inputs, measure, options, shuffles)


def _grouped_scores(inputs: Inputs, measure: GroupedCKA, options: CallOptions, shuffles: Shuffles | None) -> Array:
    def attempt(accurately: bool) -> tuple[Array, Any]:
        chosen = replace(options, progress=None) if accurately else options
        result = _planned_scores(inputs, replace(measure, forms_all_entries=accurately), chosen, shuffles)
        return result.scores, result.lost_precision

    return accurately_if_needed(attempt)


def _debiased_scores(inputs: Inputs, measure: DebiasedCKA, options: CallOptions, shuffles: Shuffles | None) -> Array:
    def attempt(inputs: Inputs, shuffles: Shuffles | None, accurately: bool) -> tuple[Array, Any]:
        chosen = replace(options, accurately=True, progress=None) if accurately else options
        result = _planned_scores(inputs, measure, chosen, shuffles)
        return result.scores, result.lost_precision

    def quick_route_first(inputs: Inputs, shuffles: Shuffles | None) -> Array:
        return accurately_if_needed(partial(attempt, inputs, shuffles))

    def accurate_route(inputs: Inputs, shuffles: Shuffles | None) -> Array:
        return attempt(inputs, shuffles, accurately=True)[0]

    if not is_traced(inputs):
        return quick_route_first(inputs, shuffles)
    # A derivative goes straight to the accurate route, since both together would need twice the memory.
    return switch_under_derivative(quick_route_first, accurate_route, inputs, shuffles)


@partial(jax.jit, static_argnums=2)
def _planned_scores(inputs: Inputs, measure: BaseMeasure, options: CallOptions, shuffles: Shuffles | None) -> _Result:
    """Place the work on the devices, where the planner chooses its route. This is the usual compiled program."""
    inputs = without_constant_folding(inputs)
    if shuffles is not None or isinstance(measure, UserRows | GroupedCKA):
        # Permutations, groups and a user's code need all rows at once, so the compiler partitions them as it can.
        def on_all_rows(inputs: Inputs, measure: BaseMeasure, shuffles: Shuffles | None) -> _Result:
            return _on_each_device(
                inputs, Devices.named(options.axis_name), measure, options=options, shuffles=shuffles
            )

        return unsharded(on_all_rows, inputs, measure, shuffles)
    body = partial(_on_each_device, options=options, shuffles=None)
    return on_devices(body, inputs, options.axis_name, measure, mapped=options.mapped)


def _on_each_device(
    inputs: Inputs, devices: Devices, measure: BaseMeasure, *, options: CallOptions, shuffles: Shuffles | None
) -> _Result:
    """Score the pairs from this device's samples. Without a mesh, those are all samples."""
    if isinstance(measure, UserMeasure):
        rows, devices = rows_for_users_code(inputs, devices, measure)
    elif isinstance(measure, HeldOutFit):
        rows = all_rows(inputs, devices, keep_offset=False)
        devices = Devices()
    else:
        rows, devices = local_rows(inputs, devices, keep_offset=not measure.centred)
    pairs = options.pair_array(rows.sizes, measure.symmetric)
    sums = pair_sums(RowSource(rows, devices, options, shuffles), measure, pairs)
    if options.single and isinstance(measure, BuresDistance):
        sums = with_refined_gap(sums, lambda: lax.stop_gradient(rows).unit_pair(devices), rows.hardware, devices)

    def scores_of(core: Any) -> Array:
        return _arranged(measure.score(sums._replace(core=core), options.undefined), options, rows.sizes)

    result = _Result(scores_of(sums.core) if shuffles is None else jax.vmap(scores_of)(sums.core))
    if isinstance(measure, DebiasedCKA | GroupedCKA):
        result = result._replace(lost_precision=lost_precision(sums, rows.hardware))
    if isinstance(measure, BreaksTies) and shuffles is None:
        result = result._replace(tied_shares=measure.tied_shares(sums))
    return devices.mark_replicated(result)


def _suits_whole_layers(inputs: Inputs, measure: BaseMeasure, options: CallOptions) -> bool:
    """Whether the call can take the moments of its whole layers, as a loss does."""
    is_tall = inputs.samples > max(map(max, inputs.widths))
    if options.memory_limit is not None or options.axis_name is not None or not is_tall:
        return False
    pairs = options.pair_indices(inputs.sizes, measure.symmetric)
    return follows_from_moments(measure) and choose_route(inputs, Devices(), measure, pairs, single=False) is not None


@partial(jax.jit, static_argnums=2)
def _scores_of_whole_layers(inputs: Inputs, measure: BaseMeasure, options: CallOptions) -> Array:
    pairs = options.pair_indices(inputs.sizes, measure.symmetric)

    def scores_of(inputs: Inputs, measure: BaseMeasure, derivative: bool) -> Array:
        route = choose_route(inputs, Devices(), measure, pairs, single=options.single, grades_for_solver=derivative)
        assert route is not None
        sums = route(Tokens.of(inputs, Devices(), keep_offset=False), measure, pairs)
        return _arranged(measure.score(sums, options.undefined), options, inputs.sizes)

    body = partial(scores_of, derivative=False)
    if isinstance(measure, NBS):  # Only its solver needs more for a derivative.
        body = partial(switch_under_derivative, body, partial(scores_of, derivative=True))
    return unsharded(body, without_constant_folding(inputs), measure)


def _arranged(scores: Float[Array, " pairs"], options: CallOptions, sizes: tuple[int, ...]) -> Float[Array, "..."]:
    if options.single:
        return scores[0]
    if options.pairs is None:
        return as_matrix(scores, sizes)
    if options.as_grid is not None:
        return scores.reshape(options.as_grid)
    return scores
