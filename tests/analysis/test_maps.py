"""`unit_matching` and `fit_map`: how the units of one layer map to those of another."""

import jax
import numpy as np
import pandas as pd
import pytest
from data import close, normal, related, rotation
from scipy.linalg import orthogonal_procrustes
from scipy.optimize import linear_sum_assignment

import jaxsim
from benchmarks import reference
from jaxsim import JaxsimWarning, fit_map, io, unit_matching
from jaxsim._linalg.assignment import is_assigned

X, Y = related(60, (6, 6))


def test_the_value_of_scipy():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(60, 8)) * 0.7 ** np.arange(8)
    y = np.tanh(x @ rng.normal(size=(8, 6))) + 0.1 * rng.normal(size=(60, 6))
    close(unit_matching(x, y), 0.48946229)


def test_units_may_be_reordered_scaled_or_dead():
    close(unit_matching(X, X[:, ::-1] * np.float32(10.0 ** np.arange(-3, 3))[None]), 1)
    close(unit_matching(X, np.where(np.arange(6)[None] < 2, np.float32(0.1), X)), 4 / 6)


@pytest.mark.parametrize("shape", [(30, 30), (40, 7)])
def test_the_assignment_is_the_cheapest_also_with_ties_and_low_rank(shape):
    costs = [normal(*shape, seed=seed) for seed in range(5)]
    costs += [np.round(cost) for cost in costs] + [cost[:, :1] * cost[:1] for cost in costs] + [0 * costs[0]]
    for cost, chosen in zip(costs, np.asarray(jax.jit(jax.vmap(is_assigned))(np.stack(costs))), strict=True):
        assert chosen.sum() == min(shape) and chosen.sum(axis=0).max() == chosen.sum(axis=1).max() == 1
        close(cost[chosen].sum(dtype=float), cost[linear_sum_assignment(cost)].sum(dtype=float), 1e-5)


def test_an_orthogonal_map_has_the_means_and_the_best_scale():
    x, y, mask = 50 * X + 9, Y - 3, np.arange(60) < 50
    q, nuclear_norm = orthogonal_procrustes(reference.center(x[mask]), reference.center(y[mask]))
    scale = nuclear_norm / np.sum(reference.center(x[mask]) ** 2)
    expected = (x[50:] - x[mask].mean(axis=0)) @ q * scale + y[mask].mean(axis=0)
    predict = jax.jit(lambda x, y: fit_map(x, y, mask=mask))(x, y)
    close(predict(x[50:]), expected, 2e-5)
    close(jax.jit(lambda predict, row: predict(row))(predict, x[50]), expected[0], 2e-5)
    assert np.isnan(fit_map(x * 0, y, mask=mask).matrix).all()


@pytest.mark.slow
def test_a_map_takes_arrays_of_the_layout_that_it_was_fitted_to():
    wider = 2 * X @ rotation(9)[:6] + 1
    images, targets = (z.reshape(15, 2, 2, -1).transpose(0, 3, 1, 2) for z in (X, wider))
    close(fit_map(images, targets, reduce="tokens", feature_axis=1)(images[:3]), targets[:3], 2e-5)
    close(fit_map(X.reshape(60, 2, 3), wider)(X[:3].reshape(3, 2, 3)), wider[:3], 2e-5)
    with pytest.raises(ValueError, match=r"x has shape \(60, 9\), but the map takes 6 features"):
        fit_map(X, wider)(wider)


def test_a_vector_is_predicted_as_a_vector_and_a_map_can_be_saved(tmp_path):
    io.save_result(tmp_path / "map.json", fit_map(X, X[:, 0] + 2, kind="ridge", ridge=1e-9))
    close(io.load_result(tmp_path / "map.json")(X[:5]), X[:5, 0] + 2, 2e-5)
    with pytest.warns(JaxsimWarning, match="source lies so far from 0"):
        fit_map(np.float64(X) + 1e6, X[:, 0], kind="ridge", ridge=1e-9)


def test_what_fit_map_refuses():
    with pytest.raises(ValueError, match="kind must be one of"):
        fit_map(X, Y, kind="linear")
    with pytest.raises(ValueError, match="ridge and groups belong to kind='ridge'"):
        fit_map(X, Y, ridge=0.1)
    with pytest.raises(NotImplementedError, match="fit_map has no gradient"):
        jax.grad(lambda x: fit_map(x, Y).matrix.sum())(X)


def test_columns_in_another_order_draw_a_warning(tmp_path):
    table = pd.DataFrame(X, columns=[*"abcde", 5])
    fitted = fit_map(table, Y)
    io.save_result(tmp_path / "map.json", fitted)
    for predict in (fitted, io.load_result(tmp_path / "map.json")):
        close(predict(table), predict(X))
        with pytest.warns(JaxsimWarning, match="the source's columns in another order"):
            predict(table.iloc[:, ::-1])


@pytest.mark.parametrize("n, widths", [(64, (32, 32)), (64, (5, 9)), (6, (12, 10))])
def test_align(n, widths):
    x, y = related(n, widths)
    q = np.asarray(jaxsim.align(x, y))
    assert q.shape == widths[::-1]
    close(np.linalg.svd(q, compute_uv=False), 1, atol=4e-6)
    close(np.trace(reference.center(x).T @ reference.center(y) @ q), reference.fidelity(x, y))
    assert np.isnan(jaxsim.align(x * 0, y)).all()
