"""A confidence interval for debiased CKA. Its independent *units* are samples, whole sequences or groups."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float

from jaxsim._analysis.jackknife import PerUnit, UnitMask, Units, leave_one_out, row_products, units_of, within_products
from jaxsim._inputs.groups import NO_GROUP, as_sequences
from jaxsim._inputs.rows import Inputs
from jaxsim._linalg.basics import eps, matmul, safe_divide, safe_sqrt
from jaxsim._measures.debiased import DebiasedCKA
from jaxsim._measures.grouped import kernel_offsets
from jaxsim._placement import unsharded

# Debiased CKA needs four units, and the jackknife leaves one out.
_MIN_UNITS_FOR_SCORE = 4
_MIN_UNITS_FOR_ERROR = _MIN_UNITS_FOR_SCORE + 1

# If fewer units than this, and fewer than one in so many, hold a layer's Gram matrix, they decide the score.
_FEW_UNITS = 10
_FEW_IS_ONE_IN = 8

# The pairs within a subset of the units stand for all pairs. The subset has the larger of these two sizes.
_SAMPLED_ROWS = 1024
_SAMPLED_UNITS = 16

# What is left of a sum must exceed this many rounding errors of what was subtracted, to stand well clear of them.
_MIN_REMAINDER_ROUNDINGS = 1e3


class _IntervalNumbers(NamedTuple):
    value: Float[Array, ""]
    low: Float[Array, ""]
    high: Float[Array, ""]
    standard_error: Float[Array, ""]


class Interval(_IntervalNumbers):
    """Debiased CKA with its confidence interval, as `stats.interval` returns it.

    Attributes:
        value: The estimate of debiased CKA.
        low: The lower end of the interval, which is at least −1.
        high: The upper end of the interval, which is at most 1.
        standard_error: The standard error of `value`.
        measure: Always "debiased_cka".
        level: The confidence level. It is no entry of the tuple, and is None once the result has passed through `jit`.
    """

    measure = "debiased_cka"
    level: float | None = None


class _Kernel(NamedTuple):
    """The Gram matrix between the rows of distinct units, centred over those entries alone, as two factors.

    Its entries are rowsᵢ · columnsⱼ = xᵢ·xⱼ + uᵢ + uⱼ, with an offset u for each row.
    """

    rows: Units
    columns: Units

    @staticmethod
    def of(x: Units, mask: UnitMask) -> "_Kernel":
        """Return the kernel of a centred layer."""
        # All rows sum to 0, so those of the other units sum to minus those of this unit.
        outside = -jnp.sum(x * x.sum(axis=1, keepdims=True), axis=2)
        codes = jnp.where(mask, jnp.arange(len(mask))[:, None], NO_GROUP)
        offsets = kernel_offsets(outside.ravel(), codes.ravel(), len(mask)).reshape(*mask.shape, 1)
        ones = mask[..., None].astype(x.dtype)
        return _Kernel(
            rows=jnp.concatenate([x, offsets, ones], axis=2),
            columns=jnp.concatenate([x, ones, offsets], axis=2),
        )


@jax.jit
def debiased_interval(inputs: Inputs, padded_groups: Array | None, z: float) -> tuple[Interval, Bool[Array, "2"]]:
    """Return the interval of `z` standard errors either way, and for each layer whether a few units dominate it."""

    def body(inputs: Inputs, padded_groups: Array | None) -> tuple[Array, Array, Array]:
        inputs = as_sequences(inputs, padded_groups)
        x, y, mask = units_of(inputs)
        k = _Kernel.of(x, mask)
        l = _Kernel.of(y, mask)
        is_counted = mask.any(axis=1)
        units = is_counted.sum().astype(x.dtype)
        if mask.shape[1] == 1:
            score, changes, squared_norms = leave_one_out(inputs, x, y, mask, DebiasedCKA())
        else:
            score, changes, squared_norms = _leave_one_sequence_out(k, l, units)

        # The jackknife's variance for N units is (N − 1) / N · Σ (change − mean change)².
        jackknife_variance = (units - 1) * jnp.var(jnp.where(is_counted, changes, 0), where=is_counted)
        # The true variance has a part from single units and a part from pairs of units. The jackknife counts the
        # latter twice, so it is subtracted once. The former cannot be negative, so the latter is also a floor.
        pair_variance = _variance_from_pairs(k, l, mask, score, squared_norms) * (units - 3) / (units - 1)
        variance = jnp.maximum(jackknife_variance - pair_variance, pair_variance)
        standard_error = jnp.where(units >= _MIN_UNITS_FOR_ERROR, jnp.sqrt(variance), jnp.nan)
        return score, standard_error, _is_dominated(x, y, units)

    score, standard_error, is_dominated = unsharded(body, inputs, padded_groups)
    low, high = (jnp.clip(score + sign * z * standard_error, -1, 1).astype(score.dtype) for sign in (-1, 1))
    return Interval(value=score, low=low, high=high, standard_error=standard_error), is_dominated


def _is_dominated(x: Units, y: Units, units: Array) -> Bool[Array, "2"]:
    """Return, for each layer, whether a few of its so many unmasked `units` hold most of its Gram matrix."""
    # A unit's weight w is its part of ‖K‖². The effective number of units is then (Σ w)² / Σ w².
    weights = jnp.stack([row_products(layer, layer, layer, layer) for layer in (x, y)])
    effective_units = weights.sum(axis=1) ** 2 / jnp.sum(weights**2, axis=1)
    return effective_units < jnp.minimum(_FEW_UNITS, units / _FEW_IS_ONE_IN)


def _leave_one_sequence_out(k: _Kernel, l: _Kernel, units: Array) -> tuple[Array, PerUnit, tuple[Array, Array]]:
    """Compute the score from the pairs of tokens in different sequences, and how much each sequence adds to it.

    The pairs within a sequence are left out, since two tokens of one sequence resemble each other in any two layers,
    related or not.

    Returns:
        The score; the score minus that without each sequence, to first order; and the squared norms of both kernels.
    """
    kl_parts, _ = _products_between_units(k, l)
    kk_parts, kk_within = _products_between_units(k, k)
    ll_parts, ll_within = _products_between_units(l, l)
    kk = _sum_unless_rounding_error(kk_parts, subtracted=kk_within)
    ll = _sum_unless_rounding_error(ll_parts, subtracted=ll_within)
    norms = jnp.sqrt(kk) * jnp.sqrt(ll)
    score = jnp.where(units >= _MIN_UNITS_FOR_SCORE, jnp.clip(kl_parts.sum() / norms, -1, 1), jnp.nan)

    # The score is kl / √(kk · ll), whose differential is d(kl) / √(kk · ll) − score / 2 · (d(kk) / kk + d(ll) / ll).
    differential = kl_parts / norms - score / 2 * (kk_parts / kk + ll_parts / ll)
    # A sequence takes its part away twice, with its rows and with its columns. The last factor corrects for few units.
    changes = 2 * differential * (units - 1) / (units - 3)
    return score, changes, (kk, ll)


def _products_between_units(k: _Kernel, l: _Kernel) -> tuple[PerUnit, Float[Array, ""]]:
    """Return Σ Kᵢⱼ Lᵢⱼ over each unit's rows i and the rows j of the other units.

    That is the sum over all j, less that within the unit. Also return the total that was subtracted.
    """
    with_all = row_products(k.rows, k.columns, l.rows, l.columns)
    within = within_products(k.rows, k.columns, l.rows, l.columns)
    return with_all - within, within.sum()


def _sum_unless_rounding_error(parts: PerUnit, subtracted: Float[Array, ""]) -> Float[Array, ""]:
    """Return the sum of `parts`, or NaN if it could be the rounding error of what was `subtracted` from them."""
    total = parts.sum()
    return jnp.where(total > _MIN_REMAINDER_ROUNDINGS * eps(parts) * subtracted, total, jnp.nan)


def _variance_from_pairs(
    k: _Kernel, l: _Kernel, mask: UnitMask, score: Array, squared_norms: tuple[Array, Array]
) -> Float[Array, ""]:
    """Estimate the part of the score's variance that arises from pairs of units.

    For kernels of norm 1, each entry adds H = K∘L − (score / 2)(K∘K + L∘L) to the score, to first order. Let h be the
    sum of H over the rows of one unit and the columns of another. The variance is 2 Σ h² over the ordered pairs of
    distinct units. If there are many units, the pairs within an evenly spaced subset stand for all.
    """
    units, positions = mask.shape
    k_squared_norm, l_squared_norm = squared_norms
    is_counted = mask.any(axis=1)
    counted_units = is_counted.sum()

    # The subset has a fixed number of slots. Where fewer units are unmasked, the last slots go unused.
    size = min(units, max(_SAMPLED_ROWS // positions, _SAMPLED_UNITS))
    slots = jnp.arange(size)
    used_slots = jnp.minimum(counted_units, size)
    spacing = counted_units / used_slots
    ranks = (slots * spacing).astype(int).clip(0, units - 1)
    subset = jnp.nonzero(is_counted, size=units)[0][ranks]

    def normalised_entries(kernel: _Kernel, squared_norm: Array, slot: Array) -> Array:
        """Return the entries between the unit in this slot and the whole subset, for the kernel scaled to norm 1."""
        entries = matmul(kernel.rows[subset[slot]], lax.collapse(kernel.columns[subset], 0, 2).T)
        return entries * safe_divide(1, safe_sqrt(squared_norm))

    def sum_of_squares(slot: Array) -> Array:
        """Return Σ h² between the unit in this slot and the others of the subset."""
        k_entries = normalised_entries(k, k_squared_norm, slot)
        l_entries = normalised_entries(l, l_squared_norm, slot)
        h_entries = k_entries * l_entries - score / 2 * (k_entries * k_entries + l_entries * l_entries)
        h = h_entries.reshape(positions, size, positions).sum(axis=(0, 2))
        is_pair = (slots != slot) & (slots < used_slots) & (slot < used_slots)
        return jnp.sum(jnp.where(is_pair, h, 0) ** 2)

    subset_sum = lax.map(sum_of_squares, slots, batch_size=max(1, _SAMPLED_ROWS // positions)).sum()
    # N units have N (N − 1) ordered pairs. This is the ratio of that number for all units to that for the subset.
    pair_ratio = spacing * (counted_units - 1) / (used_slots - 1)
    return 2 * subset_sum * pair_ratio.astype(subset_sum.dtype)
