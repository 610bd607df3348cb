"""Scores drafts against each other, and ranks them: for the best prompt, or for the front."""

from collections import defaultdict
from collections.abc import Callable

import moocore
import numpy as np
import pandas as pd

from morl_lib.optimizer.compose.drafts import Draft, Writer
from morl_lib.optimizer.compose.estimates import Estimates
from morl_lib.optimizer.racing import widen_front
from morl_lib.optimizer.trials import Trials
from morl_lib.rewards.guards import stock_openings
from morl_lib.runs.rows import has_labels, row_keys

Merit = Callable[[list[Draft], np.ndarray], np.ndarray]  # of drafts, given their estimates

TRIALS_PER_ROW = 8  # rows must recur for their effects to be known, so no more are used
FEWEST_ROWS = 32
PRIOR_TRIALS = 3  # the weight of the prior on a row's variance, in trials
PROVEN = 12  # rows that a leader must have met more than, if the budget allows
WELL_TRIED = 0.9  # on a smaller budget, it needs half the rows of the draft at this quantile
# The search aims above a floor by this many times one trial's noise. The winner's estimate is
# biased upward, validation has noise of its own, and a prompt that falls below a floor there loses.
FLOOR_MARGIN = 0.4
FLOOR_PENALTY = 4  # for each unit below that aim, in units of a typical value
TOKEN_PRICE = 0.005  # of one trial's noise, which a prompt of twice the tokens must gain
TRIAL_WORTH = 1 / 2  # against one in validation, since the leader was chosen on its own trials
FRONT_SIZE = 6  # drafts that stand for the front while it is searched
GAIN_WEIGHT = 100  # of the volume that a draft adds to the front, against its own volume
LEAST_REWARD = 0.01  # on the front, so that one reward of 0 does not hide the others


class Race:
    """The drafts' scores. Budgets here are in *trials*: one draft on one row."""

    def __init__(self, trials: Trials, writer: Writer, max_opening: float | None) -> None:
        self.trials = trials
        self.writer = writer
        self.max_opening = max_opening
        self.goal = trials.goal
        self.is_greedy = trials.task.model.is_greedy()
        self.samples = trials.goal.samples
        self.estimates = Estimates(1 + len(self.goal.names))
        self.drafts: dict[str, Draft] = {}  # all that have been scored, by their text
        self.met: dict[Draft, set[int]] = defaultdict(set)
        self.keys = row_keys(trials.train).to_numpy()
        self.labels = trials.train["reference"] if has_labels(trials.train) else None
        self.shuffled = trials.rng.permutation(len(trials.train))
        self.rows = self.shuffled[:0]  # the positions in `train` that are in use
        self.moments = np.zeros((3, len(trials.train)))  # of each row's values: count, sum, squares

    @property
    def left(self) -> int:
        return self.trials.left // self.samples

    def take_rows(self) -> None:
        """Take as many rows into use as a new budget can score several times."""
        wanted = max(self.left // TRIALS_PER_ROW, FEWEST_ROWS, len(self.rows))
        self.rows = self.shuffled[:wanted]

    def run(self, drafts: list[Draft], budget: int, merit: Merit | None = None) -> list[Draft]:
        """Score drafts on the same rows, as far as each may meet them, and rank them."""
        budget = min(budget, self.left)
        drafts = list(dict.fromkeys(drafts))[: max(budget, 0)]
        order = self.draw_rows().tolist()
        pairs = [
            (draft, turn, position)
            for draft in drafts
            for turn, position in self.rows_for(draft, order, budget // len(drafts))
        ]
        if pairs:
            self.score(*map(list, zip(*pairs, strict=True)))
        return self.rank([draft for draft in drafts if self.estimates.count(draft)], merit)

    def rows_for(self, draft: Draft, order: list[int], count: int) -> list[tuple[int, int]]:
        """A draft's next rows: none that it shows, and on a greedy model none that it has met."""
        shown = {example.key for example in draft.examples}
        met = self.met[draft] if self.is_greedy else set()
        passes = 1 if self.is_greedy else count // max(len(order) - len(shown), 1) + 1
        chosen: list[tuple[int, int]] = []
        for turn in range(passes * len(order)):
            position = order[turn % len(order)]
            if len(chosen) == count:
                break
            if position not in met and self.keys[position] not in shown:
                chosen.append((turn, position))
        return chosen

    def score(self, drafts: list[Draft], turns: list[int], positions: list[int]) -> None:
        prompts = [self.writer.write(draft) for draft in drafts]
        scored = self.trials.score_pairs(prompts, positions, turns, self.samples)
        targets = scored[["value", *self.goal.names]].to_numpy(float)
        values = targets.reshape(len(drafts), self.samples, -1).mean(1)
        self.drafts |= zip(prompts, drafts, strict=True)
        for draft, position in zip(drafts, positions, strict=True):
            self.met[draft].add(position)
        for power, totals in enumerate(self.moments):
            np.add.at(totals, positions, values[:, 0] ** power)
        noises = None if self.is_greedy else np.array(turns)
        self.estimates.add(drafts, positions, noises, values)

    def draw_rows(self) -> np.ndarray:
        """All rows in use, in a random order that favours those on which drafts have differed.

        A row that all pass, or all fail, says little. Labels take turns, or a prompt could win by
        favouring one.
        """
        counts, sums, squares = self.moments[:, self.rows]
        spreads = (squares - sums**2 / counts.clip(min=1)).clip(min=0)
        usual = max(spreads.sum() / max(counts.sum(), 1), 1e-6)
        variances = (spreads + PRIOR_TRIALS * usual) / (counts + PRIOR_TRIALS)
        order = self.rows[np.argsort(-np.log(variances) - self.trials.rng.gumbel(size=len(counts)))]
        if self.labels is None:
            return np.asarray(order)
        labels = self.labels.iloc[order]
        progress = labels.groupby(labels).cumcount() / labels.map(labels.value_counts())
        return np.asarray(order[np.argsort(progress.to_numpy(), kind="stable")])

    def utility(self, drafts: list[Draft], predicted: np.ndarray) -> np.ndarray:
        """Each draft's estimated value, less penalties for its tokens and for missing a floor.

        Half of the value is guessed from the mean rewards, which are less noisy than their product.
        """
        level = self.estimates.level
        noise = self.estimates.noise
        means = predicted[:, 1:]
        usual, *guesses = self.goal.guess(np.vstack([level[1:], means]), self.samples)
        ratio = min(level[0] / usual, 1) if min(level[0], usual) > 0 else 1
        values = (predicted[:, 0] + ratio * np.array(guesses)) / 2

        floors = self.goal.floor_values()
        aims = np.minimum(floors + FLOOR_MARGIN * noise[1:], 1)
        shortfall = (aims - means)[:, floors > 0].clip(min=0).sum(1)
        value_scale = abs(level[0]) + noise[0]
        price = TOKEN_PRICE * noise[0] * np.log2(1 + self.tokens(drafts))
        return np.asarray(values - price - FLOOR_PENALTY * value_scale * shortfall)

    def tokens(self, drafts: list[Draft]) -> np.ndarray:
        return np.array([self.writer.tokens(draft) for draft in drafts])

    def rank(self, drafts: list[Draft], merit: Merit | None = None) -> list[Draft]:
        """Sort drafts by `merit`, by default utility. Those with a stock opening come last."""
        if not drafts:
            return []
        merits = (merit or self.utility)(drafts, self.estimates.predict(drafts))
        return [drafts[i] for i in np.lexsort([-merits, np.array(self.stock_openers(drafts))])]

    def gaps_to(self, leader: Draft, drafts: list[Draft]) -> np.ndarray:
        """How far each draft trails the leader, summed over as many trials as that is worth.

        One that did no worse on the rows that both have met does not trail.
        """
        both = [leader, *drafts]
        utilities = self.utility(both, self.estimates.predict(both))
        gaps = (utilities[0] - utilities[1:]).clip(min=0)
        leaders_values = self.values_by_row(leader)
        did_worse = [(self.values_by_row(draft) - leaders_values).sum() < 0 for draft in drafts]
        return np.asarray(TRIAL_WORTH * self.estimates.count(leader) * gaps * did_worse)

    def values_by_row(self, draft: Draft) -> pd.Series:
        outputs = self.trials.outputs
        own = outputs[outputs["prompt"] == self.writer.write(draft)]
        return own.groupby("position")["value"].mean()

    def stock_openers(self, drafts: list[Draft]) -> list[bool]:
        """Whether each draft opens more of its outputs with one added word than is allowed."""
        if self.max_opening is None:
            return [False] * len(drafts)
        groups = self.trials.outputs.groupby("prompt")
        tables = (groups.get_group(str(self.writer.write(draft))) for draft in drafts)
        # One of a few outputs is no habit.
        return [
            stock_openings(table).mean() > self.max_opening + 1 / len(table) for table in tables
        ]

    def without_stock_openers(self, drafts: list[Draft]) -> list[Draft]:
        pairs = zip(drafts, self.stock_openers(drafts), strict=True)
        return [draft for draft, is_opener in pairs if not is_opener]

    def proven(self) -> list[Draft]:
        """The drafts that have met enough rows, the best first."""
        if not self.drafts:
            return []
        many = float(np.quantile(self.estimates.counts, WELL_TRIED))
        enough = min(many / 2, PROVEN)
        drafts = self.estimates.numbers
        return self.rank([draft for draft in drafts if self.estimates.count(draft) > enough])

    def points(self, drafts: list[Draft], predicted: np.ndarray, best: Draft) -> np.ndarray:
        """`[drafts, rewards + 1]`: the mean rewards, and a cheapness that is ½ for `best`."""
        cheapness = 1 - self.tokens(drafts) / (2 * self.writer.tokens(best) + 1)
        return np.column_stack([predicted[:, 1:], cheapness]).clip(LEAST_REWARD, 1)

    def front(self, first: list[Draft], count: int = FRONT_SIZE) -> list[Draft]:
        """The drafts `first`, and those that add most hypervolume to them, `count` in all."""
        others = [draft for draft in self.estimates.numbers if draft not in first]
        drafts = [*first, *self.without_stock_openers(others)]
        points = self.points(drafts, self.cautious(drafts), first[0])
        return [drafts[place] for place in widen_front(points, list(range(len(first))), count)]

    def cautious(self, drafts: list[Draft]) -> np.ndarray:
        """The drafts' estimates, lowered for those that have met few rows and may be lucky."""
        counts = np.array([self.estimates.count(draft) for draft in drafts])
        errors = self.estimates.noise / np.sqrt(counts[:, None] + PROVEN)
        return np.asarray(self.estimates.predict(drafts) - errors / 2)

    def gain_over(self, front: list[Draft]) -> Merit:
        """A merit: the hypervolume that a draft adds to `front`, and in a tie its own volume."""

        def merit(drafts: list[Draft], predicted: np.ndarray) -> np.ndarray:
            known = self.points(front, self.estimates.predict(front), front[0])
            points = self.points(drafts, predicted, front[0])
            volume = moocore.Hypervolume(np.zeros(known.shape[1]), maximise=True)
            volumes = np.array([volume(np.vstack([known, point])) for point in points])
            return np.asarray(volumes + points.prod(1) / GAIN_WEIGHT)

        return merit

    def some_rows(self, count: int) -> pd.DataFrame:
        return self.trials.train.iloc[self.draw_rows()[:count]]
