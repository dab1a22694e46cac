"""From the `measure` argument and its options to a measure."""

import inspect
from collections.abc import Callable
from typing import Any

from jaxsim._measures.base import Measure
from jaxsim._measures.bures import NBS, ProcrustesDistance, ShapeDistance
from jaxsim._measures.cka import CKA, ChanceCKA, DebiasedCKA, SqrtCKA
from jaxsim._measures.rbf import rbf_measure

MEASURES: dict[str, Callable[..., Measure]] = {
    "cka": CKA,
    "debiased_cka": DebiasedCKA,
    "rbf_cka": rbf_measure,
    "sqrt_cka": SqrtCKA,
    "cka_chance": ChanceCKA,
    "nbs": lambda method="auto": NBS(method),
    "shape_distance": lambda method="auto": ShapeDistance(method),
    "procrustes_distance": lambda method="auto": ProcrustesDistance(method),
}


def builtin_name(measure: Any) -> str | None:
    """The name of a built-in measure given as a name or as its function; None for a user's function."""
    if callable(measure):
        ours = getattr(measure, "__module__", None) == "jaxsim._pair" and measure.__name__ in MEASURES
        return measure.__name__ if ours and not hasattr(measure, "__wrapped__") else None  # `wraps` copies names
    if not isinstance(measure, str) or measure not in MEASURES:
        raise ValueError(f"measure must be one of {', '.join(MEASURES)}, or a function, but is {measure!r}.")
    return measure


def resolve(measure: Any, options: dict[str, Any], allowed: tuple[str, ...] = tuple(MEASURES)) -> Measure:
    """A built-in measure among those `allowed`, with its options checked."""
    name = builtin_name(measure) if callable(measure) else measure
    if not isinstance(name, str) or name not in allowed:
        raise ValueError(f"measure must be one of {', '.join(allowed)}, but is {measure!r}.")
    if options:
        known = inspect.signature(MEASURES[name]).parameters
        if unknown := [option for option in options if option not in known]:
            raise TypeError(f"{name} has no option {unknown[0]!r}. Its own options: {', '.join(known) or 'none'}.")
    return MEASURES[name](**options)
