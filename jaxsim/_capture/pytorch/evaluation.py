"""The one call of a model that `capture.torch` makes."""

from collections import OrderedDict
from typing import Any

import torch

from jaxsim._capture.choice import LayerSelector
from jaxsim._capture.parts import OutputPart
from jaxsim._capture.pytorch.listener import Listener
from jaxsim._capture.pytorch.modules import module_of, uncompiled, varies_in_train_mode, with_spare_buffers
from jaxsim._capture.suspects import warn_of_train_mode


@uncompiled  # The caller may be a compiled training step, inside which the stance cannot be set.
def output_and_layers(
    model: Any, args: tuple, kwargs: dict[str, Any], layers: LayerSelector, output_part: OutputPart
) -> tuple[Any, OrderedDict[str, Any]]:
    """Call the model uncompiled and without gradients, and leave it as it was."""
    root = module_of(model)
    listener = Listener(root, layers, output_part)
    listener.start(args, kwargs)
    with listener.attached(), with_spare_buffers(root), torch.compiler.set_stance("force_eager"), torch.no_grad():
        output = model(*args, **kwargs)
    listener.finish(output, is_whole_model=root is model)
    modules = listener.tree.modules
    warn_of_train_mode([name for name, module in modules.items() if module.training and varies_in_train_mode(module)])
    return output, listener.layers
