"""What every route supplies: plans to choose from, each of which can run itself."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from jaxtyping import Array, Float, Int

from jaxsim._engine.bank import Bank
from jaxsim._engine.problem import ProblemShape
from jaxsim._engine.storage import Storage
from jaxsim._inputs.pairs import PairArray
from jaxsim._linalg.basics import ceil_div
from jaxsim._linalg.centring import RowMask
from jaxsim._measures.base import Summary

Order = Int[Array, " samples"] | None
"""A permutation of the rows of y, or None for their own order."""

_HALF_SPEED = 128  # rows. A product over so few spends as long on memory as on arithmetic


class PreparedLayers(NamedTuple):
    """What a plan returns, once it has done the work that needs only one layer."""

    cores: Callable[[Order], Float[Array, " pairs"]]
    """Does the work of the pairs. A permutation test calls it many times."""
    summaries: list[Summary]
    """One for each side, or one for each role."""


@dataclass(frozen=True, kw_only=True)
class Plan:
    storage: Storage
    entries: int
    """The estimated working memory, with that of the storage."""
    cost: float
    """The estimated operations. A pass over memory counts as what a product does in the same time."""

    @property
    def suits_vmap(self) -> bool:
        """Whether several orders of the rows may be mapped over. A plan that skips work at run time could not then."""
        return True

    def run(
        self, problem: ProblemShape, sides: list[list[Bank]], row_mask: RowMask, pairs: PairArray
    ) -> PreparedLayers:
        raise NotImplementedError


def halvings(start: int, least: int) -> list[int]:
    """Return `start`, half of it, and so on down to `least`."""
    sizes = [start]
    while sizes[-1] > least:
        sizes.append(max(ceil_div(sizes[-1], 2), least))
    return sizes


def slowdown(rows: int, best: int) -> float:
    """Return how much slower products are over so many `rows` at a time than over the `best` number."""
    return (1 + _HALF_SPEED / rows) / (1 + _HALF_SPEED / best)
