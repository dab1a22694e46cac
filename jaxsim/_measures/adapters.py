"""Fits users' measures and functions to the engine, so that their code sees no batch axis, scale or padding."""

import inspect
import math
from collections.abc import Callable, Hashable, Iterator, Sequence, Set
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self, TypeVar, get_args

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float

from jaxsim._linalg.basics import loop, safe_divide, safe_sqrt
from jaxsim._linalg.nuclear import Solver
from jaxsim._measures.base import (
    BaseMeasure,
    Finished,
    Invariance,
    LayerFacts,
    LayerMoments,
    MomentMeasure,
    PairBatch,
    Prepared,
    Sums,
)
from jaxsim._measures.fingerprint import Fingerprint, fingerprint_of
from jaxsim._measures.interface import (
    CovarianceMeasure,
    KernelAlignment,
    Measure,
    RowMeasure,
    fields_of,
    holds_arrays,
)

M = TypeVar("M", bound=BaseMeasure)
T = TypeVar("T")


class MeasureName(str):
    """The name of a user's measure. A result keeps only the name, so this also carries its range and direction."""

    range: tuple[float, float] = (-math.inf, math.inf)
    is_distance: bool = False


@dataclass(frozen=True)
class FunctionMeasure(RowMeasure):
    """A user's f(x, y) with its options. It gets the masked rows as they are, and `mask=` only if there is one."""

    function: Callable[..., Any]
    constants: tuple[tuple[str, Any], ...]
    array_names: tuple[str, ...]
    arrays: tuple[Any, ...]

    def compare(self, x: Array, y: Array, mask: Array | None) -> Any:
        options = dict(self.constants) | dict(zip(self.array_names, self.arrays, strict=True))
        if mask is not None:
            options["mask"] = mask
        return self.function(x, y, **options)


@dataclass(frozen=True, kw_only=True)
class UserMeasure(BaseMeasure):
    """A user's instance, taken apart into its arrays and its static rest, with its traits in the engine's terms.

    Its code is never put under `vmap`. It may hold a callback, or a LAPACK call that can hang when it is batched.
    """

    structure: Any
    arrays: tuple[Any, ...]
    name: str
    symmetric: bool = False
    is_distance: bool = False
    derivatives: int = 2
    range: tuple[float, float] = (-math.inf, math.inf)
    invariances: Set[Invariance] = frozenset()
    fingerprint: Fingerprint = Fingerprint()

    traced = ("arrays",)

    @property
    def may_pad(self) -> bool:
        """Zero columns would give many a user's solver a NaN gradient, even where they leave its value as it is."""
        return False

    @property
    def users_options(self) -> dict[str, Any]:
        """The fields of the user's instance, or the options that were passed for a function."""
        instance = self.structure.unflatten([None] * self.structure.num_leaves)
        return dict(instance.constants) if isinstance(instance, FunctionMeasure) else fields_of(instance)

    def with_fingerprint(self, rows: int, widths: Sequence[tuple[int, int]], dtype: np.dtype, has_mask: bool) -> Self:
        """Trace the user's code for each pair of `widths`, and return the measure as it behaves now."""
        raise NotImplementedError

    def _instance(self, passes_gradient: Bool[Array, ""]) -> Any:
        return self.structure.unflatten(_gated(self.arrays, passes_gradient))

    @contextmanager
    def _running_users_code(self) -> Iterator[None]:
        # JAX's default for `@` is TF32 on a GPU and bfloat16 on a TPU.
        with jax.default_matmul_precision("highest"):
            try:
                yield
            except (jax.errors.JAXTypeError, jax.errors.JAXIndexError) as error:
                raise TypeError(
                    f"JAX cannot trace the measure {self.name} ({type(error).__name__}). Write it with jax.numpy, "
                    "without float(), Python's if on values, or indexing by a mask; or wrap it in jax.pure_callback."
                ) from error

    @contextmanager
    def naming_widths(self, x_width: int, y_width: int) -> Iterator[None]:
        """Say in an error of the user's code for which layers it arose. Inside `jit`, only their widths are known."""
        try:
            yield
        except Exception as error:
            error.add_note(f"The measure {self.name} raised this for layers of {x_width} and {y_width} features.")
            raise

    def _as_arrays(self, prepared: Any) -> Any:
        if prepared is None:
            raise TypeError(f"The prepare of {self.name} must return what compare needs, but returned None.")
        return jax.tree.map(jnp.asarray, prepared)

    def _as_scalar(self, score: Any) -> Array:
        if score is None or jnp.shape(score) != ():
            returned = "None" if score is None else f"shape {jnp.shape(score)}"
            raise ValueError(f"The measure {self.name} must return a scalar, but returned {returned}.")
        return jnp.asarray(score)


class UserCovariance(UserMeasure, MomentMeasure):
    """The adapter of a `CovarianceMeasure`. The core is the score, and the details are what its `prepare` gave."""

    def prepare(self, layer: LayerMoments, facts: LayerFacts) -> Prepared:
        unit = _unit(facts.scale, facts.samples)
        covariance = layer.covariance() * unit * unit
        # Where the score will be discarded, the user's code gets a harmless matrix: a callback may raise for 0 / 0.
        is_scored = facts.finite & (facts.samples >= self.min_rows)
        covariance = jnp.where(is_scored, covariance, jnp.eye(len(covariance), dtype=covariance.dtype))
        return Prepared(details=self._prepare(covariance, facts.trace > 0))

    def compare(self, cross: Float[Array, "pairs i j"], pairs: PairBatch, solver: Solver) -> Float[Array, " pairs"]:
        x_units = _unit(pairs.x.scale, pairs.samples)
        y_units = _unit(pairs.y.scale, pairs.samples)
        covariances = cross * x_units[:, None, None] * y_units[:, None, None]
        both_vary = (pairs.x.trace > 0) & (pairs.y.trace > 0)
        scores = loop(lambda pair: self._compare(*pair), (covariances, pairs.x_details, pairs.y_details, both_vary))
        return scores.astype(cross.dtype)

    def finish(self, sums: Sums) -> Finished:
        return _unless_nan_for_a_constant(sums)

    def detail_entries(self, width: int) -> int:
        """Return the size of what `prepare` gives for a layer of this width."""
        covariance = jax.ShapeDtypeStruct((width, width), jnp.result_type(float))
        return _entries(jax.eval_shape(lambda x: self._prepare(x, jnp.bool(True)), covariance))

    def with_fingerprint(self, rows: int, widths: Sequence[tuple[int, int]], dtype: np.dtype, has_mask: bool) -> Self:
        def score(measure: UserCovariance, cross: Array, x: Array, y: Array) -> Array:
            varies = jnp.bool(True)
            return measure._compare(cross, measure._prepare(x, varies), measure._prepare(y, varies), varies)

        calls = [[jax.ShapeDtypeStruct(shape, dtype) for shape in ((d, e), (d, d), (e, e))] for d, e in widths]
        return replace(self, fingerprint=fingerprint_of(score, self, calls))

    def _prepare(self, covariance: Float[Array, "d d"], varies: Bool[Array, ""]) -> Any:
        with self._running_users_code():
            return self._as_arrays(self._instance(varies).prepare(_gated(covariance, varies)))

    def _compare(self, cross: Float[Array, "d e"], x: Any, y: Any, both_vary: Bool[Array, ""]) -> Array:
        with self.naming_widths(*cross.shape), self._running_users_code():
            return self._as_scalar(self._instance(both_vary).compare(*_gated((cross, x, y), both_vary)))


class UserRows(UserMeasure):
    """The adapter of a `RowMeasure` or a function. The core is the score, in the dtype that the user gave it."""

    min_rows = 1

    @property
    def takes_mask(self) -> bool:
        """Whether the user's code can be given a mask. A function must name that argument, and not have bound it."""
        instance = self.structure.unflatten(self.arrays)
        if not isinstance(instance, FunctionMeasure):
            return True
        parameter = inspect.signature(instance.function).parameters.get("mask")
        return parameter is not None and (parameter.default is None or parameter.default is parameter.empty)

    @property
    def has_prepare(self) -> bool:
        return type(self.structure.unflatten(self.arrays)).prepare is not RowMeasure.prepare

    def prepare(self, x: Float[Array, "n d"], mask: Bool[Array, " n"] | None) -> Any:
        instance = self._instance(_has_rows(mask))
        if isinstance(instance, FunctionMeasure):
            return _gated(x, _has_rows(mask))
        if mask is None:
            mask = jnp.ones(len(x), bool)
        with self._running_users_code():
            return self._as_arrays(instance.prepare(jnp.where(mask[:, None], x, 0), mask))

    def compare(self, x: Any, y: Any, mask: Bool[Array, " n"] | None, rows: int) -> Array:
        instance = self._instance(_has_rows(mask))
        if mask is None and not isinstance(instance, FunctionMeasure):
            mask = jnp.ones(rows, bool)
        with self._running_users_code():
            return self._as_scalar(instance.compare(x, y, mask))

    def score(self, sums: Sums, undefined: float | None = None) -> Array:
        """The user's code decides what NaN in a layer means. Only a loss replaces the score of an empty batch."""
        if undefined is None:
            return sums.core
        return jnp.where(sums.samples > 0, sums.core, undefined)

    def prepared_entries(self, rows: int, width: int) -> int:
        """Return the size of what `prepare` gives for a layer of this shape."""
        return _entries(
            jax.eval_shape(lambda x: self.prepare(x, None), jax.ShapeDtypeStruct((rows, width), jnp.result_type(float)))
        )

    def with_fingerprint(self, rows: int, widths: Sequence[tuple[int, int]], dtype: np.dtype, has_mask: bool) -> Self:
        def score(measure: UserRows, x: Array, y: Array, mask: Array | None) -> Array:
            with measure.naming_widths(x.shape[1], y.shape[1]):
                return measure.compare(measure.prepare(x, mask), measure.prepare(y, mask), mask, rows)

        mask = jax.ShapeDtypeStruct((rows,), bool) if has_mask else None
        calls = [[*(jax.ShapeDtypeStruct((rows, width), dtype) for width in pair), mask] for pair in widths]
        return replace(self, fingerprint=fingerprint_of(score, self, calls))


class UserKernel(UserRows):
    """The adapter of `KernelAlignment`. A constant layer has a zero gradient there, so a loss can replace its NaN."""

    def finish(self, sums: Sums) -> Finished:
        return _unless_nan_for_a_constant(sums)

    def score(self, sums: Sums, undefined: float | None = None) -> Array:
        return BaseMeasure.score(self, sums, undefined)


def adapt_instance(measure: Measure) -> UserMeasure:
    """Check a user's instance, and return its adapter."""
    _check_fields(measure)
    _check_traits(measure)
    invariances: Any = frozenset()  # Rows arrive raw, whatever the measure claims.
    if isinstance(measure, CovarianceMeasure):
        adapter = UserCovariance
        invariances = frozenset({"translation", *measure.invariances})
    elif isinstance(measure, KernelAlignment) and type(measure).compare is KernelAlignment.compare:
        adapter = UserKernel
    elif isinstance(measure, RowMeasure):
        adapter = UserRows
    else:
        raise TypeError(f"{measure.name} must derive from CovarianceMeasure or RowMeasure, and not from Measure alone.")

    name = MeasureName(measure.name)
    name.range = (float(measure.range[0]), float(measure.range[1]))
    name.is_distance = bool(measure.is_distance)
    arrays, structure = jax.tree.flatten(measure)
    return adapter(
        structure=structure,
        arrays=tuple(arrays),
        name=name,
        symmetric=bool(measure.symmetric),
        is_distance=name.is_distance,
        derivatives=2 if measure.differentiable else 0,
        range=name.range,
        invariances=invariances,
    )


def adapt_function(function: Callable[..., Any], options: dict[str, Any], is_distance: bool) -> UserRows:
    """Return the adapter of a user's f(x, y), of which nothing else is known."""
    arrays = {name: value for name, value in options.items() if isinstance(value, jax.Array | np.ndarray)}
    constants = tuple((name, value) for name, value in options.items() if name not in arrays)
    for name, value in constants:
        _require_hashable(value, f"The option {name!r}")
    leaves, structure = jax.tree.flatten(FunctionMeasure(function, constants, tuple(arrays), tuple(arrays.values())))
    name = getattr(function, "__name__", "custom")
    if is_distance:
        name = MeasureName(name)
        name.range = (0, math.inf)
        name.is_distance = True
    return UserRows(structure=structure, arrays=tuple(leaves), name=name, is_distance=is_distance)


def split_arrays(measure: M) -> tuple[M, tuple[Any, ...] | None]:
    """Separate a measure from its arrays, so that it can be static. They are None if it has none."""
    if isinstance(measure, UserMeasure) and measure.arrays:
        return replace(measure, arrays=()), measure.arrays
    return measure, None


def join_arrays(measure: M, arrays: tuple[Any, ...] | None) -> M:
    """Undo `split_arrays`."""
    if isinstance(measure, UserMeasure) and arrays is not None:
        return replace(measure, arrays=arrays)
    return measure


def _check_fields(measure: Measure) -> None:
    for name, value in fields_of(measure).items():
        if not holds_arrays(value):
            _require_hashable(value, f"The field {name!r} of {type(measure).__name__}")


def _require_hashable(value: Hashable, what: str) -> None:
    try:
        hash(value)
    except TypeError:
        raise TypeError(
            f"{what} is a {type(value).__name__}. Pass an array of JAX or NumPy, or a tuple or other constant."
        ) from None


def _check_traits(measure: Measure) -> None:
    known = get_args(Invariance)
    if isinstance(measure.invariances, str) or not set(measure.invariances) <= set(known):
        raise ValueError(f"The invariances of {measure.name} must be a set among {known}: {measure.invariances!r}.")
    if np.shape(measure.range) != (2,) or not measure.range[0] < measure.range[1]:
        raise ValueError(f"The range of {measure.name} must be a pair (lowest, highest), but is {measure.range!r}.")


def _unit(scale: Array, samples: Array) -> Array:
    """Return the factor by which each layer of a product turns the engine's sum into a mean in the user's units."""
    return safe_divide(scale, safe_sqrt(samples.astype(scale.dtype)))


def _has_rows(mask: Bool[Array, " n"] | None) -> Bool[Array, ""]:
    return jnp.bool(True) if mask is None else mask.any()


def _gated(tree: T, passes_gradient: Bool[Array, ""]) -> T:
    """Return the same values. Where no gradient passes, neither does the NaN that 0 / 0 puts into one."""
    return jax.tree.map(partial(_gate, passes_gradient), tree)


def _gate(passes_gradient: Bool[Array, ""], x: Array) -> Array:
    if not jnp.issubdtype(x.dtype, jnp.inexact):
        return x
    return jnp.where(passes_gradient, x, lax.stop_gradient(x))


def _unless_nan_for_a_constant(sums: Sums) -> Finished:
    """NaN with a constant layer is an undefined score. Any other NaN stays, also in a loss."""
    has_a_constant = (sums.x.trace <= 0) | (sums.y.trace <= 0)
    return sums.core, ~(jnp.isnan(sums.core) & has_a_constant)


def _entries(tree: Any) -> int:
    return sum(leaf.size for leaf in jax.tree.leaves(tree))
