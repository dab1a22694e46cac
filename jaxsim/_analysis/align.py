"""The best rotation of one layer onto another."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxsim._devices import Devices
from jaxsim._hardware import Hardware
from jaxsim._inputs.checks import checked_inputs, narrowed
from jaxsim._inputs.huge_rows import warn_if_outliers_dominate
from jaxsim._inputs.layers import one_layer
from jaxsim._inputs.rows import Inputs, Reduce
from jaxsim._limits import allowed_bytes, naming_the_memory_limit, require_memory
from jaxsim._linalg.axes import graded_axes
from jaxsim._linalg.basics import matmul, sum_squares
from jaxsim._linalg.polar import orthonormal_polar
from jaxsim._placement import on_devices
from jaxsim._types import ArrayInput

# The working memory is taken to be this many d x d matrices, with d the larger of the two widths.
_WORKING_MATRICES = 8


def align(
    x: ArrayInput, y: ArrayInput, *, mask: ArrayInput | None = None, reduce: Reduce = "flatten", feature_axis: int = -1
) -> Float[Array, "dy dx"]:
    """Find the rotation Q that best turns `y` onto `x`: for the centred layers, it maximises tr(XᵀYQ).

    Q holds neither the means nor the scale. To predict one layer from another, use `fit_map`, which has both.
    Where XᵀY lacks full rank, Q is one of many. The cost is n·d² + d³.

    Args:
        x: A representation, with the samples first.
        y: Another of the same samples. Its width may differ.
        mask: The samples or positions that count.
        reduce: What becomes of the position axes: "flatten", "mean", "first", "last" or "tokens".
        feature_axis: The axis of the features.

    Returns:
        The matrix Q, with a row for each feature of `y` and a column for each feature of `x`. It is orthonormal along
        its shorter side. All of it is NaN for a constant layer, an unmasked value that is not finite, or fewer than 2
        samples.

    Raises:
        ValueError: If the layers or the mask do not agree in their samples, an option is invalid, or a layer is so
            wide that its d x d matrices would not fit in memory.

    Warns:
        JaxsimWarning: If a few huge rows hold most of a layer's variance. `jaxsim.outliers` finds them.

    >>> x = np.random.default_rng(0).normal(size=(200, 8))
    >>> y = 3 * x[:, ::-1] + 5
    >>> turned = (y - y.mean(axis=0, keepdims=True)) @ np.asarray(align(x, y))
    >>> np.allclose(turned, 3 * (x - x.mean(axis=0, keepdims=True)), atol=1e-4)
    True
    """
    sets = [one_layer(x, "x"), one_layer(y, "y")]
    inputs = checked_inputs(sets, mask, reduce, feature_axis)
    require_memory_for_a_map(inputs, "align")
    warn_if_outliers_dominate(sets, inputs)
    return _alignment(narrowed(inputs, remove_offsets=True))


def require_memory_for_a_map(inputs: Inputs, function: str, is_rotation: bool = True) -> None:
    """Refuse a pair of layers whose map would not fit. A rotation needs some square matrices of the larger width."""
    x_width, y_width = (inputs.layout.width(side[0].shape) for side in inputs.sides)
    entries = _WORKING_MATRICES * max(x_width, y_width) ** 2 if is_rotation else x_width * y_width
    require_memory(
        entries * inputs.dtype.itemsize,
        allowed_bytes(None),
        f"{function} of {x_width:,} and {y_width:,} features",
        "Pool or project the layers first.",
    )


@naming_the_memory_limit
@jax.jit
def _alignment(inputs: Inputs) -> Float[Array, "dy dx"]:
    def body(inputs: Inputs, devices: Devices) -> Array:
        x, y = inputs.reduced(keep_offset=devices.split).unit_pair(devices)
        rotation = best_rotation(x, y, devices, inputs.hardware)
        # A layer that is constant or not finite has become zero.
        is_defined = devices.sum(sum_squares(x)) * devices.sum(sum_squares(y)) > 0
        return jnp.where(is_defined, rotation, jnp.nan)

    return on_devices(body, inputs, None)


def best_rotation(
    x: Float[Array, "n dx"], y: Float[Array, "n dy"], devices: Devices, hardware: Hardware
) -> Float[Array, "dy dx"]:
    """Return the polar factor of YᵀX. It is found for the layers on their graded axes, and then turned back."""
    x_axes = graded_axes(devices.sum(matmul(x.T, x)), hardware)
    y_axes = graded_axes(devices.sum(matmul(y.T, y)), hardware)
    graded_cross = devices.sum(matmul(matmul(y, y_axes).T, matmul(x, x_axes)))
    return matmul(matmul(y_axes, orthonormal_polar(graded_cross)), x_axes.T)
