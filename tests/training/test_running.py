"""The loss on running moments."""

import zlib
from dataclasses import replace
from functools import partial

import chex
import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import pytest
from collectives import races
from data import close, normal, related, relative, shapes, slow
from jax.sharding import PartitionSpec as P

from benchmarks import reference, small_batches
from benchmarks.programs import collectives
from jaxsim import JaxsimWarning, objectives, streaming
from jaxsim._training import running_step

X, Y = (layer.reshape(8, 8, -1) for layer in related(64, (5, 7)))
X += np.arange(8, dtype=np.float32)[:, None, None] / 4  # the mean moves from step to step
ALL = np.ones(8, bool)


@jax.jit
def step(state, x, y, mask=ALL):
    """The loss, its gradient and the next state."""

    def loss(x):
        return objectives.running_loss(state, [x], [y], mask=mask)

    (value, state), gradient = jax.value_and_grad(loss, has_aux=True)(x)
    return value, gradient, state


def start(measure="nbs", **options):
    return objectives.running_init([X[0]], shapes(8, [7]), measure=measure, **dict(decay=0.5, refresh=4) | options)


def after(steps, state):
    for x, y in zip(X[:steps], Y[:steps], strict=True):
        state = step(state, x, y)[2]
    return state


def exactly(name, masks):
    """The loss after four steps, and the last batch's gradient. A decay of 1/2 gives whole weights: 1, 1, 2, 4."""
    repeats = (masks * np.array([[1], [1], [2], [4]])).ravel()
    x, y = (np.repeat(layer[:4].reshape(32, -1), repeats, axis=0) for layer in (X, Y))
    gradient = np.zeros((8, 5))
    gradient[masks[3]] = -getattr(reference, f"{name}_gradient")(x, y)[-4 * masks[3].sum() :: 4]
    return 1 - getattr(reference, name)(x, y), 8 * gradient


@pytest.mark.parametrize("name", ["nbs", slow("cka")])
def test_it_is_the_loss_of_exponentially_weighted_rows(name):
    masks = np.arange(8)[None] < np.array([[8], [3], [1], [6]])
    state = start(name)
    for x, y, mask in zip(X, Y, masks, strict=False):
        value, gradient, state = step(state, np.where(mask[:, None], x, np.nan), y, mask)
    expected, exact = exactly(name, masks)
    close([value, 1 - state.scores["0"]], [expected, expected])
    assert relative(gradient, exact) < 1e-5 and not gradient[6:].any()


@pytest.mark.parametrize("name, field", [("nbs", "polar_factors"), slow("ridge_cca", "slopes")])
def test_the_solver_runs_on_the_first_five_steps_and_then_when_due(name, field):
    states = [start(name)]
    for x, y in zip(X, Y, strict=True):
        states.append(step(states[-1], x, y)[2])
    solutions = [jax.tree.leaves(getattr(state, field))[-1] for state in states]
    changed = [not np.array_equal(*both) for both in zip(solutions, solutions[1:], strict=False)]
    assert changed == [True] * 5 + [False, False, True]


@pytest.mark.parametrize("mapped", [slow(False), True])
def test_the_solver_runs_only_when_it_is_due_in_some_copy(mapped, monkeypatch):
    """One of two copies misses a step, so their refreshes fall on different steps."""
    calls = []
    solver = running_step.plain_polar

    def counted(cross, hardware):
        jax.debug.callback(lambda: calls.append(1))
        return solver(cross, hardware)

    masks = np.ones((8, 2, 8), bool)
    masks[0, 1] = False
    expected = [start(refresh=7)] * 2
    for x, y, both in zip(X, Y, masks, strict=True):
        expected = [step(state, x, y, mask)[2] for state, mask in zip(expected, both, strict=True)]

    monkeypatch.setattr(running_step, "plain_polar", counted)
    jax.clear_caches()
    copies = np.s_[:] if mapped else 0
    state = jax.tree.map(lambda x: jnp.stack([x, x])[copies], start(refresh=7))
    f = jax.jit(jax.vmap(step, (0, None, None, 0))) if mapped else step
    for x, y, both in zip([*X, *X[:4]], [*Y, *Y[:4]], [*masks, *masks[1:5]], strict=True):
        state = f(state, x, y, both[copies])[2]
        if np.max(state.steps) == 8:
            close(state.values, np.stack([copy.values for copy in expected])[copies])
    jax.effects_barrier()
    jax.clear_caches()
    assert len(calls) == (8 if mapped else 6)


def test_a_bad_batch_leaves_the_state_as_it_is():
    for state in (start(), after(3, start())):
        for bad in (np.nan, np.inf):
            value, gradient, new = step(state, X[3], np.where(np.eye(8, 7, -7), np.float32(bad), Y[3]))
            assert np.isnan(value) and not gradient.any()
            chex.assert_trees_all_equal(new, state)
        value, gradient, new = step(state, X[3] * np.nan, Y[3], ~ALL)
        assert value == 1 - state.scores["0"] and not gradient.any()
        chex.assert_trees_all_equal(new, state)


@pytest.mark.parametrize("name", ["nbs", *map(slow, ("cka", "gulp", "procrustes_distance"))])
def test_a_constant_student_gives_the_plain_value(name):
    state = start(name)
    constant = np.full_like(X[0], 0.1)
    for y in Y[:2]:
        value, gradient, state = step(state, constant, y)
    close(value, objectives.alignment_loss([np.full((16, 5), 0.1)], [Y[:2].reshape(16, 7)], measure=name))
    for y in Y[2:5]:
        _, gradient, state = step(state, constant, y)
    assert not gradient.any() and step(state, X[5], Y[5])[1].all()  # though the solver is not due on the sixth step


def test_scales_and_offsets_cost_no_digits():
    expected, exact = exactly("nbs", np.ones((4, 8), bool))
    state = start()
    for x, y in zip(X[:4], Y[:4], strict=True):
        value, gradient, state = step(state, 1e-25 * x, 1e25 * y)
    close(value, expected)
    assert relative(1e-25 * gradient, exact) < 1e-5
    state = start()
    for x, y in zip(X[:4], Y[:4], strict=True):
        value, state = objectives.running_loss(state, [x], [y.astype(np.float64) + 1e9])
    close(value, expected)


@pytest.mark.slow
def test_a_float32_state_takes_float64_batches_far_from_0(x64):
    state = start("cka")
    stream = streaming.init([X[0]], [Y[0]])
    for x, y in zip(X[:2], Y[:2], strict=True):
        value, state = objectives.running_loss(state, [x.astype(float) + 1e7], [y])
        stream = streaming.update(stream, [x.astype(float) + 1e7], [y])
    assert value.dtype == np.float32
    close([1 - value, streaming.compute(stream)[0, 0]], reference.cka(X[:2].reshape(16, 5), Y[:2].reshape(16, 7)))


def test_the_stored_format_holds_only_what_the_measure_needs():
    """docs/formats.md describes these. A change needs a new version and a migration."""

    def fields(name):
        leaves = jax.tree.leaves_with_path(jax.eval_shape(partial(start, name)))
        return {jax.tree_util.keystr(path): leaf.shape for path, leaf in leaves}

    frames = {
        f".pooled.totals.frames[{k}].{field}": shape
        for k, width in enumerate((5, 7))
        for field, shape in dict(mean=(2, width), spread=(), finite=()).items()
    }
    common = {".version": (), ".steps": (), ".weights": (1,), ".values": (1,), ".first_spreads": (2,), **frames}
    common |= {".pooled.totals.rows": (), ".pooled.totals.weight": (), ".pooled.moments.traces": (2,)}
    common |= {".pooled.moments.crosses[0]": (5, 7), ".pairs_checksum": ()}
    student = {".pooled.moments.covariances[0]": (5, 5)}
    slopes = {".slopes.traces": (2,), ".slopes.covariances[0]": (5, 5), ".slopes.crosses[0]": (5, 7)}
    assert fields("nbs") == common | {".polar_factors[0]": (5, 7)}
    assert fields("cka") == common | student | {".pooled.moments.covariances[1]": (7, 7)}
    assert fields("linear_r2") == common | student | slopes
    later = replace(start(), version=np.int32(2))
    with pytest.raises(ValueError, match="format version 2, so it needs a later release"):
        objectives.running_loss(later, [X[0]], [Y[0]])
    assert start().pairs_checksum == zlib.crc32(b'[[["0"], ["0"]], [[0, 0]]]') // 2
    assert start().version == 1 and np.isnan(step(later, X[0], Y[0])[0])


def test_a_state_that_was_restored_into_other_pairs_is_refused():
    students = {"p": X[0], "q": X[1]}
    teachers = {"p": Y[0], "q": Y[1]}
    pairs = [("p", "p"), ("q", "q")]
    saved = jax.tree.leaves(objectives.running_init(students, teachers, pairs=pairs))
    fresh = objectives.running_init(students, teachers, pairs=pairs[::-1])
    restored = jax.tree.unflatten(jax.tree.structure(fresh), saved)
    with pytest.raises(ValueError, match="saved for other layers or pairs"):
        objectives.running_loss(restored, students, teachers)
    assert np.isnan(step(replace(start(), pairs_checksum=restored.pairs_checksum), X[0], Y[0])[0])


def test_the_refusal_of_flattened_positions_names_only_options_that_exist():
    with pytest.raises(ValueError, match="Pass reduce='tokens' to make each position a sample, or reduce='mean'"):
        objectives.running_init([X], [Y])
    assert objectives.running_init([X], [Y], reduce="flatten").pooled.moments.crosses[0].shape == (40, 56)


def test_a_restored_run_equals_one_that_went_on(tmp_path):
    state = after(6, start())
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "state", state)
        checkpointer.wait_until_finished()
        restored = checkpointer.restore(tmp_path / "state", start())
    for x, y in zip(X[6:], Y[6:], strict=True):  # one step with the stored solution, and one with a new one
        results = step(state, x, y), step(restored, x, y)
        chex.assert_trees_all_equal(*results)
        state, restored = (result[2] for result in results)


@pytest.mark.slow
def test_scan_and_donation():
    def run(state):
        return jax.lax.scan(lambda state, batch: (step(state, *batch)[2], state.scores), state, (X, Y))

    donated = start()
    state, scores = jax.jit(run, donate_argnums=0)(donated)
    chex.assert_trees_all_close(state.scores, after(8, start()).scores, rtol=1e-6)
    assert scores.shape == (8, 1) and donated.pooled.moments.crosses[0].is_deleted()


@pytest.mark.slow
def test_weights_count_across_steps_and_pairs():
    """A pair of weight 0 may hold anything."""
    sets = [{"x": X[0], "z": X[0]}, {"y": Y[0]}]
    state = objectives.running_init(*sets, measure="cka", pairs=[("x", "y"), ("z", "y")], weights=[3, 0])
    for x, y, weight in zip(X, Y, (3, 1, 0, 2), strict=False):
        students = {"z": np.inf * x, "x": x}
        value, state = objectives.running_loss(state, students, {"y": y}, sample_weight=np.full(8, 1e-9 * weight))
    x, y = (np.repeat(layer[:4], (3, 1, 0, 2), axis=0).reshape(48, -1) for layer in (X, Y))
    close(value, 1 - reference.cka(x, y))
    assert state.steps == 3 and state.scores.names == ("x", "z")
    value, new = objectives.running_loss(state, students, {"y": Y[0]}, sample_weight=jnp.float32(np.arange(8) - 1))
    assert np.isnan(value) and new.steps == 3


@pytest.mark.skipif(jax.device_count() != 4, reason="needs four devices: set JAX_PLATFORMS=cpu")
@pytest.mark.slow
@pytest.mark.parametrize("kind, name", [("Auto", "cka"), ("Explicit", "nbs"), ("shard_map", "nbs")])
def test_on_a_mesh(kind, name):
    mesh = jax.make_mesh(
        (2, 2), ("data", "model"), (jax.sharding.AxisType["Auto" if kind == "Auto" else "Explicit"],) * 2
    )
    spec = P(None, "data", "model")  # the steps, the batch and the positions

    def run(state, x, y, axis_name=None):
        def loss(x, state, y):
            return objectives.running_loss(state, [x], [y], axis_name=axis_name)

        def body(state, batch):
            (value, state), gradient = jax.value_and_grad(loss, has_aux=True)(batch[0], state, batch[1])
            return state, (value, gradient)

        return jax.lax.scan(body, state, (x, y))[1]

    if kind == "shard_map":
        run = jax.shard_map(
            partial(run, axis_name=("data", "model")), in_specs=(P(), spec, spec), out_specs=(P(), spec)
        )
    x, y = (layer[:4].reshape(4, 2, 4, -1) for layer in (X, Y))
    with jax.set_mesh(mesh):
        state = objectives.running_init([x[0]], [y[0]], measure=name, decay=0.5, reduce="tokens")
        arguments = state, *jax.device_put((x, y), spec)
        compiled = jax.jit(run).lower(*arguments).compile()
        values, gradients = jax.device_get(compiled(*arguments))
    expected, exact = exactly(name, np.ones((4, 8), bool))
    close(values[-1], expected)
    assert relative(gradients[-1].reshape(8, 5), exact) < 1e-5
    assert {kind for kind, _ in collectives(compiled)} == {"all-reduce"} and not races(compiled)


@pytest.mark.slow
def test_a_long_run_in_bfloat16_keeps_its_scale():
    x = normal(4096, 24)
    y = np.tanh(x @ normal(24, 32, seed=1) / 4) + normal(4096, 32, seed=2) / 2
    data = small_batches.Data(x[:3072], y[:3072], x[3072:], y[3072:])
    options = dict(running=True, hidden=(32, 32), dtype=jnp.bfloat16, decay=0.9)
    score, growth, losses = small_batches.trained(data, "nbs", 8, 20_000, **options)
    assert np.isfinite(losses).all() and score > 0.7
    assert growth.min() > 1 / 3 and growth.max() < 3


def test_what_it_refuses():
    for options, message in (
        (dict(measure="gram_mse"), "gram_mse needs their rows"),
        (dict(decay=1), "decay must be"),
        (dict(refresh=0), "refresh must be"),
    ):
        with pytest.raises(ValueError, match=message):
            start(**options)
    wide = np.zeros((2, 50_000), np.float32)
    with pytest.raises(ValueError, match="has 50,000 features"):
        objectives.running_init([wide], [wide])
    with pytest.raises(TypeError, match="the state from running_init first"):
        objectives.running_loss([X[0]], [Y[0]], start())
    with pytest.raises(NotImplementedError, match="running_loss has first derivatives only"):
        jax.eval_shape(jax.hessian(lambda x: objectives.running_loss(start(), [x], [Y[0]])[0]), X[0])
    with pytest.warns(JaxsimWarning, match="too wide for 8 samples"):
        jax.eval_shape(step, start("cca", decay=0), X[0], Y[0])
