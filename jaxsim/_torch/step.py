"""The value and the gradients of a loss, compiled wherever that cannot change the result.

`jax.jit` fixes whatever a function reads from outside at its first call. PyTorch's users do not expect that of a loss,
whose weight they may change between steps. So only the built-in losses are compiled, and functions that the user has
put `jax.jit` around. Any other function runs as it is.
"""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from types import FunctionType
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxsim._inputs.leaves import is_jaxsim_pytree, map_leaves
from jaxsim._measures.adapters import UserMeasure
from jaxsim._measures.interface import Measure
from jaxsim._measures.registry import builtin_name
from jaxsim._training.running_state import RunningState

# A loss that needs more programs has an option that changes at every step, and would do nothing but compile.
_MAX_PROGRAMS = 8
_BUILT_IN_LOSS_MODULES = ("jaxsim.objectives", "jaxsim._training.running")

Arguments = tuple[tuple, dict]
"""The positional and the keyword arguments of a call, with a `Slot` in place of each tensor or JAX array."""


@dataclass(frozen=True)
class Slot:
    """A placeholder in the arguments of a call. It stands for the entry `index` of the call's list of arrays."""

    index: int


def is_built_in(loss: Any) -> bool:
    """Return whether `loss` is one of this library's losses. `functools.wraps` would copy its `__module__`."""
    return isinstance(loss, FunctionType) and loss.__globals__.get("__name__") in _BUILT_IN_LOSS_MODULES


def is_jitted(loss: Any) -> bool:
    return isinstance(loss, jax.stages.Wrapped)


class Step:
    """Computes the value and the gradients of a loss in JAX. If the loss `is_pure`, it keeps programs that do so."""

    def __init__(self, loss: Callable[..., Any], has_aux: bool, is_pure: bool) -> None:
        self.loss = loss
        self.has_aux = has_aux
        self.is_pure = is_pure
        self._programs: dict[Hashable, Callable[..., Any]] = {}

    def __reduce__(self) -> tuple:
        """Leave the programs out of a copy, or of a saved model."""
        return Step, (self.loss, self.has_aux, self.is_pure)

    def __call__(self, arguments: Arguments, arrays: list[Any], argnums: Sequence[int]) -> tuple[Any, list]:
        """Return `(value, aux), gradients`, with a gradient for each array whose index is in `argnums`."""
        uncompiled = partial(self._evaluate, arguments, tuple(argnums))
        key = self._cache_key(arguments, argnums)
        if key is None:
            return uncompiled(arrays)
        if key not in self._programs:
            # This trace computes nothing. It lets the loss read the first batch, and so warn of huge rows.
            jax.eval_shape(partial(self._evaluate, arguments, (), arrays))
            self._programs[key] = jax.jit(uncompiled)
        return self._programs[key](arrays)

    def _cache_key(self, arguments: Arguments, argnums: Sequence[int]) -> Hashable | None:
        """Return all that a program depends on beside its arrays, or None if this call should not be compiled."""
        if not self.is_pure:
            return None
        try:
            key = _frozen(arguments), tuple(argnums)
        except _MayChange:
            return None
        if key in self._programs or len(self._programs) < _MAX_PROGRAMS:
            return key
        return None

    def _evaluate(self, arguments: Arguments, argnums: tuple[int, ...], arrays: list[Any]) -> tuple[Any, list]:
        """Put the arrays in their slots, call the loss, and differentiate it in the arrays at `argnums`."""

        def value_and_aux(differentiated_arrays: list[jax.Array]) -> tuple[jax.Array, Any]:
            all_arrays = list(arrays)
            for index, array in zip(argnums, differentiated_arrays, strict=True):
                all_arrays[index] = array
            args, kwargs = map_leaves(
                lambda x: all_arrays[x.index] if isinstance(x, Slot) else x, arguments, keep_classes=True
            )
            result = self.loss(*args, **kwargs)

            is_pair = isinstance(result, tuple | list) and len(result) == 2
            if is_pair != self.has_aux:
                raise TypeError(
                    f"for_torch was given has_aux={self.has_aux}, but the loss returned a {type(result).__name__}. "
                    "Pass has_aux=True if, and only if, it returns a pair, as with return_scores=True."
                )
            if not self.has_aux:
                return jnp.asarray(result), None
            value, aux = result
            return jnp.asarray(value), aux

        if not argnums:
            return value_and_aux([]), []
        return jax.value_and_grad(value_and_aux, has_aux=True)([arrays[index] for index in argnums])


class _MayChange(Exception):
    """An argument is an object whose changes cannot be seen from outside, such as a user's measure."""


def _frozen(x: Any) -> Hashable:
    """Return a hashable copy of arguments that are plain values, or raise `_MayChange`."""
    if x is None or isinstance(x, int | float | str | Slot | np.generic):
        return type(x), x
    if isinstance(x, list | tuple):
        return type(x), *map(_frozen, x)
    if isinstance(x, Mapping):
        return type(x), _frozen(list(x.items()))
    if isinstance(x, RunningState) and isinstance(x.options.pooling.measure, UserMeasure):
        raise _MayChange
    if is_jaxsim_pytree(x) and not isinstance(x, Measure):
        leaves, structure = jax.tree.flatten(x)
        return structure, _frozen(leaves)
    if callable(x) and builtin_name(x) is not None:
        return x
    raise _MayChange
