"""Pictures of the results. They need matplotlib, which the extra `plot` installs."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from jaxsim._analysis.envelope import Discrepancy
from jaxsim._analysis.labels.profile import Profile
from jaxsim._analysis.permutation import PairwisePermutationTest
from jaxsim._measures.bounds import Envelope
from jaxsim._measures.registry import MEASURES
from jaxsim._results import LayerMatrix, LayerSeries, printable

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

__all__ = ["envelope", "heatmap", "profile", "series"]

_PLAIN: dict[str, Any] = {"parse_math": False, "usetex": False}  # layer names are text, whatever they hold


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
    from matplotlib.patches import Patch, Rectangle

    if isinstance(result, PairwisePermutationTest):
        p_values = result.adjusted_p_value if p_values is None else p_values
        result = LayerMatrix(result.value, result.rows, result.columns, result.measure)
    values = _values(result, LayerMatrix, (2,))
    if p_values is not None and np.shape(p_values) != values.shape:
        raise ValueError(f"p_values must have the matrix's shape {values.shape}, but has {np.shape(p_values)}.")
    width, height = np.clip(0.42 * np.array(values.shape[::-1]) + (2.6, 1.6), (4.5, 3.2), 12)
    ax = (
        ax
        or _figure(
            width + max(map(_room, (result.rows, result.columns))), height + 0.7 * _room(result.columns)
        ).subplots()
    )
    if result.measure in MEASURES and "norm" not in style:
        kind = MEASURES[result.measure]
        top = np.nanmax(values, initial=0) if kind.distance else np.nanmax(values, initial=kind.range[1])
        style = {"vmin": np.nanmin(values, initial=0), "vmax": top or 1} | style
    ax.set_facecolor("0.8")
    image = ax.imshow(values, **_styled(style, cmap="magma", aspect="auto", interpolation="nearest"))
    ax.figure.colorbar(image, ax=ax).set_label(_title(result.measure), **_PLAIN)
    _name_ticks(ax.xaxis, result.columns)
    _name_ticks(ax.yaxis, result.rows)
    if max(values.shape) <= 14 if annotate is None else annotate:
        light = np.asarray(image.to_rgba(values))[..., :3] @ (0.3, 0.6, 0.1) > 0.5
        for i, j in np.argwhere(~np.isnan(values)):
            text = f"{values[i, j]:.2f}" if abs(values[i, j]) < 10 else f"{values[i, j]:.3g}"
            ax.text(j, i, text, ha="center", va="center", size=8, color="black" if light[i, j] else "white")
    keys = [Patch(label="undefined", color="0.8")] * bool(np.isnan(values).any())
    if p_values is not None:
        hatch: dict[str, Any] = {"fill": False, "hatch": "//", "edgecolor": ("tab:cyan", 0.55), "linewidth": 0}
        for i, j in np.argwhere(np.asarray(p_values) > alpha):
            ax.add_patch(Rectangle((j - 0.5, i - 0.5), 1, 1, **hatch))
        keys.append(Patch(label=f"not above chance (p > {alpha:g})", **hatch))
    if keys:
        ax.legend(handles=keys, loc="lower right", bbox_to_anchor=(1, 1), frameon=False, borderpad=0, fontsize=8)
    return ax


def series(result: LayerSeries, *, ax: Axes | None = None, **style: Any) -> Axes:
    """Draw scores against depth; `style` goes to `plot`. A series logged over steps gets a line for each layer.

    A point of `adjacent` stands at the later of its two layers. Series on one `ax` meet by position, and the
    longest names the ticks.

    >>> x = np.random.default_rng(0).normal(size=(200, 8))
    >>> series(jaxsim.adjacent([x, np.tanh(x), x**2])).get_ylabel()
    'CKA'
    """
    values = _values(result, LayerSeries, (1, 2))
    ax = ax or _figure(6 + 0.7 * _room(result.names), 3.5 + 0.7 * _room(result.names)).subplots()
    measures = dict.fromkeys([*filter(None, ax.get_ylabel().split(", ") if ax.lines else ()), _title(result.measure)])
    if values.ndim == 1:
        if all(np.size(line.get_xdata()) <= len(values) for line in ax.lines):
            _name_ticks(ax.xaxis, result.names, 30)
        ax.plot(values, **_styled(style, marker="o"))
    else:
        legend = ax.legend(ax.plot(values, **style), ["?"] * len(result.names))
        for text, name in zip(legend.get_texts(), _labels(result.names), strict=True):
            text.set(text=name, **_PLAIN)
    ax.set_xlabel("layer" if values.ndim == 1 else "step")
    ax.set_ylabel(", ".join(measures), **_PLAIN)
    return ax


def envelope(result: Envelope | Discrepancy, *, ax: Axes | None = None, bounds: bool = True, **style: Any) -> Axes:
    """Draw NBS against CKA for each pair; `style` goes to `scatter`.

    With `bounds`, each point's bar spans its tighter bounds, and its ticks mark those of eq. 24.

    >>> x = np.random.default_rng(0).normal(size=(200, 8))
    >>> envelope(jaxsim.discrepancy([x, x[:, :4], x**2])).get_ylabel()
    'NBS'
    """
    found = result.envelope if isinstance(result, Discrepancy) else result
    if not isinstance(found, Envelope):
        raise TypeError(f"result must come from envelope or discrepancy, but is a {type(result).__name__}.")
    distinct = np.triu_indices(len(result.rows), 1) if isinstance(result, Discrepancy) and result.within else ...
    cka, nbs, *_, lower, upper, tight_lower, tight_upper = (np.asarray(x)[distinct].ravel() for x in found)
    ax = ax or _figure(4.8, 4.6).subplots()
    first = not ax.lines
    ax.scatter(cka, nbs, **_styled(style, s=14, zorder=3, linewidths=0))
    if bounds:
        ax.vlines(cka, tight_lower, tight_upper, color="0.82", linewidth=0.8, label="tighter bounds" * first)
        ax.plot(np.tile(cka, 2), np.append(lower, upper), "_", color="0.45", ms=4, label="bounds of eq. 24" * first)
    if first:
        ax.plot([0, 1], [0, 1], "k--", linewidth=0.8, label="NBS = CKA")
    ax.set(xlabel="CKA", ylabel="NBS", xlim=(-0.02, 1.02), ylim=(-0.02, 1.02), aspect="equal")
    ax.legend(loc="lower right", fontsize=8)
    return ax


def profile(result: Profile, *, figure: Figure | None = None) -> Figure:
    """Draw each measure against depth with its chance level, and Order for each k.

    A red line in every panel marks the sharpest drop: the two adjacent layers with the lowest CKA.

    >>> x = np.random.default_rng(0).normal(size=(200, 8))
    >>> profile(jaxsim.profile([x, np.tanh(x), x[:, :2]], x[:, 0] > 0)).savefig(tmp_path / "profile.png")
    """
    if not isinstance(result, Profile):
        raise TypeError(f"result must come from jaxsim.profile, but is a {type(result).__name__}.")
    figure = figure or _figure(13 + 2 * _room(result.names), 7 + 1.4 * _room(result.names))
    panels = steps, fisher, cosine, ratio, entropy, order = figure.subplots(2, 3).ravel()
    between, cka = np.arange(len(result.names) - 1) + 0.5, np.asarray(result.adjacent_cka)
    steps.plot(between, cka, "o-", label="CKA")
    steps.plot(between, result.adjacent_nbs, "s-", label="NBS")
    for ax, values in (
        (fisher, result.fisher_ratio),
        (cosine, result.cosine_separation),
        (ratio, result.participation_ratio),
    ):
        ax.plot(values, "o-")
    cosine.axhline(1, color="0.4", linestyle=":", label="chance")
    for i, k in enumerate(result.k):
        (line,) = entropy.plot(result.label_entropy[:, i], ".-", label=f"k = {k}")
        entropy.axhline(float(result.label_entropy_chance[i]), color=line.get_color(), linestyle=":")
    entropy.plot([], [], ":", color="0.4", label="chance")
    orders = np.asarray(result.label_order).T
    order.set_facecolor("0.8")
    image = order.imshow(orders, aspect="auto", origin="lower", vmin=np.nanmin(orders, initial=0), vmax=1)
    figure.colorbar(image, ax=order)
    order.set_yticks(range(len(result.k)), list(map(str, result.k)))
    order.set_ylabel("k")
    titles = "Similarity of adjacent layers", "Fisher ratio", "Cosine separation", "Participation ratio"
    for ax, title in zip(panels, (*titles, "Local label entropy (bits)", "Order (0 is chance)"), strict=True):
        if np.isfinite(cka).any():
            label = "sharpest drop in CKA" * (ax is steps)
            ax.axvline(between[np.nanargmin(cka)], color="tab:red", linestyle="--", linewidth=1, label=label)
        ax.set(title=title, xlabel="layer", xlim=(-0.5, len(result.names) - 0.5))
        _name_ticks(ax.xaxis, result.names, 17)
    for ax in (steps, cosine, entropy):
        ax.legend(fontsize=8)
    return figure


def _styled(style: dict[str, Any], **defaults: Any) -> dict[str, Any]:
    return defaults | style


def _figure(width: float, height: float) -> Figure:
    import matplotlib.pyplot as plt

    return plt.figure(figsize=(width, height), layout="constrained")


def _title(measure: str) -> str:
    return MEASURES[measure].title if measure in MEASURES else measure


def _values(result: Any, kind: type, axes: tuple[int, ...]) -> np.ndarray:
    if not isinstance(result, kind):
        raise TypeError(f"result must be a {kind.__name__}, but is a {type(result).__name__}.")
    values = np.asarray(result)
    if values.ndim not in axes:
        raise ValueError(f"The values have shape {values.shape}. Pick one step: jax.tree.map(lambda v: v[-1], result).")
    return values


def _labels(names: Sequence[str]) -> list[str]:
    """Long names lose their start, and gain their position if that makes two alike."""
    short = [printable(name if len(name) <= 40 else f"…{name[-39:]}") for name in names]
    return [f"{i}: {name}" if short.count(name) > 1 else name for i, name in enumerate(short)]


def _room(names: Sequence[str]) -> float:
    """The inches that labels take beyond those of a short name."""
    return 0.08 * max(max(map(len, _labels(names))) - 6, 0)


def _name_ticks(axis: Any, names: Sequence[str], at_most: int = 40) -> None:
    step = -(-len(names) // at_most)
    labels = _labels(names)[::step]
    slanted = axis.axis_name == "x" and (max(map(len, labels)) > 3 or len(labels) > 20)
    style = {"rotation": 45, "ha": "right", "rotation_mode": "anchor"} if slanted else {}
    axis.set_ticks(range(0, len(names), step), labels, size=8 if len(labels) > 14 else None, **style, **_PLAIN)
