"""Checks class labels and neighbourhood sizes."""

import math
from dataclasses import dataclass, field, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxsim._inputs.arrays import is_traced, to_numpy
from jaxsim._inputs.layers import Layers, indexes_of, require_one_order
from jaxsim._inputs.rows import Inputs
from jaxsim._inputs.weights import without_zero_weights

# These are NumPy's codes for signed and unsigned integers, booleans, Unicode, bytes, objects and variable-width text.
_LABEL_KINDS = "iubUSOT"
# PyTorch and transformers give this label to the tokens that no loss should read. Among other negative labels it is one
# more class.
_IGNORED = -100


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Labels:
    """Class labels as integers.

    Attributes:
        codes: One integer for each row, from 0 to `classes` − 1.
        classes: The number of classes.
    """

    codes: Any
    classes: int = field(metadata={"static": True})


def with_labels(inputs: Inputs, labels: Any, num_classes: int | None, layers: Layers) -> tuple[Inputs, Labels]:
    """Check the labels against the layers, and encode them with one integer for each row.

    With reduce="tokens" there may be one label for each position, or one for each sequence. The inputs come back with
    the rows masked whose label is −100.
    """
    if num_classes is not None and not (is_integer(num_classes) and num_classes >= 2):
        raise ValueError(f"num_classes must be an integer of at least 2, but is {num_classes!r}.")
    require_one_order([*layers.indexes, *indexes_of({"labels": labels})])
    traced = is_traced(labels)
    labels = jnp.asarray(labels) if traced else to_numpy(labels)
    shape = inputs.layout.samples(layers.shapes[0])
    rows = math.prod(shape)
    if labels.shape not in (shape, shape[:1], (rows,)):
        raise ValueError(
            f"labels has shape {labels.shape}, but {layers.describe(0)} needs one label a sample: shape {shape}."
        )
    if labels.dtype.kind not in _LABEL_KINDS:
        raise TypeError(f"labels must be integers, booleans or strings, but have dtype {labels.dtype}. Cast them.")
    if labels.size < rows:  # There is one label a sequence. Unlike `repeat`, this keeps the labels' sharding.
        xp = jnp if traced else np
        labels = xp.broadcast_to(labels[:, None], (len(labels), rows // len(labels)))
    labels = labels.ravel()
    if traced:
        return inputs, _encode_traced(labels, num_classes)
    if labels.dtype.kind == "i" and np.unique(labels[labels < 0]).tolist() == [_IGNORED]:
        is_labelled = labels != _IGNORED
        inputs = replace(inputs, mask=without_zero_weights(inputs.mask, is_labelled.reshape(shape)))
        labels = np.where(is_labelled, labels, labels.max())
    return inputs, _encode_on_host(labels, num_classes, inputs, shape)


def _encode_traced(labels: Any, num_classes: int | None) -> Labels:
    """Take traced labels as their own codes, since their values cannot be read."""
    if num_classes is None:
        if labels.dtype != bool:
            raise ValueError("Traced labels need num_classes, and must run from 0 to num_classes - 1.")
        num_classes = 2
    return Labels(labels.astype(jnp.int32), int(num_classes))


def _encode_on_host(labels: Any, num_classes: int | None, inputs: Inputs, shape: tuple[int, ...]) -> Labels:
    """Number the distinct labels in sorted order, and check the classes of the unmasked rows."""
    unmasked = unmasked_rows(inputs, shape)
    if labels.dtype == object:
        if any(map(is_missing, labels[unmasked])):
            raise ValueError("labels has a missing value (None or NaN). Give that sample a label, or mask it out.")
        labels = labels.astype(str)
    classes, codes = np.unique(labels, return_inverse=True)
    present = classes[np.unique(codes[unmasked])]
    if len(present) == 1:
        raise ValueError(f"labels needs at least two classes, but every counted sample is {present.tolist()[0]!r}.")
    if num_classes is not None and len(present) > num_classes and not is_traced(inputs.mask):
        raise ValueError(f"num_classes is {num_classes}, but labels holds {len(present)} classes.")
    return Labels(codes.astype(np.int32), max(len(classes), 2))


def is_missing(label: Any) -> bool:
    return not isinstance(label, str) and str(label) in ("None", "nan", "<NA>", "NaT")


def unmasked_rows(inputs: Inputs, shape: tuple[int, ...]) -> Any:
    """Return an index that selects the unmasked rows, or all rows if the mask is traced.

    `shape` is (samples,), or with reduce="tokens", (sequences, *positions).
    """
    if inputs.mask is None or is_traced(inputs.mask):
        return slice(None)
    mask = to_numpy(inputs.mask).reshape(shape[0], -1)
    if len(shape) == 1:
        return mask.any(axis=1)
    return np.broadcast_to(mask, (shape[0], math.prod(shape[1:]))).ravel()


def as_sizes(k: Any) -> tuple[int, ...]:
    """Return one neighbourhood size, or several, as a tuple of positive integers."""
    sizes = tuple(k) if isinstance(k, tuple | list | range) else (k,)
    if not sizes or not all(is_integer(size) and size > 0 for size in sizes):
        raise ValueError(f"k must be a positive integer or a tuple of them, but is {k!r}.")
    return tuple(map(int, sizes))


def is_integer(x: Any) -> bool:
    """Return whether `x` is an integer of Python or NumPy. A boolean is not."""
    return isinstance(x, int | np.integer) and not isinstance(x, bool)
