"""Symmetric matrices from plain products: one that is formed by its lower triangle, and an inverse."""

from collections.abc import Callable

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from jaxsim._linalg.basics import ceil_div, matmul, pad_to

Triangle = list[list[Array]]
"""The blocks of a symmetric matrix, row by row, up to the diagonal."""

# With three blocks the lower triangle takes 2/3 of the operations, and with four 5/8. Two would not pay for their
# copies, and more would gain little.
_FEWEST_BLOCKS = 3
_MOST_BLOCKS = 4
# A CPU multiplies blocks of this size at nearly its full speed.
_MIN_CPU_BLOCK = 192
_ALIGNMENT = 64
# The Cholesky factors of twice this size run on one thread. OpenBLAS's other threads would spin after each call, and
# slow the products that follow.
_PIVOT_BLOCK = 48


def parts_of(size: int, min_block: int) -> list[slice]:
    """Cut an axis into the parts of a `Triangle`, each about `min_block` long or longer; or leave it as one."""
    count = min(size // min_block, _MOST_BLOCKS)
    if count < _FEWEST_BLOCKS:
        return [slice(0, size)]
    step = _ALIGNMENT * ceil_div(size, _ALIGNMENT * count)
    return [slice(start, min(start + step, size)) for start in range(0, size, step)]


def lower_triangle(block: Callable[[slice, slice], Float[Array, "i j"]], parts: list[slice]) -> Triangle:
    """Return `block(rows, columns)` for every two of the `parts`, up to the diagonal."""
    return [[block(rows, columns) for columns in parts[: i + 1]] for i, rows in enumerate(parts)]


def mirrored(triangle: Triangle) -> Float[Array, "d d"]:
    """Return the whole symmetric matrix."""
    return jnp.block([[*row, *(below[i].T for below in triangle[i + 1 :])] for i, row in enumerate(triangle)])


def gram_by_triangle(x: Float[Array, "n d"]) -> Float[Array, "n n"]:
    """Return XXᵀ at full precision, in the blocks that suit a CPU."""
    return mirrored(lower_triangle(lambda i, j: matmul(x[i], x[j].T), parts_of(len(x), _MIN_CPU_BLOCK)))


def inverse_above_identity(matrix: Float[Array, "d d"]) -> Float[Array, "d d"]:
    """Return the inverse of the identity plus a positive semi-definite matrix. It must not be put under `vmap`.

    This is Gauss–Jordan elimination by blocks, in the symmetric form that is known as the sweep operator. It leaves
    minus the inverse. A row and column that are those of the identity stay so exactly.
    """
    size = len(matrix)
    block = _PIVOT_BLOCK
    padded_size = block * ceil_div(size, block)
    places = jnp.arange(padded_size)
    padded = pad_to(matrix, padded_size, padded_size) + jnp.diag(places >= size)
    identity = jnp.eye(block, dtype=matrix.dtype)

    def sweep(number: Array, m: Array) -> Array:
        start = number * block
        rows = lax.dynamic_slice_in_dim(m, start, block)
        pivot = lax.dynamic_slice_in_dim(rows, start, block, axis=1)
        # With pivot = LLᵀ, the Cholesky factor of this matrix holds L⁻ᵀ below L. The matrix is positive definite since
        # no eigenvalue of the pivot is below 1.
        bordered = jnp.block([[pivot, identity], [identity, 2 * identity]])
        inverse_factor = lax.linalg.cholesky(bordered, symmetrize_input=False)[block:, :block].T
        reduced_rows = lax.dynamic_update_slice_in_dim(matmul(inverse_factor, rows), -inverse_factor, start, axis=1)
        is_other = places // block != number
        return jnp.where(is_other[:, None] & is_other[None], m, 0) - matmul(reduced_rows.T, reduced_rows)

    return -lax.fori_loop(0, padded_size // block, sweep, padded)[:size, :size]
