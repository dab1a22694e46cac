"""The SVD, by an algorithm that keeps small singular values on every platform."""

from functools import partial
from typing import Any

from jax import lax
from jaxtyping import Array, Float

_BATCHED = 32  # up to this size CUDA solves a whole batch in one call, and only by Jacobi


def _accurate(x: Array, vectors: bool) -> Any:
    """CUDA's default up to 1,024 wide is Jacobi, which is far less accurate than QR on a steep spectrum."""
    solve = partial(lax.linalg.svd, full_matrices=False, compute_uv=vectors)
    if max(x.shape[-2:]) <= _BATCHED:
        return solve(x)
    return lax.platform_dependent(x, cuda=partial(solve, algorithm=lax.linalg.SvdAlgorithm.QR), default=solve)


def svd(x: Float[Array, "... i j"]) -> tuple[Float[Array, "... i r"], Float[Array, "... r"], Float[Array, "... r j"]]:
    return _accurate(x, True)


def singular_values(x: Float[Array, "... i j"]) -> Float[Array, "... r"]:
    return _accurate(x, False)
