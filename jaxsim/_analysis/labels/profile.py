"""How class structure forms through the layers of a network."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxsim._analysis.dimensions import participation_ratios
from jaxsim._analysis.labels.per_layer import cosine_separations, fisher_ratios, neighbourhoods
from jaxsim._engine import CallOptions, scores
from jaxsim._extras import requires_extra
from jaxsim._inputs.checks import checked_inputs, narrowed
from jaxsim._inputs.huge_rows import warn_if_outliers_dominate
from jaxsim._inputs.labels import as_sizes, with_labels
from jaxsim._inputs.layers import layer_sets, warn_if_guessed
from jaxsim._inputs.rows import Inputs, Reduce
from jaxsim._measures.base import BaseMeasure
from jaxsim._measures.bures import NBS
from jaxsim._measures.cka import CKA
from jaxsim._results import is_plain, number, pytree, table
from jaxsim._types import ArrayInput, LayerSet

if TYPE_CHECKING:
    import pandas as pd


@pytree("names", "k")
@dataclass(frozen=True, repr=False, eq=False)
class Profile:
    """The class measures of each layer, as `profile` returns them.

    Attributes:
        names: The names of the layers, in order.
        k: The sizes of the neighbourhoods.
        adjacent_cka: The CKA of each layer and the next. Entry i joins layers i and i + 1.
        adjacent_nbs: The NBS of each layer and the next.
        fisher_ratio: Each layer's squared distance between class means, over the variance within classes.
        cosine_separation: Each layer's mean cosine distance between classes, over that within classes.
        participation_ratio: The number of directions that hold each layer's variance.
        label_entropy: The mean entropy, in bits, of the labels of a sample's neighbours, for each layer and each k.
        label_order: 1 − `label_entropy` / `label_entropy_chance`, for each layer and each k.
        label_entropy_chance: The mean of `label_entropy` under shuffled labels, for each k.
    """

    names: tuple[str, ...]
    k: tuple[int, ...]
    adjacent_cka: Float[Array, " layers-1"]
    adjacent_nbs: Float[Array, " layers-1"]
    fisher_ratio: Float[Array, " layers"]
    cosine_separation: Float[Array, " layers"]
    participation_ratio: Float[Array, " layers"]
    label_entropy: Float[Array, "layers k"]
    label_order: Float[Array, "layers k"]
    label_entropy_chance: Float[Array, " k"]

    def _columns(self) -> dict[str, np.ndarray]:
        """Return the measures as named columns with an entry for each layer. The first has no adjacent scores."""
        columns = {
            "adjacent_cka": np.concatenate([[np.nan], self.adjacent_cka]),
            "adjacent_nbs": np.concatenate([[np.nan], self.adjacent_nbs]),
            "fisher_ratio": np.asarray(self.fisher_ratio),
            "cosine_separation": np.asarray(self.cosine_separation),
            "participation_ratio": np.asarray(self.participation_ratio),
        }
        for i, k in enumerate(self.k):
            columns[f"label_entropy({k})"] = np.asarray(self.label_entropy)[:, i]
        for i, k in enumerate(self.k):
            columns[f"label_order({k})"] = np.asarray(self.label_order)[:, i]
        return columns

    @requires_extra("pandas")
    def to_pandas(self) -> "pd.DataFrame":
        """Convert the profile to a pandas table.

        Returns:
            A DataFrame with a row for each layer, and a column for each measure and k. An adjacent measure stands in
            the later layer's row, so the first row has NaN there.

        Raises:
            ImportError: If pandas is not installed.
        """
        import pandas as pd

        return pd.DataFrame(self._columns(), pd.Index(self.names))

    def __repr__(self) -> str:
        if not is_plain(self.fisher_ratio, 1):
            return f"Profile(names={self.names}, k={self.k})"
        columns = self._columns()
        middle_k = self.k[len(self.k) // 2]
        by_heading = {
            "CKA": columns["adjacent_cka"],
            "NBS": columns["adjacent_nbs"],
            "Fisher": columns["fisher_ratio"],
            "cosine": columns["cosine_separation"],
            "PR": columns["participation_ratio"],
            f"LLE({middle_k})": columns[f"label_entropy({middle_k})"],
        }
        for k in self.k:
            by_heading[f"Order({k})"] = columns[f"label_order({k})"]
        cells = [[number(column[i]) for column in by_heading.values()] for i in range(len(self.names))]
        cells[0][:2] = ["-", "-"]  # The first layer has no layer before it, and so no CKA or NBS.
        return table(self.names, list(by_heading), cells, "layer")


def profile(
    layers: LayerSet,
    labels: ArrayInput,
    *,
    k: int | tuple[int, ...] = (4, 8, 16, 32, 64),
    num_classes: int | None = None,
    mask: ArrayInput | None = None,
    reduce: Reduce = "flatten",
    feature_axis: int = -1,
    layer_axis: int | None = None,
) -> Profile:
    """Compute every class measure of every layer, and the CKA and NBS of each layer and the next.

    The cost is mostly that of one neighbour search a layer.

    Args:
        layers: A list, tuple or mapping of layers, or one array that stacks them.
        labels: The class of each sample, as integers, booleans or strings. With `reduce="tokens"` there is one label a
            position, or one a sequence.
        k: The number of neighbours for the label entropy and the label order, or a tuple of such numbers.
        num_classes: The number of classes. It is needed only for traced integer labels, which must then run from 0 to
            `num_classes` − 1.
        mask: The samples or positions that count.
        reduce: What becomes of the position axes: "flatten", "mean", "first", "last" or "tokens".
        feature_axis: The axis of the features.
        layer_axis: The axis of the layers, for a set that is one array.

    Returns:
        The measures of each layer. An undefined layer is NaN in its own entries only.

    Raises:
        TypeError: If `layers` is one array without `layer_axis`, or the labels are not integers, booleans or strings.
        ValueError: If the layers, the labels or the mask do not agree in their samples, a label is missing, there is
            only one class or more than `num_classes`, traced labels lack `num_classes`, or an option is invalid.

    Warns:
        JaxsimWarning: If the order of the layers is a guess, as for a dict with sorted keys.
        JaxsimWarning: If ties decide the neighbours of many samples. Under `jit` that goes unnoticed.
        JaxsimWarning: If a few huge rows hold most of a layer's variance. `jaxsim.outliers` finds them.

    >>> x = np.random.default_rng(0).normal(size=(200, 8))
    >>> result = profile({"input": x, "hidden": np.tanh(5 * x[:, :2])}, x[:, 0] > 0, k=(4, 16))
    >>> result.label_order.shape, bool(result.fisher_ratio[1] > result.fisher_ratio[0])
    ((2, 2), True)
    """
    sets = layer_sets(layer_axis, layers=layers)
    layer_set = sets[0]
    # The measures of cosines need the raw layers. The others ignore translation, and take them without their offsets.
    inputs = checked_inputs(sets, mask, reduce, feature_axis)
    inputs, checked_labels = with_labels(inputs, labels, num_classes, layer_set)
    warn_if_outliers_dominate(sets, inputs)
    raw = narrowed(inputs, remove_offsets=False)
    sizes = as_sizes(k)
    warn_if_guessed(layer_set.names)
    shifted = narrowed(inputs, remove_offsets=True)

    adjacent_cka = _adjacent_scores(shifted, CKA(), len(layer_set.names))
    adjacent_nbs = _adjacent_scores(shifted, NBS(), len(layer_set.names))
    neighbours = neighbourhoods(layer_set, raw, checked_labels, sizes)
    return Profile(
        names=layer_set.names,
        k=sizes,
        adjacent_cka=adjacent_cka,
        adjacent_nbs=adjacent_nbs,
        fisher_ratio=fisher_ratios(shifted, checked_labels),
        cosine_separation=cosine_separations(raw, checked_labels),
        participation_ratio=participation_ratios(shifted),
        label_entropy=neighbours.entropy,
        label_order=neighbours.order,
        label_entropy_chance=neighbours.chance,
    )


def _adjacent_scores(inputs: Inputs, measure: BaseMeasure, layer_count: int) -> Float[Array, " pairs"]:
    """Score each layer against the next. A single layer gives an empty array."""
    pairs = tuple((i, i + 1) for i in range(layer_count - 1))
    if not pairs:
        return jnp.zeros(0)
    return scores(inputs, measure, CallOptions(pairs=pairs))
