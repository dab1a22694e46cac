"""What CKA would be without each unit (a sample, or a whole sequence), in closed form."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float

from jaxsim._devices import Devices
from jaxsim._engine import Task, pair_sums, unsharded
from jaxsim._inputs.rows import Inputs
from jaxsim._linalg.basics import divide, gram, matmul, root
from jaxsim._measures.base import Measure
from jaxsim._measures.cka import CKA
from jaxsim._measures.debiased import DebiasedCKA, u_offsets, unbiased_core

Units = Float[Array, "units positions features"]
PerUnit = Float[Array, " units"]


class Interval(NamedTuple):
    """Debiased CKA, the ends of its confidence interval, and its standard error."""

    value: Float[Array, ""]
    low: Float[Array, ""]
    high: Float[Array, ""]
    standard_error: Float[Array, ""]


def _core_and_losses(x: Units, y: Units, keep: Bool[Array, "units positions"], unbiased: bool) -> tuple[Array, PerUnit]:
    """The core of two centred layers, and what it loses without each unit.

    Without a unit g whose rows sum to s and t, and with r rows left, C = XᵀY becomes C − XgᵀYg − stᵀ/r.
    The losses are formed as such, since a difference of two cores would keep few digits at large n.
    """
    u, v = x.reshape(-1, x.shape[2]), y.reshape(-1, y.shape[2])
    s, t, n, m = x.sum(axis=1), y.sum(axis=1), keep.sum().astype(x.dtype), keep.sum(axis=1).astype(x.dtype)
    share, cross = divide(1, n - m), matmul(u.T, v)

    def through_cross(p: Array, q: Array) -> Array:
        """pᵢᵀ C qᵢ for each row, through the Gram matrices where those are the smaller."""
        if len(u) < max(u.shape[1], v.shape[1]):
            return jnp.sum(matmul(p, u.T) * matmul(q, v.T), axis=1)
        return jnp.sum(matmul(p, cross) * q, axis=1)

    rows = through_cross(u, v).reshape(keep.shape).sum(axis=1)
    k, l, ss, tt = (jnp.sum(z * z, axis=-1) for z in (x, y, s, t))
    xs, yt = jnp.sum(x * s[:, None], axis=2), jnp.sum(y * t[:, None], axis=2)
    if keep.shape[1] == 1:
        sums, within = rows, (k * l)[:, 0]
    else:
        batch = max(1, 2**20 // keep.shape[1] ** 2)
        sums, within = (
            through_cross(s, t),
            lax.map(lambda g: jnp.sum(gram(g[0]) * gram(g[1])), (x, y), batch_size=batch),
        )
    lost = 2 * (rows + sums * share) - within - 2 * share * jnp.sum(xs * yt, axis=1) - ss * tt * share**2
    if not unbiased:
        return rows.sum(), lost

    # The rows that are left are centred again, which moves each Kᵢᵢ by 2 xᵢ·s/r + ‖s‖²/r².
    r, diagonals, p, q = jnp.maximum(n - m, 3), jnp.sum(k * l), ss * share**2, tt * share**2
    weighted = matmul(t, matmul(k.ravel(), v)) + matmul(s, matmul(l.ravel(), u))
    moved = 2 * share * weighted + 4 * sums * share**2 + q * k.sum() + p * l.sum() + n * p * q
    own = (k + 2 * xs * share[:, None] + p[:, None]) * (l + 2 * yt * share[:, None] + q[:, None])
    lost += 2 * m / (n - 2) / (r - 2) * diagonals + r / (r - 2) * (moved - jnp.where(keep, own, 0).sum(axis=1))
    left = (k.sum() - k.sum(axis=1) - ss * share) * (l.sum() - l.sum(axis=1) - tt * share)
    lost += k.sum() * l.sum() / (n - 1) / (n - 2) - left / (r - 1) / (r - 2)
    return unbiased_core(rows.sum(), diagonals, k.sum() * l.sum(), keep.sum()), lost


class _LeaveOneOut(NamedTuple):
    value: Float[Array, ""]
    changes: PerUnit
    x: Units
    y: Units
    keep: Bool[Array, "units positions"]
    squares: tuple[Array, Array]


def _leave_one_out(inputs: Inputs, measure: Measure) -> _LeaveOneOut:
    rows = inputs.rows()
    x, y = (z.reshape(inputs.sequences, -1, z.shape[1]) for z in rows.unit_pair(Devices()))
    keep = jnp.ones(x.shape[:2], bool) if rows.keep is None else rows.keep.reshape(x.shape[:2])

    def direct(keep: Array) -> Array:
        return measure.score(
            pair_sums(rows._replace(keep=keep.ravel()), measure, Devices(), Task(careful=measure.looks_twice))
        )[0]

    (xy, lost), (xx, lost_x), (yy, lost_y) = (
        _core_and_losses(*z, keep, isinstance(measure, DebiasedCKA)) for z in ((x, y), (x, x), (y, y))
    )
    shares = jnp.stack([divide(lost_x, xx), divide(lost_y, yy)])
    growth = jnp.expm1(-jnp.log1p(-shares).sum(axis=0) / 2)
    changes = divide(lost - (xy - lost) * growth, root(xx) * root(yy))

    # A unit that holds nearly all of a layer leaves only rounding error, so its score is computed afresh.
    # Each layer has one such unit at most. The first step leaves out none, and gives the score itself.
    heaviest = jnp.stack([jnp.sum(z * z, axis=(1, 2)).argmax() for z in (x, y)])
    needed = jnp.append(True, shares[np.arange(2), heaviest] > 0.9)

    def afresh(step: tuple[Array, Array]) -> Array:
        return lax.cond(step[1], direct, lambda _: xy * 0, keep & (jnp.arange(len(keep)) != step[0])[:, None])

    value, *others = lax.map(afresh, (jnp.append(-1, heaviest), needed))
    for unit, other, use in zip(heaviest, others, needed[1:], strict=True):
        changes = changes.at[unit].set(jnp.where(use, value - other, changes[unit]))
    defined = keep.any(axis=1) & (keep.sum() - keep.sum(axis=1) >= measure.min_rows) & ~jnp.isnan(value)
    return _LeaveOneOut(value, jnp.where(defined, changes, jnp.nan), x, y, keep, (xx, yy))


@jax.jit
def cka_influence(inputs: Inputs) -> PerUnit:
    return unsharded(lambda inputs: _leave_one_out(inputs, CKA()).changes, inputs)


@jax.jit
def debiased_interval(inputs: Inputs, z: float) -> Interval:
    def body(inputs: Inputs) -> Interval:
        found = _leave_one_out(inputs, DebiasedCKA())
        counted = found.keep.any(axis=1)
        units = counted.sum().astype(found.value.dtype)
        jackknife = (units - 1) * jnp.var(jnp.where(counted, found.changes, 0), where=counted)
        # The jackknife counts the variance that arises from pairs of units twice.
        pairs = _variance_from_pairs(found) * (units - 3) / (units - 1)
        error = jnp.where(units >= 5, jnp.sqrt(jnp.maximum(jackknife - pairs, pairs)), jnp.nan)
        return Interval(found.value, found.value - z * error, found.value + z * error, error)

    value, low, high, error = unsharded(body, inputs)
    return Interval(value, jnp.maximum(low, -1).astype(value.dtype), jnp.minimum(high, 1).astype(value.dtype), error)


def _variance_from_pairs(found: _LeaveOneOut) -> Float[Array, ""]:
    """2 ΣH² over distinct units, with H = K∘L − (s/2)(K∘K + L∘L) for U-centred kernels of norm 1.

    H is summed within each two units. Beyond 1,024 rows (or 16 sequences), evenly spaced units stand for all.
    """
    units, positions = found.keep.shape
    counted, size = found.keep.any(axis=1), min(units, max(1024 // positions, 16))
    total, slots = counted.sum(), jnp.arange(size)
    used = jnp.minimum(total, size)
    chosen = jnp.nonzero(counted, size=units)[0][(slots * (total / used)).astype(int).clip(0, units - 1)]
    keep = found.keep[chosen] & (slots < used)[:, None]

    def kernel_rows(z: Units, square: Array, unit: Array) -> Array:
        norms = jnp.sum(z * z, axis=2)
        offsets = u_offsets(norms[chosen], norms.sum(), found.keep.sum())
        k = matmul(z[chosen[unit]], z[chosen].reshape(-1, z.shape[2]).T)
        return (k + offsets[unit][:, None] + offsets.reshape(1, -1)) * divide(1, root(square))

    def against_all(unit: Array) -> Array:
        k, l = (kernel_rows(z, square, unit) for z, square in zip((found.x, found.y), found.squares, strict=True))
        valid = keep[unit][:, None] & (keep & (slots != unit)[:, None]).reshape(1, -1)
        h = jnp.where(valid, k * l - found.value / 2 * (k * k + l * l), 0)
        return jnp.sum(h.reshape(positions, size, positions).sum(axis=(0, 2)) ** 2)

    squares = lax.map(against_all, slots, batch_size=max(1, 1024 // positions)).sum()
    return 2 * squares * (total / used * (total - 1) / (used - 1)).astype(squares.dtype)
