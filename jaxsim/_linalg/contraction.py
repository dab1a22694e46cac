"""XᵀY of layers with any number of row axes, on the tensor cores, in products that XLA can partition.

Tensor cores multiply bfloat16 numbers exactly, and add the results in float32 with truncation. So a centred layer
enters as the sum of two bfloat16 terms, a high and a low one, and long sums are taken in runs. A layer that arrived in
bfloat16 is a single term as long as it is not centred, and one centred side is enough. Each product of two terms is
one pass of the tensor cores:

    the layers          XᵀY   XᵀX   a backward product
    bfloat16              2     2     2 passes
    float32               4     3     3

XᵀX of a wide layer is formed by the blocks of one triangle, which take 5/8 of its passes.

Fewer passes lose digits on real layers. With neither side centred, the truncated sums of the means swamp the
covariance. And the product of two low terms is up to 2⁻¹⁶ of the whole, which does not average out where a few huge
entries decide a score.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial, reduce
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_derivatives import SymbolicZero
from jaxtyping import Array, Float

from jaxsim._devices import Devices

# `unless_on_a_cpu` is called through its module, so that tests and benchmarks can simulate the tensor cores.
from jaxsim._linalg import basics
from jaxsim._linalg.basics import (
    Algorithm,
    contract_rows,
    may_have_sharded_features,
    outer,
    split_in_bfloat16,
    sum_squares,
    to_bfloat16_digits,
)
from jaxsim._linalg.runs import product_in_runs, tensor_product
from jaxsim._linalg.symmetric import Triangle, lower_triangle, mirrored, parts_of

# The number of rows in one running sum. Each run writes a d x d matrix, which takes an H100 as long as one pass over
# 1,200 rows. CKA of bfloat16 layers can afford the longer run, since its gradient is rounded to that type.
RUN = 2048
BFLOAT16_RUN = 4096
# A block of a triangle has at least so many columns. An H100 would take longer to read a narrower one than to multiply.
_MIN_BLOCK = 1024


class Operand(NamedTuple):
    """One side of a product.

    Attributes:
        values: The layer.
        offset: A constant row whose addition makes every entry of `values` a bfloat16 number, or None if there is none.
    """

    values: Float[Array, "*rows features"]
    offset: Float[Array, " features"] | None = None

    def columns(self, part: slice) -> "Operand":
        """Return some of the layer's columns."""
        return Operand(self.values[..., part], None if self.offset is None else self.offset[part])

    def in_bfloat16(self) -> Float[Array, "*rows features"]:
        """Return `values + offset`, which the tensor cores take exactly as a single term."""
        assert self.offset is not None
        return self.values + lax.broadcast(self.offset, self.values.shape[:-1])

    def excess(self, x: Float[Array, "*rows d"]) -> Float[Array, "d features"]:
        """Return by how much the product of Xᵀ with `in_bfloat16()` exceeds its product with `values`."""
        assert self.offset is not None
        column_sums = x.sum(axis=tuple(range(x.ndim - 1)))
        return jnp.outer(column_sums, self.offset)


_Product = Callable[[Operand, Operand], Any]


@dataclass(frozen=True)
class Passes:
    """How the products of one call are formed.

    Attributes:
        three_pass: The hardware's product of two float32 operands. None asks for full precision throughout.
        run: The number of rows in one running sum. All products share it, so that its bias cancels in a score.
    """

    three_pass: Algorithm = None
    run: int = RUN


@partial(jax.custom_jvp, nondiff_argnums=(2,))
def cross_product(x: Operand, y: Operand, passes: Passes) -> Float[Array, "d e"]:
    """Return XᵀY."""
    return _by_hardware(partial(_cross_in_passes, run=passes.run), x, y, passes)


@partial(cross_product.defjvp, symbolic_zeros=True)
def _cross_product_jvp(passes: Passes, primals: tuple[Operand, Operand], tangents: Any) -> tuple[Array, Array]:
    x, y = primals
    dx, dy = tangents
    terms = []
    if not isinstance(dx.values, SymbolicZero):
        terms.append(_tangent_product(x._replace(values=dx.values), y, passes))
    if not isinstance(dy.values, SymbolicZero):
        terms.append(_tangent_product(y._replace(values=dy.values), x, passes).T)
    product = cross_product(x, y, passes)
    if not terms:
        return product, jnp.zeros_like(product)
    return product, reduce(jnp.add, terms)


@partial(jax.custom_jvp, nondiff_argnums=(1,))
def self_product(x: Operand, passes: Passes) -> Float[Array, "d d"]:
    """Return XᵀX. Its symmetry saves half of the derivative, and for a wide layer 3/8 of the product itself."""
    return mirrored(_triangle(x, _column_parts(x, passes), passes))


@self_product.defjvp
def _self_product_jvp(passes: Passes, primals: tuple[Operand], tangents: tuple[Operand]) -> tuple[Array, Array]:
    (x,) = primals
    (dx,) = tangents
    half = _tangent_product(x._replace(values=dx.values), x, passes)
    return self_product(x, passes), half + half.T


@partial(jax.custom_jvp, nondiff_argnums=(3, 4))
def covariance_square(x: Operand, mean: Float[Array, " d"], count: Array, devices: Devices, passes: Passes) -> Array:
    """Return ‖XᵀX − n mmᵀ‖² over the rows of all devices, for the `mean` m of a constant number of rows n.

    Without a derivative, as for a teacher, the whole matrix is never put together.
    """
    square, _ = _square_and_triangle(x, mean, count, devices, passes)
    return square


@covariance_square.defjvp
def _covariance_square_jvp(devices: Devices, passes: Passes, primals: Any, tangents: Any) -> tuple[Array, Array]:
    x, mean, count = primals
    dx, dmean, _ = tangents
    square, triangle = _square_and_triangle(x, mean, count, devices, passes)
    half = devices.sum(_tangent_product(x._replace(values=dx.values), x, passes)) - outer(count * dmean, mean)
    return square, 4 * jnp.sum(mirrored(triangle) * half)


def _square_and_triangle(
    x: Operand, mean: Float[Array, " d"], count: Array, devices: Devices, passes: Passes
) -> tuple[Array, Triangle]:
    parts = _column_parts(x, passes)
    triangle = devices.sum(_triangle(x, parts, passes))
    square = jnp.zeros((), mean.dtype)
    for i, row in enumerate(triangle):
        for j, block in enumerate(row):
            row[j] = block - outer(count * mean[parts[i]], mean[parts[j]])
            square += sum_squares(row[j]) * (1 if i == j else 2)
    return square, triangle


def _column_parts(x: Operand, passes: Passes) -> list[slice]:
    """Return the blocks of columns in which to form the triangle of XᵀX.

    At full precision the layer stays whole, since a CPU would gain only a few percent for a second copy of it. So does
    a layer whose features may be sharded, since cutting would move them.
    """
    width = x.values.shape[-1]
    if passes.three_pass is None or may_have_sharded_features(x.values):
        return [slice(0, width)]
    return parts_of(width, _MIN_BLOCK)


def _triangle(x: Operand, parts: list[slice], passes: Passes) -> Triangle:
    """Return the blocks of XᵀX up to the diagonal, for these `parts` of the columns."""

    def of_bfloat16(x: Operand, _: Operand) -> Triangle:
        excess = x.excess(x.values)

        def block(i: slice, j: slice) -> Array:
            high, low = split_in_bfloat16(x.values[..., i])
            single_term = x.columns(j).in_bfloat16()
            return product_in_runs(high, single_term, passes.run) + tensor_product(low, single_term) - excess[i, j]

        return lower_triangle(block, parts)

    def of_float32(x: Operand, _: Operand) -> Triangle:
        def block(i: slice, j: slice) -> Array:
            if i != j:
                return _cross_in_passes(x.columns(i), x.columns(j), passes.run)
            high, low = split_in_bfloat16(x.values[..., i])
            mixed = tensor_product(low, high)
            return product_in_runs(high, high, passes.run) + (mixed + mixed.T + tensor_product(low, low))

        return lower_triangle(block, parts)

    def at_full_precision(x: Operand, _: Operand) -> Triangle:
        product = contract_rows(x.values, x.values)
        return lower_triangle(lambda i, j: product[i, j], parts)

    return _by_hardware(of_float32 if x.offset is None else of_bfloat16, x, x, passes, at_full_precision)


def _at_full_precision(x: Operand, y: Operand) -> Float[Array, "d e"]:
    return contract_rows(x.values, y.values)


def _by_hardware(
    in_passes: _Product, x: Operand, y: Operand, passes: Passes, plain: _Product = _at_full_precision
) -> Any:
    """Return `in_passes(x, y)` on the tensor cores, and `plain(x, y)` on a CPU or if `passes` asks for it."""
    if passes.three_pass is None:
        return plain(x, y)
    return basics.unless_on_a_cpu(in_passes, plain, x, y)


def _cross_in_passes(x: Operand, y: Operand, run: int) -> Float[Array, "d e"]:
    """Return XᵀY on the tensor cores."""
    if y.offset is not None:
        return _product_with_bfloat16(x.values, y, run)
    if x.offset is not None:
        return _product_with_bfloat16(y.values, x, run).T
    x_high, x_low = split_in_bfloat16(x.values)
    y_high, y_low = split_in_bfloat16(y.values)
    correction = tensor_product(x_low, y_high) + tensor_product(x_high, y_low) + tensor_product(x_low, y_low)
    return product_in_runs(x_high, y_high, run) + correction


def _product_with_bfloat16(x: Float[Array, "*rows d"], y: Operand, run: int) -> Float[Array, "d e"]:
    """Return XᵀY in two passes, for a Y that has an offset and so is a single term."""
    x_high, x_low = split_in_bfloat16(x)
    y_term = y.in_bfloat16()
    return product_in_runs(x_high, y_term, run) + tensor_product(x_low, y_term) - y.excess(x)


def _tangent_product(dx: Operand, y: Operand, passes: Passes) -> Float[Array, "d e"]:
    """Return dXᵀY, in a form that is written for its transpose.

    That transpose is the backward product YGᵀ, where G is the gradient of the d x e result. Rounding is its own
    transpose, so rounding the result here rounds G there. With 16 bits, G is exactly two bfloat16 terms.
    """

    def in_passes(dx: Operand, y: Operand) -> Array:
        if y.offset is None:
            y_high, y_low = split_in_bfloat16(y.values)
            product = _tangent_with_one_term(dx, y_high) + tensor_product(dx.values, y_low)
        else:
            product = _tangent_with_one_term(dx, y.in_bfloat16()) - y.excess(dx.values)
        return lax.reduce_precision(product, exponent_bits=8, mantissa_bits=15)

    return _by_hardware(in_passes, dx, y, passes)


def _tangent_with_one_term(dx: Operand, y_term: Float[Array, "*rows e"]) -> Float[Array, "d e"]:
    """Return dXᵀY for a Y of bfloat16 numbers, such that it and its transpose each take two passes at most.

    Forward, this is one product p, written as round(p) + (p − round(p)). Backward, the first copy of the product
    receives the high term of G, and the second copy the low term. In each direction, XLA forms equal products once.
    """
    if dx.offset is None:

        def product() -> Array:
            high, low = split_in_bfloat16(dx.values)
            return tensor_product(high, y_term) + tensor_product(low, y_term)

        first = product()
        second = product()
    else:
        first = tensor_product(dx.values, y_term)
        # Beside the rounding of a bfloat16 gradient, the low term's result is small enough to be written in that type.
        second = tensor_product(_through_bfloat16(dx.values), y_term)
    return to_bfloat16_digits(first) + (second - to_bfloat16_digits(second))


def _through_bfloat16(x: Array) -> Array:
    """Round `x` to bfloat16 in a way that also makes it pass through memory in that type, as its transpose does."""
    return lax.optimization_barrier(x.astype(jnp.bfloat16)).astype(x.dtype)
