"""Chooses the form in which a batch of whole layers is scored, or leaves the batch to the engine's planner."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxsim._devices import Devices
from jaxsim._inputs.pairs import Indices
from jaxsim._inputs.rows import Inputs, x_and_y
from jaxsim._inputs.tokens import Tokens
from jaxsim._linalg.basics import safe_divide, safe_sqrt, sum_squares
from jaxsim._linalg.contraction import covariance_square
from jaxsim._measures.base import BaseMeasure, GramMeasure, MomentMeasure, Sums
from jaxsim._measures.bures import NBS, BuresDistance, with_refined_gap
from jaxsim._measures.cosines import GramMSE, RowCosine
from jaxsim._measures.debiased import DebiasedCKA
from jaxsim._moments import cosines, debiased, grams
from jaxsim._moments.grading import graded
from jaxsim._moments.moments import Contents, Moments, passes_for
from jaxsim._moments.score import moment_sums
from jaxsim._moments.shift import shifted, summary_of
from jaxsim._placement import device_count

Route = Callable[[Tokens, BaseMeasure, Indices], Sums]
"""A function that gives the sums of a batch's pairs."""

_MOST_PAIRS = 256  # Each has a product of its own in the program, so more take too long to compile.
_ALWAYS_HELD = 2**26  # entries of matrices that may be held however small the layers are
_TENSOR_CORE_GAIN = 5  # an H100's rate in three passes over its rate in float32, in which Gram matrices are formed
_CHEAP_GRAM_ROWS = 2048  # Up to so many rows, Gram matrices are cheap however narrow the layers are.


def choose_route(
    inputs: Inputs,
    devices: Devices,
    measure: BaseMeasure,
    pairs: Indices,
    *,
    single: bool,
    grades_for_solver: bool = False,
) -> Route | None:
    """Return the route for a batch, or None if it has no direct form that can be held in memory.

    Args:
        inputs: The layers.
        devices: The devices among which the user has split their rows.
        measure: The measure.
        pairs: The pairs to score.
        single: Whether the call is for one pair of arrays, whose distance must keep its digits near 0.
        grades_for_solver: Whether a solver's gradient must have the accuracy of a score's, and not only a loss's.
    """
    batch = _Sizes.of(inputs, devices, pairs)
    refines_gap = single and isinstance(measure, BuresDistance)
    by_moments = partial(_by_moments, refines_gap=refines_gap, grades_for_solver=grades_for_solver)

    if isinstance(measure, RowCosine):
        return cosines.row_cosine_sums
    if isinstance(measure, GramMSE):
        has_few_rows = batch.samples <= max(_CHEAP_GRAM_ROWS, 2 * max(batch.widths))
        return cosines.gram_mse_by_grams if has_few_rows else cosines.gram_mse_by_moments

    if isinstance(measure, DebiasedCKA):
        if batch.squares_favour_moments and batch.samples > 2 * debiased.MAX_ROWS_APART:
            return debiased.by_moments
        return debiased.by_grams if batch.can_hold_grams else None
    if not (isinstance(measure, MomentMeasure) and follows_from_moments(measure)):
        return None
    if isinstance(measure, GramMeasure):
        if batch.squares_favour_moments:
            return _squares_by_moments
        return grams.gram_sums if batch.can_hold_grams else None

    if isinstance(measure, NBS):
        if batch.samples <= min(batch.widths):
            return partial(grams.factor_sums, refines_gap=refines_gap) if batch.can_hold_grams else None
        is_tall = batch.samples > max(map(min, batch.cross_shapes))  # One narrow layer keeps a pair's solver small.
    else:
        is_tall = batch.samples > max(batch.widths)
    has_two_kinds_of_units = len(inputs.sides) == 1 and len(measure.whitens) == 1  # A layer would need both.
    return by_moments if is_tall and batch.can_hold_crosses and not has_two_kinds_of_units else None


def needs_only_moments(measure: BaseMeasure) -> bool:
    """Whether the centred moments of the layers give the score, as an exact stream keeps them."""
    return isinstance(measure, MomentMeasure) and measure.centred and not isinstance(measure, DebiasedCKA)


def follows_from_moments(measure: BaseMeasure) -> bool:
    """Whether moments give the measure's gradient too. The layers may be rotated for a map or a solver."""
    if not (isinstance(measure, MomentMeasure) and needs_only_moments(measure) and measure.derivatives):
        return False
    is_rotated = bool(measure.maps) or measure.solver is not None
    return "rotation" in measure.invariances or not is_rotated


def _by_moments(
    tokens: Tokens, measure: BaseMeasure, pairs: Indices, refines_gap: bool, grades_for_solver: bool
) -> Sums:
    """Return the sums from the d x d moments of the layers."""
    assert isinstance(measure, MomentMeasure)
    passes = passes_for(tokens, measure)
    layers = shifted(tokens, passes)
    is_graded = bool(measure.maps) or (grades_for_solver and measure.solver is not None)
    if is_graded:
        layers = graded(layers, tokens, measure)
    moments = Moments.of_shifted(layers, tokens, Contents.for_measure(measure, tokens.widths, pairs), passes)
    sums = moment_sums(measure, moments, tokens.hardware, is_graded)
    if not refines_gap:
        return sums

    def unit_pair() -> list[Array]:
        rows = [layer.centred(tokens) for layer in layers]
        return [x * safe_divide(1, safe_sqrt(tokens.sum_of_squares(x))) for x in rows]

    return with_refined_gap(sums, unit_pair, tokens.hardware, tokens.devices)


def _squares_by_moments(tokens: Tokens, measure: BaseMeasure, pairs: Indices) -> Sums:
    """Do as `_by_moments` for a `GramMeasure`, which needs no more of a covariance than the sum of its squares."""
    assert isinstance(measure, GramMeasure)
    passes = passes_for(tokens, measure)
    layers = shifted(tokens, passes)
    contents = replace(Contents.for_measure(measure, tokens.widths, pairs), has_covariance=(False,) * len(layers))
    products = Moments.of_shifted(layers, tokens, contents, passes).products
    squares = []
    for layer in layers:
        squares.append(
            covariance_square(layer.operand, layer.remaining_mean(tokens), tokens.count, tokens.devices, passes)
        )
    cores = jnp.stack([sum_squares(cross) for cross in products.crosses])
    summary = summary_of(layers, products.traces, terms=jnp.stack(squares))
    return Sums.of_pairs(cores, summary, contents.numbered_pairs, tokens.count)


@dataclass(frozen=True)
class _Sizes:
    """The sizes that decide how a batch is scored.

    Attributes:
        samples: The rows of all devices.
        widths: The width of every layer.
        cross_shapes: The widths of each pair's x and y.
        is_sharded: Whether several devices hold the layers.
        has_tensor_cores: Whether moments are formed by fast products.
    """

    samples: int
    widths: list[int]
    cross_shapes: list[tuple[int, int]]
    is_sharded: bool
    has_tensor_cores: bool

    @staticmethod
    def of(inputs: Inputs, devices: Devices, pairs: Indices) -> "_Sizes":
        x_widths, y_widths = x_and_y(inputs.widths)
        return _Sizes(
            samples=inputs.samples * devices.shards,
            widths=[width for side in inputs.widths for width in side],
            cross_shapes=[(x_widths[i], y_widths[j]) for i, j in pairs],
            is_sharded=devices.shards * device_count(inputs) > 1,
            has_tensor_cores=inputs.hardware.three_pass is not None and inputs.dtype == np.float32,
        )

    @property
    def cross_entries(self) -> int:
        return sum(d * e for d, e in self.cross_shapes)

    @property
    def can_hold_crosses(self) -> bool:
        return self._can_hold(self.cross_entries)

    @property
    def can_hold_grams(self) -> bool:
        return self._can_hold(len(self.widths) * self.samples**2)

    def _can_hold(self, entries: int) -> bool:
        """Whether matrices of so many entries are no larger than the layers, of which a derivative keeps copies.

        A single pair is always held, since the form that it takes is the smaller one.
        """
        pairs = len(self.cross_shapes)
        return pairs == 1 or (pairs <= _MOST_PAIRS and entries <= max(_ALWAYS_HELD, self.samples * sum(self.widths)))

    @property
    def squares_favour_moments(self) -> bool:
        """Whether d x d moments serve CKA better than n x n matrices, and those of all pairs can be held."""
        if not self.can_hold_crosses:
            return False
        if self.is_sharded and self.samples > max(self.widths):
            return True
        # These are the operations for each row, of the value and of one side's gradient.
        by_moments = 3 * sum(width**2 for width in self.widths) + 4 * self.cross_entries
        by_grams = 3 * self.samples * sum(self.widths)
        if self.has_tensor_cores:
            by_grams *= _TENSOR_CORE_GAIN
        return by_moments <= by_grams
