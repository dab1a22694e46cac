"""Chooses the array that stands for a module's output, where the module returns several."""

import dataclasses
from collections.abc import Callable, Collection, Iterator
from typing import Any, NamedTuple

from jaxsim._inputs.arrays import is_mapping
from jaxsim._inputs.names import listed
from jaxsim._warn import warn

OutputPart = int | str | Callable[[str, Any], Any] | None
"""What `output_part=` takes: an index, a key, or a function `f(name, output)`."""


class Part(NamedTuple):
    """The array taken from a module's output, with what must be reported if that layer is chosen.

    Attributes:
        array: The array, or None if the output holds none.
        alternative: The index or key of another entry that looks like activations too.
        error: Why the part that the user asked for is not there.
    """

    array: Any
    alternative: Any = None
    error: str | None = None


def _is_packed_sequence(node: Any) -> bool:
    """Return whether `node` is PyTorch's `PackedSequence`, which is a tuple but stands for one array."""
    return hasattr(node, "batch_sizes")


def _entries_of(node: Any) -> list[tuple[Any, Any]]:
    """Return the pairs of key and entry in a mapping, list, tuple or dataclass. Anything else has none."""
    if is_mapping(node):
        return list(node.items())
    if isinstance(node, list | tuple) and not _is_packed_sequence(node):
        return list(enumerate(node))
    if dataclasses.is_dataclass(node) and not isinstance(node, type):
        return [(field.name, getattr(node, field.name, None)) for field in dataclasses.fields(node)]
    return []


def arrays_in(node: Any, with_scalars: bool = False) -> Iterator[Any]:
    """Yield, in order, the arrays in nested containers. Unless `with_scalars` is set, they have at least one axis."""
    least_axes = 0 if with_scalars else 1
    if _is_packed_sequence(node) or (getattr(node, "ndim", -1) >= least_axes and not is_mapping(node)):
        yield node
    else:
        for _, entry in _entries_of(node):
            yield from arrays_in(entry, with_scalars)


def first_array(node: Any) -> Any:
    """Return the first array in nested containers that has at least one axis, or None."""
    return next(arrays_in(node), None)


def arrays_in_dict_arguments(args: tuple, kwargs: dict[str, Any]) -> list[Any]:
    """Return the arrays in the dicts that a module is called with.

    Some modules add their result to such a dict and return it, so these arrays must be listed before the call.
    """
    arrays = []
    for argument in (*args, *kwargs.values()):
        if is_mapping(argument):
            arrays.extend(arrays_in(argument))
    return arrays


def choose_part(name: str, output: Any, output_part: OutputPart, passed_in: Collection[Any] = ()) -> Part:
    """Take the part of a module's output that the user asked for, or else the first array of floats that it made.

    `passed_in` is what `arrays_in_dict_arguments` gave before the call. An index or a key is ignored for an output
    that is a single array.
    """
    entries = _entries_of(output)
    if callable(output_part):
        return Part(first_array(output_part(name, output)))
    if output_part is not None and entries:
        return _requested_part(output, entries, output_part)
    return _default_part(output, entries, passed_in)


def _requested_part(output: Any, entries: list[tuple[Any, Any]], key: int | str) -> Part:
    """Look up a part by its key, by its field in a named tuple, or by its position.

    A missing part is not raised here, because it matters only if this layer turns out to be chosen.
    """
    entries_by_key = dict(entries)
    for field in getattr(output, "_fields", ()):
        entries_by_key[field] = getattr(output, field)
    if key in entries_by_key:
        return Part(first_array(entries_by_key[key]))
    if isinstance(key, int) and -len(entries) <= key < len(entries):
        _, entry = entries[key]
        return Part(first_array(entry))
    return Part(first_array(output), error=f"its output has the parts {listed(list(entries_by_key))}")


def _default_part(output: Any, entries: list[tuple[Any, Any]], passed_in: Collection[Any]) -> Part:
    """Take the first array, preferring floats, and among those one that the module was not given."""

    def was_passed_in(x: Any) -> bool:
        return is_mapping(output) and any(x is argument for argument in passed_in)

    arrays = list(arrays_in(output))
    candidates = [x for x in arrays if holds_floats(x)] or arrays
    candidates = [x for x in candidates if not was_passed_in(x)] or candidates
    chosen = candidates[0] if candidates else None
    for key, entry in entries:
        if entry is not chosen and not was_passed_in(entry) and _is_second_stream(entry, chosen):
            return Part(chosen, alternative=key)
    return Part(chosen)


def holds_floats(x: Any) -> bool:
    """Return whether an array of JAX or PyTorch holds floats. Quantised tensors and packed sequences count."""
    dtype_name = str(getattr(x, "dtype", "float")).removeprefix("torch.")
    return not dtype_name.startswith(("int", "uint", "bool", "key"))


def _is_second_stream(x: Any, chosen: Any) -> bool:
    """Return whether `x` looks like further activations of the same samples as `chosen`.

    Attention weights do not count. They are recognised by having the positions of `chosen` and another width.
    """
    for array in (x, chosen):
        if getattr(array, "is_nested", False) or not hasattr(array, "shape"):
            return False
    if not holds_floats(x) or x.ndim != chosen.ndim or x.ndim < 2 or x.shape[0] != chosen.shape[0]:
        return False
    looks_like_attention = x.shape[1] == chosen.shape[1] and x.shape[-1] != chosen.shape[-1]
    return not looks_like_attention


def check_parts(parts: dict[str, Part], output_part: OutputPart) -> None:
    """Raise if `output_part` does not fit a chosen layer, and warn where the default part may be the wrong one."""
    for name, part in parts.items():
        if part.error:
            raise ValueError(f"output_part={output_part!r} does not fit layer {name!r}: {part.error}.")

    ambiguous = [name for name, part in parts.items() if part.alternative is not None]
    if ambiguous:
        warn(
            f"Several arrays of activations come from {listed(ambiguous, 3)}, and only the first is taken. Choose with "
            f"output_part=, such as output_part={parts[ambiguous[0]].alternative!r} for the next."
        )

    integer_layers = [name for name, part in parts.items() if not holds_floats(part.array)]
    if integer_layers and output_part is None:
        warn(f"Only whole numbers come from {listed(integer_layers)}, so these may be indices and not activations.")
