"""What a call asks for, and the shapes of that work. Both are static."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass
from functools import partial
from typing import Any, Generic, TypeVar

import jax
import numpy as np

from jaxsim._hardware import CPU, Hardware
from jaxsim._inputs.pairs import Indices, PairArray, all_pairs
from jaxsim._inputs.rows import x_and_y
from jaxsim._measures.base import BaseMeasure, MomentMeasure
from jaxsim._measures.sketched import SketchedCKA

M = TypeVar("M", bound=BaseMeasure, covariant=True)


@dataclass(frozen=True)
class CallOptions:
    """The options of a call that do not belong to its measure."""

    pairs: Indices | None = None
    """None asks for the whole matrix."""
    memory_limit: int | None = None
    axis_name: Hashable | None = None
    undefined: float | None = None
    """What an undefined score becomes, with a zero gradient. None stands for NaN, which is not equal to itself."""
    single: bool = False
    """Whether the call is for one pair, whose score is wanted as a scalar."""
    accurately: bool = False
    """Whether debiased CKA takes its slower route, which keeps its digits where a few rows are huge."""
    progress: Callable[[float], Any] | None = None
    """The running program calls this with each share of the work that it begins."""
    route: str | None = None
    """Overrides the planner, to test and time each route."""
    as_grid: tuple[int, int] | None = None
    """The shape of the result, if the `pairs` are the cells of a matrix."""
    is_loss: bool = False
    """Whether the call is part of a training step, which is refused only for a `memory_limit` (see `may_refuse`)."""
    is_centred: bool = False
    """Whether the layers must keep their means, as those do that a loss has centred and weighted itself."""
    mapped: bool = False
    """Whether the call runs under `vmap`, whose axis may be the one that a mesh shards."""

    def pair_array(self, sizes: tuple[int, ...], symmetric: bool) -> PairArray:
        """Return the pairs to score, for sides with so many layers."""
        if self.pairs is None:
            return all_pairs(sizes, symmetric)
        return np.array(self.pairs, np.int32)

    def pair_indices(self, sizes: tuple[int, ...], symmetric: bool) -> Indices:
        """Return the same pairs as a tuple."""
        return tuple((i, j) for i, j in self.pair_array(sizes, symmetric).tolist())


@dataclass(frozen=True)
class ProblemShape(Generic[M]):
    """All that the planner sees. It counts memory in *entries*, which are numbers of `itemsize` bytes."""

    measure: M
    hardware: Hardware
    samples: int
    """The rows on this device."""
    widths: tuple[tuple[int, ...], ...]
    """The width of each layer, by side. With one side, the set is compared with itself."""
    pairs: int
    itemsize: int = 4
    memory_limit: int | None = None
    derivative: bool = False
    devices: int = 1
    """The devices that share the pairs."""
    shards: int = 1
    """The devices that share the rows."""
    repeats: int = 1
    """How often each pair is compared once the layers are prepared, as in a permutation test."""
    progress: Callable[[float], Any] | None = None
    is_loss: bool = False

    @property
    def may_refuse(self) -> bool:
        """Whether work that is far larger than its inputs is refused where the user gave no limit.

        A loss is not refused if its matrices are no larger than its layers, as they are where wide ones are factored.
        """
        return not (self.is_loss and isinstance(self.measure, MomentMeasure) and self.measure.may_factor)

    @property
    def budget(self) -> int:
        """The entries to aim at. A derivative aims as low as a CPU, to leave the device to the model."""
        if self.memory_limit:
            return self.memory_limit // self.itemsize
        hardware = CPU if self.derivative else self.hardware
        return hardware.budget // self.itemsize

    @property
    def passes(self) -> int:
        """How often each buffer is needed. A derivative needs it once forward and once backward."""
        return 2 if self.derivative else 1

    @property
    def layers(self) -> int:
        return sum(map(len, self.widths))

    @property
    def grid(self) -> int:
        """The cells of the whole matrix of scores."""
        x_widths, y_widths = x_and_y(self.widths)
        return len(x_widths) * len(y_widths)

    @property
    def columns(self) -> int:
        """The widths of all layers together."""
        return sum(map(sum, self.widths))

    @property
    def widest(self) -> int:
        return max(map(max, self.widths))

    @property
    def shorter_edge(self) -> int:
        """The shorter edge of the largest cross-covariance, if no layer were replaced by its factor."""
        return min(map(max, self.widths))

    def is_factored(self, width: int) -> bool:
        """Whether a layer of this width is replaced by its n x n factor."""
        if not (isinstance(self.measure, MomentMeasure) and self.measure.may_factor):
            return False
        if self.shards > 1 or self.is_sketched(self.samples):
            return False
        # A derivative needs the factor. Otherwise it must pay, which takes more columns where QR is slow.
        if self.derivative or self.hardware.lapack:
            return width >= self.samples
        return width >= 2 * self.samples

    def is_sketched(self, width: int) -> bool:
        """Whether a layer of this width is replaced by a sketch."""
        return isinstance(self.measure, SketchedCKA) and width > self.measure.width

    def report(self, share: float) -> None:
        """Tell the user's progress bar, from the running program, that this share of the work begins."""
        if self.progress is not None:
            jax.debug.callback(partial(self.progress, share))
