"""Saved runs as points to choose among."""

import math
import re
from collections.abc import Mapping
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd

from morl_lib.base.describe import differences
from morl_lib.base.storage import read_json, read_table
from morl_lib.goal import Goal
from morl_lib.run.result import Result

EXAMPLES = 8


class Group(NamedTuple):
    task: Path | None
    """The task's folder, if the runs are a study's."""
    shared: dict[str, Any]
    runs: list[str]


def find_runs(folder: Path) -> dict[str, list[str]]:
    """The runs in and under `folder`, by task. A study's come first, under its tasks' names."""
    if not (groups := group_runs(folder)):
        raise FileNotFoundError(
            f"No run is in or under {folder}. Make one with `morl study` or `optimize(out=…)`."
        )
    groups.sort(key=lambda group: len(group.task.parts) if group.task else math.inf)
    studies = {group.task.parent for group in groups if group.task}
    tasks: dict[str, list[str]] = {}
    for task, shared, runs in groups:
        labels = [f"{', '.join(shared['rewards'])}, as in {runs[0]}"]
        if task:  # a study that holds all the others goes without saying
            holds_all = all(study.is_relative_to(task.parent) for study in studies)
            labels.insert(0, task.name if holds_all else f"{task.name} ({task.parent.name})")
        tasks[next(label for label in labels if label not in tasks)] = runs
    return tasks


def group_runs(folder: Path) -> list[Group]:
    """The runs of a study's task belong together, and so do any others that were scored alike."""
    groups: list[Group] = []
    for marker in sorted(folder.rglob("result.json")):
        if (path := marker.with_name("params.json")).is_file():
            task, params = study_task(marker.parent), read_json(path)
            shared = {"rewards": list(params["rewards"])} if task else scoring(params)
            alike = [g for g in groups if g.task == task and not any(differences(g.shared, shared))]
            if not alike:
                groups.append(Group(task, shared, []))
            (alike or groups)[-1].runs.append(marker.parent.relative_to(folder).as_posix())
    return groups


def study_task(run: Path) -> Path | None:
    """The task's folder, if the run is laid out as a study's."""
    run = run.resolve()
    is_seed = re.fullmatch(r"seed\d+", run.name) and len(run.parents) > 2
    return run.parents[1] if is_seed and (run.parents[2] / "profile.json").is_file() else None


def scoring(params: dict[str, Any]) -> dict[str, Any]:
    return {part: params[part] for part in ("model", "rewards", "template", "stop", "data")}


def scored_alike(runs: list[Result]) -> bool:
    return not any(any(differences(scoring(runs[0].params), scoring(r.params))) for r in runs)


def examples(runs: Mapping[Path, Result]) -> pd.DataFrame:
    """A few inputs, with any references: those of validation, or else those that Table 2 quotes."""
    best = (run.outputs_where(step=run.best_step) for run in runs.values())
    tables = list(islice((outputs for outputs in best if "input" in outputs), 1))
    quoted = (folder / "evaluation" / "examples.parquet" for folder in runs)
    tables = tables or [read_table(path) for path in quoted if path.is_file()]
    if not tables:
        return pd.DataFrame()
    rows = pd.concat(tables).sort_values("split", ascending=False, kind="stable")
    return rows.filter(["input", "reference"]).drop_duplicates("input")[:EXAMPLES]


def validated(runs: Mapping[str, Result]) -> pd.DataFrame:
    """Each validation output's scores, by run and prompt, or a conditioned policy's step."""
    parts = []
    for name, run in runs.items():
        outputs = run.outputs_where(split="validation", texts=False)
        key = outputs["prompt"]
        if run.conditioned:
            key = key.where(outputs["step"] == 0, "step " + outputs["step"].astype(str))
        parts.append(outputs.set_index([pd.Index([name] * len(outputs)), key]))
    return pd.concat(parts).rename_axis([None, None])


def points(outputs: pd.DataFrame, weights: Mapping[str, float], goal: Goal) -> pd.DataFrame:
    """Mean rewards by run and prompt, best first: by the floors, then by the weighted product.

    That is the mean of Π r^w over outputs, so weights of 1 give the paper's product.
    """
    names, keys = list(weights), [0, 1]
    means = outputs[names].groupby(level=keys).mean()
    values = (outputs[names] ** pd.Series(weights)).prod(axis=1).groupby(level=keys).mean()
    return means.assign(product=values).iloc[goal.order(values.to_numpy(), means.to_numpy())]
