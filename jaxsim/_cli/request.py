"""What `jaxsim compare` was asked to score: the layers of files, or those of models that it runs."""

from argparse import Namespace
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
from tqdm.auto import tqdm

from jaxsim._cli.files import read_extra, read_labels, read_layers, row_options
from jaxsim._cli.models import read_inputs, record_of_run, run_models
from jaxsim._engine import CallOptions
from jaxsim._hardware import can_call_back
from jaxsim._inputs.checks import checked_inputs
from jaxsim._inputs.layers import Layers, layer_sets
from jaxsim._inputs.rows import Inputs, x_and_y
from jaxsim._limits import check_limit
from jaxsim._measures.base import BaseMeasure
from jaxsim._measures.debiased import DebiasedCKA
from jaxsim._measures.grouped import MIN_GROUPS
from jaxsim._measures.heldout import HeldOutFit
from jaxsim._warn import warn

_PATIENCE = 2  # seconds before a progress bar appears


@dataclass(frozen=True)
class Request:
    """What the command was asked to compare."""

    paths: list[Any]
    files: list[Any]
    """The layers of each path, by name. There is one entry if a file is compared with itself."""
    row_options: dict[str, Any]
    measure: BaseMeasure
    memory_limit: int | None
    seed: int
    groups: np.ndarray | None
    about_the_run: dict[str, Any]
    """What the JSON result says of the models' inputs. It is empty if the layers come from files."""

    @property
    def groups_of_the_score(self) -> np.ndarray | None:
        return self.groups if isinstance(self.measure, DebiasedCKA | HeldOutFit) else None

    def checked(self, as_two_sets: bool = False) -> tuple[list[Layers], Inputs]:
        files = x_and_y(self.files) if as_two_sets else self.files
        sets = layer_sets(None, **dict(zip("ab", files, strict=False)))
        return sets, checked_inputs(sets, **self.row_options)


def request_for_files(arguments: Namespace, measure: BaseMeasure) -> Request:
    rows = row_options(arguments)
    if arguments.labels:
        read_labels(arguments)  # This only refuses a wrong name, or samples in two orders.
    paths = [arguments.a]
    files = [read_layers(arguments.a, arguments.layers, arguments)]
    if arguments.b or arguments.layers_b:
        paths.append(arguments.b or arguments.a)
        files.append(read_layers(paths[1], arguments.layers_b or arguments.layers, arguments))
    groups = None if arguments.groups is None else read_extra("groups", arguments)
    request = Request(paths, files, rows, measure, check_limit(arguments.memory_limit), arguments.seed, groups, {})
    if groups is not None and request.groups_of_the_score is None and not arguments.permutations:
        warn(f"--groups serves debiased_cka, heldout_r2 and --permutations, so it does not change {measure.name}.")
    return request


def request_for_models(arguments: Namespace, measure: BaseMeasure) -> Request:
    if arguments.labels is not None or (arguments.images is not None and arguments.unit == "text"):
        flag = "--unit" if arguments.labels is None else "--labels"
        raise ValueError(f"{flag} has no use in comparing models on {'texts' if arguments.texts else 'images'}.")
    memory_limit = check_limit(arguments.memory_limit)
    inputs = read_inputs(arguments)
    # The copies of a text are one group, under the number of the first.
    first_numbers: dict[Any, int] = {}
    originals = np.array([first_numbers.setdefault(entry, number) for number, entry in enumerate(inputs)])
    if len(first_numbers) < MIN_GROUPS:
        raise ValueError(
            f"{arguments.texts or arguments.images} holds only {len(first_numbers)} different "
            f"{'lines' if arguments.texts else 'images'}. A comparison needs {MIN_GROUPS}, and better some hundreds."
        )

    models = [arguments.a]
    layers = [arguments.layers]
    if arguments.b not in (None, arguments.a) or arguments.layers_b:
        models.append(arguments.b or arguments.a)
        layers.append(arguments.layers_b or arguments.layers)
    collection = run_models(models, layers, inputs, arguments.unit, arguments)
    groups = originals[collection.groups]
    about_the_run = record_of_run(collection, arguments.unit, arguments)
    rows = row_options(arguments)
    return Request(models, collection.sets, rows, measure, memory_limit, arguments.seed, groups, about_the_run)


@contextmanager
def with_a_progress_bar(request: Request) -> Iterator[CallOptions]:
    """Give the options of a call that shows a bar on a terminal, once it has taken a while."""
    disable = None if can_call_back() else True
    with tqdm(total=1, disable=disable, delay=_PATIENCE, leave=False, bar_format="{l_bar}{bar}| {elapsed}") as bar:

        def advance(share: float) -> None:
            bar.update(min(share, 1 - bar.n))

        yield CallOptions(memory_limit=request.memory_limit, progress=None if bar.disable else advance)
