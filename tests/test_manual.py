"""The examples in the manual, the notebooks, the benchmark and the installed package all run."""

import json
import re
import subprocess
import sys
import venv
from pathlib import Path
from unittest import mock

import jax
import pytest

import jaxsim
from jaxsim._cli.main import main
from jaxsim._measures.registry import MEASURES

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def examples(page):
    """The Python blocks, and the commands of a recipe as calls."""
    blocks = re.findall(
        r'^```(python|sh(?= title))(?: title="recipe")?\n(.*?)^```', page.read_text("utf-8"), re.M | re.S
    )
    call = lambda line: f"assert main({line.split()[1:]}) == 0"  # noqa: E731
    return [code if kind == "python" else "\n".join(map(call, code.splitlines())) for kind, code in blocks]


def marks(page):
    if any("transformers" in code for code in examples(page)):
        return [pytest.mark.models]
    return [pytest.mark.slow] * (page.name != "README.md")


@pytest.mark.parametrize("page", [pytest.param(p, id=p.name, marks=marks(p)) for p in PAGES if examples(p)])
def test_examples(page, tmp_path, monkeypatch, capsys):
    """A comment after a `print` is the line that it must print."""
    monkeypatch.chdir(tmp_path)
    code = "\n".join(examples(page))
    with jax.numpy_rank_promotion("allow"), mock.patch.dict(MEASURES):
        exec(compile(code, str(page), "exec"), {"__name__": "__main__", "main": main})
    printed = capsys.readouterr().out.splitlines()
    assert set(re.findall(r"^print\(.*\)  # (.*)", code, re.MULTILINE)) <= set(printed)


def test_a_recipe_has_at_most_ten_lines():
    sections = (ROOT / "docs/recipes.md").read_text("utf-8").split("\n## ")[1:]
    for section in sections:
        code = "".join(re.findall(r'title="recipe"\n(.*?)^```', section, re.M | re.S))
        assert 0 < sum(map(bool, code.splitlines())) <= 10, section.partition("\n")[0]


def test_links_and_the_api_reference():
    for page in PAGES:
        for target in re.findall(r"\]\((?!http)([^)#]+)", page.read_text(encoding="utf-8")):
            assert (page.parent / target).exists(), (page.name, target)
    reference = (ROOT / "docs/api.md").read_text(encoding="utf-8")
    for name in jaxsim.__all__:
        for public in getattr(getattr(jaxsim, name), "__all__", [name]):
            assert re.search(rf"[`.]{public}\b", reference), public


@pytest.mark.slow
@pytest.mark.parametrize("path", sorted(ROOT.glob("notebooks/*.ipynb")), ids=lambda path: path.stem)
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
    sections += " families compilation sweep accuracy"
    command = [sys.executable, "-m", "benchmarks", *sections.split(), "--quick", "--json", tmp_path / "out.json"]
    subprocess.run(command, cwd=ROOT, check=True)
    rows = json.loads((tmp_path / "out.json").read_text())["rows"]
    assert {row["section"] for row in rows} == set(sections.split())
    assert all(
        row["error"] < 3e-5 for row in rows if row.get("error") and row["section"] not in ("precision", "accuracy")
    )


@pytest.mark.slow
def test_the_demo_runs_from_a_wheel_and_from_a_git_url(tmp_path):
    def run(*command):
        return subprocess.check_output(command, cwd=tmp_path, text=True)

    venv.create(tmp_path / "env", with_pip=True)
    pip, command = tmp_path / "env/bin/pip", tmp_path / "env/bin/jaxsim"
    run(pip, "wheel", "-q", "--no-deps", ROOT)
    (wheel,) = tmp_path.glob("*.whl")
    for source in (f"{wheel}[demo]", f"git+{ROOT.as_uri()}"):
        run(pip, "install", "-q", source)
        assert "jaxsim/py.typed" in run(pip, "show", "-f", "jaxsim-metrics")
        assert "hidden5" in run(command, "demo")
        run(pip, "uninstall", "-q", "-y", "jaxsim-metrics")
