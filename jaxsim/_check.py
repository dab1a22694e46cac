"""Tests a user's measure: its claims on its own two methods, and the library's routes against those methods."""

import inspect
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxsim import objectives, streaming
from jaxsim._analysis.sets import paired, pairwise
from jaxsim._measures.adapters import FunctionMeasure
from jaxsim._measures.interface import CovarianceMeasure, Measure, RowMeasure
from jaxsim._measures.registry import resolve
from jaxsim._warn import warn

Layer = Float[np.ndarray, "samples _features"]

_ROWS = 48  # so few that the check is quick, and several times the widths, so that every covariance has full rank
_WIDTHS = 5, 7
_TRIALS = 3
# Relative to the scores. In float64 that is far above rounding, and it leaves room for a callback in float32.
_TOLERANCE = 1e-5


def check(
    measure: Measure | Callable[..., Any], reference: Callable[[np.ndarray, np.ndarray], Any] | None = None
) -> None:
    """Test your own measure on small random layers, in float64 on the CPU. It takes a few seconds.

    First it tests each claim, by calling `prepare` and `compare` directly: the range, symmetry, each invariance, and
    the gradient against finite differences. Then it compares the library's routes with that direct call: sets of
    layers, a mask, a loss, several devices if there are any, and for a `CovarianceMeasure` a stream and wide layers.

    The layers have 48 rows, and 5 and 7 features, or 5 each if the measure raises an error for unequal widths. So give
    the check an instance whose arrays suit those sizes.

    Args:
        measure: An instance of your class, or a function f(x, y). A function gets a mask only if it takes one.
        reference: An independent version, which takes two NumPy arrays of shape (samples, features) and returns the
            score.

    Raises:
        AssertionError: If a claim is false, or if a route or the reference gives another score. It says which.
        TypeError: If `measure` is not a measure, or JAX cannot trace it.

    Warns:
        JaxsimWarning: If the scores suggest that `is_distance` is the wrong way round.

    >>> class Stretch(jaxsim.measures.CovarianceMeasure):
    ...     symmetric = True
    ...     def compare(self, cross, x, y):
    ...         return x.trace() / y.trace()
    >>> check(Stretch())
    Traceback (most recent call last):
    AssertionError: Stretch claims to be symmetric, but swapping x and y changes its score from 0.873 to 1.15.
    """
    if not (isinstance(measure, Measure) or callable(measure)):
        raise TypeError(f"check takes an instance of your measure, or a function, but got {measure!r}.")
    adapter = resolve(measure, {})  # This refuses a class that is not well formed.
    if isinstance(measure, Measure):
        instance = measure
    else:
        instance = FunctionMeasure(measure, constants=(), array_names=(), arrays=())

    with jax.enable_x64(), jax.default_device(jax.local_devices(backend="cpu")[0]):
        subject = _Subject(measure, jax.device_get(instance), adapter.name, adapter.is_distance)
        trials = [_related_layers(seed, subject.widths()) for seed in range(_TRIALS)]
        for x, y in trials:
            _check_values(subject, x, y, reference)
            _check_invariances(subject, x, y)
        _warn_if_reversed(subject, [x for x, _ in trials])
        if instance.differentiable:
            _check_gradient(subject, *trials[0])
        _check_routes(subject, *trials[0])
        if isinstance(instance, CovarianceMeasure):
            _check_covariance_routes(subject, *trials[0])


@dataclass(frozen=True)
class _Subject:
    """The measure under test."""

    argument: Any
    """What the user would pass as `measure=`."""
    instance: Measure
    name: str
    is_distance: bool

    @property
    def mask_parameter(self) -> inspect.Parameter | None:
        """That of a plain function, if it has one."""
        if isinstance(self.instance, FunctionMeasure):
            return inspect.signature(self.argument).parameters.get("mask")
        return None

    @property
    def requires_mask(self) -> bool:
        """Whether it is a function that cannot be called without a mask."""
        return self.mask_parameter is not None and self.mask_parameter.default is inspect.Parameter.empty

    def direct(self, x: Any, y: Any) -> Array:
        """Score two layers by the user's two methods alone."""
        measure = self.instance
        x = jnp.asarray(x)
        y = jnp.asarray(y)
        if isinstance(measure, CovarianceMeasure):
            x = (x - x.mean(axis=0, keepdims=True)) / math.sqrt(len(x))
            y = (y - y.mean(axis=0, keepdims=True)) / math.sqrt(len(y))
            return measure.compare(x.T @ y, measure.prepare(x.T @ x), measure.prepare(y.T @ y))
        if isinstance(measure, FunctionMeasure) and not self.requires_mask:
            return measure.compare(x, y, None)
        assert isinstance(measure, RowMeasure)
        mask = jnp.ones(len(x), bool)
        return measure.compare(measure.prepare(x, mask), measure.prepare(y, mask), mask)

    @property
    def takes_mask(self) -> bool:
        return not isinstance(self.instance, FunctionMeasure) or self.mask_parameter is not None

    @property
    def options(self) -> dict[str, Any]:
        """The keywords for a call in which every row counts."""
        if self.requires_mask:
            return {"measure": self.argument, "mask": np.ones(_ROWS, bool)}
        return {"measure": self.argument}

    def widths(self) -> tuple[int, int]:
        try:
            self.direct(*_related_layers(0, _WIDTHS))
        except (TypeError, ValueError, AssertionError):
            return _WIDTHS[0], _WIDTHS[0]
        return _WIDTHS

    def require_close(self, actual: Any, expected: Any, failure: str) -> None:
        """`failure` has the fields `actual` and `expected`, which become the two values that differ most."""
        actual = np.asarray(actual, float).ravel()
        expected = np.asarray(expected, float).ravel()
        errors = np.nan_to_num(np.abs(actual - expected), nan=np.inf)
        worst = errors.argmax()
        # The layers are of order 1, so the last term is far below any score that is not exactly zero.
        if not errors[worst] <= _TOLERANCE * np.abs(expected).max() + 1e-12:
            digits = 3 if errors[worst] > 0.01 * abs(expected[worst]) else 7
            values = {"actual": f"{actual[worst]:.{digits}g}", "expected": f"{expected[worst]:.{digits}g}"}
            raise AssertionError(f"{self.name} {failure.format(**values)}")

    @contextmanager
    def trying(self, what: str) -> Iterator[None]:
        """Turn an error of the user's code into a failure that names the claim or the route."""
        try:
            yield
        except AssertionError:
            raise
        except Exception as error:
            raise AssertionError(f"{self.name} fails {what}: {type(error).__name__}: {error}") from error


def _related_layers(seed: int, widths: tuple[int, int]) -> tuple[Layer, Layer]:
    """Return two layers that share a few factors, each with a mean and a spread of its own for every feature."""
    rng = np.random.default_rng(seed)
    shared = rng.normal(size=(_ROWS, 3))

    def layer(width: int) -> Layer:
        rows = shared @ rng.normal(size=(3, width)) + rng.normal(size=(_ROWS, width))
        return (rows * rng.uniform(0.5, 1.5, (1, width)) + rng.normal(size=(1, width))) / math.sqrt(4 * width)

    return layer(widths[0]), layer(widths[1])


def _check_values(subject: _Subject, x: Layer, y: Layer, reference: Callable[..., Any] | None) -> None:
    score = subject.direct(x, y)
    if score is None or np.shape(score) != () or not np.isfinite(score):
        raise AssertionError(f"{subject.name} must give a finite scalar for ordinary layers, but gives {score!r}.")
    if reference is not None:
        subject.require_close(score, reference(x, y), "gives {actual}, but the reference gives {expected}.")
    if subject.instance.symmetric:
        failure = "claims to be symmetric, but swapping x and y changes its score from {expected} to {actual}."
        subject.require_close(subject.direct(y, x), score, failure)

    lowest, highest = subject.instance.range
    for value in map(float, (score, subject.direct(x, x), subject.direct(x, -x))):
        slack = _TOLERANCE * max(abs(value), 1)
        if value < lowest - slack or value > highest + slack:
            raise AssertionError(f"{subject.name} claims the range {subject.instance.range}, but gives {value:.3g}.")


def _changed(invariance: str, x: Layer, rng: np.random.Generator) -> Layer:
    rows, width = x.shape
    rotation, _ = np.linalg.qr(rng.normal(size=(width, width)))
    changes = {
        "translation": x + rng.normal(size=(1, width)),
        "rotation": x @ rotation,
        "scale": x * rng.uniform(2, 3),
        "padding": np.pad(x, ((0, 0), (0, 3))),
        "row scale": x * rng.uniform(0.3, 3, (rows, 1)),
        "linear map": x @ (rotation * rng.uniform(0.5, 2, (1, width))),
    }
    return changes[invariance]


def _check_invariances(subject: _Subject, x: Layer, y: Layer) -> None:
    rng = np.random.default_rng(0)
    score = subject.direct(x, y)
    for invariance in sorted(subject.instance.invariances):
        for side, pair in (("x", (_changed(invariance, x, rng), y)), ("y", (x, _changed(invariance, y, rng)))):
            with subject.trying(f"under {invariance!r} of {side}, an invariance that it claims"):
                changed_score = subject.direct(*pair)
            failure = f"claims the invariance {invariance!r}, but that change of {side} moves its score"
            subject.require_close(changed_score, score, failure + " from {expected} to {actual}.")


def _warn_if_reversed(subject: _Subject, layers: list[Layer]) -> None:
    """A measure need not rank layers at all, so this is no failure."""
    gains = []
    for x in layers:
        with_itself = float(subject.direct(x, x))
        with_shuffled = float(subject.direct(x, np.random.default_rng(0).permutation(x)))
        gains.append((with_itself - with_shuffled) / (abs(with_itself) + abs(with_shuffled) + 1e-12))
    if subject.is_distance and min(gains) > 0.1:
        warn(
            f"{subject.name} is declared a distance, but it is higher for a layer with itself than with shuffled rows."
        )
    if not subject.is_distance and max(gains) < -0.1:
        warn(
            f"{subject.name} is lower for a layer with itself than with shuffled rows, but it counts as a similarity, "
            "which a loss would raise. If it is a distance, set is_distance = True in its class."
        )


def _check_gradient(subject: _Subject, x: Layer, y: Layer) -> None:
    """Compare the gradient of each layer with central differences, along a few random directions."""
    score = jnp.asarray(subject.direct(x, y))
    with subject.trying("when it is differentiated (if it has no gradient, set differentiable = False)"):
        gradients = jax.grad(subject.direct, argnums=(0, 1))(x, y)
    rounding = float(jnp.finfo(score.dtype).eps)
    step = rounding ** (1 / 3)  # It balances the error of the formula against that of rounding.
    rng = np.random.default_rng(0)
    for role, side in enumerate("xy"):
        layer = (x, y)[role]
        directions = rng.normal(size=(_TRIALS, *layer.shape)) * layer.std()

        def score_at(moved: Layer, role: int = role) -> float:
            return float(subject.direct(moved, y) if role == 0 else subject.direct(x, moved))

        measured = np.array([score_at(layer + step * d) - score_at(layer - step * d) for d in directions]) / (2 * step)
        claimed = np.array([np.vdot(gradients[role], d) for d in directions])
        allowed = rounding ** (1 / 4) * np.linalg.norm(measured) + 10 * step**2 * abs(float(score))
        if not np.linalg.norm(claimed - measured) <= allowed:
            raise AssertionError(
                f"{subject.name} claims to be differentiable, but its gradient for {side} gives slopes of "
                f"{np.round(claimed, 5)} where finite differences give {np.round(measured, 5)}. Look for a "
                "stop_gradient, a callback or a division by zero; or set differentiable = False."
            )


def _against_direct(route: str) -> str:
    return f"gives {{actual}} {route}, but {{expected}} when it is called directly."


def _check_routes(subject: _Subject, x: Layer, y: Layer) -> None:
    score = subject.direct(x, y)
    layers = [x, y, np.tanh(x)]
    with subject.trying("in pairwise"):
        matrix = pairwise(layers, **subject.options)
        # The diagonal is left out, since a distance there is the root of a rounding error.
        cells = [(i, j) for i in range(len(layers)) for j in range(len(layers)) if i != j]
        expected = [subject.direct(layers[i], layers[j]) for i, j in cells]
        subject.require_close([matrix[cell] for cell in cells], expected, _against_direct("in pairwise"))

    if subject.takes_mask:
        mask = np.arange(_ROWS) % 4 > 0
        with subject.trying("with a mask"):
            masked = paired([x], [y], measure=subject.argument, mask=mask)
            failure = "gives {actual} with a mask, but {expected} once those rows are deleted. Do its means and counts "
            subject.require_close(masked, subject.direct(x[mask], y[mask]), failure + "leave out the masked rows?")

    if subject.instance.differentiable:
        sign = 1 if subject.is_distance else -1
        with subject.trying("as a loss"):
            gradient = jax.grad(lambda x: objectives.alignment_loss([x], [y], **subject.options))(x)
            expected = sign * jax.grad(subject.direct)(x, y)
            subject.require_close(gradient, expected, "has a gradient of {actual} as a loss, but {expected} directly.")

    devices = jax.local_devices(backend="cpu")[:4]
    if len(devices) > 1:
        by_rows = jax.NamedSharding(jax.sharding.Mesh(devices, ("rows",)), jax.P("rows"))
        with subject.trying("on several devices"):
            sharded = paired(*jax.device_put(([x], [y]), by_rows), **subject.options)
            subject.require_close(sharded, score, _against_direct("on several devices"))


def _check_covariance_routes(subject: _Subject, x: Layer, y: Layer) -> None:
    with subject.trying("in a stream"):
        batches = [dict(a=[x[rows]], b=[y[rows]]) for rows in (np.s_[:20], np.s_[20:])]
        streamed = streaming.compute(streaming.accumulate(batches, progress=False), measure=subject.argument)
        subject.require_close(streamed, subject.direct(x, y), _against_direct("in a stream"))

    if {"rotation", "padding"} <= set(subject.instance.invariances):
        wide = np.tanh(x @ np.random.default_rng(0).normal(size=(x.shape[1], 2 * _ROWS))) / math.sqrt(_ROWS)
        route = "on a layer with more features than rows, which its invariances let the library shrink"
        with subject.trying(route):
            factored = paired([wide], [y], measure=subject.argument)
            subject.require_close(factored, subject.direct(wide, y), _against_direct(route))
