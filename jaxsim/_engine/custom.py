"""Functions that take whole raw layers: a user's own measure of a pair, or a measure of one layer."""

from collections.abc import Callable, Hashable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxsim._engine.bank import by_buckets, in_order
from jaxsim._engine.job import Task, all_pairs
from jaxsim._engine.sharding import unsharded
from jaxsim._engine.storage import buckets_of, parts_in, read
from jaxsim._inputs.rows import Inputs, Rows
from jaxsim._limits import allowed, require
from jaxsim._linalg.basics import loop, pad_to


def custom_scores(inputs: Inputs, f: Callable[..., Any], options: dict[str, Any], task: Task) -> Float[Array, "..."]:
    """`scores` for any f(x, y). It need not be symmetric, so a set against itself does both triangles."""
    arrays = {name: x for name, x in options.items() if isinstance(x, jax.Array | np.ndarray)}
    static = tuple((name, x) for name, x in options.items() if name not in arrays)
    for name, x in static:
        if not isinstance(x, Hashable):
            raise TypeError(
                f"The option {name!r} is a {type(x).__name__}. Pass an array, or a tuple or other constant."
            )
    return _scores(inputs, arrays, f, static, task)


@partial(jax.jit, static_argnums=(2, 3, 4))
def _scores(inputs: Inputs, arrays: dict[str, Array], f: Callable[..., Any], static: tuple, task: Task) -> Array:
    def body(inputs: Inputs, arrays: dict[str, Array]) -> Array:
        rows = inputs.rows(keep_offset=True)
        options = {**dict(static), **arrays} | ({} if rows.keep is None else {"mask": rows.keep})
        parts, sizes = (rows.sides[0], rows.sides[-1]), (rows.sizes[0], rows.sizes[-1])
        size = sum(max(x[0].size for x in side) for side in parts) * inputs.dtype.itemsize
        require(size, allowed(task.memory_limit, size), "One pair of layers", "Raise it, or pool the layers.")
        pairs = all_pairs(sizes, False) if task.pairs is None else np.array(task.pairs)
        a, b = (buckets_of(rows.widths[k], None, 0) for k in (0, -1))

        def buckets(p: int, q: int, indices: Array, places: np.ndarray) -> Array:
            def one(pair: Array) -> Array:
                x = read(parts_in(parts[0], a[p]), pair[0], lambda x: x.astype(inputs.dtype))
                y = read(parts_in(parts[1], b[q]), pair[1], lambda y: y.astype(inputs.dtype))
                value = jnp.asarray(f(x, y, **options))
                if value.shape != ():
                    raise ValueError(f"measure must return a scalar, but returned shape {value.shape}.")
                return value

            return loop(one, indices)

        result = by_buckets(buckets, a, b, pairs)
        return result if task.pairs else result.reshape(sizes)

    return unsharded(body, inputs, arrays)


def map_layers(f: Callable[[Float[Array, "samples width"]], Any], rows: Rows) -> Any:
    """`f` of each layer of the first side, in turn. Zero columns must not change it, and it should cost about n²d."""
    parts, widths, n = rows.sides[0], rows.widths[0], rows.sides[0][0].shape[1]
    buckets = buckets_of(widths, 2 * n * n, n)

    def of_bucket(bucket: tuple[int, ...]) -> Any:
        own, width = parts_in(parts, bucket), max(widths[i] for i in bucket)
        return loop(lambda i: f(read(own, i, lambda x: pad_to(x.astype(rows.dtype), width))), jnp.arange(len(bucket)))

    return in_order([of_bucket(bucket) for bucket in buckets], sum(buckets, ()))
