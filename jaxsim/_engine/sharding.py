"""Runs a function of the inputs on every device of the mesh that they live on, if there is one."""

import math
from collections.abc import Callable, Hashable
from dataclasses import replace
from typing import Any

import jax
from jax.sharding import AxisType, PartitionSpec

from jaxsim._devices import Devices
from jaxsim._inputs.rows import Inputs, Rows


def on_devices(f: Callable[..., Any], inputs: Inputs, axis_name: Hashable | None, *shared: Any) -> Any:
    """`f(inputs, devices, *shared)` on each device's samples. Its result must be the same on all devices."""
    if axis_name is not None:
        return f(inputs, Devices(axis_name, split=True), *shared)
    mesh = mesh_of(inputs)
    if mesh is None:
        return f(inputs, Devices(), *shared)
    axes = _sample_axes(inputs, mesh)
    devices = Devices(axes, split=True) if axes else Devices(mesh.axis_names)

    def specs(names: tuple[Hashable, ...]) -> Any:
        sides = tuple(
            tuple(PartitionSpec(*[None] * (axis == 0), names or None) for _ in side)
            for side, axis in zip(inputs.sides, inputs.axes, strict=True)
        )
        own = replace(inputs, sides=sides, mask=None if inputs.mask is None else PartitionSpec(names or None))
        return own, jax.tree.map(lambda _: PartitionSpec(), shared)

    arguments = inputs, shared
    with jax.sharding.use_abstract_mesh(mesh):
        if mesh.explicit_axes:
            arguments = jax.sharding.reshard(arguments, specs(tuple(a for a in axes if a in mesh.explicit_axes)))
        body = lambda own, rest: f(own, devices, *rest)  # noqa: E731
        return jax.shard_map(body, mesh=mesh, in_specs=specs(axes), out_specs=PartitionSpec())(*arguments)


def mesh_of(tree: Any) -> Any:
    """The mesh of the first array that has one, unless the caller already maps over it."""
    for leaf in jax.tree.leaves(tree):
        mesh = jax.typeof(leaf).sharding.mesh
        if not mesh.empty:
            return None if mesh.manual_axes else mesh
    return None


def _sample_axes(inputs: Inputs, mesh: Any) -> tuple[Hashable, ...]:
    """The mesh axes that split the samples. Types show only Explicit ones, so Auto ones join if they divide."""
    named = []
    for side, axis in zip(inputs.sides, inputs.axes, strict=True):
        for x in side:
            entry = jax.typeof(x).sharding.spec[int(axis == 0)]
            named += () if entry is None else entry if isinstance(entry, tuple) else (entry,)
    axes = []
    automatic = [name for name, kind in zip(mesh.axis_names, mesh.axis_types, strict=True) if kind == AxisType.Auto]
    for name in dict.fromkeys(named + automatic):
        if inputs.sequences % math.prod(mesh.shape[a] for a in (*axes, name)) == 0:
            axes.append(name)
    return tuple(axes)


def local_rows(inputs: Inputs, devices: Devices, *, keep_offset: bool = False) -> tuple[Rows, Devices]:
    """This device's rows; or all rows, where every layer's Gram matrix is smaller than its covariance."""
    rows = inputs.rows(keep_offset=keep_offset or devices.split)
    parts = jax.tree.leaves(rows.sides)
    n = parts[0].shape[1] * devices.shards
    if not devices.split or n > max(x.shape[2] for x in parts):
        return rows, devices
    sides = jax.tree.map(lambda x: devices.gather(x, axis=1), rows.sides)
    return rows._replace(sides=sides, keep=None if rows.keep is None else devices.gather(rows.keep)), Devices(
        devices.axis
    )


def unsharded(f: Callable[..., Any], *arguments: Any) -> Any:
    """`f(*arguments)` with the compiler free to place the work, for code that knows nothing of meshes."""
    mesh = mesh_of(arguments)
    if mesh is None or not mesh.explicit_axes:
        return f(*arguments)
    with jax.sharding.use_abstract_mesh(mesh):
        return jax.sharding.auto_axes(f, out_sharding=PartitionSpec())(*arguments)
