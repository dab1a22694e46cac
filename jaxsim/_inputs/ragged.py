"""Pads the batches of a ragged stream to a few sizes, so that they share a few compiled programs."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool

from jaxsim._inputs.arrays import is_traced
from jaxsim._inputs.rows import Inputs, Layout

# A short axis is padded to `_SMALLEST_SIZE` if the batch then holds at most `_CHEAP_ENTRIES`, which is little memory.
_SMALLEST_SIZE = 32
_CHEAP_ENTRIES = 2**22
# Above this size, there is one more size halfway between two powers of two, so that less of a batch is padding.
_FINER_STEPS_ABOVE = 1024


def padded(inputs: Inputs) -> Inputs:
    """Append masked rows and positions to a batch, up to the next of a few sizes.

    The result holds its arrays as stacks of (layers, sequences, positions, features). A batch with a traced or a
    sharded array is returned as it is.
    """
    leaves = jax.tree.leaves(inputs)
    if is_traced(leaves) or any(isinstance(x, jax.Array) and len(x.devices()) > 1 for x in leaves):
        return inputs
    inputs = jax.tree.map(_host_view, inputs)
    stacks = inputs.stacks()
    reduce = inputs.layout.reduce
    mask = _position_mask(inputs.mask, stacks)
    if reduce == "tokens":
        # Every position becomes a sequence of length 1, so that only one axis needs padding.
        stacks = [[x.reshape(len(x), -1, 1, x.shape[3]) for x in side] for side in stacks]
        mask = mask.reshape(-1, 1)

    rows, length = mask.shape
    entries = sum(x.size for side in stacks for x in side)
    padded_rows = round_up(rows, entries)
    padded_length = 1
    if length > 1:
        padded_length = round_up(length, entries * padded_rows // rows)

    def pad_stack(x: Any) -> Any:
        layers, _, positions, features = x.shape
        if positions == length:
            positions = padded_length
        return _pad(x, (layers, padded_rows, positions, features))

    sides = tuple(tuple(map(pad_stack, side)) for side in stacks)
    weights = None if inputs.weights is None else _pad(inputs.row_weights(), (padded_rows,))
    return Inputs(
        sides=sides,
        mask=_pad(mask, (padded_rows, padded_length)),
        axes=(0,) * len(sides),
        layout=Layout(reduce),
        hardware=inputs.hardware,
        weights=weights,
    )


def _position_mask(mask: Any, stacks: list[list[Any]]) -> Bool[np.ndarray, "sequences positions"]:
    """Return the mask with an entry for each position, if the layers that have positions all have equally many.

    One mask cannot serve several lengths, so otherwise it has one column, and only sequences can be padded.
    """
    sequences = stacks[0][0].shape[1]
    lengths = {x.shape[2] for side in stacks for x in side} - {1}
    mask = np.ones(sequences, bool) if mask is None else np.asarray(mask)
    mask = mask.reshape(sequences, -1)
    if len(lengths) == 1:
        return np.broadcast_to(mask, (sequences, lengths.pop()))
    return np.any(mask, axis=1, keepdims=True)


def _host_view(x: Any) -> Any:
    """Return a JAX array on a CPU as a NumPy array. That needs no copy, and NumPy pads without compiling."""
    if isinstance(x, jax.Array) and next(iter(x.devices())).platform == "cpu":
        return np.asarray(x)
    return x


def _pad(x: Any, shape: tuple[int, ...]) -> Any:
    """Append zeros to each axis of `x`, up to `shape`."""
    if x.shape == shape:
        return x
    xp = np if isinstance(x, np.ndarray) else jnp
    return xp.pad(x, [(0, new - old) for new, old in zip(shape, x.shape, strict=True)])


def round_up(size: int, entries: int) -> int:
    """Return the padded size for an axis of length `size`, in a batch that holds `entries` numbers.

    The sizes are the powers of two, with one more between them above 1,024: ..., 512, 1024, 1536, 2048, 3072, ...
    They start at 32 where that costs little memory.
    """
    power_of_two = 1 << (size - 1).bit_length()
    smallest_is_cheap = entries * _SMALLEST_SIZE <= size * _CHEAP_ENTRIES
    if smallest_is_cheap:
        power_of_two = max(power_of_two, _SMALLEST_SIZE)
    halfway = 3 * power_of_two // 4
    if power_of_two > _FINER_STEPS_ABOVE and size <= halfway:
        return halfway
    return power_of_two
