"""What a study pays outside its runs: each piece of work has its own cap, ledger and bill."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import pandas as pd

from morl_lib.engine.stops import Stop
from morl_lib.runs.ledger import Ledger, OutOfMoney
from morl_lib.runs.models import Model, Reply, Request
from morl_lib.runs.saving.storage import read_json, write_json

BILL = "usage.json"
REPLIES = "replies.jsonl"
SETTLED = "settled"  # in a ledger: the dollars that went into work that was finished


class CapReached(ValueError):
    """A piece of work needs more than its `max_cost`."""


class PaidLedger(Ledger):
    """Keeps only a server's replies. Any other model is asked anew, since it may have changed."""

    def __init__(self, path: Path | None) -> None:
        super().__init__(path)
        self.free = Ledger()

    def ask(
        self, role: str, model: Model, requests: list[Request], stop: Stop | None = None
    ) -> list[Reply]:
        ask = super().ask if model.is_hosted() else self.free.ask
        return ask(role, model, requests, stop)


@contextmanager
def spending(folder: Path, max_cost: float | None, is_paid: bool) -> Iterator[None]:
    """Cap the requests that are made inside, and keep their replies and their bill in `folder`.

    Every attempt at the work counts toward one cap. Once it is finished, new work in that folder
    has a new cap, and no kept reply is paid for again.
    """
    ledger = PaidLedger(folder / REPLIES if is_paid else None)
    settled = ledger.usage[SETTLED]["dollars"]
    is_short = False
    try:
        with ledger.active(), ledger.limited(max_cost and settled + max_cost):
            yield
        ledger.count(SETTLED, "dollars", ledger.spent() - settled)
    except OutOfMoney:
        is_short = True
        raise CapReached(
            f"max_cost={max_cost:g} does not pay for all of {folder}. Raise it, and run this "
            "again: the replies so far are kept, so none is paid for twice."
        ) from None
    finally:
        if is_paid or ledger.spent():
            usage = {role: used for role, used in ledger.usage.items() if role != SETTLED}
            write_json(folder / BILL, {"usage": usage, "ran_out": is_short})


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
