"""The best rotation of one layer onto another, and the residual that it leaves."""

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from jaxsim._devices import Devices
from jaxsim._engine.bank import Counted, center
from jaxsim._engine.sharding import on_devices
from jaxsim._inputs.arrays import compute_dtype
from jaxsim._inputs.rows import Inputs, Rows
from jaxsim._linalg.axes import graded_axes, row_space
from jaxsim._linalg.basics import divide, matmul, root, sum_squares
from jaxsim._linalg.polar import orthonormal_polar
from jaxsim._measures.bures import refined_gap


def unit_layers(rows: Rows, devices: Devices) -> list[Float[Array, "samples features"]]:
    """The layers of a single pair, centred and of norm 1; zeros for one that is constant or not finite."""
    layers = [side[0][0] for side in rows.sides]
    counted, dtype = Counted(rows.keep, len(layers[0]), devices), compute_dtype(*layers)
    centred = [center(x.astype(dtype), counted)[0] for x in layers]
    return [x * divide(1, root(devices.sum(sum_squares(x)))) for x in centred]


def _axes(x: Float[Array, "n d"], devices: Devices) -> Float[Array, "d d"]:
    return graded_axes(devices.sum(matmul(x.T, x)))


def exact_gap(rows: Rows, devices: Devices, nbs: Float[Array, " 1"]) -> Float[Array, " 1"]:
    """1 − NBS of a single pair, as a constant."""

    def factors() -> list[Array]:
        return [
            row_space(x)[0] if not devices.split and len(x) <= x.shape[1] else matmul(x, _axes(x, devices))
            for x in unit_layers(lax.stop_gradient(rows), devices)
        ]

    return refined_gap(nbs[0], factors, devices)[None]


@jax.jit
def alignment(inputs: Inputs) -> Float[Array, "dy dx"]:
    def body(inputs: Inputs, devices: Devices) -> Array:
        x, y = unit_layers(inputs.rows(keep_offset=devices.split), devices)
        u, v = _axes(x, devices), _axes(y, devices)
        q = orthonormal_polar(devices.sum(matmul(matmul(y, v).T, matmul(x, u))))
        defined = devices.sum(sum_squares(x)) * devices.sum(sum_squares(y)) > 0
        return jnp.where(defined, matmul(matmul(v, q), u.T), jnp.nan)

    return on_devices(body, inputs, None)
