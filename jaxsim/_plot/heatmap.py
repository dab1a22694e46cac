"""A matrix of scores."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from jaxsim._analysis.permutation import PairwisePermutationTest
from jaxsim._extras import needing
from jaxsim._inputs.layers import warn_if_guessed
from jaxsim._measures.registry import MEASURES
from jaxsim._plot.figures import (
    PLAIN,
    name_ticks,
    new_figure,
    room,
    styled,
    title_of,
    values_of,
)
from jaxsim._results import LayerMatrix

if TYPE_CHECKING:
    from matplotlib.axes import Axes


def heatmap(
    result: LayerMatrix | PairwisePermutationTest,
    *,
    ax: Axes | None = None,
    p_values: Any = None,
    alpha: float = 0.05,
    annotate: bool | None = None,
    **style: Any,
) -> Axes:
    """Draw a matrix of scores. Undefined cells are grey; `style` goes to `imshow`.

    Cells whose `p_values` exceed `alpha` are hatched as not above chance. A `pairwise_permutation_test` brings
    its family-wise p-values. `annotate` writes the scores, by default for up to 14 layers a side.

    >>> x = np.random.default_rng(0).normal(size=(200, 8))
    >>> heatmap(jaxsim.pairwise([x, x**2])).figure.savefig(tmp_path / "cka.png")
    """
    with needing("plot"):
        from matplotlib.patches import Patch, Rectangle

    if isinstance(result, PairwisePermutationTest):
        p_values = result.adjusted_p_value if p_values is None else p_values
        result = LayerMatrix(result.value, result.rows, result.columns, result.measure)
    values = values_of(result, LayerMatrix, (2,))
    if p_values is not None and np.shape(p_values) != values.shape:
        raise ValueError(f"p_values must have the matrix's shape {values.shape}, but has {np.shape(p_values)}.")
    for names in dict.fromkeys([result.rows, result.columns]):
        warn_if_guessed(names)
    width, height = np.clip(0.42 * np.array(values.shape[::-1]) + (2.6, 1.6), (4.5, 3.2), 12)
    width, height = width + max(map(room, (result.rows, result.columns))), height + 0.7 * room(result.columns)
    ax = ax or new_figure(width, height).subplots()
    if result.measure in MEASURES and "norm" not in style:
        top = np.nanmax(values, initial=0 if MEASURES[result.measure].is_distance else 1)
        style = {"vmin": np.nanmin(values, initial=0), "vmax": top or 1} | style
    ax.set_facecolor("0.8")
    image = ax.imshow(values, **styled(style, cmap="magma", aspect="auto", interpolation="nearest"))
    ax.figure.colorbar(image, ax=ax).set_label(title_of(result.measure), **PLAIN)
    name_ticks(ax.xaxis, result.columns)
    name_ticks(ax.yaxis, result.rows)
    if max(values.shape) <= 14 if annotate is None else annotate:
        light = np.asarray(image.to_rgba(values))[..., :3] @ (0.3, 0.6, 0.1) > 0.5
        for i, j in np.argwhere(~np.isnan(values)):
            text = f"{values[i, j]:.2f}" if abs(values[i, j]) < 10 else f"{values[i, j]:.3g}"
            ax.text(j, i, text, ha="center", va="center", size=8, color="black" if light[i, j] else "white")
    keys = [Patch(label="undefined", color="0.8")] * bool(np.isnan(values).any())
    if p_values is not None and np.any(np.asarray(p_values) > alpha):
        hatch: dict[str, Any] = {"fill": False, "hatch": "//", "edgecolor": ("tab:cyan", 0.55), "linewidth": 0}
        for i, j in np.argwhere(np.asarray(p_values) > alpha):
            ax.add_patch(Rectangle((j - 0.5, i - 0.5), 1, 1, **hatch))
        keys.append(Patch(label=f"not above chance (p > {alpha:g})", **hatch))
    if keys:
        ax.legend(handles=keys, loc="lower right", bbox_to_anchor=(1, 1), frameon=False, borderpad=0, fontsize=8)
    return ax
