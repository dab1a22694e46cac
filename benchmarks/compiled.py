"""Compiles the main jobs for an H100 or a TPU v5e, with no device, and fails if one misses its targets.

It needs `jax[cuda12]` or `jax[tpu]`, each in an environment of its own, and no network.
"""

import argparse
import json
import os
import sys
import time
from collections import Counter
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

import jaxsim
from benchmarks import by_hand
from benchmarks.kernels import estimate
from benchmarks.programs import CHIPS, collectives, solvers_of
from jaxsim._hardware import CPU, hardware_of
from jaxsim._measures.registry import MEASURES


@dataclass
class Job:
    f: object
    layers: tuple
    samples: int
    width: int = 768
    limit: int | None = None
    """The bytes that it may take; by default, the budget of the chip."""
    products_only: bool = True
    """Whether it must do without `eigh` and SVD."""
    branches: bool = False
    seconds: float | None = None
    """The most that it may take on an H100, as calculated. For a running loss, that is between two refreshes."""
    calls_no_solver: bool = False
    compiles_within: tuple | None = None
    """Another job, and how many times as long as that this one may take to compile for a TPU."""
    teacher_width: int | None = None
    dtype: str = "float32"
    cards: int = 1
    """Each holds `samples` rows of its own. A chip that has fewer uses all that it has."""
    all_reduces: int = 0
    """The most that it may have on an H100. It may have no other exchange between the cards."""
    init: object = None
    """Makes the state of a function that takes one first. The state is donated, as it is in a training step."""
    refresh: int | None = None
    """For a running loss, whose solver runs once in so many steps."""


def pairs(measure, **options):
    return lambda a, b: jaxsim.pairwise(a, b, measure=measure, **options)


def gradient(loss):
    return lambda a, b: jax.value_and_grad(loss)(*a, *b)


def running_step(state, a, b):
    return jax.value_and_grad(partial(jaxsim.objectives.running_loss, state), has_aux=True)(a, b)


def product_and_qr(a, b):
    return jnp.linalg.qr(jnp.matmul(a[0].T, b[0], precision="highest"))


def streamed(a, b):
    return jaxsim.streaming.compute(jaxsim.streaming.update(jaxsim.streaming.init(a, b), a, b), measure="nbs")


loss = partial(Job, layers=(1, 1), samples=4096, limit=CPU.budget)
training = partial(loss, samples=8192, width=2048, teacher_width=4096)
cka_step = gradient(jaxsim.objectives.cka_loss)
nbs_step = gradient(jaxsim.objectives.nbs_loss)
running = partial(
    training,
    running_step,
    dtype="bfloat16",
    seconds=1.05e-3,
    refresh=20,
    calls_no_solver=True,
    init=jaxsim.objectives.running_init,
)


def probes(a, b):
    rows = np.arange(len(a[0]))
    return jaxsim.probe_accuracy(a, rows % 10, groups=rows // 64)


def fitted_maps(a, b):
    return [jaxsim.fit_map(a[0], b[0], kind=kind) for kind in ("orthogonal", "ridge")]


JOBS = {
    "cka": Job(pairs("cka"), (13, 13), 2048),
    "nbs-polar": Job(pairs("nbs", method="polar"), (13, 7), 2048),
    "nbs": Job(pairs("nbs"), (13, 7), 2048, compiles_within=("nbs-polar", 1.5)),
    "nbs-few-samples": Job(pairs("nbs"), (13, 7), 256),
    "nbs-stream": Job(streamed, (4, 4), 2048, branches=True),
    "product-and-qr": loss(product_and_qr),
    "nbs-gradient": loss(gradient(jaxsim.nbs), compiles_within=("product-and-qr", 5)),
    "cka-gradient": loss(cka_step),
    "cka-step-bfloat16": training(cka_step, dtype="bfloat16", seconds=1.9e-3),
    "cka-by-hand-bfloat16": training(gradient(by_hand.cka_loss_in_bfloat16), dtype="bfloat16"),
    "cka-step-float32": training(cka_step, seconds=3.5e-3),
    "cka-by-hand-float32": training(gradient(by_hand.cka_loss)),
    "cka-step-8-cards": training(cka_step, dtype="bfloat16", seconds=2.2e-3, cards=8, all_reduces=5),
    "nbs-step-bfloat16": training(nbs_step, dtype="bfloat16", seconds=12e-3, calls_no_solver=True),
    "nbs-step-float32": training(nbs_step, seconds=13e-3, calls_no_solver=True),
    "nbs-step-8-cards": training(nbs_step, dtype="bfloat16", cards=8, all_reduces=5, calls_no_solver=True),
    "cka-float32-8-cards": training(cka_step, seconds=3.7e-3, cards=8, all_reduces=9),
    "stream-step": training(jaxsim.streaming.update, dtype="bfloat16", init=jaxsim.streaming.init),
    "running-step": running(),
    "running-step-8-cards": running(cards=8, seconds=1.2e-3, all_reduces=5),
    "debiased-step": training(gradient(partial(jaxsim.objectives.cka_loss, debiased=True)), dtype="bfloat16"),
    "distance-gradient": loss(gradient(jaxsim.procrustes_distance), samples=256, branches=True),
    "cka-large": Job(pairs("cka"), (32, 32), 8192, 4096, seconds=0.15),
    "nbs-large": Job(pairs("nbs"), (32, 32), 8192, 4096, seconds=33),
    "cka-large-1gib": Job(pairs("cka", memory_limit=2**30), (32, 32), 8192, 4096, 2**30, branches=True),
    "nbs-large-2gib": Job(pairs("nbs", memory_limit=2**31), (32, 32), 8192, 4096, 2**31, branches=True),
    **{
        name: Job(pairs(name), (13, 7), 2048, products_only=False, branches=name in ("debiased_cka", "heldout_r2"))
        for name in MEASURES
        if name not in ("cka", "nbs", "shape_distance", "procrustes_distance")
    },
    "effective-rank": loss(gradient(lambda x, y: jaxsim.effective_rank(x)), samples=2048, products_only=False),
    "probe": Job(probes, (13, 1), 2048, products_only=False),
    "fit-map": Job(fitted_maps, (1, 1), 2048, products_only=False, branches=True),
    "shape_distance": Job(pairs("shape_distance"), (13, 7), 2048),
}


def compile_job(job, chip, devices):
    devices = devices[: job.cards]
    sharding = jax.NamedSharding(jax.sharding.Mesh(devices, ("data",)), jax.P("data"))
    sets = [
        [jax.ShapeDtypeStruct((job.samples * len(devices), width), job.dtype, sharding=sharding)] * count
        for count, width in zip(job.layers, (job.width, job.teacher_width or job.width), strict=True)
    ]
    if job.init:
        state = jax.eval_shape(job.init, *sets)
        whole = sharding.update(spec=jax.P())
        sets.insert(0, jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=whole), state))
    traced = jax.jit(job.f, donate_argnums=0 if job.init else ()).trace(*sets)
    lowered, start = traced.lower(), time.process_time()
    compiled = lowered.compile()
    row = {"compile_cpu_s": time.process_time() - start}
    text = compiled.as_text()
    row |= {
        "memory_bytes": compiled.memory_analysis().temp_size_in_bytes,
        "branches": text.count(" conditional("),
        "collectives": dict(Counter(kind for kind, _ in collectives(compiled))),
        "solvers": solvers_of(traced.jaxpr.jaxpr, chip.platform),
    }
    if chip is CHIPS["h100"]:
        row |= estimate(text, taken=0 if job.refresh else 1)
        if job.refresh:
            row["with_refreshes_s"] = estimate(text, taken=1 / job.refresh)["calculated_s"]
    return row


def time_text(row):
    if "calculated_s" not in row:
        return ""
    return f"{1e3 * row['products_s']:10.3f} ms{row['other_bytes'] / 1e6:10.0f} MB{1e3 * row['calculated_s']:10.3f} ms"


def misses(job, row, rows, chip):
    if row["memory_bytes"] > (job.limit or hardware_of([]).budget):
        yield "takes more memory than its limit"
    if job.products_only and any(name.startswith(("eigh", "svd")) for name in row["solvers"]):
        yield "calls eigh or SVD"
    if job.calls_no_solver and row["solvers"]:
        yield "calls a solver"
    if chip == "h100" and row["branches"] and not job.branches:
        yield "has branches"
    if chip == "h100" and job.seconds and row["calculated_s"] > job.seconds:
        yield f"takes more than {job.seconds} s"
    if chip == "h100" and Counter(row["collectives"]) - Counter({"all-reduce": job.all_reduces}):
        yield f"has more exchanges between cards than {job.all_reduces} all-reduces"
    other, times = job.compiles_within or (None, None)
    if chip == "tpu" and other in rows and row["compile_cpu_s"] > times * rows[other]["compile_cpu_s"]:
        yield f"takes over {times} times as long to compile as {other}"


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.compiled", description=__doc__)
    parser.add_argument("chip", choices=CHIPS)
    parser.add_argument("jobs", nargs="*", help=f"any of {', '.join(JOBS)} (default: all)")
    parser.add_argument("--json", type=Path)
    arguments = parser.parse_args()
    if unknown := set(arguments.jobs) - set(JOBS):
        parser.error(f"unknown jobs: {', '.join(unknown)}")

    chip, rows, failed = CHIPS[arguments.chip], {}, False
    os.environ.update(chip.environment)
    jax.config.update("jax_platforms", "cpu")
    devices = chip.devices()
    print(f"Compiled for {chip.name} by JAX {jax.__version__}. Nothing ran: the times are calculated from the kernels.")
    times = f"{'products':>13}{'other kernels':>14}{'total':>12}" if arguments.chip == "h100" else ""
    print(f"{'':22}{'compile':>10}{'memory':>12}{'branches':>10}{times}  solvers and exchanges")
    for name in arguments.jobs or JOBS:
        row = rows[name] = compile_job(JOBS[name], chip, devices)
        solvers = ", ".join(f"{calls} x {solver}" for solver, calls in (row["solvers"] | row["collectives"]).items())
        print(
            f"{name:22}{row['compile_cpu_s']:8.1f} s{row['memory_bytes'] / 2**20:8.0f} MiB{row['branches']:10}"
            f"{time_text(row)}  {solvers}",
            flush=True,
        )
        if "with_refreshes_s" in row:
            print(f"    with its refreshes, a mean step takes {1e3 * row['with_refreshes_s']:.3f} ms")
        for miss in misses(JOBS[name], row, rows, arguments.chip):
            print(f"    MISSED: it {miss}")
            failed = True
        if arguments.json:
            arguments.json.write_text(json.dumps({"chip": chip.name, "jobs": rows}, indent=1) + "\n")
    return failed


if __name__ == "__main__":
    sys.exit(main())
