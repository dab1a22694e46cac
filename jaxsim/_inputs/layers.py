"""Reads sets of layers, and finds their names and their order."""

import os
import re
from collections import Counter, OrderedDict
from collections.abc import Callable, Iterator, Mapping, MappingView, Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from functools import partial
from itertools import combinations
from typing import Any

import jax
import numpy as np

from jaxsim._inputs.arrays import AnyArray, as_activations, is_mapping
from jaxsim._warn import warn

# "1.10" in a layer's name can be read as the two counters 1 and 10, or as one decimal.
_COUNTER = re.compile(r"(\d+)")
_DECIMAL = re.compile(r"(\d+(?:\.\d+)?)")
_SEVERAL_DIGITS_AFTER_POINT = re.compile(r"(\d+)\.(\d\d+)")


class Guessed(tuple):
    """Layer names whose order is a guess. Results keep this type, so whatever depends on the order can warn."""


def warn_if_guessed(names: Sequence[str]) -> None:
    """Warn if the order of the names is a guess. Code that depends on the order of layers calls this."""
    if isinstance(names, Guessed) and len(names) > 1:
        warn(
            "These layers came with their names sorted, as jit leaves a plain dict and as files store them, so "
            f"their true order is unknown. Using: {', '.join(names)}. To set the order, pass a "
            "collections.OrderedDict or a list, or name a file's layers with layers= or --layers."
        )


@dataclass(frozen=True)
class Layers:
    """A set of named layers.

    Attributes:
        names: The name of each layer, in order.
        arrays: One array for each layer, or a single array that stacks them.
        axis: The axis along which the layers are stacked, or None if each has an array of its own.
        label: How messages refer to a layer. It is a format string, in which `{!r}` takes the layer's name.
        indexes: The description and the index of each layer that came from pandas.
    """

    names: tuple[str, ...]
    arrays: tuple[AnyArray, ...]
    axis: int | None = None
    label: str = ""
    indexes: tuple[tuple[str, Any], ...] = ()

    @property
    def shapes(self) -> tuple[tuple[int, ...], ...]:
        """The shape of each layer, without the axis of a stack."""
        if self.axis is None:
            return tuple(x.shape for x in self.arrays)
        stack_shape = self.arrays[0].shape
        layer_shape = stack_shape[: self.axis] + stack_shape[self.axis + 1 :]
        return (layer_shape,) * len(self.names)

    @property
    def of_argument(self) -> str:
        """The words after a layer's name that say which set it is in, such as " of a". A lone set needs none."""
        return self.label.partition("{!r}")[2]

    def describe(self, index: int) -> str:
        """Return how a message refers to the layer at `index`, such as "layer 'block1' of a"."""
        return self.label.format(self.names[index])

    def take(self, indices: Sequence[int]) -> "Layers":
        """Return the layers at `indices`, in that order."""
        if list(indices) == list(range(len(self.names))):
            return self
        if self.axis is None:
            arrays = tuple(self.arrays[i] for i in indices)
        else:
            arrays = (_take_from_stack(self.arrays[0], indices, self.axis),)
        return replace(self, names=tuple(self.names[i] for i in indices), arrays=arrays)


def _take_from_stack(stack: AnyArray, indices: Sequence[int], axis: int) -> AnyArray:
    leading_axes = (slice(None),) * axis
    index = (*leading_axes, np.asarray(indices))
    if not isinstance(stack, jax.Array):
        return stack[index]
    sharding = jax.typeof(stack).sharding
    if not sharding.spec or sharding.spec[axis] is None:
        return stack[index]
    # The chosen layers may not divide among the devices of that axis, so each device gets them all.
    spec = list(sharding.spec)
    spec[axis] = None
    return stack.at[index].get(out_sharding=sharding.update(spec=jax.P(*spec)))


def list_length(names: Sequence[str]) -> int | None:
    """Return the number of these names if they are the places in a list or a stack, and otherwise None."""
    if tuple(names) == tuple(map(str, range(len(names)))):
        return len(names)
    return None


def one_layer(x: Any, name: str, *, allow_empty: bool = False) -> Layers:
    """Return the argument `x` as a set of one layer, which messages call `name`."""
    array = as_activations(x, name, allow_empty=allow_empty)
    return Layers((name,), (array,), label=name, indexes=indexes_of({name: x}))


def one_or_many(x: Any, name: str, layer_axis: int | None) -> tuple[Layers, bool]:
    """Return an argument that may be one layer or a set, and whether it is a set. Nested lists of numbers are one."""
    if layer_axis is None and not _holds_layers(x):
        return one_layer(x, name), False
    (layers,) = layer_sets(layer_axis, allow_empty=False, **{name: x})
    return layers, True


def _holds_layers(x: Any) -> bool:
    """Return whether `x` is a mapping, or nested lists that hold an array or a mapping."""
    if isinstance(x, list | tuple):
        return any(getattr(entry, "ndim", 0) or _holds_layers(entry) for entry in x)
    return is_mapping(x)


def indexes_of(named: Mapping[str, Any]) -> tuple[tuple[str, Any], ...]:
    """Return the name and the index of each pandas object in `named`."""
    return tuple((name, x.index) for name, x in named.items() if hasattr(x, "iloc"))


def require_one_order(indexes: Sequence[tuple[str, Any]]) -> None:
    """Raise a ValueError if two pandas objects have the same index in different orders.

    `indexes` holds the description and the index of each pandas object among the arguments.
    """
    for (first_name, first_index), (name, index) in combinations(indexes, 2):
        if index.nlevels != first_index.nlevels or index.equals(first_index):
            continue
        if index.isin(first_index).all() and first_index.isin(index).all():
            raise ValueError(
                f"{first_name} and {name} have the same index in different orders, but rows are matched by position. "
                "Give them one order with .loc[index]. If they are in order already, pass .to_numpy()."
            )


def is_layer_set(x: Any) -> bool:
    """Return whether `x` is a container of layers: a list, a tuple or a mapping."""
    return isinstance(x, list | tuple) or is_mapping(x)


def is_flat_list(x: Any) -> bool:
    """Return whether `x` is a list or tuple of numbers or strings, as labels are."""
    return isinstance(x, list | tuple) and all(isinstance(entry, str | int | float | np.generic) for entry in x)


def layer_sets(layer_axis: int | None, *, allow_empty: bool = False, **sets: Any) -> list[Layers]:
    """Convert each keyword argument to `Layers`. Messages call a set by its keyword.

    The first set is required, and any other that is None is left out. `layer_axis` applies to those sets that are
    bare arrays.
    """
    required = next(iter(sets))
    passed = {name: layers for name, layers in sets.items() if layers is not None or name == required}
    if layer_axis is not None and all(map(is_layer_set, passed.values())):
        raise ValueError("layer_axis is for one array that stacks the layers. Leave it out for lists and dicts.")
    return [_layer_set(layers, name, layer_axis, allow_empty) for name, layers in passed.items()]


def _layer_set(layers: Any, argument: str, axis: int | None, allow_empty: bool) -> Layers:
    """Convert the value of one argument, a container of layers or a stack along `axis`, to `Layers`."""
    label = "layer {!r}"
    if argument != "layers":
        label += f" of {argument}"
    if isinstance(layers, str | os.PathLike | Iterator | MappingView):
        remedy = "jaxsim.io.load reads a file" if isinstance(layers, str | os.PathLike) else "Wrap it in list()"
        raise TypeError(
            f"{argument} must be a list, tuple or mapping of layers, but is a {type(layers).__name__}. {remedy}."
        )

    if is_layer_set(layers):
        names, entries = named_arrays(layers, argument)
        by_description = dict(zip(map(label.format, names), entries, strict=True))
        arrays = tuple(as_activations(x, name, allow_empty=allow_empty) for name, x in by_description.items())
        return Layers(names, arrays, label=label, indexes=indexes_of(by_description))

    stack = as_activations(layers, argument, allow_empty=allow_empty)
    if axis is None:
        raise TypeError(
            f"{argument} must be a list, tuple or mapping of layers, but is one array of shape "
            f"{stack.shape}. Pass [x] if it is one layer, or layer_axis=0 if it is a stack of layers."
        )
    if not isinstance(axis, int) or stack.ndim < 2 or not -stack.ndim <= axis < stack.ndim:
        raise ValueError(f"layer_axis={axis!r} is not a layer axis of {argument}, of shape {stack.shape}.")
    names = tuple(map(str, range(stack.shape[axis])))
    return Layers(names, (stack,), axis=axis % stack.ndim, label=label)


def named_arrays(layers: Any, argument: str) -> tuple[tuple[str, ...], tuple[Any, ...]]:
    """Flatten nested lists and mappings, and return the names and the entries in layer order.

    A nested entry is named by its path, such as "encoder/0". The names are `Guessed` if any part of their order is.
    """
    names = []
    arrays = []
    any_guessed = False
    for name, array, guessed in _walk(layers, prefix="", guessed=False):
        names.append(name)
        arrays.append(array)
        if guessed:
            any_guessed = True
    if not names:
        raise ValueError(f"{argument} holds no layers.")
    if len(set(names)) < len(names):
        repeated, _ = Counter(names).most_common(1)[0]
        raise ValueError(f"{argument} has two layers named {repeated!r}; rename one.")
    if any_guessed:
        return Guessed(names), tuple(arrays)
    return tuple(names), tuple(arrays)


def _walk(node: Any, prefix: str, guessed: bool) -> Iterator[tuple[str, Any, bool]]:
    """Yield the name and the value of each leaf under `node`, and whether the order of a mapping above is a guess."""
    if is_mapping(node):
        keys, keys_guessed = _key_order(node)
        guessed = guessed or keys_guessed
        items = [(key, node[key]) for key in keys]
    else:
        keys = getattr(node, "_fields", range(len(node)))  # A named tuple's fields name its layers.
        items = zip(keys, node, strict=True)
    for key, child in items:
        if is_layer_set(child):
            yield from _walk(child, f"{prefix}{key}/", guessed)
        else:
            yield f"{prefix}{key}", child, guessed


def _key_order(mapping: Mapping) -> tuple[list, bool]:
    """Return the keys in layer order, and whether that order is a guess.

    A mapping keeps its own order, unless it is no `OrderedDict` and its keys are sorted as text. JAX and some file
    formats sort keys in that way, so the order of such keys is recovered from the numbers in them.
    """
    keys = list(mapping.keys())
    if isinstance(mapping, OrderedDict):
        return keys, getattr(mapping, "order_lost", False)  # `ordered` sets this attribute.
    if not all(isinstance(key, str) for key in keys) or keys != sorted(keys):
        return keys, False
    return _natural_order(keys)


def _natural_order(keys: list[str]) -> tuple[list[str], bool]:
    """Sort keys by the values of their numbers, as "layer2" before "layer10". Also return whether that is a guess.

    The order is a guess if the keys differ by more than numbers, or if their numbers can be read in two ways:
    "layer1.10" follows "layer1.2" as counters, but "epoch0.25" comes before "epoch0.5" as decimals.
    """
    by_counters = sorted(keys, key=partial(_split_at_numbers, _COUNTER))
    by_decimals = sorted(keys, key=partial(_split_at_numbers, _DECIMAL))
    if by_counters == by_decimals:
        return by_counters, _differ_beyond_numbers(keys, _COUNTER)

    # Numbers with several digits after the point tell which reading is meant.
    numbers = []
    for key in keys:
        numbers += _SEVERAL_DIGITS_AFTER_POINT.findall(key)
    fractions = [fraction for _, fraction in numbers]

    # A decimal has no zero at its end, so "1.10" is two counters.
    if any(fraction.endswith("0") for fraction in fractions):
        return by_counters, _differ_beyond_numbers(keys, _COUNTER)

    # A counter has no zero at its start, so "0.05" is a decimal. Quarters that include 0.25 are decimals too.
    has_leading_zero = any(fraction.startswith("0") for fraction in fractions)
    are_quarters = ("0", "25") in numbers and all(fraction in ("25", "75") for fraction in fractions)
    if has_leading_zero or are_quarters:
        return by_decimals, _differ_beyond_numbers(keys, _DECIMAL)

    # Both readings remain. Decimals are the likelier one if a number is below 1 and all end in 5, as 0.125 does.
    has_number_below_one = any(whole == "0" for whole, _ in numbers)
    if has_number_below_one and all(fraction.endswith("5") for fraction in fractions):
        return by_decimals, True
    return by_counters, True


def _split_at_numbers(number: re.Pattern[str], key: str) -> list[str | Fraction]:
    """Return a sort key of text and exact numbers in turn: "layer10a" gives ["layer", 10, "a"]."""
    return [Fraction(part) if i % 2 == 1 else part for i, part in enumerate(number.split(key))]


def _differ_beyond_numbers(keys: list[str], number: re.Pattern[str]) -> bool:
    """Return whether the keys still differ once all their numbers are made equal."""
    return len({number.sub("0", key) for key in keys}) > 1


def ordered(names: Sequence[str], arrays: Sequence[Any]) -> OrderedDict[str, Any]:
    """Return layers for the user as an `OrderedDict`, whose attribute `order_lost` says if their order is a guess."""
    layers = OrderedDict(zip(names, arrays, strict=True))
    vars(layers).update(order_lost=isinstance(names, Guessed))
    return layers


def container_like(layers: Any, names: Sequence[str]) -> Callable[[Sequence[Any]], Any]:
    """Return a function that puts arrays into a container like the user's `layers`.

    A plain list or tuple stays one. Anything else becomes an `OrderedDict`, so that it keeps its names.
    """
    if is_mapping(layers) or list_length(names) is None:
        return partial(ordered, names)
    return list if isinstance(layers, list) else tuple
