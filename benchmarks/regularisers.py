"""Three uses of the losses as regularisers, each judged by outcomes that no loss sees. It needs the extra `demo`.

A GELU network with hidden layers of 128 and 64 units classifies scikit-learn's handwritten digits, and the regulariser
acts on its second layer. Every method gets the same search for its weight, on seeds that are not reported. A seed
draws the split of the data, the first weights and the batches.
"""

import argparse
import warnings
from collections.abc import Callable
from functools import partial
from itertools import combinations
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from scipy.ndimage import gaussian_filter
from sklearn.datasets import load_digits
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import LogisticRegression
from sklearn.neural_network import MLPClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from benchmarks import reference
from benchmarks.small_batches import network
from jaxsim import objectives

WIDTH = 64
BATCH = 64
MEMBERS = 3
STRENGTHS = (0.03, 0.1, 0.3, 1.0, 3.0, 10.0, 30.0, 100.0, 300.0, 1000.0)
SEARCH_SEEDS = (100, 101)


class Penalty(NamedTuple):
    """A regulariser. `loss(state, ...)` returns its value and its next state."""

    loss: Callable
    state: object = None


def stateless(loss):
    return Penalty(lambda state, *arguments: (loss(*arguments), state))


def running(other_width, **options):
    """The running loss of the hidden layer and one other."""
    state = objectives.running_init([np.zeros((BATCH, WIDTH))], [np.zeros((BATCH, other_width))], **options)
    return Penalty(lambda state, x, y: objectives.running_loss(state, [x], [y]), state)


NOTHING = stateless(lambda *_: 0.0)


def digits(rng):
    """The images and their labels, in a random order."""
    images, labels = load_digits(return_X_y=True)
    order = rng.permutation(len(labels))
    return np.float32(images[order] / 16), labels[order]


def dense_layers(rng, *sizes):
    return [np.float32(rng.normal(size=shape) / shape[0] ** 0.5) for shape in zip(sizes, sizes[1:], strict=False)]


def classifier(rng):
    return dict(body=dense_layers(rng, 64, 128, WIDTH), head=dense_layers(rng, WIDTH, 10)[0])


def hidden(model, images):
    return jax.nn.gelu(network(model["body"], images))


def logits(model, images):
    return hidden(model, images) @ model["head"]


def task_loss(model, images, labels):
    return optax.softmax_cross_entropy_with_integer_labels(logits(model, images), labels).mean()


def accuracy(scores, labels):
    return 100 * np.mean(np.argmax(scores, axis=-1) == labels)


def probe(estimator, layer, labels, training):
    """The accuracy on the other rows of an estimator that is fitted to the first `training` rows."""
    pipeline = make_pipeline(StandardScaler(), estimator)
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        pipeline.fit(layer[:training], labels[:training])
    return 100 * pipeline.score(layer[training:], labels[training:])


def linear_probe(layer, labels, training):
    return probe(LogisticRegression(max_iter=300), layer, labels, training)


def trained(loss, parameters, penalty, strength, data, rng, steps):
    """Run Adam on `loss(parameters, regularise, *batch)`, which returns the task's loss and what `regularise` gave."""
    rows = np.stack([rng.choice(len(data[0]), BATCH, replace=False) for _ in range(steps)])
    return _trained(loss, penalty.loss, parameters, penalty.state, strength, data, rows)


@partial(jax.jit, static_argnums=(0, 1))
def _trained(loss, penalty_loss, parameters, state, strength, data, rows):
    optimiser = optax.adam(1e-3)

    def total(parameters, state, batch):
        task, (value, state) = loss(parameters, partial(penalty_loss, state), *batch)
        return task + strength * value, state

    def step(carry, batch_rows):
        parameters, moments, state = carry
        gradient, state = jax.grad(total, has_aux=True)(parameters, state, [x[batch_rows] for x in data])
        updates, moments = optimiser.update(gradient, moments)
        return (optax.apply_updates(parameters, updates), moments, state), None

    (parameters, _, _), _ = jax.lax.scan(step, (parameters, optimiser.init(parameters), state), rows)
    return parameters


def without_adversary(penalty):
    return Penalty(lambda state, x, attribute, _: penalty.loss(state, x, attribute), penalty.state)


def gradient_reversal(layer, attribute, adversary):
    """The adversary learns to predict the attribute, and the layer gets the opposite of its gradient."""
    reversed_layer = 2 * jax.lax.stop_gradient(layer) - layer
    return optax.sigmoid_binary_cross_entropy(network(adversary, reversed_layer), attribute).mean()


def redundancy(measure):
    return stateless(lambda *layers: objectives.redundancy_loss(layers, measure=measure))


def attribute_methods():
    losses = {
        "redundancy_loss, cka": redundancy("cka"),
        "running, cka": running(1, measure="cka", repel=True),
        "running, nbs": running(1, measure="nbs", repel=True),
        "running, linear_r2": running(1, measure="linear_r2", repel=True),
        "redundancy_loss, rbf_cka": redundancy("rbf_cka"),
        "redundancy_loss, distance_correlation": redundancy("distance_correlation"),
    }
    plain = {"nothing": NOTHING, "an adversary": stateless(gradient_reversal)}
    return plain | {name: without_adversary(penalty) for name, penalty in losses.items()}


def attribute_loss(model, regularise, images, labels, attribute):
    return task_loss(model, images, labels), regularise(hidden(model, images), attribute, model["adversary"])


def remove_attribute(penalty, strength, seed, steps):
    """Half of the images are blurred, and the layer should not tell which.

    The probes are fitted to 600 images that the network has not seen, and scored on 297 others.
    """
    rng = np.random.default_rng(seed)
    images, labels = digits(rng)
    is_blurred = rng.random(len(images)) < 0.5
    blurred = gaussian_filter(images.reshape(-1, 8, 8), (0, 0.6, 0.6)).reshape(-1, 64)
    images = np.where(is_blurred[:, None], blurred, images)
    model = classifier(rng) | dict(adversary=dense_layers(rng, WIDTH, 64, 1))
    data = images[:900], labels[:900], np.float32(is_blurred[:900, None])
    model = trained(attribute_loss, model, penalty, strength, data, rng, steps)

    layer = np.asarray(hidden(model, images[900:]))
    return {
        "task": accuracy(logits(model, images[900:]), labels[900:]),
        "linear probe": linear_probe(layer, is_blurred[900:], 600),
        "network probe": probe(MLPClassifier((64,), random_state=0), layer, is_blurred[900:], 600),
    }


def attribute_merit(outcome):
    """A point of the task is worth five of the probes."""
    return 5 * outcome["task"] - (outcome["linear probe"] + outcome["network probe"]) / 2


def without_class_means(layer, labels):
    classes = jax.nn.one_hot(labels, 10)
    means = classes.T @ layer / jnp.maximum(classes.sum(axis=0), 1)[:, None]
    return layer - means[labels]


def ensemble_methods():
    def of_layers(measure):
        return stateless(lambda layers, labels: objectives.redundancy_loss(layers, measure=measure))

    def within_classes(layers, labels):
        return objectives.redundancy_loss([without_class_means(layer, labels) for layer in layers])

    examples = [np.zeros((BATCH, WIDTH))] * MEMBERS
    pairs = list(combinations(range(MEMBERS), 2))

    def running_between_members(measure):
        state = objectives.running_init(examples, examples, pairs=pairs, measure=measure, repel=True)
        return Penalty(lambda state, layers, labels: objectives.running_loss(state, layers, layers), state)

    return {
        "nothing": NOTHING,
        "the layers' mean square": stateless(lambda layers, labels: jnp.mean(jnp.stack(layers) ** 2)),
        "redundancy_loss, cka": of_layers("cka"),
        "running, nbs": running_between_members("nbs"),
        "running, ridge_cca": running_between_members("ridge_cca"),
        "redundancy_loss, cka without class means": stateless(within_classes),
    }


def ensemble_loss(members, regularise, images, labels):
    task = sum(task_loss(member, images, labels) for member in members) / len(members)
    return task, regularise([hidden(member, images) for member in members], labels)


def diversify(penalty, strength, seed, steps):
    """Three networks learn from the same 300 images, and their probabilities are averaged on the other 1,497."""
    rng = np.random.default_rng(seed)
    images, labels = digits(rng)
    members = [classifier(rng) for _ in range(MEMBERS)]
    members = trained(ensemble_loss, members, penalty, strength, (images[:300], labels[:300]), rng, steps)

    layers = [np.asarray(hidden(member, images[300:])) for member in members]
    scores = np.stack([logits(member, images[300:]) for member in members])
    return {
        "ensemble": accuracy(jax.nn.softmax(scores).mean(axis=0), labels[300:]),
        "member": accuracy(scores, labels[300:]),
        "disagreement": np.mean([100 * np.mean(a != b) for a, b in combinations(scores.argmax(axis=-1), 2)]),
        "100 CKA": np.mean([100 * reference.cka(a, b) for a, b in combinations(layers, 2)]),
    }


def holding_methods():
    def alignment(measure):
        return stateless(lambda x, y: objectives.alignment_loss([x], [y], measure=measure))

    return {
        "nothing": NOTHING,
        "squared error": stateless(lambda x, y: jnp.mean((x - y) ** 2)),
        "alignment_loss, cka": alignment("cka"),
        "running, nbs": running(WIDTH, measure="nbs"),
        "alignment_loss, row_cosine": alignment("row_cosine"),
    }


def plain_loss(model, regularise, images, labels):
    return task_loss(model, images, labels), regularise()


def holding_loss(model, regularise, images, labels, old_images, old_layer):
    return task_loss(model, images, labels), regularise(hidden(model, old_images), old_layer)


def hold(penalty, strength, seed, steps, replays=False):
    """A network that has learnt the digits is fine-tuned, with a new head, on transposed ones.

    The penalty compares the layer with its old self on the new images, or with `replays`, on 100 old ones.
    """
    rng = np.random.default_rng(seed)
    images, labels = digits(rng)
    transposed = images.reshape(-1, 8, 8).swapaxes(1, 2).reshape(-1, 64)
    old = trained(plain_loss, classifier(rng), NOTHING, 0.0, (images[:900], labels[:900]), rng, steps)
    model = old | dict(head=classifier(rng)["head"])
    anchors = np.tile(images[:100], (9, 1)) if replays else transposed[:900]
    data = transposed[:900], labels[:900], anchors, hidden(old, anchors)
    model = trained(holding_loss, model, penalty, strength, data, rng, steps)

    layer = np.asarray(hidden(model, images))
    return {
        "new task": accuracy(logits(model, transposed[900:]), labels[900:]),
        "old task, old head": accuracy(layer[900:] @ old["head"], labels[900:]),
        "old task, head refitted to 100": linear_probe(layer[800:], labels[800:], 100),
    }


def holding_merit(outcome):
    return sum(outcome.values())


USES = {
    "attribute": (remove_attribute, attribute_methods, attribute_merit),
    "ensemble": (diversify, ensemble_methods, lambda outcome: outcome["ensemble"]),
    "holding": (hold, holding_methods, holding_merit),
    "replay": (partial(hold, replays=True), holding_methods, holding_merit),
}


def report(use, seeds, steps, strengths):
    run, methods, merit = USES[use]
    print(f"{use}: the mean and the standard deviation of {seeds} seeds, in per cent")
    for name, penalty in methods().items():
        strength = 0.0
        if penalty is not NOTHING:
            merits = [sum(merit(run(penalty, s, seed, steps)) for seed in SEARCH_SEEDS) for s in strengths]
            strength = strengths[np.argmax(merits)]
        outcomes = [run(penalty, strength, seed, steps) for seed in range(seeds)]
        columns = {key: [outcome[key] for outcome in outcomes] for key in outcomes[0]}
        figures = [f"{key} {np.mean(values):.1f} ± {np.std(values, ddof=1):.1f}" for key, values in columns.items()]
        print(f"  {name}, weight {strength:g}: {'; '.join(figures)}", flush=True)


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.regularisers", description=__doc__)
    parser.add_argument("--uses", nargs="+", choices=USES, default=list(USES))
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--steps", type=int, default=2000)
    parser.add_argument("--weights", type=float, nargs="+", default=STRENGTHS, help="those that the search tries")
    arguments = parser.parse_args()
    for use in arguments.uses:
        report(use, arguments.seeds, arguments.steps, arguments.weights)


if __name__ == "__main__":
    main()
