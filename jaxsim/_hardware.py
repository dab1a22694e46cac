"""All that the library knows of a device, as one value. Kernels that differ by platform choose for themselves."""

import math
import os
import re
import sys
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cache
from typing import Any, cast

import jax
from jax.core import Tracer
from jax.lax import DotAlgorithmPreset

_GIB = 2**30
# However little memory is free, a ceiling is halved only while the budget that goes with it is above this.
_MIN_BUDGET = 2**27
# The least capacity that an accelerator is taken to have. It also serves for one that does not report its memory.
_MIN_CAPACITY = 2 * _GIB
# The memory that JAXSIM_HARDWARE stands for: the three quarters of an 80 GiB H100 that JAX takes by default, and a
# TPU v5e.
_NOMINAL_GIBIBYTES = {"gpu": 60, "tpu": 15}
# The values of `jax_default_matmul_precision` that ask for more digits than the fast products keep.
_HIGH_PRECISIONS = (
    "highest",
    "float32",
    "F32_F32_F32",
    "F64_F64_F64",
    "BF16_BF16_F32_X6",
    "BF16_BF16_F32_X9",
    "TF32_TF32_F32_X3",
)


@jax.tree_util.register_static
@dataclass(frozen=True, eq=False)
class Hardware:
    """The memory, block sizes and fast products of a device.

    It is static, so it is part of the key of every compiled program. It is compared by identity, so the functions of
    this module return one instance for equal values.

    Attributes:
        budget: The bytes of working memory to aim at, if the user gives no limit.
        ceiling: The bytes beyond which no gain in speed is worth more memory.
        capacity: The bytes up to which no job is refused. Unlike `budget` and `ceiling`, it ignores the memory that is
            in use.
        block: The number of a layer's entries that are centred at once, if no centred copy is held.
        tile: The edge length of a tile of a Gram matrix.
        strip: The fewest rows of a tile that still make an efficient product.
        batch: The total number of entries of the cross-covariances that go to a solver at once.
        batches: Whether one large operation is far faster than many small ones, and a copy of the layers is cheap.
        lapack: Whether pivoted QR and the tridiagonal form are available, and factorisations are cheap compared with
            products.
        small_svd: The size of the largest matrix whose SVD beats the polar iteration, without LAPACK.
        three_pass: A fast product that keeps about 16 bits, or None for full precision.
        one_pass: The fastest product that keeps 11 bits or more, or None for full precision.
    """

    budget: int
    ceiling: int
    capacity: int
    block: int
    tile: int
    strip: int
    batch: int
    batches: bool
    lapack: bool
    small_svd: int = 0
    three_pass: DotAlgorithmPreset | None = None
    one_pass: DotAlgorithmPreset | None = None


CPU = Hardware(
    budget=_GIB,  # This is small enough for a laptop, and larger blocks are no faster.
    ceiling=8 * _GIB,
    capacity=8 * _GIB,
    block=2**19,  # A block of this size stays in the cache.
    tile=512,  # So does a tile of this size.
    strip=128,
    batch=2**23,  # LAPACK's threads spin after a call and slow the products down, so a solver gets large batches.
    batches=False,
    lapack=True,
)


@cache
def _accelerator(platform: str, capacity: int, ceiling: int, fast_products: bool, /) -> Hardware:
    """Return the description of a GPU or TPU. The arguments are positional, so that equal ones share a cache entry."""
    hardware = Hardware(
        budget=ceiling // 2,
        ceiling=ceiling,
        capacity=capacity,
        block=2**25,  # Such a block takes far longer to read than a kernel takes to launch.
        tile=2048,  # This gives each of an H100's 132 cores work, and still leaves a triangle of tiles to save.
        strip=256,
        batch=2**26,  # This is a hundred pairs of width 768, or four of width 4,096. Either fills the device.
        batches=True,
        lapack=False,
        small_svd=32 if platform == "gpu" else 0,  # CUDA batches the SVD up to this size.
    )
    if not fast_products:
        return hardware
    three_pass = DotAlgorithmPreset.BF16_BF16_F32_X3
    one_pass = DotAlgorithmPreset.TF32_TF32_F32 if platform == "gpu" else three_pass
    return replace(hardware, three_pass=three_pass, one_pass=one_pass)


@cache
def _of_name(name: str, fast_products: bool) -> Hardware:
    """Return the hardware that a value of JAXSIM_HARDWARE stands for."""
    if name == "cpu":
        return CPU
    if name not in _NOMINAL_GIBIBYTES:
        raise ValueError(f"JAXSIM_HARDWARE must be cpu, gpu or tpu, but is {name!r}.")
    capacity = _NOMINAL_GIBIBYTES[name] * _GIB // 2
    ceiling = capacity
    return _accelerator(name, capacity, ceiling, fast_products)


def _of_device(device: Any, fast_products: bool) -> Hardware:
    """Return the hardware of a JAX device. It has fast products if `fast_products` allows them and they pay there."""
    if device.platform == "cpu":
        return CPU
    capacity, ceiling = _capacity_and_ceiling(device)
    return _accelerator(device.platform, capacity, ceiling, fast_products and _has_fast_products(device))


def _has_fast_products(device: Any) -> bool:
    """Return whether the device is a TPU, or an NVIDIA card from Ampere (compute capability 8) on at full rate.

    The tensor cores of a GeForce card or an L40 have half the rate, so three passes are slower than float32.
    """
    compute_capability = getattr(device, "compute_capability", "")
    is_ampere_or_later = bool(re.fullmatch(r"([89]|\d\d)\.\d+", compute_capability))
    return device.platform == "tpu" or (is_ampere_or_later and not re.search(r"GeForce|\bL40\b", device.device_kind))


def _capacity_and_ceiling(device: Any) -> tuple[int, int]:
    """Return `Hardware.capacity` and `Hardware.ceiling` for an accelerator.

    Half of what JAX may allocate is left to the inputs and the user's model. All hosts must make the same plan, so
    that amount is rounded to whole GiB, and free memory is considered only if there is a single host.
    """
    stats = device.memory_stats() or {}
    allocatable = round(stats.get("bytes_limit", 0) / _GIB) * _GIB
    capacity = max(allocatable // 2, _MIN_CAPACITY)
    ceiling = capacity
    if "bytes_limit" in stats and jax.process_count() == 1:
        free = stats["bytes_limit"] - stats.get("bytes_in_use", 0)
        unused_pool = stats.get("pool_bytes", 0) - stats.get("bytes_in_use", 0)
        free = min(free, max(unused_pool, 0) + _left_by_pytorch(device))
        # The ceiling falls in halves, since each of its values compiles its own programs.
        while ceiling > max(free, 2 * _MIN_BUDGET):
            ceiling //= 2
    return capacity, ceiling


def _left_by_pytorch(device: Any) -> float:
    """Return the bytes of a card that nobody holds, if PyTorch runs there too. JAX counts only its own."""
    torch = sys.modules.get("torch")
    if torch is None or device.platform != "gpu" or not torch.cuda.is_initialized():
        return math.inf
    free, _ = torch.cuda.mem_get_info(device.local_hardware_id)
    return free


def hardware_of(arrays: Iterable[Any]) -> Hardware:
    """Return the hardware to plan for.

    That is the one that JAXSIM_HARDWARE names, or else that of the first of the `arrays` that is committed to a
    device, or else that of JAX's default device.
    """
    fast_products = cast(Any, jax.config).jax_default_matmul_precision not in _HIGH_PRECISIONS
    if name := os.environ.get("JAXSIM_HARDWARE"):
        return _of_name(name, fast_products)
    for x in arrays:
        if is_committed(x):
            device = next(iter(x.sharding.addressable_devices))
            return _of_device(device, fast_products)
    return _of_device(default_device(), fast_products)


def default_device() -> Any:
    """Return JAX's default device. The setting for it may be a device, the name of a platform, or None."""
    setting = cast(Any, jax.config).jax_default_device
    if setting is None or isinstance(setting, str):
        return jax.local_devices(backend=setting)[0]
    return setting


def can_call_back() -> bool:
    """Return whether a running program can call Python.

    It does so through JAX's CPU backend, which JAX_PLATFORMS can leave out.
    """
    platforms = cast(Any, jax.config).jax_platforms
    return not platforms or "cpu" in platforms


def share_with_pytorch(number: int) -> None:
    """Keep JAX from taking most of this card's memory, and under torchrun from starting on the other ranks' cards.

    What the user has set stays. Once JAX has started, neither setting has any effect.
    """
    if not ("XLA_PYTHON_CLIENT_MEM_FRACTION" in os.environ or "XLA_CLIENT_MEM_FRACTION" in os.environ):
        os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    if "LOCAL_RANK" in os.environ and jax.config.read("jax_cuda_visible_devices") == "all":
        jax.config.update("jax_cuda_visible_devices", str(number))


def has_gpu(number: int) -> bool:
    """Return whether JAX runs on the card that CUDA knows by this number."""
    return any(device.platform == "gpu" and device.local_hardware_id == number for device in jax.local_devices())


def is_committed(x: Any) -> bool:
    """Return whether `x` is a concrete JAX array that is tied to its devices, as `jax.device_put` ties one."""
    return isinstance(x, jax.Array) and not isinstance(x, Tracer) and x.committed
