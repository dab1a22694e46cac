"""Activations over many batches, joined along the samples."""

import os
from collections import OrderedDict
from collections.abc import Callable, Iterable, Mapping
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxsim._inputs.arrays import as_mask, to_host, to_numpy
from jaxsim._inputs.layers import container_like, is_flat_list, is_layer_set, named_arrays
from jaxsim._inputs.names import listed
from jaxsim._io import folder
from jaxsim._progress import naming, progress_bar
from jaxsim._warn import warn


def collect(
    batches: Iterable[Any],
    *readers: Callable[[Any], Any],
    keep: Callable[[Any], Any] | None = None,
    directory: str | os.PathLike | None = None,
    progress: bool | None = None,
) -> Any:
    """What each `reader(batch)` gives, an array or a set of layers, joined along the samples as NumPy arrays.

    All readers see each batch in one pass, so a shuffled loader cannot misalign them. There is one result a reader:
    a tuple, unless there is one reader. `keep(batch)` marks the rows that count, with an entry a sample; or with an
    entry a position, and then each counted position becomes a row, and a sample's label is repeated for it.

    With `directory` the results are memory-mapped .npy files, which `io.load` and the commands read: in that folder,
    or for several readers in its subfolders 0, 1, ... They replace an earlier collection there only once all are whole.
    A progress bar shows on a terminal or in a notebook, unless `progress` says otherwise.

    >>> batches = [(np.ones((3, 2)), ["cat", "dog", "cat"]), (np.ones((1, 2)), ["horse"])]
    >>> layers, labels = collect(batches, lambda batch: {"doubled": 2 * batch[0]}, lambda batch: batch[1])
    >>> layers["doubled"].shape, labels.tolist()
    ((4, 2), ['cat', 'dog', 'cat', 'horse'])
    """
    if not readers or not all(map(callable, readers)) or not (keep is None or callable(keep)):
        raise TypeError("collect takes the batches, and then one or more functions of a batch; keep is one too.")
    root, several = None if directory is None else Path(directory), len(readers) > 1
    places = [str(k) if several else "" for k in range(len(readers))]
    with nullcontext() if root is None else folder.replacing(root) as draft, progress_bar(batches, progress) as bar:
        results = [_Result(draft and draft / place) for place in places]
        for number, batch in enumerate(bar):
            with naming(f"Batch {number}, keep"):
                mask = keep and as_mask(to_numpy(keep(batch)))
            rows = None
            for k, (reader, result) in enumerate(zip(readers, results, strict=True)):
                with naming(f"Batch {number}" + f", reader {k}" * several):
                    rows = result.add(reader(batch), mask, rows)
        if not results[0].columns:
            raise ValueError("collect got no batches.")
        for result in results:
            result.close()
        if draft and several:
            folder.write_index(draft, {place: place for place in places})
    found = tuple(result.joined(root and root / place) for result, place in zip(results, places, strict=True))
    return found if several else found[0]


class _Column:
    """One layer so far."""

    def __init__(self, first: np.ndarray, path: Path | None) -> None:
        self.shape, self.dtype, self.path, self.rows = first.shape[1:], first.dtype, path, 0
        self.pieces: list[np.ndarray] = []

    def add(self, x: np.ndarray, what: str) -> None:
        if x.shape[1:] != self.shape:
            raise ValueError(
                f"a sample of {what} has shape {x.shape[1:]}, but had {self.shape} in the first batch. Where lengths "
                "vary, pool in the reader, or give keep= the attention mask to collect the counted tokens."
            )
        text = self.dtype.kind in "US"
        if text != (x.dtype.kind in "US") or not (text or np.can_cast(x.dtype, self.dtype)):
            raise TypeError(f"{what} has dtype {x.dtype}, but had {self.dtype} in the first batch. Give it one dtype.")
        if self.path is None or text:  # the longest label sets the dtype, and labels are small
            self.pieces.append(np.array(x, None if text else self.dtype))  # a copy: loaders reuse their buffers
        else:
            folder.append(self.path, x.astype(self.dtype, copy=False), self.rows)
        self.rows += len(x)

    def in_memory(self) -> np.ndarray:
        pieces, self.pieces = self.pieces, []
        return np.concatenate(pieces)


class _Result:
    """One reader's layers so far."""

    def __init__(self, place: Path | None) -> None:
        self.place = place
        self.columns: dict[str, _Column] = {}
        self.rebuild: Callable[[list[np.ndarray]], Any] = list

    def add(self, value: Any, mask: Any, rows: int | None) -> int | None:
        """`rows` is how many the batch's other layers have. It is returned, once it is known."""
        value = _with_label_arrays(value)
        single = not is_layer_set(value)
        names, arrays = (("values",), (value,)) if single else named_arrays(value, "the reader's result")
        if not self.columns:
            self.rebuild = (lambda arrays: arrays[0]) if single else container_like(value, names)
        elif odd := [name for name in (*self.columns, *names) if (name in names) != (name in self.columns)]:
            raise ValueError(f"only one of this batch and the first has the layers {listed(odd)}.")
        for number, (name, x) in enumerate(zip(names, arrays, strict=True)):
            what = "the result" if single else f"layer {name!r}"
            x = _counted(_storable(x, what), mask, what)
            if rows not in (None, len(x)):
                raise ValueError(
                    f"{what} has shape {x.shape}, but the batch has {rows} samples before it. Every layer needs the "
                    "samples on its first axis: choose those that have, for example with layers=capture.blocks."
                )
            if name not in self.columns:
                self.columns[name] = _Column(x, self.place and self.place / folder.file_name(number, name))
                if self.place:
                    self.place.mkdir(exist_ok=True)
            self.columns[name].add(x, what)
            rows = len(x)
        return rows

    def close(self) -> None:
        if not next(iter(self.columns.values())).rows:
            raise ValueError("collect got no samples that count.")
        if self.place:
            for column in self.columns.values():
                if column.path and column.pieces:
                    np.save(column.path, column.in_memory())
            folder.write_index(self.place, {folder.file_name(i, name): name for i, name in enumerate(self.columns)})

    def joined(self, place: Path | None) -> Any:
        if place is None:
            return self.rebuild([column.in_memory() for column in self.columns.values()])
        return self.rebuild([folder.memory_map(place / file) for file in folder.read_index(place)])


def _with_label_arrays(value: Any) -> Any:
    if isinstance(value, Mapping) and any(map(is_flat_list, value.values())):
        return OrderedDict((key, _with_label_arrays(entry)) for key, entry in value.items())
    return np.array(value) if is_flat_list(value) else value


def _storable(x: Any, what: str) -> np.ndarray:
    values = to_host(x)
    if values.dtype == object and all(isinstance(entry, str) for entry in values.flat):
        values = values.astype(str)
    if values.dtype == object or values.ndim == 0:
        raise TypeError(f"{what} must be an array with the samples first, but is a {type(x).__name__}.")
    eight_bit = values.itemsize == 1 and jnp.issubdtype(values.dtype, jnp.floating)  # .npy cannot name their kind
    return values.astype(jnp.bfloat16) if eight_bit else values


def _counted(x: np.ndarray, mask: Any, what: str) -> np.ndarray:
    if mask is None:
        return x
    if x.shape == mask.shape[:1]:
        return x[np.nonzero(mask)[0]]
    if x.shape == mask.shape and jnp.issubdtype(x.dtype, jnp.floating):
        warn(f"{what} has the shape of keep(batch), so it is read as one number a position. Is it pooled already?")
    if x.shape[: mask.ndim] == mask.shape:
        return x[mask]
    if len(x) == mask.size:  # pooled by "tokens" already
        return x[mask.ravel()]
    raise ValueError(f"{what} has shape {x.shape}, which does not begin with the shape {mask.shape} of keep(batch).")
