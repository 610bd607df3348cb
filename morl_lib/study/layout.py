"""A study's rows, which are its runs and its baselines, and the folder of each."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from morl_lib.base.settings import check_choice, check_integer
from morl_lib.goal import METHOD_NAMES
from morl_lib.profiles.entry import Entry
from morl_lib.profiles.imports import is_path
from morl_lib.profiles.profile import Profile
from morl_lib.profiles.tasks import TaskSettings
from morl_lib.run.learners import LEARNERS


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
    """A fixed `prompt`, the untrained policy of a `seed`, or with neither a copy of the input."""

    task: str
    label: str
    prompt: str | None = None
    seed: int | None = None
    transfer: bool = False
    """Whether it is scored on the task's `transfer_model`."""
    prefix: str = ""
    """What stands before a copy."""

    @property
    def is_copy(self) -> bool:
        return self.prompt is None and self.seed is None

    def __str__(self) -> str:
        name = "-".join(re.findall(r"[\w.-]+", self.label))
        kind = "transfer" if self.transfer else "baselines"
        return f"{self.task}/{kind}/{name}" + ("" if self.seed is None else f"/seed{self.seed}")


@dataclass
class Layout:
    profile: Profile
    folder: Path

    def grid(self) -> list[Run]:
        """Seed by seed, so that a study cut short still covers every method."""
        seeds, tasks, entries = self.profile.seeds, self.profile.tasks, self.profile.entries
        return [Run(task, e, seed) for seed in seeds for task in tasks for e in entries(task)]

    def run(self, task: str, method: str, seed: int, learner: str = "sql") -> Run:
        """One run, inside the grid or not. `method` may also name one of the profile's variants."""
        check_choice("task", task, self.profile.tasks)
        if not is_path(learner):
            check_choice("learner", learner, LEARNERS)
        listed = {e.label: e for e in self.profile.entries(task) if e.learner == learner}
        if not is_path(method):
            check_choice("method", method, dict.fromkeys([*METHOD_NAMES, *listed]))
        if not (entry := listed.get(method)):
            plain = Entry(method=method, learner=learner)
            entry = listed.get(plain.label, plain)
        return Run(task, entry, check_integer("seed", seed, 0))

    def path(self, run: Run) -> Path:
        return self.folder / str(run)

    def baselines(self, task: str) -> list[Baseline]:
        settings = self.profile.tasks[task]
        rows = [Baseline(task, "no prompt", "")]
        for number, instruction in enumerate(settings.instructions(), 1):
            label = "plain instruction" if number == 1 else f"instruction {number}"
            rows.append(Baseline(task, label, instruction))
        if any(entry.has_policy for entry in self.profile.entries(task)):
            rows += [Baseline(task, "untrained policy", seed=seed) for seed in self.profile.seeds]
        for kind, prompts in {
            "published": settings.published_prompts,
            "prompt": settings.other_prompts,
        }.items():
            rows += [Baseline(task, f"{kind}: {name}", text) for name, text in prompts.items()]
        if settings.copy_baseline:
            rows.append(Baseline(task, "copy the input"))
        for name, prefix in settings.copy_prefixes.items():
            rows.append(Baseline(task, f"copy after: {name}", prefix=prefix))
        return rows

    def settings(self, row: Run | Baseline) -> TaskSettings:
        settings = self.profile.tasks[row.task]
        return settings.transferred() if isinstance(row, Baseline) and row.transfer else settings

    def evaluation_path(self, row: Run | Baseline) -> Path:
        return self.path(row) / "evaluation" if isinstance(row, Run) else self.folder / str(row)
