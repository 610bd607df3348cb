"""Scores drafts against each other, and ranks them by all the outputs so far."""

import moocore
import numpy as np
import pandas as pd

from morl_lib.data.rows import has_labels
from morl_lib.learners.compose.drafts import Draft, Writer
from morl_lib.learners.compose.estimates import Estimates, row_weights
from morl_lib.learners.trials import Trials
from morl_lib.rewards.guards import stock_openings

PROVEN = 12  # rows that a leader must have met more than, if the budget allows
# It aims above a floor by this many times one output's noise, for the luck of the winner and of a
# validation on other inputs. A prompt that validation finds below a floor loses to any above it.
MARGIN = 0.4


class Race:
    """Budgets are counted in trials: one draft on one row, with the method's number of samples."""

    def __init__(self, trials: Trials, writer: Writer, max_opening: float | None) -> None:
        self.trials, self.writer, self.max_opening, self.goal = (
            trials,
            writer,
            max_opening,
            trials.goal,
        )
        self.greedy, self.samples = trials.task.model.is_greedy(), trials.goal.samples
        self.drafts: dict[str, Draft] = {}  # all that have been scored, by their text
        self.rows = trials.train[:0]

    def take(self, trials: Trials) -> None:
        """Start on a budget. Rows must recur for their effects to be known, so few are used."""
        self.trials, rows = trials, trials.train.drop_duplicates("input").drop(self.rows.index)
        wanted = max(self.left // 12, 32) - len(self.rows)
        new = rows.sample(int(np.clip(wanted, 0, len(rows))), random_state=trials.rng)
        self.rows = pd.concat([self.rows, new])

    @property
    def left(self) -> int:
        return self.trials.left // self.samples

    def run(self, drafts: list[Draft], budget: int) -> list[Draft]:
        """Score drafts on rows that none of them has as an example, and rank them."""
        budget = min(budget, self.left)
        field = dict(list({self.writer.write(draft): draft for draft in drafts}.items())[:budget])
        if not field:
            return []
        shown = {example.input for draft in field.values() for example in draft.examples}
        rows, outputs = self.rows[~self.rows["input"].isin(shown)], self.trials.outputs
        weights, count = row_weights(outputs, rows["row"]), budget // len(field)
        if self.greedy:  # a second output says nothing new
            met = outputs[outputs["prompt"].isin(field)].groupby("row")["prompt"].nunique()
            unmet = 1 - met.reindex(rows["row"], fill_value=0).to_numpy() / len(field)
            weights = weights * unmet**2
            count = min(count, int(np.count_nonzero(weights)))
        if count and len(rows):
            self.trials.score(list(field), self.choose(rows, weights, count), self.samples)
            self.drafts = field | self.drafts
            targets = ["value", *self.goal.names]
            self.estimates = Estimates(self.distinct_outputs(), self.drafts, targets, self.greedy)
        return self.rank([draft for text, draft in field.items() if text in self.drafts])

    def choose(self, rows: pd.DataFrame, weights: np.ndarray, count: int) -> list[int]:
        """Rows, drawn by weight. Labels take turns, or a prompt could win by favouring one."""
        rng, chances, useful = (
            self.trials.rng,
            weights / weights.sum(),
            int(np.count_nonzero(weights)),
        )
        if count > useful or not has_labels(self.rows):
            return list(rng.choice(rows.index, count, replace=count > useful, p=chances))
        labels = rows["reference"][rng.choice(rows.index, useful, replace=False, p=chances)]
        turns = labels.groupby(labels).cumcount() / labels.map(labels.value_counts())
        return list(turns.sort_values(kind="stable").index[:count])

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
        floors = self.goal.floor_values()
        aims = np.minimum(floors + MARGIN * self.estimates.noise[1:], 1)
        gaps = (aims - means)[:, floors > 0].clip(min=0).sum(1)
        return np.asarray(values - 4 * (abs(level[0]) + self.estimates.noise[0]) * gaps)

    def rank(self, drafts: list[Draft]) -> list[Draft]:
        """Those that open too many outputs with one added word come last."""
        if not drafts:
            return []
        utilities = self.utility(self.estimates.predict(drafts))
        return [drafts[i] for i in np.lexsort([-utilities, np.array(self.stock_openers(drafts))])]

    def stock_openers(self, drafts: list[Draft]) -> list[bool]:
        if (most := self.max_opening) is None:
            return [False] * len(drafts)
        groups = self.trials.outputs.groupby("prompt")
        tables = (groups.get_group(self.writer.write(draft)) for draft in drafts)
        # One of a few outputs is no habit.
        return [stock_openings(table).mean() > most + 1 / len(table) for table in tables]

    def best(self) -> list[Draft]:
        """Of those that have met enough rows, the best first."""
        counts = self.distinct_outputs()["prompt"].value_counts(sort=False)
        enough = min(counts.quantile(0.9) / 2, PROVEN * self.samples)
        return self.rank([self.drafts[text] for text in counts.index[counts > enough]])

    def front(self, ranked: list[Draft], count: int) -> list[Draft]:
        """The first, and those that add most to the hypervolume, up to `count` in all."""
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
