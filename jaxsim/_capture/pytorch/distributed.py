"""Makes the gradient of a hooked layer pass through the model's output, as DDP and FSDP need.

Both follow the backward pass from the output. DDP waits for every parameter that leads to it, and FSDP gathers a
block's weights again only when the block's output is reached. A loss on an inner layer alone would pass them by.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel


def is_distributed() -> bool:
    return torch.distributed.is_available() and torch.distributed.is_initialized()


def tied(layer: Any, outputs: Sequence[torch.Tensor]) -> Any:
    """Return the layer, such that a backward pass from it also runs through the `outputs`."""
    if not (isinstance(layer, torch.Tensor) and layer.requires_grad):
        return layer
    return _Tie.apply(layer, *outputs)


class _Tie(torch.autograd.Function):
    """The outputs get an undefined gradient. Autograd visits their operations for it, but computes nothing."""

    @staticmethod
    def forward(ctx: Any, layer: torch.Tensor, *outputs: torch.Tensor) -> torch.Tensor:
        ctx.output_count = len(outputs)
        return layer.detach()

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> Any:  # pyright: ignore[reportIncompatibleMethodOverride]
        return gradient, *[None] * ctx.output_count


def running_wrapper() -> DistributedDataParallel | None:
    """Return the `DistributedDataParallel` whose forward pass is running, if any."""
    return DistributedDataParallel._get_active_ddp_module()


def require_a_gradient(outputs: Sequence[torch.Tensor]) -> None:
    """Refuse a backward pass in which the loss reads none of these outputs of a model inside a static DDP.

    With `static_graph`, DDP averages the gradients only if the pass runs through its own output, which a hook on the
    model inside cannot reach.
    """

    def check(gradients: Sequence[torch.Tensor | None]) -> None:
        if all(gradient is None for gradient in gradients):
            raise RuntimeError(
                "With static_graph=True, DistributedDataParallel would not average the gradients of a loss that reads "
                "only hooked layers. Give capture.hooks the DistributedDataParallel itself, not the model inside it."
            )

    torch.autograd.graph.register_multi_grad_hook(outputs, check)
