"""Pairs of layers under a user's own function."""

from collections.abc import Callable, Hashable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxsim._engine.bank import pick
from jaxsim._engine.job import Task, all_pairs, sizes_of, widths_of
from jaxsim._engine.limits import require
from jaxsim._engine.plan import Buckets
from jaxsim._engine.sharding import unsharded
from jaxsim._engine.side import by_buckets, parts_in
from jaxsim._inputs.rows import Inputs
from jaxsim._linalg.basics import loop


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
        parts, sizes = (rows.sides[0], rows.sides[-1]), (sizes_of(rows)[0], sizes_of(rows)[-1])
        size = sum(max(x[0].size for x in side) for side in parts) * inputs.dtype.itemsize
        require(size, task.memory_limit, "One pair of layers", "Raise it, or pool the layers.", size)
        pairs = all_pairs(sizes) if task.pairs is None else np.array(task.pairs)
        a, b = map(_by_width, parts)

        def buckets(p: int, q: int, indices: Array, places: np.ndarray) -> Array:
            def one(pair: Array) -> Array:
                x = pick(parts_in(parts[0], a[p]), pair[0], lambda x: x.astype(inputs.dtype))
                y = pick(parts_in(parts[1], b[q]), pair[1], lambda y: y.astype(inputs.dtype))
                value = jnp.asarray(f(x, y, **options))
                if value.shape != ():
                    raise ValueError(f"measure must return a scalar, but returned shape {value.shape}.")
                return value

            return loop(one, indices)

        result = by_buckets(buckets, a, b, pairs)
        return result if task.pairs else result.reshape(sizes)

    return unsharded(body, inputs, arrays)


def _by_width(parts: tuple[Array, ...]) -> Buckets:
    """Layers grouped by their exact width, since the function must not see padding."""
    widths = widths_of(parts)
    return tuple(tuple(i for i, w in enumerate(widths) if w == width) for width in dict.fromkeys(widths))
