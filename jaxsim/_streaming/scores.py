"""From a state to the scores of all its pairs."""

from dataclasses import dataclass
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from jaxsim._devices import Devices
from jaxsim._engine.bank import pad_to
from jaxsim._engine.cross import over_pairs
from jaxsim._engine.job import all_pairs, as_matrix
from jaxsim._engine.plan import buckets_of
from jaxsim._engine.sharding import unsharded
from jaxsim._engine.side import by_buckets
from jaxsim._linalg.axes import psd_factor
from jaxsim._linalg.basics import divide, matmul, root, sum_squares
from jaxsim._measures.base import Measure, Summary, Sums, Work
from jaxsim._streaming.state import SideState, State, count_as_float


@dataclass(frozen=True)
class _Stored:
    """A layer of which only the covariance is left."""

    matrix: Float[Array, "d d"]

    def covariance(self, axes: Float[Array, "d r"] | None = None) -> Float[Array, "r r"]:
        return self.matrix if axes is None else matmul(axes.T, matmul(self.matrix, axes))

    def triangle(self) -> Float[Array, "d d"]:
        """Factored as correlations, so that a few huge features do not drown the others."""
        matrix = lax.stop_gradient(self.matrix)
        spread = root(jnp.diagonal(matrix))
        return psd_factor(matrix * divide(1, spread)[:, None] * divide(1, spread)[None]).T * spread[None]


@jax.jit
def stream_scores(state: State, measure: Measure) -> Float[Array, "a b"]:
    return unsharded(_scores, state, measure)


def _scores(state: State, measure: Measure) -> Array:
    spec, sizes = state.spec, tuple(len(side) for side in state.spec.sizes)
    count, pairs = count_as_float(state, state.sides[0].scale.dtype), all_pairs(sizes)
    summaries = [_summary(side, spec.exact) for side in state.sides]
    x, y = (summaries[k].take(pairs[:, k]) for k in (0, -1))
    distinct = np.flatnonzero((pairs[:, 0] != pairs[:, 1]) | (len(sizes) == 2))
    core = measure.own_core(x)
    if len(distinct) and spec.exact:
        core = core.at[distinct].set(_cores(state, measure, pairs[distinct], (x.trace * y.trace)[distinct]))
    elif len(distinct):
        core = core.at[distinct].set(jnp.concatenate([strip[0, 0] for strip in state.cross]))
    return as_matrix(measure.score(Sums(core, x, y, count)), sizes)


def _summary(side: SideState, exact: bool) -> Summary:
    trace = jnp.stack([jnp.trace(x[0]) for x in side.own])
    return Summary(side.scale, side.finite, trace, jnp.stack([sum_squares(x[0]) for x in side.own]) if exact else trace)


def _cores(state: State, measure: Measure, pairs: np.ndarray, traces: Array) -> Float[Array, " pairs"]:
    spec = state.spec
    narrow = min(max(spec.widths[0]), max(spec.widths[-1]))
    measure = measure.tuned(Work(len(pairs), spec.widths, narrow + 1, cached=False, derivative=False))
    buckets = [buckets_of(widths, 10 * narrow**2, 1) for widths in spec.widths]

    def axes(k: int, bucket: tuple[int, ...]) -> Array | None:
        if not measure.prepares(k):
            return None
        side = state.sides[k]
        width = max(side.own[i].shape[1] for i in bucket)
        stack = jnp.stack([pad_to(pad_to(side.own[i][0], width).T, width) for i in bucket])
        return lax.map(lambda x: measure.prepare(_Stored(x)), stack)

    maps = [[axes(k, bucket) for bucket in own] for k, own in enumerate(buckets)]

    def of_buckets(p: int, q: int, indices: Array, places: np.ndarray) -> Array:
        rows, columns = buckets[0][p], np.array(buckets[-1][q])
        height, widths = max(spec.widths[0][i] for i in rows), np.array(spec.widths[-1])
        starts, span = (widths.cumsum() - widths)[columns], np.arange(widths[columns].max())

        def cross(pair: Array) -> Array:
            start, inside = jnp.asarray(starts)[pair[1]], span < jnp.asarray(widths[columns])[pair[1]]

            def block(layer: int) -> Array:
                taken = jnp.take(state.cross[layer][0], start - spec.first_column(layer) + span, 1, mode="clip")
                return pad_to(jnp.where(inside[None], taken, 0).T, height).T

            c = lax.switch(pair[0], [lambda layer=layer: block(layer) for layer in rows if layer in spec.strips])
            left, right = maps[0][p], maps[-1][q]
            c = c if right is None else matmul(c, right[pair[1]])
            return c if left is None else matmul(left[pair[0]].T, c)

        batch = max(1, min(64, 2**21 // (height * len(span))))
        return over_pairs(partial(lax.map, cross), indices, traces[places], measure, batch, Devices())

    return by_buckets(of_buckets, buckets[0], buckets[-1], pairs)
