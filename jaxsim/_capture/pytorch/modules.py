"""The names of a model's submodules, and what their classes and attributes tell."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, TypeVar, cast

import torch

from jaxsim._capture.choice import LayerChoice, ModuleTree, module_and_call

F = TypeVar("F", bound=Callable[..., Any])

# `torch.compile`, `checkpoint_wrapper` and the first FSDP each add such a part to the paths of what they wrap.
_WRAPPERS = ("_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module")


def module_of(model: Any) -> torch.nn.Module:
    """Return the PyTorch module that `model` is, or is a method of."""
    module, _ = module_and_call(model)
    if not hasattr(module, "named_modules"):
        raise TypeError(
            f"The model must be a PyTorch module or one of its methods, but is a {type(model).__name__}. Pass the "
            "module itself, and its arguments after it."
        )
    return module


def tree_of(model: torch.nn.Module, choice: LayerChoice) -> ModuleTree:
    """Return the model's submodules. Their names lack what wrappers add to them, unless a pattern names that."""
    left_out = {wrapper for wrapper in _WRAPPERS if not any(wrapper in pattern for pattern in choice.patterns)}
    modules_by_name = {}
    for path, module in model.named_modules(remove_duplicate=False):
        parts = [part for part in path.split(".") if part not in left_out]
        modules_by_name[".".join(parts)] = module
    del modules_by_name[""]  # This is the model itself.

    tree = ModuleTree(separator=".")
    first_name_by_id: dict[int, str] = {}
    for name, module in modules_by_name.items():
        first_name = first_name_by_id.setdefault(id(module), name)
        tree.first_names[name] = first_name
        if first_name == name and _has_forward(module):
            tree.modules[name] = module
    return tree


def _has_forward(module: torch.nn.Module) -> bool:
    """Return whether a module defines `forward`. A list or dict of modules does not, and is never called."""
    owners = (module, *type(module).__mro__)
    return any("forward" in vars(owner) for owner in owners if owner is not torch.nn.Module)


def is_script(module: torch.nn.Module) -> bool:
    return isinstance(module, torch.jit.ScriptModule)


def is_trainable(module: torch.nn.Module) -> bool:
    return any(parameter.requires_grad for parameter in module.parameters())


def is_time_first(module: torch.nn.Module) -> bool:
    return getattr(module, "batch_first", True) is False


def has_channels_first(module: torch.nn.Module, output_shape: tuple[int, ...]) -> bool:
    """Return whether a module computes by convolutions over time alone, and returns (batch, channels, time)."""
    channels = [inner.out_channels for inner in module.modules() if isinstance(inner, torch.nn.Conv1d)]
    return output_shape[1] in channels and not has_features_last(module)


def has_features_last(module: torch.nn.Module) -> bool:
    return any(isinstance(inner, torch.nn.Linear) for inner in module.modules())


def has_layer_drop(module: torch.nn.Module) -> bool:
    """Return whether a module skips blocks at random, by the names that transformers and torchaudio give that rate."""
    owners = (module, getattr(module, "config", None))
    rates = [getattr(owner, name, 0) for owner in owners for name in ("layerdrop", "layer_drop")]
    return module.training and any(isinstance(rate, float) and rate > 0 for rate in rates)


def varies_in_train_mode(module: torch.nn.Module) -> bool:
    """Return whether train mode makes a module random, or dependent on the batch."""
    if getattr(module, "track_running_stats", False):
        return True
    class_name = type(module).__name__
    if "Drop" in class_name or "Stochastic" in class_name:
        rates = [getattr(module, "p", getattr(module, "drop_prob", 1))]
    else:
        rates = [value for name, value in vars(module).items() if name.endswith("dropout")]
    return any(isinstance(rate, int | float) and rate != 0 for rate in rates)


@contextmanager
def on_one_device(model: torch.nn.Module) -> Iterator[None]:
    """Make `DataParallel` run on its first device alone, since its replicas would each show a part of the batch."""
    with ExitStack() as cleanup:
        for module in model.modules():
            if isinstance(module, torch.nn.DataParallel):
                cleanup.callback(setattr, module, "device_ids", module.device_ids)
                module.device_ids = module.device_ids[:1]
        yield


@contextmanager
def with_spare_buffers(model: torch.nn.Module) -> Iterator[None]:
    """Give each module in train mode copies of its buffers, so that a call does not move BatchNorm's statistics."""
    with ExitStack() as cleanup:
        for module in model.modules():
            if not module.training:
                continue
            for name, buffer in list(module.named_buffers(recurse=False)):
                if not torch.nn.parameter.is_lazy(buffer):
                    cleanup.callback(setattr, module, name, buffer)
                    setattr(module, name, buffer.clone())
        yield


def uncompiled(function: F) -> F:
    """Keep PyTorch's compiler from tracing a function, wherever it is called from."""
    return cast(F, torch.compiler.disable(function))
