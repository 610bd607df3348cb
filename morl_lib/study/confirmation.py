"""The confirmation: fresh outputs of the prompts that the pool's policies chose.

Notebook 07 trains the policies and lists their choices. `docs/findings.md` gives the design.
"""

import math
from pathlib import Path

import pandas as pd
from tqdm.auto import tqdm

from morl_lib.base.describe import differences
from morl_lib.base.settings import check_choice, check_integer
from morl_lib.base.storage import locked
from morl_lib.data.rows import checksum
from morl_lib.run.folder import read_table, write_table
from morl_lib.run.provenance import provenance
from morl_lib.study.pool import load_pool
from morl_lib.study.study import Study
from morl_lib.task import Task

FOLDER = "confirmation"  # in a study's
CHOICES = "choices.parquet"
INPUTS_AT_A_TIME = 24  # about a minute's work, after which the scores are saved


def confirm(study: Study, task: str, outputs: int) -> Path:
    """Score the chosen prompts on the test inputs outside the pool, from where it last stopped."""
    check_choice("task", task, study.evaluated_tasks())
    check_integer("outputs", outputs, 1)
    folder = study.folder / FOLDER
    path = folder / f"{task}.parquet"
    scorer = study.profile.tasks[task].task()
    test = study.splits(task)["test"]
    test = test[~test["row"].isin(load_pool(study.folder / "pool")[task].rows)]
    draws = share_out(read_choices(folder, task), outputs / len(test))
    recipe = scorer.describe() | {"draws": draws, "data": checksum(test)}

    with locked(folder, f".{task}.lock"):
        scores = read_table(path) if path.exists() else None
        if scores is not None:
            if changes := list(differences(scores.attrs["recipe"], recipe)):
                raise FileExistsError(
                    f"{path} was begun with other settings ({'; '.join(changes)}). "
                    "Give the same, or move that file."
                )
            test = test[~test["row"].isin(scores["row"])]
        for start in tqdm(range(0, len(test), INPUTS_AT_A_TIME), desc=task, unit="batch"):
            scored = score(scorer, draws, test[start : start + INPUTS_AT_A_TIME])
            texts = scored[["row", "prompt", "draw", "output"]]
            write_table(folder / f"texts-{task}-{scored['row'].iloc[0]}.parquet", texts)
            rewards = scored[list(scorer.rewards)].astype("float32")
            scores = pd.concat([scores, scored[["row", "prompt", "draw"]].join(rewards)])
            scores.attrs = {"recipe": recipe} | provenance(scorer.pretrained(), {})
            write_table(path, scores)
    return path


def save_choices(study_folder: Path, choices: pd.DataFrame) -> None:
    """A row for each policy, with its `task` and the `prompt` that it chose."""
    write_table(study_folder / FOLDER / CHOICES, choices)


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
    """Draws with the same number share their sampling noise, whatever the prompt."""
    numbered = [(prompt, draw) for prompt, count in draws.items() for draw in range(count)]
    pairs = rows.merge(pd.DataFrame(numbered, columns=["prompt", "draw"]), how="cross")
    scorer.prepare(rows, prompts=list(draws))
    noise = pairs["row"].astype(str) + "/" + pairs["draw"].astype(str)
    scored = scorer.sample(pairs.assign(row=noise), samples=1, seed="confirmation")
    return scored.assign(row=pairs["row"])
