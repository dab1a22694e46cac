"""Synthetic activations that are as hard for float32 as a language model's."""

import numpy as np


def synthetic(samples, widths, seed=0):
    """Layers with a power-law spectrum, an offset, and entries near 3,000 in every 128th row.

    Gaussian data hides the rounding errors that such layers cause. The same `samples` share their factors
    across seeds, so two calls give related networks.
    """
    rank = min(samples, max(widths), 768)
    shared = np.random.default_rng(samples).standard_normal((samples, rank), np.float32)
    rng, layers = np.random.default_rng([seed, 1]), []
    spectrum = (np.arange(1, rank + 1) ** -0.7).astype(np.float32)
    for depth, width in enumerate(widths):
        shared = 0.9 * shared + 0.45 * rng.standard_normal(shared.shape, np.float32)
        mixing = rng.standard_normal((rank, width), np.float32)
        x = (shared * spectrum) @ mixing + 3 * rng.standard_normal(width, np.float32)
        if 0 < depth < len(widths) - 1 or len(widths) < 3:
            x[::128, :3] += np.float32([3000, 800, 60])[:width]
        layers.append(x)
    return layers


def hidden_states(model, sequences=40, length=128):
    """A pretrained model's hidden states as (tokens x features), on the English of Python's own manual."""
    from pydoc_data.topics import topics

    import torch
    from transformers import AutoModel, AutoTokenizer

    words = " ".join(topics.values()).split()
    stride = min(2 * length, (len(words) - 2 * length) // sequences)
    texts = [" ".join(words[i * stride :][: 2 * length]) for i in range(sequences)]
    tokens = AutoTokenizer.from_pretrained(model)(texts, truncation=True, max_length=length, return_tensors="pt")
    with torch.no_grad():
        states = AutoModel.from_pretrained(model).eval()(**tokens, output_hidden_states=True).hidden_states
    return [x.flatten(0, 1).numpy() for x in states]


if __name__ == "__main__":
    import argparse

    parser = argparse.ArgumentParser(description="Save a language model's hidden states for the benchmark.")
    parser.add_argument("model", help="such as openai-community/gpt2")
    parser.add_argument("file", help="a .npz file to write")
    parser.add_argument("--sequences", type=int, default=40, help="of 128 tokens each (default: 40)")
    arguments = parser.parse_args()
    layers = hidden_states(arguments.model, arguments.sequences)
    np.savez(arguments.file, **{f"h{i}": x for i, x in enumerate(layers)})
