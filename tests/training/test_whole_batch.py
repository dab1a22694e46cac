"""Micro-batches: weighted streams, and shares that add up to the whole batch's loss."""

from dataclasses import replace
from functools import partial

import chex
import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import pytest
from data import close, related, relative, slow
from jax.sharding import PartitionSpec as P

from benchmarks import reference
from jaxsim import objectives, streaming

X, Y, Z = related(60, (5, 7, 6))
REPEATS = np.random.default_rng(0).integers(4, size=60) * np.repeat([9, 1], 30)  # each batch has another unit
PARTS = np.s_[:0], np.s_[:1], np.s_[1:30], np.s_[30:]
four_devices = pytest.mark.skipif(jax.device_count() != 4, reason="needs four devices: set JAX_PLATFORMS=cpu")


def repeated(x):
    return np.repeat(x, REPEATS, axis=0)


def weighted_stream(weights=REPEATS, x=X):
    return streaming.accumulate(dict(a=[x[part]], b=[Y[part]], sample_weight=weights[part]) for part in PARTS)


def test_whole_weights_are_repeated_rows_in_any_unit():
    for unit in (1, 3e-20, 7e20):
        state = weighted_stream(REPEATS * unit)
        close(streaming.compute(state), [[reference.cka(repeated(X), repeated(Y))]])
    assert (state.count, state.skipped) == (np.count_nonzero(REPEATS), 0)
    distance = reference.procrustes_distance(repeated(X), repeated(Y)) * np.sqrt(state.count / REPEATS.sum())
    close(streaming.compute(state, measure="procrustes_distance"), [[distance]])


def test_a_batch_without_weights_has_weights_of_1():
    plain = streaming.update(streaming.init([X], [Y]), [X[:30]], [Y[:30]])
    weighted = streaming.update(streaming.init([X], [Y]), [X[30:]], [Y[30:]], sample_weight=REPEATS[30:])
    rows = np.r_[:30, np.repeat(np.arange(30, 60), REPEATS[30:])]
    for both in (streaming.merge(plain, weighted), streaming.merge(weighted, plain)):
        close(streaming.compute(both), [[reference.cka(X[rows], Y[rows])]])
    assert (plain.version, both.version) == (1, 3)


def test_the_stored_format_of_a_weighted_stream(tmp_path):
    """docs/formats.md describes it."""
    state = weighted_stream(8.0 * REPEATS)
    assert state.counts[1].view(np.float32).tolist() == [8 * REPEATS.sum(), 0]
    unit = 2 ** np.ceil(np.log2(8 * REPEATS.sum())) / 2 ** np.ceil(np.log2(state.count))
    centred = reference.center(repeated(X)) / float(state.sides[0].scale[0])
    close(state.sides[0].own[0].sum(axis=0), 8 * centred.T @ centred / unit, 2e-6)
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "state", state)
        checkpointer.wait_until_finished()
        chex.assert_trees_all_equal(checkpointer.restore(tmp_path / "state", streaming.init([X], [Y])), state)


def test_what_a_weighted_stream_refuses():
    state = weighted_stream()
    with pytest.raises(ValueError, match="cka_chance cannot weigh"):
        streaming.compute(state, measure="cka_chance")
    with pytest.raises(ValueError, match="needs estimator='exact'"):
        streaming.update(streaming.init([X], estimator="minibatch"), [X], sample_weight=REPEATS)
    with pytest.raises(ValueError, match="beyond what float32 can sum"):
        streaming.update(state, [X], [Y], sample_weight=1e-40 * REPEATS)
    with pytest.raises(NotImplementedError, match="no derivative for sample_weight"):
        jax.eval_shape(jax.grad(lambda w: streaming.update(state, [X], [Y], sample_weight=w).cross[0].sum()), X[:, 0])
    negative = streaming.update(state, [X[:30]], [Y[:30]], sample_weight=jnp.float32(REPEATS[:30] - 1))
    assert np.isnan(streaming.compute(negative)).all()


def test_an_empty_batch_changes_nothing_but_is_still_checked():
    state = weighted_stream()
    later = streaming.update(state, [X[:0]], [Y[:0]], mask=np.ones(0, bool))
    chex.assert_trees_all_equal(*((x.counts, np.float64(x.cross[0]).sum(axis=0)) for x in (later, state)))
    with pytest.raises(ValueError, match="the state was made for 7"):
        streaming.update(state, [X[:0]], [Z[:0]])
    with pytest.raises(ValueError, match=r"layer '0' of b has shape \(0, 7\)"):
        streaming.update(state, [X], [Y[:0]])


@pytest.mark.parametrize("name", ["cka", slow("nbs")])
def test_ragged_weighted_shares_add_up(name):
    x = X.astype(np.float64) + 1e8  # it is narrowed on the host, about another row for each micro-batch
    whole = objectives.whole_batch(weighted_stream(x=x), measure=name)
    expected = 1 - getattr(reference, name)(repeated(X), repeated(Y))
    close([whole.value, 1 - whole.scores["0"]], [expected, expected])
    share = jax.value_and_grad(lambda y, part: whole([x[part]], [y], sample_weight=REPEATS[part]))
    values, gradients = zip(*(share(Y[part], part) for part in PARTS), strict=True)
    close(sum(values), expected)
    exact = np.zeros(Y.shape)
    np.add.at(exact, repeated(np.arange(60)), -getattr(reference, f"{name}_gradient")(repeated(Y), repeated(X)))
    assert relative(np.concatenate(gradients), exact) < 1e-5


def accumulated(students, teachers, mask, sample_weight, pairs=None, axis_name=None, **options):
    """The sum of the shares, with the micro-batches on the first axis."""
    batches = students, teachers, dict(mask=mask, sample_weight=sample_weight)

    def update(state, batch):
        return streaming.update(state, *batch[:2], **batch[2], axis_name=axis_name), None

    state = streaming.init(*jax.tree.map(lambda x: x[0], batches[:2]), reduce="tokens", pairs=pairs)
    whole = objectives.whole_batch(jax.lax.scan(update, state, jax.lax.stop_gradient(batches))[0], **options)
    return jax.lax.map(lambda batch: whole(*batch[:2], **batch[2]), batches).sum()


@pytest.mark.slow
@pytest.mark.parametrize(
    "measure, pairs, weights",
    [("procrustes_distance", [(0, 1), (1, 1), (1, 0), (2, 2)], [1, 2, 3, 0]), ("cka", None, None)],
)
def test_many_pairs_masks_and_weights_as_in_alignment_loss(measure, pairs, weights):
    """Without `pairs`, two students meet the first and the last of three teachers."""
    x, y, z = (layer.reshape(3, 4, 5, -1) for layer in (X, Y, Z))
    mask = np.arange(60).reshape(3, 4, 5) % 7 > 0
    students = [np.where(mask[..., None], x, np.nan), y**2, np.inf * x][: 3 if pairs else 2]
    options = dict(measure=measure, pairs=pairs, weights=weights)

    def at_once(students, teachers, mask, sample_weight):
        *sets, mask, rows = jax.tree.map(lambda x: jax.lax.collapse(x, 0, 2), (students, teachers, mask, sample_weight))
        return objectives.alignment_loss(*sets, mask=mask, sample_weight=rows, reduce="tokens", **options)

    arguments = students, [z, y, x], mask, np.float32(REPEATS[:12] + 0.5).reshape(3, 4)
    found, expected = (
        jax.jit(jax.value_and_grad(f, (0, 1, 3)))(*arguments) for f in (partial(accumulated, **options), at_once)
    )
    chex.assert_trees_all_close(found, expected, rtol=2e-5, atol=2e-6 * float(expected[0]))


@four_devices
@pytest.mark.slow
@pytest.mark.parametrize("kind", ["Auto", "Explicit", "shard_map"])
def test_shares_on_a_mesh(kind):
    mesh = jax.make_mesh((4,), ("data",), (jax.sharding.AxisType["Auto" if kind == "Auto" else "Explicit"],))
    x, y = (layer[:48].reshape(2, 4, 6, -1) for layer in (X, Y))
    weights = np.float32(REPEATS[:48]).reshape(2, 4, 6)

    def loss(x, y, weights, axis_name=None):
        value = accumulated([x], [y], None, weights, axis_name=axis_name)
        return value if axis_name is None else jax.lax.psum(value, axis_name)

    if kind == "shard_map":
        loss = jax.shard_map(partial(loss, axis_name="data"), in_specs=P(None, "data"), out_specs=P())
    with jax.set_mesh(mesh):
        value, gradient = jax.jit(jax.value_and_grad(loss))(*jax.device_put((x, y, weights), P(None, "data")))
    rows = np.repeat(np.arange(48), REPEATS[:48])
    exact = np.zeros((48, 5))
    np.add.at(exact, rows, -reference.cka_gradient(X[rows], Y[rows]))
    close(value, 1 - reference.cka(X[rows], Y[rows]))
    assert relative(np.reshape(np.asarray(gradient), (48, 5)), exact) < 1e-5


@pytest.mark.slow
def test_memory_does_not_grow_with_the_micro_batches():
    def step(matrix, inputs, teachers):
        def update(state, batch):
            return streaming.update(state, [batch[0] @ matrix], [batch[1]]), None

        state = jax.lax.scan(update, streaming.init([inputs[0] @ matrix], [teachers[0]]), (inputs, teachers))[0]
        whole = objectives.whole_batch(state)

        def add(total, batch):
            return total + jax.grad(lambda matrix: whole([batch[0] @ matrix], [batch[1]]))(matrix), None

        return jax.lax.scan(add, jnp.zeros_like(matrix), (inputs, teachers))[0]

    def memory(count):
        shapes = (jax.ShapeDtypeStruct(shape, np.float32) for shape in ((768, 768), *[(count, 1024, 768)] * 2))
        return jax.jit(step).lower(*shapes).compile().memory_analysis().temp_size_in_bytes

    assert memory(8) == memory(80)


def test_what_whole_batch_refuses():
    state = streaming.init([X], [Y])
    for call, message in (
        (partial(objectives.whole_batch, state, measure="debiased_cka"), "debiased_cka needs their rows"),
        (partial(objectives.whole_batch, state, measure="pwcca"), "pwcca has no gradient"),
        (partial(objectives.whole_batch, state, weights=[1, 2]), "each of the 1 pairs"),
        (partial(objectives.whole_batch, streaming.init([X, Y])), "without b or pairs"),
        (partial(objectives.whole_batch, streaming.init([X], [Y], estimator="minibatch")), "estimator='exact'"),
        (partial(objectives.whole_batch, replace(state, version=np.int32(4))), "a later release"),
        (partial(objectives.whole_batch(state), [X], [Z]), "layer '0' of teachers has shape"),
    ):
        with pytest.raises(ValueError, match=message):
            call()
    whole = objectives.whole_batch(state)
    assert whole.value == 1
    with pytest.raises(NotImplementedError, match="whole_batch has first derivatives only"):
        jax.eval_shape(jax.hessian(lambda x: whole([x], [Y])), X)
