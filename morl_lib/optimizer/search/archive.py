"""The rewards of every output that a search has scored, and what they say about prompts."""

from collections.abc import Iterable
from functools import cached_property
from typing import NamedTuple

import numpy as np
import pandas as pd

from morl_lib.optimizer.racing import widen_front
from morl_lib.optimizer.search.effects import Effects, Fit, TokenPool
from morl_lib.runs.goal import Goal, is_separable
from morl_lib.runs.task import Task


class Posterior(NamedTuple):
    effects: Effects
    rewards: Fit
    ratio: float  # of prompts' values to the guesses from their mean rewards
    missed: Fit  # what those guesses miss


class Archive:
    """A *trial* is one prompt on one input, with `samples` outputs.

    A regression gives each prompt's mean rewards. So prompts that met different inputs can be
    compared, a lucky one is shrunk toward its relatives, and an untried one has an estimate too.
    A prompt's value is guessed from those means, and a second regression corrects the guess.
    """

    def __init__(self, task: Task, goal: Goal, samples: int, pool: TokenPool) -> None:
        self.task = task
        self.goal = goal
        self.samples = samples
        self.pool = pool
        self.scored = pd.DataFrame()
        self.noises = np.empty(0, int)
        self.values = np.empty(0)  # of each trial, under the method
        self.written = pd.DataFrame()  # the outputs that may become targets, with their texts

    def add(self, scored: pd.DataFrame) -> None:
        """Add the outputs of one rung."""
        # An input that comes up again has other noise, even in the same rung.
        turn = scored.groupby(["prompt", "row"]).cumcount()
        self.noises = np.append(self.noises, len(self.scored) + turn)
        self.values = np.append(self.values, scored["value"].to_numpy()[:: self.samples])
        rewards = scored[["prompt", "row", *self.goal.names]]
        self.scored = pd.concat([self.scored, rewards], ignore_index=True)
        self.written = pd.concat([self.written, scored[scored["output"] != ""]], ignore_index=True)
        if is_separable(self.goal.method):  # an output that is beaten once stays beaten
            self.written = self.best_outputs().sort_index()
        self.admit(self.pool.words.within(scored["prompt"].unique()))

    def admit(self, tokens: Iterable[int], most: int | None = None) -> None:
        self.pool.admit(tokens, most)
        vars(self).pop("posterior", None)

    @cached_property
    def posterior(self) -> Posterior:
        trials = self.scored[["prompt", "row"]].assign(noise=self.noises)[:: self.samples]
        effects = Effects(trials, self.pool)
        rewards = self.task.tensor(self.scored, self.samples)
        fit = effects.fit(rewards.mean(1).numpy())
        values = self.values
        guesses = self.goal.guess(effects.predict(fit), self.samples)[effects.which]
        positive = all(side.any() and side.min() >= 0 for side in (values, guesses))
        ratio = values.sum() / guesses.sum() if positive else 1.0
        return Posterior(effects, fit, ratio, effects.fit((values - ratio * guesses)[:, None]))

    def estimate(self, prompts: list[str]) -> tuple[np.ndarray, np.ndarray]:
        """Each prompt's value `[prompts]` and mean rewards `[prompts, objectives]`."""
        effects, rewards, ratio, missed = self.posterior
        means = effects.predict(rewards, prompts).clip(0, 1)
        guesses = self.goal.guess(means, self.samples)
        return ratio * guesses + effects.predict(missed, prompts)[:, 0], means

    def prompts(self) -> list[str]:
        return list(self.scored["prompt"].unique()) if len(self.scored) else []

    def ranked(self, prompts: list[str]) -> list[str]:
        return [prompts[i] for i in self.goal.order(*self.estimate(prompts))] if prompts else []

    def has_met_floors(self, prompt: str) -> bool:
        rewards = self.scored.loc[self.scored["prompt"] == prompt, self.goal.names]
        return not self.goal.shortfall(rewards.mean().to_numpy())

    def widen(self, chosen: list[str], count: int) -> list[str]:
        """Add the prompts that most raise the hypervolume of `chosen`, up to `count` in all."""
        prompts = self.prompts()
        _, means = self.estimate(prompts)
        return [prompts[i] for i in widen_front(means, list(map(prompts.index, chosen)), count)]

    def best_outputs(self) -> pd.DataFrame:
        """Each input's best output so far, best first."""
        if self.written.empty:
            return self.written
        rewards = self.written[self.goal.names].to_numpy()
        order = self.goal.order(self.goal.guess(rewards, self.samples), rewards)
        first = ~self.written["row"].iloc[order].duplicated()
        return self.written.iloc[order[first]]

    def targets(self) -> pd.DataFrame:
        """For the better half of the inputs, the reference, or else the best output so far.

        A reference is the safer: an output favours the prompt that drew it, whose words it echoes.
        """
        best = self.best_outputs()
        best = best[: (len(best) + 1) // 2]
        return best.assign(output=best.get("reference", best["output"])).query("output != ''")
