"""The engine runs a measure over many pairs of layers, or within a memory limit. Others import only from this file."""

from jaxsim._engine.debiased.accurate import accurately_if_needed, lost_precision
from jaxsim._engine.driver import RowSource, pair_sums
from jaxsim._engine.loading import map_layers
from jaxsim._engine.problem import CallOptions
from jaxsim._engine.run import score_pair, score_sets, scores
from jaxsim._engine.shuffles import Shuffles, random_draws
from jaxsim._engine.stored import MomentSource

__all__ = [
    "CallOptions",
    "MomentSource",
    "RowSource",
    "Shuffles",
    "accurately_if_needed",
    "lost_precision",
    "map_layers",
    "pair_sums",
    "random_draws",
    "score_pair",
    "score_sets",
    "scores",
]
