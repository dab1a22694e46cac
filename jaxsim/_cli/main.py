"""The arguments of the command, and how it reports errors."""

import argparse
import functools
import os
import re
import signal
import sys
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import get_args

from jax.errors import JaxRuntimeError

from jaxsim import __version__
from jaxsim._cli.compare import compare, flags
from jaxsim._cli.demo import demo
from jaxsim._cli.outputs import on_interrupt
from jaxsim._cli.pictures import replot
from jaxsim._cli.profile import profile
from jaxsim._inputs.rows import Reduce
from jaxsim._io.formats import FILES
from jaxsim._measures.registry import MEASURES


def size(text: str) -> int:
    match = re.fullmatch(r"([\d.e]+) *(?:([KMGT])i?)?B?", text, re.IGNORECASE)
    if match is None:
        raise ValueError(text)
    return int(float(match[1]) * 1024 ** " KMGT".index((match[2] or " ").upper()))


def count(text: str) -> int:
    if int(text) < 1:
        raise ValueError(text)
    return int(text)


def _parser() -> argparse.ArgumentParser:
    shared = argparse.ArgumentParser(add_help=False)
    add = shared.add_argument
    add("--layers", nargs="+", metavar="NAME", help="names or shell patterns of the layers to use, in order")
    add("--mask", type=Path, metavar="FILE", help="a file, or the name of an array in A: above 0 counts")
    add("--reduce", choices=get_args(Reduce), default="flatten", help="what becomes of positions (default: flatten)")
    add("--feature-axis", type=int, default=-1, metavar="AXIS", help="1 for NCHW (default: -1)")
    add("--layer-axis", type=int, metavar="AXIS", help="for a file that holds one stack of layers")
    add("--json", type=Path, metavar="FILE", help="write the result as JSON")
    add("--plot", type=Path, metavar="FILE", help="write a picture: .png, .svg or .pdf")

    parser = argparse.ArgumentParser(prog="jaxsim", description="Compare neural representations.")
    parser.add_argument("--version", action="version", version=f"jaxsim {__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    command = commands.add_parser("compare", parents=[shared], help="score every layer of A against every layer of B")
    command.set_defaults(run=compare)
    add = command.add_argument
    add("a", type=Path, metavar="A", help=FILES)
    add("b", type=Path, metavar="B", nargs="?", help="the same (default: A itself)")
    add("--measure", choices=sorted(MEASURES), default="cka", help="(default: cka)")
    add("--layers-b", nargs="+", metavar="NAME", help="the layers of B, if not those of --layers")
    add("--labels", type=Path, metavar="NAME", help="an array in the files that holds labels, and so is no layer")
    for name, (option, users) in flags().items():
        text = f"{option.metadata['help']}, for {', '.join(users)}"
        add(f"--{name.replace('_', '-')}", type=type(option.default), choices=option.metadata["choices"], help=text)
    add(
        "--memory-limit",
        type=size,
        metavar="SIZE",
        help="working memory, such as 512MiB (default: aim at 1GiB on a CPU)",
    )
    add("--batch-size", type=count, metavar="N", help="stream N samples at a time; larger files stream by themselves")
    add("--permutations", type=count, metavar="N", help="test each cell against N shuffles of the samples")
    add("--seed", type=int, default=0, help="for the shuffles, the batches of debiased_cka, and sketches (default: 0)")

    command = commands.add_parser("profile", parents=[shared], help="measure the class structure of each layer")
    command.set_defaults(run=profile)
    add = command.add_argument
    add("a", type=Path, metavar="A", help=FILES)
    add(
        "--labels",
        type=Path,
        required=True,
        metavar="FILE",
        help="an array file, UTF-8 text with a label a line, or the name of an array in A",
    )
    add("--k", "-k", type=int, nargs="+", default=[4, 8, 16, 32, 64], help="neighbours (default: 4 8 16 32 64)")

    command = commands.add_parser("plot", help="draw a result that --json or jaxsim.io.save_result wrote")
    command.set_defaults(run=replot, json=None)
    command.add_argument("a", type=Path, metavar="RESULT.json")
    command.add_argument("--plot", type=Path, required=True, metavar="FILE", help="the picture: .png, .svg or .pdf")

    command = commands.add_parser("demo", help="train two small networks on handwritten digits, and compare them")
    command.set_defaults(run=demo)
    command.add_argument(
        "--output",
        type=Path,
        default=Path("jaxsim-demo"),
        metavar="FOLDER",
        help="for the heatmaps (default: jaxsim-demo)",
    )
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    arguments = _parser().parse_args(argv)
    # Python would handle Ctrl-C only once XLA's program returns.
    with warnings.catch_warnings(), on_interrupt(signal.SIG_DFL):
        once = functools.cache(lambda text: print(f"jaxsim: warning: {text}", file=sys.stderr))
        warnings.showwarning = lambda message, *_, **__: once(str(message))
        try:
            arguments.run(arguments)
        except BrokenPipeError:
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or Python reports it again at exit
            return 1
        except (OSError, ValueError, TypeError, ModuleNotFoundError) as error:
            message = " ".join(str(error).splitlines())
        except (MemoryError, JaxRuntimeError) as error:
            if not (isinstance(error, MemoryError) or re.search("RESOURCE_EXHAUSTED|Out of memory", str(error))):
                raise
            message = "Out of memory. Use fewer layers or samples, or for compare, --memory-limit or --batch-size."
        except KeyboardInterrupt:
            return 130
        else:
            return 0
    print(f"jaxsim: error: {message}", file=sys.stderr)
    return 1
