"""Times jaxsim on whichever device JAX finds, beside the peers that are installed."""

import argparse
import json
import os
import platform
import time
from pathlib import Path

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # PyTorch shares the card

import jax  # noqa: E402

import jaxsim  # noqa: E402
from benchmarks import accuracy, scaling, speed  # noqa: E402
from benchmarks.harness import ON_CPU, Bench, line, seconds  # noqa: E402

SECTIONS = {
    f.__name__: f
    for f in (
        *(speed.cka, speed.nbs, speed.losses, scaling.methods, scaling.presets, speed.wide, speed.tall),
        *(speed.neighbours, speed.permutations, speed.latency, scaling.growth, scaling.streaming),
        *(scaling.sweep, accuracy.accuracy),
    )
}


def product_rate(size):
    x = jax.random.normal(jax.random.key(0), (size, size))
    product = jax.jit(lambda x: jax.numpy.matmul(x, x, precision="highest")).lower(x).compile()
    return 2 * size**3 / seconds([lambda: product(x)], 8)[0]


def main():
    usual = [name for name in SECTIONS if name not in (("methods", "presets") if ON_CPU else ("sweep",))][:-1]
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("sections", nargs="*", help=f"any of {', '.join(SECTIONS)} (default: {', '.join(usual)})")
    parser.add_argument("--activations", nargs="+", default=[], metavar="FILE", help="one or two sets of layers")
    parser.add_argument("--json", type=Path, default=Path("benchmark.json"), help="(default: benchmark.json)")
    parser.add_argument("--quick", action="store_true", help="tiny sizes, to check that everything runs")
    parser.add_argument(
        "--minutes",
        type=float,
        default=None if ON_CPU else 6.5,
        help="start no section after this (default: 6.5 on an accelerator)",
    )
    arguments = parser.parse_args()
    if unknown := set(arguments.sections) - set(SECTIONS):
        parser.error(f"unknown sections: {', '.join(unknown)}")

    start, bench = (time.monotonic(), Bench([jaxsim.io.load(path) for path in arguments.activations], arguments.quick))
    bench.rate = product_rate(bench.size(2048 if ON_CPU else 8192))
    device = f"{os.cpu_count()} CPU cores, {platform.machine()}" if ON_CPU else jax.devices()[0].device_kind
    record = {"device": device, "jax": jax.__version__, "product_rate": bench.rate, "rows": bench.rows, "not_run": []}
    print(f"{device}, JAX {jax.__version__}, float32 products at {bench.rate / 1e9:.0f} GFLOP/s\n")
    print(line("", "time", "compile", "memory", "error", "of rate"))
    for bench.section in arguments.sections or usual:
        if arguments.minutes and time.monotonic() - start > 60 * arguments.minutes:
            print(f"{bench.section}: not run, out of time")
            record["not_run"].append(bench.section)
        else:
            SECTIONS[bench.section](bench)
        arguments.json.write_text(json.dumps(record, indent=1) + "\n")


if __name__ == "__main__":
    main()
