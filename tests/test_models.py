"""Real activations, and PyTorch as a source of arrays."""

from functools import partial
from itertools import pairwise

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from data import close, ignore_huge_rows, relative
from pretrained import BERT, DISTILGPT2, GPT2, states

import jaxsim
from benchmarks import losses, precision, reference, rounding, small_batches, spikes
from jaxsim import objectives, streaming

# GPT-2's huge tokens stay in, since they are what makes it hard for float32.
pytestmark = [pytest.mark.models, pytest.mark.large, ignore_huge_rows]


def sets(model, n):
    layers = [x[:n] for x in states(model)]
    return layers[0:13:4], layers[3:13:6]


@pytest.mark.parametrize("name, bound", [("cka", 2e-6), ("nbs", 5e-6)])
def test_gpt2_against_distilgpt2(name, bound, plan):
    """An accelerator's iteration is slow on a CPU, so its plan gets every third layer."""
    a, b = ([x[:1024] for x in states(model)] for model in (GPT2, DISTILGPT2))
    expected = reference.matrix(getattr(reference, name), a, b)
    for hardware, layers in (("cpu", np.s_[:]), ("gpu", np.s_[::3])):
        plan(hardware)
        close(jaxsim.pairwise(a[layers], b[layers], measure=name), expected[layers, layers], bound, 0)


def test_the_sketch(plan):
    a, b = states(GPT2)[0::6], states(BERT)[3::6]
    expected = reference.matrix(reference.sketched_cka, a, b)
    for hardware in ("cpu", "gpu"):
        plan(hardware)
        close(jaxsim.pairwise(a, b, measure="sketched_cka"), expected, 3e-3, 0)


@pytest.mark.parametrize("n", [300, 1024, 5000])
def test_values(n):
    for a, b in (sets(GPT2, n), sets(BERT, n)):
        close(jaxsim.pairwise(a, b), reference.matrix(reference.cka, a, b), 3e-6, 0)
        k, l = ((reference.u_center(reference.gram(x)) for x in side) for side in (a, b))
        close(jaxsim.pairwise(a, b, measure="debiased_cka"), reference.matrix(reference.cosine, k, list(l)), 3e-6, 0)
        expected = reference.matrix(reference.nbs, a, b)
        for method in ("auto", "eigh", "svd", "polar"):
            close(jaxsim.pairwise(a, b, measure="nbs", method=method), expected, 1e-5, 0)


@pytest.mark.parametrize(
    "name, bound",
    [
        ("svcca", 1e-6),
        ("pwcca", 2e-3),
        ("ridge_cca", 2e-6),
        ("gulp", 2e-5),
        ("rsa", 1e-6),
        ("cknna", 2e-3),
        ("distance_correlation", 1e-5),
        ("gram_mse", 1e-6),
        ("row_cosine", 1e-6),
        ("unit_matching", 1e-6),
    ],
)
def test_the_other_families(name, bound):
    x, *others = (states(model)[i][:2048] for model, i in ((GPT2, 3), (GPT2, 4), (BERT, 6)))
    close(jaxsim.pairwise([x], others, measure=name), reference.matrix(getattr(reference, name), [x], others), bound, 0)


@pytest.mark.parametrize("n", [512, 4096])
@pytest.mark.parametrize("model", [GPT2, BERT])
def test_heldout_r2_against_refitting(model, n):
    x, y, groups = states(model)[3][:n], states(model)[9][:n], np.arange(n) // 128
    close(
        jaxsim.pairwise([x], [y] * 7, measure="heldout_r2", groups=groups),
        reference.heldout_r2(x, y, groups=groups),
        1e-5,
        0,
    )


def test_heldout_r2_of_one_sequence_with_its_huge_first_token():
    rows = np.r_[0, np.flatnonzero(np.arange(1024) % 128)]
    x, y, groups = states(GPT2)[6][rows], states(GPT2)[5][rows, :64], np.arange(len(rows)) // 64
    close(
        jaxsim.heldout_r2(x[:, 200:500], y, groups=groups),
        reference.heldout_r2(x[:, 200:500], y, groups=groups),
        1e-4,
        0,
    )


@pytest.mark.parametrize("power", [1, 2])
def test_effective_rank(power):
    layers = [states(model)[6][:2048] for model in (GPT2, BERT)]
    close(jaxsim.effective_rank(layers, power=power), [reference.effective_rank(x, power) for x in layers], 0, 5e-6)


@pytest.mark.parametrize("n", [256, 1024])
@pytest.mark.parametrize("model", [GPT2, BERT])
def test_nbs_gradient(model, n):
    for i, j in ((3, 9), (6, 12), (1, 2)):
        x, y = states(model)[i][:n], states(model)[j][:n]
        assert relative(jax.grad(jaxsim.nbs)(x, y), reference.nbs_gradient(x, y)) < 1e-4


def test_the_streamed_nbs_gradient():
    def streamed(x, y):
        state = streaming.update(streaming.init([x], [y]), [x[:1024]], [y[:1024]])
        return streaming.compute(streaming.update(state, [x[1024:]], [y[1024:]]), measure="nbs").values[0, 0]

    x, y, gradient = states(GPT2)[6][:2048], states(BERT)[6][:2048], jax.jit(jax.grad(streamed))
    assert relative(gradient(x, y), reference.nbs_gradient(x, y)) < 5e-5


@pytest.mark.parametrize("name, bound", [("cka", 1e-4), ("nbs", 1e-3)])
def test_the_shares_of_ragged_micro_batches(name, bound):
    parts = [slice(*ends) for ends in pairwise((0, 1, 300, 512, 1024, 1500, 2048))]
    for i, j in ((3, 6), (6, 12)):
        x, y = states(DISTILGPT2)[i][:2048], states(GPT2)[j][:2048]
        whole = objectives.whole_batch(streaming.accumulate(dict(a=[x[p]], b=[y[p]]) for p in parts), measure=name)
        share = jax.value_and_grad(lambda x, y, whole=whole: whole([x], [y]))
        values, gradients = zip(*(share(x[p], y[p]) for p in parts), strict=True)
        close(sum(values), 1 - getattr(reference, name)(x, y), 2e-6)
        assert relative(np.concatenate(gradients), -getattr(reference, f"{name}_gradient")(x, y)) < bound


def test_a_running_loss_learns_more_from_32_tokens_a_step():
    train = partial(small_batches.trained, small_batches.from_bert(states(BERT), 32, 8), "nbs", 32, 1500)
    assert train(running=True).score > train(running=False).score + 0.05


def vit_states():
    """On two photographs that come with scikit-learn, and their mirror images."""
    import torch
    from sklearn.datasets import load_sample_images
    from transformers import AutoModel

    images = torch.tensor(np.stack(load_sample_images().images)).permute(0, 3, 1, 2) / 127.5 - 1
    images = torch.nn.functional.interpolate(torch.cat([images, images.flip(3)]), 224, mode="area")
    with torch.no_grad():
        output = AutoModel.from_pretrained("google/vit-base-patch16-224")(images, output_hidden_states=True)
    return [x.flatten(0, 1).numpy() for x in output.hidden_states]


@pytest.mark.parametrize("name, bound", [("cka", 1e-5), ("nbs", 1e-3)])
def test_the_default_losses_are_the_formula_on_the_ordinary_rows(name, bound):
    def first_step(x, y):
        return objectives.running_loss(objectives.running_init([x], [y], measure=name), [x], [y])[0]

    running = jax.jit(first_step)
    aligning = jax.jit(jax.value_and_grad(lambda x, y: objectives.alignment_loss([x], [y], measure=name)))
    vit = vit_states()
    for x, y, has_outliers in (
        (states(DISTILGPT2)[3], states(GPT2)[6], True),
        (vit[4], vit[9], True),
        (states(BERT)[4], states(BERT)[6], False),
    ):
        x, y = x[: len(vit[0]), :512], y[: len(vit[0])]
        keep = ~reference.outliers(x, y)
        assert keep.all() != has_outliers
        value, gradient = aligning(x, y)
        close([value, running(x, y)], 1 - getattr(reference, name)(x[keep], y[keep]), 2e-6)
        assert relative(gradient[keep], -getattr(reference, f"{name}_gradient")(x[keep], y[keep])) < bound
        assert not gradient[~keep].any()


def test_a_running_loss_recovers_on_bert():
    x, y = (states(BERT)[i][:, :256] for i in (4, 6))
    steps = spikes.recovery(spikes.SPIKES | spikes.LASTING, x, y, before=100, after=350)
    assert all(steps[name] <= 10 for name in spikes.SPIKES) and max(steps.values()) <= 300


def test_one_first_token_scaled_by_100():
    mask = (np.arange(4096) % 128 > 0) | (np.arange(4096) == 0)
    x, y = (states(GPT2)[i][:4096] * np.float32([100] + [1] * 4095)[:, None] for i in (3, 9))
    close(jaxsim.debiased_cka(x, y, mask=mask), reference.debiased_cka(x[mask], y[mask]))


@pytest.mark.parametrize("n, mode", [(128, "truncated"), (128, "truncated sums"), (1024, "rounded")])
def test_errors_on_tensor_cores(n, mode):
    errors = precision.Errors(*([states(model)[6][:n]] for model in (GPT2, BERT)))
    with rounding.simulated(mode):
        found = errors()
    assert all(found[name] < bound for name, bound in precision.BOUNDS.items()), found


@pytest.mark.parametrize("name", losses.LOSSES)
def test_the_losses(name):
    """One sequence has one huge token, and these two layers are so alike that the gradient's terms cancel."""
    for n in (128, 1024):
        value, gradient, _ = losses.errors_of(name, states(DISTILGPT2)[3][:n], states(GPT2)[6][:n])
        assert value < 2e-6 and gradient < (1e-3 if name == "nbs" and n > 768 else 1e-4)


def test_the_nbs_loss_on_tensor_cores_at_its_full_width():
    """The iteration needs its first step at full precision here."""
    x, y = states(DISTILGPT2)[3][:2048], states(GPT2)[6][:2048]
    with rounding.simulated("truncated sums"):
        value, gradient, bound = losses.errors_of("nbs", x, y)
    assert value < losses.VALUE_BOUND and gradient < bound


@pytest.mark.parametrize("dtype", [np.float32, jnp.bfloat16])
@pytest.mark.parametrize("name", ["cka", "nbs"])
def test_the_losses_on_tensor_cores(name, dtype):
    """The widest 128 units hold GPT-2's huge entries. Each sequence is taken several times, for sums in many runs."""

    def layer(model, index):
        x = states(model)[index]
        return np.tile(x[:, np.argsort(-x.var(axis=0))[:128]], (4, 1))

    close_pair = layer(DISTILGPT2, 3), layer(GPT2, 6)
    with rounding.simulated("truncated sums"):
        for pair in (close_pair, map(losses.with_mean, close_pair), (layer(GPT2, 12), layer(BERT, 12))):
            value, gradient, bound = losses.errors_of(name, *(x.astype(dtype) for x in pair))
            assert value < losses.VALUE_BOUND and gradient < bound


def test_the_pooled_losses_on_tensor_cores():
    """A first running step is the plain loss."""
    x, y = (losses.with_mean(states(model)[6][:, :128]).astype(jnp.bfloat16) for model in (GPT2, BERT))

    def first_step(name, x):
        state = objectives.running_init([x], [y], measure=name, drop_outliers=False)
        return objectives.running_loss(state, [x], [y])[0]

    with rounding.simulated("truncated sums"):
        whole = objectives.whole_batch(streaming.accumulate([dict(a=[x], b=[y])]))
        steps = [("cka", partial(first_step, "cka")), ("nbs", partial(first_step, "nbs"))]
        found = [(name, *jax.value_and_grad(f)(x)) for name, f in (*steps, ("cka", lambda x: whole([x], [y])))]
    for name, value, gradient in found:
        exact = -getattr(reference, f"{name}_gradient")(x, y)
        close(value, 1 - getattr(reference, name)(x, y), losses.VALUE_BOUND)
        assert relative(gradient, exact) < 2 * relative(exact.astype(x.dtype), exact)


def test_bounds_and_streaming():
    a, b = sets(GPT2, 2048)
    e = jaxsim.discrepancy(a, b).envelope
    assert np.diff([e.lower, e.tight_lower, e.nbs, e.tight_upper, e.upper], axis=0).min() > -1e-4
    assert np.all(e.sqrt_cka <= e.nbs + 1e-4) and e.rank_y.min() == 768
    batches = (dict(a=[x[i : i + 100] for x in a], b=[y[i : i + 100] for y in b]) for i in range(0, 2048, 100))
    state = jaxsim.streaming.accumulate(batches)
    for name in ("cka", "nbs"):
        close(jaxsim.streaming.compute(state, measure=name), reference.matrix(getattr(reference, name), a, b), 5e-6, 0)


def test_influence_points_at_the_first_tokens():
    x, y = states(GPT2)[3][:512], states(GPT2)[9][:512]
    influence = np.asarray(jaxsim.stats.influence(x, y))
    assert sorted(influence.argsort()[-4:]) == [0, 128, 256, 384]
    close(influence[0], reference.cka(x, y) - reference.cka(x[1:], y[1:]), 2e-6)


def test_tensors_and_capture():
    import torch

    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(4, 6), torch.nn.ReLU(inplace=True), torch.nn.LSTM(6, 3))
    x = torch.randn(20, 4, requires_grad=True)
    layers = jaxsim.capture.torch(model, x)
    assert list(layers) == ["0", "1", "2"] and layers["0"].min() < 0 and layers["2"].shape == (20, 3)
    assert not model[0]._forward_hooks
    half = x.bfloat16()
    close(jaxsim.cka(half, layers["1"]), reference.cka(half.detach().float().numpy(), layers["1"].numpy()))
    with pytest.raises(ValueError, match="nearest names are: '1'"):
        jaxsim.capture.torch(model, x, layers="11")
