"""Keeps the layers of a running loss near their first size, which a score that ignores scale would not do."""

import math

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxsim._linalg.basics import safe_divide
from jaxsim._moments.moments import Contents, Moments, Products
from jaxsim._training.pooled import surrogate
from jaxsim._types import Scalar

# A layer that is within a factor of 1.5 of its first size gets the score's own gradient. From a factor of 2 on, it gets
# none of the part that would take it further away.
_FREE_GROWTH = math.log(1.5)
_HELD_GROWTH = math.log(2)
# A layer whose features begin with a smaller spread than this has yet to find its size, as an adapter that starts at
# zero has. A pull towards that size would keep it from learning, so it may grow until its features have a spread of 1.
_TINY_SPREAD = 0.01

SPREAD_OF_ZEROS = 1e-12
"""The first spread of a repelled layer that began as a constant."""


def growth_since(first_spreads: Float[Array, " layers"], spreads: Float[Array, " layers"]) -> Float[Array, " layers"]:
    """Return each layer's spread divided by its first, or 1 where the layer is or was constant."""
    return jnp.where((first_spreads > 0) & (spreads > 0), safe_divide(spreads, first_spreads), 1)


def without_drift(
    contents: Contents, slopes: Products, batch_term: Products, log_growth: Float[Array, " layers"]
) -> Products:
    """Return slopes for a batch such that a step takes no layer further from its first size.

    The score cannot see a layer's size, so nothing would bring it back. But slopes that were fitted to past rows suit
    new ones less well, which shrinks the layer, and an optimiser's noise makes it grow. So the part of the gradient
    that only scales the batch is dropped, where it leads further away.

    Args:
        contents: The layers and their pairs.
        slopes: The loss's own slopes.
        batch_term: The batch's term in the running moments.
        log_growth: For each layer, the logarithm of its spread divided by its first spread.
    """
    dots = slopes.dots(batch_term)
    covariance_dots = jnp.stack([jnp.zeros_like(dots.traces[0]) if dot is None else dot for dot in dots.covariances])
    cross_dots = jnp.stack(dots.crosses)

    # This is the derivative of ⟨slopes, batch_term⟩ for a factor on each layer. A layer's trace and covariance are
    # quadratic in that factor, and each of its cross-covariances is linear in it.
    x_numbers, y_numbers = np.array(contents.numbered_pairs).T
    along_scale = 2 * (dots.traces + covariance_dots)
    along_scale = along_scale.at[x_numbers].add(cross_dots)
    along_scale = along_scale.at[y_numbers].add(cross_dots)

    dropped_share = jnp.clip((jnp.abs(log_growth) - _FREE_GROWTH) / (_HELD_GROWTH - _FREE_GROWTH), 0, 1)
    leads_away = along_scale * log_growth < 0  # A step goes against the gradient.
    dropped_share = jnp.where(leads_away, dropped_share, 0)
    # The gradient of a trace only scales its layer, so a change of the trace's slope cancels that part alone.
    return slopes._replace(traces=slopes.traces - dropped_share * safe_divide(along_scale, 2 * batch_term.traces))


def pull_to_first_size(
    local: Moments, batch: Moments, first_spreads: Float[Array, " layers"], weights: Float[Array, " pairs"]
) -> Scalar:
    """Return a term whose gradient for `local` brings each layer back to its first size. Its value means nothing.

    A layer that is repelled gains from growing wherever its partner does not, and an optimiser such as Adam follows
    that although the gradient has no part along the scale. So it takes a force, which is that of the penalty
    (|log growth| − log 1.5)² beyond a factor of 1.5. The growth is that of this batch: a force that came from the
    running moments would come late, and make the layer swing.

    Args:
        local: The moments of this rank's rows.
        batch: The `normalised` moments of all ranks' rows.
        first_spreads: The spreads that the layers began with.
        weights: The weights of the pairs. A layer is pulled with the total weight of those that it is in.
    """
    growth = growth_since(first_spreads, batch.totals.scales)
    log_growth = jnp.log(growth)
    # The spread of a few rows is uncertain, so it may stray further.
    free_growth = _FREE_GROWTH + safe_divide(1, batch.totals.rows - 1)
    unit_spreads = np.sqrt(batch.contents.layer_widths).astype(growth.dtype)
    is_tiny = first_spreads < _TINY_SPREAD * unit_spreads
    room = jnp.where(is_tiny, jnp.log(growth_since(first_spreads, jnp.asarray(unit_spreads))), 0)
    excess = log_growth - jnp.clip(log_growth, -free_growth, room + free_growth)
    # The gradient of a logarithm has no bound, so a batch that happens to be nearly constant would get a huge one.
    excess = excess * jnp.minimum(growth, 1)

    shares = safe_divide(weights, weights.sum())
    x_numbers, y_numbers = np.array(batch.contents.numbered_pairs).T
    layer_weights = jnp.zeros_like(growth).at[x_numbers].add(shares).at[y_numbers].add(shares)
    # In the batch's own units every trace is 1, and its derivative is twice that of the logarithm of the spread.
    traces = surrogate(local, batch.totals, lambda products: products.traces, batch.products.traces)
    return jnp.sum(layer_weights * excess * traces)
