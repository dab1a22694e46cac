"""Places the work of a call on the devices of the mesh that its arrays live on, if there is one.

There are two ways. `on_devices` splits the samples in a `shard_map`, for code that does its own collectives through
`Devices`. `unsharded` leaves everything to the compiler.
"""

import math
from collections.abc import Callable, Hashable
from dataclasses import replace
from typing import Any

import jax
from jax import lax
from jax.sharding import PartitionSpec

from jaxsim._devices import Devices
from jaxsim._hardware import Hardware
from jaxsim._inputs.arrays import is_traced, is_vmapped
from jaxsim._inputs.rows import Inputs
from jaxsim._measures.adapters import UserCovariance, UserMeasure

Axes = tuple[Hashable, ...]

_WHOLE = PartitionSpec()


def on_devices(
    f: Callable[..., Any], inputs: Inputs, axis_name: Hashable | None, *shared: Any, mapped: bool = False
) -> Any:
    """Run `f(inputs, devices, *shared)` on each device's samples. Its result must be the same on all devices.

    With `axis_name`, the user has split the samples already. With `mapped` the call is under `vmap`, and an Auto mesh
    is taken to shard that axis and not the samples.
    """

    def placed_by_the_compiler(devices: Devices) -> Any:
        return unsharded(lambda inputs, shared: f(replicated(inputs), devices, *shared), inputs, shared)

    if axis_name is not None:
        return placed_by_the_compiler(Devices.named(axis_name))
    mesh = mesh_of(inputs)
    if mesh is None or mesh.manual_axes:
        return placed_by_the_compiler(Devices())
    # Pairs are dealt out over Auto axes only: a `vmap` further out may have taken an Explicit one, unseen from here.
    auto_axes = () if mapped else tuple(name for name in mesh.auto_axes if mesh.shape[name] > 1)
    sample_axes = _sample_axes(inputs, mesh, auto_axes)
    if sample_axes:
        devices = Devices(sample_axes, split=True)
    elif auto_axes:
        devices = Devices(auto_axes)
    else:
        return placed_by_the_compiler(Devices())

    def body(inputs: Inputs, shared: tuple) -> Any:
        return f(inputs, devices, *shared)

    arguments: Any = inputs, shared
    with jax.sharding.use_abstract_mesh(mesh):
        if mesh.explicit_axes:
            explicit_sample_axes = tuple(name for name in sample_axes if name in mesh.explicit_axes)
            arguments = jax.sharding.reshard(arguments, _specs(inputs, shared, explicit_sample_axes))
        in_specs = _specs(inputs, shared, sample_axes)
        return jax.shard_map(body, mesh=mesh, in_specs=in_specs, out_specs=PartitionSpec())(*arguments)


def _specs(inputs: Inputs, shared: tuple, sample_axes: Axes) -> tuple[Inputs, Any]:
    """Return the specs that split the samples over these mesh axes, and leave `shared` whole."""
    samples_first = PartitionSpec(sample_axes or None)
    layers_first = PartitionSpec(None, sample_axes or None)
    sides = tuple(
        (layers_first if layer_axis == 0 else samples_first,) * len(side)
        for side, layer_axis in zip(inputs.sides, inputs.axes, strict=True)
    )
    input_specs = replace(jax.tree.map(lambda _: samples_first, inputs), sides=sides)
    return input_specs, jax.tree.map(lambda _: PartitionSpec(), shared)


def _sample_axes(inputs: Inputs, mesh: Any, auto_axes: Axes) -> Axes:
    """Return the mesh axes that split the samples. Types show only Explicit ones, so Auto ones join if they divide."""
    explicit_axes = []
    for side, layer_axis in zip(inputs.sides, inputs.axes, strict=True):
        for x in side:
            names = jax.typeof(x).sharding.spec[1 if layer_axis == 0 else 0]
            if isinstance(names, tuple):
                explicit_axes += names
            elif names is not None:
                explicit_axes.append(names)
    axes = []
    shards = 1
    for name in dict.fromkeys([*explicit_axes, *auto_axes]):
        if mesh.shape[name] > 1 and inputs.sequences % (shards * mesh.shape[name]) == 0:
            axes.append(name)
            shards *= mesh.shape[name]
    return tuple(axes)


def local_rows(inputs: Inputs, devices: Devices, *, keep_offset: bool = False) -> tuple[Inputs, Devices]:
    """Reduce this device's inputs. Gather all rows instead if there are no more of them than a layer has features.

    The rows of an axis of size 1 count as gathered too, since the planner takes one shard to mean all rows.
    """
    rows = inputs.reduced(keep_offset=keep_offset or devices.split)
    if not devices.split:
        return rows, devices
    widest = max(map(max, rows.widths))
    if devices.size > 1 and rows.samples * devices.shards > widest:
        return rows, devices
    return _gathered(rows, devices), Devices(devices.axis)


def rows_for_users_code(inputs: Inputs, devices: Devices, measure: UserMeasure) -> tuple[Inputs, Devices]:
    """Like `local_rows`, but all that reaches the user's code is typed as equal on all devices.

    Under `shard_map`, a value that differs between devices has another type, with which a loop in that code would fail.
    """
    if isinstance(measure, UserCovariance):
        rows, remaining = local_rows(inputs, devices)
        if remaining.split:
            return rows, remaining
        return _marked_replicated(rows, devices), Devices()
    return all_rows(inputs, devices, keep_offset=True), Devices()


def all_rows(inputs: Inputs, devices: Devices, *, keep_offset: bool) -> Inputs:
    """Reduce this device's inputs, and gather the rows of all. The result is typed as equal on all devices."""
    rows = inputs.reduced(keep_offset=keep_offset or devices.split)
    return _marked_replicated(_gathered(rows, devices), devices)


def _marked_replicated(rows: Inputs, devices: Devices) -> Inputs:
    return devices.mark_replicated(rows) if devices.split else rows


def _gathered(rows: Inputs, devices: Devices) -> Inputs:
    sides = jax.tree.map(lambda x: devices.gather(x, axis=1), rows.sides)
    return replace(rows, sides=sides, mask=jax.tree.map(devices.gather, rows.mask))


def unsharded(f: Callable[..., Any], *arguments: Any, out_sharding: Any = _WHOLE) -> Any:
    """Run `f(*arguments)` with the compiler free to place the work, for code that knows nothing of meshes.

    On Explicit axes the result is sharded as `out_sharding` says, which by default makes it whole on every device.
    """
    mesh = mesh_of(arguments)
    if mesh is None or not mesh.explicit_axes:
        return f(*arguments)
    with jax.sharding.use_abstract_mesh(mesh):
        automatic = jax.sharding.auto_axes(f, axes=mesh.explicit_axes, out_sharding=out_sharding)
        if mesh.manual_axes:
            # The derivative of the caller's `shard_map` cannot save arrays of another mesh type, so none are saved.
            automatic = jax.checkpoint(automatic, prevent_cse=False)
        return automatic(*arguments)


def row_spec(inputs: Inputs) -> PartitionSpec:
    """Return how Explicit mesh axes shard the first layer's rows, so that a result for them need not be gathered."""
    spec = list(jax.typeof(inputs.sides[0][0]).sharding.spec)
    if inputs.axes[0] is not None:
        del spec[inputs.axes[0]]
    if inputs.layout.reduce != "tokens":
        return PartitionSpec(spec[0])
    feature_axes = inputs.layout.feature_axes(len(spec))
    return PartitionSpec(*(names for axis, names in enumerate(spec) if axis not in feature_axes))


def replicated(tree: Any) -> Any:
    """Make the arrays whole on every device, inside `unsharded`. The axis of a `vmap` further out may stay sharded."""
    if device_count(tree) == 1:
        return tree
    return lax.with_sharding_constraint(tree, jax.NamedSharding(mesh_of(tree), PartitionSpec()))


def without_constant_folding(inputs: Inputs) -> Inputs:
    """Hide the layers from XLA's constant folding, which takes minutes over the products of a constant layer.

    A teacher's activations are such a constant where a jitted step closes over them.
    """
    return replace(inputs, sides=jax.tree.map(lax.optimization_barrier, inputs.sides))


def mesh_of(tree: Any) -> Any:
    """Return the abstract mesh of the first array that has one. One with Explicit axes wins, since types enforce it."""
    meshes = [jax.typeof(leaf).sharding.mesh for leaf in jax.tree.leaves(tree)]
    return max((mesh for mesh in meshes if not mesh.empty), key=lambda mesh: bool(mesh.explicit_axes), default=None)


def device_count(tree: Any) -> int:
    """Count the devices over which the arrays may be sharded, beyond those that a `shard_map` has split them among."""
    mesh = mesh_of(tree)
    if mesh is None:
        return 1
    return math.prod(size for name, size in mesh.shape.items() if name not in mesh.manual_axes)


def is_on_one_cpu(tree: Any, hardware: Hardware) -> bool:
    """Return whether the arrays are planned for a CPU and not sharded, so that `reduce_partly` suits them."""
    return not hardware.batches and device_count(tree) == 1


def is_mapped_on_a_mesh(inputs: Inputs) -> bool:
    arrays = *inputs.sides, inputs.mask, inputs.weights  # Plain tuples flatten sooner than `inputs`.
    return is_traced(arrays) and device_count(inputs) > 1 and any(map(is_vmapped, jax.tree.leaves(inputs)))
