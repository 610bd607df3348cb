"""Whether a folder's run may go on under the settings that are now asked for."""

import shutil
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal

from morl_lib.base.settings import differences
from morl_lib.base.storage import SCRATCH, read_json, write_json
from morl_lib.run.checkpoints import Checkpoints
from morl_lib.run.folder import DATA_FILES, is_finished, read_versioned
from morl_lib.search import Search
from morl_lib.sql import SQL

Status = Literal["new", "partial", "finished"]
PROGRESS = "resume/progress.json"


def holds_run(folder: Path) -> bool:
    marker = folder / "params.json"
    return marker.is_file() and "format_version" in read_json(marker)


def status(folder: Path, params: dict[str, Any], made_by: dict[str, Any]) -> Status:
    """Raises `FileExistsError`, with the differences, if the folder holds work on another run."""
    if not holds_run(folder):
        return "new"
    saved = read_versioned(folder / "params.json")
    for learner in (SQL, Search):
        if learner.name in saved:  # an option that is newer than the run has its default
            saved[learner.name] = learner(**saved[learner.name]).model_dump(mode="json")
    resumable = bool(Checkpoints(folder).states())
    if not (resumable or (folder / "result.json").is_file()):
        return "new"
    larger = params["max_samples"] > saved["max_samples"]
    asked = params | {"max_samples": min(params["max_samples"], saved["max_samples"])}
    before, now = (given | {"reward order": list(given["rewards"])} for given in (saved, asked))
    refuse(folder, differences(before, now))
    check_models(folder, made_by, "revision")
    if larger and not resumable:
        refuse(folder, ["max_samples is larger, but the folder `resume` is gone"])
    return "finished" if is_finished(folder) and not larger else "partial"


def check_models(folder: Path, made_by: dict[str, Any], part: str) -> None:
    """Refuse another revision or precision of a model that the run has used."""
    for name, saved in progress(folder)["provenance"]["models"].items():
        now = made_by["models"][name]
        refuse(folder, differences(saved[part], now[part], f"models.{name}.{part}"))


def refuse(folder: Path, changes: Iterable[str]) -> None:
    if lines := "".join(f"\n  {change}" for change in changes):
        raise FileExistsError(
            f"{folder} holds a run with other settings. Choose another folder, or replace it with "
            f"`overwrite=True` or `--overwrite`.{lines}"
        )


def progress(folder: Path) -> dict[str, Any]:
    """`samples_used`, `seconds` and `provenance`, as last saved. A run can go on without them."""
    for name in (PROGRESS, "result.json"):
        with suppress(OSError, ValueError):
            return dict(read_json(folder / name))
    return {"samples_used": 0, "seconds": 0.0, "provenance": {"models": {}}}


def claim(folder: Path, params: dict[str, Any], afresh: bool) -> None:
    """Take a folder that holds a run, or nothing but notebooks. The caller holds its lock."""
    others = [file.name for file in folder.glob("[!.]*") if file.suffix != ".ipynb"]
    if others and not holds_run(folder):
        raise FileExistsError(f"{folder} holds {others[0]} and no run. Choose an empty folder.")
    for scratch in [*folder.glob(f"{SCRATCH}*"), *folder.glob(f"resume/{SCRATCH}*")]:
        shutil.rmtree(scratch)
    if afresh:
        clear(folder)
    elif is_finished(folder):  # under a smaller budget; it stays open to read
        summary = read_json(folder / "result.json")
        write_json(folder / "result.json", summary | {"stop_reason": "interrupted"})
    write_json(folder / "params.json", params)


def clear(folder: Path) -> None:
    """Delete a run's work, and nothing that a user has put beside it."""
    (folder / "result.json").unlink(missing_ok=True)
    for state in Checkpoints(folder).states():  # so that a kill leaves none without parts
        state.unlink()
    for name in DATA_FILES:
        (folder / name).unlink(missing_ok=True)
    for name in ("resume", "evaluation"):
        if (folder / name).exists():
            shutil.rmtree(folder / name)
