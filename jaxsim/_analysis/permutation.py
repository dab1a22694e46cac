"""Scores under shuffled samples, and what they say of the observed score."""

import math
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from jaxsim._devices import Devices
from jaxsim._engine import Comparison, Task, as_matrix, checked, unsharded
from jaxsim._inputs.arrays import is_traced, to_numpy
from jaxsim._inputs.rows import Inputs
from jaxsim._linalg.basics import divide, eps
from jaxsim._measures.base import Measure
from jaxsim._measures.guards import differentiable
from jaxsim._results import pytree
from jaxsim._warn import warn


class PermutationTest(NamedTuple):
    """A score beside its chance level.

    `calibrated` is max(0, (s − τ) / (1 − τ)), with τ the 95th percentile of the permuted scores (Gröger et al.
    2026). For a distance it is max(0, 1 − s / τ), with τ the 5th percentile.
    """

    value: Float[Array, ""]
    null_mean: Float[Array, ""]
    null_std: Float[Array, ""]
    p_value: Float[Array, ""]
    calibrated: Float[Array, ""]


@pytree("rows", "columns", "measure")
@dataclass(frozen=True, eq=False)
class PairwisePermutationTest:
    """The fields of `PermutationTest` as matrices.

    `adjusted_p_value` is family-wise: it sets a cell's standardised score against the largest of all cells in
    each permutation.
    """

    value: Float[Array, "rows columns"]
    null_mean: Float[Array, "rows columns"]
    null_std: Float[Array, "rows columns"]
    p_value: Float[Array, "rows columns"]
    calibrated: Float[Array, "rows columns"]
    adjusted_p_value: Float[Array, "rows columns"]
    rows: tuple[str, ...]
    columns: tuple[str, ...]
    measure: str


def permutation_keys(key: Any, permutations: int, inputs: Inputs) -> Array:
    if isinstance(permutations, bool) or not isinstance(permutations, int | np.integer) or permutations < 1:
        raise ValueError(f"permutations must be a positive integer, but is {permutations!r}.")
    if not hasattr(key, "dtype"):
        raise TypeError(f"key must be a JAX random key, such as jax.random.key(0), but is {key!r}.")
    if inputs.layout.reduce == "tokens" and not is_traced(inputs.mask):
        _warn_if_few_orders(inputs, permutations)
    return jax.random.split(key, permutations)


def _warn_if_few_orders(inputs: Inputs, permutations: int) -> None:
    mask = np.ones(inputs.sequences, bool) if inputs.mask is None else to_numpy(inputs.mask)
    mask = mask.reshape(len(mask), -1)
    groups = np.unique(mask[mask.any(axis=1)], axis=0, return_counts=True)[1].tolist()
    if sum(math.lgamma(size + 1) for size in groups) < math.log(permutations) or 2 * len(groups) > sum(groups):
        warn(
            f"Sequences change places only with sequences of the same mask, and these {sum(groups)} have "
            f"{len(groups)} different masks, so the test has little power and the chance level is too high. "
            "Use more sequences, mask them down to a few common lengths, or use reduce='mean'."
        )


def shuffled(key: Array, keep: Bool[Array, "units positions"]) -> Int[Array, " rows"]:
    """An order of the rows that moves whole units, each to the place of one with the same mask."""
    units, positions = keep.shape
    # Equal masks get equal sums of these fixed weights; others collide once in four billion.
    weights = np.random.default_rng(0).integers(1, 2**32, (1, positions), np.uint32)
    stratum = jnp.sum(keep * weights, axis=1, dtype=jnp.uint32)
    # A unit draws by its rank among those that count, so deleting the others changes nothing.
    draws = jax.random.bits(key, (units,), jnp.uint32)[jnp.cumsum(keep.any(axis=1)) - 1]
    order = jnp.zeros(units, jnp.int32).at[jnp.argsort(stratum)].set(jnp.lexsort((draws, stratum)).astype(jnp.int32))
    return (order[:, None] * positions + jnp.arange(positions, dtype=jnp.int32)[None]).ravel()


def permuted_scores(
    inputs: Inputs, measure: Measure, keys: Array, memory_limit: int | None
) -> Float[Array, "1+keys a b"]:
    """The observed scores, then one matrix for each key. All take the same path, so that ties are ties."""
    return checked(partial(_permuted_scores, inputs, measure, keys, memory_limit))


@partial(jax.jit, static_argnums=(3, 4))
def _permuted_scores(
    inputs: Inputs, measure: Measure, keys: Array, memory_limit: int | None, careful: bool
) -> tuple[Array, Array | None]:
    def body(inputs: Inputs, measure: Measure, keys: Array) -> tuple[Array, Array | None]:
        rows = differentiable(inputs.rows(keep_offset=not measure.centred), measure)
        work = Comparison.of(rows, measure, Devices(), Task(None, memory_limit), repeats=len(keys) + 1)
        keep, batch = work.counted.mask, work.orders_at_once
        observed = measure.second_look(work, rows) if careful else work.sums()

        def score(draw: tuple[Array, Array]) -> Array:
            order = shuffled(keys[draw[0]], keep.reshape(inputs.sequences, -1))
            core = work.sums(jnp.where(draw[1], order, jnp.arange(len(keep), dtype=jnp.int32))).core
            return measure.score(observed._replace(core=jnp.where(draw[1], core, observed.core) if careful else core))

        # Whole batches only: a remainder would be compiled a second time.
        index = np.arange(-(-(len(keys) + 1) // batch) * batch)
        scores = lax.map(
            score, (np.clip(index - 1, 0, len(keys) - 1), index > 0), batch_size=batch if batch > 1 else None
        )
        return as_matrix(scores[: len(keys) + 1], rows.sizes), measure.doubts(observed, rows.hardware)

    return unsharded(body, inputs, measure, keys)


@partial(jax.jit, static_argnums=1)
def summarise(scores: Float[Array, "1+permutations a b"], distance: bool) -> tuple[Float[Array, "a b"], ...]:
    """The fields of `PairwisePermutationTest`."""
    alike = -scores if distance else scores
    slack = 8 * eps(scores) * jnp.abs(scores).max(axis=0)  # scores that differ by rounding are ties
    # Standardising over all draws, the observed one too, keeps them exchangeable, and so the test exact.
    unit = jnp.abs(scores).max(axis=0, keepdims=True)
    centred = divide(alike - alike.mean(axis=0, keepdims=True), unit)
    spread = jnp.sqrt(jnp.mean(centred**2, axis=0, keepdims=True))
    z = jnp.where(spread > 8 * eps(scores), divide(centred, spread), 0)
    p = jnp.mean(alike >= (alike[0] - slack)[None], axis=0, dtype=scores.dtype)
    adjusted = jnp.mean(z.max(axis=(1, 2), keepdims=True) >= z[:1], axis=0, dtype=scores.dtype)
    threshold = jnp.quantile(alike[1:], 0.95, axis=0)
    excess = jnp.where(alike[0] - threshold > slack, alike[0] - threshold, 0)
    calibrated = jnp.minimum(divide(excess, (0 if distance else 1) - threshold), 1)
    null_std = divide(scores[1:], unit).std(axis=0) * unit[0]
    fields = scores[0], scores[1:].mean(axis=0), null_std, p, calibrated, jnp.maximum(adjusted, p)
    return tuple(jnp.where(jnp.isnan(scores[0]), jnp.nan, field) for field in fields)


def pairwise_test(
    scores: Array, measure: Measure, rows: tuple[str, ...], columns: tuple[str, ...]
) -> PairwisePermutationTest:
    value, mean, std, p, calibrated, adjusted = summarise(scores, measure.distance)
    return PairwisePermutationTest(value, mean, std, p, calibrated, adjusted, rows, columns, measure.name)
