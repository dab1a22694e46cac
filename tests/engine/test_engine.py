import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from data import close, related, relative, shapes

import jaxsim
from benchmarks import reference
from jaxsim._engine.host import stacked
from jaxsim._engine.problem import CallOptions
from jaxsim._engine.run import scores
from jaxsim._inputs.checks import gather_inputs
from jaxsim._inputs.layers import layer_sets
from jaxsim._measures.registry import resolve

A = related(70, (6, 900, 9, 6, 6))
B = [A[2] ** 2, A[0] + 1]


@pytest.mark.slow
@pytest.mark.parametrize(
    "name, route, limit",
    [
        ("cka", "tiles", 400_000),
        ("cka", "cross", 200_000),
        ("debiased_cka", "tiles", 400_000),
        ("debiased_cka", "tiles", None),
        ("debiased_cka", "cross", 200_000),
        ("nbs", "cross", 400_000),
        ("sqrt_cka", "cross", 300_000),
        ("rbf_cka", "samples", 18_000_000),
        ("linear_r2", "cross", 300_000),
    ],
)
def test_every_route_under_a_tight_limit(name, route, limit):
    layers, mask = related(601, (20, 31, 24, 20, 20)), np.arange(601) % 7 > 0
    dirty = [np.where(mask[:, None], x + 50, np.nan) for x in layers]
    inputs = gather_inputs(layer_sets(None, a=dirty[:3], b=dirty[3:]), mask, "flatten", -1)
    clean = [x[mask] for x in dirty]
    expected = reference.matrix(getattr(reference, name), clean[:3], clean[3:])
    close(scores(inputs, resolve(name, {}), CallOptions(None, limit, route=route)), expected, 3e-6)


def test_many_layers_are_read_in_place():
    """More than one `lax.switch` takes."""
    layers = related(3100, [20] * 19)
    close(jaxsim.pairwise(layers, layers[:1]), reference.matrix(reference.cka, layers, layers[:1]), 3e-6)


def test_both_routes_give_one_gradient():
    x, y = related(600, (520, 8))
    inputs = lambda x: gather_inputs(layer_sets(None, a=[x], b=[y]), None, "flatten", -1)  # noqa: E731
    tiles, cross = (
        jax.grad(lambda x, route=route: scores(inputs(x), resolve("cka", {}), CallOptions(route=route)).sum())(x)
        for route in ("tiles", "cross")
    )
    assert relative(cross, np.asarray(tiles)) < 2e-6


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
    close(result, reference.matrix(lambda x, y: 2 * x[mask].mean(axis=1).sum() + y.shape[1], A, A), atol=1e-5)
    assert result.measure == "f"


def test_a_wrapper_of_a_measure_is_a_users_function():
    wrapper = functools.wraps(jaxsim.cka)(lambda x, y: 1 - jaxsim.cka(x, y))
    close(jaxsim.pairwise(A[:1], B[:1], measure=wrapper), [[1 - reference.cka(A[0], B[0])]])


def test_a_users_function_may_return_a_flag_but_not_take_a_list():
    flags = jaxsim.pairwise(A[:3], B, measure=lambda x, y: x[0, 0] > y[0, 0])
    assert flags.values.tolist() == [[x[0, 0] > y[0, 0] for y in B] for x in A[:3]]
    with pytest.raises(TypeError, match="option 'sizes' is a list"):
        jaxsim.pairwise(A, measure=lambda x, y, sizes: 0.0, sizes=[1, 2])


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


@pytest.mark.parametrize("name", ["debiased_cka", "nbs"])
def test_like_layers_on_the_host_are_stacked_and_score_the_same(name):
    layers = related(20, (30,) * 5)
    a, b = layers[:3], layers[3:]
    inputs = gather_inputs(layer_sets(None, a=a, b=b), None, "flatten", -1, shift=True)
    stacks, _ = stacked(inputs, CallOptions(), may_merge_sides=name == "debiased_cka")
    assert [len(side) for side in stacks.sides] == ([1] if name == "debiased_cka" else [1, 1])
    close(jaxsim.pairwise(a, b, measure=name), reference.matrix(getattr(reference, name), a, b))
