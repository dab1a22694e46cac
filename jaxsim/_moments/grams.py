"""The n x n forms, for a batch with few rows beside its widths. They take weights as the moments do.

CKA's core is also the inner product of the Gram matrices K = XXᵀ and L = YYᵀ. NBS needs factors of those, which are the
layers turned into the space of their own rows.
"""

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from jaxsim._devices import Devices
from jaxsim._inputs.pairs import Indices
from jaxsim._inputs.tokens import Tokens
from jaxsim._linalg.axes import row_space
from jaxsim._linalg.basics import contract_rows, safe_divide, safe_sqrt, sum_squares
from jaxsim._linalg.contraction import Passes
from jaxsim._linalg.nuclear import Solver
from jaxsim._measures.base import BaseMeasure, PairBatch, Sums
from jaxsim._measures.bures import NBS, RefinedCore, refined_gap
from jaxsim._moments.shift import shifted, summary_of
from jaxsim._placement import replicated


def gram_sums(tokens: Tokens, measure: BaseMeasure, pairs: Indices) -> Sums:
    """Return the sums of a `GramMeasure`. Each device forms its own rows of the Gram matrices."""
    layers = shifted(tokens, Passes())
    kernels = [_centred(tokens.gram_rows(layer.values), tokens) for layer in layers]
    numbered_pairs = tokens.numbered(pairs)
    cores = jnp.stack([tokens.inner_product(kernels[i], kernels[j]) for i, j in numbered_pairs])
    squares = jnp.stack([tokens.inner_product(k, k) for k in kernels])
    traces = jnp.stack([tokens.sum_of_squares(layer.centred(tokens)) for layer in layers])
    return Sums.of_pairs(cores, summary_of(layers, traces, terms=squares), numbered_pairs, tokens.count)


def _centred(k: Float[Array, "local_rows all_rows"], tokens: Tokens) -> Float[Array, "local_rows all_rows"]:
    """Remove the mean that a shift has left from the Gram matrix, which is smaller than the layer.

    With s the roots of the weights, that is PKP for the projection P = I − ssᵀ / n.
    """
    devices = tokens.devices
    roots = tokens.times_root_weights(tokens.zero_masked(jnp.ones((*tokens.shape, 1), k.dtype))).ravel()
    all_roots = devices.gather(roots)
    row_means = safe_divide(jnp.sum(k * all_roots[None], axis=1), tokens.count)
    offsets = row_means - roots * safe_divide(devices.sum(jnp.sum(roots * row_means)), 2 * tokens.count)
    return k - jnp.outer(offsets, all_roots) - jnp.outer(roots, devices.gather(offsets))


def factor_sums(tokens: Tokens, measure: BaseMeasure, pairs: Indices, refines_gap: bool) -> Sums:
    """Return the sums of NBS or one of its distances, where no layer has fewer features than there are rows.

    The factors come graded, so the gradient keeps all the digits of `jaxsim.nbs`. With `refines_gap`, so does the
    value of a single pair that is nearly alike.
    """
    assert isinstance(measure, NBS)
    layers = shifted(tokens, Passes())
    rows = [layer.centred(tokens) for layer in layers]
    summary = summary_of(layers, traces=jnp.stack([tokens.sum_of_squares(x) for x in rows]))

    def factor_of(x: Float[Array, "*rows features"]) -> Float[Array, "n n"]:
        all_rows = tokens.devices.gather(x.reshape(-1, x.shape[-1]))
        factor, _ = row_space(replicated(all_rows), tokens.hardware)
        return factor

    factors = [factor_of(x) for x in rows]
    numbered_pairs = tokens.numbered(pairs)
    crosses = jnp.stack([contract_rows(factors[i], factors[j]) for i, j in numbered_pairs])
    x_numbers, y_numbers = np.array(numbered_pairs).T
    batch = PairBatch(summary.take(x_numbers), summary.take(y_numbers), (), (), tokens.count)
    cores = measure.compare(crosses, batch, Solver.without_a_plan(measure.solver, tokens.hardware, is_graded=True))
    cores = tokens.devices.mark_replicated(cores)
    sums = Sums.of_pairs(cores, summary, numbered_pairs, tokens.count)
    if not refines_gap:
        return sums

    def unit_factors() -> list[Array]:
        return [a * safe_divide(1, safe_sqrt(sum_squares(a))) for a in lax.stop_gradient(factors)]

    gap = refined_gap(cores[0], unit_factors, Devices(tokens.devices.axis))
    return sums._replace(core=RefinedCore(cores, gap[None]))
