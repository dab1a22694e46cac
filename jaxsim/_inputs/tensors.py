"""Prepares PyTorch's tensors for JAX or NumPy. Importing this module does not need PyTorch."""

from typing import Any

import jax
import jax.numpy as jnp

from jaxsim._hardware import has_gpu, share_with_pytorch
from jaxsim._warn import warn

# XLA refuses a GPU buffer whose address is not a multiple of this many bytes, as that of a view at an offset may be.
_ALIGNMENT = 256


def is_torch_tensor(x: Any) -> bool:
    """Return whether `x` is a `torch.Tensor`, without importing PyTorch."""
    return any(cls.__module__ == "torch" and cls.__name__ == "Tensor" for cls in type(x).__mro__)


def dense(x: Any) -> Any:
    """Convert a sparse or quantised tensor to an ordinary one. Any other tensor is returned as it is."""
    return x.dequantize() if x.is_quantized else x.to_dense()


def as_plain_tensor(x: Any, name: str) -> Any:
    """Return `x` as a dense tensor that holds its own values, or raise an error that says how to make one."""
    import torch

    if x.is_nested:
        raise TypeError(f"{name} is a nested tensor. Pass its to_padded_tensor(0), and what counts as mask=.")
    if x.layout != torch.strided:
        raise TypeError(f"{name} has the layout {x.layout}. Pass its to_dense().")
    if x.is_meta:
        raise TypeError(f"{name} is on the meta device, so it has no values. Load the model's weights first.")
    if hasattr(x, "full_tensor"):
        raise TypeError(f"{name} is a distributed tensor. Pass its full_tensor(), which every rank must call.")
    return dense(x).resolve_neg().resolve_conj()


def can_stay_on_its_card(x: Any) -> bool:
    """Return whether `x` is a tensor on a GPU on which JAX runs too.

    A tensor on any other GPU draws a warning, since it will take the slow way through the host.
    """
    if not getattr(x, "is_cuda", False):
        return False
    share_with_pytorch(x.get_device())
    if has_gpu(x.get_device()):
        return True
    warn(
        f"A tensor is on {x.device}, where JAX does not run, so it is copied through the host. To compute on the GPU, "
        "install jaxsim with the extra 'cuda13' or 'cuda12', as torch.version.cuda says; otherwise pass tensor.cpu()."
    )
    return False


def is_in_backward() -> bool:
    """Return whether PyTorch is in a backward pass, where checkpointing runs parts of a model again."""
    from torch.utils.module_tracker import ModuleTracker

    return ModuleTracker().is_bw


def borrowed(x: Any) -> jax.Array:
    """Return the tensor as a JAX array on the same device, which shares the tensor's memory where it can."""
    import torch

    x = x.detach().contiguous()
    is_misaligned = x.is_cuda and x.data_ptr() % _ALIGNMENT != 0
    if x.is_pinned() or is_misaligned:  # JAX would take pinned host memory for a GPU's.
        x = x.clone()
    with torch.cuda.device_of(x):  # PyTorch exports only from its current GPU.
        return jnp.from_dlpack(x)
