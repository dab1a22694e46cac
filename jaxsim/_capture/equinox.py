"""Capture for Equinox: each submodule is wrapped in a module that records its calls."""

from collections.abc import Callable
from typing import Any

import jax

from jaxsim._capture.choice import LayerChoice, LayerSelector, module_and_call
from jaxsim._capture.outcome import chosen_layers
from jaxsim._capture.parts import OutputPart, arrays_in_dict_arguments
from jaxsim._capture.recorder import Recorder

_HIDDEN_ADVICE = (
    "Equinox cannot carry an output out of one. Capture the module around it; or have the transformed function "
    "return the activation, as the second result of lax.scan, and pass that stack to jaxsim with layer_axis."
)


def equinox(
    model: Callable[..., Any],
    *args: Any,
    layers: LayerSelector = None,
    output_part: OutputPart = None,
    with_output: bool = False,
    **kwargs: Any,
) -> Any:
    """Call an Equinox module, and return the activations of its submodules, named by tree path as in "layers/0".

    It works inside `jit`, `vmap` and `grad`. A model that takes one example goes under `vmap`, as in the example.
    A submodule that runs under a transformation inside the model, such as `lax.scan`, cannot be captured. A submodule
    is wrapped for the call: it keeps its attributes and passes `isinstance`, but its `type` differs.

    Args:
        model: The `equinox.Module`, or one of its methods.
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
        JaxsimWarning: If a chosen submodule is left out, because it runs under a transformation inside the model, is
            not called, or returns no array; or if, without `output_part`, one returns several arrays of activations or
            only integers.

    >>> import equinox as eqx
    >>> model = eqx.nn.MLP(3, 2, 8, 1, key=jax.random.key(0))
    >>> jax.vmap(lambda x: equinox(model, x))(np.ones((4, 3)))["layers/0"].shape
    (4, 8)
    """
    choice = LayerChoice.of(layers)
    recorder = Recorder(separator="/", inputs=(), output_part=output_part)
    module, call = module_and_call(model)
    output = call(_with_recording(module, recorder), *args, **kwargs)
    activations = chosen_layers(
        recorder, choice, hidden_advice=_HIDDEN_ADVICE, alias_calls={}, is_whole_model=module is model
    )
    return (output, activations) if with_output else activations


def _with_recording(model: Any, recorder: Recorder) -> Any:
    """Return a copy of `model` whose callable submodules report to `recorder`, and list them in `recorder.tree`."""
    import equinox as eqx

    wrapper_class = _wrapper_class(recorder)

    def wrap_children(module: Any, module_path: tuple) -> Any:
        def is_child(node: Any) -> bool:
            return node is not module and isinstance(node, eqx.Module) and callable(node)

        def wrap(relative_path: tuple, node: Any) -> Any:
            if not is_child(node):
                return node
            path = module_path + relative_path
            name = jax.tree_util.keystr(path, simple=True, separator="/")
            recorder.tree.modules[name] = node
            return wrapper_class(wrap_children(node, path), name)

        return jax.tree.map_with_path(wrap, module, is_leaf=is_child)

    return wrap_children(model, ())


def _wrapper_class(recorder: Recorder) -> Any:
    """Return a class of modules that act as the module that they wrap, and report each call to `recorder`."""
    import equinox as eqx

    class Tap(eqx.Module):
        # The fields have unusual names, since they would hide attributes of the wrapped module.
        tapped: Any
        tapped_name: str = eqx.field(static=True)

        def __call__(self, *args: Any, **kwargs: Any) -> Any:
            passed_in = arrays_in_dict_arguments(args, kwargs)
            output = self.tapped(*args, **kwargs)
            recorder.record(self.tapped_name, output, passed_in)
            return output

        def __getattr__(self, name: str) -> Any:
            return getattr(object.__getattribute__(self, "tapped"), name)

        def __getitem__(self, index: Any) -> Any:
            return self.tapped[index]

        def __len__(self) -> int:
            return len(self.tapped)

        def __bool__(self) -> bool:
            return bool(self.tapped)

        @property
        def __class__(self) -> type:  # pyright: ignore[reportIncompatibleMethodOverride]
            """The wrapped module's class, as models choose by `isinstance` what to pass a layer, or what follows it."""
            fields = object.__getattribute__(self, "__dict__")
            return type(fields.get("tapped", self))

    return Tap
