"""What a study pays outside its runs: each piece of work has its own cap, ledger and bill."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import pandas as pd

from morl_lib.runs.ledger import CapReached, Ledger
from morl_lib.runs.saving.storage import read_json, write_json

BILL = "usage.json"
REPLIES = "replies.jsonl"


@contextmanager
def spending(folder: Path, max_cost: float | None, is_paid: bool) -> Iterator[None]:
    """Cap the requests that are made inside, and keep their replies and their bill in `folder`."""
    ledger = Ledger(folder / REPLIES if is_paid else None)
    is_short = False
    try:
        with ledger.paying(max_cost, str(folder)):
            yield
    except CapReached:
        is_short = True
        raise
    finally:
        if is_paid or ledger.spent():
            write_json(folder / BILL, {"usage": ledger.usage, "ran_out": is_short})


def ran_out(folder: Path) -> bool:
    """Whether the last work in a folder stopped at its cap."""
    return (folder / BILL).is_file() and bool(read_json(folder / BILL)["ran_out"])


def dollars(saved: dict[str, Any]) -> float:
    """The cost in a run's result, or in a bill."""
    return float(sum(used.get("cost", 0) for used in saved.get("usage", {}).values()))


def costs(study_folder: Path) -> pd.DataFrame:
    """The dollars of training and of evaluation, for each folder of a study that cost any."""
    training = {path.parent: path for path in study_folder.glob("*/*/seed*/result.json")}
    evaluation = {}
    for path in study_folder.rglob(BILL):
        is_of_run = path.parent.parent in training
        evaluation[path.parent.parent if is_of_run else path.parent] = path
    table = pd.DataFrame(columns=["training", "evaluation"], dtype=float)
    for column, paths in {"training": training, "evaluation": evaluation}.items():
        for folder, path in paths.items():
            name = folder.relative_to(study_folder).as_posix()
            table.loc[name, column] = dollars(read_json(path))
    return table[table.sum(axis=1) > 0].fillna(0).sort_index()
