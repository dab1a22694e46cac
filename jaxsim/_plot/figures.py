"""What the pictures share: new figures, the check of a result, and the names of layers as ticks and legends."""

from __future__ import annotations

import math
import re
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from jaxsim._arithmetic import is_difference
from jaxsim._extras import requires_extra
from jaxsim._measures.registry import MEASURES
from jaxsim._results import printable

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure
    from matplotlib.lines import Line2D

# With these options, matplotlib draws a layer's name as plain text, whatever characters it holds.
PLAIN: dict[str, Any] = {"parse_math": False, "usetex": False}

# The height that a slanted label takes, as a share of its length: about sin 45°.
SLANT = 0.7

# These describe one layer, and so are not among the registered measures.
_TITLES_OF_STATISTICS = {
    "cosine_separation": "cosine separation",
    "effective_rank": "effective rank",
    "fisher_ratio": "Fisher ratio",
    "label_entropy": "label entropy",
    "label_order": "label order",
    "participation_ratio": "participation ratio",
    "probe_accuracy": "probe accuracy",
}

_MAX_LABEL_LENGTH = 40  # A longer label would crowd out the picture.
_SHORT_LABEL_LENGTH = 6  # The base size of each figure has room for a label of this length.
_INCHES_PER_CHARACTER = 0.08

# Beyond these limits, the labels of an axis would run into each other. They are then slanted, or set smaller.
_MAX_UPRIGHT_LABEL_LENGTH = 3
_MAX_FULL_SIZE_LABELS = 14

# The labels of two ticks stand this many times their size apart: where one is above the other, where they are slanted,
# and for each character where they are upright and side by side.
_LINE_SPACING = 1.3
_SLANTED_SPACING = 1.7
_CHARACTER_SPACING = 0.7

# Axes that are narrower than this, in inches, are a panel of a paper. They get smaller text, and the names of layers
# may take only this share of their width.
_SMALL_WIDTH = 2.9
SMALL_TEXT = 7
SMALL_LEGEND: dict[str, Any] = {"fontsize": SMALL_TEXT - 1, "handlelength": 1.2, "borderpad": 0.2, "labelspacing": 0.3}
_SMALL_LABEL_SHARE = 0.3
_INCHES_PER_SMALL_CHARACTER = 0.055


def inches_of(artist: Any) -> tuple[float, float]:
    """Return the width and the height of axes or of a figure. Those of axes may still change with the layout."""
    dpi = artist.figure.dpi
    return artist.bbox.width / dpi, artist.bbox.height / dpi


def is_small(ax: Axes) -> bool:
    width, _ = inches_of(ax)
    return width < _SMALL_WIDTH


def use_small_text(ax: Axes) -> None:
    """Shrink the labels of the axes and of their ticks. Text that is smaller already stays as it is."""
    for axis in (ax.xaxis, ax.yaxis):
        axis.label.set_fontsize(min(SMALL_TEXT + 1, float(axis.label.get_fontsize())))
        axis.set_tick_params(labelsize=min(SMALL_TEXT, _tick_size(axis)), length=2, pad=2)
        axis.get_offset_text().set_fontsize(SMALL_TEXT)


def _tick_size(axis: Any) -> float:
    (tick,) = axis.get_major_ticks(1)
    return tick.label1.get_fontsize()


def max_label_length(ax: Axes) -> int:
    """Return the characters of a layer's name that leave these axes their room."""
    if not is_small(ax):
        return _MAX_LABEL_LENGTH
    width, _ = inches_of(ax)
    return max(int(_SMALL_LABEL_SHARE * width / _INCHES_PER_SMALL_CHARACTER), _SHORT_LABEL_LENGTH)


def with_defaults(style: dict[str, Any], **defaults: Any) -> dict[str, Any]:
    """Return the user's `style`, with `defaults` for the options that it does not set."""
    return defaults | style


def new_figure(width: float, height: float) -> Figure:
    """Make a pyplot figure of this size in inches."""
    with requires_extra("plot"):
        import matplotlib.pyplot as plt

    return plt.figure(figsize=(width, height), layout="constrained")


def title_of(measure: str) -> str:
    """Return the title of a built-in measure, such as "CKA" for "cka". Any other name is its own title."""
    if is_difference(measure):
        return " ".join(map(title_of, measure.split(" ")))
    if measure in MEASURES:
        return MEASURES[measure].title
    return _TITLES_OF_STATISTICS.get(measure, measure)


def checked_values(result: Any, result_class: type, allowed_ndims: tuple[int, ...]) -> np.ndarray:
    """Return the values of `result` as a NumPy array, after checking its class and its number of axes."""
    if not isinstance(result, result_class):
        raise TypeError(f"result must be a {result_class.__name__}, but is a {type(result).__name__}.")
    values = np.asarray(result)
    if values.ndim not in allowed_ndims:
        raise ValueError(f"The values have shape {values.shape}. Pick one step: jax.tree.map(lambda v: v[-1], result).")
    return values


def labels_of(names: Sequence[str], max_length: int = _MAX_LABEL_LENGTH) -> list[str]:
    """Return a label for each name. Long names lose their start, and gain their position if that makes two alike."""
    labels = [printable(_shortened(name, max_length)) for name in names]
    return [f"{position}: {label}" if labels.count(label) > 1 else label for position, label in enumerate(labels)]


def _shortened(name: str, max_length: int) -> str:
    """Keep the end of a long name, from the start of one of its parts if there is one."""
    if len(name) <= max_length:
        return name
    kept_length = max_length - 1  # The ellipsis takes one character.
    whole_parts = re.search(r"[./](.+)", name[-kept_length - 1 :])
    return f"…{whole_parts.group(1) if whole_parts else name[-kept_length:]}"


def label_margin(names: Sequence[str]) -> float:
    """Return the inches that the longest label of these names takes beyond those of a short label."""
    longest = max(len(label) for label in labels_of(names))
    return _INCHES_PER_CHARACTER * max(longest - _SHORT_LABEL_LENGTH, 0)


def set_name_ticks(axis: Any, names: Sequence[str], max_ticks: int = 40) -> None:
    """Label the positions 0, 1, ... of an x-axis or y-axis with `names`. Ticks are skipped evenly where they crowd."""
    from jaxsim._plot.fitting import SpacedTicks

    stride = math.ceil(len(names) / max_ticks)
    labels = labels_of(names, max_label_length(axis.axes))[::stride]
    size = _tick_size(axis)
    if len(labels) > _MAX_FULL_SIZE_LABELS:
        size = min(size, 8)

    style: dict[str, Any] = {}
    longest = max(len(label) for label in labels)
    if axis.axis_name == "y":
        spacing = _LINE_SPACING
    elif longest > _MAX_UPRIGHT_LABEL_LENGTH:
        spacing = _SLANTED_SPACING
        style = {"rotation": 45, "ha": "right", "rotation_mode": "anchor"}
    else:
        spacing = _CHARACTER_SPACING * (longest + 0.5)
    axis.set_ticks(range(0, len(names), stride), labels, size=size, **style, **PLAIN)
    axis.set_major_locator(SpacedTicks(len(names), stride, spacing * size))


def set_depth_axis(
    ax: Axes, names_by_model: Sequence[Sequence[str]], *, max_ticks: int, set_ticks: bool = True
) -> list[np.ndarray]:
    """Label the x-axis with the depth, and return where the layers of each model stand on it.

    Models of different depths are placed by relative depth, from 0 to 1, and others by position. The ticks show the
    layers' names only if all models share them.
    """
    depths = {len(names) for names in names_by_model}
    if len(depths) > 1:
        ax.set_xlabel("relative depth")
        return [np.linspace(0, 1, len(names)) for names in names_by_model]

    if len(set(names_by_model)) == 1:
        ax.set_xlabel("layer")
        tick_names = names_by_model[0]
    else:
        ax.set_xlabel("position")
        tick_names = [str(position) for position in range(len(names_by_model[0]))]
    if set_ticks:
        set_name_ticks(ax.xaxis, tick_names, max_ticks)
    return [np.arange(len(names)) for names in names_by_model]


def line_label(name: str) -> str:
    """Return a label for a line, from which matplotlib's own `legend` shows the name as text and not as a formula."""
    return printable(name).replace("$", r"\$")


def add_legend(owner: Axes | Figure, entries: Sequence[tuple[Line2D, str]], **options: Any) -> None:
    """Add a legend of lines and their names, which it shows as plain text.

    matplotlib would hide a name that starts with "_", and set one with "$" as a formula. So the legend is made with
    placeholders, and the names are filled in afterwards.
    """
    lines = [line for line, _ in entries]
    names = [name for _, name in entries]
    placeholders = ["?"] * len(names)
    legend = owner.legend(lines, placeholders, **options)
    for text, name in zip(legend.get_texts(), names, strict=True):
        text.set(text=printable(name), **PLAIN)
