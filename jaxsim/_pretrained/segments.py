"""Finds the runs of tokens on which several tokenisers agree."""

from collections.abc import Sequence
from functools import reduce
from typing import Any

import numpy as np
from jaxtyping import Int

from jaxsim._inputs.arrays import to_numpy
from jaxsim._types import ArrayInput

Spans = Int[np.ndarray, "positions 2"]
"""For each token of one text, its first character and the one after its last."""


def common_segments(*offset_mappings: ArrayInput | Sequence[Any]) -> tuple[Int[np.ndarray, "... positions"], ...]:
    """Number the shortest runs of tokens that end at the same character under all tokenisers, for `pool_segments`.

    Where the tokenisers agree, a segment is one token. Elsewhere it is usually a word. A token of white space alone,
    which another tokeniser may lack, joins the next segment. Special tokens and padding cover no characters, and get
    the id −1. So do the tokens of a part of the text that another tokeniser has cut off.

    Args:
        *offset_mappings: For each tokeniser, the "offset_mapping" that it gives for the same texts with
            `return_offsets_mapping=True`. That is a padded batch of shape (texts, positions, 2), or one text of shape
            (positions, 2).

    Returns:
        For each tokeniser, the segment of each of its tokens, as a NumPy array of shape (texts, positions) or
        (positions,). The segments of each text count from 0, and every tokeniser has tokens in all of them.

    Raises:
        ValueError: If there is no mapping; if a batch is not padded; if the batches hold different numbers of texts;
            or if the offsets within a text start again, as they do for a pair of texts or a list of words.

    >>> whole_words = [(0, 5), (5, 11)]  # "Hello", " world"
    >>> pieces = [(0, 0), (0, 3), (3, 5), (6, 11), (0, 0)]  # "[CLS]", "hel", "##lo", "world", "[SEP]"
    >>> [ids.tolist() for ids in common_segments(whole_words, pieces)]
    [[0, 1], [-1, 0, 0, 1, -1]]
    """
    if not offset_mappings:
        raise ValueError("common_segments needs the offset mapping of each tokeniser, but got none.")
    mappings = [_as_spans(mapping, number) for number, mapping in enumerate(offset_mappings)]
    if len({spans.shape[:-2] for spans in mappings}) > 1:
        shapes = " and ".join(str(spans.shape) for spans in mappings)
        raise ValueError(f"The offset mappings must be of the same texts, but have the shapes {shapes}.")

    ids = [np.empty(spans.shape[:-1], np.int32) for spans in mappings]
    for text in np.ndindex(mappings[0].shape[:-2]):
        for all_ids, text_ids in zip(ids, _segments_of_text([spans[text] for spans in mappings]), strict=True):
            all_ids[text] = text_ids
    return tuple(ids)


def _as_spans(mapping: Any, number: int) -> Int[np.ndarray, "... positions 2"]:
    """Check one tokeniser's offsets. `number` is its place among the arguments."""
    name = f"Offset mapping {number}"
    if isinstance(mapping, Sequence) and len({np.shape(entry) for entry in mapping}) > 1:
        raise ValueError(f"{name} holds texts of different lengths. Tokenise with padding=True, or pass one text.")
    spans = to_numpy(mapping)
    if spans.size == 0 and spans.shape[-1] != 2:  # The list of an empty text has no axis for the two offsets.
        spans = np.zeros((*spans.shape, 2), int)
    if spans.ndim not in (2, 3) or spans.shape[-1] != 2 or spans.dtype.kind not in "iu":
        raise ValueError(
            f"{name} must be integers of shape (texts, positions, 2) or (positions, 2), but has the shape "
            f"{spans.shape} and the dtype {spans.dtype}. Tokenise with return_offsets_mapping=True, and pass the "
            "result's 'offset_mapping'."
        )
    starts = spans[..., 0]
    ends = spans[..., 1]
    is_text = ends > starts
    goes_back = is_text & (ends < np.maximum.accumulate(np.where(is_text, ends, 0), axis=-1))
    if goes_back.any():
        raise ValueError(
            f"{name} starts again within a text, as for a pair of texts or with is_split_into_words. Join the parts "
            "into one string, and tokenise that."
        )
    return spans


def _segments_of_text(all_spans: list[Spans]) -> list[np.ndarray]:
    """Return each tokeniser's segment ids for one text."""
    covering = [spans[spans[:, 1] > spans[:, 0]] for spans in all_spans]
    if not all(map(len, covering)):
        return [np.full(len(spans), -1) for spans in all_spans]
    boundaries = reduce(np.intersect1d, map(_boundaries, covering))
    # A tokeniser that truncates on the left has no tokens for the start of the text. If it starts within a token of
    # another, by more than a space, the first segment is not whole either.
    first_character = max(spans[0, 0] for spans in covering)
    first_starts = [start for spans in covering for start in spans[spans[:, 1] > first_character][:1, 0]]
    if len(boundaries) and min(first_starts) < first_character - 1:
        first_character = boundaries[0]
        boundaries = boundaries[1:]

    all_ids = []
    for spans in all_spans:
        starts, ends = spans.T
        ids = np.searchsorted(boundaries, ends)
        is_in_a_segment = (ends > starts) & (ends > first_character) & (ids < len(boundaries))
        all_ids.append(np.where(is_in_a_segment, ids, -1))
    return all_ids


def _boundaries(spans: Spans) -> np.ndarray:
    """Return the places where a token ends, unless the next one covers the same character.

    That happens where a tokeniser of bytes splits a character. The last of the tokens with one end decides.
    """
    starts, ends = spans.T
    is_boundary = np.append(starts[1:] >= ends[:-1], True)
    return ends[is_boundary]
