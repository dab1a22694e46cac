import numpy as np
import pytest
from data import close, normal, related

from benchmarks import reference
from jaxsim import gram

X, Y = related(24, (6, 40))
K, L = X @ X.T, Y @ Y.T


def test_kernels():
    close(gram.linear(np.stack([X, 2 * X]) + 10), [reference.gram(X), 4 * reference.gram(X)], atol=1e-4)
    close(gram.center(K), reference.gram(X), atol=1e-5)
    close(gram.rbf(X, bandwidth=0.7), reference.rbf(X, 0.7))
    assert np.isnan(gram.rbf(X * 0)).all()


@pytest.mark.parametrize(
    "name", ["cka", "sqrt_cka", "fidelity", "nbs", pytest.param("bures_distance", marks=pytest.mark.optimised)]
)
def test_measures_broadcast(name):
    f = getattr(reference, name.replace("bures", "procrustes"))
    bad = np.where(np.eye(24), np.nan, K)
    values = getattr(gram, name)(np.stack([K, 4 * K, bad])[:, None], np.stack([L, L / 4]))
    close(values[:2], reference.matrix(f, [X, 2 * X], [Y, Y / 2]))
    assert np.isnan(values[2]).all()


def test_a_kernel_of_low_rank_against_itself():
    k = gram.linear(normal(256, 8))
    assert 1 - 2e-6 < gram.nbs(k, k) <= 1
    assert gram.bures_distance(k, k) == 0


def test_scale_and_constant_kernels():
    close(gram.nbs(K * 1e30, L * 1e-30), reference.nbs(X, Y), 2e-6)
    assert np.isnan(gram.nbs(np.full_like(K, 0.1), L))
    close(gram.cka(K.astype(float) + 1e9, L), reference.cka(X, Y))


@pytest.mark.parametrize("k, l", [(X, L), (K, L[:5, :5]), (np.stack([K] * 2), np.stack([L] * 3))])
def test_wrong_shapes(k, l):
    with pytest.raises(ValueError, match="shape"):
        gram.nbs(k, l)


@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_one_bad_entry_in_a_large_kernel(bad):
    k = np.eye(256, dtype=np.float32)
    k[0, 0] = bad
    assert np.isnan(gram.fidelity(k, np.eye(256)))
