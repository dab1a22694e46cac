"""Seeded inputs for the tests."""

import jax
import numpy as np
import pytest


def normal(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape).astype(np.float32)


def related(n, widths, seed=0, dtype=np.float32):
    """Layers that share a few factors."""
    rng = np.random.default_rng(seed)
    shared = rng.normal(size=(n, 4))
    return [(shared @ rng.normal(size=(4, d)) + rng.normal(size=(n, d))).astype(dtype) for d in widths]


def rotation(d, seed=0):
    return np.linalg.qr(np.random.default_rng(seed).normal(size=(d, d)))[0]


def relative(actual, expected):
    return np.linalg.norm(np.asarray(actual, np.float64) - expected) / np.linalg.norm(expected)


def close(actual, expected, atol=5e-7, rtol=5e-7, nan=False):
    """By default a few roundings of float32. A test that needs more stays within ten times its measured error."""
    assert np.shape(actual) == np.shape(expected) or np.ndim(expected) == 0
    np.testing.assert_allclose(np.asarray(actual, np.float64), expected, atol=atol, rtol=rtol, equal_nan=nan)


def shapes(n, widths):
    return [jax.ShapeDtypeStruct((n, d), np.float32) for d in widths]


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)
