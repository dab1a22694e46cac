"""The files that the commands write."""

import signal
from argparse import Namespace
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from jaxsim._extras import needing
from jaxsim._io.records import check_writable, write_record, write_whole


def check_outputs(arguments: Namespace) -> None:
    """Fail before the work, not after it."""
    inputs = [getattr(arguments, name, None) for name in ("a", "b", "mask", "labels")]
    taken = [path.resolve() for path in inputs if path]
    for path in filter(None, (arguments.json, arguments.plot)):
        check_writable(path)
        if path.resolve() in taken:
            raise ValueError(f"Cannot write {path}: this run already uses that file.")
        taken.append(path.resolve())
    if arguments.plot:
        with needing("plot"):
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
    names = "mask", "reduce", "feature_axis", "layer_axis", "layers", "layers_b"
    options = {name: getattr(arguments, name) for name in names if name in arguments}
    writers = {
        arguments.json: partial(write_record, {**result, "input_options": options}),
        arguments.plot: lambda path: save_figure(draw(), path),
    }
    with on_interrupt(signal.default_int_handler):  # so that the drafts are removed
        write_whole(writers)


def save_figure(figure: Any, path: Path) -> None:
    import matplotlib.pyplot as plt

    figure.savefig(path, dpi=130)
    plt.close(figure)
