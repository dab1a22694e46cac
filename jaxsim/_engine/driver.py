"""The one way from a source of layers to the sums of their pairs.

A source is rows, or the moments of a stream. Each goes through `pair_sums`, which refuses the derivatives that the
measure lacks, and gives a derivative a plan of its own.
"""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Protocol, TypeVar

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero
from jaxtyping import Array

from jaxsim._devices import Devices
from jaxsim._engine.comparison import Comparison
from jaxsim._engine.debiased.accurate import recompute_accurately
from jaxsim._engine.loading import load_banks
from jaxsim._engine.planner import make_plan
from jaxsim._engine.problem import CallOptions, ProblemShape
from jaxsim._engine.shuffles import Shuffles, shuffled_cores
from jaxsim._inputs.pairs import PairArray
from jaxsim._inputs.rows import Inputs
from jaxsim._linalg.basics import depends_on
from jaxsim._linalg.centring import RowMask
from jaxsim._measures.adapters import UserMeasure
from jaxsim._measures.base import BaseMeasure, Sums
from jaxsim._measures.guards import differentiable

T = TypeVar("T")


class Source(Protocol):
    """A pytree that holds the layers of a call in some form."""

    def sums(self, measure: Any, pairs: PairArray, derivative: bool) -> Sums:
        """Compare the pairs. With `derivative`, do it in a way whose derivative is accurate and fits in memory."""
        ...


def pair_sums(source: Source, measure: BaseMeasure, pairs: PairArray) -> Sums:
    """Return the sums of the pairs, from which `measure.score` gives their scores.

    Under a derivative both plans are traced: the plain one, and the one that replaces it.
    """
    measure, source = differentiable((measure, source), measure)
    if isinstance(measure, UserMeasure) and measure.fingerprint.reads_tracers:
        # A derivative rule cannot follow the arrays that the user's code reads from outside.
        return source.sums(measure, pairs, derivative=True)

    def sums(measure: BaseMeasure, source: Source, derivative: bool) -> Sums:
        return source.sums(measure, pairs, derivative)

    return switch_under_derivative(partial(sums, derivative=False), partial(sums, derivative=True), measure, source)


def switch_under_derivative(plain: Callable[..., T], for_derivative: Callable[..., T], *arguments: Any) -> T:
    """Return `plain(*arguments)`. Under a derivative, `for_derivative` gives the same value in its place."""

    def rule(primals: tuple, tangents: tuple) -> tuple[T, T]:
        # Only the arrays that have a tangent are differentiated, so that a frozen teacher costs no backward pass.
        leaves, structure = jax.tree.flatten(primals)
        directions = jax.tree.leaves(tangents, is_leaf=lambda tangent: isinstance(tangent, SymbolicZero))
        moving = [i for i, direction in enumerate(directions) if not isinstance(direction, SymbolicZero)]

        def of_moving(*values: Array) -> T:
            moved = dict(zip(moving, values, strict=True))
            return for_derivative(*structure.unflatten([moved.get(i, leaf) for i, leaf in enumerate(leaves)]))

        return jax.jvp(of_moving, [leaves[i] for i in moving], [directions[i] for i in moving])

    switched = jax.custom_jvp(lambda *arguments: plain(*arguments))
    switched.defjvp(rule, symbolic_zeros=True)
    return switched(*arguments)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class RowSource:
    """This device's rows of the layers. The planner chooses their route."""

    rows: Inputs
    """They are reduced."""
    devices: Devices = field(default=Devices(), metadata={"static": True})
    options: CallOptions = field(default=CallOptions(), metadata={"static": True})
    shuffles: Shuffles | None = None
    """With these, the core gains a first axis: the observed order, and then each permutation."""

    def sums(self, measure: BaseMeasure, pairs: PairArray, derivative: bool) -> Sums:
        row_mask = self.rows.row_mask(self.devices)
        if self.options.is_centred:
            no_rows = RowMask.of(jnp.zeros(row_mask.samples, bool), row_mask.samples, self.devices)
            row_mask = replace(row_mask, centre=no_rows)
        problem = ProblemShape(
            measure=measure,
            hardware=self.rows.hardware,
            samples=row_mask.samples,
            widths=self.rows.widths,
            pairs=len(pairs),
            itemsize=self.rows.dtype.itemsize,
            memory_limit=self.options.memory_limit,
            derivative=derivative,
            devices=self.devices.size,
            shards=self.devices.shards,
            repeats=1 if self.shuffles is None else self.shuffles.count,
            progress=self.options.progress if self.shuffles is None else None,
            is_loss=self.options.is_loss,
        )
        plan = make_plan(problem, self.options.route)
        sides = load_banks(plan.storage, self.rows, row_mask, measure.centred)
        comparison = Comparison(problem, plan, sides, row_mask, pairs)
        sums = recompute_accurately(comparison, self.rows) if self.options.accurately else comparison.sums()

        if self.shuffles is not None:
            cores = shuffled_cores(comparison, self.shuffles, self.options.progress)
            if self.options.accurately:
                cores = cores.at[0].set(sums.core)
            return sums._replace(core=cores)
        if self.devices.axis is not None and not self.devices.split:
            # A derivative may take another route, and must give the same type. Under `shard_map`, cores that were
            # dealt out are typed as equal on all devices and others are not, so all are made to depend on the device.
            return sums._replace(core=depends_on(sums.core, self.devices.index))
        return sums
