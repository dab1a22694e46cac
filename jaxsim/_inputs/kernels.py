"""Checks the arguments of `jaxsim.gram`, whose last two axes are the matrix."""

from typing import Any

import numpy as np

from jaxsim._hardware import hardware_of
from jaxsim._inputs.arrays import AnyArray, as_activations, colocate, compute_dtype, loses_digits
from jaxsim._limits import allowed_bytes, require_memory


def as_features(x: Any, matrices: int) -> AnyArray:
    """Return `x` as (..., samples, features) in the dtype to compute in.

    `matrices` is the number of n x n matrices that the caller needs for each layer. If they would be far too large,
    `x` is refused. If a host array is wider than the dtype, its first row is subtracted before it is narrowed.
    """
    x = as_activations(x, "x")
    if x.ndim == 1:
        x = x[:, None]
    dtype = compute_dtype(x)
    samples, features = x.shape[-2:]
    rows_of_all_layers = x.size // features
    needed_bytes = matrices * rows_of_all_layers * samples * dtype.itemsize
    limit = allowed_bytes(None, x.size * dtype.itemsize, hardware_of([x]).capacity)
    remedy = "Pass the features to jaxsim.cka, jaxsim.nbs or jaxsim.pairwise instead, or use fewer samples."
    require_memory(needed_bytes, limit, f"The Gram matrix of {samples:,} samples", remedy)
    if loses_digits(x):
        x = x - x[..., :1, :].astype(np.float64)
    return x.astype(dtype)


def as_kernels(center: bool, **named: Any) -> list[AnyArray]:
    """Return the arguments as square matrices of one size and dtype, whose leading axes broadcast.

    With `center`, a host array that is wider than that dtype is centred before it is narrowed.
    """
    kernels = colocate([as_activations(k, name) for name, k in named.items()])
    for name, k in zip(named, kernels, strict=True):
        if k.ndim < 2 or k.shape[-1] != k.shape[-2]:
            remedy = "jaxsim.gram.linear makes one from features."
            if k.ndim == 1:
                remedy = "scipy.spatial.distance.squareform makes one from the vector that pdist gives."
            raise ValueError(f"{name} must be a matrix of shape (..., n, n), but has shape {k.shape}. {remedy}")
    shapes = [k.shape for k in kernels]
    same_samples = len({shape[-1] for shape in shapes}) == 1
    if not same_samples or not _leading_axes_broadcast(shapes):
        raise ValueError(f"k and l need the same samples and leading axes that broadcast, but have shapes {shapes}.")
    dtype = compute_dtype(*kernels)
    narrowed = []
    for k in kernels:
        if center and loses_digits(k):
            k = _centre_in_float64(k)
        narrowed.append(k.astype(dtype))
    return narrowed


def _leading_axes_broadcast(shapes: list[tuple[int, ...]]) -> bool:
    """Return whether each axis before the last two, counted from the end, has at most one size other than 1."""
    fewest_axes = min(map(len, shapes))
    for axis in range(-fewest_axes, -2):
        sizes = {shape[axis] for shape in shapes}
        if len(sizes - {1}) > 1:
            return False
    return True


def _centre_in_float64(k: Any) -> np.ndarray:
    """Centre the rows and the columns of `k`. Its first row and column go first, so a constant gives exactly 0."""
    k = k - k[..., :1, :].astype(np.float64)
    k = k - k[..., :1]
    k = k - k.mean(axis=-1, keepdims=True)
    return k - k.mean(axis=-2, keepdims=True)
