"""The plans of GPUs and TPUs: their programs, and their errors under the simulated rounding of tensor cores."""

import re
import sys
from functools import partial
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from data import close, ignore_huge_rows, normal, related, relative, shapes
from lowering import check_lowering, lowered, precisions

import jaxsim
from benchmarks import precision, reference, rounding
from benchmarks.activations import synthetic
from benchmarks.programs import solvers_of, steps
from jaxsim import _hardware, objectives, streaming
from jaxsim._engine import run
from jaxsim._linalg import basics
from jaxsim._linalg.basics import ONE_PASS

LABELS = np.arange(80) % 3
OTHERS = {
    "align": jaxsim.align,
    "eigh": lambda x, y: jaxsim.nbs(x, y, method="eigh"),
    "svd": lambda x, y: jaxsim.nbs(x, y, method="svd"),
    "pairwise": lambda x, y: jaxsim.pairwise([x, y], measure="debiased_cka").values.sum(),
    "gram": lambda x, y: sum(jaxsim.gram.envelope(jaxsim.gram.linear(x), jaxsim.gram.rbf(y))[:3]),
    "stream": lambda x, y: streaming.compute(streaming.update(streaming.init([x, y]), [x, y]), measure="nbs").values,
    "interval": lambda x, y: jaxsim.stats.interval(x, y).low,
    "envelope": lambda x, y: jaxsim.envelope(x, y).tight_upper,
    "profile": lambda x, y: sum(map(jnp.sum, jax.tree.leaves(jaxsim.profile([x, y], LABELS)))),
}


@pytest.mark.slow
@pytest.mark.parametrize("hardware", ["gpu", "tpu"])
@pytest.mark.parametrize("name", OTHERS)
def test_the_other_functions_lower(name, hardware, plan):
    plan(hardware)
    check_lowering(OTHERS[name], hardware)


@pytest.mark.parametrize("n", [40, 400])
def test_the_defaults_need_no_eigh_and_no_svd(n, plan):
    plan("gpu")
    functions = jaxsim.cka, jaxsim.nbs, jaxsim.shape_distance, objectives.procrustes_loss
    text = lowered(lambda *a: [(f(*a), jax.grad(f, (0, 1))(*a)) for f in functions], "gpu", *shapes(n, (70, 100)))
    assert "geqrf" in text and "syev" not in text and "gesvd" not in text


@pytest.mark.parametrize("widths", [(70, 100), (70, 1000)], ids=str)
def test_the_nbs_loss_calls_no_solver_if_a_layer_is_narrow(widths, plan):
    plan("gpu")
    step = jax.jit(lambda *layers: jax.value_and_grad(objectives.nbs_loss)(*layers)).trace(*shapes(400, widths))
    assert not solvers_of(step.jaxpr.jaxpr, "cuda")


@pytest.mark.parametrize(
    "f, hardware, fast",
    [
        (jaxsim.cka, "gpu", {"bf16 x 3"}),
        (jaxsim.nbs, "gpu", {"bf16 x 3", "tf32 x 1"}),
        (jaxsim.nbs, "tpu", {"bf16 x 3"}),
        (jax.grad(jaxsim.nbs), "gpu", {"bf16 x 3"}),
    ],
)
def test_tensor_cores_unless_the_user_asks_for_full_precision(f, hardware, fast, plan, monkeypatch):
    plan(hardware)
    monkeypatch.setattr(jax, "device_count", lambda: 1)
    jax.clear_caches()
    assert precisions(lowered(f, hardware, *shapes(64, (900, 900)))) - {"highest"} == fast
    with jax.default_matmul_precision("highest"):
        assert precisions(lowered(f, hardware, *shapes(64, (900, 900)))) == {"highest"}


@pytest.mark.skipif(jax.device_count() == 1, reason="needs several devices: set JAX_PLATFORMS=cpu")
@pytest.mark.parametrize("f", [jaxsim.cka, jax.grad(objectives.cka_loss), jax.grad(objectives.nbs_loss)])
def test_with_several_devices_no_digit_rests_on_the_algorithm_of_a_product(f, plan):
    """Their compiler drops it, which leaves a single pass."""
    plan("gpu")
    jax.clear_caches()
    n = 64 if f is jaxsim.cka else 2000
    assert precisions(lowered(f, "gpu", *shapes(n, (900, 900)))) - {"highest"} == {"bf16 x 1"}


def test_three_passes_that_are_written_out():
    x, y = normal(2, 40, 40)
    one_pass = partial(rounding.product, algorithm=ONE_PASS, mode="rounded")
    assert relative(basics._in_three_passes(one_pass, x, y), x.astype(float) @ y) < 1e-5


def tensor_passes(f, *layers):
    """The operations on the tensor cores, in units of one XᵀY of the first layer with itself."""
    total = 0
    for step, times in steps(jax.jit(lambda *layers: f(*layers)).trace(*layers).jaxpr.jaxpr, "cuda"):
        if step.primitive.name == "dot_general" and step.params["precision"] == ONE_PASS:
            terms = np.prod([step.invars[0].aval.shape[i] for i in step.params["dimension_numbers"][0][0]])
            total += times * terms * step.outvars[0].aval.size
    return total / layers[0].size / layers[0].shape[1]


@pytest.mark.parametrize("dtype, passes", [("bfloat16", 6), ("float32", 10)])
def test_a_stream_takes_the_tensor_cores(dtype, passes, plan):
    plan("gpu")

    def stream(x, y):
        return streaming.update(streaming.init([x], [y]), [x], [y])

    assert tensor_passes(stream, *[jax.ShapeDtypeStruct((512, 128), dtype)] * 2) == passes
    assert tensor_passes(stream, *[jax.ShapeDtypeStruct((512, 64), dtype)] * 2) == 0


@pytest.mark.parametrize(
    "dtype, width, passes", [("bfloat16", 64, 10), ("float32", 64, 16 + 4), ("bfloat16", 4096, 6 + 4 * 5 / 8)]
)
def test_the_passes_of_a_cka_step(dtype, width, passes, plan):
    """Three products forward and two back, with the passes that `_linalg/contraction.py` lists.

    In float32 the trace repeats four backward passes, which XLA then merges. `benchmarks.compiled` checks that.
    """
    plan("gpu")
    layers = [jax.ShapeDtypeStruct((8 * width, width), dtype)] * 2
    assert tensor_passes(jax.value_and_grad(objectives.cka_loss), *layers) == passes
    with jax.default_matmul_precision("highest"):
        assert precisions(lowered(jax.value_and_grad(objectives.cka_loss), "gpu", *layers)) == {"highest"}


@pytest.mark.slow
@pytest.mark.parametrize(
    "dtypes", [("bfloat16", "bfloat16"), ("float32", "bfloat16"), ("bfloat16", "float32")], ids=str
)
@pytest.mark.parametrize("n", [24, 9001])
def test_both_modes_of_a_loss_on_tensor_cores(dtypes, n):
    """With fewer rows than features, and with a number of rows that no run divides."""
    x, y, dx = (z.astype(dtype) for z, dtype in zip(related(n, (48, 48, 48)), (*dtypes, dtypes[0]), strict=True))
    x, mask = x + x.dtype.type(20), np.arange(n) % 7 > 0
    loss = partial(objectives.cka_loss, mask=mask)
    with rounding.simulated("truncated sums"):
        value, gradients = jax.jit(jax.value_and_grad(loss, (0, 1)))(x, y)
        _, slope = jax.jit(lambda x, dx: jax.jvp(lambda x: loss(x, y), (x,), (dx,)))(x, dx)
    close(value, 1 - reference.cka(x[mask], y[mask]), 1e-5)
    exact = -reference.cka_gradient(x[mask], y[mask]), -reference.cka_gradient(y[mask], x[mask])
    for found, wanted in zip(gradients, exact, strict=True):
        assert relative(found[mask], wanted) < (1e-4 if found.dtype == np.float32 else 2**-8) and not found[~mask].any()
    close(slope, np.vdot(exact[0], dx[mask].astype(float)), 0, 5e-4)


def card(capability="9.0", kind="NVIDIA H100", gibibytes=60, used=0):
    stats = dict(bytes_limit=gibibytes << 30, bytes_in_use=used << 30)
    return SimpleNamespace(platform="gpu", compute_capability=capability, device_kind=kind, memory_stats=lambda: stats)


@pytest.mark.parametrize(
    "capability, kind, gibibytes, fast",
    [
        ("7.5", "Tesla T4", 12, False),
        ("8.0", "NVIDIA A100", 30, True),
        ("8.9", "NVIDIA GeForce RTX 4090", 18, False),
        ("8.9", "NVIDIA L40", 36, False),
        ("8.9", "NVIDIA L40S", 36, True),
        ("12.0", "NVIDIA RTX PRO 6000", 24, True),
    ],
)
def test_a_card_sets_the_budget_and_the_products(capability, kind, gibibytes, fast):
    hardware = _hardware._of_device(card(capability, kind, gibibytes), True)
    assert hardware.budget == gibibytes << 28 and bool(hardware.three_pass) == bool(hardware.one_pass) == fast


def test_memory_in_use_lowers_the_budget_in_few_steps():
    found = [_hardware._of_device(card(used=used), True) for used in range(60)]
    assert all(hardware.ceiling <= (60 - used) << 30 for used, hardware in enumerate(found))
    assert found[-1].capacity == 30 << 30
    assert found[30] is found[0] and len(set(found)) <= 6


def test_memory_that_pytorch_holds_lowers_the_budget(monkeypatch):
    cuda = SimpleNamespace(is_initialized=lambda: True, mem_get_info=lambda number: (10 << 30, 80 << 30))
    monkeypatch.setitem(sys.modules, "torch", SimpleNamespace(cuda=cuda))
    device = card()
    device.local_hardware_id = 0
    assert 5 << 30 < _hardware._of_device(device, True).ceiling <= 10 << 30


def test_running_out_of_memory_names_the_limit(monkeypatch):
    def exhausted(*_):
        raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Out of memory while trying to allocate 9 GiB.")

    monkeypatch.setattr(run, "_planned_scores", exhausted)
    with pytest.raises(jax.errors.JaxRuntimeError, match="memory_limit="):
        jaxsim.pairwise(related(20, (3, 4)))


@pytest.mark.parametrize("default", ["BF16_BF16_F32_X6", "TF32_TF32_F32_X3"])
def test_a_default_precision_with_more_digits_is_kept(default, plan):
    plan("gpu")
    with jax.default_matmul_precision(default):
        assert precisions(lowered(jaxsim.nbs, "gpu", *shapes(64, (900, 900)))) == {"highest"}


@pytest.mark.parametrize("measure, widths", [("nbs", [1200] * 3), ("cca", [200] * 3), ("sketched_cka", [300] * 3)])
def test_large_qrs_are_not_batched(measure, widths, plan):
    plan("gpu")
    text = lowered(lambda *layers: jaxsim.pairwise(layers, measure=measure), "gpu", *shapes(500, widths))
    assert "geqrf" in text and not re.search(r"geqrf_ffi\(.* : \(tensor<\d+x\d+x\d+x", text)


def test_nbs_takes_an_svd_only_up_to_32_wide(plan):
    plan("gpu")
    assert "gesvd" not in lowered(jaxsim.nbs, "gpu", *shapes(32, (48, 48)))
    assert "gesvd" in lowered(jaxsim.nbs, "gpu", *shapes(32, (64, 64)))


def test_rocm_takes_the_accurate_svd(plan):
    plan("gpu")
    text = jax.jit(lambda *x: jaxsim.cca(*x)).trace(*shapes(80, (40, 40))).lower(lowering_platforms=("rocm",)).as_text()
    assert "gesvd_ffi" in text and "gesvdj" not in text


def test_sixteen_neighbours_ask_for_no_more(plan):
    plan("gpu")
    text = lowered(partial(jaxsim.label_order, labels=LABELS), "gpu", *shapes(80, (7,)))
    assert set(re.findall(r"top_k\(.*k = (\d+)", text)) == {"16"}


@pytest.mark.parametrize("platforms, expected", [(None, True), ("cuda,cpu", True), ("cuda", False)])
def test_a_progress_bar_needs_the_cpu_backend(platforms, expected, monkeypatch):
    monkeypatch.setattr(_hardware, "jax", SimpleNamespace(config=SimpleNamespace(jax_platforms=platforms)))
    assert _hardware.can_call_back() == expected


def test_an_unknown_hardware_is_refused(plan):
    plan("cuda")
    with pytest.raises(ValueError, match="JAXSIM_HARDWARE must be cpu, gpu or tpu"):
        jaxsim.cka(*normal(2, 8, 3))


@pytest.mark.parametrize("preset, bits", [("TF32_TF32_F32", 11), ("BF16_BF16_F32_X3", 16)])
def test_the_simulation_loses_what_the_hardware_would(preset, bits):
    x = np.abs(normal(32, 4096))
    rounded, truncated, sums = (
        rounding.product(x, x.T, jax.lax.DotAlgorithmPreset[preset], mode) / (x.astype(float) @ x.T) - 1
        for mode in rounding.MODES
    )
    assert abs(rounded.mean()) < 2.0 ** -(bits + 5) and 2.0 ** -(bits + 1) < -truncated.mean() < 2.0 ** -(bits - 2)
    close(np.mean(sums - truncated), -4096 / 8 * 2.0**-25, 0, 0.6)


@pytest.mark.parametrize(
    "n, mode, hardware",
    [
        pytest.param(96, "truncated sums", "gpu", marks=pytest.mark.slow),
        *(pytest.param(n, mode, "gpu", marks=pytest.mark.slow) for n in (200, 1000) for mode in rounding.MODES),
        pytest.param(1000, "truncated sums", "tpu", marks=pytest.mark.slow),
    ],
)
@ignore_huge_rows
def test_errors_on_tensor_cores(n, mode, hardware):
    errors = precision.Errors(*(synthetic(n, [min(256, 2 * n)] * 2, seed) for seed in (0, 1)))
    with rounding.simulated(mode, hardware):
        found = errors()
    assert all(found[name] < bound for name, bound in precision.BOUNDS.items()), found
