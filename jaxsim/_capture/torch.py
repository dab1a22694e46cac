"""PyTorch: forward hooks."""

from collections import OrderedDict
from contextlib import ExitStack
from typing import Any

from jaxsim._capture.choice import Choice, Wanted
from jaxsim._capture.outcome import chosen_layers
from jaxsim._capture.recorder import Recorder, first_array
from jaxsim._capture.shared import calls_by_name
from jaxsim._capture.suspects import warn_if_samples_are_not_first, warn_of_training
from jaxsim._extras import needing
from jaxsim._inputs.names import select

_COMPILED = "_orig_mod"  # what torch.compile adds to a module's path
_RECIPE = "TorchScript runs no hooks. Capture the model from before torch.jit.script or torch.jit.trace."


def torch(model: Any, *args: Any, layers: Wanted = None, **kwargs: Any) -> OrderedDict[str, Any]:
    """Activations of a PyTorch module, named as in `named_modules`, without gradients.

    They are copies, so a later in-place operation does not change them. Nested tensors and packed sequences come
    padded, with the samples first. A compiled model runs uncompiled, and has the names that it had before.
    Train mode draws a warning: `capture.torch(model.eval(), images, layers=capture.blocks)`.
    """
    with needing("torch"):
        import torch
        from torch.nn.utils.rnn import PackedSequence

    choice, recorder = Choice.of(layers), Recorder(".", (args, kwargs))
    is_packed = lambda x: isinstance(x, PackedSequence)  # noqa: E731
    modules, names = _modules(model, keep_wrappers=any(_COMPILED in pattern for pattern in choice.patterns))
    recorder.tree.modules.update({name: module for name, module in modules.items() if _has_forward(module)})
    recorder.tree.first_names = names
    patterns = [pattern.partition("#")[0] for pattern in choice.patterns]
    kept = {names[name] for name in select(list(names), patterns)} | choice.tested(recorder.tree)
    finished, time_first = [], {}

    def hook(name: str, module: Any, output: Any) -> None:
        if (x := first_array(output, is_packed)) is None:
            return
        finished.append(name)
        if getattr(module, "batch_first", True) is False and not is_packed(x) and x.ndim == 3:
            time_first[name] = x.shape[:2]
        if choice.everything or name in kept:
            recorder.record(name, _dense_copy(x, recorder.input))

    with ExitStack() as hooks, torch.no_grad(), torch.compiler.set_stance("force_eager"):
        for name, module in recorder.tree.modules.items():
            if isinstance(module, torch.jit.ScriptModule):
                recorder.hidden[name] = None
            else:
                hooks.enter_context(module.register_forward_hook(lambda m, _, output, n=name: hook(n, m, output)))
        recorder.returned = first_array(model(*args, **kwargs))

    found = chosen_layers(recorder, choice, _RECIPE, calls_by_name(finished, recorder.tree, choice.patterns))

    def is_time_first(name: str, shape: Any) -> bool:
        """Where there are as many positions as samples, only a module that says so, or one around it."""
        like = [other for other, own in time_first.items() if own == shape[:2] and len(shape) > 2]
        return any(shape[0] != shape[1] or name in (other, *recorder.tree.ancestors(other)) for other in like)

    warn_if_samples_are_not_first(found, recorder, [name for name, x in found.items() if is_time_first(name, x.shape)])
    warn_of_training([name for name, module in modules.items() if module.training and _varies(module)])
    return found


def _modules(model: Any, keep_wrappers: bool) -> tuple[dict[str, Any], dict[str, str]]:
    """The submodules by their first names, and that first name for every name."""
    by_name = {
        ".".join(part for part in path.split(".") if keep_wrappers or part != _COMPILED): module
        for path, module in model.named_modules(remove_duplicate=False)
    }
    by_name.pop("")
    first: dict[int, str] = {}
    names = {name: first.setdefault(id(module), name) for name, module in by_name.items()}
    return {name: by_name[name] for name in first.values()}, names


def _has_forward(module: Any) -> bool:
    """A list or dict of modules has none of its own, and is never called."""
    import torch

    return any("forward" in vars(x) for x in (module, *type(module).__mro__) if x is not torch.nn.Module)


def _dense_copy(x: Any, model_input: Any) -> Any:
    """Ragged sequences are padded to the length of the model's input, so that its mask fits them."""
    import torch

    if isinstance(x, torch.nn.utils.rnn.PackedSequence):
        x = torch.nn.utils.rnn.pad_packed_sequence(x, batch_first=True)[0]
    elif not isinstance(x, torch.Tensor):
        return x
    elif x.is_nested:
        x = x.to_padded_tensor(0)
    else:
        return x.clone() if x.layout == torch.strided else x.to_dense()
    if isinstance(model_input, torch.Tensor) and not model_input.is_nested and x.ndim > 1:
        axes = list(model_input.shape[:2])
        if len(axes) == 2 and len(x) in axes and (missing := sum(axes) - len(x) - x.shape[1]) > 0:
            x = torch.nn.functional.pad(x, [0, 0] * (x.ndim - 2) + [0, missing])
    return x


def _varies(module: Any) -> bool:
    """Whether train mode makes a module random, or dependent on the batch."""
    kind = type(module).__name__
    if "Drop" in kind or "Stochastic" in kind:
        rates = [getattr(module, "p", getattr(module, "drop_prob", 1))]
    else:
        rates = [value for name, value in vars(module).items() if name.endswith("dropout")]
    return bool(getattr(module, "track_running_stats", False)) or any(isinstance(p, int | float) and p for p in rates)
