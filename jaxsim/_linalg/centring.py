"""Centring over the unmasked rows, without losing digits to an offset or a scale."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from jaxsim._devices import Devices
from jaxsim._linalg.basics import safe_divide, safe_sqrt, sum_squares
from jaxsim._linalg.blocks import Cut, whole


@dataclass(frozen=True)
class RowMask:
    """Which of this device's rows are unmasked, and how many rows are unmasked on all devices.

    Attributes:
        keep: True for each of this device's rows that is unmasked, or None if there is no mask.
        samples: The number of rows on this device, masked or not.
        devices: The devices over which the rows may be split.
        count: The number of unmasked rows on all devices.
        centre: The rows whose mean is removed, or None if those are all unmasked rows.
    """

    keep: Bool[Array, " samples"] | None
    samples: int
    devices: Devices
    count: Array
    centre: "RowMask | None" = None

    @staticmethod
    def of(keep: Bool[Array, " samples"] | None, samples: int, devices: Devices = Devices()) -> "RowMask":  # noqa: B008
        """Build the mask of this device's `samples` rows, and count the unmasked rows of all devices."""
        count = jnp.int32(samples * devices.shards) if keep is None else devices.sum(keep.sum(dtype=jnp.int32))
        return RowMask(keep=keep, samples=samples, devices=devices, count=count)

    @property
    def mask(self) -> Bool[Array, " samples"]:
        """`keep` as an array, which is all true if there is no mask."""
        return jnp.ones(self.samples, bool) if self.keep is None else self.keep

    @property
    def global_indices(self) -> Int[Array, " samples"]:
        """The indices of this device's rows among those of all devices."""
        start = self.samples * self.devices.index if self.devices.split else 0
        return jnp.arange(self.samples) + start

    def gathered(self) -> "RowMask":
        """Return the mask of all devices' rows, as one device sees them once they are gathered."""
        keep = None if self.keep is None else self.devices.gather(self.keep)
        return RowMask.of(keep, self.samples * self.devices.shards)

    def zero_masked(self, x: Float[Array, "rows features"], rows: Cut = whole) -> Float[Array, "rows features"]:
        """Set the masked rows of `x` to zero. If `x` holds only some of this device's rows, `rows` selects those."""
        if self.keep is None:
            return x
        return jnp.where(rows(self.keep, 0)[:, None], x, 0)

    def first_row(self, row: Callable[[Any], Array]) -> Float[Array, "*layers features"]:
        """Return the first unmasked row on any device, as a constant. `row(i)` must read this device's row i."""
        if self.keep is None:
            index = 0
            has_rows = jnp.bool(True)
        else:
            index = self.keep.argmax()
            has_rows = self.keep.any()
        local_first = jnp.where(has_rows, lax.stop_gradient(row(index)), 0)
        return self.devices.first(local_first, has_rows)


class Centred(NamedTuple):
    """A layer, written as `origin + scale * (mean + rows)`.

    A layer that is constant or not finite has zero `rows` and `scale`.

    Attributes:
        rows: The centred and scaled rows. Masked rows are zero.
        origin: The row that was subtracted first.
        mean: The mean of the rows less `origin`, in units of `scale`.
        scale: The largest magnitude in the rows less `origin`.
        finite: Whether all unmasked entries are finite.
    """

    rows: Float[Array, "samples features"]
    origin: Float[Array, " features"]
    mean: Float[Array, " features"]
    scale: Float[Array, ""]
    finite: Bool[Array, ""]


def center(x: Float[Array, "samples features"], row_mask: RowMask) -> Centred:
    """Centre this device's rows of a layer over the unmasked rows, and scale them to magnitude 1.

    One row is subtracted before the mean, so that an offset costs no digits and a constant layer is exactly zero.
    """
    devices = row_mask.devices
    centre_mask = row_mask if row_mask.centre is None else row_mask.centre
    origin = centre_mask.first_row(lambda index: x[index])
    shifted = row_mask.zero_masked(x - origin[None])

    scale, finite = scale_of(shifted, devices)
    scaled = jnp.where(finite, shifted, 0) * safe_divide(1, scale)

    averaged_rows = scaled if centre_mask is row_mask else centre_mask.zero_masked(scaled)
    total = devices.sum(averaged_rows.sum(axis=0))
    mean = safe_divide(total, centre_mask.count.astype(scaled.dtype))
    rows = row_mask.zero_masked(scaled - mean[None])
    return Centred(rows=rows, origin=origin, mean=mean, scale=scale, finite=finite)


def scale_of(x: Array, devices: Devices) -> tuple[Float[Array, ""], Bool[Array, ""]]:
    """Return the largest magnitude in `x` on any device, and whether all entries are finite.

    The scale is 0 if they are not. It is a constant, since its derivative would cancel.
    """
    # Infinity stands for NaN, which some kernels for `max` drop.
    magnitudes = jnp.where(jnp.isnan(x), jnp.inf, jnp.abs(lax.stop_gradient(x)))
    largest = devices.max(jnp.max(magnitudes))
    finite = jnp.isfinite(largest)
    return jnp.where(finite, largest, 0), finite


def unit_layer(x: Float[Array, "samples features"], row_mask: RowMask) -> Float[Array, "samples features"]:
    """Centre a layer and scale it to norm 1. A layer that is constant or not finite becomes zero."""
    rows = center(x, row_mask).rows
    norm = safe_sqrt(row_mask.devices.sum(sum_squares(rows)))
    return rows * safe_divide(1, norm)


def double_center(k: Float[Array, "n m"], row_mask: RowMask) -> Float[Array, "n m"]:
    """Centre this device's rows of a kernel over the unmasked rows and columns. Masked entries become zero."""
    devices = row_mask.devices
    is_unmasked = row_mask.mask[:, None] & devices.gather(row_mask.mask)[None, :]
    count = jnp.maximum(row_mask.count, 1).astype(k.dtype)
    k = jnp.where(is_unmasked, k, 0)
    row_means = k.sum(axis=1, keepdims=True) / count
    k = jnp.where(is_unmasked, k - row_means, 0)
    column_means = devices.sum(k.sum(axis=0, keepdims=True)) / count
    return jnp.where(is_unmasked, k - column_means, 0)
