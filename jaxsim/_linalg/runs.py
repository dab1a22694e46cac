"""One pass of the tensor cores over the rows of two layers, with its long sums taken in runs."""

import math
from itertools import combinations

import jax
from jaxtyping import Array

# The products of the tensor cores are called through their module, so that tests and benchmarks can simulate them.
from jaxsim._linalg import basics
from jaxsim._linalg.basics import ONE_PASS, ceil_div, pad_to


def tensor_product(x: Array, y: Array) -> Array:
    """Return XᵀY on the tensor cores, with one running sum over all row axes."""
    row_axes = tuple(range(x.ndim - 1))
    return basics.on_tensor_cores(x, y, ((row_axes, row_axes), ((), ())), ONE_PASS)


def product_in_runs(x: Array, y: Array, run: int) -> Array:
    """Return XᵀY by one pass, in which no running sum has many more than `run` terms.

    Each row axis is cut into consecutive parts. No two axes are merged, so each device keeps its rows however they are
    sharded.
    """
    num_runs = round(math.prod(x.shape[:-1]) / run)
    if num_runs < 2:
        return tensor_product(x, y)
    part_counts = _parts_per_axis(x, num_runs)

    # After the cut, the axes alternate between the parts of a row axis and the rows within a part.
    part_axes = tuple(range(0, 2 * len(part_counts), 2))
    within_part_axes = tuple(axis + 1 for axis in part_axes)
    dimensions = ((within_part_axes, within_part_axes), (part_axes, part_axes))
    x_parts = _cut_into_parts(x, part_counts)
    y_parts = _cut_into_parts(y, part_counts)
    run_sums = basics.on_tensor_cores(x_parts, y_parts, dimensions, ONE_PASS)
    return run_sums.sum(axis=tuple(range(len(part_counts))))


def _parts_per_axis(x: Array, num_runs: int) -> list[int]:
    """Return into how many parts to cut each row axis, to get about `num_runs` runs. Outer axes are cut first."""
    row_shape = x.shape[:-1]
    part_counts = []
    remaining_factor = num_runs
    for size in row_shape:
        count = _most_equal_parts(size, remaining_factor, _shard_counts(x, size))
        part_counts.append(count)
        remaining_factor //= count
    if remaining_factor > 1:
        # The sizes have no suitable factors, so the axis with the longest parts is cut further, and will be padded.
        part_lengths = [size // count for size, count in zip(row_shape, part_counts, strict=True)]
        longest_axis = part_lengths.index(max(part_lengths))
        part_counts[longest_axis] *= remaining_factor
    return part_counts


def _cut_into_parts(layer: Array, part_counts: list[int]) -> Array:
    """Reshape each row axis to the two axes (parts, rows within a part), padding it with zeros where needed."""
    padded_shape = []
    cut_shape = []
    for size, count in zip(layer.shape[:-1], part_counts, strict=True):
        part_length = ceil_div(size, count)
        padded_shape.append(count * part_length)
        cut_shape.extend([count, part_length])
    return pad_to(layer, *padded_shape, layer.shape[-1]).reshape(*cut_shape, -1)


def _most_equal_parts(size: int, at_most: int, shard_counts: list[int]) -> int:
    """Return the largest number of equal parts of an axis, up to `at_most`, that suits each of the `shard_counts`.

    A number suits a sharding if a part is made of whole shards, or a shard of whole parts.
    """

    def suits_shardings(count: int) -> bool:
        return all(count % shards == 0 or shards % count == 0 for shards in shard_counts)

    divisors = [count for count in range(1, min(size, at_most) + 1) if size % count == 0]
    return max(count for count in divisors if suits_shardings(count))


def _shard_counts(x: Array, size: int) -> list[int]:
    """Return the numbers of shards that an axis of `x` with this size may have.

    On Auto axes, an array's type shows only the mesh. So any subset of those mesh axes may shard the axis.
    """
    mesh = jax.typeof(x).sharding.mesh
    mesh_sizes = [mesh.shape[name] for name in mesh.auto_axes if mesh.shape[name] > 1]
    shard_counts = []
    for num_axes in range(1, len(mesh_sizes) + 1):
        for subset in combinations(mesh_sizes, num_axes):
            shards = math.prod(subset)
            if size % shards == 0:
                shard_counts.append(shards)
    return shard_counts
