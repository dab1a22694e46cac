"""How many directions a layer uses: the participation ratio and the effective rank."""

from collections.abc import Hashable
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxsim._devices import Devices
from jaxsim._engine import CallOptions, RowSource, pair_sums
from jaxsim._inputs.checks import gather_inputs
from jaxsim._inputs.layers import one_or_many
from jaxsim._inputs.rows import Inputs, Reduce
from jaxsim._limits import naming_the_memory_limit
from jaxsim._measures.base import BaseMeasure, Sums
from jaxsim._measures.bounds import participation
from jaxsim._measures.cka import CKA
from jaxsim._measures.effective_rank import EffectiveRank
from jaxsim._measures.registry import plain_options
from jaxsim._placement import local_rows, on_devices, without_constant_folding
from jaxsim._results import LayerSeries, per_layer_result
from jaxsim._types import ArrayInput, LayerSet


def participation_ratio(
    z: ArrayInput | LayerSet,
    *,
    mask: ArrayInput | None = None,
    reduce: Reduce = "flatten",
    feature_axis: int = -1,
    layer_axis: int | None = None,
) -> Float[Array, ""] | LayerSeries:
    """Compute (tr K)² / ‖K‖² of the centred layer, which says how many directions hold its variance.

    The ratio is unchanged by translation, rotation and scaling. It costs about n·d·min(n, d).

    Args:
        z: A representation with the samples first, or a list, tuple or mapping of such layers.
        mask: The samples or positions that count.
        reduce: What becomes of the position axes: "flatten", "mean", "first", "last" or "tokens".
        feature_axis: The axis of the features.
        layer_axis: The axis of the layers, if `z` is one array that stacks them.

    Returns:
        The ratio, from 1 to the layer's rank, or for a set of layers a `LayerSeries` of those. It is NaN for a constant
        layer, an unmasked value that is not finite, or fewer than 2 samples.

    Raises:
        ValueError: If the layers or the mask do not agree in their samples, or an option is invalid.

    Warns:
        JaxsimWarning: If a few huge rows hold most of a layer's variance. `jaxsim.outliers` finds them.

    >>> round(float(participation_ratio(np.eye(5))), 3)
    4.0
    """
    layers, is_set = one_or_many(z, "z", layer_axis)
    ratios = participation_ratios(gather_inputs([layers], mask, reduce, feature_axis))
    return per_layer_result(ratios, layers.names, "participation_ratio", is_set)


def effective_rank(
    x: ArrayInput | LayerSet,
    *,
    power: float = 1,
    center: bool = True,
    mask: ArrayInput | None = None,
    reduce: Reduce = "flatten",
    feature_axis: int = -1,
    layer_axis: int | None = None,
    axis_name: Hashable | None = None,
) -> Float[Array, ""] | LayerSeries:
    """Compute the exponential of the entropy of s^power / Σ s^power, over the singular values s of a layer.

    Two conventions share this name. RankMe (Garrido et al. 2023) is `center=False`. Matrix entropy (Skean et al. 2025)
    takes the variances, which is `power=2`, and is far lower where a few directions dominate. The rank also grows with
    the number of samples, so compare it at one batch size. Rounding to bfloat16 adds directions, which power 1 sees.

    Rotation and scaling do not change it, and nor does translation if it centres. Singular values below 1e-6 of the
    largest count as 0. It has first derivatives, which at power 1 grow like the logarithm of the smallest value. It
    costs an SVD of min(n, d) columns. On a mesh, the rows of a tall layer stay on their devices.

    Args:
        x: A representation with the samples first, or a list, tuple or mapping of such layers.
        power: The power of the singular values. It must be positive.
        center: Whether to subtract the mean row first.
        mask: The samples or positions that count.
        reduce: What becomes of the position axes: "flatten", "mean", "first", "last" or "tokens".
        feature_axis: The axis of the features.
        layer_axis: The axis of the layers, if `x` is one array that stacks them.
        axis_name: The axis over which `shard_map` or `pmap` has split the samples. `jit` needs none.

    Returns:
        The effective rank, from 1 to the layer's rank, or for a set of layers a `LayerSeries` of those. It is 0, with a
        zero gradient, for a layer that has collapsed to a point (to zero, if it is not centred). It is NaN for an
        unmasked value that is not finite, or if no sample counts.

    Raises:
        ValueError: If the layers or the mask do not agree in their samples, or an option is invalid.
        NotImplementedError: Under a second derivative.

    Warns:
        JaxsimWarning: If a few huge rows hold most of a layer's variance. `jaxsim.outliers` finds them.

    >>> effective_rank({"spread": np.eye(5), "collapsed": np.ones((5, 5))})
               effective_rank
    spread             4.0000
    collapsed          0.0000
    """
    measure = EffectiveRank(power, bool(center))
    layers, is_set = one_or_many(x, "x", layer_axis)
    inputs = gather_inputs([layers], mask, reduce, feature_axis, shift=measure.centred)
    ranks = _effective_ranks(inputs, measure, axis_name)
    return per_layer_result(ranks, layers.names, measure.name, is_set, **plain_options(measure))


@jax.jit
def participation_ratios(inputs: Inputs) -> Float[Array, " layers"]:
    """Return (tr K)² / ‖K‖² for each layer. Both terms come from the layer's CKA with itself."""

    def body(inputs: Inputs, devices: Devices) -> Array:
        sums, devices = _each_with_itself(inputs, devices, CKA(), CallOptions())
        ratios = jnp.maximum(participation(sums.x), 1)  # Only rounding could give less than 1.
        return devices.mark_replicated(jnp.where(sums.x.terms > 0, ratios, jnp.nan))

    return on_devices(body, inputs, None)


@naming_the_memory_limit
@partial(jax.jit, static_argnums=(1, 2))
def _effective_ranks(inputs: Inputs, measure: EffectiveRank, axis_name: Hashable | None) -> Float[Array, " layers"]:
    def body(inputs: Inputs, devices: Devices) -> Array:
        sums, devices = _each_with_itself(inputs, devices, measure, CallOptions(is_loss=True))
        return devices.mark_replicated(jnp.where(sums.x.finite & (sums.samples > 0), sums.x.terms, jnp.nan))

    return on_devices(body, without_constant_folding(inputs), axis_name)


def _each_with_itself(
    inputs: Inputs, devices: Devices, measure: BaseMeasure, options: CallOptions
) -> tuple[Sums, Devices]:
    """Return the sums of each layer with itself, and the devices as they are once the rows are placed."""
    rows, devices = local_rows(inputs, devices, keep_offset=not measure.centred)
    pairs = np.array([(i, i) for i in range(rows.sizes[0])], np.int32)
    return pair_sums(RowSource(rows, devices, options), measure, pairs), devices
