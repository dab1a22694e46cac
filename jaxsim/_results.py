"""Labelled results."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields
from typing import Any, TypeVar

import jax
import numpy as np
from jax.core import Tracer
from jaxtyping import Array, Float

from jaxsim._extras import needing
from jaxsim._inputs.pairs import matched

T = TypeVar("T")


def pytree(*static: str) -> Callable[[type[T]], type[T]]:
    """Register a dataclass as a pytree whose `static` fields are part of its structure."""

    def register(cls: Any) -> Any:
        leaves = [field.name for field in fields(cls) if field.name not in static]
        return jax.tree_util.register_dataclass(cls, leaves, static)

    return register


def printable(name: str) -> str:
    """A name with its control characters shown as escapes."""
    return name if name.isprintable() else repr(name)[1:-1]


def table(rows: Sequence[str], columns: Sequence[str], cells: Sequence[Sequence[str]], corner: str = "") -> str:
    """Aligned text."""
    lines = [[corner, *columns], *([name, *line] for name, line in zip(rows, cells, strict=True))]
    lines = [[printable(text) for text in line] for line in lines]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "\n".join("  ".join([line[0].ljust(widths[0]), *map(str.rjust, line[1:], widths[1:])]) for line in lines)


def number(value: float) -> str:
    return f"{value:.4f}" if value == 0 or not (abs(value) < 1e-4 or abs(value) >= 1e5) else f"{value:.2e}"


def is_plain(values: Any, ndim: int) -> bool:
    concrete = isinstance(values, jax.Array | np.ndarray) and not isinstance(values, Tracer)
    return concrete and values.ndim == ndim


def _index(leading: tuple[int, ...], names: tuple[str, ...]) -> Any:
    import pandas as pd

    return pd.MultiIndex.from_product([*map(range, leading), names]) if leading else pd.Index(names)


@pytree("rows", "columns", "measure")
@dataclass(frozen=True, repr=False, eq=False)
class LayerMatrix:
    """A score for each pair of layers. `np.asarray` gives its `values`, which gain an axis under `vmap` or `scan`."""

    values: Float[Array, "... rows columns"]
    rows: tuple[str, ...]
    columns: tuple[str, ...]
    measure: str

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.array(self.values, dtype=dtype, copy=copy)

    def diagonal(self) -> "LayerSeries":
        """Each row's score with its partner: by name where rows and columns have the same names, else by position."""
        rows, columns = np.array(matched(self.rows, self.columns, "diagonal")).T
        return LayerSeries(self.values[..., rows, columns], self.rows, self.measure)

    @needing("pandas")
    def to_pandas(self) -> Any:
        """A DataFrame. Leading axes become outer levels of its index."""
        import pandas as pd

        values = np.array(self).reshape(-1, len(self.columns))
        return pd.DataFrame(values, _index(self.values.shape[:-2], self.rows), pd.Index(self.columns))

    def __repr__(self) -> str:
        if not is_plain(self.values, 2):
            return f"LayerMatrix({self.values!r}, rows={self.rows}, columns={self.columns}, measure={self.measure!r})"
        return table(self.rows, self.columns, [list(map(number, row)) for row in np.asarray(self)], self.measure)


@pytree("names", "measure")
@dataclass(frozen=True, repr=False, eq=False)
class LayerSeries:
    """A score for each layer. `np.asarray` gives its `values`, which gain an axis under `vmap` or `scan`."""

    values: Float[Array, "... layers"]
    names: tuple[str, ...]
    measure: str

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.array(self.values, dtype=dtype, copy=copy)

    @needing("pandas")
    def to_pandas(self) -> Any:
        """A Series. Leading axes become outer levels of its index."""
        import pandas as pd

        return pd.Series(np.array(self).ravel(), _index(self.values.shape[:-1], self.names), name=self.measure)

    def __repr__(self) -> str:
        if not is_plain(self.values, 1):
            return f"LayerSeries({self.values!r}, names={self.names}, measure={self.measure!r})"
        return table(self.names, [self.measure], [[number(value)] for value in np.asarray(self)])
