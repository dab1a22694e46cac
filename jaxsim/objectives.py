"""The measures as scalars to minimise. Gradients reach both sides, so put `stop_gradient` on a frozen teacher.

`alignment_loss`, `redundancy_loss` and the running loss leave out huge rows, as `jaxsim.outliers` finds them. The
losses that are named for a formula, and `whole_batch`, count every row that their mask lets through.

With a constant side or an all-padding batch the CKA and NBS losses are 1, with a zero gradient. NaN or
infinity in a counted row gives NaN. Under `shard_map` or `pmap`, `axis_name` gives every device the global
batch's loss, such that the `pmean` of the gradients is the one-device gradient. Sharded arrays under `jit`
need no `axis_name`.
"""

from collections.abc import Callable, Hashable
from typing import TYPE_CHECKING, Any

from jaxsim._extras import requires_extra
from jaxsim._inputs.layers import layer_sets
from jaxsim._inputs.leaves import refuse_detaching
from jaxsim._inputs.pairs import as_weights, chosen_pairs, only_paired, pair_labels
from jaxsim._inputs.rows import Reduce
from jaxsim._limits import check_limit, naming_the_memory_limit
from jaxsim._linalg.nuclear import Method
from jaxsim._measures.bures import NBS, ProcrustesLoss
from jaxsim._measures.cka import CKA
from jaxsim._measures.cosines import GramMSE
from jaxsim._measures.debiased import DebiasedCKA
from jaxsim._measures.registry import MeasureLike
from jaxsim._results import LayerSeries
from jaxsim._training import arguments, ranks
from jaxsim._training.loss import BatchOptions, loss_of_one_pair, mean_loss, pair_scores
from jaxsim._training.running import running_init, running_loss
from jaxsim._training.running_state import RunningState
from jaxsim._training.whole import WholeBatch, whole_batch
from jaxsim._types import ArrayInput, LayerPairs, LayerSet, Scalar

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup
    from torch.nn import Module

__all__ = [
    "RunningState",
    "WholeBatch",
    "alignment_loss",
    "cka_loss",
    "for_torch",
    "gram_loss",
    "nbs_loss",
    "procrustes_loss",
    "redundancy_loss",
    "running_init",
    "running_loss",
    "whole_batch",
]

_pair_scores = naming_the_memory_limit(pair_scores)  # for the losses that take a `memory_limit`


def cka_loss(
    student: ArrayInput,
    teacher: ArrayInput,
    *,
    debiased: bool = False,
    sample_weight: ArrayInput | None = None,
    per_example: bool = False,
    axis_name: Hashable | None = None,
    mask: ArrayInput | None = None,
    reduce: Reduce | None = None,
    feature_axis: int = -1,
) -> Scalar:
    """Return 1 − `cka`, from 0 to 1.

    Args:
        student: A representation, with the samples first.
        teacher: Another representation of the same samples. Its width may differ.
        debiased: Whether to take 1 − `debiased_cka`, from 0 to 2, which suits batches narrower than the layers.
            It cannot weigh rows, so it takes `sample_weight` only for whole examples, with `per_example`.
        sample_weight: A non-negative weight for each sample, or under "tokens" for each position. It may be traced.
            Whole weights act as repeated rows, and scaling them all changes nothing.
        per_example: Whether to score each entry of the first axis over its own positions, and average the losses:
            by `sample_weight`, if that has one entry an example. Examples with too few counted rows are left out.
        axis_name: The axis, or a tuple of axes, over which `shard_map` or `pmap` has split the rows.
        mask: The samples or positions that count. It does not weigh them.
        reduce: What becomes of the position axes: "flatten", "mean", "first", "last" or "tokens". It must be given if
            "flatten", the default, would leave a layer more features than samples.
        feature_axis: The axis of the features.

    Returns:
        The loss. It is 1 for a constant side or an all-padding batch.

    Raises:
        TypeError: If a PyTorch tensor requires grad, which only `for_torch` can give it.
        ValueError: If an option is not valid; if the two sides, `mask` and `sample_weight` do not fit each other; if
            NumPy weights are negative or not finite; or if `per_example` finds no positions.
            It is also raised if `debiased` is given weights for single rows.

    Warns:
        JaxsimWarning: If the input looks like a mistake: a `mask` of floats that may be meant as weights, or a
            symmetric matrix as a layer.
            It also warns if a few huge rows hold most of a layer's variance, which it cannot see under `jit`. This
            loss counts them, and `alignment_loss` leaves them out.

    >>> x = np.random.default_rng(0).normal(size=(200, 8))
    >>> float(cka_loss(np.ones((200, 3)), x))
    1.0
    """
    measure = DebiasedCKA() if debiased else CKA()
    batch_options = BatchOptions(
        sample_weight=sample_weight,
        per_example=per_example,
        axis_name=axis_name,
        mask=mask,
        reduce=reduce,
        feature_axis=feature_axis,
    )
    return loss_of_one_pair(student, teacher, measure, batch_options)


def nbs_loss(
    student: ArrayInput,
    teacher: ArrayInput,
    *,
    method: Method = "auto",
    sample_weight: ArrayInput | None = None,
    per_example: bool = False,
    axis_name: Hashable | None = None,
    mask: ArrayInput | None = None,
    reduce: Reduce | None = None,
    feature_axis: int = -1,
) -> Scalar:
    """Return 1 − `nbs`, from 0 to 1.

    With more samples than one side has features, the gradient comes from XᵀY alone. It is then within about 1e-3 of
    the exact one, which is half of bfloat16's rounding. For more digits at several times the cost, use 1 − `nbs`.

    Args:
        student: A representation, with the samples first.
        teacher: Another representation of the same samples. Its width may differ.
        method: The solver: "auto", "eigh", "svd" or "polar". It changes the cost of a value that is not differentiated.
        sample_weight: A non-negative weight for each sample, or under "tokens" for each position. It may be traced.
            Whole weights act as repeated rows, and scaling them all changes nothing.
        per_example: Whether to score each entry of the first axis over its own positions, and average the losses:
            by `sample_weight`, if that has one entry an example. Examples with too few counted rows are left out.
        axis_name: The axis, or a tuple of axes, over which `shard_map` or `pmap` has split the rows.
        mask: The samples or positions that count. It does not weigh them.
        reduce: What becomes of the position axes: "flatten", "mean", "first", "last" or "tokens". It must be given if
            "flatten", the default, would leave a layer more features than samples.
        feature_axis: The axis of the features.

    Returns:
        The loss. It is 1 for a constant side or an all-padding batch.

    Raises:
        TypeError: If a PyTorch tensor requires grad, which only `for_torch` can give it.
        ValueError: If an option is not valid; if the two sides, `mask` and `sample_weight` do not fit each other; if
            NumPy weights are negative or not finite; or if `per_example` finds no positions.

    Warns:
        JaxsimWarning: If the input looks like a mistake: a `mask` of floats that may be meant as weights, or a
            symmetric matrix as a layer.
            It also warns if a few huge rows hold most of a layer's variance, which it cannot see under `jit`. This
            loss counts them, and `alignment_loss` leaves them out.

    >>> x = np.random.default_rng(0).normal(size=(200, 8))
    >>> jax.grad(nbs_loss)(x[:, :4], x).shape
    (200, 4)
    """
    batch_options = BatchOptions(
        sample_weight=sample_weight,
        per_example=per_example,
        axis_name=axis_name,
        mask=mask,
        reduce=reduce,
        feature_axis=feature_axis,
    )
    return loss_of_one_pair(student, teacher, NBS(method), batch_options)


def procrustes_loss(
    student: ArrayInput,
    teacher: ArrayInput,
    *,
    method: Method = "auto",
    sample_weight: ArrayInput | None = None,
    per_example: bool = False,
    axis_name: Hashable | None = None,
    mask: ArrayInput | None = None,
    reduce: Reduce | None = None,
    feature_axis: int = -1,
) -> Scalar:
    """Return `procrustes_distance`² / samples: the mean squared error after the best rotation.

    Unlike the CKA and NBS losses, it changes when either side is scaled.

    Args:
        student: A representation, with the samples first.
        teacher: Another representation of the same samples. Its width may differ.
        method: The solver: "auto", "eigh", "svd" or "polar". It changes the cost of a value that is not differentiated.
        sample_weight: A non-negative weight for each sample, or under "tokens" for each position. It may be traced.
            Whole weights act as repeated rows, and scaling them all changes nothing.
        per_example: Whether to score each entry of the first axis over its own positions, and average the losses:
            by `sample_weight`, if that has one entry an example. Examples with too few counted rows are left out.
        axis_name: The axis, or a tuple of axes, over which `shard_map` or `pmap` has split the rows.
        mask: The samples or positions that count. It does not weigh them.
        reduce: What becomes of the position axes: "flatten", "mean", "first", "last" or "tokens". It must be given if
            "flatten", the default, would leave a layer more features than samples.
        feature_axis: The axis of the features.

    Returns:
        The loss. It is 0 for an all-padding batch. A constant side gives the other side's total variance.

    Raises:
        TypeError: If a PyTorch tensor requires grad, which only `for_torch` can give it.
        ValueError: If an option is not valid; if the two sides, `mask` and `sample_weight` do not fit each other; if
            NumPy weights are negative or not finite; or if `per_example` finds no positions.

    Warns:
        JaxsimWarning: If the input looks like a mistake: a `mask` of floats that may be meant as weights, or a
            symmetric matrix as a layer.
            It also warns if a few huge rows hold most of a layer's variance, which it cannot see under `jit`. This
            loss counts them, and `alignment_loss` leaves them out.

    >>> x = np.array([[1.0, 0.0], [-1.0, 0.0]])
    >>> round(float(procrustes_loss(3 * x[:, ::-1], x)), 4)
    4.0
    """
    batch_options = BatchOptions(
        sample_weight=sample_weight,
        per_example=per_example,
        axis_name=axis_name,
        mask=mask,
        reduce=reduce,
        feature_axis=feature_axis,
    )
    return loss_of_one_pair(student, teacher, ProcrustesLoss(method), batch_options)


def gram_loss(
    student: ArrayInput,
    teacher: ArrayInput,
    *,
    sample_weight: ArrayInput | None = None,
    per_example: bool = False,
    axis_name: Hashable | None = None,
    mask: ArrayInput | None = None,
    reduce: Reduce | None = None,
    feature_axis: int = -1,
) -> Scalar:
    """Return `gram_mse`: the mean squared difference between the two sides' cosines of rows, from 0 to 2.

    With `per_example` it is DINOv3's Gram anchoring. Nothing is centred, so the loss changes when one vector is added
    to all rows.

    Args:
        student: A representation, with the samples first.
        teacher: Another representation of the same samples. Its width may differ.
        sample_weight: A non-negative weight for each sample, or under "tokens" for each position. It may be traced.
            Whole weights act as repeated rows, and scaling them all changes nothing.
        per_example: Whether to score each entry of the first axis over its own positions, and average the losses:
            by `sample_weight`, if that has one entry an example. Examples with too few counted rows are left out.
        axis_name: The axis, or a tuple of axes, over which `shard_map` or `pmap` has split the rows.
        mask: The samples or positions that count. It does not weigh them.
        reduce: What becomes of the position axes: "flatten", "mean", "first", "last" or "tokens". It must be given if
            "flatten", the default, would leave a layer more features than samples.
        feature_axis: The axis of the features.

    Returns:
        The loss. It is 0 for an all-padding batch.

    Raises:
        TypeError: If a PyTorch tensor requires grad, which only `for_torch` can give it.
        ValueError: If an option is not valid; if the two sides, `mask` and `sample_weight` do not fit each other; if
            NumPy weights are negative or not finite; or if `per_example` finds no positions.

    Warns:
        JaxsimWarning: If the input looks like a mistake: a `mask` of floats that may be meant as weights, a symmetric
            matrix as a layer, or a layer so far from 0 that float32 blurs its rows.

    >>> patches = np.random.default_rng(0).normal(size=(4, 49, 8))
    >>> round(float(gram_loss(patches[..., ::-1], patches, per_example=True)), 4)
    0.0
    """
    batch_options = BatchOptions(
        sample_weight=sample_weight,
        per_example=per_example,
        axis_name=axis_name,
        mask=mask,
        reduce=reduce,
        feature_axis=feature_axis,
    )
    return loss_of_one_pair(student, teacher, GramMSE(), batch_options)


def alignment_loss(
    students: LayerSet,
    teachers: LayerSet,
    *,
    measure: MeasureLike = "cka",
    pairs: LayerPairs | None = None,
    weights: ArrayInput | None = None,
    return_scores: bool = False,
    drop_outliers: bool = True,
    sample_weight: ArrayInput | None = None,
    per_example: bool = False,
    axis_name: Hashable | None = None,
    memory_limit: int | None = None,
    mask: ArrayInput | None = None,
    reduce: Reduce | None = None,
    feature_axis: int = -1,
    layer_axis: int | None = None,
    **measure_options: Any,
) -> Any:
    """Return the weighted mean of a loss over (student, teacher) pairs of layers.

    A pair's loss is 1 minus a similarity, or a distance itself; for "procrustes_distance" it is `procrustes_loss`.
    Only the chosen pairs are scored, as in `paired`, so the cost grows with their number. A few huge rows, such as
    GPT-2's first tokens, would decide the scores alone, so they are left out.

    Args:
        students: A list, tuple or mapping of layers, or one array that stacks them.
        teachers: Another such set, of the same samples.
        measure: The name or function of a built-in measure that has a gradient, an instance of a class from
            `jaxsim.measures`, or a function f(x, y) that returns a scalar. The student is its `x`. Your own function
            counts as a similarity, so its loss is 1 − f. Write a distance as a `jaxsim.measures.RowMeasure` with
            `is_distance`.
        pairs: A list of pairs by name or index; or "matched", which pairs the layers by name if both sets have the same
            names, and otherwise by position. By default, sets with the same names meet by name. Otherwise the shorter
            set is spread evenly over the longer, first with first and last with last. A single layer meets the last.
        weights: One weight for each pair. They are divided by their sum, so scaling them all changes nothing: to warm
            the loss up, multiply the result. A pair of weight 0 is left out, whatever its layers hold.
        return_scores: Whether to return each pair's score too, as `has_aux` expects it.
        drop_outliers: Whether to leave out the rows that `jaxsim.outliers` finds in any layer of a pair: positions
            under "tokens" and "mean", and otherwise samples. Your own function must name an argument `mask` for that.
        sample_weight: A non-negative weight for each sample, or under "tokens" for each position. It may be traced.
            Whole weights act as repeated rows, and scaling them all changes nothing.
            Your own `RowMeasure` or function takes no weights, except one for each example with `per_example`.
        per_example: Whether to score each entry of the first axis over its own positions, and average the losses:
            by `sample_weight`, if that has one entry an example. Examples with too few counted rows are left out.
        axis_name: The axis, or a tuple of axes, over which `shard_map` or `pmap` has split the rows.
        memory_limit: The working memory in bytes. With a limit, the work is done in blocks that fit.
        mask: The samples or positions that count. It does not weigh them.
        reduce: What becomes of the position axes: "flatten", "mean", "first", "last" or "tokens". It must be given if
            "flatten", the default, would leave a layer more features than samples.
        feature_axis: The axis of the features.
        layer_axis: The axis of the layers, for a set that is one array.
        **measure_options: The options of a built-in measure, such as `ridge`.

    Returns:
        The loss; or with `return_scores`, the loss and a `LayerSeries`. That holds the scores as they enter the loss,
        so an undefined CKA is 0. Its entries take the students' names, or "x vs y" if one is in several pairs.

    Raises:
        TypeError: If `teachers` is None, a set is one array and has no `layer_axis`, or the measure lacks an option.
            It is also raised if a PyTorch tensor requires grad, which only `for_torch` can give it.
        ValueError: If the measure is unknown, has no gradient, or cannot take this `sample_weight`; if `pairs` or
            `weights` is not valid; if the layers, `mask` and `sample_weight` do not fit each other; if NumPy weights
            are negative or not finite; if `per_example` finds no positions; or if the work exceeds `memory_limit`.

    Warns:
        JaxsimWarning: If the input looks like a mistake: a `mask` of floats that may be meant as weights, or a
            symmetric matrix as a layer.
            It also warns if layers are paired by position although their order is in doubt, or if they are so wide that
            a measure such as CCA is 1 for any data.

    >>> x = np.random.default_rng(0).normal(size=(200, 8))
    >>> loss = alignment_loss({"s": x}, {"t0": x**2, "t1": -x}, pairs=[("s", "t1")], measure="nbs")
    >>> round(float(loss), 4)
    0.0
    """
    resolved = arguments.as_loss(arguments.trainable_measure(measure, measure_options))
    if teachers is None:
        raise TypeError("alignment_loss needs two sets of layers, but teachers is None.")
    sets = layer_sets(layer_axis, allow_empty=ranks.is_in_a_group(), students=students, teachers=teachers)
    refuse_detaching(students, teachers)
    sets, indices = only_paired(sets, chosen_pairs(sets, pairs))
    pair_weights = as_weights(weights, len(indices))

    batch_options = BatchOptions(
        sample_weight=sample_weight,
        per_example=per_example,
        axis_name=axis_name,
        mask=mask,
        reduce=reduce,
        feature_axis=feature_axis,
        memory_limit=check_limit(memory_limit),
        drop_outliers=drop_outliers,
    )
    scores = _pair_scores(sets, indices, resolved, batch_options, pair_weights)
    loss = mean_loss(scores, resolved, pair_weights)
    if return_scores:
        labels = pair_labels([layers.names for layers in sets], indices)
        return loss, LayerSeries(scores, labels, resolved.name)
    return loss


def redundancy_loss(
    layers: LayerSet,
    *,
    measure: MeasureLike = "cka",
    return_scores: bool = False,
    drop_outliers: bool = True,
    sample_weight: ArrayInput | None = None,
    per_example: bool = False,
    axis_name: Hashable | None = None,
    memory_limit: int | None = None,
    mask: ArrayInput | None = None,
    reduce: Reduce | None = None,
    feature_axis: int = -1,
    layer_axis: int | None = None,
    **measure_options: Any,
) -> Any:
    """Return the mean similarity over all pairs of distinct layers.

    An undefined pair counts as 1, so collapse is not rewarded. For a distance the loss is minus its mean, and an
    undefined pair counts as 0. For your own measure, it counts as the end of `range` that equal layers have, if that
    is finite. A few huge rows would decide the scores alone, so they are left out.

    Args:
        layers: A list, tuple or mapping of two or more layers, or one array that stacks them.
        measure: The name or function of a built-in measure that has a gradient, an instance of a class from
            `jaxsim.measures`, or a function f(x, y) that returns a scalar. A measure that is not symmetric takes each
            pair both ways. Your own function counts as a similarity, so the loss is the mean of f. Write a distance as
            a `jaxsim.measures.RowMeasure` with `is_distance`.
        return_scores: Whether to return each pair's score too, as `has_aux` expects it.
        drop_outliers: Whether to leave out the rows that `jaxsim.outliers` finds in any layer of a pair: positions
            under "tokens" and "mean", and otherwise samples. Your own function must name an argument `mask` for that.
        sample_weight: A non-negative weight for each sample, or under "tokens" for each position. It may be traced.
            Whole weights act as repeated rows, and scaling them all changes nothing.
            Your own `RowMeasure` or function takes no weights, except one for each example with `per_example`.
        per_example: Whether to score each entry of the first axis over its own positions, and average the losses:
            by `sample_weight`, if that has one entry an example. Examples with too few counted rows are left out.
        axis_name: The axis, or a tuple of axes, over which `shard_map` or `pmap` has split the rows.
        memory_limit: The working memory in bytes. With a limit, the work is done in blocks that fit.
        mask: The samples or positions that count. It does not weigh them.
        reduce: What becomes of the position axes: "flatten", "mean", "first", "last" or "tokens". It must be given if
            "flatten", the default, would leave a layer more features than samples.
        feature_axis: The axis of the features.
        layer_axis: The axis of the layers, for a set that is one array.
        **measure_options: The options of a built-in measure, such as `ridge`.

    Returns:
        The loss; or with `return_scores`, the loss and a `LayerSeries` of the scores as they enter it, named "x vs y".

    Raises:
        TypeError: If `layers` is one array and has no `layer_axis`, or if the measure lacks an option.
            It is also raised if a PyTorch tensor requires grad, which only `for_torch` can give it.
        ValueError: If there are fewer than two layers; if the measure is unknown, has no gradient, or cannot take this
            `sample_weight`; if the layers, `mask` and `sample_weight` do not fit each other; if NumPy weights are
            negative or not finite; if `per_example` finds no positions; or if the work exceeds `memory_limit`.

    Warns:
        JaxsimWarning: If the input looks like a mistake: a `mask` of floats that may be meant as weights, or a
            symmetric matrix as a layer.
            It also warns if the layers are so wide that a measure such as CCA is 1 for any data.

    >>> x = np.random.default_rng(0).normal(size=(200, 8))
    >>> float(redundancy_loss([x, np.zeros((200, 3))]))
    1.0
    """
    resolved = arguments.trainable_measure(measure, measure_options)
    sets = layer_sets(layer_axis, allow_empty=ranks.is_in_a_group(), layers=layers)
    names = sets[0].names
    if len(names) < 2:
        raise ValueError(f"redundancy_loss needs at least two layers, but got only {sets[0].describe(0)}.")
    refuse_detaching(layers)
    pairs = tuple((i, j) for j in range(len(names)) for i in range(j))
    if not resolved.symmetric:
        pairs += tuple((j, i) for i, j in pairs)

    batch_options = BatchOptions(
        sample_weight=sample_weight,
        per_example=per_example,
        axis_name=axis_name,
        mask=mask,
        reduce=reduce,
        feature_axis=feature_axis,
        memory_limit=check_limit(memory_limit),
        drop_outliers=drop_outliers,
    )
    scores = _pair_scores(sets, pairs, resolved, batch_options, undefined=arguments.undefined_redundancy(resolved))
    loss = -scores.mean() if resolved.is_distance else scores.mean()
    if return_scores:
        labels = tuple(f"{names[i]} vs {names[j]}" for i, j in pairs)
        return loss, LayerSeries(scores, labels, resolved.name)
    return loss


def for_torch(loss: Callable[..., Any], *, has_aux: bool = False, group: "ProcessGroup | None" = None) -> "Module":
    """Return the same loss for PyTorch tensors, or lists and dicts of them, with autograd.

    The value and each gradient are JAX's, on the tensors' own device. On a GPU that JAX can use, the tensors stay
    there; from any other device they go through the CPU. The loss has first derivatives only. Options pass through:
    `for_torch(alignment_loss)(students, teachers, mask=attention_mask, reduce="tokens").backward()`.

    The losses of this module are compiled, and their batches are padded to a few sizes, so any lengths will do. Your
    own function runs as it is, and so sees every change to what it reads. Put `jax.jit` around it for speed. Either way
    it compiles for each new shape, so pad its batches yourself.

    The sizes are the powers of two, one more between any two of them above 1,024, and those of the first batch, so that
    a fixed shape is never padded. Padding changes a value only by rounding. Nothing is padded for a `memory_limit`, for
    your own measure of rows, or where layers differ in length. A compiled loss looks for huge rows to warn of only in
    its first batch. It is a few milliseconds slower if an argument is a NumPy array or your own measure, or once its
    options have taken eight different values.

    Args:
        loss: Any JAX function that returns a scalar.
        has_aux: Whether `loss` returns a pair of the scalar and other results, as with `return_scores`. Their arrays
            come back as tensors without gradients. `running_loss` needs it, for its state.
        group: A process group of `torch.distributed`, such as `group.WORLD`. Each loss of this module that `loss` calls
            then scores the rows of all ranks, and only means and d x d moments travel. Every rank gets that value,
            and a gradient whose mean over the ranks, which `DistributedDataParallel` takes, is the one-process
            gradient. All ranks must make each call, with any number of rows, or none, and `loss` runs up to three
            times a step. The measure must be a built-in one that has a gradient and that an exact stream gives, or an
            instance of a `jaxsim.measures.CovarianceMeasure`. The losses then take no `per_example`, `axis_name` or
            `memory_limit`, and cannot stand inside an inner `jit`, `vmap` or `scan`. If the ranks differ in their
            layers' names, widths, pairs, measure or `reduce`, all raise an error. A running loss also needs its layers
            in the same order.

    Returns:
        A `torch.nn.Module` that takes the arguments of `loss`. It can be copied, saved if `loss` can, and put through
        `torch.compile`, and through `grad`, `jvp` and `vmap` of `torch.func`.

    Raises:
        ModuleNotFoundError: If PyTorch is not installed.
        TypeError: If `group` is not a process group that this rank is in.
    """
    with requires_extra("torch"):
        import torch  # noqa: F401

    from jaxsim._torch.loss import TorchLoss

    return TorchLoss(loss, has_aux, group)
