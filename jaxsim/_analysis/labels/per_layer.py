"""The class measures of every layer in a set, in one loop for each bucket of widths."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxsim._analysis.labels.entropy import chance_entropy, entropies
from jaxsim._analysis.labels.scatter import Classes, fisher, separation
from jaxsim._devices import Devices
from jaxsim._engine import map_layers
from jaxsim._inputs.labels import Labels
from jaxsim._inputs.layers import Layers
from jaxsim._inputs.mistakes import TIED_NEIGHBOURS, warn_if_tied
from jaxsim._inputs.rows import Inputs
from jaxsim._linalg.neighbours import Directions
from jaxsim._placement import unsharded


class Neighbourhoods(NamedTuple):
    """How the labels mix among the nearest neighbours, for each layer and each size k.

    Attributes:
        per_sample: The entropy of the labels of each sample's neighbours, in bits. It is NaN for a masked sample.
        entropy: The mean of `per_sample` over the unmasked samples.
        order: 1 − `entropy` / `chance`.
        chance: The mean of `entropy` under shuffled labels, which is the same for all layers.
        tied_share: The share of the samples for which a tie decided the neighbours.
    """

    per_sample: Float[Array, "layers k samples"]
    entropy: Float[Array, "layers k"]
    order: Float[Array, "layers k"]
    chance: Float[Array, " k"]
    tied_share: Float[Array, " layers"]


def _over_layers(
    f: Callable[[Array, Classes], Any], inputs: Inputs, labels: Labels, *, keep_offset: bool
) -> tuple[Any, Classes]:
    """Return the results of `f(layer, classes)` for all layers, stacked, and also the classes.

    A function that is not invariant to translation needs `keep_offset`.
    """
    rows = inputs.reduced(keep_offset=keep_offset)
    classes = Classes.of(labels, rows.row_mask(Devices()))
    return map_layers(lambda z: f(z, classes), rows), classes


@jax.jit
def fisher_ratios(inputs: Inputs, labels: Labels) -> Float[Array, " layers"]:
    """Return the Fisher ratio of each layer."""

    def body(inputs: Inputs, labels: Labels) -> Array:
        ratios, _ = _over_layers(fisher, inputs, labels, keep_offset=False)
        return ratios

    return unsharded(body, inputs, labels)


@jax.jit
def cosine_separations(inputs: Inputs, labels: Labels) -> Float[Array, " layers"]:
    """Return the cosine separation of each layer. The `inputs` must still have their offsets."""

    def of_layer(z: Array, classes: Classes) -> Array:
        return separation(Directions.of(z, classes.row_mask), classes)

    def body(inputs: Inputs, labels: Labels) -> Array:
        separations, _ = _over_layers(of_layer, inputs, labels, keep_offset=True)
        return separations

    return unsharded(body, inputs, labels)


def neighbourhoods(layers: Layers, inputs: Inputs, labels: Labels, sizes: tuple[int, ...]) -> Neighbourhoods:
    """Return the label entropies of each layer, and warn of many ties. The `inputs` must still have their offsets."""
    result = _neighbourhoods(inputs, labels, sizes)
    # The warning takes pairs of layers. Here each "pair" has a single layer.
    layer_indices = np.arange(len(layers.names))
    warn_if_tied([layers], TIED_NEIGHBOURS, "the label entropy", layer_indices[:, None], result.tied_share[:, None])
    return result


@partial(jax.jit, static_argnums=2)
def _neighbourhoods(inputs: Inputs, labels: Labels, sizes: tuple[int, ...]) -> Neighbourhoods:
    """Run the compiled part of `neighbourhoods`."""

    def of_layer(z: Array, classes: Classes) -> tuple[Array, Array]:
        return entropies(Directions.of(z, classes.row_mask), classes, sizes)

    def body(inputs: Inputs, labels: Labels) -> Neighbourhoods:
        (per_sample, tied_share), classes = _over_layers(of_layer, inputs, labels, keep_offset=True)
        entropy = jnp.nanmean(per_sample, axis=2)
        chance = chance_entropy(classes, sizes, inputs.dtype)
        order = jnp.where(chance[None] > 0, 1 - entropy / chance[None], jnp.nan)
        return Neighbourhoods(per_sample=per_sample, entropy=entropy, order=order, chance=chance, tied_share=tied_share)

    return unsharded(body, inputs, labels)
