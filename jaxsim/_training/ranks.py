"""The losses of a batch that is split among processes, of which JAX knows nothing. This file does not need PyTorch.

The processes form a *group*, and each is a *rank*. A user's function runs twice. In the first pass, each loss in it
records the moments of this rank's rows. The caller pools those with the other ranks'. In the second pass, each loss
scores the pooled moments.

A loss that leaves out outliers must know them before it forms its moments. So it first records its census of the rows.
The caller adds up those of all ranks, and runs the first pass again with them.
"""

import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import get_opaque_trace_state
from jaxtyping import Array, Float, Int

from jaxsim._hardware import Hardware
from jaxsim._inputs.census import Census
from jaxsim._moments.batch import Batch
from jaxsim._moments.merging import joint_totals, term
from jaxsim._moments.moments import Moments, Products, Totals
from jaxsim._placement import unsharded
from jaxsim._streaming.state import Spec
from jaxsim._training.pooled import Pooling, surrogate, with_derivative_of


class Records(NamedTuple):
    """What the losses of a first pass found in this rank's rows, in the order of their calls."""

    censuses: list[Census]
    moments: list[Moments]
    checksum: Int[Array, ""]
    """It stands for the losses' layers, pairs and measures, in which all ranks must agree."""


@dataclass
class _Pass:
    """One run of the user's function."""

    group_size: int
    """The number of ranks."""
    pooled: Iterator[Moments] | None
    """In the second pass, the moments of all ranks for each loss in turn. In the first pass it is None."""
    censuses: Iterator[Census] | None
    """The census of all ranks for each loss that needs one, in turn. It is None until they have been added up."""
    local_censuses: list[Census] = field(default_factory=list)
    local_moments: list[Moments] = field(default_factory=list)
    layouts: list[Any] = field(default_factory=list)
    trace: Any = field(default_factory=get_opaque_trace_state)
    """JAX's trace at the start of the pass. What a loss recorded inside a further transformation could not leave it."""


_current_pass: ContextVar[_Pass | None] = ContextVar("pass", default=None)
# This flag is part of the cache key of every jitted function. Without it, a function that was compiled outside a pass
# would answer inside one with the loss of this rank alone.
_is_in_a_pass = jax.make_user_context(default_value=False)


@contextmanager
def _during(current: _Pass) -> Iterator[None]:
    """Make `current` the pass that the losses in the block see."""
    token = _current_pass.set(current)
    try:
        with _is_in_a_pass(True):
            yield
    finally:
        _current_pass.reset(token)


def first_pass(
    loss: Callable[..., Any], size: int, censuses: Sequence[Census] | None, /, *args: Any, **kwargs: Any
) -> tuple[float, Records]:
    """Run the user's function in a group of `size` ranks, and return what each loss in it recorded.

    The records come after a value that means nothing, as the auxiliary results of a loss with `has_aux` do. If they
    hold censuses, they hold no moments yet, and the pass must run again with the `censuses` of all ranks.
    """
    current = _Pass(group_size=size, pooled=None, censuses=None if censuses is None else iter(censuses))
    with _during(current):
        loss(*args, **kwargs)
    if not current.local_moments:
        raise ValueError("for_torch was given a group, but the function calls no loss of jaxsim.objectives itself.")
    checksum = jnp.int32(zlib.crc32(repr(current.layouts).encode()) // 2)
    moments = [] if current.local_censuses else current.local_moments
    return 0.0, Records(current.local_censuses, moments, checksum)


def second_pass(
    loss: Callable[..., Any],
    size: int,
    censuses: Sequence[Census],
    pooled: Sequence[Moments],
    /,
    *args: Any,
    **kwargs: Any,
) -> Any:
    """Run the user's function again, with each loss in it scoring the next entry of `pooled`."""
    with _during(_Pass(group_size=size, pooled=iter(pooled), censuses=iter(censuses))):
        return loss(*args, **kwargs)


def is_in_a_group() -> bool:
    """Return whether this call is inside a function that `for_torch` runs with a group."""
    return _current_pass.get() is not None


def group_size() -> int:
    """Return the number of ranks, which is 1 outside a group."""
    current = _current_pass.get()
    return 1 if current is None else current.group_size


def note_layout(spec: Spec, measure_name: str) -> None:
    """Record what a loss in a group pools, so that the ranks can check that they pool the same."""
    current = _current_pass.get()
    if current is not None:
        current.layouts.append((spec.names, spec.widths, spec.pairs, spec.layout, measure_name))


def census_of_group(take_local: Callable[[], Census]) -> Census | None:
    """Return the census of all ranks' rows, or None outside a group or where it is not known yet.

    In that last case, this rank's own census is taken and recorded.
    """
    current = _current_pass.get()
    if current is None:
        return None
    if current.censuses is not None:
        return next(current.censuses)
    _require_direct_call(current)
    current.local_censuses.append(take_local())
    return None


def pooled_over_group(local: Moments) -> Moments:
    """Return the moments of all ranks' rows as constants, given the `local` ones of this rank.

    Outside a group, those are the local moments. The first pass records the local moments, and returns them too.
    """
    local = lax.stop_gradient(local)
    current = _current_pass.get()
    if current is None:
        return local
    if current.pooled is not None:
        return next(current.pooled)
    _require_direct_call(current)
    current.local_moments.append(local)
    return local


def _require_direct_call(current: _Pass) -> None:
    if get_opaque_trace_state() != current.trace:
        raise ValueError(
            "With a group, the function must call each loss directly, and not inside jit, vmap or scan. To compile "
            "it, put jax.jit around the whole function that for_torch is given."
        )


def group_scores(pooling: Pooling, measure_arrays: Any, batch: Batch) -> Float[Array, " pairs"]:
    """Return the scores of all ranks' rows. The mean of the ranks' gradients is the gradient of those scores."""
    local = pooling.moments_of(batch, batch.inputs.dtype, axis_name=None, caller="A loss with a group")
    return _group_scores(pooling, measure_arrays, local, pooled_over_group(local), batch.inputs.hardware, group_size())


@partial(jax.jit, static_argnums=5)
def _group_scores(
    pooling: Pooling, measure_arrays: Any, local: Moments, pooled: Moments, hardware: Hardware, size: int
) -> Array:
    """Score the `pooled` moments, which get the derivative that this rank's `local` ones give them."""

    def times_size(products: Products) -> Products:
        """This factor makes up for the mean that is later taken over the ranks' gradients."""
        return jax.tree.map(lambda x: size * x, products)

    def body(measure_arrays: Any, local: Moments, pooled: Moments) -> Array:
        own = surrogate(local, pooled.totals, times_size, times_size(pooled.products))
        return pooling.scores(
            measure_arrays, hardware, replace(pooled, products=with_derivative_of(pooled.products, own))
        )

    return unsharded(body, measure_arrays, local, pooled)


@jax.jit
def term_of_rank(local: Moments, totals_by_rank: Totals) -> Moments:
    """Return the totals of all ranks together, with this rank's term in their products.

    `totals_by_rank` stacks the totals of the ranks. The terms of all ranks add up to the pooled products.
    """
    totals = joint_totals(totals_by_rank)
    return replace(local, totals=totals, products=term(local, totals))
