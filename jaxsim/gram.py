"""The measures for users who hold kernels or distance matrices. Every function broadcasts over leading axes.

With `center=False` the matrices are taken as they are, and may be any that are positive semi-definite.
A float32 Gram matrix has lost the directions below 3e-4 of a layer's largest, so the functions of
representations are more accurate where the features are at hand.
"""

from collections.abc import Callable
from typing import Any

from jaxtyping import Array, Float

from jaxsim._analysis import kernels
from jaxsim._hardware import hardware_of
from jaxsim._inputs.kernels import as_features, as_kernels
from jaxsim._measures.bounds import Envelope
from jaxsim._measures.rbf import RbfCKA
from jaxsim._measures.rsa import RSA, Compare
from jaxsim._types import ArrayInput

__all__ = ["bures_distance", "center", "cka", "envelope", "fidelity", "linear", "nbs", "rbf", "rsa", "sqrt_cka"]

Kernel = Float[Array, "... samples samples"]
Score = Float[Array, "..."]


def linear(x: ArrayInput) -> Kernel:
    """Return the centred linear kernel XXᵀ, where X is `x` with its columns centred.

    For n samples of width d, it costs n²d.

    Args:
        x: Features of shape (..., samples, features). An array with one axis has one feature.

    Returns:
        The kernels, of shape (..., samples, samples). A kernel is all NaN if any of its features is not finite.

    Raises:
        TypeError: If an input is not one array of real numbers.
        ValueError: If `x` is empty, or if the kernels need too much memory.

    >>> linear(np.array([[1.0], [3.0]]))
    Array([[ 1., -1.],
           [-1.,  1.]], dtype=float32)
    """
    return kernels.linear(as_features(x, matrices=1))


def rbf(x: ArrayInput, *, bandwidth: float = 1.0) -> Kernel:
    """Return the centred Gaussian kernel that `jaxsim.rbf_cka` uses.

    The kernel is exp(−D / (2 · bandwidth² · median D)), double-centred, where D holds all n² squared distances between
    the rows. For n samples of width d, it costs n²d.

    Args:
        x: Features of shape (..., samples, features). An array with one axis has one feature.
        bandwidth: The width of the kernel, in median distances. It is positive, and may be traced.

    Returns:
        The kernels, of shape (..., samples, samples). A kernel is all NaN if its median distance is 0, or if any of its
        features is not finite.

    Raises:
        TypeError: If an input is not one array of real numbers.
        ValueError: If `x` is empty or has more than 65,535 samples, if `bandwidth` is not a positive number, or if the
            kernels need too much memory.

    >>> rbf(np.random.default_rng(0).normal(size=(3, 10, 4))).shape
    (3, 10, 10)
    """
    return kernels.rbf(as_features(x, matrices=4), RbfCKA(bandwidth))


def center(k: ArrayInput) -> Kernel:
    """Return the double-centred kernel HKH, where H = I − 11ᵀ/n.

    Args:
        k: A Gram matrix K of shape (..., n, n).

    Returns:
        The centred kernels, in the shape of `k`. One that is all rounding error, as for a constant kernel, is exactly
        0.

    Raises:
        TypeError: If an input is not one array of real numbers.
        ValueError: If the matrices are not square.

    >>> center(np.eye(2))
    Array([[ 0.5, -0.5],
           [-0.5,  0.5]], dtype=float32)
    """
    (matrices,) = as_kernels(center=True, k=k)
    return kernels.centred(matrices)


def cka(k: ArrayInput, l: ArrayInput, *, center: bool = True) -> Score:
    """Return the centred kernel alignment (CKA) of two kernels, tr(KL) / (‖K‖‖L‖).

    Scaling either kernel does not change it. It has first and second derivatives. It costs n².

    Args:
        k: A Gram matrix K of shape (..., n, n).
        l: Another Gram matrix L of the same samples. Its leading axes broadcast with those of `k`.
        center: Whether to double-centre the matrices first. If not, they are taken as they are, and may be any that are
            positive semi-definite.

    Returns:
        The score of each pair, from 0 to 1. It is NaN if a kernel is zero, as a constant one is once centred, or if an
        entry is not finite.

    Raises:
        TypeError: If an input is not one array of real numbers.
        ValueError: If the matrices are not square, differ in size, or have leading axes that do not broadcast.

    >>> round(float(cka(np.diag([1.0, 0.0]), np.eye(2), center=False)), 4)
    0.7071
    """
    return _score(kernels.cka, k, l, center)


def sqrt_cka(k: ArrayInput, l: ArrayInput, *, center: bool = True) -> Score:
    """Return the CKA of the square roots of two kernels, tr(K^½ L^½) / √(tr K tr L).

    It is a lower bound on `nbs`. Scaling either kernel does not change it. It has first derivatives only. It costs n³.

    Args:
        k: A Gram matrix K of shape (..., n, n).
        l: Another Gram matrix L of the same samples. Its leading axes broadcast with those of `k`.
        center: Whether to double-centre the matrices first. If not, they are taken as they are, and may be any that are
            positive semi-definite.

    Returns:
        The score of each pair, from 0 to 1. It is NaN if a kernel is zero, as a constant one is once centred, or if an
        entry is not finite.

    Raises:
        TypeError: If an input is not one array of real numbers.
        ValueError: If the matrices are not square, differ in size, or have leading axes that do not broadcast.
        NotImplementedError: Under a second derivative.

    >>> round(float(sqrt_cka(np.diag([4.0, 1.0]), np.eye(2), center=False)), 4)
    0.9487
    """
    return _score(kernels.sqrt_cka, k, l, center)


def fidelity(k: ArrayInput, l: ArrayInput, *, center: bool = True) -> Score:
    """Return the fidelity of two kernels, tr (K^½ L K^½)^½, which is neither squared nor normalised.

    One eigendecomposition of each kernel gives K = AAᵀ and L = BBᵀ, and the fidelity is ‖AᵀB‖*, the sum of the singular
    values of AᵀB. At a singular kernel, the derivative holds for changes that keep the rank. It costs n³.

    Args:
        k: A Gram matrix K of shape (..., n, n).
        l: Another Gram matrix L of the same samples. Its leading axes broadcast with those of `k`.
        center: Whether to double-centre the matrices first. If not, they are taken as they are, and may be any that are
            positive semi-definite.

    Returns:
        The fidelity of each pair, which is 0 or more. It is 0 if a kernel is zero, and NaN if an entry is not finite.

    Raises:
        TypeError: If an input is not one array of real numbers.
        ValueError: If the matrices are not square, differ in size, or have leading axes that do not broadcast.

    >>> round(float(fidelity(np.diag([4.0, 1.0]), np.eye(2), center=False)), 4)
    3.0
    """
    return _score(kernels.fidelity, k, l, center)


def nbs(k: ArrayInput, l: ArrayInput, *, center: bool = True) -> Score:
    """Return the normalised Bures similarity (NBS) of two kernels, tr (K^½ L K^½)^½ / √(tr K tr L).

    The numerator is the `fidelity`. Scaling either kernel does not change it. At a singular kernel, the derivative
    holds for changes that keep the rank. It costs n³.

    Args:
        k: A Gram matrix K of shape (..., n, n).
        l: Another Gram matrix L of the same samples. Its leading axes broadcast with those of `k`.
        center: Whether to double-centre the matrices first. If not, they are taken as they are, and may be any that are
            positive semi-definite.

    Returns:
        The score of each pair, from 0 to 1. It is NaN if a kernel is zero, as a constant one is once centred, or if an
        entry is not finite.

    Raises:
        TypeError: If an input is not one array of real numbers.
        ValueError: If the matrices are not square, differ in size, or have leading axes that do not broadcast.

    >>> round(float(nbs(np.diag([4.0, 1.0]), np.eye(2), center=False)), 4)
    0.9487
    """
    return _score(kernels.nbs, k, l, center)


def bures_distance(k: ArrayInput, l: ArrayInput, *, center: bool = True) -> Score:
    """Return the Bures distance between two kernels, √(tr K + tr L − 2 tr (K^½ L K^½)^½).

    It equals the Procrustes distance between any features that have these kernels. In float32 it is 0 below 1e-5 of the
    features' size. At a singular kernel, the derivative holds for changes that keep the rank. It costs n³.

    Args:
        k: A Gram matrix K of shape (..., n, n).
        l: Another Gram matrix L of the same samples. Its leading axes broadcast with those of `k`.
        center: Whether to double-centre the matrices first. If not, they are taken as they are, and may be any that are
            positive semi-definite.

    Returns:
        The distance of each pair, which is 0 or more. If one kernel is zero, it is the square root of the other's
        trace. It is NaN if an entry is not finite.

    Raises:
        TypeError: If an input is not one array of real numbers.
        ValueError: If the matrices are not square, differ in size, or have leading axes that do not broadcast.

    >>> round(float(bures_distance(np.diag([4.0, 1.0]), np.eye(2), center=False)), 4)
    1.0
    """
    return _score(kernels.bures_distance, k, l, center)


def envelope(k: ArrayInput, l: ArrayInput, *, center: bool = True) -> Envelope:
    """Return the CKA and NBS of two kernels, with the bounds that CKA and the ranks put on NBS.

    With r the rank, the bounds are CKA / √(r(K) r(L)) ≤ NBS² ≤ min(r(K), r(L)) · CKA, and a tighter pair that also uses
    the participation ratios. A rank counts the eigenvalues above rounding error. It costs n³. For features, use
    `jaxsim.envelope`.

    Args:
        k: A Gram matrix K of shape (..., n, n).
        l: Another Gram matrix L of the same samples. Its leading axes broadcast with those of `k`.
        center: Whether to double-centre the matrices first. If not, they are taken as they are, and may be any that are
            positive semi-definite.

    Returns:
        An `Envelope`, whose fields have an entry for each pair. The scores and the bounds are NaN if a kernel is zero,
        or if an entry is not finite.

    Raises:
        TypeError: If an input is not one array of real numbers.
        ValueError: If the matrices are not square, differ in size, or have leading axes that do not broadcast.

    Warns:
        JaxsimWarning: Under a second derivative, which the field `sqrt_cka` does not have.

    >>> int(envelope(np.diag([4.0, 0.0]), np.eye(2), center=False).rank_x)
    1
    """
    return _score(kernels.envelope, k, l, center)


def rsa(k: ArrayInput, l: ArrayInput, *, compare: Compare = "spearman") -> Score:
    """Return the correlation of two matrices of distances between samples (RDMs), or of their similarities.

    This is the comparison that `jaxsim.rsa` makes once it has the distances. It has no gradient with "spearman", and
    otherwise first and second derivatives.

    Args:
        k: A matrix of shape (..., n, n). Only the entries above its diagonal are read.
        l: Another of the same samples, whose leading axes broadcast with those of `k`.
            `scipy.spatial.distance.squareform` makes such a matrix from a vector of distances.
        compare: How the entries are compared: "spearman" (with ties averaged), "pearson" or "cosine".

    Returns:
        The correlation of each pair, from −1 to 1. It is NaN if an entry is not finite, or if equal entries leave no
        correlation.

    Raises:
        TypeError: If an input is not one array of real numbers.
        ValueError: If the matrices are not square, differ in size, or have leading axes that do not broadcast, or if
            `compare` is not one of its choices.
        NotImplementedError: Under any derivative, if `compare` is "spearman".

    >>> places = np.arange(5.0)
    >>> distances = abs(places[:, None] - places[None])
    >>> round(float(rsa(distances, distances**2)), 4), round(float(rsa(distances, distances**2, compare="pearson")), 4)
    (1.0, 0.9807)
    """
    k_matrices, l_matrices = as_kernels(center=False, k=k, l=l)
    return kernels.rsa(k_matrices, l_matrices, RSA(compare=compare))


def _score(score_of_pair: Callable[..., Any], k: ArrayInput, l: ArrayInput, center: bool) -> Any:
    """Check the user's kernels, and apply a function that scores one pair over their leading axes."""
    k_matrices, l_matrices = as_kernels(center, k=k, l=l)
    hardware = hardware_of([k_matrices, l_matrices])
    return kernels.over_leading_axes(score_of_pair, center, hardware, k_matrices, l_matrices)
