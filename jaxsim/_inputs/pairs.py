"""Which layers a loss joins, and with what weight."""

from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxsim._inputs.arrays import AnyArray, is_traced, to_numpy
from jaxsim._inputs.layers import Layers
from jaxsim._inputs.names import unknown_name
from jaxsim._warn import warn


def layer_pairs(a: Layers, b: Layers, pairs: Any) -> list[tuple[int, int]]:
    """Indices for pairs given by name or index; by default, evenly spaced and ending with the last layers."""
    if pairs is None:
        a.warn_if_order_lost()
        b.warn_if_order_lost()
        if a.names != b.names and set(a.names) == set(b.names):
            warn("The two sets have the same names in another order, and meet by position. Pass pairs= to go by name.")
        count = min(len(a.names), len(b.names))
        i, j = (np.linspace(0 if count > 1 else n - 1, n - 1, count).round() for n in (len(a.names), len(b.names)))
        return [(int(p), int(q)) for p, q in zip(i, j, strict=True)]
    pairs = list(pairs.items() if isinstance(pairs, Mapping) else pairs)
    if not pairs or any(isinstance(pair, str) or np.shape(pair) != (2,) for pair in pairs):
        raise ValueError(f"pairs must list one or more (student, teacher) names or indices, but is {pairs!r}.")
    return [(_index(a, p), _index(b, q)) for p, q in pairs]


def _index(layers: Layers, layer: Any) -> int:
    count = len(layers.names)
    if isinstance(layer, str):
        if layer not in layers.names:
            raise unknown_name(layer, layers.names)
        return layers.names.index(layer)
    if not isinstance(layer, int | np.integer) or not -count <= layer < count:
        raise ValueError(f"There is no {layers.label.format(layer)}: use a name, or an index below {count}.")
    layers.warn_if_order_lost()
    return int(layer) % count


def as_weights(weights: Any, count: int) -> AnyArray | None:
    if weights is None:
        return None
    weights = jnp.asarray(weights) if is_traced(weights) else to_numpy(weights).astype(float)
    if weights.shape != (count,):
        raise ValueError(f"weights needs one entry for each of the {count} pairs, but has shape {weights.shape}.")
    if isinstance(weights, np.ndarray) and not (np.all(weights >= 0) and 0 < weights.sum() < np.inf):
        raise ValueError(f"weights must be finite, not negative and not all zero, but are {weights.tolist()}.")
    return weights
