"""Pads the tensors that a built-in loss is given to a few sizes, so that batches of many lengths share a few programs.

PyTorch does the padding, so it compiles nothing, and autograd undoes it. Importing this file needs PyTorch.
"""

import inspect
import math
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache, partial
from typing import Any

import torch

from jaxsim._inputs.leaves import map_leaves
from jaxsim._inputs.ragged import round_up
from jaxsim._inputs.rows import Layout, Shape
from jaxsim._measures.interface import CovarianceMeasure
from jaxsim._measures.registry import builtin_name
from jaxsim._training.running_state import RunningState
from jaxsim._training.whole import WholeBatch

_LAYER_ARGUMENTS = ("student", "teacher", "students", "teachers", "layers")
_signature_of = cache(inspect.signature)


@dataclass
class Padding:
    """Pads the calls of one loss. The first batch's sizes are among those to pad to, so a fixed shape costs nothing.

    Attributes:
        first_shapes: The samples and positions of the first batch, with gradients (True) and without (False).
    """

    first_shapes: dict[bool, Shape] = field(default_factory=dict)

    def __call__(self, loss: Callable[..., Any], args: tuple, kwargs: dict[str, Any]) -> tuple[tuple, dict[str, Any]]:
        """Return the arguments with masked samples and positions appended.

        Tensors that do not fit each other are left as they are, for the loss to refuse.
        """
        is_share = isinstance(loss, WholeBatch)  # That is made anew at each step.
        signature = inspect.signature(loss) if is_share else _signature_of(loss)
        call = signature.bind(*args, **kwargs)
        arguments = call.arguments
        batch = _Batch.of(loss, arguments)
        if batch is None:
            return args, kwargs

        first_shape = () if is_share else self.first_shapes.setdefault(torch.is_grad_enabled(), batch.shape)
        if batch.shape == first_shape:
            return args, kwargs
        entries = sum(x.numel() for x in batch.tensors)
        arguments.update(batch.padded_to(_padded_shape(batch.shape, first_shape, entries)))
        return call.args, call.kwargs


def _padded_shape(shape: Shape, first_shape: Shape, entries: int) -> Shape:
    """Round each size up to one of a few, or to that of the first batch if that is nearer."""
    sizes = []
    for axis, size in enumerate(shape):
        rounded = round_up(size, entries)
        if len(first_shape) == len(shape) and size <= first_shape[axis]:
            rounded = min(rounded, first_shape[axis])
        sizes.append(rounded)
    return tuple(sizes)


@dataclass(frozen=True)
class _Batch:
    """The tensors of a call that have an entry for each sample.

    Attributes:
        sets: The layers, by the names of their arguments.
        layer_axis: The axis of the layers in a set that is one tensor.
        shape: The number of samples, and the sizes of the position axes that can be padded.
        tensors: All the layers.
        by_row: The `mask` and the `sample_weight`, where the call has them, for each sample or each position.
    """

    sets: dict[str, Any]
    layout: Layout
    layer_axis: int | None
    shape: Shape
    tensors: list[torch.Tensor]
    by_row: dict[str, torch.Tensor]

    @staticmethod
    def of(loss: Callable[..., Any], arguments: dict[str, Any]) -> "_Batch | None":
        """Read the arguments of a call, or return None if it cannot be padded."""
        if not _is_sure_to_take_padding(arguments):
            return None
        layout, layer_axis = _layout_of(loss, arguments)
        sets = {name: arguments[name] for name in _LAYER_ARGUMENTS if arguments.get(name) is not None}
        tensors = []
        map_leaves(tensors.append, sets)
        if not tensors or not all(isinstance(x, torch.Tensor) and x.ndim > 0 and x.numel() > 0 for x in tensors):
            return None

        if layout.reduce == "flatten" and any(x.ndim > 2 + (layer_axis is not None) for x in tensors):
            return None  # Whether positions may be flattened depends on the true number of samples.

        shapes = []
        for layers in sets.values():
            _map_layers(lambda x, axes: shapes.append(tuple(x.shape[i] for i in axes)), layers, layout, layer_axis)
        shape = _common_shape(shapes)
        if shape is None:
            return None

        by_row = {}
        for name in ("mask", "sample_weight"):
            if arguments.get(name) is not None:
                by_row[name] = _in_shape(arguments[name], shape, layout)
        if any(x is None for x in by_row.values()):
            return None
        return _Batch(sets, layout, layer_axis, shape, tensors, by_row)

    def padded_to(self, shape: Shape) -> dict[str, Any]:
        """Return the padded arguments by name. They always have a mask, so that they need only one program."""
        mask = self.by_row.get("mask")
        if mask is None:
            mask = torch.ones(self.shape, dtype=torch.bool, device=self.tensors[0].device)
        missing_axes = (1,) * (len(self.shape) - mask.ndim)
        by_row = self.by_row | {"mask": mask.reshape(mask.shape + missing_axes).expand(self.shape)}

        pad = partial(_pad, sizes=shape)
        padded = {name: _map_layers(pad, layers, self.layout, self.layer_axis) for name, layers in self.sets.items()}
        return padded | {name: pad(x, range(x.ndim)) for name, x in by_row.items()}


def _is_sure_to_take_padding(arguments: dict[str, Any]) -> bool:
    """A user's measure of rows may take no mask, and padded rows may not fit a `memory_limit`."""
    if arguments.get("memory_limit") is not None:
        return False
    measure = arguments.get("measure", "cka")
    return isinstance(measure, str | CovarianceMeasure) or builtin_name(measure) is not None


def _layout_of(loss: Callable[..., Any], arguments: dict[str, Any]) -> tuple[Layout, int | None]:
    """Return the layout and the `layer_axis` of a call. A loss on pooled moments has them in its state."""
    if isinstance(loss, WholeBatch):
        return loss.spec.layout, loss.spec.layer_axis
    state = arguments.get("state")
    if isinstance(state, RunningState):
        return state.options.spec.layout, state.options.spec.layer_axis
    reduce = "tokens" if arguments.get("per_example") else arguments.get("reduce") or "flatten"
    return Layout(reduce, arguments.get("feature_axis", -1)), arguments.get("layer_axis")


def _map_layers(f: Callable[[Any, list[int]], Any], layers: Any, layout: Layout, layer_axis: int | None) -> Any:
    """Apply `f(x, axes)` to each tensor of one argument. `axes` are those of its samples and its positions."""
    is_stack = isinstance(layers, torch.Tensor) and layer_axis is not None

    def apply(x: torch.Tensor) -> Any:
        axes = list(range(x.ndim))
        if is_stack and layer_axis is not None:
            del axes[layer_axis % x.ndim]
        if layout.reduce == "flatten" or len(axes) < 3:
            return f(x, axes[:1])
        del axes[layout.feature_axis % len(axes)]
        return f(x, axes)

    return map_leaves(apply, layers)


def _common_shape(shapes: list[Shape]) -> Shape | None:
    """Return the samples and positions of the layers, or None if their samples differ.

    A layer may have been pooled already. One mask cannot serve several lengths, so then only the samples are returned.
    """
    samples = {shape[:1] for shape in shapes}
    if len(samples) > 1 or samples == {()}:
        return None
    with_positions = {shape for shape in shapes if len(shape) > 1}
    if len(with_positions) == 1:
        return with_positions.pop()
    return samples.pop()


def _in_shape(x: Any, shape: Shape, layout: Layout) -> torch.Tensor | None:
    """Return a mask or weights with an entry for each sample or each position, or None if they are anything else."""
    if not isinstance(x, torch.Tensor):
        return None
    if x.shape in (shape, shape[:1]):
        return x
    if layout.reduce == "tokens" and x.shape == (math.prod(shape),):
        return x.reshape(shape)
    return None


def _pad(x: torch.Tensor, axes: Any, sizes: Shape) -> torch.Tensor:
    """Append zeros to the `axes` of `x`, up to these sizes. Axes that have no size stay as they are."""
    missing = [0] * x.ndim
    for axis, size in zip(axes, sizes, strict=False):
        missing[axis] = size - x.shape[axis]
    if not any(missing):
        return x
    # `pad` takes the amounts before and after each axis, from the last axis backwards.
    return torch.nn.functional.pad(x, [amount for after in reversed(missing) for amount in (0, after)])
