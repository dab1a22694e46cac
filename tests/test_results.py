"""Labelled results: indexing, and their form for loggers."""

import jax
import numpy as np
import pytest

from jaxsim import LayerMatrix, LayerSeries

VALUES = np.float32(np.arange(6).reshape(2, 3))
MATRIX = LayerMatrix(VALUES, ("embed", "block/1"), ("1", "0", "head"), "cka")


def test_names_and_positions():
    assert MATRIX.shape == (2, 3) and MATRIX["embed"].shape == (3,)
    assert MATRIX["block/1", "0"] == MATRIX[1, 1] == MATRIX[-1]["0"] == MATRIX[1][np.int64(1)] == 4
    assert "embed" in MATRIX and "head" in MATRIX["embed"] and "head" not in MATRIX
    assert MATRIX["embed", 0] == 0 and list(MATRIX["block/1"]) == [3, 4, 5]


def test_slices_and_lists_keep_their_names():
    column = MATRIX[:, "head"]
    assert isinstance(column, LayerSeries) and column.names == MATRIX.rows and column.values.tolist() == [2, 5]
    part = MATRIX[::-1, ["head", 0]]
    assert (part.rows, part.columns, part.measure) == (("block/1", "embed"), ("head", "1"), "cka")
    assert part.values.tolist() == [[5, 3], [2, 0]]


def test_leading_axes_stay_and_jit_is_no_obstacle():
    stacked = jax.vmap(lambda scale: jax.tree.map(lambda x: scale * x, MATRIX))(np.float32([1, 10]))
    assert stacked["block/1", "head"].tolist() == [5, 50] and stacked[:, 1:].shape == (2, 2, 2)
    logged = jax.jit(lambda result: result.to_dict("cka/") | result["embed"].to_dict())(stacked)
    assert len(logged) == 9 and logged["cka/block/1 vs head"].tolist() == [5, 50] and logged["head"].tolist() == [2, 20]


@pytest.mark.parametrize(
    "key, error, message",
    [
        ("embde", KeyError, "nearest names are: 'embed'"),
        (2, IndexError, "no layer 2 among 2"),
        ((0, 0, 0), IndexError, "a row and a column"),
        (np.s_["embed":], TypeError, "list of names"),
        ([True, False], TypeError, "not by True"),
    ],
)
def test_errors(key, error, message):
    with pytest.raises(error, match=message):
        MATRIX[key]


def test_arithmetic_matches_layers_by_name():
    shuffled = MATRIX[::-1, ["head", "1", "0"]]
    for result, values, measure in [
        (3 * MATRIX - shuffled, 2 * VALUES, "difference in cka"),
        (sum([MATRIX, shuffled]) / 2, VALUES, "cka"),
        (np.float32(2) * MATRIX, 2 * VALUES, "cka"),
        (1 - MATRIX, 1 - VALUES, "1 - cka"),
        (-MATRIX * shuffled, -(VALUES**2), "(-1 * cka) * cka"),
        (6 / (MATRIX + 1), 6 / (VALUES + 1), "6 / (cka + 1)"),
        (jax.jit(lambda a, b, scale: scale * (a - b))(MATRIX, 2 * shuffled, 3), -3 * VALUES, "difference in cka"),
    ]:
        assert (result.rows, result.columns, result.measure) == (MATRIX.rows, MATRIX.columns, measure)
        np.testing.assert_allclose(result, values, rtol=1e-6)
    series = MATRIX["block/1"] - shuffled["embed"]
    assert series.names == MATRIX.columns and series.values.tolist() == [3, 3, 3]


def test_arithmetic_with_arrays_gives_arrays_and_other_names_are_refused():
    for plain in (MATRIX - VALUES, VALUES - MATRIX, np.isnan(MATRIX), VALUES != MATRIX, np.subtract(MATRIX, MATRIX)):
        assert type(plain) is np.ndarray and not plain.any()
    with pytest.raises(ValueError, match="same layers.*'head'"):
        MATRIX - MATRIX[:, :2]
    with pytest.raises(TypeError, match="LayerMatrix cannot be combined with a LayerSeries"):
        MATRIX - MATRIX[0]


def test_the_transpose_and_the_best_matches():
    assert MATRIX.T["head", "block/1"] == 5 and MATRIX.T.rows == MATRIX.columns
    values = np.array([[0.2, np.nan, 0.7], [np.nan] * 3])
    scores, distances = (LayerMatrix(values, MATRIX.rows, MATRIX.columns, name) for name in ("nbs", "shape_distance"))
    assert scores.best_match() == {"embed": "head", "block/1": None}
    assert distances.best_match() == {"embed": "1", "block/1": None}
    for row in (scores["embed"], distances["embed"]):
        assert {x.best_match() for x in (-row, 1 - row, row - 1, 1 + row, 1 / row, row * row)} == {row.best_match()}
    with pytest.raises(ValueError, match="Pick one step"):
        jax.tree.map(lambda x: x[None], scores).best_match()
