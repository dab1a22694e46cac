"""The collectives that let one program serve one device or many.

XLA for CPUs lets a collective overtake those inside a loop, and JAX 0.10 then mixes up their buffers. So a loop that
holds collectives must wait for all collectives before it, and all collectives after it must wait for the loop.
`Devices.depends_on` imposes that order.
"""

from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool

from jaxsim._linalg.basics import depends_on

T = TypeVar("T")


@dataclass(frozen=True)
class Devices:
    """The devices that share a job. Where the rows are not split, the collectives over rows return their input.

    Attributes:
        axis: The name of the mapped axis over the devices, or None for a single device.
        split: Whether each device holds only some of the rows.
    """

    axis: Hashable | None = None
    split: bool = False

    @staticmethod
    def named(axis_name: Hashable | None) -> "Devices":
        """Return the devices of a user's `axis_name`, over which `shard_map` or `pmap` has split the rows."""
        return Devices(axis_name, split=axis_name is not None)

    @property
    def size(self) -> int:
        """The number of devices."""
        return 1 if self.axis is None else lax.axis_size(self.axis)

    @property
    def shards(self) -> int:
        """The number of parts into which the rows are split."""
        return self.size if self.split else 1

    @property
    def index(self) -> Array:
        """The position of this device along the axis."""
        return jnp.int32(0) if self.axis is None else lax.axis_index(self.axis)

    def sum(self, x: T) -> T:
        """Turn sums over this device's rows, in an array or a pytree, into the sums over all rows."""
        return lax.psum(x, self.axis) if self.split else x

    def max(self, x: Array) -> Array:
        """Turn a maximum over this device's rows into the maximum over all rows."""
        return lax.pmax(x, self.axis) if self.split else x

    def first(self, x: Array, present: Bool[Array, ""]) -> Array:
        """Return the `x` of the first device on which `present` is true."""
        if not self.split:
            return x
        owner = lax.pmin(jnp.where(present, self.index, self.size), self.axis)
        return self.broadcast(x, owner)

    def broadcast(self, x: Array, owner: Array | int) -> Array:
        """Return the `x` of the device whose index is `owner`."""
        if not self.split:
            return x
        return self.sum(jnp.where(self.index == owner, x, 0))

    def gather(self, x: Array, axis: int = 0) -> Array:
        """Concatenate the rows of all devices along `axis`."""
        return lax.all_gather(x, self.axis, axis=axis, tiled=True) if self.split else x

    def mark_replicated(self, tree: Any) -> Any:
        """Mark values that every device computed as replicated, so that their gradients count once."""
        if self.axis is None:
            return tree
        is_first_device = depends_on(self.index, tree) == 0

        def from_first_device(x: Array) -> Array:
            return lax.psum(jnp.where(is_first_device, x, 0), self.axis).astype(x.dtype)

        return jax.tree.map(from_first_device, tree)

    def depends_on(self, x: Array, earlier: Any) -> Array:
        """Return `x` such that a collective that uses it waits for all arrays in `earlier`."""
        return depends_on(x, earlier) if self.split else x
