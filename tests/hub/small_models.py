"""Small random models with real tokenisers, and their samples as a plain loop over single inputs finds them."""

import functools

import numpy as np

TEXTS = [
    "The café's naïve owner said déjà vu twice.",
    "東京は日本の首都です and it is large",
    "Good morning 🌞🌞 to everyone 👩‍👩‍👧 here",
    "Word",
    "Unbelievably, tokenisation isn't straightforward!",
    "far too long, " * 30,
    "It says [SEP] and <|endoftext|> in the middle",
    "Numbers such as 3.14159 are split in other ways",
]
POSITIONS = 48


@functools.cache
def text_model(kind):
    """A model and its tokeniser. GPT-2's has no padding token, and its first position is huge. BERT's pads left."""
    import torch
    import transformers

    torch.manual_seed(0)
    if kind == "gpt2":
        config = transformers.GPT2Config(n_embd=32, n_layer=2, n_head=2, n_positions=POSITIONS)
        model = transformers.GPT2LMHeadModel(config)
        model.transformer.wpe.weight.data[0, 3] = 100
        return model, transformers.AutoTokenizer.from_pretrained("openai-community/gpt2")
    if kind == "t5":
        config = transformers.T5Config(d_model=24, d_kv=8, d_ff=32, num_layers=2, num_heads=2)
        return transformers.T5Model(config), transformers.AutoTokenizer.from_pretrained("google-t5/t5-small")
    sizes = dict(hidden_size=24, num_hidden_layers=3, num_attention_heads=2, intermediate_size=32)
    model = transformers.BertForMaskedLM(transformers.BertConfig(**sizes, max_position_embeddings=POSITIONS))
    return model, transformers.AutoTokenizer.from_pretrained("google-bert/bert-base-uncased", padding_side="left")


@functools.cache
def image_model(kind):
    """A model and its image processor. The transformer has two registers, and its sixth patch is huge."""
    import torch
    import transformers

    torch.manual_seed(0)
    if kind == "resnet":
        config = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[8, 24], depths=[2, 2], layer_type="basic")
        return transformers.ResNetModel(config), transformers.ConvNextImageProcessorPil(size={"shortest_edge": 32})
    sizes = dict(hidden_size=32, num_hidden_layers=2, num_attention_heads=2, image_size=24, patch_size=8)
    model = transformers.Dinov2WithRegistersModel(
        transformers.Dinov2WithRegistersConfig(**sizes, num_register_tokens=2)
    )
    model.embeddings.position_embeddings.data[0, 1 + 5, 0] = 1000
    return model, transformers.ViTImageProcessorPil(size={"height": 24, "width": 24})


def saved(pair, folder):
    for part in pair:
        part.save_pretrained(folder)
    return folder


def outputs_of(blocks, model, **inputs):
    """The output of each block for one input, in float64."""
    import torch

    outputs = []
    keep = lambda _, __, y: outputs.append((y[0] if isinstance(y, tuple) else y)[0].double().numpy())  # noqa: E731
    hooks = [block.register_forward_hook(keep) for block in blocks]
    was_training = model.training
    with torch.no_grad():
        model.eval()(**inputs)
    model.train(was_training)
    for hook in hooks:
        hook.remove()
    return outputs


def segment_means(gpt2, bert, texts, longest):
    """Both models' blocks on the segments without GPT-2's first token or a special one, and each segment's text."""
    from jaxsim.pretrained import common_segments

    bodies = [model.base_model for model, _ in (gpt2, bert)]
    all_blocks = bodies[0].h, bodies[1].encoder.layer
    rows = ([], [])
    groups = []
    for number, text in enumerate(texts):
        options = dict(truncation=True, return_offsets_mapping=True, return_tensors="pt")
        tokens = [pair[1](text, max_length=n, **options) for pair, n in zip((gpt2, bert), longest, strict=True)]
        ids = common_segments(*(t.offset_mapping[0] for t in tokens))
        is_special = [t.input_ids[0].numpy() == special for t, special in zip(tokens, (50256, 102), strict=True)]
        segments = sorted(set(ids[0]) - {-1, ids[0][0], *ids[0][is_special[0]], *ids[1][is_special[1]]})
        groups += [number] * len(segments)
        for side in range(2):
            layers = np.stack(outputs_of(all_blocks[side], bodies[side], input_ids=tokens[side].input_ids))
            rows[side].extend(layers[:, ids[side] == segment].mean(axis=1) for segment in segments)
    return np.stack(rows[0], axis=1), np.stack(rows[1], axis=1), np.array(groups)


def photographs(count):
    from PIL import Image

    pixels = np.random.default_rng(0).integers(256, size=(count, 5, 7, 3), dtype=np.uint8)
    return [Image.fromarray(x).resize((56, 40)) for x in pixels]
