"""A batch, checked against what its stream holds."""

from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxsim._inputs.arrays import AnyArray, is_traced
from jaxsim._inputs.checks import checked_inputs
from jaxsim._inputs.layers import Layers, layer_sets
from jaxsim._inputs.offsets import without_offsets
from jaxsim._inputs.ragged import padded
from jaxsim._inputs.rows import Inputs
from jaxsim._streaming.state import Spec


def checked_batch(spec: Spec, a: Any, b: Any, mask: Any) -> tuple[Inputs, list[AnyArray]]:
    """The checked and padded inputs, and for each side the offsets that they lost, as two float32 each."""
    if (b is None) != (len(spec.names) == 1):
        raise ValueError(f"The state was made {'with' if b is None else 'without'} b, so every batch must match.")
    sides = zip(layer_sets(spec.layer_axis, a=a, b=b), spec.names, strict=True)
    sets = [_as_in_state(layers, names, allow_others=spec.pairs is not None) for layers, names in sides]
    inputs = checked_inputs(sets, mask, spec.layout.reduce, spec.layout.feature_axis)
    for layers, widths in zip(sets, spec.widths, strict=True):
        for i, (shape, width) in enumerate(zip(layers.shapes, widths, strict=True)):
            if spec.layout.width(shape) != width:
                raise ValueError(
                    f"{layers.describe(i)} has shape {shape}, so {spec.layout.width(shape)} features, but the "
                    f"state was made for {width}. Only the samples, and positions that are reduced, may vary."
                )
    inputs, removed = without_offsets(inputs)
    xp, offsets = jnp if is_traced(removed) else np, []
    for found, widths in zip(removed, spec.widths, strict=True):
        sizes = widths if len(found) > 1 else (sum(widths),)
        halves = [
            np.zeros((2, n), np.float32) if x is None else x.reshape(2, n) for x, n in zip(found, sizes, strict=True)
        ]
        offsets.append(xp.concatenate(halves, axis=1) if spec.exact else np.zeros(0, np.float32))
    return padded(inputs), offsets


def _as_in_state(layers: Layers, names: tuple[str, ...], allow_others: bool) -> Layers:
    if layers.names == names:
        return layers
    for name in names:
        if name not in layers.names:
            raise ValueError(f"{layers.label.format(name)} is missing. The batch has: {', '.join(layers.names)}.")
    for i, name in enumerate(layers.names):
        if name not in names and not allow_others:
            raise ValueError(f"{layers.describe(i)} is not in the state, which has: {', '.join(names)}.")
    return layers.take([layers.names.index(name) for name in names])
