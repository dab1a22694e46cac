"""Texts, and the tokens of each model that make up their samples."""

import os
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from jaxsim._io.lines import read_lines
from jaxsim._pretrained.batches import Batch, Positions, evenly_spaced
from jaxsim._pretrained.segments import common_segments

if TYPE_CHECKING:
    from jaxsim._pretrained.models import Model

_LONGEST = 2048  # tokens. Models that take more would need gigabytes for one batch of such texts.


def as_texts(texts: Iterable[str] | str | os.PathLike[str]) -> list[str]:
    """Return the user's texts as a list. Those of a file are its lines that are not empty."""
    if isinstance(texts, str | os.PathLike):
        if not os.path.isfile(texts):
            raise FileNotFoundError(f"{os.fspath(texts)[:200]}: no such file of texts.")
        lines = [line for line in read_lines(Path(texts), "text") if line]
        if not lines:
            raise ValueError(f"{texts} holds no texts.")
        return lines
    if isinstance(texts, Mapping) or getattr(texts, "ndim", 1) != 1:
        raise TypeError(f"texts must be a list of strings, but is a {type(texts).__name__}. Pass its column of texts.")
    texts = list(texts)
    if not texts:
        raise ValueError("texts is empty.")
    for number, text in enumerate(texts):
        if not isinstance(text, str):
            raise TypeError(f"Text {number} must be a string, but is a {type(text).__name__}.")
    return texts


class _Tokens(NamedTuple):
    """One text under one tokeniser."""

    ids: np.ndarray
    is_added: np.ndarray
    """Where the tokeniser has put a special token that stands for nothing in the text."""
    offsets: list[tuple[int, int]] | None
    is_cut: bool


@dataclass(frozen=True)
class Texts:
    texts: list[str]
    models: Sequence["Model"]
    takes_means: bool

    noun = "text"

    def __len__(self) -> int:
        return len(self.texts)

    def spread(self, count: int) -> Sequence[int]:
        by_length = sorted(range(len(self)), key=lambda number: len(self.texts[number]))
        return evenly_spaced(by_length, count)

    def batch(self, numbers: Sequence[int], model: int) -> Batch:
        """Pad on the right whatever the tokeniser would do, so that no token's position depends on its batch."""
        own_model = self.models[model]
        tokens_by_text = [[_tokenised(self.texts[number], other) for other in self.models] for number in numbers]
        own = [tokens[model] for tokens in tokens_by_text]
        ids = _padded([tokens.ids for tokens in own], own_model.preprocessor.pad_token_id or 0)
        _check_vocabulary(ids, own_model)
        attention_mask = _padded([np.ones_like(tokens.ids) for tokens in own], 0)
        samples = _padded([self._samples_of(tokens, model) for tokens in tokens_by_text], -1)
        is_added = _padded([tokens.is_added for tokens in own], 0) > 0
        is_special = is_added | (np.isin(ids, _special_ids(own_model.preprocessor)) & (attention_mask > 0))

        def positions_of(name: str, x: Any) -> Positions:
            if x.ndim == 2 and len(x) == len(ids) and self.takes_means:  # The model has pooled this layer itself.
                has_tokens = samples.max(axis=1, keepdims=True)
                return Positions(x[:, None], has_tokens, np.zeros(has_tokens.shape, bool))
            if x.ndim != 3 or x.shape[:2] != ids.shape:
                raise ValueError(
                    f"layer {name!r} has shape {tuple(x.shape)}, so not one vector for each of the {ids.shape} tokens. "
                    "Choose other layers."
                )
            return Positions(x, samples, is_special)

        counts = {
            "padding": int(np.sum(attention_mask == 0)),
            "ends of long texts": sum(tokens.is_cut for tokens in own),
        }
        return Batch({"input_ids": ids, "attention_mask": attention_mask}, positions_of, Counter(counts))

    def _samples_of(self, all_tokens: list[_Tokens], model: int) -> np.ndarray:
        """Return the sample of each of this model's tokens, given the tokens of one text under all models."""
        own = all_tokens[model]
        agree = all(np.array_equal(tokens.ids[~tokens.is_added], own.ids[~own.is_added]) for tokens in all_tokens)
        offsets = [tokens.offsets for tokens in all_tokens if tokens.offsets is not None]
        if not agree and len(offsets) == len(all_tokens):
            samples = common_segments(*offsets)[model]
        elif agree or self.takes_means:
            samples = np.where(own.is_added, -1, np.cumsum(~own.is_added) - 1)
        else:
            raise ValueError(
                "the tokenisers differ, and one cannot say which characters its tokens cover. Compare whole texts, "
                "with unit='text' (--unit text)."
            )
        return np.minimum(samples, 0) if self.takes_means else samples


def _tokenised(text: str, model: "Model") -> _Tokens:
    tokeniser = model.preprocessor
    options = dict(return_special_tokens_mask=True, return_offsets_mapping=tokeniser.is_fast, verbose=False)
    tokens = tokeniser(text, **options)
    is_cut = len(tokens["input_ids"]) > _longest(model)
    if is_cut:
        tokens = tokeniser(text, truncation=True, max_length=_longest(model), **options)
    ids = np.array(tokens["input_ids"], np.int64)
    return _Tokens(ids, np.array(tokens["special_tokens_mask"], bool), tokens.get("offset_mapping"), is_cut)


def _longest(model: "Model") -> int:
    """Return the most tokens that the model is given of one text."""
    config = model.config.get_text_config()
    positions = getattr(config, "max_position_embeddings", None) or 0
    if positions <= 0:  # The model's positions are relative.
        positions = _LONGEST
    # RoBERTa and its kin count their positions from the id after that of their padding token, which is 1.
    is_like_roberta = hasattr(config, "type_vocab_size") or config.model_type == "mpnet"
    if is_like_roberta and config.pad_token_id == 1:
        positions -= 2
    return min(model.preprocessor.model_max_length, positions, _LONGEST)


def _special_ids(tokeniser: Any) -> list[int]:
    """Return the special tokens that a text may spell out. The token for unknown words stands for ordinary text."""
    is_only_unknown = tokeniser.unk_token_id != tokeniser.eos_token_id
    return [token for token in tokeniser.all_special_ids if not (is_only_unknown and token == tokeniser.unk_token_id)]


def _check_vocabulary(ids: np.ndarray, model: "Model") -> None:
    size = getattr(model.config.get_text_config(), "vocab_size", np.inf)
    if ids.max() >= size:
        raise ValueError(f"its tokeniser gives the id {ids.max():,}, but the model knows only {size:,} tokens.")


def _padded(rows: Sequence[np.ndarray], fill: int) -> np.ndarray:
    padded = np.full((len(rows), max(1, *map(len, rows))), fill, np.int64)
    for target, row in zip(padded, rows, strict=True):
        target[: len(row)] = row
    return padded
