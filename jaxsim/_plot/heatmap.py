"""The heat map of a matrix of scores."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from jaxsim._analysis.permutation import PairwisePermutationTest
from jaxsim._arithmetic import is_difference
from jaxsim._extras import requires_extra
from jaxsim._inputs.layers import warn_if_guessed
from jaxsim._measures.adapters import MeasureName
from jaxsim._measures.registry import MEASURES
from jaxsim._plot.figures import (
    PLAIN,
    SLANT,
    SMALL_TEXT,
    checked_values,
    is_small,
    label_margin,
    new_figure,
    set_name_ticks,
    title_of,
    use_small_text,
    with_defaults,
)
from jaxsim._results import LayerMatrix
from jaxsim._types import ArrayInput

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.image import AxesImage
    from matplotlib.text import Text

_INCHES_PER_CELL = 0.42
_MAX_ANNOTATED_LAYERS = 14  # With more layers a side, the numbers would clutter the picture.
_UNDEFINED_COLOUR = "0.8"  # matplotlib leaves NaN cells transparent, so they show the background in this grey.
_LUMINANCE_WEIGHTS = (0.3, 0.6, 0.1)  # How much red, green and blue add to a colour's perceived brightness.
_HATCH_STYLE: dict[str, Any] = {"fill": False, "edgecolor": ("tab:cyan", 0.55), "linewidth": 0}


def heatmap(
    result: LayerMatrix | PairwisePermutationTest,
    *,
    ax: Axes | None = None,
    p_values: ArrayInput | None = None,
    alpha: float = 0.05,
    annotate: bool | None = None,
    colorbar: bool = True,
    **style: Any,
) -> Axes:
    """Draw a matrix of scores, with a colour bar. Undefined cells are grey.

    A difference of two results is drawn from blue through white to red, on a scale that is centred on 0.

    On axes that are under about 3 inches wide, the text is smaller, and long names keep only their end.

    Args:
        result: A `LayerMatrix` without leading axes, or the result of `stats.pairwise_permutation_test`.
        ax: The axes to draw on. By default a new figure is made.
        p_values: A p-value for each cell. For a permutation test, the default is its family-wise p-values.
        alpha: The level of significance. Cells whose p-value exceeds it are hatched as not above chance.
        annotate: Whether to write the scores in the cells. By default they are written if they fit, for up to 14
            layers a side.
        colorbar: Whether to draw the colour bar. Panels that share one need the same `vmin` and `vmax`.
        **style: Options for matplotlib's `imshow`.

    Returns:
        The axes.

    Raises:
        TypeError: If `result` is of another class.
        ValueError: If the scores have leading axes, or `p_values` does not have their shape.
        ModuleNotFoundError: If matplotlib is not installed.

    Warns:
        JaxsimWarning: If the layers came with their names sorted, so that their true order is unknown.

    >>> x = np.random.default_rng(0).normal(size=(200, 8))
    >>> heatmap(jaxsim.pairwise([x, x**2])).figure.savefig(tmp_path / "cka.png")
    """
    with requires_extra("plot"):
        from matplotlib.patches import Patch, Rectangle

        from jaxsim._plot.fitting import NumbersThatFit

    if isinstance(result, PairwisePermutationTest):
        if p_values is None:
            p_values = result.adjusted_p_value
        result = LayerMatrix(result.value, rows=result.rows, columns=result.columns, measure=result.measure)
    values = checked_values(result, LayerMatrix, allowed_ndims=(2,))
    if p_values is not None:
        _check_shape_of_p_values(p_values, values.shape)
    warn_if_guessed(result.rows)
    if result.columns != result.rows:
        warn_if_guessed(result.columns)

    width, height = _figure_size(result)
    if ax is None:
        ax = new_figure(width, height).subplots()
    is_panel = is_small(ax)
    if is_panel:
        use_small_text(ax)
    if "norm" not in style:
        style = with_defaults(style, **_colour_range(values, result.measure))
    ax.set_facecolor(_UNDEFINED_COLOUR)
    colours = "RdBu_r" if is_difference(result.measure) else "magma"
    image = ax.imshow(values, **with_defaults(style, cmap=colours, aspect="auto", interpolation="nearest"))
    set_name_ticks(ax.xaxis, result.columns)
    set_name_ticks(ax.yaxis, result.rows)
    if colorbar:
        bar = ax.figure.colorbar(image, ax=ax)
        bar.set_label(title_of(result.measure), **PLAIN)
        if is_panel:
            use_small_text(bar.ax)

    if annotate:
        _write_scores(ax, image, values)
    elif annotate is None and max(values.shape) <= _MAX_ANNOTATED_LAYERS and not np.isnan(values).all():
        ax.add_artist(NumbersThatFit(ax, _write_scores(ax, image, values)))

    handles = []
    if np.isnan(values).any():
        handles.append(Patch(label="undefined", color=_UNDEFINED_COLOUR))
    if p_values is not None:
        is_at_chance = np.asarray(p_values) > alpha
        hatching: dict[str, Any] = _HATCH_STYLE | {"hatch": "//////" if is_panel else "///"}
        for row, column in np.argwhere(is_at_chance):
            ax.add_patch(Rectangle((column - 0.5, row - 0.5), width=1, height=1, **hatching))
        if is_at_chance.any():
            label = f"p > {alpha:g}" if is_panel else f"not above chance (p > {alpha:g})"
            handles.append(Patch(label=label, **hatching))
    if handles:
        size = SMALL_TEXT if is_panel else 8
        ax.legend(handles=handles, loc="lower right", bbox_to_anchor=(1, 1), frameon=False, borderpad=0, fontsize=size)
    return ax


def _check_shape_of_p_values(p_values: Any, shape: tuple[int, ...]) -> None:
    if np.shape(p_values) != shape:
        raise ValueError(f"p_values must have the matrix's shape {shape}, but has {np.shape(p_values)}.")


def _figure_size(matrix: LayerMatrix) -> tuple[float, float]:
    """Return a width and a height in inches. They grow with the cells, within limits, and with the longest labels."""
    row_count, column_count = matrix.shape
    # The constant terms leave room for short labels and the colour bar.
    width = np.clip(_INCHES_PER_CELL * column_count + 2.6, 4.5, 12)
    height = np.clip(_INCHES_PER_CELL * row_count + 1.6, 3.2, 12)
    row_margin = label_margin(matrix.rows)
    column_margin = label_margin(matrix.columns)
    return width + max(row_margin, column_margin), height + SLANT * column_margin


def _colour_range(values: np.ndarray, measure: str) -> dict[str, float]:
    """Return those ends of the colour bar that the measure decides, as options for `imshow`."""
    scores = values[np.isfinite(values)]
    if is_difference(measure):
        extent = np.abs(scores).max(initial=0) or 1  # Scores that are all 0 would leave the range empty.
        return {"vmin": -extent, "vmax": extent}
    if isinstance(measure, MeasureName):
        lowest, highest = measure.range
        ends = {"vmin": scores.min(initial=lowest), "vmax": scores.max(initial=highest)}
        return {name: end for name, end in ends.items() if np.isfinite(end)}
    if measure not in MEASURES:
        return {}
    # The bar covers all the scores, and 0. For a similarity it also covers 1.
    highest = scores.max(initial=0 if MEASURES[measure].is_distance else 1)
    return {"vmin": scores.min(initial=0), "vmax": highest or 1}


def _write_scores(ax: Axes, image: AxesImage, values: np.ndarray) -> list[Text]:
    """Write each defined score in its cell: in black on a light cell, and in white on a dark one."""
    rgb = np.asarray(image.to_rgba(values))[..., :3]
    is_light = rgb @ _LUMINANCE_WEIGHTS > 0.5
    numbers = []
    for row, column in np.argwhere(~np.isnan(values)):
        score = values[row, column]
        text = f"{score:.2f}" if abs(score) < 10 else f"{score:.3g}"
        colour = "black" if is_light[row, column] else "white"
        numbers.append(ax.text(column, row, text, ha="center", va="center", size=8, color=colour, in_layout=False))
    return numbers
