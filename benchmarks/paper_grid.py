"""Run the `paper` profile for a few steps on random weights, and project the hours of its grid."""

import argparse
import tempfile

import pandas as pd
from random_models import build

from morl_lib import load_run
from morl_lib.profiles.profile import load_profile
from morl_lib.runner.grid import run_study

WARM_UP = 3  # steps that are not timed


def random_weights() -> dict[str, object]:
    """Overrides that put a random model of the same shape in the place of each real one."""
    changes: dict[str, object] = {
        "sql.policy": build("distilgpt2"),
        "evaluation.fluency.name": build("distilgpt2"),
        "tasks.style.rewards.style.model": build("distilbert"),
        "tasks.style.second_opinions": {},
    }
    for task, model in {"style": "gpt2", "translation": "flan-t5-small"}.items():
        changes |= {
            f"tasks.{task}.model.name": build(model),
            f"tasks.{task}.rewards.content.model": build("roberta-large"),
            f"tasks.{task}.rewards.content.baseline": 0,
            f"tasks.{task}.rewards.sentiment.model": build("roberta-base"),
        }
    return changes


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=20, help="timed steps in each run")
    parser.add_argument("--set", action="append", default=[], help="as for `morl study`")
    options = parser.parse_args()
    steps, paper = options.steps, load_profile("paper", options.set)
    step = paper.sql.prompts * paper.sql.samples
    shorter = {"seeds": [0], "max_samples": (WARM_UP + steps + 1) * step}
    shorter |= {"sql.validations": 1, "sql.validation_inputs": paper.sql.prompts}
    shorter |= {"evaluation.test_inputs": 8, "evaluation.figure_inputs": 4}
    overrides = [f"{key}={value}" for key, value in (random_weights() | shorter).items()]

    rows = []
    with tempfile.TemporaryDirectory() as folder:
        study = run_study("paper", folder, options.set + overrides)
        for run in study.grid():
            history = load_run(study.path(run)).history.query("split == 'train'")
            seconds = history["seconds"].diff()[WARM_UP:].mean()
            hours = seconds * paper.max_samples / step / 3600
            rows.append((run.task, run.label, seconds, hours))
    table = pd.DataFrame(rows, columns=["task", "method", "seconds a step", "hours a run"])
    print(table.round(3).to_string(index=False))
    print(f"The grid would train for {len(paper.seeds) * table['hours a run'].sum():.0f} hours.")


if __name__ == "__main__":
    main()
