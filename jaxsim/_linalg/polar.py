"""The polar factor UVᵀ of C = USVᵀ, from matrix products alone."""

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from jaxsim._linalg.basics import divide, eps, matmul, root, sum_squares


def _scalings(smallest: float, tolerance: float) -> list[float]:
    """Scalings α for steps x ← αx (3 − α²x²) / 2 that take all of [smallest, 1] to 1.

    The best α for [l, 1] sends both ends to the same value. While l is tiny that would crush the largest
    singular values and lose their digits, so α is chosen as if l were at least 0.05.
    """
    scalings = []
    while 1 - smallest > tolerance:
        low = max(smallest, 0.05)
        scalings.append((3 / (1 + low + low * low)) ** 0.5)
        smallest *= scalings[-1] * (3 - (scalings[-1] * smallest) ** 2) / 2
    return scalings


def newton_schulz(c: Float[Array, "i j"], smallest: float) -> Float[Array, "i j"]:
    """Take every singular value above `smallest`·‖C‖ to 1. Zeros stay zero."""
    if c.shape[0] > c.shape[1]:
        return newton_schulz(c.T, smallest).T
    identity = jnp.eye(c.shape[0], dtype=c.dtype)

    def step(q: Array, alpha: Array) -> tuple[Array, None]:
        return matmul(1.5 * alpha * identity - 0.5 * alpha**3 * matmul(q, q.T), q), None

    scalings = jnp.asarray(_scalings(smallest, 2 * eps(c)), c.dtype)
    return lax.scan(step, divide(c, root(sum_squares(c))), scalings)[0]


@jax.custom_jvp
def polar(c: Float[Array, "i j"]) -> Float[Array, "i j"]:
    """The polar factor of a product of two graded factors (see `axes`).

    Such a product holds singular values far below eps·‖C‖ to full relative accuracy, and each weighs as
    much in the factor as the largest. An SVD loses them; the iteration does not.
    """
    return newton_schulz(c, 1e-11 if c.dtype == jnp.float32 else 1e-20)


def polar_tangent(c: Float[Array, "i j"], dc: Float[Array, "i j"]) -> Float[Array, "i j"]:
    """The derivative of the polar factor at constant rank.

    With F = Uᵀ dC V it is U [(Fᵢⱼ − Fⱼᵢ) / (sᵢ + sⱼ)] Vᵀ + (I − UUᵀ) dC V S⁻¹ Vᵀ for a tall C. No term
    divides by a difference, so repeated singular values are harmless.
    """
    if c.shape[0] < c.shape[1]:
        return polar_tangent(c.T, dc.T).T
    u, s, vt = jnp.linalg.svd(c, full_matrices=False)
    s = jnp.where(s > eps(c) * s[0], s, 0)
    moved = matmul(dc, vt.T)
    f = matmul(u.T, moved)
    inside = matmul(u, (f - f.T) * divide(1, s[:, None] + s[None, :]))
    return matmul(inside + (moved - matmul(u, f)) * divide(1, s)[None, :], vt)


polar.defjvp(lambda primals, tangents: (polar(*primals), polar_tangent(*primals, *tangents)))


@jax.custom_jvp
def orthonormal_polar(c: Float[Array, "i j"]) -> Float[Array, "i j"]:
    """`polar`, completed to be orthonormal along its shorter side where C lacks full rank."""
    u, _, vt = jnp.linalg.svd(polar(c), full_matrices=False)
    return matmul(u, vt)


orthonormal_polar.defjvp(lambda primals, tangents: (orthonormal_polar(*primals), polar_tangent(*primals, *tangents)))
