"""Rounds in which new drafts race each other and then the leaders, and a last race of the best."""

import math
import warnings
from collections.abc import Sequence
from functools import partial
from typing import ClassVar

import numpy as np

from morl_lib.learners.compose import editing
from morl_lib.learners.compose.drafts import MERIT, Draft, Writer
from morl_lib.learners.compose.options import Options
from morl_lib.learners.compose.proposals import Parts
from morl_lib.learners.compose.race import Race
from morl_lib.learners.compose.rewriting import as_rewriter, rewrite
from morl_lib.learners.function import VALIDATION_SHARE, Calls
from morl_lib.learners.job import Job, Record, State
from morl_lib.learners.shortlist import vocabulary_words
from morl_lib.learners.trials import Trials
from morl_lib.models.pretrained import load_tokenizer
from morl_lib.models.source import Pretrained
from morl_lib.rewards.builtin import extras

LEADERS = 3
REFERENCES, OWN_OUTPUTS = 16, 8  # how many are on offer as examples in one round
ROWS = 6  # that a newcomer meets first
TRIES = 24  # drafts that are imagined for each that enters
MERIT_WEIGHT = 0.5  # what the best example is expected to add, against the noise of one output
VALIDATION = 100  # sampled outputs that a finalist needs, or luck would choose among them


class Compose(Options):
    """The learner, which takes the options in `docs/parameters.md`."""

    name: ClassVar[str] = "compose"

    def baselines(self) -> list[str]:
        return [*self.instruction, ""]

    def pretrained(self) -> dict[str, Pretrained]:
        model = self.rewriter and as_rewriter(self.rewriter).pretrained()
        return {"rewriter": model} if model else {}

    def learn(self, job: Job, state: State | None, entries: Sequence[Record]) -> Calls:
        if self.rewriter:
            as_rewriter(self.rewriter).load()
        return Calls(self.name, Composer(self, job), job, state, entries)


class Composer:
    """A function of `Trials`. It keeps its drafts, so a raised budget goes on from them."""

    race: Race

    def __init__(self, options: Compose, job: Job) -> None:
        self.options, self.job, self.goal = options, job, job.goal
        self.writer = Writer(options, job.task, [job.train, job.validation])
        self.has_references = "reference" in job.train
        self.edits = self.writer.masked and self.has_references
        self.instructions = list(options.instruction) or [""]
        self.leaders: list[Draft] = []
        for instruction in self.instructions:
            if options.max_tokens and self.writer.size(instruction) > options.max_tokens:
                raise ValueError(
                    f"The instruction {instruction!r:.80} is longer than `max_tokens`."
                )
        unused = job.train[~job.train["input"].isin(job.validation["input"])]
        if self.writer.most_examples and (unused.empty or job.train["input"].nunique() < 2):
            warnings.warn(
                "`compose` can show no examples: it needs two training inputs, and one that is not "
                "also a validation input.",
                stacklevel=1,
            )

    def __call__(self, trials: Trials) -> list[str]:
        self.trials, outputs = trials, trials.left
        words = trials.remember(self.words) if self.options.tokens else []
        self.parts = Parts(trials, self.writer, self.instructions, words, self.options.tokens)
        if not self.leaders:
            self.race = Race(trials, self.writer, self.options.max_opening)
        race = self.race
        race.take(trials)

        # A fifth goes to the last race. A round has more newcomers as the budget grows.
        last, rounds = race.left // 5, int(np.clip(race.left**0.5 // 7, 1, 24))
        if self.edits:  # a round changes one word, and a classifier's few rows are soon used up
            last, rounds = min(last, 5 * len(race.rows)), max(race.left // 200, 1)
        self.leaders = self.leaders or self.first_leaders()
        for rounds_left in range(rounds, 0, -1):
            self.round((race.left - last) // rounds_left)
        best = race.run(race.best()[:5], last // 2)
        race.run(best[:3], race.left)
        return list(map(self.writer.write, self.finalists(outputs)))

    def first_leaders(self) -> list[Draft]:
        """The instructions alone. Without references, their outputs are the first examples."""
        plain, left = [Draft(instruction) for instruction in self.instructions], self.race.left
        budget = min(left // 8, 16 * len(plain)) if self.has_references else left // 16
        return self.race.run(plain, budget)[:LEADERS] or plain[:1]

    def round(self, budget: int) -> None:
        """Newcomers race, the best third go on, and the best two of those meet the leaders."""
        race, first, later = self.race, budget * 2 // 5, budget * 3 // 10
        self.offer_examples()
        given = self.rewritten() if self.options.rewriter else []
        if self.edits:
            given += self.edited()
        entrants = race.run(self.newcomers(given, max(first // ROWS, 2)), first)
        entrants = race.run(entrants[: math.ceil(len(entrants) / 3)], later)
        race.run([*self.leaders[:2], *entrants[:2]], later)
        self.leaders = race.best()[:LEADERS] or self.leaders

    def finalists(self, outputs: int) -> list[Draft]:
        """The best, and after edits or with several rewards up to three more, to be validated."""
        task, ranked = self.job.task, self.race.best()
        objectives = [r for r in task.rewards.values() if not getattr(r, "is_guard", False)]
        has_cost = any("prompts" in extras(reward) for reward in objectives)
        noisy = task.model.pretrained() and not self.race.greedy
        if noisy:  # the starting prompts are validated anyway, and the race may have misjudged
            starts = self.job.starting_prompts
            ranked = [d for d in ranked if self.writer.write(d) not in starts] or ranked
        each = VALIDATION if noisy and not has_cost else min(len(self.job.validation), 16)
        reserved = outputs // (VALIDATION_SHARE - 1)
        count = min(reserved // each - len(self.job.starting_prompts), 4)
        if not ranked or count < 2:
            return ranked[:1] or self.leaders[:1]
        if len(task.rewards) == 1:  # many edits on a few rows overfit them, so validation chooses
            return ranked[: count if self.edits else 1]
        return self.race.front(ranked, count)

    def words(self) -> list[str]:
        """Those that learned tokens are drawn from."""
        job, tokenizer, chosen = self.job, load_tokenizer(self.options.tokenizer), []
        if shortlist := self.options.shortlist:
            chosen = shortlist.build(job.task, job.train, tokenizer, job.max_samples, job.folder)
        words = vocabulary_words(tokenizer)
        return [f" {word}" for word in (words[chosen] if chosen else words[:2048])]

    def offer_examples(self) -> None:
        """From the references, or else from the best outputs so far."""
        if not self.writer.most_examples:
            return
        train, outputs = self.trials.train, self.trials.outputs
        if self.has_references:
            rows = train.assign(output=train["reference"]).sample(
                frac=1, random_state=self.trials.rng
            )
        else:
            written = outputs[outputs["output"] != ""]
            order = self.goal.order(
                written["value"].to_numpy(float), written[self.goal.names].to_numpy(float)
            )
            best = written.iloc[order].drop_duplicates("row")
            values = outputs["value"]
            merits = (best["value"] - values.min()) / (values.max() - values.min() or 1)
            rows = best[["row", "output"]].assign(**{MERIT: merits}).merge(train, on="row")
        rows = rows[~rows["input"].isin(self.job.validation["input"])]
        kept = [example for draft in self.leaders for example in draft.examples]
        count = max(REFERENCES if self.has_references else OWN_OUTPUTS, self.writer.most_examples)
        self.parts.offer(kept, rows, count, most_inputs=train["input"].nunique() // 2)

    def rewritten(self) -> list[Draft]:
        """The leader under new instructions, written from its worst outputs."""
        leader, outputs = self.leaders[0], self.trials.outputs
        own = outputs[outputs["prompt"] == self.writer.write(leader)]
        failures = own[own[self.goal.names].min(axis=1) < 1].sort_values("value", kind="stable")
        if failures.empty:
            return []
        old, seed = leader.instruction or self.instructions[0], int(self.trials.rng.integers(2**30))
        ask = partial(
            rewrite, as_rewriter(self.options.rewriter), old, failures[:12], self.goal.names, seed
        )
        new = [text for text in self.trials.remember(ask) if text not in self.instructions]
        new = [text for text in new if self.writer.fits(Draft(text))]
        self.instructions += new
        return [self.parts.trimmed(leader._replace(instruction=text)) for text in new]

    def edited(self) -> list[Draft]:
        """A leader with each of the words that the model proposes for one place."""
        trials, model, leader = self.trials, self.writer.model, self.parts.pick(self.leaders[:2])
        rows = self.race.rows
        rows = rows.loc[self.race.choose(rows, np.ones(len(rows)), editing.ROWS)]
        if not model or trials.left < 4 * len(rows):
            return []
        longest = max(map(self.writer.size, self.options.instruction or [""]))
        most, seed = self.options.max_tokens or longest + 3, int(trials.rng.integers(2**30))
        ask = partial(editing.edit, trials.task, model, leader.instruction, rows, most, seed)
        drafts = [leader._replace(instruction=text) for text in trials.remember(ask, len(rows))]
        return [
            d
            for d in drafts
            if self.writer.write(d) not in self.race.drafts and self.writer.fits(d)
        ]

    def newcomers(self, given: list[Draft], count: int) -> list[Draft]:
        """Each is the best of some imagined drafts, under one draw of their parts' effects."""
        parts, rng, entrants = self.parts, self.trials.rng, {self.writer.write(d): d for d in given}
        settled = any(draft.examples or draft.tokens for draft in self.race.drafts.values())
        for _ in range(2 * count):
            if len(entrants) >= count:
                break
            if settled and rng.random() < (0.7 if self.has_references else 0.5):
                leader = parts.pick(self.leaders)
                imagined = [parts.changed(leader) for _ in range(TRIES)]
            else:
                imagined = [parts.random() for _ in range(TRIES if settled else 1)]
            if self.race.drafts:
                order = np.argsort(-self.promise(imagined), kind="stable")
                imagined = [imagined[i] for i in order]
            for draft in imagined:
                text = self.writer.write(draft)
                if (
                    text not in self.race.drafts
                    and text not in entrants
                    and self.writer.fits(draft)
                ):
                    entrants[text] = draft
                    parts.untried = [word for word in parts.untried if word not in draft.tokens]
                    break
        return list(entrants.values())

    def promise(self, drafts: list[Draft]) -> np.ndarray:
        """Their utility under one draw of the effects, and a bonus for examples that scored well.

        A model imitates its examples, so their own rewards say much before they have been tried.
        """
        estimates = self.race.estimates
        merits = np.array([sum(example.merit for example in draft.examples) for draft in drafts])
        bonus = MERIT_WEIGHT * estimates.noise[0] * merits
        return np.asarray(self.race.utility(estimates.sample(drafts, self.trials.rng)) + bonus)
