"""The nuclear norm ‖C‖* by each method, and its derivative rule."""

from dataclasses import dataclass
from functools import partial
from typing import Literal

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from jaxsim._hardware import Hardware
from jaxsim._linalg.basics import eps, unbatched
from jaxsim._linalg.polar import plain_polar, polar, rough_polar
from jaxsim._linalg.svd import singular_values
from jaxsim._linalg.tridiagonal import tridiagonal_norm

Method = Literal["auto", "eigh", "svd", "polar"]
Batch = Float[Array, "pairs i j"]
Norms = Float[Array, " pairs"]

# A matrix with a side shorter than this goes straight to the SVD.
_MIN_TRIDIAGONAL_SIZE = 32
# The tridiagonal form's result is kept if its estimated error is below this multiple of eps.
_TRIDIAGONAL_TOLERANCE = 64


@dataclass(frozen=True)
class Solver:
    """How nuclear norms are computed. The planner chooses it, or else `without_a_plan` does.

    Attributes:
        method: "eigh", "svd" or "polar"; "plain" for `plain_polar`; or "none" for a job that needs no nuclear norm.
        hardware: The hardware that the job is planned for.
        graded: The sides of C = AᵀB that the plan grades (see `axes`): 0 stands for A, and 1 for B.
    """

    method: str
    hardware: Hardware
    graded: tuple[int, ...] = ()

    @staticmethod
    def without_a_plan(method: str | None, hardware: Hardware, is_graded: bool) -> "Solver":
        """Return the solver for a few pairs whose products are formed already, given the measure's `method`."""
        if method == "auto" and not is_graded:
            method = "plain"
        elif method == "auto":
            method = "svd" if hardware.lapack else "polar"
        return Solver(method or "none", hardware, graded=(0, 1) if is_graded else ())

    @property
    def branches(self) -> bool:
        """Whether a branch solves some pairs a second time. Under `vmap`, all pairs would take that branch."""
        return self.method == "eigh" and self.hardware.lapack and bool(self.graded)


def by_svd(c: Float[Array, "*pairs i j"]) -> Float[Array, " *pairs"]:
    """Return the nuclear norms as sums of singular values."""
    return singular_values(c).sum(-1)


def by_embedding(c: Batch) -> Norms:
    """Return the nuclear norms from the eigenvalues of [[0, C], [Cᵀ, 0]].

    Those are ± the singular values of C, so nothing is squared.
    """
    _, num_rows, num_columns = c.shape
    upper = jnp.pad(c, ((0, 0), (0, num_columns), (num_rows, 0)))
    eigenvalues = unbatched(jnp.linalg.eigvalsh, upper + upper.mT)
    return jnp.abs(eigenvalues).sum(-1) / 2


def by_tridiagonal(c: Batch, by_rows: bool) -> Norms:
    """Return the nuclear norms from the tridiagonal form, which is the fast method on a CPU.

    Pairs on which that method reports lost digits are solved again by an SVD. `by_rows` says that only the left factor
    of C is graded.
    """
    if min(c.shape[1:]) < _MIN_TRIDIAGONAL_SIZE:
        return by_svd(c)

    def recompute_if_inaccurate(pair: tuple[Array, Array, Array]) -> Array:
        matrix, norm, error = pair
        return lax.cond(error < _TRIDIAGONAL_TOLERANCE * eps(c), lambda: norm, lambda: by_svd(matrix))

    norms, errors = tridiagonal_norm(c, by_rows)
    return lax.map(recompute_if_inaccurate, (c, norms, errors))


@partial(jax.custom_jvp, nondiff_argnums=(1,))
def nuclear_norm(c: Batch, solver: Solver) -> Norms:
    """Return ‖C‖* for each C = AᵀB with ‖A‖ = ‖B‖ = 1.

    The gradient is the polar factor of C, so no singular vector is ever differentiated. It keeps all its digits
    only with graded factors A and B. The tridiagonal form needs those too, or one of them if both are equally wide.
    """
    if solver.method == "plain":
        return jnp.sum(_polar_factors(c, solver) * c, axis=(1, 2))
    if solver.method == "polar":
        polar_factors = jax.vmap(lambda matrix: rough_polar(matrix, solver.hardware))(c)
        return jnp.sum(polar_factors * c, axis=(1, 2))
    if solver.method == "svd":
        return by_svd(c)
    if not solver.branches:
        return by_embedding(c)
    if solver.graded == (1,):
        c = c.mT  # The tridiagonal form expects a single graded factor on the left.
    on_cpu = partial(by_tridiagonal, by_rows=len(solver.graded) == 1)
    return lax.platform_dependent(c, cpu=on_cpu, default=by_embedding)


@nuclear_norm.defjvp
def _nuclear_norm_jvp(solver: Solver, primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    (c,) = primals
    (dc,) = tangents
    q = _polar_factors(c, solver)
    return _norm_from_polar(c, q), jnp.sum(q * dc, axis=(1, 2))


def _polar_factors(c: Batch, solver: Solver) -> Batch:
    if solver.graded:
        return jax.vmap(lambda matrix: polar(matrix, solver.hardware.three_pass))(c)
    return jax.vmap(lambda matrix: plain_polar(matrix, solver.hardware))(c)


@jax.custom_jvp
def _norm_from_polar(c: Batch, q: Batch) -> Norms:
    """Return ‖C‖* = ⟨Q, C⟩, which comes for free once the polar factor Q is known.

    The change of Q does not change this value to first order, so the derivative ignores it.
    """
    return jnp.sum(q * c, axis=(1, 2))


def _norm_from_polar_tangent(dc: Batch, norms: Norms, c: Batch, q: Batch) -> Norms:
    return jnp.sum(q * dc, axis=(1, 2))


_norm_from_polar.defjvps(_norm_from_polar_tangent, None)
