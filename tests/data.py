"""Seeded inputs for the tests."""

import subprocess
import sys
from contextlib import contextmanager

import jax
import numpy as np
import pytest

ignore_huge_rows = pytest.mark.filterwarnings("ignore:In .*, rows that are over:jaxsim.JaxsimWarning")
ignore_ties = pytest.mark.filterwarnings("ignore:.* depends on the order of the rows:jaxsim.JaxsimWarning")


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


def import_nnx():
    return pytest.importorskip("flax.nnx", exc_type=ImportError, reason="the newest Flax can lag behind the newest JAX")


@contextmanager
def compilations():
    """A list that gains an entry for each program that JAX compiles, or reads from its cache on disk."""
    events = []

    def listen(event, *_, **__):
        if event.endswith("backend_compile_duration"):
            events.append(event)

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        yield events
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)


@contextmanager
def running_ranks(script, folder, ranks):
    """Run `script folder rank` for each rank beside the block, and then wait for all to succeed."""
    processes = [subprocess.Popen([sys.executable, script, folder, str(rank)]) for rank in range(ranks)]
    try:
        yield
        assert [process.wait() for process in processes] == [0] * ranks
    finally:
        for process in processes:
            process.kill()


def hard_layers(n, seed=0):
    """Layers on which rounding decides cuts and orders, all of them related to one set of labels."""
    rng = np.random.default_rng(seed)
    labels = np.arange(n) % 8
    one_hot = np.eye(8)[labels]
    logits = 14 * one_hot + 3 * rng.normal(size=(n, 8))
    layers = {
        "one-hot": one_hot,
        "few-valued": rng.normal(size=(3, 8))[(labels + (rng.random(n) < 0.3)) % 3],
        "softmax": np.exp(logits) / np.exp(logits).sum(axis=1, keepdims=True),
        "clustered": rng.normal(size=(4, 8))[labels % 4] + 1e-3 * (logits / 5 + rng.normal(size=(n, 8))),
    }
    return {name: np.float32(x) for name, x in layers.items()}
