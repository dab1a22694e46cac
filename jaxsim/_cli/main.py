"""Parses the arguments of the `jaxsim` command, runs it, and reports its errors and warnings."""

import argparse
import math
import os
import re
import signal
import sys
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, get_args

from jaxsim import __version__
from jaxsim._cli.compare import compare, flags
from jaxsim._cli.demo import demo
from jaxsim._cli.outputs import on_interrupt
from jaxsim._cli.pictures import replot
from jaxsim._cli.profile import profile
from jaxsim._inputs.rows import Reduce
from jaxsim._io.formats import FILES
from jaxsim._measures.registry import MEASURES

_OUT_OF_MEMORY = "RESOURCE_EXHAUSTED|out of memory|can't allocate memory"  # as XLA and PyTorch say it
_LAYERS = f"a model's hub name or folder, with --texts or --images; or activations: {FILES}"
_INTERRUPTED = 130  # Shells report this exit status, 128 + SIGINT, after Ctrl-C.


# The names of the next three functions appear in argparse's errors, as in "invalid size value".
def size(text: str) -> int:
    """Parse a number of bytes, such as "512MiB", "2G" or "1e9". Every prefix stands for a power of 1,024."""
    match = re.fullmatch(r"([\d.e]+) *(?:([KMGT])i?)?B?", text, re.IGNORECASE)
    if match is None:
        raise ValueError(text)
    number, prefix = match.groups()
    exponent = 0 if prefix is None else 1 + "KMGT".index(prefix.upper())
    size_in_bytes = float(number) * 1024**exponent
    if not math.isfinite(size_in_bytes):
        raise ValueError(text)
    return int(size_in_bytes)


def count(text: str) -> int:
    """Parse a positive integer."""
    value = int(text)
    if value < 1:
        raise ValueError(text)
    return value


def ridge(text: str) -> float | str:
    """Parse a penalty, which is a number or "auto". The measure checks whether it takes that value."""
    if text == "auto":
        return text
    return float(text)


def _parser() -> argparse.ArgumentParser:
    """Build the parser. Each command sets `run` to the function that carries it out."""
    parser = argparse.ArgumentParser(prog="jaxsim", description="Compare neural representations.")
    parser.add_argument("--version", action="version", version=f"jaxsim {__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    _define_compare(commands.add_parser("compare", help="score every layer of A against every layer of B"))
    _define_profile(commands.add_parser("profile", help="measure the class structure of each layer"))
    _define_plot(commands.add_parser("plot", help="draw a result that --json or jaxsim.io.save_result wrote"))
    _define_demo(commands.add_parser("demo", help="train two small networks on handwritten digits, and compare them"))
    return parser


def _add_shared_options(parser: argparse.ArgumentParser) -> None:
    """Add the options for input and output that `compare` and `profile` both take."""
    inputs = parser.add_mutually_exclusive_group()
    inputs.add_argument("--texts", type=Path, metavar="FILE", help="run the models on these, one text a line")
    inputs.add_argument("--images", type=Path, metavar="FOLDER", help="run the models on these, with any subfolders")
    parser.add_argument(
        "--directory", type=Path, metavar="FOLDER", help="keep the models' layers there, and not in memory"
    )
    parser.add_argument(
        "--layers", nargs="+", metavar="NAME", help="names or shell patterns of the layers to use, in order"
    )
    parser.add_argument(
        "--mask", type=Path, metavar="FILE", help="a file, or the name of an array in A: above 0 counts"
    )
    parser.add_argument(
        "--reduce", choices=get_args(Reduce), default="flatten", help="what becomes of positions (default: flatten)"
    )
    parser.add_argument("--feature-axis", type=int, default=-1, metavar="AXIS", help="1 for NCHW (default: -1)")
    parser.add_argument("--layer-axis", type=int, metavar="AXIS", help="for a file that holds one stack of layers")
    parser.add_argument("--json", type=Path, metavar="FILE", help="write the result as JSON")
    parser.add_argument("--plot", type=Path, metavar="FILE", help="write a picture: .png, .svg or .pdf")


def _define_compare(parser: argparse.ArgumentParser) -> None:
    parser.set_defaults(run=compare)
    _add_shared_options(parser)
    parser.add_argument("a", type=Path, metavar="A", help=_LAYERS)
    parser.add_argument("b", type=Path, metavar="B", nargs="?", help="the same (default: A itself)")
    parser.add_argument(
        "--measure", choices=sorted(MEASURES), help="(default: debiased_cka for models, and cka for files)"
    )
    parser.add_argument(
        "--unit", choices=("auto", "text"), default="auto", help="text: compare the means of the texts' tokens"
    )
    parser.add_argument("--layers-b", nargs="+", metavar="NAME", help="the layers of B, if not those of --layers")
    parser.add_argument(
        "--labels", type=Path, metavar="NAME", help="an array in the files that holds labels, and so is no layer"
    )
    parser.add_argument(
        "--groups",
        type=Path,
        metavar="FILE",
        help="an array with an id a sample: for debiased_cka, heldout_r2 and --permutations",
    )
    for name, (option, measures) in flags().items():
        parser.add_argument(
            f"--{name.replace('_', '-')}",
            type=ridge if name == "ridge" else type(option.default),
            choices=option.metadata["choices"],
            help=f"{option.metadata['help']}, for {', '.join(measures)}",
        )
    parser.add_argument(
        "--memory-limit",
        type=size,
        metavar="SIZE",
        help="working memory, such as 512MiB (default: aim at 1GiB on a CPU)",
    )
    parser.add_argument(
        "--batch-size",
        type=count,
        metavar="N",
        help="run models on N inputs at a time, or stream N samples of files; larger files stream by themselves",
    )
    parser.add_argument(
        "--permutations", type=count, metavar="N", help="test each cell against N shuffles of the samples"
    )
    parser.add_argument(
        "--seed", type=int, default=0, help="for the shuffles, the batches of debiased_cka, and sketches (default: 0)"
    )


def _define_profile(parser: argparse.ArgumentParser) -> None:
    parser.set_defaults(run=profile)
    _add_shared_options(parser)
    parser.add_argument("a", type=Path, metavar="A", help=_LAYERS)
    parser.add_argument(
        "--labels",
        type=Path,
        metavar="FILE",
        help="an array file, UTF-8 text with a label a line, or the name of an array in A (default: the subfolders "
        "of --images)",
    )
    parser.add_argument("--batch-size", type=count, metavar="N", help="run the model on N inputs at a time")
    parser.add_argument(
        "--k", "-k", type=int, nargs="+", default=[4, 8, 16, 32, 64], help="neighbours (default: 4 8 16 32 64)"
    )


def _define_plot(parser: argparse.ArgumentParser) -> None:
    parser.set_defaults(run=replot, json=None)  # `check_outputs` reads `json`, which this command does not take.
    parser.add_argument("a", type=Path, metavar="RESULT.json")
    parser.add_argument("--plot", type=Path, required=True, metavar="FILE", help="the picture: .png, .svg or .pdf")


def _define_demo(parser: argparse.ArgumentParser) -> None:
    parser.set_defaults(run=demo)
    parser.add_argument(
        "--output",
        type=Path,
        default=Path("jaxsim-demo"),
        metavar="FOLDER",
        help="for the heatmaps (default: jaxsim-demo)",
    )


def _warning_printer() -> Callable[..., None]:
    """Return a replacement for `warnings.showwarning` that prints each text once, without a source location."""
    printed = set()

    def show_warning(message: Warning | str, *args: Any, **kwargs: Any) -> None:
        text = str(message)
        if "jaxsim.outliers" in text:
            text += " For this command, save that mask with np.save, and give its file to --mask."
        if text.startswith("Groups change places"):
            text += " For models on texts of many lengths, test their means, with --unit text."
        if text not in printed:
            print(f"jaxsim: warning: {text}", file=sys.stderr)
            printed.add(text)

    return show_warning


def _is_out_of_memory(error: Exception) -> bool:
    return isinstance(error, MemoryError) or re.search(_OUT_OF_MEMORY, str(error), re.IGNORECASE) is not None


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command in `argv`, or in the process's arguments, and return its exit status.

    An error that the user can mend is printed as one line, without a traceback.
    """
    arguments = _parser().parse_args(argv)
    # Python would handle Ctrl-C only once XLA's program returns, so the system's default action handles it instead.
    with warnings.catch_warnings(), on_interrupt(signal.SIG_DFL):
        warnings.showwarning = _warning_printer()
        try:
            arguments.run(arguments)
        except BrokenPipeError:
            # Python would report the broken pipe again when it flushes the output at exit.
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            return 1
        except (OSError, ValueError, TypeError, ModuleNotFoundError) as error:
            message = " ".join(str(error).splitlines())
        except (MemoryError, RuntimeError) as error:
            if not _is_out_of_memory(error):
                raise
            message = (
                "Out of memory. Use fewer layers or samples, a small --batch-size, or for compare, --memory-limit."
            )
        except KeyboardInterrupt:
            return _INTERRUPTED
        else:
            return 0
    print(f"jaxsim: error: {message}", file=sys.stderr)
    return 1
