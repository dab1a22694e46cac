"""`pretrained.collect`."""

import gc
import tracemalloc
import weakref

import numpy as np
import pytest
from data import close
from small_models import POSITIONS, TEXTS, image_model, outputs_of, photographs, saved, segment_means, text_model

import jaxsim
from jaxsim import JaxsimWarning, pretrained

pytestmark = pytest.mark.models


def stacked(layers):
    return np.stack(list(layers.values()))


@pytest.mark.parametrize("batch_size", [1, 16])
def test_two_tokenisers_give_the_means_of_their_common_segments(batch_size, capsys):
    models = text_model("gpt2"), text_model("bert")
    a, b, groups = pretrained.collect(*models, texts=TEXTS, batch_size=batch_size)
    right_a, right_b, right_groups = segment_means(*models, TEXTS, (POSITIONS, POSITIONS))
    assert list(a) == ["h.0", "h.1"] and list(b) == [f"encoder.layer.{i}" for i in range(3)]
    assert np.array_equal(groups, right_groups) and set(groups) == set(range(8)) - {TEXTS.index("Word")}
    close(stacked(a), right_a)
    close(stacked(b), right_b, 2e-6)
    assert all(model.training for model, _ in models) and models[0][1].pad_token is None
    report = capsys.readouterr().err
    assert "ends of long texts 1; special tokens 1; outliers 8." in report and "special tokens 17; outliers 0" in report
    assert f"are {len(groups)} of" in report and "from 7 of 8 texts" in report


def test_one_tokeniser_gives_tokens_and_an_encoder_decoder_its_encoder():
    model, tokeniser = text_model("t5")
    layers, groups = pretrained.collect((model, tokeniser), texts=["", *TEXTS[:3]])
    tokens = [tokeniser(text, return_tensors="pt").input_ids for text in TEXTS[:3]]
    right = [np.stack(outputs_of(model.encoder.block, model.encoder, input_ids=ids))[:, :-1] for ids in tokens]
    assert list(layers) == ["block.0", "block.1"]
    assert np.bincount(groups).tolist() == [0, *(ids.shape[1] - 1 for ids in tokens)]
    close(stacked(layers), np.concatenate(right, axis=1), 5e-6)


def test_the_mean_of_a_text_has_no_huge_token_unless_that_is_asked_for():
    model, tokeniser = pair = text_model("gpt2")
    tokens = [tokeniser(text, return_tensors="pt").input_ids for text in TEXTS[:5]]
    outputs = [outputs_of(model.transformer.h, model, input_ids=ids)[-1] for ids in tokens]
    layers, groups = pretrained.collect(pair, texts=TEXTS[:5], unit="text", layers="h.1")
    assert groups.tolist() == [0, 1, 2, 4]
    close(layers["h.1"], [outputs[number][1:].mean(axis=0) for number in groups])
    layers, _ = pretrained.collect(pair, texts=TEXTS[:5], unit="text", drop_outliers=False)
    close(layers["h.1"], [output.mean(axis=0) for output in outputs])


def test_huge_first_tokens_are_found_where_they_are_the_majority():
    words = ["cat", "dog", "house", "tree", "unbelievably"]
    layers, groups = pretrained.collect(text_model("gpt2"), texts=words)
    assert set(groups) == {4} and np.abs(layers["h.1"]).max() < 1
    with pytest.raises(ValueError, match="No sample is left.*put single words into sentences"):
        pretrained.collect(text_model("gpt2"), text_model("bert"), texts=["cat", "dog", "Paris", "remarkably"])


def test_an_image_is_the_mean_of_its_ordinary_patches_or_pixels():
    (resnet, resnets_processor), (vit, vits_processor) = models = image_model("resnet"), image_model("vit")
    images = photographs(5)
    a, b, groups = pretrained.collect(*models, images=images, batch_size=2)
    ordinary_patches = [3 + patch for patch in range(9) if patch != 5]
    assert groups.tolist() == list(range(5))
    for number, image in enumerate(images):
        maps = outputs_of(resnet.encoder.stages, resnet, **resnets_processor(image, return_tensors="pt"))
        tokens = outputs_of(vit.encoder.layer, vit, **vits_processor(image, return_tensors="pt"))
        close(np.concatenate([x[number] for x in a.values()]), np.concatenate([x.mean((1, 2)) for x in maps]), 2e-6)
        close([x[number] for x in b.values()], [x[ordinary_patches].mean(axis=0) for x in tokens], 2e-6)


def test_images_are_read_as_a_viewer_shows_them(tmp_path):
    from PIL import Image

    (colour,) = photographs(1)
    grey = colour.convert("L")
    half_white = np.array(colour)
    half_white[:20] = 255
    transparent = np.array(colour.convert("RGBA"))
    transparent[:20, :, 3] = 0
    turned = Image.Exif()
    turned[0x0112] = 6
    (tmp_path / "c/.thumbnails").mkdir(parents=True)
    grey.save(tmp_path / "a.PNG")
    Image.fromarray(np.uint16(grey) * 257).save(tmp_path / "b.tiff")
    Image.fromarray(transparent).save(tmp_path / "c/a.png")
    colour.rotate(90, expand=True).save(tmp_path / "c/b.png", exif=turned)
    for name in ("._a.png", "c/.thumbnails/a.png", "notes.txt"):
        (tmp_path / name).write_text("no image")

    with pytest.warns(JaxsimWarning, match="left out: 'notes.txt'"):
        found, _ = pretrained.collect(image_model("vit"), images=tmp_path)
    right, _ = pretrained.collect(image_model("vit"), images=[grey.convert("RGB")] * 2 + [half_white, colour])
    close(stacked(found), stacked(right))

    cut_off = tmp_path / "cut.png"
    cut_off.write_bytes((tmp_path / "c/a.png").read_bytes()[:200])
    for broken in (cut_off, tmp_path / "._a.png"):
        with pytest.raises(OSError, match=f"Cannot read .*{broken.name}"):
            pretrained.collect(image_model("vit"), images=[colour, broken])


def test_folders_are_loaded_one_at_a_time_and_a_directory_keeps_the_result(tmp_path, monkeypatch):
    import transformers

    models = text_model("gpt2"), text_model("bert")
    folders = [saved(pair, tmp_path / name) for pair, name in zip(models, "ab", strict=True)]
    loaded = weakref.WeakSet()
    from_pretrained = transformers.AutoModel.from_pretrained

    def load_alone(*arguments, **options):
        assert not loaded and options["trust_remote_code"] is False
        model, report = from_pretrained(*arguments, **options)
        loaded.add(model)
        return model, report

    monkeypatch.setattr(transformers.AutoModel, "from_pretrained", load_alone)
    (tmp_path / "texts.txt").write_bytes(("\ufeff" + "\r\n\r\n".join(TEXTS)).encode())
    a, b, groups = pretrained.collect(*folders, texts=tmp_path / "texts.txt", directory=tmp_path / "out")
    right_a, right_b, right_groups = pretrained.collect(*models, texts=TEXTS)
    assert isinstance(a["h.0"], np.memmap) and not loaded
    close(stacked(a), stacked(right_a))
    close(stacked(b), stacked(right_b), 2e-6)
    assert groups.tolist() == right_groups.tolist() == jaxsim.io.load(tmp_path / "out/2")["values"].tolist()

    with pytest.raises(ValueError, match="No layer is named 'blocks'"):
        pretrained.collect(models[0], texts=TEXTS, layers="blocks", directory=tmp_path / "out")
    assert sorted(path.name for path in (tmp_path / "out").iterdir()) == ["0", "1", "2", "jaxsim.json"]
    close(stacked(jaxsim.io.load(tmp_path / "out/0")), stacked(right_a))


def test_with_a_directory_the_layers_do_not_pile_up_in_memory(tmp_path):
    texts = [f"This is text number {number}, and it is followed by a few more words." for number in range(640)]
    pretrained.collect(text_model("bert"), texts=texts[:32])
    gc.collect()
    tracemalloc.start()
    layers, _ = pretrained.collect(text_model("bert"), texts=texts, layers="encoder.*.dense", directory=tmp_path)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < sum(x.nbytes for x in layers.values()) / 4


def test_kinds_of_model_with_traps_of_their_own(tmp_path):
    import transformers

    sizes = dict(hidden_size=16, num_hidden_layers=2, num_attention_heads=2, intermediate_size=16)
    autoencoder = transformers.ViTMAEModel(transformers.ViTMAEConfig(**sizes, image_size=24, patch_size=8))
    pair = autoencoder, image_model("vit")[1]
    first, second = (stacked(pretrained.collect(pair, images=photographs(2))[0]) for _ in range(2))
    close(first, second)
    assert autoencoder.config.mask_ratio == 0.75

    bert, tokeniser = text_model("bert")
    config = transformers.RobertaConfig(**sizes, max_position_embeddings=tokeniser.model_max_length)
    _, groups = pretrained.collect((transformers.RobertaModel(config), tokeniser), texts=["word " * 600])
    assert len(groups) == 512 - 2 - 2

    t5, t5_tokeniser = text_model("t5")
    encoder = transformers.T5EncoderModel(transformers.T5Config.from_dict(t5.config.to_dict()))
    layers, _ = pretrained.collect(saved((encoder, t5_tokeniser), tmp_path / "encoder"), texts=TEXTS[:2])
    assert list(layers) == ["block.0", "block.1"]

    with pytest.raises(ValueError, match="No layer is named 'pooler'"):  # Its weights would be random.
        pretrained.collect(saved((bert, tokeniser), tmp_path / "bert"), texts=TEXTS, unit="text", layers="pooler")
    flattening = transformers.OPTModel(transformers.OPTConfig(**sizes, ffn_dim=8, word_embed_proj_dim=16))
    with pytest.warns(JaxsimWarning, match="first axis"), pytest.raises(ValueError, match="Choose other layers"):
        pretrained.collect((flattening, tokeniser), texts=TEXTS[:2], unit="text", layers="*fc2")
    with pytest.raises(ValueError, match="takes no input_ids"):
        pretrained.collect((autoencoder, tokeniser), texts=TEXTS)


def test_models_that_would_give_nonsense_are_refused(tmp_path):
    model, tokeniser = text_model("gpt2")
    model.save_pretrained(tmp_path / "alone")
    with pytest.raises(ValueError, match="alone has no tokeniser"):
        pretrained.collect(tmp_path / "alone", texts=TEXTS)
    tokeniser.save_pretrained(tmp_path / "alone")
    config = tmp_path / "alone/config.json"
    config.write_text(config.read_text().replace('"n_layer": 2', '"n_layer": 3'))
    with pytest.raises(ValueError, match="alone has no weights for 'h.2"):
        pretrained.collect(tmp_path / "alone", texts=TEXTS)

    config.write_text('{"model_type": "own", "auto_map": {"AutoConfig": "own.Config"}}')
    (tmp_path / "alone/own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w').close()")
    with pytest.raises(OSError, match="without running its code"):
        pretrained.collect(tmp_path / "alone", texts=TEXTS)
    assert not (tmp_path / "ran").exists()

    with pytest.raises(ValueError, match="BertForMaskedLM: its tokeniser gives the id 50,256"):
        pretrained.collect((text_model("bert")[0], tokeniser), texts=TEXTS)
    with pytest.raises(TypeError, match="needs a tokeniser for texts"):
        pretrained.collect(image_model("vit"), texts=TEXTS)


def test_without_a_network_only_the_error_is_shown(monkeypatch, caplog):
    import logging

    import transformers

    def unreachable(*_, **__):
        logging.getLogger("huggingface_hub.utils").warning("Retrying in 1s")
        raise OSError("We couldn't connect.\nCheck your connection.")

    monkeypatch.setattr(transformers.AutoConfig, "from_pretrained", unreachable)
    with pytest.raises(OSError, match=r"^Cannot load org/name: .*the network.*\(We couldn't connect.\)$"):
        pretrained.collect("org/name", texts=TEXTS)
    assert not caplog.records


def test_inputs_that_are_refused_or_doubted(monkeypatch, tmp_path):
    bert = text_model("bert")
    for encoding, message in (("utf-16", "is not UTF-8"), ("utf-16-le", "holds a NUL")):
        (tmp_path / "texts.txt").write_text("plain words", encoding)
        with pytest.raises(ValueError, match=message):
            pretrained.collect(bert, texts=tmp_path / "texts.txt")
    with pytest.raises(TypeError, match="Text 1 must be a string, but is a float"):
        pretrained.collect(bert, texts=["a", np.nan])
    with pytest.raises(TypeError, match="Pass its column"):
        pretrained.collect(bert, texts={"text": TEXTS})
    with pytest.raises(TypeError, match="like a single image"):
        pretrained.collect(image_model("vit"), images=np.zeros((8, 8, 3), np.uint8))
    with pytest.raises(FileNotFoundError, match="One text: no such file"):
        pretrained.collect(bert, texts="One text")
    with pytest.raises(TypeError, match="Image 0 must be"):
        pretrained.collect(image_model("vit"), images=np.zeros((2, 3, 8, 8), np.float32))
    with pytest.warns(JaxsimWarning, match="8 of 16 texts are repeats"):
        pretrained.collect(bert, texts=2 * TEXTS)
    monkeypatch.setattr("jaxsim._limits._ALWAYS_ALLOWED_BYTES", 1000)
    with pytest.raises(ValueError, match="would take about .* KiB.*Give a directory"):
        pretrained.collect(bert, texts=TEXTS)
