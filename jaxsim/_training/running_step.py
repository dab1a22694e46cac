"""One step of a running loss: it pools the batch with the past, and gives the batch its gradient."""

from collections.abc import Callable, Hashable
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float

from jaxsim._hardware import Hardware
from jaxsim._inputs.census import Census
from jaxsim._linalg.basics import safe_divide, safe_sqrt
from jaxsim._linalg.polar import plain_polar
from jaxsim._measures.base import Summary, Sums
from jaxsim._moments.merging import merge, normalised, term
from jaxsim._moments.moments import Moments, Products, Totals
from jaxsim._placement import replicated, unsharded
from jaxsim._training.drift import SPREAD_OF_ZEROS, growth_since, pull_to_first_size, without_drift
from jaxsim._training.outliers import layers_in_use
from jaxsim._training.pooled import Pooling, scores_and_slopes, surrogate, with_derivative_of
from jaxsim._training.running_state import VERSION, Pooled, RunningState
from jaxsim._training.surprises import surprise_of
from jaxsim._types import Scalar

T = TypeVar("T")

_FIRST_STEPS = 5  # Each of the first steps changes the moments so much that the solver runs for it.
_LEAST_SHARE = 2.0**-40  # This floor keeps the count of rows finite after a batch of next to no weight.


@partial(jax.jit, static_argnums=(5, 6))
def running_step(
    state: RunningState,
    local: Moments,
    incoming: Moments,
    census: Census | None,
    hardware: Hardware,
    group_size: int,
    fingerprint: Hashable,
) -> tuple[Scalar, RunningState]:
    """Return the loss at the running moments, with its gradient for `local`, and the state after this step.

    Args:
        state: The state before this step.
        local: The moments of this rank's rows.
        incoming: Those of all ranks' rows, as constants.
        census: That of the same rows, or None if no batch is to be left out for its size.
        hardware: The hardware that the program is compiled for.
        group_size: The number of ranks. Each gets a gradient such that their mean is the gradient of the loss.
        fingerprint: That of a user's measure. It only makes the step compile again when the measure has changed.
    """
    pooling = state.options.pooling
    contents = pooling.contents

    def body(
        state: RunningState, local: Moments, incoming: Moments, census: Census | None
    ) -> tuple[Scalar, RunningState]:
        state = replicated(state)
        past, was_usual = state.pooled.restored(contents)
        batch = normalised(incoming)
        own_totals = batch.totals
        finite = own_totals.finite & (own_totals.scales < jnp.inf)  # A spread can overflow where no entry does.
        finite_pairs = finite[np.array(contents.numbered_pairs)].all(axis=1)
        is_usable_state = (state.version <= VERSION) & (state.pairs_checksum == state.options.pairs_checksum)
        is_valid = jnp.all(finite_pairs | (state.weights == 0)) & is_usable_state
        batch_counts = is_valid & (own_totals.weight > 0)
        is_usual = jnp.ones_like(was_usual)
        if census is not None:
            state, batch_counts, is_usual = _screen(state, own_totals, past.totals, was_usual, census, batch_counts)

        # The moments are a plain mean of the batches until a batch's share of that would fall below 1 − decay.
        state = replace(state, steps=state.steps + batch_counts)
        plain_mean_rate = safe_divide(1, state.steps.astype(state.values.dtype))
        rate = jnp.where(batch_counts, jnp.maximum(1 - state.options.decay, plain_mean_rate), 0)
        pooled = jax.tree.map(partial(jnp.where, batch_counts), _pooled_with_the_past(past, incoming, rate), past)
        state, slopes = _scored(replace(state, pooled=Pooled.of(pooled, is_usual)), pooled, batch_counts, hardware)

        if "scale" in pooling.measure.invariances:
            growth = growth_since(state.first_spreads, pooled.totals.scales)
            slopes = without_drift(contents, slopes, term(incoming.weighted(rate), pooled.totals), jnp.log(growth))
        # A batch of the usual weight gets the gradient that it would have as the whole data.
        local = local.weighted(jnp.where(batch_counts, group_size, 0))
        own = surrogate(local, pooled.totals, slopes.dot, slopes.dot(pooled.products))
        if state.options.repel:
            own = own + pull_to_first_size(local, batch, state.first_spreads, state.weights)
        value = jnp.where(is_valid, state.options.loss(state.values, state.weights), jnp.nan)
        return with_derivative_of(value, own), replicated(state)

    return unsharded(body, lax.stop_gradient(state), local, incoming, census)


def _screen(
    state: RunningState,
    batch: Totals,
    past: Totals,
    was_usual: Bool[Array, " layers"],
    census: Census,
    batch_counts: Bool[Array, ""],
) -> tuple[RunningState, Bool[Array, ""], Bool[Array, " layers"]]:
    """Leave out a single batch that lies far out, and start afresh after two surprises in a row.

    `was_usual` says in which layers the last batch was no surprise.

    Returns:
        The state; whether the batch still counts; and `was_usual` for the next step.
    """
    contents = state.options.pooling.contents
    in_use = jnp.asarray(layers_in_use(contents.sizes, contents.pairs, state.weights))
    surprise = surprise_of(batch, past, census, contents, in_use)
    is_watched = batch_counts & (state.steps >= _FIRST_STEPS)
    is_surprise = is_watched & (surprise.is_far | surprise.is_small)
    starts_afresh = jnp.any(is_surprise & ~was_usual)
    is_left_out = jnp.any(is_watched & surprise.is_far) & ~starts_afresh

    # As the first step, this batch will get all the weight.
    state = replace(state, steps=jnp.where(starts_afresh, 0, state.steps))
    is_usual = jnp.where(batch_counts, starts_afresh | ~is_surprise, was_usual)
    return state, batch_counts & ~is_left_out, is_usual


def _pooled_with_the_past(past: Moments, batch: Moments, rate: Scalar) -> Moments:
    """Return the running moments after a batch that enters them at this `rate`.

    Their total `weight` is that of a mean batch. A layer that is not finite is in no pair that counts, and enters as
    zeros.
    """
    pooled = normalised(merge(past.weighted(1 - rate), batch.weighted(rate)))
    # In a plain mean over so many rows, this batch would have the same share.
    share = safe_divide(rate * batch.totals.weight, pooled.totals.weight)
    rows = safe_divide(batch.totals.rows, jnp.maximum(share, _LEAST_SHARE))
    frames = tuple(frame._replace(finite=jnp.bool(True)) for frame in pooled.totals.frames)
    return replace(pooled, totals=pooled.totals._replace(rows=rows, frames=frames))


def _scored(
    state: RunningState, pooled: Moments, batch_counts: Bool[Array, ""], hardware: Hardware
) -> tuple[RunningState, Products]:
    """Return the state with the scores of its new `pooled` moments, and the loss's slopes there.

    The solver runs only where a refresh is due. Otherwise the state's polar factors or slopes are used again.
    """
    options = state.options
    pooling = options.pooling

    # A solution that was found while a layer was constant is zero, and would give no gradient. So a layer that starts
    # to vary calls for the solver too.
    spreads = pooled.totals.scales
    starts_to_vary = (state.first_spreads == 0) & (spreads > 0)
    layer_is_new = batch_counts & ((state.steps <= _FIRST_STEPS) | starts_to_vary)
    is_due = layer_is_new.any() | (batch_counts & (state.steps % options.refresh == 0))

    loss_of = partial(options.loss, weights=state.weights)
    exact = partial(scores_and_slopes, partial(pooling.scores, state.measure_arrays, hardware), loss_of)

    def polar_factors_of(moments: Moments) -> tuple[Array, ...]:
        return tuple(plain_polar(cross, hardware) for cross in moments.products.crosses)

    if options.keeps_polar_factors:
        polar_factors = _refreshed(is_due, polar_factors_of, pooled, state.polar_factors)
        scores, slopes = scores_and_slopes(partial(_bures_scores, pooling, polar_factors), loss_of, pooled)
        state = replace(state, polar_factors=polar_factors)
    elif options.keeps_slopes:
        scores, slopes = _refreshed(is_due, exact, pooled, (state.values, state.slopes))
        state = replace(state, slopes=slopes)
    else:
        scores, slopes = exact(pooled)
    values = jnp.where(batch_counts, scores, state.values)
    if options.repel:
        # A repelled layer moves so fast that its moments often start afresh. Its size must not creep with each start.
        is_first = batch_counts & (state.first_spreads == 0) & (pooled.totals.rows > 1)
        first_spreads = jnp.where(is_first, jnp.maximum(spreads, SPREAD_OF_ZEROS), state.first_spreads)
    else:
        first_spreads = jnp.where(layer_is_new, spreads, state.first_spreads)
    return replace(state, values=values, first_spreads=first_spreads), slopes


def _refreshed(is_due: Bool[Array, ""], solve: Callable[[Moments], T], pooled: Moments, last: Any) -> T:
    """Return `solve(pooled)` if `is_due`, and otherwise `last` without running the solver.

    This is a loop that runs once or not at all. A `cond` would copy `last`, and under `vmap` it would always solve.
    """

    def refresh(carry: tuple[Array, T]) -> tuple[Array, T]:
        is_due, _ = carry
        # The barrier ties the solver to the loop's flag, so that the compiler cannot lift it out of the loop.
        moments, _ = lax.optimization_barrier((pooled, is_due))
        return jnp.zeros_like(is_due), solve(moments)

    _, solution = lax.while_loop(lambda carry: carry[0], refresh, (is_due, last))
    return solution


def _bures_scores(pooling: Pooling, polar_factors: tuple[Array, ...], pooled: Moments) -> Float[Array, " pairs"]:
    """Score NBS or one of its distances, with ⟨Q, XᵀY⟩ as the nuclear norm for each pair's polar factor Q."""
    totals = pooled.totals
    products = pooled.products
    layers = Summary(scale=totals.scales_for_scores, finite=totals.finite, trace=products.traces)
    nuclear_norms = jnp.stack([jnp.sum(q * cross) for q, cross in zip(polar_factors, products.crosses, strict=True)])
    sums = Sums.of_pairs(nuclear_norms, layers, pooling.contents.numbered_pairs, totals.rows)
    cores = safe_divide(nuclear_norms, safe_sqrt(sums.x.trace * sums.y.trace))
    return pooling.measure.score(sums._replace(core=cores), pooling.undefined)
