"""Compare neural representations, and train on their similarity, in JAX."""

from importlib import metadata as _metadata

from jaxsim import capture, gram, io, measures, objectives, plot, pretrained, stats, streaming
from jaxsim._analysis.align import align
from jaxsim._analysis.dimensions import effective_rank, participation_ratio
from jaxsim._analysis.envelope import Discrepancy, discrepancy, envelope
from jaxsim._analysis.fit_map import LinearMap, fit_map
from jaxsim._analysis.labels.api import cosine_separation, fisher_ratio, label_entropy, label_order
from jaxsim._analysis.labels.profile import Profile, profile
from jaxsim._analysis.sets import adjacent, paired, pairwise
from jaxsim._functions.bures import nbs, procrustes_distance, shape_distance
from jaxsim._functions.cca import cca, gulp, linear_r2, pwcca, ridge_cca, svcca
from jaxsim._functions.cka import cka, cka_chance, debiased_cka, distance_correlation, rbf_cka, sketched_cka, sqrt_cka
from jaxsim._functions.matching import unit_matching
from jaxsim._functions.prediction import heldout_r2, probe_accuracy
from jaxsim._functions.samples import cknna, gram_mse, jaccard_knn, mutual_knn, row_cosine, rsa
from jaxsim._measures.bounds import Envelope
from jaxsim._outliers import outliers
from jaxsim._pool import pool
from jaxsim._results import LayerMatrix, LayerSeries
from jaxsim._segments import pool_segments
from jaxsim._warn import JaxsimWarning

try:
    __version__ = _metadata.version("jaxsim-metrics")
except _metadata.PackageNotFoundError:  # the benchmark runs from a clone that is not installed
    __version__ = "unknown"

__all__ = [
    "Discrepancy",
    "Envelope",
    "JaxsimWarning",
    "LayerMatrix",
    "LayerSeries",
    "LinearMap",
    "Profile",
    "adjacent",
    "align",
    "capture",
    "cca",
    "cka",
    "cka_chance",
    "cknna",
    "cosine_separation",
    "debiased_cka",
    "discrepancy",
    "distance_correlation",
    "effective_rank",
    "envelope",
    "fisher_ratio",
    "fit_map",
    "gram",
    "gram_mse",
    "gulp",
    "heldout_r2",
    "io",
    "jaccard_knn",
    "label_entropy",
    "label_order",
    "linear_r2",
    "measures",
    "mutual_knn",
    "nbs",
    "objectives",
    "outliers",
    "paired",
    "pairwise",
    "participation_ratio",
    "plot",
    "pool",
    "pool_segments",
    "pretrained",
    "probe_accuracy",
    "procrustes_distance",
    "profile",
    "pwcca",
    "rbf_cka",
    "ridge_cca",
    "row_cosine",
    "rsa",
    "shape_distance",
    "sketched_cka",
    "sqrt_cka",
    "stats",
    "streaming",
    "svcca",
    "unit_matching",
]
