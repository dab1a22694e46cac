"""Tensors on GPUs. Where there is none, a CPU's tensors give a card's answers: DLPack works for them too."""

from contextlib import contextmanager

import jax
import numpy as np
import pytest
from data import close

import jaxsim
from benchmarks import reference
from jaxsim import JaxsimWarning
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
    with pytest.warns(JaxsimWarning, match="JAX does not run, .* the extra 'cuda'"):
        assert isinstance(arrays.as_activations(torch.ones(8, 4), "x"), np.ndarray)
