"""A learner as a plain function: it spends a budget through `Trials`, and returns its finalists.

To resume, the function is called again, and is answered from the saved outputs while they last.
"""

import json
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any, ClassVar, Self

import numpy as np
import pandas as pd

from morl_lib.base.describe import describe, name_of
from morl_lib.base.settings import check_integer, check_texts
from morl_lib.data import cross
from morl_lib.goal import Goal
from morl_lib.learning.job import Batch, Job, Make, Move, Plan, Record, State
from morl_lib.learning.order import InputOrder
from morl_lib.learning.protocol import Learner
from morl_lib.task import CHUNK, mean_scores

VALIDATION_SHARE = 8  # one output in this many is set aside
VALIDATION_SAMPLES = 16  # the most for one input
SMALLEST_BUDGET = 16


class Trials:
    """What a learner's function is given. A *trial* is one prompt on one input.

    Attributes:
        left: The outputs that it may still ask for.
        task: The model, rewards and template.
        goal: The method and the floors.
        train: The inputs, as a table with `input` and perhaps `reference`.
        starting_prompts: The user's, or after a raised budget the earlier finalists.
        rng: The only source of chance with which a run can resume.
    """

    def __init__(self, journal: "Journal", make: Make, left: int, starts: list[str]) -> None:
        job, self._journal, self._make = journal.job, journal, make
        self.left, self.starting_prompts = left, list(starts)
        self.task, self.goal, self.train = job.task, job.goal, job.train.reset_index(drop=True)
        self.rng = np.random.default_rng([job.seed, 1 + len(journal.finalists)])

    @property
    def outputs(self) -> pd.DataFrame:
        """Every output so far, with its rewards, its trial's `value`, and its call as `step`."""
        return self._journal.outputs()

    def score(
        self, prompts: Iterable[str], rows: int | Sequence[int], samples: int = 1
    ) -> pd.DataFrame:
        """Each prompt's mean rewards, the method's `value`, and the floors' `shortfall`.

        All meet the same rows under the same noise. `rows` is a count, of the next in a shuffled
        order, or a list of positions in `train`.
        """
        journal, name = self._journal, self._journal.name
        prompts = check_texts(f"the prompts of the learner {name!r}", prompts)
        samples = check_integer(f"`samples` of the learner {name!r}", samples, 1)
        if isinstance(rows, Iterable):
            rows = [check_integer(f"A row of the learner {name!r}", row, 0) for row in rows]
            count = len(rows)
        else:
            count = check_integer(f"`rows` of the learner {name!r}", rows, 1)
        if not (cost := len(prompts) * count * samples):
            raise ValueError(f"The learner {name!r} asked to score no prompts, or no rows.")
        if cost > self.left:
            raise ValueError(
                f"The learner {name!r} asked for {cost:,} outputs, but its budget has "
                f"{self.left:,} left. Check `trials.left` before each call."
            )
        places = rows if isinstance(rows, list) else [journal.order.next() for _ in range(count)]
        if max(places) >= len(self.train):
            raise ValueError(
                f"The learner {name!r} asked for row {max(places)} of {len(self.train)}."
            )
        self.left -= cost
        return journal.score(self._make, prompts, journal.job.train.iloc[places], samples)

    def remember(self, ask: Callable[[], Any]) -> Any:
        """What `ask()` returns, as JSON holds it. On resuming that is read back, and not asked."""
        return self._journal.remember(self._make, ask)


class Journal:
    """Answers a function's calls: from what the run has saved, and then afresh."""

    def __init__(
        self,
        name: str,
        function: Callable[[Trials], Any],
        job: Job,
        state: State | None,
        entries: list[Record],
    ) -> None:
        self.name, self.function, self.job = name, function, job
        self.order = InputOrder(job.train, job.seed)
        self.saved = [scored for scored, row in entries if row["split"] == "train"]
        self.answers: tuple[str, ...] = tuple(state["answers"]) if state else ()
        self.answered = 0
        self.batches: list[pd.DataFrame] = []
        self.finalists: list[list[str]] = []  # of each budget
        self.validation: Plan | None = None

    def state(self) -> State:
        return {"answers": self.answers}

    def spend(self, plan: Plan, make: Make) -> None:
        starts = self.finalists[-1] if self.finalists else self.job.starting_prompts
        try:
            returned = self.function(Trials(self, make, plan.step_outputs, starts))
        except Exception as error:
            error.add_note(f"This came while the learner {self.name!r} was running.")
            raise
        what = f"What the learner {self.name!r} returns"
        if not (finalists := list(dict.fromkeys(check_texts(what, returned)))):
            raise ValueError(
                f"The learner {self.name!r} returned no prompts. It must return its best."
            )
        if self.remember(make, lambda: {"finalists": finalists}) != {"finalists": finalists}:
            raise self.diverged("returned other finalists")
        self.validate(finalists, plan, make)

    def validate(self, finalists: list[str], plan: Plan, make: Make) -> None:
        """The first budget's finalists settle the size of every validation."""
        job, starts = self.job, len(self.job.starting_prompts)
        known = {*job.starting_prompts, *(p for earlier in self.finalists for p in earlier)}
        new = [prompt for prompt in finalists if prompt not in known]
        self.finalists.append(finalists)
        if self.validation is None:
            if not (each := plan.reserved // (starts + len(new))):
                raise ValueError(
                    f"The learner {self.name!r} returned {len(new)} finalists, but with the "
                    f"starting prompts only {plan.reserved} can be validated. Return fewer."
                )
            rows = min(len(job.validation), max(each // job.goal.samples, 1))
            samples = 1 if job.task.model.is_greedy() else min(each // rows, VALIDATION_SAMPLES)
            self.validation = plan._replace(validation_rows=rows, validation_samples=samples)
            job.validate_starts(self.validation, make)
        size, step = self.validation, max(len(self.batches), 1)

        def validate(prompt: str) -> Batch:
            return Batch("validation", step, job.validate(prompt, size))

        # The best goes last, since a tie goes to the last.
        for prompt in reversed(new[: plan.reserved // size.validation_outputs]):
            make(Move(partial(validate, prompt), size.validation_outputs > CHUNK))

    def score(
        self, make: Make, prompts: list[str], rows: pd.DataFrame, samples: int
    ) -> pd.DataFrame:
        job, step = self.job, len(self.batches) + 1
        # An input may come up twice, and its noise goes by `row`.
        pairs = cross(prompts, rows.assign(row=range(len(rows))))
        numbers = rows["row"].to_numpy()[pairs["row"]].repeat(samples)

        def summarise(scored: pd.DataFrame) -> tuple[pd.DataFrame, np.ndarray]:
            values = job.goal.values(job.task.tensor(scored, samples), pairs["row"]).numpy()
            table = mean_scores(prompts, scored, job.goal.names)
            table["value"] = values.reshape(len(prompts), -1).mean(1)
            table["shortfall"] = job.goal.shortfall(table[job.goal.names].to_numpy())
            return table, values

        def draw() -> Batch:
            if len(self.saved) >= step or len(self.answers) > self.answered:
                raise self.diverged("made its calls in another order")
            scored = job.task.sample(pairs, samples, f"trials/{job.seed}/{step}").assign(
                row=numbers
            )
            fresh.append(summarise(scored))
            self.saved.append(scored)
            table, _ = fresh[0]
            best = np.lexsort([-table["value"], table["shortfall"]])[0]
            return Batch("train", step, scored, leader=prompts[best], prompt=prompts[best])

        fresh: list[tuple[pd.DataFrame, np.ndarray]] = []
        make(Move(draw, slow=len(numbers) > CHUNK))
        if len(self.saved) < step:
            raise self.diverged("made its calls in another order")
        scored = self.saved[step - 1].drop(columns="split", errors="ignore")
        asked = np.repeat(pairs["prompt"].to_numpy(), samples).tolist(), numbers.tolist()
        if (scored["prompt"].tolist(), scored["row"].tolist()) != asked:
            raise self.diverged(f"asked for other prompts or rows in its call {step}")
        table, values = fresh[0] if fresh else summarise(scored)
        self.batches.append(scored.assign(step=step, value=values.repeat(samples)))
        return table

    def remember(self, make: Make, ask: Callable[[], Any]) -> Any:
        def store() -> None:
            if len(self.saved) > len(self.batches) or len(self.answers) > self.answered:
                raise self.diverged("made its calls in another order")
            self.answers += (json.dumps(ask(), default=as_json),)

        make(Move(store))
        if len(self.answers) <= self.answered:
            raise self.diverged("made fewer calls, or made them in another order")
        self.answered += 1
        return json.loads(self.answers[self.answered - 1])

    def outputs(self) -> pd.DataFrame:
        if self.batches:
            return pd.concat(self.batches, ignore_index=True)
        texts = self.job.train.filter(["row", "input", "reference"])
        return pd.DataFrame(
            columns=["prompt", *texts, "output", *self.job.goal.names, "step", "value"]
        )

    def diverged(self, how: str) -> ValueError:
        return ValueError(
            f"On resuming, the learner {self.name!r} {how}. It must draw its chance from "
            "`trials.rng`, and get any answer that may differ through `trials.remember`. "
            "If you have changed it, pass `overwrite=True`."
        )


def as_json(value: Any) -> Any:
    if not hasattr(value, "tolist"):
        raise TypeError(f"`trials.remember` stores what JSON can hold, unlike {value!r:.80}.")
    return value.tolist()


class TrialsLearner(Learner):
    """The budget of any learner that is written on `Trials`."""

    balances_labels: ClassVar[bool] = True

    def for_goal(self, goal: Goal) -> Self:
        goal.check_one_number(self.label())
        if taken := {"value", "shortfall"}.intersection(goal.names):
            raise ValueError(f"`trials.score` has a column {taken.pop()!r}. Rename that reward.")
        return self

    def label(self) -> str:
        return self.name

    def plan(self, max_samples: int, validation_rows: int, starting_prompts: int = 0) -> Plan:
        if max_samples < (least := max(SMALLEST_BUDGET, VALIDATION_SHARE * (starting_prompts + 1))):
            raise ValueError(
                f"max_samples={max_samples} is too small for {self.label()!r} and its validation. "
                f"Give at least {least}."
            )
        reserved = max_samples // VALIDATION_SHARE
        return Plan(1, max_samples - reserved, 0, 0, 0, reserved=reserved)

    def extend(self, plan: Plan, outputs: int) -> Plan:
        reserved = max(outputs // VALIDATION_SHARE, min(plan.reserved, outputs // 2))
        steps = int(outputs >= SMALLEST_BUDGET and 2 * reserved >= plan.reserved)
        return Plan(steps, outputs - reserved, 0, 0, 0, plan.last, reserved)


class FunctionLearner(TrialsLearner):
    name: ClassVar[str] = "function"

    function: Callable[[Trials], Any]

    def label(self) -> str:
        return name_of(self.function)

    def describe(self) -> dict[str, Any]:
        return {"learner": describe(self.function)}

    def learn(self, job: Job, state: State | None, entries: list[Record]) -> Journal:
        return Journal(self.label(), self.function, job, state, entries)
