"""The loss of a batch that is too large for one step, and its exact gradient, a micro-batch at a time."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float

from jaxsim._hardware import Hardware, hardware_of
from jaxsim._inputs.layers import list_length
from jaxsim._inputs.leaves import refuse_detaching
from jaxsim._inputs.mistakes import warn_if_mask_holds_weights
from jaxsim._inputs.pairs import as_weights, pair_labels, spread_evenly, used_layers
from jaxsim._linalg.basics import safe_divide
from jaxsim._measures.checks import ready_for_moments
from jaxsim._measures.registry import MeasureLike
from jaxsim._moments.batch import Batch
from jaxsim._moments.merging import normalised
from jaxsim._moments.moments import Contents, Moments, Products, Totals
from jaxsim._placement import replicated, unsharded
from jaxsim._results import LayerSeries, pytree
from jaxsim._streaming.inputs import checked_batch
from jaxsim._streaming.scores import check_measure_suits_state, is_scorable
from jaxsim._streaming.state import Spec, State, checked_format, moments_of
from jaxsim._training import arguments, ranks
from jaxsim._training.loss import mean_loss
from jaxsim._training.pooled import Pooling, scores_and_slopes, surrogate, with_derivative_of
from jaxsim._types import ArrayInput, LayerSet, Scalar

_WEIGHT_TOLERANCE = 1e-3  # The two passes may sum the weights in different orders.


@pytree("spec", "pooling")
@dataclass(frozen=True, repr=False, eq=False)
class WholeBatch:
    """The loss of all micro-batches together, as `whole_batch` returns it. Call it for the share of one micro-batch.

    It is a pytree, so pass it into a jitted function as an argument. Only `value` and `scores` are meant to be read.
    The other fields serve to compute a share.

    Attributes:
        value: The loss of the whole batch.
        scores: The score of each pair, as it enters the loss.
        spec: The names, widths and layout of the layers that are in a pair.
        pooling: The measure, and the pairs that it scores.
        totals: The whole batch's number of rows and total weight, and the mean and size of each layer.
        slopes: The derivative of the loss for each of the whole batch's moments.
        level: The inner product of the slopes and those moments, which the derivative for a row's weight needs.
    """

    value: Scalar
    scores: LayerSeries
    spec: Spec
    pooling: Pooling
    totals: Totals
    slopes: Products
    level: Scalar

    def __call__(
        self,
        students: LayerSet,
        teachers: LayerSet | None,
        *,
        mask: ArrayInput | None = None,
        sample_weight: ArrayInput | None = None,
    ) -> Scalar:
        """Return one micro-batch's share. The shares, and their gradients, add up to those of the whole batch's loss.

        The micro-batches must be the ones that the stream saw, with the same dropout, masks and weights. They may be
        cut differently. Under `shard_map`, each device gets the share of its own rows.

        Args:
            students: The layers of this micro-batch that were the stream's `a`.
            teachers: The layers that were the stream's `b`; or None, if it had none.
            mask: The samples or positions that count.
            sample_weight: The weights that `streaming.update` was given for these rows.

        Returns:
            The loss times this micro-batch's part of the total weight. It has first derivatives only. It is NaN, and
            so is its gradient, if the stream cannot have seen these rows: if they weigh more than it does, or if a
            layer or a weight is not valid here and was there.

        Raises:
            TypeError: If a PyTorch tensor requires grad, which only `for_torch` can give it.
            ValueError: If a layer of a pair is missing or has another width than in the stream; if the layers, `mask`
                and `sample_weight` do not fit each other; or if `for_torch` runs this call with a group.
            NotImplementedError: If a second derivative is taken.

        Warns:
            JaxsimWarning: If `mask` holds floats that may be meant as weights.
        """
        if ranks.is_in_a_group():
            raise ValueError(
                "A whole batch's share takes no group. Join the ranks' streams with streaming.merge before "
                "whole_batch, and multiply each share by the number of ranks."
            )
        refuse_detaching(students, teachers)
        warn_if_mask_holds_weights(mask)
        _, inputs = checked_batch(self.spec, dict(students=students, teachers=teachers), mask, sample_weight)
        return _share(self, Batch.of(inputs))

    def __repr__(self) -> str:
        return f"WholeBatch(value={self.value}, measure={self.pooling.measure.name!r}, names={self.spec.names})"


def whole_batch(
    state: State, *, measure: MeasureLike = "cka", weights: ArrayInput | None = None, **measure_options: Any
) -> WholeBatch:
    """Return `alignment_loss` over all micro-batches of a stream, with a gradient that can be accumulated exactly.

    CKA and NBS are not means over samples, so the mean of the micro-batches' own losses is another objective. Instead,
    pass over the micro-batches twice. First give each to `streaming.update`, without gradients. Then differentiate the
    result of this function on each, and add the gradients up. Memory does not depend on the number of micro-batches.

    Unlike `alignment_loss`, a stream counts huge rows. Mask them in both passes, with `jaxsim.outliers`.

    Args:
        state: An exact stream with the students as `a` and the teachers as `b`. It is taken as a constant. The pairs
            are those that `streaming.init` was given. Without any, they are those that `alignment_loss` would choose.
        measure: The name or function of a built-in measure that has a gradient and that an exact stream gives, or an
            instance of a `jaxsim.measures.CovarianceMeasure`. A `RowMeasure` or a function of your own cannot be used.
        weights: One weight for each pair. They are divided by their sum. A pair of weight 0 is left out of the loss.
        **measure_options: The options of a built-in measure, such as `ridge`.

    Returns:
        A `WholeBatch`, which holds the loss and gives each micro-batch its share.

    Raises:
        TypeError: If `state` is not the state of a stream, or if the measure lacks an option.
        ValueError: If the stream is not exact, has neither `b` nor `pairs`, or has a later format; if the measure has
            no gradient, needs the rows themselves, cannot weigh the rows of a weighted stream, or reads a traced array
            that is not one of its fields; or if `weights` is not valid.
        NotImplementedError: If the array fields of your own measure are differentiated. They get no gradient here.

    Warns:
        JaxsimWarning: If the stream has so few rows that a measure such as CCA is 1 for any data; if its moments have
            lost directions that such a measure would count; or if layers are paired by position although their order
            is in doubt.

    >>> x, y = np.random.default_rng(0).normal(size=(2, 200, 8))
    >>> state = jaxsim.streaming.accumulate(dict(a=[x[i::4]], b=[y[i::4]]) for i in range(4))
    >>> whole = whole_batch(state, measure="nbs")
    >>> share = jax.grad(lambda rows: whole([rows], [y[:50]]))(x[:50])
    >>> np.allclose(share, jax.grad(jaxsim.objectives.nbs_loss)(x, y)[:50], atol=1e-7)
    True
    """
    if not isinstance(state, State):
        raise TypeError(f"whole_batch takes the state of jaxsim.streaming, but got a {type(state).__name__}.")
    resolved = arguments.pooled_measure(measure, measure_options, "whole_batch")
    spec = checked_format(state).spec
    if not spec.exact:
        raise ValueError("whole_batch needs a stream with estimator='exact'. A minibatch stream keeps no covariances.")
    if spec.pairs is None and len(spec.names) == 1:
        raise ValueError("whole_batch needs students and teachers, but this stream was made without b or pairs.")

    used, pairs = used_layers(len(spec.names), spec.pairs or spread_evenly(*spec.names))
    widths = _take_by_side(spec.widths, used)
    paired_spec = replace(spec, names=_take_by_side(spec.names, used), widths=widths, pairs=pairs)
    if spec.pairs is None:
        paired_spec = replace(paired_spec, list_lengths=tuple(map(list_length, spec.names)))
    check_measure_suits_state(state, resolved, paired_spec)

    resolved = ready_for_moments(resolved, widths, pairs, state.sides[0].scale.dtype)
    resolved, measure_arrays = arguments.split_constant_arrays(resolved, "whole_batch")
    undefined = arguments.undefined_score(resolved, widths)
    pooling = Pooling(resolved, Contents.for_measure(resolved, widths, pairs), undefined)
    pair_weights = as_weights(weights, len(pairs))
    hardware = hardware_of([state.counts])
    return _whole_batch(state, pair_weights, paired_spec, pooling, measure_arrays, hardware)


def _take_by_side(sides: tuple[tuple[Any, ...], ...], used: list[list[int]]) -> tuple[tuple[Any, ...], ...]:
    """Return the entries of each side at the indices that are `used` on that side."""
    return tuple(tuple(side[i] for i in indices) for side, indices in zip(sides, used, strict=True))


@partial(jax.jit, static_argnums=2)
def _whole_batch(
    state: State, weights: Array | None, paired_spec: Spec, pooling: Pooling, measure_arrays: Any, hardware: Hardware
) -> WholeBatch:
    """Find the loss and its slopes at the stream's moments."""

    def body(state: State, weights: Array | None, measure_arrays: Any) -> WholeBatch:
        pooled = replicated(normalised(_paired_moments(state, paired_spec, pooling)))
        loss_of = partial(mean_loss, measure=pooling.measure, weights=weights)
        scores, slopes = scores_and_slopes(partial(pooling.scores, measure_arrays, hardware), loss_of, pooled)
        labels = pair_labels(paired_spec.names, pooling.contents.pairs)
        return WholeBatch(
            value=loss_of(scores),
            scores=LayerSeries(scores, labels, pooling.measure.name),
            spec=paired_spec,
            pooling=pooling,
            totals=pooled.totals,
            slopes=slopes,
            level=slopes.dot(pooled.products),
        )

    return unsharded(body, lax.stop_gradient(state), weights, measure_arrays)


def _paired_moments(state: State, paired_spec: Spec, pooling: Pooling) -> Moments:
    """Return those of a stream's moments that the loss reads, for the layers in `paired_spec`."""
    places = []  # For each side, where the paired layers are among all the stream's layers.
    for all_names, paired_names in zip(state.spec.names, paired_spec.names, strict=True):
        places.append([all_names.index(name) for name in paired_names])
    moments = moments_of(state).select(pooling.contents, places)
    return moments.finite_only_if(is_scorable(state, pooling.measure))


@jax.jit
def _share(whole: WholeBatch, batch: Batch) -> Float[Array, ""]:
    """Return the batch's share of the loss, with the derivative that its rows have in the whole batch's loss."""

    def body(whole: WholeBatch, batch: Batch) -> Array:
        own = whole.pooling.moments_of(batch, whole.value.dtype, axis_name=None, caller="whole_batch")
        value = whole.value * safe_divide(own.totals.weight, whole.totals.weight)
        share = with_derivative_of(value, surrogate(own, whole.totals, whole.slopes.dot, whole.level))
        return share * jnp.where(_may_be_a_part(own.totals, whole.totals), 1, jnp.nan)

    return unsharded(body, lax.stop_gradient(whole), batch)


def _may_be_a_part(batch: Totals, whole: Totals) -> Bool[Array, ""]:
    """Return whether the first pass can have seen a batch with these totals."""
    fits = (batch.rows <= whole.rows) & (batch.weight <= whole.weight * (1 + _WEIGHT_TOLERANCE))
    return fits & jnp.all(batch.finite | ~whole.finite)
