"""A loss on the running moments of many small batches."""

import numbers
from collections.abc import Hashable
from typing import Any

import jax
import numpy as np

from jaxsim._devices import Devices
from jaxsim._inputs.arrays import is_traced, to_numpy
from jaxsim._inputs.checks import checked_inputs
from jaxsim._inputs.empty import never_empty
from jaxsim._inputs.labels import is_integer
from jaxsim._inputs.layers import layer_sets
from jaxsim._inputs.leaves import map_leaves, refuse_detaching
from jaxsim._inputs.mistakes import warn_if_mask_holds_weights
from jaxsim._inputs.pairs import as_weights, chosen_pairs, only_paired
from jaxsim._inputs.rows import Reduce
from jaxsim._limits import allowed_bytes, require_memory
from jaxsim._measures.adapters import UserMeasure, join_arrays
from jaxsim._measures.checks import ready_for_moments, warn_if_saturated
from jaxsim._measures.fingerprint import Fingerprint
from jaxsim._measures.registry import MeasureLike
from jaxsim._moments.batch import Batch
from jaxsim._moments.moments import Contents
from jaxsim._streaming.inputs import checked_batch
from jaxsim._streaming.restoring import require_own_dtypes, require_own_widths
from jaxsim._streaming.state import Spec
from jaxsim._training import arguments, ranks
from jaxsim._training.outliers import layers_in_use, search_all_ranks
from jaxsim._training.pooled import Pooling
from jaxsim._training.running_state import VERSION, Options, RunningState, empty_state
from jaxsim._training.running_step import running_step
from jaxsim._types import ArrayInput, LayerPairs, LayerSet, Scalar

_jitted_empty_state = jax.jit(empty_state, static_argnums=(0, 1))


def running_init(
    students: LayerSet | jax.ShapeDtypeStruct,
    teachers: LayerSet | jax.ShapeDtypeStruct,
    *,
    measure: MeasureLike = "nbs",
    decay: float | None = None,
    refresh: int | None = None,
    drop_outliers: bool = True,
    repel: bool = False,
    pairs: LayerPairs | None = None,
    weights: ArrayInput | None = None,
    reduce: Reduce | None = None,
    feature_axis: int = -1,
    layer_axis: int | None = None,
    **measure_options: Any,
) -> RunningState:
    """Return the state with which `running_loss` starts.

    Args:
        students: An example batch of the student's layers: a list, tuple or mapping, or one array that stacks them.
            Only its shapes and dtypes are read, so it may come from `jax.eval_shape`.
        teachers: An example batch of the teacher's layers, in any of those forms.
        measure: The name or function of a built-in measure that has a gradient and that an exact stream gives, or an
            instance of a `jaxsim.measures.CovarianceMeasure`. A `RowMeasure` or a function of your own cannot be used.
        decay: What is left of a batch's weight after each later step, from 0 to below 1. The moments reach back about
            1 / (1 − decay) steps, which should hold several times as many rows as a layer has features. The
            default is 0.99, or 0.9 with `repel`.
        refresh: The number of steps from one run of the measure's solver to the next. The solver also runs on the first
            five steps. CKA has no solver. Your own `CovarianceMeasure` is evaluated at every step, whatever this is.
            The default is 20, or 1 with `repel`.
        drop_outliers: Whether to leave out the rows that `jaxsim.outliers` finds in a batch, and a whole batch that
            lies far from the ones before. After two such batches in a row, the moments start afresh.
        repel: Whether to push the layers of each pair apart. The loss is then that of `redundancy_loss` for these
            pairs: the mean of a similarity, or minus the mean of a distance. An undefined pair counts as equal layers.
        pairs: A list of (student, teacher) pairs by name or index; or "matched", which pairs the layers by name if both
            sets have the same names, and otherwise by position. By default, sets with the same names meet by name.
            Otherwise the shorter set is spread evenly over the longer, first with first and last with last. A single
            layer meets the last.
        weights: One weight for each pair. They are divided by their sum. A pair of weight 0 is left out of the loss.
        reduce: What becomes of the position axes: "flatten", "mean", "first", "last" or "tokens". It must be given if
            "flatten", the default, would leave a layer more features than samples.
        feature_axis: The axis of the features.
        layer_axis: The axis of the layers, for a set that is one array.
        **measure_options: The options of a built-in measure, such as `ridge`.

    Returns:
        A `RunningState` that has seen no rows.

    Raises:
        TypeError: If `teachers` is None, a set is one array and has no `layer_axis`, or the measure lacks an option.
        ValueError: If the measure has no gradient, needs the rows themselves, or reads a traced array that is not one
            of its fields; if `decay`, `refresh`, `pairs`, `weights` or `reduce` is not valid; if the layers' shapes do
            not fit each other; if the state would take more than 8 GiB; or if `repel` is given a
            measure that depends on the layers' size.
        NotImplementedError: If the array fields of your own measure are differentiated. They get no gradient here.

    Warns:
        JaxsimWarning: If layers are paired by position although their order is in doubt.

    >>> x = np.random.default_rng(0).normal(size=(4, 8))
    >>> running_init({"s": x[:, :3]}, {"t": x})
    RunningState(measure='nbs', names=(('s',), ('t',)))
    """
    resolved = arguments.pooled_measure(measure, measure_options, "running_loss")
    # A repelled layer can lower a score of the past by merely moving on, so its memory must be short and fresh.
    if decay is None:
        decay = 0.9 if repel else 0.99
    if refresh is None:
        refresh = 1 if repel else 20
    if not (isinstance(decay, numbers.Real) and 0 <= float(decay) < 1):
        raise ValueError(f"decay must be a Python number from 0 to below 1, but is {decay!r}.")
    if not (is_integer(refresh) and refresh >= 1):
        raise ValueError(f"refresh must be a whole number of steps, from 1, but is {refresh!r}.")
    if repel and "scale" not in resolved.invariances:
        raise ValueError(
            "repel=True needs a measure that ignores scale, or the layers would only change their size. Use 'cka', "
            "'nbs' or 'shape_distance', or list 'scale' among the invariances of your own measure."
        )
    if teachers is None:
        raise TypeError("running_init needs two sets of layers, but teachers is None.")

    students, teachers = map_leaves(_as_example, (students, teachers))
    given = layer_sets(layer_axis, allow_empty=True, students=students, teachers=teachers)
    sets, indices = only_paired(given, chosen_pairs(given, pairs))
    chosen_reduce = reduce
    if chosen_reduce is None:
        chosen_reduce = arguments.default_reduce(sets, feature_axis, shards=1, has_per_example=False)
    sets, _, _ = never_empty(sets, None, None, feature_axis)
    inputs = checked_inputs(sets, None, chosen_reduce, feature_axis)

    spec = Spec.of("exact", sets, inputs.layout, layer_axis, indices, given)
    resolved = ready_for_moments(resolved, spec.widths, indices, inputs.dtype)
    resolved, measure_arrays = arguments.split_constant_arrays(resolved, "running_loss")
    if repel:
        undefined = arguments.undefined_redundancy(resolved)
    else:
        undefined = arguments.undefined_score(resolved, spec.widths)
    pooling = Pooling(resolved, Contents.for_measure(resolved, spec.widths, indices), undefined)
    options = Options(
        spec=spec,
        pooling=pooling,
        decay=float(decay),
        refresh=int(refresh),
        drop_outliers=bool(drop_outliers),
        repel=bool(repel),
    )
    _require_state_to_fit(options, inputs.dtype)
    RunningState.register_with_flax()
    return _jitted_empty_state(options, inputs.dtype, as_weights(weights, len(indices)), measure_arrays)


def _as_example(x: Any) -> Any:
    """Turn a `jax.ShapeDtypeStruct` into zeros that take no memory. Return anything else as it is."""
    if isinstance(x, jax.ShapeDtypeStruct):
        return np.broadcast_to(np.zeros((), x.dtype), x.shape)
    return x


def _require_state_to_fit(options: Options, dtype: np.dtype) -> None:
    shapes = _jitted_empty_state.eval_shape(options, dtype, None, None)
    widest, width = max(options.spec.layers(("students", "teachers")), key=lambda layer: layer[1])
    require_memory(
        sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(shapes)),
        allowed_bytes(None),
        f"The running state, in which {widest} has {width:,} features,",
        "Choose fewer pairs, or project the layers. If positions were flattened, pass reduce='tokens' or 'mean'.",
    )


def running_loss(
    state: RunningState,
    students: LayerSet,
    teachers: LayerSet,
    *,
    mask: ArrayInput | None = None,
    sample_weight: ArrayInput | None = None,
    axis_name: Hashable | None = None,
) -> tuple[Scalar, RunningState]:
    """Return `alignment_loss` at the running moments of this batch and the ones before it, and the next state.

    With few rows beside the width, a batch's own CKA or NBS is near 1 whatever the student does. This loss pools the
    moments over past steps, and gives this batch's rows the gradient of the score at those moments. For NBS, a step
    costs one matrix product forward and one backward. The loss has first derivatives only.

    Rows count alike across batches, so a batch of twice the usual size gets twice the gradient. A batch that is all
    padding or not finite leaves the state as it is, and gets no gradient. The loss of one that is not finite is NaN.
    Unless `running_init` was told otherwise, huge rows are left out, and so is a batch that lies far from the others.

    A batch is far out if the root mean square distance of its rows from the running mean is over 3 times the layer's
    spread, or if its mean has moved by 3 times both its own spread and the running one. Such a batch gets the loss of
    the step before. A batch is too small if that distance, or the size of its rows, is under a third of the running
    one. A narrow or sparse layer allows a factor of 15 in size. A layer in which half of the rows have at most one
    positive entry allows any size, and so do its students. With n rows, all factors grow by 8 / n if n is under 8.

    Part of a gradient only scales a layer. Once a layer is 1.5 times larger or smaller than in the first five steps,
    that part starts to be dropped where it points further away, and from a factor of 2 all of it is. With `repel`, the
    gradient also gains that of (|log g| − log 1.5 − 1 / (n − 1))² where the bracket is positive, times g if g is below
    1. Here g is the spread of the batch's n rows over the layer's first. A layer whose features began with a spread
    under 0.01 is not pulled down until that is 1.5. The value of the loss leaves this term out.

    Layers that are in no pair are ignored, but a list must keep its length. Under `vmap`, the solver runs when it is
    due in any of the copies.

    Args:
        state: The result of `running_init`, or of the step before.
        students: The student's layers, which are matched to the state's by name.
        teachers: The teacher's layers, of the same samples.
        mask: The samples or positions that count. It does not weigh them.
        sample_weight: A non-negative weight for each sample, or under "tokens" for each position. It may be traced.
            Weights count across steps, so keep them in one unit.
        axis_name: The axis, or a tuple of axes, over which `shard_map` or `pmap` has split the rows.

    Returns:
        The loss and the new state, as `has_aux` expects them. `state.scores` holds each pair's score.

    Raises:
        TypeError: If `state` is not a `RunningState`, or a PyTorch tensor requires grad outside `for_torch`.
        ValueError: If a layer of the state is missing or has another width; if the layers, `mask` and `sample_weight`
            do not fit each other; if NumPy weights are negative or not finite; if the measure cannot weigh its rows; or
            if the state has a later format, or was restored into a state for other layers or pairs. Under `jit`, such
            weights or such a state give a loss of NaN instead.
        NotImplementedError: If a second derivative is taken.

    Warns:
        JaxsimWarning: If `mask` holds floats that may be meant as weights, or if the moments reach back over so few
            rows that a measure such as CCA is 1 for any data.

    >>> x, y = np.random.default_rng(0).normal(size=(2, 100, 4, 8))
    >>> state = running_init([x[0]], [y[0]])
    >>> for student, teacher in zip(x, y):
    ...     loss, state = running_loss(state, [student], [teacher])
    >>> print(f"{loss:.2f} against {jaxsim.objectives.nbs_loss(student, teacher):.2f} for the last batch alone")
    0.89 against 0.06 for the last batch alone
    """
    if not isinstance(state, RunningState):
        raise TypeError(f"running_loss takes the state from running_init first, but got a {type(state).__name__}.")
    spec = state.options.spec
    pooling = state.options.pooling
    refuse_detaching(students, teachers)
    warn_if_mask_holds_weights(mask)
    if sample_weight is not None:
        arguments.require_row_weights(pooling.measure)
    _, inputs = checked_batch(spec, dict(students=students, teachers=teachers), mask, sample_weight)
    if pooling.measure.saturating:
        shards = ranks.group_size() * Devices.named(axis_name).size
        remembered_rows = round(inputs.samples * shards / (1 - state.options.decay))
        warn_if_saturated(pooling.measure, spec.described(("students", "teachers")), remembered_rows)
    _require_usable(state)

    ranks.note_layout(spec, pooling.measure.name)
    census = None
    if state.options.drop_outliers:
        found = search_all_ranks(inputs, layers_in_use(inputs.sizes, pooling.contents.pairs, state.weights), axis_name)
        inputs = found.applied_to(inputs)
        census = found.census
    local = pooling.moments_of(Batch.of(inputs), state.values.dtype, axis_name, caller="running_loss")
    incoming = ranks.pooled_over_group(local)
    return running_step(state, local, incoming, census, inputs.hardware, ranks.group_size(), _fingerprint(state))


def _fingerprint(state: RunningState) -> Fingerprint | None:
    """Return what a user's measure does now. It may read a value that has changed since `running_init`."""
    pooling = state.options.pooling
    measure = join_arrays(pooling.measure, state.measure_arrays)
    if not isinstance(measure, UserMeasure):
        return None
    return ready_for_moments(measure, pooling.contents.widths, pooling.contents.pairs, state.values.dtype).fingerprint


def _require_usable(state: RunningState) -> None:
    """Refuse a state that does not suit its options. Under `jit`, a later format or other pairs give NaN instead."""
    require_own_dtypes(state)
    stored_widths = [frame.mean.shape[-1] for frame in state.pooled.totals.frames]
    require_own_widths(state.options.spec.layers(("students", "teachers")), stored_widths)
    if is_traced(state.version, state.pairs_checksum):
        return
    version = int(np.max(to_numpy(state.version)))
    if version > VERSION:
        raise ValueError(f"This state has format version {version}, so it needs a later release of jaxsim.")
    if np.any(to_numpy(state.pairs_checksum) != state.options.pairs_checksum):
        raise ValueError(
            "This state was saved for other layers or pairs than those it was restored into. Restore it into the "
            "result of running_init for the same layers, in the same order, and the same pairs."
        )
