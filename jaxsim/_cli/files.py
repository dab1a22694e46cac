"""Reads the layers, the mask and the labels that a command's arguments name."""

import unicodedata
from argparse import Namespace
from collections import OrderedDict
from pathlib import Path
from typing import Any

import numpy as np

from jaxsim._inputs.layers import Guessed, layer_sets, named_arrays, ordered
from jaxsim._inputs.names import listed, select
from jaxsim._inputs.rows import as_stack
from jaxsim._io.formats import OPENERS, names_in
from jaxsim._io.lines import read_lines
from jaxsim._warn import warn
from jaxsim.io import load

# These are NumPy's codes for kinds of dtype.
_WHOLE_NUMBER_KINDS = "iub"
_TEXT_KINDS = "US"


def read_extra(role: str, arguments: Namespace) -> np.ndarray:
    """Read the mask, the labels or the groups. `role` is the option's name, such as "mask".

    The option's value is the name of an array in A or B, or the path of a file. That file must hold one array, or
    have an array that is named `role`.
    """
    path = getattr(arguments, role)
    has_layer_files = arguments.texts is None and arguments.images is None
    if has_layer_files and (not path.exists() or path.is_dir()):
        array = _array_in_layer_files(path.as_posix(), arguments)
        if array is not None:
            return array
    if not path.exists():
        raise FileNotFoundError(f"{path}: no such file, and no such array in {arguments.a}.")
    arrays = load(path)
    if len(arrays) <= 1:
        return next(iter(arrays.values()))
    if role not in arrays:
        raise ValueError(f"{path} must hold one array, or one named {role!r}, but holds {listed(list(arrays))}.")
    return arrays[role]


def _array_in_layer_files(name: str, arguments: Namespace) -> np.ndarray | None:
    """Return the array called `name` in A or B, or None if neither has one. If both have one, they must be equal."""
    copies = []
    for path in (arguments.a, getattr(arguments, "b", None)):
        if path is not None and name in names_in(path):
            copies.append(load(path, layers=name)[name])
    if not copies:
        return None
    if not np.array_equal(copies[0], copies[-1]):
        raise ValueError(
            f"{name!r} differs between {arguments.a} and {arguments.b}. Both need the same samples in the same "
            "order, and one mask; for two masks, pool each side first with jaxsim.pool."
        )
    return copies[0]


def _name_within(path: Path, role: str, option: Path | None) -> str | None:
    """Return the name that the mask or the labels would have among the arrays of `path`, or None if they are elsewhere.

    `option` is the value of --mask, --labels or --groups.
    """
    if option is None:
        return None
    if not option.is_file():  # The option names an array.
        return option.as_posix()
    if option.resolve() == path.resolve():  # The option names the file of layers itself.
        return role if len(names_in(path)) > 1 else None
    if option.suffix == ".npy" and option.resolve().parent == path.resolve():  # It names a file in a folder of layers.
        return option.stem
    return None


def read_layers(path: Path, names: list[str] | None, arguments: Namespace) -> Any:
    """Read a mapping of the layers in `path` that match `names`, or of all, without the mask and the labels.

    With --layer-axis, a file of one array is a stack, whose layers are named by their numbers.
    """
    stored_names = names_in(path)
    extras = {_name_within(path, role, getattr(arguments, role, None)) for role in ("mask", "labels", "groups")}
    layer_names = [name for name in stored_names if name not in extras]
    if not layer_names:
        raise ValueError(f"{path} holds no layers beside the mask and the labels.")
    if arguments.layer_axis is not None:
        if len(layer_names) == 1:
            return _read_stack(path, layer_names[0], arguments.layer_axis, names)
        warn(f"{path} holds several arrays, so each is one layer and --layer-axis does not apply to it.")

    layers = load(path, layers=names)
    kept = [(name, x) for name, x in layers.items() if name in layer_names]
    if len(kept) < len(layers):
        # If the order was a guess, a sorted plain dict has it judged again: without the mask and the labels, the
        # names may differ by numbers alone.
        order_was_guessed = names is None and isinstance(stored_names, Guessed)
        remaining = dict(sorted(kept)) if order_was_guessed else OrderedDict(kept)
        kept_names, arrays = named_arrays(remaining, str(path))
        layers = ordered(kept_names, arrays)
    if names is None:
        _check_for_non_layers(path, layers, arguments)
    return layers


def _read_stack(path: Path, array_name: str, layer_axis: int, names: list[str] | None) -> OrderedDict[str, Any]:
    """Split one array of `path` along `layer_axis`, and return the layers whose numbers match `names`."""
    array = load(path, layers=[array_name])[array_name]
    (layers,) = layer_sets(layer_axis, layers=array)
    stack = as_stack(layers.arrays[0], layers.axis)
    return OrderedDict((name, stack[int(name)]) for name in select(layers.names, names))


def _check_for_non_layers(path: Path, layers: dict[str, np.ndarray], arguments: Namespace) -> None:
    """Warn of arrays that look like a stack, labels or a mask rather than a layer. Refuse text beside layers."""
    first, *others = layers.values()
    if not others and first.ndim > 2 and arguments.reduce == "flatten":
        warn(
            f"{path} holds one array of shape {first.shape}, so it is one layer of {len(first):,} samples. If its "
            "first axis counts layers, pass --layer-axis 0."
        )
    discrete = [name for name, x in layers.items() if x.dtype.kind in _WHOLE_NUMBER_KINDS + _TEXT_KINDS]
    if 0 < len(discrete) < len(layers):
        remedy = "Name labels with --labels and a mask with --mask, or choose the layers with --layers."
        for name in discrete:
            if layers[name].dtype.kind in _TEXT_KINDS:
                raise ValueError(f"{name!r} of {path} is text, so it is no layer. {remedy}")
        warn(f"{path} holds whole numbers in {listed(discrete)}, which will be scored like the other layers. {remedy}")


def read_labels(arguments: Namespace) -> np.ndarray:
    """Read --labels: an array as in `read_extra`, or a file of UTF-8 text with one label a line."""
    path = arguments.labels
    if path.suffix.lower() in OPENERS or path.is_dir() or not path.exists():
        return read_extra("labels", arguments)
    labels = [unicodedata.normalize("NFKC", line) for line in read_lines(path, "label")]
    if "" in labels:
        raise ValueError(f"Line {labels.index('') + 1} of {path} is empty. Every sample needs a label.")
    return np.array(labels)


def row_options(arguments: Namespace) -> dict[str, Any]:
    """Read the mask, and return the library's keyword arguments `mask`, `reduce` and `feature_axis`."""
    mask = None if arguments.mask is None else read_extra("mask", arguments)
    return {"mask": mask, "reduce": arguments.reduce, "feature_axis": arguments.feature_axis}
