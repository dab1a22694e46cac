"""Checks the shapes in jaxtyping's annotations, under `--jaxtyping-packages=jaxsim,shape_checks.checked`.

A full type checker would also refuse NumPy's arrays where `Array` is written, which `jit` accepts. An axis such
as "1+permutations" may have any size, since no other argument need give that number.
"""

import functools
import inspect
import re
from typing import Any

from jaxtyping import AbstractArray, Shaped


def checked(function):
    signature = inspect.signature(function)
    shapes = {
        name: Shaped[Any, re.sub(r"\w+[-+]\w+", "_", annotation.dim_str)]
        for name, annotation in function.__annotations__.items()
        if isinstance(annotation, type) and issubclass(annotation, AbstractArray)
    }
    # JAX builds a dataclass of arrays with stacked ones too, as the result of `vmap` or `scan`.
    if not shapes or function.__name__ == "__init__":
        return function

    @functools.wraps(function)
    def checking(*args, **kwargs):
        result = function(*args, **kwargs)
        values = signature.bind(*args, **kwargs).arguments | {"return": result}
        for name, shape in shapes.items():
            x = values.get(name)
            if hasattr(x, "shape") and hasattr(x, "dtype") and not isinstance(x, shape):
                raise TypeError(f"{name} has shape {x.shape}, and not {shape.dim_str!r}.")
        return result

    return checking
