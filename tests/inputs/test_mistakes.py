"""Mistakes in the order, the names or the form of the inputs: each is refused, or draws a warning with its cause."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from data import close, related

import jaxsim
from benchmarks import reference
from jaxsim import JaxsimWarning, streaming

X, Y = related(30, (5, 6))


def test_one_index_in_two_orders():
    x, y = pd.DataFrame(X), pd.DataFrame(Y)
    backwards = y.iloc[::-1]
    with pytest.raises(ValueError, match="x and y have the same index in different orders"):
        jaxsim.cka(x, backwards)
    with pytest.raises(ValueError, match="layer 'u' of a and layer '0' of b have"):
        streaming.init({"u": x}, [backwards])
    with pytest.raises(ValueError, match="z and labels have"):
        jaxsim.fisher_ratio(x, backwards[0] > 0)
    with pytest.raises(ValueError, match="x and mask have"):
        jaxsim.cka(x, y, mask=backwards[0] > 0)
    close(jaxsim.cka(x, y.set_index(y.index + 100)), reference.cka(X, Y))
    close(jaxsim.cka(x, y.set_index(pd.MultiIndex.from_product([range(5), range(6)]))), reference.cka(X, Y))


@pytest.mark.parametrize(
    "names",
    [
        ("epoch0.25", "epoch0.5", "epoch0.75"),
        ("p0.05", "p0.1", "p2", "p10"),
        ("layer1.2", "layer1.10", "layer1.11", "layer2.0"),
        ("h.2", "h.10"),
    ],
)
def test_numbers_in_sorted_names(names):
    result = jax.eval_shape(jaxsim.adjacent, dict.fromkeys(sorted(names), X))
    assert result.names == names[1:]


def test_numbers_that_can_be_read_both_ways_are_a_guess():
    with pytest.warns(JaxsimWarning, match="true order is unknown. Using: layer3.5, layer3.15"):
        jax.eval_shape(jaxsim.adjacent, dict.fromkeys(["layer3.15", "layer3.5"], X))


def test_many_batch_lengths_draw_a_warning_with_the_remedy():
    def pool(n):
        return jax.eval_shape(jaxsim.pool, jax.ShapeDtypeStruct((n, 1237), np.float32))

    for n in range(2, 51):
        pool(n)
    with pytest.warns(JaxsimWarning, match="50 different batch shapes.*mask=.*clear_caches"):
        pool(51)


def test_a_sparse_matrix_is_refused_with_the_remedy():
    with pytest.raises(TypeError, match=r"layer '0' of a is a sparse matrix. Pass its toarray\(\)"):
        jaxsim.pairwise([scipy.sparse.csr_array(X)])


def test_lengths_or_indices_in_place_of_a_mask():
    for lengths in (np.arange(30) % 7, jnp.arange(30) % 7):
        with pytest.raises(ValueError, match="lengths or indices"):
            jaxsim.cka(X, Y, mask=lengths)
    jaxsim.cka(X, Y, mask=np.uint8(255 * (np.arange(30) % 7 > 0)))
    segment_ids = np.arange(30).reshape(5, 6) % 3
    jaxsim.cka(X.reshape(5, 6, -1), Y.reshape(5, 6, -1), mask=segment_ids, reduce="tokens")


def test_paired_layers_whose_names_partly_agree():
    with pytest.warns(JaxsimWarning, match="'h.2' is in both sets, but at different positions"):
        jaxsim.paired({"h.0": X, "h.2": Y}, {"h.2": Y, "h.4": X})
    jaxsim.paired({"h.0": X, "h.1": Y}, {"h.0": Y, "h.4": X})
