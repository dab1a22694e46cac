"""Pooled losses in PyTorch: micro-batches, running moments, and the ranks of a process group."""

import io
from pathlib import Path

import jax
import numpy as np
import pytest
from data import close, compilations, related, relative, running_ranks
from pretrained import BERT, states

from benchmarks import reference
from jaxsim import JaxsimWarning, objectives, streaming

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.models

X, Y = related(40, (5, 6))


@pytest.mark.parametrize("as_argument", [False, True])
def test_shares_accumulate_and_a_new_whole_compiles_nothing(as_argument):
    share = objectives.for_torch(lambda whole, x, y: whole(x, y))

    def step(x):
        student = torch.tensor(x, requires_grad=True)
        batches = [([student[part]], [torch.tensor(Y[part])]) for part in (np.s_[:20], np.s_[20:])]
        whole = objectives.whole_batch(streaming.accumulate(dict(a=a, b=b) for a, b in batches))
        for batch in batches:
            (share(whole, *batch) if as_argument else objectives.for_torch(whole)(*batch)).backward()
        assert relative(student.grad, -reference.cka_gradient(x, Y)) < 1e-5

    step(X)
    with compilations() as programs:
        step(X**2)
    assert not programs


def test_a_running_state_goes_through_steps_and_a_checkpoint():
    running = objectives.for_torch(objectives.running_loss, has_aux=True)
    student, teacher = torch.tensor(X, requires_grad=True), torch.tensor(Y)
    empty = objectives.running_init([student], [teacher])
    _, state = running(empty, [student[:20]], [teacher[:20]])
    torch.save(list(map(torch.from_dlpack, jax.tree.leaves(state))), file := io.BytesIO())
    state = jax.tree.unflatten(jax.tree.structure(empty), torch.load(io.BytesIO(file.getvalue())))
    value, state = running(state, [student[20:]], [teacher[20:]])
    value.backward()
    close([value.item(), 1 - state.scores["0"].item()], 1 - reference.nbs(X, Y))
    assert relative(student.grad[20:], -2 * reference.nbs_gradient(X, Y)[20:]) < 1e-5
    with compilations() as programs:
        running(state, [student[20:]], [teacher[20:]])
    assert not programs


@pytest.mark.timeout(600)
def test_two_ranks_give_the_one_process_gradient(tmp_path):
    """One rank has 300 tokens and the other 724; and then one has none."""
    from two_ranks import RANKS, results

    x, y = (states(BERT)[i][:1024, :128] for i in (4, 6))
    np.save(tmp_path / "layers.npy", [x, y])
    with running_ranks(Path(__file__).with_name("two_ranks.py"), tmp_path, RANKS):
        expected = results(x, y, None)
    for rank in range(RANKS):
        by_cut = torch.load(tmp_path / f"{rank}.pt")
        assert by_cut[300].keys() == expected.keys()
        for name, (value, gradient) in (*by_cut[0].items(), *by_cut[300].items()):
            close(value, expected[name][0])
            assert relative(gradient, expected[name][1].numpy()) < 1e-5


@pytest.fixture
def group():
    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    yield torch.distributed.group.WORLD
    torch.distributed.destroy_process_group()


@pytest.mark.parametrize("dtype", [torch.bool, torch.int64, torch.float32])
def test_a_rank_without_rows_may_have_a_mask(group, dtype):
    x = torch.zeros(0, 12, 16, requires_grad=True)
    loss = objectives.for_torch(objectives.alignment_loss, group=group)
    assert loss([x], [x.detach()], mask=torch.ones(0, 12, dtype=dtype), reduce="tokens") == 1


def test_a_group_never_gives_the_local_loss(group):
    x, y = torch.tensor(X, requires_grad=True), torch.tensor(Y)
    compiled = jax.jit(objectives.cka_loss)
    compiled(X, Y)
    whole = objectives.whole_batch(streaming.init([X], [Y]))
    for loss, message in (
        (lambda x, y: objectives.cka_loss(x, y) + compiled(x, y), "not inside jit"),
        (lambda x, y: x.sum(), "calls no loss"),
        (objectives.gram_loss, "gram_mse needs their rows"),
        (lambda x, y: objectives.cka_loss(x[None], y[None], per_example=True), "give no group"),
        (lambda x, y: whole([x], [y]), "takes no group"),
    ):
        with pytest.raises(ValueError, match=message):
            objectives.for_torch(loss, group=group)(x, y)
    with pytest.warns(JaxsimWarning, match="too wide for 4 samples"):
        objectives.for_torch(objectives.alignment_loss, group=group)([x[:4]], [y[:4]], measure="linear_r2")
    with pytest.raises(TypeError, match="must be a process group"):
        objectives.for_torch(objectives.cka_loss, group="world")
