"""Scores against depth, or against the steps of training."""

from __future__ import annotations

from collections.abc import Mapping, Sequence, ValuesView
from dataclasses import replace
from itertools import cycle
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from jaxsim._inputs.layers import warn_if_guessed
from jaxsim._plot.figures import PLAIN, depths, labels_of, legend, new_figure, room, styled, title_of, values_of
from jaxsim._results import LayerSeries

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_DASHES = "-", "--", ":", "-."
_LEGEND_ROWS = 16


def series(
    result: LayerSeries | Sequence[LayerSeries] | Mapping[str, Any],
    *,
    ax: Axes | None = None,
    steps: Any = None,
    error: Any = None,
    **style: Any,
) -> Axes:
    """Draw scores against depth; `style` goes to `plot`. A mapping names several models, which share the axes.

    A series with a leading axis, or a list of series, is a log of training: it gets a line for each layer, against
    the numbers in `steps`. `error` draws a band of that half-width, and has the form of `result`, or is an array.
    `steps` too may be a mapping. Models of different depths meet by relative depth, and those of other names by
    position in the series, from 0. A point of `adjacent` has the name of the later of its two layers.
    Series drawn one after another on one `ax` meet by position, and the longest names the ticks.

    >>> x = np.random.default_rng(0).normal(size=(200, 8))
    >>> series(jaxsim.adjacent([x, np.tanh(x), x**2])).get_ylabel()
    'CKA'
    """
    given = dict(result) if isinstance(result, Mapping) else {None: result}
    if not given:
        raise ValueError("The mapping names no series.")
    if error is not None and not (error.keys() <= given.keys() if isinstance(error, Mapping) else None in given):
        raise ValueError(f"error must be a mapping with keys among {list(given)}.")
    own = lambda x, model: x.get(model) if isinstance(x, Mapping) else x  # noqa: E731
    curves = [_Curve.of(model, x, own(steps, model), own(error, model)) for model, x in given.items()]
    if len({curve.values.ndim for curve in curves}) > 1:
        raise ValueError("Either all the series are logged over steps, or none is.")
    logged, space = curves[0].values.ndim == 2, max(room(curve.names) for curve in curves)
    ax = ax or new_figure(6 + 0.7 * space + logged, 3.5 + 0.7 * space * (not logged)).subplots()
    earlier = filter(None, ax.get_ylabel().split(", ") if ax.lines else ())
    ax.set_ylabel(", ".join(dict.fromkeys([*earlier, *(curve.title for curve in curves)])), **PLAIN)
    (_against_steps if logged else _against_depth)(ax, curves, style)
    return ax


class _Curve(NamedTuple):
    model: str | None
    title: str
    names: tuple[str, ...]
    values: np.ndarray
    steps: np.ndarray
    error: np.ndarray | None

    @staticmethod
    def of(model: Any, result: Any, steps: Any, error: Any) -> _Curve:
        result = _stacked(result)
        values = values_of(result, LayerSeries, (1, 2))
        numbers = np.arange(len(values)) if steps is None else np.asarray(list(steps))
        if steps is not None and (values.ndim, numbers.shape) != (2, values.shape[:1]):
            raise ValueError(
                f"steps needs one number for each logged series, but has shape {numbers.shape} for values of shape "
                f"{values.shape}. For a log, pass a list of series, or one whose values are (steps, layers)."
            )
        error = None if error is None else _by_name(_stacked(error), result.names)
        if error is not None and error.shape not in ((), values.shape):
            raise ValueError(f"error must have the shape {values.shape} of the values, but has {error.shape}.")
        return _Curve(
            None if model is None else str(model), title_of(result.measure), result.names, values, numbers, error
        )


def _against_depth(ax: Axes, curves: list[_Curve], style: dict[str, Any]) -> None:
    names, keys = [curve.names for curve in curves], []
    longest = all(np.size(line.get_xdata()) <= len(names[0]) for line in ax.lines)
    for curve, x in zip(curves, depths(ax, names, 30, ticks=longest), strict=True):
        warn_if_guessed(curve.names)
        lines = ax.plot(x, curve.values, **styled(style, marker="o"))
        _bands(ax, lines, x, curve)
        keys += [] if curve.model is None else [(lines[0], curve.model)]
    if keys:
        legend(ax, keys)


def _against_steps(ax: Axes, curves: list[_Curve], style: dict[str, Any]) -> None:
    keys = []
    for curve, dashes in zip(curves, cycle(_DASHES), strict=False):
        named = curve.model is not None
        own = styled(style, linestyle=dashes) if named and "ls" not in style else style
        lines = ax.plot(curve.steps, curve.values, **own)
        _colour_by_depth(lines, style, anew=named)
        _bands(ax, lines, curve.steps, curve)
        keys += zip(lines, (f"{curve.model}: " * named + name for name in labels_of(curve.names)), strict=True)
    ax.set_xlabel("step")
    columns = -(-len(keys) // _LEGEND_ROWS)
    legend(ax, keys, loc="upper left", bbox_to_anchor=(1, 1), frameon=False, fontsize=8, ncols=columns)


def _stacked(result: Any) -> Any:
    result = list(result) if isinstance(result, ValuesView) else result
    if not (isinstance(result, list | tuple) and result and all(isinstance(x, LayerSeries) for x in result)):
        return result
    if len({(x.names, x.measure) for x in result}) > 1:
        raise ValueError("The series in a list are the steps of one log, so they need the same layers and measure.")
    return replace(result[0], values=np.stack([np.asarray(x) for x in result]))


def _by_name(error: Any, names: tuple[str, ...]) -> np.ndarray:
    if not isinstance(error, LayerSeries) or error.names == names:
        return np.asarray(error)
    if unknown := [name for name in names if name not in error.names]:
        raise ValueError(f"error has no layer {unknown[0]!r}. To go by position, pass its values.")
    return np.asarray(error)[..., [error.names.index(name) for name in names]]


def _colour_by_depth(lines: list[Any], style: dict[str, Any], anew: bool) -> None:
    """The usual colours repeat after ten lines, and would differ between models."""
    from matplotlib import colormaps

    if (anew or len(lines) > 10) and not {"c", "color"} & style.keys():
        for line, depth in zip(lines, np.linspace(0, 0.9, len(lines)), strict=True):
            line.set_color(colormaps["viridis"](depth))


def _bands(ax: Axes, lines: list[Any], x: np.ndarray, curve: _Curve) -> None:
    if curve.error is not None:
        ends = ((curve.values + sign * curve.error).reshape(len(x), -1).T for sign in (-1, 1))
        for line, low, high in zip(lines, *ends, strict=True):
            ax.fill_between(x, low, high, color=line.get_color(), alpha=0.25, linewidth=0)
