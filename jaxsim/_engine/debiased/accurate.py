"""The accurate route of debiased CKA, for layers in which a few rows are huge.

The quick routes report when such rows have cost them digits. This route then applies the method of
`_moments/debiased.py`: the chosen plan compares the rest, and `dominant.py` adds the entries of the rows apart.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import TypeVar

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float

from jaxsim._engine.bank import map_side
from jaxsim._engine.comparison import Comparison
from jaxsim._engine.debiased.dominant import added_by
from jaxsim._engine.layer import Layer
from jaxsim._engine.loading import load_banks
from jaxsim._engine.storage import BankShape
from jaxsim._hardware import Hardware
from jaxsim._inputs.arrays import is_traced
from jaxsim._inputs.rows import Inputs, x_and_y
from jaxsim._linalg.basics import depends_on, safe_divide
from jaxsim._linalg.centring import RowMask
from jaxsim._measures.base import Summary, Sums
from jaxsim._measures.debiased import DebiasedCKA, terms_from_sums
from jaxsim._moments.debiased import MAX_ROWS_APART, largest_rows

T = TypeVar("T")

_FEWEST_ROWS = 32  # in a block, for a limit that allows nothing better
# How many times larger than a layer's square the terms that cancelled in it may be.
_TOLERATED_GROWTH = 4
_TOLERATED_GROWTH_WITH_FAST_PRODUCTS = 0.5


def lost_precision(sums: Sums, hardware: Hardware) -> Bool[Array, ""]:
    """Return whether these sums have lost digits that `recompute_accurately` would keep."""
    growth = _TOLERATED_GROWTH if hardware.three_pass is None else _TOLERATED_GROWTH_WITH_FAST_PRODUCTS
    lost_in_x = sums.x.terms.noise > growth * sums.x.terms.square
    lost_in_y = sums.y.terms.noise > growth * sums.y.terms.square
    return jnp.any(lost_in_x | lost_in_y) & (sums.samples >= DebiasedCKA.min_rows)


def accurately_if_needed(attempt: Callable[[bool], tuple[T, Array]]) -> T:
    """Return the result of `attempt(accurately=False)`, or that of `attempt(accurately=True)` if it lost precision.

    `attempt` gives its result and `lost_precision`. Outside `jit`, the accurate route is compiled only if it is needed.
    """
    result, has_lost_precision = attempt(False)
    if is_traced(has_lost_precision):
        return lax.cond(has_lost_precision, lambda: attempt(True)[0], lambda: result)
    if has_lost_precision:
        return attempt(True)[0]
    return result


def recompute_accurately(quick: Comparison, rows: Inputs) -> Sums:
    """Return the sums of the `quick` comparison of these rows, in the same units, with all their digits."""
    row_mask = quick.row_mask
    devices = row_mask.devices
    storage = quick.plan.storage
    quick_sums = quick.sums()

    def square_norms(remaining: RowMask) -> Float[Array, "layers samples"]:
        sides = load_banks(storage, lax.stop_gradient(rows), remaining, centred=True)
        return jnp.concatenate([map_side(banks, Layer.gram_diagonal) for banks in sides])

    is_apart = largest_rows(square_norms, row_mask, unroll=devices.split)
    is_apart = devices.depends_on(is_apart, (quick_sums.x.scale, quick_sums.y.scale))
    rest = RowMask.of(row_mask.mask & ~is_apart, row_mask.samples, devices)

    # All rows are centred on the mean of the rest, and the engine compares the rest alone.
    sides = load_banks(storage, rows, replace(row_mask, centre=rest), centred=True)
    without_those_apart = [[bank.read_as(rest.zero_masked) for bank in banks] for banks in sides]
    rest_sums = Comparison(quick.problem, quick.plan, without_those_apart, rest, quick.pairs).sums()
    added = added_by(sides, depends_on(is_apart, rest_sums), row_mask, rest, _rows_in_a_block(quick))

    def completed(role: int, in_quick: Summary, in_rest: Summary) -> tuple[Summary, Array]:
        """Return a role's summary, and the factor on its Gram matrices: another centre gives a layer another scale."""
        layers = quick.pairs[:, role]
        factor = safe_divide(in_rest.scale, in_quick.scale) ** 2
        square = in_rest.terms.square + x_and_y(added.squares)[role][layers]
        noise = x_and_y(added.noise)[role][layers]
        return in_quick._replace(terms=terms_from_sums(square * factor**2, noise * factor**2)), factor

    x, x_factor = completed(0, quick_sums.x, rest_sums.x)
    y, y_factor = completed(1, quick_sums.y, rest_sums.y)
    i, j = quick.pairs.T
    return quick_sums._replace(core=(rest_sums.core + added.cores[i, j]) * x_factor * y_factor, x=x, y=y)


def _rows_in_a_block(quick: Comparison) -> int:
    """Three copies of a block get a quarter of the memory that the plan has counted, once the engine is done."""
    problem = quick.problem
    widest_layer = BankShape(side=0, members=(0,), widths=(problem.widest,))
    columns = MAX_ROWS_APART * problem.layers + quick.plan.storage.chunk(widest_layer, problem.samples)
    return max(quick.plan.entries // (4 * 3 * columns), _FEWEST_ROWS)
