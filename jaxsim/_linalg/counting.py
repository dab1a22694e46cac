"""The chances behind the chance levels of neighbours."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float


def hypergeometric(items: Array, marked: ArrayLike, draws: int, dtype: Any) -> Float[Array, "... draws+1"]:
    """The chance that 0, 1, ... of `draws` distinct items are marked, for each entry of `marked`."""
    marked = jnp.asarray(marked)[..., None]
    hits = np.arange(draws + 1).reshape((1,) * (marked.ndim - 1) + (-1,))
    others_left = items - marked - draws + hits
    possible = (hits <= marked) & (others_left >= 0)
    # Ratios of successive probabilities stay accurate in float32, where factorials would not.
    step = (marked - hits + 1).astype(dtype) * (draws - hits + 1) / (others_left.astype(dtype) * hits)
    logs = jnp.where(possible & (hits > 0) & (others_left > 0), jnp.log(step), 0).cumsum(axis=-1)
    return jax.nn.softmax(jnp.where(possible, logs, -jnp.inf), axis=-1)
