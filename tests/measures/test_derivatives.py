"""Derivatives against central differences in float64, and their conventions at singular points."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from data import close, normal, related, relative, slow
from differences import check_first_derivatives, check_second_derivatives

import jaxsim
from jaxsim import gram, objectives
from jaxsim._engine.planner import make_plan
from jaxsim._engine.problem import ProblemShape
from jaxsim._hardware import CPU
from jaxsim._measures.debiased import DebiasedCKA


def on_kernels(f):
    return lambda x, y: f(gram.linear(x), gram.linear(y))


def all_pairs(measure, **options):
    def f(x, y):
        values = jaxsim.pairwise([x, jnp.tanh(x), y], [y**2, x[:, :2]], measure=measure, **options).values
        return jnp.sum(values * np.arange(1, 7).reshape(3, 2))

    return f


FUNCTIONS = {
    f"gram.{f.__name__}": on_kernels(f) for f in (gram.cka, gram.sqrt_cka, gram.fidelity, gram.nbs, gram.bures_distance)
}
FUNCTIONS |= {
    "gram.rbf": lambda x, y: gram.cka(gram.rbf(x), gram.center(y @ y.T)),
    "procrustes_loss": objectives.procrustes_loss,
    "alignment_loss": lambda x, y: objectives.alignment_loss([x, x**2], [y, y**3], measure="nbs", weights=[1, 3]),
    "redundancy_loss": lambda x, y: objectives.redundancy_loss([x, y, x**2], measure="debiased_cka"),
    "pairwise cka": all_pairs("cka"),
    "pairwise nbs": all_pairs("nbs", method="polar"),
    "fisher_ratio": lambda x, y: jaxsim.fisher_ratio(jnp.hstack([x, y]), np.arange(len(x)) % 3),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", FUNCTIONS)
def test_both_modes_under_every_transformation(name, x64):
    """One side is narrower than the samples, and one wider."""
    check_first_derivatives(FUNCTIONS[name], 9, (4, 12))


@pytest.mark.slow
@pytest.mark.parametrize(
    "f, n, widths",
    [
        (jaxsim.debiased_cka, 60, (3, 4)),
        (jaxsim.nbs, 12, (3, 5)),
        (jaxsim.nbs, 6, (9, 11)),
        (jaxsim.procrustes_distance, 6, (9, 11)),
        (FUNCTIONS["gram.nbs"], 6, (9, 11)),
    ],
)
def test_second_derivatives_of_two_tall_or_two_wide_layers(f, n, widths, x64):
    check_second_derivatives(f, n, widths)


@pytest.mark.slow
@pytest.mark.parametrize("widths", [(5, 8), (30, 40)])
def test_kernels_and_features_give_one_gradient(widths):
    x, y = related(16, widths)
    assert relative(jax.jit(jax.grad(FUNCTIONS["gram.nbs"]))(x, y), np.asarray(jax.grad(jaxsim.nbs)(x, y))) < 4e-5


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:The derivative of")
def test_small_tiles_give_the_same_gradient():
    x, y = related(90, (100, 120))
    assert make_plan(ProblemShape(DebiasedCKA(), CPU, 90, ((100,), (120,)), 1, 4, 1_400_000, derivative=True)).edge < 90
    gradients = [jax.jit(jax.grad(all_pairs("debiased_cka", memory_limit=limit)))(x, y) for limit in (None, 1_400_000)]
    assert relative(gradients[1], np.asarray(gradients[0])) < 2e-6


LOSSES = {
    "cka": objectives.cka_loss,
    "debiased": lambda x, y, mask: objectives.cka_loss(x, y, debiased=True, mask=mask),
    "nbs": objectives.nbs_loss,
    "procrustes": objectives.procrustes_loss,
    "shape_distance": jaxsim.shape_distance,
}


@pytest.mark.parametrize("n, d", [slow(24, 8), (12, 20)])
@pytest.mark.parametrize("name", [slow(name) if name == "debiased" else name for name in LOSSES])
def test_singular_points(name, n, d):
    f = jax.jit(jax.value_and_grad(lambda x, y, mask: LOSSES[name](x, y, mask=mask), (0, 1)))
    (x, y), every, some = related(n, (d, d)), np.ones(n, bool), np.arange(n) % 4 > 0
    repeated, dead = np.eye(d, dtype=np.float32)[np.arange(n) % 4], x * (np.arange(d) % 2).astype(np.float32)
    cases = [
        (x, x),
        (repeated, repeated),
        (repeated, y),
        (dead, y),
        (x[:, :1] @ y[:1], y),
        (x * 1e-8, y * 1e-8),
        (x * 1e8, y),
    ]
    for case in cases:
        assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(f(*case, every)))
    close(f(x, x, every)[1][0], 0, atol=0 if name == "shape_distance" else 2e-6)
    close(f(dead, y, every)[1][0][:, ::2], 0, atol=1e-6)

    value, gradients = f(np.where(some[:, None], x, np.nan), np.where(some[:, None], y, np.inf), some)
    assert value == f(x, y, some)[0]
    assert all(np.all(g[~some] == 0) and np.isfinite(g).all() and g.any() for g in gradients)
    assert np.isnan(f(np.where(some[:, None], x, np.nan), y, every)[0])

    for student, mask in ((np.full_like(x, 0.3), every), (x, ~every)):
        value, gradients = f(student, y, mask)
        assert all(np.isfinite(g).all() for g in gradients)
        if name == "procrustes":
            close(value, y.var(axis=0).sum() * mask.any(), rtol=2e-6)
        else:
            close(value, np.nan if name == "shape_distance" else 1, 0, 0, nan=True)
            assert not any(g.any() for g in gradients)


@pytest.mark.slow
@pytest.mark.parametrize("loss", [objectives.cka_loss, objectives.nbs_loss])
def test_the_gradient_has_its_inputs_dtype(loss):
    x, y = jnp.asarray(normal(16, 8), jnp.bfloat16), normal(16, 8, seed=1)
    gradient = jax.grad(loss)(x, y)
    assert gradient.dtype == jnp.bfloat16
    assert relative(gradient, np.asarray(jax.grad(loss)(x.astype(np.float32), y))) < 2**-8
