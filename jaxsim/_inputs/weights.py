"""Checks `sample_weight`."""

import math
from dataclasses import replace
from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool

from jaxsim._devices import Devices
from jaxsim._inputs.arrays import AnyArray, as_array, colocate
from jaxsim._inputs.rows import Inputs

# Where weights are not rescaled, the largest must be within this factor of 1, so that float32 holds a sum of many.
_WIDEST_RANGE = 1e30


def with_weights(inputs: Inputs, sample_weight: Any, *, keep_size: bool) -> Inputs:
    """Check `sample_weight`, if there is one, and return the inputs with it.

    Weights on the host are rescaled to suit float32. With `keep_size` they are not, because they count against the
    weights of other batches.
    """
    if sample_weight is None:
        return inputs
    weights = _check_shape(as_array(sample_weight, "sample_weight"), inputs)
    if isinstance(weights, np.ndarray):
        weights = _check_values(weights.astype(np.float64), keep_size)
    inputs, weights = colocate((inputs, weights))
    return replace(inputs, weights=weights)


def _check_shape(weights: AnyArray, inputs: Inputs) -> AnyArray:
    """Return the weights with one entry for each sample or, with reduce="tokens", one for each position."""
    shape = inputs.layout.samples(inputs.layer_shapes[0][0])
    if weights.shape == (math.prod(shape),):
        return weights.reshape(shape)
    if weights.shape in (shape[:1], shape):
        return weights
    message = f"sample_weight has shape {weights.shape}. It must be {shape[:1]}, one entry a sample"
    if len(shape) > 1:
        raise ValueError(f"{message}, or {shape}, one a position.")
    raise ValueError(f"{message}, unless reduce='tokens' makes rows of positions.")


def _check_values(weights: np.ndarray, keep_size: bool) -> np.ndarray:
    """Refuse negative or non-finite weights. Scale the largest to 1, or with `keep_size`, check its magnitude."""
    valid = (weights >= 0) & (weights < np.inf)
    if not valid.all():
        raise ValueError(f"sample_weight must be finite and not negative, but holds {weights[~valid][0]}.")
    largest = weights.max()
    if largest == 0:
        return weights
    if not keep_size:
        return weights / largest
    if not 1 / _WIDEST_RANGE < largest < _WIDEST_RANGE:
        raise ValueError(
            f"The largest sample_weight is {largest:.3g}, which is beyond what float32 can sum. Scale the weights of "
            "all batches by one factor."
        )
    return weights


def are_valid(weights: Array, devices: Devices) -> Bool[Array, ""]:
    """Return whether the weights on all devices are finite and not negative.

    This is the check for weights that are not on the host, where no error can be raised. A score with invalid weights
    is NaN.
    """
    valid = (weights >= 0) & (weights < jnp.inf)
    return devices.sum(jnp.sum(~valid, dtype=jnp.int32)) == 0


def without_zero_weights(mask: AnyArray | None, weights: AnyArray) -> AnyArray:
    """Return a mask of the rows that are unmasked and have a positive weight.

    Either argument may have an entry for each sample, or one for each position.
    """
    if mask is None:
        return weights > 0
    ndim = max(mask.ndim, weights.ndim)
    mask = _append_axes(mask, ndim)
    weights = _append_axes(weights, ndim)
    return mask & (weights > 0)


def _append_axes(x: AnyArray, ndim: int) -> AnyArray:
    """Append axes of length 1 until `x` has `ndim` axes."""
    new_axes = (None,) * (ndim - x.ndim)
    return x[(..., *new_axes)]
