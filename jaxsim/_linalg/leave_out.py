"""The residuals of a ridge fit on rows that it has not seen, without fitting again.

Let H be the hat matrix of a ridge fit with an intercept, so that E = (I − H)Y are its residuals on all rows. A fit that
leaves out the group g has the residuals (I − H)gg⁻¹ Eg on that group. For X = USVᵀ and each penalty λ, I − H is held as

    κ (I − 11ᵀ/n) + Z diag(w) Zᵀ,

in one of two forms.

    κ = 1, Z = XV, w = −1 / (s² + λ)    This subtracts the fit from the identity. It serves a tall layer.
    κ = 0, Z = U,  w = λ / (s² + λ)     This needs U to span all centred vectors. Nothing cancels in it, so it keeps its
                                        digits where the fit is nearly exact, as that of a wide layer is.

The rows come in *bins* of equal size, each of which holds one or more whole groups.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jax.scipy.linalg import cho_solve
from jaxtyping import Array, Bool, Float

from jaxsim._linalg.basics import eps, fused_sum, matmul, pad_to, qr, safe_divide, unbatched
from jaxsim._linalg.centring import RowMask
from jaxsim._linalg.spectra import without_null
from jaxsim._linalg.svd import svd

# A residual's relative error is a few times its entry of `LeftOut.errors`. Above the first of these values it is
# better found by fitting again. Above the second it is useless.
DOUBTFUL_ERROR = 2**-12
USELESS_ERROR = 2**-8
# The error of `QuadraticForm` stays within this many roundings of its terms.
_FORM_ROUNDINGS = 8


class Penalties(NamedTuple):
    """The κ and the w of each penalty. Indexing every field gives those of one."""

    identity: Float[Array, "*penalties"]
    weights: Float[Array, "*penalties r"]


def tall_penalties(s: Float[Array, " r"], shifts: Float[Array, " penalties"], samples: Array) -> Penalties:
    """Return κ and w for Z = XV, from the singular values and the values of λ."""
    squares = without_null(s)[None] ** 2
    shifts = shifts[:, None]
    subtracting = jnp.where(squares > 0, -safe_divide(1, squares + shifts), 0)
    # A mask can leave so few rows that the layer spans them. Z / s is then the U of the second form, and is accurate
    # enough if the penalty is below every s².
    spans_all_rows = jnp.sum(squares > shifts, axis=1) >= samples - 1
    direct = safe_divide(-subtracting * shifts, squares)
    return Penalties(
        identity=jnp.where(spans_all_rows, 0, 1).astype(s.dtype),
        weights=jnp.where(spans_all_rows[:, None], direct, subtracting),
    )


def wide_form(x: Float[Array, "n d"], row_mask: RowMask) -> tuple[Float[Array, " n"], Float[Array, "n n"]]:
    """Return the singular values and Z = U, for a centred layer that has about as many features as rows, or more."""
    n, d = x.shape
    square = qr(x.T, mode="r").T if d > n else pad_to(x, n)
    u, s, _ = svd(square)
    # The null space holds the vector of ones, which the intercept fits exactly, and the masked rows. Both are removed.
    u = row_mask.zero_masked(u)
    u = row_mask.zero_masked(u - safe_divide(u.sum(axis=0, keepdims=True), row_mask.count.astype(u.dtype)))
    return s, u


def wide_penalties(s: Float[Array, " n"], shifts: Float[Array, " penalties"]) -> Penalties:
    """Return κ and w for Z = U, from the singular values and the values of λ."""
    weights = safe_divide(shifts[:, None], without_null(s)[None] ** 2 + shifts[:, None])
    return Penalties(identity=jnp.zeros_like(shifts), weights=weights)


class LeftOut(NamedTuple):
    """What a fit needs of some bins of x to predict each of their groups from all other rows.

    Attributes:
        z: The rows of Z. Places that hold no counted row are zero.
        inverses: The blocks (I − H)gg⁻¹ of each penalty and bin.
        errors: For each penalty and place, the condition of its block times the machine epsilon. It is large where a
            group has a direction to itself, since the fit to all rows is then nearly exact on that group.
    """

    z: Float[Array, "bins m r"]
    inverses: Float[Array, "penalties bins m m"]
    errors: Float[Array, "penalties bins m"]

    @staticmethod
    def of(
        z: Float[Array, "bins m r"], same_group: Bool[Array, "bins m m"], penalties: Penalties, samples: Array
    ) -> "LeftOut":
        """`same_group` marks the pairs of counted rows that are in one group. `samples` counts the rows of all bins."""
        identity = jnp.eye(z.shape[1], dtype=z.dtype)[None]
        centring = identity - safe_divide(1, samples.astype(z.dtype))

        def invert(penalty: Penalties) -> tuple[Array, Array]:
            blocks = penalty.identity * centring + _times(z * penalty.weights[None, None], z.mT)
            blocks = jnp.where(same_group, blocks, 0)
            # The rounding error of a block is in proportion to the terms that it was summed from.
            magnitude = jnp.maximum(penalty.identity, blocks.max(axis=(1, 2)))
            inverses = jnp.where(same_group, _inverse(jnp.where(same_group, blocks, identity)), 0)
            conditions = jnp.diagonal(inverses, axis1=1, axis2=2) * magnitude[:, None]
            return inverses, jnp.nan_to_num(conditions * eps(z), nan=jnp.inf, posinf=jnp.inf)

        inverses, errors = lax.map(invert, penalties)
        # A group that holds all rows leaves none to fit.
        return LeftOut(z, inverses, jnp.where((same_group.sum(axis=2) < samples)[None], errors, jnp.inf))

    @property
    def is_reliable(self) -> Bool[Array, " penalties"]:
        return jnp.all(self.errors < USELESS_ERROR, axis=(1, 2))

    def without(self, places: Bool[Array, "bins m"]) -> "LeftOut":
        """Make the residuals of these whole groups 0. Their rows stay in the fits for all other groups."""
        inverses = jnp.where(places[None, :, :, None], 0, self.inverses)
        return LeftOut(self.z, inverses, jnp.where(places[None], 0, self.errors))


def residuals(
    z: Float[Array, "bins m r"],
    inverses: Float[Array, "bins m m"],
    penalty: Penalties,
    y: Float[Array, "bins m e"],
    cross: Float[Array, "r e"],
) -> Float[Array, "bins m e"]:
    """Return the held-out residuals of these rows of Y, under one penalty. `cross` is ZᵀY over all rows."""
    in_sample = penalty.identity * y + _rows_times(z, penalty.weights[:, None] * cross)
    return _times(inverses, in_sample)


class QuadraticForm(NamedTuple):
    """The sum of the squared held-out residuals as a function of Y, with three large products for all penalties.

    With B the inverses, C = ZᵀY and W = diag(w), the residuals are κBY + BZWC. Their squared norm is

        ⟨κB², YYᵀ + 2 ZW (YCᵀ)ᵀ⟩ + ⟨(BZW)ᵀ BZW, CCᵀ⟩,

    and the fields are the two matrices on the left. Since B has only blocks, so need the matrices beside it.
    """

    of_rows: Float[Array, "penalties bins m m"]
    of_cross: Float[Array, "penalties r r"]

    @staticmethod
    def of(left_out: LeftOut, penalties: Penalties) -> "QuadraticForm":
        def of_penalty(step: tuple[Array, Penalties]) -> QuadraticForm:
            b, penalty = step
            bzw = lax.collapse(_times(b, left_out.z * penalty.weights[None, None]), 0, 2)
            return QuadraticForm(of_rows=penalty.identity * _times(b, b), of_cross=matmul(bzw.T, bzw))

        return lax.map(of_penalty, (left_out.inverses, penalties))

    def squared_residuals(
        self, z: Float[Array, "bins m r"], penalties: Penalties, y: Float[Array, "bins m e"], cross: Float[Array, "r e"]
    ) -> tuple[Float[Array, " penalties"], Float[Array, " penalties"]]:
        """Return the squared norms, and bounds on their rounding errors, which are large where the terms cancel."""
        cross_products = matmul(cross, cross.T)
        own = _inner_products(self.of_rows, _times(y, y.mT)[None])
        mixed = _inner_products(self.of_rows, _weighted_blocks(z, penalties.weights, _rows_times(y, cross.T)))
        fitted = _inner_products(self.of_cross, cross_products[None])

        # The last term can also cancel within itself, and its diagonal shows by how much.
        diagonal = matmul(jnp.diagonal(self.of_cross, axis1=1, axis2=2), jnp.diagonal(cross_products))
        return jnp.maximum(own + 2 * mixed + fitted, 0), _FORM_ROUNDINGS * eps(y) * (own + diagonal)


def _weighted_blocks(
    z: Float[Array, "bins m r"], weights: Float[Array, "penalties r"], t: Float[Array, "bins m r"]
) -> Float[Array, "penalties bins m m"]:
    """Return the blocks of Z diag(w) Tᵀ for each penalty. For bins of one row, one thin product gives them all."""
    if z.shape[1] == 1:
        return matmul(weights, (z * t)[:, 0].T)[:, :, None, None]
    return lax.map(lambda w: matmul(z * w[None, None], t.mT), weights)


def _inner_products(x: Float[Array, "penalties *shape"], y: Float[Array, "_ *shape"]) -> Float[Array, " penalties"]:
    """Return an inner product for each penalty. Summing the last axis first keeps each sum short."""
    return fused_sum(x * y, x.ndim - 1).reshape(len(x), -1).sum(axis=1)


def _rows_times(x: Float[Array, "bins m j"], matrix: Float[Array, "j k"]) -> Float[Array, "bins m k"]:
    return matmul(lax.collapse(x, 0, 2), matrix).reshape(*x.shape[:2], -1)


def _times(x: Float[Array, "bins m j"], y: Float[Array, "bins j k"]) -> Float[Array, "bins m k"]:
    """Multiply the matrices of each bin. Bins of one row need no matrix product, which would be slow for them."""
    if x.shape[1] > 1:
        return matmul(x, y)
    return jnp.sum(x.mT * y, axis=1, keepdims=True)


def _inverse(blocks: Float[Array, "bins m m"]) -> Float[Array, "bins m m"]:
    """Invert positive definite matrices. Any other matrix gives NaN or infinity."""
    if blocks.shape[1] == 1:
        return 1 / jnp.maximum(blocks, 0)

    def by_cholesky(matrices: Array) -> Array:
        identity = jnp.broadcast_to(jnp.eye(matrices.shape[-1], dtype=matrices.dtype), matrices.shape)
        return cho_solve((jnp.linalg.cholesky(matrices), True), identity)

    return unbatched(by_cholesky, blocks)
