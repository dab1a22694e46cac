"""One batch as a state of its own."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxsim._devices import Devices
from jaxsim._engine import Task, all_pairs, as_matrix, local_rows, on_devices, pair_sums
from jaxsim._inputs.rows import Inputs
from jaxsim._linalg.basics import divide, fold, matmul
from jaxsim._linalg.blocks import Blocks
from jaxsim._linalg.centring import center
from jaxsim._measures.cka import DebiasedCKA
from jaxsim._streaming.state import FORMAT_VERSION, SideState, Spec, State, add_pairs, merged


def updated(state: State, inputs: Inputs, offsets: list[Float[Array, "2 columns"]]) -> State:
    """`offsets` is what was subtracted from the inputs on the host."""
    spec, dtype = state.spec, state.sides[0].scale.dtype

    def body(inputs: Inputs, devices: Devices, offsets: list[Array]) -> State:
        return _exact(spec, dtype, inputs, devices, offsets) if spec.exact else _minibatch(spec, dtype, inputs, devices)

    return merged(state, on_devices(body, inputs, None, offsets))


def _state(spec: Spec, counted: Array, skipped: Any, sides: list[SideState], cross: list[Array]) -> State:
    counts = jnp.pad(jnp.array([[counted], [skipped]]).astype(jnp.uint32), ((0, 0), (1, 0)))
    return State(spec, jnp.int32(FORMAT_VERSION), counts, tuple(sides), tuple(map(_pair, cross)))


def _pair(x: Array) -> Float[Array, "2 ..."]:
    return jnp.stack([x, jnp.zeros_like(x)])


def _exact(spec: Spec, dtype: Any, inputs: Inputs, devices: Devices, offsets: list[Array]) -> State:
    rows = inputs.rows(keep_offset=True)
    counted = rows.counted(devices)
    blocks = Blocks.of(counted.samples, 8192)

    def product(x: Array, y: Array) -> Array:
        return devices.sum(fold(lambda i: matmul(blocks.take(x, i).T, blocks.cut(y, i)), blocks.count))

    sides, layers = [], []
    for parts, offset in zip(rows.sides, offsets, strict=True):
        found = [jax.vmap(lambda x: center(x, counted))(part.astype(dtype)) for part in parts]
        layers.append([x for stack, *_ in found for x in stack])
        origin = jnp.concatenate([jnp.where(finite[:, None], origin, 0).ravel() for _, origin, _, _, finite in found])
        rest = jnp.concatenate([(mean * scale[:, None]).ravel() for _, _, mean, scale, _ in found])
        scale, finite = (jnp.concatenate([each[i] for each in found]) for i in (3, 4))
        mean = jnp.where(counted.count > 0, add_pairs(add_pairs(offset.astype(dtype), origin), rest), 0)
        sides.append(SideState(scale, finite, mean, tuple(_pair(product(x, x)) for x in layers[-1])))
    partners = jnp.concatenate(layers[-1], axis=1)
    cross = [product(layers[0][i], partners[:, spec.first_column(i) :]) for i in spec.strips]
    return _state(spec, counted.count, 0, sides, cross)


def _minibatch(spec: Spec, dtype: Any, inputs: Inputs, devices: Devices) -> State:
    """The unbiased HSIC of a batch is its core / (n (n − 3)), and it is weighted by n."""
    rows, devices = local_rows(inputs, devices)
    sums, sizes = pair_sums(rows, DebiasedCKA(), devices, Task()), rows.sizes
    weight = divide(1, (sums.samples - 3).astype(dtype))
    sides = []
    for size, summary, layers in zip(sizes, (sums.x, sums.y), all_pairs(sizes, True).T, strict=False):
        own = summary.take(np.unique(layers, return_index=True)[1])
        squares = tuple(_pair(x.reshape(1, 1)) for x in (own.own * weight).astype(dtype))
        sides.append(
            SideState(
                jnp.where(weight > 0, own.scale, 0).astype(dtype), own.finite, jnp.zeros((2, size), dtype), squares
            )
        )
    cores = (as_matrix(sums.core, sizes) * weight).astype(dtype)
    used = jnp.where(weight > 0, sums.samples, 0)
    state = _state(
        spec, used, sums.samples - used, sides, [cores[i : i + 1, spec.first_column(i) :] for i in spec.strips]
    )
    return jax.tree.map(devices.agree, state)
