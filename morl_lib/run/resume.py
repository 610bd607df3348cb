"""Whether a folder's run may go on under the settings that are now asked for."""

import shutil
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal

from morl_lib.base.describe import differences
from morl_lib.base.storage import SCRATCH, DamagedFile, read_json, write_json
from morl_lib.learners import word_scores
from morl_lib.models.source import Pretrained
from morl_lib.run.checkpoints import Checkpoints
from morl_lib.run.folder import DATA_FILES, FORMAT_VERSION, damaged, is_finished, read_versioned
from morl_lib.run.learners import with_defaults

Status = Literal["new", "partial", "finished"]
WORK = ["resume", word_scores.FOLDER, *DATA_FILES]
PROGRESS = "resume/progress.json"


class DamagedRun(ValueError, FileExistsError):
    """It cannot go on, so like a run with other settings it can only be replaced."""


def others(folder: Path) -> list[str]:
    """All that it holds but notebooks."""
    return [file.name for file in folder.glob("[!.]*") if file.suffix != ".ipynb"]


def holds_run(folder: Path) -> bool:
    try:
        return "format_version" in read_json(folder / "params.json")
    except (FileNotFoundError, NotADirectoryError):
        return False
    except DamagedFile:
        return any((folder / name).exists() for name in WORK)


def status(folder: Path, params: dict[str, Any], models: Mapping[str, Pretrained]) -> Status:
    """Raises `FileExistsError`, with the differences, if the folder holds work on another run."""
    try:
        return compare(folder, params, models) if holds_run(folder) else "new"
    except DamagedFile as error:
        raise DamagedRun(str(error)) from None


def compare(folder: Path, params: dict[str, Any], models: Mapping[str, Pretrained]) -> Status:
    saved = read_versioned(folder / "params.json")
    resumable = bool(Checkpoints(folder).states())
    if not (resumable or (folder / "result.json").is_file()):
        return "new"
    saved = with_defaults(saved)
    larger = params["max_samples"] > saved["max_samples"]
    asked = params | {"max_samples": min(params["max_samples"], saved["max_samples"])}
    before, now = (given | {"reward order": list(given["rewards"])} for given in (saved, asked))
    refuse(folder, differences(before, now))
    refuse(folder, changed_models(progress(folder)["provenance"]["models"], models))
    if larger and not resumable:
        refuse(folder, ["max_samples is larger, but the folder `resume` is gone"])
    if is_finished(folder) and (files := damaged(folder)):
        if not resumable:
            raise DamagedFile(files[0], "it is cut short or missing")
        return "partial"  # going on from the last checkpoint writes the files again
    return "finished" if is_finished(folder) and not larger else "partial"


def changed_models(records: dict[str, Any], models: Mapping[str, Pretrained]) -> list[str]:
    return [
        f"models.{name}.revision: saved {record['revision']!r}, now "
        f"{models[name].record()['revision']!r}, with other weights or another tokenizer. "
        "A model from the hub can be pinned with `revision`."
        for name, record in records.items()
        if not models[name].matches(record)
    ]


def check_precision(folder: Path, made_by: dict[str, Any]) -> None:
    for name, saved in progress(folder)["provenance"]["models"].items():
        now = made_by["models"][name]["precision"]
        refuse(folder, differences(saved["precision"], now, f"models.{name}.precision"))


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


def claim(folder: Path, params: dict[str, Any], afresh: bool, overwrite: bool) -> None:
    """Take a folder that holds a run, or nothing but notebooks. The caller holds its lock."""
    if others(folder) and not holds_run(folder):
        raise FileExistsError(
            f"{folder} holds {others(folder)[0]} and no run. Choose an empty folder."
        )
    for scratch in [*folder.glob(f"{SCRATCH}*"), *folder.glob(f"resume/{SCRATCH}*")]:
        shutil.rmtree(scratch)
    if afresh:
        clear(folder, word_scores_too=overwrite)
    elif is_finished(folder):  # under a smaller budget; it stays open to read
        summary = read_json(folder / "result.json")
        write_json(folder / "result.json", summary | {"stop_reason": "interrupted"})
    write_json(folder / "params.json", params)


def clear(folder: Path, word_scores_too: bool = True) -> None:
    """Delete a run's work, and nothing that a user has put beside it."""
    (folder / "result.json").unlink(missing_ok=True)
    for state in Checkpoints(folder).states():  # so that a kill leaves none without parts
        state.unlink()
    for name in DATA_FILES:
        (folder / name).unlink(missing_ok=True)
    folders = ["resume", "evaluation"]
    if word_scores_too:
        folders.append(word_scores.FOLDER)
    for name in folders:
        if (folder / name).exists():
            shutil.rmtree(folder / name)
    if (folder / "params.json").is_file():  # it may be damaged, and must still mark the folder
        write_json(folder / "params.json", {"format_version": FORMAT_VERSION})
