"""A plan that has prepared its layers, and can give the sums of their pairs."""

import jax.numpy as jnp
import numpy as np

from jaxsim._engine.bank import Bank
from jaxsim._engine.plan import Order, Plan
from jaxsim._engine.problem import ProblemShape
from jaxsim._inputs.pairs import PairArray
from jaxsim._inputs.rows import x_and_y
from jaxsim._linalg.centring import RowMask
from jaxsim._measures.base import Sums


class Comparison:
    """Runs a plan: the constructor does the work of the layers, and `sums` that of the pairs.

    The compiler drops whatever a measure's score does not read.
    """

    def __init__(
        self, problem: ProblemShape, plan: Plan, sides: list[list[Bank]], row_mask: RowMask, pairs: PairArray
    ) -> None:
        self.problem = problem
        self.plan = plan
        self.row_mask = row_mask
        self.pairs = pairs
        # A layer is not compared with itself if the measure knows that score.
        self._is_diagonal = np.zeros(len(pairs), bool)
        if len(sides) == 1 and problem.measure.diagonal is not None:
            self._is_diagonal = pairs[:, 0] == pairs[:, 1]
        self._prepared = plan.run(problem, sides, row_mask, pairs[~self._is_diagonal])

    def sums(self, order: Order = None) -> Sums:
        """Return the sums of each pair, with the rows of y taken in this `order`."""
        x_summary, y_summary = x_and_y(self._prepared.summaries)
        x = x_summary.take(self.pairs[:, 0])
        y = y_summary.take(self.pairs[:, 1])
        if not self._is_diagonal.any():
            return Sums(self._prepared.cores(order), x, y, self.row_mask.count)
        core = jnp.zeros_like(x.scale)
        if not self._is_diagonal.all():
            core = core.at[np.flatnonzero(~self._is_diagonal)].set(self._prepared.cores(order))
        return Sums(core, x, y, self.row_mask.count, same=self._is_diagonal)
