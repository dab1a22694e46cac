"""The engine's entry: from checked inputs to scores, with a plan of its own for derivatives."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero
from jaxtyping import Array, Float

from jaxsim._devices import Devices
from jaxsim._engine.comparison import Comparison
from jaxsim._engine.job import Task, as_matrix, sizes_of
from jaxsim._engine.residual import exact_gap
from jaxsim._engine.sharding import local_rows, on_devices
from jaxsim._inputs.rows import Inputs, Rows
from jaxsim._measures.base import Measure, Sums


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
