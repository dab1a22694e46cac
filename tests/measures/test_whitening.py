"""Layers on which whitening could give a plausible wrong number: labels, tiny units and collapsed clusters."""

import jax
import numpy as np
import pytest
from data import close, hard_layers, normal, shapes, slow

import jaxsim
from benchmarks import reference
from jaxsim import JaxsimWarning, objectives, streaming


@pytest.mark.parametrize("name", ["cca", slow("pwcca"), slow("linear_r2")])
@pytest.mark.parametrize(
    "n, classes", [(4000, 2), slow(4000, 300), pytest.param(300_000, 10, marks=[pytest.mark.slow, pytest.mark.large])]
)
def test_one_hot_labels_have_a_null_direction(name, n, classes):
    x = np.eye(classes, dtype=np.float32)[np.arange(n) % classes]
    y = np.hstack([x[:, : classes // 2] + normal(n, classes // 2, seed=1) / 3, normal(n, classes + 6)])
    close(getattr(jaxsim, name)(x, y), getattr(reference, name)(x, y), 2e-5 if name == "pwcca" else 2e-6)


def in_two_units(n=500):
    """Tiny columns that drive y, beside larger ones of noise and a constant; and the same columns in one unit."""
    plain = np.hstack([normal(n, 20), normal(n, 12, seed=1), np.full((n, 1), 0.1, np.float32)])
    y = plain[:, :20] @ normal(20, 8, seed=2) + normal(n, 8, seed=3)
    return plain * np.float32([[1e-13] * 20 + [1e-5] * 13]), plain, y


@pytest.mark.parametrize("name, options", [("cca", {}), slow("linear_r2", {}), slow("ridge_cca", {"ridge": 0})])
def test_whitening_ignores_the_units_of_columns(name, options):
    x, plain, y = in_two_units()
    expected = getattr(reference, name)(plain, y, **options)
    close(getattr(jaxsim, name)(x, y, **options), expected, 2e-6)
    state = streaming.accumulate(dict(a=[x[at::2]], b=[y[at::2]]) for at in (0, 1))
    close(streaming.compute(state, measure=name, **options)[0, 0], expected, 2e-6)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["cca", "linear_r2"])
def test_a_loss_ignores_them_too(name):
    x, plain, y = in_two_units()
    step = jax.jit(jax.value_and_grad(lambda x: objectives.alignment_loss([x], [y], measure=name)))
    (value, gradient), (_, expected) = step(x), step(plain)
    close(1 - value, getattr(reference, name)(plain, y), 2e-6)
    close(gradient * x, np.asarray(expected * plain), 1e-7)
    state = objectives.running_init([x], [y], measure=name, decay=0.5)
    for half in (np.s_[:250], np.s_[250:]):
        value, state = objectives.running_loss(state, [x[half]], [y[half]])
    close(1 - value, getattr(reference, name)(plain, y), 2e-6)


@pytest.mark.slow
def test_a_wide_layer_in_the_set_does_not_change_that():
    x, plain, y = in_two_units(45)
    with pytest.warns(JaxsimWarning, match="too wide"):
        found = jaxsim.pairwise([x, normal(45, 46)], [y], measure="cca")
    close(found[0, 0], reference.cca(plain, y), 2e-6)


def test_pwcca_warns_where_two_layers_must_share_directions():
    with pytest.warns(JaxsimWarning, match="x and y are together 70 wide, too wide for 64 samples"):
        jax.eval_shape(jaxsim.pwcca, *shapes(64, (40, 30)))
    jax.eval_shape(jaxsim.pwcca, *shapes(64, (40, 24)))


@pytest.mark.slow
def test_svcca_keeps_directions_that_tie():
    x = hard_layers(400)["one-hot"]
    y = x + normal(400, 8)
    close(jaxsim.svcca(x, y, variance=0.5), reference.svcca(x, y, 0.5), 2e-6)


@pytest.mark.slow
def test_a_stream_warns_of_directions_that_it_cannot_resolve():
    noise = normal(1000, 64)
    x = normal(8, 64, seed=1)[np.arange(1000) % 8] + np.float32(1e-3) * noise
    state = streaming.accumulate([dict(a={"collapsed": x}, b=[noise])])
    with pytest.warns(JaxsimWarning, match="resolve only 7 directions of layer 'collapsed' of a.*linear_r2 is wrong"):
        streaming.compute(state, measure="linear_r2")
    close(jaxsim.linear_r2(x, noise), reference.linear_r2(x, noise), 2e-5)
    streaming.compute(streaming.accumulate([dict(a=[noise], b=[x])]), measure="linear_r2")


@pytest.mark.slow
@pytest.mark.parametrize("classes", [30, 100])
def test_a_stream_of_one_hot_labels(classes):
    x = np.eye(classes, dtype=np.float32)[np.arange(4000) % classes]
    y = np.hstack([x + normal(4000, classes) / 4, normal(4000, 5, seed=1)])
    found = streaming.compute(streaming.accumulate([dict(a=[x], b=[y])]), measure="cca")
    close(found[0, 0], reference.cca(x, y), 5e-6)


@pytest.mark.slow
def test_a_stream_keeps_many_small_directions():
    y = normal(500, 10)
    x = normal(500, 1, seed=1) + np.float32(5e-3) * y
    found = streaming.compute(streaming.accumulate([dict(a=[x], b=[y])]), measure="cca")
    close(found[0, 0], reference.cca(x, y), 1e-2)
