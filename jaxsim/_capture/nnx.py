"""Flax NNX: a twin of the model records its calls, and its variables carry outputs out of NNX's transformations."""

from collections import OrderedDict
from collections.abc import Collection
from typing import Any

import jax

from jaxsim._capture.choice import Choice, Wanted
from jaxsim._capture.outcome import calls_by_name, chosen_layers, warn_if_samples_are_not_first, warn_of_training
from jaxsim._capture.recorder import Recorder, first_array, with_hidden
from jaxsim._inputs.arrays import is_traced

_RECIPE = (
    "Capture the module around it; or use nnx.remat, nnx.scan or nnx.vmap, and pass the module to that as an "
    "argument whose nnx.Intermediate variables are mapped along an axis."
)


def nnx(model: Any, *args: Any, layers: Wanted = None, **kwargs: Any) -> OrderedDict[str, Any]:
    """Activations of a Flax NNX module, named by attribute path as in "blocks/0/linear".

    It sees through `nnx.remat`, `nnx.jit` and `nnx.scan`. The call updates the model's variables, such as batch
    statistics, as a plain call does; outside `jit` and `grad` it warns of train mode.

    >>> from flax.nnx import Linear, Rngs, Sequential
    >>> list(nnx(Sequential(Linear(3, 8, rngs=Rngs(0)), Linear(8, 2, rngs=Rngs(1))), np.ones((4, 3))))
    ['layers/0', 'layers/1']
    """
    from flax import nnx

    def submodules(root: Any) -> dict[str, Any]:
        nodes = nnx.iter_graph(root)
        return {_name(path): node for path, node in nodes if path and isinstance(node, nnx.Module) and callable(node)}

    def copied(arguments: Any) -> Any:
        has_state = lambda x: isinstance(x, nnx.Module | nnx.Rngs | nnx.Variable)  # noqa: E731
        return [nnx.clone(x) if has_state(x) else x for x in arguments]

    def run(twin: Any, args: Any, values: Any, carried: Collection[str]) -> Recorder:
        recorder = Recorder("/", (args, values), carried)
        recorder.tree.modules.update(modules)

        def recording(base: type, name: str) -> type:
            def call(self: Any, *args: Any, **kwargs: Any) -> Any:
                output = base.__call__(self, *args, **kwargs)
                if parcel := recorder.record(name, output):
                    self.jaxsim_outputs.set_value(self.jaxsim_outputs.get_value() | parcel)
                return output

            return type(base)(base.__name__, (base,), {"__call__": call})

        own = submodules(twin)
        for name, module in own.items():
            object.__setattr__(module, "__class__", recording(type(module), name))
            if name in carried:
                module.jaxsim_outputs = nnx.Intermediate({})
        recorder.returned = first_array(twin(*args, **dict(zip(kwargs, values, strict=True))))
        for name in carried:
            recorder.receive(own[name].jaxsim_outputs.get_value())
        return recorder

    choice, modules = Choice.of(layers), submodules(model)
    # A second run starts from the state before the first, and changes nothing.
    start, before, values = nnx.clone(model), copied(args), copied(kwargs.values())
    plain = run(nnx.merge(*nnx.split(model)), args, list(kwargs.values()), ())  # it shares the model's variables
    recorder = with_hidden(
        plain, choice, lambda carried: run(nnx.clone(start), copied(before), copied(values), carried)
    )

    (outputs, tree), names = recorder.outputs(), {name: name for name in modules}
    for paths in nnx.find_duplicates(model, only=nnx.Module) if choice.patterns else ():
        group = list(map(_name, paths))
        first = next((name for name in group if name in modules), None)
        inside = [name for name in modules if first and first in (name, *tree.ancestors(name))]
        names |= {other + name.removeprefix(first or ""): name for other in group for name in inside}
    found = chosen_layers(recorder, choice, _RECIPE, calls_by_name(names, [x.module for x in outputs.values()], tree))
    warn_if_samples_are_not_first(found, recorder)
    if not is_traced(jax.tree.leaves(found)):
        warn_of_training([name for name, module in modules.items() if _varies(module)])
    return found


def _name(path: tuple) -> str:
    return "/".join(map(str, path))


def _varies(module: Any) -> bool:
    drops = getattr(module, "deterministic", None) is False and getattr(module, "rate", 0) > 0
    return drops or getattr(module, "use_running_average", None) is False
