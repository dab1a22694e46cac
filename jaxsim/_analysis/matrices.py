"""Permutation tests of two matrices over the samples, whose rows and columns must be shuffled together."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxsim._inputs.kernels import as_kernels
from jaxsim._inputs.layers import Layers
from jaxsim._inputs.mistakes import is_symmetric_matrix
from jaxsim._measures.base import BaseMeasure
from jaxsim._measures.interface import Measure
from jaxsim._measures.registry import builtin_name, resolve


def compares_matrices(measure: Any, sets: list[Layers]) -> bool:
    """Return whether `measure` is a function of `jaxsim.gram`, or a user's function that gets symmetric matrices."""
    if not callable(measure) or isinstance(measure, Measure | type):
        return False
    function = measure.func if isinstance(measure, partial) else measure
    if getattr(function, "__module__", None) == "jaxsim.gram":
        return True
    return builtin_name(function) is None and all(is_symmetric_matrix(x) for layers in sets for x in layers.arrays)


def as_sample_numbers(
    sets: list[Layers], function: Any, options: dict[str, Any], mask: Any
) -> tuple[list[Layers], BaseMeasure]:
    """Return layers that hold only the numbers of the samples, and a measure of those.

    The measure picks the rows and the columns of the matrices by the numbers, in whatever order it gets them.
    """
    if mask is not None:
        raise ValueError("A test of two matrices takes no mask. Take the samples out of their rows and columns.")
    k, l = as_kernels(center=False, x=sets[0].arrays[0], y=sets[1].arrays[0])
    numbers = np.arange(len(k), dtype=np.float32)[:, None]
    measure = partial(_of_numbers, function)
    measure.__name__ = getattr(function, "__name__", "custom")  # pyright: ignore[reportAttributeAccessIssue]
    resolved = resolve(measure, options | {"matrices": jnp.stack([k, l])})
    return [replace(layers, arrays=(numbers,)) for layers in sets], resolved


def _of_numbers(
    function: Callable[..., Any],
    x: Float[Array, "n 1"],
    y: Float[Array, "n 1"],
    *,
    matrices: Float[Array, "2 n n"],
    **options: Any,
) -> Any:
    def in_order(matrix: Float[Array, "n n"], numbers: Float[Array, "n 1"]) -> Float[Array, "n n"]:
        order = numbers[:, 0].astype(jnp.int32)
        return matrix[order][:, order]

    return function(in_order(matrices[0], x), in_order(matrices[1], y), **options)
