"""The examples in the manual, the notebooks, the benchmark and the installed package all run."""

import json
import re
import subprocess
import sys
import tomllib
import venv
from pathlib import Path
from unittest import mock

import jax
import numpy as np
import pytest
from data import ignore_huge_rows

import jaxsim
from jaxsim._cli.main import main
from jaxsim._measures.registry import MEASURES

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/*.md"))]


def examples(text):
    """The Python blocks, and as calls, the commands in a block that has a title."""
    blocks = re.findall(r'^```(python|sh(?= title))(?: title="\w+")?\n(.*?)^```', text, re.M | re.S)
    call = lambda line: f"assert main({line.split()[1:]}) == 0"  # noqa: E731
    return [code if kind == "python" else "\n".join(map(call, code.splitlines())) for kind, code in blocks]


def runs_of(page):
    """A page runs from top to bottom, but each recipe runs alone."""
    text = page.read_text("utf-8")
    parts = text.split("\n### ") if page.name == "recipes.md" else [text]
    for part in filter(examples, parts):
        code = "\n".join(examples(part))
        marks = [pytest.mark.models if re.search("transformers|torch|pretrained", code) else pytest.mark.slow]
        if page.name == "reading-a-score.md":
            marks.append(ignore_huge_rows)
        name = page.name if len(parts) == 1 else part.partition("\n")[0]
        yield pytest.param(code, id=name, marks=marks)


# tests/torch_bridge/test_trainers.py runs the examples of the page that is left out here.
@pytest.mark.parametrize("code", [run for page in PAGES if page.name != "trainers.md" for run in runs_of(page)])
def test_examples(code, tmp_path, monkeypatch):
    """A comment after a `print` is the line that this very call must print."""
    monkeypatch.chdir(tmp_path)
    code = re.sub(r"^print\((.*)\)  # (.*)", lambda line: f"check_print({line[2]!r}, {line[1]})", code, flags=re.M)

    def check_print(expected, *values):
        assert " ".join(map(str, values)) == expected

    with jax.numpy_rank_promotion("allow"), mock.patch.dict(MEASURES):
        exec(code, {"__name__": "__main__", "main": main, "check_print": check_print})


def test_a_recipe_has_at_most_ten_lines():
    for page in PAGES:
        for code in re.findall(r'title="recipe"\n(.*?)^```', page.read_text("utf-8"), re.M | re.S):
            assert sum(map(bool, code.splitlines())) <= 10, code
    sections = (ROOT / "docs/recipes.md").read_text("utf-8").split("\n### ")[1:]
    assert sections
    for section in sections:
        code = "".join(re.findall(r'title="recipe"\n(.*?)^```', section, re.M | re.S))
        assert 0 < sum(map(bool, code.splitlines())) <= 10, section.partition("\n")[0]


def test_a_worked_example_of_a_measure_has_under_fifteen_lines():
    blocks = re.findall(r'title="example"\n(.*?)^```', (ROOT / "docs/own-measures.md").read_text("utf-8"), re.M | re.S)
    assert len(blocks) == 3 and all(sum(map(bool, code.splitlines())) < 15 for code in blocks)


def test_the_api_page_names_everything_in_its_section():
    sections = {part.partition("\n")[0]: part for part in (ROOT / "docs/api.md").read_text("utf-8").split("\n## ")}
    for name in jaxsim.__all__:
        members = getattr(getattr(jaxsim, name), "__all__", None)
        section = sections[f"jaxsim.{name}" if members else "jaxsim"]
        assert all(f"`{member}`" in section for member in members or [name]), name


def test_links():
    for page in PAGES:
        for target in re.findall(r"\]\((?!http)([^)#]+)", page.read_text(encoding="utf-8")):
            assert (page.parent / target).exists(), (page.name, target)


@pytest.mark.slow
def test_the_site_builds_strictly_with_every_public_name_and_needs_no_network(tmp_path):
    subprocess.run([sys.executable, "-m", "mkdocs", "build", "-q", "--strict", "-d", tmp_path], cwd=ROOT, check=True)
    reference = (tmp_path / "api.html").read_text("utf-8")
    for name in jaxsim.__all__:
        inside = getattr(getattr(jaxsim, name), "__all__", None)
        for public in [f"{name}.{member}" for member in inside] if inside else [name]:
            assert f'id="jaxsim.{public}"' in reference, public
    assert 'id="jaxsim.torch.RunningLoss"' in reference
    assert "<mfrac>" in (tmp_path / "definitions.html").read_text("utf-8")
    for page in tmp_path.rglob("*.html"):
        assert not re.search(r'<(script|link|img)[^>]*="(https?:)?//', page.read_text("utf-8")), page.name


def test_the_version(capsys):
    with pytest.raises(SystemExit):
        main(["--version"])
    declared = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]["version"]
    assert capsys.readouterr().out == f"jaxsim {declared}\n" and jaxsim.__version__ == declared


MATRIX = jaxsim.LayerMatrix(np.eye(2), ("a", "b"), ("a", "b"), "cka")
NEEDS = [
    ("pandas", "pandas", MATRIX.to_pandas),
    ("pandas", "pandas", lambda: MATRIX.diagonal().to_pandas()),
    ("plot", "matplotlib", lambda: jaxsim.plot.heatmap(MATRIX)),
    ("plot", "matplotlib", lambda: jaxsim.plot.series(MATRIX.diagonal())),
    ("torch", "torch", lambda: jaxsim.capture.torch(None)),
    ("torch", "torch", lambda: jaxsim.objectives.for_torch(jaxsim.objectives.cka_loss)),
    ("torch", "torch", lambda: jaxsim.io.load("a.pt")),
    ("models", "transformers", lambda: jaxsim.pretrained.collect("a", texts=["b"])),
    ("hdf5", "h5py", lambda: jaxsim.io.load("a.h5")),
]


@pytest.mark.parametrize("extra, package, call", NEEDS)
def test_a_missing_extra_names_itself(extra, package, call, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("a.pt", "a.h5"):
        Path(name).touch()
    for module in {package, *(name for name in sys.modules if name.startswith(f"{package}."))}:
        monkeypatch.setitem(sys.modules, module, None)
    # An earlier test may have imported the modules that need the package, and Python would not run their imports again.
    for module in ("jaxsim._io.hdf5", "jaxsim._pretrained.run", "jaxsim._pretrained.models"):
        monkeypatch.delitem(sys.modules, module, raising=False)
    monkeypatch.delattr("jaxsim._io.hdf5", raising=False)
    with pytest.raises(ModuleNotFoundError, match=f"extra '{extra}'"):
        call()


def notebook(path):
    return pytest.param(path, id=path.stem, marks=[pytest.mark.large] if path.stem == "envelope" else [])


@pytest.mark.slow
@pytest.mark.parametrize("path", [notebook(path) for path in sorted(ROOT.glob("notebooks/*.ipynb"))])
def test_notebooks(path, monkeypatch):
    import nbclient
    import nbformat

    monkeypatch.setenv("JAXSIM_QUICK", "1")
    monkeypatch.delenv("MPLBACKEND")
    notebook = nbclient.execute(nbformat.read(path, 4), cwd=path.parent, timeout=900)
    assert any("image/png" in output.get("data", {}) for cell in notebook.cells for output in cell.get("outputs", ()))


@pytest.mark.slow
def test_the_benchmark(tmp_path):
    sections = "precision nbs losses cka large methods wide tall neighbours permutations latency growth streaming"
    sections += " first_call sketched families prediction own_measure compilation sweep accuracy"
    sections += " sketch_errors loss_errors outliers"
    command = [sys.executable, "-m", "benchmarks", *sections.split(), "--quick", "--json", tmp_path / "out.json"]
    subprocess.run(command, cwd=ROOT, check=True)
    rows = json.loads((tmp_path / "out.json").read_text())["rows"]
    assert {row["section"] for row in rows} == set(sections.split())
    exact = [row for row in rows if not re.match("precision|accuracy|sketch", row["section"])]
    assert all(row["error"] < 3e-5 for row in exact if row.get("error"))
    assert all(row["gradient_error"] < 5e-4 for row in rows if row["section"] == "losses" and "loss and" in row["work"])


@pytest.mark.slow
def test_the_benchmark_of_regularisers():
    from benchmarks import regularisers

    run, methods, _ = regularisers.USES["attribute"]
    plain, penalised = (run(methods()[name], 3.0, seed=0, steps=500) for name in ("nothing", "redundancy_loss, cka"))
    assert penalised["linear probe"] < plain["linear probe"] - 10 and penalised["task"] > 90


@pytest.mark.models
def test_the_benchmark_of_distillation_resumes(tmp_path):
    from benchmarks.distillation import __main__ as distillation

    experiment = distillation.Experiment(tmp_path, steps=20, held_out=2)
    runs = [("two students", "running nbs", weight, 1) for weight in (0.0, 16.0)]
    runs.append(("narrow student", "principal components", 4.0, 0))
    losses = [experiment.task_loss(*run) for run in runs]
    alone, together, _ = map(json.loads, experiment.path.read_text().splitlines())
    assert together["NBS"] > alone["NBS"] and np.isfinite(losses).all()
    with mock.patch.object(distillation, "run", side_effect=AssertionError):
        assert [distillation.Experiment(tmp_path, steps=20, held_out=2).task_loss(*run) for run in runs] == losses
    for best in (1 / 4, 4, 64):
        assert distillation.best_weight(lambda weight, best=best: abs(np.log(weight / best))) == best


@pytest.mark.slow
def test_the_demo_runs_from_a_wheel_and_from_a_git_url(tmp_path):
    def run(*command):
        return subprocess.check_output(command, cwd=tmp_path, text=True)

    venv.create(tmp_path / "env", with_pip=True)
    pip, command = tmp_path / "env/bin/pip", tmp_path / "env/bin/jaxsim"
    run(pip, "wheel", "-q", "--no-deps", ROOT)
    (wheel,) = tmp_path.glob("*.whl")
    for source in (f"{wheel}[demo]", f"git+{ROOT.as_uri()}"):
        run(pip, "install", "-q", "--no-compile", source)
        assert "jaxsim/py.typed" in run(pip, "show", "-f", "jaxsim-metrics")
        assert run(command, "--version").split() == ["jaxsim", jaxsim.__version__]
        assert "hidden5" in run(command, "demo")
        run(pip, "uninstall", "-q", "-y", "jaxsim-metrics")
