"""The main job: a Flax student learns GPT-2's activations in bfloat16, on a mesh that shards batch and features."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from data import close
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P
from pretrained import GPT2, states

from benchmarks import reference
from jaxsim import capture, objectives

pytestmark = [
    pytest.mark.models,
    pytest.mark.large,
    pytest.mark.skipif(jax.device_count() != 4, reason="needs four devices: set JAX_PLATFORMS=cpu"),
]


class Student(nn.Module):
    @nn.compact
    def __call__(self, x):
        x = nn.gelu(nn.Dense(128, dtype=jnp.bfloat16)(nn.LayerNorm(dtype=jnp.bfloat16)(x)))
        return nn.Dense(64, dtype=jnp.bfloat16, name="block")(x)


@pytest.mark.parametrize("hardware", ["cpu", "gpu"])
@pytest.mark.parametrize("measure", ["cka", "nbs"])
def test_a_student_learns_held_out_sequences(measure, hardware, plan):
    plan(hardware)
    mesh = jax.make_mesh((2, 2), ("data", "model"), (AxisType.Auto,) * 2)
    inputs, targets = (states(GPT2)[i][:, :256].reshape(-1, 8, 128, 256).astype(jnp.bfloat16) for i in (5, 6))
    mask = np.broadcast_to(np.arange(128) > 0, (8, 128))  # The loss must leave out the first tokens by itself.
    batches = jax.device_put(list(zip(inputs, targets, strict=True)), NamedSharding(mesh, P("data", None, "model")))
    student, optimiser = Student(), optax.adam(1e-2)
    params = student.init(jax.random.key(0), inputs[0])
    params = jax.tree.map(lambda w: jax.device_put(w, NamedSharding(mesh, P(*[None] * (w.ndim - 1), "model"))), params)

    @jax.jit
    def step(params, moments, x, target):
        def loss(params):
            layers = capture.linen(student, params, x, layers="block")
            value = objectives.alignment_loss(layers, [target], measure=measure, reduce="tokens")
            return value, layers["block"]

        (value, hidden), gradient = jax.value_and_grad(loss, has_aux=True)(params)
        updates, moments = optimiser.update(gradient, moments)
        return optax.apply_updates(params, updates), moments, value, hidden

    def held_out_score():
        *_, value, hidden = step(params, moments, *batches[-1])
        score = getattr(reference, measure)(np.asarray(hidden)[mask], targets[-1][mask])
        close(value, 1 - score, 1e-5)
        return score

    moments = optimiser.init(params)
    before = held_out_score()
    for batch in batches[:-1] * 8:
        params, moments, *_ = jax.block_until_ready(step(params, moments, *batch))
    assert held_out_score() > before + 0.15
