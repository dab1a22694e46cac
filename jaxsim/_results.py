"""Results whose scores carry the names of their layers, and how they are printed."""

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, fields, replace
from typing import TYPE_CHECKING, Any, SupportsIndex, TypeVar

import jax
import numpy as np
from jax.core import Tracer
from jaxtyping import Array, Float
from numpy.typing import DTypeLike

from jaxsim._arithmetic import Arithmetic
from jaxsim._extras import requires_extra
from jaxsim._inputs.arrays import to_numpy
from jaxsim._inputs.leaves import is_tensor
from jaxsim._inputs.names import unknown_name
from jaxsim._inputs.pairs import matched
from jaxsim._measures.registry import is_distance

if TYPE_CHECKING:
    import pandas as pd

T = TypeVar("T")

LayerKey = str | SupportsIndex | slice | list[Any]
"""The name or position of a layer, a slice of positions, or a list of names and positions."""


def pytree(*static: str) -> Callable[[type[T]], type[T]]:
    """Register a dataclass as a pytree whose `static` fields are part of its structure.

    A field `measure_options` is left out. As part of the structure, it would keep results with different options from
    being stacked or subtracted by `jax.tree.map`.
    """

    def register(cls: Any) -> Any:
        names = [entry.name for entry in fields(cls)]
        dropped = [name for name in names if name == "measure_options"]
        leaves = [name for name in names if name not in (*static, *dropped)]
        return jax.tree_util.register_dataclass(cls, data_fields=leaves, meta_fields=static, drop_fields=dropped)

    return register


def printable(name: str) -> str:
    """Return a name with its control characters shown as escapes."""
    return name if name.isprintable() else repr(name)[1:-1]


def table(rows: Sequence[str], columns: Sequence[str], cells: Sequence[Sequence[str]], corner: str = "") -> str:
    """Lay out `cells` as aligned text, with the names of the rows on the left and those of the columns on top.

    `corner` stands above the names of the rows.
    """
    grid = [[corner, *columns]]
    for name, row_cells in zip(rows, cells, strict=True):
        grid.append([name, *row_cells])
    grid = [[printable(text) for text in row] for row in grid]

    grid_columns = zip(*grid, strict=True)
    name_width, *cell_widths = [max(map(len, column)) for column in grid_columns]
    lines = []
    for name, *row_cells in grid:
        aligned_cells = [text.rjust(width) for text, width in zip(row_cells, cell_widths, strict=True)]
        lines.append("  ".join([name.ljust(name_width), *aligned_cells]))
    return "\n".join(lines)


def number(value: float) -> str:
    """Format a score with four decimals, or with an exponent if the decimals would hide it or make it long."""
    is_tiny = value != 0 and abs(value) < 1e-4
    is_huge = abs(value) >= 1e5
    if is_tiny or is_huge:
        return f"{value:.2e}"
    return f"{value:.4f}"


def is_plain(values: Any, ndim: int) -> bool:
    """Return whether `values` is a concrete array or tensor with `ndim` axes, so that a table can show it."""
    is_array = isinstance(values, jax.Array | np.ndarray) or is_tensor(values)
    return is_array and not isinstance(values, Tracer) and values.ndim == ndim


def _require_plain(values: Any, ndim: int) -> None:
    if not is_plain(values, ndim):
        raise ValueError(
            f"best_match returns names, so it needs one step's scores outside jit, but got the shape {values.shape}. "
            "Pick one step: jax.tree.map(lambda v: v[-1], result)."
        )


def _best_name(scores: np.ndarray, names: tuple[str, ...], measure: str) -> str | None:
    if np.isnan(scores).all():
        return None
    return names[np.nanargmin(scores) if is_distance(measure) else np.nanargmax(scores)]


def _pandas_index(leading_shape: tuple[int, ...], names: tuple[str, ...]) -> "pd.Index":
    """Return an index of `names`, with an outer level of positions for each leading axis."""
    import pandas as pd

    if not leading_shape:
        return pd.Index(names)
    outer_levels = [range(size) for size in leading_shape]
    return pd.MultiIndex.from_product([*outer_levels, names])


def _positions(key: LayerKey, names: tuple[str, ...]) -> int | list[int]:
    """Return the position of the one layer that `key` names, or a list of positions for a slice or a list."""
    if isinstance(key, slice):
        if isinstance(key.start, str) or isinstance(key.stop, str):
            raise TypeError("A slice takes positions. To choose several layers by name, give a list of names.")
        return list(range(len(names))[key])
    if isinstance(key, list):
        return [_position(entry, names) for entry in key]
    return _position(key, names)


def _position(key: str | SupportsIndex, names: tuple[str, ...]) -> int:
    """Return the non-negative position of a layer, given its name or its position from either end."""
    if isinstance(key, str):
        if key not in names:
            raise KeyError(str(unknown_name(key, names)))
        return names.index(key)
    if isinstance(key, bool | np.bool_) or not hasattr(key, "__index__"):
        raise TypeError(f"Index by a name, a position, a slice or a list, and not by {key!r}. Or index .values.")
    position = operator.index(key)
    if not -len(names) <= position < len(names):
        raise IndexError(f"There is no layer {key} among {len(names)}.")
    return position % len(names)


def _as_numpy(values: Any, dtype: DTypeLike | None, copy: bool | None) -> np.ndarray:
    """Convert the values of a result to a NumPy array. They are a tensor if the result came from `for_torch`."""
    if is_tensor(values):
        values = to_numpy(values)
    return np.array(values, dtype=dtype, copy=copy)


@pytree("rows", "columns", "measure")
@dataclass(frozen=True, repr=False, eq=False)
class LayerMatrix(Arithmetic):
    """A score for each pair of layers.

    It prints as a table, and can be indexed by name or position, as in `result["block1", -1]`. `np.asarray` gives its
    `values`.

    `+`, `-`, `*` and `/` take a number, or another matrix with the same names, and match the layers by name. A sum
    or a positive multiple keeps its `measure`. Anything else gets a new one, such as "difference in cka".

    Attributes:
        values: The scores. They gain a leading axis under `vmap` or `scan`.
        rows: The name of the layer in each row.
        columns: The name of the layer in each column.
        measure: The name of the measure, such as "cka".
        measure_options: The measure's options that are numbers or text, with their defaults, such as {"k": 10}. It is
            None once the result has passed through `jit` or `jax.tree.map`.
    """

    values: Float[Array, "... rows columns"]
    rows: tuple[str, ...]
    columns: tuple[str, ...]
    measure: str
    measure_options: dict[str, Any] | None = field(default=None, kw_only=True)

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> np.ndarray:
        return _as_numpy(self.values, dtype, copy)

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of `values`."""
        return tuple(self.values.shape)

    @property
    def T(self) -> "LayerMatrix":
        """The matrix with its rows and columns exchanged. Leading axes stay."""
        return replace(self, values=self.values.swapaxes(-1, -2), rows=self.columns, columns=self.rows)

    def best_match(self) -> dict[str, str | None]:
        """Find the column that is most like each row: the one with the highest score, or the lowest distance.

        1 minus a similarity counts as a distance. For each column's best row, use `result.T.best_match()`.

        Returns:
            The column's name under the row's name, or None for a row whose scores are all NaN.

        Raises:
            ValueError: If the scores have leading axes, or are being traced.

        >>> x = np.random.default_rng(0).normal(size=(200, 8))
        >>> jaxsim.pairwise({"input": x}, {"square": x**2, "tanh": np.tanh(x)}).best_match()
        {'input': 'tanh'}
        """
        _require_plain(self.values, ndim=2)
        rows = zip(self.rows, np.asarray(self), strict=True)
        return {name: _best_name(scores, self.columns, self.measure) for name, scores in rows}

    def _names_by_axis(self) -> tuple[tuple[str, ...], ...]:
        return self.rows, self.columns

    def __contains__(self, name: object) -> bool:
        return name in self.rows

    def __getitem__(self, key: LayerKey | tuple[LayerKey, LayerKey]) -> Any:
        """Select scores, as `result[row, column]` or `result[row]`. Leading axes stay.

        Args:
            key: The rows, or the rows and the columns. Each is a name, a position, a slice of positions, or a list of
                names or positions.

        Returns:
            The score, for one row and one column; a `LayerSeries`, for one of either; and otherwise a `LayerMatrix`.

        Raises:
            KeyError: If no layer has a given name.
            IndexError: If a position is out of range, or a tuple does not have two entries.
            TypeError: If an index has another type, or a slice has a name as an end.
        """
        keys = key if isinstance(key, tuple) else (key, slice(None))
        if len(keys) != 2:
            raise IndexError(f"A LayerMatrix takes a row and a column, but got {len(keys)} indices.")
        row_key, column_key = keys

        # The columns are chosen by a `LayerSeries`, for which several rows are one more leading axis.
        rows = _positions(row_key, self.rows)
        if isinstance(rows, int):
            return self._series(self.values[..., rows, :], self.columns)[column_key]
        row_values = self.values[..., np.array(rows, int), :]
        row_names = tuple(self.rows[i] for i in rows)
        selection = self._series(row_values, self.columns)[column_key]
        if isinstance(selection, LayerSeries):
            return replace(self, values=selection.values, rows=row_names, columns=selection.names)
        return self._series(selection, row_names)

    def _series(self, values: Array, names: tuple[str, ...]) -> "LayerSeries":
        return LayerSeries(values, names, self.measure, measure_options=self.measure_options)

    def to_dict(self, prefix: str = "") -> dict[str, Float[Array, "..."]]:
        """Return the scores as a flat dict, for a logger. It works inside `jit`.

        Args:
            prefix: Text that goes before every key, such as "cka/".

        Returns:
            Each score under the key "row vs column", with the names of its two layers.
        """
        scores = {}
        for i, row in enumerate(self.rows):
            for j, column in enumerate(self.columns):
                scores[f"{prefix}{row} vs {column}"] = self.values[..., i, j]
        return scores

    def diagonal(self) -> "LayerSeries":
        """Return each row's score with its partner among the columns.

        Partners are matched by name if the rows and the columns have the same names, and otherwise by position.

        Returns:
            A score for each row, under the row's name.

        Raises:
            ValueError: If there are not as many rows as columns.

        Warns:
            JaxsimWarning: If partners are matched by position, and the layers came with their names sorted, so that
                their true order is unknown.
        """
        pairs = np.array(matched(self.rows, self.columns, "diagonal"))
        rows, columns = pairs.T
        return self._series(self.values[..., rows, columns], self.rows)

    @requires_extra("pandas")
    def to_pandas(self) -> "pd.DataFrame":
        """Convert the scores to a pandas table.

        Returns:
            A DataFrame with the same rows and columns. Leading axes become outer levels of its index.

        Raises:
            ModuleNotFoundError: If pandas is not installed.
        """
        import pandas as pd

        values = np.array(self).reshape(-1, len(self.columns))
        index = _pandas_index(self.values.shape[:-2], self.rows)
        return pd.DataFrame(values, index=index, columns=pd.Index(self.columns))

    def __repr__(self) -> str:
        if not is_plain(self.values, ndim=2):
            return f"LayerMatrix({self.values!r}, rows={self.rows}, columns={self.columns}, measure={self.measure!r})"
        cells = [[number(value) for value in row] for row in np.asarray(self)]
        return table(self.rows, self.columns, cells, corner=self.measure)


@pytree("names", "measure")
@dataclass(frozen=True, repr=False, eq=False)
class LayerSeries(Arithmetic):
    """A score for each layer.

    It prints as a table, and can be indexed by name or position, as in `result["block1"]`. `np.asarray` gives its
    `values`.

    `+`, `-`, `*` and `/` take a number, or another series with the same names, and match the layers by name. A sum
    or a positive multiple keeps its `measure`. Anything else gets a new one, such as "difference in cka".

    Attributes:
        values: The scores. They gain a leading axis under `vmap` or `scan`.
        names: The name of each layer.
        measure: The name of the measure, such as "cka".
        measure_options: The measure's options that are numbers or text, with their defaults, such as {"k": 10}. It is
            None once the result has passed through `jit` or `jax.tree.map`.
    """

    values: Float[Array, "... layers"]
    names: tuple[str, ...]
    measure: str
    measure_options: dict[str, Any] | None = field(default=None, kw_only=True)

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> np.ndarray:
        return _as_numpy(self.values, dtype, copy)

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of `values`."""
        return tuple(self.values.shape)

    def best_match(self) -> str | None:
        """Find the layer with the highest score, or the lowest distance.

        Returns:
            Its name, or None if all scores are NaN.

        Raises:
            ValueError: If the scores have leading axes, or are being traced.
        """
        _require_plain(self.values, ndim=1)
        return _best_name(np.asarray(self), self.names, self.measure)

    def _names_by_axis(self) -> tuple[tuple[str, ...], ...]:
        return (self.names,)

    def __contains__(self, name: object) -> bool:
        return name in self.names

    def __getitem__(self, key: LayerKey) -> Any:
        """Select scores. Leading axes stay.

        Args:
            key: A name, a position, a slice of positions, or a list of names or positions.

        Returns:
            The score, for a name or a position; and a `LayerSeries`, for a slice or a list.

        Raises:
            KeyError: If no layer has a given name.
            IndexError: If a position is out of range.
            TypeError: If `key` has another type, or a slice has a name as an end.
        """
        positions = _positions(key, self.names)
        if isinstance(positions, int):
            return self.values[..., positions]
        values = self.values[..., np.array(positions, int)]
        names = tuple(self.names[i] for i in positions)
        return replace(self, values=values, names=names)

    def to_dict(self, prefix: str = "") -> dict[str, Float[Array, "..."]]:
        """Return the scores as a dict, for a logger. It works inside `jit`.

        Args:
            prefix: Text that goes before every key, such as "cka/".

        Returns:
            Each score under its layer's name.
        """
        return {f"{prefix}{name}": self.values[..., i] for i, name in enumerate(self.names)}

    @requires_extra("pandas")
    def to_pandas(self) -> "pd.Series":
        """Convert the scores to a pandas series.

        Returns:
            A Series that is indexed by layer and named after the measure. Leading axes become outer levels of its
            index.

        Raises:
            ModuleNotFoundError: If pandas is not installed.
        """
        import pandas as pd

        values = np.array(self).ravel()
        index = _pandas_index(self.values.shape[:-1], self.names)
        return pd.Series(values, index=index, name=self.measure)

    def __repr__(self) -> str:
        if not is_plain(self.values, ndim=1):
            return f"LayerSeries({self.values!r}, names={self.names}, measure={self.measure!r})"
        cells = [[number(value)] for value in np.asarray(self)]
        return table(self.names, [self.measure], cells)


def per_layer_result(
    values: Float[Array, "layers ..."], names: tuple[str, ...], measure: str, is_set: bool, **options: Any
) -> Any:
    """Return what a function of one layer gives: a `LayerSeries` for a set of layers, or the only layer's values."""
    if is_set:
        return LayerSeries(values.transpose(*range(1, values.ndim), 0), names, measure, measure_options=options)
    return values[0]


def with_description(result: T, **description: Any) -> T:
    """Give a named tuple of numbers the attributes that say what they are, such as its `measure`."""
    vars(result).update(description)
    return result
