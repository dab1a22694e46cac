"""PyTorch and JAX on one card. `test_torch_devices.py` checks what a CPU can of this."""

import copy
import os
import subprocess
import sys

import jax
import numpy as np
import pytest
from data import close, related, relative

import jaxsim
from benchmarks import reference
from jaxsim import capture, objectives

torch = pytest.importorskip("torch")
pytestmark = [
    pytest.mark.models,
    pytest.mark.skipif(jax.default_backend() != "gpu" or not torch.cuda.is_available(), reason="needs a GPU"),
]

from jaxsim.torch import RunningLoss  # noqa: E402

X, Y = related(512, (48, 64))
# Rounding the exact gradient to bfloat16 costs 1.7e-3, and to float16 2e-4.
GRADIENT_BOUNDS = {"float32": 1e-4, "bfloat16": 3e-3, "float16": 1e-3}


def on_the_card(x, dtype="float32"):
    return torch.tensor(x, device="cuda").to(getattr(torch, dtype))


def on_the_host(x):
    return x.detach().cpu().double().numpy()


@pytest.mark.parametrize("dtype", GRADIENT_BOUNDS)
@pytest.mark.parametrize("name", ["cka", "nbs"])
def test_a_loss_of_views_with_a_mask_on_the_host(name, dtype):
    leaf = on_the_card(X, dtype).requires_grad_()
    student = leaf[1:]
    teacher = on_the_card(Y.T, dtype).T[1:]
    keep = np.arange(511) % 7 > 0
    value = objectives.for_torch(getattr(objectives, f"{name}_loss"))(student, teacher, mask=torch.tensor(keep))
    (1024 * value).backward()  # as a GradScaler does
    x, y = on_the_host(student)[keep], on_the_host(teacher)[keep]
    assert value.is_cuda and leaf.grad.dtype == leaf.dtype
    close(value.item(), 1 - getattr(reference, name)(x, y), 2e-6)
    exact = -1024 * getattr(reference, f"{name}_gradient")(x, y)
    assert relative(on_the_host(leaf.grad)[1:][keep], exact) < GRADIENT_BOUNDS[dtype]


@pytest.mark.parametrize("on_a_side_stream", [False, True])
def test_jax_waits_for_what_pytorch_has_queued(on_a_side_stream):
    loss = objectives.for_torch(objectives.cka_loss)
    x, y = on_the_card(X), on_the_card(Y)
    student = torch.zeros_like(x, requires_grad=True)
    loss(student, y)
    large = torch.ones(8192, 8192, device="cuda")
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream() if on_a_side_stream else torch.cuda.default_stream()):
        for _ in range(4):
            large @ large
        student.data.copy_(x)
        value = loss(student, y)
        value.backward()
        close(value.item(), 1 - reference.cka(X, Y), 2e-6)
        assert relative(on_the_host(student.grad), -reference.cka_gradient(X, Y)) < 1e-4


@pytest.fixture
def nccl(tmp_path, monkeypatch):
    monkeypatch.setenv("NCCL_SOCKET_IFNAME", "lo")
    torch.distributed.init_process_group("nccl", f"file://{tmp_path / 'store'}", rank=0, world_size=1)
    yield torch.distributed.group.WORLD
    torch.distributed.destroy_process_group()


@pytest.mark.parametrize("in_a_group", [False, True])
def test_a_running_loss_resumes_from_a_checkpoint_on_the_host(in_a_group, request, tmp_path):
    group = request.getfixturevalue("nccl") if in_a_group else None
    student, teacher = on_the_card(X).requires_grad_(), on_the_card(Y)
    first = RunningLoss(group=group, refresh=1)
    first([student[:256]], [teacher[:256]])
    torch.save(first.state_dict(), tmp_path / "loss.pt")
    resumed = RunningLoss(group=group, refresh=1)
    resumed.load_state_dict(torch.load(tmp_path / "loss.pt", map_location="cpu"))
    value = resumed([student[256:]], [teacher[256:]])
    value.backward()
    assert value.is_cuda
    close(value.item(), 1 - reference.nbs(X, Y), 2e-6)
    assert relative(on_the_host(student.grad[256:]), -2 * reference.nbs_gradient(X, Y)[256:]) < 1e-4


def test_captured_layers_are_compared_and_trained_under_autocast():
    torch.manual_seed(0)
    teacher = torch.nn.Sequential(torch.nn.Linear(48, 32), torch.nn.Tanh()).cuda()
    student = torch.nn.Sequential(torch.nn.Linear(48, 32), torch.nn.Tanh()).cuda()
    x = on_the_card(X)
    targets = capture.torch(teacher, x)
    before = np.asarray(jaxsim.paired(capture.torch(student, x), targets))
    close(before[1], reference.cka(on_the_host(student(x)), on_the_host(teacher(x))), 2e-6)
    loss = objectives.for_torch(objectives.alignment_loss)
    optimiser = torch.optim.Adam(student.parameters(), 1e-2)
    for _ in range(50):
        with torch.autocast("cuda", torch.bfloat16), capture.hooks(student) as hidden:
            student(x)
        optimiser.zero_grad()
        loss(hidden, targets).backward()
        optimiser.step()
    assert before.max() < 0.95 < np.min(jaxsim.paired(capture.torch(student, x), targets))


def test_a_model_on_the_card_gives_the_samples_that_it_gives_on_the_host():
    transformers = pytest.importorskip("transformers")
    torch.manual_seed(0)
    model = transformers.GPT2Model(transformers.GPT2Config(n_embd=32, n_layer=2, n_head=2))
    tokeniser = transformers.AutoTokenizer.from_pretrained("openai-community/gpt2")
    texts = ["A text of a few words", "And another one, which is longer than the first"]
    expected, _ = jaxsim.pretrained.collect((model, tokeniser), texts=texts)
    found, _ = jaxsim.pretrained.collect((copy.deepcopy(model).cuda(), tokeniser), texts=texts)
    close(found["h.1"], expected["h.1"])


def test_jax_leaves_the_memory_to_pytorch():
    program = """
import torch, jaxsim
x = torch.randn(64, 4, device="cuda")
float(jaxsim.cka(x, x))
import jax
assert jax.devices()[0].memory_stats()["pool_bytes"] < 2**30
"""
    environment = {name: value for name, value in os.environ.items() if not name.startswith("XLA_PYTHON_CLIENT")}
    subprocess.run([sys.executable, "-c", program], env=environment, check=True)
