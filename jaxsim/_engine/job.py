"""What a call asks for, and the shapes of that work."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from functools import lru_cache

import jax
import numpy as np
from jaxtyping import Array

from jaxsim._devices import Devices
from jaxsim._inputs.arrays import compute_dtype
from jaxsim._inputs.rows import Rows

Pairs = tuple[tuple[int, int], ...]


@dataclass(frozen=True)
class Task:
    """The static part of a call."""

    pairs: Pairs | None = None
    """Indices into the first set and the last. None asks for the whole matrix."""
    memory_limit: int | None = None
    axis_name: Hashable | None = None
    undefined: float | None = None
    """What an undefined score becomes, with a zero gradient, instead of NaN."""
    single: bool = False
    """The job is one pair, and its score is wanted as a scalar. Distances then resolve down to 1e-5."""
    route: str | None = None
    """Overrides the planner, to test and time each route."""


@dataclass(frozen=True)
class Job:
    """The shapes of the work. With one set of widths, the set meets itself."""

    samples: int
    """Rows on this device."""
    widths: tuple[tuple[int, ...], ...]
    pairs: int
    itemsize: int
    memory_limit: int | None = None
    derivative: bool = False
    accelerator: bool = False
    devices: int = 1
    shards: int = 1
    repeats: int = 1
    """How often each pair is compared once the layers are prepared."""

    @staticmethod
    def of(rows: Rows, devices: Devices, pairs: int, memory_limit: int | None) -> "Job":
        return Job(
            samples=rows.sides[0][0].shape[1],
            widths=tuple(map(widths_of, rows.sides)),
            pairs=pairs,
            itemsize=compute_dtype(*jax.tree.leaves(rows.sides)).itemsize,
            memory_limit=memory_limit,
            accelerator=jax.default_backend() != "cpu",
            devices=devices.size,
            shards=devices.shards,
        )

    @property
    def layers(self) -> int:
        return sum(map(len, self.widths))

    @property
    def widest(self) -> int:
        return max(map(max, self.widths))

    @property
    def entries(self) -> int:
        return self.samples * sum(map(sum, self.widths))

    def is_wide(self, width: int) -> bool:
        """Whether a layer is better replaced by its n x n factor."""
        # An accelerator's products are cheap beside its factorisations, but a derivative needs the factor.
        return self.shards == 1 and width >= self.samples * (2 if self.accelerator and not self.derivative else 1)


def widths_of(parts: Sequence[Array]) -> tuple[int, ...]:
    return tuple(part.shape[2] for part in parts for _ in range(len(part)))


def sizes_of(rows: Rows) -> tuple[int, ...]:
    return tuple(sum(len(part) for part in side) for side in rows.sides)


@lru_cache
def all_pairs(sizes: tuple[int, ...]) -> np.ndarray:
    """Every pair of two sets, or the upper triangle of a set against itself."""
    indices = np.triu_indices(sizes[0]) if len(sizes) == 1 else np.indices(sizes).reshape(2, -1)
    return np.stack(list(indices), axis=1).astype(np.int32)


def as_matrix(values: Array, sizes: tuple[int, ...]) -> Array:
    """Values for `all_pairs`, on the last axis, as a matrix."""
    if len(sizes) == 2:
        return values.reshape(*values.shape[:-1], *sizes)
    (i, j), place = all_pairs(sizes).T, np.zeros(sizes * 2, int)
    place[i, j] = place[j, i] = np.arange(len(i))
    return values[..., place]
