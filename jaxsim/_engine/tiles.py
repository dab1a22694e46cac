"""The route through Gram tiles, for linear CKA: about n²d operations a layer, and one product for all pairs.

The Gram matrices are never whole. Each step forms the same square tile of every layer's matrix, and adds the tiles'
inner products to the sums of all pairs.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial, reduce
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from jaxsim._engine.bank import Bank, map_side, summary_of
from jaxsim._engine.layer import Layer
from jaxsim._engine.plan import Plan, PreparedLayers, halvings, slowdown
from jaxsim._engine.problem import ProblemShape
from jaxsim._engine.storage import Storage, storages
from jaxsim._inputs.pairs import PairArray
from jaxsim._inputs.rows import x_and_y
from jaxsim._linalg.basics import ceil_div, compensated_fold, entries_at, fold, gram, inner_products, matmul, pad_to
from jaxsim._linalg.blocks import Blocks
from jaxsim._linalg.centring import RowMask
from jaxsim._measures.base import GramMeasure
from jaxsim._measures.debiased import DebiasedCKA, TileEdge, terms_from_entries, u_centred

_RUN = 256  # entries in one inner product. In a longer one, huge entries would round the others away
_TRIANGLE = 1.35  # operations for each n²d, of the 2 that a whole Gram matrix would take
_HANDLING = 8  # operations for each entry of each layer's Gram matrix, after the product
_STRIPS = 4  # in a tile on the diagonal. They take 5/8 of its operations, and more would add little but code
_BACKWARD_EDGE = 1024  # The backward pass adds to the whole gradient once a tile, so it wants larger ones.
_SMALLEST_EDGE = 16  # for a limit that allows nothing better


@dataclass(frozen=True, kw_only=True)
class TilePlan(Plan):
    edge: int
    strip: int
    """The height of the strips in which the upper triangle of a tile on the diagonal is computed."""

    def run(
        self, problem: ProblemShape, sides: list[list[Bank]], row_mask: RowMask, pairs: PairArray
    ) -> PreparedLayers:
        blocks = Blocks.of(row_mask.samples, self.edge)
        tile_count = blocks.count * (blocks.count + 1) // 2
        x_layers = _span(pairs[:, 0])
        y_layers = _span(pairs[:, 1])

        def step(number: Any, diagonals: list[Any], in_strips: bool) -> tuple[Array, list[Array]]:
            """The steps join each block with itself first, then with the next, the next but one, and so on."""
            problem.report(1 / tile_count)
            i = lax.rem(number, blocks.count)
            distance = lax.div(number, blocks.count)
            j = lax.rem(i + distance, blocks.count)
            tile_of = partial(self._tile, problem, row_mask, blocks, i, j, in_strips)
            results = [map_side(banks, tile_of, diagonal) for banks, diagonal in zip(sides, diagonals, strict=True)]
            by_strip = zip(*(strips for strips, _ in results), strict=True)
            total = reduce(jnp.add, [_inner_products(strip, x_layers, y_layers) for strip in by_strip])
            # A tile off the diagonal stands for its mirror image too.
            return total * jnp.where(distance > 0, 2, 1), [diagonal for _, diagonal in results]

        if blocks.count == 1:
            total, diagonals = step(0, [None] * len(sides), in_strips=True)
        else:
            diagonals = [map_side(banks, Layer.gram_diagonal) for banks in sides]
            # A second loop, for strips, would cost the backward pass a second copy of the gradient.
            stripped = 0 if problem.derivative else blocks.count
            total = compensated_fold(lambda k: step(k + stripped, diagonals, in_strips=False)[0], tile_count - stripped)
            if stripped:
                total += compensated_fold(lambda k: step(k, diagonals, in_strips=True)[0], stripped)

        sizes = [len(x_layers) * len(y_layers), *map(len, problem.widths)]
        cores, *squares = jnp.split(total, np.cumsum(sizes[:-1]))
        summaries = []
        for banks, terms, diagonal in zip(sides, squares, diagonals, strict=True):
            if isinstance(problem.measure, DebiasedCKA):
                terms = terms_from_entries(terms, jnp.sum(diagonal**2, axis=1), row_mask.count)
            summaries.append(summary_of(banks, diagonal.sum(axis=1), terms))
        places = (pairs[:, 0] - x_layers.start) * len(y_layers) + pairs[:, 1] - y_layers.start
        return PreparedLayers(lambda order: entries_at(cores, places), summaries)

    def _tile(
        self,
        problem: ProblemShape,
        row_mask: RowMask,
        blocks: Blocks,
        i: Any,
        j: Any,
        in_strips: bool,
        layer: Layer,
        diagonal: Float[Array, " samples"] | None,
    ) -> tuple[list[Float[Array, "runs run"]], Float[Array, " samples"]]:
        """Return the strips of a layer's tile (i, j), each cut into runs, and the diagonal of its Gram matrix."""
        height = Blocks.of(blocks.size, self.strip).size if in_strips else blocks.size
        starts = range(0, blocks.size, height)
        # A gradient is a small difference of such products, so it needs all their digits.
        algorithm = None if problem.derivative else problem.hardware.three_pass

        def products(chunk: Any) -> list[Array]:
            x = layer.window(blocks, i, chunk)
            if not in_strips:
                return [inner_products(x, layer.window(blocks, j, chunk), algorithm)]
            if problem.derivative:
                return [gram(x)]
            return [inner_products(x[start : start + height], x[start:], algorithm) for start in starts]

        strips = fold(products, layer.columns.count)
        if diagonal is None:  # The only tile holds it, which saves a pass over the layer.
            diagonal = jnp.concatenate([jnp.diagonal(strip) for strip in strips])
        place = jnp.arange(blocks.size)

        def edge_of(block: Any, part: Any) -> TileEdge:
            sample = jnp.where(blocks.take(row_mask.mask, block), blocks.start(block) + place, -1)
            return TileEdge(sample[part], blocks.cut(diagonal, block)[part])

        runs = []
        for strip, start in zip(strips, starts, strict=True):
            rows = np.s_[start : start + height, None]
            columns = np.s_[None, start:]
            if isinstance(problem.measure, DebiasedCKA):
                strip = u_centred(strip, edge_of(i, rows), edge_of(j, columns), diagonal.sum(), row_mask.count)
            if start + height < blocks.size:
                # The entries to the right of a strip's own square stand for their mirror images too.
                strip = jnp.where(place[columns] >= start + height, math.sqrt(2) * strip, strip)
            runs.append(pad_to(strip.ravel(), ceil_div(strip.size, _RUN) * _RUN).reshape(-1, _RUN))
        return runs, diagonal


def _span(layers: np.ndarray) -> range:
    """Return the range that holds these layers. It is never empty, since the product needs a row."""
    if len(layers) == 0:
        return range(1)
    return range(layers.min(), layers.max() + 1)


def _inner_products(sides: Sequence[Float[Array, "layers runs run"]], x_layers: range, y_layers: range) -> Array:
    """Return one vector: the inner products of these layers with each other, and then of every layer with itself."""
    x_side, y_side = x_and_y(sides)
    x = x_side[x_layers.start : x_layers.stop]
    y = y_side[y_layers.start : y_layers.stop]
    if len(x) == len(y) == 1:
        cores = jnp.sum(x * y, axis=2).sum(axis=1)
    else:
        cores = matmul(x.transpose(1, 0, 2), y.transpose(1, 2, 0)).sum(axis=0)
    squares = [jnp.sum(side * side, axis=2).sum(axis=1) for side in sides]
    return jnp.concatenate([cores.ravel(), *squares])


def plans(problem: ProblemShape) -> list[TilePlan]:
    if not isinstance(problem.measure, GramMeasure) or problem.shards > 1 or problem.repeats > 1:
        return []
    n = problem.samples
    cost = n * n * (_TRIANGLE * problem.columns + _HANDLING * problem.layers + problem.grid)
    best_edge = problem.hardware.tile
    if problem.derivative:
        best_edge = max(best_edge, _BACKWARD_EDGE)
    best_edge = min(best_edge, n)

    offers = []
    for storage in storages(problem, _TRIANGLE * n * n):
        for edge in halvings(best_edge, _SMALLEST_EDGE):
            plan = TilePlan(
                storage=storage,
                entries=storage.entries + _entries_of_a_step(problem, storage, edge) * problem.passes,
                cost=cost * slowdown(edge, best_edge),
                edge=edge,
                strip=edge if problem.derivative else max(ceil_div(edge, _STRIPS), problem.hardware.strip),
            )
            offers.append(plan)
    return offers


def _entries_of_a_step(problem: ProblemShape, storage: Storage, edge: int) -> int:
    tile = edge * edge
    columns_read = 0
    for bank in storage.banks:
        layers_at_once = len(bank.members) if storage.kind == "held" else 1
        columns_read += layers_at_once * storage.chunk(bank, problem.samples)

    entries = 3 * problem.layers * tile  # each layer's tile: as it is formed, in runs, and transposed for the product
    entries += 2 * len(storage.banks) * tile  # two tiles in the making for each bank
    entries += 3 * edge * columns_read  # three copies of the blocks that are read
    entries += 2 * problem.grid * tile // _RUN  # each pair's sum of each run, twice
    entries += 8 * problem.grid  # the compensated totals
    return entries
