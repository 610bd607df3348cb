"""Rounds in which new drafts race each other and then the leaders, and a last race of the best."""

from functools import partial
from typing import ClassVar, Self

import moocore
import numpy as np
import pandas as pd

from morl_lib.compose.drafts import Draft, Writer
from morl_lib.compose.estimates import Estimates, row_weights
from morl_lib.compose.options import Options
from morl_lib.compose.proposals import Parts
from morl_lib.compose.rewriting import as_rewriter, rewrite
from morl_lib.engine.pretrained import load_tokenizer
from morl_lib.engine.source import Pretrained
from morl_lib.learning.job import Job, Record, State
from morl_lib.learning.shortlist import vocabulary_words
from morl_lib.learning.trials import VALIDATION_SHARE, Journal, Trials
from morl_lib.rewards.builtin import extras
from morl_lib.rewards.guards import stock_openings

LEADERS = 3
REFERENCES, OWN_OUTPUTS = 16, 8  # how many are on offer as examples in one round
ROWS = 6  # that a newcomer meets first
TRIES = 24  # drafts that are imagined for each that enters
MARGIN = 0.04  # above a floor, since fresh inputs may fall below it by luck
VALIDATION = 100  # sampled outputs that a finalist needs, or luck would choose among them


class Compose(Options):
    """The learner, which takes the options in `docs/parameters.md`."""

    name: ClassVar[str] = "compose"

    def instructed(self, instructions: list[str]) -> Self:
        return self.model_copy(update={"instruction": self.instruction or instructions})

    def baselines(self) -> list[str]:
        return [*self.instruction, ""]

    def pretrained(self) -> dict[str, Pretrained]:
        model = self.rewriter and as_rewriter(self.rewriter).pretrained()
        return {"rewriter": model} if model else {}

    def learn(self, job: Job, state: State | None, entries: list[Record]) -> Journal:
        if self.rewriter:
            as_rewriter(self.rewriter).load()
        return Journal(self.name, Composer(self, job), job, state, entries)


class Composer:
    """A function of `Trials`. It keeps its drafts, so a raised budget goes on from them."""

    def __init__(self, options: Compose, job: Job) -> None:
        self.options, self.job, self.goal = options, job, job.goal
        self.writer = Writer(options, job.task, [job.train, job.validation])
        self.greedy, self.samples = job.task.model.is_greedy(), job.goal.samples
        self.drafts: dict[str, Draft] = {}
        self.leaders: list[Draft] = []
        self.instructions = options.instruction or [""]

    def __call__(self, trials: Trials) -> list[str]:
        self.trials, budget = trials, trials.left // self.samples
        words = trials.remember(self.words) if self.options.tokens else []
        self.parts = Parts(trials, self.writer, self.instructions, words, self.options.tokens)
        if not self.drafts:  # rows must recur, for their own effects to be known
            self.rows = trials.train.drop_duplicates("input")
            self.rows = self.rows.sample(
                min(len(self.rows), max(budget // 12, 32)), random_state=trials.rng
            )
            plain = [Draft(instruction) for instruction in self.instructions]
            # Without references, these outputs are the first examples.
            first = (
                min(budget // 8, 16 * len(plain)) if "reference" in trials.train else budget // 16
            )
            self.leaders = self.race(plain, first)[:LEADERS] or plain[:1]

        rounds = int(np.clip(budget**0.5 // 7, 1, 24))
        last_race = budget // 5
        for rounds_left in range(rounds, 0, -1):
            outputs = (trials.left // self.samples - last_race) // rounds_left
            self.offer_examples()
            rewritten = self.rewritten() if self.options.rewriter else []
            entrants = self.newcomers(rewritten, count=max(outputs * 2 // 5 // ROWS, 2))
            entrants = self.race(entrants, outputs * 2 // 5)
            entrants = self.race(entrants[: -(-len(entrants) // 3)], outputs * 3 // 10)
            self.race([*self.leaders[:2], *entrants[:2]], outputs * 3 // 10)
            self.leaders = self.ranked(self.proven())[:LEADERS] or self.leaders
        best = self.race(self.ranked(self.proven())[:5], last_race // 2)
        self.race(best[:3], trials.left // self.samples)
        self.instructions = self.parts.instructions
        return list(map(self.writer.write, self.finalists(budget * self.samples)))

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
        if "reference" in train:
            rows = train.assign(output=train["reference"]).sample(
                frac=1, random_state=self.trials.rng
            )
        else:
            written = outputs[outputs["output"] != ""]
            order = self.goal.order(
                written["value"].to_numpy(float), written[self.goal.names].to_numpy(float)
            )
            best = written.iloc[order].drop_duplicates("row")[["row", "output"]]
            rows = best.merge(train, on="row")
        rows = rows[~rows["input"].isin(self.job.validation["input"])]
        kept = [example for draft in self.leaders for example in draft.examples]
        count = max(REFERENCES if "reference" in train else OWN_OUTPUTS, self.writer.most_examples)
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
        new = [text for text in self.trials.remember(ask) if text not in self.parts.instructions]
        new = [text for text in new if self.writer.fits(Draft(text))]
        self.parts.instructions += new
        return [self.parts.trimmed(leader._replace(instruction=text)) for text in new]

    def newcomers(self, given: list[Draft], count: int) -> list[Draft]:
        """Each is the best of some imagined drafts, under one draw of their parts' effects."""
        parts, rng, entrants = self.parts, self.trials.rng, {self.writer.write(d): d for d in given}
        settled = any(draft.examples or draft.tokens for draft in self.drafts.values())
        for _ in range(2 * count):
            if len(entrants) >= count:
                break
            if settled and rng.random() < 0.7:
                leader = parts.pick(self.leaders)
                imagined = [parts.changed(leader) for _ in range(TRIES)]
            else:
                imagined = [parts.random() for _ in range(TRIES if settled else 1)]
            if self.drafts:
                order = np.argsort(
                    -self.utility(self.estimates.sample(imagined, rng)), kind="stable"
                )
                imagined = [imagined[i] for i in order]
            for draft in imagined:
                text = self.writer.write(draft)
                if text not in self.drafts and text not in entrants and self.writer.fits(draft):
                    entrants[text] = draft
                    parts.untried = [word for word in parts.untried if word not in draft.tokens]
                    break
        return list(entrants.values())

    def race(self, drafts: list[Draft], trials: int) -> list[Draft]:
        """Score drafts on rows that none of them has as an example, and rank them."""
        field = {self.writer.write(draft): draft for draft in drafts}
        trials = min(trials, self.trials.left // self.samples)
        field = dict(list(field.items())[:trials])
        shown = {example.input for draft in field.values() for example in draft.examples}
        rows, outputs = self.rows[~self.rows["input"].isin(shown)], self.trials.outputs
        met = outputs[outputs["prompt"].isin(field)].groupby("row")["prompt"].nunique()
        weights = row_weights(outputs, rows["row"])
        if self.greedy:  # a second output says nothing new
            weights = (
                weights
                * (1 - met.reindex(rows["row"], fill_value=0).to_numpy() / max(len(field), 1)) ** 2
            )
        count, useful = trials // max(len(field), 1), int(np.count_nonzero(weights))
        if self.greedy:
            count = min(count, useful)
        if field and useful and count:
            chances = weights / weights.sum()
            chosen = self.trials.rng.choice(rows.index, count, replace=count > useful, p=chances)
            self.trials.score(list(field), chosen, self.samples)
            self.drafts = field | self.drafts
            targets = ["value", *self.goal.names]
            self.estimates = Estimates(self.distinct_outputs(), self.drafts, targets, self.greedy)
        return self.ranked([draft for text, draft in field.items() if text in self.drafts])

    def distinct_outputs(self) -> pd.DataFrame:
        outputs = self.trials.outputs
        return outputs.drop_duplicates(["prompt", "row"]) if self.greedy else outputs

    def utility(self, predicted: np.ndarray) -> np.ndarray:
        """The value, less a penalty for the floors. Estimates are too rough to put those first.

        Half of the value is guessed from the mean rewards, which are less noisy than their product.
        """
        level, means = self.estimates.level, predicted[:, 1:]
        usual, *guesses = self.goal.guess(np.vstack([level[1:], means]), self.samples)
        ratio = min(level[0] / usual, 1) if min(level[0], usual) > 0 else 1
        values = (predicted[:, 0] + ratio * np.array(guesses)) / 2
        floors = np.array([self.goal.floors.get(name, 0) for name in self.goal.names])
        gaps = (np.minimum(floors + MARGIN, 1) - means)[:, floors > 0].clip(min=0).sum(1)
        return np.asarray(values - 4 * (abs(level[0]) + self.estimates.noise[0]) * gaps)

    def ranked(self, drafts: list[Draft]) -> list[Draft]:
        """Those that open too many outputs with one added word come last."""
        if not drafts:
            return []
        utilities = self.utility(self.estimates.predict(drafts))
        return [drafts[i] for i in np.lexsort([-utilities, np.array(self.stock_openers(drafts))])]

    def stock_openers(self, drafts: list[Draft]) -> list[bool]:
        if (most := self.options.max_opening) is None:
            return [False] * len(drafts)
        groups = self.trials.outputs.groupby("prompt")
        tables = (groups.get_group(self.writer.write(draft)) for draft in drafts)
        # One of a few outputs is no habit.
        return [stock_openings(table).mean() > most + 1 / len(table) for table in tables]

    def proven(self) -> list[Draft]:
        """Those that have met at least half as many rows as the best-tried tenth."""
        counts = self.distinct_outputs()["prompt"].value_counts(sort=False)
        enough = min(counts.quantile(0.9), 4 * ROWS * self.samples) / 2 + 1e-9
        return [self.drafts[text] for text in counts.index[counts >= enough]]

    def finalists(self, budget: int) -> list[Draft]:
        """The best, and with several rewards up to three more that add most to the front."""
        ranked = self.ranked(self.proven()) or self.leaders
        task = self.job.task
        samples = task.model.pretrained() and not self.greedy
        has_cost = any(
            "prompts" in extras(r) and not getattr(r, "is_guard", False)
            for r in task.rewards.values()
        )
        each = VALIDATION if samples and not has_cost else min(len(self.job.validation), 16)
        count = min(budget // (VALIDATION_SHARE - 1) // each - len(self.job.starting_prompts), 4)
        if len(self.goal.names) == 1 or count < 2:
            return ranked[:1]
        stock = self.stock_openers(ranked)
        allowed = [draft for draft, bad in zip(ranked, stock, strict=True) if not bad] or ranked
        best = allowed[0]  # with fewer examples it costs less
        allowed += [best._replace(examples=best.examples[n:]) for n in range(1, len(best.examples))]
        means = self.estimates.predict(allowed)[:, 1:].clip(0, 1)
        chosen, origin = [0], np.zeros(means.shape[1])

        def volume_with(other: int) -> float:
            return float(moocore.hypervolume(means[[*chosen, other]], ref=origin, maximise=True))

        for _ in range(count - 1):
            chosen.append(max(range(len(allowed)), key=volume_with))
        return [allowed[i] for i in dict.fromkeys(chosen)]
