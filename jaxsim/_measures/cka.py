"""The CKA family: scores whose core is the inner product of two centred kernels."""

from dataclasses import dataclass

import jax.numpy as jnp
from jax import lax
from jax.tree_util import register_static
from jaxtyping import Array, Bool, Float

from jaxsim._devices import Devices
from jaxsim._linalg.axes import inverse_root_weights
from jaxsim._linalg.basics import divide, eps, gram, matmul, root, with_value
from jaxsim._measures.base import Measure, Moments, Sums


@register_static
@dataclass(frozen=True)
class CKA(Measure):
    name = "cka"
    routes = ("tiles", "cross", "kernels")
    needs_square = True

    def kernel(self, x: Float[Array, "n d"], keep: Bool[Array, " n"], devices: Devices) -> Float[Array, "n n"]:
        k = gram(x)
        if not self.unbiased:
            return k
        offsets = u_offsets(jnp.diagonal(k), keep.sum())
        k = k + offsets[:, None] + offsets[None, :]
        return jnp.where(keep[:, None] & keep[None, :] & ~jnp.eye(len(k), dtype=bool), k, 0)

    def finish(self, sums: Sums) -> tuple[Array, Array]:
        return _cosine(sums.core, sums.x.square, sums.y.square, -1 if self.unbiased else 0)


@register_static
@dataclass(frozen=True)
class DebiasedCKA(CKA):
    name = "debiased_cka"
    min_rows = 4
    unbiased = True


@register_static
@dataclass(frozen=True)
class ChanceCKA(CKA):
    name = "cka_chance"

    def finish(self, sums: Sums) -> tuple[Array, Array]:
        expected = divide(sums.x.trace * sums.y.trace, (sums.samples - 1).astype(sums.core.dtype))
        return super().finish(sums._replace(core=expected))


@register_static
@dataclass(frozen=True)
class SqrtCKA(Measure):
    """With Z = X (XᵀX)^(−¼), ZZᵀ is K^½, so the core is that of CKA on Z."""

    name = "sqrt_cka"

    def prepares(self, side: int) -> bool:
        return True

    def prepare(self, layer: Moments) -> Float[Array, "d d"]:
        _, s, vt = jnp.linalg.svd(layer.triangle())
        s = jnp.where(s > 4 * eps(s) * s[0], s, 0)
        return matmul(vt.T, inverse_root_weights(layer.covariance(vt.T), s))

    def finish(self, sums: Sums) -> tuple[Array, Array]:
        return _cosine(sums.core, sums.x.trace, sums.y.trace, 0)


def _cosine(core: Array, x: Array, y: Array, low: float) -> tuple[Array, Array]:
    norms = root(x) * root(y)
    value = divide(core, norms)
    return with_value(value, jnp.where((core == x) & (core == y), 1, jnp.clip(value, low, 1))), norms > 0


def u_offsets(diagonal: Float[Array, " n"], count: Array) -> Float[Array, " n"]:
    """u such that Kᵢⱼ + uᵢ + uⱼ, off the diagonal, is the U-centred form of a centred K."""
    n = jnp.maximum(count, 3).astype(diagonal.dtype)
    return (diagonal - diagonal.sum() / (2 * (n - 1))) / (n - 2)


def unbiased_core(core: Array, diagonals: Array, traces: Array, count: Array) -> Array:
    """The inner product of U-centred kernels, from tr KL, Σ Kᵢᵢ Lᵢᵢ and tr K · tr L."""
    n = jnp.maximum(count, 3).astype(core.dtype)
    return core - n / (n - 2) * diagonals + traces / (n - 1) / (n - 2)


def unbiased_square(square: Array, diagonals: Array, count: Array, *, from_entries: bool) -> Array:
    """0 where a U-centred kernel is all rounding error, as for one-hot rows or a lone outlier.

    U-centring the entries leaves an error of order eps in each. `unbiased_core` leaves one in the sum.
    """
    noise = (8 * eps(square)) ** 2 * count.astype(square.dtype) if from_entries else 64 * eps(square)
    return jnp.where(square > noise * lax.stop_gradient(diagonals), square, 0)


def double_center(k: Float[Array, "n m"], keep: Bool[Array, " n"], devices: Devices) -> Float[Array, "n m"]:
    """Centre this device's rows of a kernel over the counted rows and columns."""
    counted = keep[:, None] & devices.gather(keep)[None, :]
    count = jnp.maximum(devices.sum(keep.sum()), 1).astype(k.dtype)
    k = jnp.where(counted, k, 0)
    k = jnp.where(counted, k - k.sum(axis=1, keepdims=True) / count, 0)
    return jnp.where(counted, k - devices.sum(k.sum(axis=0, keepdims=True)) / count, 0)
