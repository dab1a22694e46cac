"""Times jaxsim on whichever device JAX finds, beside the peers that are installed."""

import argparse
import json
import math
import os
import platform
import time
import warnings
from pathlib import Path

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # PyTorch shares the card

import jax  # noqa: E402

import jaxsim  # noqa: E402
from benchmarks import accuracy, families, losses, outliers, precision, scaling, speed  # noqa: E402
from benchmarks.harness import ON_CPU, Bench, OutOfTime, line, seconds  # noqa: E402

SECTIONS = {
    f.__name__: f
    for f in (
        *(losses.losses, precision.precision, speed.nbs, speed.cka, speed.large, scaling.methods, speed.wide),
        *(speed.first_call, speed.tall, speed.sketched, speed.neighbours, speed.permutations, speed.latency),
        *(
            scaling.growth,
            scaling.streaming,
            families.families,
            families.prediction,
            scaling.own_measure,
            scaling.compilation,
            scaling.sweep,
            accuracy.accuracy,
            accuracy.sketch_errors,
            losses.loss_errors,
            outliers.outliers,
        ),
    )
}


ON_REQUEST = {
    "families",
    "prediction",
    "own_measure",
    "compilation",
    "sweep",
    "accuracy",
    "sketch_errors",
    "loss_errors",
    "outliers",
} | ({"precision", "large", "methods"} if ON_CPU else set())


def product_rate(size):
    x = jax.random.normal(jax.random.key(0), (size, size))
    product = jax.jit(lambda x: jax.numpy.matmul(x, x, precision="highest")).lower(x).compile()
    return 2 * size**3 / seconds([lambda: product(x)], 8)[0]


def main():
    usual = [name for name in SECTIONS if name not in ON_REQUEST]
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("sections", nargs="*", help=f"any of {', '.join(SECTIONS)} (default: {', '.join(usual)})")
    parser.add_argument("--activations", nargs="+", default=[], metavar="FILE", help="one or two sets of layers")
    parser.add_argument("--json", type=Path, default=Path("benchmark.json"), help="(default: benchmark.json)")
    parser.add_argument("--quick", action="store_true", help="tiny sizes, to check that everything runs")
    parser.add_argument(
        "--minutes",
        type=float,
        default=None if ON_CPU else 7,
        help="start no row after this (default: 7 on an accelerator)",
    )
    arguments = parser.parse_args()
    if unknown := set(arguments.sections) - set(SECTIONS):
        parser.error(f"unknown sections: {', '.join(unknown)}")

    # Huge rows stay in the layers, since they are what makes those hard for float32.
    warnings.filterwarnings("ignore", "In .*, rows that are over", jaxsim.JaxsimWarning)
    deadline = time.monotonic() + 60 * (arguments.minutes or math.inf)
    device = f"{os.cpu_count()} CPU cores, {platform.machine()}" if ON_CPU else jax.devices()[0].device_kind
    record = {"device": device, "jax": jax.__version__, "rows": [], "not_run": list(arguments.sections or usual)}

    def keep(row):
        record["rows"].append(row)
        arguments.json.write_text(json.dumps(record, indent=1) + "\n")

    bench = Bench([jaxsim.io.load(path) for path in arguments.activations], arguments.quick, keep, deadline)
    record["product_rate"] = bench.rate = product_rate(bench.size(2048 if ON_CPU else 8192))
    print(f"{device}, JAX {jax.__version__}, float32 products at {bench.rate / 1e9:.0f} GFLOP/s\n")
    print(line("", "time", "compile", "memory", "error", "of rate"))
    try:
        for bench.section in list(record["not_run"]):
            SECTIONS[bench.section](bench)
            record["not_run"].remove(bench.section)
    except OutOfTime:
        print(f"Out of time. Not finished: {', '.join(record['not_run'])}")
    arguments.json.write_text(json.dumps(record, indent=1) + "\n")


if __name__ == "__main__":
    main()
