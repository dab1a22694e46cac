"""Permutation tests: the scores under shuffled samples, and what they say of the observed score."""

import math
from collections import Counter
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxsim._analysis.resampling import keys_for
from jaxsim._engine import CallOptions, Shuffles, scores
from jaxsim._inputs.arrays import is_traced, to_numpy
from jaxsim._inputs.groups import NO_GROUP, Groups
from jaxsim._inputs.layers import Layers
from jaxsim._inputs.rows import Inputs
from jaxsim._linalg.basics import eps, safe_divide
from jaxsim._measures.adapters import UserMeasure
from jaxsim._measures.base import BaseMeasure
from jaxsim._measures.checks import checked_measure, inputs_for
from jaxsim._measures.registry import plain_options
from jaxsim._results import pytree
from jaxsim._warn import warn

Draws = Float[Array, "1+permutations a b"]
"""The observed scores, followed by the scores under each permutation."""

# Fewer permutations than this cannot give p = 0.05.
_MIN_PERMUTATIONS = 19
# A calibrated score counts from this quantile of the permuted scores.
_CALIBRATION_QUANTILE = 0.95
# Scores within this many rounding errors are ties.
_TIE_ROUNDINGS = 8
# A score is far below chance if it falls short by this many standard deviations of the permuted scores, and by this
# many rounding errors more. The latter matter where all permutations give the same score.
_FAR_BELOW_DEVIATIONS = 6
_FAR_BELOW_ROUNDINGS = 64


class _PermutationTestNumbers(NamedTuple):
    value: Float[Array, ""]
    null_mean: Float[Array, ""]
    null_std: Float[Array, ""]
    p_value: Float[Array, ""]
    calibrated: Float[Array, ""]


class PermutationTest(_PermutationTestNumbers):
    """A score beside its chance level, as `stats.permutation_test` returns it.

    All fields are NaN if the score is.

    Attributes:
        value: The observed score s.
        null_mean: The mean of the permuted scores, which is the chance level.
        null_std: The standard deviation of the permuted scores.
        p_value: The share of all scores, the observed one included, that show at least as much likeness as s.
        calibrated: The score max(0, (s − τ) / (1 − τ)), with τ the 95th percentile of the permuted scores (Gröger et
            al. 2026). For a distance it is max(0, 1 − s / τ), with τ the 5th percentile. It is at most 1.
        measure: The name of the measure. It is no entry of the tuple, and is None after `jit`.
    """

    measure: str | None = None


@pytree("rows", "columns", "measure")
@dataclass(frozen=True, eq=False)
class PairwisePermutationTest:
    """The permutation test of every pair of layers, as `stats.pairwise_permutation_test` returns it.

    Each array has a cell for each pair, which is NaN if that pair's score is.

    Attributes:
        value: The observed score s.
        null_mean: The mean of the permuted scores, which is the chance level.
        null_std: The standard deviation of the permuted scores.
        p_value: The share of a cell's scores, the observed one included, that show at least as much likeness as s.
        calibrated: The score max(0, (s − τ) / (1 − τ)), with τ the 95th percentile of the permuted scores. For a
            distance it is max(0, 1 − s / τ), with τ the 5th percentile. It is at most 1.
        adjusted_p_value: The family-wise p-value. It compares a cell's standardised score with the largest of all
            cells in each permutation, and is never below `p_value`.
        rows: The names of the layers of `a`.
        columns: The names of the layers of `b`.
        measure: The name of the measure.
        measure_options: The measure's options that are numbers or text, with their defaults, such as {"k": 10}. It is
            None once the result has passed through `jit` or `jax.tree.map`.
    """

    value: Float[Array, "rows columns"]
    null_mean: Float[Array, "rows columns"]
    null_std: Float[Array, "rows columns"]
    p_value: Float[Array, "rows columns"]
    calibrated: Float[Array, "rows columns"]
    adjusted_p_value: Float[Array, "rows columns"]
    rows: tuple[str, ...]
    columns: tuple[str, ...]
    measure: str
    measure_options: dict[str, Any] | None = field(default=None, kw_only=True)


def pairwise_test(
    sets: list[Layers],
    inputs: Inputs,
    groups: Groups | None,
    measure: BaseMeasure,
    key: Any,
    permutations: int,
    options: CallOptions,
) -> PairwisePermutationTest:
    """Do the work of `stats.pairwise_permutation_test`. The command calls this too, to pass its progress bar."""
    keys = permutation_keys(key, permutations, inputs, groups)
    draws = permuted_scores(sets, inputs, groups, measure, keys, options)
    cells, adjusted_p_value = summarise(draws, measure.is_distance)
    a, b = sets
    return PairwisePermutationTest(
        **cells._asdict(),
        adjusted_p_value=adjusted_p_value,
        rows=a.names,
        columns=b.names,
        measure=measure.name,
        measure_options=plain_options(measure),
    )


def permutation_keys(key: Any, permutations: int, inputs: Inputs, groups: Groups | None) -> Array:
    """Return one key for each permutation, and warn if the test will have little power."""
    keys = keys_for(key, permutations, "permutations")
    if permutations < _MIN_PERMUTATIONS:
        warn(
            f"With permutations={permutations}, no p-value can be below {1 / (permutations + 1):.2g}, so nothing can "
            f"count as above chance at 0.05. That takes at least {_MIN_PERMUTATIONS}, and better some hundreds."
        )
    if is_traced(inputs.mask):
        return keys
    if groups is not None:
        _warn_if_groups_have_few_orders(inputs, groups, permutations)
    elif inputs.layout.reduce == "tokens":
        _warn_if_sequences_have_few_orders(inputs, permutations)
    return keys


def _warn_if_sequences_have_few_orders(inputs: Inputs, permutations: int) -> None:
    mask = np.ones(inputs.sequences, bool) if inputs.mask is None else to_numpy(inputs.mask)
    mask = mask.reshape(len(mask), -1)
    _, strata = np.unique(mask[mask.any(axis=1)], axis=0, return_counts=True)
    if _has_few_orders(strata.tolist(), permutations):
        warn(
            f"Sequences change places only with sequences of the same mask, and these {strata.sum()} have "
            f"{len(strata)} different masks, so the test has little power and the chance level is too high. "
            "Use more sequences, mask them down to a few common lengths, or use reduce='mean'."
        )


def _warn_if_groups_have_few_orders(inputs: Inputs, groups: Groups, permutations: int) -> None:
    rows = groups.packed()
    rows = rows[rows != NO_GROUP]  # The rows of each group now follow one another.
    if not len(rows):
        return
    positions = rows % (inputs.samples // inputs.sequences)
    positions_by_group = np.split(positions, np.flatnonzero(np.diff(groups.codes[rows])) + 1)
    strata = Counter(group.tobytes() for group in positions_by_group)
    fixed_rows = sum(len(group) for group in positions_by_group if strata[group.tobytes()] == 1)
    if _has_few_orders(list(strata.values()), permutations) or 2 * fixed_rows > len(rows):
        warn(
            f"Groups change places only with groups of the same size and padding, and these {strata.total()} are of "
            f"{len(strata)} kinds, which leaves {fixed_rows:,} of {len(rows):,} rows in their places. So the test "
            "has little power and the chance level is too high. Use more groups, or mask them down to a few common "
            "sizes."
        )


def _has_few_orders(strata: list[int], permutations: int) -> bool:
    """Return whether units can hardly be shuffled, if they change places only within strata of these sizes."""
    # The number of possible orders is the product of the factorials of those sizes.
    log_orders = sum(math.lgamma(size + 1) for size in strata)
    has_small_strata = sum(strata) < 2 * len(strata)
    return log_orders < math.log(permutations) or has_small_strata


def permuted_scores(
    sets: list[Layers], inputs: Inputs, groups: Groups | None, measure: BaseMeasure, keys: Array, options: CallOptions
) -> Draws:
    """Return the observed scores of the checked layers, and then those under one permutation for each key."""
    measure = checked_measure(measure, sets, inputs, groups=groups)
    run = partial(scores, measure=measure, options=options, shuffles=Shuffles(keys, inputs.sequences, groups))
    draws = run(inputs_for(run, measure, sets, inputs))
    draws = draws.astype(inputs.dtype)  # A user's function may return a flag or a count.
    _warn_if_below_chance(draws, measure)
    return draws


def _warn_if_below_chance(draws: Draws, measure: BaseMeasure) -> None:
    """Warn if shuffling raises a user's measure by far.

    Such a measure is most likely a distance, but it counts as a similarity unless it says otherwise.
    """
    is_users_similarity = isinstance(measure, UserMeasure) and not measure.is_distance
    if not is_users_similarity or is_traced(draws):
        return
    permutations = len(draws) - 1
    if permutations < _MIN_PERMUTATIONS:
        return
    observed, null = np.split(to_numpy(draws), [1])
    margin = _FAR_BELOW_DEVIATIONS * null.std(axis=0) + _FAR_BELOW_ROUNDINGS * eps(draws) * np.abs(observed)
    if np.any(observed < null.mean(axis=0) - margin):
        warn(
            f"The measure {measure.name} is far higher with shuffled samples than without, but the test takes larger "
            "values to mean more alike. If it is a distance, test its negative, or declare is_distance in "
            "its class."
        )


@partial(jax.jit, static_argnums=1)
def summarise(draws: Draws, is_distance: bool) -> tuple[PermutationTest, Float[Array, "a b"]]:
    """Return the tests of all cells, with a matrix in each field, and their family-wise p-values."""
    # From here on, a larger likeness means more alike, and identical layers have the top likeness.
    if is_distance:
        likeness = -draws
        top_likeness = 0
    else:
        likeness = draws
        top_likeness = 1
    observed = likeness[0]
    tie_margin = _TIE_ROUNDINGS * eps(draws) * jnp.abs(draws).max(axis=0)
    p_value = jnp.mean(likeness >= (observed - tie_margin)[None], axis=0, dtype=draws.dtype)

    # Scores are divided by this before they are squared, since the squares of a distance could overflow.
    scale = jnp.abs(draws).max(axis=0, keepdims=True)
    null_std = safe_divide(draws[1:], scale).std(axis=0) * scale[0]

    # Standardising over all draws, the observed one too, keeps them exchangeable, and so keeps the test exact.
    centred = safe_divide(likeness - likeness.mean(axis=0, keepdims=True), scale)
    spread = jnp.sqrt(jnp.mean(centred**2, axis=0, keepdims=True))
    z_scores = jnp.where(spread > _TIE_ROUNDINGS * eps(draws), safe_divide(centred, spread), 0)
    largest_z_scores = z_scores.max(axis=(1, 2), keepdims=True)
    adjusted_p_value = jnp.mean(largest_z_scores >= z_scores[:1], axis=0, dtype=draws.dtype)
    adjusted_p_value = jnp.maximum(adjusted_p_value, p_value)

    threshold = jnp.quantile(likeness[1:], _CALIBRATION_QUANTILE, axis=0)
    excess = observed - threshold
    excess = jnp.where(excess > tie_margin, excess, 0)
    calibrated = jnp.minimum(safe_divide(excess, top_likeness - threshold), 1)

    cells = PermutationTest(
        value=draws[0], null_mean=draws[1:].mean(axis=0), null_std=null_std, p_value=p_value, calibrated=calibrated
    )
    is_undefined = jnp.isnan(draws[0])
    return jax.tree.map(lambda values: jnp.where(is_undefined, jnp.nan, values), (cells, adjusted_p_value))
