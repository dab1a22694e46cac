"""Checks a batch against what its stream holds, on the host."""

from dataclasses import replace
from typing import Any

from jaxsim._inputs.checks import checked_inputs
from jaxsim._inputs.empty import never_empty
from jaxsim._inputs.layers import Layers, layer_sets, list_length
from jaxsim._inputs.rows import Inputs
from jaxsim._inputs.weights import with_weights, without_zero_weights
from jaxsim._placement import unsharded
from jaxsim._streaming.state import Spec


def batch_inputs(sets: list[Layers], mask: Any, sample_weight: Any, reduce: str, feature_axis: int) -> Inputs:
    """Check the layers, the mask and the weights of a `Batch` against each other. The sets may have no rows."""
    sets, mask, sample_weight = never_empty(sets, mask, sample_weight, feature_axis)
    inputs = checked_inputs(sets, mask, reduce, feature_axis)
    inputs = with_weights(inputs, sample_weight, keep_size=True)
    if inputs.weights is None:
        return inputs
    return replace(inputs, mask=unsharded(without_zero_weights, inputs.mask, inputs.weights))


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
    for argument, layers, length in zip(sides, sets, spec.list_lengths, strict=False):
        if length is not None and list_length(layers.names) not in (None, length):
            raise ValueError(
                f"{argument} is a list of {len(layers.names)} layers, but the state was made from a list of {length}, "
                "so other layers may stand in their places. Pass the same list every time, or name them in a dict."
            )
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
