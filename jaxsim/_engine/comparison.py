"""Prepares the layers of a job once, and compares its pairs by the planned route."""

from collections.abc import Callable
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from jaxsim._devices import Devices
from jaxsim._engine.bank import Counted
from jaxsim._engine.cross import cross_cores, factored, own_squares, prepared
from jaxsim._engine.job import Job, Task, all_pairs, sizes_of
from jaxsim._engine.kernels import kernel_cores
from jaxsim._engine.plan import Plan, make_plan
from jaxsim._engine.side import Side
from jaxsim._engine.tiles import tile_cores
from jaxsim._inputs.arrays import compute_dtype
from jaxsim._inputs.rows import Rows
from jaxsim._linalg.basics import matmul
from jaxsim._measures.base import Measure, Sums
from jaxsim._measures.cka import unbiased_core, unbiased_square

Order = Int[Array, " samples"] | None
Route = tuple[Callable[[Order], Float[Array, " pairs"]], list[Array], list[Array]]
"""The cores of the pairs for an order of the last side's rows; and by side, each layer's square and diagonal."""


def sides_of(rows: Rows, devices: Devices, plan: Plan) -> list[Side]:
    counted = Counted(rows.keep, rows.sides[0][0].shape[1], devices)
    dtype = compute_dtype(*jax.tree.leaves(rows.sides))
    return [Side.of(parts, b, counted, dtype, plan) for parts, b in zip(rows.sides, plan.buckets, strict=True)]


class Comparison:
    """Prepared layers, ready to give the sums of their pairs. The compiler drops what a measure does not use."""

    def __init__(
        self, rows: Rows, measure: Measure, devices: Devices, task: Task, derivative: bool = False, repeats: int = 1
    ) -> None:
        self.pairs = all_pairs(sizes_of(rows)) if task.pairs is None else np.array(task.pairs, np.int32)
        self.job = replace(
            Job.of(rows, devices, len(self.pairs), task.memory_limit), derivative=derivative, repeats=repeats
        )
        self.plan = make_plan(self.job, measure, task.route)
        self.sides = sides_of(rows, devices, self.plan)
        self.devices, self.count = devices, self.sides[0].counted.count
        self.traces = [devices.sum(side.each(lambda layer: layer.norms().sum())) for side in self.sides]
        route = {"tiles": self._tiles, "cross": self._cross, "kernels": self._kernels}[self.plan.route]
        self._cores, squares, diagonals = route()
        if measure.unbiased:
            squares = list(map(self._unbiased, squares, diagonals, self.traces))
        self.summaries = list(map(Side.summary, self.sides, self.traces, squares))

    def sums(self, order: Order = None) -> Sums:
        """The sums of each pair, with the rows of the last side taken in `order`."""
        x, y = (self.summaries[k].take(self.pairs[:, k]) for k in (0, -1))
        core = self._cores(order)
        if len(self.sides) == 1:  # a layer against itself is exact
            core = jnp.where(self.pairs[:, 0] == self.pairs[:, 1], self.plan.measure.own_core(x), core)
        return Sums(core, x, y, self.count)

    def _tiles(self) -> Route:
        cores, squares, diagonals = tile_cores(self.sides, self.plan, self.job.derivative)
        return lambda order: cores[self.pairs[:, 0], self.pairs[:, 1]], squares, diagonals

    def _kernels(self) -> Route:
        return *kernel_cores(self.sides, self.pairs, self.plan), self._diagonals()

    def _cross(self) -> Route:
        measure, (i, j) = self.plan.measure, self.pairs.T
        sides, diagonals = [factored(side, self.job) for side in self.sides], self._diagonals()
        sides = [prepared(side, self.job, self.plan) if measure.prepares(k) else side for k, side in enumerate(sides)]
        traces, needed = self.traces[0][i] * self.traces[-1][j], np.flatnonzero((i != j) | (len(sides) == 2))

        def cores(order: Order) -> Array:
            core = jnp.zeros_like(traces)
            if len(needed):
                found = cross_cores(sides[0], sides[-1], self.pairs[needed], traces[needed], self.plan, order)
                core = core.at[needed].set(found)
            if not measure.unbiased:
                return core
            products = matmul(diagonals[0], (diagonals[-1] if order is None else diagonals[-1][:, order]).T)
            return unbiased_core(core, self.devices.sum(products)[i, j], traces, self.count)

        return (cores, [own_squares(side) for side in sides] if measure.needs_square else self.traces, diagonals)

    def _diagonals(self) -> list[Array]:
        return [side.norms() for side in self.sides] if self.plan.measure.unbiased else []

    def _unbiased(self, square: Array, diagonal: Array, trace: Array) -> Array:
        diagonals, from_entries = self.devices.sum(jnp.sum(diagonal**2, axis=1)), self.plan.route != "cross"
        if not from_entries:
            square = unbiased_core(square, diagonals, trace * trace, self.count)
        return unbiased_square(square, diagonals, self.count, from_entries=from_entries)
