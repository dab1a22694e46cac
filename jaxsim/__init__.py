"""Compare neural representations, and train on their similarity, in JAX."""

from jaxsim import capture, gram, io, objectives, plot, stats, streaming
from jaxsim._classes.api import cosine_separation, fisher_ratio, label_entropy, label_order, participation_ratio
from jaxsim._classes.profile import Profile, profile
from jaxsim._envelope import Discrepancy, discrepancy, envelope
from jaxsim._measures.bounds import Envelope
from jaxsim._pair import (
    align,
    cka,
    cka_chance,
    debiased_cka,
    nbs,
    procrustes_distance,
    rbf_cka,
    shape_distance,
    sqrt_cka,
)
from jaxsim._pool import pool
from jaxsim._results import LayerMatrix, LayerSeries
from jaxsim._sets import adjacent, paired, pairwise

__all__ = [
    "Discrepancy",
    "Envelope",
    "LayerMatrix",
    "LayerSeries",
    "Profile",
    "adjacent",
    "align",
    "capture",
    "cka",
    "cka_chance",
    "cosine_separation",
    "debiased_cka",
    "discrepancy",
    "envelope",
    "fisher_ratio",
    "gram",
    "io",
    "label_entropy",
    "label_order",
    "nbs",
    "objectives",
    "paired",
    "pairwise",
    "participation_ratio",
    "plot",
    "pool",
    "procrustes_distance",
    "profile",
    "rbf_cka",
    "shape_distance",
    "sqrt_cka",
    "stats",
    "streaming",
]
