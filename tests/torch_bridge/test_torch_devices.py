"""Tensors on GPUs. Where there is none, a CPU's tensors give a card's answers: DLPack works for them too."""

import os
from contextlib import contextmanager
from types import SimpleNamespace

import jax
import numpy as np
import pytest
from data import close

import jaxsim
from benchmarks import reference
from jaxsim import JaxsimWarning, objectives
from jaxsim._inputs import arrays, tensors
from jaxsim._inputs.leaves import common_device

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.models


@pytest.fixture
def exported(monkeypatch):
    """Every tensor claims to be on a card. The list gains each export's address, and whether its card was current."""
    exports = []
    current = []
    export = torch.Tensor.__dlpack__

    @contextmanager
    def device_of(x):
        current.append(x.data_ptr())
        yield
        current.pop()

    def recorded(x, **options):
        exports.append((x.data_ptr(), current == [x.data_ptr()]))
        return export(x, **options)

    monkeypatch.setattr(torch.Tensor, "is_cuda", True)
    monkeypatch.setattr(torch.Tensor, "__dlpack__", recorded)
    monkeypatch.setattr(torch.cuda, "device_of", device_of)
    monkeypatch.setattr(tensors, "has_gpu", lambda number: True)
    return exports


def test_a_tensor_on_a_gpu_keeps_its_dtype_and_may_be_overwritten(request):
    x = torch.randn(8, 40, generator=torch.Generator().manual_seed(0)).bfloat16()
    expected = x.T.float().numpy()
    if torch.cuda.is_available() and jax.default_backend() == "gpu":
        x = x.cuda()
    else:
        request.getfixturevalue("exported")
    for tensor in (x.T.contiguous().requires_grad_(), x.T):
        close(
            jax.jit(lambda y, tensor=tensor: jaxsim.cka(tensor, y))(expected**2), reference.cka(expected, expected**2)
        )
        found = arrays.as_activations(tensor, "x")
        tensor.detach().zero_()
        assert isinstance(found, jax.Array) and found.dtype == "bfloat16" and np.array_equal(found, expected)


def test_it_is_exported_from_its_own_card_and_stays_there(exported):
    with jax.default_device(jax.devices()[-1]):
        found = arrays.as_activations(torch.ones(8, 4), "x")
    assert found.devices() == {jax.devices("cpu")[0]} and [is_current for _, is_current in exported] == [True]


def test_a_view_at_an_offset_is_copied(exported):
    view = torch.arange(100.0)[1:]
    assert np.array_equal(tensors.borrowed(view), view) and exported[0][0] != view.data_ptr()


def test_pinned_memory_is_copied(monkeypatch):
    x = torch.ones(64, 4)
    assert tensors.borrowed(x).unsafe_buffer_pointer() == x.data_ptr()
    monkeypatch.setattr(torch.Tensor, "is_pinned", lambda tensor: tensor.data_ptr() == x.data_ptr())
    assert tensors.borrowed(x).unsafe_buffer_pointer() != x.data_ptr()


def test_a_mask_on_the_host_joins_the_layers_on_their_card(monkeypatch):
    monkeypatch.setattr(torch.Tensor, "is_cuda", property(lambda x: x.is_meta))
    monkeypatch.setattr(tensors, "has_gpu", lambda number: True)
    assert common_device([torch.ones(3), torch.ones(3, device="meta")]) == torch.device("meta")


def test_the_way_through_the_host_draws_a_warning(exported, monkeypatch):
    monkeypatch.setattr(tensors, "has_gpu", lambda number: False)
    with pytest.warns(JaxsimWarning, match="JAX does not run, .* the extra 'cuda13'"):
        assert isinstance(arrays.as_activations(torch.ones(8, 4), "x"), np.ndarray)


def test_jax_leaves_the_memory_and_the_other_cards_to_pytorch(exported, monkeypatch):
    settings = {"jax_cuda_visible_devices": "all"}
    monkeypatch.setattr(jax.config, "read", settings.get)
    monkeypatch.setattr(jax.config, "update", settings.__setitem__)
    monkeypatch.setattr(os, "environ", {"LOCAL_RANK": "3"})
    for card in (3, 0):
        common_device([SimpleNamespace(is_cuda=True, get_device=lambda card=card: card, device=None)])
        assert os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] == "false" and settings["jax_cuda_visible_devices"] == "3"
    monkeypatch.setattr(os, "environ", {"XLA_PYTHON_CLIENT_MEM_FRACTION": "0.2"})
    common_device([torch.ones(3)])
    assert len(os.environ) == 1


def test_a_gradient_is_copied_before_jax_gets_its_buffer_back(exported, monkeypatch):
    from jaxsim._torch.autograd import to_torch

    waits = []
    monkeypatch.setattr(torch.cuda, "current_stream", lambda _: SimpleNamespace(synchronize=lambda: waits.append(1)))
    gradient = jax.numpy.ones(64)
    assert to_torch(gradient, torch.device("cpu")).data_ptr() != gradient.unsafe_buffer_pointer() and waits


def test_the_layers_choose_the_device_and_not_a_state(monkeypatch):
    from jaxsim._torch import autograd

    x = torch.randn(8, 3)
    state = jax.tree.map(torch.from_dlpack, objectives.running_init([x], [x], measure="cka"))
    firsts = []
    monkeypatch.setattr(autograd, "common_device", lambda tensors: firsts.append(tensors[0].shape) or "cpu")
    with torch.no_grad():
        objectives.for_torch(objectives.running_loss, has_aux=True)(state, [x], [x])
    assert firsts == [x.shape]
