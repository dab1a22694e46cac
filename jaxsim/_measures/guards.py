"""What a measure's traits mean for its inputs: raw or shifted rows, warnings, and the derivatives it refuses."""

import math
from collections.abc import Callable, Hashable, Iterable
from functools import partial
from typing import Any, TypeVar

import jax
import numpy as np
from jax import lax
from jaxtyping import Array

from jaxsim._inputs.arrays import is_traced, to_numpy
from jaxsim._inputs.checks import checked_inputs, on_narrowed
from jaxsim._inputs.layers import Layers
from jaxsim._inputs.offsets import warn_if_blurred
from jaxsim._inputs.rows import Inputs
from jaxsim._measures.base import Measure
from jaxsim._warn import warn

T = TypeVar("T")


def on_inputs(
    f: Callable[[Inputs], T], measure: Measure, sets: list[Layers], *rows: Any, axis_name: Hashable | None = None
) -> T:
    """`f` of the layers as the measure needs them. `rows` are the mask, `reduce` and `feature_axis`."""
    return on_checked(f, measure, sets, checked_inputs(sets, *rows), axis_name)


def on_checked(
    f: Callable[[Inputs], T],
    measure: Measure,
    sets: list[Layers],
    inputs: Inputs,
    axis_name: Hashable | None = None,
    halves: bool = False,
) -> T:
    """With `halves`, each score of `f` sees half of the samples."""
    if measure.saturating:
        shape = inputs.layout.samples(sets[0].shapes[0])
        samples = math.prod(shape) * (1 if axis_name is None else lax.axis_size(axis_name))
        if inputs.mask is not None and axis_name is None and not is_traced(inputs.mask):
            counts = to_numpy(inputs.mask).reshape(shape[0], -1).sum(axis=1)
            samples = int(np.count_nonzero(counts) if len(shape) == 1 else counts.sum() * samples // inputs.mask.size)
        sides = [[(s.describe(i), inputs.layout.width(own)) for i, own in enumerate(s.shapes)] for s in sets]
        warn_if_saturated(measure, sides, samples // 2 if halves else samples, halves)
    if not measure.centred:
        warn_if_blurred(sets, inputs, measure.name)
    return on_narrowed(f, inputs, measure.centred)


def warn_if_saturated(measure: Measure, sides: list[list[tuple[str, int]]], samples: int, halves: bool = False) -> None:
    """`sides` holds each layer's description and width."""
    layers: Iterable[tuple[str, int]] = (layer for k in measure.saturating for layer in sides[-k])
    wide = list(dict.fromkeys(layer for layer in layers if layer[1] >= samples - 1))
    if wide and samples >= measure.min_rows:
        others = f" (as are {len(wide) - 1} more layers)" * (len(wide) > 1)
        warn(
            f"{wide[0][0]} is {wide[0][1]:,} wide, too wide for {samples:,} samples{others}: at full rank its "
            f"{measure.name} is 1, or nearly, with any data. Use several times as many samples as features, or "
            "fewer features, or ridge_cca or debiased_cka."
            + " A standard error scores halves of the samples, so this one is too small, and may be 0."
            * halves
        )


def differentiable(tree: Any, measure: Measure) -> Any:
    """The same arrays, which raise an error under a derivative that the measure does not have."""
    left = measure.derivatives
    return tree if left > 1 else jax.tree.map(lambda x: _at_most(x, left, (measure.name, left)), tree)


@partial(jax.custom_jvp, nondiff_argnums=(1, 2))
def _at_most(x: Array, left: int, kind: tuple[str, int]) -> Array:
    return x


@_at_most.defjvp
def _at_most_jvp(
    left: int, kind: tuple[str, int], primals: tuple[Array], tangents: tuple[Array]
) -> tuple[Array, Array]:
    if left > 0:
        return _at_most(primals[0], left - 1, kind), tangents[0]
    name, derivatives = kind
    if derivatives:
        raise NotImplementedError(f"{name} has first derivatives only; cka and nbs have second derivatives.")
    raise NotImplementedError(
        f"{name} has no gradient. To log it inside a function that is differentiated, put its inputs through "
        "jax.lax.stop_gradient."
    )
