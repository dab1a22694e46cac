"""The measures as scalars to minimise. Gradients reach both sides: put `stop_gradient` on a frozen teacher.

With a constant side or an all-padding batch the CKA and NBS losses are 1, with a zero gradient. NaN or
infinity in a counted row gives NaN. Under `shard_map` or `pmap`, `axis_name` gives every device the global
batch's loss, such that the `pmean` of the gradients is the one-device gradient. Sharded arrays under `jit`
need no `axis_name`.
"""

import math
from collections.abc import Hashable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxsim._autograd import for_torch, warn_if_detaching
from jaxsim._engine import Task, scores
from jaxsim._inputs.checks import pair_inputs
from jaxsim._inputs.layers import layer_sets
from jaxsim._inputs.pairs import as_weights, layer_pairs, only_paired
from jaxsim._inputs.rows import Inputs, Reduce
from jaxsim._limits import check_limit
from jaxsim._linalg.nuclear import Method
from jaxsim._measures.base import Measure
from jaxsim._measures.bures import NBS, ProcrustesLoss
from jaxsim._measures.cka import CKA
from jaxsim._measures.debiased import DebiasedCKA
from jaxsim._measures.guards import on_inputs
from jaxsim._measures.registry import names, resolve

__all__ = ["alignment_loss", "cka_loss", "for_torch", "nbs_loss", "procrustes_loss", "redundancy_loss"]

Scalar = Float[Array, ""]


def cka_loss(
    student: Any,
    teacher: Any,
    *,
    debiased: bool = False,
    axis_name: Hashable | None = None,
    mask: Any = None,
    reduce: Reduce = "flatten",
    feature_axis: int = -1,
) -> Scalar:
    """1 − `cka`, from 0 to 1; or 1 − `debiased_cka`, from 0 to 2, which suits batches narrower than the layers.

    >>> x = np.random.default_rng(0).normal(size=(200, 8))
    >>> float(cka_loss(np.ones((200, 3)), x))
    1.0
    """
    measure = DebiasedCKA() if debiased else CKA()
    return _one_pair(student, teacher, measure, axis_name, mask, reduce, feature_axis)


def nbs_loss(
    student: Any,
    teacher: Any,
    *,
    method: Method = "auto",
    axis_name: Hashable | None = None,
    mask: Any = None,
    reduce: Reduce = "flatten",
    feature_axis: int = -1,
) -> Scalar:
    """1 − `nbs`, from 0 to 1. The gradient costs about 70 products of size min(n, d).

    >>> x = np.random.default_rng(0).normal(size=(200, 8))
    >>> jax.grad(nbs_loss)(x[:, :4], x).shape
    (200, 4)
    """
    return _one_pair(student, teacher, NBS(method), axis_name, mask, reduce, feature_axis)


def procrustes_loss(
    student: Any,
    teacher: Any,
    *,
    method: Method = "auto",
    axis_name: Hashable | None = None,
    mask: Any = None,
    reduce: Reduce = "flatten",
    feature_axis: int = -1,
) -> Scalar:
    """`procrustes_distance`² / samples: the mean squared error after the best rotation. It sees scale.

    It is 0 for an all-padding batch. A constant side gives the other side's total variance.

    >>> x = np.array([[1.0, 0.0], [-1.0, 0.0]])
    >>> round(float(procrustes_loss(3 * x[:, ::-1], x)), 4)
    4.0
    """
    return _one_pair(student, teacher, ProcrustesLoss(method), axis_name, mask, reduce, feature_axis)


def alignment_loss(
    students: Any,
    teachers: Any,
    *,
    measure: Any = "cka",
    pairs: Sequence[tuple[str | int, str | int]] | None = None,
    weights: Any = None,
    axis_name: Hashable | None = None,
    memory_limit: int | None = None,
    mask: Any = None,
    reduce: Reduce = "flatten",
    feature_axis: int = -1,
    layer_axis: int | None = None,
    **measure_options: Any,
) -> Scalar:
    """The weighted mean of a loss over (student, teacher) pairs of layers, given by name or index.

    `measure` is any built-in measure that has a gradient, with the student as its `x`. The loss is 1 minus a
    similarity, or a distance itself; for "procrustes_distance" it is `procrustes_loss`. By default the shorter set
    is spread evenly over the longer, first with first and last with last; a single layer meets the last. `weights`
    has one entry a pair, and is divided by its sum. The cost is that of `paired`.

    >>> x = np.random.default_rng(0).normal(size=(200, 8))
    >>> loss = alignment_loss({"s": x}, {"t0": x**2, "t1": -x}, pairs=[("s", "t1")], measure="nbs")
    >>> round(float(loss), 4)
    0.0
    """
    chosen = _trainable(measure, measure_options).as_loss()
    if teachers is None:
        raise TypeError("alignment_loss needs two sets of layers, but teachers is None.")
    sets = layer_sets(layer_axis, students=students, teachers=teachers)
    warn_if_detaching(students, teachers)
    sets, joined = only_paired(sets, layer_pairs(sets[0], sets[1], pairs))
    task = Task(joined, check_limit(memory_limit), axis_name, _unlike(chosen))
    loss = partial(_loss, measure=chosen, task=task, weights=as_weights(weights, len(joined)))
    return on_inputs(loss, chosen, sets, mask, reduce, feature_axis, axis_name=axis_name)


def redundancy_loss(
    layers: Any,
    *,
    measure: Any = "cka",
    axis_name: Hashable | None = None,
    memory_limit: int | None = None,
    mask: Any = None,
    reduce: Reduce = "flatten",
    feature_axis: int = -1,
    layer_axis: int | None = None,
    **measure_options: Any,
) -> Scalar:
    """The mean similarity of distinct layers. An undefined pair counts as 1, so collapse is not rewarded.

    `measure` is any built-in measure that has a gradient. One that is not symmetric takes each pair both ways.
    For a distance the loss is minus its mean, and an undefined pair counts as 0.

    >>> x = np.random.default_rng(0).normal(size=(200, 8))
    >>> float(redundancy_loss([x, np.zeros((200, 3))]))
    1.0
    """
    chosen = _trainable(measure, measure_options)
    (only,) = sets = layer_sets(layer_axis, layers=layers)
    if len(only.names) < 2:
        raise ValueError(f"redundancy_loss needs at least two layers, but got only {only.describe(0)}.")
    warn_if_detaching(layers)
    pairs = tuple((i, j) for j in range(len(only.names)) for i in range(j))
    pairs += () if chosen.symmetric else tuple((j, i) for i, j in pairs)
    task = Task(pairs, check_limit(memory_limit), axis_name, undefined=0.0 if chosen.is_distance else 1.0)
    rows = mask, reduce, feature_axis
    mean = on_inputs(lambda inputs: scores(inputs, chosen, task), chosen, sets, *rows, axis_name=axis_name).mean()
    return -mean if chosen.is_distance else mean


def _trainable(measure: Any, options: dict[str, Any]) -> Measure:
    chosen = resolve(measure, options)
    if not chosen.derivatives:
        raise ValueError(
            f"{chosen.name} has no gradient, so it cannot be a loss. Use {names(lambda m: m.derivatives)}, or rsa "
            "with compare='pearson'."
        )
    return chosen


def _unlike(measure: Measure) -> float:
    """The score of an undefined pair in a loss that rewards likeness, such that collapse gains nothing."""
    return measure.range[1] if measure.is_distance and measure.range[1] < math.inf else 0.0


def _one_pair(student: Any, teacher: Any, measure: Measure, axis_name: Hashable | None, *rows: Any) -> Scalar:
    inputs = pair_inputs(student, teacher, *rows, names=("student", "teacher"))
    warn_if_detaching(student, teacher)
    return _loss(inputs, measure, Task(axis_name=axis_name, undefined=_unlike(measure), single=True), None)


@partial(jax.jit, static_argnums=2)
def _loss(inputs: Inputs, measure: Measure, task: Task, weights: Array | None) -> Scalar:
    values = scores(inputs, measure, task)
    losses = values if measure.is_distance else 1 - values
    if weights is None:
        return losses.mean()
    weights = weights.astype(losses.dtype)
    return jnp.sum(weights * losses) / jnp.where(weights.sum() == 0, 1, weights.sum())
