"""CKA and NBS side by side: their bounds, and how differently they order pairs of layers."""

from dataclasses import dataclass, replace
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from jaxsim._devices import Devices
from jaxsim._engine import CallOptions, RowSource, pair_sums
from jaxsim._inputs.checks import checked_inputs
from jaxsim._inputs.layers import Layers, layer_sets, one_layer
from jaxsim._inputs.pairs import all_pairs, as_matrix
from jaxsim._inputs.rows import Inputs, Reduce, x_and_y
from jaxsim._limits import check_limit, naming_the_memory_limit
from jaxsim._measures.base import BaseMeasure, Sums
from jaxsim._measures.bounds import Envelope, envelope_of, participation
from jaxsim._measures.bures import NBS
from jaxsim._measures.checks import inputs_for
from jaxsim._measures.cka import CKA
from jaxsim._measures.sqrt_cka import SqrtCKA
from jaxsim._placement import local_rows, on_devices, unsharded
from jaxsim._results import pytree
from jaxsim._types import ArrayInput, LayerSet


@pytree("rows", "columns", "within")
@dataclass(frozen=True, eq=False)
class Discrepancy:
    """The envelope of every pair of layers, and how differently CKA and NBS order those pairs.

    Undefined pairs are left out of `kendall_tau` and `discordant_fraction`, which are NaN if fewer than two remain.

    Attributes:
        envelope: The scores, ranks and bounds. Each field is a matrix with a cell for each pair of layers.
        rows: The names of the layers of `a`.
        columns: The names of the layers of `b`, or again those of `a`.
        kendall_tau: Kendall's τ-b between the pairs' CKA and their NBS.
        discordant_fraction: The share of the pairs of pairs that CKA and NBS put in opposite orders.
        within: Whether a set was compared with itself, so that only the pairs above the diagonal are distinct.
    """

    envelope: Envelope
    rows: tuple[str, ...]
    columns: tuple[str, ...]
    kendall_tau: Float[Array, ""]
    discordant_fraction: Float[Array, ""]
    within: bool


def envelope(
    x: ArrayInput, y: ArrayInput, *, mask: ArrayInput | None = None, reduce: Reduce = "flatten", feature_axis: int = -1
) -> Envelope:
    """Compute `cka`, `nbs`, `sqrt_cka` and the ranks of two layers, and the bounds on NBS that follow from them.

    The result is unchanged by translating, rotating or scaling either layer. It costs an SVD of each.

    Args:
        x: A representation, with the samples first.
        y: Another of the same samples. Its width may differ.
        mask: The samples or positions that count.
        reduce: What becomes of the position axes: "flatten", "mean", "first", "last" or "tokens".
        feature_axis: The axis of the features.

    Returns:
        The scores, ranks and bounds, as scalars. All but the ranks are NaN for a constant layer, an unmasked value
        that is not finite, or fewer than 2 samples.

    Raises:
        ValueError: If the layers or the mask do not agree in their samples, an option is invalid, or the work cannot
            fit in memory.

    Warns:
        JaxsimWarning: If a few huge rows hold most of a layer's variance. `jaxsim.outliers` finds them.

    >>> x = np.random.default_rng(0).normal(size=(200, 8))
    >>> e = envelope(x, x[:, :4] ** 3)
    >>> int(e.rank_y), bool(e.lower <= e.tight_lower <= e.nbs <= e.tight_upper <= e.upper)
    (4, True)
    """
    sets = [one_layer(x, "x"), one_layer(y, "y")]
    inputs = checked_inputs(sets, mask, reduce, feature_axis)
    return _checked_envelopes(sets, inputs, CallOptions(single=True))


def discrepancy(
    a: LayerSet,
    b: LayerSet | None = None,
    *,
    memory_limit: int | None = None,
    mask: ArrayInput | None = None,
    reduce: Reduce = "flatten",
    feature_axis: int = -1,
    layer_axis: int | None = None,
) -> Discrepancy:
    """Compute the `envelope` of every pair of layers, and how differently CKA and NBS order those pairs.

    It costs as much as three calls of `pairwise`, with "cka", "nbs" and "sqrt_cka".

    Args:
        a: A list, tuple or mapping of layers, or one array that stacks them.
        b: Another such set, of the same samples. Without it, `a` is compared with itself, and the orderings take
            each pair of distinct layers once.
        memory_limit: The working memory in bytes, beyond the inputs. Without a limit, the planner aims at 1 GiB on a
            CPU, and at a quarter of an accelerator's memory.
        mask: The samples or positions that count.
        reduce: What becomes of the position axes: "flatten", "mean", "first", "last" or "tokens".
        feature_axis: The axis of the features.
        layer_axis: The axis of the layers, for a set that is one array.

    Returns:
        The envelopes, with a row for each layer of `a` and a column for each layer of `b`, and two summaries of how
        the orderings differ.

    Raises:
        TypeError: If a set is one array without `layer_axis`.
        ValueError: If the layers or the mask do not agree in their samples, an option is invalid, or the work cannot
            fit in `memory_limit`.

    Warns:
        JaxsimWarning: If a few huge rows hold most of a layer's variance. `jaxsim.outliers` finds them.

    >>> x = np.random.default_rng(0).normal(size=(200, 8))
    >>> float(discrepancy([x, x[:, :6], x[:, :1]]).kendall_tau)
    1.0
    """
    sets = layer_sets(layer_axis, a=a, b=b)
    options = CallOptions(memory_limit=check_limit(memory_limit))
    inputs = checked_inputs(sets, mask, reduce, feature_axis)
    envelopes = _checked_envelopes(sets, inputs, options)

    within = len(sets) == 1
    kendall_tau, discordant_fraction = _compare_orderings(envelopes.cka, envelopes.nbs, within)
    x_layers, y_layers = x_and_y(sets)
    return Discrepancy(
        envelope=envelopes,
        rows=x_layers.names,
        columns=y_layers.names,
        kendall_tau=kendall_tau,
        discordant_fraction=discordant_fraction,
        within=within,
    )


def _checked_envelopes(sets: list[Layers], inputs: Inputs, options: CallOptions) -> Envelope:
    run = partial(_envelopes, options=options)
    return run(inputs_for(run, CKA(), sets, inputs))  # NBS and sqrt_cka take their inputs as CKA does.


@naming_the_memory_limit
@partial(jax.jit, static_argnums=1)
def _envelopes(inputs: Inputs, options: CallOptions) -> Envelope:
    """Return the envelope of every pair of layers, with a matrix in each field, or a scalar for a single pair."""

    def body(inputs: Inputs, devices: Devices) -> Envelope:
        rows, devices = local_rows(inputs, devices, keep_offset=True)
        cka_sums, nbs_sums, sqrt_cka_sums = _sums_in_turn([CKA(), NBS(), SqrtCKA()], rows, devices, options)
        ranks = (sqrt_cka_sums.x.terms.rank, sqrt_cka_sums.y.terms.rank)
        participation_product = participation(cka_sums.x) * participation(cka_sums.y)
        by_pair = envelope_of(
            CKA().score(cka_sums), NBS().score(nbs_sums), SqrtCKA().score(sqrt_cka_sums), ranks, participation_product
        )
        by_pair = devices.mark_replicated(by_pair)
        if options.single:
            return jax.tree.map(lambda values: values[0], by_pair)

        matrices = jax.tree.map(lambda values: as_matrix(values, rows.sizes), by_pair)
        if len(rows.sizes) == 2:
            return matrices
        # The matrices of one set are mirrored at the diagonal, but a mirrored pair must swap its two ranks.
        layer_ranks = jnp.diagonal(matrices.rank_x)
        rank_x, rank_y = jnp.meshgrid(layer_ranks, layer_ranks, indexing="ij")
        return matrices._replace(rank_x=rank_x, rank_y=rank_y)

    return on_devices(body, inputs, None)


def _sums_in_turn(measures: list[BaseMeasure], rows: Inputs, devices: Devices, options: CallOptions) -> list[Sums]:
    """Return each measure's sums for all pairs.

    Where the rows are split among devices, each measure's collectives wait for the sums of the measure before. The
    mask carries that dependency, so there is a mask then even if the user gave none.
    """
    pairs = all_pairs(rows.sizes, symmetric=True)
    mask = rows.row_mask(devices).mask if devices.split else rows.mask
    all_sums = []
    for measure in measures:
        sums = pair_sums(RowSource(replace(rows, mask=mask), devices, options), measure, pairs)
        all_sums.append(sums)
        if mask is not None:
            mask = mask & ~devices.depends_on(jnp.bool(False), sums)  # This changes no value of the mask.
    return all_sums


@partial(jax.jit, static_argnums=2)
def _compare_orderings(cka: Float[Array, "a b"], nbs: Float[Array, "a b"], within: bool) -> tuple[Array, Array]:
    """Return Kendall's τ-b between the cells of two matrices, and the share of pairs of cells in opposite orders.

    Cells that are NaN are left out. With `within`, only the cells above the diagonal count.
    """

    def distinct_cells(matrix: Array) -> Array:
        if within:
            return matrix[np.triu_indices(len(matrix), 1)]
        return matrix.ravel()

    def body(cka: Array, nbs: Array) -> tuple[Array, Array]:
        cka_cells = distinct_cells(cka)
        nbs_cells = distinct_cells(nbs)

        def counts_against_all(cell: tuple[Array, Array]) -> Array:
            cell_cka, cell_nbs = cell
            cka_signs = jnp.sign(cell_cka - cka_cells)
            nbs_signs = jnp.sign(cell_nbs - nbs_cells)
            agreement = cka_signs * nbs_signs  # This is 1 for the same order, −1 for the opposite, and 0 for a tie.
            is_discordant = (agreement < 0).astype(agreement.dtype)
            terms = jnp.stack([agreement, cka_signs * cka_signs, nbs_signs * nbs_signs, is_discordant])
            return jnp.nansum(terms, axis=1)

        # Every count takes each pair of cells twice, which cancels in both ratios.
        counts = lax.map(counts_against_all, (cka_cells, nbs_cells)).sum(axis=0)
        agreement, untied_in_cka, untied_in_nbs, discordant = counts
        defined_cells = jnp.sum(~jnp.isnan(cka_cells), dtype=cka_cells.dtype)
        kendall_tau = jnp.clip(agreement / jnp.sqrt(untied_in_cka * untied_in_nbs), -1, 1)
        return kendall_tau, discordant / (defined_cells * (defined_cells - 1))

    return unsharded(body, cka, nbs)
