"""Search for each loss's weight with one seed on validation text, and then run four new seeds on test text.

Each run is appended to a file as it ends. Runs that the file holds are not repeated, so the command resumes.
"""

import argparse
import json
from pathlib import Path

import jax
import numpy as np

from benchmarks.distillation.methods import SETTINGS
from benchmarks.distillation.teacher import lessons
from benchmarks.distillation.training import run

_FIRST_WEIGHT = 4.0
_FACTOR = 4  # between neighbouring weights
_WEIGHT_RANGE = (4**-3, 4**5)
_SEARCH_SEED = 0
_SEEDS = (1, 2, 3, 4)


def best_weight(loss_at):
    """Walk from the first weight, by a constant factor, until no neighbour within the range has a lower loss."""
    lowest, highest = _WEIGHT_RANGE
    weight = _FIRST_WEIGHT
    for factor in (_FACTOR, 1 / _FACTOR):
        while lowest <= weight * factor <= highest and loss_at(weight * factor) < loss_at(weight):
            weight *= factor
    return weight


class Experiment:
    """Runs that are recorded in `folder`, on so many training steps and so many sequences in each held-out part."""

    def __init__(self, folder, steps, held_out):
        folder.mkdir(parents=True, exist_ok=True)
        self.path = folder / "runs.jsonl"
        self.path.touch()
        self.steps = steps
        self.parts = {"validation": np.s_[steps : steps + held_out], "test": np.s_[steps + held_out :]}
        self.lessons = jax.device_put(lessons(steps, held_out, folder))

    def task_loss(self, setting, name, weight, seed):
        """Return the held-out task loss of a run, from the file if it is there."""
        part = "validation" if seed == _SEARCH_SEED else "test"
        wanted = dict(setting=setting, method=name, weight=weight, seed=seed, steps=self.steps, part=part)
        for record in map(json.loads, self.path.read_text().splitlines()):
            if wanted.items() <= record.items():
                return record["task loss"]
        figures = run(SETTINGS[setting][name], weight, seed, self.lessons, self.steps, self.parts[part])
        record = wanted | {figure: round(value, 4) for figure, value in figures.items()}
        with self.path.open("a") as file:
            print(json.dumps(record), file=file)
        return record["task loss"]

    def report(self, setting, name):
        weight = 0.0
        if name != "nothing":
            weight = best_weight(lambda weight: self.task_loss(setting, name, weight, _SEARCH_SEED))
        losses = [self.task_loss(setting, name, weight, seed) for seed in _SEEDS]
        return f"{setting}, {name}, weight {weight:g}: {np.mean(losses):.3f} ± {np.std(losses, ddof=1):.3f}"


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.distillation", description=__doc__)
    parser.add_argument("folder", type=Path, help="for the teacher's outputs (3 GB), and the runs in runs.jsonl")
    parser.add_argument("--settings", nargs="+", choices=SETTINGS, default=list(SETTINGS), help="(default: all)")
    arguments = parser.parse_args()
    experiment = Experiment(arguments.folder, steps=4000, held_out=192)
    for setting in arguments.settings:
        for name in SETTINGS[setting]:
            print(experiment.report(setting, name), flush=True)


if __name__ == "__main__":
    main()
