"""`jaxsim demo`: two small networks learn the same task, and their layers are compared."""

from argparse import Namespace
from collections import OrderedDict
from functools import partial
from itertools import pairwise as consecutive
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from jaxsim import plot
from jaxsim._analysis.sets import pairwise
from jaxsim._cli.outputs import save_figure
from jaxsim._extras import needing

Weights = list[tuple[Float[Array, "inputs outputs"], Float[Array, " outputs"]]]


def demo(arguments: Namespace) -> None:
    with needing("demo"):
        from sklearn.datasets import load_digits

    arguments.output.mkdir(parents=True, exist_ok=True)
    images, labels = map(np.asarray, load_digits(return_X_y=True))
    train, test = np.split(np.random.default_rng(0).permutation(len(labels)), [1200])
    images, networks = images.astype(np.float32) / 16, {}
    for seed, (name, widths) in enumerate({"deep": (64,) * 5, "wide": (128,) * 3}.items()):
        weights = _train(jax.random.key(seed), (64, *widths, 10), images[train], labels[train])
        networks[name] = _activations(weights, images[test])
        accuracy = np.mean(networks[name]["logits"].argmax(axis=1) == labels[test])
        print(f"{name}: {len(widths)} layers of {widths[0]} units, {accuracy:.1%} right on {len(test)} unseen digits")
    for measure in ("cka", "nbs"):
        result, path = (
            pairwise(networks["deep"], networks["wide"], measure=measure),
            arguments.output / f"{measure}.png",
        )
        ax = plot.heatmap(result)
        ax.set(ylabel="deep network", xlabel="wide network")
        save_figure(ax.figure, path)
        print(f"\nRows: deep. Columns: wide. Heatmap: {path}\n{result}")


def _activations(weights: Weights, x: Any) -> OrderedDict[str, Array]:
    layers = OrderedDict()
    for depth, (w, b) in enumerate(weights[:-1], 1):
        layers[f"hidden{depth}"] = x = jax.nn.relu(x @ w + b[None])
    layers["logits"] = x @ weights[-1][0] + weights[-1][1][None]
    return layers


@partial(jax.jit, static_argnums=1)
def _train(key: Array, widths: tuple[int, ...], x: Float[Array, "n d"], labels: Int[Array, " n"]) -> Weights:
    import optax

    optimiser, initialise = optax.adam(3e-3), jax.nn.initializers.he_normal()
    keys = jax.random.split(key, len(widths) - 1)
    weights = [(initialise(k, shape), jnp.zeros(shape[1])) for k, shape in zip(keys, consecutive(widths), strict=True)]

    def loss(weights: Weights) -> Array:
        return optax.softmax_cross_entropy_with_integer_labels(_activations(weights, x)["logits"], labels).mean()

    def step(_: int, state: tuple[Any, Any]) -> tuple[Any, Any]:
        updates, moments = optimiser.update(jax.grad(loss)(state[0]), state[1])
        return optax.apply_updates(state[0], updates), moments

    return jax.lax.fori_loop(0, 300, step, (weights, optimiser.init(weights)))[0]
