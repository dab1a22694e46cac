"""Checks and writes the files that the commands produce."""

import signal
from argparse import Namespace
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from jaxsim._extras import requires_extra
from jaxsim._io.records import check_writable, write_record, write_whole

# A JSON result records those of these options that its command has.
_INPUT_OPTIONS = ("mask", "reduce", "feature_axis", "layer_axis", "layers", "layers_b")


def check_outputs(arguments: Namespace) -> None:
    """Raise an error if --json or --plot cannot be written, so that a command fails before its work and not after."""
    inputs = [getattr(arguments, name, None) for name in ("a", "b", "mask", "labels", "groups", "texts")]
    in_use = [path.resolve() for path in inputs if path is not None]
    for path in (arguments.json, arguments.plot):
        if path is None:
            continue
        check_writable(path)
        if path.resolve() in in_use:
            raise ValueError(f"Cannot write {path}: this run already uses that file.")
        in_use.append(path.resolve())
    if arguments.plot is not None:
        with requires_extra("plot"):
            from matplotlib.backend_bases import FigureCanvasBase

        file_type = arguments.plot.suffix.removeprefix(".").lower()
        if file_type not in FigureCanvasBase.get_supported_filetypes():
            raise ValueError(f"Cannot write {arguments.plot}: use a name that ends in .png, .svg or .pdf.")


@contextmanager
def on_interrupt(handler: Any) -> Iterator[None]:
    """Handle Ctrl-C with `handler` inside the `with` block."""
    previous_handler = signal.signal(signal.SIGINT, handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, previous_handler)


def write_outputs(arguments: Namespace, result: dict[str, Any], draw: Callable[[], Any]) -> None:
    """Write `result` to --json, and the figure that `draw` returns to --plot, where those options are given."""
    options = {name: getattr(arguments, name) for name in _INPUT_OPTIONS if name in arguments}
    writers = {}
    if arguments.json is not None:
        writers[arguments.json] = partial(write_record, {**result, "input_options": options})
    if arguments.plot is not None:
        writers[arguments.plot] = lambda path: save_figure(draw(), path)
    # Ctrl-C must raise KeyboardInterrupt here, so that the unfinished files are removed.
    with on_interrupt(signal.default_int_handler):
        write_whole(writers)


def save_figure(figure: Any, path: Path) -> None:
    """Save a Matplotlib figure, and close it."""
    import matplotlib.pyplot as plt

    figure.savefig(path, dpi=130)
    plt.close(figure)
