"""The operators +, -, * and / of results, and the name that each gives to the measure."""

import operator
from collections.abc import Callable
from dataclasses import replace
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import Tracer

from jaxsim._inputs.names import listed
from jaxsim._measures.adapters import MeasureName
from jaxsim._measures.registry import is_distance

_DIFFERENCE = "difference in "
_SYMBOLS = {operator.add: "+", operator.sub: "-", operator.mul: "*", operator.truediv: "/"}
_OPERATORS = {np.add: operator.add, np.subtract: operator.sub, np.multiply: operator.mul, np.divide: operator.truediv}


def is_difference(measure: str) -> bool:
    """Return whether this names what came of subtracting two results, whose sign then matters."""
    return _DIFFERENCE in measure


class Arithmetic:
    """A mixin for the dataclasses whose `values` have names on their last axes."""

    values: Any
    measure: str
    measure_options: dict[str, Any] | None

    def _names_by_axis(self) -> tuple[tuple[str, ...], ...]:
        raise NotImplementedError

    def __add__(self, other: Any) -> Self:
        return _combined(operator.add, self, other)

    def __radd__(self, other: Any) -> Self:
        return _combined(operator.add, other, self)

    def __sub__(self, other: Any) -> Self:
        return _combined(operator.sub, self, other)

    def __rsub__(self, other: Any) -> Self:
        return _combined(operator.sub, other, self)

    def __mul__(self, other: Any) -> Self:
        return _combined(operator.mul, self, other)

    def __rmul__(self, other: Any) -> Self:
        return _combined(operator.mul, other, self)

    def __truediv__(self, other: Any) -> Self:
        return _combined(operator.truediv, self, other)

    def __rtruediv__(self, other: Any) -> Self:
        return _combined(operator.truediv, other, self)

    def __neg__(self) -> Self:
        return -1 * self

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        """Keep the names where a NumPy number stands left of an operator. NumPy's other functions give arrays."""
        if ufunc in _OPERATORS and method == "__call__" and not options and isinstance(inputs[0], np.generic):
            return _combined(_OPERATORS[ufunc], *inputs)
        arrays = [np.asarray(x) if isinstance(x, Arithmetic) else x for x in inputs]
        return getattr(ufunc, method)(*arrays, **options)


def _combined(operation: Callable[[Any, Any], Any], left: Any, right: Any) -> Any:
    """Apply an operator to a result and a number, or to two results. With an array it gives a plain array."""
    if isinstance(left, Arithmetic) and isinstance(right, Arithmetic):
        values = operation(left.values, _values_in_the_order_of(left, right))
        options = left.measure_options if left.measure_options == right.measure_options else None
        return _with(left, values, _name_for_results(operation, left.measure, right.measure), options)

    result, other = (left, right) if isinstance(left, Arithmetic) else (right, left)
    if not isinstance(other, int | float | np.number | np.ndarray | jax.Array):
        return NotImplemented
    if np.ndim(other) > 0:
        as_array = np.asarray if isinstance(other, np.ndarray) else jnp.asarray
        return operation(*(as_array(x.values) if x is result else x for x in (left, right)))
    values = operation(*(x.values if x is result else x for x in (left, right)))
    return _with(result, values, _name_for_a_number(operation, left, right), result.measure_options)


def _with(result: Any, values: Any, measure: str, options: dict[str, Any] | None) -> Any:
    return replace(result, values=values, measure=measure, measure_options=options)


def _values_in_the_order_of(result: Arithmetic, other: Arithmetic) -> Any:
    """Return the values of `other`, with its layers where `result` has those of the same names."""
    if type(other) is not type(result):
        raise TypeError(f"A {type(result).__name__} cannot be combined with a {type(other).__name__}.")
    values = other.values
    axes = list(zip(result._names_by_axis(), other._names_by_axis(), strict=True))
    for later_axes, (names, other_names) in enumerate(reversed(axes)):
        if names == other_names:
            continue
        if sorted(set(names)) != sorted(other_names) or len(names) != len(other_names):
            raise ValueError(
                f"Two results need the same layers to be combined, but one has {listed(names)} and the other "
                f"{listed(other_names)}. Select the layers that both have, or combine the .values by position."
            )
        positions = np.array([other_names.index(name) for name in names])
        values = values[..., positions, *[slice(None)] * later_axes]
    return values


def _name_for_results(operation: Callable[[Any, Any], Any], left: str, right: str) -> str:
    """A sum of one measure keeps its name, so that a mean of results is still that measure."""
    if operation is operator.add and left == right:
        return left
    if operation is operator.sub:
        text = _DIFFERENCE + (left if left == right else f"{left} and {right}")
    else:
        text = f"{_enclosed(left)} {_SYMBOLS[operation]} {_enclosed(right)}"
    return _new_name(text, is_distance(left))


def _name_for_a_number(operation: Callable[[Any, Any], Any], left: Any, right: Any) -> str:
    """A positive multiple keeps its name, and so does 0 plus a result, with which Python's `sum` starts."""
    result, number = (left, right) if isinstance(left, Arithmetic) else (right, left)
    is_traced = isinstance(number, Tracer)
    is_scaling = operation is operator.mul or (operation is operator.truediv and result is left)
    if is_scaling and (is_traced or number >= 0):
        return result.measure
    if operation is operator.add and not is_traced and number == 0:
        return result.measure
    number_text = "a number" if is_traced else f"{float(number):g}"
    texts = [_enclosed(result.measure) if x is result else number_text for x in (left, right)]
    # What remains of a scaling has a negative factor.
    reverses_the_order = is_scaling or (result is right and operation is not operator.add)
    return _new_name(f" {_SYMBOLS[operation]} ".join(texts), is_distance(result.measure) != reverses_the_order)


def _new_name(text: str, lower_is_more_alike: bool) -> str:
    name = MeasureName(text)
    name.is_distance = lower_is_more_alike
    return name


def _enclosed(measure: str) -> str:
    return f"({measure})" if " " in measure else measure
