"""Layers padded to one width, so that one compiled loop serves them all. Zero columns change no measure."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int, Real

from jaxsim._devices import Devices
from jaxsim._engine.layer import Blocks, Cut, Layer, whole
from jaxsim._engine.plan import Plan, chunk_width
from jaxsim._linalg.basics import divide, fold, loop

Part = Real[Array, "layers samples features"]


@dataclass(frozen=True)
class Counted:
    """Which of this device's rows count."""

    keep: Bool[Array, " samples"] | None
    samples: int
    devices: Devices

    @property
    def mask(self) -> Bool[Array, " samples"]:
        return jnp.ones(self.samples, bool) if self.keep is None else self.keep

    @property
    def count(self) -> Int[Array, ""]:
        if self.keep is None:
            return jnp.int32(self.samples * self.devices.shards)
        return self.devices.sum(self.keep.sum(dtype=jnp.int32))

    def zero_others(self, x: Float[Array, "rows features"], rows: Cut = whole) -> Float[Array, "rows features"]:
        return x if self.keep is None else jnp.where(rows(self.keep, 0)[:, None], x, 0)


@dataclass(frozen=True)
class Bank:
    """Centred layers, each divided by its `scale`. A layer that is constant or not finite reads as zeros."""

    scale: Float[Array, " layers"]
    finite: Bool[Array, " layers"]
    offset: Float[Array, " layers"]
    """The squared norm of the mean that was removed, in units of the scale."""
    width: int
    rows: Blocks
    counted: Counted
    stack: Float[Array, "layers samples width"] | None = None
    """The layers, where they are held in memory."""
    lazy: Callable[[Array], Layer] | None = None
    """Otherwise, a view that centres blocks of the user's arrays as they are read."""

    @property
    def size(self) -> int:
        return len(self.scale)

    def layer(self, index: Array) -> Layer:
        if self.lazy is not None:
            return self.lazy(index)
        assert self.stack is not None
        return self._view(lax.dynamic_index_in_dim(self.stack, index, keepdims=False))

    def each(self, f: Callable[..., Any], *per_layer: Any) -> Any:
        """`f(layer, *its entries of per_layer)` for every layer: batched if they are held, else in turn."""
        if self.stack is None or self.size == 1:
            return self.in_turn(f, *per_layer)
        return jax.vmap(lambda x, *rest: f(self._view(x), *rest))(self.stack, *per_layer)

    def in_turn(self, f: Callable[..., Any], *per_layer: Any) -> Any:
        """`each`, with the working memory of one layer."""
        if self.stack is None:
            return loop(lambda x: f(self.layer(x[0]), *x[1:]), (jnp.arange(self.size), *per_layer))
        return loop(lambda x: f(self._view(x[0]), *x[1:]), (self.stack, *per_layer))

    def holding(self, stack: Float[Array, "layers samples width"]) -> "Bank":
        return replace(self, stack=stack, lazy=None, width=stack.shape[2])

    def mapped(self, axes: Float[Array, "layers width width"], keep: bool) -> "Bank":
        """The layers times their `axes`. Without `keep`, layers that are not held are mapped as they are read."""
        if self.stack is None and not keep:
            return replace(self, lazy=lambda i: self.layer(i).mapped(axes[i]))
        return self.holding(self.each(lambda layer, own: layer.mapped(own).dense(), axes))

    def _view(self, x: Float[Array, "samples width"]) -> Layer:
        columns = Blocks(self.width, self.width)
        return Layer(lambda r, c: c(r(x, 0), 1), self.rows, columns, self.counted.devices)


def pad_to(x: Array, width: int) -> Array:
    return jnp.pad(x, [(0, 0)] * (x.ndim - 1) + [(0, width - x.shape[-1])])


def pick(parts: Sequence[Part], index: Array, f: Callable[[Array], Array]) -> Array:
    """`f` of one layer, chosen at run time, without stacking the parts."""
    if len(parts) == 1:
        return f(lax.dynamic_index_in_dim(parts[0], index, keepdims=False))
    return lax.switch(index, [lambda x=x: f(x[0]) for x in parts])


def center(x: Float[Array, "n d"], counted: Counted) -> tuple[Float[Array, "n d"], Array, Array]:
    """A centred layer divided by its scale, that scale, and whether the layer is finite."""
    x, _, _, scale, finite = moments(x, counted)
    return x, scale, finite


def moments(x: Float[Array, "n d"], counted: Counted) -> tuple[Array, Array, Array, Array, Array]:
    """`center`, with the mean as well: the first counted row, and the rest of it in units of the scale.

    That row is subtracted first, so that an offset costs no digits and a constant layer is exactly zero.
    """
    devices = counted.devices
    origin = _origin(lambda row: x[row], counted)
    x = counted.zero_others(x - origin[None])
    scale, finite = _scale(_largest(x), devices)
    x = jnp.where(finite, x, 0) * divide(1, scale)
    mean = divide(devices.sum(x.sum(axis=0)), counted.count.astype(x.dtype))
    return counted.zero_others(x - mean[None]), origin, mean, scale, finite


def _origin(row: Callable[[Any], Array], counted: Counted) -> Float[Array, " d"]:
    first, present = (0, jnp.bool(True)) if counted.keep is None else (counted.keep.argmax(), counted.keep.any())
    return counted.devices.first(jnp.where(present, lax.stop_gradient(row(first)), 0), present)


def _largest(x: Array) -> Array:
    """Infinity stands for NaN, which some kernels for `max` drop."""
    return jnp.max(jnp.where(jnp.isnan(x), jnp.inf, jnp.abs(lax.stop_gradient(x))))


def _scale(largest: Array, devices: Devices) -> tuple[Array, Array]:
    """A constant: every measure is homogeneous in the scale, so its derivative would cancel."""
    largest = devices.max(largest)
    return jnp.where(jnp.isfinite(largest), largest, 0), jnp.isfinite(largest)


def held_bank(parts: Sequence[Part], counted: Counted, dtype: Any) -> Bank:
    width = max(x.shape[2] for x in parts)
    stack = jnp.concatenate([pad_to(x.astype(dtype), width) for x in parts])
    stack, origins, means, scale, finite = jax.vmap(lambda x: moments(x, counted))(stack)
    offset = jnp.sum((origins * divide(1, scale)[:, None] + means) ** 2, axis=1)
    return Bank(scale, finite, offset, width, Blocks(counted.samples, counted.samples), counted, stack=stack)


def lazy_bank(parts: Sequence[Part], counted: Counted, dtype: Any, plan: Plan) -> Bank:
    """A bank that copies no layer. It passes over them about `plan.block` entries at a time."""
    width, devices = max(x.shape[2] for x in parts), counted.devices
    # Chunks of columns keep the work on a very wide layer in cache.
    columns = Blocks.of(width, chunk_width([x.shape[2] for x in parts], plan.chunk))
    rows = Blocks.of(counted.samples, plan.block // columns.size)

    def raw(index: Array, cut_rows: Cut, cut_columns: Cut, then: Callable[[Array], Array]) -> Array:
        return pick(parts, index, lambda x: then(cut_columns(pad_to(cut_rows(x, 0), width), 1).astype(dtype)))

    def survey(index: Array) -> tuple[Array, ...]:
        origin = _origin(lambda at: raw(index, lambda x, _: x[at][None], whole, lambda x: x[0]), counted)

        def of_chunk(chunk: Array) -> tuple[Array, Array]:
            first = columns.cut(origin, chunk)[None]

            def of_block(i: Array) -> tuple[Array, Array]:
                cut = rows.cutter(i)
                x = raw(index, cut, columns.cutter(chunk), lambda x: counted.zero_others(x - first, cut))
                return rows.fresh(x, i).sum(axis=0), jnp.maximum(x.max(axis=0), -x.min(axis=0))

            return fold(of_block, rows.count, lambda p, q: (p[0] + q[0], jnp.maximum(p[1], q[1])))

        total, largest = map(columns.join, loop(of_chunk, jnp.arange(columns.count)))
        scale, finite = _scale(_largest(largest + 0 * total), devices)  # a sum never drops NaN
        return origin, divide(devices.sum(total), counted.count.astype(dtype)), scale, finite

    origins, means, scales, finite = lax.map(survey, jnp.arange(sum(len(x) for x in parts)))

    def layer(index: Array) -> Layer:
        def read(cut_rows: Cut, cut_columns: Cut) -> Array:
            origin, mean = (cut_columns(x[index], 0)[None] for x in (origins, means))
            unit, valid = divide(1, scales[index]), finite[index]

            def normalise(x: Array) -> Array:
                return counted.zero_others(jnp.where(valid, (x - origin - mean) * unit, 0), cut_rows)

            return raw(index, cut_rows, cut_columns, normalise)

        return Layer(read, rows, columns, devices)

    offset = jnp.sum(((origins + means) * divide(1, scales)[:, None]) ** 2, axis=1)
    return Bank(scales, finite, offset, width, rows, counted, lazy=layer)
