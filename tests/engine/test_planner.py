"""The planner: its choice of route, and the compiled memory against the limit."""

import re
import warnings
from functools import partial

import jax
import numpy as np
import pytest
from data import normal, shapes, slow

import jaxsim
from jaxsim import JaxsimWarning, objectives
from jaxsim._cli.main import size
from jaxsim._engine import driver
from jaxsim._engine.cross import CrossPlan
from jaxsim._engine.planner import make_plan
from jaxsim._engine.problem import ProblemShape
from jaxsim._engine.tiles import TilePlan
from jaxsim._hardware import hardware_of
from jaxsim._measures.registry import resolve


def planned(name, n, d, layers, **options):
    return make_plan(ProblemShape(resolve(name, {}), hardware_of([]), n, ((d,) * layers,) * 2, layers**2, **options))


def test_the_route_follows_the_shapes():
    assert type(planned("cka", 2048, 768, 13)) is type(planned("cka", 32, 200_000, 1)) is TilePlan
    assert type(planned("cka", 32_768, 768, 13)) is type(planned("cka", 100_000, 16, 1)) is CrossPlan


@pytest.mark.parametrize("hardware", ["cpu", "gpu", "tpu"])
@pytest.mark.parametrize("d", [4096, 6144, 8192])
def test_wide_models_keep_their_large_blocks(hardware, d, plan):
    plan(hardware)
    assert planned("nbs", 4 * d, d, 1).rows >= 1024 and planned("nbs", 2 * d, d, 32).rows >= 1024


def test_a_loss_leaves_the_devices_memory_to_the_model(plan):
    plan("gpu")
    assert planned("cka", 8192, 768, 4, derivative=True).entries * 4 < 2 << 30


def working_memory(f, *arguments):
    return jax.jit(f).lower(*arguments).compile().memory_analysis().temp_size_in_bytes


@pytest.mark.slow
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
        ("cca", 20_000, [256] * 3, 16),
        ("mutual_knn", 20_000, [64] * 2, 128),
        ("pwcca", 1024, [256] * 6, 16),
        ("rsa", 1024, [64] * 12, 32),
        ("heldout_r2", 20_480, [768] * 4, 64),
        ("heldout_r2", 20_480, [768] * 4, 1024),
        ("heldout_r2", 512, [5000, 64], 128),
        ("unit_matching", 20_000, [512] * 4, 16),
    ],
)
def test_memory_stays_under_the_limit(name, n, widths, mebibytes):
    def f(a, b, mask):
        return jaxsim.pairwise(a, b, measure=name, mask=mask, memory_limit=mebibytes << 20)

    assert working_memory(f, shapes(n, widths), shapes(n, widths), np.ones(n, bool)) <= mebibytes << 20


@pytest.mark.slow
@pytest.mark.parametrize(
    "hardware, name, n, widths, mebibytes",
    [
        ("cpu", "cka", 4096, [1024], 24),
        ("cpu", "nbs", 2048, [256] * 6, 32),
        ("gpu", "nbs", 2048, [256] * 6, 32),
        ("gpu", "ridge_cca", 1024, [256] * 4, 16),
    ],
)
def test_the_estimate_of_memory_bounds_the_program_with_a_margin(
    hardware, name, n, widths, mebibytes, plan, monkeypatch
):
    """The solvers' work decides these estimates. The margin is for the workspaces that a compiler does not report."""
    plan(hardware)
    plans = []
    monkeypatch.setattr(driver, "make_plan", lambda *arguments: plans.append(make_plan(*arguments)) or plans[-1])
    f = partial(jaxsim.pairwise, measure=name, memory_limit=mebibytes << 20)
    compiled = working_memory(f, shapes(n, widths), shapes(n, widths))
    assert 0.15 < compiled / (4 * plans[-1].entries) < 0.6


@pytest.mark.slow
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


@pytest.mark.parametrize(
    "reduce, shape, options",
    [
        ("mean", (512, 128, 768), {}),
        slow("mean", (512, 768, 128), {"feature_axis": 1}),
        slow("mean", (512, 13, 128, 768), {"layer_axis": 1}),
        slow("last", (512, 128, 768), {}),
        slow("tokens", (13, 512, 128, 768), {"layer_axis": 0}),
    ],
)
def test_pooling_stays_under_the_limit(reduce, shape, options):
    def f(layers, mask):
        return jaxsim.pairwise(layers, mask=mask, reduce=reduce, memory_limit=64 << 20, **options)

    x = jax.ShapeDtypeStruct(shape, "bfloat16")
    assert working_memory(f, x if len(shape) == 4 else [x] * 13, np.ones((512, 128), bool)) <= 64 << 20


@pytest.mark.filterwarnings("ignore:The derivative of")
@pytest.mark.parametrize("name", ["cka", "nbs", "rbf_cka"])
@pytest.mark.parametrize("derivative", [False, True])
def test_the_size_that_a_refusal_names_is_enough(name, derivative):
    with pytest.raises(ValueError, match="needs about") as refusal:
        planned(name, 2048, 768, 4, derivative=derivative, memory_limit=10_000)
    rounded, exact = re.search(r"about (.*) \((.*) bytes", str(refusal.value)).groups()
    for limit in (size(rounded), int(exact.replace(",", ""))):
        assert planned(name, 2048, 768, 4, derivative=derivative, memory_limit=limit).entries * 4 <= limit


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(
    "f",
    [
        jaxsim.rbf_cka,
        lambda x, y: jaxsim.gram.linear(x),
        lambda x, y: jaxsim.gram.rbf(x),
        lambda x, y: jaxsim.discrepancy([x], [y], memory_limit=2**20),
        lambda x, y: objectives.alignment_loss([x], [y], measure="rbf_cka"),
        lambda x, y: jaxsim.stats.permutation_test(
            *[x.reshape(1000, 10**4, -1)] * 2, key=jax.random.key(0), measure="rbf_cka", reduce="tokens"
        ),
    ],
)
def test_a_job_is_refused_before_its_input_is_read_or_copied(f, dtype, monkeypatch):
    monkeypatch.setattr("jaxsim._inputs.huge_rows._uneven_stacks", lambda *_: pytest.fail("The layers were read."))
    x = np.broadcast_to(dtype(1), (10**7, 10**4))  # 400 GB as float32
    with pytest.raises(ValueError, match="10,000,000 samples.* needs about"):
        f(x, x)


def test_a_gradient_larger_than_the_limit_is_reported():
    with pytest.warns(JaxsimWarning, match="keeps a few copies of the layers"):
        jax.eval_shape(jax.grad(lambda a: objectives.redundancy_loss(a, memory_limit=2**24)), shapes(4096, [256] * 8))


def test_a_job_that_cannot_fit_is_refused_while_tracing():
    with pytest.raises(ValueError, match="needs about .* but memory_limit allows 1.0 MiB"):
        jax.eval_shape(lambda a: jaxsim.pairwise(a, measure="nbs", memory_limit=2**20), shapes(4096, [4096] * 2))
    with pytest.raises(ValueError, match="rbf_cka with 200,000 samples"):
        jaxsim.rbf_cka(normal(200_000, 2), normal(200_000, 2))


def test_the_size_that_a_loss_names_is_enough_for_its_gradient():
    def gradient(limit):
        loss = partial(objectives.redundancy_loss, measure="nbs", memory_limit=limit)
        return jax.eval_shape(jax.grad(loss), shapes(1024, [96] * 5))

    with pytest.raises(ValueError, match="needs about") as refusal:
        gradient(2**15)
    with warnings.catch_warnings(action="ignore"):  # of the copies that a derivative keeps
        assert len(gradient(int(re.findall(r"\(([\d,]+) bytes", str(refusal.value))[0].replace(",", "")))) == 5
