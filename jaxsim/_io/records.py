"""Results as JSON. The keys are a stored format: see docs/files.md."""

import json
import os
import tempfile
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import fields
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxsim._analysis.envelope import Discrepancy
from jaxsim._analysis.interval import Interval
from jaxsim._analysis.labels.profile import Profile
from jaxsim._analysis.permutation import PairwisePermutationTest, PermutationTest
from jaxsim._inputs.arrays import is_traced, to_numpy
from jaxsim._measures.bounds import Envelope
from jaxsim._results import LayerMatrix, LayerSeries

FORMAT_VERSION = 1

_LABELLED = LayerMatrix, LayerSeries, Profile, Discrepancy, PairwisePermutationTest
_KINDS: dict[str, Any] = {kind.__name__: kind for kind in (*_LABELLED, Envelope, Interval, PermutationTest)}
_LABELS = {"rows": tuple, "columns": tuple, "names": tuple, "k": tuple, "measure": str, "within": bool}


def record_of(result: Any) -> dict[str, Any]:
    if type(result) not in _KINDS.values():
        raise TypeError(f"result must be one of {', '.join(_KINDS)}, but is a {type(result).__name__}.")
    if is_traced(result):
        raise TypeError("This result is being traced. Return it from jit, and save it outside.")
    wide = any(to_numpy(x).dtype == np.float64 for x in jax.tree.leaves(result))
    return {"result": type(result).__name__, "dtype": "float64" if wide else "float32", **_fields(result)}


def _fields(result: Any) -> dict[str, Any]:
    values = {name: getattr(result, name) for name in _names(type(result))}
    return {name: _fields(x) if isinstance(x, Envelope) else x for name, x in values.items()}


def _names(kind: Any) -> list[str]:
    return list(getattr(kind, "_fields", None) or (field.name for field in fields(kind)))


def result_of(record: dict[str, Any], path: Path) -> Any:
    """The result in a record of `save_result`, or of a command."""
    dtype = np.float64 if record.get("dtype") == "float64" else np.float32
    as_array = jnp.asarray if jax.dtypes.canonicalize_dtype(dtype) == dtype else np.asarray  # which keeps all digits

    def field(name: str, value: Any) -> Any:
        if name in _LABELS:
            return _LABELS[name](value)
        if name == "envelope":
            return build(Envelope, value)
        return as_array(np.array(value, np.int32 if name.startswith("rank_") else dtype))

    def build(kind: Any, values: Mapping[str, Any]) -> Any:
        return kind(*(field(name, values[name]) for name in _names(kind)))

    try:
        if "result" in record:
            result = build(_KINDS[record["result"]], record)
        elif test := record.get("permutation_test"):
            result = build(PairwisePermutationTest, record | test | {"value": record["values"]})
        else:
            result = build({"compare": LayerMatrix, "profile": Profile}[record["command"]], record)
        if isinstance(result, LayerMatrix | LayerSeries):
            labels = [result.names] if isinstance(result, LayerSeries) else [result.rows, result.columns]
            if result.values.shape[-len(labels) :] != tuple(map(len, labels)):
                raise ValueError("its values do not match its names")
    except (KeyError, TypeError, ValueError) as error:
        cause = f"{error} is missing or unknown" if isinstance(error, KeyError) else error
        raise ValueError(f"Cannot read the result in {path}: {cause}.") from None
    return result


def read_record(path: Path) -> dict[str, Any]:
    try:
        record = json.loads(path.read_bytes())
    except ValueError as error:
        raise ValueError(f"Cannot read {path}: it is cut off, or is not JSON ({error}).") from None
    if not isinstance(record, dict) or not isinstance(version := record.get("format_version"), int):
        raise ValueError(f"{path} is not a result of jaxsim: it has no format_version.")
    if version > FORMAT_VERSION:
        raise ValueError(f"{path} has format version {version}, so it needs a later release of jaxsim.")
    return record


def write_record(record: dict[str, Any], path: Path) -> None:
    path.write_text(json.dumps(_plain({"format_version": FORMAT_VERSION, **record}), indent=1, allow_nan=False) + "\n")


def _plain(value: Any) -> Any:
    """What `json` can write: null for NaN, and a word for an infinity."""
    if isinstance(value, dict):
        return {name: _plain(entry) for name, entry in value.items()}
    if isinstance(value, float) or hasattr(value, "__array__"):
        x = to_numpy(value)
        words = np.select([x == np.inf, x == -np.inf], np.array(["Infinity", "-Infinity"], object), None)  # pyright: ignore
        return np.where(np.isfinite(x), x.astype(object), words).tolist()
    return str(value) if isinstance(value, Path) else value


def write_whole(writers: Mapping[Path | None, Callable[[Path], Any]]) -> None:
    """Write all the files in full before any replaces an existing one."""
    with ExitStack() as folders:
        drafts = {}
        for path, write in writers.items():
            if path is not None:
                target = path.resolve()
                drafts[target] = Path(folders.enter_context(tempfile.TemporaryDirectory(dir=target.parent)), path.name)
                write(drafts[target])
        for path, draft in drafts.items():
            os.replace(draft, path)


def check_writable(path: Path) -> None:
    if not path.parent.is_dir() or path.is_dir():
        raise ValueError(f"Cannot write {path}: {'it is a folder' if path.is_dir() else 'its folder does not exist'}.")
