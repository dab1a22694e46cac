"""Decides which layers are compared with each other, and with what weight."""

from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int

from jaxsim._inputs.arrays import AnyArray, is_traced, to_numpy
from jaxsim._inputs.layers import Layers, list_length, warn_if_guessed
from jaxsim._inputs.names import unknown_name
from jaxsim._inputs.rows import x_and_y
from jaxsim._warn import warn

Indices = tuple[tuple[int, int], ...]
"""Pairs of layers, by their places in x's side and in y's."""
PairArray = Int[np.ndarray, "pairs 2"]
"""The same as an array."""


def matched(a: Sequence[str], b: Sequence[str], caller: str) -> tuple[tuple[int, int], ...]:
    """Pair the layers of two sets one to one: by name if both have the same names, and otherwise by position."""
    if len(a) != len(b):
        raise ValueError(
            f"{caller} needs as many layers in one set as in the other, but got {len(a)} and {len(b)}. "
            "Choose the layers that should meet, or take all pairs, as pairwise does."
        )
    if set(a) == set(b):
        return tuple((i, b.index(name)) for i, name in enumerate(a))
    warn_if_guessed(a)
    warn_if_guessed(b)
    shifted = [name for name, other in zip(a, b, strict=True) if name in b and name != other]
    if shifted:
        warn(
            f"The name {shifted[0]!r} is in both sets, but at different positions. {caller} goes by position unless "
            "all names agree, so those two layers do not meet. If that is what you want, pass the layers as lists."
        )
    return tuple((i, i) for i in range(len(a)))


def chosen_pairs(sets: list[Layers], pairs: Any) -> Sequence[tuple[int, int]]:
    """Convert the argument `pairs` to pairs of indices. It is "matched", or whatever `layer_pairs` takes."""
    if not isinstance(pairs, str):
        return layer_pairs(sets[0], sets[-1], pairs)
    if pairs != "matched" or len(sets) == 1:
        raise ValueError(f"pairs must be a list of pairs, or 'matched' with two sets of layers, but is {pairs!r}.")
    return matched(sets[0].names, sets[1].names, "pairs='matched'")


def pair_labels(names: Sequence[tuple[str, ...]], pairs: Sequence[tuple[int, int]]) -> tuple[str, ...]:
    """Label each pair by the name of its first layer, or as "x vs y" if some first layer is in several pairs."""
    names_a = names[0]
    names_b = names[-1]
    labels = tuple(names_a[i] for i, _ in pairs)
    if len(set(labels)) < len(labels):
        return tuple(f"{names_a[i]} vs {names_b[j]}" for i, j in pairs)
    if labels == names_a:
        return names_a  # The original tuple remembers if its order is a guess.
    return labels


def layer_pairs(a: Layers, b: Layers, pairs: Any) -> list[tuple[int, int]]:
    """Convert a list or mapping of layers' names or indices to pairs of indices. None gives the default pairs."""
    if pairs is None:
        return spread_evenly(a.names, b.names)
    pairs = list(pairs.items() if isinstance(pairs, Mapping) else pairs)
    if not pairs or any(isinstance(pair, str) or np.shape(pair) != (2,) for pair in pairs):
        raise ValueError(f"pairs must list one or more pairs of names or indices, but is {pairs!r}.")
    return [(_layer_index(a, layer_a), _layer_index(b, layer_b)) for layer_a, layer_b in pairs]


def spread_evenly(a: Sequence[str], b: Sequence[str]) -> list[tuple[int, int]]:
    """Return the default pairs of two sets with these names.

    Sets with the same names meet by name. Otherwise the pairs are evenly spaced, and end with the last layers.
    """
    if set(a) == set(b):
        return list(matched(a, b, "The default pairing"))
    warn_if_guessed(a)
    warn_if_guessed(b)
    count = min(len(a), len(b))
    if count == 1:
        return [(len(a) - 1, len(b) - 1)]
    indices_a = np.linspace(0, len(a) - 1, count).round()
    indices_b = np.linspace(0, len(b) - 1, count).round()
    return [(int(i), int(j)) for i, j in zip(indices_a, indices_b, strict=True)]


def _layer_index(layers: Layers, layer: Any) -> int:
    """Return the non-negative index of a layer that is given by its name or by an index."""
    count = len(layers.names)
    if isinstance(layer, str):
        if layer not in layers.names:
            raise unknown_name(layer, layers.names, layers.of_argument)
        return layers.names.index(layer)
    if not isinstance(layer, int | np.integer) or not -count <= layer < count:
        raise ValueError(f"There is no {layers.label.format(layer)}: use a name, or an index below {count}.")
    warn_if_guessed(layers.names)
    return int(layer) % count


def as_weights(weights: Any, count: int) -> AnyArray | None:
    """Check the weights of `count` pairs, and return them as an array. Traced values cannot be checked."""
    if weights is None:
        return None
    weights = jnp.asarray(weights) if is_traced(weights) else to_numpy(weights).astype(float)
    if weights.shape != (count,):
        raise ValueError(f"weights needs one entry for each of the {count} pairs, but has shape {weights.shape}.")
    if isinstance(weights, np.ndarray) and not (np.all(weights >= 0) and 0 < weights.sum() < np.inf):
        raise ValueError(f"weights must be finite, not negative and not all zero, but are {weights.tolist()}.")
    return weights


def only_paired(
    sets: list[Layers], pairs: Sequence[tuple[int, int]]
) -> tuple[list[Layers], tuple[tuple[int, int], ...]]:
    """Drop the layers that are in no pair. Return the smaller sets, and the pairs as indices into those."""
    used, pairs = used_layers(len(sets), pairs)
    return [layers.take(indices) for layers, indices in zip(sets, used, strict=True)], pairs


def in_order_of_names(
    sets: list[Layers], pairs: Indices, is_symmetric: bool
) -> tuple[list[Layers], Indices, np.ndarray]:
    """Sort named layers, and the pairs, so that the order of a dict does not matter.

    Within one set, the two layers of a pair are sorted too if the measure `is_symmetric`.

    Returns:
        The sets; the pairs as indices into those; and for each of these pairs, its place among the given ones.
    """
    sorted_sets = []
    for layers in sets:
        if list_length(layers.names) is None:
            layers = layers.take(sorted(range(len(layers.names)), key=layers.names.__getitem__))
        sorted_sets.append(layers)
    x_names, y_names = x_and_y([layers.names for layers in sets])
    x_sorted, y_sorted = x_and_y([layers.names for layers in sorted_sets])
    moved = [(x_sorted.index(x_names[i]), y_sorted.index(y_names[j])) for i, j in pairs]
    if len(sets) == 1 and is_symmetric:
        moved = [(min(pair), max(pair)) for pair in moved]
    order = sorted(range(len(moved)), key=moved.__getitem__)
    return sorted_sets, tuple(moved[place] for place in order), np.array(order)


def used_layers(sets: int, pairs: Sequence[tuple[int, int]]) -> tuple[list[list[int]], tuple[tuple[int, int], ...]]:
    """Return the sorted indices of each set's layers that are in a pair, and the pairs as indices into those lists.

    `sets` is the number of sets, 1 or 2. With one set, both layers of a pair come from it.
    """
    firsts = {i for i, _ in pairs}
    seconds = {j for _, j in pairs}
    used = [sorted(firsts), sorted(seconds)] if sets == 2 else [sorted(firsts | seconds)]
    renumbered = tuple((used[0].index(i), used[-1].index(j)) for i, j in pairs)
    return used, renumbered


@lru_cache
def all_pairs(sizes: tuple[int, ...], symmetric: bool) -> PairArray:
    """Return every pair of layers; or the upper triangle, where a set meets itself under a symmetric measure."""
    if len(sizes) == 1 and symmetric:
        rows, columns = np.triu_indices(sizes[0])
    else:
        rows, columns = np.indices(x_and_y(sizes)).reshape(2, -1)
    return np.stack([rows, columns], axis=1).astype(np.int32)


def as_matrix(values: Array, sizes: tuple[int, ...]) -> Array:
    """Arrange the values of `all_pairs`, which are on the last axis, as a matrix."""
    shape = x_and_y(sizes)
    if values.shape[-1] == shape[0] * shape[1]:
        return values.reshape(*values.shape[:-1], *shape)
    i, j = all_pairs(sizes, True).T
    places = np.zeros(shape, int)
    places[i, j] = np.arange(len(i))
    places[j, i] = np.arange(len(i))
    return values[..., places]
