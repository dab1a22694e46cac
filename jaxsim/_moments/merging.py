"""Pools the moments of several parts of the rows: the batches of a stream, a past and a batch, or a group's ranks.

The products of the whole are a sum over the parts (Chan, Golub and LeVeque 1979). If a part has the weight w, and its
means lie at the gaps a and b from those of the whole, then its *term* in that sum is

    its own XᵀY + w abᵀ.

So `joint_totals` comes first, and then each part's `term`. `merge` takes both steps for two parts. The ranks of a group
take them apart, with an exchange after each.
"""

from dataclasses import replace

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from jaxsim._linalg.basics import add_compensated, power_of_two_above, safe_divide, safe_sqrt
from jaxsim._moments.moments import Frame, Moments, Products, Totals
from jaxsim._types import Scalar


def merge(p: Moments, q: Moments) -> Moments:
    """Return the moments of the rows of both `p` and `q`. If `p` keeps its rounding errors, so does the result."""
    totals = joint_totals(jax.tree.map(lambda *parts: jnp.stack(parts), p.totals, q.totals))
    p_products = _in_units(p.products, p, totals)
    added = jax.tree.map(jnp.add, term(q, totals), _products_of_gaps(p, totals))
    if p.errors is None:
        return Moments(p.contents, totals, jax.tree.map(jnp.add, p_products, added))

    errors = _in_units(p.errors, p, totals)
    if q.errors is not None:
        errors = jax.tree.map(jnp.add, errors, _in_units(q.errors, q, totals))

    def compensated_sum(product: Array, error: Array, more: Array) -> Float[Array, "2 ..."]:
        return add_compensated(jnp.stack([product, error]), more)

    sums = jax.tree.map(compensated_sum, p_products, errors, added)
    return Moments(p.contents, totals, jax.tree.map(lambda x: x[0], sums), jax.tree.map(lambda x: x[1], sums))


def joint_totals(parts: Totals) -> Totals:
    """Return the totals of several parts together, from theirs stacked on a first axis.

    The units are powers of two, so bringing a stream's past to them causes no rounding error.
    """
    rows = parts.rows.sum()
    weight = parts.weight.sum()
    shares = safe_divide(parts.weight, weight)
    frames = tuple(_joint_frame(frame, shares) for frame in parts.frames)
    return Totals(rows=rows, weight=weight, weight_unit=weight_unit_for(weight, rows), frames=frames)


def weight_unit_for(weight: Scalar, rows: Scalar) -> Scalar:
    """Return a power of two near the mean weight of so many `rows`, whose weights sum to `weight`.

    No step of this rounds, so every device finds the same unit in a stream's stored state.
    """
    return safe_divide(power_of_two_above(weight), power_of_two_above(rows))


@jax.jit  # Layers of one width are traced only once.
def _joint_frame(parts: Frame, shares: Float[Array, " parts"]) -> Frame:
    """Return a layer's frame over several parts. Its scale bounds the parts' own, and the gaps between their means."""

    def gaps_from(origin: Float[Array, "2 d"]) -> Float[Array, "parts d"]:
        return jax.vmap(_gap, in_axes=(0, None, 0))(parts.mean, origin, shares)

    # The steps start from the mean of the heaviest part, so that their rounding is small beside it.
    heaviest_mean = parts.mean[jnp.argmax(shares)]
    gaps = gaps_from(heaviest_mean)
    mean = add_compensated(heaviest_mean, jnp.sum(shares[:, None] * gaps, axis=0))
    sizes = jnp.maximum(jnp.where(shares > 0, parts.scale, 0), jnp.abs(gaps).max(axis=1))
    return Frame(mean=mean, scale=power_of_two_above(lax.stop_gradient(sizes).max()), finite=parts.finite.all())


def _gap(mean: Float[Array, "2 d"], origin: Float[Array, "2 d"], weight: Scalar) -> Float[Array, " d"]:
    """Return a part's `mean` minus `origin`. A part of no weight has no mean, so its gap is 0."""
    return jnp.where(weight > 0, (mean[0] - origin[0]) + (mean[1] - origin[1]), 0)


def term(part: Moments, whole: Totals) -> Products:
    """Return a part's term in the products of the rows that have these totals."""
    return jax.tree.map(jnp.add, _in_units(part.products, part, whole), _products_of_gaps(part, whole))


def normalised(moments: Moments) -> Moments:
    """Return the same moments as weighted means, in units of each layer's *spread*: the root of its total variance.

    A layer's covariance then has a trace of 1, or of 0 if the layer is constant.
    """
    totals = moments.totals
    variances = moments.products.traces * safe_divide(totals.weight_unit, totals.weight)
    spreads = totals.scales * safe_sqrt(variances)
    frames = tuple(frame._replace(scale=spread) for frame, spread in zip(totals.frames, spreads, strict=True))
    totals = totals._replace(weight_unit=totals.weight, frames=frames)
    return replace(moments, totals=totals, products=_in_units(moments.products, moments, totals), errors=None)


def _in_units(products: Products, part: Moments, whole: Totals) -> Products:
    """Bring `products`, which are in the units of `part`, to those of `whole`."""
    has_weight = part.totals.weight > 0  # The scales of a part that is left out may be so large that they overflow.
    factors = safe_divide(jnp.where(has_weight, part.totals.scales, 0), whole.scales)
    weighted_factors = factors * safe_divide(part.totals.weight_unit, whole.weight_unit)
    contents = part.contents

    covariances = []
    for i, matrix in enumerate(products.covariances):
        covariances.append(None if matrix is None else matrix * (weighted_factors[i] * factors[i]))
    partner_factors = contents.side_by_side([jnp.full(d, factors[i]) for i, d in enumerate(contents.layer_widths)])
    crosses = []
    for matrix, strip in zip(products.crosses, contents.strips, strict=True):
        crosses.append(matrix * (weighted_factors[strip.layer] * partner_factors(strip))[None])
    return Products(products.traces * (weighted_factors * factors), tuple(covariances), tuple(crosses))


def _products_of_gaps(part: Moments, whole: Totals) -> Products:
    """Return what a part adds to the products of the whole because its means are not those of the whole."""
    weight = part.totals.weight
    gaps = []
    for part_frame, whole_frame in zip(part.totals.frames, whole.frames, strict=True):
        gaps.append(safe_divide(_gap(part_frame.mean, whole_frame.mean, weight), whole_frame.scale))
    weighted_gaps = [gap * safe_divide(weight, whole.weight_unit) for gap in gaps]

    traces = jnp.stack([jnp.sum(a * b) for a, b in zip(weighted_gaps, gaps, strict=True)])
    covariances = []
    for i, is_held in enumerate(part.contents.has_covariance):
        covariances.append(jnp.outer(weighted_gaps[i], gaps[i]) if is_held else None)
    partner_gaps = part.contents.side_by_side(gaps)
    crosses = [jnp.outer(weighted_gaps[strip.layer], partner_gaps(strip)) for strip in part.contents.strips]
    return Products(traces, tuple(covariances), tuple(crosses))
