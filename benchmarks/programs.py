"""The chips for which JAX can compile without a device, and the work that a program would give them."""

import math
import re
from collections import Counter
from dataclasses import dataclass
from functools import partial

from jax.experimental.topologies import get_topology_desc
from jax.extend.core import jaxprs_in_params
from jax.interpreters.partial_eval import dce_jaxpr

_H100 = """
platform_name: "CUDA"  device_description_str: "NVIDIA H100 80GB HBM3"  dnn_version_info { major: 9 minor: 10 }
gpu_device_info {
  cuda_compute_capability { major: 9 }  core_count: 132  fpus_per_core: 128  clock_rate_ghz: 1.98
  threads_per_warp: 32  threads_per_block_limit: 1024  threads_per_core_limit: 2048
  registers_per_core_limit: 65536  registers_per_block_limit: 65536
  shared_memory_per_block: 49152  shared_memory_per_block_optin: 232448  shared_memory_per_core: 233472
  block_dim_limit_x: 2147483647  block_dim_limit_y: 65535  block_dim_limit_z: 65535
  l2_cache_size: 52428800  memory_bandwidth: 3352320000000  device_memory_size: 84942979072
}"""


@dataclass
class Chip:
    name: str
    platform: str
    topology: object
    environment: dict

    def devices(self):
        return self.topology().devices


CHIPS = {
    "h100": Chip(
        "an H100",
        "cuda",
        partial(get_topology_desc, "h100", "cuda", target_config=_H100, topology="1x1x8"),
        dict(JAXSIM_HARDWARE="gpu", JAX_SKIP_CUDA_CONSTRAINTS_CHECK="1", XLA_FLAGS="--xla_gpu_autotune_level=0"),
    ),
    "tpu": Chip(
        "a TPU v5e",
        "tpu",
        partial(get_topology_desc, "v5e:2x2", "tpu"),
        dict(
            JAXSIM_HARDWARE="tpu",
            TPU_SKIP_MDS_QUERY="1",  # or the TPU library would call a cloud's metadata server
            TPU_ACCELERATOR_TYPE="v5litepod-4",
            TPU_WORKER_HOSTNAMES="localhost",
            TPU_LOG_DIR="disabled",
        ),
    ),
}


def steps(jaxpr, platform):
    """Each operation that the results need, and how often it runs. A branch or a `while` counts once."""
    return _steps(dce_jaxpr(jaxpr, [True] * len(jaxpr.outvars))[0], platform, 1)


def _steps(jaxpr, platform, times):
    for step in jaxpr.eqns:
        yield step, times
        inner = list(jaxprs_in_params(step.params))
        if platforms := step.params.get("branches_platforms"):
            inner = [
                next(own for own, names in zip(inner, platforms, strict=True) if platform in (names or [platform]))
            ]
        for own in inner:
            yield from _steps(own, platform, times * (step.params["length"] if step.primitive.name == "scan" else 1))


def solvers_of(jaxpr, platform):
    """The calls of each solver, by the shape that it gets."""
    solvers = Counter()
    for step, times in steps(jaxpr, platform):
        if step.primitive.name in ("eigh", "svd", "qr", "tridiagonal", "cholesky", "triangular_solve", "lu"):
            solvers[f"{step.primitive.name}{list(step.invars[0].aval.shape)}"] += times
    return dict(solvers)


def collectives(compiled):
    """The kind of each exchange between devices in a compiled program, and the entries of its largest array."""
    kinds = "all-reduce|reduce-scatter|all-gather|collective-permute|all-to-all"
    found = []
    for shapes, kind in re.findall(rf"^\s+(?:ROOT )?%\S+ = (.*?) ({kinds})(?:-start)?\(", compiled.as_text(), re.M):
        sizes = (math.prod(map(int, re.findall(r"\d+", shape))) for shape in re.findall(r"\[([\d,]*)\]", shapes))
        found.append((kind, max(sizes)))
    return found
