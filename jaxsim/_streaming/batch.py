"""Adds a batch to a stream."""

from collections.abc import Hashable
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, UInt32

from jaxsim._devices import Devices
from jaxsim._engine import CallOptions, RowSource, accurately_if_needed, lost_precision, pair_sums
from jaxsim._inputs.pairs import PairArray, as_matrix
from jaxsim._inputs.ragged import padded
from jaxsim._inputs.rows import Inputs
from jaxsim._linalg.basics import safe_divide
from jaxsim._measures.base import Summary, Sums
from jaxsim._measures.debiased import DebiasedCKA
from jaxsim._measures.guards import no_derivatives
from jaxsim._moments.batch import Batch, batch_moments
from jaxsim._moments.merging import merge
from jaxsim._placement import local_rows, on_devices, unsharded
from jaxsim._streaming.state import (
    WEIGHTED_VERSION,
    SideState,
    Spec,
    State,
    holding,
    merged,
    moments_of,
    scored_pairs,
    with_more_counts,
)

# The state keeps the sum of the weights as bits, which no derivative passes.
_CONSTANT_WEIGHTS = "A stream has no derivative for sample_weight. Put that through jax.lax.stop_gradient."


def updated(state: State, batch: Batch, axis_name: Hashable | None = None, in_place: bool = False) -> State:
    """Return the state after one more batch.

    With `in_place`, an exact stream gives the old state's memory to the new one, so the old state cannot be used again.
    """
    batch = batch._replace(inputs=padded(batch.inputs))
    if not state.spec.exact:
        return accurately_if_needed(partial(_with_minibatch, state, batch.inputs, axis_name))
    if in_place:
        return _with_batch_in_place(state, batch, axis_name)
    return _with_batch(state, batch, axis_name)


def _with_exact_batch(state: State, batch: Batch, axis_name: Hashable | None) -> State:
    weights = no_derivatives(batch.inputs.weights, _CONSTANT_WEIGHTS)
    batch = batch._replace(inputs=replace(batch.inputs, weights=weights))
    version = state.spec.version if weights is None else WEIGHTED_VERSION

    def body(state: State, batch: Batch) -> State:
        incoming = batch_moments(batch, state.spec.contents, None, state.sides[0].scale.dtype, axis_name)
        # The moments count their rows in floats, which are not exact beyond 2²⁴.
        rows = batch.inputs.reduced().row_mask(Devices.named(axis_name)).count
        counted = with_more_counts(state, version, _counts(rows, skipped=0), _with_zero_error(incoming.totals.weight))
        return holding(counted, merge(moments_of(state), incoming))

    return unsharded(body, state, batch)


_with_batch = jax.jit(_with_exact_batch, static_argnums=2)
_with_batch_in_place = jax.jit(_with_exact_batch, static_argnums=2, donate_argnums=0)


@partial(jax.jit, static_argnums=(2, 3))
def _with_minibatch(state: State, inputs: Inputs, axis_name: Hashable | None, accurately: bool) -> tuple[State, Array]:
    """Return a minibatch state after one more batch, and whether that batch must be computed again accurately."""
    as_state = partial(_minibatch_state, state.spec, state.sides[0].scale.dtype, accurately)
    batch_state, has_lost_precision = on_devices(as_state, inputs, axis_name)
    return merged(state, batch_state), has_lost_precision


def _counts(rows: Array, skipped: Any) -> UInt32[Array, "2 2"]:
    """Return the `State.counts` of a single batch, whose high words are 0."""
    low_words = jnp.array([[rows], [skipped]]).astype(jnp.uint32)
    return jnp.pad(low_words, ((0, 0), (1, 0)))


def _with_zero_error(x: Array) -> Float[Array, "2 ..."]:
    """Return `x` as a state holds it: a rounded value and its rounding error, which starts at 0."""
    return jnp.stack([x, jnp.zeros_like(x)])


def _minibatch_state(spec: Spec, dtype: Any, accurately: bool, inputs: Inputs, devices: Devices) -> tuple[State, Any]:
    """Return the state of a minibatch stream that has seen only this batch, and whether it has lost precision.

    The unbiased HSIC of a batch of n rows is its core / (n (n − 3)). Each batch is weighted by n, so the state holds
    core / (n − 3). A batch of fewer than 4 rows gets the factor 0, and its rows count as skipped.
    """
    rows, devices = local_rows(inputs, devices)
    pairs = scored_pairs(spec, symmetric=True)
    sums = pair_sums(RowSource(rows, devices, CallOptions(accurately=accurately)), DebiasedCKA(), pairs)
    factor = safe_divide(1, (sums.samples - 3).astype(dtype))

    sides = []
    for layer_count, summary in zip(rows.sizes, _summaries_by_side(sums, pairs, rows.sizes), strict=True):
        squares = (summary.terms.square * factor).astype(dtype)
        side = SideState(
            scale=jnp.where(factor > 0, summary.scale, 0).astype(dtype),
            finite=summary.finite,
            mean=jnp.zeros((2, layer_count), dtype),
            own=tuple(_with_zero_error(square.reshape(1, 1)) for square in squares),
        )
        sides.append(side)

    cores = (sums.core * factor).astype(dtype)
    if spec.pairs is None:
        matrix = as_matrix(cores, rows.sizes)
        cross = [matrix[strip.layer : strip.layer + 1, spec.columns(strip.partners)] for strip in spec.strips]
    else:
        cross = list(cores[:, None, None])

    count = jnp.where(factor > 0, sums.samples, 0)
    state = State(
        spec=spec,
        version=jnp.int32(spec.version),
        counts=_counts(count, skipped=sums.samples - count),
        sides=tuple(sides),
        cross=tuple(map(_with_zero_error, cross)),
    )
    return devices.mark_replicated((state, lost_precision(sums, rows.hardware)))


def _summaries_by_side(sums: Sums, pairs: PairArray, layer_counts: tuple[int, ...]) -> list[Summary]:
    """Return a summary for each side, with an entry for each layer, taken from the first pair that it is in."""
    # The summaries of every pair's x are followed by those of every pair's y.
    summaries = jax.tree.map(lambda x, y: jnp.concatenate([x, y]), sums.x, sums.y)
    # `layers` says whose each summary is. The layers of a second side are numbered after those of the first.
    y_start = layer_counts[0] if len(layer_counts) == 2 else 0
    layers = np.concatenate([pairs[:, 0], y_start + pairs[:, 1]])
    _, first_places = np.unique(layers, return_index=True)
    return [summaries.take(places) for places in np.split(first_places, layer_counts[:-1])]
