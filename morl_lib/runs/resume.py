"""Whether a stored run may resume under the requested settings, and how it resumes.

As a rule its learner replays the log, and resumes exactly. If it cannot, the run is *carried over*:
it keeps its outputs, and the learner starts again with the best prompts as its starting prompts. If
too little of the budget is left for that, the run *winds up* by validating those prompts.
"""

import math
import re
import warnings
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np

from morl_lib.engine.pretrained import SAME_AS_AUTO, Pretrained
from morl_lib.runs.identity.describe import adopt_meanings, differences, differing, edited
from morl_lib.runs.identity.edits import edit_changes
from morl_lib.runs.identity.provenance import changed_models
from morl_lib.runs.job import MOST_VALIDATION, Job, Learner
from morl_lib.runs.ledger import TRAINING_MONEY, Ledger, OutOfMoney
from morl_lib.runs.log import MOST_INHERITED, Log
from morl_lib.runs.result import FINISHED
from morl_lib.runs.saving import upgrade
from morl_lib.runs.saving.checkpoints import Checkpoints
from morl_lib.runs.saving.folder import REPLIES, damaged, holds_run, progress, stop_reason
from morl_lib.runs.saving.storage import DamagedFile
from morl_lib.runs.validation import Finalist, Validation

Status = Literal["new", "partial", "finished"]
Params = dict[str, Any]

NEARLY_SPENT = TRAINING_MONEY - 0.05  # past this share of `max_cost`, no learner starts again
SAME_MEANING_HINT = " If the function means what it did before, give it the attribute `stands_for`."
BUDGETS = ("max_samples", "max_cost")
MODEL_OR_JUDGE = re.compile(r"(rewards\..+\.)?model\b")
TOKEN_LIMIT = re.compile(r"(.+\.)?(model|rewriter)\.(options\.)?max_(new_|completion_)?tokens")


class DamagedRun(ValueError, FileExistsError):
    """The run cannot resume, so like a run with other settings it can only be replaced."""


class StoredRun(NamedTuple):
    """What a folder holds, compared with the run that is now asked for."""

    status: Status
    params: Params | None = None
    replays: bool = True
    """Whether its learner can resume exactly where it stopped."""
    is_raised: bool = False
    """Whether `max_samples` or `max_cost` is now larger."""
    was_finished: bool = False
    """Whether it had spent the budget that it had."""
    edited_functions: Mapping[str, str] = {}
    """The functions that have changed since it stopped on an error: each one's change, by path."""
    raised_limits: tuple[str, ...] = ()
    """The paths of the models' token limits that are larger than when it stopped on an error."""
    stopped_on_error: bool = False


def stored_run(job: Job, asked: Params, models: Mapping[str, Pretrained]) -> StoredRun:
    """Raises `FileExistsError`, with the differences, if the folder holds work on another run."""
    if not (job.folder and holds_run(job.folder)):
        return StoredRun("new")
    try:
        return examine(job.folder, job, asked, models)
    except DamagedFile as error:
        raise DamagedRun(str(error)) from None


def examine(folder: Path, job: Job, asked: Params, models: Mapping[str, Pretrained]) -> StoredRun:
    saved = upgrade.read(folder / "params.json")
    limits = raised_limits(saved, asked)
    resumable = bool(Checkpoints(folder).states())
    if not (resumable or (folder / "result.json").is_file()):
        # It stopped before its first save, but may have paid for replies.
        if not (folder / REPLIES).exists() or setting_changes(saved, asked, BUDGETS + limits):
            return StoredRun("new")
        return StoredRun("new", saved, edited_functions=edited(saved, asked))

    as_then = asked  # without the defaults that have changed since its format
    if saved["format_version"] == 1:
        as_then = upgrade.as_asked_then(asked, saved, job.format_1_data)
    reason = stop_reason(folder)
    was_finished = reason in FINISHED
    on_error = reason == "error"
    has_more_money = max_cost(asked) > max_cost(saved)
    has_more_samples = asked["max_samples"] > saved["max_samples"]
    is_raised = has_more_samples or (has_more_money and not ended_with_money(folder, saved, reason))
    may_differ: tuple[str, ...] = ("max_cost",) if has_more_money else ()
    if is_raised or not was_finished:
        may_differ = BUDGETS
    refuse(folder, setting_changes(saved, as_then, BUDGETS + limits if on_error else may_differ))
    saved_models = progress(folder)["provenance"]["models"]
    refuse(folder, changed_models(saved_models, models))
    if not on_error:
        adopt_meanings(saved, asked)
        refuse(folder, edited(saved, asked).values(), SAME_MEANING_HINT)

    if is_raised and not resumable:
        refuse(folder, ["the budget is larger, but the folder `resume` is gone"])
    broken = damaged(folder) if was_finished else []
    if broken and not resumable:
        raise DamagedFile(broken[0], "it is cut short or missing")
    # Resuming from the last checkpoint writes damaged files again.
    status: Status = "finished" if was_finished and not (is_raised or broken) else "partial"
    keeps_plan = asked["max_samples"] >= saved["max_samples"] and max_cost(asked) == max_cost(saved)
    replays = upgrade.replays(saved, saved_models) and as_then == asked and keeps_plan
    edits = edited(saved, asked)
    return StoredRun(status, saved, replays, is_raised, was_finished, edits, limits, on_error)


def max_cost(params: Params) -> float:
    return float(params["max_cost"] or math.inf)


def ended_with_money(folder: Path, saved: Params, reason: str | None) -> bool:
    """Whether the run finished well within its `max_cost`, so that more money changes nothing."""
    if reason != "max_samples":
        return False
    return Ledger(folder / REPLIES).spent() < NEARLY_SPENT * max_cost(saved)


def raised_limits(saved: Params, asked: Params) -> tuple[str, ...]:
    """The paths of the models' token limits that are now larger. A default counts as any size."""
    return tuple(
        path
        for path, before, now in differing(saved, asked)
        if TOKEN_LIMIT.fullmatch(path) and (before is None or now is None or now > before)
    )


def setting_changes(saved: Params, asked: Params, may_differ: tuple[str, ...]) -> list[str]:
    """A line for each setting that differs, unless its path is among those that may."""
    if "model" not in saved:
        return ["its saved settings were cleared"]
    now = asked | {"format_version": saved["format_version"]}
    now["reward order"] = list(now["rewards"])
    before: Params = saved | {"reward order": list(saved["rewards"])}
    # Unlike a reward, the algorithm may not change even after an error.
    of_algorithm = edit_changes(before.pop("edits", {}), now.pop("edits", {}))
    return [*of_algorithm, *differences(before, now, ignoring=may_differ)]


def check_precision(folder: Path, provenance: dict[str, Any]) -> None:
    """Refuse to resume in another precision, which `auto` may take on another machine."""
    for name, saved in progress(folder)["provenance"]["models"].items():
        now = provenance["models"][name]["precision"]
        if saved["precision"] not in SAME_AS_AUTO:  # no machine has it now, so the run carries over
            refuse(folder, differences(saved["precision"], now, f"models.{name}.precision"))


def refuse(folder: Path, changes: Iterable[str], hint: str = "") -> None:
    lines = "".join(f"\n  {change}" for change in changes)
    if lines:
        raise FileExistsError(
            f"{folder} holds a run with other settings. Choose another folder, or replace it with "
            f"`overwrite=True` or `--overwrite`.{hint}{lines}"
        )


def prepare_log(stored: StoredRun, log: Log, learner: Learner) -> None:
    """Prepare a restored log for resuming: as it is, carried over, or wound up."""
    for place, change in stored.edited_functions.items():
        if log.rows:
            warnings.warn(f"{change}. The run resumes, and keeps its old scores.", stacklevel=1)
        if place.endswith(("model", "rewriter")):
            log.ledger.forget_functions()
    if has_stale_validation(log, [*stored.edited_functions, *stored.raised_limits]):
        has_budget = log.samples_left() > MOST_VALIDATION * log.job.max_samples
        log.carry_over("learning" if has_budget and can_start_again(log, learner) else "validating")
        return
    if stored.replays and (log.phase == "learning" or not stored.is_raised):
        return
    if stored.was_finished and not stored.is_raised:  # only its damaged files are written again
        log.end()
    elif stored.was_finished and is_raise_too_small(log, learner):
        warnings.warn("The raised budget adds too few outputs for a step.", stacklevel=1)
        log.end()
    else:
        if stored.is_raised and is_out_of_money(log):
            warnings.warn("`max_cost` leaves too little to keep learning. Raise it.", stacklevel=1)
        start_again(log, learner)


def is_raise_too_small(log: Log, learner: Learner) -> bool:
    """Starting again gives up the validation so far, which a few more outputs cannot replace."""
    validated = sum(map(len, log.batches("validation")))
    if not validated:
        return False
    return log.samples_left() <= validated or not has_outputs_for(log, learner)


def has_stale_validation(log: Log, edited_paths: list[str]) -> bool:
    """Whether the scores that choose the result came from a model or a reward that has changed."""
    task = log.job.task
    names = [name for name in task.rewards if f"rewards.{name}" in edited_paths]
    has_other_model = any(MODEL_OR_JUDGE.match(path) for path in edited_paths)
    if has_other_model or any("probabilities" in task.extras(name) for name in names):  # not saved
        return bool(log.numbers("validation"))
    if not names:
        return False
    with log.ledger.active():
        for batch in log.batches("validation"):
            outputs = batch[["row", "prompt", "output"]].merge(log.job.validation, on="row")
            if not all(np.allclose(task.reward(name, outputs), batch[name]) for name in names):
                return True
    return False


def start_again(log: Log, learner: Learner) -> None:
    """Carry the run over, or wind it up if too little of the budget is left to learn."""
    if can_start_again(log, learner):
        log.carry_over("learning")
    else:
        wind_up(log)


def can_start_again(log: Log, learner: Learner) -> bool:
    return has_outputs_for(log, learner) and not is_out_of_money(log)


def has_outputs_for(log: Log, learner: Learner) -> bool:
    starts = len(log.job.starting_prompts) + MOST_INHERITED
    try:
        learner.check_budget(log.samples_left(), starts)
    except ValueError:
        return False
    return True


def is_out_of_money(log: Log) -> bool:
    cap = log.job.max_cost
    return cap is not None and log.ledger.spent() > NEARLY_SPENT * cap


def wind_up(log: Log) -> None:
    """End the learner's work. If its best prompts have not been validated, that is left to do."""
    steps = [step for step, _ in log.choice.candidates]  # 0 for a starting or inherited prompt
    ends_on_validation = steps and log.rows[-1]["split"] == "validation" and not log.leader
    has_wound_up = steps and log.phase == "done"
    if any(steps) or ends_on_validation or has_wound_up:
        log.end()
    else:
        log.carry_over("validating")


def validate_inherited(log: Log) -> None:
    """Spend what is left of a run that winds up on its inherited and starting prompts."""
    prompts = dict.fromkeys([*log.inherited_prompts, *log.job.starting_prompts])
    outputs = max(log.budgets[-1], 0)  # a lowered budget may be overspent
    finalists = [Finalist(prompt, 0) for prompt in prompts][:outputs]
    if finalists:
        with suppress(OutOfMoney):
            Validation(log.job, log, race=False).run(finalists, outputs)
    log.end()
