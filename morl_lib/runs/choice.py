"""Which of the validated prompts is a run's result."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from morl_lib.runs.goal import Goal
from morl_lib.runs.prompt import Prompt
from morl_lib.runs.task import CUT_OFF, FEEDBACK, REFUSED, TOKENS

Key = tuple[int, str]  # the step at which a prompt was validated, and its text


@dataclass(frozen=True)
class Validated:
    prompt: Prompt
    step: int
    rewards: Tensor
    """`[rows, samples, objectives]`, on the first `rows` validation rows."""
    tokens: np.ndarray
    """The tokens that the model read for each output."""
    cut_off: np.ndarray
    is_refused: bool
    """Whether a server refused every one of its texts."""

    @property
    def rows(self) -> int:
        return len(self.rewards)


class Choice:
    """The validated prompts. Only those that were scored on the most rows compete."""

    def __init__(self, goal: Goal, labels: np.ndarray | None = None) -> None:
        """`labels` has each validation row's label, if the method balances labels."""
        self.goal = goal
        self.labels = labels
        self.candidates: dict[Key, Validated] = {}
        self.deficits: dict[str, float] = {}  # each prompt's total lag in training score

    def add(self, prompt: Prompt, step: int, scored: pd.DataFrame) -> Validated:
        """Add a prompt's outputs on its next validation rows."""
        rewards = torch.tensor(scored[self.goal.names].to_numpy())
        rewards = rewards.reshape(scored["row"].nunique(), -1, len(self.goal.names))
        details = scored.reindex(columns=[TOKENS, CUT_OFF]).to_numpy(float)
        is_refused = FEEDBACK in scored and bool((scored[FEEDBACK] == REFUSED).all())
        known = self.candidates.get((step, str(prompt)))
        if known:
            is_refused &= known.is_refused
            rewards = torch.cat([known.rewards, rewards])
            details = np.vstack([np.column_stack([known.tokens, known.cut_off]), details])
        candidate = Validated(prompt, step, rewards, details[:, 0], details[:, 1], is_refused)
        self.candidates[step, str(prompt)] = candidate
        return candidate

    def rows(self, step: int, prompt: str) -> int:
        known = self.candidates.get((step, str(prompt)))
        return known.rows if known else 0

    def complete(self) -> list[Validated]:
        """The candidates that were scored on the most rows, less any that the server refuses."""
        candidates = list(self.candidates.values())
        candidates = [each for each in candidates if not each.is_refused] or candidates
        most = max((candidate.rows for candidate in candidates), default=0)
        return [candidate for candidate in candidates if candidate.rows == most]

    def best(self, among: list[Validated] | None = None) -> Validated | None:
        """The best of `among`, which by default are the complete ones with no nearest examples.

        A starting prompt wins unless one beats it on validation alone. Training scores only
        choose among those that do.
        """
        if among is None:
            among = [candidate for candidate in self.complete() if not candidate.prompt.nearest]
        start = self.highest([candidate for candidate in among if not candidate.step])
        learned = [candidate for candidate in among if candidate.step]
        if start:
            learned = [each for each in learned if self.highest([start, each]) is each]
        return self.highest(learned, self.penalty) or start

    def highest(
        self, candidates: list[Validated], penalty: Callable[[Validated], float] = lambda _: 0
    ) -> Validated | None:
        """The best of them. A tie goes to the later, unless the earlier is a starting prompt.

        Each is compared only with the best so far. A user's method may score prompts relative to
        each other, and a new prompt must not revive a loser, whose policy is no longer kept.
        """
        best = None
        for candidate in candidates:
            if best is None:
                best = candidate
                continue
            pair = [candidate, best] if best.step else [best, candidate]  # the first wins a tie
            values = self.values(pair) - list(map(penalty, pair))
            means = np.array([each.rewards.mean((0, 1)).numpy() for each in pair])
            # The mean reward settles equal values, such as products of 0.
            overall = np.array([each.rewards.mean().item() for each in pair])
            best = pair[self.goal.order(values, means, tiebreak=overall)[0]]
        return best

    def values(self, candidates: list[Validated]) -> np.ndarray:
        """Each prompt's value under `choose_by`: over its rows, or over the labels' means."""
        rewards = torch.stack([each.rewards for each in candidates])
        if self.labels is None:
            return self.goal.choice_values(rewards).mean(1).numpy()
        products = rewards.prod(-1).mean(-1).numpy()
        labels = self.labels[: candidates[0].rows]
        return self.goal.label_values(products, labels, self.goal.choose_by)

    def penalty(self, candidate: Validated) -> float:
        """A penalty for a low training score. It shrinks as validation rows are added."""
        trials = len(candidate.tokens) / self.goal.samples
        return self.deficits.get(candidate.prompt, 0) / trials

    def ranked(self) -> list[Validated]:
        """The complete candidates, the best first."""
        left = self.complete()
        ranked = []
        while best := self.best(left):
            ranked.append(best)
            left = [candidate for candidate in left if candidate is not best]
        return ranked

    def meets_floors(self, candidate: Validated) -> bool:
        return not self.goal.shortfall(candidate.rewards.mean((0, 1)).numpy())

    def summary(self, candidate: Validated) -> dict[str, Any]:
        """What `result.json` keeps of a candidate."""
        tokens = candidate.tokens.mean()
        return candidate.prompt.saved() | {
            "step": candidate.step,
            "outputs": len(candidate.tokens),
            "tokens": None if np.isnan(tokens) else float(tokens),
            "cut_off": float(np.nan_to_num(candidate.cut_off).mean()),
        }
