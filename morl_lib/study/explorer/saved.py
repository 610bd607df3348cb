"""Saved runs as points to choose among."""

import math
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd

from morl_lib.runs.identity.describe import differences
from morl_lib.runs.prompt import Prompt
from morl_lib.runs.result import Result, estimates
from morl_lib.runs.saving import upgrade
from morl_lib.runs.saving.folder import is_source_of
from morl_lib.runs.saving.outputs import SavedOutputs
from morl_lib.runs.saving.storage import read_json, read_table
from morl_lib.runs.show.text import brief

EXAMPLES = 8  # inputs to try a prompt on: enough to judge by eye, and quick to draw
SCORING = ["model", "rewards", "template", "stop", "data"]  # the params that decide a run's scores


class Group(NamedTuple):
    task: Path | None
    """The task's folder, if the runs are a study's."""
    params: dict[str, Any]
    """The settings of its first run."""
    runs: list[str]


def find_runs(folder: Path) -> dict[str, list[str]]:
    """The runs in and under `folder`, by task. A study's come first, under its tasks' names."""
    groups = group_runs(folder)
    if not groups:
        raise FileNotFoundError(
            f"No run is in or under {folder}. Make one with `morl study` or `optimize(out=…)`."
        )
    groups.sort(key=lambda group: len(group.task.parts) if group.task else math.inf)
    studies = {group.task.parent for group in groups if group.task}
    tasks: dict[str, list[str]] = {}
    for task, params, runs in groups:
        first = folder.resolve().name if runs[0] == "." else runs[0]
        labels = [f"{', '.join(params['rewards'])}, as in {first}"]
        if task:  # the outermost study's name is left out
            holds_all = all(study.is_relative_to(task.parent) for study in studies)
            labels.insert(0, task.name if holds_all else f"{task.name} ({task.parent.name})")
        tasks[next(label for label in labels if label not in tasks)] = runs
    return tasks


def group_runs(folder: Path) -> list[Group]:
    """Group the runs of a study's task, and any other runs that were scored alike."""
    groups: list[Group] = []
    for marker in sorted(folder.rglob("result.json")):
        if not marker.with_name("params.json").is_file():
            continue
        task = study_task(marker.parent)
        params = upgrade.read(marker.with_name("params.json"))
        group = next((group for group in groups if belongs(group, task, params)), None)
        if group is None:
            group = Group(task, params, [])
            groups.append(group)
        group.runs.append(marker.parent.relative_to(folder).as_posix())
    return groups


def belongs(group: Group, task: Path | None, params: dict[str, Any]) -> bool:
    if group.task != task:
        return False
    if task:
        return list(group.params["rewards"]) == list(params["rewards"])
    return scored_alike(group.params, params)


def study_task(run: Path) -> Path | None:
    """The task's folder, if the run is laid out as a study's."""
    run = run.resolve()
    is_seed = re.fullmatch(r"seed\d+", run.name) and len(run.parents) > 2
    return run.parents[1] if is_seed and (run.parents[2] / "profile.json").is_file() else None


def about_task(run: Path) -> str:
    """What the run's study says of its task, such as the meaning of its labels."""
    task = study_task(run)
    if task is None:
        return ""
    tasks = read_json(task.parent / "profile.json").get("tasks", {})
    return str(tasks.get(task.name, {}).get("about", ""))


def scored_alike(one: dict[str, Any], other: dict[str, Any]) -> bool:
    """Whether two runs' scores are comparable, ignoring defaults that changed between formats."""
    if one["format_version"] != other["format_version"]:
        one = upgrade.as_asked_then(one, other)
    return not any(any(differences(one[part], other[part])) for part in SCORING)


def examples(runs: Mapping[Path, Result]) -> pd.DataFrame:
    """A few inputs, with any references: those of validation, or else those that Table 2 quotes."""
    tables = []
    for folder, run in runs.items():
        outputs = run.outputs_where(step=run.best_step)
        if "input" in outputs and len(outputs):
            tables = [outputs]
            break
        if (folder / "evaluation" / "examples.parquet").is_file():
            tables.append(read_table(folder / "evaluation" / "examples.parquet"))
    if not tables:
        return pd.DataFrame()
    rows = pd.concat(tables).sort_values("split", ascending=False, kind="stable")
    return rows.filter(["input", "reference"]).drop_duplicates("input")[:EXAMPLES]


class Point(NamedTuple):
    """A prompt that was scored on all the validation rows of a run."""

    run: str
    key: str
    """Its text, or the step of a conditioned policy."""
    prompt: Prompt
    outputs: pd.DataFrame
    means: pd.Series
    """Its row of `Result.validated`."""
    is_start: bool

    def title(self) -> str:
        if self.prompt.examples or self.prompt.nearest:
            return f"{brief(self.prompt.instruction)} with {self.prompt.summary(inputs=True)}"
        return brief(self.key)


def candidates(name: str, run: Result) -> dict[int, Point]:
    """A run's points, by their index in `Result.validated`."""
    found = {}
    for place, means in run.validated.iterrows():
        prompt = means["prompt"]
        is_policy = run.conditioned and means["step"] > 0
        found[place] = Point(
            run=name,
            key=f"step {means['step']}" if is_policy else str(prompt),
            prompt=prompt,
            outputs=run.checks[place],
            means=means.drop(["prompt", "step", "average"], errors="ignore").astype(float),
            is_start=not is_policy and prompt in run.params["starting_prompts"],
        )
    return found


def is_tested(run: Result, folder: Path) -> bool:
    """Whether a run has test scores, and has not been trained further since."""
    path = folder / "evaluation" / "evaluation.json"
    if not path.is_file():
        return False
    recipe = read_json(path).get("recipe")  # format 1 has none
    if recipe is None:
        return bool(run.summary["format_version"] == 1)
    return is_source_of(folder, recipe["prompts"])


def tested_result(name: str, run: Result, folder: Path) -> Point:
    """A study's run as its report has it: the result alone, with its scores on test inputs."""
    outputs = SavedOutputs(folder / "evaluation").read().query("split == 'test'")
    is_policy = run.has_conditioned_policy
    prompt = run.best_prompt if is_policy else run.choose()
    means = pd.Series(estimates(outputs, run.names)).drop("average")
    means[run.cost_column] = run.validated[run.cost_column].iloc[0]
    key = f"step {run.best_step}" if is_policy else str(prompt)
    return Point(name, key, prompt, outputs, means, prompt in run.params["starting_prompts"])
