"""`RunningLoss`, the module that holds a running state."""

import copy
import io
import json
import subprocess
import sys
from functools import partial

import numpy as np
import pytest
from data import close, related, relative

from benchmarks import reference

torch = pytest.importorskip("torch")
safetensors = pytest.importorskip("safetensors.torch")
pytestmark = pytest.mark.models

from torch.utils.checkpoint import checkpoint  # noqa: E402

from jaxsim.torch import RunningLoss  # noqa: E402

X, Y = (torch.tensor(layer).reshape(4, 24, -1) for layer in related(96, (5, 6)))


def holder(**options):
    loss = RunningLoss(**dict(reduce="tokens", pairs=[("block", -1)]) | options)
    return torch.nn.ModuleDict({"head": torch.nn.Linear(2, 2), "loss": loss})


def step(model, part):
    """The loss and the gradient for these positions."""
    student = X[:, part].clone().requires_grad_()
    value = model["loss"]({"unused": student[..., :2], "block": student}, [Y[:, part] ** 2, Y[:, part]])
    value.backward()
    return value.item(), student.grad


def saved(model):
    return model.state_dict()["loss._extra_state"]


@pytest.fixture(scope="module")
def started():
    model = holder()
    step(model, np.s_[:14])
    return model


def test_it_starts_itself_and_pools_its_batches():
    model = holder()
    assert model["loss"].scores is None
    step(model, np.s_[:14])
    value, gradient = step(model, np.s_[14:])
    x, y = X.flatten(0, 1).numpy(), Y.flatten(0, 1).numpy()
    close([value, 1 - model["loss"].scores["block"].item()], 1 - reference.nbs(x, y))
    assert relative(gradient, -2 * reference.nbs_gradient(x, y).reshape(4, 24, 5)[:, 14:]) < 1e-5


def through_safetensors(model):
    fresh = holder()
    fresh.load_state_dict(safetensors.load(safetensors.save(model.state_dict())))
    return fresh


def through_torch_save(model):
    torch.save(model.state_dict(), file := io.BytesIO())
    fresh = holder()
    fresh.load_state_dict(torch.load(io.BytesIO(file.getvalue())))
    return fresh


def as_a_whole_model(model):
    torch.save(model, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


def cast(model):
    return copy.deepcopy(model).bfloat16().to("cpu")


def test_a_restored_or_cast_module_goes_on_exactly(started):
    expected = step(copy.deepcopy(started), np.s_[14:])
    for restore in (through_safetensors, through_torch_save, as_a_whole_model, cast):
        model = restore(started)
        assert torch.equal(saved(model), saved(started)) and model["loss"].scores.names == ("block",)
        torch.testing.assert_close(step(model, np.s_[14:]), expected, rtol=0, atol=0)


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_a_distributed_checkpoint_loads_into_a_module_that_has_seen_a_batch(started, tmp_path):
    from torch.distributed.checkpoint import load, save

    save(started.state_dict(), checkpoint_id=tmp_path)
    model = holder()
    step(model, np.s_[:3])
    tensors = model.state_dict()
    load(tensors, checkpoint_id=tmp_path)
    model.load_state_dict(tensors)
    assert torch.equal(saved(model), saved(started))


def test_an_unstarted_state_can_be_loaded_too(started):
    model = copy.deepcopy(started)
    model.load_state_dict(through_safetensors(holder()).state_dict())
    assert model["loss"].scores is None


def test_evaluation_learns_nothing(started):
    for model in (holder().eval(), copy.deepcopy(started).eval()):
        scores = model["loss"].scores
        values = [step(model, np.s_[10:])[0] for _ in range(2)]
        assert (model["loss"].scores is None) == (scores is None)
        assert values == [step(model.train(), np.s_[10:])[0]] * 2


def test_the_stored_format(started):
    arrays = safetensors.load(saved(started).numpy().tobytes())
    outline = [{"unused": [4, 14, 2], "block": [4, 14, 5]}, {"0": [4, 14, 6], "1": [4, 14, 6]}]
    options = dict(measure="nbs", repel=False, reduce="tokens", feature_axis=-1, pairs=[["block", "1"]])
    header = dict(version=1, outline=outline, first_shape=[4, 14], options=options)
    assert json.loads(arrays["header"].numpy().tobytes()) == header
    assert arrays["steps"] == 1 and arrays["pooled.moments.crosses.0"].shape == (5, 6)


def test_what_it_refuses(started):
    for options in (dict(measure="cka"), dict(pairs=[("block", 0)]), dict(reduce="mean"), dict(repel=True)):
        with pytest.raises(ValueError, match="saved by a RunningLoss with .* but is loaded into"):
            holder(**options).load_state_dict(started.state_dict())
    with pytest.raises(ValueError, match="must not be cast"):
        holder().load_state_dict({name: x.bfloat16() for name, x in started.state_dict().items()})
    arrays = safetensors.load(saved(started).numpy().tobytes())
    arrays["header"] = torch.tensor(list(b'{"version": 2}'), dtype=torch.uint8)
    with pytest.raises(ValueError, match="needs a later release"):
        RunningLoss().set_extra_state(torch.tensor(list(safetensors.save(arrays)), dtype=torch.uint8))
    student = X[:, :14].clone().requires_grad_()
    loss = partial(holder()["loss"], teachers=[Y[:, :14]] * 2)
    with pytest.raises(RuntimeError, match="outside the checkpointed function"):
        checkpoint(lambda x: loss({"unused": x[..., :2], "block": x}), student, use_reentrant=False).backward()
    with pytest.raises(RuntimeError, match="DataParallel would forget"):
        started["loss"]._replicate_for_data_parallel()([X], [Y])


def test_importing_jaxsim_does_not_import_pytorch():
    subprocess.run([sys.executable, "-c", "import sys, jaxsim; assert 'torch' not in sys.modules"], check=True)
