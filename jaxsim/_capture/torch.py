"""Capture for PyTorch, by forward hooks."""

from collections import OrderedDict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from jaxsim._capture.choice import LayerSelector
from jaxsim._capture.parts import OutputPart
from jaxsim._extras import requires_extra

if TYPE_CHECKING:
    from torch.nn import Module


def torch(
    model: "Module | Callable[..., Any]",
    *args: Any,
    layers: LayerSelector = None,
    output_part: OutputPart = None,
    with_output: bool = False,
    **kwargs: Any,
) -> Any:
    """Call a PyTorch module, and return the activations of its submodules, named as in `named_modules`.

    The model runs without gradients; `hooks` keeps them. A typical call is
    `capture.torch(model.eval(), images, layers=capture.blocks)`.

    The activations are copies, so a later in-place operation does not change them. Nested tensors and packed sequences
    come padded, with the samples first. A compiled model runs uncompiled, and has the names that it had before it was
    compiled. `DataParallel` runs on its first device alone. In train mode, BatchNorm's statistics stay as they are.

    The names lack the parts that `checkpoint_wrapper` and FSDP add, but keep the "module." of
    `DistributedDataParallel`, as its `state_dict` does. A module that passes on a dict gives the first array of floats
    that it has added or replaced. Convolutional blocks that are chosen beside a transformer's, as in wav2vec2, come as
    (batch, time, channels), so that one `feature_axis` serves all.

    A module with two names is listed under the first. Under the other name, you get the calls that were made by it. If
    one parent calls it by both, the calls are given to the names in their order. That is a guess, so it warns
    unless the names differ only by numbers.

    Args:
        model: The module, or one of its methods, such as `model.encode_image`.
        *args: The model's positional arguments.
        layers: The submodules to capture: a name or shell pattern, a class, a function `f(name, module)` such as
            `blocks`, or a list of those. By default all are captured.
        output_part: Which array to take of a submodule that returns several: an index, a key, or a function
            `f(name, output)`. By default it is the first array of floats.
        with_output: Whether to return the model's own output too, from the same pass.
        **kwargs: The model's keyword arguments.

    Returns:
        An `OrderedDict` of the layers, in the order in which their submodules finish. With `with_output`, a pair of
        the model's output and that `OrderedDict`.

    Raises:
        ModuleNotFoundError: If PyTorch is not installed.
        TypeError: If `model` is neither a PyTorch module nor a method of one.
        ValueError: If a name, pattern or function in `layers` selects nothing, or none of its classes is present; if
            no output is seen for a name or pattern, or for any chosen submodule; or if `output_part` does not fit the
            output of a chosen submodule.

    Warns:
        JaxsimWarning: If dropout or batch statistics are in train mode; if a chosen submodule is left out, because it
            is TorchScript, is not called, or returns no array; if, without `output_part`, one returns several arrays of
            activations or only integers; if a layer's first axis is not the batch; or if `layers` picks among the
            names of a shared module whose order of calls has to be guessed.
    """
    with requires_extra("torch"):
        import torch  # noqa: F401

    from jaxsim._capture.pytorch.evaluation import output_and_layers

    output, activations = output_and_layers(model, args, kwargs, layers, output_part)
    return (output, activations) if with_output else activations


@contextmanager
def hooks(
    model: "Module", *, layers: LayerSelector = None, output_part: OutputPart = None
) -> Iterator[OrderedDict[str, Any]]:
    """Open a context in which each call of a PyTorch module fills a mapping with activations that keep their gradients.

    This is how to take a student's layers: `with capture.hooks(student, layers=capture.blocks) as hidden:`, and then
    `student(x)`. Each call of the model replaces the layers, and they stay in the mapping after the context ends.

    The layers are named as in `named_modules`. They are copies, so a later in-place operation does not change them.
    Nested tensors and packed sequences come padded, with the samples first. `DataParallel` runs on its first device
    alone. A block that LayerDrop skips gives its input. It is an error if a whole list of blocks is skipped at once, as
    two blocks at a rate of 0.1 are in one step of a hundred, or if a block is skipped in a call of a method.

    A compiled model stays compiled: it compiles once more, with the hooks in its graph. The gradients are right under
    checkpointing, `DistributedDataParallel` and FSDP2, also if the loss reads only these layers and not the output.
    For that, under `torch.distributed`, the backward pass also visits the operations up to the model's output. Only
    those of a compiled graph do any work then.

    Args:
        model: The module. If you call one of its methods or submodules instead, each layer holds its latest output.
        layers: The submodules to capture: a name or shell pattern, a class, a function `f(name, module)` such as
            `blocks`, or a list of those. By default all are captured.
        output_part: Which array to take of a submodule that returns several: an index, a key, or a function
            `f(name, output)`. By default it is the first array of floats.

    Yields:
        An `OrderedDict` of the layers, in the order in which their submodules finish. It is empty until the first call.

    Raises:
        ModuleNotFoundError: If PyTorch is not installed.
        TypeError: If `model` is neither a PyTorch module nor a method of one.
        ValueError: On entry, if a name, pattern or function in `layers` selects nothing, or none of its classes is
            present. In a call of the model, if no output is seen for a name or pattern, or for any chosen submodule, or
            if `output_part` does not fit the output of one, or if one is inside a block that was skipped. On exit, if
            the mapping is empty.
        RuntimeError: In the backward pass, if `model` is inside a `DistributedDataParallel` with `static_graph`, and
            the loss does not read the model's output. Pass that wrapper as `model`.

    Warns:
        JaxsimWarning: If a chosen submodule with trainable parameters ran without autograd, as under reentrant gradient
            checkpointing; if one is left out, because it is TorchScript, is not called, or returns no array; if,
            without `output_part`, one returns several arrays of activations or only integers; if a layer's first axis
            is not the batch; or if `layers` picks among the names of a shared module whose order of calls has to be
            guessed.
    """
    with requires_extra("torch"):
        import torch  # noqa: F401

    from jaxsim._capture.pytorch.listener import Listener
    from jaxsim._capture.pytorch.modules import module_of
    from jaxsim._capture.pytorch.training import layers_of_each_call

    with layers_of_each_call(Listener(module_of(model), layers, output_part)) as activations:
        yield activations
    if not activations:
        raise ValueError("No output of the chosen layers was seen. Call the model inside the context.")
