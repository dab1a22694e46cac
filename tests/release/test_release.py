"""Programs written against a release keep working, and what it stored still opens. `record.py` wrote the folders."""

import json
from pathlib import Path

import numpy as np
import orbax.checkpoint as ocp
import pytest
import record
from data import close

from benchmarks import reference
from jaxsim import io, streaming
from jaxsim._cli.main import main

RELEASES = [path.parent for path in sorted(Path(__file__).parent.glob("*/signatures.json"))]
pytestmark = pytest.mark.parametrize("release", RELEASES, ids=lambda path: path.name)


def stored(release, name):
    return json.loads((release / f"{name}.json").read_text())


def test_signatures(release):
    """A function may gain options, and a class attributes."""
    now = record.signatures()
    for name, then in stored(release, "signatures").items():
        kept = [p for p in now[name]["parameters"] if p in then["parameters"]]
        added = [p for p in now[name]["parameters"] if p not in then["parameters"]]
        assert kept == then["parameters"], name
        assert all(p.startswith("KEYWORD_ONLY") and "=" in p for p in added), name
        assert set(then["attributes"]) <= set(now[name]["attributes"]), name


def test_flags(release):
    now, then = record.flags(), stored(release, "flags")
    for flag, fact in then.items():
        assert now[flag]["form"] == fact["form"] and set(fact["choices"]) <= set(now[flag]["choices"]), flag
    commands = {flag.split()[0] for flag in then}
    added = [flag for flag in now.keys() - then.keys() if flag.split()[0] in commands]
    assert not any("required=True" in now[flag]["form"] for flag in added)


@pytest.mark.slow
@pytest.mark.parametrize("name", record.VALUES)
def test_values_and_gradients(release, name):
    for now, then in zip(record.value(name), stored(release, "values")[name], strict=True):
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
def test_results_keep_every_key_and_value(release, command):
    assert_holds(json.loads(record.result_of(command)), stored(release, command))


@pytest.mark.parametrize("estimator, measure", record.ESTIMATORS.items())
def test_a_stored_stream_goes_on(release, estimator, measure):
    with ocp.StandardCheckpointer() as checkpointer:
        state = checkpointer.restore(release / estimator, streaming.init(record.A, record.B, estimator=estimator))
    state = streaming.update(state, *record.batch(np.s_[14:]))

    def hsic(x, y):
        return 14 * reference.hsic(x[:14], y[:14]) + 10 * reference.hsic(x[14:], y[14:])

    f = reference.nbs if estimator == "exact" else lambda x, y: hsic(x, y) / np.sqrt(hsic(x, x) * hsic(y, y))
    assert state.count == 24
    close(streaming.compute(state, measure=measure), reference.matrix(f, record.A.values(), record.B.values()))


@pytest.mark.parametrize("command", record.COMMANDS)
def test_a_stored_result_opens_and_is_drawn(release, command, tmp_path):
    then, result = stored(release, command), io.load_result(release / f"{command}.json")
    then |= then.get("permutation_test", {}) | {"value": then.get("values")}
    for name, now in vars(result).items():
        np.testing.assert_array_equal(now, np.float32(then[name]) if hasattr(now, "dtype") else then[name])
    assert main(["plot", str(release / f"{command}.json"), "--plot", str(tmp_path / "picture.svg")]) == 0
    assert "a.npz" in (tmp_path / "picture.svg").read_text(encoding="utf-8")
