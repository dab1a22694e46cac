"""Activations from files, and results to and from JSON."""

import os
from collections import OrderedDict
from collections.abc import Iterable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from jaxsim._inputs.layers import ordered
from jaxsim._inputs.names import as_patterns, select
from jaxsim._io.formats import opened, reading
from jaxsim._io.records import Result, check_writable, read_record, record_of, result_of, write_record, write_whole

__all__ = ["load", "load_result", "save_result"]


def load(path: str | os.PathLike[str], *, layers: str | Iterable[str] | None = None) -> OrderedDict[str, np.ndarray]:
    """Read named arrays from a file or a folder.

    A .npy file is memory-mapped, and its array is named after the file. Nested names are joined with "/". A stored
    order is kept, and sorted names are put in natural order (layer2 before layer10). Pickled objects are refused, so
    that no code in a file is run. Files whose names end in their rows, as "features_0-64.npy" and "features_64-100.npy"
    do, are joined into one layer.

    Args:
        path: A .npy, .npz, .safetensors, .pt, .pth, .h5 or .hdf5 file, or a folder of .npy or .safetensors files.
            PyTorch's files need the extra `torch`, and HDF5 files the extra `hdf5`. The .safetensors files of a folder
            are shards, unless each holds one tensor of the same name: then each file is a layer.
        layers: The names or shell patterns of the arrays to read, in the order wanted. By default all are read.

    Returns:
        The NumPy arrays by name, in layer order.

    Raises:
        FileNotFoundError: If `path` does not exist.
        ValueError: If the file has another format, is damaged, or holds pickled objects or no arrays; if an HDF5 link
            or virtual source is broken; or if an entry of `layers` matches no name.
        ModuleNotFoundError: If the format needs an extra that is not installed.

    Warns:
        JaxsimWarning: If PyTorch reads the file, and is too old (before 2.10) to ensure that no code in it is run; if
            parts of an HDF5 data set were never written; or if a folder has .safetensors files beside its .npy files,
            since only the .npy files are read.

    >>> np.savez(tmp_path / "run.npz", embed=np.ones((4, 2)), block1=np.ones((4, 3)))
    >>> list(load(tmp_path / "run.npz"))
    ['embed', 'block1']
    """
    with opened(Path(path)) as (names, readers):
        patterns = as_patterns(layers)
        chosen_names = select(names, patterns, f" of {path}")
        arrays = []
        for name in chosen_names:
            source = path if len(names) == 1 else f"{name!r} in {path}"
            with reading(source):
                arrays.append(readers[name]())

    user_set_the_order = patterns is not None and len(chosen_names) <= len(patterns)
    if not user_set_the_order:
        # The order is the file's, at least among a pattern's matches. The type of `names` says if that is a guess.
        chosen_names = type(names)(chosen_names)
    return ordered(chosen_names, arrays)


def save_result(path: str | os.PathLike[str], result: Result) -> None:
    """Write a result as JSON, which `load_result` of this and every later release opens.

    The file keeps every field of the result. For a matrix or a series, those include the layers' names, the measure and
    its `measure_options`. One that `jit` returned has lost those options, and `dataclasses.replace` can set them. An
    `Interval`, a `Difference` and a `PermutationTest` keep their `measure` and `level`, where they have them.

    Args:
        path: The file to write. An existing file is replaced only once the new one is whole, and keeps its mode.
        result: Any result of the library that has names or named fields: a `LayerMatrix`, `LayerSeries`, `Profile`,
            `Envelope`, `Discrepancy`, `Interval`, `Difference`, `PermutationTest`, `PairwisePermutationTest` or
            `LinearMap`.

    Raises:
        TypeError: If `path` is not a path, or if `result` is of another class or is being traced.
        ValueError: If `path` is a folder, or its folder does not exist.

    >>> x = np.random.default_rng(0).normal(size=(200, 8))
    >>> save_result(tmp_path / "cka.json", jaxsim.pairwise({"input": x}, {"half": x[:, :4]}))
    >>> load_result(tmp_path / "cka.json")
    cka      half
    input  0.6788
    """
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"save_result takes the path first and then the result, but got a {type(path).__name__} first.")
    path = Path(path)
    check_writable(path)
    write_whole({path: partial(write_record, record_of(result))})


def load_result(path: str | os.PathLike[str]) -> Any:
    """Read a result from a JSON file.

    Args:
        path: A file that `save_result` wrote, or that a command wrote for `--json`.

    Returns:
        The result, of the class that was saved. The file of `jaxsim compare` gives a `LayerMatrix`, or with
        `--permutations` a `stats.PairwisePermutationTest`. That of `jaxsim profile` gives a `Profile`.

    Raises:
        FileNotFoundError: If `path` does not exist.
        ValueError: If the file is damaged, is not a result of jaxsim, or has the format of a later release.
    """
    path = Path(path)
    return result_of(read_record(path), path)
