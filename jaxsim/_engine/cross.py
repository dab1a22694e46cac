"""The route through cross-covariances: one product and one `compare` a pair."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int

from jaxsim._devices import Devices
from jaxsim._engine.bank import Bank
from jaxsim._engine.job import Job
from jaxsim._engine.layer import Blocks
from jaxsim._engine.plan import Plan
from jaxsim._engine.side import Side, by_buckets
from jaxsim._linalg.axes import row_space
from jaxsim._linalg.basics import loop, sum_squares
from jaxsim._measures.base import Measure


def factored(side: Side, job: Job) -> Side:
    """Replace wide layers by their graded n x n factors. Those have one shape, so they share one bank."""
    wide = [i for i, bank in enumerate(side.banks) if job.is_wide(bank.width)]
    if not wide:
        return side
    banks, others = [side.banks[i] for i in wide], [i for i in range(len(side.banks)) if i not in wide]
    fields = [(b.in_turn(lambda layer: row_space(layer.dense())[0]), b.scale, b.finite, b.offset) for b in banks]
    stack, scale, finite, offset = map(jnp.concatenate, zip(*fields, strict=True))
    factors = replace(banks[0], scale=scale, finite=finite, offset=offset).holding(stack)
    members = sum((side.members[i] for i in wide), ())
    return Side((*(side.banks[i] for i in others), factors), (*(side.members[i] for i in others), members))


def prepared(side: Side, job: Job, plan: Plan) -> Side:
    """Put the layers of a `factored` side through the measure's `prepare`."""

    def prepare(bank: Bank) -> Bank:
        if job.is_wide(bank.width) and plan.measure.only_grades:
            return bank
        return bank.mapped(bank.in_turn(plan.measure.prepare), keep=plan.cached)

    return replace(side, banks=tuple(map(prepare, side.banks)))


def own_squares(side: Side) -> Float[Array, " layers"]:
    """‖XᵀX‖² of each layer."""
    return side.collect(lambda bank: bank.in_turn(lambda layer: sum_squares(layer.covariance())))


def cross_cores(
    a: Side,
    b: Side,
    pairs: np.ndarray,
    traces: Float[Array, " pairs"],
    plan: Plan,
    order: Int[Array, " samples"] | None = None,
) -> Float[Array, " pairs"]:
    """The measure's core for each pair, with the rows of `b` taken in `order`."""
    rows = Blocks.of(a.counted.samples, plan.rows)

    def banks(p: int, q: int, indices: Array, places: np.ndarray) -> Array:
        x, y = a.banks[p], b.banks[q]

        def cross(pair: Array) -> Array:
            other = y.layer(pair[1])
            return x.layer(pair[0]).cross(other if order is None else other.permuted(order), rows)

        devices = a.counted.devices
        return over_pairs(cross, indices, traces[places], plan.measure, plan.batch, devices, plan.together, plan.saved)

    return by_buckets(banks, a.members, b.members, pairs)


def over_pairs(
    cross: Callable[[Array], Float[Array, "i j"]],
    pairs: Int[Array, "pairs 2"],
    traces: Float[Array, " pairs"],
    measure: Measure,
    batch: int,
    devices: Devices,
    batched: bool,
    saved: bool = False,
) -> Float[Array, " pairs"]:
    """`compare` on each pair's cross-covariance, `batch` at a time on each device, and each pair on one."""
    total = len(pairs)
    if total == 1:
        return measure.compare(devices.sum(cross(pairs[0]))[None], traces)
    size = devices.size
    batch = Blocks.of(-(-total // size), batch).size
    chunks = np.resize(np.arange(total), (-(-total // (size * batch)), size, batch))

    @partial(jax.checkpoint, prevent_cse=False)
    def products(indices: Array) -> Array:
        chosen = pairs[indices]
        if len(indices) == 1:
            return cross(chosen[0])[None]
        return jax.vmap(cross)(chosen) if batched else lax.map(cross, chosen)

    def step(chunk: Int[Array, "devices batch"]) -> Array:
        mine = chunk[devices.index]
        if devices.split:  # every device holds a share of every product, and receives the sums of its own
            return measure.compare(lax.psum_scatter(products(chunk.ravel()), devices.axis, tiled=True), traces[mine])
        return measure.compare(products(mine), traces[mine])

    cores = (lax.map if saved else loop)(step, jnp.asarray(chunks))
    if devices.axis is not None:
        mine = (jnp.arange(size) == devices.index)[None, :, None]
        cores = lax.psum(jnp.where(mine, cores[:, None], 0), devices.axis)
    return cores.ravel()[:total]
