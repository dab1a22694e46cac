"""The polar factor UVᵀ of C = USVᵀ, by iterations of matrix products."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from jaxsim._hardware import Hardware
from jaxsim._linalg.basics import Algorithm, eps, matmul, safe_divide, safe_sqrt, sum_squares, unbatched
from jaxsim._linalg.svd import svd
from jaxsim._linalg.symmetric import gram_by_triangle, inverse_above_identity

# So many first steps use the more accurate of two fast products. Rounding drowns the singular values that are still
# small, and after these steps such values weigh too little in the nuclear norm to matter.
_ACCURATE_STEPS = 6
# A step's scaling is chosen as if no singular value were below this (see `_scalings`).
_MIN_LOWER_BOUND = 0.05
# `polar` takes singular values down to these fractions of ‖C‖ to 1.
_SMALLEST_IN_FLOAT32 = 1e-11
_SMALLEST_IN_FLOAT64 = 1e-20
# `plain_polar` goes down to this one in float32. DistilGPT-2 against GPT-2 has 2e-8 with 4,096 rows, and 6e-11 with
# 800, which these steps take near enough to 1.
_SMALLEST_IF_PLAIN = 1e-10
# A rational step is chosen as if no singular value were below this. With 1e-4, its inverse would lose a digit more.
_MIN_RATIONAL_BOUND = 1e-3
# The rational steps go on until every singular value is this near to 1.
_RATIONAL_TOLERANCE = 1e-6
# Below this size, the cubic steps take under a millisecond, and they are more accurate and compile sooner.
_MIN_RATIONAL_SIZE = 64
# At full precision, `polar` has converged if Q − QQᵀQ is within this many rounding errors for each row.
_CONVERGENCE_TOLERANCE = 8


def _scalings(smallest: float, tolerance: float) -> list[float]:
    """Return scalings α for steps x ← αx (3 − α²x²) / 2 that take all of [smallest, 1] to within `tolerance` of 1.

    The best α for [l, 1] sends both ends to the same value. While l is tiny, that would crush the largest singular
    values and lose their digits, so α is chosen as if l were at least `_MIN_LOWER_BOUND`.
    """
    scalings = []
    while 1 - smallest > tolerance:
        low = max(smallest, _MIN_LOWER_BOUND)
        alpha = (3 / (1 + low + low * low)) ** 0.5
        scalings.append(alpha)
        smallest *= alpha * (3 - (alpha * smallest) ** 2) / 2
    return scalings


def _normalised(c: Float[Array, "i j"]) -> Float[Array, "i j"]:
    """Scale `c` to Frobenius norm 1, so that no singular value exceeds 1."""
    return safe_divide(c, safe_sqrt(sum_squares(c)))


def _newton_schulz(
    c: Float[Array, "i j"], smallest: float, early: Algorithm = None, late: Algorithm = None, is_graded: bool = True
) -> Float[Array, "i j"]:
    """Take every singular value of `c` in [smallest, 1] to 1, by the Newton–Schulz iteration. Zeros stay zero.

    The first steps multiply by the algorithm `early`, and the later ones by `late`, which may be less accurate. If
    `early` is None, all steps run at full precision. So does the first one unless `c` `is_graded`: it shrinks the few
    huge singular values, and a fast product would spread their rounding error over all the others.
    """
    if c.shape[0] > c.shape[1]:
        return _newton_schulz(c.T, smallest, early, late, is_graded).T
    scalings = jnp.asarray(_scalings(smallest, tolerance=2 * eps(c)), c.dtype)
    identity = jnp.eye(c.shape[0], dtype=c.dtype)

    def step(q: Array, alpha: Array, algorithm: Algorithm) -> Array:
        if algorithm is None:
            return matmul(1.5 * alpha * identity - 0.5 * alpha**3 * matmul(q, q.T), q)
        # A fast product rounds its operands, so the identity stays out of it.
        return 1.5 * alpha * q - 0.5 * alpha**3 * matmul(matmul(q, q.T, algorithm), q, algorithm)

    def run_steps(q: Array, alphas: Array, algorithm: Algorithm) -> Array:
        q, _ = lax.scan(lambda q, alpha: (step(q, alpha, algorithm), None), q, alphas)
        return q

    if early is None:
        return run_steps(c, scalings, algorithm=None)
    if not is_graded:
        c = step(c, scalings[0], algorithm=None)
        scalings = scalings[1:]
    # Each step squares the bias that the one before left, so the last two steps are more and more precise.
    if early == late:
        q = run_steps(c, scalings[:-1], early)
    else:
        q = run_steps(c, scalings[:_ACCURATE_STEPS], early)
        q = run_steps(q, scalings[_ACCURATE_STEPS:-2], late)
        q = step(q, scalings[-2], early)
    return step(q, scalings[-1], algorithm=None)


def rough_polar(c: Float[Array, "i j"], hardware: Hardware) -> Float[Array, "i j"]:
    """Return enough of the polar factor Q for ⟨Q, C⟩ to be the nuclear norm. C need not come from graded factors."""
    return _newton_schulz(_normalised(c), smallest=eps(c) / 4, early=hardware.three_pass, late=hardware.one_pass)


@partial(jax.custom_jvp, nondiff_argnums=(1,))
def polar(c: Float[Array, "i j"], algorithm: Algorithm = None) -> Float[Array, "i j"]:
    """Return the polar factor of a product of two graded factors (see `axes`).

    Such a product holds singular values far below eps·‖C‖ to full relative accuracy, and each weighs as much in the
    polar factor as the largest. An SVD loses them, but the iteration does not.
    """
    smallest = _SMALLEST_IN_FLOAT32 if c.dtype == jnp.float32 else _SMALLEST_IN_FLOAT64
    if algorithm is not None:
        # One round covers the whole range, since an accelerator would wait for the host to decide on a second round.
        return _newton_schulz(_normalised(c), smallest, early=algorithm, late=algorithm)
    if c.shape[0] > c.shape[1]:
        return polar(c.T).T

    # A round covers half of the range's orders of magnitude, which is enough for most layers. A singular value that
    # is still on its way to 1 shows in Q − QQᵀQ, and calls for the second round.
    def run_round(state: tuple[Array, int, Any]) -> tuple[Array, int, Array]:
        q, rounds, _ = state
        q = _newton_schulz(q, smallest**0.5)
        rounds = rounds + 1
        residual = sum_squares(q - matmul(matmul(q, q.T), q))
        is_unconverged = residual > len(q) * (_CONVERGENCE_TOLERANCE * eps(q)) ** 2
        return q, rounds, (rounds < 2) & is_unconverged

    def needs_round(state: tuple[Array, int, Any]) -> Array:
        _, _, should_continue = state
        return should_continue

    q, _, _ = lax.while_loop(needs_round, run_round, (_normalised(c), 0, jnp.any(c != 0)))
    return q


@polar.defjvp
def _polar_jvp(algorithm: Algorithm, primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    (c,) = primals
    (dc,) = tangents
    return polar(c, algorithm), polar_tangent(c, dc)


@partial(jax.custom_jvp, nondiff_argnums=(1,))
def plain_polar(c: Float[Array, "i j"], hardware: Hardware) -> Float[Array, "i j"]:
    """Return the polar factor of a plain product XᵀY, well enough for a gradient within 1e-3.

    Nearly all of the error of an SVD comes from the SVD itself, and not from the rounding of C. An iteration avoids it,
    and needs neither graded factors nor a solver of the device's library.
    """
    if c.dtype != jnp.float32:
        return polar(c)
    if hardware.batches or min(c.shape) < _MIN_RATIONAL_SIZE:
        fast = hardware.three_pass
        return _newton_schulz(_normalised(c), _SMALLEST_IF_PLAIN, early=fast, late=fast, is_graded=False)
    return unbatched(_by_rational_steps, _normalised(c))


@plain_polar.defjvp
def _plain_polar_jvp(hardware: Hardware, primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    (c,) = primals
    (dc,) = tangents
    return plain_polar(c, hardware), polar_tangent(c, dc)


def _rational_weights() -> list[tuple[float, float, float]]:
    """Return a, b and c for steps x ← x (a + bx²) / (1 + cx²) that take all of [`_SMALLEST_IF_PLAIN`, 1] to 1.

    These are the weights of QDWH (Nakatsukasa, Bai and Gygi 2010).
    """
    weights = []
    smallest = _SMALLEST_IF_PLAIN
    while 1 - smallest > _RATIONAL_TOLERANCE:
        square = max(smallest, _MIN_RATIONAL_BOUND) ** 2
        gamma = (4 * (1 - square) / square**2) ** (1 / 3)
        root = (1 + gamma) ** 0.5
        a = root + (8 - 4 * gamma + 8 * (2 - square) / (square * root)) ** 0.5 / 2
        b = (a - 1) ** 2 / 4
        c = a + b - 1
        weights.append((a, b, c))
        smallest *= (a + b * smallest**2) / (1 + c * smallest**2)
    return weights


def _by_rational_steps(matrix: Float[Array, "i j"]) -> Float[Array, "i j"]:
    """Take the singular values of a matrix of norm 1 to 1, in under a third of the time of the cubic steps.

    Each step inverts I + c QQᵀ, which suits a CPU but not tensor cores.
    """
    if matrix.shape[0] > matrix.shape[1]:
        return _by_rational_steps(matrix.T).T
    identity = jnp.eye(len(matrix), dtype=matrix.dtype)

    def step(q: Array, weights: Array) -> tuple[Array, None]:
        a, b, c = weights
        inverse = inverse_above_identity(identity + c * gram_by_triangle(q))
        return matmul(b / c * identity + (a - b / c) * inverse, q), None

    q, _ = lax.scan(step, matrix, jnp.asarray(_rational_weights(), matrix.dtype))
    return q


def settled_polar(c: Float[Array, "i j"]) -> Float[Array, "i j"]:
    """Return the polar factor of a constant `c`, with every singular value at 0 or 1.

    The iteration goes so far that not even the singular values that rounding errors made are left in between.
    """
    return _newton_schulz(_normalised(c), smallest=eps(c) ** 3.5)


def polar_tangent(c: Float[Array, "i j"], dc: Float[Array, "i j"]) -> Float[Array, "i j"]:
    """Return the derivative of the polar factor of C in the direction dC, at constant rank.

    With F = Uᵀ dC V it is U [(Fᵢⱼ − Fⱼᵢ) / (sᵢ + sⱼ)] Vᵀ + (I − UUᵀ) dC V S⁻¹ Vᵀ for a tall C. No term
    divides by a difference, so repeated singular values are harmless.
    """
    if c.shape[0] < c.shape[1]:
        return polar_tangent(c.T, dc.T).T
    u, s, vt = svd(c)
    s = jnp.where(s > eps(c) * s[0], s, 0)
    dc_v = matmul(dc, vt.T)
    f = matmul(u.T, dc_v)
    inside_range = matmul(u, (f - f.T) * safe_divide(1, s[:, None] + s[None, :]))
    outside_range = (dc_v - matmul(u, f)) * safe_divide(1, s)[None, :]
    return matmul(inside_range + outside_range, vt)


@jax.custom_jvp
def orthonormal_polar(c: Float[Array, "i j"]) -> Float[Array, "i j"]:
    """Return `polar(c)`, completed to be orthonormal along its shorter side if C lacks full rank."""
    u, _, vt = svd(polar(c))
    return matmul(u, vt)


@orthonormal_polar.defjvp
def _orthonormal_polar_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    (c,) = primals
    (dc,) = tangents
    return orthonormal_polar(c), polar_tangent(c, dc)
