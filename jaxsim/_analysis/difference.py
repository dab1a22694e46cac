"""The difference of two scores against one target, with an interval from the same subsets of the samples."""

from dataclasses import replace
from typing import Any, NamedTuple

from jaxtyping import Array, Float

from jaxsim._analysis.resampling import LeavingOutAPart, counted_units, standard_error_of, subset_differences
from jaxsim._engine import CallOptions, scores
from jaxsim._inputs.checks import narrowed
from jaxsim._inputs.groups import Groups
from jaxsim._inputs.layers import Layers, one_layer
from jaxsim._inputs.rows import Inputs
from jaxsim._measures.base import BaseMeasure
from jaxsim._measures.checks import checked_measure

# With halves, the intervals cover as little as 79% where there are about as many features as samples, or more.
_SPLIT = LeavingOutAPart(parts=4)


class _DifferenceNumbers(NamedTuple):
    value: Float[Array, ""]
    standard_error: Float[Array, ""]
    low: Float[Array, ""]
    high: Float[Array, ""]


class Difference(_DifferenceNumbers):
    """The score of one layer minus that of another, as `stats.difference` returns it.

    Attributes:
        value: The score of `x1` minus the score of `x2`.
        standard_error: How far `value` would move with fresh samples, as a standard deviation.
        low: The lower end of the interval.
        high: The upper end of the interval.
        measure: The name of the measure.
        level: The confidence level. This and `measure` are no entries of the tuple, and are None after `jit`.
    """

    measure: str | None = None
    level: float | None = None


def rivals(x1: Any, x2: Any) -> Layers:
    """Return the two arguments as one set of layers, which messages call by their own names."""
    first = one_layer(x1, "x1")
    second = one_layer(x2, "x2")
    indexes = first.indexes + second.indexes
    return replace(first, names=("x1", "x2"), arrays=first.arrays + second.arrays, label="{}", indexes=indexes)


def paired_difference(
    sets: list[Layers],
    inputs: Inputs,
    groups: Groups | None,
    measure: BaseMeasure,
    key: Any,
    repeats: int,
    level: float,
    options: CallOptions,
) -> Difference:
    """Do the work of `stats.difference`, for the two `rivals` and their one target."""
    from scipy.special import stdtrit  # SciPy takes long to import.

    changes = subset_differences(sets, inputs, groups, measure, key, repeats, _SPLIT, options)
    standard_error = standard_error_of(changes[:, 0, 0] - changes[:, 1, 0])
    measure = checked_measure(measure, sets, inputs, groups=groups)
    both_scores = scores(narrowed(inputs, remove_offsets=measure.centred), measure, options)
    first, second = both_scores[:, 0].astype(inputs.dtype)  # A user's function may return a flag or a count.
    value = first - second

    # The error is itself an estimate, from few splits of few units. The variances of those two causes add.
    units = max(counted_units(inputs, groups), 2)
    degrees_of_freedom = 1 / (1 / repeats + 1 / (units - 1))
    margin = float(stdtrit(degrees_of_freedom, (1 + level) / 2)) * standard_error
    return Difference(value=value, standard_error=standard_error, low=value - margin, high=value + margin)
