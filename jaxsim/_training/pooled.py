"""The loss at the moments of many batches, and the gradient that it gives to one of them.

A score is a function of the pooled products, and each of those is a sum of the batches' terms (see
`_moments/merging.py`). So once the *slopes* of a loss are known, which are its derivatives for the pooled products, a
batch has the gradient of ⟨slopes, its own term⟩. The pooled means move with the batch too, but that adds nothing, since
a second moment is least about the mean.

The pooled products M are means over a total weight W. If a batch has the term T in them and the weight w, then M has
the same derivative as T − (w / W) M with M and W held constant, both for the batch's rows and for their weights. That
is the batch's *surrogate*.
"""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxsim._hardware import Hardware
from jaxsim._linalg.basics import safe_divide
from jaxsim._measures.adapters import join_arrays
from jaxsim._measures.base import MomentMeasure
from jaxsim._measures.guards import first_derivatives_only
from jaxsim._moments.batch import Batch, batch_moments
from jaxsim._moments.merging import term
from jaxsim._moments.moments import Contents, Moments, Products, Totals
from jaxsim._moments.score import moment_sums
from jaxsim._types import Scalar

T = TypeVar("T")


@jax.tree_util.register_static
@dataclass(frozen=True)
class Pooling:
    """Which moments are pooled, and for what.

    Attributes:
        measure: A user's measure stands here without its arrays, since this class is static.
        contents: The products that the measure reads.
        undefined: The score of an undefined pair.
    """

    measure: MomentMeasure
    contents: Contents
    undefined: float

    def moments_of(self, batch: Batch, dtype: np.dtype, axis_name: Hashable | None, caller: str) -> Moments:
        """Return a batch's own moments. A second derivative of them raises an error that names the `caller`."""
        return first_derivatives_only(batch_moments(batch, self.contents, self.measure, dtype, axis_name), caller)

    def scores(self, measure_arrays: Any, hardware: Hardware, pooled: Moments) -> Float[Array, " pairs"]:
        """Score each pair. `measure_arrays` are those that `split_arrays` took from the measure."""
        measure = join_arrays(self.measure, measure_arrays)
        return measure.score(moment_sums(measure, pooled, hardware), self.undefined)


def scores_and_slopes(
    scores_of: Callable[[Moments], Array], loss_of: Callable[[Array], Scalar], pooled: Moments
) -> tuple[Float[Array, " pairs"], Products]:
    """Return the scores of the `pooled` moments, and the slopes of the loss that follows from those scores."""

    scores, pull_back = jax.vjp(lambda products: scores_of(replace(pooled, products=products)), pooled.products)
    # The loss is linear in the scores. Taking its derivative at 0 lets the slopes be formed before the scores are.
    (slopes,) = pull_back(jax.grad(loss_of)(jnp.zeros_like(scores)))
    return scores, slopes


def surrogate(batch: Moments, pooled: Totals, read: Callable[[Products], T], read_of_pooled: T) -> T:
    """Return a linear function `read` of the batch's surrogate, given the same function of the pooled products.

    Only its derivative is ever wanted, so the compiler drops its forward products.
    """
    share = safe_divide(batch.totals.weight, pooled.weight)
    return jax.tree.map(lambda own, whole: own - share * whole, read(term(batch, pooled)), read_of_pooled)


@jax.custom_jvp
def with_derivative_of(value: T, surrogate: T) -> T:
    """Return `value`, with the derivative of `surrogate`. The surrogate's own value is not computed for it."""
    return value


@with_derivative_of.defjvp
def _with_derivative_of_jvp(primals: tuple[Any, Any], tangents: tuple[Any, Any]) -> tuple[Any, Any]:
    value, _ = primals
    _, surrogate_tangent = tangents
    return value, surrogate_tangent
