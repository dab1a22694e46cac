"""Random choices of samples, and the standard errors that random subsets give.

A *unit* is what stays together: one of the user's groups, or else a sample, or under reduce="tokens" a whole sequence.
"""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from jaxsim._devices import Devices
from jaxsim._engine import CallOptions, random_draws, scores
from jaxsim._inputs.arrays import is_traced, to_numpy
from jaxsim._inputs.groups import Groups
from jaxsim._inputs.labels import is_integer
from jaxsim._inputs.layers import Layers
from jaxsim._inputs.rows import Inputs
from jaxsim._limits import naming_the_memory_limit
from jaxsim._linalg.basics import safe_divide
from jaxsim._measures.base import BaseMeasure
from jaxsim._measures.checks import checked_measure, inputs_for
from jaxsim._measures.knn import NeighbourMeasure
from jaxsim._placement import unsharded
from jaxsim._warn import warn

# Fewer units than this, in both halves together, leave a half with no spread of scores to speak of.
_MIN_UNITS = 10


def keys_for(key: Any, count: int, name: str) -> Array:
    """Check the user's `key` and `count`, and split the key into so many. `name` is the argument that gave `count`."""
    if not is_integer(count) or count < 1:
        raise ValueError(f"{name} must be a positive integer, but is {count!r}.")
    if not hasattr(key, "dtype"):
        raise TypeError(f"key must be a JAX random key, such as jax.random.key(0), but is {key!r}.")
    return jax.random.split(key, count)


@dataclass(frozen=True)
class Halves:
    """Two subsets that share no unit. No row is repeated, as in a bootstrap: it would look alike in both layers."""

    def subset(self, shuffled_units: Array, counted: Array, which: Array) -> tuple[Array, Array]:
        """Return the units of subset 0 or 1, and whether each is used. Of an odd number, the last is in neither."""
        pairs = len(shuffled_units) // 2
        return shuffled_units[: 2 * pairs].reshape(pairs, 2)[:, which], jnp.arange(pairs) < counted // 2

    def scale(self, counted: Array) -> Array | float:
        """Each half's score has twice the variance of the whole's, so their difference has four times that."""
        return 1 / 2


@dataclass(frozen=True)
class LeavingOutAPart:
    """Two subsets, each without a part of its own. With few samples, they score more like the whole than halves do."""

    parts: int

    def subset(self, shuffled_units: Array, counted: Array, which: Array) -> tuple[Array, Array]:
        size = jnp.maximum(counted // self.parts, 1)
        ranks = jnp.arange(len(shuffled_units) - max(len(shuffled_units) // self.parts, 1))
        ranks = jnp.where(ranks < which * size, ranks, ranks + size)
        return shuffled_units[ranks], ranks < counted

    def scale(self, counted: Array) -> Array | float:
        """If a part is the share f of the units, the difference of two means has 2f / (1 − f)² times their variance."""
        share = jnp.maximum(counted // self.parts, 1) / counted
        return (1 - share) / jnp.sqrt(2 * share)


Split = Halves | LeavingOutAPart


def subset_differences(
    sets: list[Layers],
    inputs: Inputs,
    groups: Groups | None,
    measure: BaseMeasure,
    key: Any,
    repeats: int,
    split: Split,
    options: CallOptions,
) -> Float[Array, "repeats a b"]:
    """Draw two subsets of the units, `repeats` times, and subtract their scores.

    The differences are scaled so that each has the variance of the score of all units.
    """
    keys = keys_for(key, repeats, "repeats")
    if inputs.sequences < 2 and groups is None:
        raise ValueError(f"A standard error splits the samples in two, but {sets[0].describe(0)} has only one.")
    _warn_if_halves_are_small(inputs, groups, measure)
    try:
        measure = checked_measure(
            measure, sets, inputs, halves=isinstance(split, Halves), groups=groups, adds_mask=groups is not None
        )
    except TypeError as error:
        if groups is not None and "'mask'" in str(error):
            error.add_note(
                "With groups=, each subset is made by a mask, so your function must take mask= and honour it."
            )
        raise
    run = partial(_subset_differences, groups=groups, measure=measure, keys=keys, split=split, options=options)
    return run(inputs_for(run, measure, sets, inputs))


@jax.jit
def standard_error_of(differences: Float[Array, "repeats *cells"]) -> Float[Array, "*cells"]:
    """Return the standard error of a score, which is the root mean square of its `subset_differences`."""
    # The differences are scaled before they are squared, since the squares of a distance could overflow.
    scale = jnp.abs(differences).mean(axis=0)
    return scale * jnp.sqrt(jnp.mean(safe_divide(differences, scale[None]) ** 2, axis=0))


def counted_units(inputs: Inputs, groups: Groups | None) -> int:
    """Return the number of units that are unmasked. A traced mask is taken to keep them all."""
    if groups is not None:
        return int(np.count_nonzero(groups.sizes()))
    if inputs.mask is None or is_traced(inputs.mask):
        return inputs.sequences
    return int(to_numpy(inputs.mask).reshape(inputs.sequences, -1).any(axis=1).sum())


def name_of_units(inputs: Inputs, groups: Groups | None) -> str:
    if groups is not None:
        return "groups"
    return "sequences" if inputs.layout.reduce == "tokens" else "samples"


def _warn_if_halves_are_small(inputs: Inputs, groups: Groups | None, measure: BaseMeasure) -> None:
    units = counted_units(inputs, groups)
    unit_name = name_of_units(inputs, groups)
    needed = _MIN_UNITS
    if unit_name == "samples":
        needed = max(needed, 2 * (_trivial_rows(measure) + 1))
    if units < needed:
        warn(
            f"A standard error compares subsets of the data, and {units} {unit_name} "
            f"are too few for that: the result is NaN or unreliable. Use at least {needed}, and better many more."
        )


@naming_the_memory_limit
@partial(jax.jit, static_argnums=(4, 5))
def _subset_differences(
    inputs: Inputs, groups: Groups | None, measure: BaseMeasure, keys: Array, split: Split, options: CallOptions
) -> Float[Array, "repeats a b"]:
    def body(inputs: Inputs, groups: Groups | None, measure: BaseMeasure, keys: Array) -> Array:
        rows = inputs.reduced(keep_offset=not measure.centred)
        mask = rows.row_mask(Devices()).mask
        if groups is None:
            is_counted = mask.reshape(inputs.sequences, -1).any(axis=1)
        else:
            is_counted = jax.ops.segment_sum(mask.astype(jnp.int32), groups.codes, groups.count) > 0

        def scores_of_subset(step: tuple[Array, Array]) -> Array:
            repeat, which = step
            # The units are shuffled, with the masked ones last.
            shuffled_units = jnp.lexsort((random_draws(keys[repeat], is_counted), ~is_counted))
            units, is_used = split.subset(shuffled_units, is_counted.sum(), which)
            if groups is None:
                subset = _copy_of_units(rows, inputs.sequences, units, is_used)
            else:  # A copy would need another shape for each split.
                is_in_subset = jnp.zeros(groups.count, bool).at[units].set(is_used)
                subset = replace(rows, mask=mask & is_in_subset[groups.codes])
            has_a_score = subset.row_mask(Devices()).count > _trivial_rows(measure)
            return jnp.where(has_a_score, scores(subset, measure, options), jnp.nan)

        # One loop scores the first subsets of all splits, and then their second ones.
        repeats = len(keys)
        steps = (np.tile(np.arange(repeats), 2), np.repeat(np.arange(2), repeats))
        subset_scores = lax.map(scores_of_subset, steps).astype(inputs.dtype)
        return (subset_scores[:repeats] - subset_scores[repeats:]) * split.scale(is_counted.sum().astype(inputs.dtype))

    return unsharded(body, inputs, groups, measure, keys)


def _copy_of_units(rows: Inputs, sequences: int, units: Int[Array, " units"], is_used: Bool[Array, " units"]) -> Inputs:
    """Return the rows of these samples or sequences. Only a mask makes any of them unused."""
    positions = rows.samples // sequences
    subset = _rows_at(rows, (units[:, None] * positions + jnp.arange(positions)[None]).ravel())
    if subset.mask is None:
        return subset
    return replace(subset, mask=subset.mask & jnp.repeat(is_used, positions))


def _rows_at(rows: Inputs, indices: Int[Array, " rows"]) -> Inputs:
    """Return these rows of reduced inputs."""
    sides = jax.tree.map(lambda x: jnp.take(x, indices, axis=1, mode="clip"), rows.sides)
    mask = None if rows.mask is None else jnp.take(rows.mask, indices, axis=0, mode="clip")
    return replace(rows, sides=sides, mask=mask)


def _trivial_rows(measure: BaseMeasure) -> int:
    """Return the number of rows up to which all data has the same score."""
    if isinstance(measure, NeighbourMeasure):
        return measure.k + 1
    if {"translation", "scale"} <= measure.invariances:
        return 2
    return 0
