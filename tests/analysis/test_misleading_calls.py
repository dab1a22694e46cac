"""Calls of the statistics and of `gram` whose plain result would mislead: each is put right, or draws a warning."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from data import close, related, slow
from scipy.spatial.distance import pdist, squareform

import jaxsim
from benchmarks import reference
from jaxsim import JaxsimWarning, gram, stats

KEY = jax.random.key(0)
X, Y = related(30, (5, 6))


@pytest.mark.parametrize("n, options", [(5, {}), slow(22, {"measure": "mutual_knn"})])
def test_halves_that_always_score_1_give_no_standard_error(n, options):
    with pytest.warns(JaxsimWarning, match=f"{n} samples are too few"):
        assert np.isnan(stats.pairwise_standard_error([X[:n]], [Y[:n]], key=KEY, **options)).all()


def test_a_wrapped_distance_is_tested_as_a_distance():
    test = partial(stats.permutation_test, X, Y, key=KEY, permutations=49)
    close(test(measure=partial(jaxsim.shape_distance, method="svd")).p_value, 0.02)
    with pytest.warns(JaxsimWarning, match="If it is a distance, test its negative"):
        stats.permutation_test(X, X + 0.1, key=KEY, measure=lambda x, y: jnp.mean((x - y) ** 2))


def test_the_second_derivative_of_the_roots_of_kernels():
    k, l = (np.float32(reference.gram(z)) for z in (X, Y))
    with pytest.raises(NotImplementedError, match="sqrt_cka has first derivatives only"):
        jax.eval_shape(jax.grad(jax.grad(lambda t: gram.sqrt_cka(k + t * l, l))), 0.1)
    with pytest.warns(JaxsimWarning, match="envelope's sqrt_cka has first derivatives only"):
        jax.eval_shape(jax.grad(jax.grad(lambda t: gram.envelope(k + t * l, l).nbs)), 0.1)


@pytest.mark.parametrize("compare", ["spearman", "pearson", "cosine"])
def test_distance_matrices(compare):
    k, l = (squareform(pdist(z)) for z in (X, Y))
    with pytest.warns(JaxsimWarning, match="x is a symmetric 30 x 30 matrix.*jaxsim.gram.rsa"):
        jax.eval_shape(lambda: jaxsim.rsa(k, l))
    expected = reference.rsa(X, Y, "euclidean", compare)
    found = gram.rsa(np.stack([k, -k, k * np.nan]), l, compare=compare)
    close(found, [expected, -expected, np.nan], nan=True)
