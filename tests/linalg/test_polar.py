"""The polar factor of a plain product, by the rational steps of a CPU, and the NBS loss that stands on it."""

import jax
import numpy as np
import pytest
from data import close, ignore_huge_rows, normal, related, relative, slow

from benchmarks import reference
from benchmarks.activations import synthetic
from jaxsim import objectives
from jaxsim._hardware import CPU
from jaxsim._linalg.polar import plain_polar
from jaxsim._linalg.symmetric import gram_by_triangle, inverse_above_identity

step = jax.jit(jax.value_and_grad(objectives.nbs_loss))


@pytest.mark.parametrize("size", [70, slow(600)])
def test_the_symmetric_product_and_inverse(size):
    """Neither size is a multiple of a block's."""
    x = normal(size, 40)
    x[5] = 0
    matrix = np.eye(size) + x.astype(float) @ x.T
    assert relative(jax.jit(gram_by_triangle)(x), matrix - np.eye(size)) < 1e-6
    inverse = jax.jit(inverse_above_identity)(np.float32(matrix))
    assert relative(inverse, np.linalg.inv(matrix)) < 1e-4 and np.array_equal(inverse[5], np.eye(size)[5])


@pytest.mark.parametrize("shape", [(70, 100), slow((100, 70))], ids=str)
def test_ten_orders_of_magnitude_go_to_1(shape):
    values = np.float32(np.logspace(0, -9.5, 70))
    stack = np.zeros((2, *shape), np.float32)
    stack[0, np.arange(70), np.arange(70)] = values
    found = jax.jit(jax.vmap(lambda c: plain_polar(c, CPU)))(stack)
    close(found, stack > 0, 2e-6)


@pytest.mark.slow
@ignore_huge_rows
def test_the_gradient_on_a_steep_spectrum():
    x, y = synthetic(2000, [96, 128])
    value, gradient = step(x, y)
    close(value, 1 - reference.nbs(x, y), 2e-6)
    assert relative(gradient, -reference.nbs_gradient(x, y)) < 1e-3


def test_degenerate_layers():
    x, y = related(500, (80, 100))
    is_dead = np.arange(80) % 3 == 0
    dead = x * np.float32(~is_dead)[None]
    one_hot = np.eye(80, dtype=np.float32)[np.arange(500) % 80]
    for student in (dead, x[:, :4] @ x[:4], np.tile(x[:, :20], 4), one_hot):
        value, gradient = step(student, y)
        close(value, 1 - reference.nbs(student, y), 2e-6)
        assert reference.subgradient_excess(-gradient, student, y) < 1e-5
    assert not step(dead, y)[1][:, is_dead].any()

    value, gradient = step(y[:, :80], y * np.float32(np.arange(100) < 80)[None])  # The student equals its teacher.
    close(value, 0, 2e-6)
    assert np.linalg.norm(gradient) < 1e-4 * np.linalg.norm(step(x, y)[1])
    value, gradient = step(np.full_like(x, 0.3), y)
    assert value == 1 and not gradient.any()
