"""How soon a running loss recovers from a spike, or from a lasting change. It needs the extra `models`.

BERT's layer 4 is scored against its layer 6, in runs of 32 consecutive tokens, and the student is disturbed.
"""

import argparse
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.activations import hidden_states
from jaxsim import objectives

TOLERANCE = 0.03
# Each takes a batch and the number of steps since the event began.
SPIKES = {
    "one entry is 6e4": lambda x, age: jnp.where(age == 0, x.at[3, 2].set(6e4), x),
    "one batch times 100": lambda x, age: jnp.where(age == 0, 100 * x, x),
}
LASTING = {
    "the student moves by 10": lambda x, age: jnp.where(age >= 0, x + 10, x),
    "the student moves by -10": lambda x, age: jnp.where(age >= 0, x - 10, x),
    "the student shrinks to a hundredth": lambda x, age: jnp.where(age >= 0, x / 100, x),
    "the student grows 100 times": lambda x, age: jnp.where(age >= 0, 100 * x, x),
    "ten batches times 100": lambda x, age: jnp.where((age >= 0) & (age < 10), 100 * x, x),
}
MILD = {
    "one batch times 2.5": lambda x, age: jnp.where(age == 0, 2.5 * x, x),
    "the student moves by 1": lambda x, age: jnp.where(age >= 0, x + 1, x),
    "the student shrinks to 0.4": lambda x, age: jnp.where(age >= 0, 0.4 * x, x),
}


@partial(jax.jit, static_argnums=(0, 1))
def _losses(events, tokens, event, state, x, y, starts, ages):
    def step(state, start_and_age):
        start, age = start_and_age
        student, teacher = (jax.lax.dynamic_slice_in_dim(layer, start, tokens) for layer in (x, y))
        student = jax.lax.switch(event, [lambda x, age: x, *events], student, age)
        loss, state = objectives.running_loss(state, [student], [teacher])
        return state, loss

    return jax.lax.scan(step, state, (starts, ages))[1]


def recovery(events, x, y, *, before, after, tokens=32, **options):
    """For each event, the steps until the loss stays near a clean run's. `options` are those of `running_init`."""
    starts = np.random.default_rng(0).integers(len(x) - tokens + 1, size=before + after)
    state = objectives.running_init([x[:tokens]], [y[:tokens]], **options)
    run = partial(_losses, tuple(events.values()), tokens)
    arguments = state, x, y, starts, np.arange(-before, after)
    clean = run(0, *arguments)[before:]
    steps = {}
    for number, name in enumerate(events, start=1):
        is_wrong = ~(np.abs(run(number, *arguments)[before:] - clean) < TOLERANCE)
        steps[name] = int(np.max(np.flatnonzero(is_wrong), initial=-1) + 1)
    return steps


def main():
    argparse.ArgumentParser(prog="python -m benchmarks.spikes", description=__doc__).parse_args()
    layers = hidden_states("google-bert/bert-base-uncased", 64)
    print(f"Steps until the loss stays within {TOLERANCE} of a clean run, of at most 600")
    for measure in ("nbs", "cka"):
        found = recovery(SPIKES | LASTING | MILD, layers[4], layers[6], before=300, after=600, measure=measure)
        for name, steps in found.items():
            print(f"{measure}, {name}: {steps:,}", flush=True)


if __name__ == "__main__":
    main()
