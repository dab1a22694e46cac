"""Finding the tensors in a call's arguments, and handing them to JAX. This file does not need PyTorch."""

from collections import OrderedDict, UserDict, defaultdict
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import jax

from jaxsim._inputs.tensors import borrowed, can_stay_on_its_card
from jaxsim._warn import warn

_DETACHES = (
    "got a PyTorch tensor that requires grad, but it computes in JAX, so no gradient would reach that tensor. To train "
    "it, give jaxsim.objectives.for_torch the loss, or a function that holds all its steps. Otherwise detach the tensor"
)


def is_tensor(x: Any) -> bool:
    """Return whether `x` is a PyTorch tensor, without importing PyTorch."""
    return hasattr(x, "requires_grad")


def refuse_detaching(*inputs: Any) -> None:
    """Raise a TypeError if a loss would cut a tensor off from PyTorch's gradients, while those are enabled."""
    if _requires_grad(inputs):
        import torch

        if torch.is_grad_enabled():
            raise TypeError(f"This loss {_DETACHES}, or use torch.no_grad().")


def warn_if_detaching(x: Any, what: str) -> None:
    """Warn if the function that `what` names cuts a tensor in `x` off from PyTorch's gradients."""
    if _requires_grad(x):
        warn(f"{what} {_DETACHES}.")


def _requires_grad(node: Any) -> bool:
    leaves = []
    map_leaves(leaves.append, node)
    return any(is_tensor(x) and x.requires_grad for x in leaves)


def map_leaves(f: Callable[[Any], Any], node: Any, keep_classes: bool = False) -> Any:
    """Apply `f` to every leaf of nested lists, tuples and mappings, and of this library's pytrees.

    `jax.tree.map` would sort a dict, and so lose the order of its layers. With `keep_classes`, a subclass of `dict`
    stays one, as a user's function may expect.
    """
    if isinstance(node, Mapping):
        children = {key: map_leaves(f, child, keep_classes) for key, child in node.items()}
        if keep_classes and isinstance(node, defaultdict):
            return defaultdict(node.default_factory, children)
        if keep_classes and isinstance(node, dict | UserDict):
            return type(node)(children)
        return OrderedDict(children) if isinstance(node, OrderedDict) else children
    if isinstance(node, list | tuple):
        children = [map_leaves(f, child, keep_classes) for child in node]
        make_named_tuple = getattr(node, "_make", None)
        if make_named_tuple is not None:
            return make_named_tuple(children)
        return children if isinstance(node, list) else tuple(children)
    if is_jaxsim_pytree(node):
        return jax.tree.map(f, node)
    return f(node)


def is_jaxsim_pytree(x: Any) -> bool:
    """Return whether `x` is one of this library's states or results, whose arrays are tensors on PyTorch's side."""
    return type(x).__module__.startswith("jaxsim.") and not jax.tree_util.all_leaves([x])


def common_device(tensors: Iterable[Any]) -> Any:
    """Return where JAX should read these tensors: on the first of their GPUs that JAX can use, or else on the host."""
    for tensor in tensors:
        if can_stay_on_its_card(tensor):
            return tensor.device
    return "cpu"


def to_jax(x: Any, device: Any) -> jax.Array:
    """Return a tensor as a JAX array on the `common_device`. The two share their memory where JAX can read it."""
    return borrowed(x.detach().to(device))
