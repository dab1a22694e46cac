"""The engine runs a measure over many pairs of layers and many devices. Other packages import only from this file."""

from jaxsim._engine.bank import Bank, Members, switch
from jaxsim._engine.debiased.accurate import accurately_if_needed, lost_precision
from jaxsim._engine.debiased.dominant import APART_ROUNDS, MAX_ROWS_APART
from jaxsim._engine.driver import RowSource, known_sums, pair_sums
from jaxsim._engine.known import KnownLayer
from jaxsim._engine.loading import map_layers
from jaxsim._engine.matrices import MatrixSource, OwnMoments
from jaxsim._engine.moments import BatchShape, follows_from_moments, moment_scores, needs_only_moments, passes_for
from jaxsim._engine.problem import CallOptions, Indices, PairArray, all_pairs, as_matrix
from jaxsim._engine.run import naming_the_memory_limit, score_pair, score_sets, scores
from jaxsim._engine.sharding import (
    is_on_one_cpu,
    local_rows,
    on_devices,
    replicated,
    row_spec,
    unsharded,
    without_constant_folding,
)
from jaxsim._engine.shuffles import Shuffles, random_draws
from jaxsim._engine.storage import group_by_width
from jaxsim._engine.tokens import Shift, Shifted, Tokens, column_statistics, shifted, shifts_of

__all__ = [
    "APART_ROUNDS",
    "Bank",
    "BatchShape",
    "CallOptions",
    "Indices",
    "KnownLayer",
    "MAX_ROWS_APART",
    "MatrixSource",
    "Members",
    "OwnMoments",
    "PairArray",
    "RowSource",
    "Shift",
    "Shifted",
    "Shuffles",
    "Tokens",
    "accurately_if_needed",
    "all_pairs",
    "as_matrix",
    "column_statistics",
    "follows_from_moments",
    "group_by_width",
    "is_on_one_cpu",
    "known_sums",
    "local_rows",
    "lost_precision",
    "map_layers",
    "moment_scores",
    "naming_the_memory_limit",
    "needs_only_moments",
    "on_devices",
    "pair_sums",
    "passes_for",
    "random_draws",
    "replicated",
    "row_spec",
    "score_pair",
    "score_sets",
    "scores",
    "shifted",
    "shifts_of",
    "switch",
    "unsharded",
    "without_constant_folding",
]
