"""`outliers`, and the search behind it, by which the losses leave out huge rows. `_inputs/census.py` has the rule."""

import math
import numbers
from collections.abc import Hashable
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import PartitionSpec
from jaxtyping import Array, Bool

from jaxsim._devices import Devices
from jaxsim._inputs.arrays import AnyArray
from jaxsim._inputs.census import FACTOR, MIN_WIDTH, Census, RowSizes
from jaxsim._inputs.checks import checked_inputs
from jaxsim._inputs.layers import one_or_many
from jaxsim._inputs.rows import Inputs, Shape, as_stack
from jaxsim._placement import is_on_one_cpu, replicated, row_spec, unsharded, without_constant_folding
from jaxsim._types import ArrayInput, LayerSet


def outliers(
    layers: ArrayInput | LayerSet,
    *,
    mask: ArrayInput | None = None,
    factor: float = FACTOR,
    feature_axis: int = -1,
    layer_axis: int | None = None,
) -> Bool[Array, "*rows"]:
    """Find the samples or positions that are huge in any layer, such as the first token of each text in GPT-2.

    A few such rows can hold most of a layer's variance, and then decide CKA and NBS alone. A row is an outlier if its
    norm is above `factor` times the median norm of the layer's counted, non-zero rows. That median is found from counts
    in bins, to within 3%, so a mesh exchanges only those counts.

    In a narrow or sparse layer, rare rows carry the signal, so it has no outliers. That is a layer with fewer than 16
    features, or one in which most non-zero rows have under 6 positive entries, or under 5%. A row that holds NaN or
    infinity is no outlier either, so that it still shows in a score.

    Args:
        layers: One layer with the samples first; or a list, tuple or mapping of layers with the same positions; or,
            with `layer_axis`, one array that stacks them. For two models, pass `[a, b]`.
        mask: The samples or positions that count.
        factor: How many times the median norm a row must exceed.
        feature_axis: The axis of the features.
        layer_axis: The axis of the layers, for a set that is one array.

    Returns:
        Booleans in the shape of a layer without its features. They are true where a row counts and is an outlier. To
        leave those rows out of a score, pass `mask=~result`, or `mask & ~result` beside a mask for padding. If that
        mask is a tensor, convert the result first, with `torch.from_dlpack`.

    Raises:
        ValueError: If `factor` is not above 1, or if the layers and the mask differ in their samples or positions.

    >>> tokens = np.random.default_rng(0).normal(size=(2, 4, 32))
    >>> tokens[:, 0, 7] = 3000
    >>> outliers(tokens).tolist()
    [[True, False, False, False], [True, False, False, False]]
    """
    if not (isinstance(factor, numbers.Real) and float(factor) > 1):
        raise ValueError(f"factor must be a Python number above 1, but is {factor!r}.")
    found, _ = one_or_many(layers, "layers", layer_axis)
    return _outliers(checked_inputs([found], mask, "tokens", feature_axis), float(factor))


@jax.jit
def _outliers(inputs: Inputs, factor: Array) -> Bool[Array, "*rows"]:
    def body(inputs: Inputs, factor: Array) -> Array:
        rows = _Rows.of(inputs)
        (ordinary,) = rows.ordinary(rows.census(Devices()).limits(factor)).values()
        return rows.counted[0] & ~ordinary

    return unsharded(body, inputs, factor, out_sharding=row_spec(inputs))


class Search(NamedTuple):
    """What a loss learns from its search for outliers."""

    mask: Bool[Array, "..."]
    """The samples or positions that count and are ordinary."""
    position_masks: dict[int, Bool[Array, "sequences positions"]] | None
    """As in `Inputs`."""
    census: Census

    def applied_to(self, inputs: Inputs) -> Inputs:
        """Return the inputs without their outliers. Narrow layers have none, and so need no mask."""
        if not can_have_outliers(inputs):
            return inputs
        return replace(inputs, mask=self.mask, position_masks=self.position_masks)


def can_have_outliers(inputs: Inputs) -> bool:
    """Return whether any layer is wide enough."""
    return max(map(max, inputs.widths)) >= MIN_WIDTH


@partial(jax.jit, static_argnums=3)
def search(
    inputs: Inputs, in_use: Bool[AnyArray, " layers"], census: Census | None, axis_name: Hashable | None
) -> Search:
    """Look for outliers among the positions under "tokens" and "mean", and otherwise among the reduced samples.

    Args:
        inputs: The checked inputs. They must still have their offsets.
        in_use: For the layers of both sides, whether their outliers count.
        census: That of all processes, or None to take the census of these inputs.
        axis_name: The user's mapped axis, if each device holds only some of the rows.
    """

    def body(inputs: Inputs, in_use: Array, census: Census | None) -> Search:
        rows = _Rows.of(inputs)
        if census is None:
            census = rows.census(Devices.named(axis_name))
        is_searched = in_use & ~census.may_copy_labels(inputs.sizes, in_use)
        ordinary = rows.ordinary(jnp.where(is_searched, census.limits(FACTOR), jnp.inf))
        if inputs.layout.reduce == "mean":
            return Search(*_masks_for_means(ordinary), census)
        (mask,) = ordinary.values()
        if inputs.mask is not None and inputs.mask.ndim > mask.ndim:  # "first" and "last" still need the positions.
            mask = inputs.mask & _for_each_row(mask, inputs.mask.shape)
        return Search(mask, None, census)

    spec = row_spec(inputs)
    out_sharding = Search(spec, PartitionSpec(*spec[:1]), PartitionSpec())  # pyright: ignore[reportArgumentType]
    return unsharded(body, inputs, in_use, census, out_sharding=out_sharding)


def _masks_for_means(
    ordinary: dict[Shape, Bool[Array, "sequences positions"]],
) -> tuple[Bool[Array, "..."], dict[int, Array] | None]:
    """Return `Inputs.mask` and `Inputs.position_masks`. A sample counts if it keeps a position in every layer."""
    samples = jnp.stack([mask.any(axis=1) for mask in ordinary.values()]).all(axis=0)
    position_masks = {positions: mask for (_, positions), mask in ordinary.items() if positions > 1}
    if len(position_masks) == 1:
        (mask,) = position_masks.values()
        return mask & samples[:, None], None
    return samples, position_masks or None


class _Rows(NamedTuple):
    """The rows that may be outliers. Each list has an entry for every layer of both sides."""

    sizes: list[RowSizes]
    counted: list[Bool[Array, "*rows"]]
    widths: list[int]

    @staticmethod
    def of(inputs: Inputs) -> "_Rows":
        inputs = without_constant_folding(lax.stop_gradient(inputs))
        if inputs.layout.reduce in ("first", "last"):
            inputs = inputs.reduced(keep_offset=True)
        layout = inputs.layout
        on_one_cpu = is_on_one_cpu(inputs, inputs.hardware)

        sizes = []
        for side, layer_axis in zip(inputs.sides, inputs.axes, strict=True):
            for x in side:
                stack = as_stack(x, layer_axis)
                stacked_sizes = RowSizes.of(stack, layout.feature_axes_of_stack(stack.ndim), on_one_cpu)
                if layout.reduce == "mean":
                    stacked_sizes = RowSizes(*(part.reshape(*stack.shape[:2], -1) for part in stacked_sizes))
                sizes.extend(map(RowSizes, *map(jnp.unstack, stacked_sizes)))
        counted = [_counted(inputs.mask, layer.norms.shape) for layer in sizes]
        return _Rows(sizes, counted, [width for side in inputs.widths for width in side])

    def census(self, devices: Devices) -> Census:
        """Count the rows of all devices."""
        return Census(replicated(devices.sum(Census.of(self.sizes, self.counted, self.widths).counts)))

    def ordinary(self, limits: Array) -> dict[Shape, Bool[Array, "*rows"]]:
        """For each shape of rows, return those that count and are within the limit of every layer of that shape."""
        masks = {}
        for sizes, counted, width, limit in zip(self.sizes, self.counted, self.widths, limits, strict=True):
            mask = masks.get(counted.shape, counted)
            if width >= MIN_WIDTH:
                mask &= ~(sizes.norms > limit)
            masks[counted.shape] = mask
        return masks


def _counted(mask: Bool[Array, "..."] | None, shape: Shape) -> Bool[Array, "*rows"]:
    """Return the user's mask in the shape of one layer's rows. Under "mean", that layer may be pooled already."""
    if mask is None:
        return jnp.ones(shape, bool)
    if mask.size == math.prod(shape):
        return mask.reshape(shape)
    return _for_each_row(mask.any(axis=tuple(range(1, mask.ndim))), shape)


def _for_each_row(samples: Bool[Array, " samples"], shape: Shape) -> Bool[Array, "*rows"]:
    return lax.broadcast_in_dim(samples, shape, (0,))
