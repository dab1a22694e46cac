"""Why a layer's scores are undefined."""

import sys
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from jaxsim._analysis.sets import pairwise
from jaxsim._inputs.checks import gather_inputs
from jaxsim._inputs.layers import one_layer
from jaxsim._measures.base import BaseMeasure

_ENTRIES = 2**24  # that are read from a file at once
_LISTED = 10  # features in a message


def dead_features(x: Any, feature_axis: int) -> str | None:
    """Name the features that are never finite, as a recording's dead channels are. No mask can leave those out."""
    if x.ndim < 2:
        return None
    x = np.moveaxis(x, feature_axis, -1)
    is_dead = np.ones(x.shape[-1], bool)
    rows = max(_ENTRIES // x[0].size, 1)
    for start in range(0, len(x), rows):
        is_dead &= ~np.isfinite(x[start : start + rows]).reshape(-1, x.shape[-1]).any(axis=0)
        if not is_dead.any():
            return None
    if is_dead.all():
        return None
    dead = np.flatnonzero(is_dead).tolist()
    shown = ", ".join(map(str, dead[:_LISTED]))
    if len(dead) > _LISTED:
        shown += ", ..."
    return f"{len(dead)} of its {len(is_dead)} features are NaN or infinite in every row, so drop them: {shown}"


def cause(count: int, is_finite: bool, is_constant: bool, measure: BaseMeasure) -> str | None:
    """Return the first of the usual causes that applies to a layer with so many counted rows."""
    if not is_finite:
        return "it holds NaN or infinity in a counted row"
    if count < measure.min_rows:
        return f"{measure.name} needs {measure.min_rows} counted rows, and there are {count}"
    if is_constant:
        return "it is constant"
    return None


def cause_in_array(x: Any, row_options: dict[str, Any], measure: BaseMeasure) -> str | None:
    """Return why this layer has no score, or None if the fault is its partners'."""
    rows = gather_inputs([one_layer(x, "x")], **row_options, sees_lengths=False).reduced()
    layer = rows.sides[0][0][0]
    counted = np.asarray(layer if rows.mask is None else layer[rows.mask])
    usual_cause = cause(len(counted), bool(np.isfinite(counted).all()), bool((counted == counted[:1]).all()), measure)
    if usual_cause is not None:
        return usual_cause
    with_itself = pairwise([x], measure=measure.name, **vars(measure), **row_options)
    return measure.also_undefined if np.isnan(with_itself.values[0, 0]) else None


def cause_in_state(state: Any, side: int, name: str, measure: BaseMeasure) -> str | None:
    """Return the same for a layer of a stream's state."""
    moments = state.sides[side]
    layer = state.spec.names[side].index(name)
    is_zero = not moments.own[layer].any()
    is_constant = is_zero if state.spec.exact else bool(moments.scale[layer] == 0)
    usual_cause = cause(state.count, bool(moments.finite[layer]), is_constant, measure)
    if usual_cause is None and is_zero:
        return measure.also_undefined
    return usual_cause


def report(path: Any, causes: Iterable[tuple[str, str | None]]) -> Mapping[str, str]:
    """Print a warning for each layer that has a cause, and return those causes by name."""
    known = {name: why for name, why in causes if why}
    for name, why in known.items():
        print(f"jaxsim: warning: layer {name!r} of {path} is undefined (NaN): {why}.", file=sys.stderr)
    return known
