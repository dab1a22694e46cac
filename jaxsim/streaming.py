"""Scores over more samples than fit in memory: call `init`, then `update` with each batch, then `compute`.

There are two estimators. "exact" keeps centred moments, and gives the scores of one big batch. Its state grows with the
square of the widths. "minibatch" (Nguyen, Raghu and Kornblith 2021) keeps one number for each pair of layers, and
estimates debiased CKA.
"""

from collections.abc import Hashable, Iterable, Mapping
from typing import Any, Literal

import jax

from jaxsim._hardware import hardware_of
from jaxsim._inputs.checks import checked_inputs
from jaxsim._inputs.empty import never_empty
from jaxsim._inputs.huge_rows import warn_if_outliers_dominate
from jaxsim._inputs.layers import layer_sets
from jaxsim._inputs.pairs import chosen_pairs, only_paired, pair_labels
from jaxsim._inputs.rows import Reduce, x_and_y
from jaxsim._limits import allowed_bytes, check_limit, require_memory
from jaxsim._measures.base import BaseMeasure
from jaxsim._measures.checks import ready_for_moments
from jaxsim._measures.registry import MeasureLike, names, plain_options, resolve
from jaxsim._moments.batch import Batch
from jaxsim._progress import prefix_errors, progress_bar
from jaxsim._results import LayerMatrix, LayerSeries
from jaxsim._streaming.batch import updated
from jaxsim._streaming.inputs import checked_batch
from jaxsim._streaming.scores import check_measure_suits_state, estimator_of, stream_scores
from jaxsim._streaming.state import Spec, State, checked_format, empty, merged
from jaxsim._types import ArrayInput, LayerPairs, LayerSet

__all__ = ["State", "accumulate", "compute", "init", "merge", "update"]

_empty = jax.jit(empty, static_argnums=(0, 1))
_merged = jax.jit(merged)


def init(
    a: LayerSet,
    b: LayerSet | None = None,
    *,
    estimator: Literal["exact", "minibatch"] = "exact",
    reduce: Reduce = "flatten",
    feature_axis: int = -1,
    layer_axis: int | None = None,
    memory_limit: int | None = None,
    pairs: LayerPairs | None = None,
) -> State:
    """Return an empty state for batches like the example `a` and `b`.

    The example gives the names, the widths and the dtype of the layers. Its rows are not counted.

    Args:
        a: An example batch of a set of layers: a list, tuple or mapping of arrays, each with the samples first.
        b: A second set of layers on the same samples. Without it, the layers of `a` are compared with each other.
        estimator: "exact" keeps centred moments, which give every covariance measure as from one big batch. In float32
            it needs 8 d² bytes for a layer of width d, and 8 dx dy for a pair. "minibatch" keeps 8 bytes for a pair,
            and estimates debiased CKA from the unbiased HSIC of each batch.
        reduce: What becomes of the position axes: "flatten", "mean", "first", "last" or "tokens".
        feature_axis: The axis of the features.
        layer_axis: The axis that holds the layers, where `a` or `b` is one array that stacks them.
        memory_limit: The largest size of the state, in bytes. The default is 8 GiB.
        pairs: The pairs of layers to keep, where not all are wanted. `compute` then gives a `LayerSeries`, and layers
            that are in no pair are ignored. "matched" takes the pairs of `paired`: by name if `a` and `b` have the same
            names, and otherwise by position. A list gives each pair by names or indices, the first in `a` and the
            second in `b`, or both in `a` if there is no `b`.

    Returns:
        A state that has seen no rows.

    Raises:
        ValueError: If the state would be larger than `memory_limit`, an option has no valid value, the shapes of the
            layers do not suit each other, or `pairs` names a layer that is not there.
        TypeError: If `a` or `b` is not a set of layers, such as one array without `layer_axis`.

    Warns:
        JaxsimWarning: If `pairs` goes by position in a set whose order had to be guessed.

    >>> x = np.random.default_rng(0).normal(size=(200, 8))
    >>> init([x], [x[:, :4]]).count
    0
    """
    if estimator not in ("exact", "minibatch"):
        raise ValueError(f"estimator must be 'exact' or 'minibatch', but is {estimator!r}.")
    sets = layer_sets(layer_axis, allow_empty=True, a=a, b=b)
    sets, _, _ = never_empty(sets, None, None, feature_axis)
    given = sets
    pair_indices = None
    if pairs is not None:
        sets, pair_indices = only_paired(sets, chosen_pairs(sets, pairs))
    inputs = checked_inputs(sets, None, reduce, feature_axis)
    spec = Spec.of(estimator, sets, inputs.layout, layer_axis, pair_indices, given)

    widest = max(max(widths) for widths in spec.widths)
    what = f"The {estimator} state of layers up to {widest:,} wide"
    remedy = "Use estimator='minibatch', choose fewer pairs, pool or drop the widest layers, or raise memory_limit."
    require_memory(spec.bytes(inputs.dtype), allowed_bytes(check_limit(memory_limit)), what, remedy)
    State.register_with_flax()
    return _empty(spec, inputs.dtype)


def update(
    state: State,
    a: LayerSet,
    b: LayerSet | None = None,
    *,
    mask: ArrayInput | None = None,
    sample_weight: ArrayInput | None = None,
    axis_name: Hashable | None = None,
) -> State:
    """Return the state after one more batch, which may have any number of rows.

    Outside `jit`, batches are padded to a few sizes, so a ragged stream compiles only a few times. On an
    accelerator the padding itself compiles for each shape. Sharded batches are not padded, so give them one shape and a
    mask. A minibatch stream leaves out a batch of fewer than 4 counted rows, and adds them to `state.skipped`.

    Args:
        state: The state so far.
        a: The layers of this batch, which are matched to those of the state by name.
        b: The second set of layers, if `init` was given one.
        mask: The samples or positions that count.
        sample_weight: For an exact stream, a non-negative weight for each sample, or under "tokens" for each position.
            Weights count across batches, and a batch without any has weights of 1. Scaling the weights of all batches
            by one factor changes no score. Weights that are traced or on a device are not checked on the host: negative
            or non-finite ones make the scores NaN.
        axis_name: The axis, or a tuple of axes, over which `shard_map` or `pmap` has split the rows. Every device
            then gets the state after the rows of all devices.

    Returns:
        The new state. The old one is unchanged.

    Raises:
        ValueError: If the batch does not have the sets, layers and widths of the state; if `mask` or `sample_weight`
            does not suit the layers; if a weight is negative, not finite or beyond what float32 can sum; if a minibatch
            stream is given `sample_weight`; or if the state has a stored format that cannot be read.
        TypeError: If `a` or `b` is not a set of layers.
        NotImplementedError: If the call is differentiated with respect to `sample_weight`.

    Warns:
        JaxsimWarning: If a few huge rows hold most of a layer's variance in this batch. A stream counts all rows, so
            leave them out of `mask` with `jaxsim.outliers`. Under `jit` they cannot be seen.

    >>> x = np.random.default_rng(0).normal(size=(200, 8))
    >>> update(init([x]), [x[:30]]).count
    30
    """
    # `checked_format` waits for the state, so the batch is checked first, while the device still works on the
    # batch before.
    sets, inputs = checked_batch(state.spec, dict(a=a, b=b), mask, sample_weight)
    warn_if_outliers_dominate(sets, inputs)
    batch = Batch.of(inputs)
    return updated(checked_format(state), batch, axis_name)


def merge(state: State, other: State) -> State:
    """Return the state of two streams together.

    Merging is associative and commutative up to rounding error, and the empty state from `init` is its identity.

    Args:
        state: The state of one stream.
        other: The state of another stream, whose `init` had the same layers and options.

    Returns:
        The state after the batches of both streams.

    Raises:
        ValueError: If the states differ in their layers or options, or one has a stored format that cannot be read.

    >>> x = np.random.default_rng(0).normal(size=(200, 8))
    >>> merge(update(init([x]), [x[:30]]), update(init([x]), [x[30:]])).count
    200
    """
    spec = checked_format(state).spec
    other_spec = checked_format(other).spec
    if spec != other_spec:
        field = next(name for name, value in vars(spec).items() if value != getattr(other_spec, name))
        values = f"{getattr(spec, field)!r} and {getattr(other_spec, field)!r}"
        raise ValueError(f"Only states from the same init can be merged, but these differ in {field}: {values}.")
    return _merged(state, other)


def compute(state: State, *, measure: MeasureLike | None = None, **measure_options: Any) -> Any:
    """Return the scores of all the rows that the stream has seen.

    An exact stream gives every measure that follows from the layers' covariances. Its distances do not resolve below
    about 3e-3. For layers of width d, a pair costs d² operations for CKA, and d³ for the other measures.

    An empty state gives NaN. The errors and warnings that depend on the state's arrays arise only outside `jit`. Under
    `jit`, a state that would be refused gives NaN.

    Args:
        state: The state so far.
        measure: For an exact stream, the name or function of a built-in covariance measure ("cka" by default), or an
            instance of `jaxsim.measures.CovarianceMeasure`. A minibatch stream gives only "debiased_cka". A stream
            cannot take a function f(x, y) of your own, which needs all samples at once.
        **measure_options: The options of a built-in measure, such as `ridge`.

    Returns:
        A `LayerMatrix`, or a `LayerSeries` if `init` was given `pairs`. The entries of a series take the names of the
        layers of `a`, or "x vs y" if one of those layers is in several pairs.

    Raises:
        ValueError: If the stream's estimator cannot give the measure, the stream had `sample_weight` and the measure
            cannot weigh its rows, or the state has a stored format that cannot be read.
        TypeError: If the measure does not have one of the `measure_options`.

    Warns:
        JaxsimWarning: If a layer is so wide for the rows so far that the measure would give its top score for any data.
        JaxsimWarning: If the measure whitens a layer that has over 5% more varying features than directions that its
            moments resolve.

    >>> x = np.random.default_rng(0).normal(size=(200, 8))
    >>> compute(update(init([x], [-x]), [x], [-x]), measure="nbs")
    nbs       0
    0    1.0000
    """
    spec = checked_format(state).spec
    if measure is None:
        measure = "cka" if spec.exact else "debiased_cka"
    resolved = resolve(measure, measure_options)
    _require_estimator(spec, resolved)
    check_measure_suits_state(state, resolved, spec)
    resolved = ready_for_moments(resolved, spec.widths, spec.pairs, state.sides[0].scale.dtype)

    scores = stream_scores(state, resolved, hardware_of([state.counts]))
    options = plain_options(resolved)
    if spec.pairs is not None:
        return LayerSeries(scores, pair_labels(spec.names, spec.pairs), resolved.name, measure_options=options)
    x_names, y_names = x_and_y(spec.names)
    return LayerMatrix(scores, x_names, y_names, resolved.name, measure_options=options)


def _require_estimator(spec: Spec, measure: BaseMeasure) -> None:
    """Refuse a measure that the stream's estimator cannot give, and list those that it can."""
    needed = estimator_of(measure)
    if needed == spec.estimator:
        return
    choices = names(lambda other: estimator_of(other) == spec.estimator)
    if spec.exact:
        choices += ", or your own CovarianceMeasure"
    if needed is None:
        remedy = "needs all samples at once: use jaxsim.pairwise"
    else:
        remedy = f"needs estimator={needed!r}"
    raise ValueError(f"With estimator={spec.estimator!r}, measure must be one of {choices}. {measure.name} {remedy}.")


def accumulate(batches: Iterable[Mapping[str, Any]], *, progress: bool | None = None, **init_options: Any) -> State:
    """Return the state after all `batches`: this calls `init` on the first batch, and then adds every batch.

    If a batch is refused, the error names its number, and the error's `state` attribute holds the state after the
    batches before it. That is None if no state could be made.

    Args:
        batches: The batches. Each is a dict of the arguments of `update`: `a`, and optionally `b`, `mask` and
            `sample_weight`.
        progress: Whether to show a progress bar. By default it shows on a terminal or in a notebook.
        **init_options: The options of `init`: `estimator`, `reduce`, `feature_axis`, `layer_axis`, `memory_limit` and
            `pairs`.

    Returns:
        The state, to be scored by `compute`.

    Raises:
        ValueError: If there are no batches, an option has no valid value, the state would be larger than
            `memory_limit`, a batch does not have the layers and widths of the first, or its mask or weights are
            invalid.
        TypeError: If a batch is not such a dict, or if `measure` is given, which belongs to `compute`.

    Warns:
        JaxsimWarning: At the first batch in which a few huge rows hold most of a layer's variance. A stream counts all
            rows, so leave them out of each batch's `mask` with `jaxsim.outliers`.
        JaxsimWarning: If `pairs` goes by position in a set whose order had to be guessed.

    >>> x = np.random.default_rng(0).normal(size=(200, 8))
    >>> accumulate(dict(a=[x[i : i + 64]]) for i in range(0, 200, 64)).count
    200
    """
    if "measure" in init_options:
        raise TypeError("accumulate takes no measure. Name it afterwards: streaming.compute(state, measure=...).")
    state = None
    has_warned = False
    with progress_bar(batches, progress) as bar:
        for number, arguments in enumerate(bar):
            try:
                with prefix_errors(f"Batch {number}"):
                    _check_batch_keys(arguments)
                    sides = dict(a=arguments["a"], b=arguments.get("b"))
                    if state is None:
                        state = init(**sides, **init_options)
                    mask = arguments.get("mask")
                    sets, inputs = checked_batch(state.spec, sides, mask, arguments.get("sample_weight"))
            except (ValueError, TypeError) as error:
                error.state = state  # pyright: ignore[reportAttributeAccessIssue]
                raise
            if not has_warned:
                has_warned = warn_if_outliers_dominate(sets, inputs)
            # Waiting for the device makes the bar show finished work, and lets the source reuse its buffers.
            state = jax.block_until_ready(updated(state, Batch.of(inputs), in_place=True))
    if state is None:
        raise ValueError("accumulate got no batches.")
    return state


def _check_batch_keys(batch: Any) -> None:
    """Refuse a batch that is not a dict of the arguments of `update`. The caller adds its number to the message."""
    if not isinstance(batch, Mapping):
        problem = f"is a {type(batch).__name__}"
    elif not {"a"} <= batch.keys() <= {"a", "b", "mask", "sample_weight"}:
        problem = f"has the keys {list(batch)}"
    else:
        return
    raise TypeError(f"it must be a dict with 'a' and optionally 'b', 'mask' and 'sample_weight', but {problem}.")
