"""Runs the models one after another, and keeps the samples that count in all of them."""

import sys
from collections import OrderedDict
from collections.abc import Sequence
from contextlib import nullcontext
from operator import attrgetter, itemgetter
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from jaxsim._capture.choice import LayerSelector
from jaxsim._capture.collect import collect
from jaxsim._io import folder
from jaxsim._limits import allowed_bytes, size_text
from jaxsim._pretrained.batches import Counts, Dataset
from jaxsim._pretrained.images import Images
from jaxsim._pretrained.models import Model, in_evaluation, release_memory
from jaxsim._pretrained.reader import Reader, Rows
from jaxsim._pretrained.texts import Texts
from jaxsim._progress import prefix_errors, progress_bar
from jaxsim.io import load

_COPIED_ROWS = 256  # at a time, from the staged files to the final ones


class Options(NamedTuple):
    unit: str
    batch_size: int
    directory: Path | None
    drop_outliers: bool


class Collection(NamedTuple):
    sets: list[OrderedDict[str, np.ndarray]]
    groups: np.ndarray
    left_out: list[Counts]
    """For each model."""


class _Staged(NamedTuple):
    rows: Rows
    left_out: Counts


def collect_models(
    given: Sequence[Any], layers: Sequence[LayerSelector], inputs: list[Any], are_texts: bool, options: Options
) -> Collection:
    """Do the work of `pretrained.collect` on checked inputs. The commands call this too, with layers for each model."""
    root = options.directory
    with nullcontext() if root is None else folder.replacing(root) as draft:
        # A wrong name shows before any weights are fetched.
        models = [Model.of(model, are_texts) for model in given]
        dataset = Texts(inputs, models, options.unit == "text") if are_texts else Images(inputs, models)

        # A later model can rule out samples of an earlier one, so all are staged first.
        folders = [None if draft is None else draft / f".staged-{number}" for number in range(len(models))]
        staged = []
        for number, model in enumerate(models):
            staged.append(_run(model, number, dataset, layers[number], folders[number], options))
            release_memory()
            _report(model.name, staged[-1].left_out)

        left_out = [stage.left_out for stage in staged]
        is_kept = np.logical_and.reduce([stage.rows.is_kept for stage in staged])
        groups = staged[0].rows.inputs[is_kept]
        _report_samples(dataset, groups, len(is_kept))
        if draft is None:
            return Collection([_kept_in_memory(stage.rows.layers, is_kept) for stage in staged], groups, left_out)
        _copy_kept(folders, staged[0].rows.inputs, is_kept, draft)
        del staged  # Files that are mapped cannot be deleted on every system.

    assert root is not None
    return Collection([load(root / str(number)) for number in range(len(models))], groups, left_out)


def _run(
    model: Model, number: int, dataset: Dataset, layers: LayerSelector, directory: Path | None, options: Options
) -> _Staged:
    """Return all samples of one model. Its weights are no longer referred to once this returns."""
    numbers = range(len(dataset))
    batches = [numbers[start : start + options.batch_size] for start in numbers[:: options.batch_size]]
    with in_evaluation(model, dataset.noun == "text") as module, prefix_errors(model.name):
        reader = Reader(module, dataset, number, layers, options.batch_size, options.drop_outliers)
        if directory is None and reader.expected_bytes > allowed_bytes(None):
            raise ValueError(
                f"its layers would take about {size_text(reader.expected_bytes)}, and the limit in memory is "
                f"{size_text(allowed_bytes(None))}. Give a directory (--directory), or use fewer {dataset.noun}s."
            )
        with progress_bar(batches, None, model.name) as batches_with_bar:
            fields = map(attrgetter, Rows._fields)
            rows = collect(map(reader.rows, batches_with_bar), *fields, directory=directory, progress=False)
    return _Staged(Rows(*rows), reader.counts)


def _kept_in_memory(layers: OrderedDict[str, np.ndarray], is_kept: np.ndarray) -> OrderedDict[str, np.ndarray]:
    """Replace one layer at a time, so that no second copy of all is held."""
    for name in layers:
        layers[name] = layers[name][is_kept]
    return layers


def _copy_kept(folders: list[Any], inputs: np.ndarray, is_kept: np.ndarray, target: Path) -> None:
    def part_at(start: int) -> list[Any]:
        # The files are mapped anew for each part, since the pages of a lasting map would add up in memory.
        rows = np.s_[start : start + _COPIED_ROWS]
        sets = [OrderedDict((name, x[rows]) for name, x in load(path / "0").items()) for path in folders]
        return [*sets, inputs[rows], is_kept[rows]]

    parts = map(part_at, range(0, len(is_kept), _COPIED_ROWS))
    readers = map(itemgetter, range(len(folders) + 1))
    collect(parts, *readers, keep=itemgetter(-1), directory=target, progress=False)


def _report(name: str, counts: Counts) -> None:
    kinds = "; ".join(f"{kind} {count:,}" for kind, count in counts.items())
    print(f"Left out of {name}: {kinds}.", file=sys.stderr)


def _report_samples(dataset: Dataset, groups: np.ndarray, samples: int) -> None:
    if not len(groups):
        raise ValueError(
            "No sample is left, since each holds an outlier or a special token. A decoder's first token is often an "
            "outlier, so put single words into sentences."
        )
    inputs = f"{len(np.unique(groups)):,} of {len(dataset):,} {dataset.noun}s"
    if dataset.takes_means:
        print(f"The samples are the means of {inputs}.", file=sys.stderr)
    else:
        print(f"The samples are {len(groups):,} of {samples:,} tokens or segments, from {inputs}.", file=sys.stderr)
