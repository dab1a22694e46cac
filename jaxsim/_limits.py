"""The memory limit, and the refusal of work that cannot fit."""

import math
import numbers
from collections.abc import Callable
from functools import wraps
from typing import Any, ParamSpec, TypeVar

import jax

P = ParamSpec("P")
T = TypeVar("T")

# If the user gives no limit, work is refused only where it needs more than both of these, and more than the device has.
_ALWAYS_ALLOWED_BYTES = 8 * 2**30
_ALLOWED_MULTIPLE_OF_INPUTS = 16

_SIZE_UNITS = ("B", "KiB", "MiB", "GiB", "TiB")


def check_limit(memory_limit: Any) -> int | None:
    """Validate a user's `memory_limit`, and return it as a whole number of bytes, or None if there is no limit."""
    if memory_limit is None:
        return None
    if isinstance(memory_limit, bool) or not isinstance(memory_limit, numbers.Real):
        raise TypeError(f"memory_limit must be a number of bytes, such as 2**30, but is {memory_limit!r}.")
    if not 0 < float(memory_limit) < math.inf:
        raise ValueError(f"memory_limit must be a positive number of bytes, but is {memory_limit!r}.")
    return int(float(memory_limit))


def size_text(size: float) -> str:
    """Format a number of bytes for a message, such as "1.5 GiB"."""
    power = int(math.log(max(size, 1), 1024))
    power = min(power, len(_SIZE_UNITS) - 1)
    return f"{size / 1024**power:.1f} {_SIZE_UNITS[power]}"


def allowed_bytes(memory_limit: int | None, inputs: int = 0, capacity: int = 0) -> int:
    """Return the bytes of working memory beyond which work is refused.

    That is `memory_limit` if the user gave one. Otherwise, only work that is far larger than the bytes of its `inputs`,
    and beyond the device's `capacity`, is refused.
    """
    if memory_limit is not None:
        return memory_limit
    return max(_ALWAYS_ALLOWED_BYTES, capacity, _ALLOWED_MULTIPLE_OF_INPUTS * inputs)


def require_memory(size: int, limit: int, what: str, remedy: str) -> None:
    """Raise a ValueError if `size` bytes exceed `limit`. Its text starts with `what` and ends with `remedy`."""
    if size > limit:
        raise ValueError(
            f"{what} needs about {size_text(size)} ({size:,} bytes) of working memory, but memory_limit "
            f"allows {size_text(limit)}. {remedy}"
        )


def naming_the_memory_limit(function: Callable[P, T]) -> Callable[P, T]:
    """Decorate a function that runs a program, so that a device that runs out of memory names `memory_limit`.

    The device's own message names only the buffer that it could not allocate.
    """

    @wraps(function)
    def decorated(*arguments: P.args, **keywords: P.kwargs) -> T:
        try:
            return function(*arguments, **keywords)
        except jax.errors.JaxRuntimeError as error:
            if "RESOURCE_EXHAUSTED" in str(error):
                error.add_note(
                    "To make jaxsim plan for less memory, pass memory_limit= to jaxsim.pairwise or to the loss."
                )
            raise

    return decorated
