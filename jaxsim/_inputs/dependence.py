"""Warns where a result takes the rows to be independent, but they are repeats, or neighbours resemble each other."""

import jax
import numpy as np

from jaxsim._inputs.arrays import is_on_the_host, is_traced, to_numpy
from jaxsim._inputs.layers import Layers
from jaxsim._inputs.rows import Inputs, as_stack
from jaxsim._warn import warn

# So many pairs of neighbouring rows are read, and at most so many features of each.
_PAIRS = 256
_FEATURES = 1024
# Neighbours must be more alike than distant rows by this cosine, and by this many standard errors.
_MIN_EXCESS = 0.02
_MIN_STANDARD_ERRORS = 5
_MIN_ROWS = 32
# Copies are found by this many features. They lie within this share of the usual distance between rows, which leaves
# room for the rounding in another batch.
_FEATURES_OF_A_COPY = 32
_COPY_DISTANCE = 1e-5
# A layer holds repeats if this share of its rows are copies. A layer of labels has copies too, but it has fewer
# distinct rows, distinct values or features than these.
_MIN_COPIES = 0.2
_MIN_DISTINCT_ROWS = 16
_MIN_DISTINCT_VALUES = 32
_MIN_WIDTH = 4


def warn_if_rows_are_dependent(sets: list[Layers], inputs: Inputs) -> None:
    """Look at the middle and the last layer of each set. Independent rows on one side are enough to stay silent."""
    mask = _readable_mask(inputs)
    if mask is None or warn_if_rows_are_repeated(sets, inputs):
        return
    counted = np.flatnonzero(mask.any(axis=1))
    firsts = _pairs_to_read(len(counted) - 1)
    dependent = _layers_alike(sets, counted[np.concatenate([firsts, firsts + 1])], mask, inputs)
    if not dependent:
        return
    warn(
        f"In {' and '.join(dependent)}, neighbouring rows resemble each other, as the tokens of a sequence or the "
        "repeats of a stimulus do. The rows are taken to be independent, so unrelated data can look alike. Pass "
        "groups=, which capture.collect gives under with_groups=True. If the rows are independent and only sorted, "
        "pass groups=np.arange(n)."
    )


def warn_if_rows_are_repeated(sets: list[Layers], inputs: Inputs) -> bool:
    """Warn, and return True, if many rows of a set's last layer are copies, which resemble each other in every set."""
    mask = _readable_mask(inputs)
    if mask is None:
        return False
    counted = np.flatnonzero(mask.any(axis=1))
    for layers in sets:
        last = len(layers.names) - 1
        originals, copies = _copies_among(_read(layers, last, counted, mask, inputs, _FEATURES_OF_A_COPY))
        if len(copies) < _MIN_COPIES * len(counted):
            continue
        chosen = _pairs_to_read(len(copies))
        paired_rows = counted[np.concatenate([originals[chosen], copies[chosen]])]
        others = [other for other in sets if other is not layers]
        if others and not _layers_alike(others, paired_rows, mask, inputs):
            continue
        warn(
            f"In {layers.describe(last)}, {len(copies):,} of {len(counted):,} rows are copies of others, as the "
            "repeats of a stimulus are. The rows are taken to be independent, so unrelated data can score high. "
            "Pass each row's stimulus as groups=. If the copies are independent samples, pass groups=np.arange(n)."
        )
        return True
    return False


def _pairs_to_read(count: int) -> np.ndarray:
    """Return the places of some evenly spaced pairs among so many."""
    return np.unique(np.linspace(0, count - 1, _PAIRS).astype(int))


def _readable_mask(inputs: Inputs) -> np.ndarray | None:
    """Return the mask with a row for each sample, or None where there is nothing to check.

    Under `jit` nothing can be read, and under "tokens" the sequences are groups already.
    """
    if inputs.layout.reduce == "tokens" or is_traced(inputs):
        return None
    mask = np.ones(inputs.samples, bool) if inputs.mask is None else to_numpy(inputs.mask)
    mask = mask.reshape(inputs.samples, -1)
    return mask if mask.any(axis=1).sum() >= _MIN_ROWS else None


def _copies_among(rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return pairs of equal rows, with each row that repeats another once in second place. Labels give none."""
    with np.errstate(all="ignore"):  # NaN fails the comparison.
        order = np.argsort(rows @ np.cos(np.arange(rows.shape[1])))
        usual_distance = np.median(np.abs(rows - np.roll(rows, len(rows) // 2 + 1, axis=0)).sum(axis=1))
        is_copy = np.abs(np.diff(rows[order], axis=0)).sum(axis=1) <= _COPY_DISTANCE * usual_distance
    is_like_labels = (
        rows.shape[1] < _MIN_WIDTH
        or len(rows) - is_copy.sum() < _MIN_DISTINCT_ROWS
        or len(np.unique(rows[:: max(len(rows) // _PAIRS, 1)])) < _MIN_DISTINCT_VALUES
    )
    if is_like_labels:
        return order[:0], order[:0]
    return order[:-1][is_copy], order[1:][is_copy]


def _layers_alike(sets: list[Layers], rows: np.ndarray, mask: np.ndarray, inputs: Inputs) -> list[str]:
    """Name a layer of each set in which these pairs of rows resemble each other; or none, if some set has none."""
    names = []
    for layers in sets:
        candidates = (len(layers.names) // 2, len(layers.names) - 1)
        found = [i for i in dict.fromkeys(candidates) if _pairs_are_alike(_read(layers, i, rows, mask, inputs))]
        if not found:
            return []
        names.append(layers.describe(found[0]))
    return names


def _read(
    layers: Layers, index: int, rows: np.ndarray, mask: np.ndarray, inputs: Inputs, features: int = _FEATURES
) -> np.ndarray:
    """Return some features of these rows of one layer. Of positions that are pooled, the last counted one is read."""
    x = layers.arrays[index if layers.axis is None else 0]
    # A mesh can refuse to gather rows, and on a CPU, NumPy reads them without a copy or a compilation.
    if isinstance(x, jax.Array) and (len(x.sharding.device_set) > 1 or is_on_the_host(x)):
        x = to_numpy(x)
    stack = inputs.layout.arrange(as_stack(x, layers.axis))
    last_positions = np.full(len(rows), stack.shape[2] - 1)
    if mask.shape[1] == stack.shape[2]:
        last_positions -= mask[rows, ::-1].argmax(axis=1)
    step = max(stack.shape[3] // features, 1)
    return to_numpy(stack[0 if layers.axis is None else index, rows, last_positions, ::step]).astype(float)


def _pairs_are_alike(rows: np.ndarray) -> bool:
    """The first half of `rows` holds one row of each pair, and the second half the other."""
    with np.errstate(all="ignore"):  # NaN fails the comparison at the end.
        # Signs about the median keep a few huge rows or features from deciding.
        signs = np.sign(rows - np.median(rows, axis=0))
        signs /= np.maximum(np.linalg.norm(signs, axis=1, keepdims=True), 1)
        first, second = np.split(signs, 2)
        distant = np.roll(second, len(second) // 2, axis=0)
        excess = np.sum(first * (second - distant), axis=1)
        standard_error = excess.std() / len(excess) ** 0.5
        return bool(excess.mean() > max(_MIN_EXCESS, _MIN_STANDARD_ERRORS * standard_error))
