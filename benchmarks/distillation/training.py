"""One run: a transformer of two blocks learns to predict the next token, from one sequence a step."""

from functools import partial
from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxsim
from benchmarks.distillation.teacher import LENGTH, VOCABULARY


class Outputs(NamedTuple):
    logits: jax.Array
    layers: list[jax.Array]
    projections: list[jax.Array]
    """A learned linear map of each taught block's normalised output, to the width of its target."""


class Student(nn.Module):
    width: int
    target_width: int
    pairs: int

    @nn.compact
    def __call__(self, ids):
        x = nn.Embed(VOCABULARY, self.width)(ids) + nn.Embed(LENGTH, self.width)(jnp.arange(LENGTH)[None])
        layers = []
        for _ in range(2):
            x += nn.MultiHeadAttention(4)(nn.LayerNorm()(x), mask=nn.make_causal_mask(ids))
            x += nn.Dense(self.width)(nn.gelu(nn.Dense(4 * self.width)(nn.LayerNorm()(x))))
            layers.append(x)
        normed = nn.LayerNorm()(x)
        logits = nn.Dense(VOCABULARY)(normed)
        projections = [nn.Dense(self.target_width)(normed)]
        if self.pairs == 2:
            projections.insert(0, nn.Dense(self.target_width)(nn.LayerNorm()(layers[0])))
        return Outputs(logits, layers, projections)


def run(method, weight, seed, lessons, steps, held_out):
    """Train on the first `steps` sequences, and return the figures for the slice `held_out`.

    CKA and NBS are between the student's last block and its teacher's, without the first token of each sequence.
    """
    order = np.random.default_rng(seed).permutation(steps)
    students = _trained(method, weight, jax.random.key(seed), order, lessons)
    tokens = lessons.tokens[held_out]
    outputs = [jax.jit(_student(method).apply)(params, tokens[:, :-1]) for params in students]
    teacher = outputs[1].layers[-1] if method.mutual else lessons.layers[-1, held_out]
    layers = outputs[0].layers[-1][:, 1:], teacher[:, 1:]
    return {
        "task loss": float(np.mean([_task_loss(output.logits, tokens) for output in outputs])),
        "CKA": float(jaxsim.cka(*layers, reduce="tokens")),
        "NBS": float(jaxsim.nbs(*layers, reduce="tokens")),
    }


def _student(method):
    return Student(method.width, method.target_width, method.pairs)


def _task_loss(logits, tokens):
    return optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, 1:]).mean()


@partial(jax.jit, static_argnums=0)
def _trained(method, weight, key, order, lessons):
    """Return the parameters of the one student, or of both."""
    model = _student(method)
    schedule = optax.warmup_cosine_decay_schedule(0, 2e-3, len(order) // 20, len(order))
    optimiser = optax.chain(optax.clip_by_global_norm(1), optax.adam(schedule))

    def shown(students, index):
        """Return the tokens of a sequence, each student's outputs, and the layers and logits that teach each."""
        tokens = lessons.tokens[index][None]
        outputs = [model.apply(params, tokens[:, :-1]) for params in students]
        if method.mutual:
            teachers = [(other.layers, other.logits) for other in jax.lax.stop_gradient(outputs[::-1])]
        else:
            targets = method.targets(lessons.layers[:, index][:, None], lessons.spreads)
            teachers = [(targets, lessons.log_probabilities[index][None].astype(jnp.float32))]
        return tokens, outputs, teachers

    def loss(students, states, index):
        tokens, outputs, teachers = shown(students, index)
        total = 0
        new_states = []
        for state, output, teacher in zip(states, outputs, teachers, strict=True):
            added, state = method.apply(state, output, *teacher)
            total += _task_loss(output.logits, tokens) + weight * added
            if method.size_penalty:
                total += method.size_penalty * jnp.mean(jnp.stack(output.layers) ** 2)
            new_states.append(state)
        return total, new_states

    def step(carry, index):
        students, moments, states = carry
        gradients, states = jax.grad(loss, has_aux=True)(students, states, index)
        updates, moments = zip(*map(optimiser.update, gradients, moments), strict=True)
        return (optax.apply_updates(students, list(updates)), moments, states), None

    keys = [key, jax.random.fold_in(key, 1)] if method.mutual else [key]
    students = [model.init(key, lessons.tokens[:1, :-1]) for key in keys]
    _, outputs, teachers = shown(students, 0)
    states = [method.init(output, targets) for output, (targets, _) in zip(outputs, teachers, strict=True)]
    (students, _, _), _ = jax.lax.scan(step, (students, tuple(map(optimiser.init, students)), states), order)
    return students
