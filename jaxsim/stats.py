"""Whether a score means anything: permutation tests, standard errors, intervals, differences and influence.

Rows that are not independent are permuted, split or left out together: those with the same id in `groups`, or by
default under `reduce="tokens"`, those of one sequence.
"""

from dataclasses import replace
from statistics import NormalDist
from typing import Any

import chex
import jax
from jaxtyping import Array, Bool, Float

from jaxsim._analysis.difference import Difference, paired_difference, rivals
from jaxsim._analysis.interval import Interval, debiased_interval
from jaxsim._analysis.jackknife import cka_influence
from jaxsim._analysis.matrices import as_sample_numbers, compares_matrices
from jaxsim._analysis.permutation import (
    PairwisePermutationTest,
    PermutationTest,
    pairwise_test,
    permutation_keys,
    permuted_scores,
    summarise,
)
from jaxsim._analysis.resampling import Halves, name_of_units, standard_error_of, subset_differences
from jaxsim._analysis.sets import score_matrix
from jaxsim._engine import CallOptions
from jaxsim._inputs.arrays import is_traced
from jaxsim._inputs.checks import checked_inputs, gather_inputs
from jaxsim._inputs.groups import Groups, as_groups, groups_or_warning, padded_groups
from jaxsim._inputs.layers import Layers, layer_sets, one_layer
from jaxsim._inputs.rows import Inputs, Reduce, x_and_y
from jaxsim._limits import check_limit
from jaxsim._measures.base import BaseMeasure
from jaxsim._measures.chance import WITH_A_FORMULA, chance_of
from jaxsim._measures.registry import MeasureLike, is_function_with_argument, plain_options, resolve
from jaxsim._results import LayerMatrix, with_description
from jaxsim._types import ArrayInput, LayerSet
from jaxsim._warn import warn

__all__ = [
    "Difference",
    "Interval",
    "PairwisePermutationTest",
    "PermutationTest",
    "difference",
    "influence",
    "interval",
    "pairwise_chance",
    "pairwise_permutation_test",
    "pairwise_standard_error",
    "permutation_test",
]


def permutation_test(
    x: ArrayInput,
    y: ArrayInput,
    *,
    key: chex.PRNGKey,
    measure: MeasureLike = "cka",
    permutations: int = 200,
    memory_limit: int | None = None,
    groups: ArrayInput | None = None,
    mask: ArrayInput | None = None,
    reduce: Reduce = "flatten",
    feature_axis: int = -1,
    **measure_options: Any,
) -> PermutationTest:
    """Test whether `x` and `y` are more alike than with the rows of `y` shuffled.

    Given two matrices and a function of `jaxsim.gram`, it shuffles the rows and the columns of `y` together.

    Padded sequences change places only with sequences of the same mask, and groups only with groups of the same size.
    That keeps the test exact. The layers are prepared once, so a permutation costs about n² for CKA, one
    solve for NBS, and n²d for RSA and the neighbours.

    Args:
        x: A representation, with the samples first.
        y: Another of the same samples. Its width may differ.
        key: The JAX random key for the permutations.
        measure: A built-in measure's name or function, an instance of a class from `jaxsim.measures`, or a function
            f(x, y) that returns a scalar. Your own function counts as a similarity: larger must mean more alike, and
            `calibrated` takes 1 as its top.
        permutations: The number of permutations. The p-value is at least 1 / (permutations + 1).
        memory_limit: The working memory in bytes, beyond the inputs. Without a limit, the planner aims at 1 GiB on a
            CPU, and at a quarter of an accelerator's memory.
        groups: An id for each sample, or with `reduce="tokens"` for each sequence or position. Samples with the same
            id are permuted together, and the groups may differ in size. The ids cannot be traced.
            `heldout_r2` and `debiased_cka` get the same groups.
        mask: The samples or positions that count.
        reduce: What becomes of the position axes: "flatten", "mean", "first", "last" or "tokens".
        feature_axis: The axis of the features.
        **measure_options: The measure's own options, such as `k`.

    Returns:
        The score, its chance level, its p-value and its calibrated form. All are NaN if the score is.

    Raises:
        TypeError: If `key` is not a random key, or the measure has no such option.
        ValueError: If there is only one group or an id is missing.
        ValueError: If the layers or the mask do not agree in their samples, an option is invalid, or the work cannot
            fit in `memory_limit`.

    Warns:
        JaxsimWarning: If there are fewer than 19 permutations, or too few sequences share a mask to be shuffled well.
        JaxsimWarning: If your own measure is far higher with shuffled samples, as a distance would be.
        JaxsimWarning: If a layer does not suit the measure, as when it is too wide for its samples.
        JaxsimWarning: If there are no `groups`, but neighbouring rows resemble each other on both sides.
        JaxsimWarning: If a few huge rows hold most of a layer's variance. `jaxsim.outliers` finds them.

    >>> x = np.random.default_rng(0).normal(size=(200, 8))
    >>> round(float(permutation_test(x, x[:, :4], key=jax.random.key(0), permutations=99).p_value), 3)
    0.01
    """
    sets = [one_layer(x, "x"), one_layer(y, "y")]
    inputs = checked_inputs(sets, mask, reduce, feature_axis)
    resolved, checked_groups = _measure_and_groups(measure, measure_options, groups, sets, inputs)
    if compares_matrices(measure, sets):
        sets, resolved = as_sample_numbers(sets, measure, measure_options, mask)
        inputs = checked_inputs(sets, None, reduce, feature_axis)
    options = CallOptions(memory_limit=check_limit(memory_limit))
    keys = permutation_keys(key, permutations, inputs, checked_groups)
    draws = permuted_scores(sets, inputs, checked_groups, resolved, keys, options)
    cells, _ = summarise(draws, resolved.is_distance)
    return with_description(jax.tree.map(lambda matrix: matrix[0, 0], cells), measure=resolved.name)


def pairwise_permutation_test(
    a: LayerSet,
    b: LayerSet | None = None,
    *,
    key: chex.PRNGKey,
    measure: MeasureLike = "cka",
    permutations: int = 200,
    memory_limit: int | None = None,
    groups: ArrayInput | None = None,
    mask: ArrayInput | None = None,
    reduce: Reduce = "flatten",
    feature_axis: int = -1,
    layer_axis: int | None = None,
    **measure_options: Any,
) -> PairwisePermutationTest:
    """Test, for every pair of layers, whether they are more alike than with the rows of `b` shuffled.

    One set of permutations serves all pairs. Padded sequences change places only with sequences of the same mask,
    and groups only with groups of the same size. That keeps the test exact. For each pair, a permutation costs about
    n² for CKA, one solve for NBS, and n²d for RSA and the neighbours.

    Args:
        a: A list, tuple or mapping of layers, or one array that stacks them.
        b: Another such set, of the same samples. By default it is `a`.
        key: The JAX random key for the permutations.
        measure: A built-in measure's name or function, an instance of a class from `jaxsim.measures`, or a function
            f(x, y) that returns a scalar. Your own function counts as a similarity: larger must mean more alike, and
            `calibrated` takes 1 as its top.
        permutations: The number of permutations. Each p-value is at least 1 / (permutations + 1).
        memory_limit: The working memory in bytes, beyond the inputs. Without a limit, the planner aims at 1 GiB on a
            CPU, and at a quarter of an accelerator's memory.
        groups: An id for each sample, or with `reduce="tokens"` for each sequence or position. Samples with the same
            id are permuted together, and the groups may differ in size. The ids cannot be traced.
            `heldout_r2` and `debiased_cka` get the same groups.
        mask: The samples or positions that count.
        reduce: What becomes of the position axes: "flatten", "mean", "first", "last" or "tokens".
        feature_axis: The axis of the features.
        layer_axis: The axis of the layers, for a set that is one array.
        **measure_options: The measure's own options, such as `k`.

    Returns:
        The scores, their chance levels, p-values and calibrated forms, with a row for each layer of `a` and a column
        for each layer of `b`. Its `adjusted_p_value` controls the family-wise error rate.

    Raises:
        TypeError: If `key` is not a random key, a set is one array without `layer_axis`, or the measure has no such
            option.
        ValueError: If there is only one group or an id is missing.
        ValueError: If the layers or the mask do not agree in their samples, an option is invalid, or the work cannot
            fit in `memory_limit`.

    Warns:
        JaxsimWarning: If there are fewer than 19 permutations, or too few sequences share a mask to be shuffled well.
        JaxsimWarning: If your own measure is far higher with shuffled samples, as a distance would be.
        JaxsimWarning: If a layer does not suit the measure, as when it is too wide for its samples.
        JaxsimWarning: If there are no `groups`, but neighbouring rows resemble each other on both sides.
        JaxsimWarning: If a few huge rows hold most of a layer's variance. `jaxsim.outliers` finds them.

    >>> x = np.random.default_rng(0).normal(size=(200, 8))
    >>> test = pairwise_permutation_test([x[:, :4]], [x[:, :2], x[:, 4:]], key=jax.random.key(0))
    >>> test.adjusted_p_value < 0.01
    Array([[ True, False]], dtype=bool)
    """
    sets = layer_sets(layer_axis, a=a, b=a if b is None else b)
    if compares_matrices(measure, sets):
        raise ValueError(
            "These layers are matrices over the samples, whose rows and columns must be shuffled together. Give each "
            "pair to stats.permutation_test."
        )
    inputs = checked_inputs(sets, mask, reduce, feature_axis)
    resolved, checked_groups = _measure_and_groups(measure, measure_options, groups, sets, inputs)
    options = CallOptions(memory_limit=check_limit(memory_limit))
    return pairwise_test(sets, inputs, checked_groups, resolved, key, permutations, options)


def pairwise_chance(
    a: LayerSet,
    b: LayerSet | None = None,
    *,
    measure: MeasureLike = "cka",
    memory_limit: int | None = None,
    mask: ArrayInput | None = None,
    reduce: Reduce = "flatten",
    feature_axis: int = -1,
    layer_axis: int | None = None,
    **measure_options: Any,
) -> LayerMatrix:
    """Compute the chance level of each score of `pairwise`: its exact mean over all orders of one layer's rows.

    It comes from a formula, so it costs no more than `pairwise`. With `reduce="tokens"` it is the level for shuffled
    tokens, which is lower than that for shuffled sequences. For the latter, and for any other measure, take the
    `null_mean` of `pairwise_permutation_test`.

    Args:
        a: A list, tuple or mapping of layers, or one array that stacks them.
        b: Another such set, of the same samples. By default it is `a`.
        measure: "cka", "cca" with `power=2`, "linear_r2", "mutual_knn", "jaccard_knn", or "rsa" unless it has
            `compare="cosine"`.
        memory_limit: The working memory in bytes, beyond the inputs. Without a limit, the planner aims at 1 GiB on a
            CPU, and at a quarter of an accelerator's memory.
        mask: The samples or positions that count.
        reduce: What becomes of the position axes: "flatten", "mean", "first", "last" or "tokens".
        feature_axis: The axis of the features.
        layer_axis: The axis of the layers, for a set that is one array.
        **measure_options: The measure's own options, such as `k`.

    Returns:
        The chance level of each pair. It is NaN for a layer that is not finite, and for the neighbour measures where
        both layers have tied neighbours, since their formula does not hold there.

    Raises:
        TypeError: If a set is one array without `layer_axis`, or the measure has no such option.
        ValueError: If the measure has no formula for its chance level, the layers or the mask do not agree in their
            samples, an option is invalid, or the work cannot fit in `memory_limit`.

    Warns:
        JaxsimWarning: If a few huge rows hold most of a layer's variance. `jaxsim.outliers` finds them.

    >>> x = np.random.default_rng(0).normal(size=(101, 8))
    >>> pairwise_chance([x], [x[:, :4]], measure="mutual_knn", k=5).values.round(3)
    Array([[0.05]], dtype=float32)
    """
    resolved = resolve(measure, measure_options)
    chance = chance_of(resolved)
    if chance is None:
        raise ValueError(
            f"{resolved.name} has no formula for its chance level; those that do are {WITH_A_FORMULA}. Use the "
            "null_mean of stats.pairwise_permutation_test."
        )
    sets = layer_sets(layer_axis, a=a, b=None if b is a else b)
    inputs = checked_inputs(sets, mask, reduce, feature_axis)
    levels = score_matrix(sets, inputs, chance, CallOptions(memory_limit=check_limit(memory_limit)))
    return replace(levels, measure=f"{resolved.name}_chance", measure_options=plain_options(resolved))


def pairwise_standard_error(
    a: LayerSet,
    b: LayerSet | None = None,
    *,
    key: chex.PRNGKey,
    measure: MeasureLike = "cka",
    repeats: int = 20,
    memory_limit: int | None = None,
    groups: ArrayInput | None = None,
    mask: ArrayInput | None = None,
    reduce: Reduce = "flatten",
    feature_axis: int = -1,
    layer_axis: int | None = None,
    **measure_options: Any,
) -> LayerMatrix:
    """Estimate how far each score of `pairwise` would move with fresh samples, as a standard deviation.

    The samples are split in two at random, `repeats` times, and the scores of the halves are compared. That does not
    show a measure's bias. It costs 2 · `repeats` calls of `pairwise` on a copy of half the samples, or with
    `groups` on all samples under a mask.

    Args:
        a: A list, tuple or mapping of layers, or one array that stacks them.
        b: Another such set, of the same samples. By default it is `a`.
        key: The JAX random key for the splits.
        measure: A built-in measure's name or function, an instance of a class from `jaxsim.measures`, or a function
            f(x, y) that returns a scalar.
        repeats: The number of splits. The result is itself uncertain by about 1 / √(2 · repeats) of its size.
        memory_limit: The working memory in bytes, beyond the inputs. Without a limit, the planner aims at 1 GiB on a
            CPU, and at a quarter of an accelerator's memory.
        groups: An id for each sample, or with `reduce="tokens"` for each sequence or position. Samples with the same
            id are kept together, and the groups may differ in size. The ids cannot be traced.
            `heldout_r2` and `debiased_cka` get the same groups. Your own function must then take `mask=`.
        mask: The samples or positions that count.
        reduce: What becomes of the position axes: "flatten", "mean", "first", "last" or "tokens".
        feature_axis: The axis of the features.
        layer_axis: The axis of the layers, for a set that is one array.
        **measure_options: The measure's own options, such as `k`.

    Returns:
        The standard error of each pair's score. It is NaN where a half's score is, and where a half is so small that
        all data has the same score, as two samples have.

    Raises:
        TypeError: If `key` is not a random key, a set is one array without `layer_axis`, or the measure has no such
            option.
        ValueError: If there is only one group or an id is missing.
        ValueError: If there is only one sample, the layers or the mask do not agree in their samples, an option is
            invalid, or the work cannot fit in `memory_limit`.

    Warns:
        JaxsimWarning: If there are too few samples or sequences to compare halves, or a layer is so wide that a half
            would get the measure's top score with any data.
        JaxsimWarning: If there are no `groups`, but neighbouring rows resemble each other on both sides.
        JaxsimWarning: If a few huge rows hold most of a layer's variance. `jaxsim.outliers` finds them.

    >>> x = np.random.default_rng(0).normal(size=(200, 8))
    >>> error = pairwise_standard_error([x], [x[:, :4]], key=jax.random.key(0))
    >>> bool(0.005 < error.values[0, 0] < 0.05)
    True
    """
    sets = layer_sets(layer_axis, a=a, b=None if b is a else b)
    x_layers, y_layers = x_and_y(sets)
    inputs = checked_inputs(sets, mask, reduce, feature_axis)
    resolved, checked_groups = _measure_and_groups(measure, measure_options, groups, sets, inputs)
    options = CallOptions(memory_limit=check_limit(memory_limit))
    differences = subset_differences(sets, inputs, checked_groups, resolved, key, repeats, Halves(), options)
    errors = standard_error_of(differences)
    return LayerMatrix(errors, x_layers.names, y_layers.names, resolved.name, measure_options=plain_options(resolved))


def difference(
    x1: ArrayInput,
    x2: ArrayInput,
    y: ArrayInput,
    *,
    key: chex.PRNGKey,
    measure: MeasureLike = "cka",
    level: float = 0.95,
    repeats: int = 20,
    memory_limit: int | None = None,
    groups: ArrayInput | None = None,
    mask: ArrayInput | None = None,
    reduce: Reduce = "flatten",
    feature_axis: int = -1,
    **measure_options: Any,
) -> Difference:
    """Estimate whether `x1` scores higher against `y` than `x2` does, with a confidence interval.

    Both scores are taken on the same random subsets of the samples, so the error that they share cancels. The interval
    is often far narrower than those of the two scores suggest. It does not show bias: with few samples, a layer with
    more directions gains in CKA and NBS, and loses in "heldout_r2". Nor does it allow for choosing the two layers on
    the same data. Each subset leaves out a quarter of the data, and the interval errs on the wide side. It costs
    2 · `repeats` + 1 calls of `pairwise`.

    Args:
        x1: A representation, with the samples first.
        x2: Its rival, of the same samples. Its width may differ.
        y: What both are scored against, such as a recording.
        key: The JAX random key for the splits.
        measure: A built-in measure's name or function, an instance of a class from `jaxsim.measures`, or a function
            f(x, y) that returns a scalar.
        level: The confidence level, between 0 and 1.
        repeats: The number of splits. More of them narrow the interval a little.
        memory_limit: The working memory in bytes, beyond the inputs. Without a limit, the planner aims at 1 GiB on a
            CPU, and at a quarter of an accelerator's memory.
        groups: An id for each sample, or with `reduce="tokens"` for each sequence or position. Samples with the same
            id are kept together, and the groups may differ in size. The ids cannot be traced.
            `heldout_r2` and `debiased_cka` get the same groups. Your own function must then take `mask=`.
        mask: The samples or positions that count.
        reduce: What becomes of the position axes: "flatten", "mean", "first", "last" or "tokens".
        feature_axis: The axis of the features.
        **measure_options: The measure's own options, such as `k`.

    Returns:
        The score of `x1` minus that of `x2`, its standard error, and the ends of its interval. The last three are NaN
        where a subset's score is.

    Raises:
        TypeError: If `key` is not a random key, or the measure has no such option.
        ValueError: If there is only one sample or group, the layers, the groups or the mask do not agree in their
            samples, an option is invalid, or the work cannot fit in `memory_limit`.

    Warns:
        JaxsimWarning: If there are too few samples, sequences or groups, or a layer is too wide for the measure.
        JaxsimWarning: If there are no `groups`, but neighbouring rows resemble each other on both sides.
        JaxsimWarning: If a few huge rows hold most of a layer's variance. `jaxsim.outliers` finds them.

    >>> x = np.random.default_rng(0).normal(size=(200, 8))
    >>> result = difference(x[:, :6], x[:, :4], x, key=jax.random.key(0))
    >>> bool(0 < result.low < result.value < result.high)
    True
    """
    _check_level(level)
    sets = [rivals(x1, x2), one_layer(y, "y")]
    inputs = checked_inputs(sets, mask, reduce, feature_axis)
    resolved, checked_groups = _measure_and_groups(measure, measure_options, groups, sets, inputs)
    options = CallOptions(memory_limit=check_limit(memory_limit))
    result = paired_difference(sets, inputs, checked_groups, resolved, key, repeats, level, options)
    return with_description(result, measure=resolved.name, level=level)


def interval(
    x: ArrayInput,
    y: ArrayInput,
    *,
    level: float = 0.95,
    groups: ArrayInput | None = None,
    mask: ArrayInput | None = None,
    reduce: Reduce = "flatten",
    feature_axis: int = -1,
) -> Interval:
    """Compute a jackknife confidence interval for `debiased_cka`, in closed form at the cost of a few CKAs.

    It leaves out the pairs of rows within a group, or under `reduce="tokens"` within a sequence, as
    `debiased_cka` does when it is given `groups`. The jackknife is corrected for being too wide near 0, beyond 1,024
    rows from evenly spaced samples. The interval is too narrow where a few samples dominate a layer.

    Args:
        x: A representation, with the samples first.
        y: Another of the same samples. Its width may differ.
        level: The confidence level, between 0 and 1.
        groups: An id for each sample, or with `reduce="tokens"` for each sequence or position. Samples with the same
            id are left out together, and the groups may differ in size. The ids cannot be traced.
        mask: The samples or positions that count.
        reduce: What becomes of the position axes: "flatten", "mean", "first", "last" or "tokens".
        feature_axis: The axis of the features.

    Returns:
        The score, the ends of its interval, and its standard error. The last three are NaN with fewer than 5 unmasked
        samples, sequences or groups.

    Raises:
        ValueError: If there is only one group or an id is missing.
        ValueError: If `level` is not between 0 and 1, the layers or the mask do not agree in their samples, or an
            option is invalid.

    Warns:
        JaxsimWarning: If a few samples or sequences dominate a layer. Under `jit` that goes unnoticed.
        JaxsimWarning: If there are no `groups`, but neighbouring rows resemble each other on both sides.
        JaxsimWarning: If a few huge rows hold most of a layer's variance. `jaxsim.outliers` finds them.

    >>> x = np.random.default_rng(0).normal(size=(200, 8))
    >>> result = interval(x, x[:, :4])
    >>> bool(result.low < 0.5**0.5 < result.high)
    True
    """
    _check_level(level)
    sets = [one_layer(x, "x"), one_layer(y, "y")]
    inputs = gather_inputs(sets, mask, reduce, feature_axis)
    checked_groups = groups_or_warning(groups, sets, inputs)
    z = NormalDist().inv_cdf((1 + level) / 2)
    result, is_dominated = debiased_interval(inputs, padded_groups(checked_groups, inputs), z)
    if not is_traced(is_dominated):
        _warn_if_dominated(is_dominated, name_of_units(inputs, checked_groups))
    return with_description(result, level=level)


def _warn_if_dominated(is_dominated: Bool[Array, "2"], unit_name: str) -> None:
    """Warn that an interval is too narrow, if a few samples, sequences or groups dominate x or y."""
    names = [name for name, dominated in zip(("x", "y"), is_dominated, strict=True) if dominated]
    if names:
        warn(
            f"A few {unit_name} dominate {' and '.join(names)}, so this "
            "interval is too narrow. Find them with stats.influence and mask them, or use many more samples."
        )


def influence(
    x: ArrayInput,
    y: ArrayInput,
    *,
    groups: ArrayInput | None = None,
    mask: ArrayInput | None = None,
    reduce: Reduce = "flatten",
    feature_axis: int = -1,
) -> Float[Array, " samples"]:
    """Compute, for each sample, `cka` minus `cka` without that sample, in closed form at the cost of a few CKAs.

    Args:
        x: A representation, with the samples first.
        y: Another of the same samples. Its width may differ.
        groups: An id for each sample, or with `reduce="tokens"` for each sequence or position. Samples with the same
            id are left out together, and the groups may differ in size. The ids cannot be traced.
        mask: The samples or positions that count.
        reduce: What becomes of the position axes: "flatten", "mean", "first", "last" or "tokens".
        feature_axis: The axis of the features.

    Returns:
        The influence of each sample, which is NaN for a masked sample, and for all if `cka` is NaN. With
        `reduce="tokens"` there is one entry a sequence. For one entry a token, `pool` both layers first. With
        `groups` there is one entry an id, in sorted order.

    Raises:
        ValueError: If there is only one group or an id is missing.
        ValueError: If the layers or the mask do not agree in their samples, or an option is invalid.

    Warns:
        JaxsimWarning: If `reduce="mean"` and a few huge positions hold most of a layer's variance.

    >>> x = np.random.default_rng(0).normal(size=(200, 8))
    >>> x[7] *= 30
    >>> int(influence(x[:, :4], x[:, 4:]).argmax())
    7
    """
    sets = [one_layer(x, "x"), one_layer(y, "y")]
    inputs = gather_inputs(sets, mask, reduce, feature_axis, sees_lengths=False)  # The result shows huge samples.
    return cka_influence(inputs, padded_groups(as_groups(groups, sets[0], inputs), inputs))


def _check_level(level: float) -> None:
    if not 0 < level < 1:
        raise ValueError(f"level must lie between 0 and 1, such as 0.95, but is {level!r}.")


def _measure_and_groups(
    measure: MeasureLike, measure_options: dict[str, Any], groups: Any, sets: list[Layers], inputs: Inputs
) -> tuple[BaseMeasure, Groups | None]:
    """Resolve the measure, and check the groups. A user's function may have an option of that name, and keeps it."""
    if groups is not None and is_function_with_argument(measure, "groups"):
        warn(
            "groups goes to your measure, which has an argument of that name, so this statistic takes the rows singly. "
            "To keep groups of rows together, bind that argument in a lambda."
        )
        return resolve(measure, measure_options | {"groups": groups}), None
    return resolve(measure, measure_options), groups_or_warning(groups, sets, inputs)
