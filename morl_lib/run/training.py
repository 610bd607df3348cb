"""The one training loop: make a learner's moves, record them, and save enough to go on."""

import warnings
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import replace
from functools import cached_property
from typing import Any

import pandas as pd
import torch
from tqdm.auto import tqdm

from morl_lib.base.describe import names_function
from morl_lib.base.storage import locked, write_json
from morl_lib.learners import word_scores
from morl_lib.learners.job import Job, Make, Move, State
from morl_lib.learners.protocol import Learner
from morl_lib.models.pretrained import load_config
from morl_lib.run import resume
from morl_lib.run.checkpoints import Checkpoints
from morl_lib.run.folder import FORMAT_VERSION, damaged, load_run, save_run
from morl_lib.run.log import Log
from morl_lib.run.outputs import SavedOutputs
from morl_lib.run.provenance import provenance
from morl_lib.run.result import FINISHED, Result

Callback = Callable[[pd.DataFrame], None]
HELD_BYTES = 2**24  # of outputs in memory, after which a run that has a folder is saved


class Training:
    """A run is a fixed series of moves. To resume, it restores its state and skips those made."""

    def __init__(self, job: Job, learner: Learner) -> None:
        self.job, self.learner, self.folder = job, learner, job.folder
        learner.plan(job.max_samples, len(job.validation), len(job.starting_prompts))  # or raise
        job.task.check_references(job.train, job.validation)
        self.params: dict[str, Any] = {"format_version": FORMAT_VERSION}
        self.params |= job.describe() | learner.describe()
        self.models = learner.pretrained() | job.task.pretrained()

    @cached_property
    def made_by(self) -> dict[str, Any]:
        return provenance(self.models, self.params["data"])

    def status(self) -> resume.Status:
        return resume.status(self.folder, self.params, self.models) if self.folder else "new"

    def reuse(self) -> str | None:
        """A warning, if the folder holds answers of a function that may have been edited since."""
        status = self.status()
        begun = status != "new" or (self.folder and (self.folder / word_scores.FOLDER).exists())
        if not (begun and names_function(self.params)):
            return None
        return (
            f"Using the {'finished' if status == 'finished' else 'partial'} run in {self.folder}. "
            "It knows your functions by name alone, so pass overwrite=True if you have changed "
            "what they return."
        )

    def result(self, seconds: float, callback: Callback | None, overwrite: bool) -> Result:
        """Open the run if it is finished, or else train it and save every so many `seconds`."""
        if finished := not overwrite and self.finished():
            return finished
        if self.folder:
            for model in self.models.values():  # a wrong name must not leave a folder behind
                load_config(model.pinned())
        with locked(self.folder) if self.folder else nullcontext(), torch.inference_mode(False):
            if finished := not overwrite and self.finished():  # by the process that had the lock
                return finished
            self.start(overwrite)
            return self.run(seconds, callback)

    def finished(self) -> Result | None:
        return load_run(self.folder) if self.folder and self.status() == "finished" else None

    def start(self, overwrite: bool) -> None:
        """Load the models, and then the last checkpoint if there is one."""
        job, folder = self.job, self.folder
        resuming = not overwrite and self.status() != "new"
        if folder and resuming:  # precision depends on the machine that trains
            resume.check_precision(folder, self.made_by)
            for path in damaged(folder, needed=[]):
                warnings.warn(f"{path} is damaged. It is rebuilt from `resume`.", stacklevel=1)
        prompts = [self.learner.room(), *job.starting_prompts]
        job.task.prepare(job.train, job.validation, prompts=prompts)
        self.log, saved = Log(job), None
        if folder:
            self.checkpoints = Checkpoints(folder)
            saved = self.checkpoints.load() if resuming else None
            resume.claim(folder, self.params, afresh=saved is None, overwrite=overwrite)
        state: State = saved[0] if saved else {"moves": 0, "budgets": [], "learner": None}
        self.make_plans(state["budgets"])
        self.learning = self.learner.learn(job, state["learner"], saved[1] if saved else [])
        if saved:
            self.log.restore(state["log"], saved[1])
        self.note(state["moves"])

    def make_plans(self, earlier_budgets: list[int]) -> None:
        """A raised budget adds a plan, so the run does not depend on when it was raised."""
        job, starts = self.job, len(self.job.starting_prompts)
        first, *raised = self.made_by["budgets"] = sorted({*earlier_budgets, job.max_samples})
        self.plans = [self.learner.plan(first, len(job.validation), starts)]
        self.total = self.plans[0].outputs(starts)
        for budget in raised:
            if (plan := self.learner.extend(self.plans[-1], budget - self.total)).steps:
                self.plans.append(plan)
                self.total += plan.outputs(0)
            elif budget not in earlier_budgets:
                warnings.warn(f"max_samples={budget} adds too few for another step.", stacklevel=2)

    def run(self, seconds: float, callback: Callback | None) -> Result:
        log, moves, saved_at = self.log, 0, self.log.seconds()
        bar = tqdm(
            desc=self.learner.name, total=self.total, initial=log.samples_used(), unit="output"
        )

        def make(move: Move) -> None:
            nonlocal moves, saved_at
            if moves < self.state["moves"]:
                moves += 1
                return
            is_due = log.seconds() - saved_at >= seconds or log.entries.held_bytes > HELD_BYTES
            if move.slow or is_due:
                self.save()
                saved_at = log.seconds()
            if batch := move.make():
                log.add(batch)
            self.note(moves := moves + 1)
            if batch:
                bar.update(log.samples_used() - bar.n)
                if callback:
                    callback(log.history())

        try:
            return self.finish(self.spend(make, bar))
        except KeyboardInterrupt:  # while it was saving
            if not log.entries:
                raise
            return self.finish("interrupted")
        except Exception as error:
            if log.entries:
                self.keep_work(error)
            raise

    def spend(self, make: Make, bar: tqdm) -> str:
        """Returns why it stopped."""
        try:
            with bar:
                for plan in self.plans:
                    self.learning.spend(plan, make)
        except KeyboardInterrupt:
            if not self.log.entries:
                raise
            return "interrupted"
        return FINISHED

    def note(self, moves: int) -> None:
        """Remember the state between two moves."""
        self.state: State = {
            "moves": moves,
            "budgets": self.made_by["budgets"],
            "log": self.log.state(),
            "learner": self.learning.state() if self.folder else None,
        }

    def save(self) -> None:
        if self.folder and (count := self.state["log"]["entries"]):
            entries = self.log.entries
            last = entries.row(count - 1)
            spent = {key: last[key] for key in ("samples_used", "seconds")}
            write_json(self.folder / resume.PROGRESS, spent | {"provenance": self.made_by})
            entries.release(self.checkpoints.save(self.state, entries, count), count)

    def keep_work(self, error: Exception) -> None:
        error.add_note("The work so far is this error's `result`: sys.last_value.result.")
        try:
            vars(error)["result"] = self.finish("error")
        except (OSError, ValueError):  # the disk, or a file of `resume`, may be the error
            vars(error)["result"] = self.log.result("error", self.params, self.made_by)
        else:
            if self.folder:
                error.add_note(f"It is saved in {self.folder}, and a rerun goes on from it.")

    def finish(self, stop_reason: str) -> Result:
        if not self.folder:
            return self.log.result(stop_reason, self.params, self.made_by)
        self.save()
        first, _ = self.log.entries[0]
        result = self.log.result(stop_reason, self.params, self.made_by, first)
        save_run(self.folder, result, self.log.entries.outputs())
        saved: Any = SavedOutputs(self.folder, list(first))
        return replace(result, outputs=saved)
