"""The nuclear norm ‖C‖* by each method, and its derivative rule."""

from functools import partial

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from jaxsim._linalg.basics import eps
from jaxsim._linalg.polar import newton_schulz, polar
from jaxsim._linalg.tridiagonal import tridiagonal_norm

Batch = Float[Array, "pairs i j"]
Norms = Float[Array, " pairs"]


def by_svd(c: Batch) -> Norms:
    return jnp.linalg.svdvals(c).sum(-1)


def by_polar(c: Batch) -> Norms:
    """Singular values that the iteration leaves short are too small to change the sum."""
    return jnp.sum(jax.vmap(partial(newton_schulz, smallest=eps(c) / 4))(c) * c, axis=(1, 2))


def by_embedding(c: Batch) -> Norms:
    """The eigenvalues of [[0, C], [Cᵀ, 0]] are ± the singular values, so nothing is squared."""
    upper = jnp.pad(c, ((0, 0), (0, c.shape[2]), (c.shape[1], 0)))
    return jnp.abs(jnp.linalg.eigvalsh(upper + upper.mT)).sum(-1) / 2


def by_tridiagonal(c: Batch, by_rows: bool = False) -> Norms:
    """The fast CPU route, with an SVD for the pairs on which it reports that it lost digits."""
    if min(c.shape[1:]) < 32:
        return by_svd(c)

    def settle(pair: tuple[Array, Array, Array]) -> Array:
        one, value, error = pair
        return lax.cond(error < 64 * eps(c), lambda: value, lambda: by_svd(one))

    return lax.map(settle, (c, *tridiagonal_norm(c, by_rows)))


# A method's solver on a CPU and on an accelerator, where `tridiagonal` is missing or not batched.
_SOLVERS = {
    "svd": (by_svd, by_svd),
    "eigh": (by_tridiagonal, by_embedding),
    "eigh by rows": (partial(by_tridiagonal, by_rows=True), by_embedding),
    "polar": (by_polar, by_polar),
}


@partial(jax.custom_jvp, nondiff_argnums=(1, 2))
def nuclear_norm(c: Batch, on_cpu: str, elsewhere: str) -> Norms:
    """‖C‖* for C = AᵀB with ‖A‖ = ‖B‖ = 1, by the method named for the platform.

    The gradient is the polar factor of C, so no singular vector is ever differentiated. It and the method
    "eigh" need graded factors A and B (see `axes`); "eigh by rows" needs only A, if B is as wide.
    """
    return lax.platform_dependent(c, cpu=_SOLVERS[on_cpu][0], default=_SOLVERS[elsewhere][1])


@nuclear_norm.defjvp
def _nuclear_norm_jvp(
    on_cpu: str, elsewhere: str, primals: tuple[Array], tangents: tuple[Array]
) -> tuple[Array, Array]:
    (c,), (dc,) = primals, tangents
    q = jax.vmap(polar)(c)
    return _inner(c, q), jnp.sum(q * dc, axis=(1, 2))


@jax.custom_jvp
def _inner(c: Batch, q: Batch) -> Norms:
    """The value for free from the polar factor, whose own movement changes nothing."""
    return jnp.sum(q * c, axis=(1, 2))


_inner.defjvps(lambda dc, _, c, q: jnp.sum(q * dc, axis=(1, 2)), None)
