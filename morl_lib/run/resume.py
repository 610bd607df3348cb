"""Whether a folder's run may go on under the settings that are now asked for."""

import math
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any, Literal, NamedTuple

from morl_lib.base.describe import differences, edited
from morl_lib.base.storage import DamagedFile
from morl_lib.models.identity import Pretrained
from morl_lib.run import upgrade
from morl_lib.run.checkpoints import Checkpoints
from morl_lib.run.folder import REPLIES, damaged, holds_run, progress, stop_reason
from morl_lib.run.result import FINISHED

Status = Literal["new", "partial", "finished"]
Params = dict[str, Any]


class DamagedRun(ValueError, FileExistsError):
    """It cannot go on, so like a run with other settings it can only be replaced."""


class Standing(NamedTuple):
    status: Status
    saved: Params | None = None
    replays: bool = True
    """Whether its learner can go on exactly where it stopped."""
    mended: tuple[tuple[str, str], ...] = ()
    """The functions that have changed since it stopped on an error: each one's place, and how."""


def standing(
    folder: Path,
    asked: Params,
    models: Mapping[str, Pretrained],
    data_then: Callable[[], dict[str, str]],
) -> Standing:
    """Raises `FileExistsError`, with the differences, if the folder holds work on another run."""
    try:
        return compare(folder, asked, models, data_then) if holds_run(folder) else Standing("new")
    except DamagedFile as error:
        raise DamagedRun(str(error)) from None


def compare(
    folder: Path,
    asked: Params,
    models: Mapping[str, Pretrained],
    data_then: Callable[[], dict[str, str]],
) -> Standing:
    saved = upgrade.read(folder / "params.json")
    resumable = bool(Checkpoints(folder).states())
    if not (resumable or (folder / "result.json").is_file()):
        # It stopped before its first save, but may have paid for replies.
        is_same = (folder / REPLIES).exists() and not setting_changes(saved, asked)
        mended = tuple(edited(saved, asked).items())
        return Standing("new", saved, mended=mended) if is_same else Standing("new")

    as_then = asked
    if saved["format_version"] == 1:
        as_then = upgrade.as_asked_then(asked, saved, data_then)
    refuse(folder, setting_changes(saved, as_then))
    refuse(folder, changed_models(progress(folder)["provenance"]["models"], models))
    reason = stop_reason(folder)
    mended = tuple(edited(saved, asked).items())
    if reason != "error":
        refuse(folder, [line for _, line in mended], STALE)

    has_more_money = cap(asked) > cap(saved)
    is_raised = asked["max_samples"] > saved["max_samples"] or has_more_money
    if is_raised and not resumable:
        refuse(folder, ["the budget is larger, but the folder `resume` is gone"])
    broken = damaged(folder) if reason in FINISHED else []
    if broken and not resumable:
        raise DamagedFile(broken[0], "it is cut short or missing")
    # Going on from the last checkpoint writes damaged files again.
    is_done = reason in FINISHED and not (is_raised or broken)
    replays = upgrade.replays(saved) and as_then == asked and not has_more_money
    return Standing("finished" if is_done else "partial", saved, replays, mended)


def cap(params: Params) -> float:
    return float(params["max_cost"] or math.inf)


def setting_changes(saved: Params, asked: Params) -> list[str]:
    """A larger budget is no change."""
    if "model" not in saved:
        return ["it was cleared"]
    now = asked | {"format_version": saved["format_version"]}
    now["max_samples"] = min(asked["max_samples"], saved["max_samples"])
    if cap(asked) > cap(saved):
        now["max_cost"] = saved["max_cost"]
    before, now = (given | {"reward order": list(given["rewards"])} for given in (saved, now))
    return list(differences(before, now))


def changed_models(records: dict[str, Any], models: Mapping[str, Pretrained]) -> list[str]:
    return [
        f"models.{name}.revision: saved {record['revision']!r}, now "
        f"{models[name].record()['revision']!r}, with other weights, tokenizer or end tokens. "
        "A model from the hub can be pinned with `revision`."
        for name, record in records.items()
        if not models[name].matches(record)
    ]


def check_precision(folder: Path, made_by: dict[str, Any]) -> None:
    for name, saved in progress(folder)["provenance"]["models"].items():
        now = made_by["models"][name]["precision"]
        refuse(folder, differences(saved["precision"], now, f"models.{name}.precision"))


STALE = " If the change does not affect what a function returns, undo it to use this run."


def refuse(folder: Path, changes: Iterable[str], hint: str = "") -> None:
    if lines := "".join(f"\n  {change}" for change in changes):
        raise FileExistsError(
            f"{folder} holds a run with other settings. Choose another folder, or replace it with "
            f"`overwrite=True` or `--overwrite`.{hint}{lines}"
        )
