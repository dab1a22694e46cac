"""The chance levels that `jaxsim compare` shows beside its scores."""

import warnings
from collections import OrderedDict
from dataclasses import replace

import jax
import numpy as np

from jaxsim import streaming
from jaxsim._analysis.permutation import permuted_scores
from jaxsim._analysis.sets import score_matrix
from jaxsim._cli.request import Request, with_a_progress_bar
from jaxsim._hardware import hardware_of
from jaxsim._inputs.rows import x_and_y
from jaxsim._measures.chance import chance_of
from jaxsim._results import LayerMatrix
from jaxsim._streaming.scores import stream_scores

_SHUFFLES = 5  # whose mean is the chance level where ties defeat the formula
_COPIED_BYTES = 2**29  # of layers at a time, which may be far larger on disk


def chance_by_formula(request: Request, result: LayerMatrix, state: streaming.State | None) -> np.ndarray | None:
    """Return the chance level by the measure's formula, or by shuffling for the cells in which that does not hold."""
    formula = chance_of(request.measure)
    if formula is None:
        return None
    if state is not None:
        return np.where(np.isnan(result), np.nan, stream_scores(state, formula, hardware_of([state.counts])))

    # The scores have drawn their warnings already.
    with warnings.catch_warnings(action="ignore"), with_a_progress_bar(request) as options:
        levels = np.asarray(score_matrix(*request.checked(), formula, options))
        is_missing = np.isnan(levels) & ~np.isnan(result)
        if is_missing.any():
            keys = jax.random.split(jax.random.key(request.seed), _SHUFFLES)
            draws = permuted_scores(*request.checked(as_two_sets=True), None, request.measure, keys, options)
            levels = np.where(is_missing, draws[1:].mean(axis=0), levels)
    return np.where(np.isnan(result), np.nan, levels)


def chance_with_other_inputs(request: Request, result: LayerMatrix) -> np.ndarray:
    """Return the scores with each input of A beside another input of B.

    For tokens, even debiased CKA is then above 0, since any two texts share their positions.
    """
    assert request.groups is not None
    order, has_partner = rows_of_other_groups(request.groups, request.seed)
    a, b = x_and_y(request.files)
    row_options = request.row_options | {"mask": has_partner}
    names = list(b)
    layers_at_once = max(1, _COPIED_BYTES // max(x.nbytes for x in b.values()))
    columns = []
    for start in range(0, len(names), layers_at_once):
        moved = OrderedDict((name, b[name][order]) for name in names[start : start + layers_at_once])
        mismatched = replace(request, files=[a, moved], row_options=row_options)
        with warnings.catch_warnings(action="ignore"), with_a_progress_bar(request) as options:
            levels = score_matrix(*mismatched.checked(), request.measure, options, request.groups_of_the_score)
            columns.append(np.asarray(levels))
    return np.where(np.isnan(result), np.nan, np.concatenate(columns, axis=1))


def rows_of_other_groups(groups: np.ndarray, seed: int) -> tuple[np.ndarray, np.ndarray]:
    """Return for each row the one at its place in another group, and whether that group is long enough to have one.

    Each group meets the next in size, and groups of one size stand in a random order. So nearly all rows have a partner
    even if no two texts are equally long, which a permutation of whole groups would need.
    """
    _, codes, sizes = np.unique(groups, return_inverse=True, return_counts=True)
    by_group = np.argsort(codes, kind="stable")
    starts = np.cumsum(sizes) - sizes
    places = np.argsort(by_group) - starts[codes]
    # `RandomState` gives the same order in every release of NumPy.
    by_size = np.lexsort((np.random.RandomState(seed % 2**32).permutation(len(sizes)), sizes))
    partners = np.roll(by_size, -1)[np.argsort(by_size)][codes]
    has_partner = places < sizes[partners]
    return by_group[starts[partners] + np.where(has_partner, places, 0)], has_partner
