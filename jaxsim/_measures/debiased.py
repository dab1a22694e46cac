"""Debiased CKA, whose Gram matrices are U-centred: their diagonals are left out, and the rest is centred without them.

One huge row can put nearly all of a Gram matrix on its diagonal, and then leaving that out leaves rounding error.
A second look takes such rows apart.
"""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float

from jaxsim._engine import Comparison, Layer, Side, score_pair
from jaxsim._hardware import Hardware
from jaxsim._inputs.rows import Reduce, Rows
from jaxsim._linalg.basics import after, divide, eps, fold, gram, matmul, root, sum_squares
from jaxsim._linalg.blocks import Blocks, Cut, whole
from jaxsim._linalg.centring import Counted
from jaxsim._linalg.nuclear import Solver
from jaxsim._measures.base import Edge, Facts, Finished, GramMeasure, Moments, Pairs, Prepared, Sums
from jaxsim._measures.registry import register

_APART = 32  # rows that are taken apart in a round
_ROUNDS = 2  # the largest rows move the mean, which hides the next largest until they are gone
_VANISHING = 64  # roundings of the terms of a sum, below which the sum counts as zero
_TOLERATED = {False: 4, True: 0.5}  # growth of the rounding error, without fast products and with them


class Own(NamedTuple):
    square: Float[Array, "..."]
    """Of the U-centred Gram matrix. It is 0 if that is all rounding error, as for one-hot rows or a lone outlier."""
    noise: Float[Array, "..."]
    """About how large a number has the same rounding error."""


@dataclass(frozen=True)
class DebiasedCKA(GramMeasure):
    name = "debiased_cka"
    title = "debiased CKA"
    invariances = {"translation", "rotation", "padding", "scale"}
    range = (-1, 1)
    diagonal = 1
    fewest_rows = 4
    also_undefined = "its U-centred kernel vanishes"
    needs_rows = True
    looks_twice = True

    def prepare(self, layer: Moments, facts: Facts) -> Prepared:
        assert facts.diagonal is not None
        square = unbiased_core(sum_squares(layer.covariance()), facts.diagonal, facts.trace**2, facts.samples)
        return Prepared(own=_own(square, facts.diagonal))

    def compare(self, cross: Float[Array, "pairs i j"], pairs: Pairs, solver: Solver) -> Float[Array, " pairs"]:
        assert pairs.diagonals is not None
        return unbiased_core(sum_squares(cross), pairs.diagonals, pairs.x.trace * pairs.y.trace, pairs.samples)

    def entries(self, tile: Float[Array, "i j"], rows: Edge, columns: Edge, trace: Array, samples: Array) -> Array:
        tile += u_offsets(rows.norm, trace, samples) + u_offsets(columns.norm, trace, samples)
        return jnp.where((rows.sample >= 0) & (columns.sample >= 0) & (rows.sample != columns.sample), tile, 0)

    def own_square(self, square: Array, diagonal: Array, samples: Array) -> Own:
        """Here each entry is rounded, and not the whole sum."""
        n, diagonal = samples.astype(square.dtype), lax.stop_gradient(diagonal)
        real = square > _VANISHING * eps(square) ** 2 * n * diagonal
        return Own(jnp.where(real, square, 0), root(lax.stop_gradient(square)) * root(divide(diagonal, n)))

    def finish(self, sums: Sums) -> Finished:
        return self.cosine(sums.core, sums.x.own.square, sums.y.own.square)

    def doubts(self, sums: Sums, hardware: Hardware) -> Bool[Array, ""]:
        growth = _TOLERATED[hardware.three_pass is not None]
        lost = [side.own.noise > growth * side.own.square for side in (sums.x, sums.y)]
        return jnp.any(lost[0] | lost[1]) & (sums.samples >= self.min_rows)

    def second_look(self, first: Comparison, rows: Rows) -> Sums:
        """The engine compares the other rows, centred on themselves. The entries of those apart are formed directly."""
        counted, storage, (i, j) = first.counted, first.plan.storage, first.pairs.T
        apart = _largest_rows(lambda left: storage.sides(lax.stop_gradient(rows), left, True), counted)
        plain, found, devices = first.sums(), [], counted.devices
        apart = devices.after(apart, (plain.x.scale, plain.y.scale))
        rest = Counted.of(counted.mask & ~apart, counted.samples, counted.devices)
        sides = storage.sides(rows, replace(counted, centre=rest), True)
        others = [Side(tuple(bank.read_as(rest.zero_others) for bank in side.banks)) for side in sides]
        sums = Comparison(first.job, first.plan, others, rest, first.pairs).sums()
        # A block of terms takes about a quarter of the memory that the plan has counted.
        terms = 4 * 3 * (_ROUNDS * _APART * first.job.layers + storage.chunk([first.job.widest], counted.samples))
        apart = after(apart, sums)  # so that the two do not need their memory at once
        cores, squares, sizes = _added(sides, apart, counted, rest, max(first.plan.entries // terms, _APART))
        for k, layers, summary, old in ((0, i, sums.x, plain.x), (-1, j, sums.y, plain.y)):
            unit = divide(summary.scale, old.scale) ** 2
            own = _own((summary.own.square + squares[k][layers]) * unit**2, sizes[k][layers] * unit**2)
            found.append((old._replace(own=own), unit))
        (x, p), (y, q) = found
        return plain._replace(core=(sums.core + cores[i, j]) * p * q, x=x, y=y)


@register(DebiasedCKA)
def debiased_cka(
    x: Any, y: Any, *, mask: Any = None, reduce: Reduce = "flatten", feature_axis: int = -1
) -> Float[Array, ""]:
    """CKA from the unbiased HSIC of Song et al. 2012: from −1 to 1, and near 0 for unrelated data.

    It has the invariances and the cost of `cka`, and a few times that cost where single samples dominate a layer.
    NaN where `cka` is, for fewer than 4 samples, and where a U-centred kernel vanishes (distinct one-hot rows, or
    equal rows but for one).

    >>> x = np.random.default_rng(0).normal(size=(200, 8))
    >>> round(float(debiased_cka(x[:, 4:], x[:, :4])), 3)
    0.001
    """
    return score_pair(DebiasedCKA(), x, y, mask, reduce, feature_axis)


def u_offsets(diagonal: Float[Array, "..."], trace: Array, samples: Array) -> Float[Array, "..."]:
    """u such that Kᵢⱼ + uᵢ + uⱼ, off the diagonal, is the U-centred form of a centred K."""
    n = jnp.maximum(samples, 3).astype(diagonal.dtype)
    return (diagonal - trace / (2 * (n - 1))) / (n - 2)


def unbiased_core(core: Array, diagonals: Array, traces: Array, samples: Array) -> Array:
    """The inner product of U-centred kernels, from tr KL, Σ Kᵢᵢ Lᵢᵢ and tr K · tr L."""
    n = jnp.maximum(samples, 3).astype(core.dtype)
    return core - n / (n - 2) * diagonals + traces / (n - 1) / (n - 2)


def _own(square: Array, noise: Array) -> Own:
    noise = lax.stop_gradient(noise)
    return Own(jnp.where(square > _VANISHING * eps(square) * noise, square, 0), noise)


def _largest_rows(centred: Any, counted: Counted) -> Bool[Array, " samples"]:
    """Those that hold the largest share of any layer. Three rows at least are left, and a third at most go a round."""
    devices, most = counted.devices, min(_APART, counted.samples * counted.devices.shards)

    @jax.jit
    def one_round(apart: Array, _: None) -> tuple[Array, None]:
        left = Counted.of(counted.mask & ~apart, counted.samples, devices)
        norms = jnp.concatenate([side.each(Layer.norms) for side in centred(left)])
        share = divide(norms, devices.sum(norms.sum(axis=1, keepdims=True))).max(axis=0)
        largest = lax.top_k(devices.gather(jnp.where(left.mask, share, -1)), most)[1]
        largest = jnp.where(jnp.arange(most) < jnp.minimum(left.count // 3, left.count - 3), largest, -1)
        return apart | jnp.isin(counted.numbers, largest), None

    # Only the type of the first call is used, as in `fold`.
    none = jnp.zeros_like(one_round(jnp.zeros(counted.samples, bool), None)[0])
    return lax.scan(one_round, none, length=_ROUNDS, unroll=devices.split)[0]


def _added(
    sides: list[Side], apart: Bool[Array, " samples"], counted: Counted, rest: Counted, rows: int
) -> tuple[Float[Array, "a b"], list[Array], list[Array]]:
    """What the rows apart add to the cores of the rest, and to each layer's square; and the size of the latter's terms.

    With its diagonal zeroed, K has row sums ρ and total S, and the U-centred product of two kernels is
    ⟨K, L⟩ − 2 ρ·ρ' / (n − 2) + SS' / ((n − 1)(n − 2)). Among the r other rows alone, ρᵢ is −Kᵢᵢ. So the difference
    is a weighted sum of products of one term from each layer.
    """
    devices, blocks = counted.devices, Blocks.of(counted.samples, rows)
    n, r = (jnp.maximum(c.count, 3).astype(sides[0].banks[0].scale.dtype) for c in (counted, rest))
    most = min(_ROUNDS * _APART, counted.samples * devices.shards)
    places = jnp.nonzero(devices.gather(apart), size=most, fill_value=-1)[0] - counted.numbers[0]
    here, others = (places >= 0) & (places < counted.samples), counted.mask & ~apart

    def own_tops(layer: Layer, columns: Cut = whole) -> Float[Array, "apart columns"]:
        if columns is whole or layer.columns.count == 1:
            found = layer.read(lambda x, axis: jnp.take(x, places, axis, mode="clip"), whole)
        else:  # a gather would take the whole width of each row
            found = lax.map(lambda row: layer.read(Blocks(counted.samples, 1).cutter(row), columns)[0], places)
        return jnp.where(here[:, None], found, 0)

    def tops(layer: Layer, chunk: Any, gathered: Array | None) -> Float[Array, "apart columns"]:
        cut = layer.columns.cutter(chunk)
        found = own_tops(layer, cut) if gathered is None else cut(gathered[:, : layer.columns.length], 1)
        return layer.columns.fresh(found, chunk, axis=1)

    # Sharded layers are narrow, so these are small.
    gathered = [devices.sum(side.each(own_tops)) if devices.split else None for side in sides]

    def weighted(terms: list[Float[Array, "layers kinds terms"]], weights: Array) -> tuple[Array, list, list]:
        cores = matmul(terms[0].transpose(1, 0, 2), terms[-1].transpose(1, 2, 0)) * weights[:, None, None]
        squares = [jnp.sum(x * x, axis=2) * weights[None] for x in terms]
        return cores.sum(axis=0), [x.sum(axis=1) for x in squares], [jnp.abs(x).sum(axis=1) for x in squares]

    def with_the_rest(block: Any) -> tuple[Array, list, list]:
        def terms(layer: Layer, gathered: Array | None) -> Array:
            def of_chunk(chunk: Any) -> Array:
                x = rest.zero_others(layer.window(blocks, block, chunk), blocks.cutter(block))
                return jnp.concatenate([matmul(tops(layer, chunk, gathered), x.T), jnp.sum(x * x, axis=1)[None]])

            k = fold(of_chunk, layer.columns.count)
            return jnp.concatenate([k, (k[:-1].sum(axis=0) - k[-1])[None]])

        found = [side.each(terms, own) for side, own in zip(sides, gathered, strict=True)]
        return weighted(found, jnp.array([2] * most + [2 / (r - 2), -2 / (n - 2)]))

    def among_themselves(layer: Layer, gathered: Array | None, trace: Array) -> Array:
        k = fold(lambda chunk: gram(tops(layer, chunk, gathered)), layer.columns.count) * (
            1 - jnp.eye(most, dtype=n.dtype)
        )
        single = jnp.pad(jnp.stack([trace, k.sum() - trace])[:, None], ((0, 0), (0, most - 1)))
        return jnp.concatenate([k, k.sum(axis=0)[None], single])

    weights = jnp.array([1] * most + [-2 / (n - 2), -1 / (r - 1) / (r - 2), 1 / (n - 1) / (n - 2)])
    border = jax.tree.map(devices.sum, fold(with_the_rest, blocks.count))
    traces = (devices.sum(jnp.where(others[None], side.each(Layer.norms), 0).sum(axis=1)) for side in sides)
    corner = [side.each(among_themselves, own, next(traces)) for side, own in zip(sides, gathered, strict=True)]
    return jax.tree.map(jnp.add, border, weighted(corner, weights))
