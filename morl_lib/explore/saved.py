"""Saved runs as points to choose among."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import pandas as pd

from morl_lib.base.describe import differences
from morl_lib.base.storage import read_json
from morl_lib.goal import Goal
from morl_lib.run.result import Result


def find_runs(folder: Path) -> dict[str, list[str]]:
    """The runs in and under `folder`. Those whose scores can be compared share a label."""
    tasks: dict[str, list[str]] = {}
    settings: dict[str, dict[str, Any]] = {}  # of each label's first run
    for marker in sorted(folder.rglob("result.json")):
        if (path := marker.with_name("params.json")).is_file():
            params, run = read_json(path), marker.parent.relative_to(folder).as_posix()
            own = {part: params[part] for part in ("model", "rewards", "template", "stop", "data")}
            alike = (label for label, other in settings.items() if not any(differences(other, own)))
            label = next(alike, f"{', '.join(params['rewards'])}, as in {run}")
            settings.setdefault(label, own)
            tasks.setdefault(label, []).append(run)
    if not tasks:
        raise FileNotFoundError(
            f"No run is in or under {folder}. Make one with `morl study` or `optimize(out=…)`."
        )
    return tasks


def validated(runs: Mapping[str, Result]) -> pd.DataFrame:
    """Every validation output, by its run and its prompt, or a conditioned policy's step."""
    parts = []
    for name, run in runs.items():
        outputs = run.outputs.query("split == 'validation'")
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
