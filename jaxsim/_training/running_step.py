"""One step of a running loss: it pools the batch with the past, and gives the batch its gradient."""

import math
from collections.abc import Hashable
from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float

from jaxsim._engine import replicated, unsharded
from jaxsim._hardware import Hardware
from jaxsim._inputs.census import Census
from jaxsim._linalg.basics import safe_divide, safe_sqrt
from jaxsim._linalg.polar import rough_polar
from jaxsim._measures.base import Summary, Sums
from jaxsim._streaming.inputs import Batch
from jaxsim._training.batch import mean_loss
from jaxsim._training.outliers import layers_in_use
from jaxsim._training.pooled import (
    Moments,
    Pooled,
    Pooling,
    Scalar,
    Totals,
    common_frame,
    contribution,
    pooled_scores,
    scales_of,
)
from jaxsim._training.rows import row_terms, with_derivative_of
from jaxsim._training.running_state import VERSION, RunningState
from jaxsim._training.slopes import Linearised, linearised
from jaxsim._training.surprises import surprise_of

_FIRST_STEPS = 5  # Each of the first steps changes the moments so much that the solver runs for it.
_LEAST_SHARE = 2.0**-40  # This floor keeps the count of rows finite after a batch of next to no weight.
# A layer that is within a factor of 1.5 of its first size gets the score's own gradient. From a factor of 2 on, it gets
# none of the part that would take it further away.
_FREE_GROWTH = math.log(1.5)
_HELD_GROWTH = math.log(2)


@partial(jax.jit, static_argnums=(4, 5))
def running_step(
    state: RunningState,
    batch: Batch,
    incoming: Pooled,
    census: Census | None,
    axis_name: Hashable | None,
    group_size: int,
) -> tuple[Scalar, RunningState]:
    """Return the loss at the running moments, with its gradient for `batch`, and the state after this step.

    Args:
        state: The state before this step.
        batch: This rank's rows.
        incoming: The totals and moments of this step's rows, over all ranks.
        census: That of the same rows, or None if no batch is to be left out for its size.
        axis_name: The user's mapped axis, if each device holds only some of the rows.
        group_size: The number of ranks. Each gets a gradient such that their mean is the gradient of the loss.
    """
    pooling = state.options.pooling
    dtype = state.values.dtype

    def in_state_dtype(x: Array) -> Array:
        return x if x.dtype == bool else x.astype(dtype)

    def body(state: RunningState, batch: Batch, incoming: Pooled, census: Census | None) -> tuple[Scalar, RunningState]:
        incoming = jax.tree.map(in_state_dtype, incoming)
        finite_layers = [frame.finite for frame in incoming.totals.frames]
        finite_pairs = jnp.stack([finite_layers[i] & finite_layers[j] for i, j in pooling.layer_pairs])
        is_usable_state = (state.version <= VERSION) & (state.pairs_checksum == state.options.pairs_checksum)
        is_valid = jnp.all(finite_pairs | (state.weights == 0)) & is_usable_state
        batch_counts = is_valid & (incoming.totals.weight > 0)
        state, batch_counts, is_usual = _screen(replicated(state), incoming.totals, census, batch_counts)
        state, slopes = _advance(state, incoming, batch_counts, batch.inputs.hardware)

        # With the batch's own flags, a layer that is not finite becomes zero. So does a batch that is left out, whose
        # rows could overflow in the running frames.
        frames = _with_flags(state, jnp.stack(finite_layers) & batch_counts).pooled.totals.frames
        moments, weight = row_terms(pooling, batch, frames, axis_name, caller="running_loss")
        # A batch of the usual weight gets the gradient that it would have as the whole data.
        share = jnp.where(batch_counts, group_size * safe_divide(weight, state.pooled.totals.weight), 0)
        level = slopes.dot(state.pooled.moments.select_covariances(pooling.reads_covariance))
        value = jnp.where(is_valid, mean_loss(state.values, pooling.measure, state.weights), jnp.nan)
        surrogate = share * (slopes.dot(moments) - level)
        return with_derivative_of(value, surrogate.astype(dtype)), replicated(_with_flags(state, is_usual))

    return unsharded(body, lax.stop_gradient(state), batch, lax.stop_gradient(incoming), census)


def _screen(
    state: RunningState, incoming: Totals, census: Census | None, batch_counts: Bool[Array, ""]
) -> tuple[RunningState, Bool[Array, ""], Bool[Array, " layers"]]:
    """Leave out a single batch that lies far out, and start afresh after two surprises in a row.

    The running moments are always finite. So between two steps, the flags of their frames serve to remember in which
    layers the last batch was a usual one.

    Returns:
        The state, with all flags true; whether the batch still counts; and the flags to store after this step.
    """
    pooling = state.options.pooling
    past = state.pooled.totals
    was_usual = jnp.stack([frame.finite for frame in past.frames])
    state = _with_flags(state, jnp.ones_like(was_usual))
    if census is None:
        return state, batch_counts, jnp.ones_like(was_usual)

    in_use = jnp.asarray(layers_in_use(pooling.sizes, pooling.pairs, state.weights))
    surprise = surprise_of(incoming, past, census, pooling, in_use)
    is_watched = batch_counts & (state.steps >= _FIRST_STEPS)
    is_surprise = is_watched & (surprise.is_far | surprise.is_small)
    starts_afresh = jnp.any(is_surprise & ~was_usual)
    is_left_out = jnp.any(is_watched & surprise.is_far) & ~starts_afresh

    # As the first step, this batch will get all the weight.
    state = replace(state, steps=jnp.where(starts_afresh, 0, state.steps))
    is_usual = jnp.where(batch_counts, starts_afresh | ~is_surprise, was_usual)
    return state, batch_counts & ~is_left_out, is_usual


def _with_flags(state: RunningState, flags: Bool[Array, " layers"]) -> RunningState:
    """Return the state with these values in the field `finite` of its frames."""
    totals = state.pooled.totals
    frames = tuple(frame._replace(finite=flag) for frame, flag in zip(totals.frames, flags, strict=True))
    return replace(state, pooled=state.pooled._replace(totals=totals._replace(frames=frames)))


def _advance(
    state: RunningState, incoming: Pooled, batch_counts: Bool[Array, ""], hardware: Hardware
) -> tuple[RunningState, Moments]:
    """Return the state after a batch, and the slopes for that batch. A batch that does not count changes nothing."""
    options = state.options
    pooling = options.pooling

    # The moments are a plain mean of the batches until a batch's share of that would fall below 1 − decay.
    steps = state.steps + batch_counts
    plain_mean_rate = safe_divide(1, steps.astype(state.values.dtype))
    rate = jnp.where(batch_counts, jnp.maximum(1 - options.decay, plain_mean_rate), 0)
    pooled, batch_term = _pool_with_the_past(pooling, state.pooled, incoming, rate)
    pooled = jax.tree.map(partial(jnp.where, batch_counts), pooled, state.pooled)
    state = replace(state, steps=steps, pooled=pooled)

    # A solution that was found while a layer was constant is zero, and would give no gradient. So a layer that starts
    # to vary calls for the solver too.
    spreads = jnp.stack([frame.spread for frame in pooled.totals.frames])
    starts_to_vary = (state.first_spreads == 0) & (spreads > 0)
    layer_is_new = batch_counts & ((steps <= _FIRST_STEPS) | starts_to_vary)
    must_refresh = layer_is_new.any() | (batch_counts & (steps % options.refresh == 0))
    state, loss = _linearise(state, must_refresh, hardware)
    state = replace(
        state,
        values=jnp.where(batch_counts, loss.scores, state.values),
        first_spreads=jnp.where(layer_is_new, spreads, state.first_spreads),
    )

    if "scale" not in pooling.measure.invariances:
        return state, loss.slopes
    log_growth = jnp.log(jnp.where(state.first_spreads > 0, safe_divide(spreads, state.first_spreads), 1))
    batch_term = batch_term.select_covariances(pooling.reads_covariance)
    return state, _without_drift(pooling, loss.slopes, batch_term, log_growth)


def _pool_with_the_past(pooling: Pooling, past: Pooled, incoming: Pooled, rate: Scalar) -> tuple[Pooled, Moments]:
    """Return the running moments after a batch that enters them at this `rate`, and the batch's term in them.

    The total `weight` of the result is that of a mean batch.
    """
    weights = jnp.stack([(1 - rate) * past.totals.weight, rate * incoming.totals.weight])
    weight = weights.sum()
    shares = safe_divide(weights, weight)
    past_share = shares[0]
    batch_share = shares[1]

    stacked_frames = jax.tree.map(lambda *parts: jnp.stack(parts), past.totals.frames, incoming.totals.frames)
    frames = tuple(common_frame(parts, shares)._replace(finite=jnp.bool(True)) for parts in stacked_frames)
    batch_term = contribution(pooling, incoming, batch_share, frames)
    past_term = contribution(pooling, past, past_share, frames)
    moments = jax.tree.map(jnp.add, past_term, batch_term)

    # In a plain mean over so many rows, this batch would have the same share.
    rows = safe_divide(incoming.totals.rows, jnp.maximum(batch_share, _LEAST_SHARE))
    return Pooled(Totals(rows=rows, weight=weight, frames=frames), moments), batch_term


def _linearise(
    state: RunningState, must_refresh: Bool[Array, ""], hardware: Hardware
) -> tuple[RunningState, Linearised]:
    """Return the state with its solver's latest results, and the loss and slopes at the state's moments.

    The solver runs only if `must_refresh`. Otherwise the state's polar factors or slopes are used again.
    """
    options = state.options
    pooling = options.pooling

    def exact_loss() -> Linearised:
        scores_of = partial(pooled_scores, pooling, state.measure_arrays, hardware=hardware)
        return linearised(pooling, state.pooled, state.weights, scores_of)

    def loss_at_last_refresh() -> Linearised:
        assert state.slopes is not None
        value = mean_loss(state.values, pooling.measure, state.weights)
        return Linearised(value=value, scores=state.values, slopes=state.slopes)

    def new_polar_factors() -> tuple[Array, ...]:
        return tuple(rough_polar(cross, hardware) for cross in state.pooled.moments.crosses)

    if options.keeps_polar_factors:
        polar_factors = lax.cond(must_refresh, new_polar_factors, lambda: state.polar_factors)
        loss = linearised(pooling, state.pooled, state.weights, partial(_bures_scores, pooling, polar_factors))
        return replace(state, polar_factors=polar_factors), loss
    if options.keeps_slopes:
        loss = lax.cond(must_refresh, exact_loss, loss_at_last_refresh)
        return replace(state, slopes=loss.slopes), loss
    return state, exact_loss()


def _bures_scores(pooling: Pooling, polar_factors: tuple[Array, ...], pooled: Pooled) -> Float[Array, " pairs"]:
    """Score NBS or one of its distances, with ⟨Q, XᵀY⟩ as the nuclear norm for each pair's polar factor Q."""
    totals, moments = pooled
    layers = Summary(
        scale=scales_of(totals),
        finite=jnp.stack([frame.finite for frame in totals.frames]),
        trace=moments.traces,
    )
    x_numbers, y_numbers = np.array(pooling.layer_pairs).T
    x = layers.take(x_numbers)
    y = layers.take(y_numbers)
    nuclear_norms = jnp.stack([jnp.sum(q * cross) for q, cross in zip(polar_factors, moments.crosses, strict=True)])
    cores = safe_divide(nuclear_norms, safe_sqrt(x.trace * y.trace))
    return pooling.measure.score(Sums(core=cores, x=x, y=y, samples=totals.rows), pooling.undefined)


def _without_drift(
    pooling: Pooling, slopes: Moments, batch_term: Moments, log_growth: Float[Array, " layers"]
) -> Moments:
    """Return slopes for a batch such that a step takes no layer further from its first size.

    The score cannot see a layer's size, so nothing would bring it back. But slopes that were fitted to past rows suit
    new ones less well, which shrinks the layer, and an optimiser's noise makes it grow. So the part of the gradient
    that only scales the batch is dropped, where it leads further away.

    Args:
        pooling: The layers and their pairs.
        slopes: The loss's own slopes.
        batch_term: The batch's term in the moments that the score reads.
        log_growth: For each layer, the logarithm of its spread divided by its first spread.
    """
    dots = slopes.dots(batch_term)
    covariance_dots = jnp.stack([jnp.zeros_like(dots.traces[0]) if dot is None else dot for dot in dots.covariances])
    cross_dots = jnp.stack(dots.crosses)

    # This is the derivative of ⟨slopes, batch_term⟩ for a factor on each layer. A layer's trace and covariance are
    # quadratic in that factor, and each of its cross-covariances is linear in it.
    x_numbers, y_numbers = np.array(pooling.layer_pairs).T
    along_scale = 2 * (dots.traces + covariance_dots)
    along_scale = along_scale.at[x_numbers].add(cross_dots)
    along_scale = along_scale.at[y_numbers].add(cross_dots)

    dropped_share = jnp.clip((jnp.abs(log_growth) - _FREE_GROWTH) / (_HELD_GROWTH - _FREE_GROWTH), 0, 1)
    leads_away = along_scale * log_growth < 0  # A step goes against the gradient.
    dropped_share = jnp.where(leads_away, dropped_share, 0)
    # The gradient of a trace only scales its layer, so a change of the trace's slope cancels that part alone.
    return slopes._replace(traces=slopes.traces - dropped_share * safe_divide(along_scale, 2 * batch_term.traces))
