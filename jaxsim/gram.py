"""The measures for users who hold kernels. Every function broadcasts over leading axes.

With `center=False` the matrices are taken as they are, and may be any that are positive semi-definite.
A float32 Gram matrix has lost the directions below 3e-4 of a layer's largest, so the functions of
representations are more accurate where the features are at hand.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from jaxsim._devices import Devices
from jaxsim._engine.bank import Counted
from jaxsim._engine.bank import center as center_rows
from jaxsim._inputs.kernels import as_features, as_kernels
from jaxsim._linalg.axes import inverse_root_weights, psd_factor
from jaxsim._linalg.basics import divide, eps, gram, matmul, root, sum_squares
from jaxsim._measures.base import Summary, Sums
from jaxsim._measures.bounds import Envelope, envelope_of, participation
from jaxsim._measures.bures import NBS, ProcrustesDistance, method_on_accelerator, refined_gap
from jaxsim._measures.cka import CKA, SqrtCKA, double_center
from jaxsim._measures.rbf import RbfCKA, rbf_measure

__all__ = ["bures_distance", "center", "cka", "envelope", "fidelity", "linear", "nbs", "rbf", "sqrt_cka"]

Kernel = Float[Array, "... samples samples"]
Score = Float[Array, "..."]


def linear(x: Any) -> Kernel:
    """XXᵀ for `x` of shape (..., samples, features) with its columns centred. All NaN if `x` is not finite. Costs n²d.

    >>> linear(np.array([[1.0], [3.0]]))
    Array([[ 1., -1.],
           [-1.,  1.]], dtype=float32)
    """
    return _kernel(as_features(x), CKA())


def rbf(x: Any, *, bandwidth: float = 1.0) -> Kernel:
    """The centred kernel of `jaxsim.rbf_cka`. All NaN where the median distance is 0. Costs n²d.

    >>> rbf(np.random.default_rng(0).normal(size=(3, 10, 4))).shape
    (3, 10, 10)
    """
    return _kernel(as_features(x), rbf_measure(bandwidth))


def center(k: Any) -> Kernel:
    """HKH with H = I − 11ᵀ/n. A result that is all rounding error, as for a constant kernel, is exactly 0.

    >>> center(np.eye(2))
    Array([[ 0.5, -0.5],
           [-0.5,  0.5]], dtype=float32)
    """
    return _center(*as_kernels(True, k=k))


def cka(k: Any, l: Any, *, center: bool = True) -> Score:
    """tr(KL) / (‖K‖‖L‖), from 0 to 1 and unchanged by scaling. NaN for a zero kernel. Costs n².

    >>> round(float(cka(np.diag([1.0, 0.0]), np.eye(2), center=False)), 4)
    0.7071
    """
    return _score(_cka, center, *as_kernels(center, k=k, l=l))


def sqrt_cka(k: Any, l: Any, *, center: bool = True) -> Score:
    """tr(K^½ L^½) / √(tr K tr L), from 0 to `nbs` and unchanged by scaling. NaN for a zero kernel. Costs n³.

    >>> round(float(sqrt_cka(np.diag([4.0, 1.0]), np.eye(2), center=False)), 4)
    0.9487
    """
    return _score(_sqrt_cka, center, *as_kernels(center, k=k, l=l))


def fidelity(k: Any, l: Any, *, center: bool = True) -> Score:
    """tr (K^½ L K^½)^½: neither squared nor normalised, and 0 for a zero kernel. Costs n³.

    One eigendecomposition a kernel gives K = AAᵀ and L = BBᵀ, and the fidelity is ‖AᵀB‖*. At a singular
    kernel the derivative holds for changes that keep the rank.

    >>> round(float(fidelity(np.diag([4.0, 1.0]), np.eye(2), center=False)), 4)
    3.0
    """
    return _score(_fidelity, center, *as_kernels(center, k=k, l=l))


def nbs(k: Any, l: Any, *, center: bool = True) -> Score:
    """`fidelity` / √(tr K tr L), from 0 to 1 and unchanged by scaling. NaN for a zero kernel. Costs n³.

    >>> round(float(nbs(np.diag([4.0, 1.0]), np.eye(2), center=False)), 4)
    0.9487
    """
    return _score(_nbs, center, *as_kernels(center, k=k, l=l))


def bures_distance(k: Any, l: Any, *, center: bool = True) -> Score:
    """√(tr K + tr L − 2 `fidelity`): the Procrustes distance of any features with these kernels. Costs n³.

    From 0 up, and 0 below 1e-5 of the features' size in float32. A zero kernel gives the root of the other's trace.

    >>> round(float(bures_distance(np.diag([4.0, 1.0]), np.eye(2), center=False)), 4)
    1.0
    """
    return _score(_bures_distance, center, *as_kernels(center, k=k, l=l))


def envelope(k: Any, l: Any, *, center: bool = True) -> Envelope:
    """`jaxsim.envelope` for kernels. A rank counts the eigenvalues above rounding error. Costs n³.

    >>> int(envelope(np.diag([4.0, 0.0]), np.eye(2), center=False).rank_x)
    1
    """
    return _score(_envelope, center, *as_kernels(center, k=k, l=l))


@jax.jit
@partial(jnp.vectorize, signature="(n,n)->(n,n)")
def _center(k: Array) -> Array:
    centred = double_center(k, jnp.ones(len(k), bool), Devices())
    return jnp.where(jnp.isfinite(k).all() & (jnp.abs(centred).max() <= 4 * eps(k) * jnp.abs(k).max()), 0, centred)


@jax.jit
def _kernel(x: Array, measure: CKA) -> Array:
    def one(x: Array) -> Array:
        counted = Counted(None, len(x), Devices())
        x, scale, finite = center_rows(x, counted)
        k = measure.kernel(x, counted.mask, counted.devices)
        if isinstance(measure, RbfCKA):
            return jnp.where(jnp.any(k != 0), k, jnp.nan)
        return jnp.where(finite, k * scale * scale, jnp.nan)

    return jnp.vectorize(one, signature="(n,d)->(n,n)")(x)


class _Prepared(NamedTuple):
    """A kernel divided by its largest entry. The compiler drops the fields that a score does not use."""

    kernel: Float[Array, "n n"]
    factor: Float[Array, "n n"]
    summary: Summary


def _prepare(k: Array, center: bool) -> _Prepared:
    k = _center(k) if center else k
    finite = jnp.isfinite(k).all()
    k = jnp.where(finite, k, 0)
    largest = lax.stop_gradient(jnp.abs(k).max())
    k = k * divide(1, largest)
    return _Prepared(k, psd_factor(k), Summary(root(largest), finite, jnp.trace(k), sum_squares(k)))


@partial(jax.jit, static_argnums=(0, 1))
def _score(f: Callable[[_Prepared, _Prepared], Any], center: bool, k: Array, l: Array) -> Any:
    """`f` over the leading axes, with each kernel prepared once."""
    shape = np.broadcast_shapes(k.shape[:-2], l.shape[:-2])
    if not shape:
        return f(_prepare(k, center), _prepare(l, center))

    # One batch for both: two batched LAPACK calls at once can deadlock JAX 0.10 on a CPU with few cores.
    stacks = [x.reshape(-1, *x.shape[-2:]) for x in (k, l)]
    each = jax.vmap(partial(_prepare, center=center))(jnp.concatenate(stacks))

    def spread(x: Array, start: int) -> _Prepared:
        places = start + np.arange(np.prod(x.shape[:-2], dtype=int)).reshape(x.shape[:-2])
        return jax.tree.map(lambda field: field[np.broadcast_to(places, shape).ravel()], each)

    return jax.tree.map(lambda values: values.reshape(shape), jax.vmap(f)(spread(k, 0), spread(l, len(stacks[0]))))


def _sums(core: Array, k: _Prepared, l: _Prepared) -> Sums:
    return Sums(core, k.summary, l.summary, jnp.int32(max(len(k.kernel), 2)))


def _cka(k: _Prepared, l: _Prepared) -> Array:
    return CKA().score(_sums(jnp.sum(k.kernel * l.kernel), k, l))


def _sqrt_cka(k: _Prepared, l: _Prepared) -> Array:
    def half(a: Array) -> Array:
        return matmul(a, inverse_root_weights(gram(a.T), lax.stop_gradient(root(jnp.sum(a * a, axis=0)))))

    return SqrtCKA().score(_sums(sum_squares(matmul(half(k.factor).T, half(l.factor))), k, l))


def _bures_sums(k: _Prepared, l: _Prepared) -> Sums:
    n = len(k.kernel)
    solver = NBS(solvers=("svd", method_on_accelerator(n)))
    traces = k.summary.trace * l.summary.trace
    return _sums(solver.compare(matmul(k.factor.T, l.factor)[None], traces[None])[0], k, l)


def _nbs(k: _Prepared, l: _Prepared) -> Array:
    return NBS().score(_bures_sums(k, l))


def _fidelity(k: _Prepared, l: _Prepared) -> Array:
    x, y = (root(side.summary.trace) * side.summary.scale for side in (k, l))
    return NBS().score(_bures_sums(k, l), undefined=0) * x * y


def _bures_distance(k: _Prepared, l: _Prepared) -> Array:
    def factors() -> list[Array]:
        return [side.factor * divide(1, root(sum_squares(side.factor))) for side in (k, l)]

    sums = _bures_sums(k, l)
    return ProcrustesDistance().score(sums._replace(gap=refined_gap(sums.core, factors, Devices())))


def _envelope(k: _Prepared, l: _Prepared) -> Envelope:
    x, y = (jnp.any(side.factor != 0, axis=0).sum(dtype=jnp.int32) for side in (k, l))
    ratios = participation(k.summary) * participation(l.summary)
    return envelope_of(_cka(k, l), _nbs(k, l), _sqrt_cka(k, l), (x, y), ratios)
