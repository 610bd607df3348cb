"""Which of a study's runs are asked for, how far each has got, and how long the rest may take."""

from collections.abc import Sequence

import pandas as pd

from morl_lib.base.settings import check_choice
from morl_lib.run import folder as run_folder
from morl_lib.show.text import Table
from morl_lib.study.study import Run, Study

GUESSED_RATE = 20  # outputs a second: about that of the `cpu` profile on two cores


def select(study: Study, only: Sequence[str]) -> list[Run]:
    """The runs that match one of the given values of each kind, as in `style` or `seed=0,1`."""
    grid = study.grid()
    kinds = {
        "task": [{run.task} for run in grid],
        "method": [{run.entry.method, run.label, run.entry.folder} for run in grid],
        "learner": [{run.entry.learner, run.entry.learner_name} for run in grid],
        "seed": [{str(run.seed), f"seed{run.seed}"} for run in grid],
    }
    wanted: dict[str, set[str]] = {}
    for item in only:
        kind, _, values = item.rpartition("=")
        if kind:
            check_choice("kind in --only", kind, kinds)
        known = {
            n: k for k in kinds if kind in (k, "") for names in kinds[k] for n in sorted(names)
        }
        for value in map(str.strip, values.split(",")):
            check_choice(f"{kind or 'name'} in --only", value, known)
            wanted.setdefault(known[value], set()).add(value)
    chosen = [r for i, r in enumerate(grid) if all(kinds[k][i] & v for k, v in wanted.items())]
    if not chosen:
        raise ValueError(f"No run of the grid matches all of --only {' '.join(only)}.")
    return chosen


def survey(study: Study, chosen: list[Run]) -> tuple[dict[Run, str], list[str]]:
    """Each run's status, and the differences of those that are "changed"."""
    statuses, changes = {}, []
    for run in chosen:
        try:
            statuses[run] = str(study.status(run))
        except FileExistsError as error:
            statuses[run] = "changed"
            changes.append(str(error))
    return statuses, changes


def forecast(study: Study, statuses: dict[Run, str], jobs: int) -> Table:
    """A run's pace is its own so far, or else that of the runs most like it."""
    grid = pd.DataFrame(
        {"task": run.task, "learner": run.entry.learner, "budget": study.profile.budget(run.entry)}
        | run_folder.progress(study.path(run))
        for run in study.grid()
    ).set_axis(list(map(str, study.grid())))
    pace = grid["seconds"] / grid["samples_used"].where(grid["samples_used"] > 0)
    basis = "the pace so far" if pace.any() else f"a guess of {GUESSED_RATE} outputs a second"
    for alike in (["task", "learner"], ["task"]):
        pace = pace.fillna(pace.groupby([grid[key] for key in alike]).transform("median"))
    pace = pace.fillna(pace.median() if pace.any() else 1 / GUESSED_RATE)

    rows = pd.DataFrame({"status": {str(run): status for run, status in statuses.items()}})
    rows["outputs"] = grid["samples_used"].where(rows["status"] != "changed", 0)
    rows["budget"] = grid["budget"]
    left = (rows["budget"] - rows["outputs"]).where(rows["status"] != "finished", 0)
    rows["minutes left"] = minutes = (left * pace / 60)[rows.index]
    total = max(minutes.sum() / jobs, minutes.max())
    time = f"{total / 60:.1f} hours" if total > 90 else f"{total:.1f} minutes"
    caption = f"About {time} of training left, from {basis}. Preparing and evaluating add to that."
    return Table(rows.reset_index(names="run"), caption)
