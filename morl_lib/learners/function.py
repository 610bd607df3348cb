"""A learner as a plain function: it spends a budget through `Trials`, and returns its finalists.

To resume, the function is called again, and is answered from the saved outputs while they last.
"""

import warnings
from collections.abc import Callable, Sequence
from functools import partial
from typing import Annotated, Any, ClassVar, Self

from pydantic import BeforeValidator, Field

from morl_lib.base.describe import describe, name_of
from morl_lib.base.settings import check_texts
from morl_lib.goal import Goal
from morl_lib.learners.job import Batch, Job, Make, Move, Plan, Record, State
from morl_lib.learners.journal import Journal
from morl_lib.learners.protocol import Learner
from morl_lib.learners.trials import Trials
from morl_lib.task import CHUNK

VALIDATION_SHARE = 8  # one output in this many is set aside
VALIDATION_SAMPLES = 16  # the most for one input

Instructions = Annotated[list[str], BeforeValidator(partial(check_texts, "`instruction`"))]


class TrialsLearner(Learner):
    """The budget of any learner that is written on `Trials`."""

    balances_labels: ClassVar[bool] = True

    instruction: Instructions = Field(default_factory=list)

    def label(self) -> str:
        return self.name

    def for_goal(self, goal: Goal) -> Self:
        goal.check_one_number(self.label())
        if taken := {"value", "shortfall", "position"}.intersection(goal.names):
            raise ValueError(
                f"The tables of `trials` have a column {taken.pop()!r}. Rename that reward."
            )
        return self

    def instructed(self, instructions: list[str]) -> Self:
        return self.model_copy(update={"instruction": self.instruction or instructions})

    def baselines(self) -> list[str]:
        return self.instruction

    def plan(self, max_samples: int, validation_rows: int, starting_prompts: int = 0) -> Plan:
        # Validation needs an output for each starting prompt, and for at least one finalist.
        if max_samples < (least := VALIDATION_SHARE * (starting_prompts + 1)):
            raise ValueError(
                f"max_samples={max_samples} is too small for {self.label()!r} and its validation. "
                f"Give at least {least}."
            )
        reserved = max_samples // VALIDATION_SHARE
        return Plan(1, max_samples - reserved, 0, 0, 0, reserved=reserved)

    def extend(self, plan: Plan, outputs: int) -> Plan:
        """A validation keeps its size, so no less is set aside than before."""
        reserved = max(outputs // VALIDATION_SHARE, plan.reserved)
        return Plan(int(outputs > reserved), outputs - reserved, 0, 0, 0, plan.last, reserved)


class FunctionLearner(TrialsLearner):
    name: ClassVar[str] = "function"

    function: Callable[[Trials], Any]

    def label(self) -> str:
        return name_of(self.function)

    def describe(self) -> dict[str, Any]:
        return {"learner": describe(self.function)}

    def learn(self, job: Job, state: State | None, entries: Sequence[Record]) -> "Calls":
        return Calls(self.label(), self.function, job, state, entries)


class Calls:
    """Calls the function once for each budget, and validates what it returns."""

    def __init__(
        self,
        name: str,
        function: Callable[[Trials], Any],
        job: Job,
        state: State | None,
        entries: Sequence[Record],
    ) -> None:
        self.name, self.function, self.job = name, function, job
        self.journal = Journal(name, job, state["answers"] if state else [], entries)
        self.finalists: list[list[str]] = []  # of each budget
        self.validation: Plan | None = None

    def state(self) -> State:
        return {"answers": self.journal.answers}

    def spend(self, plan: Plan, make: Make) -> None:
        starts = self.finalists[-1] if self.finalists else self.job.starting_prompts
        self.journal.make, seed = make, [self.job.seed, 1 + len(self.finalists)]
        try:
            returned = self.function(Trials(self.journal, plan.step_outputs, starts, seed))
        except Exception as error:
            error.add_note(f"This came while the learner {self.name!r} was running.")
            raise
        finalists = list(
            dict.fromkeys(check_texts(f"What the learner {self.name!r} returns", returned))
        )
        if not finalists:
            raise ValueError(
                f"The learner {self.name!r} returned no prompts. It must return its best."
            )
        if self.journal.remember(lambda: {"finalists": finalists}) != {"finalists": finalists}:
            raise self.journal.diverged("returned other finalists")
        self.validate(finalists, plan, make)

    def validate(self, finalists: list[str], plan: Plan, make: Make) -> None:
        """The first budget's finalists settle the size of every validation."""
        job, room = self.job, plan.reserved
        known = {*job.starting_prompts, *(p for earlier in self.finalists for p in earlier)}
        new = [prompt for prompt in finalists if prompt not in known]
        self.finalists.append(finalists)
        if self.validation is None:
            self.validation = self.validation_size(plan, len(job.starting_prompts) + len(new))
            job.validate_starts(self.validation, make)
            room -= len(job.starting_prompts) * self.validation.validation_outputs
        size, step = self.validation, max(len(self.journal.batches), 1)
        if (count := room // size.validation_outputs) < len(new):
            message = f"The learner {self.name!r} returned {len(new)} new finalists."
            warnings.warn(f"{message} The budget validates the first {count}.", stacklevel=1)

        def validate(prompt: str) -> Batch:
            return Batch("validation", step, job.validate(prompt, size))

        for prompt in reversed(new[:count]):  # the best goes last, since a tie goes to the last
            make(Move(partial(validate, prompt), size.validation_outputs > CHUNK))
        self.journal.validated = True

    def validation_size(self, plan: Plan, prompts: int) -> Plan:
        """As many rows as each prompt's share allows, and then more samples, if they differ."""
        each, least = max(plan.reserved // prompts, 1), self.job.goal.choice_samples
        rows = min(len(self.job.validation), max(each // least, 1))
        most = least if self.job.task.model.is_greedy() else max(least, VALIDATION_SAMPLES)
        return plan._replace(validation_rows=rows, validation_samples=min(each // rows, most))
