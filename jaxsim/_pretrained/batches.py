"""What texts and images have in common: a batch for one model, and the counts of what is left out."""

from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np
from jaxtyping import Bool, Int

Counts = Counter[str]
"""How many positions or inputs there are of each kind, under the words that the report uses for it."""


class Positions(NamedTuple):
    """One layer of a batch, with the sample that each of its positions belongs to."""

    values: Any
    """A tensor of shape (batch, positions, features)."""
    samples: Int[np.ndarray, "batch positions"]
    """The samples of each input count from 0. A position that belongs to none has −1."""
    is_special: Bool[np.ndarray, "batch positions"]
    """Where a special token stands, such as [SEP] or the class token of an image."""
    are_tokens: bool = True
    """Only tokens can be outliers. A strong pixel of a convolution's map is a feature that was found there."""


class Batch(NamedTuple):
    arguments: dict[str, Any]
    """The model's keyword arguments, as arrays on the host."""
    positions_of: Callable[[str, Any], Positions]
    """Arranges a layer, given its name and its tensor."""
    counts: Counts


class Dataset(Protocol):
    """The texts or images of a call, with the preprocessing of each of its models."""

    noun: str
    """Either "text" or "image"."""

    @property
    def takes_means(self) -> bool:
        """Whether each input is one sample."""
        ...

    def __len__(self) -> int: ...

    def spread(self, count: int) -> Sequence[int]:
        """Return the numbers of at most so many inputs that stand for all."""
        ...

    def batch(self, numbers: Sequence[int], model: int) -> Batch:
        """Prepare the inputs with these numbers for the model at this place."""
        ...


def evenly_spaced(numbers: Sequence[int], count: int) -> list[int]:
    """Return at most so many of the numbers, the first and the last among them."""
    places = np.linspace(0, len(numbers) - 1, count).round().astype(int)
    return [numbers[place] for place in np.unique(places)]
