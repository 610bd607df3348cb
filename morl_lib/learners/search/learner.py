"""Rounds of proposals and races, and then a check of the finalists on fresh inputs."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from itertools import islice
from typing import ClassVar, Self

import numpy as np
import pandas as pd

from morl_lib.data import cross
from morl_lib.goal import Goal, Method
from morl_lib.learners.job import Batch, Job, Make, Move, Plan, Record, State
from morl_lib.learners.order import InputOrder
from morl_lib.learners.search.options import RUNGS, Options
from morl_lib.learners.search.proposer import Proposer, distinct
from morl_lib.task import CHUNK

SMALLEST_RACE = 4  # trials for each candidate
LEADERS = 6


class Search(Options):
    """The learner, which takes the options in `docs/parameters.md`."""

    name: ClassVar[str] = "search"

    def for_goal(self, goal: Goal) -> Self:
        goal.check_one_number(self.name)
        return self.model_copy(update={"samples": self.samples or goal.samples})

    def for_method(self, method: Method) -> Self:
        """The same, as version 0.1 asked for it."""
        name = method if isinstance(method, str) else "product"
        return self.for_goal(Goal(["any"], name, "product", {}))

    def room(self) -> str:
        return " a" * 2 * self.prompt_length

    def leaders(self, history: pd.DataFrame) -> pd.DataFrame:
        """A rung is recorded under its first prompt, which led after the rung before."""
        return history.assign(prompt=history["prompt"].shift(-1)).query("split == 'train'")

    def plan(self, max_samples: int, validation_rows: int, starting_prompts: int = 0) -> Plan:
        """Give validation up to an eighth of the outputs, and share the rest among the rounds."""
        if starting_prompts > self.candidates:
            raise ValueError(
                f"{starting_prompts} starting prompts do not fit a race of {self.candidates}. "
                "Give fewer, or raise `candidates`."
            )
        checks, smallest_race = self.finalists + starting_prompts, self.smallest_race()
        if max_samples < (least := smallest_race + checks):
            raise ValueError(
                f"max_samples={max_samples} is too small for one race of {self.candidates} "
                f"candidates and its validation. Give at least {least}."
            )
        per_check = max(min(max_samples // 8, max_samples - smallest_race) // checks, 1)
        rows = min(validation_rows, self.validation_inputs, per_check // self.trial_outputs or 1)
        racing = max_samples - checks * rows * (per_check // rows)
        rounds = min(self.rounds, racing // smallest_race)
        return Plan(rounds, racing // rounds, self.finalists, rows, per_check // rows)

    def extend(self, plan: Plan, outputs: int) -> Plan:
        count = min(self.finalists, plan.validations_within(outputs // 4))
        racing = max(outputs - count * plan.validation_outputs, 0)
        rounds = min(self.rounds, racing // self.smallest_race())
        each = racing // (rounds or 1)
        return plan._replace(steps=rounds, step_outputs=each, validations=count, after=plan.last)

    def smallest_race(self) -> int:
        return SMALLEST_RACE * self.candidates * self.trial_outputs

    def learn(self, job: Job, state: State | None, entries: Sequence[Record]) -> "Searcher":
        if state is None:
            return Searcher(self, job)
        rungs = [scored for scored, row in entries if row["split"] == "train"]
        return Searcher(self, job, state["pool"]).restore(state, rungs)


@dataclass
class Standings:
    """Lists of prompts are best first, and are replaced, never changed in place."""

    leaders: list[str]
    validated: list[str]
    survivors: list[str]  # all that have reached a last rung
    field: list[str]  # those still in the race; after the last, the finalists still to validate
    left: int = 0  # outputs for the rest of the race


class Searcher:
    def __init__(self, options: Search, job: Job, pool: Sequence[int] = ()) -> None:
        self.options, self.job, self.samples = options, job, options.trial_outputs
        self.order = InputOrder(job.train, job.seed)
        self.proposer = Proposer(options, job, self.order.rng, pool)
        self.archive = self.proposer.archive
        self.now = Standings(job.starting_prompts, job.starting_prompts, [], [])

    def spend(self, plan: Plan, make: Make) -> None:
        self.job.validate_starts(plan, make)
        # Scouts need some good outputs to aim at, and their finds need time to prove themselves.
        scouts = np.ceil(1 + np.linspace(0, plan.steps / 2, self.options.scouts + 1)[1:])
        for step in range(plan.after + 1, plan.last + 1):
            scouting = step - plan.after in scouts
            make(Move(partial(self.enter, step, plan, scouting), slow=scouting))
            # Until the end, only a starting prompt or an earlier plan's result is validated.
            leading = not (plan.after or (step == 1 and self.job.starting_prompts))
            for rungs_left in range(RUNGS, 0, -1):
                make(Move(partial(self.race, step, rungs_left, leading), plan.step_outputs > CHUNK))
        make(Move(partial(self.pick_finalists, plan.validations)))
        for _ in range(plan.validations):
            make(Move(partial(self.validate, plan), plan.validation_outputs > CHUNK))

    def enter(self, step: int, plan: Plan, scouting: bool) -> None:
        if step > plan.last - plan.steps // 7:  # too late for newcomers
            field = self.archive.ranked(self.archive.prompts())[: self.options.candidates // 2]
        else:
            field = self.proposer.propose(self.now.leaders, scouting)
        self.now.field, self.now.left = field, plan.step_outputs

    def race(self, step: int, rungs_left: int, leading: bool) -> Batch:
        now, entrants = self.now, self.now.field
        scored = self.rung(entrants, now.left * 2 ** (rungs_left - 1) // (2**rungs_left - 1))
        self.archive.add(scored)
        now.left -= len(scored)
        now.field = self.archive.ranked(entrants)[: -(-len(entrants) // 4)]
        if rungs_left == 1:
            now.survivors = self.archive.ranked(distinct(now.survivors, entrants))
            now.leaders = now.survivors[:LEADERS]
        return Batch("train", step, scored, leader=now.field[0] if leading else None)

    def pick_finalists(self, count: int) -> None:
        """Half are the best for the goal, and half serve other trade-offs."""
        # An estimate near a floor may be on its wrong side, so one has met them all in fact.
        proven = list(islice(filter(self.archive.has_met_floors, self.now.survivors), 1))
        best = distinct(proven, self.now.survivors)[: (count + 1) // 2]
        finalists = self.archive.widen(best, count)
        self.now.field = [prompt for prompt in finalists if prompt not in self.now.validated]

    def validate(self, plan: Plan) -> Batch | None:
        if not self.now.field:
            return None
        *self.now.field, prompt = self.now.field  # the best goes last, since a tie goes to the last
        self.now.validated = [*self.now.validated, prompt]
        return Batch("validation", plan.last, self.job.validate(prompt, plan))

    def rung(self, field: list[str], outputs: int) -> pd.DataFrame:
        """Score every prompt on the same inputs, under the same noise."""
        count = outputs // (len(field) * self.samples)
        inputs = self.job.train.iloc[[self.order.next() for _ in range(count)]]
        # An input may come up twice, and its noise goes by `row`.
        pairs = cross(field, inputs.assign(row=range(count)))
        scored = self.job.task.sample(pairs, self.samples, int(self.order.rng.integers(2**62)))
        return scored.assign(row=inputs["row"].to_numpy()[scored["row"]])

    def state(self) -> State:
        """All but the archive, whose outputs the run saves anyway."""
        scout = self.proposer.scout
        return {
            "standings": dict(vars(self.now)),
            "turns": self.order.state(),
            "pool": self.proposer.pool.tokens,
            "heard": sorted(scout.heard) if scout else [],
        }

    def restore(self, state: State, rungs: list[pd.DataFrame]) -> Self:
        self.now = Standings(**state["standings"])
        self.order.restore(state["turns"])
        if self.proposer.scout:
            self.proposer.scout.heard = set(state["heard"])
        for scored in rungs:
            self.archive.add(scored.drop(columns=["split", "step"]))
        return self
