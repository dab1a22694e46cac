"""Warnings that point at the user's line."""

import inspect
import warnings

# The frames of these packages can lie between the user's line and a warning.
_LIBRARIES = ("jaxsim", "jax", "torch", "contextlib")


class JaxsimWarning(UserWarning):
    """The category of all of the library's warnings. Each says that a call may not do what was meant."""


def warn(message: str) -> None:
    """Issue a `JaxsimWarning`, and attribute it to the innermost caller that is not part of a library."""
    is_library_frame = [_package_of(frame_info) in _LIBRARIES for frame_info in inspect.stack(context=0)]
    first_user_frame = is_library_frame.index(False)
    warnings.warn(message, JaxsimWarning, stacklevel=first_user_frame + 1)  # `stacklevel` counts from 1.


def _package_of(frame_info: inspect.FrameInfo) -> str:
    module = str(frame_info.frame.f_globals.get("__name__"))
    return module.partition(".")[0]
