"""The route through Gram tiles: about n²d operations a layer, and one product of the tiles for all pairs."""

import math
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxsim._engine.layer import Blocks, Layer
from jaxsim._engine.plan import Plan
from jaxsim._engine.side import Side
from jaxsim._linalg.basics import compensated_fold, fold, gram, matmul
from jaxsim._measures.cka import u_offsets

Piece = tuple[slice, slice]
_RUN = 256  # entries in one inner product: in a longer one, huge entries would round the others away


def tile_cores(
    sides: list[Side], norms: list[Float[Array, "layers samples"]], plan: Plan, derivative: bool
) -> tuple[Float[Array, "a b"], list[Float[Array, " layers"]]]:
    """The inner products of the Gram matrices of the first side and the last, and of each with itself."""
    counted = sides[0].counted
    blocks = Blocks.of(counted.samples, plan.rows)
    sizes = [len(x) for x in norms]

    def packed(layer: Layer, diagonal: Array, i: Any, j: Any, pieces: list[Piece] | None) -> Array:
        """Tile (i, j) as runs of entries; for a tile on the diagonal, its `pieces` on and above it."""
        tiles = fold(lambda chunk: _products(layer, blocks, i, j, chunk, pieces), layer.columns.count)
        offsets, runs = u_offsets(diagonal, counted.count), []
        for tile, (rows, columns) in zip(tiles, pieces or [(slice(None), slice(None))], strict=True):
            p, q = np.arange(blocks.size)[rows, None], np.arange(blocks.size)[None, columns]
            if plan.measure.unbiased:
                valid = blocks.take(counted.mask, i)[rows, None] & blocks.take(counted.mask, j)[None, columns]
                tile += blocks.cut(offsets, i)[rows, None] + blocks.cut(offsets, j)[None, columns]
                tile = jnp.where(valid & jnp.not_equal(p, q) if pieces else valid, tile, 0)
            if pieces:  # entries to the right of a strip's own square stand for their mirror images too
                tile *= np.where(q > p[-1], math.sqrt(2), 1).astype(tile.dtype)
            runs.append(tile.ravel())
        flat = jnp.concatenate(runs)
        return jnp.pad(flat, (0, -len(flat) % _RUN)).reshape(-1, _RUN)

    def step(i: Any, j: Any, pieces: list[Piece] | None) -> Array:
        tiles = [
            _each(side, lambda layer, diagonal: packed(layer, diagonal, i, j, pieces), diagonals)
            for side, diagonals in zip(sides, norms, strict=True)
        ]
        squares = [jnp.sum(x * x, axis=2).sum(axis=1) for x in tiles]
        if sizes[0] == sizes[-1] == 1:
            cores = jnp.sum(tiles[0] * tiles[-1], axis=2).sum(axis=1)
        else:
            cores = matmul(tiles[0].transpose(1, 0, 2), tiles[-1].transpose(1, 2, 0)).sum(axis=0)
        return jnp.concatenate([cores.ravel(), *squares])

    strips = Blocks.of(blocks.size, blocks.size if derivative else max(-(-blocks.size // 4), 64)).size
    pieces = [(slice(at, at + strips), slice(at, None)) for at in range(0, blocks.size, strips)]
    total = compensated_fold(lambda i: step(i, i, pieces), blocks.count)
    if blocks.count > 1:
        above = blocks.count * (blocks.count - 1) // 2
        total += 2 * compensated_fold(lambda k: step(*_off_diagonal(k, blocks.count), None), above)
    cores, *squares = jnp.split(total, np.cumsum([sizes[0] * sizes[-1], *sizes[:-1]]))
    return cores.reshape(sizes[0], sizes[-1]), squares


def _off_diagonal(k: Any, count: int) -> tuple[Any, Any]:
    """The k-th pair of distinct blocks: each block with the next, then with the next but one, and so on."""
    return k % count, (k % count + k // count + 1) % count


def _products(
    layer: Layer, blocks: Blocks, i: Any, j: Any, chunk: Any, pieces: list[Piece] | None
) -> list[Array]:
    x = layer.window(blocks, i, chunk)
    if pieces is None:
        return [matmul(x, layer.window(blocks, j, chunk).T)]
    return [gram(x)] if len(pieces) == 1 else [matmul(x[rows], x[columns].T) for rows, columns in pieces]


def _each(side: Side, f: Callable[[Layer, Array], Array], per_layer: Array) -> Array:
    banks = zip(side.banks, side.members, strict=True)
    return side.ordered([bank.each(f, per_layer[np.asarray(members)]) for bank, members in banks])
