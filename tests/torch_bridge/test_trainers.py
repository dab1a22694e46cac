"""The recipes of docs/trainers.md, each run whole and then resumed from its middle."""

import json
import re
from pathlib import Path

import pytest

torch = pytest.importorskip("torch")
pytestmark = [
    pytest.mark.models,
    # The trainers advise on their set-up, and warn of each other's releases.
    pytest.mark.filterwarnings("ignore", "error::jaxsim.JaxsimWarning"),
]

MODELS, TRAINER, LIGHTNING, _ = (Path(__file__).parents[2] / "docs/trainers.md").read_text("utf-8").split("\n## ")


def run(section, **changes):
    """Run the section with new models, and return its variables."""
    variables = {"__name__": "__main__"}
    for text, update in ((MODELS, changes), (section, {})):
        exec("\n".join(re.findall(r"^```python.*?\n(.*?)^```", text, re.M | re.S)), variables)
        variables |= update
    return variables


def assert_equal(a, b):
    torch.testing.assert_close(a.state_dict(), b.state_dict(), rtol=0, atol=0)


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_transformers_trainer():
    unbroken = run(TRAINER)["student"]
    history = json.loads(Path("distilled/checkpoint-4/trainer_state.json").read_text())["log_history"]
    assert sum("eval_loss" in entry for entry in history) == 4
    assert unbroken.is_gradient_checkpointing and unbroken.alignment._state.steps == 8
    assert_equal(run(TRAINER, checkpoint="distilled/checkpoint-2")["student"], unbroken)


def test_lightning():
    unbroken = run(LIGHTNING)["trainer"]
    assert "validation" in unbroken.callback_metrics and unbroken.lightning_module.alignment._state.steps == 8
    assert_equal(
        run(LIGHTNING, checkpoint="distilled/epoch=0.ckpt")["trainer"].lightning_module, unbroken.lightning_module
    )
