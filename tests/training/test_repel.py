"""The running loss that pushes layers apart."""

import jax
import numpy as np
import pytest
from data import close, normal, related, relative, slow

from benchmarks import reference, small_batches
from jaxsim import objectives

X, Y = (layer.reshape(4, 16, -1) for layer in related(64, (5, 7)))


@jax.jit
def step(state, x, y):
    """The loss, its gradient and the next state."""
    (value, state), gradient = jax.value_and_grad(lambda x: objectives.running_loss(state, [x], [y]), has_aux=True)(x)
    return value, gradient, state


def start(**options):
    return objectives.running_init([X[0]], [Y[0]], repel=True, **options)


@pytest.mark.parametrize("name", ["cka", slow("nbs")])
def test_it_is_the_similarity_of_the_pooled_rows(name):
    state = start(measure=name)
    for x, y in zip(X, Y, strict=True):
        value, gradient, state = step(state, x, y)
    x, y = X.reshape(64, -1), Y.reshape(64, -1)
    close(value, getattr(reference, name)(x, y))
    assert relative(gradient, 4 * getattr(reference, f"{name}_gradient")(x, y)[-16:]) < 1e-5


@pytest.mark.parametrize("name", ["cka", slow("shape_distance")])
def test_one_batch_has_the_loss_of_redundancy_loss_even_if_it_has_collapsed(name):
    for x in (X[0], np.ones_like(X[0])):
        close(step(start(measure=name), x, Y[0])[0], objectives.redundancy_loss([x, Y[0]], measure=name), 2e-6)


@pytest.mark.parametrize("factor, sign", [(2.5, 1), (0.4, -1)])
def test_a_layer_that_changed_its_size_is_pulled_back(factor, sign):
    """The score ignores scale, so the gradient along the layer is that of (|log growth| − log 1.5 − 1 / 15)²."""
    state = step(start(measure="cka", decay=0), X[0], Y[0])[2]
    x = reference.center(X[0])
    _, gradient, _ = step(state, np.float32(X[0] + (factor - 1) * x), Y[0])
    pull = sign * 2 * (np.log(2.5) - np.log(1.5) - 1 / 15) * min(factor, 1)
    assert np.vdot(gradient, factor * x) == pytest.approx(pull, rel=1e-4)


@pytest.mark.parametrize("first_size", [0, 1e-3])
def test_a_layer_that_begins_near_zero_may_grow_to_an_ordinary_size(first_size):
    x = np.float32(reference.center(X[0]) / X[0].std())
    state = start(measure="cka", decay=0)
    for size in (first_size, 0.02):
        state = step(state, size * x, Y[0])[2]
    assert abs(np.vdot(step(state, x, Y[0])[1], x)) < 1e-5 and np.vdot(step(state, 3 * x, Y[0])[1], 3 * x) > 1


def test_a_new_start_keeps_the_first_size():
    state = start(measure="cka")
    for offset in [0] * 6 + [100] * 3:
        state = step(state, (1 + offset / 100) * X[0] + offset, Y[0])[2]
    assert state.steps == 2
    close(state.first_spreads[0], np.sqrt(X[0].var(axis=0).sum()), 0, 1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["nbs", "cka"])
def test_a_long_run_keeps_its_scale_and_lowers_the_held_out_score(name):
    x = normal(4096, 96) + 1
    y = np.tanh(x @ normal(96, 32, seed=1) / 16)
    data = small_batches.Data(x[:3072], y[:3072], x[3072:], y[3072:])
    score, growth, losses = small_batches.trained(data, name, 32, 6000, running=True, hidden=(64, 32), repel=True)
    assert np.isfinite(losses).all() and score < 0.15
    assert growth.min() > 1 / 3 and growth.max() < 3


def test_its_defaults_and_what_it_refuses():
    aligning = objectives.running_init([X[0]], [Y[0]]).options
    repelling = start().options
    assert (aligning.decay, aligning.refresh, repelling.decay, repelling.refresh) == (0.99, 20, 0.9, 1)
    with pytest.raises(ValueError, match="needs a measure that ignores scale"):
        start(measure="procrustes_distance")
