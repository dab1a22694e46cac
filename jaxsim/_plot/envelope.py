"""NBS against CKA."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from jaxsim._analysis.envelope import Discrepancy
from jaxsim._measures.bounds import Envelope
from jaxsim._plot.figures import (
    new_figure,
    styled,
)

if TYPE_CHECKING:
    from matplotlib.axes import Axes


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
    ax = ax or new_figure(4.8, 4.6).subplots()
    first = not ax.lines
    ax.scatter(cka, nbs, **styled(style, s=14, zorder=3, linewidths=0))
    if bounds:
        ax.vlines(cka, tight_lower, tight_upper, color="0.82", linewidth=0.8, label="tighter bounds" * first)
        ax.plot(np.tile(cka, 2), np.append(lower, upper), "_", color="0.45", ms=4, label="bounds of eq. 24" * first)
    if first:
        ax.plot([0, 1], [0, 1], "k--", linewidth=0.8, label="NBS = CKA")
    ax.set(xlabel="CKA", ylabel="NBS", xlim=(-0.02, 1.02), ylim=(-0.02, 1.02), aspect="equal")
    ax.legend(loc="lower right", fontsize=8)
    return ax
