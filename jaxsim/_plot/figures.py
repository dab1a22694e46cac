"""What the pictures share: their size, and names as text."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from jaxsim._extras import needing
from jaxsim._measures.registry import MEASURES
from jaxsim._results import printable

if TYPE_CHECKING:
    from matplotlib.figure import Figure


PLAIN: dict[str, Any] = {"parse_math": False, "usetex": False}  # layer names are text, whatever they hold


def styled(style: dict[str, Any], **defaults: Any) -> dict[str, Any]:
    return defaults | style


def new_figure(width: float, height: float) -> Figure:
    with needing("plot"):
        import matplotlib.pyplot as plt

    return plt.figure(figsize=(width, height), layout="constrained")


def title_of(measure: str) -> str:
    return MEASURES[measure].title if measure in MEASURES else measure


def values_of(result: Any, kind: type, axes: tuple[int, ...]) -> np.ndarray:
    if not isinstance(result, kind):
        raise TypeError(f"result must be a {kind.__name__}, but is a {type(result).__name__}.")
    values = np.asarray(result)
    if values.ndim not in axes:
        raise ValueError(f"The values have shape {values.shape}. Pick one step: jax.tree.map(lambda v: v[-1], result).")
    return values


def labels_of(names: Sequence[str]) -> list[str]:
    """Long names lose their start, and gain their position if that makes two alike."""
    short = [printable(name if len(name) <= 40 else f"…{name[-39:]}") for name in names]
    return [f"{i}: {name}" if short.count(name) > 1 else name for i, name in enumerate(short)]


def room(names: Sequence[str]) -> float:
    """The inches that labels take beyond those of a short name."""
    return 0.08 * max(max(map(len, labels_of(names))) - 6, 0)


def name_ticks(axis: Any, names: Sequence[str], at_most: int = 40) -> None:
    step = -(-len(names) // at_most)
    labels = labels_of(names)[::step]
    slanted = axis.axis_name == "x" and (max(map(len, labels)) > 3 or len(labels) > 20)
    style = {"rotation": 45, "ha": "right", "rotation_mode": "anchor"} if slanted else {}
    axis.set_ticks(range(0, len(names), step), labels, size=8 if len(labels) > 14 else None, **style, **PLAIN)


def depths(ax: Any, models: Sequence[Sequence[str]], at_most: int, ticks: bool = True) -> list[np.ndarray]:
    """Where the layers of each model stand on the x-axis, which this labels. Only shared names become ticks."""
    if len(set(map(len, models))) > 1:
        ax.set_xlabel("relative depth")
        return [np.linspace(0, 1, len(names)) for names in models]
    shared = len(set(models)) == 1
    ax.set_xlabel("layer" if shared else "position")
    if ticks:
        name_ticks(ax.xaxis, models[0] if shared else list(map(str, range(len(models[0])))), at_most)
    return [np.arange(len(names)) for names in models]


def legend(ax: Any, keys: Sequence[tuple[Any, str]], **options: Any) -> None:
    """Of lines and their names. matplotlib would hide one that starts with "_", and set "$" as a formula."""
    lines, names = zip(*keys, strict=True)
    for text, name in zip(ax.legend(lines, ["?"] * len(names), **options).get_texts(), names, strict=True):
        text.set(text=printable(name), **PLAIN)
