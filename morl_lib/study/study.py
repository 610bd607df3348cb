"""A study is a profile and an output folder. It knows each run's data, settings and place."""

import re
import sys
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, Self

import pandas as pd

from morl_lib.api import optimize
from morl_lib.base.settings import check_choice, check_integer
from morl_lib.base.storage import read_json
from morl_lib.goal import METHOD_NAMES
from morl_lib.learning.job import Job
from morl_lib.profiles.profile import Entry, Profile, load_profile, profile_path
from morl_lib.profiles.project import find_project
from morl_lib.profiles.tasks import TaskSettings
from morl_lib.run.folder import read_table
from morl_lib.run.result import Result
from morl_lib.run.resume import Status
from morl_lib.run.training import LEARNERS, Callback, Training
from morl_lib.task import objectives


class Run(NamedTuple):
    task: str
    entry: Entry
    seed: int

    @property
    def label(self) -> str:
        return self.entry.label

    def __hash__(self) -> int:
        return hash(str(self))

    def __str__(self) -> str:
        """The run's folder, relative to the study's."""
        return f"{self.task}/{self.entry.folder}/seed{self.seed}"


class Baseline(NamedTuple):
    """A fixed `prompt`, the untrained policy of a `seed`, or with neither the input itself."""

    task: str
    label: str
    prompt: str | None = None
    seed: int | None = None
    transfer: bool = False
    """Whether it is scored on the task's `transfer_model`."""

    def __str__(self) -> str:
        name = "-".join(re.findall(r"[\w.-]+", self.label))
        kind = "transfer" if self.transfer else "baselines"
        return f"{self.task}/{kind}/{name}" + ("" if self.seed is None else f"/seed{self.seed}")


@dataclass
class Study:
    profile: Profile
    folder: Path
    _splits: dict[str, dict[str, pd.DataFrame]] = field(default_factory=dict, repr=False)

    @classmethod
    def open(
        cls, profile: str | Path, out: str | Path | None = None, overrides: Sequence[str] = ()
    ) -> Self:
        """The study of a profile, in `out` or else in the project's `outputs/<profile>`."""
        loaded = load_profile(profile, overrides)
        if (beside := str(profile_path(profile).parent)) not in sys.path:
            sys.path.append(beside)
        for task in loaded.tasks.values():
            task.import_functions()
        folder = Path(str(out)) if out else find_project(profile) / "outputs" / loaded.name
        return cls(loaded, folder.resolve())

    @classmethod
    def evaluated(cls, folder: str | Path) -> Self:
        """The study in `folder`, with the profile that it was last evaluated under."""
        path = Path(folder) / "profile.json"
        if not path.is_file():
            raise FileNotFoundError(
                f"{folder} holds no evaluated study. Run notebooks/01_train.ipynb and then "
                "notebooks/02_evaluate.ipynb, or `morl study`."
            )
        study = cls(Profile.model_validate(read_json(path)), Path(folder))
        if not study.evaluated_tasks():
            raise FileNotFoundError(f"{folder} has lost its scores. Run `morl study` again.")
        return study

    def grid(self) -> list[Run]:
        """Seed by seed, so that a study cut short still covers every method."""
        seeds, tasks, entries = self.profile.seeds, self.profile.tasks, self.profile.runs
        return [Run(task, entry, seed) for seed in seeds for task in tasks for entry in entries]

    def run(self, task: str, method: str, seed: int, learner: str = "sql") -> Run:
        """One run, inside the grid or not. `method` may also name one of the profile's variants."""
        check_choice("learner", learner, LEARNERS)
        check_choice("task", task, self.profile.tasks)
        listed = {entry.label: entry for entry in self.profile.runs if entry.learner == learner}
        check_choice("method", method, dict.fromkeys([*METHOD_NAMES, *listed]))
        plain = Entry(method=method, learner=learner) if method in METHOD_NAMES else listed[method]
        return Run(task, listed.get(plain.label, plain), check_integer("seed", seed, 0))

    def path(self, run: Run) -> Path:
        return self.folder / str(run)

    def baselines(self, task: str) -> list[Baseline]:
        settings, instruction = self.profile.tasks[task], self.profile.tasks[task].instruction
        seeds = self.profile.seeds * self.profile.has_policies
        published = settings.published_prompts.items()
        return [
            Baseline(task, "no prompt", ""),
            *[Baseline(task, "plain instruction", instruction)] * (instruction is not None),
            *(Baseline(task, "untrained policy", seed=seed) for seed in seeds),
            *(Baseline(task, f"published: {name}", prompt) for name, prompt in published),
            *[Baseline(task, "copy the input")] * settings.copy_baseline,
        ]

    def transfers(self, task: str) -> list[Baseline]:
        """Each learner's best prompt and the fixed ones, if the task has a `transfer_model`."""
        if self.profile.tasks[task].transfer_model is None:
            return []
        ranked = sorted(self.evaluated_runs(task), key=self.validation_product)
        best = {run.entry.learner: self.summary(run)["best_prompt"] for run in ranked}
        rows = [Baseline(task, f"best of {name}", best[name]) for name in LEARNERS if name in best]
        rows += [baseline for baseline in self.baselines(task) if baseline.prompt is not None]
        return [row._replace(transfer=True) for row in rows]

    def summary(self, run: Run) -> dict[str, Any]:
        return dict(read_json(self.path(run) / "result.json"))

    def validation_product(self, run: Run) -> float:
        checks = read_table(self.path(run) / "history.parquet").query("split == 'validation'")
        chosen = checks["prompt"] == self.summary(run)["best_prompt"]
        return float(checks.loc[chosen, "product"].max())

    def settings(self, row: Run | Baseline) -> TaskSettings:
        settings = self.profile.tasks[row.task]
        return settings.transferred() if isinstance(row, Baseline) and row.transfer else settings

    def evaluation_path(self, row: Run | Baseline) -> Path:
        return self.path(row) / "evaluation" if isinstance(row, Run) else self.folder / str(row)

    def is_evaluated(self, row: Run | Baseline) -> bool:
        return (self.evaluation_path(row) / "evaluation.json").is_file()

    def evaluation_summary(self, row: Run | Baseline) -> dict[str, Any]:
        return dict(read_json(self.evaluation_path(row) / "evaluation.json"))

    def evaluated_runs(self, task: str) -> list[Run]:
        return [run for run in self.grid() if run.task == task and self.is_evaluated(run)]

    def evaluated_tasks(self) -> list[str]:
        return [task for task in self.profile.tasks if self.evaluated_runs(task)]

    def missing(self, task: str) -> str:
        """A sentence on the runs that a task's tables lack, and on tasks that have no tables."""
        others = set(self.evaluated_tasks()) - {task}
        runs = [str(r) for r in self.grid() if r.task not in others and not self.is_evaluated(r)]
        return f" Missing runs: {', '.join(runs)}." * bool(runs)

    def groups(self, task: str) -> dict[str, list[Run | Baseline]]:
        """The evaluated seeds of each row of Table 1."""
        groups: dict[str, list[Run | Baseline]] = {}
        rows: list[Run | Baseline] = [*self.evaluated_runs(task), *self.baselines(task)]
        for row in filter(self.is_evaluated, rows):
            groups.setdefault(row.label, []).append(row)
        return groups

    def rival(self, task: str) -> Baseline:
        """The baseline to beat: the best published prompt, or else the instruction, or none."""
        fixed = [baseline for baseline in self.baselines(task) if baseline.prompt is not None]
        last = fixed[-max(len(self.profile.tasks[task].published_prompts), 1) :]
        return max(last, key=lambda baseline: self.scores(baseline, "test")["product"].mean())

    def audit(self, row: Run | Baseline) -> pd.DataFrame:
        """The audit of each test output, row for row with its scores."""
        return self.saved(row, "audit").set_index("row")

    def scores(self, row: Run | Baseline, split: str, by: str = "row") -> pd.DataFrame:
        """The saved rewards of each output, with their product and average, indexed by `by`."""
        scores = self.saved(row, "scores").set_index(by)
        return objectives(scores[scores["split"] == split], list(self.settings(row).rewards))

    def saved(self, row: Run | Baseline, name: str) -> pd.DataFrame:
        return read_table(self.evaluation_path(row) / f"{name}.parquet")

    def splits(self, task: str) -> dict[str, pd.DataFrame]:
        """The task's train, validation and test inputs."""
        if task not in self._splits:
            self._splits[task] = self.profile.tasks[task].splits()
        return self._splits[task]

    def job(self, run: Run) -> Job:
        task = self.profile.tasks[run.task].training_task(run.entry.training_rewards)
        train, validation = (self.splits(run.task)[name] for name in ("train", "validation"))
        goal, budget = run.entry.goal(list(task.rewards)), self.profile.budget(run.entry)
        return Job(task, train, validation, goal, [], budget, run.seed)

    def status(self, run: Run) -> Status:
        """Raises `FileExistsError` if the run's folder holds one with other settings."""
        return Training(self.job(run), self.profile.learner(run.entry), self.path(run)).status()

    def train(self, run: Run, callback: Callback | None = None, overwrite: bool = False) -> Result:
        """Train a run from where it stopped, or return it if it is finished."""
        job = self.job(run)
        return optimize(
            job.train,
            validation=job.validation,
            model=job.task.model,
            rewards=job.task.rewards,
            template=job.task.template,
            stop=job.task.stop,
            method=job.goal.method,
            floors=job.goal.floors,
            learner=self.profile.learner(run.entry),
            choose_by=job.goal.choose_by,
            max_samples=job.max_samples,
            seed=job.seed,
            out=self.path(run),
            overwrite=overwrite,
            checkpoint_seconds=self.profile.checkpoint_seconds,
            callback=callback,
        )
