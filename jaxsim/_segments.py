"""`pool_segments`, which averages the positions that share an id: a word's pieces, a packed document or a region."""

import math
import sys
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import PartitionSpec
from jaxtyping import Array, Bool, Float, Int, Real

from jaxsim._inputs.arrays import as_array, colocate, compute_dtype, is_traced
from jaxsim._inputs.labels import is_integer
from jaxsim._inputs.layers import container_like, is_layer_set, named_arrays
from jaxsim._inputs.rows import Layout, Shape
from jaxsim._inputs.tensors import as_plain_tensor, is_torch_tensor
from jaxsim._limits import allowed_bytes, require_memory
from jaxsim._placement import unsharded
from jaxsim._types import ArrayInput, LayerSet


def pool_segments(
    x_or_layers: ArrayInput | LayerSet, segment_ids: ArrayInput, *, num_segments: int, feature_axis: int = -1
) -> tuple[Any, Any]:
    """Average the positions of each sequence that have the same id, from (batch, positions, width) to one row an id.

    A segment may be a run of tokens that two tokenisers share, as `pretrained.common_segments` finds them; one of the
    documents that are packed into a sequence; or a region of an image. Its positions need not be neighbours.

    It has a gradient, and works under `jit`. PyTorch's tensors are pooled by PyTorch, so they keep their gradients and
    come back as tensors. A huge token would decide its segment's mean, so give those that
    `outliers` finds the id −1.

    Args:
        x_or_layers: One layer with the batch first and at least one axis of positions, or a list, tuple or mapping of
            such layers.
        segment_ids: Integers of shape (batch, positions), with as many axes of positions as the layers have. A
            negative id leaves its position out, whatever the layers hold there.
        num_segments: The number of segments of each sequence in the result. Every id must be below it. Keep it fixed
            from batch to batch, for example at the longest length, so that the result keeps its shape.
        feature_axis: The axis of the features.

    Returns:
        The means, of shape (batch, num_segments, width) and in at least float32, in a container like `pool`'s; and a
        mask of shape (batch, num_segments), which is False for a segment without positions. Such a segment is zero.
        Pass both on to a measure or a loss, with `reduce="tokens"`.

    Raises:
        TypeError: If `segment_ids` does not hold integers.
        ValueError: If the shape of a layer does not fit the ids, or an id is not below `num_segments`. Under `jit`,
            such an id makes its sequence NaN instead.

    >>> tokens = np.arange(8.0).reshape(1, 4, 2)
    >>> pooled, mask = pool_segments(tokens, np.array([[-1, 0, 0, 1]]), num_segments=3)
    >>> pooled.tolist(), mask.tolist()
    ([[[3.0, 4.0], [6.0, 7.0], [0.0, 0.0]]], [[True, True, False]])
    """
    torch = sys.modules.get("torch")
    if torch is not None and torch.compiler.is_compiling():  # PyTorch's compiler cannot trace the checks.
        uncompiled = torch.compiler.disable(pool_segments)
        return uncompiled(x_or_layers, segment_ids, num_segments=num_segments, feature_axis=feature_axis)

    ids = _checked_ids(segment_ids, num_segments)
    layout = Layout("tokens", feature_axis)
    if not is_layer_set(x_or_layers):
        (pooled,), mask = _pooled_layers({"x": x_or_layers}, ids, int(num_segments), layout)
        return pooled, mask
    names, layers = named_arrays(x_or_layers, "x_or_layers")
    by_description = {f"layer {name!r}": x for name, x in zip(names, layers, strict=True)}
    pooled, mask = _pooled_layers(by_description, ids, int(num_segments), layout)
    return container_like(x_or_layers, names)(pooled), mask


def _checked_ids(segment_ids: Any, num_segments: Any) -> Any:
    if not (is_integer(num_segments) and num_segments >= 1):
        raise ValueError(f"num_segments must be a Python integer from 1, but is {num_segments!r}.")
    ids = as_array(segment_ids, "segment_ids")
    if not jnp.issubdtype(ids.dtype, jnp.integer):
        raise TypeError(f"segment_ids must hold integers, but has the dtype {ids.dtype}.")
    if not is_traced(ids) and ids.max() >= num_segments:
        raise ValueError(
            f"segment_ids holds {ids.max()}, so num_segments must be above that, but is {num_segments}. To leave a "
            "position out, give it the id -1."
        )
    return ids


def _pooled_layers(layers: dict[str, Any], ids: Any, num_segments: int, layout: Layout) -> tuple[list[Any], Any]:
    """Check the layers, which stand under their descriptions, and pool them in the framework that they come from."""
    are_tensors = all(map(is_torch_tensor, layers.values())) and not is_traced(ids)
    convert = as_plain_tensor if are_tensors else as_array
    arrays = []
    for description, x in layers.items():
        x = convert(x, description)
        _check_shape(description, tuple(x.shape), ids.shape, layout)
        arrays.append(x)
    entries = len(ids) * num_segments * sum(layout.width(x.shape) for x in arrays)
    limit = allowed_bytes(None, 4 * sum(math.prod(x.shape) for x in arrays))
    require_memory(4 * entries, limit, f"Pooling into {num_segments:,} segments", "Number each sequence's from 0.")
    if are_tensors:
        return _pooled_tensors(arrays, np.asarray(ids), num_segments, layout.feature_axis)
    arrays, ids = colocate((arrays, ids))
    return _pooled_arrays(arrays, ids, num_segments, layout.feature_axis)


def _check_shape(description: str, shape: Shape, ids_shape: Shape, layout: Layout) -> None:
    if len(shape) < 3 or not 0 < abs(layout.feature_axis) < len(shape):
        raise ValueError(
            f"{description} has shape {shape}, but needs an axis of sequences, one or more of positions, and one of "
            f"features at feature_axis={layout.feature_axis}."
        )
    if layout.samples(shape) != ids_shape:
        raise ValueError(
            f"{description} has shape {shape}, so segment_ids must have shape {layout.samples(shape)}, but has "
            f"{ids_shape}. Each model needs the ids of its own tokens."
        )


@partial(jax.jit, static_argnums=(2, 3))
def _pooled_arrays(
    layers: list[Array], ids: Array, num_segments: int, feature_axis: int
) -> tuple[list[Float[Array, "batch segments width"]], Bool[Array, "batch segments"]]:
    def means(x: Real[Array, "*positions width"], ids: Int[Array, " *positions"]) -> Float[Array, "segments width"]:
        rows = x.reshape(ids.size, -1).astype(compute_dtype(x))
        sums = jax.ops.segment_sum(rows, ids.ravel(), num_segments)  # This drops the ids that are out of range.
        divisors = jnp.where(ids.max() < num_segments, jnp.maximum(counts(ids), 1), jnp.nan)
        return sums / divisors[:, None].astype(sums.dtype)

    def counts(ids: Int[Array, " *positions"]) -> Int[Array, " segments"]:
        return jax.ops.segment_sum(jnp.ones(ids.size, jnp.int32), ids.ravel(), num_segments)

    def body(layers: list[Array], ids: Array) -> tuple[list[Array], Array]:
        ids = ids.astype(jnp.int32)
        pooled = [jax.vmap(means)(jnp.moveaxis(x, feature_axis, -1), ids) for x in layers]
        # A sequence with too high an id counts in full, so that no mask hides its NaN.
        is_invalid = ids.reshape(len(ids), -1).max(axis=1, keepdims=True) >= num_segments
        return pooled, (jax.vmap(counts)(ids) > 0) | is_invalid

    batch_axes = jax.typeof(layers[0]).sharding.spec[0]
    return unsharded(body, layers, ids, out_sharding=PartitionSpec(batch_axes))


def _pooled_tensors(layers: list[Any], ids: np.ndarray, num_segments: int, feature_axis: int) -> tuple[list[Any], Any]:
    import torch

    # The positions that are left out go to one more segment, which is then cut off.
    batch = len(ids)
    ids = ids.reshape(batch, -1).astype(np.int64)
    first_rows = (num_segments + 1) * np.arange(batch)[:, None]
    targets = (first_rows + np.where(ids < 0, num_segments, ids)).ravel()
    counts = np.bincount(targets, minlength=batch * (num_segments + 1)).reshape(batch, -1)[:, :-1]

    pooled = []
    for x in layers:
        rows = x.movedim(feature_axis, -1).flatten(end_dim=-2).to(torch.promote_types(x.dtype, torch.float32))
        sums = rows.new_zeros(batch * (num_segments + 1), rows.shape[1])
        sums = sums.index_add(0, torch.as_tensor(targets, device=x.device), rows)
        divisors = torch.as_tensor(np.maximum(counts, 1), device=x.device)
        pooled.append(sums.unflatten(0, (batch, -1))[:, :-1] / divisors[:, :, None])
    return pooled, torch.as_tensor(counts > 0, device=layers[0].device)
