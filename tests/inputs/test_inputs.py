import subprocess
import sys
from collections import OrderedDict

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from data import close, normal, related

import jaxsim
from benchmarks import reference
from jaxsim import JaxsimWarning

X, Y = related(12, (5, 4))
TOKENS = normal(12, 6, 5), normal(12, 6, 4, seed=1)
MASK = (np.arange(6) >= np.arange(12)[:, None] % 2) & (np.arange(6) < 2 + np.arange(12)[:, None] % 5)
MASK[0] = False


def pooled(x, reduce):
    rows = [sequence[keep] for sequence, keep in zip(x, MASK, strict=True) if keep.any()]
    pick = {"mean": lambda r: r.mean(0, keepdims=True), "first": lambda r: r[:1], "last": lambda r: r[-1:]}
    return np.concatenate([pick.get(reduce, np.asarray)(r) for r in rows])


@pytest.mark.parametrize("reduce", ["mean", "first", "last", "tokens"])
def test_positions_with_a_mask(reduce):
    x, y = (np.where(MASK[..., None], z, np.nan) for z in TOKENS)
    value = reference.cka(*(pooled(z, reduce) for z in TOKENS))
    close(jaxsim.cka(x, y, mask=MASK.astype(int), reduce=reduce), value)
    channels_first = [z.astype(float).transpose(0, 2, 1).reshape(12, -1, 2, 3) + 1e8 for z in (x, y)]
    close(jaxsim.cka(*channels_first, mask=MASK.reshape(12, 2, 3), reduce=reduce, feature_axis=1), value)
    rows, counted = (
        np.asarray(jaxsim.pool(x, mask=MASK, reduce=reduce)),
        MASK.ravel() if reduce == "tokens" else MASK.any(1),
    )
    close(rows[counted], pooled(TOKENS[0], reduce))
    assert np.isnan(rows[~counted]).all()


@pytest.mark.parametrize("reduce, position", [("first", 0), ("last", -1)])
def test_one_position_without_a_mask(reduce, position):
    close(jaxsim.pool(TOKENS[0], reduce=reduce), TOKENS[0][:, position])


def test_flatten_vectors_and_sample_masks():
    close(jaxsim.cka(TOKENS[0], Y[:, 0]), reference.cka(TOKENS[0], Y[:, 0]))
    keep = np.arange(12) > 2
    close(jaxsim.cka(*TOKENS, mask=keep, reduce="tokens"), reference.cka(*(z[keep].reshape(54, -1) for z in TOKENS)))
    close(jaxsim.cka(TOKENS[0], Y, mask=MASK, reduce="mean"), reference.cka(pooled(TOKENS[0], "mean"), Y[1:]))


def test_a_constant_layer_stays_constant_under_a_ragged_mean():
    assert np.isnan(jaxsim.cka(np.full((12, 6, 5), 0.1, np.float32), TOKENS[1], mask=MASK, reduce="mean"))


def test_pool_keeps_the_container():
    assert isinstance(jaxsim.pool(TOKENS, reduce="mean"), tuple)
    assert list(jaxsim.pool({"z": {"b": X, "a": Y}})) == ["z/b", "z/a"]
    assert jaxsim.pool(np.stack([TOKENS[0]] * 3), layer_axis=0, reduce="first").shape == (3, 12, 5)


def test_pandas_and_large_integers():
    close(jaxsim.cka(pd.DataFrame(X).astype("Float64"), pd.Series(Y[:, 0])), reference.cka(X, Y[:, 0]))
    counts = (X * 10).astype(np.int64)
    close(jaxsim.cka(counts + 2**40, Y), reference.cka(counts, Y))


@pytest.mark.parametrize("axis", [0, 1, -1])
def test_a_stack_needs_its_axis(axis):
    layers = related(12, (5, 5, 5), dtype=float)
    result = jaxsim.pairwise(np.stack(layers, axis) + 1e8, [Y], layer_axis=axis)
    close(result, reference.matrix(reference.cka, layers, [Y]))


def test_order(recwarn):
    numbered = {f"layer{i}": X + i * X**2 for i in (1, 2, 10)}
    assert jax.jit(jaxsim.adjacent)(numbered).names == ("layer2", "layer10")
    named = OrderedDict(embed=X, block1=X**2, head=X**3)
    assert jax.jit(jaxsim.adjacent)(named).names == jaxsim.adjacent(dict(named)).names == ("block1", "head")
    assert jax.jit(jaxsim.pairwise)(dict(named)).rows == ("block1", "embed", "head")
    assert not recwarn
    lost = dict(sorted(named.items()))
    for call in (jaxsim.adjacent, lambda a: jaxsim.paired(a, numbered), lambda a: jaxsim.adjacent(jaxsim.pool(a))):
        with pytest.warns(JaxsimWarning, match="block1, embed, head.*OrderedDict") as caught:
            call(lost)
        assert caught[0].filename == __file__


@pytest.mark.parametrize(
    "call, error, message",
    [
        (lambda: jaxsim.cka(X, Y[:5]), ValueError, r"y has shape \(5, 4\), so 5 samples, but x has 12"),
        (lambda: jaxsim.pairwise({"{u}": X, "v": Y[:5]}), ValueError, "layer 'v' of a .* layer '{u}' of a has 12"),
        (lambda: jaxsim.cka(X * 1j, Y), TypeError, "x is complex"),
        (lambda: jaxsim.cka(X.astype(str), Y), TypeError, "x must hold numbers"),
        (lambda: jaxsim.cka([X, X], Y), TypeError, "pairwise"),
        (lambda: jaxsim.cka(X[:, :0], Y), ValueError, "at least one sample and one feature"),
        (lambda: jaxsim.cka(*TOKENS, mask=MASK), ValueError, "ambiguous.*'tokens', 'mean', 'first' or 'last'"),
        (lambda: jaxsim.cka(X, Y, mask=MASK[0]), ValueError, r"the mask has shape \(6,\)"),
        (lambda: jaxsim.cka(TOKENS[0], TOKENS[1][:, :3], reduce="tokens"), ValueError, "one tokeniser"),
        (lambda: jaxsim.cka(X, Y, reduce="max"), ValueError, "reduce must be one of"),
        (lambda: jaxsim.cka(X, Y, feature_axis=0), ValueError, "feature_axis=0"),
        (lambda: jaxsim.nbs(X, Y, method="qr"), ValueError, "method must be one of"),
        (lambda: jaxsim.rbf_cka(X, Y, bandwidth=0), ValueError, "bandwidth must be a positive number"),
        (lambda: jaxsim.pairwise(TOKENS[0]), TypeError, "layer_axis=0"),
        (lambda: jaxsim.pairwise([X], layer_axis=0), ValueError, "layer_axis is for one array"),
        (lambda: jaxsim.pairwise([]), ValueError, "no layers"),
        (lambda: jaxsim.pairwise({"u": None}), TypeError, "layer 'u' of a must be an array"),
        (lambda: jaxsim.pairwise({"u/v": X, "u": {"v": X}}), ValueError, "two layers named 'u/v'"),
        (lambda: jaxsim.pairwise([X], measure="kca"), ValueError, "one of .*cka, cka_chance"),
        (lambda: jaxsim.pairwise([X], method="svd"), TypeError, "cka has no option 'method'"),
        (lambda: jaxsim.pairwise([X], debiased=True), TypeError, "Use measure='debiased_cka'"),
        (lambda: jaxsim.streaming.accumulate([{"a": [X]}], measure="nbs"), TypeError, "streaming.compute"),
        (lambda: jaxsim.pairwise([X], memory_limit="1GB"), TypeError, "number of bytes"),
        (lambda: jaxsim.pairwise([X], measure=jnp.add), ValueError, "must return a scalar"),
        (lambda: jaxsim.paired([X], [X, Y]), ValueError, "got 1 and 2"),
        (lambda: jaxsim.adjacent([X]), ValueError, "at least two layers"),
    ],
)
def test_errors(call, error, message):
    with pytest.raises(error, match=message):
        call()


def test_import_is_light_and_changes_no_configuration():
    code = """import sys, jax
before = dict(jax.config.values)
import jaxsim
assert all(jax.config.values[name] == value for name, value in before.items())
print({"matplotlib", "torch", "flax", "equinox", "pandas", "sklearn"} & set(sys.modules))"""
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"


@pytest.mark.parametrize("padding", [0, 1e30, np.nan])
def test_a_traced_mask_keeps_padding_out_of_the_offset(padding):
    x, y = (z.reshape(20, 5, 3) for z in related(100, (3, 3), dtype=np.float64))
    mask = np.arange(100).reshape(20, 5) % 3 == 1
    stack = np.where(mask[:, :, None, None], np.stack([x, y], axis=2) + 1e6, padding)
    options = dict(reduce="tokens", layer_axis=2)

    @jax.jit
    def scores(mask):
        state = jaxsim.streaming.update(jaxsim.streaming.init(stack, **options), stack, mask=mask)
        return jaxsim.pairwise(stack, mask=mask, **options).values[0, 1], jaxsim.streaming.compute(state).values[0, 1]

    close(scores(mask), [reference.cka(x[mask], y[mask])] * 2)


def test_a_warning_points_at_a_script_beside_the_package():
    script = compile("jaxsim.adjacent(layers)", jaxsim.__path__[0] + "_try.py", "exec")
    with pytest.warns(JaxsimWarning, match="true order is unknown") as caught:
        exec(script, {"jaxsim": jaxsim, "layers": dict(zip("ab", related(9, (2, 2)), strict=True))})
    assert caught[0].filename.endswith("jaxsim_try.py")


def test_other_kinds_of_mask_are_not_misread():
    x, y = related(20, (3, 3))
    close(jaxsim.cka(np.ma.array(x), y), reference.cka(x, y))
    with pytest.raises(TypeError, match="x is a NumPy masked array"):
        jaxsim.cka(np.ma.masked_greater(x, 1), y)
    for additive in (np.where(np.arange(20) < 9, 0, -1e9), jax.numpy.where(np.arange(20) < 9, 0, -10_000)):
        with pytest.raises(ValueError, match="additive attention mask"):
            jaxsim.cka(x, y, mask=additive)


@pytest.mark.parametrize("layers, remedy", [("a.npz", "io.load"), ({"a": np.eye(3)}.values(), "list")])
def test_what_is_nearly_a_set_of_layers(layers, remedy):
    with pytest.raises(TypeError, match=f"mapping of layers, but is a .*{remedy}"):
        jaxsim.pairwise(layers)


def test_images_beside_tokens_draw_a_warning():
    with pytest.warns(JaxsimWarning, match="x has 4 axes and y has 3 axes.*pool each"):
        jax.eval_shape(lambda: jaxsim.cka(np.ones((9, 4, 2, 2)), np.ones((9, 4, 4)), reduce="mean"))


def test_the_diagonal_is_matched_as_paired_matches():
    values = np.arange(8).reshape(2, 2, 2)
    by_name, by_position = (
        jaxsim.LayerMatrix(values, ("u", "v"), tuple(own), "cka").diagonal() for own in ("vu", "xy")
    )
    assert by_name.values.tolist() == [[1, 2], [5, 6]] and by_position.values.tolist() == [[0, 3], [4, 7]]
    assert by_name.names == by_position.names == ("u", "v")


def test_a_measure_that_keeps_the_offset_warns_where_rounding_blurs_the_rows():
    x = TOKENS[0].astype(np.float64)
    padded, options = np.where(MASK[..., None], x + 1e7, 0), dict(measure="rsa", reduce="tokens", mask=MASK)
    for layers, axis in (([x, padded], None), (np.stack([x, padded]), 0)):
        with pytest.warns(JaxsimWarning, match="'1' .*far from 0.*its rsa may be wrong"):
            jaxsim.pairwise(layers, layer_axis=axis, **options)
    jaxsim.pairwise([x / 3 + 100, np.full(x.shape, 0.1)], **options)
