"""`jaxsim compare` and `jaxsim profile` on models."""

import json
from pydoc_data.topics import topics

import numpy as np
import pytest
from data import close
from small_models import POSITIONS, TEXTS, image_model, photographs, saved, segment_means, text_model

import jaxsim
from benchmarks import reference
from jaxsim._cli.chance import rows_of_other_groups
from jaxsim._cli.main import main


@pytest.fixture(autouse=True)
def _in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write(name, lines):
    with open(name, "w", encoding="utf-8") as file:
        file.write("\n".join(lines))


def result_of(command):
    assert main([*command.split(), "--json", "out.json"]) == 0
    with open("out.json") as file:
        return json.load(file)


def debiased_matrix(a, b, groups):
    k, l = ([reference.center_between_groups(reference.gram(x), groups) for x in layers] for layers in (a, b))
    return np.array([[reference.cosine(row, column) for column in l] for row in k])


@pytest.mark.models
def test_texts_are_groups_and_so_are_their_copies(monkeypatch):
    monkeypatch.setattr("jaxsim._cli.chance._COPIED_BYTES", 1)
    pairs = [text_model(name) for name in ("gpt2", "bert")]
    saved(pairs[0], "gpt2")
    saved(pairs[1], "bert")
    texts = [*TEXTS, TEXTS[0]]
    write("texts.txt", ["", *texts])
    a, b, groups = segment_means(*pairs, texts, (POSITIONS, POSITIONS))
    groups %= len(TEXTS)

    record = result_of("compare gpt2 bert --texts texts.txt --plot out.png")
    close(record["values"], debiased_matrix(a, b, groups), 2e-6)
    assert record["measure"] == "debiased_cka" and record["collected"]["samples"] == len(groups)
    assert record["collected"]["left_out"]["a"]["outliers"] == len(texts)
    order, has_partner = rows_of_other_groups(groups, seed=0)
    close(record["chance"], debiased_matrix(a[:, has_partner], b[:, order[has_partner]], groups[has_partner]), 2e-6)
    assert main(["plot", "out.json", "--plot", "again.png"]) == 0

    record = result_of("compare gpt2 gpt2 --texts texts.txt --measure nbs --plot out.svg --directory kept")
    a = jaxsim.io.load("kept/0").values()
    order, has_partner = rows_of_other_groups(jaxsim.io.load("kept/1")["values"] % len(TEXTS), seed=0)
    close(record["chance"], [[reference.nbs(x[has_partner], y[order][has_partner]) for y in a] for x in a], 5e-6)
    with open("out.svg") as picture:
        assert "chance would score" in picture.read()
    close(result_of("compare kept/0 --measure nbs")["values"], record["values"])


@pytest.mark.models
def test_a_profile_takes_its_classes_from_subfolders_or_a_file(tmp_path, capsys):
    images = photographs(12)
    for number, image in enumerate(images):
        (tmp_path / f"pets/{'cat' if number < 5 else 'dog'}").mkdir(parents=True, exist_ok=True)
        image.save(tmp_path / f"pets/{'cat' if number < 5 else 'dog'}/{number:02}.png")
    layers, _ = jaxsim.pretrained.collect(image_model("vit"), images=images)
    right = jaxsim.profile(layers, np.arange(12) < 5, k=(3,))
    saved(image_model("vit"), "vit")
    close(result_of("profile vit --images pets -k 3")["cosine_separation"], right.cosine_separation)

    # The single word has no sample, so its label must be skipped.
    labels = ["a", "b", "a", "a", "b", "b", "a", "b"]
    write("texts.txt", TEXTS)
    write("labels.txt", labels)
    layers, groups = jaxsim.pretrained.collect(text_model("gpt2"), texts=TEXTS, unit="text")
    right = jaxsim.profile(layers, np.array(labels)[groups], k=(3,))
    saved(text_model("gpt2"), "gpt2")
    on_texts = "profile gpt2 --texts texts.txt --labels labels.txt -k 3"
    close(result_of(on_texts)["cosine_separation"], right.cosine_separation)

    write("labels.txt", labels[1:])
    for command, message in {
        on_texts: "holds 7 labels, but there are 8 texts",
        "profile vit --images pets/cat": "00.png has no class",
        "compare gpt2 --images pets": "Cannot load gpt2: it has no image processor",
        "compare no/such/model --texts texts.txt": "Cannot load no/such/model: it is no folder",
        "compare gpt2": "gpt2 is a model. Give it --texts or --images",
    }.items():
        capsys.readouterr()
        assert main(command.split()) == 1
        (line,) = capsys.readouterr().err.splitlines()
        assert message in line


@pytest.mark.models
@pytest.mark.large
def test_gpt2_against_bert():
    from transformers import AutoModel, AutoTokenizer

    names = "openai-community/gpt2", "google-bert/bert-base-uncased"
    lines = (line.strip() for line in topics["types"].splitlines() if len(line) > 50)
    texts = list(dict.fromkeys(lines))[:24]  # The reference takes each line for a group, so none may be a copy.
    write("texts.txt", texts)
    scores = np.array(result_of(f"compare {names[0]} {names[1]} --texts texts.txt")["values"])
    pairs = [(AutoModel.from_pretrained(name), AutoTokenizer.from_pretrained(name)) for name in names]
    close(scores, debiased_matrix(*segment_means(*pairs, texts, (1024, 512))), 5e-6)
    best_columns = scores.argmax(axis=1)
    assert best_columns[0] <= 1 and best_columns[-2] >= 3 and scores[0, 0] > scores[0, -1] + 0.1


@pytest.mark.parametrize(
    "command, message",
    [
        ("compare a b --texts texts.txt --mask m", "--mask applies to files"),
        ("compare texts.txt --unit text", "--unit applies to models"),
        ("compare org/a org/b", "If it is a model, add --texts or --images"),
        ("compare a b --texts texts.txt", "holds only 2 different lines"),
        ("compare a b --texts texts.txt --json texts.txt", "already uses that file"),
        ("profile a --texts texts.txt", "profile needs --labels"),
    ],
)
def test_a_wrong_command_is_refused_before_any_model_is_loaded(command, message, capsys):
    write("texts.txt", ["one", "two", "", "one", "two"])
    assert main(command.split()) == 1 and message in capsys.readouterr().err


def test_chance_pairs_each_row_with_the_same_place_of_another_group():
    groups = np.random.default_rng(0).permutation(np.repeat(np.arange(20), np.arange(20) + 10))
    places = np.array([np.sum(groups[:row] == group) for row, group in enumerate(groups)])
    order, has_partner = rows_of_other_groups(groups, seed=1)
    assert (groups[order] != groups).all() and (places[order] == places)[has_partner].all()
    assert len(set(order[has_partner])) == has_partner.sum() == len(groups) - 19
