"""Every output that a search has scored, and what they say about prompts."""

from collections.abc import Callable, Iterable, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import moocore
import numpy as np
import pandas as pd
import torch
from scipy import sparse
from scipy.sparse.linalg import lsqr

from morl_lib.job import Job
from morl_lib.methods import hvi

# How much an effect is expected to vary, against the noise of one trial.
SPREAD = {"input": 1.0, "prompt": 0.15, "token": 0.1}
# A product of rewards is mostly luck, so it takes more trials to move than one reward does.
DAMPING = {"rewards": 0.7, "value": 2.0}

Effect = tuple[Any, ...]


class Fit(NamedTuple):
    level: np.ndarray  # [targets]: on an average input
    effects: np.ndarray  # [columns, targets]


class Archive:
    """A *trial* is one prompt on one input, with `samples` outputs.

    Ridge regression splits each of a trial's rewards into effects of the input, of each token and
    of the whole prompt. So prompts that met different inputs can be compared, a lucky one is shrunk
    toward its relatives, and an untried one has an estimate too. A prompt's value is guessed from
    its mean rewards, and a second regression corrects the guess.
    """

    def __init__(self, job: Job, samples: int, tokens: Callable[[str], Sequence[int]]) -> None:
        self.job, self.goal, self.samples, self.tokens = job, job.goal, samples, tokens
        self.scored = pd.DataFrame()
        self.columns: dict[Effect, int] = {}

    def add(self, scored: pd.DataFrame) -> None:
        self.scored = pd.concat([self.scored, scored], ignore_index=True)
        for effect in [("input", row) for row in scored["row"].unique()]:
            self.columns.setdefault(effect, len(self.columns))
        for effect in [e for prompt in scored["prompt"].unique() for e in self.effects(prompt)]:
            self.columns.setdefault(effect, len(self.columns))
        vars(self).pop("fits", None)

    def effects(self, prompt: str) -> list[Effect]:
        """A token's second use has its own effect, since repeating it may add nothing."""
        tokens = self.tokens(prompt)
        uses = [("token", token, tokens[:i].count(token)) for i, token in enumerate(tokens)]
        return [("prompt", prompt), *uses]

    def design(self, rows: list[list[Effect]]) -> Any:
        """A sparse matrix `[rows, columns]`, scaled so that one penalty suits all effects."""
        known = [(i, e) for i, effects in enumerate(rows) for e in effects if e in self.columns]
        places = [i for i, _ in known], [self.columns[effect] for _, effect in known]
        spreads = [SPREAD[effect[0]] for _, effect in known]
        return sparse.csr_array((spreads, places), shape=(len(rows), len(self.columns)))

    def regress(self, targets: np.ndarray, damping: float) -> Fit:
        """For `targets`, a row of numbers for each trial."""
        trials = self.scored[:: self.samples]
        which, prompts = trials["prompt"].factorize()
        inputs = self.design([[("input", row)] for row in trials["row"]])
        design = self.design(list(map(self.effects, prompts)))[which] + inputs
        means = targets.mean(0)
        effects = np.column_stack([lsqr(design, y, damp=damping)[0] for y in (targets - means).T])
        return Fit(means + (inputs @ effects)[~trials["row"].duplicated()].mean(0), effects)

    def predict(self, fit: Fit, prompts: Iterable[str]) -> np.ndarray:
        return np.asarray(fit.level + self.design(list(map(self.effects, prompts))) @ fit.effects)

    def guess(self, fit: Fit, prompts: Iterable[str]) -> tuple[np.ndarray, np.ndarray]:
        """The value that each prompt would have if all its outputs were average, and its means."""
        means = self.predict(fit, prompts).clip(0, 1)
        return self.goal.reward(torch.from_numpy(means)[:, None]).numpy(), means

    @cached_property
    def fits(self) -> tuple[Fit, float, Fit]:
        """The rewards' fit, the ratio of values to guesses, and the fit of what guesses miss."""
        rewards = self.job.task.tensor(self.scored, self.samples)
        of_rewards = self.regress(rewards.mean(1).numpy(), DAMPING["rewards"])
        which, prompts = self.scored["prompt"][:: self.samples].factorize()
        values = self.goal.reward(rewards).numpy()
        guesses = self.guess(of_rewards, prompts)[0][which]
        ratio = values.sum() / guesses.sum() if guesses.any() else 1.0
        missed = values - ratio * guesses
        return of_rewards, ratio, self.regress(missed[:, None], DAMPING["value"])

    def estimate(self, prompts: list[str]) -> tuple[np.ndarray, np.ndarray]:
        """Each prompt's value `[prompts]` and mean rewards `[prompts, objectives]`."""
        of_rewards, ratio, of_missed = self.fits
        guesses, means = self.guess(of_rewards, prompts)
        return ratio * guesses + self.predict(of_missed, prompts)[:, 0], means

    def prompts(self) -> list[str]:
        return list(self.scored["prompt"].unique())

    def ranked(self, prompts: list[str]) -> list[str]:
        return [prompts[i] for i in self.goal.order(*self.estimate(prompts))]

    def best_tokens(self, count: int) -> list[int]:
        """The `count` with the largest effect on each reward."""
        places = {i: effect[1] for effect, i in self.columns.items() if effect[0] == "token"}
        best = np.argsort(-self.fits[0].effects[list(places)], axis=0, kind="stable")[:count]
        return np.array(list(places.values()), dtype=int)[best].ravel().tolist()

    def has_met_floors(self, prompt: str) -> bool:
        rewards = self.scored.loc[self.scored["prompt"] == prompt, self.goal.names]
        return not self.goal.shortfall(rewards.mean().to_numpy())

    def widen(self, chosen: list[str], count: int) -> list[str]:
        """Add the prompts that most raise the hypervolume of `chosen`, up to `count` in all."""
        prompts = self.prompts()
        _, means = self.estimate(prompts)
        members = list(map(prompts.index, chosen))
        front = np.flatnonzero(moocore.is_nondominated(means, maximise=True)).tolist()

        def volume_with(other: int) -> float:
            return hvi(torch.from_numpy(means[[*members, other]])[None]).item()

        while len(members) < count and (others := [i for i in front if i not in members]):
            members.append(max(others, key=volume_with))
        return [prompts[i] for i in members]

    def targets(self) -> pd.DataFrame:
        """For the better half of the inputs, the reference, or else the best output so far.

        A reference is the safer: an output favours the prompt that drew it, whose words it echoes.
        """
        written = self.scored[self.scored["output"] != ""]
        if written.empty:
            return written
        rewards = self.job.task.tensor(written, 1)
        order = self.goal.order(self.goal.reward(rewards).numpy(), rewards[:, 0].numpy())
        best = written.iloc[order].drop_duplicates("row")
        best = best[: (len(best) + 1) // 2]
        return best.assign(output=best.get("reference", best["output"])).query("output != ''")
