"""Collects activations over many batches, and joins them along the samples."""

import operator
import os
from collections import OrderedDict
from collections.abc import Callable, Iterable, Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxsim._inputs.arrays import as_dense, as_mask, is_mapping, to_host, to_numpy
from jaxsim._inputs.layers import container_like, is_flat_list, is_layer_set, named_arrays
from jaxsim._inputs.names import listed
from jaxsim._io import folder
from jaxsim._progress import prefix_errors, progress_bar
from jaxsim._types import ArrayInput, LayerSet
from jaxsim._warn import warn

_SQUEEZE_ADVICE = "squeeze() removes it from a batch of one: name the axis to squeeze, as in squeeze(-1)."


def collect(
    batches: Iterable[Any],
    *readers: Callable[[Any], ArrayInput | LayerSet],
    keep: Callable[[Any], ArrayInput] | None = None,
    with_groups: bool = False,
    directory: str | os.PathLike[str] | None = None,
    progress: bool | None = None,
) -> Any:
    """Call each reader on every batch, and join its results along the samples, as NumPy arrays.

    All readers see each batch in one pass, so a shuffled loader cannot misalign them.

    Args:
        batches: The batches, such as a data loader. They are iterated once.
        *readers: One or more functions of a batch. Each returns an array, a list of labels, or a set of layers, with
            the samples first.
        keep: A function of a batch that returns a mask of the rows to keep. The mask has an entry for each sample, or
            for each position. In the second case each kept position becomes a row, and a sample's label is repeated
            for it.
        with_groups: Whether to add a last result, which holds for each row the number of the sample that it came from,
            counted over all batches. Tokens of one sequence are not independent, so pass this as `groups=` to
            `jaxsim.stats`, `heldout_r2` and `probe_accuracy`. It is stored like the result of one more reader.
        directory: A folder in which to store the results, as .npy files that `io.load` and the commands read. With
            several readers, the files go in its subfolders 0, 1 and so on. They replace an earlier collection there
            only once all are complete. Only one run at a time may write there, since each removes what an unfinished
            run has left.
        progress: Whether to show a progress bar. By default it shows on a terminal and in a notebook.

    Returns:
        The result of the only reader, or a tuple with the result of each and then any groups. A result is an array, or
        a set of layers if the reader returns one. With `directory`, the arrays are memory-mapped.

    Raises:
        TypeError: If there is no reader, or a reader or `keep` is not callable; if a layer is not a dense array with an
            axis of samples; or if its dtype cannot be safely cast to the one that it had in the first batch.
        ValueError: If there are no batches, or no samples are kept; if the layers' names, or the shape of a sample,
            differ from the first batch; if the layers of a batch differ in their number of rows, or do not fit the
            mask; or if `directory` holds files that `collect` did not write, and either no earlier collection or a
            file that would be overwritten. It is also raised for an additive attention mask, or lengths as a mask.

    Warns:
        JaxsimWarning: If the first batch holds one sample and its result seems to have lost the axis of samples; or if
            a layer of floats has the very shape of a mask of positions, and so may be pooled already.

    >>> batches = [(np.ones((3, 2)), ["cat", "dog", "cat"]), (np.ones((1, 2)), ["horse"])]
    >>> layers, labels = collect(batches, lambda batch: {"doubled": 2 * batch[0]}, lambda batch: batch[1])
    >>> layers["doubled"].shape, labels.tolist()
    ((4, 2), ['cat', 'dog', 'cat', 'horse'])
    """
    if not readers or not all(map(callable, readers)) or not (keep is None or callable(keep)):
        raise TypeError("collect takes the batches, and then one or more functions of a batch; keep is one too.")
    root = None if directory is None else Path(directory)
    num_results = len(readers) + 1 if with_groups else len(readers)
    subfolders = [str(number) for number in range(num_results)] if num_results > 1 else [""]

    # Files are written to a draft folder, and move to `root` when its context ends without an error.
    draft_context = nullcontext() if root is None else folder.replacing(root)
    with draft_context as draft, progress_bar(batches, progress) as batches_with_bar:
        collectors = [_ReaderCollector(_path_in(draft, subfolder)) for subfolder in subfolders]
        samples_seen = 0
        for batch_number, batch in enumerate(batches_with_bar):
            samples, sample_of_row = _add_batch(batch, batch_number, readers, collectors[: len(readers)], keep)
            if with_groups:
                collectors[-1].add(samples_seen + sample_of_row, mask=None, batch_rows=None)
            samples_seen += samples
        if not collectors[0].layers:
            raise ValueError("collect got no batches.")
        for collector in collectors:
            collector.close()
        if draft is not None and num_results > 1:
            folder.write_index(draft, {subfolder: subfolder for subfolder in subfolders})

    results = tuple(
        collector.result(_path_in(root, subfolder)) for collector, subfolder in zip(collectors, subfolders, strict=True)
    )
    return results if num_results > 1 else results[0]


class _LayerCollector:
    """The rows of one layer that have been collected so far.

    Attributes:
        sample_shape: The shape of one row, which the first batch sets.
        dtype: The dtype of the first batch.
        path: The layer's .npy file, or None if the layer stays in memory.
        num_rows: How many rows have been added.
        chunks: The batches that are held in memory.
    """

    def __init__(self, first_batch: np.ndarray, path: Path | None) -> None:
        self.sample_shape = first_batch.shape[1:]
        self.dtype = first_batch.dtype
        self.path = path
        self.num_rows = 0
        self.chunks: list[np.ndarray] = []

    def check(self, x: np.ndarray, label: str) -> None:
        """Raise unless a later batch fits the shape and dtype of the first. `label` names the layer in the error."""
        if x.shape[1:] != self.sample_shape:
            this_batch_is_squeezed = x.shape == self.sample_shape
            first_batch_was_squeezed = x.shape[1:] == (self.num_rows, *self.sample_shape)
            if this_batch_is_squeezed or first_batch_was_squeezed:
                raise ValueError(
                    f"{label} has shape {x.shape}, but a sample had shape {self.sample_shape} in the first batch, so "
                    f"one of the two has lost its axis of samples. {_SQUEEZE_ADVICE}"
                )
            raise ValueError(
                f"a sample of {label} has shape {x.shape[1:]}, but had {self.sample_shape} in the first batch. Where "
                "lengths vary, pool in the reader, or give keep= the attention mask to collect the counted tokens."
            )
        if _is_text(self.dtype):
            dtype_fits = _is_text(x.dtype)
        else:
            dtype_fits = not _is_text(x.dtype) and np.can_cast(x.dtype, self.dtype)
        if not dtype_fits:
            raise TypeError(f"{label} has dtype {x.dtype}, but had {self.dtype} in the first batch. Give it one dtype.")

    def add(self, x: np.ndarray) -> None:
        """Append a batch's rows. Those that stay in memory are copied, since loaders reuse their buffers."""
        if _is_text(self.dtype):
            # Text stays in memory until the end, because the longest label sets the dtype, and labels are small.
            self.chunks.append(np.array(x))
        elif self.path is None:
            self.chunks.append(np.array(x, self.dtype))
        else:
            folder.append(self.path, x.astype(self.dtype, copy=False), self.num_rows)
        self.num_rows += len(x)

    def pop_concatenated(self) -> np.ndarray:
        """Return the batches in memory as one array, and let go of them."""
        chunks = self.chunks
        self.chunks = []
        return np.concatenate(chunks)


class _ReaderCollector:
    """The layers of one reader that have been collected so far.

    Attributes:
        directory: The folder to write to, or None if the layers stay in memory.
        layers: The layers by name, in the order of the first batch.
        rebuild: Puts a list of the layers' arrays in the form that the reader returned for the first batch.
    """

    def __init__(self, directory: Path | None) -> None:
        self.directory = directory
        self.layers: dict[str, _LayerCollector] = {}
        self.rebuild: Callable[[list[np.ndarray]], Any] = list

    def add(self, value: Any, mask: Any, batch_rows: int | None) -> int | None:
        """Add the rows that `mask` keeps of what the reader returned for a batch, and return their number.

        `batch_rows` is the number that the earlier readers gave for this batch, or None for the first reader.
        """
        value = _with_label_arrays(value)
        is_single_array = not is_layer_set(value)
        if is_single_array:
            names = ("values",)
            arrays = (value,)
        else:
            names, arrays = named_arrays(value, "the reader's result")

        if self.layers:
            self._check_names(names)
        elif is_single_array:
            self.rebuild = operator.itemgetter(0)
        else:
            self.rebuild = container_like(value, names)

        for position, (name, array) in enumerate(zip(names, arrays, strict=True)):
            label = "the result" if is_single_array else f"layer {name!r}"
            x = _kept_rows(_as_storable(array, label), mask, label)
            if name in self.layers:
                self.layers[name].check(x, label)
            if batch_rows is not None and len(x) != batch_rows:
                raise ValueError(
                    f"{label} has shape {x.shape}, but the batch has {batch_rows} samples before it. Every layer needs "
                    "the samples on its first axis: choose those that have, for example with layers=capture.blocks."
                )
            if name not in self.layers:
                self._start_layer(position, name, x)
            self.layers[name].add(x)
            batch_rows = len(x)
        return batch_rows

    def first_layer(self) -> _LayerCollector:
        return next(iter(self.layers.values()))

    def close(self) -> None:
        """Check that some rows were kept. With a directory, write the layers that are still in memory and the index."""
        if self.first_layer().num_rows == 0:
            raise ValueError("collect got no samples that count.")
        if self.directory is None:
            return
        for layer in self.layers.values():
            if layer.path is not None and layer.chunks:
                np.save(layer.path, layer.pop_concatenated())
        names_by_file = {folder.file_name(position, name): name for position, name in enumerate(self.layers)}
        folder.write_index(self.directory, names_by_file)

    def result(self, final_directory: Path | None) -> Any:
        """Return the joined layers: from memory, or memory-mapped from the folder to which the files have moved."""
        if final_directory is None:
            return self.rebuild([layer.pop_concatenated() for layer in self.layers.values()])
        return self.rebuild([folder.memory_map(final_directory / file) for file in folder.read_index(final_directory)])

    def _check_names(self, names: Sequence[str]) -> None:
        missing = [name for name in self.layers if name not in names]
        added = [name for name in names if name not in self.layers]
        if missing or added:
            raise ValueError(f"only one of this batch and the first has the layers {listed(missing + added)}.")

    def _start_layer(self, position: int, name: str, first_batch: np.ndarray) -> None:
        path = None
        if self.directory is not None:
            self.directory.mkdir(exist_ok=True)
            path = self.directory / folder.file_name(position, name)
        self.layers[name] = _LayerCollector(first_batch, path)


def _add_batch(
    batch: Any,
    batch_number: int,
    readers: Sequence[Callable[[Any], Any]],
    collectors: Sequence[_ReaderCollector],
    keep: Callable[[Any], Any] | None,
) -> tuple[int, np.ndarray]:
    """Add what each reader returns for a batch to its collector. An error names the batch and the function.

    Returns:
        The number of samples in the batch, and for each row that was added, the sample that it came from.
    """
    mask = None
    if keep is not None:
        with prefix_errors(f"Batch {batch_number}, keep"):
            mask = as_mask(to_numpy(keep(batch)))

    batch_rows = None
    for reader_number, (reader, collector) in enumerate(zip(readers, collectors, strict=True)):
        location = f"Batch {batch_number}"
        if len(readers) > 1:
            location += f", reader {reader_number}"
        with prefix_errors(location):
            batch_rows = collector.add(reader(batch), mask, batch_rows)

    if mask is not None:
        return len(mask), np.nonzero(mask)[0]
    if batch_number == 0:
        _warn_if_squeezed(batch, collectors[0].first_layer())
    samples = batch_rows or 0
    return samples, np.arange(samples)


def _warn_if_squeezed(first_batch: Any, layer: _LayerCollector) -> None:
    """Warn if a first batch of one sample gave a vector of floats, whose features would then count as rows.

    If every batch holds one sample, no later batch will show that the axis of samples was lost.
    """
    if is_mapping(first_batch):
        first_batch = [entry for _, entry in first_batch.items()]
    shapes = [x.shape for x in jax.tree.leaves(first_batch) if getattr(x, "ndim", 0)]
    is_float_vector = layer.sample_shape == () and layer.num_rows > 1 and jnp.issubdtype(layer.dtype, jnp.floating)
    if is_float_vector and shapes and all(shape[0] == 1 for shape in shapes):
        warn(
            f"The first batch holds one sample, but its result has shape ({layer.num_rows},), which counts as "
            f"{layer.num_rows} samples. It may have lost its axis of samples. {_SQUEEZE_ADVICE}"
        )


def _path_in(directory: Path | None, name: str) -> Path | None:
    return None if directory is None else directory / name


def _is_text(dtype: np.dtype) -> bool:
    return dtype.kind in "US"


def _with_label_arrays(value: Any) -> Any:
    """Turn flat lists of numbers or strings into arrays, also in a mapping, so that they are not read as layer sets."""
    if is_mapping(value) and any(is_flat_list(entry) for _, entry in value.items()):
        return OrderedDict((key, _with_label_arrays(entry)) for key, entry in value.items())
    return np.array(value) if is_flat_list(value) else value


def _as_storable(x: Any, label: str) -> np.ndarray:
    """Return `x` as a NumPy array that has an axis of samples, and a dtype that a .npy file can hold."""
    values = to_host(as_dense(x, label))
    if values.dtype == object and all(isinstance(entry, str) for entry in values.flat):
        values = values.astype(str)
    if values.ndim == 0 and hasattr(x, "shape"):
        raise TypeError(f"{label} has no axis of samples. {_SQUEEZE_ADVICE}")
    if values.dtype == object or values.ndim == 0:
        raise TypeError(f"{label} must be an array with the samples first, but is a {type(x).__name__}.")
    if values.itemsize == 1 and jnp.issubdtype(values.dtype, jnp.floating):
        return values.astype(jnp.bfloat16)  # A .npy file cannot say which kind of 8-bit float it holds.
    return values


def _kept_rows(x: np.ndarray, mask: Any, label: str) -> np.ndarray:
    """Return a row of `x` for each true entry of `mask`, which has an entry for each sample or for each position."""
    if mask is None:
        return x
    if x.shape == mask.shape[:1]:
        # `x` has one value for each sample, such as a label, which is repeated for each of its kept positions.
        sample_indices = np.nonzero(mask)[0]
        return x[sample_indices]
    if x.shape == mask.shape and jnp.issubdtype(x.dtype, jnp.floating):
        warn(f"{label} has the shape of keep(batch), so it is read as one number a position. Is it pooled already?")
    if x.shape[: mask.ndim] == mask.shape:
        return x[mask]
    if len(x) == mask.size:  # The positions are rows already, as after pooling by "tokens".
        return x[mask.ravel()]
    message = f"{label} has shape {x.shape}, which does not begin with the shape {mask.shape} of keep(batch)."
    if len(mask) == 1:
        message += f" It may have lost its axis of samples. {_SQUEEZE_ADVICE}"
    raise ValueError(message)
