"""Derivatives of f(x, y) against central differences, in float64."""

import jax
import jax.numpy as jnp
import numpy as np
from data import close, related, relative


def _point_and_direction(n, widths):
    return tuple(related(n, widths, dtype=float)), tuple(related(n, widths, seed=1, dtype=float))


def _difference(f, point, direction, h=1e-6):
    up, down = (f(*(p + s * d for p, d in zip(point, direction, strict=True))) for s in (h, -h))
    return jax.tree.map(lambda u, d: (np.asarray(u) - np.asarray(d)) / (2 * h), up, down)


def check_first_derivatives(function, n, widths):
    """In both modes, under `jit`, `scan`, `checkpoint` and `vmap`."""
    point, direction = _point_and_direction(n, widths)

    def f(x, y):
        step = jax.checkpoint(lambda total, x: (total + jax.vmap(function, (0, None))(x, y).sum(), None))
        return jax.lax.scan(step, 0.0, x[None, None])[0]

    plain = jax.jit(function)
    slope = _difference(plain, point, direction)
    (value, forward), backward = jax.jit(lambda p, d: (jax.jvp(f, p, d), jax.grad(f, (0, 1))(*p)))(point, direction)
    assert abs(slope) > 1e-4
    close(value, plain(*point), 1e-14, 1e-14)
    close(forward, slope, 5e-8, 5e-8)
    close(sum(np.vdot(g, d) for g, d in zip(backward, direction, strict=True)), slope, 5e-8, 5e-8)


def check_second_derivatives(function, n, widths):
    point, direction = _point_and_direction(n, widths)
    gradient = jax.grad(function, (0, 1))

    @jax.jit
    def products(p, d):
        along = jax.grad(lambda p: sum(jnp.vdot(g, v) for g, v in zip(gradient(*p), d, strict=True)))
        return jax.jvp(gradient, p, d)[1], along(p)

    expected = _difference(jax.jit(gradient), point, direction)
    for product in products(point, direction):
        for found, wanted in zip(product, expected, strict=True):
            assert relative(found, wanted) < 1.5e-8
