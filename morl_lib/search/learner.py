"""Rounds of proposals and races, and then a check of the finalists on fresh inputs."""

from collections.abc import Iterator
from itertools import islice
from typing import ClassVar, Self

import numpy as np
import pandas as pd
from pydantic import Field, NonNegativeInt, PositiveInt

from morl_lib.data import cross, in_turn
from morl_lib.goal import Method
from morl_lib.job import Batch, Job, Plan
from morl_lib.search.archive import Archive
from morl_lib.search.proposer import Proposer, distinct
from morl_lib.settings import Settings
from morl_lib.shortlist import Shortlist

HEATS = 5  # in a race; each has half the prompts of the last, on twice the inputs
PARENTS = 8


class Search(Settings):
    """The learner's options. `docs/parameters.md` explains each."""

    name: ClassVar[str] = "search"

    prompt_length: PositiveInt = 5
    tokenizer: str = "distilbert/distilgpt2"
    shortlist: Shortlist | None = Shortlist()

    rounds: PositiveInt = 10
    candidates: int = Field(128, ge=2 ** (HEATS - 1))
    samples: PositiveInt | None = None
    gradient_steps: NonNegativeInt = 40
    auditions: NonNegativeInt = 768

    finalists: PositiveInt = 8
    validation_inputs: PositiveInt = 100

    def for_method(self, method: Method) -> Self:
        if method == "mgda":
            raise ValueError("`search` needs one number for a prompt. For mgda, use learner='sql'.")
        # The hypervolume of one output is only its product.
        return self.model_copy(update={"samples": self.samples or (4 if method == "hvi" else 1)})

    def plan(self, max_samples: int, validation_rows: int, starting_prompts: int = 0) -> Plan:
        """Give validation up to an eighth of the outputs, and share the rest among the rounds."""
        if starting_prompts > self.candidates:
            raise ValueError(
                f"{starting_prompts} starting prompts do not fit a race of {self.candidates}. "
                "Give fewer, or raise `candidates`."
            )
        checks = self.finalists + starting_prompts
        smallest_race = HEATS * self.candidates * (self.samples or 1)
        if max_samples < (least := smallest_race + checks):
            raise ValueError(
                f"max_samples={max_samples} is too small for one race of {self.candidates} "
                f"candidates and its validation. Give at least {least}."
            )
        per_check = max(min(max_samples // 8, max_samples - smallest_race) // checks, 1)
        rows = min(validation_rows, self.validation_inputs, per_check)
        racing = max_samples - checks * rows * (per_check // rows)
        rounds = min(self.rounds, racing // smallest_race)
        return Plan(rounds, racing // rounds, self.finalists, rows, per_check // rows)

    def learn(self, job: Job, plan: Plan) -> Iterator[Batch]:
        return Searcher(self, job, plan).run()


class Searcher:
    def __init__(self, options: Search, job: Job, plan: Plan) -> None:
        self.options, self.job, self.plan = options, job, plan
        self.rng, self.samples = np.random.default_rng(job.seed), options.samples or 1
        self.proposer = Proposer(options, job, self.rng)
        self.archive = Archive(job, self.samples, self.proposer.words.tokens)
        self.rows = in_turn(job.train, self.rng)

    def run(self) -> Iterator[Batch]:
        leaders, survivors = self.job.starting_prompts, list[str]()
        for step in range(1, self.plan.steps + 1):
            lanes, left = self.proposer.propose(leaders, self.archive), self.plan.step_outputs
            for heats_left in range(HEATS, 0, -1):
                field = distinct(*lanes)
                scored = self.heat(field, left // heats_left)
                self.archive.add(scored)
                yield Batch("train", step, scored)
                left -= len(scored)
                # In one lane, prompts of new words would lose to the leaders' kin on repute alone.
                lanes = [
                    self.archive.ranked(lane)[: (len(lane) + 1) // 2] for lane in lanes if lane
                ]
            survivors = self.archive.ranked(distinct(survivors, field))
            leaders = survivors[:PARENTS]

        for prompt in reversed(self.finalists(survivors)):  # a tie goes to the last
            if prompt not in self.job.starting_prompts:
                yield Batch("validation", self.plan.steps, self.job.validate(prompt, self.plan))

    def finalists(self, survivors: list[str]) -> list[str]:
        """Half are the best for the goal, and half serve other trade-offs."""
        # An estimate near a floor may be on its wrong side, so one has met them all in fact.
        proven = list(islice(filter(self.archive.has_met_floors, survivors), 1))
        count = self.options.finalists
        return self.archive.widen(distinct(proven, survivors)[: (count + 1) // 2], count)

    def heat(self, field: list[str], outputs: int) -> pd.DataFrame:
        """Score every prompt on the same inputs, under the same noise."""
        count = outputs // (len(field) * self.samples)
        inputs = self.job.train.iloc[[next(self.rows) for _ in range(count)]]
        # An input may come up twice, and its noise goes by `row`.
        pairs = cross(field, inputs.assign(row=range(count)))
        scored = self.job.task.sample(pairs, self.samples, int(self.rng.integers(2**62)))
        return scored.assign(row=inputs["row"].to_numpy()[scored["row"]])
