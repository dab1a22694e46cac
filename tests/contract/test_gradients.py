"""Every measure has the derivatives that it declares, and refuses the others by name."""

import jax
import numpy as np
import pytest
from cases import each_family, each_kind, each_measure, has_one_route, ignore_saturation
from data import close, related, relative
from differences import check_first_derivatives, check_second_derivatives

from jaxsim import objectives, streaming
from jaxsim._moments.route import follows_from_moments

pytestmark = ignore_saturation


@each_family(lambda traits: traits.derivatives > 0, has_one_route)
def test_both_modes_under_every_transformation(case, x64):
    check_first_derivatives(
        case.function, 9, case.widths(4, 6 if len(getattr(case.traits, "saturating", ())) == 2 else 12)
    )


@pytest.mark.slow
@each_kind(lambda traits: traits.derivatives > 0)
def test_under_an_accelerators_plan(case, plan, x64):
    plan("gpu")
    check_first_derivatives(case.function, 12, case.widths(5, 3))


@pytest.mark.slow
@each_measure(lambda traits: traits.derivatives > 1)
def test_second_derivatives(case, x64):
    check_second_derivatives(case.function, 9, case.widths(4, 12))


@each_measure(lambda traits: traits.derivatives < 2)
def test_a_derivative_that_it_lacks_is_refused(case):
    beyond, message = [(jax.grad, "no gradient"), (jax.hessian, "first derivatives only")][case.traits.derivatives]
    with pytest.raises(NotImplementedError, match=f"{case.name} has {message}"):
        jax.eval_shape(beyond(case.function), *related(16, (3, 3)))


@each_family(lambda traits: traits.derivatives > 0, has_one_route)
def test_as_a_loss(case):
    """Dead units, low rank, a collapsed layer and padding that holds NaN all leave the gradient finite."""
    (x, y), mask = related(24, (8, 8)), np.arange(24) % 4 > 0
    f = jax.jit(jax.value_and_grad(lambda x: objectives.alignment_loss([x], [y], measure=case.name, mask=mask)))
    value, gradient = f(np.where(mask[:, None], x, np.nan))
    if case.name != "procrustes_distance":
        expected = case.reference(x[mask], y[mask])
        close(value, expected if case.traits.is_distance else 1 - expected)
    assert np.isfinite(gradient).all() and gradient[mask].all() and not gradient[~mask].any()
    for student in (y, x * np.float32(np.arange(8) % 2)[None], x[:, :1] @ y[:1], np.ones_like(x)):
        assert all(np.isfinite(found).all() for found in f(student))


@each_measure(lambda traits: traits.derivatives == 0)
def test_without_a_gradient_it_is_no_loss(case):
    layers = related(16, (3, 3))
    for loss, sets in ((objectives.alignment_loss, [layers, layers]), (objectives.redundancy_loss, [layers])):
        with pytest.raises(ValueError, match=f"{case.name} has no gradient"):
            loss(*sets, measure=case.name)


def loss_of(case, x, y):
    score = case.reference(x, y)
    if case.name == "procrustes_distance":
        return score**2 / len(x)
    return score if case.traits.is_distance else 1 - score


@pytest.mark.slow
@each_measure(lambda traits: traits.derivatives > 0)
def test_a_tall_loss_has_the_slope_of_the_reference(case):
    """A loss takes routes of its own. Debiased CKA takes that of moments above 128 rows."""
    widths = case.widths(5, 7)
    layers = related(150, widths)
    steps = [1e-5 * step for step in related(150, widths, seed=1, dtype=float)]

    def expected(sign):
        return loss_of(case, *(x + sign * step for x, step in zip(layers, steps, strict=True)))

    def loss(x, y):
        return objectives.alignment_loss([x], [y], measure=case.name)

    value, gradients = jax.jit(jax.value_and_grad(loss, (0, 1)))(*layers)
    close(value, expected(0), 1e-6, 1e-6)
    close(sum(map(np.vdot, gradients, steps)), (expected(1) - expected(-1)) / 2, 0, 1e-4)


@pytest.mark.slow
@each_measure(follows_from_moments)
def test_pooled_losses_have_the_slope_of_the_reference(case):
    """The second of two batches, as a share and as a running step. A decay of 1/2 weighs two steps alike."""
    layers = related(150, (5, 7))
    first, second = ([x[part] for x in layers] for part in (np.s_[:75], np.s_[75:]))
    steps = [1e-5 * np.sin(np.float64(x)) for x in second]

    def moved(*signs):
        parts = zip(first, second, signs, steps, strict=True)
        return loss_of(case, *(np.vstack([a, b + sign * step]) for a, b, sign, step in parts))

    expected = moved(0, 0)
    slopes = np.array([moved(1, 0) - moved(-1, 0), moved(0, 1) - moved(0, -1)]) / 2

    def share(x, y):
        return whole([x], [y])

    def running(x, y, state):
        return objectives.running_loss(state, [x], [y])

    state = streaming.accumulate(dict(a=[x], b=[y]) for x, y in (first, second))
    whole = objectives.whole_batch(state, measure=case.name)
    value, gradients = jax.value_and_grad(share, (0, 1))(*second)
    close(2 * value, expected, 1e-6, 1e-6)
    assert relative(list(map(np.vdot, gradients, steps)), slopes) < 1e-4
    state = objectives.running_init(first[:1], first[1:], measure=case.name, decay=0.5)
    for batch in (first, second):
        (value, state), gradients = jax.value_and_grad(running, (0, 1), has_aux=True)(*batch, state)
    close(value, expected, 1e-6, 1e-6)
    assert relative(list(map(np.vdot, gradients, steps)), 2 * slopes) < 1e-4
