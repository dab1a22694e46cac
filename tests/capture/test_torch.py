"""PyTorch's models and files, as its users write them."""

import copy
import warnings
from collections import OrderedDict
from pathlib import Path

import numpy as np
import pytest
from data import close

import jaxsim
from benchmarks import reference
from jaxsim import JaxsimWarning, capture

torch = pytest.importorskip("torch")
nn = torch.nn
pytestmark = pytest.mark.models

TEXT = dict(vocab_size=50, hidden_size=16, num_hidden_layers=3, num_attention_heads=2, intermediate_size=32)
MODELS = {
    "GPT2": (dict(vocab_size=50, n_embd=16, n_layer=3, n_head=2), [f"h.{i}" for i in range(3)]),
    "Bert": (TEXT, [f"encoder.layer.{i}" for i in range(3)]),
    "Llama": (TEXT | {"num_hidden_layers": 1}, ["layers.0"]),
    "T5": (
        dict(vocab_size=50, d_model=16, d_kv=8, d_ff=32, num_layers=2, num_heads=2),
        [f"{side}.block.{i}" for side in ("encoder", "decoder") for i in range(2)],
    ),
    "ViT": (TEXT | {"image_size": 32, "patch_size": 8}, 3),
    "Dinov2": (TEXT | {"image_size": 32, "patch_size": 8, "num_hidden_layers": 12}, 12),
    "Swin": (dict(image_size=32, embed_dim=8, depths=[2, 2], num_heads=[1, 2], window_size=2), 2),
    "ResNet": (dict(embedding_size=8, hidden_sizes=[8, 16], depths=[2, 2], layer_type="basic"), 2),
}


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


def configured(name):
    import transformers

    config = getattr(transformers, f"{name}Config")(**MODELS[name][0])
    model, ids = getattr(transformers, f"{name}Model")(config).eval(), torch.randint(50, (12, 7))
    if model.main_input_name == "pixel_values":
        return model, {"pixel_values": torch.randn(12, 3, 32, 32)}
    return model, {"input_ids": ids} | ({"decoder_input_ids": ids[:, :5]} if name == "T5" else {})


@pytest.mark.parametrize("name", MODELS)
def test_the_blocks_of_real_architectures(name):
    (model, inputs), expected = configured(name), MODELS[name][1]
    layers = capture.torch(model, **inputs, layers=capture.blocks)
    assert list(layers) == expected or len(layers) == expected
    arrays = [x.reshape(12, -1).numpy() for x in layers.values()]
    close(jaxsim.pairwise(layers), reference.matrix(reference.cka, arrays, arrays))
    kind = type(model.get_submodule(next(iter(layers))))
    assert list(capture.torch(model, **inputs, layers=kind)) == list(layers)


@pytest.mark.parametrize("name", ["GPT2", "Bert", "Llama", "T5"])
def test_outputs_without_the_batch_are_all_named(name):
    model, inputs = configured(name)
    with pytest.warns(JaxsimWarning, match="not the batch .*layers=capture.blocks") as caught:
        layers = capture.torch(model, **inputs, output_part=0)  # Llama's rotary embedding returns two arrays
    with pytest.raises(ValueError, match="layers=capture.blocks") as error:
        jaxsim.pairwise(layers)
    odd = [repr(name) for name, x in layers.items() if len(x) != 12]
    assert odd and all(name in str(error.value) and name in str(caught[0].message) for name in odd)


def test_containers_of_blocks_are_opened():
    class Residual(nn.Module):
        def __init__(self):
            super().__init__()
            self.body = nn.Sequential(nn.Linear(4, 4), nn.ReLU(), nn.Linear(4, 4))

        def forward(self, x):
            return x + self.body(x)

    stages = {f"layer{i}": nn.Sequential(*(Residual() for _ in range(i))) for i in (1, 2)}
    model, x = nn.Sequential(OrderedDict(conv1=nn.Linear(4, 4), **stages, fc=nn.Linear(4, 2))), torch.randn(5, 4)
    assert list(capture.torch(model, x, layers=capture.blocks)) == ["layer1.0", "layer2.0", "layer2.1"]
    for layers in (
        lambda *both: capture.blocks(*both) or both[0] == "fc",
        [capture.blocks, "fc"],
        [Residual, model.fc],
    ):
        assert list(capture.torch(model, x, layers=layers)) == ["layer1.0", "layer2.0", "layer2.1", "fc"]
    hybrid = nn.Sequential(Residual(), type("Other", (Residual,), {})(), Residual(), nn.Linear(4, 2))
    assert list(capture.torch(hybrid, x, layers=capture.blocks)) == ["0", "1", "2"]
    plain = nn.Sequential(*(nn.Sequential(nn.Linear(4, 4), nn.ReLU()) for _ in range(2)), nn.Linear(4, 2))
    assert list(capture.torch(plain, x, layers=capture.blocks)) == ["0", "1"]


def test_a_compiled_model_that_has_run():
    net, x = nn.Sequential(nn.Linear(4, 6), nn.ReLU(), nn.Linear(6, 2)), torch.randn(5, 4)
    in_place, in_part = copy.deepcopy(net), copy.deepcopy(net)
    in_place.compile(backend="eager")
    in_part[0] = torch.compile(in_part[0], backend="eager")
    for model in (torch.compile(net, backend="eager"), in_place, in_part):
        with torch.no_grad():
            model(x)
        torch.testing.assert_close(capture.torch(model, x), capture.torch(net, x))
    assert list(capture.torch(in_part, x, layers="0._orig_mod")) == ["0._orig_mod"]


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_what_runs_no_hooks_is_named():
    net, x = nn.Sequential(nn.Linear(4, 4), nn.TransformerEncoderLayer(4, 2, batch_first=True)), torch.randn(5, 3, 4)
    with pytest.warns(JaxsimWarning, match="Left out: '1.self_attn.out_proj'. .*did not call"):
        capture.torch(net.eval(), x, layers=nn.Linear)
    with pytest.raises(ValueError, match="TorchScript runs no hooks"):
        capture.torch(torch.jit.trace(net[:1], x), x)
    mixed = nn.Sequential(nn.Linear(4, 4), torch.jit.trace(nn.Linear(4, 4), x), nn.Module())
    mixed[2].forward = torch.tanh
    assert list(capture.torch(mixed, x, layers=["0", "2"])) == ["0", "2"]


@pytest.mark.parametrize("tokens", [3, 5])
def test_samples_on_the_second_axis(tokens):
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.embed, self.block = nn.Linear(4, 4), nn.TransformerEncoderLayer(4, 2)

        def forward(self, x):
            return self.block(self.embed(x).swapaxes(0, 1)).swapaxes(0, 1)

    with pytest.warns(JaxsimWarning, match="second axis of 'block', .*swapaxes"):
        capture.torch(Net().eval(), torch.randn(5, tokens, 4), layers=["embed", "block"])


def test_ragged_outputs_are_padded_to_the_input():
    x, lengths = torch.randn(3, 6, 4), torch.tensor([2, 5, 3])
    counted = torch.arange(6) < lengths[:, None]
    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(4, 2, batch_first=True), 2).eval()
    with warnings.catch_warnings(action="ignore"):  # PyTorch's own, on nested tensors
        layers = capture.torch(encoder, x, src_key_padding_mask=~counted)
        with pytest.raises(TypeError, match="x is a nested tensor"):
            jaxsim.cka(torch.nested.nested_tensor([x[0], x[1, :2]]), x)
    assert {y.shape[:2] for y in layers.values()} == {(3, 6)}
    expected = encoder.layers[0](x, src_key_padding_mask=~counted)
    torch.testing.assert_close(layers["layers.0"][counted], expected[counted])

    class Packing(nn.Module):
        def __init__(self):
            super().__init__()
            self.gru = nn.GRU(4, 2)

        def forward(self, x):
            return self.gru(nn.utils.rnn.pack_padded_sequence(x, lengths, batch_first=True, enforce_sorted=False))[1][0]

    model = Packing()
    found = capture.torch(model, x)["gru"]
    assert found.shape == (3, 6, 2)
    torch.testing.assert_close(found[counted], model.gru(x.swapaxes(0, 1))[0].swapaxes(0, 1)[counted])


@pytest.mark.parametrize("layer", [nn.BatchNorm1d(4), nn.Dropout(), nn.GRU(4, 4, 2, dropout=0.1)], ids=repr)
def test_train_mode(layer):
    model = nn.Sequential(nn.Linear(4, 4), nn.Dropout(0), layer)
    with pytest.warns(JaxsimWarning, match=r"train mode.*\('2'\). Call model.eval"):
        capture.torch(model.train(), torch.randn(5, 4))
    assert len(capture.torch(model.eval(), torch.randn(5, 4))) == 3


def test_a_shared_module_by_its_second_name():
    model, inputs = configured("T5")
    layers = capture.torch(model, **inputs, layers=["decoder.embed_tokens"])
    torch.testing.assert_close(dict(layers), {"decoder.embed_tokens": model.shared(inputs["decoder_input_ids"])})

    class Side(nn.Module):
        def __init__(self, shared):
            super().__init__()
            self.embed = shared

        def forward(self, x):
            return self.embed(x)

    shared, x = nn.Linear(4, 4), torch.randn(5, 4)
    model = nn.Sequential(Side(shared), Side(shared))
    torch.testing.assert_close(capture.torch(model, x, layers="1.embed")["1.embed"], model(x))
    model = nn.Sequential(shared, shared, shared)
    assert list(capture.torch(model, x)) == list(capture.torch(model, x, layers=capture.blocks)) == ["0", "0#2", "0#3"]
    assert list(capture.torch(model, x, layers="?")) == ["0", "1", "2"]
    torch.testing.assert_close(capture.torch(model, x, layers="1")["1"], model[:2](x))


def test_the_output_comes_from_the_same_pass():
    model, x = nn.Sequential(nn.Linear(4, 4), nn.Dropout()), torch.randn(5, 4)
    with pytest.warns(JaxsimWarning, match="train mode"):
        output, layers = capture.torch(model, x, with_output=True)
    assert torch.equal(output, layers["1"]) and not output.requires_grad


@pytest.mark.parametrize("checkpointed", [False, True])
@pytest.mark.filterwarnings("ignore:`gradient_checkpointing_enable` is deprecated")
def test_hooks_keep_gradients(checkpointed):
    model, inputs = configured("GPT2")
    expected = capture.torch(model, **inputs, layers=capture.blocks)
    (wanted,) = torch.autograd.grad(model(**inputs, output_hidden_states=True).hidden_states[2].sum(), model.wte.weight)
    if checkpointed:
        model.gradient_checkpointing_enable(dict(use_reentrant=False))
        for block in model.h:
            block.training = True  # which turns checkpointing on, but not the dropout inside
    with capture.hooks(model, layers=capture.blocks) as layers:
        for _ in range(2):
            model(**inputs, use_cache=False)
            (gradient,) = torch.autograd.grad(layers["h.1"].sum(), model.wte.weight)
            torch.testing.assert_close(dict(layers), dict(expected))
    torch.testing.assert_close(gradient, wanted)
    kept = layers["h.1"]
    model(**inputs)
    assert layers["h.1"] is kept


def test_hooks_see_a_method_and_copy_before_an_operation_in_place():
    model, x = nn.Sequential(nn.Linear(4, 6), nn.ReLU(inplace=True)), torch.randn(5, 4)
    with capture.hooks(model) as layers:
        model(x[:2])
        twin = copy.deepcopy(model)
        for rows in (3, 5):
            model.forward(x[:rows])
            twin(x[:1])
            assert {name: len(layer) for name, layer in layers.items()} == {"0": rows, "1": rows}
    assert layers["0"].min() < 0 and layers["0"].requires_grad
    with pytest.raises(ValueError, match="No output of"), capture.hooks(model):
        pass
    assert not model._forward_hooks and not model[0]._forward_hooks


def test_hooks_name_a_layer_that_lost_its_gradient():
    model, x = nn.Sequential(nn.Linear(4, 4)), torch.randn(5, 4, requires_grad=True)
    model.forward = lambda x: torch.utils.checkpoint.checkpoint(model[0], x, use_reentrant=True)
    with pytest.warns(JaxsimWarning, match="No gradient can pass through '0'"), capture.hooks(model):
        model(x)


@pytest.mark.parametrize("zipped", [True, False])
def test_files(tmp_path, zipped):
    x, path = torch.randn(6, 4), tmp_path / "run.pt"
    saved = {"embed": x.clone().requires_grad_(), "blocks": (x.bfloat16(), None, x), "labels": list("ababab")}
    saved |= {"step": 3, "settings": {"widths": [4, 4]}, "losses": [saved["embed"].sum()]}
    torch.save(saved, path, _use_new_zipfile_serialization=zipped)
    found = jaxsim.io.load(path)
    assert list(found) == ["embed", "blocks/0", "blocks/2", "labels"] and found["blocks/0"].dtype == "bfloat16"
    assert np.array_equal(found["embed"], x) and np.array_equal(found["blocks/0"], x.bfloat16().float())
    torch.save(x, tmp_path / "one.PTH")
    assert list(jaxsim.io.load(tmp_path / "one.PTH")) == ["one"]
    whole = path.read_bytes()
    for content in (b"", whole[:20], whole[:-30], b"label\n"):
        (tmp_path / "cut.pt").write_bytes(content)
        with pytest.raises(ValueError, match="Cannot read .*cut.pt"):
            jaxsim.io.load(tmp_path / "cut.pt")


def test_no_code_in_a_file_is_run(tmp_path):
    class Touch:
        def __reduce__(self):
            return Path.touch, (tmp_path / "ran",)

    torch.save({"x": Touch()}, tmp_path / "run.pt")
    with pytest.raises(ValueError, match="could run code"):
        jaxsim.io.load(tmp_path / "run.pt")
    assert not (tmp_path / "ran").exists()
    torch.save({"x": np.ones((3, 2))}, tmp_path / "run.pt")
    with pytest.raises(ValueError, match="NumPy values.*numpy.savez"):
        jaxsim.io.load(tmp_path / "run.pt")


def test_a_shuffled_loader_stays_aligned(tmp_path):
    x = torch.randn(50, 4)
    loader = torch.utils.data.DataLoader(list(zip(x, range(50), strict=True)), 16, shuffle=True)
    halves, numbers = capture.collect(loader, lambda b: {"x": b[0].bfloat16()}, lambda b: b[1], directory=tmp_path)
    assert halves["x"].dtype == "bfloat16" and np.array_equal(halves["x"], x[numbers.tolist()].bfloat16().float())


class Step(nn.Module):
    """Adds an entry to a dict and passes it on, as the modules of sentence-transformers do."""

    def __init__(self, key, f):
        super().__init__()
        self.key = key
        self.f = f

    def forward(self, features):
        features[self.key] = self.f(features)
        return features


def test_modules_that_pass_a_dict_on():
    table, ids = torch.randn(9, 4), torch.randint(9, (5, 3))
    model = nn.Sequential(
        Step("tokens", lambda features: table[features["input_ids"]]),
        Step("sentence", lambda features: features["tokens"].mean(1)),
        Step("sentence", lambda features: 2 * features["sentence"]),
    )
    expected = [table[ids], table[ids].mean(1), 2 * table[ids].mean(1)]
    torch.testing.assert_close(list(capture.torch(model, {"input_ids": ids}).values()), expected)
    with capture.hooks(model, layers="2", output_part="tokens") as layers:
        model({"input_ids": ids})
    torch.testing.assert_close(layers["2"], expected[0])
    with pytest.warns(JaxsimWarning, match="Only whole numbers come from '0'"):
        capture.torch(nn.Sequential(nn.Identity()), ids)


def test_a_method_of_a_model():
    import transformers

    vision = TEXT | {"image_size": 16, "patch_size": 8}
    model = transformers.CLIPModel(transformers.CLIPConfig(text_config=TEXT, vision_config=vision)).eval()
    images = torch.randn(3, 3, 16, 16)
    layers = capture.torch(model.get_image_features, images, layers=capture.blocks)
    expected = model.vision_model(images, output_hidden_states=True).hidden_states[1:]
    assert list(layers) == [f"vision_model.encoder.layers.{i}" for i in range(3)]
    torch.testing.assert_close(tuple(layers.values()), expected)
    with pytest.raises(TypeError, match="must be a PyTorch module or one of its methods"):
        capture.torch(lambda x: model.vision_model(x), images)


def test_data_parallel_gives_the_whole_batch():
    class OnTwoDevices(nn.DataParallel):
        """PyTorch's own steps, with a CPU in place of each card."""

        def scatter(self, inputs, kwargs, device_ids):
            return [(part,) for part in inputs[0].chunk(len(device_ids))], [{} for _ in device_ids]

        def replicate(self, module, device_ids):
            return [copy.deepcopy(module) for _ in device_ids]

        def parallel_apply(self, replicas, inputs, kwargs):
            return [replica(*own) for replica, own in zip(replicas, inputs, strict=True)]

        def gather(self, outputs, output_device):
            return torch.cat(outputs)

    net, x = nn.Sequential(nn.Linear(4, 6), nn.ReLU()), torch.randn(6, 4)
    model = OnTwoDevices(net)
    vars(model).update(device_ids=[0, 1], dim=0, output_device=0, src_device_obj=torch.device("cpu"))
    torch.testing.assert_close(capture.torch(model, x, layers="module.1")["module.1"], model(x))
    assert model.device_ids == [0, 1]


def test_other_kinds_of_tensors():
    x = torch.randn(6, 4)
    with warnings.catch_warnings(action="ignore"):  # PyTorch's own
        quantised = torch.quantize_per_tensor(x, 0.1, 0, torch.qint8)
        compressed = x.to_sparse_csr()
    close(jaxsim.cka(quantised, x), reference.cka(quantised.dequantize().numpy(), x.numpy()))
    for tensor, remedy in ((x.to_sparse(), "to_dense"), (compressed, "to_dense"), (x.to("meta"), "no values")):
        with pytest.raises(TypeError, match=f"^y .*{remedy}"):
            jaxsim.cka(x, tensor)
    for tensor in (quantised, x.to_sparse()):
        assert capture.torch(nn.Sequential(nn.Identity()), tensor)["0"].numpy().dtype == np.float32


def test_files_that_pytorch_cannot_read_safely(tmp_path, monkeypatch):
    torch.save({"x": torch.ones(3, 2)}, tmp_path / "run.pt", pickle_protocol=4)
    with (
        warnings.catch_warnings(action="ignore"),
        pytest.raises(ValueError, match="saved with another pickle_protocol"),
    ):
        jaxsim.io.load(tmp_path / "run.pt")
    torch.save({"x": torch.ones(3, 2)}, tmp_path / "run.pt")
    monkeypatch.setattr(torch, "__version__", torch.torch_version.TorchVersion("2.9.1+cpu"))
    with pytest.warns(JaxsimWarning, match="PyTorch 2.9.1.* can run code .*CVE-2026-24747"):
        jaxsim.io.load(tmp_path / "run.pt")
