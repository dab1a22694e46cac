"""What CKA would be without each unit, in closed form.

A *unit* is what the jackknife leaves out: a sample, or under reduce="tokens" a whole sequence. The user's groups are
arranged as sequences first. The formulas use these symbols, for centred layers X and Y with n unmasked rows:

    K, L    the Gram matrices XXᵀ and YYᵀ
    C       the cross-covariance XᵀY, so that the core of CKA is ‖C‖² = Σᵢⱼ Kᵢⱼ Lᵢⱼ
    g       the unit that is left out, with m rows, so that r = n − m rows remain
    s, t    the sums of that unit's rows in X and in Y
    G       that unit's own part of C, which is XgᵀYg

A prime, as in C′, marks a quantity of the remaining rows once they are centred again.
"""

from dataclasses import replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float

from jaxsim._devices import Devices
from jaxsim._engine import CallOptions, RowSource, pair_sums
from jaxsim._inputs.groups import as_sequences
from jaxsim._inputs.rows import Inputs
from jaxsim._linalg.basics import matmul, safe_divide, safe_sqrt
from jaxsim._measures.base import BaseMeasure
from jaxsim._measures.cka import CKA
from jaxsim._measures.debiased import DebiasedCKA, unbiased_core
from jaxsim._placement import unsharded

Units = Float[Array, "units positions _features"]
PerUnit = Float[Array, " units"]
UnitMask = Bool[Array, "units positions"]

# `within_products` forms the Gram matrices of as many units at once as have this many entries, to bound its memory.
_GRAM_ENTRIES_PER_BATCH = 2**20
# If a unit holds more than this share of a layer's core, the closed form leaves little but rounding error.
_DOMINANT_SHARE = 0.9


@jax.jit
def cka_influence(inputs: Inputs, padded_groups: Array | None) -> PerUnit:
    """Return CKA minus CKA without each unit."""

    def body(inputs: Inputs, padded_groups: Array | None) -> PerUnit:
        inputs = as_sequences(inputs, padded_groups)
        x, y, mask = units_of(inputs)
        _, changes, _ = leave_one_out(inputs, x, y, mask, CKA())
        return changes

    return unsharded(body, inputs, padded_groups)


def units_of(inputs: Inputs) -> tuple[Units, Units, UnitMask]:
    """Return both layers, centred and of norm 1, and their mask, all with the rows grouped by unit."""
    rows = inputs.reduced()
    x, y = rows.unit_pair(Devices())
    x = x.reshape(inputs.sequences, -1, x.shape[1])
    y = y.reshape(inputs.sequences, -1, y.shape[1])
    if rows.mask is None:
        return x, y, jnp.ones(x.shape[:2], bool)
    return x, y, rows.mask.reshape(x.shape[:2])


def row_products(
    k_rows: Float[Array, "units rows d"],
    k_columns: Float[Array, "units positions d"],
    l_rows: Float[Array, "units rows e"],
    l_columns: Float[Array, "units positions e"],
) -> PerUnit:
    """Return Σ Kᵢⱼ Lᵢⱼ over each unit's rows i and all rows j, where Kᵢⱼ = k_rowsᵢ · k_columnsⱼ, and L is alike.

    It forms K and L where they are smaller than the product of the features.
    """
    units = len(k_rows)
    k_rows = lax.collapse(k_rows, 0, 2)
    k_columns = lax.collapse(k_columns, 0, 2)
    l_rows = lax.collapse(l_rows, 0, 2)
    l_columns = lax.collapse(l_columns, 0, 2)
    if len(k_columns) < max(k_columns.shape[1], l_columns.shape[1]):
        products = matmul(k_rows, k_columns.T) * matmul(l_rows, l_columns.T)
    else:
        products = matmul(k_rows, matmul(k_columns.T, l_columns)) * l_rows
    return products.reshape(units, -1).sum(axis=1)


def within_products(k_rows: Units, k_columns: Units, l_rows: Units, l_columns: Units) -> PerUnit:
    """Return Σ Kᵢⱼ Lᵢⱼ over the rows i and j of each unit, where Kᵢⱼ = k_rowsᵢ · k_columnsⱼ, and L is alike."""

    def of_unit(factors: tuple[Array, Array, Array, Array]) -> Array:
        k_rows, k_columns, l_rows, l_columns = factors
        return jnp.sum(matmul(k_rows, k_columns.T) * matmul(l_rows, l_columns.T))

    positions = k_rows.shape[1]
    batch_size = max(1, _GRAM_ENTRIES_PER_BATCH // positions**2)
    return lax.map(of_unit, (k_rows, k_columns, l_rows, l_columns), batch_size=batch_size)


def leave_one_out(
    inputs: Inputs, x: Units, y: Units, mask: UnitMask, measure: BaseMeasure
) -> tuple[Float[Array, ""], PerUnit, tuple[Array, Array]]:
    """Compute a score, and how much each unit adds to it.

    Args:
        inputs: The checked pair of layers.
        x: The first layer, as `units_of` returns it.
        y: The second layer.
        mask: The rows that are unmasked.
        measure: CKA or debiased CKA.

    Returns:
        The score; the score minus that without each unit; and the cores of x with x and of y with y. A unit's entry is
        NaN if the unit is masked, if too few rows remain without it, or if the score is NaN.
    """
    rows = inputs.reduced()
    is_debiased = isinstance(measure, DebiasedCKA)
    xy_core, xy_lost = _core_and_losses(x, y, mask, is_debiased)
    xx_core, xx_lost = _core_and_losses(x, x, mask, is_debiased)
    yy_core, yy_lost = _core_and_losses(y, y, mask, is_debiased)

    # The score is xy / √(xx · yy). Without a unit, xx and yy lose the shares a and b of themselves, so the reciprocal
    # of that root is multiplied by 1 + growth = 1 / √((1 − a)(1 − b)). The score therefore falls by
    #     (xy − (xy − lost)(1 + growth)) / √(xx · yy) = (lost − (xy − lost) · growth) / √(xx · yy).
    lost_shares = jnp.stack([safe_divide(xx_lost, xx_core), safe_divide(yy_lost, yy_core)])
    growth = jnp.expm1(-jnp.log1p(-lost_shares).sum(axis=0) / 2)
    changes = safe_divide(xy_lost - (xy_core - xy_lost) * growth, safe_sqrt(xx_core) * safe_sqrt(yy_core))

    # A unit that holds nearly all of a layer leaves only rounding error, so the score without it is computed directly.
    # Each layer has one such unit at most.
    heaviest_units = jnp.stack([jnp.sum(layer * layer, axis=(1, 2)).argmax() for layer in (x, y)])
    is_dominant = lost_shares[np.arange(2), heaviest_units] > _DOMINANT_SHARE

    def direct_score(mask: UnitMask) -> Array:
        source = RowSource(replace(rows, mask=mask.ravel()), Devices(), CallOptions(accurately=is_debiased))
        only_pair = np.zeros((1, 2), np.int32)
        return measure.score(pair_sums(source, measure, only_pair))[0]

    def score_without(step: tuple[Array, Array]) -> Array:
        unit, is_needed = step
        remaining = mask & (jnp.arange(len(mask)) != unit)[:, None]
        return lax.cond(is_needed, direct_score, lambda _: xy_core * 0, remaining)

    # The first step leaves out unit −1, which is none, and so gives the score itself.
    left_out = jnp.append(-1, heaviest_units)
    is_needed = jnp.append(True, is_dominant)
    score, *scores_without = lax.map(score_without, (left_out, is_needed))
    for unit, without_unit, use_direct in zip(heaviest_units, scores_without, is_needed[1:], strict=True):
        changes = changes.at[unit].set(jnp.where(use_direct, score - without_unit, changes[unit]))

    remaining_rows = mask.sum() - mask.sum(axis=1)
    is_defined = mask.any(axis=1) & (remaining_rows >= measure.min_rows) & ~jnp.isnan(score)
    return score, jnp.where(is_defined, changes, jnp.nan), (xx_core, yy_core)


class _LayerTerms(NamedTuple):
    """The terms that depend on one layer alone, here in the symbols of X.

    Attributes:
        rows: The rows xᵢ, with the units joined.
        diagonal: Kᵢᵢ = ‖xᵢ‖² for each row.
        unit_sum: The sum s of each unit's rows.
        sum_square: ‖s‖² for each unit.
        row_dot_sum: xᵢ·s for each row, with the s of that row's own unit.
    """

    rows: Float[Array, "rows features"]
    diagonal: Float[Array, "units positions"]
    unit_sum: Float[Array, "units features"]
    sum_square: PerUnit
    row_dot_sum: Float[Array, "units positions"]

    @staticmethod
    def of(x: Units) -> "_LayerTerms":
        unit_sum = x.sum(axis=1)
        return _LayerTerms(
            rows=x.reshape(-1, x.shape[2]),
            diagonal=jnp.sum(x * x, axis=-1),
            unit_sum=unit_sum,
            sum_square=jnp.sum(unit_sum * unit_sum, axis=-1),
            row_dot_sum=jnp.sum(x * unit_sum[:, None], axis=2),
        )


def _core_and_losses(x: Units, y: Units, mask: UnitMask, is_debiased: bool) -> tuple[Array, PerUnit]:
    """Return the core of two centred layers, and what it loses without each unit.

    The remaining rows have the means −s/r and −t/r, so C′ = C − G − stᵀ/r. Expanding its squared norm gives

        ‖C‖² − ‖C′‖² = 2 (⟨C, G⟩ + sᵀCt / r) − ‖G‖² − 2 sᵀGt / r − ‖s‖² ‖t‖² / r².

    The losses are formed from the right side, since a difference of two cores would keep few digits at large n.
    """
    x_terms = _LayerTerms.of(x)
    y_terms = _LayerTerms.of(y)
    n = mask.sum().astype(x.dtype)
    m = mask.sum(axis=1).astype(x.dtype)
    inverse_r = safe_divide(1, n - m)

    # ⟨C, G⟩ = Σ Kᵢⱼ Lᵢⱼ over i in the unit and all j.
    unit_with_all = row_products(x, x, y, y)
    if mask.shape[1] == 1:
        # A unit of one row has G = stᵀ, so sᵀCt = ⟨C, G⟩ and ‖G‖² = Kᵢᵢ Lᵢᵢ.
        sums_with_all = unit_with_all
        unit_with_itself = (x_terms.diagonal * y_terms.diagonal)[:, 0]
    else:
        # sᵀCt = Σ (s·xⱼ)(t·yⱼ) over all j.
        sums_with_all = row_products(x_terms.unit_sum[:, None], x, y_terms.unit_sum[:, None], y)
        # ‖G‖² = Σ Kᵢⱼ Lᵢⱼ over i and j in the unit.
        unit_with_itself = within_products(x, x, y, y)
    # sᵀGt = Σ (s·xᵢ)(t·yᵢ) over i in the unit.
    sums_with_unit = jnp.sum(x_terms.row_dot_sum * y_terms.row_dot_sum, axis=1)
    # ‖stᵀ‖² = ‖s‖² ‖t‖².
    sums_with_sums = x_terms.sum_square * y_terms.sum_square

    core = unit_with_all.sum()
    lost = (
        2 * (unit_with_all + sums_with_all * inverse_r)
        - unit_with_itself
        - 2 * inverse_r * sums_with_unit
        - sums_with_sums * inverse_r**2
    )
    if not is_debiased:
        return core, lost
    return _debiased_core_and_losses(core, lost, x_terms, y_terms, mask, sums_with_all)


def _debiased_core_and_losses(
    core: Array, lost: PerUnit, x: _LayerTerms, y: _LayerTerms, mask: UnitMask, sums_with_all: PerUnit
) -> tuple[Array, PerUnit]:
    """Turn the `core` of CKA, and what it has `lost` without each unit, into those of debiased CKA.

    With D = Σ Kᵢᵢ Lᵢᵢ, the debiased core is

        ‖C‖² − n / (n − 2) · D + tr K · tr L / ((n − 1)(n − 2)),

    so this adds the losses of the second and the third term. `sums_with_all` is sᵀCt for each unit.
    """
    n = mask.sum().astype(core.dtype)
    m = mask.sum(axis=1).astype(core.dtype)
    inverse_r = safe_divide(1, n - m)
    r = jnp.maximum(n - m, 3)  # This keeps the divisor r − 2 positive. So few rows have no score anyway.
    diagonal_product = jnp.sum(x.diagonal * y.diagonal)
    x_trace = x.diagonal.sum()
    y_trace = y.diagonal.sum()

    # Centring again adds s/r to each row of X, so K′ᵢᵢ = Kᵢᵢ + 2 xᵢ·s/r + p, with p = ‖s‖²/r². L′ᵢᵢ has t and q.
    p = x.sum_square * inverse_r**2
    q = y.sum_square * inverse_r**2

    # Summed over all n rows, K′ᵢᵢ L′ᵢᵢ exceeds D by
    #     2 (Σ Kᵢᵢ yᵢ·t + Σ Lᵢᵢ xᵢ·s) / r + 4 sᵀCt / r² + q tr K + p tr L + npq.
    # The other two products vanish, since Σ xᵢ = Σ yᵢ = 0.
    k_weighted_y = matmul(x.diagonal.ravel(), y.rows)
    l_weighted_x = matmul(y.diagonal.ravel(), x.rows)
    diagonals_with_sums = matmul(y.unit_sum, k_weighted_y) + matmul(x.unit_sum, l_weighted_x)
    gain_of_all_rows = (
        2 * inverse_r * diagonals_with_sums + 4 * sums_with_all * inverse_r**2 + q * x_trace + p * y_trace + n * p * q
    )

    # The unit's own rows do not remain, so D′ − D is that gain less their K′ᵢᵢ L′ᵢᵢ.
    x_moved_diagonal = x.diagonal + 2 * x.row_dot_sum * inverse_r[:, None] + p[:, None]
    y_moved_diagonal = y.diagonal + 2 * y.row_dot_sum * inverse_r[:, None] + q[:, None]
    product_of_unit = jnp.where(mask, x_moved_diagonal * y_moved_diagonal, 0).sum(axis=1)
    diagonal_change = gain_of_all_rows - product_of_unit

    # The second term loses r / (r − 2) · D′ − n / (n − 2) · D = 2m / ((n − 2)(r − 2)) · D + r / (r − 2) · (D′ − D).
    lost_by_diagonals = 2 * m / (n - 2) / (r - 2) * diagonal_product + r / (r - 2) * diagonal_change

    # The third term needs tr K′ = tr K − (Σ Kᵢᵢ over the unit) − ‖s‖²/r, and tr L′ likewise.
    x_remaining_trace = x_trace - x.diagonal.sum(axis=1) - x.sum_square * inverse_r
    y_remaining_trace = y_trace - y.diagonal.sum(axis=1) - y.sum_square * inverse_r
    traces = x_trace * y_trace
    remaining_traces = x_remaining_trace * y_remaining_trace
    lost_by_traces = traces / (n - 1) / (n - 2) - remaining_traces / (r - 1) / (r - 2)

    return unbiased_core(core, diagonal_product, traces, mask.sum()), lost + lost_by_diagonals + lost_by_traces
