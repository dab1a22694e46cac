"""The identities and bounds of Harvey, Larsen and Williams 2023, by their equation numbers."""

import numpy as np
import pytest
from data import close, ignore_huge_rows, normal, related, rotation
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.stats import kendalltau

import jaxsim
from benchmarks import reference
from benchmarks.activations import synthetic
from jaxsim import gram

quick = settings(max_examples=40, deadline=None, derandomize=True, database=None)
SLACK = 1e-5


@st.composite
def layers(draw, most=8):
    rng, rank = np.random.default_rng(draw(st.integers(0, 2**30))), draw(st.integers(1, most))
    spectrum = np.arange(1.0, rank + 1) ** -draw(st.floats(0, 2))
    x = (rng.normal(size=(12, rank)) * spectrum) @ rotation(8, rng.integers(99))[:rank]
    return (x * draw(st.floats(0.1, 10))).astype(np.float32)


def assert_bounds(e, slack=SLACK):
    chain = np.array([e.lower, e.tight_lower, e.nbs, e.tight_upper, e.upper])
    assert np.all(np.diff(chain, axis=0) >= -slack) and chain.max() <= 1
    assert np.all(e.sqrt_cka <= e.nbs + slack)  # eq. 27
    assert np.all((1 - e.sqrt_cka) ** 2 <= 1 - e.nbs**2 + slack)  # eq. 28


@quick
@given(layers(), layers())
def test_equations_21_and_22(x, y):
    k, l = reference.gram(x), reference.gram(y)
    close(jaxsim.cka(x, y), 1 - np.sum((k / np.linalg.norm(k) - l / np.linalg.norm(l)) ** 2) / 2)
    close(jaxsim.nbs(x, y), 1 - gram.bures_distance(k / np.trace(k), l / np.trace(l)) ** 2 / 2, 3e-6)


@quick
@given(layers(), layers())
def test_equations_24_27_and_28(x, y):
    found = jaxsim.envelope(x, y)
    assert_bounds(found)
    assert found.rank_x == np.linalg.matrix_rank(x, tol=1e-5 * np.linalg.norm(x))
    close(found[:3], [f(x, y) for f in (reference.cka, reference.nbs, reference.sqrt_cka)], 2e-6)


@quick
@given(layers(1), layers(1), layers())
def test_equality_at_rank_one(x, y, z):
    both, one = jaxsim.envelope(x, y), jaxsim.envelope(x, z)
    close(np.square([both.lower, both.upper]), both.nbs**2)
    close(np.square([one.tight_lower, one.tight_upper]), one.nbs**2)


@quick
@given(st.lists(st.floats(0.01, 10), min_size=12, max_size=12))
def test_equality_for_commuting_kernels(values):
    k, l = ((rotation(6) * part) @ rotation(6).T for part in np.reshape(values, (2, 6)))
    found = gram.envelope(k, l, center=False)
    close(found.sqrt_cka, found.nbs, 2e-6)


@quick
@given(layers(), layers())
def test_theorem_1(x, y):
    residual = np.linalg.norm(reference.center(x) - reference.center(y) @ np.asarray(jaxsim.align(x, y)))
    size = np.linalg.norm(x) + np.linalg.norm(y)
    close(jaxsim.procrustes_distance(x, y), residual, 3e-6 * size)
    close(gram.bures_distance(reference.gram(x), reference.gram(y)), residual, 3e-6 * size)
    close(np.cos(jaxsim.shape_distance(x, y)), jaxsim.nbs(x, y))


@quick
@given(layers(), layers(), layers())
def test_triangle_inequality(x, y, z):
    for distance in (jaxsim.shape_distance, jaxsim.procrustes_distance):
        assert distance(x, z) <= (distance(x, y) + distance(y, z)) * (1 + SLACK)


def test_cka_and_nbs_can_order_pairs_differently():
    k = np.diag([1.0] + [0.1] * 9)
    same_top, same_rest = np.diag([1.0] + [0.0] * 9), np.diag([0.1] * 10)
    top, rest = (gram.envelope(k, l, center=False) for l in (same_top, same_rest))
    assert top.cka > rest.cka + 0.3 and top.nbs < rest.nbs - 0.1


@pytest.mark.slow
def test_the_first_cloud_of_figure_2():
    rng = np.random.default_rng(0)
    roots = [g @ g.mT for g in (rng.normal(size=(3000, 10, df)) for df in (1, 5))]
    found = gram.envelope(*(root @ root for root in roots), center=False)
    assert_bounds(found, 1e-4)
    assert np.all(found.rank_x == 1) and np.all(found.rank_y <= 5)
    close([np.median(found.cka), np.median(found.nbs)], [0.12, 0.28], atol=0.015)
    close(np.median(found.nbs / found.cka), 2.4, atol=0.15)


@pytest.mark.slow
@ignore_huge_rows
def test_bounds_on_a_hard_spectrum_and_under_a_large_offset():
    a = [*synthetic(300, [128] * 3), normal(300, 128) + 1e6, normal(300, 2) @ normal(2, 128) + 100]
    found = jaxsim.discrepancy(a).envelope
    assert_bounds(found, 1e-4)
    assert found.rank_x[:, 0].tolist() == found.rank_y[0].tolist() == [128, 128, 128, 128, 2]


def test_orderings_use_distinct_defined_pairs():
    a = [x * np.arange(1, 9.0) ** -(i % 3) for i, x in enumerate(related(30, [8] * 6))]
    result = jaxsim.discrepancy([*a, np.ones((30, 8))])
    cka, nbs = (reference.matrix(f, a, a)[np.triu_indices(6, 1)] for f in (reference.cka, reference.nbs))
    tau = kendalltau(cka, nbs).statistic
    assert tau < 1 and np.isnan(result.envelope.upper[6]).all()
    close([result.kendall_tau, result.discordant_fraction], [tau, (1 - tau) / 2])


@pytest.mark.slow
def test_a_set_given_twice_is_two_sets_as_under_jit():
    a = related(30, (3, 3, 3))
    assert not jaxsim.discrepancy(a, a).within and jaxsim.discrepancy(a).within
