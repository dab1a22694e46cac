"""Checks the arguments that only a loss has, and refuses mistakes that would silently train on something else."""

import math
from dataclasses import replace
from typing import Any

from jaxsim._inputs.layers import Layers
from jaxsim._inputs.rows import Inputs, Layout, x_and_y
from jaxsim._inputs.weights import with_weights, without_zero_weights
from jaxsim._measures.adapters import UserMeasure, split_arrays
from jaxsim._measures.base import BaseMeasure, MomentMeasure
from jaxsim._measures.bures import ProcrustesDistance, ProcrustesLoss
from jaxsim._measures.cosines import GramMSE, RowCosine
from jaxsim._measures.guards import no_derivatives
from jaxsim._measures.registry import MeasureLike, names, resolve
from jaxsim._measures.ridge import GULP
from jaxsim._moments.route import follows_from_moments
from jaxsim._placement import unsharded


def reduce_for_examples(sets: list[Layers], reduce: str | None, feature_axis: int) -> str:
    """Check that the layers have positions, and return the `reduce` that goes with `per_example`.

    That is always "tokens": the positions are the rows, whether or not the call says so.
    """
    layout = Layout("tokens" if reduce is None else reduce, feature_axis)  # This checks both options.
    if layout.reduce not in ("flatten", "tokens"):
        raise ValueError(f"per_example scores each example over its positions, but reduce={reduce!r} removes them.")
    for layers in sets:
        for i, shape in enumerate(layers.shapes):
            if len(shape) < 3:
                raise ValueError(
                    f"per_example needs layers of shape (examples, positions, features), but {layers.describe(i)} has "
                    f"shape {shape}."
                )
    return "tokens"


def with_sample_weight(
    inputs: Inputs, sample_weight: Any, measure: BaseMeasure, per_example: bool, memory_limit: int | None
) -> Inputs:
    """Return the inputs with the checked weights, and with the rows of weight 0 masked."""
    if sample_weight is None:
        return inputs
    inputs = with_weights(inputs, sample_weight, keep_size=False)
    # The weights of whole examples enter only the mean of their scores, so every measure takes those.
    weighs_examples = per_example and inputs.weights.ndim == 1
    if not weighs_examples:
        require_row_weights(measure)
        if memory_limit is not None and not isinstance(measure, MomentMeasure):
            raise ValueError(f"{measure.name} takes sample_weight or memory_limit, but not both.")
    return replace(inputs, mask=unsharded(without_zero_weights, inputs.mask, inputs.weights))


def takes_weights(measure: BaseMeasure) -> bool:
    """Return whether a loss by this measure has a route that weighs its rows."""
    if isinstance(measure, GramMSE | RowCosine):
        return True
    return follows_from_moments(measure) and measure.weighs_rows


def require_row_weights(measure: BaseMeasure) -> None:
    """Raise a ValueError unless a loss by this measure can weigh its rows."""
    if not takes_weights(measure):
        raise ValueError(
            f"{measure.name} cannot weigh its rows, so it takes no sample_weight, except one for each example "
            f"with per_example. Use mask= to leave rows out, or one of {names(takes_weights)}."
        )


def trainable_measure(measure: MeasureLike, measure_options: dict[str, Any]) -> BaseMeasure:
    """Resolve the user's `measure`, and refuse one that has no gradient."""
    resolved = resolve(measure, measure_options)
    if resolved.derivatives == 0:
        trainable = names(lambda builtin: builtin.derivatives > 0)
        raise ValueError(
            f"{resolved.name} has no gradient, so it cannot be a loss. Use {trainable}, or rsa with compare='pearson'."
        )
    return resolved


def require_moments(measure: BaseMeasure, caller: str) -> MomentMeasure:
    """Return the measure, or raise a ValueError unless its score over many batches follows from their moments."""
    if not (isinstance(measure, MomentMeasure) and follows_from_moments(measure)):
        raise ValueError(
            f"{caller} pools the covariances of several batches, but {measure.name} needs their rows. Use one of "
            f"{names(follows_from_moments)}, or your own CovarianceMeasure."
        )
    return measure


def as_loss(measure: BaseMeasure) -> BaseMeasure:
    """Return the measure on which `alignment_loss` trains.

    The Procrustes distance becomes its square divided by the number of samples. Every other measure stays as it is.
    """
    if isinstance(measure, ProcrustesDistance):
        return ProcrustesLoss(measure.method)
    return measure


def pooled_measure(measure: MeasureLike, measure_options: dict[str, Any], caller: str) -> MomentMeasure:
    """Resolve the user's `measure` for a loss that pools the moments of many batches."""
    resolved = as_loss(trainable_measure(measure, measure_options))
    return require_moments(resolved, caller)


def split_constant_arrays(measure: MomentMeasure, caller: str) -> tuple[MomentMeasure, tuple[Any, ...] | None]:
    """Separate a measure from the user's arrays in it, for a loss that gives those arrays no gradient.

    The returned arrays raise an error if they are differentiated, so that the loss does not seem to train them.
    """
    if isinstance(measure, UserMeasure) and measure.fingerprint.reads_tracers:
        raise ValueError(f"{measure.name} reads a traced array from outside. For {caller}, make that array a field.")
    static_measure, arrays = split_arrays(measure)
    message = f"{caller} gives no gradient to the arrays of {measure.name}. Put them through jax.lax.stop_gradient."
    return static_measure, no_derivatives(arrays, message)


def undefined_score(measure: BaseMeasure, widths: tuple[tuple[int, ...], ...]) -> float:
    """Return the score of an undefined pair in `alignment_loss`: the worst one, so that collapse gains nothing."""
    lowest, highest = measure.range
    if isinstance(measure, GramMSE):
        return 0.0  # Only a batch with no counted row is undefined, and it has no error.
    if isinstance(measure, GULP) and not measure.ridge:
        # Without a ridge, ZZᵀ is a projection, whose squared norm is its rank.
        x_widths, y_widths = x_and_y(widths)
        return math.sqrt(max(x_widths) + max(y_widths))
    if measure.is_distance:
        return highest if math.isfinite(highest) else 0.0
    if isinstance(measure, UserMeasure) and math.isfinite(lowest):
        return lowest
    return 0.0


def undefined_redundancy(measure: BaseMeasure) -> float:
    """Return the score of an undefined pair in `redundancy_loss`, where the worst score is that of equal layers."""
    lowest, highest = measure.range
    if measure.is_distance:
        return lowest if math.isfinite(lowest) else 0.0
    return highest if math.isfinite(highest) else 1.0


def default_reduce(sets: list[Layers], feature_axis: int, shards: int, has_per_example: bool = True) -> str:
    """Return "flatten", unless that would leave a layer with positions more features than samples.

    With few samples of a huge width, most measures rate noise as a near match, and none compares the positions.

    Args:
        sets: The layers of a loss that was given no `reduce`.
        feature_axis: The axis of their features.
        shards: The number of devices or ranks that each hold such a batch.
        has_per_example: Whether the caller takes the option `per_example`, so that the error may suggest it.
    """
    layout = Layout("flatten", feature_axis)
    for layers in sets:
        for i, shape in enumerate(layers.shapes):
            samples = shape[0] * shards
            if math.prod(layout.positions(shape)) > 1 and 0 < samples < layout.width(shape):
                per_example = ", per_example=True to score each example over its positions" if has_per_example else ""
                raise ValueError(
                    f"{layers.describe(i)} has shape {shape}, so the loss must be told what a sample is. Pass "
                    f"reduce='tokens' to make each position a sample{per_example}, or reduce='mean', 'first' or 'last' "
                    f"for one vector an example. reduce='flatten' gives {samples:,} samples of "
                    f"{layout.width(shape):,} features, with which even noise can look like a close match."
                )
    return "flatten"
