"""Runs a job: prepares each layer once, and compares the pairs by the planned route."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_derivatives import SymbolicZero
from jaxtyping import Array, Float, Int

from jaxsim._devices import Devices
from jaxsim._engine.bank import Counted
from jaxsim._engine.cross import cross_cores, own_squares, prepared
from jaxsim._engine.kernels import kernel_cores
from jaxsim._engine.plan import Job, Pairs, Plan, make_plan
from jaxsim._engine.residual import exact_gap
from jaxsim._engine.sharding import local_rows, on_devices
from jaxsim._engine.side import Side
from jaxsim._engine.tiles import tile_cores
from jaxsim._inputs.arrays import compute_dtype
from jaxsim._inputs.rows import Inputs, Rows
from jaxsim._linalg.basics import matmul
from jaxsim._measures.base import Measure, Sums
from jaxsim._measures.cka import unbiased_core, unbiased_square


@dataclass(frozen=True)
class Task:
    """The static part of a call."""

    pairs: Pairs | None = None
    """Indices into the first set and the last. None asks for the whole matrix."""
    memory_limit: int | None = None
    axis_name: Hashable | None = None
    undefined: float | None = None
    """What an undefined score becomes, with a zero gradient, instead of NaN."""
    single: bool = False
    """The job is one pair, and its score is wanted as a scalar. Distances then resolve down to 1e-5."""
    route: str | None = None
    """Overrides the planner, to test and time each route."""


@partial(jax.jit, static_argnums=2)
def scores(inputs: Inputs, measure: Measure, task: Task) -> Float[Array, "..."]:
    """The matrix of scores, or one score for each of the task's pairs."""

    def body(inputs: Inputs, devices: Devices, measure: Measure) -> Array:
        rows, devices = local_rows(inputs, devices)
        sums = pair_sums(rows, measure, devices, task)
        if task.single and measure.distance:
            sums = sums._replace(gap=exact_gap(rows, devices, sums.core))
        values = devices.agree(measure.score(sums, jnp.nan if task.undefined is None else task.undefined))
        return values[0] if task.single else values if task.pairs else as_matrix(values, sizes_of(rows))

    return on_devices(body, inputs, task.axis_name, measure)


def sizes_of(rows: Rows) -> tuple[int, ...]:
    return tuple(sum(len(part) for part in side) for side in rows.sides)


@lru_cache
def all_pairs(sizes: tuple[int, ...]) -> np.ndarray:
    """Every pair of two sets, or the upper triangle of a set against itself."""
    indices = np.triu_indices(sizes[0]) if len(sizes) == 1 else np.indices(sizes).reshape(2, -1)
    return np.stack(list(indices), axis=1).astype(np.int32)


def as_matrix(values: Array, sizes: tuple[int, ...]) -> Array:
    """Values for `all_pairs`, on the last axis, as a matrix."""
    if len(sizes) == 2:
        return values.reshape(*values.shape[:-1], *sizes)
    (i, j), place = all_pairs(sizes).T, np.zeros(sizes * 2, int)
    place[i, j] = place[j, i] = np.arange(len(i))
    return values[..., place]


def pair_sums(rows: Rows, measure: Measure, devices: Devices, task: Task) -> Sums:
    """The sums of each pair. A derivative needs a plan of its own: smaller blocks, and graded factors."""

    def run(derivative: bool, sides: Any, measure: Measure, keep: Array | None) -> Sums:
        return Comparison(Rows(sides, keep), measure, devices, task, derivative=derivative).sums()

    def rule(primals: tuple, tangents: tuple) -> tuple[Sums, Sums]:
        leaves, tree = jax.tree.flatten(primals)
        directions = jax.tree.leaves(tangents, is_leaf=lambda t: isinstance(t, SymbolicZero))
        moving = [i for i, t in enumerate(directions) if not isinstance(t, SymbolicZero)]

        def of_moving(*values: Array) -> Sums:
            changed = dict(zip(moving, values, strict=True))
            return run(True, *tree.unflatten([changed.get(i, leaf) for i, leaf in enumerate(leaves)]))

        return jax.jvp(of_moving, [leaves[i] for i in moving], [directions[i] for i in moving])

    switched = jax.custom_jvp(partial(run, False))
    switched.defjvp(rule, symbolic_zeros=True)
    return switched(rows.sides, measure, rows.keep)


def job_of(rows: Rows, devices: Devices, pairs: int, memory_limit: int | None) -> Job:
    return Job(
        samples=rows.sides[0][0].shape[1],
        widths=tuple(tuple(part.shape[2] for part in side for _ in range(len(part))) for side in rows.sides),
        pairs=pairs,
        itemsize=compute_dtype(*jax.tree.leaves(rows.sides)).itemsize,
        memory_limit=memory_limit,
        accelerator=jax.default_backend() != "cpu",
        devices=devices.size,
        shards=devices.shards,
    )


def sides_of(rows: Rows, devices: Devices, plan: Plan) -> list[Side]:
    counted = Counted(rows.keep, rows.sides[0][0].shape[1], devices)
    dtype = compute_dtype(*jax.tree.leaves(rows.sides))
    return [
        Side.of(parts, b, counted, dtype, plan) for parts, b in zip(rows.sides, plan.buckets, strict=True)
    ]


class Comparison:
    """Prepared layers, ready to give the sums of their pairs for any order of the last side's rows."""

    def __init__(
        self,
        rows: Rows,
        measure: Measure,
        devices: Devices,
        task: Task,
        derivative: bool = False,
        repeats: int = 1,
    ) -> None:
        self.pairs = pairs = (
            all_pairs(sizes_of(rows)) if task.pairs is None else np.array(task.pairs, np.int32)
        )
        job = replace(
            job_of(rows, devices, len(pairs), task.memory_limit), derivative=derivative, repeats=repeats
        )
        self.job, self.plan = job, make_plan(job, measure, task.route)
        self.sides = sides_of(rows, devices, self.plan)
        self.devices, self.count = devices, self.sides[0].counted.count
        self.norms = [side.norms() for side in self.sides]
        self.traces = [devices.sum(x.sum(axis=1)) for x in self.norms]
        routes = {
            "tiles": self._tiles,
            "cross": self._cross,
            "kernels": partial(kernel_cores, self.sides, pairs, self.plan),
        }
        self._cores, squares = routes[self.plan.route]()
        if measure.unbiased:
            squares = [self._unbiased(*own) for own in zip(squares, self.norms, self.traces, strict=True)]
        self.summaries = [
            side.summary(*own) for side, *own in zip(self.sides, self.traces, squares, strict=True)
        ]

    def sums(self, order: Int[Array, " samples"] | None = None) -> Sums:
        x, y = (self.summaries[k].take(self.pairs[:, k]) for k in (0, -1))
        core = self._cores(order)
        if len(self.sides) == 1 and order is None:  # a layer against itself is exact
            core = jnp.where(self.pairs[:, 0] == self.pairs[:, 1], self.plan.measure.own_core(x), core)
        return Sums(core, x, y, self.count)

    def _tiles(self) -> tuple[Callable, list[Array]]:
        cores, squares = tile_cores(self.sides, self.norms, self.plan, self.job.derivative)
        return lambda order: cores[self.pairs[:, 0], self.pairs[:, 1]], squares

    def _cross(self) -> tuple[Callable, list[Array]]:
        measure, (i, j) = self.plan.measure, self.pairs.T
        sides = [prepared(side, self.job, measure) for side in self.sides]
        traces = self.traces[0][i] * self.traces[-1][j]

        def cores(order: Array | None) -> Array:
            needed = np.flatnonzero((i != j) | (len(sides) == 2) | (order is not None))
            core = jnp.zeros_like(traces)
            if len(needed):
                core = core.at[needed].set(
                    cross_cores(sides[0], sides[-1], self.pairs[needed], traces[needed], self.plan, order)
                )
            if not measure.unbiased:
                return core
            diagonals = matmul(
                self.norms[0], (self.norms[-1] if order is None else self.norms[-1][:, order]).T
            )
            return unbiased_core(core, self.devices.sum(diagonals)[i, j], traces, self.count)

        return cores, [own_squares(side) for side in sides] if measure.needs_square else self.traces

    def _unbiased(self, square: Array, norms: Array, trace: Array) -> Array:
        diagonals, from_entries = self.devices.sum(jnp.sum(norms * norms, axis=1)), self.plan.route != "cross"
        if not from_entries:
            square = unbiased_core(square, diagonals, trace * trace, self.count)
        return unbiased_square(square, diagonals, self.count, from_entries=from_entries)
