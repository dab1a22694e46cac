"""Warnings that point at the user's line."""

import inspect
import traceback
import warnings
from types import FrameType

# The frames of these packages can lie between the user's line and a warning.
_LIBRARIES = ("jaxsim", "jax", "jaxtyping", "torch", "contextlib")


class JaxsimWarning(UserWarning):
    """The category of all of the library's warnings. Each says that a call may not do what was meant."""


def warn(message: str) -> None:
    """Issue a `JaxsimWarning`, and attribute it to the innermost caller that is not part of a library."""
    frames = traceback.walk_stack(inspect.currentframe())
    is_library_frame = [_package_of(frame) in _LIBRARIES for frame, _ in frames]
    first_user_frame = is_library_frame.index(False)
    warnings.warn(message, JaxsimWarning, stacklevel=first_user_frame + 1)  # `stacklevel` counts from 1.


def _package_of(frame: FrameType) -> str:
    module = str(frame.f_globals.get("__name__"))
    return module.partition(".")[0]
