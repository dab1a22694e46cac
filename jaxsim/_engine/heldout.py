"""The route of held-out ridge fits: each layer of x is decomposed once, and then meets all its partners in y.

Every device holds all rows, since a group may lie anywhere among them. The plans of this route, with their
estimates of time and memory, are in `heldout_plans.py`.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from jaxsim._engine.bank import Bank, in_layer_order, summary_of, take, traces_of
from jaxsim._engine.layer import Layer
from jaxsim._engine.plan import Order, Plan, PreparedLayers
from jaxsim._engine.problem import ProblemShape
from jaxsim._engine.refits import Refits, refitted_residuals, worst_of_each_group
from jaxsim._inputs.groups import NO_GROUP
from jaxsim._inputs.pairs import PairArray
from jaxsim._inputs.rows import x_and_y
from jaxsim._linalg.basics import ceil_div, entry, fold, loop, matmul, pad_to
from jaxsim._linalg.centring import RowMask
from jaxsim._linalg.leave_out import (
    LeftOut,
    Penalties,
    QuadraticForm,
    residuals,
    tall_penalties,
    wide_form,
    wide_penalties,
)
from jaxsim._measures.heldout import HeldOutFit

# A layer with up to this many rows for each feature counts as wide, since its fit is nearly exact on many rows.
_WIDE_ROWS = 1.25
# The residuals themselves are formed where the rounding of the quadratic form could move an R² by this much.
_FORM_TOLERANCE = 5e-5


def is_wide(samples: int, width: int) -> bool:
    return samples <= _WIDE_ROWS * width


class _Fit(NamedTuple):
    """One layer of x, decomposed for all penalties (see `_linalg/leave_out.py`)."""

    factor: Float[Array, "_ r"]
    """Z itself for a wide layer, and otherwise the V of Z = XV."""
    penalties: Penalties
    shifts: Float[Array, " penalties"]
    """The penalties λ in the units of the layer."""
    ridges: Float[Array, " penalties"]
    """The same as shares of its variance."""
    refits: Refits | None = None
    """For a tall layer, the groups that are fitted again. The closed form of a wide one keeps its digits."""
    left_out: LeftOut | None = None
    """That of all bins, if they are one block."""
    form: QuadraticForm | None = None


@dataclass(frozen=True, kw_only=True)
class HeldOutPlan(Plan):
    block_bins: int
    """The bins that are read at once. Unless that is all of them, each pair forms their `LeftOut` again."""
    uses_form: bool = False
    """Whether the errors come from the `QuadraticForm`, wherever that keeps its digits."""
    keeps_fits: bool = False
    """Whether the fits of all layers are kept, for many orders of y."""
    refits_all: bool = False
    """Whether every group is fitted again. The closed form takes m x m blocks, so this suits a few large groups."""

    @property
    def suits_vmap(self) -> bool:
        return False

    def run(
        self, problem: ProblemShape[HeldOutFit], sides: list[list[Bank]], row_mask: RowMask, pairs: PairArray
    ) -> PreparedLayers:
        summaries = [summary_of(banks, traces_of(banks, row_mask.devices)) for banks in sides]
        x_banks, y_banks = x_and_y(sides)
        work = _Work(self, problem.measure, row_mask, *_blocks_of_bins(problem.measure, row_mask, self.block_bins))
        kept = [bank.map(work.fit, together=False) if self.keeps_fits else None for bank in x_banks]

        def cores_of_bank(bank: Bank, fits: _Fit | None, order: Order) -> list[tuple[Array, np.ndarray]]:
            """Return the cores of this bank's pairs, and their places in `pairs`, for each bank of y that it meets."""
            layers = [layer for layer in bank.members if layer in pairs[:, 0]]
            partners = [_Partners.of(layers, y_bank, pairs) for y_bank in y_banks]
            partners = [found for found in partners if len(found.places)]
            if not partners:
                return []

            def of_layer(step: tuple[Array, list[Array]]) -> list[Array]:
                index, partner_indices = step
                x = bank.layer(index)
                fit = work.fit(x) if fits is None else take(fits, index)

                def of_pair(y_bank: Bank, y_index: Array) -> Array:
                    problem.report(1 / len(pairs))
                    return work.core(x, fit, y_bank.layer(y_index).permuted(order))

                return [loop(partial(of_pair, p.bank), i) for p, i in zip(partners, partner_indices, strict=True)]

            indices = jnp.array([bank.members.index(layer) for layer in layers], jnp.int32)
            tables = loop(of_layer, (indices, [jnp.asarray(found.table) for found in partners]))
            return [(table[found.is_used], found.places) for table, found in zip(tables, partners, strict=True)]

        def cores(order: Order) -> Array:
            parts = []
            for bank, fits in zip(x_banks, kept, strict=True):
                parts += cores_of_bank(bank, fits, order)
            return in_layer_order([values for values, _ in parts], [places for _, places in parts])

        return PreparedLayers(cores, summaries)


class _Partners(NamedTuple):
    """The layers of one bank of y that each of some layers of x meets.

    Attributes:
        bank: The bank of y.
        table: Indices into it, with a row for each layer of x. Short rows are filled with 0.
        is_used: False for that filling.
        places: The place in `pairs` of each used entry, row by row.
    """

    bank: Bank
    table: Int[np.ndarray, "layers partners"]
    is_used: Bool[np.ndarray, "layers partners"]
    places: Int[np.ndarray, " pairs"]

    @staticmethod
    def of(x_layers: list[int], bank: Bank, pairs: PairArray) -> "_Partners":
        is_in_bank = np.isin(pairs[:, 1], bank.members)
        by_layer = [np.flatnonzero(is_in_bank & (pairs[:, 0] == layer)) for layer in x_layers]
        counts = np.array([len(places) for places in by_layer], int)
        is_used = np.arange(counts.max(initial=0))[None, :] < counts[:, None]
        places = np.array([place for places in by_layer for place in places], int)
        table = np.zeros(is_used.shape, np.int32)
        table[is_used] = [bank.members.index(layer) for layer in pairs[places, 1]]
        return _Partners(bank, table, is_used, places)


def _blocks_of_bins(measure: HeldOutFit, row_mask: RowMask, block_bins: int) -> tuple[Array, Array]:
    """Return the row and the group at each place, as (blocks, bins, size). A masked row has no group."""
    rows, groups = measure.groups.places(row_mask.samples)
    groups = jnp.where(row_mask.mask[rows], groups, NO_GROUP)
    shape = (ceil_div(len(rows), block_bins), block_bins, rows.shape[1])
    padded_bins = shape[0] * block_bins
    groups = jnp.pad(groups, ((0, padded_bins - len(groups)), (0, 0)), constant_values=NO_GROUP)
    return pad_to(rows, padded_bins, shape[2]).reshape(shape), groups.reshape(shape)


@dataclass(frozen=True)
class _Work:
    """The steps of a `HeldOutPlan` for one layer and for one pair."""

    plan: HeldOutPlan
    measure: HeldOutFit
    row_mask: RowMask
    rows: Int[Array, "blocks bins m"]
    groups: Int[Array, "blocks bins m"]

    def fit(self, x: Layer) -> _Fit:
        layer_is_wide = is_wide(self.row_mask.samples, x.columns.length)
        if layer_is_wide:
            s, factor = wide_form(x.dense(), self.row_mask)
        else:
            s, factor = x.spectrum()
        ridges = self.measure.ridges(s)
        shifts = ridges * x.trace()
        penalties = wide_penalties(s, shifts) if layer_is_wide else tall_penalties(s, shifts, self.row_mask.count)
        fit = _Fit(factor, penalties, shifts, ridges)

        if self.plan.refits_all:
            bins, groups = jnp.asarray(self.measure.groups.all_members(self.row_mask.samples)).T
            return fit._replace(refits=Refits(bins, groups, number=jnp.int32(len(groups))))
        if len(self.rows) > 1:
            if layer_is_wide:
                return fit
            worst = loop(lambda i: self._worst_errors(self._left_out(x, fit, i), i), jnp.arange(len(self.rows)))
            return fit._replace(refits=Refits.of(lax.collapse(worst, 0, 2), lax.collapse(self.groups, 0, 2)))

        left_out = self._left_out(x, fit, 0)
        if not layer_is_wide:
            refits = Refits.of(self._worst_errors(left_out, 0), self.groups[0])
            left_out = left_out.without(refits.contain(self.groups[0]))
            fit = fit._replace(refits=refits)
        form = QuadraticForm.of(left_out, fit.penalties) if self.plan.uses_form else None
        return fit._replace(left_out=left_out, form=form)

    def core(self, x: Layer, fit: _Fit, y: Layer) -> Float[Array, ""]:
        errors = self._errors_of_refits(x, fit.refits, fit.shifts, y)
        if fit.left_out is not None:
            errors = self._errors_at_once(fit, fit.left_out, self._read(y.take_rows, 0), errors)
        elif not self.plan.refits_all:
            errors = errors + self._errors_by_block(x, fit, y)
        return self.measure.choose(errors, fit.ridges)

    def _errors_of_refits(self, x: Layer, refits: Refits | None, shifts: Array, y: Layer) -> Array:
        """Return each penalty's error on the groups that are fitted again. Usually there are none."""
        if refits is None:
            return jnp.zeros_like(shifts)

        def add_group(i: Array, errors: Array) -> Array:
            rows = lax.collapse(self.rows, 0, 2)[refits.bins[i]]
            in_group = lax.collapse(self.groups, 0, 2)[refits.bins[i]] == refits.groups[i]
            held_out, y_group = refitted_residuals(x, y, rows, in_group, shifts, self.row_mask)
            errors = errors + lax.map(lambda of_penalty: self.measure.error(of_penalty, y_group), held_out)
            return jnp.where(in_group.sum() < self.row_mask.count, errors, jnp.inf)  # Some rows must be left to fit.

        return lax.fori_loop(jnp.int32(0), refits.number, add_group, jnp.zeros_like(shifts))

    def _errors_at_once(self, fit: _Fit, left_out: LeftOut, y: Float[Array, "bins m e"], refitted: Array) -> Array:
        """Return each penalty's error, with that of the refits. It may be rough where it cannot be the least."""
        cross = _cross(left_out.z, y)

        def from_residuals() -> Array:
            return refitted + self._errors(left_out, fit.penalties, y, cross)

        if fit.form is None:
            return from_residuals()
        errors, rounding = fit.form.squared_residuals(left_out.z, fit.penalties, y, cross)
        errors = jnp.where(left_out.is_reliable, refitted + errors, jnp.inf)
        rounding = jnp.where(left_out.is_reliable, rounding, 0)
        may_be_least = errors - rounding <= jnp.min(errors + rounding)
        is_rough = rounding > _FORM_TOLERANCE * jnp.sum(y * y)
        return lax.cond(jnp.any(may_be_least & is_rough), from_residuals, lambda: errors)

    def _errors_by_block(self, x: Layer, fit: _Fit, y: Layer) -> Float[Array, " penalties"]:
        def cross_of_block(block: Array) -> Array:
            return _cross(self._z(x, fit, block), self._read(y.take_rows, block))

        def errors_of_block(block: Array) -> Array:
            return self._errors(self._left_out(x, fit, block), fit.penalties, self._read(y.take_rows, block), cross)

        cross = fold(cross_of_block, len(self.rows))
        return fold(errors_of_block, len(self.rows))

    def _errors(
        self, left_out: LeftOut, penalties: Penalties, y: Float[Array, "bins m e"], cross: Float[Array, "r e"]
    ) -> Float[Array, " penalties"]:
        """Return each penalty's error on one block, from the residuals themselves."""

        def of_penalty(step: tuple[Array, Penalties]) -> Array:
            inverses, penalty = step
            held_out = residuals(left_out.z, inverses, penalty, y, cross)
            return self.measure.error(lax.collapse(held_out, 0, 2), lax.collapse(y, 0, 2))

        return jnp.where(left_out.is_reliable, lax.map(of_penalty, (left_out.inverses, penalties)), jnp.inf)

    def _left_out(self, x: Layer, fit: _Fit, block: Array | int) -> LeftOut:
        left_out = LeftOut.of(self._z(x, fit, block), self._same_group(block), fit.penalties, self.row_mask.count)
        if fit.refits is None:
            return left_out
        return left_out.without(fit.refits.contain(entry(self.groups, block)))

    def _worst_errors(self, left_out: LeftOut, block: Array | int) -> Float[Array, "bins m"]:
        """Only the fixed penalties count. A lower one could make so many groups doubtful that none is refitted."""
        errors = left_out.errors[: len(self.measure.fixed_ridges)]
        return worst_of_each_group(errors.max(axis=0), self._same_group(block))

    def _same_group(self, block: Array | int) -> Bool[Array, "bins m m"]:
        groups = entry(self.groups, block)
        return (groups[:, :, None] == groups[:, None, :]) & (groups != NO_GROUP)[:, :, None]

    def _z(self, x: Layer, fit: _Fit, block: Array | int) -> Float[Array, "bins m r"]:
        if is_wide(self.row_mask.samples, x.columns.length):
            return self._read(Layer.of(fit.factor, x.devices).take_rows, block)
        return self._read(x.mapped(fit.factor).take_rows, block)

    def _read(self, take_rows: Callable[[Array], Array], block: Array | int) -> Float[Array, "bins m columns"]:
        """Return the rows of one block, with zeros at the places that hold no counted row."""
        rows = entry(self.rows, block)
        values = take_rows(rows.ravel()).reshape(*rows.shape, -1)
        return jnp.where((entry(self.groups, block) != NO_GROUP)[:, :, None], values, 0)


def _cross(z: Float[Array, "bins m r"], y: Float[Array, "bins m e"]) -> Float[Array, "r e"]:
    return matmul(lax.collapse(z, 0, 2).T, lax.collapse(y, 0, 2))
