"""The work behind `jaxsim.gram`.

A Gram matrix is written as K = AAᵀ, and its factor A stands in for the features.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int

from jaxsim._devices import Devices
from jaxsim._hardware import Hardware
from jaxsim._linalg.axes import psd_factor
from jaxsim._linalg.basics import clip_keeping_gradient, eps, gram, matmul, safe_divide, safe_sqrt, sum_squares
from jaxsim._linalg.centring import RowMask, center, double_center
from jaxsim._linalg.spectra import Basis, without_null
from jaxsim._measures.base import LayerMoments, MomentMeasure, Summary, Sums
from jaxsim._measures.bounds import Envelope, envelope_of, participation
from jaxsim._measures.bures import NBS, ProcrustesDistance, RefinedCore, refined_gap
from jaxsim._measures.cka import CKA
from jaxsim._measures.guards import differentiable, warn_of_second_derivatives
from jaxsim._measures.rbf import RbfCKA
from jaxsim._measures.rsa import RSA
from jaxsim._measures.sqrt_cka import SqrtCKA
from jaxsim._moments.score import compared

# A centred kernel is all noise if it lies within this many rounding errors of the largest entry before centring.
_NOISE_ROUNDINGS = 4


@jax.jit
@partial(jnp.vectorize, signature="(n,n)->(n,n)")
def centred(k: Float[Array, "n n"]) -> Float[Array, "n n"]:
    """Double-centre each kernel. A result that is all rounding error becomes exactly 0."""
    centred_k = double_center(k, RowMask.of(None, len(k)))
    is_noise = jnp.abs(centred_k).max() <= _NOISE_ROUNDINGS * eps(k) * jnp.abs(k).max()
    return jnp.where(jnp.isfinite(k).all() & is_noise, 0, centred_k)


@jax.jit
@partial(jnp.vectorize, signature="(n,d)->(n,n)")
def linear(x: Float[Array, "n d"]) -> Float[Array, "n n"]:
    """Return the centred linear kernel of each layer, or all NaN for a layer that is not finite."""
    layer = center(x, RowMask.of(None, len(x)))
    return jnp.where(layer.finite, gram(layer.rows) * layer.scale * layer.scale, jnp.nan)


@jax.jit
def rbf(x: Float[Array, "... n d"], measure: RbfCKA) -> Float[Array, "... n n"]:
    """Return the centred Gaussian kernel of each layer, or all NaN for a layer that has none."""

    @partial(jnp.vectorize, signature="(n,d)->(n,n)")
    def kernel_of(layer: Float[Array, "n d"]) -> Float[Array, "n n"]:
        row_mask = RowMask.of(None, len(layer))
        k = measure.describe(center(layer, row_mask).rows, row_mask)
        return jnp.where(jnp.any(k != 0), k, jnp.nan)

    return kernel_of(x)


@jax.jit
def rsa(k: Float[Array, "... n n"], l: Float[Array, "... n n"], measure: RSA) -> Float[Array, "..."]:
    """Return the correlation of the entries above the diagonals of `k` and `l`."""

    @partial(jnp.vectorize, signature="(n,n)->(n,n)")
    def unit_comparable(matrix: Float[Array, "n n"]) -> Float[Array, "n n"]:
        is_above_diagonal = ~jnp.tri(len(matrix), dtype=bool)
        entries = jnp.where(is_above_diagonal, matrix, 0)
        if measure.compare != "cosine":
            # The ranks need entries that are not negative, and a correlation ignores the shift.
            entries -= lax.stop_gradient(entries.min())
        comparable = measure.comparable(entries, is_above_diagonal)
        norm = safe_sqrt(sum_squares(comparable))
        is_defined = jnp.isfinite(entries).all() & (norm > 0)
        return jnp.where(is_defined, safe_divide(comparable, norm), jnp.nan)

    k, l = differentiable((k, l), measure)
    unit_k, unit_l = jnp.broadcast_arrays(unit_comparable(k), unit_comparable(l))
    cosine = jnp.sum(unit_k * unit_l, axis=-1).sum(axis=-1)
    return clip_keeping_gradient(cosine, -1, 1)


class Kernel(NamedTuple):
    """A kernel that is ready to be scored. The compiler drops the fields that a score does not use.

    Attributes:
        entries: The kernel K, divided by its largest entry. It is all zeros if any entry is not finite.
        factor: The graded factor A of those entries.
        summary: The summary that CKA would give of a layer with this kernel.
    """

    entries: Float[Array, "n n"]
    factor: Float[Array, "n n"]
    summary: Summary


def _prepared_kernel(k: Float[Array, "n n"], should_centre: bool) -> Kernel:
    if should_centre:
        k = centred(k)
    finite = jnp.isfinite(k).all()
    k = jnp.where(finite, k, 0)
    largest = lax.stop_gradient(jnp.abs(k).max())
    k = k * safe_divide(1, largest)
    summary = Summary(scale=safe_sqrt(largest), finite=finite, trace=jnp.trace(k), terms=sum_squares(k))
    return Kernel(entries=k, factor=psd_factor(k), summary=summary)


@partial(jax.jit, static_argnums=(0, 1))
def over_leading_axes(
    score: Callable[[Kernel, Kernel, Hardware], Any],
    should_centre: bool,
    hardware: Hardware,
    k: Float[Array, "... n n"],
    l: Float[Array, "... n n"],
) -> Any:
    """Apply `score` to each pair of kernels, with the leading axes of `k` and `l` broadcast against each other.

    The kernels are prepared before they are broadcast, so that each is factored only once.
    """
    prepare = partial(_prepared_kernel, should_centre=should_centre)
    shape = np.broadcast_shapes(k.shape[:-2], l.shape[:-2])
    if not shape:
        return score(prepare(k), prepare(l), hardware)

    k_stack = k.reshape(-1, *k.shape[-2:])
    l_stack = l.reshape(-1, *l.shape[-2:])
    prepared = jax.vmap(prepare)(jnp.concatenate([k_stack, l_stack]))

    def one_for_each_pair(leading_shape: tuple[int, ...], start: int) -> Kernel:
        """Broadcast and flatten one argument's kernels, which stand in `prepared` from `start` on."""
        indices = start + np.arange(math.prod(leading_shape)).reshape(leading_shape)
        pair_indices = np.broadcast_to(indices, shape).ravel()
        return jax.tree.map(lambda field: field[pair_indices], prepared)

    k_of_pairs = one_for_each_pair(k.shape[:-2], start=0)
    l_of_pairs = one_for_each_pair(l.shape[:-2], start=len(k_stack))
    scores = jax.vmap(score)(k_of_pairs, l_of_pairs, hardware)
    return jax.tree.map(lambda values: values.reshape(shape), scores)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class _Factor(LayerMoments):
    """A kernel's factor, as a measure sees a layer. Its columns are the layer's principal components."""

    columns: Float[Array, "n n"]

    def covariance(self, axes: Float[Array, "n r"] | None = None) -> Float[Array, "r r"]:
        columns = self.columns if axes is None else matmul(self.columns, axes)
        return gram(columns.T)

    def spectrum(self) -> tuple[Float[Array, " n"], Float[Array, "n n"]]:
        s = lax.stop_gradient(safe_sqrt(jnp.sum(self.columns**2, axis=0)))
        return s, jnp.eye(len(s), dtype=s.dtype)

    def basis(self) -> Basis:
        """Return the plain spectrum, since a kernel does not show the units of the features."""
        s, v = self.spectrum()
        return Basis(values=without_null(s), vectors=v, units=jnp.ones_like(s))


def _samples(k: Kernel) -> Int[Array, ""]:
    """Return the number of samples, but at least 2: without centring, a 1 x 1 kernel has a score too."""
    return jnp.int32(max(len(k.entries), 2))


def _sums(measure: MomentMeasure, k: Kernel, l: Kernel, hardware: Hardware) -> Sums:
    """Run the measure on the factors of one pair of kernels, and return its sums without the axis of pairs."""
    sums = compared(
        measure,
        layers=[_Factor(k.factor), _Factor(l.factor)],
        summary=jax.tree.map(lambda *entries: jnp.stack(entries), k.summary, l.summary),
        crosses=[matmul(k.factor.T, l.factor)],
        pairs=[(0, 1)],
        samples=_samples(k),
        hardware=hardware,
        is_graded=True,
    )
    return Sums(core=sums.core[0], x=sums.x.take(0), y=sums.y.take(0), samples=sums.samples)


# The functions below each score one pair of kernels. `over_leading_axes` calls them all with the same arguments.


def cka(k: Kernel, l: Kernel, hardware: Hardware) -> Float[Array, ""]:
    core = jnp.sum(k.entries * l.entries)
    return CKA().score(Sums(core=core, x=k.summary, y=l.summary, samples=_samples(k)))


def sqrt_cka(k: Kernel, l: Kernel, hardware: Hardware) -> Float[Array, ""]:
    return SqrtCKA().score(_sums(SqrtCKA(), k, l, hardware))


def nbs(k: Kernel, l: Kernel, hardware: Hardware, undefined: float = np.nan) -> Float[Array, ""]:
    return NBS().score(_sums(NBS(), k, l, hardware), undefined)


def fidelity(k: Kernel, l: Kernel, hardware: Hardware) -> Float[Array, ""]:
    """Return NBS · √(tr K) · √(tr L), in the kernels' original scale."""
    root_trace_k = safe_sqrt(k.summary.trace) * k.summary.scale
    root_trace_l = safe_sqrt(l.summary.trace) * l.summary.scale
    return nbs(k, l, hardware, undefined=0) * root_trace_k * root_trace_l


def bures_distance(k: Kernel, l: Kernel, hardware: Hardware) -> Float[Array, ""]:
    """Return the Procrustes distance of the two factors, with a small gap 1 − NBS refined."""

    def unit_factors() -> list[Array]:
        return [kernel.factor * safe_divide(1, safe_sqrt(sum_squares(kernel.factor))) for kernel in (k, l)]

    measure = ProcrustesDistance()
    sums = _sums(measure, k, l, hardware)
    gap = refined_gap(sums.core, unit_factors, Devices())
    return measure.score(sums._replace(core=RefinedCore(nbs=sums.core, gap=gap)))


def envelope(k: Kernel, l: Kernel, hardware: Hardware) -> Envelope:
    return envelope_of(
        cka(k, l, hardware),
        nbs(k, l, hardware),
        _sqrt_cka_that_only_warns(k, l, hardware),
        (_rank(k), _rank(l)),
        participation(k.summary) * participation(l.summary),
    )


def _rank(k: Kernel) -> Int[Array, ""]:
    """Count the columns of the factor that are not zero. Those at the level of rounding error are zero already."""
    return jnp.any(k.factor != 0, axis=0).sum(dtype=jnp.int32)


class _UnguardedSqrtCKA(SqrtCKA):
    """Square-root CKA that claims second derivatives, so that the engine does not refuse them."""

    derivatives = 2


def _sqrt_cka_that_only_warns(k: Kernel, l: Kernel, hardware: Hardware) -> Float[Array, ""]:
    """Return `sqrt_cka`, with a warning in place of the error under a second derivative.

    The envelope's other fields have second derivatives, and an error would refuse those too.
    """
    k_factor, l_factor = warn_of_second_derivatives((k.factor, l.factor), "The envelope's sqrt_cka")
    sums = _sums(_UnguardedSqrtCKA(), k._replace(factor=k_factor), l._replace(factor=l_factor), hardware)
    return SqrtCKA().score(sums)
