"""Converts and checks single arrays from any framework."""

from collections.abc import Mapping
from functools import cache
from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import Tracer
from jax.experimental import multihost_utils

from jaxsim._hardware import is_committed
from jaxsim._inputs.tensors import as_plain_tensor, borrowed, can_stay_on_its_card, is_torch_tensor

AnyArray = jax.Array | np.ndarray


def to_numpy(x: Any) -> np.ndarray:
    """Convert a PyTorch tensor, a pandas object, an array on many hosts, or anything that NumPy reads to NumPy.

    A tensor of floats narrower than float32 becomes float32.
    """
    if hasattr(x, "detach"):
        x = x.detach().cpu()
        if x.is_floating_point() and x.element_size() < 4:
            x = x.float()
        return x.numpy()
    if isinstance(x, jax.Array) and not (x.is_fully_addressable or x.is_fully_replicated):
        return multihost_utils.process_allgather(x, tiled=True)
    return np.asarray(x)


def to_host(x: Any) -> np.ndarray:
    """Convert `x` to NumPy for storage. Unlike in `to_numpy`, a tensor of half precision keeps its dtype."""
    if str(getattr(x, "dtype", "")) in ("torch.bfloat16", "torch.float16"):
        import torch

        # PyTorch cannot export bfloat16 to NumPy, so the bits travel as integers.
        bits = x.detach().cpu().view(torch.int16).numpy()
        return bits.view(jnp.dtype(str(x.dtype).removeprefix("torch.")))
    return to_numpy(x)


def is_mapping(x: Any) -> bool:
    """Return whether `x` is a mapping, or acts as one.

    Some libraries' caches of activations have `keys` and `items` without being a `Mapping`. A pandas table has those
    methods too, but it is an array.
    """
    return isinstance(x, Mapping) or (hasattr(x, "keys") and hasattr(x, "items") and not hasattr(x, "__array__"))


def as_dense(x: Any, name: str) -> Any:
    """Return `x` in a form that `to_numpy` can read, or raise an error that says how to convert it."""
    if is_torch_tensor(x):
        return as_plain_tensor(x, name)
    for method in ("toarray", "todense"):
        if hasattr(x, method):
            raise TypeError(f"{name} is a sparse matrix. Pass its {method}(), or stream it in dense batches of rows.")
    return x


def as_array(x: Any, name: str, *, allow_empty: bool = False) -> AnyArray:
    """Return `x` as a real JAX or NumPy array with at least one axis. Nothing is copied to a device yet."""
    if isinstance(x, np.ma.MaskedArray):
        if np.ma.is_masked(x):
            raise TypeError(f"{name} is a NumPy masked array. Pass its .data, and the samples that count as mask=.")
        x = x.data
    if not isinstance(x, jax.Array | np.ndarray):
        x = _convert_array_like(x, name)
    dtype = x.dtype
    if problem := _dtype_problem(dtype):
        raise TypeError(f"{name} {problem}")
    if not allow_empty or x.ndim == 0:
        require_entries(x, name)
    return x if dtype.isnative else x.astype(dtype.newbyteorder("="))


def _convert_array_like(x: Any, name: str) -> np.ndarray:
    """Convert a tensor, a table or nested lists of numbers to NumPy. Refuse scalars and sets of layers."""
    if is_mapping(x) or (isinstance(x, list | tuple) and any(getattr(entry, "ndim", 0) for entry in x)):
        raise TypeError(
            f"{name} must be one array, but is a {type(x).__name__} of arrays. "
            "Use jaxsim.pairwise for sets of layers, or as a loss, objectives.alignment_loss."
        )
    x = as_dense(x, name)
    try:
        values = to_numpy(x)
        if values.dtype == object and hasattr(x, "to_numpy"):  # A pandas table has nullable or mixed columns.
            values = cast(Any, x).to_numpy(dtype=float, na_value=np.nan)
    except ValueError as error:
        raise TypeError(f"{name} must be an array of numbers: {error}") from None
    if values.ndim == 0:
        raise TypeError(f"{name} must be an array with samples first, but is {type(x).__name__}.")
    return values


@cache
def _dtype_problem(dtype: np.dtype) -> str | None:
    """Return why `dtype` is refused, as the end of an error message, or None if it is accepted."""
    if jnp.issubdtype(dtype, jnp.complexfloating):
        return f"is complex ({dtype}). Pass real and imaginary parts as separate features."
    if jnp.issubdtype(dtype, jnp.number) or dtype == np.bool_:
        return None
    problem = f"must hold numbers, but has dtype {dtype}."
    if dtype == "V2":
        problem += " That is how numpy.load reads bfloat16: use jaxsim.io.load."
    return problem


def require_entries(x: AnyArray, name: str) -> None:
    """Raise a ValueError if `x` is a scalar or is empty."""
    shape = x.shape
    if not shape or 0 in shape:
        raise ValueError(f"{name} has shape {shape}; it needs at least one sample and one feature.")


def as_activations(x: Any, name: str, *, allow_empty: bool = False) -> AnyArray:
    """Convert a layer as `as_array` does, but keep a PyTorch tensor on its GPU, where it also keeps a half dtype."""
    if isinstance(x, AnyArray):
        return as_array(x, name, allow_empty=allow_empty)
    x = as_dense(x, name)
    if can_stay_on_its_card(x) and x.is_floating_point() and x.element_size() in (2, 4):
        # PyTorch may overwrite the tensor while JAX's work is still queued, so copy it on the GPU and wait for that.
        with jax.ensure_compile_time_eval():
            view = borrowed(x)
            x = jax.device_put(view, view.sharding, may_alias=False).block_until_ready()
    return as_array(x, name, allow_empty=allow_empty)


def colocate(tree: Any) -> Any:
    """Move arrays that are committed to different devices, so that one program can take them all.

    If each array is on one device, they move to the first accelerator among those devices. If some array is on a
    mesh, the arrays on one device become NumPy arrays, which are committed to no device.
    """
    committed = [x for x in jax.tree.leaves(tree) if is_committed(x)]
    if len({frozenset(x.sharding.device_set) for x in committed}) < 2:
        return tree
    if any(len(x.devices()) > 1 for x in committed):
        return jax.tree.map(lambda x: np.asarray(x) if is_committed(x) and len(x.devices()) == 1 else x, tree)
    devices = [device for x in committed for device in x.devices()]
    accelerators = [device for device in devices if device.platform != "cpu"]
    target = accelerators[0] if accelerators else devices[0]
    return jax.tree.map(lambda x: jax.device_put(x, target) if is_committed(x) else x, tree)


def as_mask(mask: Any) -> AnyArray | None:
    """Return a boolean array that is True where `mask` is above 0. Refuse values that show it to be something else."""
    if mask is None:
        return None
    mask = as_array(mask, "mask")
    if mask.dtype == bool:
        return mask
    if not is_traced(mask) and getattr(mask, "is_fully_addressable", True):
        _require_mask_values(np.asarray(mask))
    return mask > 0


def _require_mask_values(values: np.ndarray) -> None:
    if values.min() < 0 and values.max() == 0:
        raise ValueError(
            "mask counts where it is above 0, so nothing would count. For an additive attention mask, pass mask == 0."
        )
    # With two axes, such integers are more likely the ids of packed sequences, which do mark the padding by 0.
    if values.dtype.kind in "iu" and values.ndim == 1 and len(np.unique(values[values > 0])) > 1:
        raise ValueError(
            "mask holds integers that look like lengths or indices. For the lengths of sequences, pass "
            "np.arange(positions) < lengths[:, None]. If every entry above 0 is to count, pass mask > 0."
        )


def compute_dtype(*arrays: AnyArray) -> np.dtype:
    """Return the dtype to compute in: float64 if x64 is on and an input is 64 bits wide, and otherwise float32."""
    has_64_bits = any(x.dtype.itemsize >= 8 for x in arrays)
    return np.dtype(jax.dtypes.canonicalize_dtype(np.float64 if has_64_bits else np.float32))


def loses_digits(x: AnyArray) -> bool:
    """Return whether `x` is a host array that holds more digits than the dtype that it will be computed in."""
    if not isinstance(x, np.ndarray):
        return False
    # float32 has 24 significant bits, so an integer of 4 bytes is too wide for it already.
    too_many_bytes = 4 if x.dtype.kind in "iu" else 8
    return x.dtype.itemsize >= too_many_bytes and compute_dtype(x) == np.float32


def is_traced(*trees: Any) -> bool:
    """Return whether any leaf of the pytrees is a tracer."""
    return any(isinstance(leaf, Tracer) for leaf in jax.tree.leaves(trees))


def is_on_the_host(x: Any) -> bool:
    """Return whether `x` is in the host's memory. Reading any other array would wait for its device."""
    if isinstance(x, np.ndarray):
        return True
    return isinstance(x, jax.Array) and not is_traced(x) and [device.platform for device in x.devices()] == ["cpu"]


def is_vmapped(x: Any) -> bool:
    """Return whether `x` is batched by a `vmap`.

    A `vmap` applies the batching rule of a function as soon as that is called, so this passes `x` through an identity
    function whose rule records that it ran. A `vmap` outside a `jit` or a `scan` is not seen.
    """
    rule_ran = False
    identity = jax.custom_batching.custom_vmap(lambda x: x)

    @identity.def_vmap
    def batching_rule(axis_size: int, in_batched: list[Any], x: Any) -> tuple[Any, Any]:
        nonlocal rule_ran
        rule_ran = True
        return x, in_batched[0]

    identity(jax.lax.stop_gradient(x))
    return rule_ran
