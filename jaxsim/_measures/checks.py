"""Checks the layers of a call against its measure, on the host, where their names are known."""

import math
from collections.abc import Callable, Hashable, Iterable, Sequence
from itertools import product
from typing import Any, TypeVar

import numpy as np
from jax import lax

from jaxsim._inputs.arrays import is_traced, to_numpy
from jaxsim._inputs.checks import narrowed, refuse_before_reading
from jaxsim._inputs.groups import Groups, groups_or_warning
from jaxsim._inputs.huge_rows import warn_if_outliers_dominate
from jaxsim._inputs.layers import Layers
from jaxsim._inputs.mistakes import warn_if_square_matrices
from jaxsim._inputs.offsets import warn_if_blurred
from jaxsim._inputs.rows import Inputs, x_and_y
from jaxsim._measures.adapters import UserMeasure, UserRows
from jaxsim._measures.base import BaseMeasure, MomentMeasure
from jaxsim._measures.cca import PWCCA
from jaxsim._measures.cosines import RowCosine
from jaxsim._measures.debiased import DebiasedCKA
from jaxsim._measures.grouped import between_groups
from jaxsim._measures.heldout import HeldOutFit
from jaxsim._warn import warn

M = TypeVar("M", bound=BaseMeasure)

Pairs = Sequence[tuple[int, int]] | None
"""The layers that are compared, by their places in x's side and in y's. None stands for all pairs."""
Described = list[list[tuple[str, int]]]
"""For each layer of each side, how a message names it, and its width."""


def checked_measure(
    measure: BaseMeasure,
    sets: list[Layers],
    inputs: Inputs,
    *,
    pairs: Pairs = None,
    axis_name: Hashable | None = None,
    per_example: bool = False,
    halves: bool = False,
    groups: Groups | None = None,
    adds_mask: bool = False,
) -> BaseMeasure:
    """Refuse or warn of layers that do not suit the measure, and return the measure ready to run.

    Args:
        measure: The resolved measure.
        sets: The named layers.
        inputs: Their arrays, not yet narrowed.
        pairs: The pairs that will be scored.
        axis_name: The user's mapped axis, if each device holds only some of the rows.
        per_example: Whether each score sees only the positions of one example.
        halves: Whether each score sees only half of the samples.
        groups: The call's groups. A held-out measure leaves them out, and debiased CKA the pairs within them.
        adds_mask: Whether each score will get a mask, even if the call has none.
    """
    if isinstance(measure, RowCosine):
        _require_equal_widths(measure, described(sets, inputs), pairs)
    if can_saturate(measure):
        samples = _counted_rows(inputs, axis_name, per_example)
        warn_if_saturated(measure, described(sets, inputs), samples // 2 if halves else samples, halves, pairs)
    if not isinstance(measure, UserRows):  # A user's code may well take a matrix of distances.
        warn_if_square_matrices(sets)
    if not measure.centred:
        warn_if_blurred(sets, inputs, measure.name)
    if isinstance(measure, UserMeasure):
        rows = _rows_of_a_score(inputs, axis_name, per_example)
        widths = _paired_widths(inputs.widths, pairs)
        measure = measure.with_fingerprint(rows, widths, inputs.dtype, has_mask=adds_mask or inputs.mask is not None)
        _warn_if_a_fit_splits_groups(measure, inputs, groups)
        return measure
    if isinstance(measure, HeldOutFit):
        return measure.with_groups(groups or groups_or_warning(measure.groups, sets, inputs), inputs)
    if isinstance(measure, DebiasedCKA) and groups is not None:
        return between_groups(groups)
    return measure


def inputs_for(run: Callable[[Inputs], Any], measure: BaseMeasure, sets: list[Layers], inputs: Inputs) -> Inputs:
    """Return the inputs narrowed for `run`. These steps read all of a layer, so what cannot fit is refused first."""
    refuse_before_reading(run, inputs)
    warn_if_outliers_decide(measure, sets, inputs)
    return narrowed(inputs, remove_offsets=measure.centred)


def warn_if_outliers_decide(measure: BaseMeasure, sets: list[Layers], inputs: Inputs) -> None:
    """Warn of huge rows, unless the measure sees only their directions."""
    warn_if_outliers_dominate(sets, inputs, sees_lengths="row scale" not in measure.invariances)


def ready_for_moments(measure: M, widths: Sequence[Sequence[int]], pairs: Pairs, dtype: np.dtype) -> M:
    """Return the measure ready to run on stored moments, where there are no layers to check."""
    if isinstance(measure, UserMeasure):
        return measure.with_fingerprint(0, _paired_widths(widths, pairs), dtype, has_mask=False)
    return measure


def described(sets: list[Layers], inputs: Inputs) -> Described:
    return [
        [(layers.describe(i), width) for i, width in enumerate(widths)]
        for layers, widths in zip(sets, inputs.widths, strict=True)
    ]


def can_saturate(measure: BaseMeasure) -> bool:
    return isinstance(measure, MomentMeasure) and bool(measure.saturating)


def warn_if_saturated(
    measure: BaseMeasure, sides: Described, samples: int, halves: bool = False, pairs: Pairs = None
) -> None:
    """Warn where the layers are so wide that the measure would give its top score for any data."""
    if not isinstance(measure, MomentMeasure) or samples < measure.min_rows:
        return
    layers = dict.fromkeys(layer for role in measure.saturating for layer in x_and_y(sides)[role])
    too_wide = [(name, width) for name, width in layers if width >= samples - 1]
    if not too_wide:
        if isinstance(measure, PWCCA):
            _warn_if_spans_overlap(measure, sides, samples, pairs)
        return

    name, width = too_wide[0]
    message = f"{name} is {width:,} wide, too wide for {samples:,} samples"
    if len(too_wide) > 1:
        message += f" (as are {len(too_wide) - 1} more layers)"
    message += (
        f": at full rank its {measure.name} is 1, or nearly, with any data. Use several times as many samples as "
        "features, or fewer features, or heldout_r2 or debiased_cka."
    )
    if halves:
        message += " A standard error scores halves of the samples, so this one is too small, and may be 0."
    warn(message)


def _warn_if_spans_overlap(measure: PWCCA, sides: Described, samples: int, pairs: Pairs) -> None:
    """Two layers of full rank share as many directions as their widths add up to more than n − 1."""
    for (x, x_width), (y, y_width) in _paired(sides, pairs):
        if x != y and x_width + y_width > samples:
            warn(
                f"{x} and {y} are together {x_width + y_width:,} wide, too wide for {samples:,} samples: at full rank "
                f"several of their canonical correlations are 1, and rounding decides how {measure.name} weighs those. "
                "Use several times as many samples as features, or cca or heldout_r2."
            )
            return


def _warn_if_a_fit_splits_groups(measure: UserMeasure, inputs: Inputs, groups: Groups | None) -> None:
    """A user's code gets plain rows, so a held-out fit inside it cannot know which of them belong together."""
    rows_belong_together = groups is not None or inputs.samples > inputs.sequences
    if not (rows_belong_together and measure.fingerprint.leaves_out_single_rows):
        return
    unit = "sequence" if groups is None else "group"
    warn(
        f"Your measure {measure.name} gets plain rows, so the held-out fit inside it leaves out one row at a time. "
        f"It learns from other rows of the same {unit}, which can make the score far too high. Pass "
        "measure='heldout_r2' with its options as keywords, or give the fit its own groups=."
    )


def _require_equal_widths(measure: RowCosine, sides: Described, pairs: Pairs) -> None:
    for (x, x_width), (y, y_width) in _paired(sides, pairs):
        if x_width != y_width:
            raise ValueError(
                f"{measure.name} needs layers of one width, but {x} has {x_width:,} features and {y} has {y_width:,}. "
                "Project one of them, or use cka, nbs or gram_mse."
            )


def _paired(sides: Described, pairs: Pairs) -> Iterable[tuple[tuple[str, int], tuple[str, int]]]:
    x_side, y_side = x_and_y(sides)
    if pairs is None:
        return product(x_side, y_side)
    return [(x_side[i], y_side[j]) for i, j in pairs]


def _paired_widths(widths: Sequence[Sequence[int]], pairs: Pairs) -> list[tuple[int, int]]:
    """Return the distinct pairs of widths that meet. A user's code may do something else for each."""
    x_widths, y_widths = x_and_y(widths)
    if not pairs:
        return list(product(dict.fromkeys(x_widths), dict.fromkeys(y_widths)))
    return list(dict.fromkeys((x_widths[i], y_widths[j]) for i, j in pairs))


def _rows_of_a_score(inputs: Inputs, axis_name: Hashable | None, per_example: bool) -> int:
    """Return the rows that one score sees, masked ones included."""
    if per_example:
        return inputs.samples // inputs.sequences
    if axis_name is None:
        return inputs.samples
    return inputs.samples * lax.axis_size(axis_name)


def _counted_rows(inputs: Inputs, axis_name: Hashable | None, per_example: bool) -> int:
    """Return the rows that count in one score, as far as the host can see the mask."""
    if inputs.mask is None or is_traced(inputs.mask) or per_example or axis_name is not None:
        return _rows_of_a_score(inputs, axis_name, per_example)
    by_sequence = to_numpy(inputs.mask).reshape(inputs.sequences, -1).sum(axis=1)
    row_shape = inputs.layout.samples(inputs.layer_shapes[0][0])
    if len(row_shape) == 1:
        return int(np.count_nonzero(by_sequence))
    return int(by_sequence.sum() * math.prod(row_shape) // inputs.mask.size)
