"""Tells whether a user's code still does what it did. `jit` would not notice a change in a value that it reads."""

import hashlib
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp

from jaxsim._inputs.arrays import is_traced, to_numpy
from jaxsim._measures.heldout import SINGLE_ROWS_MARK


@dataclass(frozen=True)
class Fingerprint:
    digest: str = ""
    """A hash of the traced program, and of the arrays that it reads from outside."""
    reads_tracers: bool = False
    """Whether one of those arrays belongs to a transformation further out, as a learned parameter does."""
    leaves_out_single_rows: bool = False
    """Whether the program holds a held-out fit without groups."""


def fingerprint_of(function: Callable[..., Any], measure: Any, calls: list[list[Any]]) -> Fingerprint:
    """Trace `function(measure, *arguments)` for the arguments of each call."""

    def all_calls(measure: Any, calls: list[list[Any]]) -> list[Any]:  # JAX would reuse the trace of a known function.
        return [function(measure, *arguments) for arguments in calls]

    program = jax.make_jaxpr(all_calls)(measure, calls)
    text = str(program)
    # A callback is printed with its address, which is new at each trace.
    digest = hashlib.sha256(re.sub(r" at 0x\w+", "", text).encode())
    constants = list(_constants(program))
    for constant in constants:
        if is_traced(constant):
            digest.update(str(id(constant)).encode())
        elif jnp.issubdtype(constant.dtype, jax.dtypes.prng_key):
            digest.update(repr(constant).encode())
        else:
            digest.update(to_numpy(constant).tobytes())
    return Fingerprint(digest.hexdigest(), is_traced(constants), leaves_out_single_rows=SINGLE_ROWS_MARK in text)


def _constants(program: Any) -> Iterator[Any]:
    """Yield the arrays that a traced program, or one inside it, has read from outside."""
    yield from getattr(program, "consts", ())
    for equation in getattr(program, "eqns", ()):
        for parameter in equation.params.values():
            for inner in parameter if isinstance(parameter, tuple) else [parameter]:
                yield from _constants(inner)
