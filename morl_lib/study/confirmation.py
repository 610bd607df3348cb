"""The confirmation: fresh outputs of the prompts that the pool's policies chose.

Notebook 07 trains the policies and lists their choices. `docs/findings.md` gives the design.
"""

import math
from functools import partial
from pathlib import Path

import pandas as pd

from morl_lib.engine.settings import check_choice, check_integer
from morl_lib.runs.rows import checksum
from morl_lib.runs.saving.storage import locked, read_table, write_json, write_table
from morl_lib.runs.task import Task
from morl_lib.study.pool import VERDICTS, grow, pool_scores
from morl_lib.study.study import Baseline, Study

FOLDER = "confirmation"  # in a study's folder
CHOICES = "choices.parquet"
INPUTS_AT_A_TIME = 24  # about a minute's work, after which the scores are saved


def confirm(study: Study, task: str, outputs: int, max_cost: float | None = None) -> Path:
    """Score the chosen prompts on the test inputs outside the pool, from where it last stopped."""
    check_choice("task", task, study.evaluated_tasks())
    check_integer("outputs", outputs, 1)
    folder = study.folder / FOLDER
    path = folder / f"{task}.parquet"
    choices = read_choices(folder, task)
    scorer = study.scorer(Baseline(task, FOLDER))
    test = study.splits(task)["test"]
    test = test[~test["row"].isin(pool_scores(study.folder / "pool")[task]["row"])]
    if test.empty:
        raise ValueError(
            f"The pool has every test input of {task!r}, which leaves none to confirm on."
        )
    draws = share_out(choices, outputs / len(test))
    recipe = {"draws": draws, "data": checksum(test)}
    with locked(folder, f".{task}.lock"), study.spending(task, folder / task, max_cost):
        saved = read_table(path) if path.exists() else None
        score_rows = partial(score, scorer, draws)
        grow(path, saved, scorer, {"recipe": recipe}, test, INPUTS_AT_A_TIME, score_rows)
    return path


def save_choices(study_folder: Path, choices: pd.DataFrame) -> None:
    """Save a row for each policy, with its `task` and the `prompt` that it chose."""
    write_table(study_folder / FOLDER / CHOICES, choices)


def save_verdicts(
    study_folder: Path, sentences: list[str], table: pd.DataFrame, about: str, headline: str = ""
) -> None:
    """Save the verdicts that the report leads with."""
    verdicts = {"headline": headline, "about": about, "sentences": sentences}
    write_json(study_folder / FOLDER / VERDICTS, verdicts | {"table": table.to_dict("records")})


def load_scores(study_folder: Path, task: str) -> pd.DataFrame | None:
    """A row for each fresh output, if any has been scored."""
    path = study_folder / FOLDER / f"{task}.parquet"
    return read_table(path) if path.is_file() else None


def read_choices(folder: Path, task: str) -> pd.Series:
    """The prompt of each policy."""
    if not (folder / CHOICES).is_file():
        raise FileNotFoundError(
            f"{folder} lists no chosen prompts. Run notebook 07 on the pool, with `-p save true`."
        )
    choices = read_table(folder / CHOICES)
    return choices.loc[choices["task"] == task, "prompt"]


def share_out(choices: pd.Series, outputs_per_input: float) -> dict[str, int]:
    """Each prompt's outputs for one input: its share of the policies, rounded up."""
    shares = choices.value_counts(normalize=True)
    return {str(prompt): math.ceil(share * outputs_per_input) for prompt, share in shares.items()}


def score(scorer: Task, draws: dict[str, int], rows: pd.DataFrame) -> pd.DataFrame:
    """Score each prompt's draws on the rows. Draws with the same index share their noise."""
    numbered = [(prompt, draw) for prompt, count in draws.items() for draw in range(count)]
    pairs = rows.merge(pd.DataFrame(numbered, columns=["prompt", "draw"]), how="cross")
    scorer.prepare(rows, prompts=list(draws))
    noise = pairs["row"].astype(str) + "/" + pairs["draw"].astype(str)
    scored = scorer.sample(pairs.assign(row=noise), samples=1, seed="confirmation")
    return scored.assign(row=pairs["row"])
