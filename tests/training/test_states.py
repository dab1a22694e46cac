"""States that meet other libraries' tools, or other layers than they began with."""

import copy
import pickle
from dataclasses import dataclass

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from data import close, related

import jaxsim
from jaxsim import objectives, streaming

X, Y = related(40, (5, 6))
KINDS = {
    "running": (
        lambda a, b: objectives.running_init(a, b, measure="cka"),
        lambda state, a, b: objectives.running_loss(state, a, b)[1],
    ),
    "stream": (lambda a, b: streaming.init(a, b, pairs=[(0, -1)]), streaming.update),
}
each_kind = pytest.mark.parametrize("start, step", KINDS.values(), ids=KINDS)


@each_kind
def test_a_list_of_another_length_is_refused_but_a_dict_may_grow(start, step):
    with pytest.raises(ValueError, match="is a list of 2 layers, but the state was made from a list of 1"):
        step(start([X], [Y]), [X], [Y**2, Y])
    state = start([X], {"last": Y})
    chex.assert_trees_all_equal(step(state, [X], {"first": Y**2, "last": Y}), step(state, [X], {"last": Y}))


@each_kind
def test_flax_writes_and_reads_it(start, step):
    from flax import serialization

    state = step(start([X], [Y]), [X], [Y])
    restored = serialization.from_bytes({"state": start([X], [Y])}, serialization.to_bytes({"state": state}))["state"]
    chex.assert_trees_all_equal(step(restored, [X], [Y]), step(state, [X], [Y]))


@each_kind
def test_it_is_pickled_unless_torch_load_could_not_read_it(start, step):
    state = step(start([X], [Y]), [X], [Y])
    chex.assert_trees_all_equal(pickle.loads(pickle.dumps(state)), copy.deepcopy(state), state)
    with pytest.raises(TypeError, match="torch.load would refuse"):
        pickle.dumps(state, protocol=2)


@each_kind
def test_arrays_of_other_widths_or_dtypes_are_refused(start, step):
    state = start([X], [Y])
    narrower = jax.tree.structure(start([X], [Y[:, :4]])).unflatten(jax.tree.leaves(state))
    with pytest.raises(ValueError, match="saved with 6 features in layer '0' of .*, but restored for 4"):
        step(narrower, [X], [Y[:, :4]])
    for cast in (lambda x: x.astype(jnp.bfloat16) if x.dtype == np.float32 else x, lambda x: x.astype(np.float32)):
        with pytest.raises(ValueError, match="has been cast"):
            jax.eval_shape(step, jax.tree.map(cast, state), [X], [Y])


def test_a_state_that_cannot_fit_is_refused_before_it_is_made():
    def layers(count, width):
        return [jax.ShapeDtypeStruct((8, width), np.float32)] * count

    with pytest.raises(ValueError, match="layer '0' of teachers has 200,704 features, needs about 150"):
        objectives.running_init(layers(1, 128), layers(1, 200_704), measure="cka")
    with pytest.raises(ValueError, match="needs about 96.0 GiB"):
        objectives.running_init(layers(12, 32_768), layers(12, 32_768))


def test_a_second_pass_that_cannot_be_the_first_gives_nan():
    weights = np.full(40, 1e-3, np.float32)
    whole = objectives.whole_batch(streaming.update(streaming.init([X], [Y]), [X], [Y], sample_weight=weights))
    share = jax.jit(jax.value_and_grad(lambda x, y, weights: whole([x], [y], sample_weight=weights)))
    close(share(X, Y, weights)[0], whole.value)
    is_first = np.arange(40) == 0
    for y, other in (
        (Y, 1000 * weights),
        (Y, np.where(is_first, -weights, weights)),
        (np.where(is_first[:, None], np.float32("nan"), Y), weights),
    ):
        value, gradient = share(X, y, other)
        assert np.isnan(value) and np.isnan(gradient).any()


def test_a_measure_is_read_as_it_is_now_for_every_width():
    factor = 1

    @dataclass(frozen=True)
    class Constant(jaxsim.measures.CovarianceMeasure):
        is_distance = True

        def compare(self, cross, x, y):
            return 0 * cross.sum() + (factor if len(y) == 6 else 1)

    state = objectives.running_init([X], [Y], measure=Constant())
    for factor in (1, 2):
        close(jaxsim.pairwise([X], [X, Y], measure=Constant()), [[1, factor]])
        assert objectives.running_loss(state, [X], [Y])[0] == factor
