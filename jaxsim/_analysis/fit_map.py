"""A linear map from one layer to another, which can be applied to new samples."""

import math
from dataclasses import dataclass, replace
from functools import partial
from typing import Literal, get_args

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxsim._analysis.align import best_rotation, require_memory_for_a_map
from jaxsim._devices import Devices
from jaxsim._engine import CallOptions, score_sets
from jaxsim._inputs.arrays import as_array
from jaxsim._inputs.checks import checked_inputs, narrowed
from jaxsim._inputs.huge_rows import warn_if_outliers_dominate
from jaxsim._inputs.layers import one_layer
from jaxsim._inputs.offsets import warn_if_blurred
from jaxsim._inputs.rows import Inputs, Reduce
from jaxsim._limits import naming_the_memory_limit
from jaxsim._linalg.basics import matmul, safe_divide, sum_squares
from jaxsim._linalg.centring import Centred, center
from jaxsim._linalg.spectra import without_null
from jaxsim._linalg.svd import svd
from jaxsim._measures.guards import no_derivatives
from jaxsim._measures.heldout import BestRidge
from jaxsim._placement import unsharded
from jaxsim._results import pytree
from jaxsim._types import ArrayInput
from jaxsim._warn import warn

Kind = Literal["orthogonal", "ridge"]

_NO_GRADIENT = "fit_map has no gradient. Put its inputs through jax.lax.stop_gradient; the map that it gives has one."


@pytree("feature_axis", "source_columns")
@dataclass(frozen=True, eq=False)
class LinearMap:
    """The map x ↦ (x − `source_mean`) @ `matrix` + `target_mean`, as `fit_map` returns it. Call it on new samples.

    Attributes:
        matrix: A row for each feature of the source, and a column for each feature of the target. It is a vector if
            the target was one.
        source_mean: The mean of the source's rows in the fit.
        target_mean: The mean of the target's rows.
        feature_axis: The axis of the features in an array with position axes. It is None if the fit flattened those.
        source_columns: The names of the source's columns, as text, if it was a pandas table. Otherwise it is empty.
    """

    matrix: Float[Array, "d *e"]
    source_mean: Float[Array, " d"]
    target_mean: Float[Array, "*e"]
    feature_axis: int | None = -1
    source_columns: tuple[str, ...] = ()

    def __call__(self, x: ArrayInput) -> Float[Array, "..."]:
        """Predict the target.

        Args:
            x: Samples of the source, with its features in the same order. Position axes are flattened if they
                were in the fit, and otherwise stay.

        Returns:
            The prediction, with the target's features in place of the source's.

        Raises:
            ValueError: If `x` has another number of features than the source had.

        Warns:
            JaxsimWarning: If `x` is a pandas table with the source's columns in another order.
        """
        columns = _column_names(x)
        if columns != self.source_columns and sorted(columns) == sorted(self.source_columns):
            warn(
                "x has the source's columns in another order, but features are matched by position. Give them the "
                "order of the map's source_columns. If they are in order already, pass .to_numpy()."
            )
        rows = jnp.asarray(as_array(x, "x"))
        shape = rows.shape
        if self.feature_axis is None:
            rows = rows.reshape(len(rows), math.prod(shape[1:]))
        axis = self.feature_axis if self.feature_axis is not None and rows.ndim > 2 else -1
        rows = jnp.moveaxis(rows, axis, -1)
        if rows.shape[-1] != len(self.matrix):
            raise ValueError(f"x has shape {shape}, but the map takes {len(self.matrix):,} features.")
        with jax.numpy_rank_promotion("allow"):
            predicted = matmul(rows - self.source_mean, self.matrix) + self.target_mean
        if self.matrix.ndim == 1:
            return predicted
        return jnp.moveaxis(predicted, -1, axis)


def fit_map(
    source: ArrayInput,
    target: ArrayInput,
    *,
    kind: Kind = "orthogonal",
    ridge: float | str = "auto",
    groups: ArrayInput | None = None,
    mask: ArrayInput | None = None,
    reduce: Reduce = "flatten",
    feature_axis: int = -1,
) -> LinearMap:
    """Fit a linear map, with both means, that predicts `target` from `source`.

    It costs n·d² + d³, and has no gradient.

    Args:
        source: A representation, with the samples first.
        target: Another of the same samples. Its width may differ.
        kind: "orthogonal" is the rotation of `align`, times the one scale that gives it the least squared error.
            "ridge" is the fit of `heldout_r2`, on all samples.
        ridge: For "ridge": the penalty as a share of the source's total variance, or "auto" for the one with which
            `heldout_r2` scores best.
        groups: For "auto": an id for each sample. Samples with the same id are left out together.
        mask: The samples or positions that count.
        reduce: What becomes of the position axes: "flatten", "mean", "first", "last" or "tokens".
        feature_axis: The axis of the features.

    Returns:
        The map, which is a pytree. Its matrix is NaN for a constant layer, an unmasked value that is not finite, or
        fewer than 2 samples.

    Raises:
        ValueError: If the layers, the mask or the groups do not agree in their samples, an option is invalid or does
            not belong to the `kind`, or the layers are so wide that the matrix would not fit in memory.
        NotImplementedError: Under a derivative.

    Warns:
        JaxsimWarning: If a float64 layer lies so far from 0 that float32 blurs its rows. Subtract its mean first.
        JaxsimWarning: If a few huge rows hold most of a layer's variance. `jaxsim.outliers` finds them.

    >>> x = np.random.default_rng(0).normal(size=(200, 8))
    >>> y = 3 * x[:, ::-1] + 5
    >>> predict = fit_map(x[:100], y[:100])
    >>> np.allclose(predict(x[100:]), y[100:], atol=1e-4)
    True
    """
    if kind not in get_args(Kind):
        raise ValueError(f"kind must be one of {get_args(Kind)}, but is {kind!r}.")
    best_ridge = BestRidge(ridge, groups)
    if kind == "orthogonal" and (ridge != "auto" or groups is not None):
        raise ValueError("ridge and groups belong to kind='ridge'. An orthogonal map has no penalty.")
    sets = [one_layer(source, "source"), one_layer(target, "target")]
    inputs = checked_inputs(sets, mask, reduce, feature_axis)

    require_memory_for_a_map(inputs, "fit_map", is_rotation=kind == "orthogonal")
    if kind == "ridge" and ridge == "auto":
        penalty = score_sets(sets, inputs, best_ridge, CallOptions(single=True))  # It warns of outliers itself.
    else:
        penalty = float(ridge) if kind == "ridge" else None
        warn_if_outliers_dominate(sets, inputs)
    warn_if_blurred(sets, inputs, "map")
    source_shape, target_shape = (layers.shapes[0] for layers in sets)
    is_flattened = reduce == "flatten" and len(source_shape) != 2
    fitted = _fitted(narrowed(inputs, remove_offsets=False), penalty, None if is_flattened else int(feature_axis))
    fitted = replace(fitted, source_columns=_column_names(source))
    if len(target_shape) == 1:
        return replace(fitted, matrix=fitted.matrix[:, 0], target_mean=fitted.target_mean[0])
    return fitted


def _column_names(x: ArrayInput) -> tuple[str, ...]:
    """Return the names of a pandas table's columns, or nothing for an array."""
    return tuple(str(name) for name in getattr(x, "columns", ()))


@naming_the_memory_limit
@partial(jax.jit, static_argnums=2)
def _fitted(inputs: Inputs, ridge: Array | float | None, feature_axis: int | None) -> LinearMap:
    """Fit the map to the centred and scaled layers, and return it in the user's units. Without `ridge` it rotates."""

    def body(inputs: Inputs, ridge: Array | None) -> LinearMap:
        rows = inputs.reduced(keep_offset=True)
        x, y = (center(side[0][0].astype(rows.dtype), rows.row_mask(Devices())) for side in rows.sides)
        if ridge is None:
            rotation = best_rotation(y.rows, x.rows, Devices(), rows.hardware)
            rotated = matmul(x.rows, rotation)
            matrix = rotation * safe_divide(jnp.sum(rotated * y.rows, axis=1).sum(), sum_squares(rotated))
        else:
            u, s, vt = svd(x.rows)
            gains = without_null(s) / (s * s + ridge * jnp.sum(s * s))
            matrix = matmul(vt.T * gains[None], matmul(u.T, y.rows))
        # A layer that is constant or not finite has the scale 0.
        matrix = jnp.where((x.scale > 0) & (y.scale > 0), matrix * (y.scale / x.scale), jnp.nan)
        return LinearMap(matrix, _mean(x), _mean(y), feature_axis)

    return unsharded(body, no_derivatives(inputs, _NO_GRADIENT), ridge)


def _mean(layer: Centred) -> Float[Array, " features"]:
    return layer.origin + layer.scale * layer.mean
