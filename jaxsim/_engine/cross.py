"""The route through cross-covariances: one product and one `compare` a pair."""

from collections.abc import Callable
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int

from jaxsim._devices import Devices
from jaxsim._engine.bank import Bank
from jaxsim._engine.job import Job
from jaxsim._engine.layer import Blocks, Layer
from jaxsim._engine.plan import Plan
from jaxsim._engine.side import Side, by_buckets
from jaxsim._linalg.axes import row_space
from jaxsim._linalg.basics import fold, loop, matmul, transposed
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
    return side.collect(lambda bank: bank.in_turn(Layer.square))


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
        held = x.stack is not None and y.stack is not None
        run = 1 if held else _run_length(pairs[places, 0], plan.batch)

        def partner(index: Array) -> Layer:
            return y.layer(index) if order is None else y.layer(index).permuted(order)

        def cross(pair: Array) -> Array:
            return x.layer(pair[0]).cross(partner(pair[1]), rows)

        def of_run(chosen: Int[Array, "run 2"]) -> Array:
            def of_block(i: Array) -> Array:
                shared = transposed(x.layer(chosen[0, 0]).block(rows, i))
                return lax.map(lambda j: matmul(shared, partner(j).block(rows, i)), chosen[:, 1])

            return fold(of_block, rows.count)

        def products(chosen: Int[Array, "batch 2"]) -> Array:
            if len(chosen) == 1:
                return cross(chosen[0])[None]
            if run > 1:
                return lax.collapse(lax.map(of_run, chosen.reshape(-1, run, 2)), 0, 2)
            return jax.vmap(cross)(chosen) if plan.together else lax.map(cross, chosen)

        devices = a.counted.devices
        return over_pairs(products, indices, traces[places], plan.measure, plan.batch, devices, run, plan.saved)

    return by_buckets(banks, a.members, b.members, pairs)


def _run_length(firsts: np.ndarray, at_most: int) -> int:
    """The longest equal runs into which the pairs fall, such that a run shares its first layer."""
    lengths = [k for k in range(1, at_most + 1) if len(firsts) % k == 0]
    return max(k for k in lengths if np.all(firsts.reshape(-1, k) == firsts[::k, None]))


def over_pairs(
    products: Callable[[Int[Array, "batch 2"]], Float[Array, "batch i j"]],
    pairs: Int[Array, "pairs 2"],
    traces: Float[Array, " pairs"],
    measure: Measure,
    batch: int,
    devices: Devices,
    run: int = 1,
    saved: bool = False,
) -> Float[Array, " pairs"]:
    """`compare` on each pair's cross-covariance, `batch` at a time on each device, and each pair on one.

    A batch holds whole runs of `run` pairs. With `saved`, the backward pass repeats the products alone.
    """
    total, size = len(pairs), devices.size
    if total == 1:
        return measure.compare(devices.sum(products(pairs)), traces)
    batch = Blocks.of(-(-total // (size * run)), batch // run).size * run
    chunks = np.resize(np.arange(total), (-(-total // (size * batch)), size, batch))
    repeated = jax.checkpoint(lambda indices: products(pairs[indices]), prevent_cse=False)

    def step(chunk: Int[Array, "devices batch"]) -> Array:
        mine = chunk[devices.index]
        if devices.split:  # every device holds a share of every product, and receives the sums of its own
            return measure.compare(lax.psum_scatter(repeated(chunk.ravel()), devices.axis, tiled=True), traces[mine])
        return measure.compare(repeated(mine), traces[mine])

    cores = (lax.map if saved else loop)(step, jnp.asarray(chunks))
    if devices.axis is not None:
        mine = (jnp.arange(size) == devices.index)[None, :, None]
        cores = lax.psum(jnp.where(mine, cores[:, None], 0), devices.axis)
    return cores.ravel()[:total]
