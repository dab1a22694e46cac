"""Measures of the engine's own kinds, with traits that no built-in one has. It may take no shortcut that they lack."""

from dataclasses import dataclass

import jax.numpy as jnp
import numpy as np
import pytest
from data import close, related

import jaxsim
from benchmarks import reference
from jaxsim import streaming
from jaxsim._linalg.basics import safe_divide, safe_sqrt
from jaxsim._measures.base import MomentMeasure, Prepared, SampleMeasure
from jaxsim._measures.registry import MEASURES

LAYERS = related(20, (5, 30, 4, 5))


@dataclass(frozen=True)
class BestUnit(MomentMeasure):
    """The mean over the units of x of the best correlation with a unit of y. It sees rotation and padding."""

    name = title = "best_unit"
    invariances = {"translation", "scale"}
    symmetric = False
    maps = (0, 1)

    def prepare(self, layer, facts):
        return Prepared(jnp.diag(safe_divide(1, safe_sqrt(jnp.diagonal(layer.covariance())))))

    def compare(self, cross, pairs, solver):
        return cross.max(axis=2).mean(axis=1)

    def finish(self, sums):
        return sums.core, sums.x.trace * sums.y.trace > 0

    @staticmethod
    def reference(x, y):
        return np.corrcoef(x.T, y.T)[: x.shape[1], x.shape[1] :].max(axis=1).mean()


@dataclass(frozen=True)
class MeanSquare(MomentMeasure):
    """The mean squared cross-covariance. It ignores rotation, but an n x n factor would drop columns that it counts."""

    name = title = "mean_square"
    invariances = {"translation", "rotation"}

    def compare(self, cross, pairs, solver):
        return jnp.mean(cross**2, axis=(1, 2)) * (pairs.x.scale * pairs.y.scale / pairs.samples) ** 2

    def finish(self, sums):
        return sums.core, sums.core > 0

    @staticmethod
    def reference(x, y):
        return np.mean((reference.center(x).T @ reference.center(y) / len(x)) ** 2)


@dataclass(frozen=True)
class Louder(SampleMeasure):
    """The share of the samples whose raw mean is higher in x than in y. Its descriptions must not be padded."""

    name = title = "louder"
    invariances = set()
    symmetric = False

    def describe(self, x, row_mask):
        return x

    def match(self, x, y, row_mask):
        return jnp.sum(x.mean(axis=1) > y.mean(axis=1))

    def memory(self, rows, samples, width):
        return rows * width, rows * width

    def finish(self, sums):
        return sums.core / sums.samples, sums.core >= 0

    @staticmethod
    def reference(x, y):
        return np.mean(x.mean(axis=1) > y.mean(axis=1))


@pytest.mark.slow
@pytest.mark.parametrize("hardware", ["cpu", "gpu"])
@pytest.mark.parametrize("kind", [BestUnit, MeanSquare, Louder])
def test_a_set_against_itself(kind, hardware, plan, monkeypatch):
    plan(hardware)
    monkeypatch.setitem(MEASURES, kind.name, kind)
    expected = reference.matrix(kind.reference, LAYERS, LAYERS)
    close(jaxsim.pairwise(LAYERS, measure=kind.name), expected, 3e-6, 3e-6)
    if issubclass(kind, MomentMeasure):
        close(streaming.compute(streaming.accumulate([dict(a=LAYERS)]), measure=kind.name), expected)


def test_a_stream_refuses_a_measure_of_moments_that_are_not_centred(monkeypatch):
    class Uncentred(MeanSquare):
        invariances = {"rotation"}

    monkeypatch.setitem(MEASURES, Uncentred.name, Uncentred)
    with pytest.raises(ValueError, match="mean_square needs all samples at once"):
        streaming.compute(streaming.init(LAYERS), measure=Uncentred.name)
