"""Line plots of scores against depth, or against the steps of training."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from itertools import cycle
from typing import TYPE_CHECKING, Any

import numpy as np

from jaxsim._inputs.layers import warn_if_guessed
from jaxsim._plot.curves import Curve, curves_of
from jaxsim._plot.figures import (
    PLAIN,
    SLANT,
    SMALL_LEGEND,
    add_legend,
    inches_of,
    is_small,
    label_margin,
    labels_of,
    line_label,
    max_label_length,
    new_figure,
    set_depth_axis,
    use_small_text,
    with_defaults,
)
from jaxsim._results import LayerMatrix, LayerSeries
from jaxsim._types import ArrayInput

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.lines import Line2D

Scores = LayerSeries | LayerMatrix
LegendEntries = list[tuple["Line2D", str]]

_INCHES_PER_SMALL_LEGEND_ROW = 0.16
_LINE_STYLES = ("-", "--", ":", "-.")  # These tell the logs of several models apart.
_MAX_LEGEND_ROWS = 16  # A longer column of the legend would not fit beside the axes.
_MAX_TICKS = 30
_DEFAULT_COLOUR_COUNT = 10  # matplotlib's usual colours repeat after this many lines.


def series(
    result: Scores | Sequence[Scores] | Mapping[str, Scores | Sequence[Scores]],
    *,
    ax: Axes | None = None,
    steps: Iterable[float] | Mapping[str, Iterable[float]] | None = None,
    error: ArrayInput | float | Mapping[str, ArrayInput | float] | None = None,
    legend: bool = True,
    **style: Any,
) -> Axes:
    """Draw scores against depth, or a log of training against its steps.

    A log gets a line for each layer. Against depth, models of different depths meet by relative depth, and those of
    one depth but other names by position in the series, from 0. A point of `adjacent` has the name of the later of its
    two layers. Series drawn one after another on one `ax` meet by position, and the longest names the ticks. A model
    whose name is already drawn in the figure keeps its colour. A difference of two results gets a y-axis that is
    centred on 0.

    Args:
        result: A series; or a log of training, which is a list of series or one series with a leading axis; or a
            mapping from the names of several models to either. The models share the axes. A matrix with one column,
            or one row, counts as a series.
        ax: The axes to draw on. By default a new figure is made.
        steps: For a log, the number of each logged step; or a mapping from the names of models to those numbers.
            By default they count from 0.
        error: The half-width of a band around each line: a number, an array of the scores' shape, or series in the
            form of `result`, whose layers are matched by name. If `result` is a mapping, this must be one too, and
            may leave models out.
        legend: Whether to draw a legend for named models and for logs. The lines carry their labels either way, so
            you can place your own with matplotlib's `legend`.
        **style: Options for matplotlib's `plot`.

    Returns:
        The axes.

    Raises:
        TypeError: If `result` is none of these.
        ValueError: If the mapping is empty, or only some of its entries are logs; if the series of a log differ in
            their layers or measure; if a series has several leading axes; or if `steps` or `error` does not match
            `result`.
        ModuleNotFoundError: If matplotlib is not installed.

    Warns:
        JaxsimWarning: If scores are drawn against depth, and the layers came with their names sorted, so that their
            true order is unknown; or if `error` is a series of another measure.

    >>> x = np.random.default_rng(0).normal(size=(200, 8))
    >>> series(jaxsim.adjacent([x, np.tanh(x), x**2])).get_ylabel()
    'CKA'
    """
    curves = curves_of(result, steps, error)
    if len({curve.values.ndim for curve in curves}) > 1:
        raise ValueError("Either all the series are logged over steps, or none is.")
    is_log = curves[0].values.ndim == 2

    margin = SLANT * max(label_margin(curve.names) for curve in curves)
    if ax is None:
        width = 6 + margin
        height = 3.5
        if is_log:
            width += 1  # The layers' names stand in a legend beside the axes.
        else:
            height += margin  # The layers' names stand below the axes.
        ax = new_figure(width, height).subplots()

    if is_small(ax):
        use_small_text(ax)
        if "ms" not in style:  # matplotlib refuses `markersize` beside its alias `ms`.
            style = with_defaults(style, markersize=2.5)
    _label_measures(ax, curves)
    if is_log:
        legend_entries = _draw_against_steps(ax, curves, style)
    else:
        legend_entries = _draw_against_depth(ax, curves, style)
    if all(curve.is_difference for curve in curves):
        extent = 1.05 * np.abs(ax.dataLim.intervaly).max()
        if 0 < extent < np.inf:
            ax.set_ylim(-extent, extent)

    if "label" not in style:
        for line, name in legend_entries:
            line.set_label(line_label(name))
    if legend and is_log:
        _add_legend_of_log(ax, legend_entries)
    elif legend and legend_entries:
        _add_legend_of_models(ax, legend_entries)
    return ax


def _label_measures(ax: Axes, curves: list[Curve]) -> None:
    """Name each measure once on the y-axis, after those of the lines that the axes already hold."""
    titles = []
    if ax.lines:
        titles = [title for title in ax.get_ylabel().split(", ") if title]
    titles += [curve.title for curve in curves]
    distinct_titles = dict.fromkeys(titles)
    ax.set_ylabel(", ".join(distinct_titles), **PLAIN)


def _draw_against_depth(ax: Axes, curves: list[Curve], style: dict[str, Any]) -> LegendEntries:
    """Draw a line for each model, and return those with a name. A longer line on the axes keeps its ticks."""
    names_by_model = [curve.names for curve in curves]
    is_longest = all(np.size(line.get_xdata()) <= len(names_by_model[0]) for line in ax.lines)
    depths_by_model = set_depth_axis(ax, names_by_model, max_ticks=_MAX_TICKS, set_ticks=is_longest)

    colours = {} if _sets_colour(style) else _colours_from_other_panels(ax, curves)
    legend_entries = []
    for curve, depths in zip(curves, depths_by_model, strict=True):
        warn_if_guessed(curve.names)
        lines = ax.plot(depths, curve.values, **with_defaults(style, marker="o"))
        if curve.model in colours:
            lines[0].set_color(colours[curve.model])
        _draw_error_bands(ax, lines, depths, curve)
        if curve.model is not None:
            legend_entries.append((lines[0], curve.model))
    return legend_entries


def _sets_colour(style: dict[str, Any]) -> bool:
    return "c" in style or "color" in style


def _colours_from_other_panels(ax: Axes, curves: list[Curve]) -> dict[str, Any]:
    """Return the colour that each model has in the figure's other axes, and for each new model an unused one.

    The result is empty if those axes show none of the models.
    """
    from matplotlib import rcParams
    from matplotlib.colors import to_rgba

    drawn = {line.get_label(): line.get_color() for other in ax.figure.axes if other is not ax for line in other.lines}
    models = [curve.model for curve in curves if curve.model is not None]
    colours = {model: drawn[line_label(model)] for model in models if line_label(model) in drawn}
    if not colours:
        return {}
    palette = rcParams["axes.prop_cycle"].by_key().get("color", [])
    used = {to_rgba(colour) for colour in drawn.values()}
    unused = [colour for colour in palette if to_rgba(colour) not in used]
    new_models = [model for model in models if model not in colours]
    return colours | dict(zip(new_models, unused, strict=False))


def _add_legend_of_models(ax: Axes, legend_entries: LegendEntries) -> None:
    """Name the models in the legend, after the lines that it already names."""
    from matplotlib.lines import Line2D

    earlier = ax.get_legend()
    if earlier is not None:
        entries = zip(earlier.legend_handles, earlier.get_texts(), strict=True)
        kept = [(handle, text.get_text()) for handle, text in entries if isinstance(handle, Line2D)]
        legend_entries = kept + legend_entries
    if is_small(ax):  # Inside such axes, the legend would cover the lines.
        add_legend(ax, legend_entries, loc="lower left", bbox_to_anchor=(0, 1), frameon=False, **SMALL_LEGEND)
    else:
        add_legend(ax, legend_entries)


def _draw_against_steps(ax: Axes, curves: list[Curve], style: dict[str, Any]) -> LegendEntries:
    """Draw and return a line for each layer of each model. The colour tells the layer, and the dashes the model."""
    legend_entries = []
    for curve, line_style in zip(curves, cycle(_LINE_STYLES), strict=False):
        is_named = curve.model is not None
        curve_style = style
        if is_named and "ls" not in style:  # matplotlib refuses `linestyle` beside its alias `ls`.
            curve_style = with_defaults(style, linestyle=line_style)
        lines = ax.plot(curve.steps, curve.values, **curve_style)

        # The usual colours would differ between models, or repeat among many layers.
        if not _sets_colour(style) and (is_named or is_small(ax) or len(lines) > _DEFAULT_COLOUR_COUNT):
            _colour_by_depth(lines)
        _draw_error_bands(ax, lines, curve.steps, curve)

        prefix = f"{curve.model}: " if is_named else ""
        for line, label in zip(lines, labels_of(curve.names, max_label_length(ax)), strict=True):
            legend_entries.append((line, prefix + label))

    ax.set_xlabel("step")
    return legend_entries


def _add_legend_of_log(ax: Axes, legend_entries: LegendEntries) -> None:
    options: dict[str, Any] = {"fontsize": 8, "ncols": math.ceil(len(legend_entries) / _MAX_LEGEND_ROWS)}
    if is_small(ax):
        # There is room for one column. The colours follow the depth, so the layers that it skips can be inferred.
        _, height = inches_of(ax)
        rows = min(max(int(height / _INCHES_PER_SMALL_LEGEND_ROW), 2), len(legend_entries))
        legend_entries = [legend_entries[round(i)] for i in np.linspace(0, len(legend_entries) - 1, rows)]
        options = SMALL_LEGEND
    add_legend(ax, legend_entries, loc="upper left", bbox_to_anchor=(1, 1), frameon=False, **options)


def _colour_by_depth(lines: list[Line2D]) -> None:
    """Colour the lines of a model's layers from dark to light, leaving out the palest end of the colour map."""
    from matplotlib import colormaps

    for line, depth in zip(lines, np.linspace(0, 0.8, len(lines)), strict=True):
        line.set_color(colormaps["viridis"](depth))


def _draw_error_bands(ax: Axes, lines: list[Line2D], x: np.ndarray, curve: Curve) -> None:
    """Shade the curve's error, if it has one, on both sides of each of its lines."""
    if curve.error is None:
        return
    # Each of these arrays has a row for each line.
    lower_edges = (curve.values - curve.error).reshape(len(x), -1).T
    upper_edges = (curve.values + curve.error).reshape(len(x), -1).T
    for line, lower, upper in zip(lines, lower_edges, upper_edges, strict=True):
        ax.fill_between(x, lower, upper, color=line.get_color(), alpha=0.25, linewidth=0)
