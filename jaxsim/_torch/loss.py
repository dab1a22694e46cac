"""A JAX loss as a PyTorch module. Importing this file needs PyTorch."""

from collections.abc import Callable
from functools import partial, update_wrapper
from typing import Any

import torch

from jaxsim._inputs.arrays import as_mask, to_numpy
from jaxsim._inputs.mistakes import warn_if_mask_holds_weights
from jaxsim._torch.autograd import Bridge
from jaxsim._torch.group import GroupBridge
from jaxsim._torch.padding import Padding
from jaxsim._torch.step import Step, is_built_in, is_jitted
from jaxsim._training.whole import WholeBatch


class TorchLoss(torch.nn.Module):
    """The module that `objectives.for_torch` returns. It takes the arguments of the loss, with tensors as arrays."""

    def __init__(self, loss: Callable[..., Any], has_aux: bool, group: Any) -> None:
        super().__init__()
        update_wrapper(self, loss, assigned=("__name__", "__qualname__", "__doc__"), updated=())
        # What a `partial` holds joins the arguments of each call, where its options and tensors can be seen.
        bound = partial(loss)
        self.loss = bound.func
        self.bound_args = bound.args
        self.bound_kwargs = bound.keywords
        self.padding = Padding()

        is_pure = is_built_in(self.loss) or is_jitted(self.loss)
        if group is None:
            self.bridge = Bridge(Step(self.loss, has_aux, is_pure))
        else:
            self.bridge = GroupBridge(self.loss, has_aux, is_pure, group)

    def extra_repr(self) -> str:
        return getattr(self, "__name__", "")

    @torch.compiler.disable  # PyTorch's compiler cannot trace JAX.
    def forward(self, *args: Any, **kwargs: Any) -> Any:  # pyright: ignore[reportIncompatibleMethodOverride]
        """Return the value of the loss as a tensor, and with `has_aux` its other results too."""
        args = self.bound_args + args
        kwargs = self.bound_kwargs | kwargs
        if is_built_in(self.loss) or isinstance(self.loss, WholeBatch):
            args, kwargs = self.padding(self.loss, args, _with_checked_mask(kwargs))
        return self.bridge(*args, **kwargs)


def _with_checked_mask(kwargs: dict[str, Any]) -> dict[str, Any]:
    """Check a mask of numbers that is given to a built-in loss, and return `kwargs` with a boolean mask in its place.

    The check happens here because the compiled step could not see the mask's values.
    """
    mask = kwargs.get("mask")
    if not isinstance(mask, torch.Tensor) or mask.dtype == torch.bool:
        return kwargs
    try:
        values = to_numpy(mask)
    except RuntimeError:  # Under a transformation of torch.func, not even PyTorch shows the values.
        return kwargs
    if values.size:
        as_mask(values)  # This call is only to refuse an additive attention mask, or lengths.
        warn_if_mask_holds_weights(values)
    return kwargs | {"mask": mask > 0}
