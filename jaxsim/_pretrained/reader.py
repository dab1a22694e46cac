"""Runs one model over the inputs, and pools its positions into samples."""

from collections import Counter, OrderedDict, defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
import torch
from jaxtyping import Bool, Int

from jaxsim._capture.choice import LayerSelector
from jaxsim._capture.torch import torch as capture_torch
from jaxsim._inputs.census import FACTOR, MIN_WIDTH, Census, RowSizes
from jaxsim._pretrained.batches import Counts, Dataset, Positions
from jaxsim._segments import pool_segments

_SURVEYED_INPUTS = 32


class Rows(NamedTuple):
    """The samples of a batch. All models give the same ones, but each may rule some out."""

    layers: OrderedDict[str, np.ndarray]
    inputs: Int[np.ndarray, " rows"]
    """The number of the text or image that each comes from."""
    is_kept: Bool[np.ndarray, " rows"]


class Reader:
    """One loaded model. It first surveys some inputs, so that the rule for outliers does not depend on the batch.

    Attributes:
        expected_bytes: The size of the samples of all inputs, as the survey estimates it.
        counts: What has been left out so far.
    """

    def __init__(
        self, module: Any, dataset: Dataset, model: int, layers: LayerSelector, batch_size: int, drop_outliers: bool
    ) -> None:
        self._module = module
        self._dataset = dataset
        self._model = model
        self._layers = layers
        self.counts: Counts = Counter()

        surveyed = dataset.spread(_SURVEYED_INPUTS)
        sizes: dict[str, list[_Sizes]] = defaultdict(list)
        entries = 0
        for start in range(0, len(surveyed), batch_size):
            for name, layer in self._positions(surveyed[start : start + batch_size])[0].items():
                width = layer.values.shape[2]
                entries += width * np.sum(layer.samples.max(axis=1) + 1)
                if drop_outliers and layer.are_tokens and width >= MIN_WIDTH:
                    sizes[name].append(_sizes_of(layer))
        self.expected_bytes = int(4 * entries * len(dataset) / len(surveyed))
        self._limits = _limits_of(sizes) if sizes else {}

    def rows(self, numbers: Sequence[int]) -> Rows:
        """Run the model on the inputs with these numbers."""
        positions, counts = self._positions(numbers)
        # A position that is huge in one layer is left out of all layers with those positions.
        is_huge = {}
        for name, layer in positions.items():
            mask = is_huge.setdefault(layer.samples.shape, np.zeros_like(layer.is_special))
            if name in self._limits:
                mask |= (_norms(layer.values) > self._limits[name]) & _is_counted(layer)
        first = next(iter(positions.values()))
        self.counts.update(counts)
        self.counts["special tokens"] += int(first.is_special.sum())
        self.counts["outliers"] += sum(int(mask.sum()) for mask in is_huge.values())

        samples_per_input = first.samples.max(axis=1) + 1
        slots = max(int(samples_per_input.max()), 1)
        exists = np.arange(slots) < samples_per_input[:, None]
        is_kept = exists.copy()
        pooled = OrderedDict()
        for name, layer in positions.items():
            is_left_out = is_huge[layer.samples.shape] | layer.is_special
            means, has_positions = pool_segments(
                layer.values, np.where(is_left_out, -1, layer.samples), num_segments=slots
            )
            pooled[name] = means.cpu().numpy()[exists]
            is_kept &= has_positions.cpu().numpy()
            if not self._dataset.takes_means:
                # The rest of such a segment would cover other characters than the other models' tokens do.
                inputs, places = np.nonzero(is_left_out & (layer.samples >= 0))
                is_kept[inputs, layer.samples[inputs, places]] = False
        return Rows(pooled, np.repeat(numbers, samples_per_input), is_kept[exists])

    def _positions(self, numbers: Sequence[int]) -> tuple[dict[str, Positions], Counts]:
        batch = self._dataset.batch(numbers, self._model)
        arguments = {}
        for name, array in batch.arguments.items():
            x = torch.as_tensor(array, device=self._module.device)
            arguments[name] = x.to(self._module.dtype) if x.is_floating_point() else x
        layers = capture_torch(self._module, layers=self._layers, output_part=0, **arguments)
        return {name: batch.positions_of(name, x) for name, x in layers.items()}, batch.counts


class _Sizes(NamedTuple):
    """What the rule for outliers needs of each position that counts."""

    norms: np.ndarray
    active: np.ndarray
    is_first: np.ndarray
    width: int


def _is_counted(layer: Positions) -> np.ndarray:
    return (layer.samples >= 0) & ~layer.is_special


def _norms(x: Any) -> np.ndarray:
    return torch.linalg.vector_norm(x.float(), dim=-1).cpu().numpy()


def _sizes_of(layer: Positions) -> _Sizes:
    is_counted = _is_counted(layer)
    active = (layer.values > 0).sum(dim=-1).float().cpu().numpy()
    _, places = np.nonzero(is_counted)
    return _Sizes(_norms(layer.values)[is_counted], active[is_counted], places == 0, layer.values.shape[2])


def _limits_of(sizes: dict[str, list[_Sizes]]) -> dict[str, float]:
    """Return for each layer the norm above which a position is an outlier, by the rule of `jaxsim.outliers`.

    First positions do not set the usual size, unless there are no others. In a decoder they are the huge ones, and in
    a list of words they are the majority.
    """
    row_sizes = []
    counted = []
    widths = []
    for batches in sizes.values():
        norms: Any = np.concatenate([batch.norms for batch in batches])
        active: Any = np.concatenate([batch.active for batch in batches])
        is_first = np.concatenate([batch.is_first for batch in batches])
        row_sizes.append(RowSizes(norms, active))
        counted.append(~is_first | is_first.all())
        widths.append(batches[0].width)

    @jax.jit
    def limits(row_sizes: list[RowSizes], counted: list[jax.Array]) -> jax.Array:
        return Census.of(row_sizes, counted, widths).limits(FACTOR)

    return dict(zip(sizes, limits(row_sizes, counted).tolist(), strict=True))
