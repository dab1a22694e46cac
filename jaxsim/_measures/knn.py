"""Scores of how far two layers agree on each sample's nearest neighbours."""

from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from jaxsim._engine import score_pair
from jaxsim._inputs.labels import is_integer
from jaxsim._inputs.rows import Reduce
from jaxsim._linalg.centring import Counted
from jaxsim._linalg.neighbours import Directions, nearest, search_blocks
from jaxsim._measures.base import SampleMeasure, option
from jaxsim._measures.registry import register


@dataclass(frozen=True)
class MutualKNN(SampleMeasure):
    """The core counts the shared neighbours. A layer shares all n·k with itself, so the score is their cosine."""

    k: int = option(10, "the number of neighbours")

    name = "mutual_knn"
    title = "mutual k-NN"
    invariances = {"rotation", "padding", "scale", "row scale"}
    diagonal = 1
    derivatives = 0
    also_undefined = "its rows all point the same way"

    def __post_init__(self) -> None:
        if not (is_integer(self.k) and self.k > 0):
            raise ValueError(f"k must be a positive integer, but is {self.k!r}.")

    @property
    def min_rows(self) -> int:
        return self.k + 1

    def describe(self, x: Float[Array, "n d"], counted: Counted) -> Int[Array, "n k"]:
        """The neighbours among all devices' rows; −1 for a row that does not count, or an undefined layer."""
        devices = counted.devices
        everyone = Counted.of(devices.gather(counted.mask), len(x) * devices.shards)
        directions = Directions.of(devices.gather(x), everyone)
        found = nearest(directions, everyone, min(self.k, everyone.samples), counted.numbers)
        return jnp.where(directions.usable & counted.mask[:, None], found, -1)

    def match(self, x: Int[Array, "n k"], y: Int[Array, "n k"], counted: Counted) -> Float[Array, ""]:
        return jnp.sum((x[:, :, None] == y[:, None, :]).any(axis=2) & (x >= 0))

    def memory(self, rows: int, samples: int) -> tuple[int, int]:
        return rows * self.k, 3 * search_blocks(rows, samples).size * samples + rows * self.k**2


@register(MutualKNN)
def mutual_knn(
    x: Any, y: Any, *, k: int = 10, mask: Any = None, reduce: Reduce = "flatten", feature_axis: int = -1
) -> Float[Array, ""]:
    """The mean share of a sample's k nearest others, by cosine, that the two sides have in common; from 0 to 1.

    The rows are not centred, and ties go to the lower index. Unchanged by rotation and by scaling any row, but
    not by translation. Unrelated data scores k / (n − 1). NaN where `cka` is, for k ≥ n, and if all rows of a side
    point the same way. It has no gradient. Costs n²d, and needs no n x n array.

    >>> x = np.random.default_rng(0).normal(size=(200, 8))
    >>> round(float(mutual_knn(x, x[:, :6])), 2)
    0.53
    """
    return score_pair(MutualKNN(k), x, y, mask, reduce, feature_axis)
