"""The checks that turn the arguments of a line plot into one curve for each model."""

from __future__ import annotations

from collections.abc import Mapping, ValuesView
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from jaxsim._arithmetic import is_difference
from jaxsim._plot.figures import checked_values, title_of
from jaxsim._results import LayerMatrix, LayerSeries
from jaxsim._warn import warn


class Curve(NamedTuple):
    """What is drawn for one model."""

    model: str | None
    """The model's name, or None if the result was not in a mapping."""
    title: str
    """The title of the measure."""
    is_difference: bool
    names: tuple[str, ...]
    values: np.ndarray
    """The scores, of shape (layers,), or for a log (steps, layers)."""
    steps: np.ndarray
    error: np.ndarray | None


def curves_of(result: Any, steps: Any, error: Any) -> list[Curve]:
    """Split the arguments of `plot.series` into a curve for each model."""
    results_by_model = dict(result) if isinstance(result, Mapping) else {None: result}
    if not results_by_model:
        raise ValueError("The mapping names no series.")
    if error is not None:
        models_with_error = error.keys() if isinstance(error, Mapping) else {None}
        if any(model not in results_by_model for model in models_with_error):
            raise ValueError(f"error must be a mapping with keys among {list(results_by_model)}.")

    curves = []
    for model, model_result in results_by_model.items():
        model_steps = steps.get(model) if isinstance(steps, Mapping) else steps
        model_error = error.get(model) if isinstance(error, Mapping) else error
        curves.append(_checked_curve(model, model_result, model_steps, model_error))
    return curves


def _checked_curve(model: Any, result: Any, steps: Any, error: Any) -> Curve:
    """Make the curve of one model, and check that its steps and its error match its scores."""
    result = _stack_if_log(result)
    _refuse_log_of_other_things(result)
    values = checked_values(result, LayerSeries, allowed_ndims=(1, 2))

    if steps is None:
        steps = np.arange(len(values))
    else:
        steps = np.asarray(list(steps))
        if values.ndim != 2 or steps.shape != (len(values),):
            raise ValueError(
                f"steps needs one number for each logged series, but has shape {steps.shape} for values of shape "
                f"{values.shape}. For a log, pass a list of series, or one whose values are (steps, layers)."
            )

    if error is not None:
        error = _stack_if_log(error)
        if isinstance(error, LayerSeries) and error.measure != result.measure:
            warn(f"error is for {error.measure!r}, but the scores are by {result.measure!r}.")
        error = _error_in_order_of(result.names, error)
        if error.shape not in ((), values.shape):
            raise ValueError(f"error must have the shape {values.shape} of the values, but has {error.shape}.")

    return Curve(
        model=None if model is None else str(model),
        title=title_of(result.measure),
        is_difference=is_difference(result.measure),
        names=result.names,
        values=values,
        steps=steps,
        error=error,
    )


def _stack_if_log(result: Any) -> Any:
    """Stack a list of series into one series with a leading axis of steps. Anything else is passed on."""
    result = _as_series(result)
    if isinstance(result, ValuesView):
        result = list(result)
    if not isinstance(result, list | tuple) or not result:
        return result
    result = [_as_series(entry) for entry in result]
    if not all(isinstance(entry, LayerSeries) for entry in result):
        return result
    if len({(entry.names, entry.measure) for entry in result}) > 1:
        raise ValueError("The series in a list are the steps of one log, so they need the same layers and measure.")
    return replace(result[0], values=np.stack([np.asarray(entry) for entry in result]))


def _refuse_log_of_other_things(result: Any) -> None:
    """Raise a TypeError for a list that `_stack_if_log` passed on, and name what it holds in place of series."""
    if not isinstance(result, list):
        return
    for entry in result:
        if not isinstance(entry, LayerSeries):
            raise TypeError(
                f"A log must be a list of LayerSeries, but this holds a {type(entry).__name__}. Keep each series as "
                "it is returned, or wrap numbers as in LayerSeries(values, names, measure)."
            )


def _as_series(result: Any) -> Any:
    """Turn a matrix of one column or one row into a series. Anything else is passed on."""
    if not isinstance(result, LayerMatrix):
        return result
    if len(result.columns) == 1:
        return LayerSeries(result.values[..., 0], result.rows, result.measure)
    if len(result.rows) == 1:
        return LayerSeries(result.values[..., 0, :], result.columns, result.measure)
    raise TypeError(
        f"A LayerMatrix is a curve only if it has one column or one row, but this has shape {result.shape}. Choose a "
        "LayerSeries, as by result[:, 0] or result.diagonal(), or use plot.heatmap."
    )


def _error_in_order_of(names: tuple[str, ...], error: Any) -> np.ndarray:
    """Return `error` as an array. If it is a series, its layers are picked and ordered by `names`."""
    if not isinstance(error, LayerSeries) or error.names == names:
        return np.asarray(error)
    for name in names:
        if name not in error.names:
            raise ValueError(f"error has no layer {name!r}. To go by position, pass its values.")
    positions = [error.names.index(name) for name in names]
    return np.asarray(error)[..., positions]
