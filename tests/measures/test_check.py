"""`measures.check` passes true claims and names false ones, and `measures.available` lists the built-in measures."""

import jax
import jax.numpy as jnp
import pytest
from own_measures import OF_COVARIANCES, OF_ROWS, LinearCKA, MeanGap, MeanSingularValue, Whitened

import jaxsim
from jaxsim import JaxsimWarning, measures
from jaxsim.measures import RowMeasure, check


def changed(base, **attributes):
    return type("Mine", (base,), attributes)()


@pytest.mark.slow
@pytest.mark.parametrize("measure", OF_COVARIANCES + OF_ROWS, ids=lambda measure: measure.name)
def test_true_claims_pass(measure):
    check(measure, measure.reference)


def constant_whitening(self, covariance):
    return jax.lax.stop_gradient(Whitened.prepare(self, covariance))


def by_callback(self, cross, x, y):
    return jax.pure_callback(lambda c: c.sum(), jax.ShapeDtypeStruct((), cross.dtype), cross)


@pytest.mark.parametrize(
    "measure, message",
    [
        (changed(MeanGap, symmetric=True), "claims to be symmetric"),
        (changed(MeanGap, invariances={"translation"}), "claims the invariance 'translation'"),
        (changed(Whitened, invariances={"rotation", "scale"}), "claims the invariance 'scale'"),
        (changed(MeanSingularValue, invariances={"rotation", "padding"}), "claims the invariance 'padding'"),
        (changed(LinearCKA, range=(0, 0.9)), r"claims the range \(0, 0.9\), but gives 1"),
        (changed(Whitened, prepare=constant_whitening), "claims to be differentiable, but its gradient for x"),
        (changed(Whitened, compare=by_callback, symmetric=False), "when it is differentiated"),
        (changed(RowMeasure, compare=lambda self, x, y, mask: jnp.mean(x * y)), "with a mask, but"),
        (changed(RowMeasure, compare=lambda self, x, y, mask: jnp.log(-jnp.sum(x**2))), "must give a finite scalar"),
    ],
)
def test_a_false_claim_is_named(measure, message):
    with pytest.raises(AssertionError, match=f"Mine .*{message}"):
        check(measure)


def test_a_reference_that_differs_is_named():
    with pytest.raises(AssertionError, match="but the reference gives"):
        check(LinearCKA(), lambda x, y: 1.001 * LinearCKA.reference(x, y))


@pytest.mark.slow
def test_a_function_that_looks_like_a_distance_draws_a_warning():
    with pytest.warns(JaxsimWarning, match="set is_distance = True"):
        check(lambda x, y: jnp.mean((x - y) ** 2))
    check(lambda x, y, mask: jnp.sum(jnp.where(mask[:, None], x * y, 0)))


def test_available():
    listed = measures.available()
    assert all(callable(getattr(jaxsim, name)) for name in listed) and len(listed) >= 22
    assert listed["mutual_knn"]["options"] == {"k": 10} and not listed["mutual_knn"]["differentiable"]
    assert [listed[name]["estimator"] for name in ("nbs", "debiased_cka", "rsa")] == ["exact", "minibatch", None]
