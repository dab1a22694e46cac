"""`pool`, which applies the options `mask`, `reduce` and `feature_axis` as a step of their own."""

from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec
from jaxtyping import Array, Float

from jaxsim._inputs.checks import gather_inputs
from jaxsim._inputs.layers import container_like, is_layer_set, layer_sets, one_layer
from jaxsim._inputs.leaves import warn_if_detaching
from jaxsim._inputs.rows import Inputs, Reduce
from jaxsim._placement import row_spec, unsharded
from jaxsim._types import ArrayInput, LayerSet


def pool(
    x_or_layers: ArrayInput | LayerSet,
    *,
    mask: ArrayInput | None = None,
    reduce: Reduce = "flatten",
    feature_axis: int = -1,
    layer_axis: int | None = None,
) -> Any:
    """Reduce the positions of a representation, or of a set of layers, to (samples x features).

    Nothing is centred. Samples that do not count are NaN in the result, so pass their mask on to the measure.

    Args:
        x_or_layers: One representation with the samples first; or a list, tuple or mapping of them; or, with
            `layer_axis`, one array that stacks them.
        mask: The samples or positions that count.
        reduce: What becomes of the position axes. "flatten" makes them features, "mean" averages the positions that
            count, "first" and "last" take one of those, and "tokens" makes each position a sample.
        feature_axis: The axis of the features.
        layer_axis: The axis that holds the layers, where `x_or_layers` is one array that stacks them.

    Returns:
        One array for one representation. A list or tuple comes back as a list or tuple, and a mapping as a flat
        OrderedDict. A stack comes back with its layers on axis 1 if `layer_axis` is that axis, and otherwise first.

    Raises:
        ValueError: If an option has no valid value, or the shapes of the layers and the mask do not suit each other.
            It is also raised for an additive attention mask, and for lengths in place of a mask.

    Warns:
        JaxsimWarning: If a PyTorch tensor requires grad, since no gradient will reach it.
        JaxsimWarning: If positions are reduced in layers with different numbers of axes, since one `feature_axis`
            applies to them all.
        JaxsimWarning: If the layers have come in many batch shapes, for each of which JAX compiles and keeps a program.
        JaxsimWarning: If a few huge rows hold most of a layer's variance. `jaxsim.outliers` finds them.

    >>> tokens = np.arange(12.0).reshape(2, 3, 2)
    >>> pool(tokens, mask=np.array([[1, 1, 0], [1, 1, 1]]), reduce="last")
    Array([[ 2.,  3.],
           [10., 11.]], dtype=float32)
    """
    is_one_array = not is_layer_set(x_or_layers)
    if is_one_array and layer_axis is None:
        layers = one_layer(x_or_layers, "x")
    else:
        layers = layer_sets(layer_axis, layers=x_or_layers)[0]
    warn_if_detaching(x_or_layers, what="pool")
    pooled = _pooled(gather_inputs([layers], mask, reduce, feature_axis, shift=False))

    if not is_one_array:
        return container_like(x_or_layers, layers.names)(pooled)
    if layers.axis == 1:
        return pooled[0].swapaxes(0, 1)
    return pooled[0]


@jax.jit
def _pooled(inputs: Inputs) -> list[Float[Array, "... samples features"]]:
    """Reduce each array of the only side, and fill its masked rows with NaN. A stack gets its layers first."""

    def body(inputs: Inputs) -> list[Array]:
        rows = inputs.reduced(keep_offset=True)
        stacks = [stack.astype(inputs.dtype) for stack in rows.sides[0]]
        if rows.mask is None:
            return stacks
        return [jnp.where(rows.mask[None, :, None], stack, jnp.nan) for stack in stacks]

    if inputs.layout.reduce in ("flatten", "tokens"):
        stacks = body(inputs)
    else:  # On Explicit axes, JAX refuses to pick positions by their indices.
        stacks = unsharded(body, inputs, out_sharding=PartitionSpec(None, *row_spec(inputs)))
    if inputs.axes[0] is None:
        return [stack[0] for stack in stacks]
    return stacks
