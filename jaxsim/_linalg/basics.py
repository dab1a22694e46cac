"""Full-precision products, guarded scalar operations and loops that sum."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, ArrayLike, Float

Algorithm = lax.DotAlgorithmPreset | None
"""A fast algorithm for float32 products, or None for full precision."""

# One product of bfloat16 terms. Unlike JAX's preset for it, this also casts float32 operands, such as those of a
# backward pass.
ONE_PASS = lax.DotAlgorithm(jnp.bfloat16, jnp.bfloat16, jnp.float32)

# Tensor cores may truncate their running sums, so one sum on them has at most this many terms.
_MAX_RUN_LENGTH = 2048
# Up to this many rows, a GPU gains from factoring many matrices in one call.
_MAX_BATCHED_QR_ROWS = 128
# Up to this many terms, XLA for CPUs keeps a joint reduction in vector registers.
_MAX_JOINT_TERMS = 8


def ceil_div(a: int, b: int) -> int:
    """Return a / b rounded up, in integer arithmetic."""
    return -(-a // b)


def matmul(x: Float[Array, "... _j"], y: Float[Array, "..."], algorithm: Algorithm = None) -> Float[Array, "..."]:
    """Return `x @ y` at full precision, unless a faster float32 `algorithm` is asked for.

    JAX's own default is TF32 on GPUs and bfloat16 on TPUs.
    """
    if algorithm is None or x.dtype != jnp.float32:
        return jnp.matmul(x, y, precision=lax.Precision.HIGHEST)
    contracted_axes = ((x.ndim - 1,), (y.ndim - 2,))
    batch_axes = tuple(range(y.ndim - 2))
    return on_tensor_cores(x, y, (contracted_axes, (batch_axes, batch_axes)), algorithm)


def on_tensor_cores(x: Array, y: Array, dimensions: Any, algorithm: lax.DotAlgorithm | lax.DotAlgorithmPreset) -> Array:
    """Compute `lax.dot_general(x, y, dimensions)` by a fast algorithm, or at full precision on a CPU."""
    product = partial(lax.dot_general, dimension_numbers=dimensions)
    fast = partial(product, precision=algorithm)
    if algorithm == lax.DotAlgorithmPreset.BF16_BF16_F32_X3 and _may_be_partitioned(x):
        fast = partial(_in_three_passes, partial(product, precision=ONE_PASS))
    return unless_on_a_cpu(fast, partial(product, precision="highest"), x, y)


def _may_be_partitioned(x: Array) -> bool:
    """Return whether the program may span several devices. With `in_shardings`, the type of `x` would not show it."""
    return jax.device_count() > 1 or jax.typeof(x).sharding.mesh.size > 1


def _in_three_passes(one_pass: Callable[[Array, Array], Array], x: Array, y: Array) -> Array:
    """Return the product of three passes, written out. It must not be differentiated.

    In a program for several devices, JAX 0.10 drops every product's algorithm, and leaves the device's default: one
    pass in TF32 or bfloat16. These terms are exact in both.
    """
    x_high, x_low = split_in_bfloat16(x)
    y_high, y_low = split_in_bfloat16(y)
    return one_pass(x_high, y_high) + (one_pass(x_high, y_low) + one_pass(x_low, y_high))


def to_bfloat16_digits(x: Array) -> Array:
    """Round `x` to the digits of bfloat16, and keep its dtype. XLA may drop a cast there and back, but not this."""
    return lax.reduce_precision(x, exponent_bits=8, mantissa_bits=7)


def split_in_bfloat16(x: Array) -> tuple[Array, Array]:
    """Split `x` into a high and a low term, which together hold 17 of its bits as bfloat16 numbers.

    The terms are rounded to nearest, because XLA's own split would bias a trace.
    """
    high = to_bfloat16_digits(x)
    return high, x - high


def unless_on_a_cpu(fast: Callable[..., Array], at_full_precision: Callable[..., Array], *operands: Any) -> Array:
    """Return `fast(*operands)` on an accelerator, and `at_full_precision(*operands)` on a CPU.

    A CPU has no tensor cores, so it runs a plan that was made for an accelerator at full precision.
    """
    return lax.platform_dependent(*operands, cpu=at_full_precision, default=fast)


def contract_rows(x: Float[Array, "*rows d"], y: Float[Array, "*rows e"]) -> Float[Array, "d e"]:
    """Return XᵀY at full precision. The row axes are not merged, since that would move the rows of a sharded layer."""
    row_axes = tuple(range(x.ndim - 1))
    return lax.dot_general(x, y, ((row_axes, row_axes), ((), ())), precision=lax.Precision.HIGHEST)


def outer(x: Float[Array, " d"], y: Float[Array, " e"]) -> Float[Array, "d e"]:
    """Return xyᵀ, as a matrix product where that needs no exchange between devices.

    Its derivative is then a product with a vector, for which XLA for CPUs writes out no d x e terms.
    """
    if may_have_sharded_features(x):
        return jnp.outer(x, y)
    return matmul(x[:, None], y[None])


def may_have_sharded_features(x: Array) -> bool:
    """Return whether `x` lies on a mesh with several Auto axes. A single axis is taken to shard the rows."""
    mesh = jax.typeof(x).sharding.mesh
    return sum(mesh.shape[name] > 1 for name in mesh.auto_axes) > 1


def inner_products(x: Float[Array, "i d"], y: Float[Array, "j d"], algorithm: Algorithm) -> Float[Array, "i j"]:
    """Return XYᵀ. Tensor cores may truncate their running sums, so a fast product is summed in runs of columns."""
    num_runs = ceil_div(x.shape[1], _MAX_RUN_LENGTH)
    if algorithm is None or num_runs == 1:
        return matmul(x, y.T, algorithm)

    def split_columns(z: Float[Array, "rows d"]) -> Float[Array, "rows runs run_length"]:
        run_length = ceil_div(z.shape[1], num_runs)
        return pad_to(z, num_runs * run_length).reshape(len(z), num_runs, -1)

    x_runs = split_columns(x)
    y_runs = split_columns(y)
    return matmul(x_runs.transpose(1, 0, 2), y_runs.transpose(1, 2, 0), algorithm).sum(axis=0)


@jax.custom_jvp
def gram(x: Float[Array, "... n d"]) -> Float[Array, "... n n"]:
    """Return XXᵀ, with a derivative that takes one product instead of two."""
    return matmul(x, x.mT)


@gram.defjvp
def _gram_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    (x,) = primals
    (dx,) = tangents
    half = matmul(dx, x.mT)
    return gram(x), half + half.mT


def eps(x: Array) -> float:
    """Return the machine epsilon of the dtype of `x`."""
    return float(jnp.finfo(x.dtype).eps)


def sum_squares(x: Float[Array, "... i j"]) -> Float[Array, "..."]:
    """Return the squared Frobenius norm of each matrix."""
    return jnp.sum(x * x, axis=(-2, -1))


@partial(jax.custom_jvp, nondiff_argnums=(1,))
def fused_sum(x: Array, axis: int) -> Array:
    """Sum `x` along `axis`, such that its terms are computed as they are added and never written to memory.

    XLA for CPUs writes out the terms of a single reduction, but not those of two reductions at once. So this also
    reduces a flag for NaN.
    """
    is_nan = x != x
    initial = (np.zeros((), x.dtype), np.False_)
    # Each of `a` and `b` is a pair of a partial sum and its flag.
    total, has_nan = lax.reduce((x, is_nan), initial, lambda a, b: (a[0] + b[0], a[1] | b[1]), (axis,))
    return jnp.where(has_nan, jnp.nan, total)


@fused_sum.defjvp
def _fused_sum_jvp(axis: int, primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    (x,) = primals
    (dx,) = tangents
    return fused_sum(x, axis), dx.sum(axis)


def reduce_partly(arrays: Sequence[Array], kinds: Sequence[Literal["sum", "max"]], axis: int) -> Sequence[Array]:
    """Shorten one axis of these arrays a few times, as the first step of a sum or a maximum along it.

    XLA for CPUs writes out the terms of each separate reduction. It writes none for a joint one, but that is fast only
    over a few entries. The axis is reshaped, so it must not be sharded.
    """
    shape = arrays[0].shape
    parts = max(count for count in range(1, _MAX_JOINT_TERMS + 1) if shape[axis] % count == 0)
    cut_shape = (*shape[:axis], parts, shape[axis] // parts, *shape[axis + 1 :])
    identities = [np.array(0 if kind == "sum" else -np.inf, arrays[0].dtype) for kind in kinds]

    def combine(a: Any, b: Any) -> list[Array]:
        return [p + q if kind == "sum" else lax.max(p, q) for p, q, kind in zip(a, b, kinds, strict=True)]

    return lax.reduce([x.reshape(cut_shape) for x in arrays], identities, combine, (axis,))


def safe_divide(x: ArrayLike, y: Array) -> Array:
    """Return x / y where y is positive, and 0 with a zero derivative elsewhere."""
    return jnp.where(y > 0, x / jnp.where(y > 0, y, 1), 0)


def safe_sqrt(x: Array) -> Array:
    """Return √x where x is positive, and 0 with a zero derivative elsewhere."""
    return jnp.where(x > 0, jnp.sqrt(jnp.where(x > 0, x, 1)), 0)


def power_of_two_above(x: Array) -> Array:
    """Return the smallest power of two that is at least `x`, or 0 for 0, as a constant.

    Dividing by a power of two causes no rounding error.
    """
    # The result is built from the bits, since `ldexp` goes through a power that an accelerator may round.
    info = jnp.finfo(x.dtype)
    bits = lax.bitcast_convert_type(lax.stop_gradient(x), np.dtype(f"int{info.bits}"))
    mantissa_mask = 2**info.nmant - 1
    return lax.bitcast_convert_type((bits + mantissa_mask) & ~mantissa_mask, x.dtype)


def unit_rows(x: Float[Array, "*rows d"]) -> Float[Array, "*rows d"]:
    """Scale each row to length 1, however large or small its entries are. A zero row stays zero."""
    largest = lax.stop_gradient(jnp.abs(x).max(axis=-1, keepdims=True))
    x = x * safe_divide(1, largest)
    lengths = safe_sqrt(jnp.sum(x * x, axis=-1, keepdims=True))
    return x * safe_divide(1, lengths)


def with_value(x: Array, value: Array) -> Array:
    """Return exactly `value`, with the derivatives of `x`."""
    return lax.stop_gradient(value) + (x - lax.stop_gradient(x))


def clip_keeping_gradient(x: Array, low: float, high: float | None) -> Array:
    """Clip `x` to remove rounding error beyond a range, without flattening the derivatives at the range's ends."""
    return with_value(x, jnp.clip(x, low, high))


def pad_to(x: Array, *shape: int) -> Array:
    """Append zeros to the last axes of `x`, so that those axes have the given shape."""
    num_leading_axes = x.ndim - len(shape)
    if x.shape[num_leading_axes:] == shape:
        return x
    padding = [(0, new - old) for new, old in zip(shape, x.shape[num_leading_axes:], strict=True)]
    return jnp.pad(x, [(0, 0)] * num_leading_axes + padding)


def entry(x: Array, index: Any) -> Array:
    """Return `x[index]` for a traced index that is known to be in range, with the least code to compile."""
    return lax.dynamic_index_in_dim(x, index, keepdims=False, allow_negative_indices=False)


def entries_at(x: Array, places: np.ndarray) -> Array:
    """Return `x[places]`. If that is all of `x` in order, no gather is compiled."""
    return x if np.array_equal(places, np.arange(len(x))) else x[places]


def depends_on(x: Array, earlier: Any) -> Array:
    """Return `x`, but not before all arrays in `earlier` are computed.

    `x` gains a 0 that depends on those arrays, and that the compiler cannot foresee: a magnitude is never less than
    minus another.
    """
    always_false = jnp.bool(False)
    for leaf in jax.tree.leaves(lax.stop_gradient(earlier)):
        entries = jnp.ravel(leaf)
        first = jnp.abs(entries[0].astype(jnp.float32))
        last = jnp.abs(entries[-1].astype(jnp.float32))
        always_false |= first < -last
    return x + always_false


def unbatched(solve: Callable[[Array], Any], x: Float[Array, "... i j"]) -> Any:
    """Return `solve(x)`, which a CPU computes one matrix at a time, also under `vmap`. It has no reverse derivative.

    A batched LAPACK call holds one of XLA's threads while it waits for the others. So two such calls at once can
    deadlock, whether they come from one program, from two devices or from two Python threads.
    """
    return lax.platform_dependent(x, cpu=partial(_one_at_a_time, solve), default=solve)


def _one_at_a_time(solve: Callable[[Array], Any], x: Float[Array, "... i j"]) -> Any:
    """Apply `solve` to each matrix in a loop, over the leading axes of `x` and over any axis that `vmap` adds."""
    if x.ndim > 2:
        return lax.map(partial(_one_at_a_time, solve), x)
    # The lambda hides the optional arguments of `solve`, whose defaults JAX would otherwise trace.
    return jax.custom_batching.sequential_vmap(lambda matrix: solve(matrix))(x)


def qr(x: Float[Array, "i j"], mode: str = "reduced") -> Any:
    """Return `jnp.linalg.qr(x, mode)`. Under `vmap`, a CPU factors one matrix at a time (see `unbatched`).

    So does a GPU if the matrices are large, since JAX would give their batch to a kernel that is made for small ones.
    """
    solve = partial(jnp.linalg.qr, mode=mode)
    if len(x) <= _MAX_BATCHED_QR_ROWS:
        return unbatched(solve, x)
    return lax.platform_dependent(x, tpu=solve, default=partial(_one_at_a_time, solve))


def two_sum(x: Array, y: Array) -> tuple[Array, Array]:
    """Return the rounded sum x + y, and its exact rounding error."""
    total = x + y
    y_part = total - x
    x_part = total - y_part
    return total, (x - x_part) + (y - y_part)


def add_compensated(x: Float[Array, "2 ..."], high: Array, low: Array | float = 0.0) -> Float[Array, "2 ..."]:
    """Add `high + low` to a value that is held as two floats: the rounded value `x[0]` and the remainder `x[1]`."""
    total, error = two_sum(x[0], high)
    return jnp.stack(two_sum(total, error + (x[1] + low)))


def loop(step: Callable[[Any], Any], xs: Any) -> Any:
    """Return `lax.map(step, xs)`. The backward pass computes each step again, so no intermediate values are kept.

    A single step is called directly.
    """
    num_steps = len(jax.tree.leaves(xs)[0])
    if num_steps == 1:
        result = step(jax.tree.map(lambda x: x[0], xs))
        return jax.tree.map(lambda y: y[None], result)
    return lax.map(jax.checkpoint(step, prevent_cse=False), xs)


def _add_trees(total: Any, term: Any) -> Any:
    return jax.tree.map(jnp.add, total, term)


def fold(step: Callable[[Any], Any], count: int, combine: Callable[[Any, Any], Any] | None = None) -> Any:
    """Sum `step(i)` over `range(count)`, or reduce the terms by `combine(total, term)`, starting from zeros.

    The backward pass computes each step again, so no intermediate values are kept. A single step is called directly.
    """
    if count == 1:
        return step(0)
    if combine is None:
        combine = _add_trees
    step = jax.checkpoint(step, prevent_cse=False)

    def accumulate(total: Any, index: Array) -> tuple[Any, None]:
        return combine(total, step(index)), None

    # Only the type of this call's result is used. Under shard_map it includes the axes over which the terms vary.
    zeros = jax.tree.map(jnp.zeros_like, step(jnp.int32(0)))
    total, _ = lax.scan(accumulate, zeros, jnp.arange(count, dtype=jnp.int32))
    return total


def compensated_fold(step: Callable[[Any], Array], count: int) -> Array:
    """Sum many small terms `step(i)` as `fold` does, with a rounding error that does not grow with `count`."""

    def padded_step(index: Any) -> tuple[Array, Array]:
        # `fold` gives its running value the structure of a term. The second entry makes room for the rounding error.
        term = step(index)
        return term, term

    def add(running: tuple[Array, Array], padded_term: tuple[Array, Array]) -> tuple[Array, Array]:
        total, error = running
        term, _ = padded_term
        return two_sum(total, error + term)

    total, _ = fold(padded_step, count, add)
    return total
