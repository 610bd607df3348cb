"""Rounds of proposals and races, and then a check of the finalists on fresh inputs."""

from collections.abc import Iterator
from itertools import islice
from typing import ClassVar, Self

import numpy as np
import pandas as pd
from pydantic import Field, NonNegativeInt, PositiveInt

from morl_lib import limits
from morl_lib.data import cross, in_turn
from morl_lib.goal import Method
from morl_lib.job import Batch, Job, Plan
from morl_lib.search.proposer import Proposer, distinct
from morl_lib.settings import Settings
from morl_lib.shortlist import Shortlist

HEATS = 3  # in a race; each has a quarter of the prompts of the last, on twice the inputs
SMALLEST_RACE = 4  # trials for each candidate
LEADERS = 6


class Search(Settings):
    """The learner's options. `docs/parameters.md` explains each."""

    name: ClassVar[str] = "search"

    prompt_length: int = Field(5, ge=1, le=limits.PROMPT_TOKENS)
    whole_words: bool = False
    tokenizer: str = "distilbert/distilgpt2"
    shortlist: Shortlist | None = Shortlist()

    rounds: PositiveInt = 32
    candidates: int = Field(64, ge=4 ** (HEATS - 1))
    samples: PositiveInt | None = None
    scouts: NonNegativeInt = 4
    gradient_steps: NonNegativeInt = 40
    auditions: NonNegativeInt = 768

    finalists: PositiveInt = 6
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
        smallest_race = SMALLEST_RACE * self.candidates * (self.samples or 1)
        if max_samples < (least := smallest_race + checks):
            raise ValueError(
                f"max_samples={max_samples} is too small for one race of {self.candidates} "
                f"candidates and its validation. Give at least {least}."
            )
        per_check = max(min(max_samples // 8, max_samples - smallest_race) // checks, 1)
        rows = min(validation_rows, self.validation_inputs, per_check // (self.samples or 1) or 1)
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
        self.archive = self.proposer.archive
        self.rows = in_turn(job.train, self.rng)

    def run(self) -> Iterator[Batch]:
        leaders, survivors = self.job.starting_prompts, list[str]()
        # Scouts need some good outputs to aim at, and their finds need time to prove themselves.
        scouting = np.ceil(1 + np.linspace(0, self.plan.steps / 2, self.options.scouts + 1)[1:])
        for step in range(1, self.plan.steps + 1):
            if step > self.plan.steps - self.plan.steps // 7:  # too late for newcomers
                field = self.archive.ranked(self.archive.prompts())[: self.options.candidates // 2]
            else:
                field = self.proposer.propose(leaders, scouting=step in scouting)
            left = self.plan.step_outputs
            for heats_left in range(HEATS, 0, -1):
                scored = self.heat(field, left * 2 ** (heats_left - 1) // (2**heats_left - 1))
                self.archive.add(scored)
                left -= len(scored)
                entrants, field = field, self.archive.ranked(field)[: -(-len(field) // 4)]
                untested = step == 1 and self.job.starting_prompts  # and those are validated
                yield Batch("train", step, scored, leader=None if untested else field[0])
            survivors = self.archive.ranked(distinct(survivors, entrants))
            leaders = survivors[:LEADERS]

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
