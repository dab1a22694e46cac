"""The types that many functions share, most of them for the arguments of public ones."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal, Protocol

from jaxtyping import Array, Float

Scalar = Float[Array, ""]


class SupportsArray(Protocol):
    """An array of JAX or NumPy, a PyTorch tensor, or a pandas table."""

    def __array__(self) -> Any: ...


ArrayInput = SupportsArray | Sequence[Any]
"""One array of any framework, or nested lists of numbers: a representation, a mask, weights or labels."""

LayerSet = Mapping[Any, Any] | Sequence[Any] | SupportsArray
"""A list, tuple or mapping of layers, which may be nested; or one array that stacks the layers."""

LayerPairs = Literal["matched"] | Sequence[tuple[str | int, str | int]] | Mapping[Any, Any]
"""The layers that are compared, by name or by position."""
