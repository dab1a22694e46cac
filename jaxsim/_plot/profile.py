"""Class structure against depth."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, cast

import numpy as np

from jaxsim._analysis.labels.profile import Profile
from jaxsim._plot.figures import (
    depths,
    legend,
    new_figure,
    room,
)

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_TITLES = "Similarity of adjacent layers", "Fisher ratio", "Cosine separation", "Participation ratio"
_TITLES += "Local label entropy (bits)", "Order (0 is chance)"
_CHANCE: dict[str, Any] = {"color": "0.4", "linestyle": ":", "label": "chance"}


def profile(result: Profile | Mapping[str, Profile], *, figure: Figure | None = None) -> Figure:
    """Draw each measure against depth, and Order for each k. Cosine separation and entropy have a line for chance.

    A red line in every panel marks the sharpest drop: the two adjacent layers with the lowest CKA. A mapping names
    several models, which get a line each, at the middle k that they share, and meet by relative depth.

    >>> x = np.random.default_rng(0).normal(size=(200, 8))
    >>> profile(jaxsim.profile([x, np.tanh(x), x[:, :2]], x[:, 0] > 0)).savefig(tmp_path / "profile.png")
    """
    models = list(result.values()) if isinstance(result, Mapping) and result else [result]
    for model in models:
        if not isinstance(model, Profile):
            raise TypeError(f"result must come from jaxsim.profile, but is a {type(model).__name__}.")
    names = [cast(Profile, model).names for model in models]
    space = room(names[0]) * (len(set(names)) == 1)
    figure = figure or new_figure(13 + 2 * space, 7 + 1.4 * space)
    panels = figure.subplots(2, 3).ravel()
    for ax, title in zip(panels, _TITLES, strict=True):
        ax.set_title(title)
    places, *_ = [depths(ax, names, 17) for ax in panels]
    panels[2].axhline(1, **_CHANCE)
    if isinstance(result, Profile):
        _one_model(result, figure, panels)
    else:
        _several_models(result, panels, places)
    return figure


def _one_model(result: Profile, figure: Figure, panels: Any) -> None:
    steps, _, cosine, _, entropy, order = panels
    between, cka = np.arange(len(result.names) - 1) + 0.5, np.asarray(result.adjacent_cka)
    steps.plot(between, cka, "o-", label="CKA")
    steps.plot(between, result.adjacent_nbs, "s-", label="NBS")
    for ax, values in zip(panels[1:], _by_layer(result), strict=False):
        ax.plot(values, "o-")
    for i, k in enumerate(result.k):
        (line,) = entropy.plot(result.label_entropy[:, i], ".-", label=f"k = {k}")
        entropy.axhline(float(result.label_entropy_chance[i]), color=line.get_color(), linestyle=":")
    entropy.plot([], [], **_CHANCE)
    orders = np.asarray(result.label_order).T
    order.set_facecolor("0.8")
    image = order.imshow(orders, aspect="auto", origin="lower", vmin=np.nanmin(orders, initial=0), vmax=1)
    figure.colorbar(image, ax=order)
    order.set_yticks(range(len(result.k)), list(map(str, result.k)))
    order.set_ylabel("k")
    for ax in panels:
        if np.isfinite(cka).any():
            label = "sharpest drop in CKA" * (ax is steps)
            ax.axvline(between[np.nanargmin(cka)], color="tab:red", linestyle="--", linewidth=1, label=label)
        ax.set_xlim(-0.5, len(result.names) - 0.5)
    for ax in (steps, cosine, entropy):
        ax.legend(fontsize=8)


def _several_models(models: Mapping[str, Profile], panels: Any, places: list[np.ndarray]) -> None:
    steps, fisher, cosine, _, entropy, order = panels
    shared = sorted(set.intersection(*(set(model.k) for model in models.values())))
    if not shared:
        raise ValueError(f"The profiles need a k in common, but have {[model.k for model in models.values()]}.")
    k, keys = shared[len(shared) // 2], []
    for number, ((name, model), x) in enumerate(zip(models.items(), places, strict=True)):
        colour, at, between = f"C{number}", model.k.index(k), (x[1:] + x[:-1]) / 2
        steps.plot(between, model.adjacent_cka, "o-", between, model.adjacent_nbs, "s--", color=colour, ms=4)
        curves = (*_by_layer(model), model.label_entropy[:, at], model.label_order[:, at])
        lines = [ax.plot(x, y, "o-", color=colour, ms=4)[0] for ax, y in zip(panels[1:], curves, strict=True)]
        entropy.axhline(float(model.label_entropy_chance[at]), **_CHANCE | {"label": "chance" * (number == 0)})
        keys.append((lines[0], str(name)))
    for form, label in (("o-", "CKA"), ("s--", "NBS")):
        steps.plot([], [], form, color="0.4", ms=4, label=label)
    for ax in (entropy, order):
        ax.set_title(f"{ax.get_title()}, k = {k}")
    for ax in (steps, cosine, entropy):
        ax.legend(fontsize=8)
    legend(fisher, keys)


def _by_layer(result: Profile) -> tuple[Any, ...]:
    return result.fisher_ratio, result.cosine_separation, result.participation_ratio
