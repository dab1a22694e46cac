"""The scores of a stream: whether a measure suits its state, and the sums that the state gives it."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from jaxsim._engine import MomentSource, pair_sums
from jaxsim._hardware import Hardware
from jaxsim._inputs.arrays import is_traced
from jaxsim._inputs.pairs import as_matrix
from jaxsim._inputs.rows import x_and_y
from jaxsim._linalg.basics import unbatched
from jaxsim._linalg.spectra import above_noise, correlations
from jaxsim._measures.base import BaseMeasure, MomentMeasure, Summary, Sums
from jaxsim._measures.checks import warn_if_saturated
from jaxsim._measures.debiased import DebiasedCKA, DebiasedTerms
from jaxsim._moments.route import needs_only_moments
from jaxsim._placement import unsharded
from jaxsim._streaming.state import (
    WEIGHTED_VERSION,
    SideState,
    Spec,
    State,
    count_as_float,
    moments_of,
    scored_pairs,
)
from jaxsim._warn import warn

# A warning needs more lost directions than this share of a layer's rank. LayerNorm's one null direction stays below it.
_TOLERATED_LOST_SHARE = 0.05
_ARGUMENTS = ("a", "b")  # These are the names of the two sets in messages.


def estimator_of(measure: BaseMeasure) -> str | None:
    """Return the estimator whose stream gives this measure, or None if no stream does."""
    if isinstance(measure, DebiasedCKA):
        return "minibatch"
    return "exact" if needs_only_moments(measure) else None


def check_measure_suits_state(state: State, measure: BaseMeasure, scored: Spec) -> None:
    """Refuse or warn where the rows so far do not suit the measure. Under `jit` they cannot be seen, so all pass.

    `scored` describes the layers and pairs that will be scored, which may be fewer than the state holds.
    """
    if is_traced(state):
        return
    if not measure.weighs_rows and np.any(state.version == WEIGHTED_VERSION):
        raise ValueError(f"{measure.name} cannot weigh its rows, but this stream was given sample_weight.")
    if not isinstance(measure, MomentMeasure):
        return
    if measure.saturating:
        pairs = None
        if scored.pairs is not None:
            # `described` then lists the x and the y of each pair at the same place.
            pairs = [(place, place) for place in range(len(scored.pairs))]
        warn_if_saturated(measure, scored.described(_ARGUMENTS), state.count, pairs=pairs)
    if measure.whitens and state.count > 1:
        _warn_if_directions_are_lost(state, measure, scored)


def _warn_if_directions_are_lost(state: State, measure: MomentMeasure, scored: Spec) -> None:
    """Warn of the first whitened layer whose moments resolve clearly fewer directions than it could have.

    Moments cannot tell a very small direction from a null one, but a measure that whitens counts the small one fully.
    """
    scored_by_role = x_and_y(scored.described(_ARGUMENTS))
    whitened = {name for role in measure.whitens for name, _ in scored_by_role[role]}
    stored_by_side = replace(state.spec, pairs=None).described(_ARGUMENTS)
    for described, side in zip(stored_by_side, state.sides, strict=True):
        for (name, _), covariance in zip(described, side.own, strict=True):
            if name not in whitened:
                continue
            varying, rank = map(int, _varying_columns_and_rank(covariance))
            lost = min(varying, state.count - 1) - rank
            if lost > _TOLERATED_LOST_SHARE * rank:
                warn(
                    f"A stream's moments resolve only {rank:,} directions of {name}, which has {varying:,} varying "
                    f"features. If the others are small but not exactly null, as in a layer that has collapsed to "
                    f"clusters, its {measure.name} is wrong. Use jaxsim.pairwise, or float64 in JAX's x64 mode."
                )
                return


@jax.jit
def _varying_columns_and_rank(covariance: Float[Array, "2 d d"]) -> tuple[Array, Array]:
    """Count the columns of a layer that are not constant, and its directions that stand above rounding error."""

    def count(covariance: Array) -> tuple[Array, Array]:
        matrix, units = correlations(covariance[0])
        eigenvalues = unbatched(jnp.linalg.eigvalsh, matrix)
        return jnp.sum(units > 0), jnp.sum(above_noise(eigenvalues) > 0)

    return unsharded(count, covariance)


def is_scorable(state: State, measure: BaseMeasure) -> Bool[Array, ""]:
    """Return whether the state has a format that can be read, and no weights that the measure cannot take.

    Outside `jit`, `checked_format` and `check_measure_suits_state` refuse any other state. Inside `jit` its scores
    are NaN.
    """
    return state.spec.reads(state.version) & (measure.weighs_rows | (state.version != WEIGHTED_VERSION))


@jax.jit
def stream_scores(state: State, measure: BaseMeasure, hardware: Hardware) -> Float[Array, "..."]:
    """Return the matrix of scores, or one score for each of the chosen pairs."""
    spec = state.spec

    def body(state: State, measure: BaseMeasure) -> Array:
        if spec.exact:
            sums = pair_sums(MomentSource(moments_of(state), hardware), measure, scored_pairs(spec, measure.symmetric))
        else:
            sums = _minibatch_sums(state)
        scores = jnp.where(is_scorable(state, measure), measure.score(sums), jnp.nan)
        return scores if spec.pairs else as_matrix(scores, spec.layer_counts)

    return unsharded(body, state, measure)


def _minibatch_sums(state: State) -> Sums:
    """Return the sums of every scored pair of a minibatch state, which holds the cores themselves."""

    def summary_of(side: SideState) -> Summary:
        squares = jnp.concatenate([square[0, 0] for square in side.own])
        terms = DebiasedTerms(square=squares, noise=squares)
        return Summary(scale=side.scale, finite=side.finite, trace=squares, terms=terms)

    pairs = scored_pairs(state.spec, symmetric=True)
    x_summary, y_summary = x_and_y([summary_of(side) for side in state.sides])
    x = x_summary.take(pairs[:, 0])
    y = y_summary.take(pairs[:, 1])
    same = (pairs[:, 0] == pairs[:, 1]) & (len(state.sides) == 1)

    # `cross` has a core for every chosen pair. Of all pairs it leaves out those of a layer with itself, whose core is
    # the layer's own square.
    stored = np.arange(len(pairs)) if state.spec.pairs else np.flatnonzero(~same)
    core = x.terms.square
    if state.cross:
        core = core.at[stored].set(jnp.concatenate([strip[0, 0] for strip in state.cross]))
    return Sums(core=core, x=x, y=y, samples=count_as_float(state), same=same)
