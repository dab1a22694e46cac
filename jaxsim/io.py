"""Activations from files."""

import os
import zipfile
import zlib
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from tokenize import TokenError

import numpy as np
from safetensors import SafetensorError, safe_open

from jaxsim._inputs.layers import key_order, ordered
from jaxsim._inputs.names import as_patterns, select

__all__ = ["load"]


def load(path: str | os.PathLike, *, layers: str | Iterable[str] | None = None) -> OrderedDict[str, np.ndarray]:
    """Named arrays from a .npz, .safetensors or .npy file, or from a folder of .npy files.

    .npy files are memory-mapped and named after the file. A .npz keeps its stored order; sorted names are put
    in natural order (layer2 before layer10). `layers` picks names or shell patterns, in the order given.
    Pickled data is never loaded. Raises FileNotFoundError or ValueError.

    >>> np.savez(tmp_path / "run.npz", embed=np.ones((4, 2)), block1=np.ones((4, 3)))
    >>> list(load(tmp_path / "run.npz"))
    ['embed', 'block1']
    """
    path = Path(path)
    if not path.exists():
        raise FileNotFoundError(f"{path}: no such file or folder.")
    if not path.is_dir() and path.suffix not in (".npy", ".npz", ".safetensors"):
        raise ValueError(f"{path} must be a .npz, .safetensors or .npy file, or a folder of .npy files.")
    with ExitStack() as files:
        with _reading(path):
            names, read = _open(path, files)
        if not names:
            raise ValueError(f"{path} holds no arrays.")
        names, lost = key_order(dict.fromkeys(names))
        wanted = as_patterns(layers)
        chosen, arrays = select(names, wanted, f" of {path}"), []
        for name in chosen:
            with _reading(path if len(names) == 1 else f"{name!r} in {path}"):
                arrays.append(read(name))
    return ordered(chosen, arrays, lost and (wanted is None or len(chosen) > len(wanted)))


def _open(path: Path, files: ExitStack) -> tuple[list[str], Callable[[str], np.ndarray]]:
    if path.is_dir() or path.suffix == ".npy":
        found = {file.stem: file for file in (path.glob("[!.]*.npy") if path.is_dir() else [path])}
        return sorted(found), lambda name: np.lib.format.open_memmap(found[name], mode="r")
    if path.suffix == ".npz":
        archive = files.enter_context(zipfile.ZipFile(path))
        names = [name.removesuffix(".npy") for name in archive.namelist() if name.endswith(".npy")]
        return names, lambda name: np.lib.format.read_array(files.enter_context(archive.open(f"{name}.npy")))
    tensors = files.enter_context(safe_open(path, framework="np"))
    return sorted(tensors.keys()), tensors.get_tensor


@contextmanager
def _reading(what: object) -> Iterator[None]:
    try:
        yield
    except (ValueError, EOFError, TokenError, zipfile.BadZipFile, zlib.error, SafetensorError) as error:
        if "pickle" in str(error) or "Python objects" in str(error):
            raise ValueError(f"Cannot read {what}: it holds pickled objects. Save arrays of numbers.") from None
        raise ValueError(f"Cannot read {what}: it is cut off, pickled or in another format ({error}).") from None
