"""A layer of which only XᵀX is known, in the form that a measure's `prepare` reads."""

from dataclasses import dataclass

import jax
from jax import lax
from jaxtyping import Array, Float

from jaxsim._linalg.axes import psd_factor
from jaxsim._linalg.basics import matmul
from jaxsim._linalg.spectra import Basis, basis_of_moments, correlations
from jaxsim._linalg.svd import svd
from jaxsim._measures.base import LayerMoments


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Covariance(LayerMoments):
    matrix: Float[Array, "d d"]

    def covariance(self, axes: Float[Array, "d r"] | None = None) -> Float[Array, "r r"]:
        if axes is None:
            return self.matrix
        return matmul(axes.T, matmul(self.matrix, axes))

    def spectrum(self) -> tuple[Float[Array, " d"], Float[Array, "d d"]]:
        # The matrix is factored as correlations, so that a few huge features do not drown the others.
        matrix, units = correlations(lax.stop_gradient(self.matrix))
        _, s, vt = svd(psd_factor(matrix).T * units[None])
        return s, vt.T

    def basis(self) -> Basis:
        return basis_of_moments(lax.stop_gradient(self.matrix))
