"""The one training loop: make a learner's moves, record them, and save enough to go on."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import pandas as pd
from tqdm.auto import tqdm

from morl_lib.base.storage import write_json
from morl_lib.learning.job import Batch, Job, Move, Plan, State
from morl_lib.run import resume
from morl_lib.run.checkpoints import Checkpoints
from morl_lib.run.folder import FORMAT_VERSION, load_run, save_run
from morl_lib.run.log import Log
from morl_lib.run.provenance import provenance
from morl_lib.run.result import FINISHED, Result
from morl_lib.search import Search
from morl_lib.sql import SQL

Callback = Callable[[pd.DataFrame], None]
Learner = SQL | Search
LEARNERS: dict[str, type[Learner]] = {SQL.name: SQL, Search.name: Search}


class Training:
    """A run is a fixed list of moves. It resumes by restoring its state and skipping those made."""

    def __init__(self, job: Job, learner: Learner, folder: Path | None) -> None:
        self.job, self.learner, self.folder = job, learner, folder
        learner.plan(job.max_samples, len(job.validation), len(job.starting_prompts))  # or raise
        job.task.check_references(job.train, job.validation)
        options = {"learner": learner.name, learner.name: learner.model_dump(mode="json")}
        self.params: dict[str, Any] = {"format_version": FORMAT_VERSION}
        self.params |= job.describe() | options
        policy = learner.policy if isinstance(learner, SQL) else None
        self.made_by = provenance(job.task, policy, self.params["data"])

    def status(self) -> resume.Status:
        if self.folder is None:
            return "new"
        return resume.status(self.folder, self.params, self.made_by)

    def run(self, seconds: float, callback: Callback | None, overwrite: bool) -> Result:
        """Train to the end of the budget, and save every so many `seconds`."""
        status = "new" if overwrite else self.status()
        if self.folder and status == "finished":  # by the process that had the lock
            return load_run(self.folder)
        if self.folder and status == "partial":  # precision depends on the machine that trains
            resume.check_models(self.folder, self.made_by, "precision")
        self.start(afresh=status == "new")
        log, saved_at = self.log, self.log.seconds()
        bar = tqdm(
            desc=self.learner.name, total=self.total, initial=log.samples_used(), unit="output"
        )
        try:
            with bar:
                for made, move in islice(enumerate(self.moves(), 1), self.state["moves"], None):
                    if move.slow or log.seconds() - saved_at >= seconds:
                        self.save()
                        saved_at = log.seconds()
                    if batch := move.make():
                        log.add(batch)
                    self.note(made)
                    if batch:
                        bar.update(len(batch.scored))
                        if callback:
                            callback(log.history())
            return self.finish(FINISHED)
        except KeyboardInterrupt:
            if not log.entries:
                raise
            return self.finish("interrupted")
        except Exception as error:
            if log.entries:
                self.keep_work(error)
            raise

    def start(self, afresh: bool) -> None:
        """Load the models, and then the last checkpoint if there is one."""
        job, folder = self.job, self.folder
        self.log = Log(job)
        # Leave room for a prompt. A policy's token may be several of the model's.
        room = " a" * 2 * self.learner.prompt_length
        job.task.prepare(job.train, job.validation, prompts=[room, *job.starting_prompts])
        saved = None
        if folder:
            self.checkpoints = Checkpoints(folder)
            saved = None if afresh else self.checkpoints.load()
            resume.claim(folder, self.params, afresh=saved is None)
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

    def moves(self) -> Iterator[Move]:
        def validate(prompt: str, plan: Plan) -> Batch:
            return Batch("validation", 0, self.job.validate(prompt, plan))

        for prompt in self.job.starting_prompts:
            yield Move(partial(validate, prompt, self.plans[0]))
        for plan in self.plans:
            yield from self.learning.moves(plan)

    def note(self, moves: int) -> None:
        """Remember the state between two moves. It shares the learner's weights."""
        self.state: State = {
            "moves": moves,
            "budgets": self.made_by["budgets"],
            "log": self.log.state(),
            "learner": self.learning.state(),
        }

    def save(self) -> None:
        state, count = self.state, self.state["log"]["entries"]
        if self.folder and count and self.learning.is_intact(state["learner"]):
            _, last = self.log.entries[count - 1]
            spent = {key: last[key] for key in ("samples_used", "seconds")}
            write_json(self.folder / resume.PROGRESS, spent | {"provenance": self.made_by})
            self.checkpoints.save(state, self.log.entries[:count])

    def keep_work(self, error: Exception) -> None:
        vars(error)["result"] = result = self.log.result("error", self.params, self.made_by)
        error.add_note("The work so far is this error's `result`: sys.last_value.result.")
        if self.folder:
            with suppress(OSError):  # the disk may be the error
                self.save()
                save_run(self.folder, result)
                error.add_note(f"It is saved in {self.folder}, and a rerun goes on from it.")

    def finish(self, stop_reason: str) -> Result:
        self.save()
        result = self.log.result(stop_reason, self.params, self.made_by)
        if self.folder:
            save_run(self.folder, result)
        return result
