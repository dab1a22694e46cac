"""The route of a user's `RowMeasure` or function: whole raw layers, `prepare` once a layer and `compare` once a pair.

It holds no collective. Either the compiler partitions the user's code, or the rows were gathered before it.
"""

from dataclasses import dataclass
from functools import partial
from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxsim._engine.bank import Bank, map_group_pairs, map_side, members_of, summary_of, take
from jaxsim._engine.layer import Layer
from jaxsim._engine.plan import Order, Plan, PreparedLayers
from jaxsim._engine.problem import ProblemShape
from jaxsim._engine.storage import Storage, bank_shapes
from jaxsim._inputs.pairs import PairArray
from jaxsim._inputs.rows import x_and_y
from jaxsim._linalg.basics import loop, sum_squares
from jaxsim._linalg.centring import RowMask, center
from jaxsim._measures.adapters import UserKernel, UserRows
from jaxsim._measures.base import Summary

_PREPARING = 3  # times the size of its result, as a guess at the work of a user's `prepare`


@dataclass(frozen=True, kw_only=True)
class UserRowsPlan(Plan):
    held: bool
    """Whether the prepared layers are kept, or prepared again for each pair."""

    @property
    def suits_vmap(self) -> bool:
        return False

    def run(
        self, problem: ProblemShape[UserRows], sides: list[list[Bank]], row_mask: RowMask, pairs: PairArray
    ) -> PreparedLayers:
        measure = problem.measure
        x_banks, y_banks = x_and_y(sides)

        def prepare(layer: Layer, order: Order = None) -> Any:
            return measure.prepare(layer.permuted(order).dense(), row_mask.keep)

        def prepare_banks(banks: list[Bank], order: Order = None) -> list[Any]:
            return [bank.map(partial(prepare, order=order), together=False) for bank in banks]

        held = [prepare_banks(banks) if self.held else [] for banks in sides]

        def cores(order: Order) -> Array:
            x_held, y_held = x_and_y(held)
            if self.held and order is not None:
                y_held = prepare_banks(y_banks, order)

            def of_banks(p: int, q: int, indices: Array, places: np.ndarray) -> Array:
                def of_pair(pair: Array) -> Array:
                    if self.held:
                        x = take(x_held[p], pair[0])
                        y = take(y_held[q], pair[1])
                    else:
                        x = prepare(x_banks[p].layer(pair[0]))
                        y = prepare(y_banks[q].layer(pair[1]), order)
                    return measure.compare(x, y, row_mask.keep, row_mask.samples)

                with measure.naming_widths(x_banks[p].width, y_banks[q].width):
                    return loop(of_pair, indices)

            return map_group_pairs(of_banks, members_of(x_banks), members_of(y_banks), pairs)

        return PreparedLayers(cores, [_summary(measure, banks, row_mask) for banks in sides])


def _summary(measure: UserRows, banks: list[Bank], row_mask: RowMask) -> Summary:
    """Only `KernelAlignment` asks whether a layer is constant or not finite, so the others skip that pass."""

    def of_layer(layer: Layer) -> Summary:
        centred = center(layer.dense(), row_mask)
        return Summary(centred.scale, centred.finite, sum_squares(centred.rows))

    if isinstance(measure, UserKernel):
        return map_side(banks, of_layer)
    return summary_of(banks, traces=jnp.zeros(sum(len(bank.members) for bank in banks)))


def plans(problem: ProblemShape) -> list[UserRowsPlan]:
    """Count the layers and what `prepare` gives. The work of the user's `compare` is not known, and not counted."""
    measure = problem.measure
    if not isinstance(measure, UserRows):
        return []
    storage = Storage("raw", bank_shapes(problem, cost_of_column=0), entries=0)
    x_widths, y_widths = x_and_y(problem.widths)
    one_pair = problem.samples * (max(x_widths) + max(y_widths))
    if not measure.has_prepare:
        return [UserRowsPlan(storage=storage, entries=one_pair, cost=0, held=False)]

    prepared = [measure.prepared_entries(problem.samples, bank.width) for bank in storage.banks]
    working = one_pair + _PREPARING * max(prepared)
    all_layers = sum(len(bank.members) * entries for bank, entries in zip(storage.banks, prepared, strict=True))
    # A cost of 0 makes the planner keep the prepared layers wherever the limit allows it.
    return [
        UserRowsPlan(storage=storage, entries=working + all_layers * problem.passes, cost=0, held=True),
        UserRowsPlan(storage=storage, entries=working + max(prepared), cost=1, held=False),
    ]
