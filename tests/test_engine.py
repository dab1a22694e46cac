import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from data import MEASURES, close, normal, related, relative

import jaxsim
from benchmarks import reference
from jaxsim import objectives
from jaxsim._engine.job import Job, Task
from jaxsim._engine.planner import make_plan
from jaxsim._engine.run import scores
from jaxsim._inputs.checks import gather_inputs
from jaxsim._inputs.layers import layer_sets
from jaxsim._measures.registry import resolve

A = related(70, (6, 900, 9, 6, 6))
B = [A[2] ** 2, A[0] + 1]


def shapes(n, widths):
    return [jax.ShapeDtypeStruct((n, d), np.float32) for d in widths]


@pytest.mark.parametrize("name", MEASURES)
def test_a_set_against_itself_with_undefined_layers(name):
    layers = [*A[:3], np.ones_like(A[3]), np.where(np.eye(70, 6), np.nan, A[4])]
    result = np.asarray(jaxsim.pairwise(layers, measure=name))
    distance = "distance" in name
    expected = reference.matrix(getattr(reference, name), A[:3], A[:3]) * (1 - distance * np.eye(3))
    close(result[:3, :3], expected)
    np.testing.assert_array_equal(result, result.T)
    assert np.isnan(result[4]).all() and (name == "procrustes_distance" or np.isnan(result[3]).all())
    assert name == "cka_chance" or np.all(np.diag(result)[:3] == (not distance))


@pytest.mark.parametrize(
    "name, route, limit",
    [
        ("cka", "tiles", 400_000),
        ("cka", "cross", 200_000),
        ("debiased_cka", "tiles", 400_000),
        ("debiased_cka", "tiles", None),
        ("debiased_cka", "cross", 200_000),
        ("debiased_cka", "kernels", None),
        ("nbs", "cross", 400_000),
        ("sqrt_cka", "cross", 300_000),
        ("rbf_cka", "kernels", 18_000_000),
    ],
)
def test_every_route_under_a_tight_limit(name, route, limit):
    layers, mask = related(601, (20, 31, 24, 20, 20)), np.arange(601) % 7 > 0
    dirty = [np.where(mask[:, None], x + 50, np.nan) for x in layers]
    inputs = gather_inputs(layer_sets(None, a=dirty[:3], b=dirty[3:]), mask, "flatten", -1)
    clean = [x[mask] for x in dirty]
    expected = reference.matrix(getattr(reference, name), clean[:3], clean[3:])
    close(scores(inputs, resolve(name, {}), Task(None, limit, route=route)), expected)


@pytest.mark.parametrize("name", ["cka", "nbs"])
def test_large_layers_in_strips_and_runs(name):
    """Too large to hold, so pairs share the blocks of their first layer."""
    layers, mask = related(2101, (515,) * 5), np.arange(2101) % 7 > 0
    inputs = gather_inputs(layer_sets(None, a=layers[:2], b=layers[2:]), mask, "flatten", -1)
    a, b = ([x[mask] for x in side] for side in (layers[:2], layers[2:]))
    close(scores(inputs, resolve(name, {}), Task(route="cross")), reference.matrix(getattr(reference, name), a, b))


def test_the_gradient_of_a_covariance_in_strips():
    x, y = related(600, (520, 8))
    inputs = lambda x: gather_inputs(layer_sets(None, a=[x], b=[y]), None, "flatten", -1)  # noqa: E731
    tiles, cross = (
        jax.grad(lambda x, route=route: scores(inputs(x), resolve("cka", {}), Task(route=route)).sum())(x)
        for route in ("tiles", "cross")
    )
    assert relative(cross, np.asarray(tiles)) < 1e-5


def test_labels_and_functions_as_measures():
    result = jaxsim.pairwise({"in": A[0], "block": {"mlp": A[1]}}, B, measure=jaxsim.rbf_cka, bandwidth=0.5)
    assert (result.rows, result.columns, result.measure) == (("in", "block/mlp"), ("0", "1"), "rbf_cka")
    close(result, reference.matrix(lambda x, y: reference.rbf_cka(x, y, 0.5), A[:2], B))
    assert result.to_pandas().loc["block/mlp", "1"] == result.values[1, 1]
    assert f"{result.values[1, 1]:.4f}" in repr(result).splitlines()[2]


def test_paired_and_adjacent():
    by_name = jaxsim.paired({"v": A[0], "u": A[1]}, {"u": B[0], "v": B[1]}, measure="nbs")
    close(by_name, [reference.nbs(A[0], B[1]), reference.nbs(A[1], B[0])])
    close(jaxsim.paired({"v": A[0], "u": A[1]}, B), [reference.cka(A[0], B[0]), reference.cka(A[1], B[1])])
    steps = jaxsim.adjacent(A)
    close(steps, [reference.cka(x, y) for x, y in zip(A, A[1:], strict=False)])
    assert list(steps.to_pandas().index) == ["1", "2", "3", "4"]


def test_results_gain_leading_axes_under_scan():
    _, log = jax.lax.scan(lambda _, t: (None, jaxsim.pairwise([A[0] + t * A[3]], B)), None, jnp.arange(3.0))
    close(log, [reference.matrix(reference.cka, [A[0] + t * A[3]], B) for t in range(3)])
    assert log.to_pandas().shape == (3, 2) and "LayerMatrix" in repr(log)


def test_a_users_function_gets_plain_rows():
    def f(x, y, mask, weight):
        return weight * jnp.where(mask, x.mean(axis=1), 0).sum() + y.shape[1]

    mask = np.arange(70) > 4
    result = jaxsim.pairwise(A, measure=f, mask=mask, weight=jnp.float32(2))
    close(result, reference.matrix(lambda x, y: 2 * x[mask].mean(axis=1).sum() + y.shape[1], A, A), atol=1e-4)
    assert result.measure == "f"


def test_a_wrapper_of_a_measure_is_a_users_function():
    wrapper = functools.wraps(jaxsim.cka)(lambda x, y: 1 - jaxsim.cka(x, y))
    close(jaxsim.pairwise(A[:1], B[:1], measure=wrapper), [[1 - reference.cka(A[0], B[0])]])


def test_a_users_function_may_return_a_flag_but_not_take_a_list():
    flags = jaxsim.pairwise(A[:3], B, measure=lambda x, y: x[0, 0] > y[0, 0])
    assert flags.values.tolist() == [[x[0, 0] > y[0, 0] for y in B] for x in A[:3]]
    with pytest.raises(TypeError, match="option 'sizes' is a list"):
        jaxsim.pairwise(A, measure=lambda x, y, sizes: 0.0, sizes=[1, 2])


def test_the_route_follows_the_shapes():
    def route(n, d, layers):
        return make_plan(Job(n, ((d,) * layers,) * 2, layers**2, 4), resolve("cka", {})).route

    assert route(2048, 768, 13) == route(32, 200_000, 1) == "tiles"
    assert route(32_768, 768, 13) == route(100_000, 16, 1) == "cross"


@pytest.mark.parametrize("name", ["cka", "nbs"])
def test_the_program_does_not_grow_with_the_pairs(name):
    """50 layers of 50 widths make 1,275 pairs."""
    lowered = jax.jit(lambda a: jaxsim.pairwise(a, measure=name)).lower(shapes(128, range(16, 416, 8)))
    assert 0 < lowered.as_text().count("dot_general") < 10


def test_a_repeated_call_does_not_compile(caplog):
    jaxsim.pairwise({"p": A[0], "q": A[2]})
    with jax.log_compiles():
        jaxsim.pairwise({"r": A[3], "s": A[2]})
    assert not caplog.records


def working_memory(f, *arguments):
    return jax.jit(f).lower(*arguments).compile().memory_analysis().temp_size_in_bytes


@pytest.mark.parametrize(
    "name, n, widths, mebibytes",
    [
        ("debiased_cka", 4096, [768] * 6, 16),
        ("cka", 200_000, [256] * 4, 16),
        ("cka", 256, [100_000, 30_000, 512], 16),
        ("nbs", 512, [768] * 8, 64),
        ("nbs", 50_000, [256] * 4, 16),
        ("nbs", 2048, [256] * 10, 128),
        ("sqrt_cka", 50_000, [256] * 3, 16),
        ("rbf_cka", 1024, [64] * 12, 64),
    ],
)
def test_memory_stays_under_the_limit(name, n, widths, mebibytes):
    def f(a, b, mask):
        return jaxsim.pairwise(a, b, measure=name, mask=mask, memory_limit=mebibytes << 20)

    assert working_memory(f, shapes(n, widths), shapes(n, widths), np.ones(n, bool)) <= mebibytes << 20


@pytest.mark.parametrize(
    "name, n, d, layers, mebibytes",
    [("debiased_cka", 2048, 256, 6, 192), ("nbs", 256, 256, 12, 64), ("cka", 4096, 64, 8, 128)],
)
def test_the_backward_pass_stays_under_the_limit(name, n, d, layers, mebibytes):
    options = dict(measure=name, memory_limit=mebibytes << 20)
    pairs = [(i, j) for i in range(layers) for j in range(layers)]

    def total(a, b):
        return jaxsim.pairwise(a, b, **options).values.sum()

    def loss(a, b):
        return objectives.alignment_loss(a, b, pairs=pairs, **options)

    for f in (total, loss):
        assert working_memory(jax.grad(f, (0, 1)), *[shapes(n, [d] * layers)] * 2) <= mebibytes << 20


def test_a_gradient_larger_than_the_limit_is_reported():
    with pytest.warns(UserWarning, match="keeps a few copies of the layers"):
        jax.eval_shape(jax.grad(lambda a: objectives.redundancy_loss(a, memory_limit=2**24)), shapes(4096, [256] * 8))


def test_a_job_that_cannot_fit_is_refused_while_tracing():
    with pytest.raises(ValueError, match="needs about .* but memory_limit allows 1.0 MiB"):
        jax.eval_shape(lambda a: jaxsim.pairwise(a, measure="nbs", memory_limit=2**20), shapes(4096, [4096] * 2))
    with pytest.raises(ValueError, match="rbf_cka with 200,000 samples"):
        jaxsim.rbf_cka(normal(200_000, 2), normal(200_000, 2))


@pytest.mark.parametrize("name", ["debiased_cka", "sqrt_cka", "nbs"])
def test_the_plans_of_an_accelerator(name, monkeypatch):
    """There a layer stays whole up to twice as wide as the samples."""
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    a, b = related(37, (50, 9000)), related(37, (60, 60), seed=1)
    close(jaxsim.pairwise(a, b, measure=name), reference.matrix(getattr(reference, name), a, b))
