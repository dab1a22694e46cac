"""The value and the gradients of a user's loss, compiled wherever that cannot change the result.

`jax.jit` fixes whatever a function reads from outside at its first call. PyTorch's users do not expect that of a loss,
whose weight they may change between steps. So a compiled program is kept for each state of those values, under a
fingerprint of them. A loss that has no such fingerprint runs uncompiled.
"""

import dis
from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import lru_cache, partial
from types import CodeType, FunctionType, ModuleType
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxsim._inputs.leaves import is_jaxsim_pytree, map_leaves
from jaxsim._measures.interface import Measure, fields_of

# A loss that needs more programs has an option that changes at every step, and would do nothing but compile.
_MAX_PROGRAMS = 8
_BUILT_IN_LOSS_MODULES = ("jaxsim.objectives", "jaxsim._training.running")
_STATELESS_PACKAGES = {"jax", "jaxlib", "jaxsim", "math", "numpy", "optax"}

Arguments = tuple[tuple, dict]
"""The positional and the keyword arguments of a call, with a `Slot` in place of each tensor or JAX array."""


@dataclass(frozen=True)
class Slot:
    """A placeholder in the arguments of a call. It stands for the entry `index` of the call's list of arrays."""

    index: int


class Step:
    """Computes the value and the gradients of a loss in JAX, and caches the programs that do so."""

    def __init__(self, loss: Callable[..., Any], has_aux: bool) -> None:
        self.loss = loss
        self.has_aux = has_aux
        self._programs: dict[Hashable, Callable[..., Any]] = {}

    def __reduce__(self) -> tuple:
        """Leave the programs out of a copy, or of a saved model."""
        return Step, (self.loss, self.has_aux)

    def __call__(self, arguments: Arguments, arrays: list[Any], argnums: Sequence[int]) -> tuple[Any, list]:
        """Return `(value, aux), gradients`, with a gradient for each array whose index is in `argnums`."""
        uncompiled = partial(self._evaluate, arguments, tuple(argnums))
        key = self._cache_key(arguments, argnums)
        if key is None:
            return uncompiled(arrays)

        if key not in self._programs:
            if not is_built_in(self.loss):
                # A first, uncompiled call shows whether the function changes what it reads, as by appending to a list.
                result = uncompiled(arrays)
                is_unchanged = self._cache_key(arguments, argnums) == key
                self._programs[key] = jax.jit(uncompiled) if is_unchanged else uncompiled
                return result
            # This trace computes nothing. It lets the loss read the first batch, and so warn of huge rows.
            jax.eval_shape(partial(self._evaluate, arguments, (), arrays))
            self._programs[key] = jax.jit(uncompiled)

        # The compiled call fails if the loss needs concrete values. The uncompiled call raises any other fault again.
        with suppress(Exception):
            return self._programs[key](arrays)
        result = uncompiled(arrays)
        self._programs[key] = uncompiled
        return result

    def _cache_key(self, arguments: Arguments, argnums: Sequence[int]) -> Hashable | None:
        """Return all that a program depends on beside its arrays, or None if this call should not be compiled."""
        try:
            key = _fingerprint((self.loss, arguments, tuple(argnums)), callers=())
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
            args, kwargs = map_leaves(lambda x: all_arrays[x.index] if isinstance(x, Slot) else x, arguments)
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


def is_built_in(loss: Any) -> bool:
    """Return whether `loss` is one of this library's losses, or a `partial` of one."""
    if isinstance(loss, partial):
        return is_built_in(loss.func)
    return isinstance(loss, FunctionType) and loss.__globals__.get("__name__") in _BUILT_IN_LOSS_MODULES


class _MayChange(Exception):
    """A function reads something whose changes cannot be seen from outside, so it has no fingerprint."""


@dataclass(frozen=True)
class _ArrayIdentity:
    """Compares an immutable array by its `id`, and keeps the array alive so that no other object takes that `id`."""

    array_id: int
    array: jax.Array = field(compare=False)


def _fingerprint(x: Any, callers: tuple[FunctionType, ...]) -> Hashable:
    """Return a hashable summary of all in `x` that can change a loss's result, or raise `_MayChange`.

    `callers` holds the functions through which `x` was reached, so that a recursive function is visited only once.
    """
    if x is None or x is Ellipsis or isinstance(x, int | float | str | Slot | np.generic | np.dtype):
        return type(x), x
    if isinstance(x, list | tuple):
        return type(x), *(_fingerprint(entry, callers) for entry in x)
    if isinstance(x, Mapping):
        return type(x), _fingerprint(list(x.items()), callers)
    if isinstance(x, set | frozenset):
        return frozenset(x)
    if isinstance(x, Measure):
        return type(x), _fingerprint((fields_of(x), _users_class_attributes(x)), callers)
    if is_jaxsim_pytree(x):
        leaves, structure = jax.tree.flatten(x)
        if not all(isinstance(leaf, Slot) for leaf in leaves):
            raise _MayChange  # The loss closes over a state, which the next step replaces.
        return structure, *leaves
    if isinstance(x, partial):
        return _fingerprint((x.func, x.args, x.keywords), callers)
    if isinstance(x, jax.Array):
        return _ArrayIdentity(id(x), x)
    if _is_stateless(x) or any(x is caller for caller in callers):
        return x
    if isinstance(x, FunctionType):
        return _function_fingerprint(x, callers)
    raise _MayChange


def _users_class_attributes(measure: Measure) -> list[Any]:
    """Return the methods and traits that the user's classes define."""
    users_classes = [kind for kind in type(measure).__mro__[:-1] if not kind.__module__.startswith("jaxsim.")]
    return [value for kind in users_classes for name, value in vars(kind).items() if not name.startswith("__")]


def _function_fingerprint(function: FunctionType, callers: tuple[FunctionType, ...]) -> Hashable:
    """Return the code of a user's function, with the fingerprint of all the values that it reads."""
    try:
        closure_values = [cell.cell_contents for cell in function.__closure__ or ()]
    except ValueError:  # A variable of the closure is not assigned yet.
        raise _MayChange from None
    global_values = [function.__globals__.get(name) for name in _global_names(function.__code__)]
    values = (closure_values, global_values, function.__defaults__, function.__kwdefaults__, vars(function))
    return function.__code__, _fingerprint(values, (*callers, function))


def _is_stateless(x: Any) -> bool:
    """Return whether `x` is a module or function of a numerical library, or a function that the user has jitted."""
    if isinstance(x, ModuleType):
        module = x.__name__
    elif isinstance(x, FunctionType):
        # A library's function may wrap a user's, as the result of `jax.vmap` does.
        if hasattr(x, "__wrapped__") and not _is_stateless(vars(x)["__wrapped__"]):
            return False
        # `functools.wraps` copies `__module__`, so only the globals tell where a function was defined.
        module = x.__globals__.get("__name__", "")
    elif isinstance(x, jax.stages.Wrapped):
        return True
    elif callable(x):
        module = str(getattr(x, "__module__", None))
    else:
        return False
    package = module.partition(".")[0]
    return package in _STATELESS_PACKAGES and not module.startswith("numpy.random")


@lru_cache
def _global_names(code: CodeType) -> tuple[str, ...]:
    """Return the names of the global variables that a function and its inner functions read.

    It raises `_MayChange` if the code may draw random numbers, imports a module, or assigns to a global variable.
    """
    if "random" in code.co_names:
        raise _MayChange
    names = []
    for instruction in dis.get_instructions(code):
        if instruction.opname in ("IMPORT_NAME", "STORE_GLOBAL"):
            raise _MayChange
        if instruction.opname == "LOAD_GLOBAL":
            names.append(instruction.argval)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            names.extend(_global_names(constant))
    return tuple(names)
