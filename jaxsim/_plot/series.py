"""Scores against depth, or against the steps of training."""

from __future__ import annotations

from collections.abc import Mapping, Sequence, ValuesView
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np

from jaxsim._inputs.layers import warn_if_guessed
from jaxsim._plot.axes import (
    PLAIN,
    depths,
    labels_of,
    legend,
    new_figure,
    room,
    styled,
    title_of,
    values_of,
)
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
    the numbers in `steps`. `error` draws a band of that half-width, and has the form of `result`, or is an array;
    `steps` too may be a mapping by model.
    Models of different depths meet by relative depth. A point of `adjacent` stands at the later of its two layers.
    Series drawn one after another on one `ax` meet by position, and the longest names the ticks.

    >>> x = np.random.default_rng(0).normal(size=(200, 8))
    >>> series(jaxsim.adjacent([x, np.tanh(x), x**2])).get_ylabel()
    'CKA'
    """
    given = dict(result) if isinstance(result, Mapping) else {None: result}
    if not given:
        raise ValueError("The mapping names no series.")
    if (
        isinstance(result, Mapping)
        and error is not None
        and not (isinstance(error, Mapping) and error.keys() <= given.keys())
    ):
        raise ValueError(f"error must be a mapping with keys among {list(given)}.")
    models = {name: _stacked(x) for name, x in given.items()}
    errors = [error.get(name) if isinstance(error, Mapping) else error for name in given]
    counts = [steps.get(name) if isinstance(steps, Mapping) else steps for name in given]
    counts = [None if own is None else np.asarray(list(own)) for own in counts]
    values = [values_of(x, LayerSeries, (1, 2)) for x in models.values()]
    logged, names = values[0].ndim == 2, [x.names for x in models.values()]
    if any(y.ndim != values[0].ndim for y in values):
        raise ValueError("Either all the series are logged over steps, or none is.")
    for own, y in zip(counts, values, strict=True):
        if own is not None and not (logged and own.shape == y.shape[:1]):
            raise ValueError(
                f"steps needs one number for each logged series, but has shape {own.shape} for values of shape "
                f"{y.shape}. For a log, pass a list of series, or one whose values are (steps, layers)."
            )
    space = max(map(room, names))
    ax = ax or new_figure(6 + 0.7 * space + logged, 3.5 + 0.7 * space * (not logged)).subplots()
    earlier = filter(None, ax.get_ylabel().split(", ") if ax.lines else ())
    ax.set_ylabel(", ".join(dict.fromkeys([*earlier, *(title_of(x.measure) for x in models.values())])), **PLAIN)
    if logged:
        ax.set_xlabel("step")
        places = [np.arange(len(y)) if own is None else own for own, y in zip(counts, values, strict=True)]
    else:
        for own in names:
            warn_if_guessed(own)
        places = depths(ax, names, 30, ticks=all(np.size(line.get_xdata()) <= len(names[0]) for line in ax.lines))

    keys = []
    for k, (model, x, y, spread) in enumerate(zip(models, places, values, errors, strict=True)):
        if logged:
            lines = ax.plot(x, y, **(style if model is None else _in_style(style, linestyle=_DASHES[k % len(_DASHES)])))
            _colour_by_depth(lines, style, anew=model is not None)
            labels = [name if model is None else f"{model}: {name}" for name in labels_of(names[k])]
            keys += zip(lines, labels, strict=True)
        else:
            lines = ax.plot(x, y, **styled(style, marker="o"))
            keys += [(lines[0], str(model))] * (model is not None)
        if spread is not None:
            _bands(ax, lines, x, y, _by_name(_stacked(spread), names[k]))
    if keys:
        outside = {"loc": "upper left", "bbox_to_anchor": (1, 1), "frameon": False, "fontsize": 8}
        legend(ax, keys, **(outside | {"ncols": -(-len(keys) // _LEGEND_ROWS)} if logged else {}))
    return ax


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


def _in_style(style: dict[str, Any], linestyle: str) -> dict[str, Any]:
    return style if "ls" in style else styled(style, linestyle=linestyle)


def _colour_by_depth(lines: list[Any], style: dict[str, Any], anew: bool) -> None:
    """The usual colours repeat after ten lines, and would differ between models."""
    from matplotlib import colormaps

    if (anew or len(lines) > 10) and not {"c", "color"} & style.keys():
        for line, depth in zip(lines, np.linspace(0, 0.9, len(lines)), strict=True):
            line.set_color(colormaps["viridis"](depth))


def _bands(ax: Axes, lines: list[Any], x: np.ndarray, y: np.ndarray, error: np.ndarray) -> None:
    if error.shape not in ((), y.shape):
        raise ValueError(f"error must have the shape {y.shape} of the values, but has {error.shape}.")
    for line, low, high in zip(lines, *((y + sign * error).reshape(len(y), -1).T for sign in (-1, 1)), strict=True):
        ax.fill_between(x, low, high, color=line.get_color(), alpha=0.25, linewidth=0)
