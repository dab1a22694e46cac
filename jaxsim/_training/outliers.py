"""Leaves the outliers out of a loss, by the rule of `jaxsim.outliers`, over the rows of all devices and all ranks."""

from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np
from jaxtyping import Bool, Float

from jaxsim._inputs.arrays import AnyArray
from jaxsim._inputs.rows import Inputs
from jaxsim._outliers import Search, search
from jaxsim._training import ranks


def layers_in_use(
    sizes: Sequence[int], pairs: Sequence[tuple[int, int]], weights: Float[AnyArray, " pairs"] | None
) -> Bool[AnyArray, " layers"]:
    """Return for the layers of both sides, of these `sizes`, whether they are in a pair whose weight is not 0."""
    is_in_pair = np.zeros((sum(sizes), len(pairs)), bool)
    y_start = sum(sizes[:-1])
    for pair, (i, j) in enumerate(pairs):
        is_in_pair[[i, y_start + j], pair] = True
    has_weight: Any = np.ones(len(pairs), bool) if weights is None else weights != 0
    return (has_weight[None] & is_in_pair).any(axis=1)


def search_all_ranks(inputs: Inputs, in_use: Bool[AnyArray, " layers"], axis_name: Hashable | None) -> Search:
    """Find the outliers among these inputs. In a group, they are measured against the rows of all ranks."""
    census = ranks.census_of_group(lambda: search(inputs, in_use, None, axis_name).census)
    return search(inputs, in_use, census, axis_name)
