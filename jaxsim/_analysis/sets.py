"""Measures over sets of layers."""

from typing import Any

from jaxsim._engine import CallOptions, score_sets
from jaxsim._inputs.checks import checked_inputs
from jaxsim._inputs.layers import Layers, layer_sets, warn_if_guessed
from jaxsim._inputs.pairs import matched
from jaxsim._inputs.rows import Inputs, Reduce, x_and_y
from jaxsim._limits import check_limit
from jaxsim._measures.base import BaseMeasure
from jaxsim._measures.debiased import DebiasedCKA
from jaxsim._measures.heldout import HeldOutFit
from jaxsim._measures.registry import MeasureLike, builtin_name, plain_options, resolve
from jaxsim._results import LayerMatrix, LayerSeries
from jaxsim._types import ArrayInput, LayerSet


def pairwise(
    a: LayerSet,
    b: LayerSet | None = None,
    *,
    measure: MeasureLike = "cka",
    groups: ArrayInput | None = None,
    memory_limit: int | None = None,
    mask: ArrayInput | None = None,
    reduce: Reduce = "flatten",
    feature_axis: int = -1,
    layer_axis: int | None = None,
    **measure_options: Any,
) -> LayerMatrix:
    """Score every layer of `a` against every layer of `b`, or of `a` itself.

    Each layer is prepared once. CKA then costs the lesser of n²d a layer and nd² a pair, and NBS min(n, d)² · n a
    pair. Distances come from 1 − NBS, so they do not resolve below about 3e-3 of a layer's size; the single-pair
    functions do.

    Args:
        a: A list, tuple or mapping of layers, or one array that stacks them.
        b: Another such set, of the same samples. By default it is `a`.
        measure: A built-in measure's name or function, an instance of a class from `jaxsim.measures`, or a function
            f(x, y) that returns a scalar.
        groups: An id for each sample, or with `reduce="tokens"` for each sequence or position, for rows that are not
            independent. "debiased_cka" leaves out the pairs of rows within a group, and "heldout_r2" holds out whole
            groups. The other built-in measures take none. The ids cannot be traced.
        memory_limit: The working memory in bytes, beyond the inputs. Without a limit, the planner aims at 1 GiB on a
            CPU, and at a quarter of an accelerator's memory.
        mask: The samples or positions that count.
        reduce: What becomes of the position axes: "flatten", "mean", "first", "last" or "tokens".
        feature_axis: The axis of the features.
        layer_axis: The axis of the layers, for a set that is one array.
        **measure_options: The measure's own options, such as `k`.

    Returns:
        The scores, with a row for each layer of `a` and a column for each layer of `b`. An undefined layer gives NaN
        in its own cells only.

    Raises:
        TypeError: If a set is one array without `layer_axis`, or the measure has no such option.
        ValueError: If the layers or the mask do not agree in their samples, an option is invalid, or the work cannot
            fit in `memory_limit`.

    Warns:
        JaxsimWarning: If a layer does not suit the measure, as when it is too wide for its samples or has many ties.
        JaxsimWarning: If a few huge rows hold most of a layer's variance. `jaxsim.outliers` finds them.

    >>> x = np.random.default_rng(0).normal(size=(200, 8))
    >>> pairwise({"input": x, "relu": np.maximum(x, 0)}, {"half": x[:, :4]})
    cka      half
    input  0.6788
    relu   0.5576
    """
    sets = layer_sets(layer_axis, a=a, b=None if b is a else b)
    options = CallOptions(memory_limit=check_limit(memory_limit))
    inputs = checked_inputs(sets, mask, reduce, feature_axis)
    resolved, groups = _with_groups(measure, measure_options, groups)
    return score_matrix(sets, inputs, resolved, options, groups)


def paired(
    a: LayerSet,
    b: LayerSet,
    *,
    measure: MeasureLike = "cka",
    groups: ArrayInput | None = None,
    memory_limit: int | None = None,
    mask: ArrayInput | None = None,
    reduce: Reduce = "flatten",
    feature_axis: int = -1,
    layer_axis: int | None = None,
    **measure_options: Any,
) -> LayerSeries:
    """Score each layer of `a` against its partner in `b`.

    Partners go by name where the two sets have the same names, and otherwise by position.

    Args:
        a: A list, tuple or mapping of layers, or one array that stacks them.
        b: Another such set, with as many layers, of the same samples.
        measure: A built-in measure's name or function, an instance of a class from `jaxsim.measures`, or a function
            f(x, y) that returns a scalar.
        groups: An id for each sample, or with `reduce="tokens"` for each sequence or position, for rows that are not
            independent. "debiased_cka" leaves out the pairs of rows within a group, and "heldout_r2" holds out whole
            groups. The other built-in measures take none. The ids cannot be traced.
        memory_limit: The working memory in bytes, beyond the inputs. Without a limit, the planner aims at 1 GiB on a
            CPU, and at a quarter of an accelerator's memory.
        mask: The samples or positions that count.
        reduce: What becomes of the position axes: "flatten", "mean", "first", "last" or "tokens".
        feature_axis: The axis of the features.
        layer_axis: The axis of the layers, for a set that is one array.
        **measure_options: The measure's own options, such as `k`.

    Returns:
        One score for each layer of `a`, under that layer's name. It is NaN where either partner is undefined.

    Raises:
        TypeError: If `b` is None, a set is one array without `layer_axis`, or the measure has no such option.
        ValueError: If the sets differ in their number of layers, the layers or the mask do not agree in their
            samples, an option is invalid, or the work cannot fit in `memory_limit`.

    Warns:
        JaxsimWarning: If a layer does not suit the measure, as when it is too wide for its samples or has many ties.
        JaxsimWarning: If a few huge rows hold most of a layer's variance. `jaxsim.outliers` finds them.
        JaxsimWarning: If partners go by position, but the order of a set is a guess, as for a dict with sorted keys.

    >>> x = np.random.default_rng(0).normal(size=(200, 8))
    >>> paired({"u": x, "v": x**2}, {"v": 3 * x**2, "u": -x}).values.round(4)
    Array([1., 1.], dtype=float32)
    """
    if b is None:
        raise TypeError("paired needs two sets of layers, but b is None.")
    sets = layer_sets(layer_axis, a=a, b=b)
    x_layers, y_layers = sets
    pairs = matched(x_layers.names, y_layers.names, "paired")
    options = CallOptions(pairs=pairs, memory_limit=check_limit(memory_limit))
    inputs = checked_inputs(sets, mask, reduce, feature_axis)
    resolved, groups = _with_groups(measure, measure_options, groups)
    return _score_series(sets, inputs, resolved, options, groups, x_layers.names)


def adjacent(
    layers: LayerSet,
    *,
    measure: MeasureLike = "cka",
    groups: ArrayInput | None = None,
    memory_limit: int | None = None,
    mask: ArrayInput | None = None,
    reduce: Reduce = "flatten",
    feature_axis: int = -1,
    layer_axis: int | None = None,
    **measure_options: Any,
) -> LayerSeries:
    """Score each layer against the next.

    Args:
        layers: A list, tuple or mapping of at least two layers, or one array that stacks them.
        measure: A built-in measure's name or function, an instance of a class from `jaxsim.measures`, or a function
            f(x, y) that returns a scalar.
        groups: An id for each sample, or with `reduce="tokens"` for each sequence or position, for rows that are not
            independent. "debiased_cka" leaves out the pairs of rows within a group, and "heldout_r2" holds out whole
            groups. The other built-in measures take none. The ids cannot be traced.
        memory_limit: The working memory in bytes, beyond the inputs. Without a limit, the planner aims at 1 GiB on a
            CPU, and at a quarter of an accelerator's memory.
        mask: The samples or positions that count.
        reduce: What becomes of the position axes: "flatten", "mean", "first", "last" or "tokens".
        feature_axis: The axis of the features.
        layer_axis: The axis of the layers, for a set that is one array.
        **measure_options: The measure's own options, such as `k`.

    Returns:
        One score for each layer and the next, under the later layer's name. It is NaN where either is undefined.

    Raises:
        TypeError: If a set is one array without `layer_axis`, or the measure has no such option.
        ValueError: If there is only one layer, the layers or the mask do not agree in their samples, an option is
            invalid, or the work cannot fit in `memory_limit`.

    Warns:
        JaxsimWarning: If a layer does not suit the measure, as when it is too wide for its samples or has many ties.
        JaxsimWarning: If a few huge rows hold most of a layer's variance. `jaxsim.outliers` finds them.
        JaxsimWarning: If the order of the layers is a guess, as for a dict with sorted keys.

    >>> x = np.random.default_rng(0).normal(size=(200, 8))
    >>> adjacent([x, 2 * x, np.tanh(x)]).names
    ('1', '2')
    """
    sets = layer_sets(layer_axis, layers=layers)
    names = sets[0].names
    if len(names) < 2:
        raise ValueError(f"adjacent needs at least two layers, but got only {sets[0].describe(0)}.")
    warn_if_guessed(names)
    pairs = tuple((i, i + 1) for i in range(len(names) - 1))
    options = CallOptions(pairs=pairs, memory_limit=check_limit(memory_limit))
    inputs = checked_inputs(sets, mask, reduce, feature_axis)
    resolved, groups = _with_groups(measure, measure_options, groups)
    return _score_series(sets, inputs, resolved, options, groups, names[1:])


def _with_groups(measure: MeasureLike, measure_options: dict[str, Any], groups: Any) -> tuple[BaseMeasure, Any]:
    """Resolve the measure, and return the groups that are left for the engine. A user's function gets them itself."""
    if groups is None:
        return resolve(measure, measure_options), None
    if isinstance(measure, str) or builtin_name(measure) is not None:
        builtin = resolve(measure, measure_options)
        if not isinstance(builtin, DebiasedCKA | HeldOutFit):
            raise TypeError(
                f"{builtin.name} counts all pairs of rows, so it takes no groups. Use measure='debiased_cka', or give "
                "the groups to stats.pairwise_permutation_test, which finds the chance level of any measure."
            )
        return builtin, groups
    return resolve(measure, measure_options | {"groups": groups}), None


def score_matrix(
    sets: list[Layers], inputs: Inputs, measure: BaseMeasure, options: CallOptions, groups: Any = None
) -> LayerMatrix:
    """Do the work of `pairwise` on checked layers. The command calls this too, to pass its progress bar."""
    x_layers, y_layers = x_and_y(sets)
    values = score_sets(sets, inputs, measure, options, groups)
    return LayerMatrix(values, x_layers.names, y_layers.names, measure.name, measure_options=plain_options(measure))


def _score_series(
    sets: list[Layers], inputs: Inputs, measure: BaseMeasure, options: CallOptions, groups: Any, names: tuple[str, ...]
) -> LayerSeries:
    """Score the pairs that `options` lists, and give their scores these `names`."""
    values = score_sets(sets, inputs, measure, options, groups)
    return LayerSeries(values, names, measure.name, measure_options=plain_options(measure))
