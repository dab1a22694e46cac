"""The state of a stream, which is the stored form of its `Moments`. docs/formats.md describes the fields.

A float array with a leading axis of 2 holds a rounded value and its rounding error, whose sum is the value.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int, UInt32

from jaxsim._inputs.arrays import is_traced
from jaxsim._inputs.layers import Layers, list_length
from jaxsim._inputs.pairs import PairArray, all_pairs
from jaxsim._inputs.rows import Layout, x_and_y
from jaxsim._linalg.basics import add_compensated, power_of_two_above, safe_divide, two_sum
from jaxsim._moments.merging import merge, weight_unit_for
from jaxsim._moments.moments import Contents, Frame, Moments, Products, Strip, Totals
from jaxsim._results import pytree
from jaxsim._streaming.restoring import Restorable, require_own_dtypes, require_own_widths

_ALL_PAIRS_VERSION = 1
"""The format of a state of all pairs. It is the first format, so that every release opens such a state."""
_CHOSEN_PAIRS_VERSION = 2
"""The format of a state that was made with `pairs`."""
WEIGHTED_VERSION = 3
"""The format that a state takes on with its first weighted batch, so that an earlier release refuses it."""


@dataclass(frozen=True)
class Spec:
    """The static description of a stream.

    Attributes:
        estimator: "exact" or "minibatch".
        names: The names of the layers, by side: first those of `a`, and then those of `b` if there is one.
        widths: The number of features of each layer, by side.
        layout: How the axes of a layer become samples and features.
        layer_axis: The axis that holds the layers, for a side that comes as one array.
        pairs: The layers that are compared, by their places in x's side and in y's. None stands for all pairs.
        list_lengths: With `pairs`, the number of layers that each side was given, if they came as a list or a stack.
            Such layers are known by their places alone, which hold only in a list of the same length.
    """

    estimator: str
    names: tuple[tuple[str, ...], ...]
    widths: tuple[tuple[int, ...], ...]
    layout: Layout
    layer_axis: int | None
    pairs: tuple[tuple[int, int], ...] | None = None
    list_lengths: tuple[int | None, ...] = (None, None)

    @staticmethod
    def of(
        estimator: str,
        sets: list[Layers],
        layout: Layout,
        layer_axis: int | None,
        pairs: tuple[tuple[int, int], ...] | None = None,
        given: Sequence[Layers] = (),
    ) -> "Spec":
        """Describe a stream whose batches have the names and widths of `sets`, which `pairs` took from the `given`."""
        names = tuple(layers.names for layers in sets)
        widths = tuple(tuple(map(layout.width, layers.shapes)) for layers in sets)
        spec = Spec(estimator=estimator, names=names, widths=widths, layout=layout, layer_axis=layer_axis, pairs=pairs)
        if pairs is None:
            return spec
        return replace(spec, list_lengths=tuple(list_length(layers.names) for layers in given))

    @property
    def version(self) -> int:
        """The stored format of this stream while it has seen no weights."""
        return _ALL_PAIRS_VERSION if self.pairs is None else _CHOSEN_PAIRS_VERSION

    def reads(self, version: Any) -> Any:
        """Return whether arrays of this format can be the state of this stream. `version` may be traced."""
        return (version <= self.version) | (version == WEIGHTED_VERSION)

    def bytes(self, dtype: Any) -> int:
        """Return the size of the state in bytes, without allocating it."""
        shapes = jax.eval_shape(lambda: empty(self, dtype))
        return sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(shapes))

    @property
    def exact(self) -> bool:
        return self.estimator == "exact"

    @property
    def layer_counts(self) -> tuple[int, ...]:
        """The number of layers on each side."""
        return tuple(map(len, self.widths))

    @property
    def stored_widths(self) -> tuple[tuple[int, ...], ...]:
        """The columns that each layer has in the state. A minibatch stream keeps one number in place of a matrix."""
        if self.exact:
            return self.widths
        return tuple((1,) * count for count in self.layer_counts)

    @cached_property
    def strips(self) -> list[Strip]:
        """The layers whose products each array of `State.cross` holds."""
        if self.pairs is not None:
            return [Strip(i, range(j, j + 1)) for i, j in self.pairs]
        x_count, y_count = x_and_y(self.layer_counts)
        if len(self.widths) == 1:
            # Where a set meets itself, each layer keeps only its products with the later layers.
            return [Strip(i, range(i + 1, y_count)) for i in range(x_count - 1)]
        return [Strip(i, range(y_count)) for i in range(x_count)]

    @property
    def contents(self) -> Contents:
        """The products that an exact stream holds."""
        return Contents(self.widths, tuple(self.strips), has_covariance=(True,) * sum(self.layer_counts))

    def layers(self, arguments: tuple[str, str]) -> list[tuple[str, int]]:
        """Return how a message names each layer of both sides, with its width."""
        return [layer for side in replace(self, pairs=None).described(arguments) for layer in side]

    def described(self, arguments: tuple[str, str]) -> list[list[tuple[str, int]]]:
        """Return how a message names each layer that is scored, with its width.

        `arguments` are the names under which the user passed the two sets. The result has a list for each side. With
        chosen pairs it has two lists in their place: the x of every pair, and the y of every pair.
        """
        sides = []
        for argument, names, widths in zip(arguments, self.names, self.widths, strict=False):
            sides.append([(f"layer {name!r} of {argument}", width) for name, width in zip(names, widths, strict=True)])
        if not self.pairs:
            return sides
        x_side, y_side = x_and_y(sides)
        return [[x_side[i] for i, _ in self.pairs], [y_side[j] for _, j in self.pairs]]

    def columns(self, partners: range) -> slice:
        """Return the columns that these layers take, when all layers of y's side stand side by side."""
        _, y_widths = x_and_y(self.stored_widths)
        return slice(sum(y_widths[: partners.start]), sum(y_widths[: partners.stop]))


class SideState(NamedTuple):
    """What a state holds of the layers of one side.

    Attributes:
        scale: What each layer is divided by in the products.
        finite: For each layer, whether every counted value was finite.
        mean: The means of the layers side by side, not scaled. They are zero in a minibatch stream.
        own: XᵀX of each centred and scaled layer. A minibatch stream keeps Σ n · HSIC of the layer with itself.
    """

    scale: Float[Array, " layers"]
    finite: Bool[Array, " layers"]
    mean: Float[Array, "2 columns"]
    own: tuple[Float[Array, "2 size size"], ...]


@pytree("spec")
@dataclass(frozen=True, repr=False, eq=False)
class State(Restorable):
    """The moments of all the batches that a stream has seen.

    Make a state with `init` or `accumulate`. It is a pytree whose arrays keep their shapes from batch to batch, so it
    can pass through `jit` and `scan`, and go into a checkpoint. A float array with a leading axis of 2 holds a rounded
    value and its rounding error, whose sum is the value.

    Attributes:
        spec: The estimator, the names and widths of the layers, and the options of `init`. It is static, so it is not
            stored with the arrays.
        version: The stored format: 1, or 2 with `pairs`, or 3 once a batch had `sample_weight`.
        counts: The counted rows and the skipped rows, each as a high and a low 32-bit word. In format 3 the second row
            holds the bits of the total weight.
        sides: For `a`, and for `b` if there is one, each layer's scale, whether it was finite, its mean and its XᵀX.
        cross: XᵀY of each layer of `a` with all of `b`, or without `b` with the later layers of `a`. With `pairs` it
            has one array for each pair. A minibatch stream keeps Σ n · HSIC in place of each XᵀX and XᵀY.
    """

    spec: Spec
    version: Int[Array, ""]
    counts: UInt32[Array, "2 2"]
    sides: tuple[SideState, ...]
    cross: tuple[Float[Array, "2 size partners"], ...]

    @property
    def count(self) -> int:
        """The number of rows that were counted. It is not available under `jit`."""
        return _int_from_words(self.counts[0])

    @property
    def skipped(self) -> int:
        """The number of rows that a minibatch stream left out, because their batch had fewer than 4."""
        return 0 if self.spec.exact else _int_from_words(self.counts[1])

    def __repr__(self) -> str:
        return f"State(estimator={self.spec.estimator!r}, names={self.spec.names})"


def empty(spec: Spec, dtype: Any) -> State:
    """Return the state of a stream that has seen no rows."""

    def empty_side(widths: tuple[int, ...]) -> SideState:
        return SideState(
            scale=jnp.zeros(len(widths), dtype),
            finite=jnp.ones(len(widths), bool),
            mean=jnp.zeros((2, sum(widths)), dtype),
            own=tuple(jnp.zeros((2, width, width), dtype) for width in widths),
        )

    x_widths, y_widths = x_and_y(spec.stored_widths)
    cross = []
    for strip in spec.strips:
        columns = sum(y_widths[j] for j in strip.partners)
        cross.append(jnp.zeros((2, x_widths[strip.layer], columns), dtype))
    return State(
        spec=spec,
        version=jnp.int32(spec.version),
        counts=jnp.zeros((2, 2), jnp.uint32),
        sides=tuple(map(empty_side, spec.stored_widths)),
        cross=tuple(cross),
    )


def checked_format(state: State) -> State:
    """Return the state, or raise a ValueError if its arrays have a format that does not suit its spec.

    Under `jit` the version cannot be seen. There such a state is passed on, and its scores are NaN.
    """
    require_own_dtypes(state)
    if state.spec.exact:
        require_own_widths(state.spec.layers(("a", "b")), [own.shape[-1] for side in state.sides for own in side.own])
    if is_traced(state.version):
        return state
    version = int(np.asarray(state.version).max())
    if state.spec.reads(version):
        return state
    remedy = "needs a later release of jaxsim"
    if version == _CHOSEN_PAIRS_VERSION:
        remedy = f"was made with pairs=, so init needs them too, or it {remedy}"
    raise ValueError(f"This state has format version {version}, so it {remedy}.")


def scored_pairs(spec: Spec, symmetric: bool) -> PairArray:
    """Return the chosen pairs if there are any, and otherwise those that fill the matrix of scores."""
    if spec.pairs is None:
        return all_pairs(spec.layer_counts, symmetric)
    return np.array(spec.pairs, np.int32)


def _int_from_words(words: UInt32[Array, " 2"]) -> int:
    high, low = np.asarray(words).tolist()
    return high * 2**32 + low


def count_as_float(state: State) -> Float[Array, ""]:
    """Return the number of counted rows in the dtype of the moments. Unlike `State.count`, this works under `jit`."""
    dtype = state.sides[0].scale.dtype
    return state.counts[0, 0].astype(dtype) * 2.0**32 + state.counts[0, 1].astype(dtype)


def total_weight(state: State) -> Float[Array, " 2"]:
    """Return the sum of the rows' weights, as a rounded value and its error. A row that came without a weight has 1.

    An exact stream skips no rows, so it keeps the bits of these two floats in the skipped rows' place in `counts`. The
    arrays of a state then have the same shapes with weights and without, as `scan` and a restored checkpoint need.
    """
    count = count_as_float(state)
    stored = weight_from_words(state.counts[1], count.dtype)
    return jnp.where(state.version >= WEIGHTED_VERSION, stored, jnp.stack([count, jnp.zeros_like(count)]))


def weight_as_words(weight: Float[Array, " 2"]) -> UInt32[Array, " 2"]:
    """Encode a total weight as the bits of two float32 whose sum it is."""
    high = weight[0].astype(jnp.float32)
    low = ((weight[0] - high) + weight[1]).astype(jnp.float32)
    return lax.bitcast_convert_type(jnp.stack([high, low]), jnp.uint32)


def weight_from_words(words: UInt32[Array, " 2"], dtype: Any) -> Float[Array, " 2"]:
    """Decode the result of `weight_as_words`, as a rounded value and its error in `dtype`."""
    high, low = lax.bitcast_convert_type(words, jnp.float32).astype(dtype)
    return jnp.stack(two_sum(high, low))


def moments_of(state: State) -> Moments:
    """Return the moments that the state of an exact stream stores."""
    frames = []
    for side, widths in zip(state.sides, state.spec.widths, strict=True):
        # The columns are gathered, since a slice would be built into the kernels that follow, and each of those would
        # then be compiled on its own.
        ends = np.cumsum(widths)
        means = [side.mean[:, np.arange(end - width, end)] for width, end in zip(widths, ends, strict=True)]
        frames.extend(map(Frame, means, jnp.unstack(side.scale), jnp.unstack(side.finite)))
    rows = count_as_float(state)
    weight = total_weight(state)[0]
    totals = Totals(rows=rows, weight=weight, weight_unit=weight_unit_for(weight, rows), frames=tuple(frames))

    def products_at(index: int) -> Products:
        covariances = tuple(own[index] for side in state.sides for own in side.own)
        traces = jnp.stack([jnp.trace(matrix) for matrix in covariances])
        return Products(traces, covariances, tuple(cross[index] for cross in state.cross))

    return Moments(state.spec.contents, totals, products=products_at(0), errors=products_at(1))


def holding(state: State, moments: Moments) -> State:
    """Return the state of an exact stream with these moments. Its counts must be those of the same rows already."""
    assert moments.errors is not None
    # The counts have more digits than the moments' totals, so they can give another power of two as the unit.
    unit = weight_unit_for(total_weight(state)[0], count_as_float(state))
    factor = safe_divide(moments.totals.weight_unit, unit)
    stored = jax.tree.map(lambda *parts: factor * jnp.stack(parts), moments.products, moments.errors)

    sides = []
    ends = np.cumsum(state.spec.layer_counts)
    for count, end in zip(state.spec.layer_counts, ends, strict=True):
        layers = slice(end - count, end)
        side = SideState(
            scale=moments.totals.scales[layers],
            finite=moments.totals.finite[layers],
            mean=jnp.concatenate([frame.mean for frame in moments.totals.frames[layers]], axis=1),
            own=stored.covariances[layers],  # pyright: ignore[reportArgumentType]
        )
        sides.append(side)
    return replace(state, sides=tuple(sides), cross=stored.crosses)


def merged(p: State, q: State) -> State:
    """Return the state of the rows of both `p` and `q`, which have the same spec."""
    counted = with_more_counts(p, q.version, q.counts, total_weight(q))
    if p.spec.exact:
        return holding(counted, merge(moments_of(p), moments_of(q)))
    return _with_summed_estimates(counted, q)


def with_more_counts(state: State, version: Any, counts: UInt32[Array, "2 2"], weight: Float[Array, " 2"]) -> State:
    """Return the state with the counts and the total weight of more rows, which need this format `version`."""
    version = jnp.maximum(state.version, version)
    low = state.counts[:, 1] + counts[:, 1]
    carry = (low < state.counts[:, 1]).astype(jnp.uint32)
    high = state.counts[:, 0] + counts[:, 0] + carry
    counts = jnp.stack([high, low], axis=1)

    weight_words = weight_as_words(add_compensated(total_weight(state), *weight))
    weight_or_skipped = jnp.where(version >= WEIGHTED_VERSION, weight_words, counts[1])
    return replace(state, version=version, counts=jnp.stack([counts[0], weight_or_skipped]))


def _with_summed_estimates(p: State, q: State) -> State:
    """Return the minibatch state `p` with the sums of HSIC of `q` added to its own. HSIC is quadratic in each layer."""
    sides = []
    factors_by_side = []
    for p_side, q_side in zip(p.sides, q.sides, strict=True):
        scale = power_of_two_above(jnp.maximum(p_side.scale, q_side.scale))
        factors = (jnp.stack([p_side.scale, q_side.scale]) * safe_divide(1, scale)[None]) ** 2
        own = _rescaled_sum(jnp.concatenate(p_side.own, axis=2), jnp.concatenate(q_side.own, axis=2), factors**2)
        finite = p_side.finite & q_side.finite
        sides.append(SideState(scale, finite, p_side.mean, own=tuple(jnp.split(own, len(scale), axis=2))))
        factors_by_side.append(factors)

    x_factors, y_factors = x_and_y(factors_by_side)
    cross = []
    for p_cross, q_cross, strip in zip(p.cross, q.cross, p.spec.strips, strict=True):
        factors = x_factors[:, strip.layer, None] * y_factors[:, p.spec.columns(strip.partners)]
        cross.append(_rescaled_sum(p_cross, q_cross, factors))
    return replace(p, sides=tuple(sides), cross=tuple(cross))


def _rescaled_sum(p: Float[Array, "2 1 m"], q: Float[Array, "2 1 m"], factors: Float[Array, "2 m"]) -> Array:
    """Return the compensated sum of `p` times the first row of `factors`, and `q` times the second."""
    return add_compensated(p * factors[None, :1], *(q * factors[None, 1:]))
