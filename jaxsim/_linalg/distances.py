"""Distances between rows, from their inner products."""

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from jaxsim._devices import Devices
from jaxsim._linalg.basics import eps, matmul

_ROUNDINGS = 16  # of two rows' squared norms, within which they count as equal


def from_products(products: Float[Array, "n m"], x: Float[Array, " n"], y: Float[Array, " m"]) -> Float[Array, "n m"]:
    """Squared distances, given the squared norms of the two sets of rows. Equal rows give exactly 0."""
    norms = x[:, None] + y[None, :]
    distances = norms - 2 * products
    return jnp.where(distances > _ROUNDINGS * eps(x) * norms, distances, 0)


def squared_distances(x: Float[Array, "n d"], devices: Devices) -> Float[Array, "n m"]:
    """From this device's centred rows to all rows, which pass by one shard at a time."""

    def to_shard(owner: Array) -> Array:
        y = devices.broadcast(x, owner)
        return from_products(matmul(x, y.T), jnp.sum(x * x, axis=1), jnp.sum(y * y, axis=1))

    return lax.map(to_shard, jnp.arange(devices.shards)).transpose(1, 0, 2).reshape(len(x), -1)
