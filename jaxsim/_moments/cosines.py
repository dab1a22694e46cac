"""`row_cosine` and `gram_mse` of a training batch, with weights, in plain operations that XLA partitions."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float

from jaxsim._inputs.pairs import Indices
from jaxsim._inputs.tokens import Tokens
from jaxsim._linalg.basics import clip_keeping_gradient, contract_rows, sum_squares, unit_rows
from jaxsim._linalg.contraction import Operand, Passes, self_product
from jaxsim._measures.base import BaseMeasure, Summary, Sums


class _UnitLayer(NamedTuple):
    """A layer whose rows have length 1. If the layer is not finite, all its rows are zero."""

    rows: Float[Array, "*rows features"]
    finite: Bool[Array, ""]


def _sums(
    core_of: Callable[[Array, Array, Tokens], Array], tokens: Tokens, measure: BaseMeasure, pairs: Indices
) -> Sums:
    """Return the sums whose cores are `core_of(U, V, tokens)`.

    U and V hold the layers' unit rows times the square roots of their weights. These measures read no scale and no
    trace, so both are 1.
    """
    layers = [_unit_layer(x, tokens) for x in tokens.layers]
    rows = [tokens.times_root_weights(layer.rows) for layer in layers]
    numbered_pairs = tokens.numbered(pairs)
    cores = jnp.stack([core_of(rows[i], rows[j], tokens) for i, j in numbered_pairs])
    ones = jnp.ones(len(layers), tokens.dtype)
    summary = Summary(scale=ones, finite=jnp.stack([layer.finite for layer in layers]), trace=ones)
    return Sums.of_pairs(cores, summary, numbered_pairs, tokens.count)


def _sum_of_cosines(u: Float[Array, "*rows d"], v: Float[Array, "*rows d"], tokens: Tokens) -> Float[Array, ""]:
    """Return the weighted sum of the cosines of matching rows."""
    return tokens.inner_product(u, v)


def _core_by_gram_matrices(u: Float[Array, "*rows d"], v: Float[Array, "*rows e"], tokens: Tokens) -> Float[Array, ""]:
    """Return ‖UUᵀ − VVᵀ‖², from the difference itself."""
    difference = tokens.gram_rows(u) - tokens.gram_rows(v)
    return tokens.sum_of_squares(difference)


def _core_by_moments(u: Float[Array, "*rows d"], v: Float[Array, "*rows e"], tokens: Tokens) -> Float[Array, ""]:
    """Return ‖UUᵀ − VVᵀ‖², from d x d products at full precision.

    It equals ‖UᵀU‖² + ‖VᵀV‖² − 2‖UᵀV‖², but Gram anchoring starts with U near V, where that sum cancels. So layers of
    one width take another form. With S = U + V and D = U − V, UUᵀ − VVᵀ is (SDᵀ + DSᵀ) / 2, and each term of its square
    is as small as the result.
    """

    def second_moment(x: Array) -> Array:
        # The derivative of `self_product` takes one product, where that of a plain XᵀX takes two.
        return tokens.devices.sum(self_product(Operand(x), Passes()))

    if u.shape != v.shape:
        cross = tokens.devices.sum(contract_rows(u, v))
        core = sum_squares(second_moment(u)) + sum_squares(second_moment(v)) - 2 * sum_squares(cross)
    else:
        total = u + v
        difference = u - v
        cross = tokens.devices.sum(contract_rows(total, difference))
        core = (jnp.sum(second_moment(total) * second_moment(difference)) + jnp.sum(cross * cross.T)) / 2
    return clip_keeping_gradient(core, 0, None)


def _unit_layer(x: Float[Array, "*rows features"], tokens: Tokens) -> _UnitLayer:
    """Scale the counted rows of `x` to length 1, and find whether they are finite on all devices."""
    x = tokens.zero_masked(x.astype(tokens.dtype))
    has_non_finite = jnp.any(~jnp.isfinite(lax.stop_gradient(x)))
    finite = tokens.devices.max(has_non_finite.astype(jnp.int32)) == 0
    return _UnitLayer(unit_rows(jnp.where(finite, x, 0)), finite)


row_cosine_sums = partial(_sums, _sum_of_cosines)
gram_mse_by_grams = partial(_sums, _core_by_gram_matrices)
gram_mse_by_moments = partial(_sums, _core_by_moments)
