"""The plans of the route through cross-covariances, with their estimates of time and memory.

Memory is counted in entries. A plan holds what it *keeps* from start to end, and beside that either the work of
preparing the layers or the work of comparing a batch of pairs, whichever is larger. `CrossEstimate` has one method for
each of these. `tests/engine/test_planner.py` checks that the compiled programs stay under their `memory_limit`.
"""

from dataclasses import dataclass
from functools import cached_property
from itertools import chain
from typing import NamedTuple

import numpy as np

from jaxsim._engine.cross import CrossPlan
from jaxsim._engine.debiased.corrected import CorrectedCrossPlan
from jaxsim._engine.joined import JoinedPlan
from jaxsim._engine.plan import halvings, slowdown
from jaxsim._engine.problem import ProblemShape
from jaxsim._engine.solvers import choose_solver
from jaxsim._engine.storage import BankShape, Storage, storages
from jaxsim._inputs.rows import x_and_y
from jaxsim._linalg.basics import ceil_div
from jaxsim._linalg.nuclear import Solver
from jaxsim._measures.adapters import UserCovariance
from jaxsim._measures.base import MomentMeasure
from jaxsim._measures.debiased import DebiasedCKA
from jaxsim._measures.sketched import SketchedCKA

# Time.
_FACTORING = 8  # operations for each n²d of a wide layer's QR, which runs far below the rate of a product
_READING = 40  # operations for each entry that is centred and laid out for a product
_REPEAT_PENALTY = 1.5  # the slowdown where each pair maps its layers again, or is solved again for the backward pass
_JOINING_GAIN = 1.4  # the speed-up where the products of all pairs of sketches are one

# The sizes of products and batches.
_FULL_SPEED_ROWS = 2048  # the fewest rows in one product that still run at full speed
_FEWEST_ROWS = 32  # for a limit that allows nothing better
_SMALL_PRODUCT = 2**16  # entries of an operand, up to which a CPU too gains from batching products
_SMALL_BATCH = 2**20  # entries of such a batch on a CPU, to stay near the cache
_MOST_JOINED = 2**24  # entries of the products of all pairs of sketches, up to which they may be one
_MOST_PAIRS = 256  # in a batch. More gain nothing
_OPERAND_DISCOUNT = 4  # The copies of a batch's operands pass quickly, so they count a quarter towards its size.

# Memory, in matrices of the size of a covariance. These bound what the compilers report.
_PREPARING_MAPPED = 16  # the work of finding a layer's map, which takes a factorisation
_PREPARING_PLAIN = 8  # the work of summing its covariance over blocks
_SOLVING_WITH_LAPACK = 5  # the work of one pair's solver on a CPU
_SOLVING_WITH_PRODUCTS = 15  # the work of one pair's solver on an accelerator
_QUADRATURE = 1000  # vectors, not matrices, of the tridiagonal solver


def plans(problem: ProblemShape) -> list[CrossPlan]:
    """Return the plans for each storage of the layers, with and without a cache of the mapped layers."""
    if not isinstance(problem.measure, MomentMeasure):
        return []
    offers = []
    for storage in storages(problem, _cost_of_padding(problem)):
        if storage.kind == "held":
            cache_choices = [True]  # The storage has counted a mapped copy.
        elif _layers_are_reused(problem):
            cache_choices = [True, False]
        else:
            cache_choices = [False]
        for cached in cache_choices:
            offers += CrossEstimate(problem, storage, cached).plans()
    return offers


def known_plan(problem: ProblemShape[MomentMeasure]) -> CrossPlan:
    """Return the plan for layers whose products are known already, so that only the solver needs memory."""
    x_widths, y_widths = x_and_y(problem.widths)
    wanted_entries = problem.hardware.batch if problem.hardware.batches else _SMALL_BATCH
    batch = max(1, min(wanted_entries // (max(x_widths) * max(y_widths)), _MOST_PAIRS))
    return CrossPlan(
        storage=Storage("held", banks=(), entries=0),
        entries=0,
        cost=0,
        solver=choose_solver(problem, cached=False),
        rows=problem.samples,
        batch=batch,
        layers_together=problem.hardware.batches,
        saved=problem.derivative,
        runs_users_code=isinstance(problem.measure, UserCovariance),
    )


def _layers_are_reused(problem: ProblemShape) -> bool:
    """Whether keeping mapped layers saves time: if they are in several pairs, or wherever copies are cheap."""
    return problem.pairs * problem.repeats > problem.layers or problem.hardware.batches


def _cost_of_padding(problem: ProblemShape) -> float:
    """A column of padding costs its layer's own product, and its pairs' too unless the layer is factored."""
    one_product = 2 * problem.samples * min(problem.shorter_edge, problem.samples)
    if problem.is_factored(problem.widest):
        return one_product
    return one_product * (1 + problem.pairs / problem.layers)


def _edge(problem: ProblemShape, width: int) -> int:
    """Return the columns with which a layer of this width enters its products."""
    if problem.is_factored(width):
        return problem.samples
    if isinstance(problem.measure, SketchedCKA):
        return min(width, problem.measure.width)
    return width


def _operations(problem: ProblemShape) -> float:
    """Return the operations at full speed. They are the same for all plans of this route."""
    n = problem.samples
    once_a_layer = 0
    for width in chain(*problem.widths):
        if problem.is_factored(width):
            once_a_layer += _FACTORING * n * n * width
        else:
            once_a_layer += 2 * n * width * _edge(problem, width)
    x_widths, y_widths = x_and_y(problem.widths)
    d = np.mean([_edge(problem, width) for width in x_widths])
    e = np.mean([_edge(problem, width) for width in y_widths])
    once_a_pair = n * (2 * d * e + _READING * (d + e))
    return float(once_a_layer + problem.repeats * problem.pairs * once_a_pair)


class _BankSizes(NamedTuple):
    """The sizes of a bank on its way to the products: it is factored if it is wide, and then perhaps mapped."""

    layers: int
    width: int
    is_factored: bool
    columns: int
    """The width after factoring."""
    is_mapped: bool
    edge: int
    """The width after mapping."""
    details: int
    """The entries that a user's `prepare` gives for each layer."""


@dataclass(frozen=True)
class CrossEstimate:
    """The plans that share a storage, and a choice of whether mapped layers are `cached`."""

    problem: ProblemShape[MomentMeasure]
    storage: Storage
    cached: bool

    def plans(self) -> list[CrossPlan]:
        """Return the plans, with those that are faster but larger first."""
        problem = self.problem
        rows = self.best_rows
        offers = []
        if self.avoids_loops:
            offers.append(self.plan(rows, batch=self.pairs_of_a_device, saved=self.solves))
        if problem.derivative and self.solves:
            offers.append(self.plan(rows, self.best_batch, saved=True))
        if self.can_join:
            offers.append(self.joined_plan(rows))
        offers += [self.plan(rows, batch) for batch in halvings(self.best_batch, 1)]
        if self.storage.kind != "held":
            offers += [self.plan(fewer_rows, batch=1) for fewer_rows in halvings(rows, _FEWEST_ROWS)]
        return offers

    def plan(self, rows: int, batch: int, saved: bool = False) -> CrossPlan:
        """Return the plan that compares `batch` pairs at once, from products over so many `rows` at a time."""
        preparing = self.preparing(self.layers_together)
        comparing = self.comparing(rows, batch)
        entries = self.kept + max(preparing, comparing)
        if saved:
            entries += 3 * self.problem.pairs * self.edge**2  # each pair's product, polar factor and gradient
        kind = CorrectedCrossPlan if isinstance(self.problem.measure, DebiasedCKA) else CrossPlan
        return kind(
            storage=self.storage,
            entries=entries,
            cost=self.cost(rows, saved),
            solver=self.solver,
            rows=rows,
            batch=batch,
            cached=self.cached,
            layers_together=self.layers_together,
            pairs_together=self.pairs_together,
            saved=saved,
            runs_users_code=self.runs_users_code,
        )

    def joined_plan(self, rows: int) -> JoinedPlan:
        plain = self.plan(rows, batch=1)
        entries = plain.entries
        entries += 2 * self.problem.pairs * self.edge**2  # the products of all pairs, and their running sums
        entries += 2 * self.problem.layers * rows * self.edge  # a block of every sketch, and the blocks side by side
        fields = vars(plain) | {"entries": entries, "cost": plain.cost / _JOINING_GAIN}
        return JoinedPlan(**fields)

    # Memory.

    @cached_property
    def kept(self) -> int:
        """The entries that stay from the first step to the last."""
        n = self.problem.samples
        entries = self.storage.entries  # the copies and blocks of the layers
        for bank in self.banks:
            if bank.is_factored:
                entries += bank.layers * n * n  # the factors
            if bank.is_factored and self.has_several_banks_a_side:
                entries += bank.layers * n * n  # a copy of them, where those of several banks are joined
            if bank.is_mapped:
                entries += bank.layers * bank.columns * bank.edge * self.problem.passes  # the maps
            if bank.is_mapped and self.cached and self.storage.kind != "held":
                entries += bank.layers * n * bank.edge  # the mapped layers
                entries += 2 * n * bank.columns  # one layer, which is read and centred whole to be mapped
            entries += bank.layers * bank.details * self.problem.passes  # the details from a user's `prepare`
        return entries

    def preparing(self, layers_together: bool) -> int:
        """Return the entries of the work on one layer, or on all of a bank's together, for the bank that needs most."""
        largest = 0
        for bank in self.banks:
            if bank.is_mapped or self.runs_users_code:
                entries = _PREPARING_MAPPED * bank.columns * bank.edge  # the factorisation that finds the map
            elif self.solves:
                entries = 0  # NBS reads no covariance.
            else:
                entries = _PREPARING_PLAIN * bank.columns * bank.edge  # the covariance, summed over blocks
            if bank.is_factored:
                entries = max(entries, 4 * self.problem.samples * bank.width)  # A QR takes four copies of its layer.
            if layers_together:
                entries *= bank.layers
            largest = max(largest, entries)
        return largest

    def comparing(self, rows: int, batch: int) -> int:
        """Return the entries of the work on a batch of pairs, whose products take so many rows at a time."""
        problem = self.problem
        matrix = self.edge**2
        if self.runs_users_code:  # All devices take the same batch, and the user's `compare` one pair at a time.
            products = batch
            solved_at_once = 1
        else:  # A device forms its share of the products of every device's batch, unless there is only one pair.
            products = 1 if problem.pairs == 1 else batch * problem.shards
            solved_at_once = batch
        products_at_once = products if self.pairs_together else 1

        entries = 2 * products * matrix  # the products, and their running sums
        entries += 3 * rows * self.edge * products_at_once * problem.passes  # a block of each layer, and one transposed
        entries += solved_at_once * self.solving * problem.passes  # the work of `compare`
        entries += batch * 2 * max(bank.details for bank in self.banks)  # the details of each pair's two layers

        # The buffers of one pair of banks can overlap with those of the next.
        if problem.pairs > 1 and self.has_several_banks_a_side:
            entries *= 2
        return entries

    @cached_property
    def solving(self) -> int:
        """The entries of the work of `compare` on one pair. A user's is taken to need as much as a solver."""
        if not (self.solves or self.runs_users_code):
            return 2 * self.edge**2  # the product, and its squares
        matrices = _SOLVING_WITH_LAPACK if self.problem.hardware.lapack else _SOLVING_WITH_PRODUCTS
        return matrices * self.edge**2 + _QUADRATURE * self.edge

    # Time.

    def cost(self, rows: int, saved: bool) -> float:
        cost = _operations(self.problem) * slowdown(rows, self.best_rows)
        mapped_banks = [bank for bank in self.banks if bank.is_mapped]
        if mapped_banks and _layers_are_reused(self.problem) and not self.cached:
            # Each pair maps its layers again, which takes longer the more columns the map drops.
            cost *= _REPEAT_PENALTY * max(bank.columns / bank.edge for bank in mapped_banks)
        elif self.problem.derivative and self.solves and not saved:
            cost *= _REPEAT_PENALTY
        return cost

    # The choices that all these plans share.

    @cached_property
    def solver(self) -> Solver:
        return choose_solver(self.problem, self.cached)

    @property
    def can_join(self) -> bool:
        """Whether the problem is the whole matrix of sketches that are held, on one device."""
        problem = self.problem
        is_whole_matrix = 1 < problem.pairs == problem.grid
        is_small = problem.pairs * self.edge**2 <= _MOST_JOINED
        return (
            problem.is_sketched(problem.widest)
            and self.cached
            and problem.devices == 1
            and is_whole_matrix
            and is_small
        )

    @property
    def avoids_loops(self) -> bool:
        """On a CPU, a backward pass cannot order its collectives (see `_devices.py`), so they stay out of loops."""
        return self.problem.derivative and self.problem.shards > 1 and not self.problem.hardware.batches

    @cached_property
    def layers_together(self) -> bool:
        is_wanted = self.problem.hardware.batches or self.avoids_loops
        return is_wanted and self.kept + self.preparing(layers_together=True) <= self.problem.budget

    @cached_property
    def pairs_together(self) -> bool:
        """Products can be batched only where the layers are one array, and on a CPU only small ones gain from it."""
        is_one_array = self.storage.kind == "held" or all(bank.is_factored for bank in self.banks)
        is_small = self.best_rows * self.edge <= _SMALL_PRODUCT
        return is_one_array and (self.problem.hardware.batches or self.problem.derivative or is_small)

    @cached_property
    def best_rows(self) -> int:
        """The rows in one product, if the memory allows it."""
        if self.storage.kind == "held":
            return self.problem.samples
        return min(self.problem.samples, max(_FULL_SPEED_ROWS, self.storage.block // self.edge))

    @cached_property
    def best_batch(self) -> int:
        """The pairs in one batch, if the memory allows it."""
        hardware = self.problem.hardware
        wanted_entries = hardware.batch
        entries_of_a_pair = self.edge**2
        if self.pairs_together:
            # Batched products copy their operands.
            entries_of_a_pair = max(entries_of_a_pair, self.best_rows // _OPERAND_DISCOUNT * self.edge)
            if not hardware.batches:
                wanted_entries = _SMALL_BATCH
        return max(1, min(self.pairs_of_a_device, wanted_entries // entries_of_a_pair, _MOST_PAIRS))

    # The sizes of the problem.

    @property
    def has_several_banks_a_side(self) -> bool:
        return len(self.banks) > len(self.problem.widths)

    @property
    def solves(self) -> bool:
        """Whether `compare` takes a nuclear norm."""
        return self.problem.measure.solver is not None

    @property
    def runs_users_code(self) -> bool:
        return isinstance(self.problem.measure, UserCovariance)

    @property
    def pairs_of_a_device(self) -> int:
        if self.runs_users_code:  # Every device compares every pair.
            return self.problem.pairs
        return ceil_div(self.problem.pairs, self.problem.devices)

    @cached_property
    def edge(self) -> int:
        """The longer edge of the largest cross-covariance."""
        return max(bank.edge for bank in self.banks)

    @cached_property
    def banks(self) -> list[_BankSizes]:
        return [self._sizes_of(bank) for bank in self.storage.banks]

    def _sizes_of(self, bank: BankShape) -> _BankSizes:
        problem = self.problem
        measure = problem.measure
        roles = {bank.side} if len(problem.widths) == 2 else {0, 1}
        is_factored = problem.is_factored(bank.width)
        columns = problem.samples if is_factored else bank.width
        is_sketched = problem.is_sketched(columns)
        needs_grading = not is_factored and bool(roles & set(self.solver.graded))  # Factors come graded.
        layers = len(bank.members)
        if is_sketched:
            layers *= len(roles)  # Each role has a sketch of its own.
        return _BankSizes(
            layers=layers,
            width=bank.width,
            is_factored=is_factored,
            columns=columns,
            is_mapped=is_sketched or needs_grading or bool(roles & set(measure.maps)),
            edge=_edge(problem, bank.width),
            details=measure.detail_entries(columns) if isinstance(measure, UserCovariance) else 0,
        )
