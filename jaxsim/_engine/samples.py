"""The route through descriptions of the samples: `describe` once a layer, and `match` once a pair.

Linear CKA takes it too where many permutations reuse its whole Gram matrices.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxsim._engine.bank import (
    Bank,
    CollectiveOrder,
    Members,
    in_layer_order,
    map_group_pairs,
    map_side,
    members_of,
    summary_of,
    take,
    traces_of,
)
from jaxsim._engine.layer import Layer
from jaxsim._engine.plan import Order, Plan, PreparedLayers
from jaxsim._engine.problem import ProblemShape
from jaxsim._engine.storage import storages
from jaxsim._inputs.pairs import PairArray
from jaxsim._inputs.rows import x_and_y
from jaxsim._linalg.basics import gram, loop, matmul
from jaxsim._linalg.centring import RowMask
from jaxsim._measures.base import GramMeasure, KernelMeasure, SampleMeasure
from jaxsim._measures.debiased import DebiasedCKA, TileEdge, terms_from_entries, u_centred

_PERMUTING = 100  # operations for each entry of a kernel that is gathered in a new order
_MATCHING = 10  # and for each entry of each pair, whose product is too thin to run at full speed


@dataclass(frozen=True)
class _LinearKernel(KernelMeasure):
    """Linear CKA's description: the whole Gram matrix."""

    is_debiased: bool

    def describe(self, x: Float[Array, "n d"], row_mask: RowMask) -> Float[Array, "n n"]:
        k = gram(x)
        if not self.is_debiased:
            return k
        sample = jnp.where(row_mask.mask, jnp.arange(len(x)), -1)
        rows = TileEdge(sample[:, None], jnp.diagonal(k)[:, None])
        columns = TileEdge(sample[None, :], jnp.diagonal(k)[None, :])
        return u_centred(k, rows, columns, jnp.trace(k), row_mask.count)


class _Descriptions(NamedTuple):
    """The descriptions of a side's layers, stacked in groups of one shape."""

    groups: list[Members]
    stacks: list[Any]

    @staticmethod
    def of(banks: list[Bank], per_bank: list[Any]) -> "_Descriptions":
        """Join the banks' descriptions into one group if their shapes allow it, so that one loop serves all pairs."""
        shapes = {tuple(leaf.shape[1:] for leaf in jax.tree.leaves(stack)) for stack in per_bank}
        if len(shapes) > 1:
            return _Descriptions(members_of(banks), per_bank)
        layers = sum(len(bank.members) for bank in banks)
        return _Descriptions([tuple(range(layers))], [in_layer_order(per_bank, members_of(banks))])


@dataclass(frozen=True, kw_only=True)
class SamplePlan(Plan):
    measure: SampleMeasure
    held: bool
    """Whether the descriptions are kept, or made again for each pair."""

    def run(
        self, problem: ProblemShape, sides: list[list[Bank]], row_mask: RowMask, pairs: PairArray
    ) -> PreparedLayers:
        summaries = [summary_of(banks, traces_of(banks, row_mask.devices)) for banks in sides]
        steps = CollectiveOrder(row_mask.devices, (summaries, row_mask.count))
        descriptions = problem.layers if self.held else problem.layers + 2 * len(pairs)

        def describe(layer: Layer, order: Order = None) -> Any:
            problem.report(1 / descriptions)
            return self.measure.describe(layer.permuted(order).dense(), row_mask)

        def total(shares: Array) -> Array:
            return steps.sum(shares.astype(summaries[0].scale.dtype))

        work = _Work(self.measure, sides, row_mask, pairs, steps, describe, total)
        if not self.held:
            cores, terms = work.describing_again()
        elif isinstance(self.measure, KernelMeasure):
            cores, terms = work.holding_kernels()
        else:
            cores, terms = work.holding_descriptions()

        if isinstance(problem.measure, DebiasedCKA):
            for side, banks in enumerate(sides):
                diagonal_squares = map_side(banks, lambda layer: jnp.sum(layer.gram_diagonal() ** 2))
                terms[side] = terms_from_entries(terms[side], diagonal_squares, row_mask.count)
        return PreparedLayers(cores, [summary._replace(terms=x) for summary, x in zip(summaries, terms, strict=True)])


@dataclass(frozen=True)
class _Work:
    """The three ways to run a `SamplePlan`. Each returns the function that gives the cores, and each side's terms."""

    measure: SampleMeasure
    sides: list[list[Bank]]
    row_mask: RowMask
    pairs: PairArray
    steps: CollectiveOrder
    describe: Callable[..., Any]
    total: Callable[[Array], Array]
    """Completes the devices' shares of a sum, as floats."""

    def holding_kernels(self) -> tuple[Callable[[Order], Array], list[Any]]:
        kernels = [self._descriptions(banks).stacks[0] for banks in self.sides]
        terms = [self.total(jax.vmap(self._layer_terms)(stack)) for stack in kernels]
        x_kernels, y_kernels = x_and_y(kernels)
        rows_first = x_kernels.transpose(1, 0, 2)
        # With the layers last, a permutation moves runs of memory instead of single entries.
        layers_last = y_kernels.transpose(1, 2, 0)

        def cores(order: Order) -> Array:
            permuted = layers_last if order is None else layers_last[order[:, None], order[None, :]]
            return self.total(matmul(rows_first, permuted).sum(axis=0))[self.pairs[:, 0], self.pairs[:, 1]]

        return cores, terms

    def holding_descriptions(self) -> tuple[Callable[[Order], Array], list[Any]]:
        held = [self._descriptions(banks) for banks in self.sides]
        terms = []
        for groups, stacks in held:
            terms.append(self.total(in_layer_order([loop(self._layer_terms, stack) for stack in stacks], groups)))

        def cores(order: Order) -> Array:
            x, y = x_and_y(held)
            if order is not None:  # A description may break ties by the order of the rows, so it is made again.
                _, y_banks = x_and_y(self.sides)
                describe = partial(self.describe, order=order)
                y = _Descriptions.of(y_banks, [bank.map(describe, together=False) for bank in y_banks])

            def of_groups(p: int, q: int, indices: Array, places: np.ndarray) -> Array:
                return loop(lambda pair: self._match(take(x.stacks[p], pair[0]), take(y.stacks[q], pair[1])), indices)

            return self.total(map_group_pairs(of_groups, x.groups, y.groups, self.pairs))

        return cores, terms

    def describing_again(self) -> tuple[Callable[[Order], Array], list[Any]]:
        def terms_of(layer: Layer) -> Array:
            return self._layer_terms(self.describe(layer))

        terms = []
        for banks in self.sides:
            per_bank = [self.steps.map(bank, terms_of) for bank in banks]
            terms.append(self.total(in_layer_order(per_bank, members_of(banks))))

        def cores(order: Order) -> Array:
            x_banks, y_banks = x_and_y(self.sides)

            def of_banks(p: int, q: int, indices: Array, places: np.ndarray) -> Array:
                x = self.steps.delayed(x_banks[p])
                y = self.steps.delayed(y_banks[q])

                def of_pair(pair: Array) -> Array:
                    return self._match(self.describe(x.layer(pair[0])), self.describe(y.layer(pair[1]), order))

                return self.total(loop(of_pair, indices))

            return map_group_pairs(of_banks, members_of(x_banks), members_of(y_banks), self.pairs)

        return cores, terms

    def _descriptions(self, banks: list[Bank]) -> _Descriptions:
        return _Descriptions.of(banks, [self.steps.map(bank, self.describe) for bank in banks])

    def _layer_terms(self, description: Any) -> Array:
        return self.measure.layer_terms(description, self.row_mask)

    def _match(self, x: Any, y: Any) -> Array:
        return self.measure.match(x, y, self.row_mask)


def plans(problem: ProblemShape) -> list[SamplePlan]:
    measure = problem.measure
    if isinstance(measure, GramMeasure) and problem.repeats > 1:
        measure = _LinearKernel(is_debiased=isinstance(measure, DebiasedCKA))
    if not isinstance(measure, SampleMeasure):
        return []
    all_rows = problem.samples * problem.shards
    matrix = problem.samples * all_rows  # this device's rows of an n x n matrix
    y_layers = len(x_and_y(problem.widths)[1])
    storage = storages(problem, 2 * matrix)[0]
    description, describing = measure.memory(problem.samples, all_rows, problem.widest)

    working = describing + 3 * all_rows * problem.widest  # with three copies of one layer
    holding = 2 * problem.layers * description  # the descriptions, by bank and joined
    holding += y_layers * description  # those of y in another order

    once_a_layer = 2 * matrix * problem.columns
    comparing = matrix * problem.repeats * (_PERMUTING * y_layers + _MATCHING * problem.pairs)
    describing_both_again = 4 * matrix * problem.widest * problem.pairs * problem.repeats
    return [
        SamplePlan(
            storage=storage,
            entries=storage.entries + (working + holding) * problem.passes,
            cost=once_a_layer + comparing,
            measure=measure,
            held=True,
        ),
        SamplePlan(
            storage=storage,
            entries=storage.entries + working * problem.passes,
            cost=once_a_layer + comparing + describing_both_again,
            measure=measure,
            held=False,
        ),
    ]
