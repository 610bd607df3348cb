"""What a learner is given, and what it hands back."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd
from torch import Tensor

from morl_lib.data.rows import checksum
from morl_lib.goal import Goal
from morl_lib.task import Task

State = dict[str, Any]  # tensors, and what JSON can hold
Record = tuple[pd.DataFrame, dict[Any, Any]]  # a batch's outputs, and its row of the history


class Plan(NamedTuple):
    """How a budget of outputs is spent."""

    steps: int
    step_outputs: int
    validations: int  # not counting those of starting prompts
    validation_rows: int
    validation_samples: int
    after: int = 0  # the steps of earlier plans, if the budget was raised
    reserved: int = 0  # for validations whose number is not known in advance

    @property
    def last(self) -> int:
        return self.after + self.steps

    @property
    def validation_outputs(self) -> int:
        return self.validation_rows * self.validation_samples

    def validations_within(self, outputs: int) -> int:
        """How many fit, and at least one."""
        return max(outputs // self.validation_outputs, 1)

    def outputs(self, starting_prompts: int) -> int:
        validations = self.validations + starting_prompts
        validating = self.reserved + validations * self.validation_outputs
        return self.steps * self.step_outputs + validating


class Batch(NamedTuple):
    """Scored outputs. A validation batch is one candidate for the run's result.

    A training batch's `leader` is the result if the run stops here; None leaves it to validation.
    """

    split: str
    step: int
    scored: pd.DataFrame
    loss: float = float("nan")
    checkpoint: dict[str, Tensor] | None = None
    leader: str | None = None
    prompt: str | None = None  # for the history; by default the most frequent
    unscored: int = 0  # other passes of the model since the last batch, which count as outputs


class Move(NamedTuple):
    """A piece of a learner's work. A run can be saved between any two, and is before a slow one."""

    make: Callable[[], Batch | None]
    slow: bool = False


Make = Callable[[Move], None]  # makes and records a move, or skips one that the run has saved


@dataclass(frozen=True)
class Job:
    """With the learner, everything that decides a run's result."""

    task: Task
    train: pd.DataFrame
    validation: pd.DataFrame
    goal: Goal
    starting_prompts: list[str]
    max_samples: int
    seed: int
    folder: Path | None = None
    """Where the run is saved, which decides nothing."""

    def describe(self) -> dict[str, Any]:
        return {
            **self.task.describe(),
            "data": {"train": checksum(self.train), "validation": checksum(self.validation)},
            **self.goal.describe(),
            "starting_prompts": self.starting_prompts,
            "max_samples": self.max_samples,
            "seed": self.seed,
        }

    def validate(self, prompts: str | list[str], plan: Plan) -> pd.DataFrame:
        """Score one prompt, or one for each input, on the same inputs and noise every time."""
        pairs = self.validation.head(plan.validation_rows).assign(prompt=prompts)
        return self.task.sample(pairs, plan.validation_samples, f"validation/{self.seed}")

    def validate_starts(self, plan: Plan, make: Make) -> None:
        """Starting prompts are validated once, under the first plan, and recorded as step 0."""

        def validate(prompt: str) -> Batch:
            return Batch("validation", 0, self.validate(prompt, plan))

        for prompt in [] if plan.after else self.starting_prompts:
            make(Move(partial(validate, prompt)))
