"""The permutations of a test, and the cores of a comparison under each of them."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int, UInt32

from jaxsim._engine.comparison import Comparison
from jaxsim._inputs.groups import Groups
from jaxsim._linalg.basics import ceil_div

_MOST_AT_ONCE = 64  # permutations. More gain nothing
_IN_CACHE = 2**20  # entries that a CPU gives to them


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Shuffles:
    """One random permutation of the rows of y for each key. Whole *units* move: samples, sequences or groups."""

    keys: Array
    sequences: int = field(metadata={"static": True})
    """The length of the first axis, whose entries are the units unless there are `groups`."""
    groups: Groups | None = None

    @property
    def count(self) -> int:
        """The orders to score, with the observed one."""
        return len(self.keys) + 1

    def order(self, index: Array, mask: Bool[Array, " rows"]) -> Int[Array, " rows"]:
        """Return the observed order for index 0, and then one permutation for each key."""
        key = self.keys[jnp.clip(index - 1, 0, len(self.keys) - 1)]
        if self.groups is None:
            order = shuffled(key, mask.reshape(self.sequences, -1))
        else:
            order = _shuffled_groups(key, mask.reshape(self.sequences, -1), self.groups)
        return jnp.where(index > 0, order, jnp.arange(mask.size, dtype=jnp.int32))


def shuffled_cores(
    comparison: Comparison, shuffles: Shuffles, progress: Callable[[float], Any] | None
) -> Float[Array, "orders pairs"]:
    """Return the cores under every order. The observed one takes the same path as the others, so that ties are ties."""
    batch = _orders_at_once(comparison)
    batches = ceil_div(shuffles.count, batch)

    def cores(index: Array) -> Array:
        if progress is not None:
            # With no mapped argument, this is called once for a whole batch.
            jax.debug.callback(partial(progress, 1 / batches))
        return comparison.sums(shuffles.order(index, comparison.row_mask.mask)).core

    # The batches are all whole, since a remainder would be compiled a second time.
    indices = jnp.arange(batches * batch)
    all_cores = lax.map(jax.checkpoint(cores, prevent_cse=False), indices, batch_size=batch if batch > 1 else None)
    return all_cores[: shuffles.count]


def _orders_at_once(comparison: Comparison) -> int:
    if not comparison.plan.suits_vmap:
        return 1
    budget = comparison.problem.budget
    if not comparison.problem.hardware.batches:
        budget = min(budget, _IN_CACHE)
    return max(1, min(budget // comparison.plan.entries, _MOST_AT_ONCE))


def random_draws(key: Array, is_counted: Bool[Array, " units"]) -> UInt32[Array, " units"]:
    """Draw one random number for each unmasked unit, so that masking and deleting give the same draws."""
    return jax.random.bits(key, is_counted.shape, jnp.uint32)[jnp.cumsum(is_counted) - 1]


def shuffled(key: Array, mask: Bool[Array, "units positions"]) -> Int[Array, " rows"]:
    """Return an order of the rows that moves whole units, each to the place of one with the same mask."""
    positions = mask.shape[1]
    # Equal masks get equal sums of these fixed weights. Others collide once in four billion.
    weights = np.random.default_rng(0).integers(1, 2**32, (1, positions), np.uint32)
    stratum = jnp.sum(mask * weights, axis=1, dtype=jnp.uint32)
    order = _shuffled_within(stratum, key, mask.any(axis=1))
    return (order[:, None] * positions + jnp.arange(positions, dtype=jnp.int32)[None]).ravel()


def _shuffled_groups(key: Array, mask: Bool[Array, "sequences positions"], groups: Groups) -> Int[Array, " rows"]:
    """Return an order of the rows that moves whole groups, each to the place of one of the same size.

    A group's unmasked rows keep their order. If they are tokens, each also keeps its position in its sequence.
    """
    rows = jnp.arange(mask.size, dtype=jnp.int32)
    is_counted = mask.ravel()
    codes = jnp.where(is_counted, groups.codes, groups.count)  # The masked rows form one more group.
    by_group = jnp.argsort(codes, stable=True).astype(jnp.int32)
    sizes = jnp.bincount(codes, length=groups.count + 1).astype(jnp.int32)
    starts = jnp.cumsum(sizes) - sizes
    ranks = jnp.zeros_like(rows).at[by_group].set(rows) - starts[codes]

    # As in `shuffled`, groups that can change places get equal sums of fixed weights. These are odd, so that no
    # product of two is 0.
    generator = np.random.default_rng(0)
    by_rank = jnp.asarray(generator.integers(0, 2**32, mask.size, np.uint32) | 1)
    by_position = jnp.asarray(generator.integers(0, 2**32, mask.shape[1], np.uint32) | 1)
    stratum = jax.ops.segment_sum(by_rank[ranks] * by_position[rows % mask.shape[1]], codes, groups.count)
    sources = _shuffled_within(stratum, key, sizes[:-1] > 0)
    return jnp.where(is_counted, by_group[starts[sources[codes]] + ranks], rows)


def _shuffled_within(stratum: UInt32[Array, " units"], key: Array, is_counted: Array) -> Int[Array, " units"]:
    """Return a random order of the units, in which each takes the place of one in the same stratum."""
    by_stratum = jnp.argsort(stratum)
    by_stratum_and_chance = jnp.lexsort((random_draws(key, is_counted), stratum))
    return jnp.zeros(len(stratum), jnp.int32).at[by_stratum].set(by_stratum_and_chance.astype(jnp.int32))
