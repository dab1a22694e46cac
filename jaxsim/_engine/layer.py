"""One centred layer, read a block at a time."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from jaxsim._devices import Devices
from jaxsim._linalg.basics import fold, loop, matmul, sum_squares, transposed


@dataclass(frozen=True)
class Blocks:
    """Equal blocks that cover a range. The last is moved back to fit, and its overlap does not count."""

    length: int
    size: int

    @staticmethod
    def of(length: int, at_most: int) -> "Blocks":
        return Blocks(length, -(-length // -(-length // max(at_most, 1))))

    @property
    def count(self) -> int:
        return -(-self.length // self.size)

    def start(self, index: Any) -> Array:
        return jnp.minimum(jnp.int32(index) * self.size, self.length - self.size)

    def cut(self, x: Array, index: Any, axis: int = 0) -> Array:
        return x if self.count == 1 else lax.dynamic_slice_in_dim(x, self.start(index), self.size, axis)

    def cutter(self, index: Any) -> "Cut":
        return lambda x, axis: self.cut(x, index, axis)

    def fresh(self, x: Array, index: Any, axis: int = 0) -> Array:
        """A block with zeros where it overlaps the one before."""
        if self.length % self.size == 0:
            return x
        new = self.start(index) + lax.broadcasted_iota(jnp.int32, x.shape, axis) >= index * self.size
        return jnp.where(new, x, jnp.zeros_like(x))

    def take(self, x: Array, index: Any) -> Array:
        return self.fresh(self.cut(x, index), index)

    def join(self, blocks: Float[Array, "count size"]) -> Float[Array, " length"]:
        last = self.count * self.size - self.length
        return jnp.concatenate([blocks[:-1].ravel(), blocks[-1, last:]])


Cut = Callable[[Array, int], Array]
"""Selects entries of an array along the given axis."""


def whole(x: Array, axis: int) -> Array:
    return x


@dataclass(frozen=True)
class Layer:
    """This device's rows of a layer: centred, scaled to entries of order 1, and zero where not counted."""

    read: Callable[[Cut, Cut], Float[Array, "rows columns"]]
    rows: Blocks
    """The blocks in which to pass over the layer."""
    columns: Blocks
    devices: Devices

    def block(self, rows: Blocks, index: Any, columns: Cut = whole) -> Float[Array, "rows columns"]:
        return rows.fresh(self.read(rows.cutter(index), columns), index)

    def window(self, rows: Blocks, index: Any, chunk: Any) -> Float[Array, "rows columns"]:
        block = self.block(rows, index, self.columns.cutter(chunk))
        return self.columns.fresh(block, chunk, axis=1)

    def dense(self) -> Float[Array, "samples features"]:
        return self.read(whole, whole)

    def norms(self) -> Float[Array, " samples"]:
        """The diagonal of the Gram matrix."""

        def of_block(i: Array) -> Array:
            return fold(lambda chunk: jnp.sum(self.window(self.rows, i, chunk) ** 2, axis=1), self.columns.count)

        return self.rows.join(loop(of_block, jnp.arange(self.rows.count)))

    def mapped(self, axes: Float[Array, "d d"]) -> "Layer":
        return replace(self, read=lambda rows, columns: matmul(self.read(rows, whole), columns(axes, 1)))

    def permuted(self, order: Int[Array, " samples"]) -> "Layer":
        def read(rows: Cut, columns: Cut) -> Array:
            return self.read(lambda x, axis: jnp.take(x, rows(order, 0), axis, mode="clip"), columns)

        return replace(self, read=read)

    def cross(self, other: "Layer", rows: Blocks) -> Float[Array, "d e"]:
        """This device's share of XᵀY."""
        return fold(lambda i: matmul(self.block(rows, i).T, other.block(rows, i)), rows.count)

    def covariance(self, axes: Float[Array, "d r"] | None = None) -> Float[Array, "r r"]:
        layer = self if axes is None else self.mapped(axes)
        return self.devices.sum(layer.cross(layer, self._long_rows))

    def square(self) -> Float[Array, ""]:
        """‖XᵀX‖². A large one comes from the strips on and above the diagonal."""
        rows, width = self._long_rows, self.columns.length
        if width < 512:
            return sum_squares(self.covariance())
        height = -(-width // 3)

        def strips(i: Array) -> list[Array]:
            x = transposed(self.block(rows, i))
            return [matmul(x[at : at + height], x[at:].T) for at in range(0, width, height)]

        found = map(self.devices.sum, fold(strips, rows.count))
        return jnp.stack([sum_squares(x) + sum_squares(x[:, height:]) for x in found]).sum()

    def triangle(self) -> Float[Array, "d d"]:
        rows, width = self._long_rows, self.columns.length

        def reduce(*blocks: Array) -> Array:
            tall = jnp.concatenate(blocks)
            return jnp.linalg.qr(jnp.pad(tall, ((0, max(width - len(tall), 0)), (0, 0))), mode="r")

        own = fold(lambda i: reduce(lax.stop_gradient(self.block(rows, i))), rows.count, reduce)
        return fold(lambda owner: self.devices.broadcast(own, owner), self.devices.shards, reduce)

    @property
    def _long_rows(self) -> Blocks:
        """Blocks that are no smaller than the d x d results which are built from them."""
        return Blocks.of(self.rows.length, max(self.rows.size, 3 * self.columns.length))
