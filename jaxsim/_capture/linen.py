"""Capture for Flax Linen.

An interceptor sees each call of a submodule, and variable collections carry outputs out of lifted transformations.
"""

import itertools
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING, Any

from jaxsim._capture.choice import LayerChoice, LayerSelector
from jaxsim._capture.outcome import chosen_layers
from jaxsim._capture.parts import OutputPart, arrays_in_dict_arguments
from jaxsim._capture.programs import run_without_recompiling
from jaxsim._capture.recorder import Recorder, rerun_for_hidden
from jaxsim._capture.suspects import warn_if_samples_are_not_first

if TYPE_CHECKING:
    from flax.linen import Module

_PREFIX = "jaxsim "  # It begins the name of each collection and variable that a capture adds.
_RUN_NUMBERS = itertools.count()
_HIDDEN_ADVICE = (
    "Capture the module around it; or use Flax's lifted transformations, and give nn.scan or nn.vmap "
    "variable_axes={'intermediates': 0} if it does not stack the parameters."
)


def linen(
    model: "Module",
    variables: Mapping[str, Any],
    *args: Any,
    layers: LayerSelector = None,
    output_part: OutputPart = None,
    with_output: bool = False,
    **kwargs: Any,
) -> Any:
    """Apply a Flax Linen module, and return the activations of its submodules, named as in "block/Dense_0".

    It makes the call `model.apply(variables, *args, **kwargs)`, and works inside `jit`, `vmap` and `grad`. It sees
    through `nn.remat`, `nn.jit` and `nn.scan`, and each step of a scan becomes a layer.

    The steps of a scan are listed by their numbers, even if it runs in reverse, and their submodules are named like
    "blocks/0/Dense_0". To get outputs out of a transformation, the model is run a second time. Under `jit` that costs
    only tracing. Outside it, such a model is traced at every call, and compiled once.

    Args:
        model: The module.
        variables: Its variables, as `apply` takes them.
        *args: The model's positional arguments.
        layers: The submodules to capture: a name or shell pattern, a class, a function `f(name, module)` such as
            `blocks`, or a list of those. By default all are captured.
        output_part: Which array to take of a submodule that returns several: an index, a key, or a function
            `f(name, output)`. By default it is the first array of floats.
        with_output: Whether to return the model's own output too, from the same pass.
        **kwargs: The keyword arguments of the model, and those of `apply`, such as `rngs`, `method` and `mutable`.

    Returns:
        An `OrderedDict` of the layers, in the order in which their submodules finish. With `with_output`, a pair of
        the model's output and that `OrderedDict`. The output is what `apply` returns, so with `mutable=` it is itself
        a pair with the changed variables.

    Raises:
        ValueError: If a name, pattern or function in `layers` selects nothing, or none of its classes is present; if
            no output is seen for a name or pattern, or for any chosen submodule; or if `output_part` does not fit the
            output of a chosen submodule.

    Warns:
        JaxsimWarning: If a chosen submodule is left out, because its output cannot leave a transformation inside the
            model, or it returns no array; if, without `output_part`, one returns several arrays of activations or only
            integers; if a layer's first axis is not the batch; or if it is unclear whether a `vmap` inside the model
            is over the samples.

    >>> import flax.linen as nn
    >>> model, x = nn.Sequential([nn.Dense(8), nn.relu, nn.Dense(2)]), np.ones((4, 3))
    >>> list(linen(model, model.init(jax.random.key(0), x), x))
    ['layers_0', 'layers_2']
    """
    mutable = kwargs.pop("mutable", False)
    capture = partial(
        _capture,
        model=model,
        choice=LayerChoice.of(layers),
        output_part=output_part,
        with_output=with_output,
        mutable=mutable,
    )
    return run_without_recompiling(capture, (variables, args, kwargs))


def _capture(
    arguments: tuple[Any, tuple, Mapping[str, Any]],
    stops_at_hidden: bool,
    *,
    model: Any,
    choice: LayerChoice,
    output_part: OutputPart,
    with_output: bool,
    mutable: Any,
) -> Any:
    """Return what `linen` does, from one run of the model, or from several if modules are hidden."""
    import flax.linen as nn
    from flax.core.scope import in_filter, union_filters

    variables, args, kwargs = arguments
    needs_other_carrier: set[str] = set()  # The modules that an earlier run's private collection did not reach.

    def run(carried: Collection[str]) -> Recorder:
        recorder = Recorder(
            separator="/",
            inputs=(args, kwargs),
            output_part=output_part,
            carried=carried,
            stops_at_hidden=stops_at_hidden,
        )
        # The name is new in each run, or `nn.jit` would reuse the trace of an earlier run and skip the interceptor.
        private_collection = f"{_PREFIX}{next(_RUN_NUMBERS)}"
        carriers = [private_collection]
        if not needs_other_carrier.isdisjoint(carried):
            # A scan lets out only the collections that it names, but it stacks those. So the outputs travel with the
            # intermediates or the parameters.
            carriers += ["intermediates", "params"]
        interceptor = _Interceptor(
            recorder=recorder,
            private_collection=private_collection,
            carriers=carriers,
            borrowed=[name for name in carriers if not in_filter(mutable, name)],
            needs_other_carrier=needs_other_carrier,
        )

        with nn.intercept_methods(interceptor.intercept):
            marked_variables = {**variables, private_collection: _module_markers(variables.get("params", {}), "")}
            output, changed = model.apply(marked_variables, *args, mutable=union_filters(mutable, carriers), **kwargs)
        for collection in changed.values():
            _receive_outputs(collection, (), recorder)

        if mutable is False:
            recorder.model_output = output
        else:
            requested = {
                name: collection
                for name, collection in changed.items()
                if name != private_collection and in_filter(mutable, name)
            }
            recorder.model_output = (output, _without_outputs(requested))
        return recorder

    recorder = rerun_for_hidden(run(carried=()), choice, run)
    activations = chosen_layers(recorder, choice, hidden_advice=_HIDDEN_ADVICE, alias_calls={})
    warn_if_samples_are_not_first(activations, recorder)
    return (recorder.model_output, activations) if with_output else activations


@dataclass
class _Interceptor:
    """Records the calls of submodules in one run, and stores hidden outputs in variables.

    Attributes:
        recorder: Where the calls are recorded.
        private_collection: The collection that this run adds to the variables.
        carriers: The collections that may carry outputs, in the order of preference.
        borrowed: The carriers that are mutable only for the capture, and not because the user asked for it.
        needs_other_carrier: The modules that cannot write to the private collection. The run adds to this set.
        running: The modules whose calls have begun and not ended.
    """

    recorder: Recorder
    private_collection: str
    carriers: list[str]
    borrowed: list[str]
    needs_other_carrier: set[str]
    running: set[str] = field(default_factory=set)

    def intercept(self, method: Callable[..., Any], args: tuple, kwargs: dict, context: Any) -> Any:
        """Call a method of a module, and record its output if it is a submodule's `__call__`."""
        module = context.module
        if module.scope is None:
            return method(*args, **kwargs)

        is_mutable = module.scope.is_mutable_collection
        if "params" in self.borrowed:
            # Some models take mutable parameters to mean that they are being initialised, so they must not see that.
            def is_mutable_for_model(collection: str) -> bool:
                return collection not in self.borrowed and is_mutable(collection)

            vars(module)["is_mutable_collection"] = is_mutable_for_model

        name = "/".join(module.path)
        is_super_call = name in self.running
        if not name or context.method_name != "__call__" or is_super_call:
            return method(*args, **kwargs)

        self.running.add(name)
        passed_in = arrays_in_dict_arguments(args, kwargs)
        try:
            output = method(*args, **kwargs)
        finally:
            self.running.remove(name)

        self.recorder.tree.modules[name] = module
        if not is_mutable(self.private_collection):
            self.needs_other_carrier.add(name)
        for call_number, carried_output in self.recorder.record(name, output, passed_in).items():
            carrier = next((collection for collection in self.carriers if is_mutable(collection)), None)
            if carrier is not None:
                module.put_variable(carrier, _PREFIX + call_number, carried_output)
        return output


def _module_markers(parameters: Mapping, path: str) -> dict[str, Any]:
    """Return a collection with an empty variable for each module that has parameters, named by the module's path.

    It makes the variables of equal modules differ. Without it, `nn.jit` would share one trace among them.
    """
    markers: dict[str, Any] = {}
    for key, child in parameters.items():
        if isinstance(child, Mapping):
            markers[key] = _module_markers(child, f"{path}/{key}")
    markers[_PREFIX + path] = {}
    return markers


def _without_outputs(variables: Any) -> Any:
    """Return variables without the captured outputs that they carried, and without scopes that held nothing else."""
    if not isinstance(variables, Mapping):
        return variables
    kept = {}
    for key, entry in variables.items():
        if str(key).startswith(_PREFIX):
            continue
        remainder = _without_outputs(entry)
        held_only_outputs = isinstance(entry, Mapping) and len(entry) > 0 and len(remainder) == 0
        if not held_only_outputs:
            kept[key] = remainder
    return kept


def _receive_outputs(node: Any, path: tuple[str, ...], recorder: Recorder) -> None:
    """Hand `recorder` the outputs that were carried in `node`, which is the part of a collection at `path`."""
    if not isinstance(node, Mapping):
        return
    name = "/".join(path)
    for key, entry in node.items():
        is_carried_output = str(key).startswith(_PREFIX) and isinstance(entry, tuple)
        if not is_carried_output:
            _receive_outputs(entry, (*path, str(key)), recorder)
        elif name in recorder.tree.modules:
            recorder.receive({key.removeprefix(_PREFIX): entry})
        else:
            # A module without parameters has no marker, so it shared another's trace and was not intercepted. Its
            # place in the order is therefore unknown.
            recorder.hidden[name] = None
