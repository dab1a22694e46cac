"""Ranks of many non-negative values, with ties averaged."""

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

_SORTED = 2**15  # values; above this a CPU counts them in bins, since XLA sorts slowly there
_LOW_BITS = 15  # of a float32, which the first bins do not see
_BINS = 2**17  # of the second kind; their counts stay in the cache


def centred_ranks(values: Float[Array, "*shape"], counted: Bool[Array, "*shape"]) -> Int[Array, "*shape"]:
    """How many counted values are smaller than each, less how many are larger; 0 for one that does not count.

    That is twice the rank less its mean, as an integer, so no rank outgrows a float.
    """
    values = jnp.where(counted, lax.stop_gradient(values), jnp.inf)
    if values.size <= _SORTED or values.dtype != jnp.float32:
        around = _by_sorting(values)
    else:
        around = lax.platform_dependent(values, cpu=_by_counting, default=_by_sorting)
    return jnp.where(counted, around + jnp.sum(~counted, dtype=jnp.int32), 0)


def _by_sorting(values: Float[Array, "*shape"]) -> Int[Array, "*shape"]:
    places = jnp.arange(values.size, dtype=jnp.int32)
    ordered, origins = lax.sort((values.ravel(), places), num_keys=1, is_stable=False)
    changes = ordered[1:] != ordered[:-1]
    smaller = lax.cummax(jnp.where(jnp.pad(changes, (1, 0)), places, 0))
    larger = lax.cummax(jnp.where(jnp.pad(changes, (0, 1)), places[::-1], 0), reverse=True)
    return jnp.zeros_like(origins).at[origins].set(smaller - larger, unique_indices=True).reshape(values.shape)


def _by_counting(values: Float[Array, "*shape"]) -> Int[Array, "*shape"]:
    """Bins by the leading bits, each split evenly in proportion to its count. Values in one such part tie.

    A part holds some millionths of the values, or a single float. That moves a correlation of ranks by about 1e-8.
    """
    bits = lax.bitcast_convert_type(values, jnp.int32) & (2**31 - 1)
    coarse, low = bits >> _LOW_BITS, bits & (2**_LOW_BITS - 1)
    share = _counts(coarse, 2 ** (31 - _LOW_BITS)) * (_BINS / values.size)
    splits = jnp.minimum(32 - lax.clz(share.astype(jnp.int32)), _LOW_BITS)  # so many times in two
    # One look-up gives both a bin's first part and its splits.
    found = _at((jnp.cumsum(1 << splits, dtype=jnp.int32) - (1 << splits)) * 16 + splits, coarse)
    fine = (found >> 4) + (low >> (_LOW_BITS - (found & 15)))
    counts = _counts(fine, 2 * _BINS + len(splits))
    up_to = jnp.cumsum(counts, dtype=jnp.int32)
    return _at((up_to - counts) - (values.size - up_to), fine)


def _counts(bins: Int[Array, "*shape"], size: int) -> Int[Array, " size"]:
    return jnp.zeros(size, jnp.int32).at[bins].add(1, mode="promise_in_bounds", wrap_negative_indices=False)


def _at(table: Array, bins: Int[Array, "*shape"]) -> Array:
    # Adding nothing makes XLA write the table out. Otherwise it would work out each entry again for every look-up.
    table = table.at[bins.ravel()[:2]].add(0)
    return table.at[bins].get(mode="promise_in_bounds", wrap_negative_indices=False)
