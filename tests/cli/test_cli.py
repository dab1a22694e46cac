import io
import json
import signal
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

import jax
import numpy as np
import pytest
from data import close, normal, related, slow
from safetensors.numpy import save_file

import jaxsim
from benchmarks import reference
from jaxsim._cli import compare, request
from jaxsim._cli.main import main

pytestmark = pytest.mark.filterwarnings("always::jaxsim.JaxsimWarning")  # The command prints them.
X, Y, Z = related(40, (30, 30, 5))


@pytest.fixture(autouse=True)
def _files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.savez("a.npz", x=X, dead=X * 0, bad=np.where(np.eye(40, 30), np.nan, X))
    np.savez("b.npz", y=Y, noise=normal(40, 30, seed=7))


def run(command):
    assert main([*command.split(), "--json", "out.json"]) == 0
    return json.loads(Path("out.json").read_text(), parse_constant=pytest.fail)


@pytest.mark.parametrize("flags", ["", "--batch-size 16"])
def test_compare(flags, capsys):
    record = run(f"compare a.npz b.npz --plot out.png {flags}")
    out, err = capsys.readouterr()
    close(record["values"][0][0], reference.cka(X, Y))
    assert record["values"][1:] == [[None, None]] * 2 and record["rows"] == ["x", "dead", "bad"]
    assert (record["format_version"], record["measure"], record["input_options"]["reduce"]) == (1, "cka", "flatten")
    assert f"{reference.cka(X, Y):.4f} ({reference.cka_chance(X, Y):.2f})" in out
    assert "'dead' of a.npz is undefined (NaN): it is constant" in err and "'bad'" in err and "b.npz" not in err
    assert len(err.splitlines()) == 2
    assert Path("out.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.slow
def test_groups_are_no_layer_and_serve_the_measure_and_the_test(capsys):
    groups = np.arange(40) // 4
    np.savez("c.npz", z=Z, sequence=groups)
    record = run("compare c.npz b.npz --layers-b y --groups sequence --measure heldout_r2 --permutations 19")
    assert record["rows"] == ["z"] and record["groups"] == "sequence"
    close(record["values"][0][0], reference.heldout_r2(Z, Y, groups=groups))
    options = dict(key=jax.random.key(0), measure="heldout_r2", permutations=19, groups=groups)
    close(record["permutation_test"]["null_mean"][0][0], jaxsim.stats.permutation_test(Z, Y, **options).null_mean)


@pytest.mark.slow
def test_a_ridge_is_a_number_or_auto(capsys):
    np.savez("c.npz", z=Z)
    record = run("compare c.npz b.npz --layers-b y --measure heldout_r2 --ridge auto")
    close(record["values"][0][0], reference.heldout_r2(Z, Y))
    assert main(["compare", "c.npz", "--measure", "gulp", "--ridge", "auto"]) != 0
    assert "ridge must be a non-negative number" in capsys.readouterr().err


def test_input_options():
    stack, mask = normal(3, 10, 4, 6), np.arange(6) < np.arange(10)[:, None]
    np.save("stack.npy", stack)
    np.save("mask.npy", mask)
    record = run(
        "compare stack.npy --layer-axis 0 --layers 2 0 --mask mask.npy --reduce tokens --feature-axis 1 --measure nbs"
    )
    close(record["values"][0][1], reference.nbs(*(stack[i].transpose(0, 2, 1)[mask] for i in (2, 0))))


@pytest.mark.slow
def test_permutations_equal_the_librarys(capsys):
    record = run("compare a.npz b.npz --layers x --layers-b * --permutations 50 --plot out.svg")
    test = jaxsim.stats.pairwise_permutation_test([X], jaxsim.io.load("b.npz"), key=jax.random.key(0), permutations=50)
    close(record["permutation_test"]["adjusted_p_value"], np.asarray(test.adjusted_p_value))
    close(record["permutation_test"]["null_mean"], np.asarray(test.null_mean))
    assert record["input_options"]["layers_b"] == ["*"]
    assert "1 of 2 cells" in capsys.readouterr().out


def test_files_beyond_the_limit_are_streamed():
    x, y = related(20_000, (8, 8))
    np.save("x.npy", x)
    np.save("y.npy", y)
    record = run("compare x.npy y.npy --memory-limit 256KiB --measure nbs")
    assert record["streamed"]["estimator"] == "exact"
    close(record["values"], [[reference.nbs(x, y)]])


@pytest.mark.parametrize(
    "command, message",
    [
        ("compare missing.npz", "missing.npz: no such file"),
        ("compare cut.npz", "cut off"),
        ("compare a.npz short.npy", "layer 'short' of b has shape (9, 30), so 9 samples"),
        ("compare a.npz --layers ded", "nearest names are: 'dead'"),
        ("compare a.npz --plot out.xyz", ".png"),
        ("compare a.npz --plot nowhere/out.png", "folder does not exist"),
        ("compare out.json", "already uses"),
        ("profile b.npz --labels short.npy", "labels has shape"),
    ],
)
def test_a_failure_is_one_line_and_keeps_the_output(command, message, capsys):
    Path("cut.npz").write_bytes(Path("a.npz").read_bytes()[:500])
    np.save("short.npy", X[:9])
    Path("out.json").write_text("earlier")
    assert main([*command.split(), "--json", "out.json"]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line and Path("out.json").read_text() == "earlier"


@pytest.mark.slow
def test_profile_reads_labels_as_windows_saves_them(capsys):
    labels = np.where(Z[:, 0] > 0, "chat", "chèvre")
    Path("labels.txt").write_text("\n".join(labels) + "\n\n", encoding="utf-8-sig", newline="\r\n")
    record = run("profile a.npz --labels labels.txt --k 4 64 --plot out.png")
    close(record["fisher_ratio"][0], reference.fisher_ratio(X, labels))
    assert record["label_entropy"][0][1] is None and list(record["undefined"]) == ["dead", "bad"]
    assert "k = 64 is undefined" in capsys.readouterr().err


@pytest.mark.slow
def test_demo(capsys):
    assert main(["demo"]) == 0
    assert sorted(path.name for path in Path("jaxsim-demo").iterdir()) == ["cka.png", "nbs.png"]
    accuracies = [float(word[:-1]) for word in capsys.readouterr().out.split() if word.endswith("%")]
    assert len(accuracies) == 2 and min(accuracies) > 93


def test_a_layer_axis_that_does_not_apply_is_reported(capsys):
    assert run("compare b.npz --layers y --layer-axis 0")["rows"] == ["y"]
    assert "--layer-axis does not apply" in capsys.readouterr().err


@pytest.mark.slow
def test_labels_that_look_alike_are_one_class_and_a_slip_is_reported(capsys):
    labels = ["thé vert", "the\u0301\u00a0vert", "chat", "chat"] * 10
    Path("labels.txt").write_text("\n".join([*labels[:-1], "caht"]), encoding="utf-8")
    record = run("profile b.npz --labels labels.txt --k 4")
    close(record["fisher_ratio"][0], reference.fisher_ratio(Y, np.array([*[0, 0, 1, 1] * 10][:-1] + [2])))
    assert "only one sample the label 'caht'." in capsys.readouterr().err


def test_minibatches_are_drawn_from_the_whole_of_a_sorted_file():
    classes = np.arange(2048) // 256
    x, y = (normal(8, 16, seed=seed)[classes] + normal(2048, 16, seed=seed + 2) for seed in (0, 1))
    np.savez("sorted.npz", x=x, y=y)
    first, second = (run("compare sorted.npz --measure debiased_cka --batch-size 128") for _ in range(2))
    assert first == second and abs(first["values"][0][1] - reference.debiased_cka(x, y)) < 0.01


@pytest.mark.slow
@pytest.mark.parametrize("measure", ["cka", "nbs", "mutual_knn"])
def test_a_terminal_gets_a_bar(measure, monkeypatch):
    terminal = type("Terminal", (io.StringIO,), {"isatty": lambda _: True})()
    monkeypatch.setattr(sys, "stderr", terminal)
    monkeypatch.setattr(request, "tqdm", partial(request.tqdm, mininterval=0, miniters=0))
    monkeypatch.setattr(request, "_PATIENCE", 0)
    run(f"compare b.npz --measure {measure}")
    assert "100%" in terminal.getvalue()


@pytest.mark.slow
def test_ctrl_c_stops_a_long_run_and_keeps_the_output():
    np.save("long.npy", normal(60, 1500, 700))
    Path("out.json").write_text("earlier")
    command = "-m jaxsim compare long.npy --layer-axis 0 --measure nbs --method polar --json out.json"
    with subprocess.Popen([sys.executable, *command.split()], stderr=subprocess.PIPE) as process:
        try:
            time.sleep(20)
            process.send_signal(signal.SIGINT)
            assert process.wait(timeout=2) == -signal.SIGINT and b"Traceback" not in process.stderr.read()
        finally:
            process.kill()
    assert Path("out.json").read_text() == "earlier"


def test_running_out_of_memory_is_one_line(monkeypatch, capsys):
    monkeypatch.setattr(compare, "score_matrix", lambda *_: jax.numpy.zeros((2**25, 2**25)))
    assert main(["compare", "b.npz"]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert "Out of memory" in line


def test_arrays_of_the_file_as_labels_and_mask(capsys):
    labels, mask = Z[:, 0] > 0, np.arange(40) % 5 > 0
    np.savez("all.npz", y=Y, x=X, labels=labels, attention_mask=mask)
    record = run("compare all.npz --labels all.npz --mask attention_mask")
    assert record["rows"] == ["y", "x"] and not capsys.readouterr().err
    close(record["values"][0][1], reference.cka(Y[mask], X[mask]))
    assert run("compare all.npz --mask attention_mask")["rows"] == ["y", "x", "labels"]
    assert "whole numbers in 'labels'" in capsys.readouterr().err
    np.savez("other.npz", y=Y, attention_mask=~mask)
    assert main(["compare", "all.npz", "other.npz", "--mask", "attention_mask"]) == 1
    assert "'attention_mask' differs between all.npz and other.npz" in capsys.readouterr().err
    assert main(["profile", "all.npz", "--labels", "lables"]) == 1
    assert "lables: no such file, and no such array in all.npz" in capsys.readouterr().err


def test_a_lost_order_and_a_likely_stack_are_reported(capsys):
    save_file({"embed": X, "block1": Y, "head": X}, "run.safetensors")
    run("compare run.safetensors --plot out.png")
    (line,) = capsys.readouterr().err.splitlines()
    assert "true order is unknown. Using: block1, embed, head" in line
    save_file({"h10": X, "h9": Y, "mask": np.ones(40)}, "run.safetensors")
    assert run("compare run.safetensors --mask mask")["rows"] == ["h9", "h10"] and not capsys.readouterr().err
    np.save("stack.npy", normal(13, 40, 8))
    assert run("compare stack.npy")["rows"] == ["stack"]
    assert "one layer of 13 samples. If its first axis counts layers, pass --layer-axis 0" in capsys.readouterr().err


@pytest.mark.parametrize(
    "flags, level",
    [("mutual_knn", "(0.26)"), ("mutual_knn --k 2", "at most 0.0513"), slow("linear_r2 --batch-size 16", "(0.77)")],
)
def test_the_chance_level_is_shown_where_a_formula_gives_it(flags, level, capsys):
    assert run(f"compare a.npz b.npz --measure {flags}")["chance"][1] == [None, None]
    assert level in capsys.readouterr().out


@pytest.mark.parametrize("flags", ["", "--batch-size 16"])
def test_features_that_are_never_finite_are_named(flags):
    np.savez("a.npz", x=np.where(np.isin(np.arange(30), [3, 17])[None], np.nan, X))
    cause = run(f"compare a.npz b.npz {flags}")["undefined"]["a"]["x"]
    assert cause.startswith("2 of its 30 features are NaN") and cause.endswith(": 3, 17")


@pytest.mark.slow
def test_the_chance_level_of_layers_with_ties_comes_from_shuffles(capsys):
    rng = np.random.default_rng(0)
    x, y = (normal(3, 5, seed=seed)[rng.integers(3, size=600)] for seed in (0, 1))
    np.savez("a.npz", x=x, untied=normal(600, 5))
    np.savez("b.npz", y=y)
    record = run("compare a.npz b.npz --measure mutual_knn")
    shuffled = np.mean([reference.mutual_knn(x, rng.permutation(y)) for _ in range(10)])
    close(record["chance"][0][0], shuffled, 0.04)
    close(record["chance"][1][0], 10 / 599)
    assert shuffled > 0.25 and capsys.readouterr().err.count("depends on the order of the rows") == 1
