"""What a released version stored, as this one would have stored it.

Format 1 knew a function by its name alone, and lacks what later options record. It cut every
output and sentence as the paper does, and split rows by their exact input alone.
"""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import pandas as pd

from morl_lib.base.storage import read_json, read_table
from morl_lib.data.rows import checksum, split
from morl_lib.prompt import Prompt
from morl_lib.run.learners import LEARNERS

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
    if version == 1 and "model" in content:
        return params(content)
    return content


def params(saved: dict[str, Any]) -> dict[str, Any]:
    saved = task(saved) | {"max_cost": None}
    if kind := LEARNERS.get(str(saved["learner"])):
        saved[kind.name] = kind().describe()[kind.name] | saved[kind.name]
    return saved


def task(saved: dict[str, Any]) -> dict[str, Any]:
    """Of a run, or of a pool."""
    saved = {"columns": []} | saved
    if "name" in saved["model"]:
        saved["model"] = saved["model"] | {"room": 0}
    if saved["stop"] == "sentence":
        saved["stop"] = "paper"
    return saved


def as_asked_then(
    asked: dict[str, Any], saved: dict[str, Any], data_then: Callable[[], dict[str, str]]
) -> dict[str, Any]:
    """Today's settings, in which all that has changed only by a new default is as it was.

    `data_then` gives the checksums of today's rows, as format 1 split them.
    """
    asked = dict(asked)
    model = asked["model"]
    if "room" in model and "room" in saved["model"]:
        asked["model"] = model | {"room": saved["model"]["room"]}
        if stripped(model["labels"]) == stripped(saved["model"].get("labels")):
            asked["model"]["labels"] = saved["model"].get("labels")
    if {asked["stop"], saved["stop"]} == {"sentence", "paper"}:
        asked["stop"] = saved["stop"]
    if asked["data"] != saved["data"] and data_then() == saved["data"]:
        asked |= {"data": saved["data"], "columns": saved["columns"]}
    return asked


def stripped(labels: Any) -> Any:
    if not isinstance(labels, dict):
        return labels
    return {label: word.strip() for label, word in labels.items()}


def data_then(tables: list[pd.DataFrame], unread: list[str], balanced: bool) -> dict[str, str]:
    """The checksums of the rows as `optimize` split them. It left the columns `unread` out."""
    tables = [table.drop(columns=unread, errors="ignore") for table in tables]
    if len(tables) == 1:
        train, validation = split(tables[0], balanced=balanced, keys=exact_inputs)
        tables = [train, validation.drop_duplicates("input")]
    return {"train": checksum(tables[0]), "validation": checksum(tables[1])}


def exact_inputs(table: pd.DataFrame) -> pd.Series:
    return table["input"]


def replays(saved: dict[str, Any]) -> bool:
    """Whether today's learner makes the calls that the stored run's made."""
    return saved["format_version"] > 1 or saved["learner"] not in ("search", "compose")


def summary(saved: dict[str, Any], history: pd.DataFrame) -> dict[str, Any]:
    """Of `result.json`. The best validated prompt comes first, and then the highest products."""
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
        "best": Prompt(saved["best_prompt"]).saved(),
        "validated": validated,
        "leaders": [],
        "baselines": {},
        "usage": {"model": {"requests": saved["samples_used"]}},
    }


def resume_point(saved: dict[str, Any], history: list[dict[str, Any]]) -> dict[str, Any]:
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
        "is_ending": False,
    }


def pool(folder: Path) -> pd.DataFrame:
    """A task's pool had a file of its prompts, and one for each input."""
    prompts = read_table(folder / "prompts.parquet")
    parts = [read_table(path) for path in sorted(folder.glob("input-*.parquet"))]
    scores = pd.concat(parts, ignore_index=True)
    sources = dict(zip(prompts["prompt"], prompts["source"], strict=True))
    scores.attrs = parts[-1].attrs | {"sources": sources}
    if "recipe" in prompts.attrs:  # which only a pool that is to grow needs
        scores.attrs["recipe"] = task(prompts.attrs["recipe"])
    return scores
