"""The route of debiased CKA with groups: any plan of plain CKA, and a pass over the tiles that lie within groups.

The layers are centred, so aᵢ, the sum of row i of K outside its group, is minus the sum inside. With the offsets u of
K's kernel, and the like sums b of L, the inner product of the two kernels is

    Σ Kᵢⱼ Lᵢⱼ over all pairs  −  Σ Kᵢⱼ Lᵢⱼ over the pairs within groups  +  2 Σ uᵢ bᵢ.
"""

from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from jaxsim._engine import cross_plans, samples, tiles
from jaxsim._engine.bank import Bank, map_side
from jaxsim._engine.layer import Layer
from jaxsim._engine.plan import Order, Plan, PreparedLayers
from jaxsim._engine.problem import ProblemShape
from jaxsim._inputs.arrays import AnyArray
from jaxsim._inputs.groups import NO_GROUP
from jaxsim._inputs.pairs import PairArray
from jaxsim._inputs.rows import x_and_y
from jaxsim._linalg.basics import fold, matmul
from jaxsim._linalg.centring import RowMask
from jaxsim._measures.cka import CKA
from jaxsim._measures.debiased import DebiasedTerms, terms_from_entries, terms_from_sums
from jaxsim._measures.grouped import MIN_GROUPS, GroupedCKA, kernel_offsets

Tile = Float[Array, "layers rows rows"]
PerRow = Float[Array, "layers samples"]

_COPIES_OF_A_TILE = 4
_VECTORS = 8  # with an entry for each row of each layer


def plans(problem: ProblemShape) -> list["GroupedPlan"]:
    if not isinstance(problem.measure, GroupedCKA):
        return []
    edge = problem.measure.blocks.shape[1]
    plain_problem = replace(problem, measure=CKA())
    offers = []
    for plain in (*cross_plans.plans(plain_problem), *tiles.plans(plain_problem), *samples.plans(plain_problem)):
        columns_at_once = problem.columns if plain.storage.kind == "held" else problem.widest
        entries = 2 * edge * columns_at_once + problem.layers * (
            _COPIES_OF_A_TILE * edge**2 + _VECTORS * problem.samples
        )
        entries = plain.entries + problem.passes * entries
        offers.append(GroupedPlan(plain=plain, storage=plain.storage, entries=entries, cost=plain.cost))
    return offers


class _Products(NamedTuple):
    """Sums of the products of two layers' entries, over some tiles."""

    pairs: Float[Array, "a b"]
    squares: list[Float[Array, " layers"]]
    """For each side, those of each layer with itself."""

    @staticmethod
    def of(tiles: list[Tile], times: Array) -> "_Products":
        """Return the products of one tile of each side, which counts so many times."""
        x, y = x_and_y([tile.reshape(len(tile), -1) for tile in tiles])
        return _Products(times * matmul(x, y.T), [times * jnp.sum(tile**2, axis=(1, 2)) for tile in tiles])


@dataclass(frozen=True, kw_only=True)
class GroupedPlan(Plan):
    plain: Plan

    @property
    def suits_vmap(self) -> bool:
        return self.plain.suits_vmap

    def run(
        self, problem: ProblemShape, sides: list[list[Bank]], row_mask: RowMask, pairs: PairArray
    ) -> PreparedLayers:
        # Under a user's `jit` the groups are constants, and XLA would take long to fold the sums over them.
        measure: GroupedCKA = lax.optimization_barrier(problem.measure)
        plain = self.plain.run(replace(problem, measure=CKA()), sides, row_mask, pairs)
        codes = jnp.where(row_mask.mask, measure.groups.codes, NO_GROUP)
        grams = _Grams(sides, jnp.asarray(measure.blocks), codes)
        within, outside = grams.within_groups(measure.tiles, None)
        offsets_of = jax.vmap(partial(kernel_offsets, codes=codes, count=measure.groups.count))
        offsets = [offsets_of(sums) for sums in outside]
        between = grams.between_groups(offsets, None) if measure.forms_all_entries else None

        def cores(order: Order) -> Float[Array, " pairs"]:
            i, j = pairs.T
            if between is not None:
                return (between if order is None else grams.between_groups(offsets, order)).pairs[i, j]
            in_this_order, sums = (within, outside) if order is None else grams.within_groups(measure.tiles, order)
            corrections = 2 * matmul(offsets[0], sums[-1].T) - in_this_order.pairs
            return plain.cores(order) + corrections[i, j]

        def terms(side: int) -> DebiasedTerms:
            if between is not None:
                return terms_from_entries(between.squares[side], within.squares[side], row_mask.count)
            correction = 2 * jnp.sum(offsets[side] * outside[side], axis=1)
            square = plain.summaries[side].terms - within.squares[side] + correction
            return terms_from_sums(square, noise=within.squares[side] + jnp.abs(correction))

        # A traced mask may have emptied groups that the host has counted.
        group_sizes = jax.ops.segment_sum(jnp.ones_like(codes), codes, measure.groups.count)
        has_enough_groups = jnp.count_nonzero(group_sizes) >= MIN_GROUPS
        summaries = []
        for side, summary in enumerate(plain.summaries):
            summaries.append(summary._replace(terms=jax.tree.map(lambda x: x * has_enough_groups, terms(side))))
        return PreparedLayers(cores, summaries)


@dataclass(frozen=True)
class _Grams:
    """The Gram matrices of all layers, read one tile at a time. An `order` permutes the rows of the second side."""

    sides: list[list[Bank]]
    blocks: Int[Array, "blocks rows"]
    codes: Int[Array, " samples"]

    def within_groups(self, tiles: Int[AnyArray, "tiles 2"], order: Order) -> tuple[_Products, list[PerRow]]:
        """Sum the products of the entries within groups. Also return aᵢ for each side."""

        def add_tile(totals: tuple[_Products, list[PerRow]], tile: Array) -> tuple[tuple, None]:
            products, outside = totals
            rows, columns = self.blocks[tile]
            is_within, _ = self._kinds_of_pairs(rows, columns)
            entries = [jnp.where(is_within[None], x, 0) for x in self._tiles(rows, columns, order)]
            # A tile off the diagonal also stands for its mirror image.
            has_mirror = (tile[0] != tile[1]).astype(entries[0].dtype)
            products = jax.tree.map(jnp.add, products, _Products.of(entries, 1 + has_mirror))
            outside = [
                sums.at[:, rows].add(-x.sum(axis=2)).at[:, columns].add(-has_mirror * x.sum(axis=1))
                for sums, x in zip(outside, entries, strict=True)
            ]
            return (products, outside), None

        dtype = self.sides[0][0].scale.dtype
        sizes = [sum(len(bank.members) for bank in banks) for banks in self.sides]
        no_products = _Products(jnp.zeros(x_and_y(sizes), dtype), [jnp.zeros(size, dtype) for size in sizes])
        no_sums = [jnp.zeros((size, len(self.codes)), dtype) for size in sizes]
        totals, _ = lax.scan(jax.checkpoint(add_tile, prevent_cse=False), (no_products, no_sums), tiles)
        return totals

    def between_groups(self, offsets: list[PerRow], order: Order) -> _Products:
        """Sum the products of the kernels' entries."""
        count = len(self.blocks)
        if order is not None:  # Groups change places with groups of their size, so the offsets move with their rows.
            offsets = [offsets[0], offsets[1][:, order]]

        def of_tile(distance: Array, block: Array) -> _Products:
            rows = self.blocks[block]
            columns = self.blocks[(block + distance) % count]
            _, is_between = self._kinds_of_pairs(rows, columns)
            entries = [
                jnp.where(is_between[None], x + u[:, rows, None] + u[:, None, columns], 0)
                for x, u in zip(self._tiles(rows, columns, order), offsets, strict=True)
            ]
            # Only half of the distances are visited, so a tile stands for its mirror image unless that is visited too.
            has_mirror = (distance != 0) & (2 * distance != count)
            return _Products.of(entries, 1 + jnp.asarray(has_mirror, entries[0].dtype))

        return fold(lambda distance: fold(partial(of_tile, distance), count), count // 2 + 1)

    def _tiles(self, rows: Int[Array, " rows"], columns: Int[Array, " rows"], order: Order) -> list[Tile]:
        def of_layer(layer: Layer, order: Order) -> Float[Array, "rows rows"]:
            layer = layer.permuted(order)
            return matmul(layer.take_rows(rows), layer.take_rows(columns).T)

        orders = (None, order)
        return [map_side(banks, partial(of_layer, order=orders[side])) for side, banks in enumerate(self.sides)]

    def _kinds_of_pairs(self, rows: Array, columns: Array) -> tuple[Bool[Array, "rows rows"], Bool[Array, "rows rows"]]:
        """Return where both rows count and lie in one group, and where they count and lie in two."""
        row_groups, column_groups = (jnp.where(x == NO_GROUP, NO_GROUP, self.codes[x]) for x in (rows, columns))
        both_count = (row_groups != NO_GROUP)[:, None] & (column_groups != NO_GROUP)[None]
        is_same = row_groups[:, None] == column_groups[None]
        return both_count & is_same, both_count & ~is_same
