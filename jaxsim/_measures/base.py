"""What the engine knows of a measure: its traits, and the steps that each kind of measure supplies.

Every measure gives one number for each pair of layers, the *core*, which `finish` turns into a score. Users' own
measures have a smaller interface, in `interface.py`, and `adapters.py` fits them to this one.
"""

from collections.abc import Sequence, Set
from dataclasses import field
from typing import Any, Literal, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from jaxsim._linalg.basics import safe_divide, safe_sqrt, sum_squares, with_value
from jaxsim._linalg.centring import RowMask
from jaxsim._linalg.nuclear import Solver
from jaxsim._linalg.spectra import Basis

Invariance = Literal["translation", "rotation", "padding", "scale", "row scale", "linear map"]

Finished = tuple[Float[Array, "..."], Bool[Array, "..."]]
"""Scores that are finite and have finite derivatives, and for each whether it is defined."""


class Summary(NamedTuple):
    """What is known of each layer alone. `trace` and `terms` describe the centred layer divided by `scale`."""

    scale: Float[Array, "..."]
    finite: Bool[Array, "..."]
    trace: Float[Array, "..."]
    terms: Any = ()
    """The few numbers that the measure keeps of a layer, such as CKA's ‖K‖²."""

    def take(self, layers: Any) -> "Summary":
        return jax.tree.map(lambda values: values[layers], self)


class Sums(NamedTuple):
    """All that the scores of some pairs need: each pair's core, and the summaries of its two layers."""

    core: Any
    x: Summary
    y: Summary
    samples: Array
    """The number of counted rows."""
    same: Any = None
    """Where a layer meets itself, so that the score is the measure's `diagonal`. The core is not computed there."""

    @staticmethod
    def of_pairs(cores: Array, layers: Summary, pairs: Sequence[tuple[int, int]], samples: Array) -> "Sums":
        """Join the pairs' cores with their layers' entries of a summary, whose places the `pairs` give."""

        def summary_at(places: Sequence[int]) -> Summary:
            # JAX 0.12 cannot differentiate a constant array of indices in a `shard_map` over some of a mesh's axes.
            return jax.tree.map(lambda values: jnp.stack([values[place] for place in places]), layers)

        x_places, y_places = zip(*pairs, strict=True)
        same = np.equal(x_places, y_places)
        return Sums(cores, summary_at(x_places), summary_at(y_places), samples, same if same.any() else None)


def option(default: Any, help: str, choices: tuple[Any, ...] | None = None) -> Any:
    """Declare a field of a measure. It becomes a keyword wherever the measure is named, and a flag of the command."""
    return field(default=default, metadata={"help": help, "choices": choices})


def cosine_score(core: Array, x_square: Array, y_square: Array, bounds: tuple[float, float]) -> Finished:
    """Return core / √(x_square · y_square), with rounding error beyond the `bounds` removed."""
    norms = safe_sqrt(x_square) * safe_sqrt(y_square)
    value = safe_divide(core, norms)
    is_identical = (core == x_square) & (core == y_square)
    return with_value(value, jnp.where(is_identical, 1, jnp.clip(value, *bounds))), norms > 0


class BaseMeasure:
    """The traits of a measure. Subclasses are frozen dataclasses whose fields are their options."""

    name: str
    title: str
    """The label for plots."""
    invariances: Set[Invariance]
    """What may be done to either layer without changing the score. "padding" adds features that are zero."""
    symmetric: bool = True
    is_distance: bool = False
    range: tuple[float, float] = (0, 1)
    diagonal: float | None = None
    """The score of every layer with itself, if that is known."""
    derivatives: int = 2
    """How often the score can be differentiated: 0, 1 or 2 times."""
    min_rows: int = 2
    """With fewer counted rows, the score is undefined."""
    weighs_rows: bool = True
    """False for a score that counts its rows, where weights cannot both act as repeats and be scaled freely."""
    also_undefined: str | None = None
    """Why a layer that is finite and not constant can still have no score."""
    traced: tuple[str, ...] = ()
    """The options that may be traced, and that change without a new compilation."""

    def __init_subclass__(cls) -> None:
        """Register the measure as a pytree, whose leaves are its `traced` options."""

        def flatten(measure: BaseMeasure) -> tuple[list[Any], tuple]:
            options = vars(measure)
            static = tuple(item for item in options.items() if item[0] not in cls.traced)
            return [options[name] for name in cls.traced], static

        def unflatten(static: tuple, leaves: Any) -> BaseMeasure:
            measure = object.__new__(cls)  # JAX passes placeholders, which `__post_init__` would refuse.
            vars(measure).update(static)
            vars(measure).update(zip(cls.traced, leaves, strict=True))
            return measure

        jax.tree_util.register_pytree_node(cls, flatten, unflatten)

    @property
    def centred(self) -> bool:
        """Whether the layers arrive centred and divided by their scale. Otherwise they arrive raw."""
        return "translation" in self.invariances

    @property
    def may_pad(self) -> bool:
        """Whether the engine may pad layers with zero columns, so that several widths share a compiled loop."""
        return "padding" in self.invariances

    def finish(self, sums: Sums) -> Finished:
        """Turn the sums into scores. By default the terms are the layers' cores with themselves."""
        return cosine_score(sums.core, sums.x.terms, sums.y.terms, self.range)

    def score(self, sums: Sums, undefined: float | None = None) -> Float[Array, "..."]:
        """Return the scores, with `undefined` (by default NaN) where there is none.

        NaN or infinity in a layer gives NaN whatever `undefined` is.
        """
        value, is_defined = self.finish(sums)
        if sums.same is not None and self.diagonal is not None:
            value = jnp.where(sums.same, self.diagonal, value)
        is_defined = is_defined & (sums.samples >= self.min_rows)
        value = jnp.where(is_defined, value, np.nan if undefined is None else undefined)
        return jnp.where(sums.x.finite & sums.y.finite, value, jnp.nan)


class BreaksTies:
    """A mixin for the measures whose score depends on the order of the rows where there are ties."""

    tie_warning: str
    """What to say where there are many ties, with the fields `layer`, `share` and `measure`."""

    def tied_shares(self, sums: Sums) -> Float[Array, "pairs 2"]:
        """Return the share of each pair's x, and of its y, that is in ties."""
        raise NotImplementedError


class LayerMoments(Protocol):
    """One centred layer X, divided by its scale. Arrays, a stream's state and a Gram matrix can each supply this."""

    def covariance(self, axes: Float[Array, "d r"] | None = None) -> Float[Array, "r r"]:
        """Return XᵀX, or that of X @ axes."""
        ...

    def spectrum(self) -> tuple[Float[Array, " r"], Float[Array, "d r"]]:
        """Return the singular values of X, largest first, and its right singular vectors as columns, as constants."""
        ...

    def basis(self) -> Basis:
        """Return the spectrum of X with all columns at one norm, as a constant, for a measure that whitens."""
        ...


class LayerFacts(NamedTuple):
    """What else `prepare` may want to know of a layer."""

    role: int
    """0 for x and 1 for y. A set that meets itself is prepared once, as x, unless only one role is mapped."""
    samples: Array
    scale: Float[Array, ""]
    finite: Bool[Array, ""]
    trace: Float[Array, ""]
    offset: Float[Array, ""]
    """The squared norm of the mean that was removed, in units of the scale. It is 0 where that is not known."""
    is_rotated: bool
    """Whether the route has rotated the layer, so that a small column may be rounding error and not a small unit."""


class Prepared(NamedTuple):
    """What `prepare` makes of one layer."""

    axes: Float[Array, "d r"] | None = None
    """The map that the layer's features go through before any product, in the roles that the measure `maps`."""
    terms: Any = ()
    """Arrays of the same shapes for every layer. They reach `compare` and `finish` in the layer's `Summary`."""
    details: Any = ()
    """Arrays whose shapes may depend on the layer's width. They reach only `compare`."""


class PairBatch(NamedTuple):
    """What is known of the pairs that `compare` gets at once. Every array but `samples` has an entry a pair."""

    x: Summary
    y: Summary
    x_details: Any
    y_details: Any
    samples: Array


class MomentMeasure(BaseMeasure):
    """A function of the layers' XᵀX, YᵀY and XᵀY: `prepare` once a layer, `compare` once a pair, then `finish`."""

    maps: tuple[int, ...] = ()
    """The roles for which `prepare` gives axes. Their columns should fall in size, if the measure has a solver."""
    whitens: tuple[int, ...] = ()
    """The roles in which every direction counts alike, however small the units of its columns."""
    saturating: tuple[int, ...] = ()
    """The roles in which a layer of rank n − 1 gives the top score for any data."""
    only_traces: tuple[int, ...] = ()
    """The roles of whose own covariance the score needs no more than the trace."""

    @property
    def solver(self) -> str | None:
        """The method by which `compare` takes a nuclear norm, or None if it takes none."""
        return None

    @property
    def may_factor(self) -> bool:
        """Whether a wide layer may be replaced by an n x n factor, which rotates it and drops its zero columns."""
        return {"rotation", "padding"} <= self.invariances

    def prepare(self, layer: LayerMoments, facts: LayerFacts) -> Prepared:
        return Prepared()

    def compare(self, cross: Float[Array, "pairs i j"], pairs: PairBatch, solver: Solver) -> Float[Array, " pairs"]:
        """Return the cores, from the cross-covariances of the mapped layers."""
        return sum_squares(cross)


class GramMeasure(MomentMeasure):
    """Linear CKA's kind, whose core is ‖XᵀY‖² and whose term is ‖XᵀX‖².

    These are also inner products of Gram matrices, and the engine may form them so. It then calls neither `prepare`
    nor `compare`, so a subclass changes only `finish`.
    """

    invariances = {"translation", "rotation", "padding", "scale"}

    def prepare(self, layer: LayerMoments, facts: LayerFacts) -> Prepared:
        return Prepared(terms=sum_squares(layer.covariance()))


class SampleMeasure(BaseMeasure):
    """A comparison of how layers arrange their samples: `describe` once a layer, `match` once a pair, then `finish`."""

    def describe(self, x: Float[Array, "n d"], row_mask: RowMask) -> Any:
        """Return arrays that describe this device's rows. Masked rows are zero in `x`."""
        raise NotImplementedError

    def match(self, x: Any, y: Any, row_mask: RowMask) -> Float[Array, ""]:
        """Return this device's share of the core of two descriptions."""
        raise NotImplementedError

    def layer_terms(self, x: Any, row_mask: RowMask) -> Float[Array, "..."]:
        """Return this device's share of what `finish` needs to know of one description."""
        return self.match(x, x, row_mask)

    def memory(self, rows: int, samples: int, width: int) -> tuple[int, int]:
        """Return the entries of the description of so many `rows` among all `samples`, and of the work to make it."""
        raise NotImplementedError


class KernelMeasure(SampleMeasure):
    """The description is an n x n kernel, and the core an inner product, so all pairs take one matrix product."""

    def match(self, x: Float[Array, "n m"], y: Float[Array, "n m"], row_mask: RowMask) -> Float[Array, ""]:
        return jnp.sum(x * y)

    def memory(self, rows: int, samples: int, width: int) -> tuple[int, int]:
        # Ten matrices are what the compiler reports for `rbf_cka`, with room to spare.
        return rows * samples, 10 * rows * samples
