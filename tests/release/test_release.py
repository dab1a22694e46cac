"""Programs written against a release keep working, and what it stored still opens. `record.py` wrote the folders."""

import json
import shutil
from pathlib import Path

import jax
import numpy as np
import orbax.checkpoint as ocp
import pytest
import record
from data import close

from benchmarks import reference
from jaxsim import io, streaming
from jaxsim._cli.main import main

RELEASES = [path.parent for path in sorted(Path(__file__).parent.glob("*/signatures.json"))]
each_release = pytest.mark.parametrize("release", RELEASES, ids=lambda path: path.name)


def stored(release, name):
    return json.loads((release / f"{name}.json").read_text())


def each_stored(*patterns):
    """The files or folders of every release that has them."""
    paths = [path for release in RELEASES for pattern in patterns for path in sorted(release.glob(pattern))]
    return pytest.mark.parametrize("path", paths, ids=lambda path: path.relative_to(Path(__file__).parent).as_posix())


@each_release
def test_signatures(release):
    """A function may gain options, a required argument a default, and a class attributes."""
    now = record.signatures()
    for name in now:
        if name.startswith("objectives."):  # Without `reduce`, a loss flattens, or refuses as CHANGELOG.md says.
            now[name]["parameters"] = [p.replace("reduce=None", "reduce='flatten'") for p in now[name]["parameters"]]
    # Without `repel`, these two stand for the same numbers, which tests/training/test_repel.py checks.
    numbers = {
        "KEYWORD_ONLY decay=None": "KEYWORD_ONLY decay=0.99",
        "KEYWORD_ONLY refresh=None": "KEYWORD_ONLY refresh=20",
    }
    running_init = now["objectives.running_init"]
    running_init["parameters"] = [numbers.get(p, p) for p in running_init["parameters"]]
    for name, then in stored(release, "signatures").items():
        without_defaults = {p: p.partition("=")[0] for p in now[name]["parameters"]}
        parameters = [bare if bare in then["parameters"] else p for p, bare in without_defaults.items()]
        kept = [p for p in parameters if p in then["parameters"]]
        added = [p for p in parameters if p not in then["parameters"]]
        assert kept == then["parameters"], name
        assert all(p.startswith("KEYWORD_ONLY") and "=" in p for p in added), name
        assert set(then["attributes"]) <= set(now[name]["attributes"]), name


@each_release
def test_flags(release):
    """A flag may gain choices, and a required one may become optional."""
    now, then = record.flags(), stored(release, "flags")
    # For files, no measure stands for CKA, which the commands' stored results check.
    now["compare --measure"]["form"] = now["compare --measure"]["form"].replace("default=None", "default=cka")
    for flag, fact in then.items():
        forms = fact["form"], fact["form"].replace("required=True", "required=False")
        assert now[flag]["form"] in forms and set(fact["choices"]) <= set(now[flag]["choices"]), flag
    commands = {flag.split()[0] for flag in then}
    added = [flag for flag in now.keys() - then.keys() if flag.split()[0] in commands]
    assert not any("required=True" in now[flag]["form"] for flag in added)


@pytest.mark.slow
@pytest.mark.parametrize("name", record.VALUES)
def test_values_and_gradients(name):
    leaves = record.value(name)
    recorded = [values[name] for values in (stored(release, "values") for release in RELEASES) if name in values]
    assert recorded
    for old_leaves in recorded:
        for now, then in zip(leaves, old_leaves, strict=True):
            close(now, then, 1e-5 * np.abs(then).max(), 0)


def assert_holds(now, then):
    if isinstance(then, dict):
        for key in then:
            assert_holds(now[key], then[key])
    elif isinstance(then, list):
        for pair in zip(now, then, strict=True):
            assert_holds(*pair)
    else:
        assert now == (pytest.approx(then, rel=1e-5, abs=2e-6) if isinstance(then, float) else then)


@pytest.mark.slow
@pytest.mark.parametrize("command", record.COMMANDS)
def test_results_keep_every_key_and_value(command):
    now = json.loads(record.result_of(command))
    for release in RELEASES:
        assert_holds(now, stored(release, command))


@each_stored(*record.STREAMS)
def test_a_stored_stream_goes_on(path):
    options = record.STREAMS[path.name]
    with ocp.StandardCheckpointer() as checkpointer:
        state = checkpointer.restore(path, streaming.init(record.A, record.B, **options))
    state = streaming.update(state, *record.batch(np.s_[14:]))

    def hsic(x, y):
        return 14 * reference.hsic(x[:14], y[:14]) + 10 * reference.hsic(x[14:], y[14:])

    def minibatch_cka(x, y):
        return hsic(x, y) / np.sqrt(hsic(x, x) * hsic(y, y))

    measure, f = ("nbs", reference.nbs) if options["estimator"] == "exact" else ("debiased_cka", minibatch_cka)
    if "pairs" in options:
        expected = [f(record.A[x], record.B[y]) for x, y in options["pairs"]]
    else:
        expected = reference.matrix(f, record.A.values(), record.B.values())
    assert state.count == 24
    close(streaming.compute(state, measure=measure), expected)


@each_stored(*record.WEIGHTED_STREAMS)
def test_a_stored_stream_with_weights_goes_on(path):
    options = record.WEIGHTED_STREAMS[path.name]
    with ocp.StandardCheckpointer() as checkpointer:
        state = checkpointer.restore(path, streaming.init(record.A, record.B, **options))
    state = streaming.update(state, *record.batch(np.s_[14:]), sample_weight=record.WEIGHTS[14:])
    a, b = record.batch(np.repeat(np.arange(24), record.WEIGHTS))
    if "pairs" in options:
        expected = [reference.nbs(a[x], b[y]) for x, y in options["pairs"]]
    else:
        expected = reference.matrix(reference.nbs, a.values(), b.values())
    close(streaming.compute(state, measure="nbs"), expected)


@pytest.mark.slow
@each_stored(*record.RUNNING)
def test_a_stored_running_loss_goes_on_as_it_would_have(path):
    """From Orbax's checkpoint, and from the list of leaves."""
    fresh = record.running_init(path.name)
    with ocp.StandardCheckpointer() as checkpointer:
        by_orbax = checkpointer.restore(path, fresh)
    by_leaves = jax.tree.unflatten(jax.tree.structure(fresh), np.load(path.with_suffix(".npz")).values())
    tolerance = 2e-4 if "cca" in path.name else 1e-5  # Whitening magnifies the rounding of other machine code.
    for state in (by_orbax, by_leaves):
        state, results = record.running_steps(state, record.LATER_STEPS)
        assert state.steps == record.LATER_STEPS.stop
        for now, then in zip(results, stored(path.parent, path.name), strict=True):
            close(now, then, tolerance * np.abs(then).max(), 0)


@each_stored("results/*.json")
def test_a_saved_result_opens_whole(path, tmp_path):
    result = io.load_result(path)
    assert type(result).__name__ == path.stem
    io.save_result(tmp_path / "again.json", result)
    then = json.loads(path.read_text())
    del then["format_version"]
    assert_holds(json.loads((tmp_path / "again.json").read_text()), then)


@each_stored("collected")
def test_a_collected_folder_opens_and_can_be_replaced(path, tmp_path):
    layers, labels = record.COLLECTED
    found = io.load(path / "0")
    assert list(found) == list(layers)
    for name, x in layers.items():
        assert found[name].dtype == x.dtype
        close(found[name], x.astype(float))
    assert io.load(path / "1")["values"].tolist() == labels.tolist()
    assert list(record.collect(shutil.copytree(path, tmp_path / "run"))[0]) == list(layers)


@each_release
@pytest.mark.parametrize("command", record.COMMANDS)
def test_a_stored_result_opens_and_is_drawn(release, command, tmp_path):
    then, result = stored(release, command), io.load_result(release / f"{command}.json")
    then |= then.get("permutation_test", {}) | {"value": then.get("values")}
    for name, now in vars(result).items():
        np.testing.assert_array_equal(now, np.float32(then[name]) if hasattr(now, "dtype") else then[name])
    assert main(["plot", str(release / f"{command}.json"), "--plot", str(tmp_path / "picture.svg")]) == 0
    assert "a.npz" in (tmp_path / "picture.svg").read_text(encoding="utf-8")
