"""Saved runs as points to choose among."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np
import pandas as pd

from morl_lib.goal import Goal
from morl_lib.runs import Result
from morl_lib.storage import read_json


def find_runs(folder: Path) -> dict[str, list[str]]:
    """The runs in and under `folder`, grouped by task: the same model and rewards' names."""
    tasks: dict[str, list[str]] = {}
    for marker in sorted(folder.rglob("result.json")):
        if (path := marker.with_name("params.json")).is_file():
            params = read_json(path)
            model = next(filter(None, map(params["model"].get, ["name", "path", "function"])))
            task = f"{Path(model).name}: {', '.join(params['rewards'])}"
            tasks.setdefault(task, []).append(marker.parent.relative_to(folder).as_posix())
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


def points(
    outputs: pd.DataFrame, weights: Mapping[str, float], floors: Mapping[str, float]
) -> pd.DataFrame:
    """Mean rewards by run and prompt, best first: by the floors, then by the weighted product.

    That is the mean of Π r^w over outputs, so weights of 1 give the paper's product.
    """
    names, keys = list(weights), [0, 1]
    means = outputs[names].groupby(level=keys).mean()
    values = (outputs[names] ** pd.Series(weights)).prod(axis=1).groupby(level=keys).mean()
    goal = Goal(names, "product", "product", floors)
    return means.assign(product=values).iloc[goal.order(values.to_numpy(), means.to_numpy())]


def meets(means: pd.DataFrame, floors: Mapping[str, float]) -> np.ndarray:
    goal = Goal(list(floors), "product", "product", floors)
    return np.asarray(goal.shortfall(means[list(floors)].to_numpy()) == 0)
