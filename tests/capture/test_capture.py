import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from data import close, import_nnx, normal

from jaxsim import JaxsimWarning, capture

X = normal(6, 4)


class Linen(nn.Module):
    @nn.compact
    def __call__(self, x):
        shared = nn.Dense(3, name="block")
        return nn.Dense(2, name="a_head")(shared(shared(nn.Dense(3, name="stem")(x))))


def nnx_model(nnx):
    class Nnx(nnx.Module):
        def __init__(self, rngs):
            self.a_head = nnx.Linear(3, 2, rngs=rngs)
            self.block = nnx.Linear(3, 3, rngs=rngs)
            self.stem = nnx.Linear(4, 3, rngs=rngs)

        def __call__(self, x):
            return self.a_head(self.block(self.block(self.stem(x))))

    return Nnx(nnx.Rngs(0))


class Equinox(eqx.Module):
    a_head: eqx.nn.Linear
    block: eqx.nn.Linear
    stem: eqx.nn.Linear

    def __call__(self, x):
        assert self.block.weight.shape == (3, 3)
        return self.a_head(self.block(self.block(self.stem(x))))


def framework(name):
    """Parameters, the model's own output, and its capture."""
    if name == "linen":
        return (
            Linen().init(jax.random.key(0), X),
            lambda p: Linen().apply(p, X),
            lambda p, **k: capture.linen(Linen(), p, X, **k),
        )
    if name == "nnx":
        nnx = import_nnx()
        graph, state = nnx.split(nnx_model(nnx))
        return (state, lambda p: nnx.merge(graph, p)(X), lambda p, **k: capture.nnx(nnx.merge(graph, p), X, **k))
    model = Equinox(*(eqx.nn.Linear(*shape, key=jax.random.key(0)) for shape in ((3, 2), (3, 3), (4, 3))))
    return model, lambda p: jax.vmap(p)(X), lambda p, **k: jax.vmap(lambda x: capture.equinox(p, x, **k))(X)


@pytest.mark.parametrize("name", ["linen", "nnx", "equinox"])
def test_order_jit_and_grad(name):
    parameters, output, captured = framework(name)
    layers = jax.jit(captured)(parameters)
    assert list(layers) == ["stem", "block", "block#2", "a_head"]
    close(layers["a_head"], np.asarray(output(parameters)))
    gradients = [
        jax.jit(jax.grad(lambda p, f=f: jnp.sum(f(p) ** 2)))(parameters)
        for f in (output, lambda p: captured(p)["a_head"])
    ]
    jax.tree.map(close, *gradients)
    assert list(captured(parameters, layers=["a_head", "block*"])) == ["block", "block#2", "a_head"]
    assert list(captured(parameters, layers=lambda name, module: "e" in name)) == ["stem", "a_head"]
    assert list(
        captured(parameters, layers=(nn.Dense, import_nnx().Linear if name == "nnx" else eqx.nn.Linear))
    ) == list(layers)
    with pytest.raises(ValueError, match="layers=LayerNorm selects no submodule.* classes: (Dense|Linear)"):
        captured(parameters, layers=nn.LayerNorm)
    with pytest.raises(ValueError, match="nearest names are: 'stem'"):
        captured(parameters, layers=["stme"])


def test_nnx_keeps_its_classes_and_updates_its_statistics(nnx):
    model = nnx.Sequential(nnx.BatchNorm(4, rngs=nnx.Rngs(0)))
    assert list(nnx.jit(capture.nnx)(model, X + 5)) == ["layers/0"]
    assert type(model.layers[0]) is nnx.BatchNorm and np.all(model.layers[0].mean[...] > 0)


def test_a_layer_under_an_inner_transformation_is_refused():
    class Tokens(eqx.Module):
        inner: eqx.nn.MLP
        last: eqx.nn.Sequential

        def __call__(self, x):
            return self.last(jax.vmap(self.inner)(x)[0])

    key = jax.random.key(0)
    model = Tokens(eqx.nn.MLP(4, 4, 4, 1, key=key), eqx.nn.Sequential([eqx.nn.Linear(4, 2, key=key)]))
    with pytest.warns(JaxsimWarning, match="Left out, .* transformation inside the model: 'inner'. Equinox cannot"):
        assert list(capture.equinox(model, X)) == ["last/layers/0", "last"]
    with pytest.raises(ValueError, match="'inner' runs under a transformation"):
        capture.equinox(model, X, layers="inner")


def test_equinox_blocks():
    blocks = [eqx.nn.MLP(4, 4, 4, 1, key=jax.random.key(i)) for i in range(2)]
    model = eqx.nn.Sequential([eqx.nn.Linear(4, 4, key=jax.random.key(0)), eqx.nn.Lambda(jnp.tanh)])
    assert list(capture.equinox(blocks[0], X[0], layers=capture.blocks)) == ["layers/0", "layers/1"]

    class Net(eqx.Module):
        stem: eqx.nn.Sequential
        blocks: list

        def __call__(self, x):
            return self.blocks[1](self.blocks[0](self.stem(x)))

    net = Net(model, [eqx.filter_checkpoint(block) for block in blocks])
    found = capture.equinox(net, X[0], layers=capture.blocks)
    assert list(found) == ["blocks/0", "blocks/1"]
    close(found["blocks/0"], np.asarray(blocks[0](model(X[0]))))


def test_nnx_warns_of_train_mode_and_knows_a_second_name(nnx):
    class Tied(nnx.Module):
        def __init__(self, rngs):
            self.a = self.b = nnx.Linear(4, 4, rngs=rngs)
            self.drop = nnx.Dropout(0.5, rngs=rngs)

        def __call__(self, x):
            return self.drop(self.b(self.a(x)))

    model = Tied(nnx.Rngs(0))
    with pytest.warns(JaxsimWarning, match="train mode.*'drop'"):
        capture.nnx(model, X)
    model.eval()
    with pytest.warns(JaxsimWarning, match="are one module"):
        close(capture.nnx(model, X, layers="b")["b"], np.asarray(model(X)))


def test_linen_gives_a_subclass_and_not_its_parent():
    class Rectified(nn.Dense):
        def __call__(self, x):
            return nn.relu(super().__call__(x))

    model = nn.Sequential([Rectified(4)])
    variables = model.init(jax.random.key(0), X)
    found = capture.linen(model, variables, X)
    assert list(found) == ["layers_0"] and np.array_equal(found["layers_0"], model.apply(variables, X))


def test_an_equinox_model_may_choose_by_the_class_of_a_layer():
    class Model(eqx.Module):
        layers: list

        def __call__(self, x):
            for layer in self.layers:
                assert not isinstance(layer, eqx.nn.StatefulLayer)
                x = jax.nn.relu(layer(x)) if isinstance(layer, eqx.nn.Linear) else layer(x)
            return x

    model = Model([eqx.nn.Linear(4, 4, key=jax.random.key(0)), eqx.nn.LayerNorm(4)])
    assert np.array_equal(capture.equinox(model, X[0])["layers/1"], model(X[0]))


def test_two_names_for_one_module_are_a_guess(nnx):
    class Tied(nnx.Module):
        def __init__(self):
            self.encoder = self.decoder = nnx.Linear(4, 4, rngs=nnx.Rngs(0))

        def __call__(self, x):
            return self.decoder(self.encoder(x))

    model = Tied()
    for name in ("encoder", "decoder", "enc*"):
        with pytest.warns(JaxsimWarning, match="'decoder', 'encoder' are one module"):
            capture.nnx(model, X, layers=name)
    close(list(capture.nnx(model, X, layers="decoder*").values()), [model.encoder(X), model(X)])


def test_blocks_outside_a_capture_goes_by_the_name():
    names = "h.0", "layer1.0", "blocks/11", "Block_2", "h", "h.0.attn", "h.0.mlp.1", "bn1"
    assert [capture.blocks(name, None) for name in names] == [True] * 4 + [False] * 4


@pytest.mark.parametrize("name", ["linen", "nnx", "equinox"])
def test_the_output_comes_with_the_layers(name):
    parameters, output, captured = framework(name)
    found, layers = jax.jit(lambda p: captured(p, layers="stem", with_output=True))(parameters)
    close(found, np.asarray(output(parameters)))
    assert list(layers) == ["stem"]


def two_streams(name):
    """A model whose block returns two streams and whose last module passes a dict on; and its capture."""
    base = import_nnx().Module if name == "nnx" else {"linen": nn.Module, "equinox": eqx.Module}[name]

    class Block(base):
        def __call__(self, x):
            return x[:, :2], 2 * x

    class Last(base):
        def __call__(self, features):
            return features | {"pooled": features["tokens"].mean(axis=1)}

    class Model(base):
        block: Block
        last: Last

        def __call__(self, x):
            return self.last({"ids": jnp.zeros(x.shape[:2], int), "tokens": self.block(x)[1]})["pooled"]

        def encode(self, x):
            return self.block(x)[0]

    if name == "nnx":
        model = Model()
        model.block, model.last = Block(), Last()
        return model, capture.nnx
    if name == "equinox":
        return Model(Block(), Last()), capture.equinox
    return Model(Block(), Last()), lambda model, x, **options: capture.linen(model, {}, x, **options)


@pytest.mark.parametrize("name", ["linen", "nnx", "equinox"])
def test_a_module_that_returns_several_arrays(name):
    (model, captured), x = two_streams(name), jnp.asarray(normal(6, 5, 4))
    close(captured(model, x, layers="last")["last"], np.asarray(2 * x.mean(axis=1)))
    with pytest.warns(JaxsimWarning, match="Several arrays .* 'block'.*output_part=1"):
        assert captured(model, x, layers="block")["block"].shape == (6, 2, 4)
    for part in (1, -1, lambda name, output: output[1] if name == "block" else None):
        close(captured(model, x, layers="block", output_part=part)["block"], np.asarray(2 * x))
    assert captured(model, x, layers="last", output_part="ids")["last"].shape == (6, 5)
    with pytest.raises(ValueError, match="output_part='id' does not fit layer 'last'.*'ids', 'tokens', 'pooled'"):
        captured(model, x, layers="last", output_part="id")
    if name != "linen":  # which takes method= as `apply` does
        assert list(captured(model.encode, x, layers=lambda *_: True, output_part=0)) == ["block"]
