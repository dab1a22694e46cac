"""The state of a `RunningLoss` as one tensor of bytes. This is a stored format: see docs/formats.md.

A module that has seen no batch does not know the shapes of its state, so a checkpoint cannot be matched to it tensor
by tensor. Bytes also pass unchanged through the tools that cast a model's floats. Importing this file needs PyTorch.
"""

import json
from collections import OrderedDict
from typing import Any, NamedTuple

import jax
import numpy as np
import safetensors.torch
import torch
from safetensors import SafetensorError

from jaxsim._inputs.layers import is_layer_set, named_arrays
from jaxsim._inputs.rows import Shape
from jaxsim._training.running import running_init
from jaxsim._training.running_state import VERSION, RunningState

# The header is filled up to a multiple of this, so that the state's size does not depend on the first batch's. A loader
# that fills tensors in place needs that.
_HEADER_BLOCK = 2**16

Outline = list[Any]
"""For the students and then the teachers: each layer's shape by its name, or the shape of their stack."""


class Saved(NamedTuple):
    """What a `RunningLoss` saves. Before its first training batch, it has no outline, options or arrays.

    Attributes:
        outline: The layers of the first batch.
        first_shape: The samples and positions of that batch, to which later ones may be padded.
        options: What the moments stand for, as `_options_of` gives it.
        arrays: The arrays of the `RunningState`, by their paths.
    """

    outline: Outline | None
    first_shape: Shape | None
    options: dict[str, Any] | None
    arrays: dict[str, torch.Tensor]

    @staticmethod
    def of(state: RunningState | None, outline: Outline | None, first_shape: Shape | None) -> "Saved":
        options = None if state is None else _options_of(state)
        return Saved(outline, first_shape, options, _arrays_of(state))

    def restored(self, options: dict[str, Any]) -> RunningState | None:
        """Return the state, given the `options` of `running_init`. Raise a ValueError if it was made with others."""
        if self.outline is None:
            return None
        empty = running_init(*_examples_of(self.outline), **options)
        if _options_of(empty) != self.options:
            raise ValueError(
                f"This state was saved by a RunningLoss with {self.options}, but is loaded into one with "
                f"{_options_of(empty)}. To start afresh, leave its '_extra_state' out, and load with strict=False."
            )
        return jax.tree.unflatten(jax.tree.structure(empty), [self.arrays[path] for path in _arrays_of(empty)])

    def to_bytes(self) -> torch.Tensor:
        header = json.dumps(
            dict(version=VERSION, outline=self.outline, first_shape=self.first_shape, options=self.options)
        )
        header += " " * (-len(header) % _HEADER_BLOCK)
        return _as_tensor(safetensors.torch.save(self.arrays | {"header": _as_tensor(header.encode())}))

    @staticmethod
    def from_bytes(stored: torch.Tensor) -> "Saved":
        try:
            arrays = safetensors.torch.load(_as_bytes(stored))
        except SafetensorError as error:
            raise ValueError(
                f"The saved state of a RunningLoss is damaged ({error}). It is a tensor of bytes, which must not be "
                "cast or averaged with the weights."
            ) from None
        header = json.loads(_as_bytes(arrays.pop("header")))
        if header["version"] > VERSION:
            raise ValueError(
                f"This state has format version {header['version']}, so it needs a later release of jaxsim."
            )
        first_shape = None if header["first_shape"] is None else tuple(header["first_shape"])
        return Saved(header["outline"], first_shape, header["options"], arrays)


def _as_tensor(data: bytes) -> torch.Tensor:
    return torch.frombuffer(bytearray(data), dtype=torch.uint8)


def _as_bytes(tensor: torch.Tensor) -> bytes:
    return tensor.cpu().flatten().view(torch.uint8).numpy().tobytes()


def outline_of(students: Any, teachers: Any) -> Outline:
    """Return the names and the shapes of a batch's layers."""
    outline = []
    for layers in (students, teachers):
        if is_layer_set(layers):
            names, arrays = named_arrays(layers, "layers")
            outline.append({name: list(np.shape(x)) for name, x in zip(names, arrays, strict=True)})
        else:
            outline.append(list(np.shape(layers)))
    return outline


def _examples_of(outline: Outline) -> list[Any]:
    """Return the students and the teachers of a batch with this outline, as shapes for `running_init`."""

    def example(shape: list[int]) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(shape, np.float32)

    examples = []
    for shapes in outline:
        if isinstance(shapes, dict):
            examples.append(OrderedDict((name, example(shape)) for name, shape in shapes.items()))
        else:
            examples.append(example(shapes))
    return examples


def _arrays_of(state: RunningState | None) -> dict[str, Any]:
    """Return the arrays of a state by their paths, such as "pooled.moments.crosses.0", in the order of its leaves."""
    leaves = jax.tree.leaves_with_path(state)
    return {jax.tree_util.keystr(path, simple=True, separator="."): x for path, x in leaves}


def _options_of(state: RunningState) -> dict[str, Any]:
    """Return the options that must not change between saving and loading, as JSON would give them back."""
    options = state.options
    students, teachers = options.spec.names
    return {
        "measure": options.pooling.measure.name,
        "repel": options.repel,
        "reduce": options.spec.layout.reduce,
        "feature_axis": int(options.spec.layout.feature_axis),
        "pairs": [[students[i], teachers[j]] for i, j in options.pooling.contents.pairs],
    }
