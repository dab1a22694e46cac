"""Chooses among the plans that the routes offer. Nothing here touches an array."""

from dataclasses import replace

from jaxsim._engine import cross_plans, heldout_plans, samples, tiles, user_rows
from jaxsim._engine.debiased import grouped
from jaxsim._engine.plan import Plan
from jaxsim._engine.problem import ProblemShape
from jaxsim._limits import allowed_bytes, require_memory, size_text
from jaxsim._measures.adapters import UserCovariance
from jaxsim._warn import warn

_ROUTES = {
    "cross": cross_plans.plans,
    "tiles": tiles.plans,
    "samples": samples.plans,
    "user rows": user_rows.plans,
    "held out": heldout_plans.plans,
    "groups": grouped.plans,
}
_ROUNDING = 1.06  # A message may round a size such as 1.0 MiB down by 5%, and the rounded size must be enough too.


def make_plan(problem: ProblemShape, route: str | None = None) -> Plan:
    """Return the cheapest plan that fits the user's limit, and among equals the first.

    With no limit the budget is only an aim: a plan may take f times as much, if it is more than f times as fast.
    """
    plans = _offers(problem, route)
    input_bytes = problem.samples * problem.columns * problem.itemsize
    limit = allowed_bytes(problem.memory_limit, input_bytes, problem.hardware.capacity)
    if problem.memory_limit is None and not problem.may_refuse:
        limit = max(limit, _least_bytes(plans, problem))
    if _least_bytes(plans, problem) > limit:
        _refuse(problem, route, limit)

    def within(size: int) -> list[Plan]:
        return [plan for plan in plans if plan.entries * problem.itemsize <= size]

    def cost_with_penalty(plan: Plan) -> float:
        return plan.cost * max(1, plan.entries / problem.budget)

    fitting = within(problem.memory_limit or problem.hardware.ceiling)
    if not fitting:
        # The user gave no limit and every plan is above the ceiling, so any plan that is not refused may serve.
        fitting = within(limit)
    plan = min(fitting, key=cost_with_penalty)
    needed = (plan.entries + plan.storage.uncounted) * problem.itemsize
    if problem.memory_limit and needed > problem.memory_limit:
        warn(
            f"The derivative of {_described(problem)} keeps a few copies of the layers, and may take "
            f"{size_text(needed)}, which is above memory_limit ({size_text(problem.memory_limit)})."
        )
    return plan


def _offers(problem: ProblemShape, route: str | None) -> list[Plan]:
    """Return the plans of every route, or only those of the `route` that is named."""
    offers = []
    for name, plans_of_route in _ROUTES.items():
        if route in (None, name):
            offers += plans_of_route(problem)
    return offers


def _least_bytes(plans: list[Plan], problem: ProblemShape) -> int:
    return min(plan.entries for plan in plans) * problem.itemsize


def _refuse(problem: ProblemShape, route: str | None, limit: int) -> None:
    """Raise an error that names a limit which would be enough."""
    remedy = "Raise the memory_limit of jaxsim.pairwise (--memory-limit), or use fewer samples, features or layers."
    needed = _sufficient_limit(problem, route, limit)
    if problem.measure.derivatives and not problem.derivative:
        # Under `grad` this refusal comes before the derivative is planned, so it must speak for that too.
        with_derivative = _sufficient_limit(replace(problem, derivative=True), route, limit)
        if problem.is_loss:
            needed = max(needed, with_derivative)
        elif with_derivative > needed:
            remedy += f" A derivative needs about {size_text(with_derivative)}."
    measure = problem.measure
    if isinstance(measure, UserCovariance) and not measure.may_factor and problem.widest > problem.samples:
        remedy += " Only a measure with the invariances 'rotation' and 'padding' can do without d x d matrices."
    require_memory(needed, limit, _described(problem), remedy)


def _sufficient_limit(problem: ProblemShape, route: str | None, limit: int) -> int:
    """Return a limit under which the problem is not refused. Plans grow with the limit, so each size is tried."""
    needed = _least_bytes(_offers(problem, route), problem)
    while needed > limit:
        under_that_limit = _least_bytes(_offers(replace(problem, memory_limit=needed), route), problem)
        if under_that_limit <= needed / _ROUNDING:
            break
        needed = int(under_that_limit * _ROUNDING**2)
    return needed


def _described(problem: ProblemShape) -> str:
    return f"{problem.measure.name} with {problem.samples:,} samples and up to {problem.widest:,} features a layer"
