"""The route through cross-covariances: `prepare` once a layer, then one product XᵀY and one `compare` a pair.

Its plans, with their estimates of time and memory, are in `cross_plans.py`.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int

from jaxsim._devices import Devices
from jaxsim._engine.bank import (
    Bank,
    CollectiveOrder,
    in_layer_order,
    map_group_pairs,
    members_of,
    summary_of,
    traces_of,
)
from jaxsim._engine.layer import Layer
from jaxsim._engine.plan import Order, Plan, PreparedLayers
from jaxsim._engine.problem import ProblemShape
from jaxsim._engine.sketch import sketch_axes
from jaxsim._inputs.pairs import PairArray
from jaxsim._inputs.rows import x_and_y
from jaxsim._linalg.axes import graded_axes, row_space
from jaxsim._linalg.basics import ceil_div, loop
from jaxsim._linalg.blocks import Blocks
from jaxsim._linalg.centring import RowMask
from jaxsim._linalg.nuclear import Solver
from jaxsim._measures.base import LayerFacts, LayerMoments, MomentMeasure, PairBatch, Prepared, Summary
from jaxsim._measures.sketched import SketchedCKA
from jaxsim._moments.covariance import Covariance


class _Role(NamedTuple):
    """The layers of a side, ready to play x or y."""

    banks: list[Bank]
    summary: Summary
    details: list[Any]
    """For each bank, the details that `prepare` gave."""


@dataclass(frozen=True, kw_only=True)
class CrossPlan(Plan):
    solver: Solver
    rows: int
    """The rows in one product."""
    batch: int
    """The pairs that a device compares at once."""
    cached: bool = False
    """Whether mapped layers are kept, or mapped again each time that they are read."""
    layers_together: bool = False
    """Whether the layers of a bank are prepared in one operation, or take turns."""
    pairs_together: bool = False
    """Whether the products of a batch are formed in one operation, or take turns."""
    saved: bool = False
    """Whether a derivative keeps what `compare` found for each pair, or solves again in the backward pass."""
    runs_users_code: bool = False
    """Whether `prepare` and `compare` call a user's measure."""

    @property
    def suits_vmap(self) -> bool:
        return not (self.solver.branches or self.runs_users_code)

    def run(
        self, problem: ProblemShape[MomentMeasure], sides: list[list[Bank]], row_mask: RowMask, pairs: PairArray
    ) -> PreparedLayers:
        return self.run_after((), problem, sides, row_mask, pairs)

    def run_after(
        self,
        earlier: Any,
        problem: ProblemShape[MomentMeasure],
        sides: list[list[Bank]],
        row_mask: RowMask,
        pairs: PairArray,
    ) -> PreparedLayers:
        """Run the plan, with its collectives waiting for the arrays in `earlier`."""
        devices = row_mask.devices
        summaries = [summary_of(banks, traces_of(banks, devices)) for banks in sides]
        sides = [self._with_wide_layers_factored(problem, banks, devices) for banks in sides]
        steps = CollectiveOrder(devices, (summaries, earlier, row_mask.count))

        # A set that meets itself is prepared once, unless its two roles differ.
        roles_differ = len(sides) == 2 or len(problem.measure.maps) == 1 or problem.is_sketched(problem.widest)
        roles = []
        for role in range(2 if roles_differ else 1):
            banks = x_and_y(sides)[role]
            summary = x_and_y(summaries)[role]
            roles.append(self._prepare(problem, role, banks, summary, row_mask, steps))
        for role, prepared in enumerate(roles):
            if role in self.solver.graded:
                graded_banks = [self._graded(problem, bank, steps) for bank in prepared.banks]
                roles[role] = prepared._replace(banks=graded_banks)

        def cores(order: Order) -> Array:
            # Each call continues from the steps above, and not from another call.
            own_steps = replace(steps)
            x, y = x_and_y(roles)
            return self._compare_all(problem, x, y, row_mask, pairs, order, own_steps)

        return PreparedLayers(cores, [prepared.summary for prepared in roles])

    def _with_wide_layers_factored(self, problem: ProblemShape, banks: list[Bank], devices: Devices) -> list[Bank]:
        """Replace wide layers by their graded n x n factors. Those have one shape, so they share one bank."""
        wide = [bank for bank in banks if problem.is_factored(bank.width)]
        narrow = [bank for bank in banks if not problem.is_factored(bank.width)]
        if not wide:
            return banks

        def factor(layer: Layer) -> Array:
            return row_space(layer.dense(), problem.hardware)[0]

        factors = jnp.concatenate([bank.map(factor, together=self.layers_together) for bank in wide])
        joined = replace(
            wide[0],
            members=tuple(layer for bank in wide for layer in bank.members),
            scale=jnp.concatenate([bank.scale for bank in wide]),
            finite=jnp.concatenate([bank.finite for bank in wide]),
            offset=jnp.concatenate([bank.offset for bank in wide]),
            graded=True,
        )
        return [*narrow, joined.holding(factors, devices)]

    def _prepare(
        self,
        problem: ProblemShape[MomentMeasure],
        role: int,
        banks: list[Bank],
        summary: Summary,
        row_mask: RowMask,
        steps: CollectiveOrder,
    ) -> _Role:
        """Run the measure's `prepare` on every layer of a side, and apply the maps that it gives."""
        measure = problem.measure
        mapped_banks = []
        terms = []
        details = []
        for bank in banks:
            if isinstance(measure, SketchedCKA) and problem.is_sketched(bank.width):
                features = jnp.array(x_and_y(problem.widths)[role])
                facts = bank.select((features, summary.trace))
                bank, prepared = self._sketch_bank(measure, role, bank, facts, steps)
            else:
                prepared = self._prepare_bank(measure, role, bank, bank.select(summary), row_mask.count, steps)
            if prepared.axes is not None:
                bank = self._mapped(bank, prepared.axes, row_mask.devices)
            mapped_banks.append(bank)
            terms.append(prepared.terms)
            details.append(prepared.details)
        summary = summary._replace(terms=in_layer_order(terms, members_of(banks)))
        return _Role(mapped_banks, summary, details)

    def _prepare_bank(
        self, measure: MomentMeasure, role: int, bank: Bank, summary: Summary, samples: Array, steps: CollectiveOrder
    ) -> Prepared:
        def prepare(layer: LayerMoments, scale: Array, finite: Array, trace: Array, offset: Array) -> Prepared:
            return measure.prepare(
                layer, LayerFacts(role, samples, scale, finite, trace, offset, is_rotated=bank.graded)
            )

        facts = summary.scale, summary.finite, summary.trace, bank.offset
        if self.runs_users_code and self.layers_together:
            # Only the products go together. The user's code takes the layers in turn.
            covariances = steps.map(bank, lambda layer: layer.covariance(), together=True)
            known = replace(bank, handles=covariances, view=Covariance)
            return known.map(prepare, *facts, together=False)
        return steps.map(bank, prepare, *facts, together=self.layers_together)

    def _sketch_bank(
        self, measure: SketchedCKA, role: int, bank: Bank, facts: tuple[Array, Array], steps: CollectiveOrder
    ) -> tuple[Bank, Prepared]:
        """Return the bank of the sketches, and their terms. `facts` holds the true widths and traces of the layers."""

        def square(sketch: LayerMoments, features: Array, trace: Array) -> Array:
            return measure.estimated_square(sketch.covariance(), features, trace)

        axes = steps.map(bank, partial(sketch_axes, measure, role, bank.width), *facts, together=self.layers_together)
        sketches = self._mapped(bank, axes, steps.devices)
        return sketches, Prepared(terms=steps.map(sketches, square, *facts, together=self.layers_together))

    def _graded(self, problem: ProblemShape, bank: Bank, steps: CollectiveOrder) -> Bank:
        """Rotate the layers to the axes that the solver needs."""
        if bank.graded:
            return bank

        def axes_of(layer: LayerMoments) -> Array:
            return graded_axes(layer.covariance(), problem.hardware)

        axes = steps.map(bank, axes_of, together=self.layers_together)
        return self._mapped(bank, axes, steps.devices)

    def _mapped(self, bank: Bank, axes: Float[Array, "layers width new"], devices: Devices) -> Bank:
        """Return the bank with each layer multiplied by its `axes`.

        It counts as graded, since a measure that has a solver must give maps whose columns fall in size.
        """
        bank = replace(bank.mapped(axes), graded=True)
        if self.cached:
            return bank.holding(bank.map(Layer.dense), devices)
        return bank

    def _compare_all(
        self,
        problem: ProblemShape[MomentMeasure],
        x: _Role,
        y: _Role,
        row_mask: RowMask,
        pairs: PairArray,
        order: Order,
        steps: CollectiveOrder,
    ) -> Float[Array, " pairs"]:
        """Return the core of every pair, from one loop for each two banks that meet."""

        def of_banks(x_bank: int, y_bank: int, indices: Int[Array, "pairs 2"], places: np.ndarray) -> Array:
            """`indices` counts within the two banks, and `pairs[places]` within the two sides."""
            cross = self.cross_products(steps.delayed(x.banks[x_bank]), y.banks[y_bank], order)

            def compare(crosses: Float[Array, "batch i j"], batch: Int[Array, " batch"]) -> Array:
                problem.report(len(batch) / len(pairs))
                x_layers, y_layers = jnp.asarray(pairs[places])[batch].T
                pair_batch = PairBatch(
                    x=x.summary.take(x_layers),
                    y=y.summary.take(y_layers),
                    x_details=jax.tree.map(lambda values: values[indices[batch, 0]], x.details[x_bank]),
                    y_details=jax.tree.map(lambda values: values[indices[batch, 1]], y.details[y_bank]),
                    samples=row_mask.count,
                )
                return problem.measure.compare(crosses, pair_batch, self.solver)

            return steps.record(self._in_batches(cross, compare, indices, row_mask.devices))

        return map_group_pairs(of_banks, members_of(x.banks), members_of(y.banks), pairs)

    def cross_products(self, x: Bank, y: Bank, order: Order) -> Callable[[Int[Array, " 2"]], Float[Array, "i j"]]:
        """Return the function that gives this device's share of XᵀY, for a pair of indices into the two banks."""

        def cross(pair: Array) -> Array:
            y_layer = y.layer(pair[1])
            if order is not None:
                y_layer = y_layer.permuted(order)
            return x.layer(pair[0]).cross(y_layer, self.rows)

        return cross

    def _in_batches(
        self,
        cross: Callable[[Int[Array, " 2"]], Float[Array, "i j"]],
        compare: Callable[[Float[Array, "batch i j"], Int[Array, " batch"]], Float[Array, " batch"]],
        pairs: Int[Array, "pairs 2"],
        devices: Devices,
    ) -> Float[Array, " pairs"]:
        """Compare the pairs a batch at a time. `compare` gets their products, and their places in `pairs`."""

        def products(batch: Array) -> Array:
            if len(batch) == 1:
                return cross(pairs[batch[0]])[None]
            if self.pairs_together:
                return jax.vmap(cross)(pairs[batch])
            return lax.map(cross, pairs[batch])

        if len(pairs) == 1:
            return compare(devices.sum(products(jnp.arange(1))), jnp.arange(1))

        # Each pair is assigned to one of the `workers`. A user's code runs on all devices alike instead: under
        # `shard_map`, a value that differs between devices has another type, with which a loop in that code would fail.
        workers = Devices() if self.runs_users_code else devices
        batch_size = Blocks.of(ceil_div(len(pairs), workers.size), self.batch).size
        rounds = ceil_div(len(pairs), workers.size * batch_size)
        # The last round repeats pairs if there are too few to fill it.
        schedule = np.resize(np.arange(len(pairs)), (rounds, workers.size, batch_size))
        products_without_saving = jax.checkpoint(products, prevent_cse=False)

        def one_round(batches: Int[Array, "devices batch"]) -> Array:
            batch = batches[workers.index]
            if workers.split:  # Every device holds a share of every product, and receives the sums of its own.
                shares = products_without_saving(batches.ravel())
                return compare(lax.psum_scatter(shares, workers.axis, tiled=True), batch)
            return compare(devices.sum(products_without_saving(batch)), batch)

        # `lax.map` keeps each round's results for the backward pass, while `loop` computes them again.
        if self.saved and rounds > 1:
            cores = lax.map(one_round, jnp.asarray(schedule))
        else:
            cores = loop(one_round, jnp.asarray(schedule))
        if workers.axis is not None:
            # Each device writes its cores into its own places of the schedule, so their sum gives all cores to all.
            is_this_device = (jnp.arange(workers.size) == workers.index)[None, :, None]
            cores = lax.psum(jnp.where(is_this_device, cores[:, None], 0), workers.axis)
        return cores.ravel()[: len(pairs)]
