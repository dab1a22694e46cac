"""Warnings that point at the user's line."""

import inspect
import warnings

_LIBRARIES = "jaxsim", "jax", "torch", "contextlib"


def warn(message: str) -> None:
    packages = (str(info.frame.f_globals.get("__name__")).partition(".")[0] for info in inspect.stack(0))
    warnings.warn(message, stacklevel=[package in _LIBRARIES for package in packages].index(False) + 1)
