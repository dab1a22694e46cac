"""Checks a batch against what its stream holds, on the host."""

from dataclasses import replace
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from jaxsim._engine import unsharded
from jaxsim._inputs.arrays import AnyArray, is_traced
from jaxsim._inputs.checks import checked_inputs
from jaxsim._inputs.empty import never_empty
from jaxsim._inputs.layers import Layers, layer_sets
from jaxsim._inputs.offsets import without_offsets
from jaxsim._inputs.rows import Inputs
from jaxsim._inputs.weights import with_weights, without_zero_weights
from jaxsim._streaming.state import Spec


class Batch(NamedTuple):
    """Rows that will be pooled with those of other batches, so that their offsets and the size of their weights matter.

    Attributes:
        inputs: The checked arrays. Their mask also leaves out the rows of weight 0.
        offsets: For each side, the row that was subtracted from its layers when they were narrowed to float32 on the
            host, as the sum of two float32. It is zero for a layer that was not narrowed.
    """

    inputs: Inputs
    offsets: list[Float[AnyArray, "2 columns"]]

    @staticmethod
    def of(inputs: Inputs) -> "Batch":
        """Narrow the result of `batch_inputs`."""
        inputs, offsets_by_array = without_offsets(inputs)
        return Batch(inputs, _joined_offsets(offsets_by_array, inputs.widths))


def batch_inputs(sets: list[Layers], mask: Any, sample_weight: Any, reduce: str, feature_axis: int) -> Inputs:
    """Check the layers, the mask and the weights of a `Batch` against each other. The sets may have no rows."""
    sets, mask, sample_weight = never_empty(sets, mask, sample_weight, feature_axis)
    inputs = checked_inputs(sets, mask, reduce, feature_axis)
    inputs = with_weights(inputs, sample_weight, keep_size=True)
    if inputs.weights is None:
        return inputs
    return replace(inputs, mask=unsharded(without_zero_weights, inputs.mask, inputs.weights))


def _joined_offsets(
    offsets_by_array: list[list[AnyArray | None]], widths: tuple[tuple[int, ...], ...]
) -> list[Float[AnyArray, "2 columns"]]:
    """Join the offsets of each side's arrays into one array, with zeros for the arrays that have none."""
    xp = jnp if is_traced(offsets_by_array) else np
    joined = []
    for side_offsets, layer_widths in zip(offsets_by_array, widths, strict=True):
        # A side is either one array for each layer, or a single array that holds all its layers.
        array_widths = layer_widths if len(side_offsets) > 1 else (sum(layer_widths),)
        pieces = [
            np.zeros((2, width), np.float32) if offset is None else offset.reshape(2, width)
            for offset, width in zip(side_offsets, array_widths, strict=True)
        ]
        joined.append(xp.concatenate(pieces, axis=1))
    return joined


def checked_batch(spec: Spec, sides: dict[str, Any], mask: Any, sample_weight: Any) -> tuple[list[Layers], Inputs]:
    """Check the user's batch against the stream that `spec` describes, and put its layers in the stream's order.

    `sides` holds the two sets of layers under the names of their arguments. The second set may be None.
    """
    _, second_argument = sides
    has_second_set = sides[second_argument] is not None
    needs_second_set = len(spec.names) == 2
    if has_second_set != needs_second_set:
        made = "with" if needs_second_set else "without"
        raise ValueError(f"The state was made {made} {second_argument}, so every batch must match.")
    if sample_weight is not None and not spec.exact:
        raise ValueError("Debiased CKA cannot weigh its rows, so sample_weight needs estimator='exact'.")

    sets = layer_sets(spec.layer_axis, allow_empty=True, **sides)
    sets = [
        _in_state_order(layers, names, allow_others=spec.pairs is not None)
        for layers, names in zip(sets, spec.names, strict=True)
    ]
    inputs = batch_inputs(sets, mask, sample_weight, spec.layout.reduce, spec.layout.feature_axis)
    for layers, widths, expected_widths in zip(sets, inputs.widths, spec.widths, strict=True):
        for i, shape in enumerate(layers.shapes):
            if widths[i] != expected_widths[i]:
                raise ValueError(
                    f"{layers.describe(i)} has shape {shape}, so {widths[i]} features, but the state was made for "
                    f"{expected_widths[i]}. Only the samples, and positions that are reduced, may vary."
                )
    return sets, inputs


def _in_state_order(layers: Layers, names: tuple[str, ...], allow_others: bool) -> Layers:
    """Return the layers with these `names`, in that order. Any other layer is refused, unless `allow_others` is set."""
    if layers.names == names:
        return layers
    for name in names:
        if name not in layers.names:
            raise ValueError(f"{layers.label.format(name)} is missing. The batch has: {', '.join(layers.names)}.")
    for i, name in enumerate(layers.names):
        if name not in names and not allow_others:
            raise ValueError(f"{layers.describe(i)} is not in the state, which has: {', '.join(names)}.")
    return layers.take([layers.names.index(name) for name in names])
