"""Runs a measure on products that are formed already: `prepare` once a layer, and `compare` once a pair."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from jaxsim._hardware import Hardware
from jaxsim._linalg.basics import matmul
from jaxsim._linalg.nuclear import Solver
from jaxsim._linalg.precise import in_axes
from jaxsim._measures.adapters import UserMeasure
from jaxsim._measures.base import LayerFacts, LayerMoments, MomentMeasure, PairBatch, Prepared, Summary, Sums
from jaxsim._measures.guards import differentiable
from jaxsim._moments.covariance import Covariance
from jaxsim._moments.moments import Moments
from jaxsim._placement import replicated


def moment_sums(measure: MomentMeasure, moments: Moments, hardware: Hardware, is_graded: bool = False) -> Sums:
    """Return the sums of the pairs that `moments` holds, from which `measure.score` gives their scores.

    `is_graded` says whether the layers were graded (see `_linalg/axes.py`) before their moments were formed.
    """
    totals = moments.totals
    products = moments.products
    if not _only_sums_squares(measure):
        products = replicated(products)  # A solver takes whole matrices, which are gathered once and not at each step.
    return compared(
        measure,
        layers=[None if matrix is None else Covariance(matrix) for matrix in products.covariances],
        summary=Summary(scale=totals.scales_for_scores, finite=totals.finite, trace=products.traces),
        crosses=products.crosses,
        pairs=moments.contents.numbered_pairs,
        samples=totals.rows,
        hardware=hardware,
        is_graded=is_graded,
    )


def compared(
    measure: MomentMeasure,
    *,
    layers: Sequence[LayerMoments | None],
    summary: Summary,
    crosses: Sequence[Float[Array, "d e"]],
    pairs: Sequence[tuple[int, int]],
    samples: Array,
    hardware: Hardware,
    is_graded: bool,
) -> Sums:
    """Return the sums of some pairs of layers.

    Args:
        measure: The measure.
        layers: For each layer by its number, a pytree that `prepare` can read; or None if that reads nothing.
        summary: The scale, the flag `finite` and the trace of each layer.
        crosses: XᵀY for each pair.
        pairs: The numbers of each pair's x and y.
        samples: The number of counted rows.
        hardware: The hardware that the program is compiled for.
        is_graded: Whether the layers' columns fall in size.
    """
    measure, layers, summary, crosses = differentiable((measure, layers, summary, crosses), measure)
    for_each = _alone if _only_sums_squares(measure) else _in_stacks

    def prepare(role: int, stack: tuple[LayerMoments, Summary]) -> Prepared:
        def of_layer(entry: tuple[LayerMoments, Summary]) -> Prepared:
            layer, own = entry
            unknown_offset = jnp.zeros_like(own.scale)
            facts = LayerFacts(role, samples, own.scale, own.finite, own.trace, unknown_offset, is_rotated=is_graded)
            return measure.prepare(layer, facts)

        return _in_turn(of_layer, stack)

    def prepared_layers(role: int, numbers: Sequence[int]) -> dict[int, Prepared]:
        distinct = sorted(set(numbers))
        entries = [(layers[i], summary.take(i)) for i in distinct]
        return dict(zip(distinct, for_each(partial(prepare, role), entries), strict=True))

    x_numbers, y_numbers = zip(*pairs, strict=True)
    is_one_set = not set(x_numbers).isdisjoint(y_numbers)
    if is_one_set and len(measure.maps) != 1:  # A layer is prepared once, unless its two roles differ.
        x_prepared = prepared_layers(0, x_numbers + y_numbers)
        y_prepared = x_prepared
    else:
        x_prepared = prepared_layers(0, x_numbers)
        y_prepared = prepared_layers(1, y_numbers)

    solver = Solver.without_a_plan(measure.solver, hardware, is_graded=is_graded or bool(measure.maps))

    def compare(stack: tuple[Array, Summary, Summary, Any, Any]) -> Float[Array, " pairs"]:
        mapped_crosses, x, y, x_details, y_details = stack
        return measure.compare(mapped_crosses, PairBatch(x, y, x_details, y_details, samples), solver)

    x_summaries = [summary.take(i)._replace(terms=x_prepared[i].terms) for i in x_numbers]
    y_summaries = [summary.take(j)._replace(terms=y_prepared[j].terms) for j in y_numbers]
    entries = []
    for cross, (i, j), x, y in zip(crosses, pairs, x_summaries, y_summaries, strict=True):
        mapped = mapped_cross(cross, x_prepared[i].axes, y_prepared[j].axes, precise=not is_graded)
        entries.append((mapped, x, y, x_prepared[i].details, y_prepared[j].details))
    cores = jnp.stack(for_each(compare, entries))
    same = np.equal(x_numbers, y_numbers)
    return Sums(cores, _stacked(x_summaries), _stacked(y_summaries), samples, same if same.any() else None)


def mapped_cross(cross: Array, x_axes: Array | None, y_axes: Array | None, precise: bool) -> Array:
    """Turn the cross-covariance of two layers into that of the layers times their axes, if they have any.

    Layers that were not graded need it to be `precise`, or their huge entries would drown the small ones of the result.
    """
    if x_axes is not None and y_axes is not None and precise:
        return in_axes(cross, x_axes, y_axes)
    if y_axes is not None:
        cross = matmul(cross, y_axes)
    if x_axes is not None:
        cross = matmul(x_axes.T, cross)
    return cross


def _only_sums_squares(measure: MomentMeasure) -> bool:
    """Whether the measure's work on its moments is a plain sum, with no factorisation and no code of a user."""
    return not measure.maps and measure.solver is None and not isinstance(measure, UserMeasure)


def _in_stacks(f: Callable[[Any], Any], entries: Sequence[Any]) -> list[Any]:
    """Return the result for each entry of an `f` that takes a stack of them.

    Entries of the same shapes share a stack, so that the program holds a solver only once for each shape.
    """
    groups = defaultdict(list)
    for place, entry in enumerate(entries):
        leaves, structure = jax.tree.flatten(entry)
        groups[structure, tuple(map(jnp.shape, leaves))].append(place)
    results = {}
    for places in groups.values():
        stacked_results = f(_stacked([entries[place] for place in places]))
        for index, place in enumerate(places):
            results[place] = _entry(stacked_results, index)
    return [results[place] for place in range(len(entries))]


def _alone(f: Callable[[Any], Any], entries: Sequence[Any]) -> list[Any]:
    """Do as `_in_stacks` with a stack for each entry, which saves copies of the matrices."""
    return [_entry(f(_stacked([entry])), 0) for entry in entries]


def _in_turn(f: Callable[[Any], Any], stack: Any) -> Any:
    """Return `lax.map(f, stack)`, with no loop around a single entry."""
    if len(jax.tree.leaves(stack)[0]) == 1:
        return _stacked([f(_entry(stack, 0))])
    return lax.map(f, stack)


def _stacked(trees: Sequence[Any]) -> Any:
    return jax.tree.map(lambda *leaves: jnp.stack(leaves), *trees)


def _entry(stack: Any, index: int) -> Any:
    return jax.tree.map(lambda x: x[index], stack)
