"""Scores each example over its own positions, for a loss with `per_example`."""

from collections.abc import Callable
from dataclasses import replace

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from jaxsim._devices import Devices
from jaxsim._engine import CallOptions
from jaxsim._inputs.tokens import Tokens
from jaxsim._linalg.basics import loop, safe_divide
from jaxsim._measures.adapters import UserMeasure
from jaxsim._measures.base import BaseMeasure


def mean_over_examples(
    scores_of: Callable[[Tokens, Array | None, BaseMeasure, CallOptions], Float[Array, " pairs"]],
    tokens: Tokens,
    weights: Array | None,
    measure: BaseMeasure,
    options: CallOptions,
) -> Float[Array, " pairs"]:
    """Score each example by `scores_of`, and average the examples that have enough counted rows.

    Weights with one entry an example go into the mean. Others weigh the positions within their example.
    """
    assert options.undefined is not None
    devices = tokens.devices
    example_weights = None
    position_weights = None
    if weights is not None and weights.ndim == 1:
        example_weights = weights
    else:
        position_weights = weights

    # An example lies on one device, so only the mean over the examples needs the other devices.
    examples = (replace(tokens, devices=Devices()), position_weights)
    example_options = replace(options, axis_name=None)

    def scores_and_count(example: tuple[Tokens, Array | None]) -> tuple[Array, Array]:
        positions, weights = example
        return scores_of(positions, weights, measure, example_options), positions.count

    one_at_a_time = options.memory_limit is not None or isinstance(measure, UserMeasure)
    if one_at_a_time:
        example_scores, row_counts = loop(scores_and_count, examples)
    else:
        example_scores, row_counts = jax.vmap(scores_and_count)(examples)

    shares = (row_counts >= measure.min_rows).astype(example_scores.dtype)
    if example_weights is not None:
        example_weights = example_weights.astype(example_scores.dtype)
        largest_weight = devices.max(lax.stop_gradient(example_weights).max())
        shares *= safe_divide(example_weights, largest_weight)
    counted_scores = jnp.where(shares[:, None] > 0, example_scores, 0)
    weighted_sum = devices.sum(jnp.sum(counted_scores * shares[:, None], axis=0))
    total_share = devices.sum(shares.sum())
    return jnp.where(total_share > 0, safe_divide(weighted_sum, total_share), options.undefined)
