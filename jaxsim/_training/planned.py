"""Gives a batch to the engine's planner: for a `memory_limit`, very many pairs, or a measure with no direct form."""

from dataclasses import replace

import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxsim._engine import CallOptions, scores
from jaxsim._inputs.tokens import Tokens
from jaxsim._linalg.contraction import Passes
from jaxsim._measures.base import BaseMeasure
from jaxsim._moments.shift import shifted


def planned_scores(tokens: Tokens, measure: BaseMeasure, options: CallOptions) -> Float[Array, " pairs"]:
    """Score each pair by a plan.

    The planner knows no weights. So weighted layers are centred here and multiplied by the roots of their weights,
    which gives their plain products the weighted values.
    """
    if tokens.weights is not None:
        layers = []
        for layer in shifted(tokens, Passes()):
            layers.append(jnp.where(layer.finite, layer.centred(tokens) * layer.scale, jnp.nan))
        tokens = replace(tokens, sides=tuple(map(tuple, tokens.by_side(layers))), weights=None)
        options = replace(options, is_centred=True)
    return scores(tokens.as_inputs(), measure, replace(options, mapped=True)).reshape(-1)
