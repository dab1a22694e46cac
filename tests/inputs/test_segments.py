"""Pooling by segments, and the segments on which tokenisers agree."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from data import close, normal
from jax.sharding import PartitionSpec as P
from pretrained import BERT, GPT2

from benchmarks.programs import collectives
from jaxsim import objectives, pool_segments
from jaxsim.pretrained import common_segments

X = normal(24, 5).reshape(4, 6, 5)
IDS = np.array([[0, 0, 1, 1, 1, -1], [2, 0, 2, -100, 0, 2], [-1] * 6, [3, 2, 1, 0, 0, 0]])
MEMBERS = IDS[:, None] == np.arange(4)[None, :, None]
SHARES = MEMBERS / np.maximum(MEMBERS.sum(axis=2, keepdims=True), 1)
MEANS = SHARES @ X.astype(float)
SPOILT = np.where(IDS[..., None] < 0, np.float32("nan"), X)


def test_the_means_and_their_gradient_ignore_what_is_left_out():
    pooled, mask = pool_segments(SPOILT, IDS, num_segments=4)
    close(pooled, MEANS)
    assert np.array_equal(mask, MEMBERS.any(axis=2))
    gradient = jax.jit(jax.grad(lambda x, ids: jnp.sum(pool_segments(x, ids, num_segments=4)[0] ** 2)))(SPOILT, IDS)
    close(gradient, 2 * SHARES.swapaxes(1, 2) @ MEANS)


def test_regions_of_images_in_a_set_of_layers():
    images = X.reshape(4, 2, 3, 5).transpose(0, 3, 1, 2)
    layers = {"late": images, "early": images[:, :2]}
    pooled, _ = pool_segments(layers, IDS.reshape(4, 2, 3).tolist(), num_segments=4, feature_axis=1)
    assert list(pooled) == ["late", "early"]
    close(pooled["early"], MEANS[..., :2])


def test_a_long_segment_in_bfloat16_is_summed_in_float32():
    pooled, _ = pool_segments(jnp.full((1, 4096, 2), 3, jnp.bfloat16), np.zeros((1, 4096), np.uint8), num_segments=300)
    assert pooled.dtype == np.float32 and pooled[0, 0].tolist() == [3, 3]


@pytest.mark.parametrize("kind", ["Auto", "Explicit"])
def test_sequences_stay_on_their_devices(kind):
    mesh = jax.make_mesh((4,), ("data",), axis_types=(getattr(jax.sharding.AxisType, kind),))
    arguments = jax.device_put((X, IDS), jax.NamedSharding(mesh, P("data")))
    with jax.set_mesh(mesh):
        compiled = jax.jit(lambda x, ids: pool_segments(x, ids, num_segments=4)).lower(*arguments).compile()
    close(compiled(*arguments)[0], MEANS)
    assert not collectives(compiled)


def test_what_pool_segments_refuses():
    with pytest.raises(ValueError, match="holds 3, so num_segments must be above"):
        pool_segments(X, IDS, num_segments=3)
    with pytest.raises(ValueError, match=r"layer 'b' has shape \(4, 5, 5\), so segment_ids must have shape \(4, 5\)"):
        pool_segments({"a": X, "b": X[:, :5]}, IDS, num_segments=4)
    with pytest.raises(ValueError, match="needs an axis of sequences"):
        pool_segments(X[0], IDS[0], num_segments=4)
    with pytest.raises(ValueError, match="Pooling into 1,000,000,000 segments needs"):
        pool_segments(X, IDS, num_segments=10**9)
    with pytest.raises(TypeError, match="must hold integers"):
        pool_segments(X, IDS > 0, num_segments=4)

    @jax.jit
    def loss(ids):
        pooled, mask = pool_segments(X, ids, num_segments=4)
        return objectives.cka_loss(pooled, pooled**2, mask=mask, reduce="tokens")

    assert np.isfinite(loss(IDS)) and np.isnan(loss(np.where(IDS.max(axis=1, keepdims=True) < 0, 4, IDS)))


@pytest.mark.models
@pytest.mark.filterwarnings("ignore:The .grad attribute of a Tensor")  # PyTorch's compiler draws it itself.
def test_tensors_keep_their_gradients():
    import torch

    x = torch.tensor(SPOILT, requires_grad=True)
    with torch.autocast("cpu", torch.bfloat16):
        (pooled, halved), mask = pool_segments([x, x.bfloat16()], torch.tensor(IDS), num_segments=4)
    pooled.square().sum().backward()
    close(pooled.detach(), MEANS)
    close(x.grad, 2 * SHARES.swapaxes(1, 2) @ MEANS)
    close(halved.detach(), SHARES @ torch.tensor(X).bfloat16().double().numpy())
    ids = torch.tensor(IDS)
    compiled = torch.compile(lambda x: pool_segments(x, ids, num_segments=4)[0], backend="eager")
    assert torch.equal(compiled(x), pooled)
    assert torch.equal(mask, torch.tensor(MEMBERS.any(axis=2)))


@pytest.mark.parametrize(
    "a, b, expected",
    [
        ([(0, 2), (2, 6), (6, 8)], [(0, 4), (4, 6), (7, 8), (0, 0)], [[0, 0, 1], [0, 0, 1, -1]]),
        ([(0, 1), (0, 2), (1, 2), (2, 3)], [(0, 1), (1, 2), (2, 3)], [[0, 0, 0, 1], [0, 0, 1]]),
        ([(0, 2), (2, 3), (3, 5), (5, 6)], [(0, 0), (0, 2), (3, 5)], [[0, 1, 1, -1], [-1, 0, 1]]),
        ([(0, 2), (2, 5), (5, 9)], [(3, 5), (6, 7)], [[-1, 0, -1], [0, -1]]),
        ([(0, 5), (5, 9)], [(3, 5), (6, 9)], [[-1, 0], [-1, 0]]),
        ([], [(0, 0), (0, 0)], [[], [-1, -1]]),
    ],
    ids=["words", "bytes across characters", "white space", "cut off at both ends", "cut off within a word", "no text"],
)
def test_common_segments(a, b, expected):
    assert [ids.tolist() for ids in common_segments(a, b)] == expected


def test_what_common_segments_refuses():
    text = [(0, 2), (2, 5)]
    for mappings, message in (
        (([text, text[:1]], [text, text]), "mapping 0 holds texts of different lengths"),
        (([text], [text, text]), "same texts"),
        ((text, [*text, (0, 0), *text]), "mapping 1 starts again"),
        ((np.ones((3, 5), int), text), "return_offsets_mapping=True"),
        (([5, 6, 7], text), "return_offsets_mapping=True"),
    ):
        with pytest.raises(ValueError, match=message):
            common_segments(*mappings)


@pytest.mark.models
def test_the_segments_of_real_tokenisers_hold_the_same_characters():
    from transformers import AutoTokenizer

    texts = [
        "Don't tokenise naïvely, Zoë!",
        "東京は晴れ 🙂🙂 ok",
        "  two  spaces\n\nand lines\n",
        "a",
        "",
        "word " * 60,
    ]
    gpt2 = AutoTokenizer.from_pretrained(GPT2, pad_token="<|endoftext|>", padding_side="left")
    options = dict(padding=True, truncation=True, max_length=40, return_offsets_mapping=True)
    mappings = [
        gpt2(texts, return_tensors="pt", **options)["offset_mapping"],
        AutoTokenizer.from_pretrained(BERT)(texts, **options)["offset_mapping"],
    ]

    def characters(text, spans, ids):
        spans = np.asarray(spans)
        return ["".join(text[spans[ids == i].min() : spans[ids == i].max()].split()) for i in range(ids.max() + 1)]

    all_ids = common_segments(*mappings)
    found = [list(map(characters, texts, spans, ids)) for spans, ids in zip(mappings, all_ids, strict=True)]
    assert found[0] == found[1]
    assert ["".join(segments) for segments in found[0]] == ["".join(text.split()[:38]) for text in texts]
    assert found[0][2] == ["two", "spaces", "and", "lines"]
