"""Capture from a PyTorch model that is being trained: compiled, checkpointed, wrapped, or skipping blocks."""

import copy
import gc
import weakref
from pathlib import Path

import pytest
from data import running_ranks

from jaxsim import JaxsimWarning, capture

torch = pytest.importorskip("torch")
nn = torch.nn
# PyTorch's compiler draws this warning itself, and cannot hide it where warnings are errors.
pytestmark = [pytest.mark.models, pytest.mark.filterwarnings("ignore:The .grad attribute of a Tensor")]

from hooked_ranks import RANKS, WRAPPERS, Net, trained  # noqa: E402

X = torch.randn(6, 4, generator=torch.Generator().manual_seed(0))


class Compiler:
    """A backend that splits graphs into a forward and a backward part, as the default does, and counts."""

    def __init__(self):
        torch.compiler.reset()
        self.graphs = 0
        self.runs = 0

    def __call__(self, graph, inputs):
        compiled = torch._dynamo.lookup_backend("aot_eager")(graph, inputs)
        self.graphs += 1

        def run(*arguments):
            self.runs += 1
            return compiled(*arguments)

        return run


def layers_and_gradient(model, net, layers, inside=False):
    """The gradient is that of a loss on the layers alone. `inside` says whether it is taken inside the context."""

    def gradient():
        return torch.autograd.grad(sum(x.square().sum() for x in hidden.values()), net.embed.weight)

    with capture.hooks(model, layers=layers) as hidden:
        model(X)
        if inside:
            return list(hidden.items()), gradient()
    return list(hidden.items()), gradient()


def assert_same(found, expected):
    (layers, gradient), (expected_layers, expected_gradient) = found, expected
    assert [name for name, _ in layers] == [name for name, _ in expected_layers]
    torch.testing.assert_close((dict(layers), gradient), (dict(expected_layers), expected_gradient))


@pytest.mark.parametrize("checkpointed", [False, True])
def test_a_compiled_model_stays_one_graph(checkpointed):
    net, compiler = Net(checkpointed=checkpointed), Compiler()
    layers = [capture.blocks, "h.1.mlp"]
    expected = layers_and_gradient(net, net, layers)
    model = torch.compile(net, backend=compiler, fullgraph=True)
    model(X)
    for _ in range(3):
        assert_same(layers_and_gradient(model, net, layers), expected)
    model(X)
    assert (compiler.graphs, compiler.runs) == (2, 5)


@pytest.mark.parametrize("layers", ["h.?", "h.?.mlp"])
@pytest.mark.parametrize("in_place", [False, True])
def test_compiled_blocks_under_a_checkpoint(in_place, layers):
    net, compiler = Net(depth=10, checkpointed=True), Compiler()
    expected = layers_and_gradient(net, net, layers)
    for i, block in enumerate(net.h):
        if in_place:
            block.compile(backend=compiler)
        else:
            net.h[i] = torch.compile(block, backend=compiler)
    net(X)
    for inside in (False, True, False):
        compiler.runs = 0
        assert_same(layers_and_gradient(net, net, layers, inside), expected)
        assert compiler.runs >= 20  # Each block runs forward, and again for the backward pass.
    assert compiler.graphs <= 3
    assert not any(
        module._forward_hooks or "forward" in vars(module)
        for module in net.modules()
        if not hasattr(module, "_orig_mod")
    )


def test_a_compiled_step_may_open_the_context():
    net, teacher, compiler = Net(), Net().eval(), Compiler()

    def step(x):
        targets = capture.torch(teacher, x, layers=capture.blocks)
        with capture.hooks(net, layers=capture.blocks) as hidden:
            net(x)
        return (hidden["h.1"] * targets["h.0"]).sum()

    compiled = torch.compile(step, backend=compiler)
    for x in (X, 2 * X):
        torch.testing.assert_close(compiled(x), step(x))
    assert compiler.runs >= 2


def test_a_failed_backward_pass_leaves_no_hooks_and_a_step_leaves_no_tensors():
    net = Net()
    model = torch.compile(net, backend=Compiler())
    gc.disable()
    try:
        with capture.hooks(model, layers=capture.blocks) as hidden:
            model(X)
        layer = weakref.ref(hidden["h.1"])
        with net.embed.weight.register_hook(lambda _: 1 / 0), pytest.raises(ZeroDivisionError):
            hidden["h.1"].sum().backward()
        del hidden
        assert layer() is None
    finally:
        gc.enable()
    assert not net.h[0]._forward_hooks


def test_names_are_those_of_the_state_dict_under_a_checkpoint_wrapper():
    from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

    net = Net()
    expected = layers_and_gradient(net, net, [capture.blocks, "h.?.mlp"])
    for i, block in enumerate(net.h):
        net.h[i] = checkpoint_wrapper(block)
    assert "h.0.mlp.0.weight" in net.state_dict()
    assert_same(layers_and_gradient(net, net, [capture.blocks, "h.?.mlp"]), expected)


@pytest.mark.timeout(600)
def test_two_ranks_give_the_one_process_gradient_of_a_loss_on_hooked_layers(tmp_path):
    with running_ranks(Path(__file__).with_name("hooked_ranks.py"), tmp_path, RANKS):
        expected = trained(None, None)
    for rank in range(RANKS):
        found = torch.load(tmp_path / f"{rank}.pt")
        assert "Give capture.hooks the DistributedDataParallel itself" in found.pop("refusal")
        assert found.keys() == WRAPPERS.keys()
        for name, gradients in found.items():
            assert ((gradients - expected).norm(dim=1) < 1e-5 * expected.norm(dim=1)).all(), name


def test_capture_leaves_batch_statistics_as_they_are():
    model = nn.Sequential(nn.utils.parametrizations.spectral_norm(nn.Linear(4, 4)), nn.BatchNorm1d(4))
    loss = model(X).square().sum()
    before = copy.deepcopy(model.state_dict())
    with pytest.warns(JaxsimWarning, match="train mode"):
        layers = capture.torch(model, X + 5, layers="1")
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    torch.testing.assert_close(layers["1"], model(X + 5))
    loss.backward()


@pytest.mark.parametrize("skipped", [{1, 4}, {0, 1, 5}, {0, 2, 3, 4, 5}])
def test_a_skipped_block_gives_its_input(skipped):
    net = Net(depth=6, skipped=skipped)
    expected = {}
    stream = net.embed(X)
    for i, block in enumerate(net.h):
        stream = expected[f"h.{i}"] = stream if i in skipped else block(stream)
    for layers, names in (("h.?", list(expected)), (capture.blocks, list(expected)), (["h.0", "h.4"], ["h.0", "h.4"])):
        with capture.hooks(net, layers=layers) as hidden:
            net(X)
        assert list(hidden) == names and all(x.requires_grad for x in hidden.values())
        torch.testing.assert_close(dict(hidden), {name: expected[name] for name in names})


def test_what_cannot_stand_for_a_skipped_module():
    net = Net(skipped={1})
    with pytest.raises(ValueError, match="skipped 'h.1.mlp'"), capture.hooks(net, layers="h.?.mlp"):
        net(X)
    with pytest.warns(JaxsimWarning, match="Left out: 'h.1'"):
        capture.torch(net.eval(), X, layers="h.?")
    net.forward = lambda x: net.h[0](x) + net.h[2](x)
    with pytest.raises(ValueError, match="skipped 'h.1'"), capture.hooks(net.train(), layers=capture.blocks):
        net(X)


def test_layer_drop_that_cannot_be_followed_is_refused():
    net = Net(skipped={0, 1, 2})
    net.layerdrop = 0.1
    with pytest.raises(ValueError, match="If LayerDrop skipped them all"), capture.hooks(net, layers=["embed", "h.?"]):
        net(X)
    net.skipped = {1}
    with pytest.raises(ValueError, match="the module that you call"), capture.hooks(net, layers="h.?"):
        net.forward(X)


def test_the_blocks_of_a_speech_model_have_their_features_last():
    import transformers

    convolutions = dict(conv_dim=[8] * 3, conv_kernel=[3] * 3, conv_stride=[2] * 3, num_conv_pos_embedding_groups=2)
    encoder = dict(hidden_size=12, num_hidden_layers=2, num_attention_heads=2, intermediate_size=8)
    model = transformers.Wav2Vec2Model(transformers.Wav2Vec2Config(**convolutions, **encoder)).eval()
    sound = torch.randn(3, 71)  # The last convolution gives as many frames as channels.
    layers = capture.torch(model, sound, layers=capture.blocks)
    assert [x.shape[1:] for x in layers.values()] == [(35, 8), (17, 8), (8, 8), (8, 12), (8, 12)]
    torch.testing.assert_close(layers["feature_extractor.conv_layers.2"], model.feature_extractor(sound).mT)
