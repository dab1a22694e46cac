"""The losses as functions of PyTorch tensors. JAX computes them, and PyTorch's autograd receives the gradients."""

import functools
from collections import OrderedDict
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp

from jaxsim._extras import needing
from jaxsim._hardware import has_gpu
from jaxsim._warn import warn


def for_torch(loss: Callable[..., Any]) -> Callable[..., Any]:
    """The same loss on PyTorch tensors, or lists and dicts of them, with autograd. It has first derivatives only.

    `loss` is any JAX function that returns a scalar. The value and each gradient are JAX's, on the tensors' own
    device. On a GPU that JAX can use, the tensors stay there; from any other device they go through the CPU.
    Each new shape compiles once, so pad batches to a few lengths. Options pass through:
    `for_torch(alignment_loss)(students, teachers, mask=attention_mask, reduce="tokens").backward()`.
    """
    with needing("torch"):
        import torch

    class Loss(torch.autograd.Function):
        @staticmethod
        def forward(ctx: Any, f: Callable[..., Any], device: Any, *tensors: Any) -> Any:
            arrays = list(map(_to_jax, tensors))
            value, gradients = jax.value_and_grad(f)(arrays) if arrays else (f([]), [])
            # PyTorch may overwrite the tensors once this returns, and JAX reads them in place.
            jax.block_until_ready((value, gradients))
            ctx.save_for_backward(*(torch.from_dlpack(g).to(x.device) for g, x in zip(gradients, tensors, strict=True)))
            return torch.from_dlpack(value).to(device, copy=True)

        @staticmethod
        def backward(ctx: Any, weight: Any) -> Any:  # pyright: ignore[reportIncompatibleMethodOverride]
            if torch.is_grad_enabled():
                raise NotImplementedError("A loss from for_torch has first derivatives only: leave out create_graph.")
            return None, None, *(weight.to(g.device) * g for g in ctx.saved_tensors)

    @functools.wraps(loss)
    def on_tensors(*args: Any, **kwargs: Any) -> Any:
        tensors = _tensors_in((args, kwargs))
        if not tensors:
            raise TypeError(
                "This loss is for PyTorch tensors, and got none. To train on tensors, give them to it before any other "
                "function of jaxsim makes arrays of them. On other arrays, call the loss itself."
            )
        moving = {id(x): x for x in tensors if x.requires_grad and torch.is_grad_enabled()}
        if torch.is_grad_enabled() and not moving:
            warn(
                "No tensor given to this loss requires grad, so it trains nothing. capture.torch and pool give copies "
                "without gradients: take the student's activations from its outputs, or from hooks. To evaluate only, "
                "use torch.no_grad()."
            )

        def f(arrays: list[jax.Array]) -> Any:
            given = dict(zip(moving, arrays, strict=True))
            own = _mapped(lambda x: given[id(x)] if id(x) in given else _to_jax(x), (args, kwargs))
            return jnp.asarray(loss(*own[0], **own[1]))

        # A gradient would underflow in float16 before a GradScaler's factor reached it in the backward pass.
        widened = (x.float() if x.dtype == torch.float16 else x for x in moving.values())
        return Loss.apply(f, [*moving.values(), *tensors][0].device, *widened)

    return torch.compiler.disable(on_tensors)  # it cannot trace JAX


def warn_if_detaching(*inputs: Any, what: str = "This loss") -> None:
    """For a function of JAX's, which no gradient of PyTorch's can pass."""
    if any(x.requires_grad for x in _tensors_in(inputs)):
        warn(
            f"{what} got a PyTorch tensor that requires grad, but it computes in JAX, so no gradient will reach that "
            "tensor. To train it, give jaxsim.objectives.for_torch the loss, or a function that holds all its steps; "
            "otherwise detach the tensor."
        )


def _mapped(f: Callable[[Any], Any], node: Any) -> Any:
    """`f` of each tensor. `jax.tree.map` would sort a dict, and so lose the order of its layers."""
    if isinstance(node, Mapping):
        return (OrderedDict if isinstance(node, OrderedDict) else dict)((k, _mapped(f, x)) for k, x in node.items())
    if isinstance(node, list | tuple):
        entries = [_mapped(f, x) for x in node]
        return getattr(node, "_make", list if isinstance(node, list) else tuple)(entries)
    return f(node) if hasattr(node, "requires_grad") else node


def _tensors_in(tree: Any) -> list[Any]:
    found = []
    _mapped(found.append, tree)
    return found


def _to_jax(x: Any) -> jax.Array:
    x = x.detach() if x.is_cuda and has_gpu(x.get_device()) else x.detach().cpu()
    return jnp.from_dlpack(x.contiguous())
