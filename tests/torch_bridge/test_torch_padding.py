"""Batches of many lengths, which the built-in losses pad to a few sizes."""

from functools import partial

import jax
import numpy as np
import pytest
from data import close, compilations, related, relative

from benchmarks import reference
from jaxsim import objectives, streaming

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.models

X, Y = (layer.reshape(5, 11, -1) for layer in related(55, (3, 4)))
MASK = np.arange(11)[None] < np.array([[11], [4], [9], [7], [10]])
WEIGHTS = np.float32(1 + np.arange(55) % 3)


def as_tensors(tree):
    return jax.tree.map(lambda x: torch.tensor(x) if isinstance(x, np.ndarray) else x, tree)


def assert_padding_changes_nothing(loss, x, y, **options):
    """The first batch, which is never padded, has other sizes."""
    wrapped = objectives.for_torch(loss)
    wrapped.padding.first_shapes[True] = (6, 12) if x.ndim > 2 else (60,)
    student = torch.tensor(x, requires_grad=True)
    value = wrapped(student, torch.tensor(y), **as_tensors(options))
    value.backward()
    expected, gradient = jax.jit(jax.value_and_grad(lambda x: loss(x, y, **options)))(x)
    close(value.item(), expected, 2e-6)
    assert relative(student.grad, gradient) < 2e-5


@pytest.mark.parametrize(
    "options",
    [
        dict(reduce="tokens", mask=MASK.ravel(), sample_weight=WEIGHTS),
        dict(reduce="last", mask=np.arange(5) != 2),
        dict(reduce="mean", mask=MASK, sample_weight=WEIGHTS[:5]),
        dict(per_example=True, sample_weight=WEIGHTS[:5]),
    ],
    ids=lambda options: options.get("reduce", "per_example"),
)
def test_each_way_to_reduce(options):
    assert_padding_changes_nothing(objectives.cka_loss, X, Y, **options)


def test_stacks_with_their_features_first():
    x, y = (np.stack([z, z**2], axis=1).swapaxes(2, 3) for z in (X, Y))
    assert_padding_changes_nothing(objectives.alignment_loss, x, y, reduce="tokens", layer_axis=1, feature_axis=1)


def test_two_lengths_share_only_their_samples():
    assert_padding_changes_nothing(objectives.cka_loss, X, Y[:, :7], reduce="mean")


def test_a_function_that_takes_no_mask_gets_no_padding():
    x, y = X.reshape(1, 55, 3), Y.reshape(1, 55, 4)
    measure = lambda x, y: (x[:, 0] * y[:, 0]).mean()  # noqa: E731
    assert_padding_changes_nothing(objectives.alignment_loss, x, y, measure=measure, layer_axis=0)


def test_lengths_that_would_be_padded_alike_are_still_refused():
    loss = objectives.for_torch(partial(objectives.cka_loss, reduce="tokens"))
    x, y = torch.tensor(X, requires_grad=True), torch.tensor(Y)
    loss(x, y)
    with pytest.raises(ValueError, match="needs the same positions"):
        loss(x[:, :9], y[:, :8])
    with pytest.raises(ValueError, match=r"the mask has shape \(5, 8\)"):
        loss(x[:, :9], y[:, :9], mask=torch.tensor(MASK[:, :8]))
    with pytest.raises(ValueError, match="so 3 samples"):
        loss(x[:4], y[:3])
    with pytest.raises(ValueError, match="must be told what a sample is"):
        loss(x.repeat(2, 1, 1)[:, :4], y.repeat(2, 1, 1)[:, :4], reduce=None)


def test_a_share_of_a_whole_batch():
    whole = objectives.whole_batch(streaming.accumulate([dict(a=[X], b=[Y])], reduce="tokens"))
    student, teacher = torch.tensor(X, requires_grad=True), torch.tensor(Y)

    def add_share(part):
        objectives.for_torch(whole)([student[:, part]], [teacher[:, part]]).backward()

    add_share(np.s_[:4])
    with compilations() as programs:
        add_share(np.s_[4:])
    assert not programs
    assert relative(student.grad.reshape(55, 3), -reference.cka_gradient(X.reshape(55, 3), Y.reshape(55, 4))) < 1e-5


@pytest.mark.parametrize("as_module", [False, True], ids=["for_torch", "RunningLoss"])
def test_many_lengths_need_few_programs(as_module):
    from jaxsim.torch import RunningLoss

    options = dict(measure="cka", reduce="tokens", drop_outliers=False)
    loss = objectives.for_torch(partial(objectives.alignment_loss, **options))
    if as_module:
        loss = RunningLoss(**options)

    def train(lengths):
        for length in lengths:
            x = torch.randn(4, length, 3, requires_grad=True)
            loss([x], [x.detach() ** 2], mask=torch.ones(4, length, dtype=int)).backward()

    with compilations() as programs:
        train([77] * 3)
        assert len(programs) <= 1 + as_module  # One more program makes the empty state.
        train(np.linspace(5, 512, 200, dtype=int).tolist())
    assert len(programs) <= 7
