"""The files that the commands read."""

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
from jaxsim._warn import warn
from jaxsim.io import load


def read_extra(role: str, arguments: Namespace) -> np.ndarray:
    """The mask or the labels: an array of A or B by its name; or a file's only array, or its array named so."""
    path, name = getattr(arguments, role), getattr(arguments, role).as_posix()
    sources = [] if path.exists() and not path.is_dir() else filter(None, (arguments.a, getattr(arguments, "b", None)))
    if found := [load(source, layers=name)[name] for source in sources if name in names_in(source)]:
        if not np.array_equal(found[0], found[-1]):
            raise ValueError(
                f"{name!r} differs between {arguments.a} and {arguments.b}. Both need the same samples in the same "
                "order, and one mask; for two masks, pool each side first with jaxsim.pool."
            )
        return found[0]
    if not path.exists():
        raise FileNotFoundError(f"{path}: no such file, and no such array in {arguments.a}.")
    arrays = load(path)
    if len(arrays) > 1 and role not in arrays:
        raise ValueError(f"{path} must hold one array, or one named {role!r}, but holds {listed(list(arrays))}.")
    return arrays[role] if len(arrays) > 1 else next(iter(arrays.values()))


def _name_within(path: Path, role: str, given: Path | None) -> str | None:
    """What the mask or the labels are called among the arrays of `path`, if they may be there."""
    if given is None or not given.is_file():
        return given and given.as_posix()
    if given.resolve() == path.resolve():
        return role if len(names_in(path)) > 1 else None
    return given.stem if given.suffix == ".npy" and given.resolve().parent == path.resolve() else None


def read_layers(path: Path, names: list[str] | None, arguments: Namespace) -> Any:
    """A mapping of layers; with a layer axis, a file of one array is a stack, whose layers are numbered."""
    stored, extras = names_in(path), {_name_within(path, role, getattr(arguments, role)) for role in ("mask", "labels")}
    own = [name for name in stored if name not in extras]
    if not own:
        raise ValueError(f"{path} holds no layers beside the mask and the labels.")
    if arguments.layer_axis is not None and len(own) == 1:
        (stack,) = layer_sets(arguments.layer_axis, layers=load(path, layers=own)[own[0]])
        arrays = as_stack(stack.arrays[0], stack.axis)
        return OrderedDict((name, arrays[int(name)]) for name in select(stack.names, names))
    if arguments.layer_axis is not None:
        warn(f"{path} holds several arrays, so each is one layer and --layer-axis does not apply to it.")
    layers = load(path, layers=names)
    if left_out := layers.keys() - set(own):
        # Sorted names are judged again, since without the labels they may differ by numbers alone.
        kept = [(name, x) for name, x in layers.items() if name not in left_out]
        in_doubt = names is None and isinstance(stored, Guessed)
        layers = ordered(*named_arrays(dict(sorted(kept)) if in_doubt else OrderedDict(kept), str(path)))
    if names is None:
        _warn_of_non_layers(path, layers, arguments)
    return layers


def _warn_of_non_layers(path: Path, layers: dict[str, np.ndarray], arguments: Namespace) -> None:
    first, *others = layers.values()
    if not others and first.ndim > 2 and arguments.reduce == "flatten":
        warn(
            f"{path} holds one array of shape {first.shape}, so it is one layer of {len(first):,} samples. If its "
            "first axis counts layers, pass --layer-axis 0."
        )
    whole = [name for name, x in layers.items() if x.dtype.kind in "iubUS"]
    if whole and len(whole) < len(layers):
        remedy = "Name labels with --labels and a mask with --mask, or choose the layers with --layers."
        if text := [name for name in whole if layers[name].dtype.kind in "US"]:
            raise ValueError(f"{text[0]!r} of {path} is text, so it is no layer. {remedy}")
        warn(f"{path} holds whole numbers in {listed(whole)}, which will be scored like the other layers. {remedy}")


def read_labels(arguments: Namespace) -> np.ndarray:
    path = arguments.labels
    if path.suffix.lower() in OPENERS or path.is_dir() or not path.exists():
        return read_extra("labels", arguments)
    try:
        text = unicodedata.normalize("NFKC", path.read_text(encoding="utf-8-sig"))
    except UnicodeDecodeError:
        raise ValueError(f"{path} is not UTF-8 text. Save it as UTF-8, with one label a line.") from None
    labels = [line.strip() for line in text.rstrip().split("\n")]
    if "" in labels:
        raise ValueError(f"Line {labels.index('') + 1} of {path} is empty. Every sample needs a label.")
    return np.array(labels)


def row_options(arguments: Namespace) -> dict[str, Any]:
    mask = arguments.mask and read_extra("mask", arguments)
    return {"mask": mask, "reduce": arguments.reduce, "feature_axis": arguments.feature_axis}
