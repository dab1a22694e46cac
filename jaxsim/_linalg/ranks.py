"""Ranks of many non-negative values, with ties averaged."""

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

_SORTED = 2**17  # values; above this a CPU counts them in bins, since XLA sorts slowly there
_LOW_BITS = 15  # of a float32, which the first bins do not see
_BINS = 2**20  # of the second kind; their counts stay in the cache


def centred_ranks(values: Float[Array, " m"], counted: Bool[Array, " m"]) -> Int[Array, " m"]:
    """How many counted values are smaller than each, less how many are larger; 0 for one that does not count.

    That is twice the rank less its mean, as an integer, so no rank outgrows a float.
    """
    values = jnp.where(counted, lax.stop_gradient(values), jnp.inf)
    if len(values) <= _SORTED or values.dtype != jnp.float32:
        around = _by_sorting(values)
    else:
        around = lax.platform_dependent(values, cpu=_by_counting, default=_by_sorting)
    return jnp.where(counted, around + jnp.sum(~counted, dtype=jnp.int32), 0)


def _by_sorting(values: Float[Array, " m"]) -> Int[Array, " m"]:
    places = jnp.arange(len(values), dtype=jnp.int32)
    ordered, origins = lax.sort((values, places), num_keys=1, is_stable=False)
    changes = ordered[1:] != ordered[:-1]
    smaller = lax.cummax(jnp.where(jnp.pad(changes, (1, 0)), places, 0))
    larger = lax.cummax(jnp.where(jnp.pad(changes, (0, 1)), places[::-1], 0), reverse=True)
    return jnp.zeros_like(origins).at[origins].set(smaller - larger, unique_indices=True)


def _by_counting(values: Float[Array, " m"]) -> Int[Array, " m"]:
    """Bins by the leading bits, each split evenly in proportion to its count. Values in one such part tie.

    A part holds about a millionth of the values, or a single float, which moves a correlation of ranks less than
    the rounding of the values does.
    """
    bits = lax.bitcast_convert_type(values, jnp.int32) & (2**31 - 1)
    coarse, low = bits >> _LOW_BITS, bits & (2**_LOW_BITS - 1)
    share = _counts(coarse, 2 ** (31 - _LOW_BITS)) * (_BINS / len(values))
    parts = jnp.minimum(jnp.ceil(share).astype(jnp.int32), 2**_LOW_BITS)
    fine = _at(jnp.cumsum(parts) - parts, coarse) + (low * _at(parts, coarse) >> _LOW_BITS)
    counts = _counts(fine, _BINS + 2 * len(parts))
    up_to = jnp.cumsum(counts, dtype=jnp.int32)
    return _at((up_to - counts) - (len(values) - up_to), fine)


def _counts(bins: Int[Array, " m"], size: int) -> Int[Array, " size"]:
    return jnp.zeros(size, jnp.int32).at[bins].add(1, mode="promise_in_bounds", wrap_negative_indices=False)


def _at(table: Array, bins: Int[Array, " m"]) -> Array:
    return table.at[bins].get(mode="promise_in_bounds", wrap_negative_indices=False)
