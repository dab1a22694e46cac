"""From checked inputs to scores, with a plan of its own for derivatives."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
from jax.custom_derivatives import SymbolicZero
from jaxtyping import Array, Float

from jaxsim._devices import Devices
from jaxsim._engine.driver import Comparison
from jaxsim._engine.job import Task, as_matrix
from jaxsim._engine.sharding import local_rows, on_devices
from jaxsim._inputs.layers import one_layer
from jaxsim._inputs.rows import Inputs, Reduce, Rows
from jaxsim._measures.base import Measure, Sums
from jaxsim._measures.guards import differentiable, inputs_for

_ONE_PAIR = Task(single=True)


def score_pair(measure: Measure, x: Any, y: Any, mask: Any, reduce: Reduce, feature_axis: int) -> Float[Array, ""]:
    """The body of a measure's public function."""
    inputs = inputs_for(measure, [one_layer(x, "x"), one_layer(y, "y")], mask, reduce, feature_axis)
    return scores(inputs, measure, _ONE_PAIR)


@partial(jax.jit, static_argnums=2)
def scores(inputs: Inputs, measure: Measure, task: Task) -> Float[Array, "..."]:
    """The matrix of scores, or one score for each of the task's pairs."""

    def body(inputs: Inputs, devices: Devices, measure: Measure) -> Array:
        rows, devices = local_rows(inputs, devices, keep_offset=not measure.centred)
        sums = pair_sums(rows, measure, devices, task)
        values = devices.agree(
            measure.score(measure.sharpened(sums, rows, devices) if task.single else sums, task.undefined)
        )
        return values[0] if task.single else values if task.pairs else as_matrix(values, rows.sizes)

    return on_devices(body, inputs, task.axis_name, measure)


def pair_sums(rows: Rows, measure: Measure, devices: Devices, task: Task) -> Sums:
    def run(derivative: bool, measure: Measure, rows: Rows) -> Sums:
        return Comparison.of(rows, measure, devices, task, derivative).sums()

    return with_derivative_plan(run, measure, rows)


def with_derivative_plan(run: Callable[[bool, Any, Any], Sums], measure: Measure, data: Any) -> Sums:
    """`run(False, measure, data)`, whose derivative is that of `run(True, ...)`: it needs held and graded layers."""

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
    return switched(measure, differentiable(data, measure))
