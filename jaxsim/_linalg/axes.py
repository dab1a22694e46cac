"""Graded factors: A with AAᵀ = XXᵀ whose columns fall in size like the singular values of X.

A few huge directions hold most of a real layer's variance. In the layer's own coordinates their rounding
error lands on every entry of XᵀY; in graded coordinates each entry of AᵀB has an error of its own size.
"""

import jax
import jax.numpy as jnp
import jax.scipy.linalg
from jax import lax
from jaxtyping import Array, Float

from jaxsim._linalg.basics import divide, eps, gram, matmul, root, sum_squares


def eigen_axes(covariance: Float[Array, "d d"]) -> Float[Array, "d d"]:
    return jnp.linalg.eigh(covariance)[1][:, ::-1]


def _pivoted_axes(covariance: Float[Array, "d d"]) -> Float[Array, "d d"]:
    return jax.scipy.linalg.qr(covariance, pivoting=True)[0]


def graded_axes(covariance: Float[Array, "d d"]) -> Float[Array, "d d"]:
    """A rotation V that makes XV graded. It is a constant: no measure changes under any rotation.

    Pivoted QR grades as well as `eigh` in half the time, but only CPUs have it. Dead units are sorted last,
    where they stay unmixed and so get a zero gradient.
    """
    order = jnp.argsort(-jnp.diagonal(lax.stop_gradient(covariance)))
    covariance = lax.stop_gradient(covariance)[order][:, order]
    return lax.platform_dependent(covariance, cpu=_pivoted_axes, default=eigen_axes)[jnp.argsort(order)]


def eigen_row_space(x: Float[Array, "n d"]) -> tuple[Float[Array, "n n"], Float[Array, "d n"]]:
    q, r = jnp.linalg.qr(x.T)
    axes = eigen_axes(gram(r))
    return matmul(r.T, axes), matmul(q, axes)


def _pivoted_row_space(x: Float[Array, "n d"]) -> tuple[Float[Array, "n n"], Float[Array, "d n"]]:
    q, r, order = jax.scipy.linalg.qr(x.T, mode="economic", pivoting=True)
    return r.T[jnp.argsort(order)], q


@jax.custom_jvp
def row_space(x: Float[Array, "n d"]) -> tuple[Float[Array, "n n"], Float[Array, "d n"]]:
    """The graded factor A = XV of a wide X, and the orthonormal basis V of its rows.

    Directions that hold only rounding error are zero in both.
    """
    a, v = lax.platform_dependent(x, cpu=_pivoted_row_space, default=eigen_row_space)
    real = jnp.sum(a * a, axis=0, keepdims=True) > eps(x) ** 2 * sum_squares(a)
    return jnp.where(real, a, 0), jnp.where(real, v, 0)


@row_space.defjvp
def _row_space_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[tuple[Array, Array], tuple[Array, Array]]:
    # Let V follow the row space without turning inside it: dV = (I − VVᵀ) dXᵀ A⁺ᵀ. Then X dV = 0, so
    # dA = dX V. A gradient never uses dV, but without it second derivatives would be wrong.
    (x,), (dx,) = primals, tangents
    a, v = row_space(x)
    da = matmul(dx, v)
    return (a, v), (da, matmul(dx.T - matmul(v, da.T), _pseudo_inverse(a).T))


def _pseudo_inverse(a: Float[Array, "n n"]) -> Float[Array, "n n"]:
    with jax.default_matmul_precision("highest"):
        return jnp.linalg.pinv(a, rtol=4 * eps(a))


@jax.custom_jvp
def psd_factor(k: Float[Array, "n n"]) -> Float[Array, "n n"]:
    """The graded factor of a positive semi-definite K.

    The most negative eigenvalue shows the size of the rounding error; eigenvalues of that size are dropped.
    So are all below 8·eps·λmax if a gap sets them apart, as in a matrix of low rank. The usual cut at
    n·eps·λmax would drop most of a real layer.
    """
    values, vectors = jnp.linalg.eigh(k)
    unit = eps(k) * values[-1]
    gap = ~jnp.any((values > 8 * unit) & (values < 256 * unit))
    noise = jnp.maximum(jnp.where(gap, 8 * unit, unit / 4), -1.5 * values[0])
    return (vectors * root(jnp.where(values > noise, values, 0))[None, :])[:, ::-1]


@psd_factor.defjvp
def _psd_factor_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    # dA = (I − ½AA⁺) dK A⁺ᵀ solves dA Aᵀ + A dAᵀ = dK for every dK that keeps the rank.
    a = psd_factor(*primals)
    inverse = _pseudo_inverse(a)
    moved = matmul((tangents[0] + tangents[0].T) / 2, inverse.T)
    return a, moved - matmul(a, matmul(inverse, moved)) / 2


@jax.custom_jvp
def inverse_root_weights(covariance: Float[Array, "r r"], s: Float[Array, " r"]) -> Float[Array, "r r"]:
    """W with WWᵀ = G^(−½), for a covariance G that is diag(s²) at this point but may move off the diagonal."""
    return jnp.diag(divide(1, root(s)))


@inverse_root_weights.defjvp
def _inverse_root_weights_jvp(primals: tuple[Array, Array], tangents: tuple[Array, Array]) -> tuple[Array, Array]:
    # d(G^(−½))ᵢⱼ = −dGᵢⱼ / (sᵢ sⱼ (sᵢ + sⱼ)), and dW takes half of it.
    covariance, s = primals
    weights = _last_derivative(inverse_root_weights(covariance, s))
    w = jnp.diagonal(weights)
    return weights, -0.5 * tangents[0] * (w * w)[:, None] * divide(w[None, :], s[:, None] + s[None, :])


@jax.custom_jvp
def _last_derivative(x: Array) -> Array:
    return x


@_last_derivative.defjvp
def _last_derivative_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    raise NotImplementedError("sqrt_cka has first derivatives only; cka and nbs have second derivatives.")
