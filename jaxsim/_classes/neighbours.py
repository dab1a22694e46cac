"""The entropy of the labels among each sample's nearest neighbours, and its exact chance level."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.scipy.special import entr
from jaxtyping import Array, Float

from jaxsim._classes.scatter import Classes, Directions
from jaxsim._engine.layer import Blocks
from jaxsim._linalg.basics import divide, matmul

_SCORES = 2**22  # similarities held at once


def entropies(directions: Directions, classes: Classes, sizes: tuple[int, ...]) -> Float[Array, "k samples"]:
    """One search serves every size. NaN for rows that do not count, and for a size that is too large."""
    x, bias = _search_space(directions, classes)
    n, keep = len(x), classes.counted.mask
    blocks = Blocks.of(n, max(_SCORES // n, 256))
    most = max([size for size in sizes if size < n], default=1)

    def block(i: Array) -> Array:
        own = blocks.start(i) + jnp.arange(blocks.size)
        scores = matmul(blocks.cut(x, i), x.T) + bias[None]
        _, nearest = lax.top_k(jnp.where(own[:, None] == jnp.arange(n)[None], -jnp.inf, scores), most)
        # A slice directly after top_k would make the compiler sort whole rows instead.
        labels = classes.codes[nearest]
        return jnp.stack([_entropy(labels[:, :size], len(classes.sizes), x.dtype) for size in sizes])

    found = jax.vmap(blocks.join, in_axes=1)(lax.map(block, jnp.arange(blocks.count)))
    defined = (np.array(sizes) < classes.counted.count) & classes.usable & directions.usable
    return jnp.where(defined[:, None] & keep[None], found, jnp.nan)


def _search_space(directions: Directions, classes: Classes) -> tuple[Float[Array, "n d"], Float[Array, " n"]]:
    """Vectors and a bias such that xᵢ·xⱼ + biasⱼ orders the j as the cosine does.

    Where all rows point nearly the same way, their cosines round to a few values near 1. The distances of
    the unit vectors give the same order, and keep their digits once the mean is removed.
    """
    unit, counted = lax.stop_gradient(directions.unit), classes.counted
    mean = divide(unit.sum(axis=0), counted.count.astype(unit.dtype))
    narrow = (jnp.sum(mean * mean) > 0.9) & ~directions.zero.any()
    x = unit - jnp.where(narrow, mean, 0)[None]
    return x, jnp.where(counted.mask, jnp.where(narrow, -jnp.sum(x * x, axis=1) / 2, 0), -jnp.inf)


def _entropy(labels: Array, classes: int, dtype: np.dtype) -> Float[Array, " samples"]:
    size = labels.shape[1]
    counts = jax.vmap(lambda row: jnp.bincount(row, length=classes))(labels)
    bits = (entr(np.arange(size + 1) / size) / np.log(2)).astype(dtype)
    return jnp.minimum(bits[counts].sum(axis=1), float(np.log2(min(classes, size))))


def chance_entropy(classes: Classes, sizes: tuple[int, ...], dtype: np.dtype) -> Float[Array, " k"]:
    """The mean entropy under shuffled labels: a class's count among k neighbours is hypergeometric."""
    n, members = classes.counted.count, classes.sizes[:, None]

    def expected(k: int) -> Array:
        m = np.arange(k + 1)[None]
        possible = (m <= members) & (k - m <= n - members)
        # Ratios of successive probabilities stay accurate in float32, where factorials of n would not.
        step = (members - m + 1).astype(dtype) * (k - m + 1) / ((n - members - k + m).astype(dtype) * m)
        logs = jnp.where(possible & (m > 0) & (k - m < n - members), jnp.log(step), 0).cumsum(axis=1)
        chances = jax.nn.softmax(jnp.where(possible, logs, -jnp.inf), axis=1)
        return jnp.where((k < n) & classes.usable, jnp.sum(chances * entr(m / k)) / np.log(2), jnp.nan)

    samples = classes.counted.samples
    return jnp.stack([expected(k) if k < samples else jnp.array(jnp.nan) for k in sizes]).astype(dtype)
