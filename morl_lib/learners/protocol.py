"""What the training loop needs of a learner. `trials.py` gives it to a plain function."""

from collections.abc import Sequence
from typing import Any, ClassVar, Protocol, Self

import pandas as pd

from morl_lib.base.settings import Settings
from morl_lib.goal import Goal
from morl_lib.learners.job import Job, Make, Plan, Record, State
from morl_lib.models.source import Pretrained
from morl_lib.policy import Policy


class Learning(Protocol):
    """A learner at work on one job."""

    def spend(self, plan: Plan, make: Make) -> None:
        """Hand each move to `make`, and on resuming the same ones again. End on a validation."""

    def state(self) -> State:
        """What it needs to go on from here, beside the outputs. No later move may change this."""


class Learner(Settings):
    """A learner's options. It must have `plan`, `extend` and `learn`; the rest have defaults."""

    name: ClassVar[str]
    has_policy: ClassVar[bool] = False
    balances_labels: ClassVar[bool] = False
    """Whether validation rows are split off label by label."""

    def plan(self, max_samples: int, validation_rows: int, starting_prompts: int = 0) -> Plan:
        """Share out a budget, or raise if it is too small."""
        raise NotImplementedError

    def extend(self, plan: Plan, outputs: int) -> Plan:
        """Spend more `outputs` after `plan`. Validation stays as it was, so that scores compare."""
        raise NotImplementedError

    def learn(self, job: Job, state: State | None, entries: Sequence[Record]) -> Learning:
        """Start, or go on from a `state` and the `entries` that the run had recorded by then."""
        raise NotImplementedError

    def describe(self) -> dict[str, Any]:
        """Its part of `params.json`."""
        return {"learner": self.name, self.name: self.model_dump(mode="json")}

    def for_goal(self, goal: Goal) -> Self:
        """Itself, with what depends on the method settled. Raises if it cannot serve that."""
        return self

    def instructed(self, instructions: list[str]) -> Self:
        """Itself, for a task that comes with these instructions."""
        return self

    def baselines(self) -> list[str]:
        """Prompts to validate whatever it finds, beside the user's starting prompts."""
        return []

    def room(self) -> str:
        """A text as long as the prompts that it must be able to write."""
        return ""

    def pretrained(self) -> dict[str, Pretrained]:
        """Its own models, by their names in a run's provenance."""
        return {}

    def leaders(self, history: pd.DataFrame) -> pd.DataFrame:
        """The rows of a run's history that name the prompt that led by then."""
        return history.query("split == 'train'")

    def is_conditioned(self) -> bool:
        """Whether it writes a prompt for each input."""
        return False

    def new_policy(self, seed: int) -> Policy:
        """If it `has_policy`, one that can take its checkpoints."""
        raise NotImplementedError
