"""Values that were published, that other libraries give, or that follow from a definition."""

import itertools

import numpy as np
import pytest
from data import close, normal, related

import jaxsim
from benchmarks import reference


@pytest.mark.slow
def test_published_values():
    random = np.random.RandomState(1337)
    x = random.randn(100, 10)
    y = random.randn(100, 10) + x
    values = dict(cka=0.55761, debiased_cka=0.51346, nbs=0.73626, sqrt_cka=0.55891, shape_distance=0.74328)
    for name, value in values.items():
        close(getattr(jaxsim, name)(x, y), value, atol=1e-5)
    close(jaxsim.rbf_cka(x, y, bandwidth=0.5), 0.65483, atol=1e-5)
    close(jaxsim.procrustes_distance(x, y), 30.0833, atol=1e-4)


@pytest.mark.slow
def test_the_values_of_other_libraries():
    """sim_metric's CCA, ReSi's linear regression and platonic-rep's mutual k-NN."""
    rng = np.random.default_rng(0)
    x = rng.normal(size=(60, 8)) * 0.7 ** np.arange(8)
    y = np.tanh(x @ rng.normal(size=(8, 6))) + 0.1 * rng.normal(size=(60, 6))
    close([jaxsim.cca(x, y), jaxsim.cca(x, y, power=2)], [0.79761000, 0.68263811])
    close([jaxsim.linear_r2(x, y), jaxsim.linear_r2(y, x)], [0.91099523, 0.78079514])
    close(jaxsim.mutual_knn(x, y), 0.62)
    close(jaxsim.cca(x, y, power=0.5), reference.cca(x, y, 0.5))


def test_unbiased_hsic_is_the_u_statistic():
    x, y = (normal(8, 3, seed=seed).astype(float) * np.arange(1, 9)[:, None] for seed in (2, 3))
    hsic = reference.hsic_by_quadruples
    close(jaxsim.debiased_cka(x, y), hsic(x, y) / np.sqrt(hsic(x, x) * hsic(y, y)))


def test_chance_is_the_mean_over_all_permutations():
    x, y = related(6, (3, 4))
    mean = np.mean([reference.cka(x, y[list(order)]) for order in itertools.permutations(range(6))])
    close(jaxsim.cka_chance(x, y), mean)


@pytest.mark.slow
@pytest.mark.parametrize(
    "n, d, values",
    [
        (64, 768, (0.92, 0, 0.978)),
        (256, 256, (0.498, 0, 0.751)),
        (256, 32, (0.109, 0, 0.298)),
        (64, 4096, (0.985, 0, 0.996)),
    ],
)
def test_unrelated_data(n, d, values):
    x, y = normal(2, n, d)
    close([jaxsim.cka(x, y), jaxsim.nbs(x, y)], values[::2], atol=0.01)
    close(jaxsim.debiased_cka(x, y), 0, atol=4 / n)
