"""From checked inputs to scores, with a plan of its own for derivatives."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

import jax
from jax import lax
from jax.custom_derivatives import SymbolicZero
from jaxtyping import Array, Float

from jaxsim._devices import Devices
from jaxsim._engine.custom import Custom, custom_scores
from jaxsim._engine.driver import Comparison
from jaxsim._engine.host import stacked
from jaxsim._engine.job import Task, as_matrix
from jaxsim._engine.sharding import local_rows, on_devices
from jaxsim._inputs.arrays import is_traced
from jaxsim._inputs.layers import one_layer
from jaxsim._inputs.rows import Inputs, Reduce, Rows
from jaxsim._measures.base import Measure, Sums
from jaxsim._measures.guards import differentiable, on_inputs

T = TypeVar("T")
_ONE_PAIR = Task(single=True)


def score_pair(measure: Measure, x: Any, y: Any, mask: Any, reduce: Reduce, feature_axis: int) -> Float[Array, ""]:
    """The body of a measure's public function."""
    sets = [one_layer(x, "x"), one_layer(y, "y")]
    return on_inputs(partial(scores, measure=measure, task=_ONE_PAIR), measure, sets, mask, reduce, feature_axis)


def scores(inputs: Inputs, measure: Measure, task: Task) -> Float[Array, "..."]:
    """The matrix of scores, or one score for each of the task's pairs."""
    if isinstance(measure, Custom):
        return custom_scores(inputs, measure, task)
    inputs, task = stacked(inputs, measure, task)
    if not measure.looks_twice:
        return _scores(inputs, measure, task)[0]

    def run(derivative: bool, measure: Measure, inputs: Inputs) -> Array:
        """A derivative goes straight to the second look: both together would need twice the memory."""
        tasks = task, replace(task, careful=True, progress=None)
        look = lambda careful: _scores(inputs, measure, tasks[careful])  # noqa: E731
        return look(True)[0] if derivative else checked(look)

    return with_derivative_plan(run, measure, inputs) if is_traced(inputs) else run(False, measure, inputs)


def checked(run: Callable[[bool], tuple[T, Array | None]]) -> T:
    """The result of `run(False)` unless that is in doubt. Outside `jit`, `run(True)` is compiled only then."""
    result, doubt = run(False)
    if is_traced(doubt):
        return lax.cond(doubt, lambda: run(True)[0], lambda: result)
    return run(True)[0] if doubt else result


@partial(jax.jit, static_argnums=2)
def _scores(inputs: Inputs, measure: Measure, task: Task) -> tuple[Array, Array | None]:
    def body(inputs: Inputs, devices: Devices, measure: Measure) -> tuple[Array, Array | None]:
        rows, devices = local_rows(inputs, devices, keep_offset=not measure.centred)
        sums = pair_sums(rows, measure, devices, task)
        values = measure.score(measure.sharpened(sums, rows, devices) if task.single else sums, task.undefined)
        values = (
            values[0] if task.single else values.reshape(task.shape) if task.pairs else as_matrix(values, rows.sizes)
        )
        return devices.agree((values, measure.doubts(sums, rows.hardware)))

    return on_devices(body, inputs, task.axis_name, measure)


def pair_sums(rows: Rows, measure: Measure, devices: Devices, task: Task) -> Sums:
    def run(derivative: bool, measure: Measure, rows: Rows) -> Sums:
        first = Comparison.of(rows, measure, devices, task, derivative)
        return measure.second_look(first, rows) if task.careful else first.sums()

    return with_derivative_plan(run, measure, rows)


def with_derivative_plan(run: Callable[[bool, Any, Any], T], measure: Measure, data: Any) -> T:
    """`run(False, measure, data)`, whose derivative is that of `run(True, ...)`: it needs held and graded layers."""

    def rule(primals: tuple, tangents: tuple) -> tuple[T, T]:
        leaves, tree = jax.tree.flatten(primals)
        directions = jax.tree.leaves(tangents, is_leaf=lambda t: isinstance(t, SymbolicZero))
        moving = [i for i, t in enumerate(directions) if not isinstance(t, SymbolicZero)]

        def of_moving(*values: Array) -> T:
            changed = dict(zip(moving, values, strict=True))
            return run(True, *tree.unflatten([changed.get(i, leaf) for i, leaf in enumerate(leaves)]))

        return jax.jvp(of_moving, [leaves[i] for i in moving], [directions[i] for i in moving])

    switched = jax.custom_jvp(partial(run, False))
    switched.defjvp(rule, symbolic_zeros=True)
    return switched(measure, differentiable(data, measure))
