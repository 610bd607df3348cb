"""Converts what earlier releases saved to the current format.

Format 1 recorded only a function's name, and lacks the options added since. It cut every
output and sentence as the paper does, and split rows by their exact input alone.
"""

import warnings
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import pandas as pd

from morl_lib.engine.pretrained import SAME_AS_AUTO
from morl_lib.runs.job import Job
from morl_lib.runs.learners import LEARNERS, as_learner
from morl_lib.runs.prompt import Prompt
from morl_lib.runs.rows import checksum, split
from morl_lib.runs.saving.storage import read_json, read_table
from morl_lib.runs.task import Task

FORMAT_VERSION = 2


def read(path: Path) -> dict[str, Any]:
    """A run's `params.json` or `result.json`. Its `format_version` stays that of the file."""
    content = dict(read_json(path))
    version = content.get("format_version")
    if version not in range(1, FORMAT_VERSION + 1):
        raise ValueError(
            f"{path.parent} is in format {version}, and this version reads 1 to {FORMAT_VERSION}. "
            "Open it with the version that made it, or a later one."
        )
    if "model" in content:
        content = without_default_key(without_integers(content))
        return params(content) if version == 1 else content
    if version == 1 and "best_prompt" in content:
        return content | {"best": Prompt(content["best_prompt"]).saved()}
    return content


def without_integers(saved: Any) -> Any:
    """Settings in which the precisions int8 and int7, which version 0.2 had, are `auto`."""
    if not isinstance(saved, dict):
        return saved
    parts = {key: without_integers(part) for key, part in saved.items()}
    return parts | {"precision": "auto"} if parts.get("precision") in SAME_AS_AUTO else parts


def without_default_key(saved: Any) -> Any:
    """Settings without `OPENAI_API_KEY` in an Endpoint of 0.2, which saved it as the default."""
    if isinstance(saved, list):
        return list(map(without_default_key, saved))
    if not isinstance(saved, dict):
        return saved
    parts = {key: without_default_key(part) for key, part in saved.items()}
    is_old_default = parts.get("api_key_env") == "OPENAI_API_KEY" and "unsaved" not in parts
    return parts | {"api_key_env": None} if is_old_default else parts


def params(saved: dict[str, Any]) -> dict[str, Any]:
    saved = task(saved) | {"max_cost": None}
    name = str(saved["learner"])
    if name in LEARNERS:
        saved[name] = as_learner(name).describe()[name] | saved[name]
    return saved


def task(saved: dict[str, Any]) -> dict[str, Any]:
    """The saved task of a run or a pool, with the options that format 1 lacks."""
    saved = {"columns": []} | saved
    if "name" in saved["model"]:
        saved["model"] = saved["model"] | {"room": 0}
    if saved["stop"] == "sentence":
        saved["stop"] = "paper"
    return saved


def task_settings(given: Any, paper_corpora: list[str]) -> Any:
    """A task of a params file. Up to 0.2, `sentence` meant `paper` on the paper's corpora."""
    is_old = isinstance(given, dict) and given.get("stop") == "sentence"
    return given | {"stop": "paper"} if is_old and given.get("corpus") in paper_corpora else given


def as_asked_then(
    asked: dict[str, Any],
    saved: dict[str, Any],
    format_1_data: Callable[[], dict[str, str]] | None = None,
) -> dict[str, Any]:
    """The requested settings, with format 1's defaults."""
    asked = dict(asked)
    model = asked["model"]
    if "room" in model and "room" in saved["model"]:
        asked["model"] = model | {"room": saved["model"]["room"]}
        if stripped(model["labels"]) == stripped(saved["model"].get("labels")):
            asked["model"]["labels"] = saved["model"].get("labels")
    if {asked["stop"], saved["stop"]} == {"sentence", "paper"}:
        asked["stop"] = saved["stop"]
    if asked["data"] != saved["data"] and format_1_data and format_1_data() == saved["data"]:
        asked |= {"data": saved["data"], "columns": saved["columns"]}
    return asked


def as_read_then(job: Job, build: Callable[[], Job]) -> Job:
    """Up to 0.2, a workbook's cells were read by value. A run that began so keeps those rows."""
    with suppress(OSError, ValueError, KeyError), warnings.catch_warnings(action="ignore"):
        saved = job.folder and read(job.folder / "params.json")
        if saved and saved["data"] != job.checksums():
            from morl_lib.data.workbooks import by_value

            then = by_value(build)
            in_format_1 = saved["format_version"] == 1 and then.format_1_data
            if by_value(in_format_1 or then.checksums) == saved["data"]:
                return replace(then, format_1_data=lambda: saved["data"])
    return job


def stripped(labels: Any) -> Any:
    if not isinstance(labels, dict):
        return labels
    return {label: word.strip() for label, word in labels.items()}


def optimize_data(tables: list[pd.DataFrame], task: Task, balanced: bool) -> dict[str, str]:
    """The checksums that `optimize` stored, given its data and any validation rows."""
    tables = [without_unlisted(table, task) for table in tables]
    train, validation = tables if len(tables) == 2 else hold_out(tables[0], "validation", balanced)
    return {"train": checksum(train), "validation": checksum(validation)}


def study_splits(
    files: dict[str, pd.DataFrame], task: Task, balanced: bool
) -> dict[str, pd.DataFrame]:
    """The splits that a study made of a task's files."""
    splits = {name: without_unlisted(table, task) for name, table in files.items()}
    for name in ("test", "validation"):
        if name in splits:
            splits[name] = splits[name].sample(frac=1, random_state=0)
        else:
            splits["train"], splits[name] = hold_out(splits["train"], name, balanced)
        for other in splits.keys() - {name, "test"}:
            splits[other] = splits[other][~splits[other]["input"].isin(splits[name]["input"])]
    return splits


def without_unlisted(table: pd.DataFrame, task: Task) -> pd.DataFrame:
    """Format 1 did not read a column that only the template names."""
    return table.drop(columns=task.unlisted_fields(), errors="ignore")


def hold_out(table: pd.DataFrame, name: str, balanced: bool) -> tuple[pd.DataFrame, pd.DataFrame]:
    train, held_out = split(table, name, balanced, keys=lambda rows: rows["input"])
    return train, held_out.drop_duplicates("input")


def replays(saved: dict[str, Any], models: dict[str, Any]) -> bool:
    """Whether this version can repeat a run's steps, given its params and its models' records."""
    if any(model["precision"] in SAME_AS_AUTO for model in models.values()):
        return False
    return saved["format_version"] > 1 or saved["learner"] not in ("search", "compose")


def summary(saved: dict[str, Any], history: pd.DataFrame) -> dict[str, Any]:
    """A run's `result.json`, with the list of validated prompts that format 1 lacks."""
    if saved["format_version"] > 1:
        return saved
    checks = history[history["split"] == "validation"].sort_values("product", ascending=False)
    validated = [
        Prompt(prompt).saved() | {"step": step, "outputs": None, "tokens": None, "cut_off": 0}
        for step, prompt in zip(checks["step"].tolist(), checks["prompt"], strict=True)
    ]
    best = (saved["best_step"], saved["best_prompt"])
    validated.sort(key=lambda entry: (entry["step"], entry["text"]) != best)
    return saved | {
        "validated": validated,
        "leaders": [],
        "baselines": {},
        "usage": {"model": {"requests": saved["samples_used"]}},
    }


def resume_point(saved: dict[str, Any], history: list[dict[str, Any]]) -> dict[str, Any]:
    """The point from which a run resumes, as `Log.mark` writes it."""
    if "format_version" in saved:
        return saved
    state = saved["learner"]
    if "prices" in state:
        state |= {"order": state["turns"], "multipliers": state["prices"]}
    leader = None
    if saved["log"]["leading"]:
        number, checkpoint, text = saved["log"]["leading"]
        leader = [history[number]["step"], Prompt(text).saved(), checkpoint]
    return {
        "budgets": saved["budgets"],
        "learner": state,
        "leader": leader,
        "checkpoint": saved["log"]["best"] and saved["log"]["best"][1],
        "validated": [],
        "leaders": [],
        "baselines": {},
        "inherited": 0,
        "inherited_cost": 0.0,
        "inherited_prompts": [],
    }


def pool(folder: Path) -> pd.DataFrame:
    """A task's pool as one table. Format 1 had a file of its prompts, and one for each input."""
    prompts = read_table(folder / "prompts.parquet")
    parts = [read_table(path) for path in sorted(folder.glob("input-*.parquet"))]
    scores = pd.concat(parts, ignore_index=True)
    sources = dict(zip(prompts["prompt"], prompts["source"], strict=True))
    scores.attrs = parts[-1].attrs | {"sources": sources}
    if "recipe" in prompts.attrs:  # needed only to add inputs to the pool
        scores.attrs["recipe"] = task(prompts.attrs["recipe"])
    return scores
