"""One opener for each format of activations.

An opener takes a path, and an `ExitStack` that keeps its files open. It returns the names of the arrays in order, and
a reader for each: a function without arguments that reads the array.

Openers and readers refuse a file with a TypeError, whose text `reading` puts after "Cannot read <the file>: ".
"""

import pickle
import re
import struct
import zipfile
import zlib
from collections import Counter, OrderedDict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import cache, partial
from pathlib import Path
from tokenize import TokenError
from typing import Any

import jax.numpy as jnp
import numpy as np
from safetensors import SafetensorError, deserialize, safe_open

from jaxsim._extras import requires_extra
from jaxsim._inputs.arrays import to_host
from jaxsim._inputs.layers import is_flat_list, is_layer_set, named_arrays
from jaxsim._inputs.tensors import dense
from jaxsim._io.folder import as_saved, memory_map, read_index
from jaxsim._warn import warn

Reader = Callable[[], np.ndarray]
Contents = tuple[tuple[str, ...], Mapping[str, Reader]]
"""The names of a file's arrays in layer order, and the reader of each name."""

# The libraries that read the formats raise these errors for a damaged file.
_DAMAGED_FILE_ERRORS = (
    ValueError,
    EOFError,
    OSError,
    RuntimeError,
    LookupError,
    struct.error,
    TokenError,
    zipfile.BadZipFile,
    zlib.error,
    SafetensorError,
)

# The 8-bit floats as safetensors names them, and as JAX does.
_FLOAT8_DTYPES = {
    "F8_E4M3": "float8_e4m3fn",
    "F8_E5M2": "float8_e5m2",
    "F8_E4M3FNUZ": "float8_e4m3fnuz",
    "F8_E5M2FNUZ": "float8_e5m2fnuz",
}


def _in_layer_order(nested_readers: Any) -> Contents:
    """Flatten nested lists and mappings of readers, and name and order them as any set of layers is."""
    if not nested_readers:
        return (), {}
    names, readers = named_arrays(nested_readers, "it")
    return names, dict(zip(names, readers, strict=True))


def _open_npy(path: Path, open_files: ExitStack) -> Contents:
    return _in_layer_order({path.stem: partial(memory_map, path)})


def _open_npz(path: Path, open_files: ExitStack) -> Contents:
    archive = open_files.enter_context(zipfile.ZipFile(path))
    members = archive.namelist()
    if {"data.npy", "format.npy", "shape.npy"} <= set(members):
        raise TypeError("it holds a sparse matrix of SciPy's. Save scipy.sparse.load_npz(...).toarray() instead.")

    def read(member: str) -> np.ndarray:
        file = open_files.enter_context(archive.open(member))
        return as_saved(np.lib.format.read_array(file))

    readers = {member.removesuffix(".npy"): partial(read, member) for member in members if member.endswith(".npy")}
    return _in_layer_order(readers)


def _open_safetensors(path: Path, open_files: ExitStack) -> Contents:
    tensors = open_files.enter_context(safe_open(path, framework="np"))

    @cache
    def raw_tensors() -> dict[str, Any]:
        return dict(deserialize(path.read_bytes()))

    def read(name: str) -> np.ndarray:
        dtype = tensors.get_slice(name).get_dtype()
        if dtype in _FLOAT8_DTYPES:
            # safetensors cannot give 8-bit floats to NumPy, so they are read from their bytes.
            raw = raw_tensors()[name]
            values = np.frombuffer(raw["data"], getattr(jnp, _FLOAT8_DTYPES[dtype]))
            return values.reshape(raw["shape"])
        if dtype.startswith(("F4", "F6_", "F8_")):
            raise TypeError(f"its dtype {dtype} is not supported. Save it as bfloat16.")
        return tensors.get_tensor(name)

    return _in_layer_order({name: partial(read, name) for name in sorted(tensors.keys())})


def _open_torch(path: Path, open_files: ExitStack) -> Contents:
    readers = _torch_readers(_load_weights_only(path), depth=0)
    if callable(readers):  # The file holds a single array, which takes the file's name.
        readers = {path.stem: readers}
    return _in_layer_order(readers)


def _load_weights_only(path: Path) -> Any:
    """Load a file of `torch.save` on the CPU, and refuse any content that could run code."""
    with requires_extra("torch"):
        import torch

    if torch.__version__ < "2.10":
        warn(
            f"PyTorch {torch.__version__} can run code from a crafted file, even with weights_only (CVE-2026-24747). "
            f"Unless you trust {path}, read it with PyTorch 2.10 or later."
        )
    try:
        return torch.load(path, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
    except pickle.UnpicklingError as error:  # PyTorch's own text advises loading the file in a way that runs code.
        raise TypeError(
            "it holds more than tensors in plain dicts and lists, such as NumPy values, or it was saved with another "
            "pickle_protocol. Loading that could run code. Save tensors with torch.save, or arrays with numpy.savez."
        ) from error


def _torch_readers(node: Any, depth: int) -> OrderedDict[Any, Any] | Reader | None:
    """Return the readers of the arrays in a part of a PyTorch file, nested as they are there.

    `depth` counts the containers around `node`. A plain list beside the layers is one array of labels. Settings and
    other scalars are not layers: they give None, and their container leaves them out.
    """
    import torch

    is_label_list = depth <= 1 and is_flat_list(node)
    if is_layer_set(node) and not is_label_list:
        children = node.items() if isinstance(node, Mapping) else enumerate(node)
        readers = OrderedDict()
        for key, child in children:
            child_readers = _torch_readers(child, depth + 1)
            if child_readers:
                readers[key] = child_readers
        return readers

    if isinstance(node, torch.Tensor):
        node = dense(node)
    values = to_host(node)
    if values.ndim == 0 or values.size == 0 or values.dtype == object:
        return None
    return values.view  # Called without arguments, this method returns the same data, so it serves as a reader.


def _open_hdf5(path: Path, open_files: ExitStack) -> Contents:
    with requires_extra("hdf5"):
        from jaxsim._io import hdf5

    file = open_files.enter_context(hdf5.open_file(path))
    return _in_layer_order(hdf5.readers_in(file))


def _open_folder(path: Path, open_files: ExitStack) -> Contents:
    """Open the .npy files of a folder or, if it has none, its .safetensors files."""
    index = read_index(path)
    npy_files = sorted(path.glob("[!.]*.npy"), key=lambda file: file.stem)
    if not index and not npy_files:
        return _open_shards(path, open_files)

    if index:
        first_entry = path / next(iter(index))
        if first_entry.is_dir():
            raise TypeError(f"it holds the results of {len(index)} readers. Name one of them, such as {path / '0'}.")
    if any(path.glob("[!.]*.safetensors")):
        warn(f"{path} holds .npy files, so its .safetensors files are not read. Keep them in separate folders.")

    unindexed = {file.stem: partial(memory_map, file) for file in npy_files if file.name not in index}
    unindexed_names, unindexed_readers = _in_layer_order(_with_chunks_joined(unindexed))
    if not index:
        return unindexed_names, unindexed_readers

    # The layers of the index come first, in its order. Another file of the same name does not replace one of them.
    readers: dict[str, Reader] = {name: partial(memory_map, path / file) for file, name in index.items()}
    for name, reader in unindexed_readers.items():
        readers.setdefault(name, reader)
    return tuple(readers), readers


def _with_chunks_joined(readers: dict[str, Reader]) -> dict[str, Reader]:
    """Join the files that hold consecutive rows of one layer, and whose names say which, as thingsvision's do."""
    chunks_by_layer: dict[str, list[tuple[int, int, str]]] = {}
    for name in readers:
        if match := re.fullmatch(r"(.+)_(\d+)-(\d+)", name):
            chunks_by_layer.setdefault(match[1], []).append((int(match[2]), int(match[3]), name))

    def joined(names: Sequence[str]) -> np.ndarray:
        return np.concatenate([readers[name]() for name in names])

    layers = dict(readers)
    for layer, chunks in chunks_by_layer.items():
        starts, ends, names = zip(*sorted(chunks), strict=True)
        are_consecutive = len(chunks) > 1 and starts == (0, *ends[:-1]) and layer not in readers
        if are_consecutive and all(readers[name]().shape[:1] == (end - start,) for start, end, name in chunks):
            layers = {name: reader for name, reader in layers.items() if name not in names}
            layers[layer] = partial(joined, names)
    return dict(sorted(layers.items()))


def _open_shards(path: Path, open_files: ExitStack) -> Contents:
    """Open the .safetensors files of a folder as the shards of one set of layers.

    If the files all hold one tensor of the same name, each file is a layer instead, and gives that layer its name.
    """
    shards = {}
    readers = {}
    files_per_name = Counter()
    for file in path.glob("[!.]*.safetensors"):
        _, shard = _open_safetensors(file, open_files)
        shards[file.stem] = shard
        readers.update(shard)
        files_per_name.update(shard.keys())

    repeated_names = [name for name, count in files_per_name.items() if count > 1]
    if repeated_names:
        repeated_name = repeated_names[0]
        if len(readers) > 1:
            raise TypeError(
                f"several of its files hold {repeated_name!r}. If they are batches, join them with "
                "jaxsim.capture.collect(files, jaxsim.io.load, directory=...); otherwise name one file."
            )
        readers = {stem: shard[repeated_name] for stem, shard in shards.items() if shard}
    return _in_layer_order(dict(sorted(readers.items())))


OPENERS: dict[str, Callable[[Path, ExitStack], Contents]] = {
    ".npy": _open_npy,
    ".npz": _open_npz,
    ".safetensors": _open_safetensors,
    ".pt": _open_torch,
    ".pth": _open_torch,
    ".h5": _open_hdf5,
    ".hdf5": _open_hdf5,
}
FILES = f"a file ({', '.join(OPENERS)}), or a folder of .npy or .safetensors files"


@contextmanager
def opened(path: Path) -> Iterator[Contents]:
    """Open a file or folder of activations, and yield its names and readers. The readers work until the block ends."""
    if not path.exists():
        raise FileNotFoundError(f"{path}: no such file or folder.")
    opener = _open_folder if path.is_dir() else OPENERS.get(path.suffix.lower())
    if opener is None:
        raise ValueError(f"{path} must be {FILES}. Read it with its own library, and save it with numpy.savez.")

    with ExitStack() as open_files:
        with reading(path):
            names, readers = opener(path, open_files)
        if not names:
            if path.is_dir():
                raise ValueError(f"{path} holds no arrays as .npy or .safetensors files.")
            raise ValueError(f"{path} holds no arrays.")
        yield names, readers


def names_in(path: Path) -> tuple[str, ...]:
    """Return the names of the arrays in a file or folder, in layer order."""
    with opened(path) as (names, _):
        return names


@contextmanager
def reading(what: object) -> Iterator[None]:
    """Turn a failure to read a file into a ValueError that names `what` was being read.

    A TypeError is the refusal of an opener or reader. The error for a missing or forbidden file passes unchanged.
    """
    try:
        yield
    except (PermissionError, FileNotFoundError):
        raise
    except TypeError as error:
        raise ValueError(f"Cannot read {what}: {error}") from error
    except _DAMAGED_FILE_ERRORS as error:
        raise ValueError(f"Cannot read {what}, which may be cut off or in another format: {error}") from error
