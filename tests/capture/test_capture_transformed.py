"""Blocks under Flax's transformations, against the same blocks applied by hand."""

from functools import partial

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from data import close, compilations, normal

from jaxsim import JaxsimWarning, capture

X, KEY = normal(6, 4), jax.random.key(0)
STACK = {"split_rngs": {"params": True}, "length": 3}
STEPS = ["blocks/0", "blocks/1", "blocks/2"]


class Block(nn.Module):
    @nn.compact
    def __call__(self, x, _=None):
        initialising = self.is_mutable_collection("params")
        return jnp.tanh(nn.Dense(4)(x)) + x * (not initialising), None


JitBlock = nn.jit(Block)


class Net(nn.Module):
    body: object

    @nn.compact
    def __call__(self, x):
        return nn.Dense(2, name="head")(self.body(nn.Dense(4, name="embed")(x)))


def unrolled(kind):
    def body(x):
        for i in range(3):
            x, _ = kind(name=f"block{i}")(x)
        return x

    return body


def scanned(kind, **options):
    return lambda x: nn.scan(kind, **STACK, **options)(name="blocks")(x, None)[0]


def by_hand(embed, kernels, biases):
    layers = [X @ embed["kernel"] + embed["bias"][None]]
    for w, b in zip(kernels, biases, strict=True):
        layers.append(layers[-1] + jnp.tanh(layers[-1] @ w + b[None]))
    return layers[1:]


def linen_by_hand(variables, axis):
    p = variables["params"]
    if "blocks" in p:
        return by_hand(p["embed"], *(jnp.moveaxis(p["blocks"]["Dense_0"][k], axis, 0) for k in ("kernel", "bias")))
    return by_hand(p["embed"], *([p[f"block{i}"]["Dense_0"][k] for i in range(3)] for k in ("kernel", "bias")))


def same_values_and_gradients(captured, expected, parameters):
    def both(f):
        loss = lambda p: (jnp.sum(f(p)[0] * f(p)[1]), f(p))  # noqa: E731
        return jax.tree.leaves(jax.jit(jax.grad(loss, has_aux=True))(parameters))

    for ours, theirs in zip(both(lambda p: list(captured(p).values())), both(expected), strict=True):
        close(ours, np.asarray(theirs), 2e-6 * np.abs(theirs).max())


@pytest.mark.parametrize(
    "body, axis",
    [
        pytest.param(unrolled(nn.remat(Block)), 0, id="remat"),
        pytest.param(scanned(nn.remat(Block), variable_axes={"params": 0}), 0, id="scan of remat"),
        pytest.param(unrolled(JitBlock), 0, id="jit", marks=pytest.mark.slow),
        pytest.param(scanned(Block, variable_axes={"params": 1}), 1, id="axis 1", marks=pytest.mark.slow),
        pytest.param(scanned(Block, variable_axes={"params": 0, "intermediates": 0}), 0, id="intermediates"),
    ],
)
def test_linen(body, axis):
    model = Net(body)
    variables = jax.jit(model.init)(KEY, X)
    names = STEPS if "blocks" in variables["params"] else ["block0", "block1", "block2"]
    everything = jax.eval_shape(partial(capture.linen, model), variables, X)
    assert list(everything) == ["embed", *(f"{name}{end}" for name in names for end in ("/Dense_0", "")), "head"]
    for layers in (Block, capture.blocks, names, "blocks" if names == STEPS else "block?"):
        assert list(jax.eval_shape(partial(capture.linen, model, layers=layers), variables, X)) == names
    captured = lambda variables: capture.linen(model, variables, X, layers=capture.blocks)  # noqa: E731
    same_values_and_gradients(captured, partial(linen_by_hand, axis=axis), variables)
    close(captured(variables)[names[2]], np.asarray(linen_by_hand(variables, axis)[2]), 2e-6)


def test_nested_scans():
    class Group(nn.Module):
        @nn.compact
        def __call__(self, x, _):
            return scanned(Block, variable_axes={"params": 0})(x), None

    model = Net(scanned(Group, variable_axes={"params": 0}))
    variables = jax.jit(model.init)(KEY, X)
    found = jax.jit(partial(capture.linen, model, layers=Block))(variables, X)
    assert list(found) == [f"{outer}/{inner}" for outer in STEPS for inner in STEPS]
    p = variables["params"]
    stacked = (jax.lax.collapse(p["blocks"]["blocks"]["Dense_0"][k], 0, 2) for k in ("kernel", "bias"))
    close(np.stack(list(found.values())), np.stack(by_hand(p["embed"], *stacked)), 5e-6)


def test_what_linen_cannot_show_is_named_and_the_rest_comes_out():
    def body(x):
        shared = nn.scan(Block, variable_broadcast="params", split_rngs={"params": False}, length=3)
        return scanned(Block, variable_axes={"params": 0})(shared(name="cell")(x, None)[0])

    model = Net(body)
    shapes = partial(jax.eval_shape, variables=jax.eval_shape(model.init, KEY, X))
    with pytest.warns(JaxsimWarning, match="Left out, .*: 'cell'. .*'intermediates': 0"):
        assert list(shapes(lambda variables: capture.linen(model, variables, X, layers=Block))) == STEPS
    with pytest.raises(ValueError, match="'cell' runs under a transformation"):
        shapes(lambda variables: capture.linen(model, variables, X, layers="cell"))
    assert list(shapes(lambda variables: capture.linen(model, variables, X, layers="head"))) == ["head"]


def test_a_vmap_over_the_samples_stays_one_layer():
    each = nn.vmap(Block, variable_axes={"params": None, "intermediates": 0}, split_rngs={"params": False})
    model = Net(lambda x: each(name="each")(x)[0])
    found = jax.eval_shape(lambda: capture.linen(model, model.init(KEY, X), X, layers=Block))
    assert {name: x.shape for name, x in found.items()} == {"each": (6, 4)}
    model, x = Net(scanned(Block, variable_axes={"params": 0})), normal(6, 3)  # as many features as steps
    each = jax.vmap(lambda x: capture.linen(model, model.init(KEY, x), x, layers=capture.blocks))
    assert list(jax.eval_shape(each, x)) == STEPS


def test_a_layer_without_the_batch_first_is_named():
    def body(x):
        x += nn.Embed(3, 4, name="position")(jnp.arange(3))[None]
        return nn.Dense(4, name="turned")(x.swapaxes(0, 1)).swapaxes(0, 1)

    model, x = Net(body), normal(6, 3, 4)
    with pytest.warns(JaxsimWarning) as caught:
        jax.eval_shape(lambda: capture.linen(model, model.init(KEY, x), x))
    turned, position = (str(warning.message) for warning in caught)
    assert "second axis of 'turned'" in turned and "not the batch in 'position'" in position


def nnx_model(nnx, run):
    class Block(nnx.Module):
        def __init__(self, key):
            self.dense = nnx.Linear(4, 4, rngs=nnx.Rngs(key))

        def __call__(self, x):
            return x + jnp.tanh(self.dense(x))

    class Net(nnx.Module):
        def __init__(self):
            self.embed = nnx.Linear(4, 4, rngs=nnx.Rngs(0))
            self.blocks = nnx.vmap(Block)(jax.random.split(KEY, 3))
            self.calls = nnx.BatchStat(jnp.zeros(()))

        def __call__(self, x):
            self.calls[...] += 1
            return run(self.blocks, self.embed(x))

    return Net()


@pytest.mark.parametrize("remat", [False, True])
def test_nnx(nnx, remat):
    step = (nnx.remat if remat else lambda f: f)(lambda block, x: block(x))
    model = nnx_model(nnx, nnx.scan(step, in_axes=(0, nnx.Carry), out_axes=nnx.Carry))
    graph, state = nnx.split(model)
    assert list(capture.nnx(model, X)) == ["embed", *(f"{name}{end}" for name in STEPS for end in ("/dense", ""))]
    assert model.calls[...] == 1 and jax.tree.structure(nnx.state(model)) == jax.tree.structure(state)

    def expected(state):
        p = nnx.to_pure_dict(state)
        return by_hand(p["embed"], p["blocks"]["dense"]["kernel"], p["blocks"]["dense"]["bias"])

    def captured(state):
        return capture.nnx(nnx.merge(graph, state, copy=True), X, layers=capture.blocks)

    same_values_and_gradients(captured, expected, state)


def test_nnx_under_a_plain_scan_is_named(nnx):
    model = nnx_model(nnx, lambda blocks, x: jax.lax.scan(lambda x, block: (block(x), None), x, blocks)[0])
    with pytest.warns(JaxsimWarning, match="Left out, .*: 'blocks'. .*nnx.Intermediate"):
        assert list(capture.nnx(model, X)) == ["embed"]
    with pytest.raises(ValueError, match="No output of 'blocks' was seen"):
        capture.nnx(model, X, layers=capture.blocks)


@pytest.mark.parametrize("mutable", [False, ["batch_stats", "intermediates"]], ids=str)
def test_the_output_is_that_of_apply_and_comes_from_one_pass(mutable):
    def body(x):
        x = scanned(Block, variable_axes={"params": 0})(x)
        return nn.BatchNorm(use_running_average=not mutable)(x)

    model = Net(body)
    variables = model.init(KEY, X)
    f = jax.jit(lambda v: capture.linen(model, v, X, layers="blocks", mutable=mutable, with_output=True))
    output, layers = f(variables)
    assert list(layers) == STEPS
    jax.tree.map(close, output, model.apply(variables, X, mutable=mutable))
    assert f.lower(variables).compile().as_text().count(" while(") == 1


@pytest.mark.parametrize("has_parts", [True, False])
def test_blocks_under_nnx_jit_are_compiled_once(nnx, has_parts):
    class Block(nnx.Module):
        def __init__(self):
            self.dense = nnx.Linear(4, 4, rngs=nnx.Rngs(0)) if has_parts else jnp.sin
            self.calls = nnx.BatchStat(jnp.zeros(()))

        @nnx.jit
        def __call__(self, x):
            self.calls[...] += 1
            return jnp.tanh(self.dense(x))

    model = nnx.Sequential(Block(), Block())
    first = capture.nnx(model, X)
    with compilations() as compiled:
        second = capture.nnx(model, 2 * X)
    assert not compiled and list(second) == list(first) and ("layers/0/dense" in second) == has_parts
    assert model.layers[1].calls[...] == 2
    close(second["layers/1"], np.asarray(model(2 * X)))


def test_and_so_are_blocks_under_linens_jit():
    model = Net(unrolled(JitBlock))
    variables = jax.jit(model.init)(KEY, X)
    doubled = jax.tree.map(lambda x: 2 * x, variables)
    capture.linen(model, variables, X, layers=capture.blocks)
    with compilations() as compiled:
        found = capture.linen(model, doubled, X, layers=capture.blocks)
    assert not compiled
    close(found["block2"], np.asarray(linen_by_hand(doubled, 0)[2]), 2e-6)


def test_a_model_that_reads_values_between_its_transformations():
    model = Net(lambda x: unrolled(nn.remat(Block))(x if x.sum() < np.inf else -x))
    variables = model.init(KEY, X)
    close(
        capture.linen(model, variables, X, layers="block2")["block2"], np.asarray(linen_by_hand(variables, 0)[2]), 2e-6
    )


def test_a_dict_keeps_its_order():
    class Joining(nn.Module):
        @nn.compact
        def __call__(self, batch):
            return nn.remat(nn.Dense)(2, name="dense")(jnp.hstack(list(batch.values())))

    batch = {"text": X, "image": 3 * X}
    variables = Joining().init(KEY, batch)
    close(capture.linen(Joining(), variables, batch)["dense"], np.asarray(Joining().apply(variables, batch)))


def test_an_argument_gains_the_variable_that_the_call_gives_it(nnx):
    class Sowing(nnx.Sequential):
        def __call__(self, x, other):
            other.seen = nnx.Intermediate(jnp.asarray(x))
            return super().__call__(x)

    other = nnx.Linear(4, 4, rngs=nnx.Rngs(0))
    assert list(capture.nnx(Sowing(nnx.Linear(4, 2, rngs=nnx.Rngs(0))), X, other)) == ["layers/0"]
    assert isinstance(other.seen, nnx.Intermediate) and np.array_equal(other.seen[...], X)
