"""One of many batches, whose moments will be merged with those of the others."""

from collections.abc import Hashable
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Float

from jaxsim._devices import Devices
from jaxsim._inputs.arrays import AnyArray
from jaxsim._inputs.offsets import without_offsets
from jaxsim._inputs.rows import Inputs
from jaxsim._inputs.tokens import Tokens
from jaxsim._inputs.weights import are_valid
from jaxsim._linalg.basics import add_compensated, safe_divide
from jaxsim._measures.base import MomentMeasure
from jaxsim._moments.moments import Contents, Moments, Totals, passes_for
from jaxsim._placement import replicated, unsharded, without_constant_folding


class Batch(NamedTuple):
    """Rows that will be pooled with those of other batches, so that their offsets and the size of their weights matter.

    Attributes:
        inputs: The checked arrays. Their mask also leaves out the rows of weight 0.
        offsets: For each layer by its number, the row that was subtracted when it was narrowed to float32 on the host,
            as the sum of two float32; or None for a layer that was not narrowed.
    """

    inputs: Inputs
    offsets: list[Float[AnyArray, "2 features"] | None]

    @staticmethod
    def of(inputs: Inputs) -> "Batch":
        """Narrow checked inputs, whose weights have kept their size."""
        inputs, offsets_by_array = without_offsets(inputs)
        offsets = []
        for side_offsets, widths in zip(offsets_by_array, inputs.widths, strict=True):
            # A side is either one array for each layer, or a single array that holds all its layers.
            layers_in_an_array = len(widths) // len(side_offsets)
            for offset in side_offsets:
                if offset is None:
                    offsets.extend([None] * layers_in_an_array)
                else:
                    offsets.extend(offset.reshape(2, layers_in_an_array, -1).swapaxes(0, 1))
        return Batch(inputs, offsets)


@partial(jax.jit, static_argnums=(2, 3, 4))
def batch_moments(
    batch: Batch, contents: Contents, measure: MomentMeasure | None, dtype: np.dtype, axis_name: Hashable | None
) -> Moments:
    """Return the moments of a batch, whole on every device. They have a derivative for its rows and their weights.

    If the weights are negative or not finite, or float32 cannot hold their sum, then no layer counts as finite.

    Args:
        batch: This device's rows.
        contents: The products to form.
        measure: The measure that will read them, or None if that is not known yet.
        dtype: The dtype of the moments.
        axis_name: The user's mapped axis, if each device holds only some of the rows.
    """

    def body(batch: Batch) -> Moments:
        devices = Devices.named(axis_name)
        tokens = Tokens.of(without_constant_folding(batch.inputs), devices, keep_offset=True)
        if tokens.dtype.itemsize < dtype.itemsize:
            tokens = replace(tokens, sides=jax.tree.map(lambda x: x.astype(dtype), tokens.sides))

        weights = batch.inputs.weights
        is_valid = jnp.bool(True)
        weight = tokens.count
        if weights is not None:
            weight = devices.sum(jnp.sum(tokens.for_each_row(weights.astype(tokens.dtype)), where=tokens.keep))
            is_valid = are_valid(weights, devices) & (weight.astype(jnp.float32) < jnp.inf)
            weight = jnp.where(is_valid, weight, 0)
            tokens = tokens.weighted(jnp.where(is_valid, weights, 0))

        moments = Moments.of(tokens, contents, passes_for(tokens, measure))
        frames = []
        for frame, offset in zip(moments.totals.frames, batch.offsets, strict=True):
            mean = frame.mean if offset is None else add_compensated(frame.mean, *offset.astype(tokens.dtype))
            frames.append(frame._replace(mean=mean))
        # The products were formed with weights of mean 1, so their unit is the mean weight.
        totals = Totals(tokens.count, weight, weight_unit=safe_divide(weight, tokens.count), frames=tuple(frames))
        moments = replace(moments, totals=totals)
        return replicated(_narrowed(moments.finite_only_if(is_valid), dtype))

    return unsharded(body, batch)


def _narrowed(moments: Moments, dtype: np.dtype) -> Moments:
    """Cast the moments to a `dtype` that may be narrower than their own. The two parts of a mean keep its digits."""
    if moments.totals.rows.dtype == dtype:
        return moments
    frames = []
    for frame in moments.totals.frames:
        high = lax.reduce_precision(frame.mean[0], exponent_bits=8, mantissa_bits=23)
        frames.append(frame._replace(mean=jnp.stack([high, (frame.mean[0] - high) + frame.mean[1]])))
    moments = replace(moments, totals=moments.totals._replace(frames=tuple(frames)))
    return jax.tree.map(lambda x: x if x.dtype == bool else x.astype(dtype), moments)
