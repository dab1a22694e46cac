"""Ties and near ties among distances, in RSA and the neighbour measures."""

import jax
import numpy as np
import pytest
from data import close, hard_layers, ignore_ties, normal, related, shapes

import jaxsim
from benchmarks import reference
from jaxsim import JaxsimWarning


@pytest.mark.slow
def test_whole_numbers_that_are_nearly_parallel_keep_their_ties():
    x = 30 + np.random.default_rng(0).integers(0, 2, (40, 6), np.int8)
    close(jaxsim.rsa(x, x[:, ::-1], distance="cosine"), 1)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["distance_correlation", "mutual_knn"])
def test_nearly_equal_rows_in_one_entry_of_a_vmap(name):
    x = np.stack([hard_layers(100)["clustered"], normal(100, 8)])
    y = x + np.float32(1e-3) * normal(2, 100, 8, seed=1)
    close(jax.vmap(getattr(jaxsim, name))(x, y), list(map(getattr(reference, name), x, y)), 2e-6)


def test_ties_among_neighbours_draw_a_warning():
    x = hard_layers(200)["few-valued"]
    with pytest.warns(JaxsimWarning, match="In y, 100% of the samples .* mutual_knn depends on the order"):
        jaxsim.mutual_knn(normal(200, 8), x)
    with pytest.warns(JaxsimWarning, match="In z, 100% of the samples .* label entropy depends on the order"):
        jaxsim.label_order(x, np.arange(200) // 100)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["mutual_knn", "cknna"])
def test_memory_grows_in_proportion_to_k(name):
    x, y = related(300, (8, 8))
    close(getattr(jaxsim, name)(x, y, k=250), getattr(reference, name)(x, y, k=250), 2e-6)
    f = jax.jit(lambda a, b: jaxsim.pairwise([a], [b], measure=name, k=500, memory_limit=2**30))
    assert f.lower(*shapes(10_000, (768, 768))).compile().memory_analysis().temp_size_in_bytes < 2**30


@ignore_ties
def test_tied_neighbours_go_to_the_lower_index():
    x = np.repeat(normal(8, 32), 8, axis=0)
    y = normal(64, 32) + normal(64, 32, seed=1)
    close(jaxsim.mutual_knn(x, y, k=3), reference.mutual_knn(x, y, 3))
