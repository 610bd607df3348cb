"""Searches for a prompt of a few tokens, in rounds of proposals and races."""

from itertools import islice
from typing import ClassVar, Self

import numpy as np
from pydantic import Field, NonNegativeInt, PositiveInt

from morl_lib.base import limits
from morl_lib.goal import Goal
from morl_lib.learners.protocol import Job
from morl_lib.learners.racing import successive_halving
from morl_lib.learners.search.archive import Archive
from morl_lib.learners.search.effects import TokenPool
from morl_lib.learners.search.proposer import Proposer, distinct
from morl_lib.learners.search.scout import Embeddings, Likelihood, Scout
from morl_lib.learners.shortlist import Shortlist
from morl_lib.learners.trials import Trials, TrialsLearner
from morl_lib.learners.words import Words
from morl_lib.models.pretrained import load_tokenizer

# A race has three rungs. Each has a quarter of the prompts of the last, on twice the inputs.
RUNG_SHARES = [4 / 7, 2 / 7, 1 / 7]
KEPT = 1 / 4
SMALLEST_RACE = 4  # trials for each candidate
LEADERS = 6
LAST_ROUNDS = 1 / 7  # the share that only races the best so far, as a new prompt could not catch up
RANDOM_POOL = 256  # tokens to start from, if there is no shortlist


class Search(TrialsLearner):
    """The learner, which takes the options in `docs/parameters.md`."""

    name: ClassVar[str] = "search"
    balances_labels: ClassVar[bool] = False

    prompt_length: int = Field(5, ge=1, le=limits.PROMPT_TOKENS)
    whole_words: bool = False
    tokenizer: str = "distilbert/distilgpt2"
    shortlist: Shortlist | None = Shortlist()

    rounds: PositiveInt = 32
    candidates: int = Field(64, ge=16)
    samples: PositiveInt | None = None
    scouts: NonNegativeInt = 4
    gradient_steps: NonNegativeInt = 40
    auditions: NonNegativeInt = 768

    finalists: PositiveInt = 6
    validation_inputs: PositiveInt = 100

    def suited(self, goal: Goal, instructions: list[str]) -> Self:
        super().suited(goal, instructions)
        return self.model_copy(update={"samples": self.samples or goal.samples})

    def smallest_race(self) -> int:
        return SMALLEST_RACE * self.candidates * (self.samples or 1)

    def check_budget(self, max_samples: int, starting_prompts: int) -> None:
        if starting_prompts > self.candidates:
            raise ValueError(
                f"{starting_prompts} starting prompts do not fit a race of {self.candidates}. "
                "Give fewer, or raise `candidates`."
            )
        least = self.smallest_race() + self.finalists + starting_prompts
        if max_samples < least:
            raise ValueError(
                f"max_samples={max_samples} is too small for one race of {self.candidates} "
                f"candidates and its validation. Give at least {least}."
            )

    def reserve(self, job: Job, outputs: int) -> int:
        return max(super().reserve(job, outputs), self.finalists + len(job.starting_prompts))

    def most_validation_rows(self) -> int:
        return self.validation_inputs

    def longest_prompt(self) -> str:
        return " a" * 2 * self.prompt_length

    def function_for(self, job: Job) -> "Searcher":
        return Searcher(self, job)


class Searcher:
    """A function of `Trials`. It keeps its archive, so a raised budget goes on from that."""

    def __init__(self, options: Search, job: Job) -> None:
        self.options = options
        self.job = job
        self.samples = options.samples or 1
        model = job.task.local_model
        vocabulary = model.pinned() if model else options.tokenizer
        self.words = Words(vocabulary, options.prompt_length, options.whole_words)
        self.scout = None
        embeddings = None
        if model and not (model.labels or job.task.columns):  # a scout reads plain text
            likelihood = Likelihood(model, job.task.template, self.words)
            embeddings = Embeddings(likelihood)
            self.scout = Scout(embeddings, options.auditions, options.gradient_steps)
        self.archive = Archive(job.task, job.goal, self.samples, TokenPool(self.words, embeddings))
        self.leaders = list(map(str, job.starting_prompts))
        self.survivors: list[str] = []  # all that have reached a last rung, the best first

    def __call__(self, trials: Trials) -> list[str]:
        self.trials = trials
        options = self.options
        archive = self.archive
        if not archive.pool.tokens:
            archive.admit(trials.remember(self.shortlisted))
        if not archive.pool.tokens:
            archive.admit(trials.rng.permutation(self.words.allowed).tolist(), RANDOM_POOL)
        proposer = Proposer(archive, self.scout, trials)

        rounds = int(np.clip(trials.left // options.smallest_race(), 1, options.rounds))
        # Scouts need some good outputs to aim at, and their finds need time to prove themselves.
        scouting = np.ceil(np.linspace(0, rounds / 2, options.scouts + 1)[1:])
        for done in range(rounds):
            if rounds - done <= int(rounds * LAST_ROUNDS):
                candidates = archive.ranked(archive.prompts())[: options.candidates // 2]
            else:
                candidates = proposer.propose(self.leaders, options.candidates, done in scouting)
            self.unspent = trials.left // (rounds - done) // self.samples
            last_rung = successive_halving(candidates, RUNG_SHARES, KEPT, self.rung)
            self.survivors = archive.ranked(distinct(self.survivors, last_rung))
            self.leaders = self.survivors[:LEADERS]
        return self.finalists() or candidates[:1]

    def shortlisted(self) -> list[int]:
        job = self.job
        if not self.options.shortlist:
            return []
        tokenizer = load_tokenizer(self.options.tokenizer)
        ids = self.options.shortlist.build(
            job.task, job.train, tokenizer, job.max_samples, job.folder
        )
        return self.words.among([tokenizer.decode(ids)])

    def rung(self, candidates: list[str], share: float) -> list[str]:
        """Score every prompt on the same inputs. What a rung cannot spend goes to later ones."""
        later_shares = sum(other for other in RUNG_SHARES if other <= share)
        budget = min(int(self.unspent * share / later_shares), self.trials.left // self.samples)
        candidates = candidates[:budget]
        if not candidates:
            return []
        rows = budget // len(candidates)
        self.trials.score(candidates, rows, self.samples)
        self.archive.add(self.trials.latest)
        self.unspent -= rows * len(candidates)
        return self.archive.ranked(candidates)

    def finalists(self) -> list[str]:
        """Half are the best for the goal, and half serve other trade-offs."""
        count = self.options.finalists
        if not self.survivors:
            return []
        # Keep one finalist whose measured means meet the floors.
        proven = list(islice(filter(self.archive.has_met_floors, self.survivors), 1))
        best = distinct(proven, self.survivors)[: (count + 1) // 2]
        return self.archive.widen(best, count)
