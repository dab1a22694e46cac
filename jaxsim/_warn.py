"""Warnings that point at the user's line."""

import contextlib
import inspect
import os
import warnings

import jax

_LIBRARIES = (*(os.path.dirname(file) + os.sep for file in (__file__, jax.__file__)), contextlib.__file__)


def warn(message: str) -> None:
    inside = [frame.filename.startswith(_LIBRARIES) for frame in inspect.stack(0)]
    warnings.warn(message, stacklevel=inside.index(False) + 1)
