"""Reads, a block at a time, what the rows apart add to debiased CKA. `_moments/debiased.py` has the method."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float

from jaxsim._engine.bank import Bank, map_side
from jaxsim._engine.layer import Layer
from jaxsim._linalg.basics import fold, gram, pad_to
from jaxsim._linalg.blocks import Blocks, Cut, whole
from jaxsim._linalg.centring import RowMask
from jaxsim._moments.debiased import Added, border_entries, places_apart


def added_by(
    sides: list[list[Bank]], is_apart: Bool[Array, " samples"], row_mask: RowMask, rest: RowMask, rows_in_a_block: int
) -> Added:
    """Form the entries of the Gram matrices that involve a row apart, and sum them."""
    devices = row_mask.devices
    blocks = Blocks.of(row_mask.samples, rows_in_a_block)
    places = places_apart(is_apart, row_mask)
    is_on_this_device = (places >= 0) & (places < row_mask.samples)

    def local_rows_apart(layer: Layer, columns: Cut = whole) -> Float[Array, "apart columns"]:
        if columns is whole or layer.columns.count == 1:
            rows = layer.take_rows(places)
        else:  # A gather would take the whole width of each row.
            rows = lax.map(lambda row: layer.read(Blocks(row_mask.samples, 1).cutter(row), columns)[0], places)
        return jnp.where(is_on_this_device[:, None], rows, 0)

    def from_all_devices(banks: list[Bank]) -> Float[Array, "layers apart widest"] | None:
        """Sharded layers are narrow, so these rows are small enough to hold."""
        if not devices.split:
            return None
        widest = max(bank.width for bank in banks)
        return devices.sum(map_side(banks, lambda layer: pad_to(local_rows_apart(layer), widest)))

    def rows_apart(layer: Layer, chunk: Any, gathered: Array | None) -> Float[Array, "apart columns"]:
        columns = layer.columns.cutter(chunk)
        if gathered is None:
            rows = local_rows_apart(layer, columns)
        else:
            rows = columns(gathered[:, : layer.columns.length], 1)
        return layer.columns.without_overlap(rows, chunk, axis=1)

    gathered_rows = [from_all_devices(banks) for banks in sides]

    def border_of_block(block: Any) -> Added:
        def entries_of(layer: Layer, gathered: Array | None) -> Float[Array, "border block"]:
            def of_chunk(chunk: Any) -> Array:
                x = rest.zero_masked(layer.window(blocks, block, chunk), blocks.cutter(block))
                return border_entries(x, rows_apart(layer, chunk, gathered))

            return fold(of_chunk, layer.columns.count)

        entries = [map_side(banks, entries_of, gathered) for banks, gathered in zip(sides, gathered_rows, strict=True)]
        return Added.by_border(entries, row_mask.count, rest.count)

    def kernel_of(layer: Layer, gathered: Array | None) -> Float[Array, "apart apart"]:
        return fold(lambda chunk: gram(rows_apart(layer, chunk, gathered)), layer.columns.count)

    border = jax.tree.map(devices.sum, fold(border_of_block, blocks.count))
    kernels = []
    rest_traces = []
    for banks, gathered in zip(sides, gathered_rows, strict=True):
        diagonals = map_side(banks, Layer.gram_diagonal)
        rest_traces.append(devices.sum(jnp.where(rest.mask[None], diagonals, 0).sum(axis=1)))
        kernels.append(map_side(banks, kernel_of, gathered))
    return jax.tree.map(jnp.add, border, Added.by_corner(kernels, rest_traces, row_mask.count, rest.count))
