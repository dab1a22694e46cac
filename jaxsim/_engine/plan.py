"""From the shapes of a job to its route, buckets and block sizes. Nothing here touches an array."""

from dataclasses import dataclass, replace

from jaxsim._engine.job import Job
from jaxsim._engine.limits import DEFAULT_LIMIT, require, size_text
from jaxsim._measures.base import Measure, Work
from jaxsim._warn import warn

Buckets = tuple[tuple[int, ...], ...]

_HELD = 2**20  # entries; above this a CPU spends longer on fresh memory than on centring blocks again
_SMALL = 2**23  # entries of a layer that is cheap to pad
_COPIES = 5  # of the layers, under a derivative: centred, prepared, and their gradients
_BLOCK = 2**19  # entries that stay in a CPU's cache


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
    chunk: int = 2048
    """The columns that are read at once from a very wide layer that is not held."""
    strip: int = 0
    """The height of the strips in which a tile on the diagonal is computed."""
    beyond: int = 0
    """A derivative's copies of the layers, as far as they are not in `entries`."""
    cached: bool = False
    """Whether layers are kept once they are prepared, or mapped again as they are read."""
    kernels_held: bool = False
    together: bool = False
    """Whether the products of a batch of pairs are one operation, or take turns."""
    saved: bool = False
    """Whether a derivative keeps what `compare` found for each pair, or solves again in the backward pass."""


def make_plan(job: Job, measure: Measure, route: str | None = None) -> Plan:
    """The cheapest route that fits, with the largest blocks that help."""
    budget = (job.memory_limit or DEFAULT_LIMIT) // job.itemsize
    planners = {"tiles": _tiles, "cross": _cross, "kernels": _kernels}
    routes = [route] if route else sorted(_usable(job, measure), key=lambda name: _operations(job, name))
    plan = _first_that_fits([planners[name](job, measure, budget) for name in routes], budget)
    what = f"{measure.name} with {job.samples:,} samples and up to {job.widest:,} features a layer"
    remedy = "Raise the memory_limit of jaxsim.pairwise (--memory-limit), or use fewer samples, features or layers."
    require(plan.entries * job.itemsize, job.memory_limit, what, remedy, job.entries * job.itemsize)
    needed = (plan.entries + plan.beyond) * job.itemsize
    if plan.beyond and job.memory_limit and needed > job.memory_limit:
        warn(
            f"The derivative of {what} keeps a few copies of the layers, and may take {size_text(needed)}, "
            f"which is above memory_limit ({size_text(job.memory_limit)})."
        )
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


def chunk_width(widths: list[int], chunk: int) -> int:
    """The columns that are read at once from layers that are not held."""
    return chunk if min(widths) == max(widths) > 2 * chunk else max(widths)


def _banks(job: Job, buckets: tuple[Buckets, ...]) -> list[tuple[int, list[int]]]:
    """The side of each bank, and the widths of its layers."""
    return [(k, [job.widths[k][i] for i in bucket]) for k, side in enumerate(buckets) for bucket in side]


def _storage(job: Job, measure: Measure, cost_of_column: float, budget: int, hold: bool = True) -> Plan:
    """A plan as far as every route shares it: the buckets, and what it takes to read them."""
    buckets = tuple(buckets_of(widths, cost_of_column, job.samples) for widths in job.widths)
    banks = [widths for _, widths in _banks(job, buckets)]
    columns = sum(len(widths) * max(widths) for widths in banks)
    stack, small = job.samples * columns, 3 * columns + job.samples * (3 * job.layers * measure.unbiased + 4)
    plan = Plan("", measure, buckets, held=True, rows=job.samples, batch=1, entries=small)
    if job.derivative:
        # Buffers the size of the gradient come first out of the budget, but are no reason to refuse a job.
        counted = _COPIES * stack if _COPIES * stack <= 3 * budget // 4 else budget // 2
        return replace(plan, entries=small + counted, beyond=_COPIES * stack - counted)
    if hold and (job.accelerator or stack <= _HELD) and 3 * stack <= 0.6 * budget:
        return replace(plan, entries=small + 3 * stack)
    block = max(min(_BLOCK * (64 if job.accelerator else 1), budget // (16 * len(banks))), job.widest)
    passes = sum(min(block, job.samples * max(widths)) for widths in banks)
    chunk = max(plan.chunk, budget // (8 * len(banks) * job.samples) * job.accelerator)
    return replace(plan, held=False, block=block, chunk=chunk, entries=small + 2 * passes)


def _halvings(start: int, least: int) -> list[int]:
    return [start] + (_halvings(max(-(-start // 2), least), least) if start > least else [])


def _first_that_fits(plans: list[Plan], budget: int) -> Plan:
    return next((plan for plan in plans if plan.entries <= budget), min(plans, key=lambda plan: plan.entries))


def _tiles(job: Job, measure: Measure, budget: int) -> Plan:
    base = _storage(job, measure, 1.35 * job.samples**2, budget)
    banks = [widths for _, widths in _banks(job, base.buckets)]
    read = sum(len(bank) * max(bank) if base.held else chunk_width(bank, base.chunk) for bank in banks)
    grid = len(job.widths[0]) * len(job.widths[-1])

    def plan(side: int) -> Plan:
        step = (3 * job.layers + 2 * len(banks) + grid / 128) * side * side + 3 * side * read + 8 * grid
        entries = base.entries + int(step) * (1 + job.derivative)
        strip = side if job.derivative else max(-(-side // 4), 256 if job.accelerator else 128)
        return replace(base, route="tiles", rows=side, strip=strip, entries=entries)

    largest = min(job.samples, 4096 if job.accelerator else 1024 if job.derivative else 512)
    return _first_that_fits([plan(side) for side in _halvings(largest, 16)], budget)


def _cross(job: Job, measure: Measure, budget: int) -> Plan:
    n = job.samples
    narrow = min(max(job.widths[0]), max(job.widths[-1]))
    reused = job.pairs * job.repeats > job.layers or job.accelerator
    # Padding a layer costs its own product, and its pairs' as long as it stays narrower than the samples.
    cost = 2 * n * min(narrow, n) * (1 + job.pairs / job.layers * (not job.is_wide(job.widest)))
    plans = []
    for hold, keep in ((True, reused), (False, reused), (False, False)):
        base = _storage(job, measure, cost, budget, hold)
        work = Work(job.pairs * job.repeats, job.widths, n * job.shards, base.held or keep, job.derivative)
        plans += _cross_plans(job, replace(base, route="cross", measure=measure.tuned(work), cached=work.cached))
    return _first_that_fits(plans, budget)


def _cross_plans(job: Job, base: Plan) -> list[Plan]:
    n, measure, back, banks = job.samples, base.measure, 1 + job.derivative, _banks(job, base.buckets)
    fixed, passing, side = base.entries, 0, 0
    for k, widths in banks:
        layers, width = len(widths), max(widths)
        rank, wide = n if job.is_wide(width) else width, job.is_wide(width)
        side = max(side, rank)
        if wide:
            fixed += layers * n * n * (1 + (len(banks) > len(job.widths)))
            passing = max(passing, 4 * n * width)
        if measure.prepares(k) and not (wide and measure.only_grades):
            fixed += layers * rank * rank * back + (layers + 2) * n * rank * (base.cached and not base.held)
            passing = max(passing, 16 * rank * rank)
        passing = max(passing, 8 * rank * rank * measure.needs_square)
    groups = min(len(base.buckets[0]) * len(base.buckets[-1]), job.pairs, 2)
    solver = measure.pair_buffers * (3 if job.accelerator else 1) * side * side + measure.pair_vectors * side

    def plan(rows: int, batch: int, saved: bool = False) -> Plan:
        pairs = batch * (solver * back + 2 * job.shards * side * side)
        blocks = 3 * rows * side * back * (batch * job.shards if together else 1)
        entries = fixed + max(passing, (pairs + blocks) * groups) + 3 * job.pairs * side * side * saved
        return replace(base, rows=rows, batch=batch, together=together, saved=saved, entries=entries)

    rows = n if base.held else min(n, max(2048, base.block // side))
    stacked = base.held or all(job.is_wide(max(widths)) for _, widths in banks)
    together = stacked and (job.accelerator or job.derivative or rows * side <= 2**16)
    # LAPACK's threads spin for a while after a call and slow the products down, so a solver gets long turns.
    wanted = 2**26 if job.accelerator else 2**20 if together else 2**23
    batch = max(1, min(-(-job.pairs // job.devices), wanted // max(side * side, side * rows // 4 * together), 256))
    plans = [plan(rows, batch, saved=True)] * (job.derivative and measure.solves)
    plans += [plan(rows, size) for size in _halvings(batch, 1)]
    return plans + ([] if base.held else [plan(size, 1) for size in _halvings(rows, 32)])


def _kernels(job: Job, measure: Measure, budget: int) -> Plan:
    kernel, back = job.samples**2 * job.shards, 1 + job.derivative
    base = replace(_storage(job, measure, 2 * kernel, budget), route="kernels")
    passing = base.entries + (10 * kernel + 3 * job.samples * job.widest) * back
    held = replace(base, kernels_held=True, entries=passing + (2 * job.layers + len(job.widths[-1])) * kernel * back)
    return _first_that_fits([held, replace(base, entries=passing)], budget)
