"""Named activations from one call of a model, in the order in which its submodules finish.

`layers` picks names or shell patterns; a name that matches nothing lists the nearest. A submodule that
returns several arrays gives its first. One that runs again is named "name#2", "name#3" and so on. All other
arguments go to the model.

The JAX functions work inside `jit`, `vmap` and `grad`. They cannot see a submodule that runs under a
transformation inside the model, such as `vmap` or `scan`: capture the module around it.
"""

from collections import Counter, OrderedDict
from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack
from typing import Any, cast

import jax
from jax.extend.core import get_opaque_trace_state

from jaxsim._inputs.names import as_patterns, select

__all__ = ["equinox", "linen", "nnx", "torch"]

Wanted = str | Iterable[str] | None


def linen(model: Any, variables: Any, *args: Any, layers: Wanted = None, **kwargs: Any) -> OrderedDict[str, Any]:
    """Activations of `model.apply(variables, ...)` for a Flax Linen module, named as in "block/Dense_0".

    >>> import flax.linen as nn
    >>> model, x = nn.Sequential([nn.Dense(8), nn.relu, nn.Dense(2)]), np.ones((4, 3))
    >>> list(linen(model, model.init(jax.random.key(0), x), x))
    ['layers_0', 'layers_2']
    """
    import flax.linen as nn

    recorder = _Recorder()

    def intercept(call: Callable, args: tuple, kwargs: dict, context: Any) -> Any:
        output = call(*args, **kwargs)
        return recorder.record("/".join(context.module.path), output) if context.method_name == "__call__" else output

    with nn.intercept_methods(intercept):
        model.apply(variables, *args, **kwargs)
    return recorder.result(layers)


def nnx(model: Any, *args: Any, layers: Wanted = None, **kwargs: Any) -> OrderedDict[str, Any]:
    """Activations of a Flax NNX module, named by attribute path as in "blocks/0/linear".

    The call updates the model's variables, such as batch statistics, as a plain call does.

    >>> from flax.nnx import Linear, Rngs, Sequential
    >>> list(nnx(Sequential(Linear(3, 8, rngs=Rngs(0)), Linear(8, 2, rngs=Rngs(1))), np.ones((4, 3))))
    ['layers/0', 'layers/1']
    """
    from flax import nnx

    recorder, names = _Recorder(), {}
    twin = nnx.merge(*nnx.split(model))  # new modules that share the model's variables

    def recording(base: type) -> type:
        def call(self: Any, *args: Any, **kwargs: Any) -> Any:
            return recorder.record(names.get(id(self), ""), base.__call__(self, *args, **kwargs))

        return type(base)(base.__name__, (base,), {"__call__": call})

    for path, module in list(nnx.iter_graph(twin)):
        if path and isinstance(module, nnx.Module) and callable(module):
            names[id(module)] = "/".join(map(str, path))
            object.__setattr__(module, "__class__", recording(type(module)))
    twin(*args, **kwargs)
    return recorder.result(layers)


def equinox(model: Any, *args: Any, layers: Wanted = None, **kwargs: Any) -> OrderedDict[str, Any]:
    """Activations of an Equinox module, named by tree path as in "layers/0".

    A model that takes one example goes under `vmap`:

    >>> import equinox as eqx
    >>> model = eqx.nn.MLP(3, 2, 8, 1, key=jax.random.key(0))
    >>> jax.vmap(lambda x: equinox(model, x))(np.ones((4, 3)))["layers/0"].shape
    (4, 8)
    """
    import equinox as eqx

    recorder = _Recorder()

    class Tap(eqx.nn.StatefulLayer):
        tapped: Any
        tapped_name: str = eqx.field(static=True)

        def __call__(self, *args: Any, **kwargs: Any) -> Any:  # pyright: ignore[reportIncompatibleMethodOverride]
            return recorder.record(self.tapped_name, self.tapped(*args, **kwargs))

        def __getattr__(self, name: str) -> Any:
            return getattr(object.__getattribute__(self, "tapped"), name)

        def __getitem__(self, index: Any) -> Any:
            return self.tapped[index]

        def __len__(self) -> int:
            return len(self.tapped)

        def __bool__(self) -> bool:
            return bool(self.tapped)

        def is_stateful(self) -> bool:
            return isinstance(self.tapped, eqx.nn.StatefulLayer) and self.tapped.is_stateful()

    def with_taps(module: Any, prefix: tuple) -> Any:
        def is_child(node: Any) -> bool:
            return node is not module and isinstance(node, eqx.Module) and callable(node)

        def tap(path: tuple, node: Any) -> Any:
            name = jax.tree_util.keystr(prefix + path, simple=True, separator="/")
            return cast(Any, Tap)(with_taps(node, prefix + path), name) if is_child(node) else node

        return jax.tree.map_with_path(tap, module, is_leaf=is_child)

    with_taps(model, ())(*args, **kwargs)
    return recorder.result(layers)


def torch(model: Any, *args: Any, layers: Wanted = None, **kwargs: Any) -> OrderedDict[str, Any]:
    """Activations of a PyTorch module, named as in `named_modules`, without gradients.

    They are copies, so a later in-place operation does not change them. Call `model.eval()` first:
    `capture.torch(model.eval(), images, layers="layer?")`.
    """
    import torch

    recorder, modules = _Recorder(lambda x: x.clone()), dict(model.named_modules())
    wanted = as_patterns(layers)
    hooked = select([name for name in modules if name], wanted and [name.partition("#")[0] for name in wanted])
    with ExitStack() as hooks, torch.no_grad():
        for name in hooked:

            def hook(module: Any, args: Any, output: Any, name: str = name) -> None:
                recorder.record(name, output)

            hooks.enter_context(modules[name].register_forward_hook(hook))
        model(*args, **kwargs)
    return recorder.result(wanted)


class _Recorder:
    def __init__(self, copy: Callable[[Any], Any] = lambda x: x) -> None:
        self.copy, self.level = copy, get_opaque_trace_state()
        self.outputs: OrderedDict[str, Any] = OrderedDict()
        self.calls: Counter[str] = Counter()
        self.hidden: set[str] = set()

    def record(self, name: str, output: Any) -> Any:
        first = _first_array(output)
        if get_opaque_trace_state() != self.level:
            self.hidden.add(name)
        elif name and first is not None:
            self.calls[name] += 1
            self.outputs[name if self.calls[name] == 1 else f"{name}#{self.calls[name]}"] = self.copy(first)
        return output

    def result(self, layers: Wanted) -> OrderedDict[str, Any]:
        wanted = as_patterns(layers)
        for name in self.hidden.intersection(wanted or ()) - self.outputs.keys():
            raise ValueError(f"Layer {name!r} runs under a transformation inside the model. Capture its parent.")
        if not self.outputs:
            raise ValueError(
                f"No output of {wanted or 'any submodule'} was seen: it was not called, or ran under a "
                "transformation inside the model. Put jit around the capture instead."
            )
        chosen = set(select(list(self.outputs), wanted))
        return OrderedDict((name, x) for name, x in self.outputs.items() if name in chosen)


def _first_array(output: Any) -> Any:
    if isinstance(output, Mapping | list | tuple):
        found = map(_first_array, output.values() if isinstance(output, Mapping) else output)
        return next((x for x in found if x is not None), None)
    return output if getattr(output, "ndim", 0) else None
