"""The plans of the route in `heldout.py`, with their estimates of time and memory."""

from dataclasses import dataclass

from jaxsim._engine.heldout import HeldOutPlan, is_wide
from jaxsim._engine.plan import halvings, slowdown
from jaxsim._engine.problem import ProblemShape
from jaxsim._engine.storage import Storage, storages
from jaxsim._inputs.rows import x_and_y
from jaxsim._measures.heldout import HeldOutFit, ProbeAccuracy

# The quadratic form must save this many operations, a tenth of a second's work, to pay for its compilation.
_FORM_OVERHEAD = 1e10
# The kernels of one refit take as long to start as this many operations.
_REFIT_OVERHEAD = 1e7
# A decomposition takes this many square matrices, with the blocks of its QR factorisation.
_DECOMPOSING = 16


def plans(problem: ProblemShape) -> list[HeldOutPlan]:
    measure = problem.measure
    if not isinstance(measure, HeldOutFit):
        return []
    # A column of padding adds to one product for each penalty, in each of its layer's pairs.
    cost_of_column = 2 * problem.samples * problem.shorter_edge * measure.ridge_count * problem.pairs / problem.layers
    offers = []
    for storage in storages(problem, cost_of_column):
        offers += _Estimate(problem, storage).plans()
    return offers


@dataclass(frozen=True)
class _Estimate:
    """The plans that share a storage. Their sizes are those of the widest layer of each side."""

    problem: ProblemShape[HeldOutFit]
    storage: Storage

    def plans(self) -> list[HeldOutPlan]:
        bins = self.problem.measure.groups.count(self.problem.samples)
        form_choices = [False] if isinstance(self.problem.measure, ProbeAccuracy) else [False, True]
        keeping_choices = [False] if self.problem.repeats == 1 else [False, True]
        choices = [(bins, uses_form) for uses_form in form_choices]
        choices += [(block_bins, False) for block_bins in halvings(bins, 1)[1:]]
        closed_forms = [
            HeldOutPlan(
                storage=self.storage,
                entries=self.entries(block_bins, block_bins == bins, uses_form, keeps_fits),
                cost=self.cost(block_bins, block_bins == bins, uses_form, keeps_fits),
                block_bins=block_bins,
                uses_form=uses_form,
                keeps_fits=keeps_fits,
            )
            for block_bins, uses_form in choices
            for keeps_fits in keeping_choices
        ]
        d, *_ = self.sizes
        if is_wide(self.problem.samples, d):
            return closed_forms
        return [*closed_forms, self.refitting_plan(bins)]

    def refitting_plan(self, bins: int) -> HeldOutPlan:
        problem = self.problem
        n = problem.samples
        d, r, e, m, penalties = self.sizes
        decomposing = _DECOMPOSING * r * r + 4 * min(n * d, self.storage.block or n * d)
        comparing = 3 * r * e + m * (3 * d + (penalties + 3) * e)  # ZᵀY, and the group's rows and residuals
        one_fit = 8 * n * d * r + 40 * r**3 + 2 * n * r * e + 2 * penalties * m * r * e + _REFIT_OVERHEAD
        return HeldOutPlan(
            storage=self.storage,
            entries=self.storage.entries + 8 * n + decomposing + comparing,
            cost=problem.pairs * problem.repeats * (len(problem.measure.groups.all_members(n)) + 1) * one_fit,
            block_bins=bins,
            refits_all=True,
        )

    def entries(self, block_bins: int, is_one_block: bool, uses_form: bool, keeps_fits: bool) -> int:
        n = self.problem.samples
        d, r, e, m, penalties = self.sizes
        rows = block_bins * m

        left_out = rows * (r + penalties * (2 * m + 1))  # Z, the inverses before and after `without`, and the errors
        fit = r * r
        if is_one_block:
            fit += left_out
        if uses_form:
            fit += penalties * (2 * rows * m + r * r)  # the form, and the blocks that it is applied to
        if keeps_fits:
            fit *= 1 + len(self.problem.widths[0])  # those of all layers, and the one in use

        decomposing = _DECOMPOSING * r * r
        if is_wide(n, d):
            decomposing += 4 * n * d  # A QR takes four copies of its layer.
        else:
            decomposing += 4 * min(n * d, self.storage.block or n * d)  # a block of rows, read, mixed and factored
            decomposing += 2 * r * e + penalties * m * e  # A refit decomposes too, and then has ZᵀY and its residuals.

        comparing = 3 * r * e  # ZᵀY, its running sum, and its weighted copy
        comparing += 4 * rows * e  # a block of y, its transpose, the fit and the residuals
        comparing += 3 * rows * r + 4 * rows * m  # a block of x, Z weighted and transposed, and one penalty's inversion
        if not is_one_block:
            comparing += left_out
        places = 8 * n  # the row, the group and the error of up to 2n places, and one copy
        return self.storage.entries + places + fit + max(decomposing, comparing)

    def cost(self, block_bins: int, is_one_block: bool, uses_form: bool, keeps_fits: bool) -> float:
        problem = self.problem
        n = problem.samples
        d, r, e, m, penalties = self.sizes
        leaving_out = 2 * n * r * (r + penalties * m) + 2 * penalties * n * m * m  # the blocks, and their inverses

        once_a_layer = 8 * n * d * r + 40 * r**3  # A QR and an SVD run far below the rate of a product.
        once_a_pair = 2 * n * r * e
        if uses_form:
            once_a_layer += 2 * penalties * n * r * (r + m)
            once_a_pair += 2 * r * e * (n + r) + 2 * penalties * n * r * m
        else:
            once_a_pair += 2 * penalties * n * e * (r + m)
        if is_one_block:
            once_a_layer += leaving_out
        else:
            once_a_pair = (once_a_pair + 2 * leaving_out) * slowdown(block_bins * m, n)

        fits = min(len(problem.widths[0]), problem.pairs) * (1 if keeps_fits else problem.repeats)
        cost = fits * once_a_layer + problem.pairs * problem.repeats * once_a_pair
        return cost + _FORM_OVERHEAD if uses_form else cost

    @property
    def sizes(self) -> tuple[int, int, int, int, int]:
        """The width of x, of Z and of y, the size of a bin, and the number of penalties."""
        measure = self.problem.measure
        d, e = map(max, x_and_y(self.problem.widths))
        r = self.problem.samples if is_wide(self.problem.samples, d) else d
        return d, r, e, measure.groups.size, measure.ridge_count
