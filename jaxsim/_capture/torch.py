"""Capture for PyTorch, by forward hooks."""

from collections import OrderedDict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING, Any

from jaxsim._capture.choice import LayerChoice, LayerSelector, ModuleTree, module_and_call
from jaxsim._capture.outcome import chosen_layers
from jaxsim._capture.parts import OutputPart, arrays_in_dict_arguments, choose_part
from jaxsim._capture.recorder import Recorder
from jaxsim._capture.shared import calls_by_alias
from jaxsim._capture.suspects import warn_if_samples_are_not_first, warn_of_train_mode
from jaxsim._extras import requires_extra
from jaxsim._inputs.names import listed, select
from jaxsim._inputs.tensors import dense
from jaxsim._warn import warn

if TYPE_CHECKING:
    from torch.nn import Module

_COMPILE_WRAPPER = "_orig_mod"  # `torch.compile` adds this part to a module's path.
_HIDDEN_ADVICE = "TorchScript runs no hooks. Capture the model from before torch.jit.script or torch.jit.trace."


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
    compiled. `DataParallel` runs on its first device alone.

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
        import torch

    root = _module_of(model)
    listener = _Listener(root, layers, output_part)
    listener.start(args, kwargs)
    with listener.attached(), torch.no_grad():
        output = model(*args, **kwargs)
    activations = listener.finish(output, is_whole_model=root is model)
    warn_of_train_mode(
        [name for name, module in listener.modules.items() if module.training and _varies_in_train_mode(module)]
    )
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
    alone. Inside the context, compiled code runs uncompiled, since it would skip new hooks; so open the context outside
    any compiled function.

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
            if `output_part` does not fit the output of one. On exit, if the mapping is empty.

    Warns:
        JaxsimWarning: If a chosen submodule with trainable parameters ran without autograd, as under reentrant gradient
            checkpointing; if one is left out, because it is TorchScript, is not called, or returns no array; if,
            without `output_part`, one returns several arrays of activations or only integers; if a layer's first axis
            is not the batch; or if `layers` picks among the names of a shared module whose order of calls has to be
            guessed.
    """
    with requires_extra("torch"):
        import torch

    root = _module_of(model)
    listener = _Listener(root, layers, output_part)

    # A copy of the model has these hooks too, so both check which module they are called for.
    def before_model(module: Any, args: tuple, kwargs: dict) -> None:
        if module is root:
            listener.start(args, kwargs)

    def after_model(module: Any, args: tuple, output: Any) -> None:
        if module is not root:
            return
        activations = listener.finish(output)
        detached = [
            name for name, x in activations.items() if not x.requires_grad and _is_trainable(listener.module_of(name))
        ]
        if detached and torch.is_grad_enabled():
            warn(
                f"No gradient can pass through {listed(detached)}, which ran without autograd. With gradient "
                "checkpointing, pass use_reentrant=False, or capture the module around the checkpoint."
            )

    with (
        listener.attached(),
        root.register_forward_pre_hook(before_model, with_kwargs=True),
        root.register_forward_hook(after_model),
    ):
        yield listener.layers
    if not listener.layers:
        raise ValueError("No output of the chosen layers was seen. Call the model inside the context.")


class _Listener:
    """Records the outputs of a model's submodules, one call of the model at a time, from `start` to `finish`.

    Attributes:
        modules: All submodules, by their first names.
        tree: The submodules that can be called.
        chosen_modules: The first names of the modules that a pattern or filter selects. Only their outputs are copied,
            unless everything is chosen.
        passed_in: For each running submodule, the arrays in the dicts that it was called with.
        layers: The chosen layers of the last call.
        is_recording: Whether a call of the model is running.
        finished: The submodules in the order in which their calls ended, chosen or not.
        time_first_shapes: For each submodule with `batch_first=False`, the lengths of its output's first two axes.
    """

    def __init__(self, model: Any, layers: LayerSelector, output_part: OutputPart) -> None:
        self.model = model
        self.output_part = output_part
        self.choice = LayerChoice.of(layers)

        keep_wrappers = any(_COMPILE_WRAPPER in pattern for pattern in self.choice.patterns)
        self.modules, first_names = _submodules(model, keep_wrappers)
        callable_modules = {name: module for name, module in self.modules.items() if _has_forward(module)}
        self.tree = ModuleTree(separator=".", modules=callable_modules, first_names=first_names)

        patterns = [_without_call_number(pattern) for pattern in self.choice.patterns]
        self.chosen_modules = {first_names[name] for name in select(list(first_names), patterns)}
        self.chosen_modules |= self.choice.filtered_names(self.tree)

        self.passed_in: dict[str, list[Any]] = {}
        self.layers: OrderedDict[str, Any] = OrderedDict()
        self.is_recording = False

    @contextmanager
    def attached(self) -> Iterator[None]:
        """Hook the submodules, and make the model run uncompiled and on one device, until the context ends."""
        import torch

        with ExitStack() as cleanup, torch.compiler.set_stance("force_eager"):
            for name, module in self.tree.modules.items():
                if not _is_script(module):
                    self._register_hooks(name, module, cleanup)
            for module in self.model.modules():
                if isinstance(module, torch.nn.DataParallel):  # Its replicas would each show a part of the batch.
                    cleanup.callback(setattr, module, "device_ids", module.device_ids)
                    module.device_ids = module.device_ids[:1]
            yield

    def start(self, args: tuple, kwargs: dict) -> None:
        """Begin to record a call of the model, and forget the last one."""
        self.recorder = Recorder(separator=".", inputs=(args, kwargs), output_part=self.output_part)
        self.recorder.tree = self.tree
        for name, module in self.tree.modules.items():
            if _is_script(module):
                self.recorder.hidden[name] = None
        self.finished: list[str] = []
        self.time_first_shapes: dict[str, Any] = {}
        self.layers.clear()
        self.is_recording = True

    def finish(self, output: Any, is_whole_model: bool = True) -> OrderedDict[str, Any]:
        """End a call of the model. Return its chosen layers, and put them in `layers` too."""
        self.is_recording = False
        self.recorder.model_output = output
        activations = chosen_layers(
            self.recorder,
            self.choice,
            hidden_advice=_HIDDEN_ADVICE,
            alias_calls=calls_by_alias(self.finished, self.tree, self.choice.patterns),
            is_whole_model=is_whole_model,
        )
        time_first = [name for name, x in activations.items() if self._is_time_first(name, x.shape)]
        warn_if_samples_are_not_first(activations, self.recorder, time_first)
        self.layers.update(activations)
        return activations

    def module_of(self, layer_name: str) -> Any:
        return self.modules[self.tree.first_names[_without_call_number(layer_name)]]

    def _register_hooks(self, name: str, submodule: Any, cleanup: ExitStack) -> None:
        # The hooks are plain functions, since a deep copy of the model would copy the owner of a bound method too.
        def before(module: Any, args: tuple, kwargs: dict) -> None:
            self.passed_in[name] = arrays_in_dict_arguments(args, kwargs)

        def after(module: Any, args: tuple, output: Any) -> None:
            self._record(name, module, output)

        cleanup.enter_context(submodule.register_forward_pre_hook(before, with_kwargs=True))
        cleanup.enter_context(submodule.register_forward_hook(after))

    def _record(self, name: str, module: Any, output: Any) -> None:
        """Note that a call of a submodule has ended, and copy its output if the submodule is chosen."""
        from torch.nn.utils.rnn import PackedSequence

        part = choose_part(name, output, self.output_part, self.passed_in.pop(name, ()))
        x = part.array
        is_from_a_copy = module is not self.modules[name]
        if x is None or is_from_a_copy:
            return
        is_chosen = self.choice.everything or name in self.chosen_modules
        if not self.is_recording:
            # The call comes from one of the model's methods, or from checkpointing in the backward pass.
            if is_chosen:
                self.layers[name] = _dense_copy(x, model_input=None)
            return
        self.finished.append(name)
        if getattr(module, "batch_first", True) is False and not isinstance(x, PackedSequence) and x.ndim == 3:
            self.time_first_shapes[name] = x.shape[:2]
        if is_chosen:
            self.recorder.record_part(name, part._replace(array=_dense_copy(x, self.recorder.model_input)))

    def _is_time_first(self, name: str, shape: Any) -> bool:
        """Return whether a layer begins with the positions and samples of a module that has `batch_first=False`.

        With as many positions as samples the shape tells nothing, so only that module and those around it count.
        """
        if len(shape) <= 2:
            return False
        for time_first_name, leading_shape in self.time_first_shapes.items():
            if leading_shape != shape[:2]:
                continue
            if shape[0] != shape[1] or name == time_first_name or name in self.tree.ancestors(time_first_name):
                return True
        return False


def _module_of(model: Any) -> Any:
    """Return the PyTorch module that `model` is, or is a method of."""
    module, _ = module_and_call(model)
    if not hasattr(module, "named_modules"):
        raise TypeError(
            f"The model must be a PyTorch module or one of its methods, but is a {type(model).__name__}. Pass the "
            "module itself, and its arguments after it."
        )
    return module


def _without_call_number(name: str) -> str:
    """Return "name" for "name#2"."""
    return name.partition("#")[0]


def _is_script(module: Any) -> bool:
    import torch

    return isinstance(module, torch.jit.ScriptModule)


def _is_trainable(module: Any) -> bool:
    return any(parameter.requires_grad for parameter in module.parameters())


def _submodules(model: Any, keep_wrappers: bool) -> tuple[dict[str, Any], dict[str, str]]:
    """Return the submodules by their first names, and that first name for every name.

    Unless `keep_wrappers` is set, the names lack what `torch.compile` adds to them.
    """
    modules_by_name = {}
    for path, module in model.named_modules(remove_duplicate=False):
        parts = [part for part in path.split(".") if keep_wrappers or part != _COMPILE_WRAPPER]
        modules_by_name[".".join(parts)] = module
    del modules_by_name[""]  # This is the model itself.

    modules = {}
    first_names = {}
    first_name_by_id: dict[int, str] = {}
    for name, module in modules_by_name.items():
        if id(module) not in first_name_by_id:
            first_name_by_id[id(module)] = name
            modules[name] = module
        first_names[name] = first_name_by_id[id(module)]
    return modules, first_names


def _has_forward(module: Any) -> bool:
    """Return whether a module defines `forward`. A list or dict of modules does not, and is never called."""
    import torch

    owners = (module, *type(module).__mro__)
    return any("forward" in vars(owner) for owner in owners if owner is not torch.nn.Module)


def _dense_copy(x: Any, model_input: Any) -> Any:
    """Return a dense copy of a tensor or a packed sequence, and anything else as it is."""
    import torch

    if isinstance(x, torch.nn.utils.rnn.PackedSequence):
        padded, _ = torch.nn.utils.rnn.pad_packed_sequence(x, batch_first=True)
        return _pad_to_input_length(padded, model_input)
    if not isinstance(x, torch.Tensor):
        return x
    if x.is_nested:
        return _pad_to_input_length(x.to_padded_tensor(0), model_input)
    if x.layout == torch.strided and not x.is_quantized:
        return x.clone()
    return dense(x)


def _pad_to_input_length(x: Any, model_input: Any) -> Any:
    """Pad sequences that were ragged to the length of the model's input, so that the input's mask fits them."""
    import torch

    if not isinstance(model_input, torch.Tensor) or model_input.is_nested or model_input.ndim < 2 or x.ndim < 2:
        return x
    # The input's first two axes are the samples and the positions, in either order.
    if model_input.shape[0] == len(x):
        input_length = model_input.shape[1]
    elif model_input.shape[1] == len(x):
        input_length = model_input.shape[0]
    else:
        return x
    missing_positions = input_length - x.shape[1]
    if missing_positions <= 0:
        return x
    # `pad` takes the amounts before and after each axis, from the last axis backwards.
    padding = [0, 0] * (x.ndim - 2) + [0, missing_positions]
    return torch.nn.functional.pad(x, padding)


def _varies_in_train_mode(module: Any) -> bool:
    """Return whether train mode makes a module random, or dependent on the batch."""
    if getattr(module, "track_running_stats", False):
        return True
    class_name = type(module).__name__
    if "Drop" in class_name or "Stochastic" in class_name:
        rates = [getattr(module, "p", getattr(module, "drop_prob", 1))]
    else:
        rates = [value for name, value in vars(module).items() if name.endswith("dropout")]
    return any(isinstance(rate, int | float) and rate != 0 for rate in rates)
