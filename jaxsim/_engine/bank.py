"""Layers of like width as one *bank*, so that one compiled loop serves them all. In the engine, a side is its banks."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from jaxsim._devices import Devices
from jaxsim._engine.layer import Layer
from jaxsim._inputs.pairs import PairArray
from jaxsim._linalg.basics import ceil_div, depends_on, entries_at, entry, loop
from jaxsim._linalg.blocks import Cut
from jaxsim._measures.base import Summary

Members = tuple[int, ...]
"""Some of a side's layers, by their places in the user's order."""

_BRANCHES = 16  # of one `lax.switch`. Each receives the arrays of all, so one wide switch compiles in quadratic time


@dataclass(frozen=True, kw_only=True)
class Bank:
    """Layers padded to one width, each divided by its `scale`. One that is not finite reads as zeros."""

    members: Members
    width: int
    scale: Float[Array, " layers"]
    finite: Bool[Array, " layers"]
    offset: Float[Array, " layers"]
    """The squared norm of the mean that was removed, in units of the scale."""
    handles: Any
    """Arrays with an entry for each layer: the layers themselves, or their numbers."""
    view: Callable[[Any], Any]
    """Turns such an entry into a `Layer`, or into a stand-in: `LayerMoments` with `trace`, `mapped` and `cross`."""
    held: bool = True
    """Whether the handles are the data, so that one operation can take all layers."""
    graded: bool = False
    """Whether the layers have been rotated so that their columns fall in size (see `_linalg/axes.py`)."""

    def layer(self, index: Array) -> Any:
        return self.view(take(self.handles, index))

    def map(self, f: Callable[..., Any], *per_layer: Any, together: bool = True) -> Any:
        """Stack `f(layer, *its entries of per_layer)` for every layer.

        With `together`, layers that are held go through `vmap`. Otherwise they take turns in a loop.
        """

        def of_layer(entries: tuple) -> Any:
            handle, *arguments = entries
            return f(self.view(handle), *arguments)

        if together and self.held and len(self.members) > 1:
            return jax.vmap(of_layer)((self.handles, *per_layer))
        return loop(of_layer, (self.handles, *per_layer))

    def select(self, per_layer: Any) -> Any:
        """Take this bank's entries from arrays that cover its whole side."""
        return jax.tree.map(lambda x: entries_at(x, np.array(self.members)), per_layer)

    def holding(self, stack: Float[Array, "layers samples width"], devices: Devices) -> "Bank":
        """Return the bank with these arrays as its layers."""
        return replace(self, handles=stack, view=lambda x: Layer.of(x, devices), width=stack.shape[2], held=True)

    def read_as(self, change: Callable[[Array, Cut], Array]) -> "Bank":
        """Return the bank with `change(block, its rows)` in place of each block that is read."""

        def view(handle: Any) -> Layer:
            layer = self.view(handle)
            return replace(layer, read=lambda rows, columns: change(layer.read(rows, columns), rows))

        return replace(self, view=view)

    def mapped(self, axes: Float[Array, "layers width new"]) -> "Bank":
        """Return the bank whose layers are multiplied by their `axes` as they are read."""

        def view(handle_and_axes: tuple[Any, Array]) -> Any:
            handle, layer_axes = handle_and_axes
            return self.view(handle).mapped(layer_axes)

        return replace(self, handles=(self.handles, axes), view=view, width=axes.shape[2])


def take(stacked: Any, index: Array) -> Any:
    """Return one entry of each array in a pytree."""
    return jax.tree.map(lambda x: entry(x, index), stacked)


def members_of(banks: Sequence[Bank]) -> list[Members]:
    return [bank.members for bank in banks]


def in_layer_order(per_group: Sequence[Any], groups: Sequence[Sequence[int] | np.ndarray]) -> Any:
    """Join pytrees that have an entry for each member of a group, in the user's order. Their shapes must agree."""
    order = np.argsort(np.concatenate(groups))
    return jax.tree.map(lambda *arrays: entries_at(jnp.concatenate(arrays), order), *per_group)


def map_side(banks: Sequence[Bank], f: Callable[..., Any], *per_layer: Any) -> Any:
    """Apply `Bank.map` to every bank of a side, and join the results in the user's order."""
    return in_layer_order([bank.map(f, *bank.select(per_layer)) for bank in banks], members_of(banks))


def traces_of(banks: Sequence[Bank], devices: Devices) -> Float[Array, " layers"]:
    return devices.sum(map_side(banks, lambda layer: layer.trace()))


def summary_of(banks: Sequence[Bank], traces: Float[Array, " layers"], terms: Any = ()) -> Summary:
    scale, finite = in_layer_order([(bank.scale, bank.finite) for bank in banks], members_of(banks))
    return Summary(scale, finite, traces, terms)


def map_group_pairs(
    f: Callable[[int, int, Int[Array, "pairs 2"], np.ndarray], Array],
    x_groups: Sequence[Members],
    y_groups: Sequence[Members],
    pairs: PairArray,
) -> Float[Array, " pairs"]:
    """Return a value for each pair of layers, from one call for each two groups (usually banks) that meet.

    `f` gets the numbers of the two groups, their pairs as indices into them, and those pairs' places in `pairs`.
    """
    x_group, x_index = _locate(x_groups, pairs[:, 0])
    y_group, y_index = _locate(y_groups, pairs[:, 1])
    values = []
    all_places = []
    for p, q in sorted(set(zip(x_group.tolist(), y_group.tolist(), strict=True))):
        places = np.flatnonzero((x_group == p) & (y_group == q))
        indices = jnp.asarray(np.stack([x_index[places], y_index[places]], axis=1))
        if values:
            # Waiting bounds the memory, and two batched LAPACK calls at once can deadlock JAX 0.10 on few cores.
            indices = depends_on(indices, values[-1])
        values.append(f(p, q, indices, places))
        all_places.append(places)
    return in_layer_order(values, all_places)


def _locate(groups: Sequence[Members], layers: np.ndarray) -> Int[np.ndarray, "2 layers"]:
    """Return the group of each of the layers, and its index within that group."""
    places = np.array([(number, i) for number, group in enumerate(groups) for i in range(len(group))], np.int32)
    return places[np.argsort(np.concatenate(groups))][layers].T


def switch(choices: Sequence[Callable[[], Array]], index: Array) -> Array:
    """Return the result of one of the `choices`, at run time. Many choices go through nested switches."""
    if len(choices) <= _BRANCHES:
        return lax.switch(index, choices)
    size = ceil_div(len(choices), _BRANCHES)

    def among_those_from(start: int) -> Callable[[], Array]:
        return lambda: switch(choices[start : start + size], index - start)

    return lax.switch(index // size, [among_those_from(start) for start in range(0, len(choices), size)])


@dataclass
class CollectiveOrder:
    """Makes each pass over a bank wait for the one before, where their loops hold collectives (see `_devices.py`)."""

    devices: Devices
    earlier: Any
    """Arrays that must be known before the next step starts."""

    def delayed(self, bank: Bank) -> Bank:
        """Return the bank, which cannot be read before the earlier steps are done."""
        if not self.devices.split:
            return bank
        earlier = self.earlier
        return bank.read_as(lambda block, _: depends_on(block, earlier))

    def record(self, result: Any) -> Any:
        """Return `result`, and make all later steps wait for it."""
        self.earlier = self.devices.depends_on(jnp.bool(False), (self.earlier, result))
        return result

    def map(self, bank: Bank, f: Callable[..., Any], *per_layer: Any, together: bool = False) -> Any:
        """Take `Bank.map` as the next step."""
        return self.record(self.delayed(bank).map(f, *per_layer, together=together))

    def sum(self, x: Array) -> Array:
        """Take a sum over the devices as the next step."""
        return self.record(self.devices.sum(self.devices.depends_on(x, self.earlier)))
