"""Debiased CKA that keeps its digits where a few rows are huge.

One huge row can put nearly all of a Gram matrix on its diagonal, and leaving that out then leaves rounding error. So
the largest rows are set *apart*. No shift changes the score, so each layer is centred on the mean of the *rest*. The
rest is scored from its moments, and the entries of the Gram matrices that involve a row apart are formed directly.

With its diagonal zeroed, K has row sums ρ and a total S, and the U-centred product of two kernels is
⟨K, L⟩ − 2 ρ·ρ' / (n − 2) + SS' / ((n − 1)(n − 2)). Among the r rows of the rest alone, ρᵢ is −Kᵢᵢ. So what the rows
apart add is a weighted sum of products of one term from each layer. The *border* holds the terms of the rest's rows,
and the *corner* those of the rows apart.

`by_moments` and `by_grams` apply this to the whole layers of a loss. The engine applies it a block at a time.
"""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float

from jaxsim._inputs.pairs import Indices
from jaxsim._inputs.rows import x_and_y
from jaxsim._inputs.tokens import Tokens
from jaxsim._linalg.basics import contract_rows, eps, gram, safe_divide, sum_squares
from jaxsim._linalg.centring import RowMask
from jaxsim._linalg.contraction import Operand, cross_product, self_product
from jaxsim._measures.base import BaseMeasure, Sums
from jaxsim._measures.debiased import VANISHING, DebiasedCKA, DebiasedTerms, terms_from_sums, unbiased_core
from jaxsim._moments.moments import passes_for
from jaxsim._moments.shift import Shifted, column_statistics, summary_of

_APART = 32  # rows that are taken apart in a round
_ROUNDS = 2  # The largest rows move the mean, which hides the next largest until they are gone.
MAX_ROWS_APART = _ROUNDS * _APART


def largest_rows(
    square_norms: Callable[[RowMask], Float[Array, "layers samples"]], row_mask: RowMask, unroll: bool
) -> Bool[Array, " samples"]:
    """Mark the rows that hold the largest share of any layer.

    A round takes at most a third of the rows, and at least three are left.

    Args:
        square_norms: Gives the squared norms of the rows that remain about their own mean, and 0 for the others.
        row_mask: The rows that count.
        unroll: Whether the rounds may hold collectives, and so must not be a loop (see `_devices.py`).
    """
    devices = row_mask.devices
    most = min(_APART, row_mask.samples * devices.shards)

    @jax.jit
    def one_round(is_apart: Array, _: None) -> tuple[Array, None]:
        remaining = RowMask.of(row_mask.mask & ~is_apart, row_mask.samples, devices)
        norms = square_norms(remaining)
        shares = safe_divide(norms, devices.sum(norms.sum(axis=1, keepdims=True))).max(axis=0)
        largest = lax.top_k(devices.gather(jnp.where(remaining.mask, shares, -1)), most)[1]
        allowed = jnp.minimum(remaining.count // 3, remaining.count - 3)
        largest = jnp.where(jnp.arange(most) < allowed, largest, -1)
        return is_apart | jnp.isin(row_mask.global_indices, largest), None

    # Only the type of this call is used, as in `fold`.
    none_apart = jnp.zeros_like(one_round(jnp.zeros(row_mask.samples, bool), None)[0])
    return lax.scan(one_round, none_apart, length=_ROUNDS, unroll=unroll)[0]


def places_apart(is_apart: Bool[Array, " samples"], row_mask: RowMask) -> Array:
    """Return the index of each row apart among this device's rows. For another device's row it is out of range."""
    devices = row_mask.devices
    most = min(MAX_ROWS_APART, row_mask.samples * devices.shards)
    return jnp.nonzero(devices.gather(is_apart), size=most, fill_value=-1)[0] - row_mask.global_indices[0]


def border_entries(rest: Float[Array, "*rows d"], apart: Float[Array, "apart d"]) -> Float[Array, "apart+1 *rows"]:
    """Return each row's products with the rows apart, and then its Kᵢᵢ. These add up over chunks of the columns."""
    products = lax.dot_general(apart, rest, (((1,), (rest.ndim - 1,)), ((), ())), precision=lax.Precision.HIGHEST)
    return jnp.concatenate([products, jnp.sum(rest * rest, axis=-1)[None]])


class Added(NamedTuple):
    """What the rows apart add to the sums of the rest.

    Attributes:
        cores: For every pair of layers.
        squares: For each side, the core of each layer with itself.
        noise: The size of the terms in those squares.
    """

    cores: Float[Array, "a b"]
    squares: list[Float[Array, " layers"]]
    noise: list[Float[Array, " layers"]]

    @staticmethod
    def by_border(entries: list[Float[Array, "layers apart+1 *rows"]], samples: Array, rest: Array) -> "Added":
        """Sum the `border_entries` of each side's layers. `samples` and `rest` are numbers of rows."""
        n, r = _at_least_three(entries[0], samples, rest)
        terms = []
        for side in entries:
            row_sums = side[:, :-1].sum(axis=1) - side[:, -1]
            terms.append(jnp.concatenate([side, row_sums[:, None]], axis=1))
        apart = entries[0].shape[1] - 1
        return Added._of(terms, jnp.array([2] * apart + [2 / (r - 2), -2 / (n - 2)]))

    @staticmethod
    def by_corner(
        kernels: list[Float[Array, "layers apart apart"]],
        rest_traces: list[Float[Array, " layers"]],
        samples: Array,
        rest: Array,
    ) -> "Added":
        """Sum the Gram matrices of the rows apart, given the trace of the rest of each side's layers."""
        n, r = _at_least_three(kernels[0], samples, rest)
        apart = kernels[0].shape[1]

        def terms_of(k: Array, rest_trace: Array) -> Float[Array, "apart+3 apart"]:
            """The products of the rows apart with each other, then their ρᵢ, then the rest's trace, then S."""
            k = jnp.where(jnp.eye(apart, dtype=bool), 0, k)
            totals = jnp.pad(jnp.stack([rest_trace, k.sum() - rest_trace])[:, None], ((0, 0), (0, apart - 1)))
            return jnp.concatenate([k, k.sum(axis=0)[None], totals])

        terms = list(map(jax.vmap(terms_of), kernels, rest_traces))
        return Added._of(terms, jnp.array([1] * apart + [-2 / (n - 2), -1 / (r - 1) / (r - 2), 1 / (n - 1) / (n - 2)]))

    @staticmethod
    def _of(terms: list[Float[Array, "layers kinds *terms"]], weights: Float[Array, " kinds"]) -> "Added":
        """Sum the products of the layers' terms, with a weight for each kind of term."""
        x, y = x_and_y(terms)
        axes = tuple(range(2, x.ndim))
        cores = lax.dot_general(x, y, ((axes, axes), ((1,), (1,))), precision=lax.Precision.HIGHEST)
        squares = [jnp.sum(side * side, axis=axes) * weights[None] for side in terms]
        return Added(
            cores=jnp.sum(cores * weights[:, None, None], axis=0),
            squares=[side.sum(axis=1) for side in squares],
            noise=[jnp.abs(side).sum(axis=1) for side in squares],
        )


def _at_least_three(like: Array, *counts: Array) -> list[Array]:
    """Return numbers of rows as floats that U-centring can use, which divides by n − 2."""
    return [jnp.maximum(count, 3).astype(like.dtype) for count in counts]


def by_moments(tokens: Tokens, measure: BaseMeasure, pairs: Indices) -> Sums:
    """Return the sums of a batch from d x d products, which suits many rows."""
    devices = tokens.devices
    layers, rest, places = _shifted_to_the_rest(tokens)
    # A product with this one-hot matrix picks the rows apart, and moves no other row between devices.
    row_numbers = jnp.arange(math.prod(tokens.shape)).reshape(tokens.shape)
    selection = (row_numbers[..., None] == lax.broadcast(places, tokens.shape)).astype(tokens.dtype)

    operands = []
    borders = []
    corners = []
    for layer in layers:
        x = rest.zero_masked(layer.values)
        mean = layer._replace(values=x).remaining_mean(rest)
        x -= rest.zero_masked(lax.broadcast(mean, tokens.shape))
        apart = devices.sum(contract_rows(selection, layer.values)) - jnp.outer(tokens.column_sums(selection), mean)
        operands.append(Operand(x))
        borders.append(border_entries(x, apart))
        corners.append(gram(apart))
    diagonals = [border[-1] for border in borders]
    traces = [devices.sum(diagonal.sum()) for diagonal in diagonals]

    def stacked_by_side(per_layer: list[Array]) -> list[Array]:
        return [jnp.stack(side) for side in tokens.by_side(per_layer)]

    border = jax.tree.map(devices.sum, Added.by_border(stacked_by_side(borders), tokens.count, rest.count))
    corner = Added.by_corner(stacked_by_side(corners), stacked_by_side(traces), tokens.count, rest.count)
    added = jax.tree.map(jnp.add, border, corner)
    passes = passes_for(tokens, DebiasedCKA())

    def core_of_the_rest(product: Array, i: int, j: int) -> tuple[Array, Array]:
        """Return the core from this device's XᵀY, and the Σ KᵢᵢLᵢᵢ that was taken out of it."""
        on_diagonal = tokens.inner_product(diagonals[i], diagonals[j])
        plain_core = sum_squares(devices.sum(product))
        return unbiased_core(plain_core, on_diagonal, traces[i] * traces[j], rest.count), on_diagonal

    rest_squares = []
    for i, operand in enumerate(operands):
        rest_squares.append(terms_from_sums(*core_of_the_rest(self_product(operand, passes), i, i)).square)
    terms = terms_from_sums(jnp.stack(rest_squares) + jnp.concatenate(added.squares), jnp.concatenate(added.noise))

    numbered_pairs = tokens.numbered(pairs)
    cores = []
    for (i, j), pair in zip(numbered_pairs, pairs, strict=True):
        core, _ = core_of_the_rest(cross_product(operands[i], operands[j], passes), i, j)
        cores.append(core + added.cores[pair])
    return Sums.of_pairs(jnp.stack(cores), summary_of(layers, jnp.stack(traces), terms), numbered_pairs, tokens.count)


def by_grams(tokens: Tokens, measure: BaseMeasure, pairs: Indices) -> Sums:
    """Return the sums of a batch from its U-centred Gram matrices. Each device forms its own rows of those.

    All entries are formed directly here, so it is enough to centre on the rest.
    """
    devices = tokens.devices
    layers, rest, _ = _shifted_to_the_rest(tokens)
    row_mask = tokens.row_mask
    n = jnp.maximum(tokens.count, 3)  # U-centring divides by n − 2.
    both_count = row_mask.mask[:, None] & devices.gather(row_mask.mask)[None]
    off_diagonal = both_count & (row_mask.global_indices[:, None] != jnp.arange(both_count.shape[1])[None])

    kernels = []
    squares = []
    traces = []
    for layer in layers:
        k = jnp.where(off_diagonal, tokens.gram_rows(layer.values), 0)
        row_sums = k.sum(axis=1)
        offsets = (row_sums - devices.sum(row_sums.sum()) / (2 * (n - 1))) / (n - 2)
        centred = jnp.where(off_diagonal, k - offsets[:, None] - devices.gather(offsets)[None], 0)
        # Each entry is rounded by about eps of its own size, or of the lengths of its two rows.
        trace = devices.sum(rest.zero_masked(jnp.sum(layer.values**2, axis=-1, keepdims=True)).sum())
        noise = VANISHING * eps(k) ** 2 * (tokens.inner_product(k, k) + trace**2)
        square = tokens.inner_product(centred, centred)
        kernels.append(centred)
        squares.append(jnp.where(square > noise, square, 0))
        traces.append(trace)

    numbered_pairs = tokens.numbered(pairs)
    cores = jnp.stack([tokens.inner_product(kernels[i], kernels[j]) for i, j in numbered_pairs])
    terms = DebiasedTerms(square=jnp.stack(squares), noise=jnp.zeros(len(layers), tokens.dtype))
    return Sums.of_pairs(cores, summary_of(layers, jnp.stack(traces), terms), numbered_pairs, tokens.count)


def _shifted_to_the_rest(tokens: Tokens) -> tuple[list[Shifted], Tokens, Array]:
    """Return the layers shifted to the mean of the rest, the tokens with only the rest, and the `places_apart`."""
    row_mask = tokens.row_mask
    fixed_layers = lax.stop_gradient(tokens.layers)
    all_columns = [column_statistics(x, tokens) for x in fixed_layers]

    def with_only(keep: Bool[Array, " samples"]) -> Tokens:
        return replace(lax.stop_gradient(tokens), keep=keep.reshape(tokens.shape))

    def square_norms(remaining: RowMask) -> Float[Array, "layers samples"]:
        rows = with_only(remaining.mask)
        norms = []
        for x, columns in zip(fixed_layers, all_columns, strict=True):
            mean = safe_divide(rows.column_sums(rows.zero_masked(x.astype(rows.dtype))), rows.count)
            shift = columns.shift_by(jnp.clip(mean, columns.low, columns.high))
            norms.append(jnp.sum(shift.apply(x, rows).values ** 2, axis=-1).ravel())
        return jnp.stack(norms)

    is_apart = largest_rows(square_norms, row_mask, unroll=True)
    rest = with_only(row_mask.mask & ~is_apart)
    layers = []
    for x, columns in zip(tokens.layers, all_columns, strict=True):
        layers.append(columns.shift_by(column_statistics(x, rest).mean).apply(x, tokens))
    return layers, rest, places_apart(is_apart, row_mask)
