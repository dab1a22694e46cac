"""`jaxsim compare`."""

import math
from argparse import Namespace
from operator import itemgetter
from typing import Any

import jax
import numpy as np
from tqdm.auto import tqdm

from jaxsim import streaming
from jaxsim._analysis.permutation import PairwisePermutationTest, pairwise_test
from jaxsim._analysis.sets import score_matrix
from jaxsim._cli.causes import cause_in_array, cause_in_state, dead_features, report
from jaxsim._cli.chance import chance_by_formula, chance_with_other_inputs
from jaxsim._cli.models import runs_models
from jaxsim._cli.outputs import check_outputs, write_outputs
from jaxsim._cli.pictures import picture
from jaxsim._cli.request import Request, request_for_files, request_for_models, with_a_progress_bar
from jaxsim._hardware import CPU
from jaxsim._inputs.groups import groups_or_warning
from jaxsim._inputs.layers import warn_if_guessed
from jaxsim._limits import size_text
from jaxsim._measures.registry import all_options, resolve
from jaxsim._measures.sketched import SketchedCKA
from jaxsim._results import LayerMatrix, number, table
from jaxsim._streaming.scores import estimator_of
from jaxsim._streaming.state import Spec
from jaxsim._warn import warn

_HIGH_CHANCE = 0.1  # above which each cell shows its chance level
_ALPHA = 0.05
_BATCHES_IN_THE_LIMIT = 8  # A batch is copied several times on its way into a stream.


def flags() -> dict[str, Any]:
    """Return the measures' options that have a flag of their own. `--seed` serves all that is random.

    `--groups` names an array, and serves the permutation test too.
    """
    return {name: option for name, option in all_options().items() if name not in ("seed", "groups")}


def compare(arguments: Namespace) -> None:
    check_outputs(arguments)
    has_models = runs_models(arguments)
    name = arguments.measure or ("debiased_cka" if has_models else "cka")
    measure_options = _measure_options(name, arguments)
    measure = resolve(name, measure_options)
    request = request_for_models(arguments, measure) if has_models else request_for_files(arguments, measure)

    batch_size = _batch_size(request, None if has_models else arguments.batch_size, arguments.permutations)
    if batch_size:
        state = _streamed(request, batch_size)
        result = streaming.compute(state, measure=measure.name, **vars(measure))
    else:
        state = None
        with with_a_progress_bar(request) as options:
            result = score_matrix(*request.checked(), measure, options, request.groups_of_the_score)
            jax.block_until_ready(result)
    warn_if_guessed(result.rows)
    warn_if_guessed(result.columns)
    chance = chance_with_other_inputs(request, result) if has_models else chance_by_formula(request, result, state)

    test = None
    if arguments.permutations:
        sets, inputs = request.checked(as_two_sets=True)
        key = jax.random.key(request.seed)
        groups = groups_or_warning(request.groups, sets, inputs)
        with with_a_progress_bar(request) as options:
            test = jax.block_until_ready(
                pairwise_test(sets, inputs, groups, measure, key, arguments.permutations, options)
            )

    if has_models:
        print(f"The rows are {request.paths[0].as_posix()}, and the columns {request.paths[-1].as_posix()}.")
    _print(result, chance, test)
    streamed = None
    if state is not None:
        streamed = {"estimator": state.spec.estimator, "batch_size": batch_size}
        if not state.spec.exact:
            streamed["seed"] = request.seed
            print(
                f"Estimated from random batches of {batch_size}; {state.skipped} rows in batches under 4 were left out."
            )

    record = {
        "command": "compare",
        "measure": measure.name,
        "measure_options": measure_options,
        "a": request.paths[0],
        "b": request.paths[-1],
        "rows": result.rows,
        "columns": result.columns,
        "values": result.values,
        "chance": chance,
        "undefined": _report_undefined_layers(request, result, state),
        "streamed": streamed,
        **request.about_the_run,
    }
    if arguments.groups is not None:
        record["groups"] = arguments.groups
    if test is not None:
        in_the_record_already = "value", "rows", "columns", "measure", "measure_options"
        fields = {name: value for name, value in vars(test).items() if name not in in_the_record_already}
        record["permutation_test"] = {"permutations": arguments.permutations, "seed": request.seed, **fields}
    write_outputs(arguments, record, lambda: picture(test or result, record))


def _measure_options(measure: str, arguments: Namespace) -> dict[str, Any]:
    options = {name: getattr(arguments, name) for name in flags() if getattr(arguments, name) is not None}
    _, seeded_measures = all_options()["seed"]
    if measure in seeded_measures:
        options["seed"] = arguments.seed
    return options


def _batch_size(request: Request, asked_for: int | None, permutations: int | None) -> int | None:
    """Return the samples to stream at a time: as asked, or for files beyond the limit whose moments are smaller."""
    measure = request.measure
    sets, inputs = request.checked()
    estimator = estimator_of(measure)
    if permutations:
        obstacle = "--permutations"
    elif estimator is None:
        obstacle = measure.name
    elif request.groups_of_the_score is not None:
        obstacle = "--groups"
    else:
        obstacle = None
    if asked_for and obstacle:
        raise ValueError(f"{obstacle} needs all samples at once. Leave out --batch-size.")
    if asked_for or obstacle or estimator != "exact":
        return asked_for

    limit = request.memory_limit or CPU.budget
    layer_bytes = 4 * sum(x.size for x in jax.tree.leaves(inputs.sides))
    if layer_bytes <= limit:
        return None
    state_bytes = Spec.of("exact", sets, inputs.layout, None).bytes(inputs.dtype)
    if state_bytes > (request.memory_limit or layer_bytes):
        return None
    if isinstance(measure, SketchedCKA) and measure.width < max(map(max, inputs.widths)):
        warn(
            f"The files hold {size_text(layer_bytes)} of layers, so they are streamed. A stream keeps the exact "
            f"moments, so {measure.name} saves no time: use the exact measure, or a --memory-limit above that size."
        )
    samples = inputs.sequences * limit / (_BATCHES_IN_THE_LIMIT * layer_bytes)
    return 2 ** int(math.log2(max(1, samples)))


def _streamed(request: Request, batch_size: int) -> streaming.State:
    _, inputs = request.checked()
    estimator = estimator_of(request.measure)
    parts: list[Any] = [np.s_[start : start + batch_size] for start in range(0, inputs.sequences, batch_size)]
    if estimator == "minibatch":
        # That estimate sees only what varies within a batch, and files are often sorted, so it draws its rows.
        # `RandomState` gives the same order in every release of NumPy.
        order = np.random.RandomState(request.seed % 2**32).permutation(inputs.sequences)
        parts = [np.sort(order[part]) for part in parts]
    arrays = dict(zip("ab", request.files, strict=False), mask=inputs.mask)
    return streaming.accumulate(
        (jax.tree.map(itemgetter(part), arrays) for part in tqdm(parts, disable=None, unit="batch")),
        progress=False,
        estimator=estimator,
        reduce=request.row_options["reduce"],
        feature_axis=request.row_options["feature_axis"],
        memory_limit=request.memory_limit,
    )


def _report_undefined_layers(request: Request, result: LayerMatrix, state: streaming.State | None) -> dict[str, Any]:
    """Print why each layer without any score has none, and return those causes for "a" and for "b"."""
    undefined = {}
    for side, (path, layers) in enumerate(zip(request.paths, request.files, strict=True)):
        has_no_score = [cells.all() for cells in np.isnan(np.asarray(result)).swapaxes(0, side)]
        causes = []
        for name in (name for name, is_undefined in zip(layers, has_no_score, strict=True) if is_undefined):
            if state is None:
                why = cause_in_array(layers[name], request.row_options, request.measure)
            else:
                why = cause_in_state(state, side, name, request.measure)
            if why:
                causes.append((name, dead_features(layers[name], request.row_options["feature_axis"]) or why))
        undefined["ab"[side]] = report(path, causes)
    return undefined


def _print(result: LayerMatrix, chance: np.ndarray | None, test: PairwisePermutationTest | None) -> None:
    cells = np.array([[number(score) for score in row] for row in np.asarray(result)], object)
    notes = []
    if chance is not None and np.any(chance > _HIGH_CHANCE):
        cells += np.array([[f" ({level:.2f})" for level in row] for row in chance], object)
        note = "In brackets: the chance level, which shuffled samples would score."
        if result.measure == "cka":
            note += " --measure debiased_cka removes it."
        notes.append(note)
    elif chance is not None and not np.isnan(chance).all():
        notes.append(f"The chance level, which shuffled samples would score, is at most {number(np.nanmax(chance))}.")
    if test is not None:
        at_chance = np.asarray(test.adjusted_p_value) > _ALPHA
        cells += np.where(at_chance, " ~", "  ").astype(object)
        notes.append(f"~ not above chance (family-wise p > {_ALPHA}): {at_chance.sum()} of {at_chance.size} cells.\n")
        notes.append(repr(LayerMatrix(test.adjusted_p_value, test.rows, test.columns, "family-wise p")))
    print(table(result.rows, result.columns, cells.tolist(), result.measure), *notes, sep="\n")
