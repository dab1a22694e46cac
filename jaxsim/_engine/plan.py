"""From the shapes of a job to its route, buckets and block sizes. Nothing here touches an array."""

import math
import numbers
from dataclasses import dataclass, replace
from typing import Any

from jaxsim._measures.base import Measure, Work

Buckets = tuple[tuple[int, ...], ...]
Pairs = tuple[tuple[int, int], ...]

DEFAULT_LIMIT = 2**30
_CEILING = 8 * 2**30
_SMALL = 8 * 2**20  # entries; above this a CPU spends longer on fresh memory than on centring blocks again
_BLOCK = 2**19  # entries that stay in a CPU's cache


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
        return self.shards == 1 and width >= self.samples


@dataclass(frozen=True)
class Plan:
    route: str
    measure: Measure
    buckets: tuple[Buckets, ...]
    held: bool
    """Whether centred copies of the layers are kept, or blocks are centred as they are read."""
    rows: int
    """The side of a tile, or the rows in one product."""
    batch: int
    """The pairs that a device compares at once."""
    entries: int
    """The estimated working memory."""
    block: int = _BLOCK
    """The entries that are read at once in a pass over a layer that is not held."""
    kernels_held: bool = False


def check_limit(memory_limit: Any) -> int | None:
    if memory_limit is None:
        return None
    if isinstance(memory_limit, bool) or not isinstance(memory_limit, numbers.Real):
        raise TypeError(f"memory_limit must be a number of bytes, such as 2**30, but is {memory_limit!r}.")
    if not 0 < float(memory_limit) < math.inf:
        raise ValueError(f"memory_limit must be a positive number of bytes, but is {memory_limit!r}.")
    return int(float(memory_limit))


def size_text(size: float) -> str:
    power = min(max(int(math.log(max(size, 1), 1024)), 0), 4)
    return f"{size / 1024**power:.1f} {('B', 'KiB', 'MiB', 'GiB', 'TiB')[power]}"


def require(size: int, memory_limit: int | None, what: str, remedy: str, inputs: int = 0) -> None:
    """Refuse work that cannot fit. With no limit given, only work far larger than its inputs is refused."""
    limit = max(_CEILING, 16 * inputs) if memory_limit is None else memory_limit
    if size > limit:
        raise ValueError(
            f"{what} needs about {size_text(size)} ({size:,} bytes) of working memory, but memory_limit "
            f"allows {size_text(limit)}. {remedy}"
        )


def make_plan(job: Job, measure: Measure, route: str | None = None) -> Plan:
    """The cheapest route that fits, with the largest blocks that help."""
    budget = (job.memory_limit or DEFAULT_LIMIT) // job.itemsize
    planners = {"tiles": _tiles, "cross": _cross, "kernels": _kernels}
    routes = [route] if route else sorted(_usable(job, measure), key=lambda name: _operations(job, name))
    plans = []
    for name in routes:
        plans.append(planners[name](job, measure, budget))
        if plans[-1].entries <= budget:
            return plans[-1]
    plan = min(plans, key=lambda plan: plan.entries)
    what = f"{measure.name} of {job.layers} layers with {job.samples:,} samples and up to {job.widest:,} features"
    remedy = "Pass a larger memory_limit to jaxsim.pairwise, or use fewer samples, features or layers."
    require(plan.entries * job.itemsize, job.memory_limit, what, remedy, job.entries * job.itemsize)
    return plan


def _usable(job: Job, measure: Measure) -> list[str]:
    if len(measure.routes) == 1:
        return list(measure.routes)
    return ["cross"] if job.shards > 1 else ["cross", "tiles" if job.repeats == 1 else "kernels"]


def _operations(job: Job, route: str) -> float:
    """Floating-point operations, with a pass over memory counted as what a product does in the same time."""
    n, (a, b) = job.samples, (job.widths[0], job.widths[-1])
    total = sum(map(sum, job.widths))
    if route == "tiles":
        return n * n * (1.35 * total + 8 * job.layers + len(a) * len(b))
    if route == "kernels":
        return n * n * (2 * total + job.repeats * (100 * len(b) + 10 * job.pairs))
    d, e = (sum(min(width, n) for width in side) / len(side) for side in (a, b))
    alone = sum(min(w, n) * w * (8 if job.is_wide(w) else 2) for side in job.widths for w in side)
    return n * (alone + job.repeats * job.pairs * (2 * d * e + 40 * (d + e)))


def buckets_of(widths: tuple[int, ...], cost_of_column: float, samples: int) -> Buckets:
    """Group layers of like width. A compiled program costs more than a little padding does."""
    buckets: list[list[int]] = []
    top = waste = 0
    for i in sorted(range(len(widths)), key=lambda i: -widths[i]):
        waste += top - widths[i]
        near = widths[i] == top or (widths[i] * 1.5 >= top and top * samples <= _SMALL)
        if not buckets or not (near or waste * cost_of_column <= 2e8):
            buckets.append([])
            top, waste = widths[i], 0
        buckets[-1].append(i)
    return tuple(tuple(sorted(bucket)) for bucket in buckets)


@dataclass(frozen=True)
class _Storage:
    """The buckets of a job, and what it takes to read them."""

    buckets: tuple[Buckets, ...]
    shapes: tuple[tuple[int, int], ...]
    """The layers and the width of each bank."""
    held: bool
    block: int
    entries: int


def _storage(job: Job, cost_of_column: float, budget: int, hold_up_to: float) -> _Storage:
    buckets = tuple(buckets_of(widths, cost_of_column, job.samples) for widths in job.widths)
    shapes = tuple(
        (len(bucket), max(widths[i] for i in bucket))
        for widths, side in zip(job.widths, buckets, strict=True)
        for bucket in side
    )
    columns = sum(layers * width for layers, width in shapes)
    stack, small = job.samples * columns, 3 * columns + 4 * job.samples * (job.layers + 1)
    if job.derivative:
        # Buffers the size of the gradient come first out of the budget, but are no reason to refuse a job.
        return _Storage(buckets, shapes, True, 0, small + min(6 * stack, 3 * budget // 4))
    if stack <= hold_up_to and 3 * stack <= 0.6 * budget:
        return _Storage(buckets, shapes, True, 0, small + 3 * stack)
    block = max(min(_BLOCK * (64 if job.accelerator else 1), budget // (16 * len(shapes))), job.widest)
    passes = sum(min(block, job.samples * width) for _, width in shapes)
    return _Storage(buckets, shapes, False, block, small + 3 * passes)


def _halvings(start: int, least: int) -> list[int]:
    return [start] + (_halvings(max(-(-start // 2), least), least) if start > least else [])


def _first_that_fits(plans: list[Plan], budget: int) -> Plan:
    return next((plan for plan in plans if plan.entries <= budget), plans[-1])


def _tiles(job: Job, measure: Measure, budget: int) -> Plan:
    store = _storage(job, 1.35 * job.samples**2, budget, math.inf if job.accelerator else _SMALL)
    read = sum(width * (layers if store.held else 1) for layers, width in store.shapes)
    grid = len(job.widths[0]) * len(job.widths[-1])

    def plan(side: int) -> Plan:
        step = (
            (3 * job.layers + 2 * len(store.shapes) + grid / 128) * side * side + 4 * side * read + 8 * grid
        )
        entries = store.entries + int(step) * (3 if job.derivative else 1)
        return Plan("tiles", measure, store.buckets, store.held, side, 1, entries, store.block)

    largest = min(job.samples, 4096 if job.accelerator else 1024 if job.derivative else 512)
    return _first_that_fits([plan(side) for side in _halvings(largest, 16)], budget)


def _cross(job: Job, measure: Measure, budget: int) -> Plan:
    n = job.samples
    narrow = min(max(job.widths[0]), max(job.widths[-1]))
    reused = job.pairs * job.repeats > job.layers or job.accelerator
    cost = 2 * n * min(narrow, n) * (1 + job.pairs / job.layers)
    plans = []
    for hold_up_to in (math.inf if reused else _SMALL, 0):
        store = _storage(job, cost, budget, hold_up_to)
        work = Work(job.pairs * job.repeats, job.layers, n * job.shards, narrow, store.held, job.derivative)
        plans += _cross_plans(job, measure.tuned(work), store)
    return _first_that_fits(plans, budget)


def _cross_plans(job: Job, measure: Measure, store: _Storage) -> list[Plan]:
    n, back = job.samples, 2 if job.derivative else 1
    fixed, passing = store.entries, 0
    for layers, width in store.shapes:
        rank = n if job.is_wide(width) else width
        if job.is_wide(width):
            fixed += 2 * layers * n * n
            passing = max(passing, 4 * n * width)
        if measure.prepares:
            fixed += layers * rank * rank * back
            passing = max(passing, 16 * rank * rank)
    side = max(n if job.is_wide(width) else width for _, width in store.shapes)
    groups = min(len(store.buckets[0]) * len(store.buckets[-1]), job.pairs)
    alone = sum((n if job.is_wide(width) else width) ** 2 for _, width in store.shapes) * measure.needs_square

    def plan(rows: int, batch: int) -> Plan:
        pair = (measure.pair_buffers * back + 2 * job.shards) * side * side + 4 * rows * side * back
        pair += 1500 * side * (measure.pair_buffers > 2)  # the quadrature of "eigh"
        entries = fixed + max(passing * min(len(store.shapes), 2), batch * pair * min(groups, 3) + 2 * alone)
        return Plan("cross", measure, store.buckets, store.held, rows, batch, entries, store.block)

    rows = n if store.held else min(n, max(2048, store.block // side))
    wanted = 2**26 if job.accelerator else 2**20
    batch = max(1, min(-(-job.pairs // job.devices), wanted // max(side * side, side * rows // 4), 256))
    plans = [plan(rows, size) for size in _halvings(batch, 1)]
    return plans + ([] if store.held else [plan(size, 1) for size in _halvings(rows, 32)])


def _kernels(job: Job, measure: Measure, budget: int) -> Plan:
    kernel, back = job.samples**2 * job.shards, 2 if job.derivative else 1
    store = _storage(job, 2 * kernel, budget, _SMALL)
    passing = store.entries + (6 * kernel + 3 * job.samples * job.widest) * back
    plan = Plan("kernels", measure, store.buckets, store.held, job.samples, 1, 2 * passing, store.block)
    held = passing * min(len(store.shapes), 2) + (2 * job.layers + 2 * len(job.widths[-1])) * kernel * back
    return _first_that_fits([replace(plan, kernels_held=True, entries=held), plan], budget)
