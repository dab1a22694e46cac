"""What the losses reach with few tokens a step, and whether a long run keeps its scale. It needs the extra `models`.

A GELU network on BERT's layer 4 learns 256 units of its layer 6 by Adam, from runs of consecutive tokens.
"""

import argparse
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from benchmarks import reference
from benchmarks.activations import hidden_states
from jaxsim import objectives


class Data(NamedTuple):
    inputs: np.ndarray
    targets: np.ndarray
    held_out_inputs: np.ndarray
    held_out_targets: np.ndarray


class Outcome(NamedTuple):
    score: float
    """On the held-out rows, in float64."""
    growth: np.ndarray
    """The student's spread on those rows over its first, after each tenth of the run."""
    losses: np.ndarray


def network(weights, x):
    for matrix in weights[:-1]:
        x = jax.nn.gelu(x @ matrix.astype(x.dtype))
    return x @ weights[-1].astype(x.dtype)


def trained(data, measure, tokens, steps, *, running, hidden=(256, 256, 128), dtype=np.float32, seed=0, **options):
    """`options` are those of `running_init`. The weights stay in float32, and the network runs in `dtype`."""
    rng = np.random.default_rng(seed)
    sizes = data.inputs.shape[1], *hidden
    weights = [np.float32(rng.normal(size=shape) / shape[0] ** 0.5) for shape in zip(sizes, sizes[1:], strict=False)]
    inputs, targets, held_out = (jnp.asarray(x, dtype) for x in data[:3])
    optimiser = optax.adam(1e-3)
    state = objectives.running_init([network(weights, inputs[:1])], [targets[:1]], measure=measure, **options)

    def loss(weights, state, x, y):
        if running:
            return objectives.running_loss(state, [network(weights, x)], [y])
        return objectives.alignment_loss([network(weights, x)], [y], measure=measure), state

    def step(layers, carry, start):
        weights, moments, state = carry
        batch = (jax.lax.dynamic_slice_in_dim(x, start, tokens) for x in layers)
        (value, state), gradient = jax.value_and_grad(loss, has_aux=True)(weights, state, *batch)
        updates, moments = optimiser.update(gradient, moments)
        return (optax.apply_updates(weights, updates), moments, state), value

    @jax.jit
    def run(layers, carry, starts):
        return jax.lax.scan(partial(step, layers), carry, starts)

    def spread(weights):
        return np.linalg.norm(reference.center(network(weights, held_out)))

    carry = weights, optimiser.init(weights), state
    growth = []
    losses = []
    for starts in rng.integers(len(inputs) - tokens + 1, size=(10, steps // 10)):
        carry, values = run((inputs, targets), carry, starts)
        growth.append(spread(carry[0]) / spread(weights))
        losses.append(values)
    score = getattr(reference, measure)(network(carry[0], held_out), data.held_out_targets)
    return Outcome(score, np.array(growth), np.concatenate(losses))


def from_bert(layers, training, held_out):
    """The first and the last sequences, so many of each."""
    inputs = layers[4]
    targets = layers[6][:, :256]
    first = np.s_[: 128 * training]
    last = np.s_[-128 * held_out :]
    return Data(inputs[first], targets[first], inputs[last], targets[last])


def report_repelling(data):
    print("The spread, the score on held-out rows and the loss, after 6,000 steps of 32 tokens that only repel")
    for measure in ("nbs", "cka"):
        for options in ({}, dict(decay=0.99, refresh=20)):
            score, growth, losses = trained(data, measure, 32, 6000, running=True, repel=True, **options)
            spreads = f"{growth.min():.2f} to {growth.max():.2f}"
            print(f"{measure} {options}: {spreads}, score {score:.3f}, loss {losses[-100:].mean():.3f}", flush=True)


def main():
    argparse.ArgumentParser(prog="python -m benchmarks.small_batches", description=__doc__).parse_args()
    layers = hidden_states("google-bert/bert-base-uncased", 160)
    print("NBS on 32 held-out sequences after 1,500 steps")
    for sequences in (32, 128):
        data = from_bert(layers, sequences, 32)
        for tokens in (8, 32, 128, 1024):
            plain, running = (trained(data, "nbs", tokens, 1500, running=kind).score for kind in (False, True))
            print(f"{sequences:3} sequences, {tokens:5,} tokens a step: {plain:.3f}, running {running:.3f}", flush=True)
    print("The student's spread over its first, during 20,000 running steps of 32 tokens in bfloat16")
    for measure, decay in (("nbs", 0.9), ("nbs", 0.99), ("nbs", 0.999), ("cka", 0.99)):
        score, growth, losses = trained(data, measure, 32, 20_000, running=True, dtype=jnp.bfloat16, decay=decay)
        finite = "all finite" if np.isfinite(losses).all() else "NOT FINITE"
        spreads = f"{growth.min():.2f} to {growth.max():.2f}"
        print(f"{measure}, decay {decay}: {spreads}, score {score:.3f}, {finite}", flush=True)
    report_repelling(data)


if __name__ == "__main__":
    main()
