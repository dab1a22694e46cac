"""Every built-in measure by name, and the way from the argument `measure=` to what the engine runs."""

import inspect
from collections.abc import Callable
from dataclasses import Field, fields
from functools import partial
from typing import Any, TypeVar, cast

import jax
import numpy as np

from jaxsim._measures.adapters import MeasureName, UserMeasure, adapt_function, adapt_instance
from jaxsim._measures.base import BaseMeasure
from jaxsim._measures.heldout import HeldOutR2
from jaxsim._measures.interface import Measure

F = TypeVar("F", bound=Callable[..., Any])

MeasureLike = str | Measure | Callable[..., Any]
"""A built-in measure's name or function, an instance of the user's own class, or the user's f(x, y)."""

MEASURES: dict[str, type[BaseMeasure]] = {}
"""The losses, streams, statistics, plots, command line and tests all find the measures here."""
_FUNCTIONS: dict[str, Callable[..., Any]] = {}


def register(kind: type[BaseMeasure]) -> Callable[[F], F]:
    """Decorate the public function of a built-in measure."""

    def add(function: F) -> F:
        MEASURES[kind.name] = kind
        _FUNCTIONS[kind.name] = function
        return function

    return add


def options_of(kind: type[BaseMeasure]) -> tuple[Field, ...]:
    return fields(cast(Any, kind))


def plain_options(measure: BaseMeasure) -> dict[str, Any]:
    """Return the options that a result records: those that are numbers or text."""
    options = measure.users_options if isinstance(measure, UserMeasure) else vars(measure)
    values = {name: value.item() if isinstance(value, np.generic) else value for name, value in options.items()}
    return {name: value for name, value in values.items() if isinstance(value, str | int | float)}


def all_options() -> dict[str, tuple[Field, list[str]]]:
    """Return each option by name, with the names of the measures that take it."""
    options: dict[str, tuple[Field, list[str]]] = {}
    for name in sorted(MEASURES):
        for option in options_of(MEASURES[name]):
            _, measures = options.setdefault(option.name, (option, []))
            measures.append(name)
    return options


def names(where: Callable[[BaseMeasure], Any] = lambda measure: True) -> str:
    """List, for a message, the measures of which something holds with their default options."""
    return ", ".join(name for name in sorted(MEASURES) if where(MEASURES[name]()))


def is_distance(name: str) -> bool:
    """Return whether the measure that a result names is known to be a distance."""
    if isinstance(name, MeasureName):
        return name.is_distance
    return name in MEASURES and MEASURES[name].is_distance


def builtin_name(function: Any) -> str | None:
    """Return the name of the built-in measure whose function this is, if any."""
    return next((name for name, builtin in _FUNCTIONS.items() if builtin is function), None)


def is_function_with_argument(measure: MeasureLike, name: str) -> bool:
    """Return whether the measure is a user's function that names this argument."""
    if not callable(measure) or builtin_name(measure) is not None or _is_partial_of_heldout(measure):
        return False
    return name in inspect.signature(measure).parameters


def resolve(measure: MeasureLike, options: dict[str, Any]) -> BaseMeasure:
    """Return the measure that the user's argument stands for, with its options checked."""
    if isinstance(measure, str) and measure in MEASURES:
        return _builtin(measure, options)
    if isinstance(measure, Measure):
        if options:
            raise TypeError(f"{measure.name} takes its options as fields, but got the keyword {next(iter(options))!r}.")
        return adapt_instance(measure)
    if isinstance(measure, type) and issubclass(measure, Measure):
        raise TypeError(f"measure must be an instance, but is the class itself. Pass measure={measure.__name__}().")
    if not callable(measure):
        raise ValueError(
            f"measure must be one of {names()}, or a function or a jaxsim.measures.Measure, but is {measure!r}."
        )
    name = builtin_name(measure)
    if name is not None:
        return _builtin(name, options)
    if _is_partial_of_heldout(measure):
        return _builtin(HeldOutR2.name, cast(partial, measure).keywords | options)
    return adapt_function(measure, options, is_distance=_wraps_a_distance(measure))


def _builtin(name: str, options: dict[str, Any]) -> BaseMeasure:
    for option in options:
        known = [field.name for field in options_of(MEASURES[name])]
        if option in known:
            continue
        message = (
            f"{name} has no option {option!r}, and this function has no such argument. "
            f"The options of {name} are: {', '.join(known) or 'none'}."
        )
        if f"{option}_{name}" in MEASURES:
            message += f" Use measure='{option}_{name}'."
        raise TypeError(message)
    return MEASURES[name](**options)


def _is_partial_of_heldout(function: Any) -> bool:
    """As a user's function it would get tokens as plain rows, and so would not leave out whole sequences."""
    return isinstance(function, partial) and not function.args and builtin_name(function.func) == HeldOutR2.name


def _wraps_a_distance(function: Any) -> bool:
    """A function counts as a similarity, unless it is a built-in distance under `functools.partial` or `jax.jit`."""
    while isinstance(function, partial | jax.stages.Wrapped):
        function = function.func if isinstance(function, partial) else getattr(function, "__wrapped__", None)
    name = builtin_name(function)
    return name is not None and MEASURES[name].is_distance
