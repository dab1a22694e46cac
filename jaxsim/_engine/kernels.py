"""The route through whole n x n kernels: for nonlinear kernels, and for scoring many permutations."""

from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from jaxsim._engine.layer import Layer
from jaxsim._engine.plan import Plan
from jaxsim._engine.side import Side, by_buckets
from jaxsim._linalg.basics import loop, matmul, sum_squares

Cores = Callable[[Int[Array, " samples"] | None], Float[Array, " pairs"]]
"""The cores of all pairs, with the rows of the last side in a given order."""


def kernel_cores(sides: list[Side], pairs: np.ndarray, plan: Plan) -> tuple[Cores, list[Float[Array, " layers"]]]:
    """A function that gives the inner products of the pairs' kernels, and each kernel's with itself."""
    counted = sides[0].counted
    total = counted.devices.sum

    def kernel(layer: Layer) -> Float[Array, "n m"]:
        return plan.measure.kernel(layer.dense(), counted.mask, counted.devices)

    def each(f: Callable[[Layer], Array]) -> list[Array]:
        return [side.collect(lambda bank: bank.in_turn(f)) for side in sides]

    if plan.kernels_held:
        held = each(kernel)
        # With the layers last, a permutation moves runs of memory instead of single entries.
        k, l = held[0].transpose(1, 0, 2), held[-1].transpose(1, 2, 0)

        def from_held(order: Array | None) -> Array:
            products = matmul(k, l if order is None else l[order[:, None], order[None, :]])
            return total(products.sum(axis=0))[pairs[:, 0], pairs[:, 1]]

        return from_held, [total(sum_squares(x)) for x in held]

    def recomputed(order: Array | None) -> Array:
        def banks(p: int, q: int, indices: Array, places: np.ndarray) -> Array:
            def core(pair: Array) -> Array:
                x, y = sides[0].banks[p].layer(pair[0]), sides[-1].banks[q].layer(pair[1])
                return jnp.sum(kernel(x) * kernel(y if order is None else y.permuted(order)))

            return total(loop(core, indices))

        return by_buckets(banks, sides[0].members, sides[-1].members, pairs)

    return recomputed, [total(x) for x in each(lambda layer: sum_squares(kernel(layer)))]
