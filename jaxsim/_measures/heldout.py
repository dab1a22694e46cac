"""Scores of a ridge fit from x to y, on groups of rows that the fit has not seen.

`_linalg/leave_out.py` has the algebra, and `_engine/heldout.py` the route.
"""

import math
import numbers
from dataclasses import dataclass, field, replace
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.ad_checkpoint import checkpoint_name
from jaxtyping import Array, Float, Int

from jaxsim._inputs.arrays import AnyArray
from jaxsim._inputs.groups import NO_GROUP, Groups
from jaxsim._inputs.rows import Inputs
from jaxsim._linalg.basics import fused_sum, safe_divide
from jaxsim._linalg.spectra import without_null
from jaxsim._measures.base import BaseMeasure, Finished, Sums, option

_AUTO_RIDGES = (1e-6, 1e-5, 1e-4, 1e-3, 1e-2, 1e-1, 1.0)
# One huge feature can hold nearly all the variance, and every penalty above then smothers the other features. So "auto"
# also tries this share of the median direction's variance, where that is less.
_SHARE_OF_MEDIAN = 0.03

SINGLE_ROWS_MARK = "jaxsim_leaves_out_single_rows"
"""The name by which a fit without groups shows in a traced program, so that it can be found in a user's measure."""


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Bins:
    """The groups that are left out, packed into bins of one size.

    Attributes:
        size: The places in each bin.
        rows: The row at each place. None stands for consecutive groups of `size` rows, however many rows there are.
        groups: The group at each place, or `NO_GROUP` where there is no row.
        members: The bin and the number of each group.
    """

    size: int = field(metadata={"static": True})
    rows: Int[AnyArray, "bins size"] | None = None
    groups: Int[AnyArray, "bins size"] | None = None
    members: Int[AnyArray, "groups 2"] | None = None

    @staticmethod
    def of(groups: Groups) -> "Bins":
        rows = groups.packed()
        placed = np.where(rows == NO_GROUP, NO_GROUP, groups.codes[rows])
        bins = np.zeros(groups.count, np.int32)
        bins[placed[placed != NO_GROUP]] = np.nonzero(placed != NO_GROUP)[0]
        return Bins(rows.shape[1], rows, placed, members=np.stack([bins, np.arange(groups.count, dtype=np.int32)], 1))

    def all_members(self, samples: int) -> Int[AnyArray, "groups 2"]:
        """Return the bin and the number of each group, where there are so many rows."""
        if self.members is None:
            return np.arange(self.count(samples), dtype=np.int32)[:, None].repeat(2, axis=1)
        return self.members

    def count(self, samples: int) -> int:
        """Return the number of bins, where there are so many rows."""
        return samples // self.size if self.rows is None else len(self.rows)

    def places(self, samples: int) -> tuple[Int[Array, "bins size"], Int[Array, "bins size"]]:
        """Return the row and the group at each place."""
        if self.rows is None or self.groups is None:
            rows = jnp.arange(samples, dtype=jnp.int32).reshape(-1, self.size)
            return rows, rows // self.size
        return jnp.asarray(self.rows), jnp.asarray(self.groups)


@dataclass(frozen=True)
class HeldOutFit(BaseMeasure):
    """A measure of the held-out residuals. Each penalty gives a total `error`, and the core is the least of those."""

    ridge: float | str = option("auto", "the penalty, as a share of the variance of x")
    groups: Any = option(None, "the groups of rows that are left out together")
    """The user's ids, until `with_groups` has made `Bins` of them."""

    invariances = {"translation", "rotation", "padding", "scale"}
    symmetric = False
    derivatives = 0
    weighs_rows = False
    traced = ("groups",)

    def __post_init__(self) -> None:
        if isinstance(self.ridge, str):
            is_valid = self.ridge == "auto"
        else:
            is_valid = isinstance(self.ridge, numbers.Real) and 0 < self.ridge < math.inf
        if not is_valid:
            raise ValueError(f"ridge must be 'auto' or a positive number that is not traced, but is {self.ridge!r}.")

    @property
    def fixed_ridges(self) -> tuple[float, ...]:
        """The penalties that do not depend on the layer. They come first among its `ridges`."""
        return _AUTO_RIDGES if self.ridge == "auto" else (float(self.ridge),)

    @property
    def ridge_count(self) -> int:
        return len(self.fixed_ridges) + (self.ridge == "auto")

    def ridges(self, s: Float[Array, " r"]) -> Float[Array, " penalties"]:
        """Return the penalties for a layer with these singular values, as shares of its variance."""
        fixed = jnp.array(self.fixed_ridges, s.dtype)
        if self.ridge != "auto":
            return fixed
        squares = without_null(s) ** 2
        median = jnp.sort(squares, descending=True)[jnp.sum(squares > 0) // 2]
        lowest = _SHARE_OF_MEDIAN * safe_divide(median, squares.sum())
        return jnp.append(fixed, jnp.minimum(lowest, fixed[0]))

    def with_groups(self, groups: Groups | None, inputs: Inputs) -> Self:
        """Return the measure ready to run. Without `groups`, each entry of the first axis is a group."""
        if groups is not None:
            return replace(self, groups=Bins.of(groups))
        if inputs.sequences == 1 < inputs.samples:
            raise ValueError(
                f"{self.name} leaves out one sequence at a time, but there is only one. Use more sequences, or divide "
                "its positions with groups=."
            )
        return replace(self, groups=Bins(size=inputs.samples // inputs.sequences))

    def error(self, residuals: Float[Array, "rows e"], y: Float[Array, "rows e"]) -> Float[Array, ""]:
        """Return the error of some rows, from their residuals and the centred y. Both are zero where no row counts."""
        # Summing each row first keeps the sums short. XLA would merge two plain sums into one.
        return fused_sum(residuals**2, 1).sum()

    def choose(self, errors: Float[Array, " penalties"], ridges: Float[Array, " penalties"]) -> Float[Array, ""]:
        """Return the core. The error of a penalty is infinite where rounding would decide it."""
        least = errors.min()
        if self.groups.rows is None and self.groups.size == 1:
            return checkpoint_name(least, SINGLE_ROWS_MARK)
        return least

    def is_defined(self, sums: Sums) -> Array:
        return (sums.x.trace > 0) & (sums.y.trace > 0) & jnp.isfinite(sums.core)


class HeldOutR2(HeldOutFit):
    name = "heldout_r2"
    title = "held-out R²"
    range = (-math.inf, 1)
    also_undefined = "ridge is so small that rounding decides its fit"

    def finish(self, sums: Sums) -> Finished:
        return 1 - safe_divide(sums.core, sums.y.trace), self.is_defined(sums)


class ProbeAccuracy(HeldOutFit):
    """y is the one-hot labels, and the error counts the rows whose largest prediction is another class."""

    name = "probe_accuracy"

    def error(self, residuals: Float[Array, "rows classes"], y: Float[Array, "rows classes"]) -> Float[Array, ""]:
        one_hot = y > 0  # Centring leaves a row's own class positive, and no other. The scale of such a layer is 1.
        predicted = jnp.argmax(one_hot - residuals, axis=1)
        is_wrong = one_hot.any(axis=1) & (predicted != jnp.argmax(one_hot, axis=1))
        return is_wrong.sum(dtype=y.dtype)

    def finish(self, sums: Sums) -> Finished:
        samples = sums.samples.astype(sums.core.dtype)
        return safe_divide(samples - sums.core, samples), self.is_defined(sums)


class BestRidge(HeldOutFit):
    """The score is the penalty itself: that with the least squared error. `fit_map` uses it."""

    name = "fit_map"

    def choose(self, errors: Float[Array, " penalties"], ridges: Float[Array, " penalties"]) -> Float[Array, ""]:
        best = ridges[errors.argmin()]
        return jnp.where(jnp.isfinite(errors.min()), best, jnp.inf)

    def finish(self, sums: Sums) -> Finished:
        return sums.core, self.is_defined(sums)
