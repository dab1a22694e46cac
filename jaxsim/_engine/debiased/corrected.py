"""Debiased CKA through cross-covariances: the sums of plain CKA, corrected by the diagonals of the Gram matrices."""

from dataclasses import dataclass

import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxsim._engine.bank import Bank, map_side
from jaxsim._engine.cross import CrossPlan
from jaxsim._engine.layer import Layer
from jaxsim._engine.plan import Order, PreparedLayers
from jaxsim._engine.problem import ProblemShape
from jaxsim._inputs.pairs import PairArray
from jaxsim._inputs.rows import x_and_y
from jaxsim._linalg.basics import matmul
from jaxsim._linalg.centring import RowMask
from jaxsim._measures.debiased import terms_from_sums, unbiased_core


@dataclass(frozen=True, kw_only=True)
class CorrectedCrossPlan(CrossPlan):
    def run(
        self, problem: ProblemShape, sides: list[list[Bank]], row_mask: RowMask, pairs: PairArray
    ) -> PreparedLayers:
        devices = row_mask.devices
        diagonals = [map_side(banks, Layer.gram_diagonal) for banks in sides]

        def diagonal_products(order: Order) -> Float[Array, "a b"]:
            """Return Σ KᵢᵢLᵢᵢ for all pairs."""
            x, y = x_and_y(diagonals)
            if order is not None:
                y = y[:, order]
            return devices.sum(matmul(x, y.T))

        # Rows that are split among devices are never permuted, so all these collectives come before the plan's loops.
        diagonal_squares = [devices.sum(jnp.sum(diagonal**2, axis=1)) for diagonal in diagonals]
        in_their_own_order = diagonal_products(None)
        plain = self.run_after((diagonal_squares, in_their_own_order), problem, sides, row_mask, pairs)

        summaries = []
        for summary, diagonal_square in zip(plain.summaries, diagonal_squares, strict=True):
            square = unbiased_core(summary.terms, diagonal_square, summary.trace**2, row_mask.count)
            summaries.append(summary._replace(terms=terms_from_sums(square, noise=diagonal_square)))

        def cores(order: Order) -> Array:
            i, j = pairs.T
            x, y = x_and_y(summaries)
            products = in_their_own_order if order is None else diagonal_products(order)
            return unbiased_core(plain.cores(order), products[i, j], x.trace[i] * y.trace[j], row_mask.count)

        return PreparedLayers(cores, summaries)
