"""What the notebooks share: a check of their parameters, the study to show, and a live plot."""

import ast
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import pandas as pd
from IPython import get_ipython
from IPython.display import display

from morl_lib.engine.settings import check_choice, check_flag
from morl_lib.runs.saving.storage import DamagedFile, as_path
from morl_lib.runs.show.figures import learning_curves
from morl_lib.study.project import PUBLISHED, find_project
from morl_lib.study.study import Study
from morl_lib.study.survey import survey

MAKE_RUNS = "Notebook 01 makes one, and `morl study` all of them."


def check_parameters() -> None:
    """Refuse a parameter that the notebook does not declare; papermill itself only warns.

    A flag is made True or False, since `-p overwrite false` passes text, and `out` is located.
    Call it in the cell after the `parameters` cell. papermill injects its own between the two.
    """
    shell = get_ipython()
    cells = shell.user_ns["In"][-3:-1] if shell else []
    if len(cells) == 2 and cells[1].startswith("# Parameters\n"):
        declared = assigned(cells[0])
        for name in assigned(cells[1]):
            check_choice("parameter", name, declared)
            if declared[name] in ("True", "False"):
                shell.user_ns[name] = check_flag(name, shell.user_ns[name])
    if shell and shell.user_ns.get("out"):
        shell.user_ns["out"] = str(located(shell.user_ns["out"]))


def located(out: str | Path) -> Path:
    """JupyterLab works in `notebooks/`. From there, a new folder goes under `outputs/`."""
    folder = as_path(str(out))
    is_settled = folder.is_absolute() or folder.exists() or folder.parts[0] == ".."
    if is_settled or Path.cwd().name != "notebooks":
        return folder
    project = Path.cwd().parent
    return project / folder if folder.parts[0] == "outputs" else project / "outputs" / folder


def assigned(source: str) -> dict[str, str]:
    """The source of each value that a cell assigns, by name."""
    assignments = [node for node in ast.parse(source).body if isinstance(node, ast.Assign)]
    return {ast.unparse(node.targets[0]): ast.unparse(node.value) for node in assignments}


def open_study(
    profile: str, out: str | None, overrides: Sequence[str], saved_only: bool = True
) -> tuple[Study, bool]:
    """The study that a notebook shows, and whether the notebook may write in its folder.

    The published study stands in for one that has not been run. `saved_only` requires scores.
    """
    if out and saved_only:  # this reads no params file, and imports nothing that the study names
        return Study.evaluated(as_path(str(out)).resolve()), True
    study = Study.open(profile, out, overrides)
    saved_runs = {path.parent for path in study.folder.glob("*/*/seed*/result.json")}
    awaits_scores = saved_only and not (study.folder / "profile.json").is_file()
    if not out and (awaits_scores or not saved_runs):
        lacking = "scores" if saved_runs else "run"
        remedy = "Notebook 02 scores its runs." if saved_runs else MAKE_RUNS
        reason = f"{study.profile.name!r} has no {lacking} yet. {remedy}"
        published = Study.evaluated(published_folder(profile, reason))
        print(f"This shows the published study, since {reason}")
        return published, False
    if saved_only:
        return Study.evaluated(study.folder), True
    with suppress(FileNotFoundError, DamagedFile):  # it has no scores to show
        saved = Study.evaluated(study.folder)
        if saved.profile.name != study.profile.name and not has_finished_run(study):
            print(f"This shows the folder's saved scores, of profile {saved.profile.name!r}.")
            return saved, False
    for folder in sorted(saved_runs - set(map(study.path, study.grid()))):
        name = folder.relative_to(study.folder).as_posix()
        print(f"{name} is left out. To include it, add to `seeds` or `runs` in `overrides`.")
    return study, True


def published_folder(profile: str = "", reason: str = "") -> Path:
    """The published study, which a clone has. `reason` says why the user's own is not shown."""
    folder = find_project(profile) / PUBLISHED
    if not (folder / "profile.json").is_file():
        raise FileNotFoundError(
            f"There is no study to show. {reason} To see the published one, copy the files in "
            f"{PUBLISHED} here from MORL-Prompt's repository."
        )
    return folder


def has_finished_run(study: Study) -> bool:
    statuses, _ = survey(study, study.grid(), any_edit=True)
    return "finished" in statuses.values()


class LivePlot:
    """A callback for `optimize` that redraws the learning curves in place, every few seconds."""

    def __init__(self, names: list[str], title: str, every: float = 10) -> None:
        self.names = names
        self.title = title
        self.every = every
        self.handle = display(
            {"text/plain": "The plot starts with the first step."}, raw=True, display_id=True
        )
        self.drawn_at = -float("inf")

    def __call__(self, history: pd.DataFrame) -> None:
        if time.monotonic() - self.drawn_at >= self.every:
            self.draw(history)

    def draw(self, history: pd.DataFrame) -> None:
        if self.handle:
            self.handle.update(learning_curves(history, self.names, self.title))
        self.drawn_at = time.monotonic()
