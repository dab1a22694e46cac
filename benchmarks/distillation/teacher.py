"""The text, and what DistilGPT-2 makes of it. The teacher runs once, before any student."""

from typing import NamedTuple

import numpy as np

LENGTH = 64
VOCABULARY = 2048
TEACHER_WIDTH = 768

_NAME = "distilbert/distilgpt2"
_BLOCKS = (1, 4)  # These teach the student's first block and its second.
_BATCH_SIZE = 16


class Lessons(NamedTuple):
    """The sequences for training, then those for validation, and then those for the test."""

    tokens: np.ndarray
    """Of shape (sequences, LENGTH + 1). The commonest tokens keep an id of their own, and the rest share the last."""
    log_probabilities: np.ndarray
    """The teacher's prediction of each next token, over those ids."""
    layers: np.ndarray
    """Of shape (2, sequences, LENGTH, TEACHER_WIDTH): the teacher's two blocks, centred and on their principal axes."""
    spreads: np.ndarray
    """The standard deviation along each of those axes, from the largest down."""


def lessons(steps, held_out, folder):
    """Return the lessons for so many steps, and so many sequences in each held-out part. `folder` keeps them."""
    path = folder / f"teacher-{steps}-{held_out}.npz"
    if not path.exists():
        draft = path.with_suffix(".draft.npz")
        np.savez(draft, **_run_the_teacher(steps, held_out)._asdict())
        draft.replace(path)
    with np.load(path) as stored:
        return Lessons(**stored)


def _run_the_teacher(steps, held_out):
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    from notebooks.models import paragraphs

    text = AutoTokenizer.from_pretrained(_NAME)("\n".join(paragraphs()), verbose=False)["input_ids"]
    whole_sequences = len(text) // (LENGTH + 1)
    count = steps + 2 * held_out
    if count > whole_sequences:
        raise ValueError(f"This Python's documentation has {whole_sequences} sequences, but {count} are needed.")
    sequences = np.reshape(text[: whole_sequences * (LENGTH + 1)], (-1, LENGTH + 1))
    sequences = np.random.default_rng(0).permutation(sequences)[:count]

    model = AutoModelForCausalLM.from_pretrained(_NAME)
    occurrences = np.bincount(sequences[:steps].ravel(), minlength=model.config.vocab_size)
    commonest = np.argsort(-occurrences, kind="stable")
    new_ids = np.minimum(np.argsort(commonest), VOCABULARY - 1)

    log_probabilities = np.empty((count, LENGTH, VOCABULARY), np.float16)
    layers = np.empty((len(_BLOCKS), count, LENGTH, TEACHER_WIDTH), np.float32)
    for start in range(0, count, _BATCH_SIZE):
        batch = np.s_[start : start + _BATCH_SIZE]
        with torch.no_grad():
            output = model(torch.tensor(sequences[batch, :-1]), output_hidden_states=True)
        known = output.logits.softmax(-1)[..., commonest[: VOCABULARY - 1]]
        others = 1 - known.sum(-1, keepdim=True)
        log_probabilities[batch] = torch.cat([known, others], -1).clamp(min=1e-12).log()
        layers[:, batch] = torch.stack([output.hidden_states[block + 1] for block in _BLOCKS])

    spreads = np.stack([_turn_to_principal_axes(layer, steps) for layer in layers])
    return Lessons(new_ids[sequences], log_probabilities, layers, spreads)


def _turn_to_principal_axes(layer, steps):
    """Centre and rotate `layer` in place, and return its spreads. The huge first tokens do not choose the axes."""
    layer -= layer[:steps, 1:].mean(axis=(0, 1), dtype=np.float64)
    rows = layer[:steps, 1:].reshape(-1, layer.shape[-1]).astype(np.float64)
    variances, axes = np.linalg.eigh(rows.T @ rows / len(rows))
    rotation = axes[:, ::-1].astype(np.float32)
    layer[:] = (layer.reshape(-1, layer.shape[-1]) @ rotation).reshape(layer.shape)
    return np.sqrt(np.abs(variances[::-1])).astype(np.float32)
