"""What `capture.hooks` does around each call of a model that is being trained."""

from collections import OrderedDict
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from jaxsim._capture.parts import arrays_in
from jaxsim._capture.pytorch import distributed
from jaxsim._capture.pytorch.listener import Listener
from jaxsim._capture.pytorch.modules import is_trainable, uncompiled
from jaxsim._capture.pytorch.taps import attach_in_backward
from jaxsim._inputs.names import listed
from jaxsim._warn import warn


@contextmanager
def layers_of_each_call(listener: Listener) -> Iterator[OrderedDict[str, Any]]:
    """Yield the listener's layers, which each call of its model fills until the context ends."""
    root = listener.model
    wrapper_at_entry = distributed.running_wrapper()

    # A copy of the model has these hooks too, so both check which module they are called for.
    @uncompiled
    def before_model(module: Any, args: tuple, kwargs: dict) -> None:
        if module is root:
            listener.start(args, kwargs)

    @uncompiled
    def after_model(module: Any, args: tuple, output: Any) -> None:
        if module is root:
            listener.finish(output)
            if torch.is_grad_enabled():
                _prepare_backward(listener, output, wrapper_at_entry)

    with (
        listener.attached(),
        root.register_forward_pre_hook(before_model, with_kwargs=True),
        root.register_forward_hook(after_model),
    ):
        yield listener.layers


def _prepare_backward(listener: Listener, output: Any, wrapper_at_entry: Any) -> None:
    """See to it that the layers of this call get the right gradients.

    `wrapper_at_entry` is the `DistributedDataParallel` inside whose forward pass the context was opened. The loss is
    then computed in there too, and leaves as that wrapper's output.
    """
    layers = listener.layers
    detached = [name for name, x in layers.items() if not x.requires_grad and is_trainable(listener.module_of(name))]
    if detached:
        warn(
            f"No gradient can pass through {listed(detached)}, which ran without autograd. With gradient "
            "checkpointing, pass use_reentrant=False, or capture the module around the checkpoint."
        )

    outputs = _tracked(output)
    if distributed.is_distributed() and outputs:
        layers.update({name: distributed.tied(x, outputs) for name, x in layers.items()})
        wrapper = distributed.running_wrapper()
        if wrapper is not None and wrapper is not wrapper_at_entry and wrapper.static_graph:
            distributed.require_a_gradient(outputs)
    if listener.ran_compiled:
        attach_in_backward(listener.taps, listener.output_part, listener.log, _tracked(layers) + outputs)


def _tracked(node: Any) -> list[torch.Tensor]:
    """Return the tensors in nested containers that autograd has computed, with the scalars among them."""
    return [x for x in arrays_in(node, with_scalars=True) if getattr(x, "grad_fn", None) is not None]
