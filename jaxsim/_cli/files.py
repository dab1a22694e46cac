"""The files that the commands read and write."""

import json
import os
import signal
import tempfile
import unicodedata
from argparse import Namespace
from collections import OrderedDict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from jaxsim._inputs.layers import layer_sets
from jaxsim._inputs.names import select
from jaxsim._inputs.rows import as_stack
from jaxsim._warn import warn
from jaxsim.io import load

FORMAT_VERSION = 1


def read_array(path: Path) -> np.ndarray:
    arrays = load(path)
    if len(arrays) > 1:
        raise ValueError(f"{path} must hold one array, but holds {', '.join(map(repr, arrays))}.")
    return next(iter(arrays.values()))


def read_layers(path: Path, names: list[str] | None, layer_axis: int | None) -> Any:
    """A mapping of layers; with a layer axis, a file of one array is a stack, whose layers are numbered."""
    if layer_axis is not None and len(load(path)) > 1:
        warn(f"{path} holds several arrays, so each is one layer and --layer-axis does not apply to it.")
        layer_axis = None
    if layer_axis is None:
        return load(path, layers=names)
    (layers,) = layer_sets(layer_axis, layers=read_array(path))
    stack = as_stack(layers.arrays[0], layers.axis)
    return OrderedDict((name, stack[int(name)]) for name in select(layers.names, names))


def read_labels(path: Path) -> np.ndarray:
    if path.suffix in (".npy", ".npz", ".safetensors"):
        return read_array(path)
    try:
        text = unicodedata.normalize("NFKC", path.read_text(encoding="utf-8-sig"))
    except UnicodeDecodeError:
        raise ValueError(f"{path} is not UTF-8 text. Save it as UTF-8, with one label a line.") from None
    labels = [line.strip() for line in text.rstrip().split("\n")]
    if "" in labels:
        raise ValueError(f"Line {labels.index('') + 1} of {path} is empty. Every sample needs a label.")
    return np.array(labels)


def row_options(arguments: Namespace) -> dict[str, Any]:
    mask = arguments.mask and read_array(arguments.mask)
    return {"mask": mask, "reduce": arguments.reduce, "feature_axis": arguments.feature_axis}


def check_outputs(arguments: Namespace) -> None:
    """Fail before the work, not after it."""
    inputs = [getattr(arguments, name, None) for name in ("a", "b", "mask", "labels")]
    taken = [path.resolve() for path in inputs if path]
    for path in filter(None, (arguments.json, arguments.plot)):
        if not path.parent.is_dir() or path.is_dir():
            raise ValueError(
                f"Cannot write {path}: {'it is a folder' if path.is_dir() else 'its folder does not exist'}."
            )
        if path.resolve() in taken:
            raise ValueError(f"Cannot write {path}: this run already uses that file.")
        taken.append(path.resolve())
    if arguments.plot:
        from matplotlib.backend_bases import FigureCanvasBase

        if arguments.plot.suffix[1:].lower() not in FigureCanvasBase.get_supported_filetypes():
            raise ValueError(f"Cannot write {arguments.plot}: use a name that ends in .png, .svg or .pdf.")


@contextmanager
def on_interrupt(handler: Any) -> Iterator[None]:
    before = signal.signal(signal.SIGINT, handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, before)


def write_outputs(arguments: Namespace, result: dict[str, Any], draw: Callable[[], Any]) -> None:
    """Write both files in full before either replaces an existing one."""
    names = "mask", "reduce", "feature_axis", "layer_axis", "layers", "layers_b"
    options = {name: getattr(arguments, name) for name in names if name in arguments}
    record = _plain({"format_version": FORMAT_VERSION, **result, "input_options": options})
    writers: dict[Path | None, Callable[[Path], Any]] = {
        arguments.json: lambda path: path.write_text(json.dumps(record, indent=1, allow_nan=False) + "\n"),
        arguments.plot: lambda path: save_figure(draw(), path),
    }
    with on_interrupt(signal.default_int_handler), ExitStack() as folders:  # so that the drafts are removed
        drafts = {}
        for path, write in writers.items():
            if path is not None:
                target = path.resolve()
                drafts[target] = Path(folders.enter_context(tempfile.TemporaryDirectory(dir=target.parent)), path.name)
                write(drafts[target])
        for path, draft in drafts.items():
            os.replace(draft, path)


def save_figure(figure: Any, path: Path) -> None:
    import matplotlib.pyplot as plt

    figure.savefig(path, dpi=130)
    plt.close(figure)


def _plain(value: Any) -> Any:
    """What `json` can write, with null for NaN."""
    if isinstance(value, dict):
        return {name: _plain(entry) for name, entry in value.items()}
    if hasattr(value, "__array__"):
        return np.where(np.isfinite(value), np.asarray(value).astype(object), None).tolist()  # pyright: ignore
    return str(value) if isinstance(value, Path) else value
