"""The route through Gram tiles: about n²d operations a layer, and one product of the tiles for all pairs."""

import math
from collections.abc import Sequence
from functools import partial, reduce
from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxsim._engine.layer import Blocks, Layer
from jaxsim._engine.plan import Plan
from jaxsim._engine.side import Side
from jaxsim._linalg.basics import compensated_fold, fold, gram, matmul
from jaxsim._measures.cka import u_offsets

_RUN = 256  # entries in one inner product: in a longer one, huge entries would round the others away


def tile_cores(
    sides: list[Side], plan: Plan, derivative: bool
) -> tuple[Float[Array, "a b"], list[Float[Array, " layers"]], list[Float[Array, "layers samples"]]]:
    """The inner products of the first side's Gram matrices with the last's; each with itself; their diagonals."""
    counted = sides[0].counted
    blocks, sizes = Blocks.of(counted.samples, plan.rows), [side.size for side in sides]
    height = Blocks.of(blocks.size, plan.strip).size

    def packed(layer: Layer, diagonal: Array | None, i: Any, j: Any, strips: bool) -> tuple[list[Array], Array]:
        """Tile (i, j) as runs of entries. In `strips`, only the part on and above its diagonal is computed."""
        starts, rows = (range(0, blocks.size, height), height) if strips else ([0], blocks.size)

        def products(chunk: Any) -> list[Array]:
            x = layer.window(blocks, i, chunk)
            if not strips:
                return [matmul(x, layer.window(blocks, j, chunk).T)]
            return [gram(x)] if len(starts) == 1 else [matmul(x[at : at + rows], x[at:].T) for at in starts]

        tiles, runs = fold(products, layer.columns.count), []
        if diagonal is None:  # the one tile holds it, which saves a pass over the layer
            diagonal = jnp.concatenate([jnp.diagonal(tile) for tile in tiles])
        offsets = u_offsets(diagonal, counted.count)
        for tile, at in zip(tiles, starts, strict=True):
            p, q = np.s_[at : at + rows, None], np.s_[None, at:]
            place = jnp.arange(blocks.size)
            if plan.measure.unbiased:
                valid = blocks.take(counted.mask, i)[p] & blocks.take(counted.mask, j)[q]
                tile += blocks.cut(offsets, i)[p] + blocks.cut(offsets, j)[q]
                tile = jnp.where(valid & ((i != j) | (place[p] != place[q])), tile, 0)
            # Entries to the right of a strip's own square stand for their mirror images too.
            flat = jnp.where(place[q] >= at + rows, math.sqrt(2) * tile, tile).ravel()
            runs.append(jnp.pad(flat, (0, -len(flat) % _RUN)).reshape(-1, _RUN))
        return runs, diagonal

    def step(k: Any, diagonals: list[Any], strips: bool) -> tuple[Array, list[Array]]:
        """Step k joins each block with itself first, then with the next, the next but one, and so on."""
        i, distance = k % blocks.count, k // blocks.count
        tile = partial(packed, i=i, j=(i + distance) % blocks.count, strips=strips)
        tiles, found = zip(*(side.each(tile, own) for side, own in zip(sides, diagonals, strict=True)), strict=True)
        total = reduce(jnp.add, [_inner_products(strip) for strip in zip(*tiles, strict=True)])
        return total * jnp.where(distance > 0, 2, 1), list(found)

    if blocks.count == 1:
        total, diagonals = step(0, [None] * len(sides), True)
    else:
        diagonals, steps = [side.norms() for side in sides], blocks.count * (blocks.count + 1) // 2
        # A second loop, for strips, would cost the backward pass a second copy of the gradient.
        first = 0 if derivative else blocks.count
        total = compensated_fold(lambda k: step(k + first, diagonals, False)[0], steps - first)
        if first:
            total += compensated_fold(lambda k: step(k, diagonals, True)[0], first)
    cores, *squares = jnp.split(total, np.cumsum([sizes[0] * sizes[-1], *sizes[:-1]]))
    return cores.reshape(sizes[0], sizes[-1]), squares, diagonals


def _inner_products(sides: Sequence[Float[Array, "layers runs run"]]) -> Float[Array, " sums"]:
    """Of each layer of the first side with each of the last, and then of each layer with itself."""
    a, b = sides[0], sides[-1]
    if len(a) == len(b) == 1:
        cores = jnp.sum(a * b, axis=2).sum(axis=1)
    else:
        cores = matmul(a.transpose(1, 0, 2), b.transpose(1, 2, 0)).sum(axis=0)
    return jnp.concatenate([cores.ravel(), *(jnp.sum(x * x, axis=2).sum(axis=1) for x in sides)])
