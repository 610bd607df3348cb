"""A study is a profile and an output folder. It gives each run its data, and trains it."""

import sys
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

import pandas as pd

from morl_lib.api import train
from morl_lib.base.settings import check_flag
from morl_lib.base.storage import as_path, read_json
from morl_lib.learners.job import Job
from morl_lib.learners.protocol import Learner
from morl_lib.policy import Policy
from morl_lib.profiles.imports import imported
from morl_lib.profiles.loading import profile_path
from morl_lib.profiles.profile import Profile, load_profile
from morl_lib.profiles.project import find_project
from morl_lib.run.result import Result
from morl_lib.run.resume import Status
from morl_lib.run.training import Callback, Training
from morl_lib.study.layout import Baseline, Run
from morl_lib.study.saved import Saved

__all__ = ["Baseline", "Run", "Study"]


@dataclass
class Study(Saved):
    _splits: dict[str, dict[str, pd.DataFrame]] = field(default_factory=dict, repr=False)

    @classmethod
    def open(
        cls, profile: str | Path, out: str | Path | None = None, overrides: Sequence[str] = ()
    ) -> Self:
        """The study of a profile, in `out` or else in the project's `outputs/<profile>`."""
        loaded = load_profile(profile, overrides)
        if (beside := str(profile_path(profile).parent)) not in sys.path:
            sys.path.append(beside)
        loaded.import_functions()
        folder = as_path(str(out)) if out else find_project(profile) / "outputs" / loaded.name
        return cls(loaded, folder.resolve())

    @classmethod
    def evaluated(cls, folder: str | Path) -> Self:
        """The study in `folder`, with the profile that it was last evaluated under."""
        path = as_path(folder) / "profile.json"
        if not path.is_file():
            raise FileNotFoundError(
                f"{folder} holds no evaluated study. Run notebooks/01_train.ipynb and then "
                "notebooks/02_evaluate.ipynb, or `morl study`."
            )
        study = cls(Profile.model_validate(read_json(path)), path.parent)
        if not study.evaluated_tasks():
            raise FileNotFoundError(f"{folder} has lost its scores. Run `morl study` again.")
        return study

    def splits(self, task: str) -> dict[str, pd.DataFrame]:
        """The task's train, validation and test inputs."""
        if task not in self._splits:
            # All rows share one split, which adding a row must not change.
            first = self.profile.entries(task)[:1]
            balanced = any(self.profile.learner(entry).balances_labels for entry in first)
            self._splits[task] = self.profile.tasks[task].splits(balanced)
        return self._splits[task]

    def learner(self, run: Run) -> Learner:
        settings = self.profile.tasks[run.task]
        learner = self.profile.learner(run.entry).instructed(settings.instructions())
        return learner.for_goal(run.entry.goal(list(settings.rewards)))

    def job(self, run: Run) -> Job:
        settings, entry = self.profile.tasks[run.task], run.entry
        task = settings.training_task(entry.training_rewards)
        train, validation = (self.splits(run.task)[name] for name in ("train", "validation"))
        starts = [
            *settings.starting_prompts,
            *entry.starting_prompts,
            *self.learner(run).baselines(),
        ]
        # A run numbers its inputs from 0, whatever their rows in a file.
        train, validation = (rows.assign(row=range(len(rows))) for rows in (train, validation))
        goal, budget = entry.goal(list(task.rewards)), self.profile.budget(entry)
        return Job(
            task,
            train,
            validation,
            goal,
            list(dict.fromkeys(starts)),
            budget,
            run.seed,
            self.path(run),
        )

    def status(self, run: Run) -> Status:
        """Raises `FileExistsError` if the run's folder holds one with other settings."""
        return Training(self.job(run), self.learner(run)).status()

    def train(self, run: Run, callback: Callback | None = None, overwrite: bool = False) -> Result:
        """Train a run from where it stopped, or return it if it is finished."""
        callbacks = [callback, imported(self.profile.callback) if self.profile.callback else None]

        def call_each(history: pd.DataFrame) -> None:
            for each in filter(None, callbacks):
                each(history)

        seconds, overwrite = self.profile.checkpoint_seconds, check_flag("overwrite", overwrite)
        listener = call_each if any(callbacks) else None
        return train(self.job(run), self.learner(run), seconds, listener, overwrite)

    def untrained_policy(self, task: str, seed: int) -> Policy:
        """Where the task's policies start. If it has none, no reward is asked for a shortlist."""
        sql, training = self.profile.sql, self.profile.tasks[task].training_task()
        entries = [entry for entry in self.profile.entries(task) if entry.has_policy]
        if not entries:
            return sql.new_policy(seed)
        folder = self.folder / str(Baseline(task, "untrained policy"))
        rows, budget = self.splits(task)["train"], max(map(self.profile.budget, entries))
        return sql.untrained_policy(training, rows, seed, budget, folder)
