"""Capture for Flax NNX.

A copy of the model, which shares its variables, gets submodules that record their calls. Variables added to those
submodules carry outputs out of NNX's transformations.
"""

import operator
from collections import OrderedDict
from collections.abc import Callable, Collection
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

import jax

from jaxsim._capture.choice import LayerChoice, LayerSelector, ModuleTree, module_and_call
from jaxsim._capture.outcome import chosen_layers
from jaxsim._capture.parts import OutputPart, arrays_in_dict_arguments
from jaxsim._capture.programs import is_transformed, run_without_recompiling
from jaxsim._capture.recorder import Recorder, rerun_for_hidden
from jaxsim._capture.shared import calls_by_alias
from jaxsim._capture.suspects import warn_if_samples_are_not_first, warn_of_train_mode

_HIDDEN_ADVICE = (
    "Capture the module around it; or pass it to NNX's own transformation as an argument, as in "
    "nnx.remat(lambda block, x: block(x)), and give any nnx.StateAxes the entry nnx.Intermediate: 0."
)
_MAX_CACHED_CLASSES = 4096  # Each submodule needs a class, so this is meant to hold those of a large model.

# The recorder of the current run, and the ordered set of the modules that ran in train mode.
_CURRENT_RUN: ContextVar[tuple[Recorder, dict[str, None]] | None] = ContextVar("the running capture", default=None)


def nnx(
    model: Callable[..., Any],
    *args: Any,
    layers: LayerSelector = None,
    output_part: OutputPart = None,
    with_output: bool = False,
    **kwargs: Any,
) -> Any:
    """Call a Flax NNX module, and return the activations of its submodules, named by path as in "blocks/0/linear".

    It works inside `jit`, `vmap` and `grad`. It sees through `nnx.remat`, `nnx.jit` and `nnx.scan`, and each step of a
    scan becomes a layer. The call updates the model's variables, such as batch statistics, as a plain call does.

    The steps of a scan are listed by their numbers, even if it runs in reverse, and their submodules are named like
    "blocks/0/linear". To get outputs out of a transformation, the model is run a second time. Under `jit` that costs
    only tracing. Outside it, such a model is traced at every call, and compiled once.

    A module with two names is listed under the first. Under the other name, you get the calls that were made by it. If
    one parent calls it by both, the calls are given to the names in alphabetical order. That is a guess, so it warns
    unless the names differ only by numbers.

    Args:
        model: The `flax.nnx.Module`, or one of its methods.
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
        ValueError: If a name, pattern or function in `layers` selects nothing, or none of its classes is present; if
            no output is seen for a name or pattern, or for any chosen submodule; or if `output_part` does not fit the
            output of a chosen submodule.

    Warns:
        JaxsimWarning: If dropout or batch statistics are in train mode, unless the capture is under `jit`, `grad` or
            another transformation; if a chosen submodule is left out, because its output cannot leave a transformation
            inside the model, it is not called, or it returns no array; if, without `output_part`, one returns several
            arrays of activations or only integers; if a layer's first axis is not the batch; if it is unclear whether
            a `vmap` inside the model is over the samples; or if `layers` picks among the names of a shared module
            whose order of calls has to be guessed.

    >>> from flax.nnx import Linear, Rngs, Sequential
    >>> list(nnx(Sequential(Linear(3, 8, rngs=Rngs(0)), Linear(8, 2, rngs=Rngs(1))), np.ones((4, 3))))
    ['layers/0', 'layers/1']
    """
    module, call = module_and_call(model)
    capture = _Capture(
        call=call,
        choice=LayerChoice.of(layers),
        output_part=output_part,
        num_positional=len(args),
        keyword_names=tuple(kwargs),
    )
    arguments = [module, *args, *kwargs.values()]
    if is_transformed():
        output, activations = capture.run(arguments, stops_at_hidden=False)
    else:
        output, activations = _run_untransformed(capture, arguments, with_output)
        warn_of_train_mode(list(capture.in_train_mode))
    return (output, activations) if with_output else activations


@dataclass
class _Capture:
    """What one capture is asked for.

    The `arguments` of its methods are one list: the model, its positional arguments, and its keywords' values.

    Attributes:
        call: The function `call(model, *args, **kwargs)` that runs the model, or the chosen method.
        choice: What `layers=` asks for.
        output_part: Which array to take of a submodule that returns several.
        num_positional: How many positional arguments follow the model.
        keyword_names: The names of the arguments after those.
        in_train_mode: An ordered set of the modules that ran in train mode, which the runs fill in.
    """

    call: Callable[..., Any]
    choice: LayerChoice
    output_part: OutputPart
    num_positional: int
    keyword_names: tuple[str, ...]
    in_train_mode: dict[str, None] = field(default_factory=dict)

    def run(self, arguments: list[Any], stops_at_hidden: bool) -> tuple[Any, OrderedDict[str, Any]]:
        """Return the model's output and the chosen layers, and update the model's variables as one call does."""
        from flax import nnx

        model, *inputs = arguments
        modules = _submodules(model)
        # Any later run starts from the state before the first, and changes only its own clone of that state.
        initial_arguments = _clone_stateful(arguments)

        def rerun(carried: Collection[str]) -> Recorder:
            return self._record(_clone_stateful(initial_arguments), modules, carried)

        model_copy = nnx.merge(*nnx.split(model))  # The copy shares the model's variables.
        first_run = self._record([model_copy, *inputs], modules, carried=(), stops_at_hidden=stops_at_hidden)
        recorder = rerun_for_hidden(first_run, self.choice, rerun)

        recorder.tree.first_names = _first_names(recorder.tree, nnx.find_duplicates(model, only=nnx.Module))
        outputs, _ = recorder.outputs()
        finished = [output.module_name for output in outputs.values()]
        activations = chosen_layers(
            recorder,
            self.choice,
            hidden_advice=_HIDDEN_ADVICE,
            alias_calls=calls_by_alias(finished, recorder.tree, self.choice.patterns),
            is_whole_model=self.call is operator.call,
        )
        warn_if_samples_are_not_first(activations, recorder)
        return recorder.model_output, activations

    def _record(
        self, arguments: list[Any], modules: dict[str, Any], carried: Collection[str], stops_at_hidden: bool = False
    ) -> Recorder:
        """Run the model once, and carry out the outputs of the hidden modules in `carried`.

        The model in `arguments` must be a copy, because its submodules are changed. `modules` holds the submodules of
        the user's model, which are those that `layers=` is tested on.
        """
        from flax import nnx

        model_copy, *inputs = arguments
        recorder = Recorder(
            separator="/",
            inputs=inputs,
            output_part=self.output_part,
            carried=carried,
            stops_at_hidden=stops_at_hidden,
        )
        recorder.tree.modules.update(modules)

        # A run that must see inside `nnx.jit` needs new classes, or that would reuse an earlier trace.
        make_class = _cached_recording_class if stops_at_hidden else _recording_class
        copied_modules = _submodules(model_copy)
        for name, module in copied_modules.items():
            object.__setattr__(module, "__class__", make_class(type(module), name))
            if name in carried:
                module.jaxsim_outputs = nnx.Intermediate({})

        args = inputs[: self.num_positional]
        kwargs = dict(zip(self.keyword_names, inputs[self.num_positional :], strict=True))
        token = _CURRENT_RUN.set((recorder, self.in_train_mode))
        try:
            recorder.model_output = self.call(model_copy, *args, **kwargs)
        finally:
            _CURRENT_RUN.reset(token)
        for name in carried:
            recorder.receive(copied_modules[name].jaxsim_outputs.get_value())
        return recorder


def _run_untransformed(capture: _Capture, arguments: list[Any], with_output: bool) -> tuple[Any, Any]:
    """Return the model's output, or None without `with_output`, and the layers, for a capture outside `jit` or `grad`.

    `run_without_recompiling` may give up an attempt halfway. So each attempt works on a copy of the state, and the
    changes of the one that ends are applied afterwards.
    """
    from flax import nnx

    stateful_arguments = [x for x in arguments if _has_state(x)]
    graph, state = nnx.split(stateful_arguments)
    plain_arguments = [None if _has_state(x) else x for x in arguments]

    def attempt(split_arguments: tuple[Any, list[Any]], stops_at_hidden: bool) -> tuple[Any, Any, Any]:
        state, plain_arguments = split_arguments
        copies = nnx.merge(graph, state, copy=True)
        arrays_before = _arrays_by_path(copies)
        remaining_copies = iter(copies)
        copied_arguments = [
            next(remaining_copies) if _has_state(original) else plain
            for original, plain in zip(arguments, plain_arguments, strict=True)
        ]
        output, activations = capture.run(copied_arguments, stops_at_hidden)
        if not with_output:
            output = None
        return output, activations, _changed_state(copies, arrays_before)

    output, activations, changes = run_without_recompiling(attempt, (state, plain_arguments))
    nnx.update(stateful_arguments, changes)
    return output, activations


def _changed_state(nodes: list[Any], arrays_before: dict[tuple, list[Any]]) -> Any:
    """Return the state of those variables in `nodes` that are new or changed since `arrays_before` was taken."""
    from flax import nnx

    arrays_after = _arrays_by_path(nodes)

    def has_changed(path: tuple) -> bool:
        if path not in arrays_before:
            return True
        # A variable that the call has not changed still holds the same objects.
        return [id(x) for x in arrays_after[path]] != [id(x) for x in arrays_before[path]]

    variables = nnx.to_flat_state(nnx.state(nodes))
    return nnx.from_flat_state([(path, variable) for path, variable in variables if has_changed(path)])


def _recording_class(base: type, name: str) -> type:
    """Return a subclass of `base` that reports each call to the current run, under `name`."""

    def call(self: Any, *args: Any, **kwargs: Any) -> Any:
        passed_in = arrays_in_dict_arguments(args, kwargs)
        output = base.__call__(self, *args, **kwargs)
        current_run = _CURRENT_RUN.get()
        if current_run is None:  # A backward pass may call the module again after the capture.
            return output
        recorder, in_train_mode = current_run
        if _is_train_mode_call(self, kwargs):
            in_train_mode[name] = None
        carried_outputs = recorder.record(name, output, passed_in)
        if carried_outputs:
            self.jaxsim_outputs.set_value(self.jaxsim_outputs.get_value() | carried_outputs)
        return output

    metaclass = type(base)
    return metaclass(base.__name__, (base,), {"__call__": call})


_cached_recording_class = lru_cache(maxsize=_MAX_CACHED_CLASSES)(_recording_class)


def _submodules(model: Any) -> dict[str, Any]:
    """Return the callable modules inside `model` by name."""
    from flax import nnx

    return {
        _path_name(path): node
        for path, node in nnx.iter_graph(model)
        if path and isinstance(node, nnx.Module) and callable(node)
    }


def _arrays_by_path(nodes: list[Any]) -> dict[tuple, list[Any]]:
    """Return the arrays that each variable in `nodes` holds."""
    from flax import nnx

    return {path: jax.tree.leaves(variable) for path, variable in nnx.to_flat_state(nnx.state(nodes))}


def _has_state(x: Any) -> bool:
    from flax import nnx

    return isinstance(x, nnx.Module | nnx.Rngs | nnx.Variable)


def _clone_stateful(arguments: list[Any]) -> list[Any]:
    from flax import nnx

    return [nnx.clone(x) if _has_state(x) else x for x in arguments]


def _first_names(tree: ModuleTree, duplicates: list[list[tuple]]) -> dict[str, str]:
    """Map every name to the one under which `tree` lists its module. `duplicates` has each shared module's paths."""
    first_names = {name: name for name in tree.modules}
    for paths in duplicates:
        shared_names = [_path_name(path) for path in paths]
        for listed_name in tree.modules.keys() & shared_names:
            # The submodules of a shared module are shared too, under each of its names.
            subtree = [name for name in tree.modules if name == listed_name or listed_name in tree.ancestors(name)]
            for shared_name in shared_names:
                for name in subtree:
                    first_names[shared_name + name.removeprefix(listed_name)] = name
    return first_names


def _path_name(path: tuple) -> str:
    return "/".join(map(str, path))


def _is_train_mode_call(module: Any, kwargs: dict[str, Any]) -> bool:
    """Return whether a call is random, or depends on the batch. A keyword of the call overrides the module's flag."""

    def is_off(flag: str) -> bool:
        value = kwargs.get(flag)
        if value is None:
            value = getattr(module, flag, None)
        return value is False

    has_dropout = any(getattr(module, attribute, 0) for attribute in ("rate", "dropout_rate"))
    if has_dropout and is_off("deterministic"):
        return True
    return hasattr(module, "use_running_average") and is_off("use_running_average")
