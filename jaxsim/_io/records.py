"""Results as JSON.

A record is the dict that such a file holds. Its keys are a stored format: see docs/formats.md.
"""

import dataclasses
import json
import os
import shutil
import tempfile
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any, get_args

import jax
import jax.numpy as jnp
import numpy as np

from jaxsim._analysis.difference import Difference
from jaxsim._analysis.envelope import Discrepancy
from jaxsim._analysis.fit_map import LinearMap
from jaxsim._analysis.interval import Interval
from jaxsim._analysis.labels.profile import Profile
from jaxsim._analysis.permutation import PairwisePermutationTest, PermutationTest
from jaxsim._inputs.arrays import is_traced, to_numpy
from jaxsim._measures.adapters import MeasureName
from jaxsim._measures.bounds import Envelope
from jaxsim._results import LayerMatrix, LayerSeries, with_description

FORMAT_VERSION = 1

Result = (
    LayerMatrix
    | LayerSeries
    | Profile
    | Discrepancy
    | PairwisePermutationTest
    | Envelope
    | Interval
    | PermutationTest
    | Difference
    | LinearMap
)
"""The results that can be saved."""

_CLASS_BY_NAME: dict[str, Any] = {result_class.__name__: result_class for result_class in get_args(Result)}
_CLASS_BY_COMMAND = {"compare": LayerMatrix, "profile": Profile}
# These fields of the results are not arrays. Each is converted to its type when it is read.
_STATIC_FIELD_TYPES = {
    "rows": tuple,
    "columns": tuple,
    "names": tuple,
    "source_columns": tuple,
    "k": tuple,
    "measure": str,
    "within": bool,
}
# A named tuple has these as attributes beside its fields. Files of earlier releases lack them.
_DESCRIPTIONS = ("measure", "level")


def record_of(result: Result) -> dict[str, Any]:
    """Return the record of a result: the name of its class, its dtype and its fields."""
    if type(result) not in _CLASS_BY_NAME.values():
        raise TypeError(f"result must be one of {', '.join(_CLASS_BY_NAME)}, but is a {type(result).__name__}.")
    if is_traced(result):
        raise TypeError("This result is being traced. Return it from jit, and save it outside.")
    has_float64 = any(to_numpy(leaf).dtype == np.float64 for leaf in jax.tree.leaves(result))
    dtype = "float64" if has_float64 else "float32"
    record = {"result": type(result).__name__, "dtype": dtype, **_fields_of(result)}
    record |= {name: getattr(result, name) for name in _DESCRIPTIONS if hasattr(result, name)}
    if isinstance(record.get("measure"), MeasureName):
        record["measure_range"] = np.array(record["measure"].range)
        record["measure_is_distance"] = record["measure"].is_distance
    return record


def _fields_of(result: Result) -> dict[str, Any]:
    """Return the fields of a result by name. An `Envelope` among them becomes a nested dict."""
    fields = {}
    for name in _field_names(type(result)):
        value = getattr(result, name)
        fields[name] = _fields_of(value) if isinstance(value, Envelope) else value
    return fields


def _field_names(result_class: Any) -> list[str]:
    """List the fields of a dataclass or a named tuple."""
    if dataclasses.is_dataclass(result_class):
        return [field.name for field in dataclasses.fields(result_class)]
    return list(result_class._fields)


def result_of(record: dict[str, Any], path: Path) -> Any:
    """Rebuild the result from a record that `save_result` or a command wrote. Errors name the file `path`."""
    dtype = np.float64 if record.get("dtype") == "float64" else np.float32
    try:
        if "result" in record:
            result = _build_result(_CLASS_BY_NAME[record["result"]], record, dtype)
        elif record.get("permutation_test"):
            fields = record | record["permutation_test"] | {"value": record["values"]}
            result = _build_result(PairwisePermutationTest, fields, dtype)
        else:
            result = _build_result(_CLASS_BY_COMMAND[record["command"]], record, dtype)
        _check_values_match_names(result)
    except KeyError as error:
        raise ValueError(f"Cannot read the result in {path}: {error} is missing or unknown.") from None
    except (TypeError, ValueError) as error:
        raise ValueError(f"Cannot read the result in {path}: {error}.") from None
    return result


def _build_result(result_class: Any, stored_fields: Mapping[str, Any], dtype: type) -> Any:
    """Make an instance of `result_class` from its fields as JSON holds them. Its floats get `dtype`."""
    # Without x64, JAX would round float64 values, so they stay in NumPy, which keeps all their digits.
    jax_has_dtype = jax.dtypes.canonicalize_dtype(dtype) == dtype
    as_array = jnp.asarray if jax_has_dtype else np.asarray

    fields = {}
    for name in _field_names(result_class):
        if name == "measure_options":  # Files of earlier releases may lack it.
            fields[name] = _options_of(stored_fields.get(name))
            continue
        stored = stored_fields[name]
        if name in _STATIC_FIELD_TYPES:
            fields[name] = _STATIC_FIELD_TYPES[name](stored)
        elif name == "feature_axis":  # It is an integer or None.
            fields[name] = stored
        elif name == "envelope":
            fields[name] = _build_result(Envelope, stored, dtype)
        elif name.startswith("rank_"):
            fields[name] = as_array(np.array(stored, np.int32))
        else:
            fields[name] = as_array(np.array(stored, dtype))
    if "measure_range" in stored_fields and "measure" in fields:
        fields["measure"] = MeasureName(fields["measure"])
        lowest, highest = map(float, stored_fields["measure_range"])
        fields["measure"].range = lowest, highest
        fields["measure"].is_distance = bool(stored_fields.get("measure_is_distance"))
    names = [name for name in _DESCRIPTIONS if hasattr(result_class, name) and name not in fields]
    description = {name: stored_fields[name] for name in names if name in stored_fields}
    result = result_class(**fields)
    return with_description(result, **description) if description else result


def _options_of(stored: dict[str, Any] | None) -> dict[str, Any] | None:
    if stored is None:
        return None
    return {name: float(value) if value in ("Infinity", "-Infinity") else value for name, value in dict(stored).items()}


def _check_values_match_names(result: Result) -> None:
    """Refuse a `LayerMatrix` or `LayerSeries` whose last axes do not have one entry for each name."""
    if isinstance(result, LayerMatrix):
        named_shape = (len(result.rows), len(result.columns))
    elif isinstance(result, LayerSeries):
        named_shape = (len(result.names),)
    else:
        return
    if result.values.shape[-len(named_shape) :] != named_shape:
        raise ValueError("its values do not match its names")


def read_record(path: Path) -> dict[str, Any]:
    """Read the record in a JSON file, and check that this release knows its format."""
    try:
        record = json.loads(path.read_bytes())
    except ValueError as error:
        raise ValueError(f"Cannot read {path}: it is cut off, or is not JSON ({error}).") from None
    version = record.get("format_version") if isinstance(record, dict) else None
    if not isinstance(version, int):
        raise ValueError(f"{path} is not a result of jaxsim: it has no format_version.")
    if version > FORMAT_VERSION:
        raise ValueError(f"{path} has format version {version}, so it needs a later release of jaxsim.")
    return record


def write_record(record: dict[str, Any], path: Path) -> None:
    """Write a record, and the version of the format, as JSON."""
    content = _to_json_values({"format_version": FORMAT_VERSION, **record})
    path.write_text(json.dumps(content, indent=1, allow_nan=False) + "\n")


def _to_json_values(value: Any) -> Any:
    """Convert a record, or a part of one, to what `json` can write.

    Arrays become lists and paths become strings. NaN becomes null, and an infinity becomes a word.
    """
    if isinstance(value, dict):
        return {name: _to_json_values(entry) for name, entry in value.items()}
    if isinstance(value, float) or hasattr(value, "__array__"):
        x = to_numpy(value)
        words = np.array(["Infinity", "-Infinity"], object)
        substitutes = np.select([x == np.inf, x == -np.inf], words, default=None)  # pyright: ignore
        return np.where(np.isfinite(x), x.astype(object), substitutes).tolist()
    if isinstance(value, Path):
        return str(value)
    return value


def write_whole(writers: Mapping[Path | None, Callable[[Path], Any]]) -> None:
    """Write all the files in full before any replaces an existing one.

    `writers` maps each path to a function that writes its content to the temporary path that it is given. An entry
    whose path is None is skipped.
    """
    with ExitStack() as draft_folders:
        drafts = {}
        for path, write in writers.items():
            if path is None:
                continue
            target = path.resolve()
            draft_folder = draft_folders.enter_context(tempfile.TemporaryDirectory(dir=target.parent))
            drafts[target] = Path(draft_folder, path.name)
            write(drafts[target])
            if target.exists():
                shutil.copymode(target, drafts[target])
        for target, draft in drafts.items():
            os.replace(draft, target)


def check_writable(path: Path) -> None:
    """Refuse a path that is a folder, or whose folder does not exist."""
    if path.is_dir():
        raise ValueError(f"Cannot write {path}: it is a folder.")
    if not path.parent.is_dir():
        raise ValueError(f"Cannot write {path}: its folder does not exist.")
