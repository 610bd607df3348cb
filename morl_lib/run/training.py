"""One run, from its folder to its result: the learner spends the budget, and the log saves it.

`result` opens a finished run, or else calls `start`, `train` and `finish`. A stored run goes on in
one of three ways. As a rule its learner replays the log. If it cannot, the run is *carried over*:
the learner starts again from the best prompts. If too little is left for that, the run *ends* by
validating them.
"""

import warnings
from collections.abc import Callable
from contextlib import nullcontext, suppress
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from tqdm import tqdm

from morl_lib.base.describe import after_use, functions_in, unverified
from morl_lib.base.storage import locked, write_json
from morl_lib.learners.compose import Compose
from morl_lib.learners.protocol import MOST_VALIDATION, Job, Learner
from morl_lib.learners.trials import Diverged, FunctionLearner
from morl_lib.learners.validation import Entry, Validation
from morl_lib.models.endpoint import Endpoint
from morl_lib.models.identity import Pretrained
from morl_lib.models.ledger import TRAINING_MONEY, Ledger, OutOfMoney
from morl_lib.models.pretrained import load_config
from morl_lib.run import folder as run_folder
from morl_lib.run import resume
from morl_lib.run.log import Log
from morl_lib.run.outputs import SavedOutputs
from morl_lib.run.provenance import provenance
from morl_lib.run.result import FINISHED, Result
from morl_lib.run.upgrade import FORMAT_VERSION

Callback = Callable[[pd.DataFrame], None]
LEAST_MONEY = 0.05  # the share of `max_cost` that a learner needs, to start again


class Training:
    """`data_then` gives the checksums of the job's rows as format 1 split them."""

    def __init__(self, job: Job, learner: Learner, data_then: Callable[[], dict[str, str]]) -> None:
        self.job = job
        self.learner = learner
        self.folder = job.folder
        self.data_then = data_then
        if job.task.model.learns_words() and not isinstance(learner, Compose):
            raise ValueError(
                "Only the learner `compose` learns label words. Choose it, or give the words."
            )
        learner.check_budget(job.max_samples, len(job.starting_prompts))
        self.params: dict[str, Any] = {"format_version": FORMAT_VERSION}
        self.params |= job.describe() | learner.describe()
        models = learner.models() | job.task.models()
        self.models = {name: m for name, m in models.items() if isinstance(m, Pretrained)}
        if job.max_cost is not None:
            check_prices([model for model in models.values() if isinstance(model, Endpoint)])

    @cached_property
    def made_by(self) -> dict[str, Any]:
        return provenance(self.models, self.params["data"])

    def standing(self) -> resume.Standing:
        if not self.folder:
            return resume.Standing("new")
        return resume.standing(self.folder, self.params, self.models, self.data_then)

    def result(self, seconds: float, callback: Callback | None, overwrite: bool) -> Result:
        """Open the run if it is finished, or else train it, and save it every so many `seconds`."""
        if self.folder and not overwrite and self.standing().status == "finished":
            return self.opened()
        for model in self.models.values():  # a wrong name must not leave a folder behind
            load_config(model.pinned())
        with locked(self.folder) if self.folder else nullcontext(), torch.inference_mode(False):
            standing = resume.Standing("new") if overwrite else self.standing()
            if standing.status == "finished":  # by the process that had the lock
                return self.opened()
            self.start(standing, seconds, overwrite)
            return self.train(callback)

    def opened(self) -> Result:
        assert self.folder is not None
        result = run_folder.load_run(self.folder)
        self.warn_of_unverified(result.params)
        return result

    def warn_of_unverified(self, saved: dict[str, Any]) -> None:
        if places := unverified(saved):
            warnings.warn(
                f"Using the run in {self.folder}. It knows {', '.join(places)} by name alone, so "
                "pass overwrite=True if you have changed what they return.",
                stacklevel=1,
            )

    def start(self, standing: resume.Standing, seconds: float, overwrite: bool) -> None:
        """Load the models, and then the last checkpoint if there is one."""
        job = self.job
        folder = self.folder
        if folder and standing.status == "partial":
            resume.check_precision(folder, self.made_by)  # it depends on the machine that trains
            for path in run_folder.damaged(folder, needed=[]):
                warnings.warn(f"{path} is damaged. It is rebuilt from `resume`.", stacklevel=1)
        prompts = [self.learner.longest_prompt(), *job.starting_prompts]
        job.task.prepare(job.train, job.validation, prompts=prompts)
        if folder:
            run_folder.claim(folder)
            if standing.saved is None:
                run_folder.clear(folder, word_scores_too=overwrite)
        self.log = Log(job, Ledger(folder and folder / run_folder.REPLIES), seconds)
        self.is_mended = bool(standing.mended)
        if folder:
            if standing.saved:
                self.go_on_from(folder, standing.saved, standing)
            write_json(folder / "params.json", self.params)
            self.log.before_save = self.save_progress

    def go_on_from(self, folder: Path, saved: dict[str, Any], standing: resume.Standing) -> None:
        if not self.log.restore() and standing.status == "partial":  # only its result is left
            run_folder.clear(folder, word_scores_too=False)
            return
        self.warn_of_unverified(saved)
        if not standing.mended and not unverified(saved):
            after_use(self.params, saved)
        for place, change in standing.mended:
            if self.log.rows:
                warnings.warn(f"{change}. The run goes on, with its earlier scores.", stacklevel=1)
            if place.endswith(("model", "rewriter")):
                self.log.ledger.forget_functions()
        if self.has_stale_validation([place for place, _ in standing.mended]):
            left = 1 - self.log.samples_used() / self.job.max_samples
            self.log.carry_over(is_ending=left <= MOST_VALIDATION or not self.can_start_again())
        elif not standing.replays:
            self.carry_over()

    def has_stale_validation(self, mended: list[str]) -> bool:
        """Whether a mended reward gives other scores to the outputs that choose the result."""
        task = self.job.task
        names = [name for name in task.rewards if f"rewards.{name}" in mended]
        names = [name for name in names if "probabilities" not in task.extras(name)]  # not saved
        with self.log.ledger.active():
            for batch in self.log.batches("validation") if names else []:
                outputs = batch[["row", "prompt", "output"]].merge(self.job.validation, on="row")
                if not all(np.allclose(task.reward(name, outputs), batch[name]) for name in names):
                    return True
        return False

    def carry_over(self) -> None:
        """Start the learner again on what is left, or only validate if that is too little."""
        if self.can_start_again():
            self.log.carry_over()
            return
        if self.is_out_of_money():
            warnings.warn("`max_cost` leaves too little to learn and validate again.", stacklevel=1)
        self.end()

    def can_start_again(self) -> bool:
        starts = len(self.job.starting_prompts) + self.log.MOST_INHERITED
        try:
            self.learner.check_budget(self.job.max_samples - self.log.samples_used(), starts)
        except ValueError:
            return False
        return not self.is_out_of_money()

    def is_out_of_money(self) -> bool:
        cap = self.job.max_cost
        return cap is not None and self.log.ledger.spent() > (TRAINING_MONEY - LEAST_MONEY) * cap

    def end(self) -> None:
        """Leave nothing to do but to validate, if the run's best prompts still need that."""
        log = self.log
        has_ended = log.rows and log.rows[-1]["split"] == "validation" and not log.leader
        if has_ended or any(step for step, _ in log.choice.candidates):
            log.is_ending = True
            log.inherited_prompts = []
            log.mark()
        else:
            log.carry_over(is_ending=True)

    def train(self, callback: Callback | None) -> Result:
        log = self.log
        total = self.job.max_samples
        bar = tqdm(desc=self.learner.name, total=total, initial=log.samples_used(), unit="output")

        def show() -> None:
            bar.update(log.samples_used() - bar.n)
            if callback:
                callback(log.history())

        log.after_batch = show
        try:
            try:
                with bar, log.ledger.active():
                    stop_reason = self.spend()
                    bar.total = bar.n  # a learner may leave a few outputs
                return self.finish(stop_reason)
            except KeyboardInterrupt:
                if not log.rows:
                    raise
                return self.finish("interrupted")
        except Exception as error:
            self.keep_work(error)
            raise

    def spend(self) -> str:
        """Returns why it stopped."""
        log = self.log
        stop_reason = "max_cost" if log.is_ending and self.is_out_of_money() else "max_samples"
        try:
            self.learn()
        except Diverged:
            if isinstance(self.learner, FunctionLearner) and not self.is_mended:
                raise
            self.carry_over()  # as on a processor that rounds differently
            return self.spend()
        except OutOfMoney:
            stop_reason = "max_cost"
            self.end()
        if log.is_ending and log.inherited_prompts:
            self.validate_inherited()
        if not log.rows:
            raise ValueError(
                f"max_cost={self.job.max_cost} does not pay for a learner's first step."
            )
        return stop_reason

    def validate_inherited(self) -> None:
        """Spend what is left on the prompts that the run has carried over."""
        prompts = dict.fromkeys([*self.log.inherited_prompts, *self.job.starting_prompts])
        outputs = self.log.budgets[-1]
        entries = [Entry(prompt, 0) for prompt in prompts][:outputs]
        if entries:
            with suppress(OutOfMoney):
                Validation(self.job, self.log, race=False).run(entries, outputs)

    def learn(self) -> None:
        log = self.log
        if log.is_ending:
            return
        starts = [*log.inherited_prompts, *self.job.starting_prompts]
        limit = self.job.max_cost and TRAINING_MONEY * self.job.max_cost
        with log.ledger.limited(limit):
            self.learner.learn(replace(self.job, starting_prompts=starts), log)

    def save_progress(self) -> None:
        """With the settings again, if a function has been seen to change a value of its own."""
        assert self.folder is not None
        if functions_in(self.params):
            before = repr(self.params)
            after_use(self.params, self.job.describe_functions() | self.learner.describe())
            if repr(self.params) != before:
                write_json(self.folder / "params.json", self.params)
        spent = {name: self.log.rows[-1][name] for name in ("samples_used", "seconds")}
        write_json(self.folder / run_folder.PROGRESS, spent | {"provenance": self.made_by})

    def keep_work(self, error: Exception) -> None:
        if not self.log.rows:
            return
        error.add_note("The work so far is this error's `result`: sys.last_value.result.")
        try:
            vars(error)["result"] = self.finish("error")
        except (OSError, ValueError):  # the disk, or a file of `resume`, may be the error
            vars(error)["result"] = self.finish("error", save=False)
        else:
            if self.folder:
                error.add_note(f"It is saved in {self.folder}, and a rerun goes on from it.")

    def finish(self, stop_reason: str, save: bool = True) -> Result:
        log = self.log
        summary, checkpoint = log.summary(finished=stop_reason in FINISHED)
        summary |= {
            "format_version": FORMAT_VERSION,
            "stop_reason": stop_reason,
            "max_cost": self.job.max_cost,
            "provenance": self.made_by | {"budgets": log.totals},
        }
        has_nearest = any(entry["parts"]["nearest"] for entry in summary["validated"])
        pool = self.job.pool.rows if has_nearest else []
        history = log.history()
        if not (save and self.folder):
            return Result(summary, self.params, history, log.readable_outputs(), checkpoint, pool)
        log.save()
        run_folder.save_run(self.folder, summary, history, log.outputs(), checkpoint, pool)
        outputs = SavedOutputs(self.folder, list(next(log.outputs())))
        return Result(summary, self.params, history, outputs, checkpoint, pool)


def check_prices(endpoints: list[Endpoint]) -> None:
    if not endpoints:
        raise ValueError("`max_cost` counts what an Endpoint costs, and this run has none.")
    for model in endpoints:
        if model.price is None:
            raise ValueError(
                f"`max_cost` needs the price of {model.name}, as in Endpoint(…, price=(1, 4)): "
                "dollars for a million input tokens, and for a million output tokens."
            )
