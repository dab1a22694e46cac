"""Prepares the rows of a batch for a measure that whitens them, or for the full accuracy of a solver's gradient.

Those read the smallest directions of a layer, which float32 moments in the layer's own axes have lost. So the
rows are first rotated to axes in which their columns fall in size (see `_linalg/axes.py`).
"""

from collections import defaultdict

import jax.numpy as jnp
from jax import lax

from jaxsim._inputs.tokens import Tokens
from jaxsim._linalg.axes import graded_axes
from jaxsim._linalg.basics import loop, matmul, safe_divide, safe_sqrt
from jaxsim._linalg.contraction import Passes, self_product
from jaxsim._measures.base import MomentMeasure
from jaxsim._moments.shift import Shifted
from jaxsim._placement import replicated


def graded(layers: list[Shifted], tokens: Tokens, measure: MomentMeasure) -> list[Shifted]:
    """Return the `layers` of `tokens` in graded axes. The rotations are constants, which no such measure can see."""
    roles = [role for role, side in enumerate(tokens.sides) for _ in side]
    layers = [
        _in_equal_units(layer, tokens) if role in measure.whitens else layer
        for layer, role in zip(layers, roles, strict=True)
    ]

    numbers_by_width = defaultdict(list)
    for number, layer in enumerate(layers):
        numbers_by_width[layer.values.shape[-1]].append(number)
    for numbers in numbers_by_width.values():
        products = jnp.stack([self_product(lax.stop_gradient(layers[i].operand), Passes()) for i in numbers])
        products = replicated(tokens.devices.sum(products))
        # One loop serves all layers of a width, since a TPU's compiler is slow on each QR.
        rotations = loop(lambda matrix: graded_axes(matrix, tokens.hardware), products)
        for i, rotation in zip(numbers, replicated(rotations), strict=True):
            layers[i] = layers[i]._replace(values=matmul(layers[i].values, rotation), offset=None)
    return layers


def _in_equal_units(layer: Shifted, tokens: Tokens) -> Shifted:
    """Bring the columns of a layer to one norm. After the rotation it would be too late."""
    units = safe_sqrt(tokens.column_sums(lax.stop_gradient(layer.values) ** 2))
    return layer._replace(values=layer.values * lax.broadcast(safe_divide(1, units), tokens.shape))
