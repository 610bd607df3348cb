"""The prompts that enter a race."""

from typing import NamedTuple

import numpy as np
import pandas as pd

from morl_lib.goal import Goal, tchebycheff
from morl_lib.learners.search.archive import Archive
from morl_lib.learners.search.effects import REPEATS
from morl_lib.learners.search.scout import Scout
from morl_lib.learners.trials import Trials

OTHER_TRADE_OFFS = 8  # one Thompson sample in this many serves another trade-off, for the front
GROWTH = 3  # tokens that each source adds to the pool in a round
LEAST_ERROR = 0.3  # the share of a posterior draw that the most cautious sample takes


class Start(NamedTuple):
    """The random part of a Thompson sample."""

    prompt: str
    places: list[int]  # of its tokens, in the pool
    effects: np.ndarray  # [pool, objectives]
    goal: Goal
    order: np.ndarray  # in which its tokens are replaced


class Proposer:
    def __init__(self, archive: Archive, scout: Scout | None, trials: Trials) -> None:
        self.archive = archive
        self.pool = archive.pool
        self.words = archive.pool.words
        self.scout = scout
        self.trials = trials
        self.rng = trials.rng

    def propose(self, leaders: list[str], count: int, scouting: bool) -> list[str]:
        """The leaders, and then a scout's prompts, Thompson samples and random prompts."""
        scouted: list[str] = []
        sampled: list[str] = []
        if leaders and self.archive.prompts():
            known = self.words.within(leaders[:2]) or self.pool.tokens
            targets = self.archive.targets()
            self.grow_pool(known, targets)
            if scouting:
                scouted = self.scouted(leaders[0], known, targets)[: count // 2]
            sampled = self.thompson_samples(leaders, 2 * count)
        return distinct(leaders, scouted, sampled, self.random_prompts(2 * count))[:count]

    def random_prompts(self, count: int) -> list[str]:
        """They use every token before they use any twice."""
        tokens = self.pool.tokens
        needed = count * self.words.length
        shuffles = [self.rng.permutation(tokens) for _ in range(needed // len(tokens) + 1)]
        return self.words.write(np.concatenate(shuffles)[:needed].reshape(count, -1).tolist())

    def grow_pool(self, known: list[int], targets: pd.DataFrame) -> None:
        embeddings = self.pool.embeddings
        others = (
            embeddings.nearest(known) if embeddings else self.rng.permutation(self.words.allowed)
        )
        self.archive.admit(map(int, others), GROWTH)
        self.archive.admit(self.words.among(targets["output"]), GROWTH)

    def scouted(self, leader: str, known: list[int], targets: pd.DataFrame) -> list[str]:
        """Its answer is remembered, since it takes the model a minute."""
        scout = self.scout
        if not (scout and len(targets)):
            return []
        start = self.words.parent(leader, known, self.rng)
        rng = np.random.default_rng(self.rng.integers(2**62))
        untried = scout.untried_tokens(known)
        prompts: list[str] = self.trials.remember(
            lambda: scout.suggest(start, untried, targets, rng)
        )
        self.archive.admit(self.words.within(prompts))
        return prompts

    def thompson_samples(self, leaders: list[str], count: int) -> list[str]:
        """Each is the best prompt under one draw of the tokens' effects."""
        archive = self.archive
        posterior = archive.posterior
        starts = [self.start(leaders, n % OTHER_TRADE_OFFS == 0) for n in range(1, count + 1)]
        means = posterior.effects.predict(posterior.rewards, [start.prompt for start in starts])
        best = np.empty((count, self.words.length), int)
        main = [number for number, start in enumerate(starts) if start.goal is archive.goal]
        for group in [main, *([number] for number in range(count) if number not in main)]:
            best[group] = climb([starts[number] for number in group], means[group], archive.samples)
        return self.words.write(np.array(self.pool.tokens)[best].tolist())

    def start(self, leaders: list[str], is_other_trade_off: bool) -> Start:
        rng = self.rng
        tokens = self.pool.tokens
        posterior = self.archive.posterior
        error = rng.uniform(LEAST_ERROR, 1) * posterior.effects.sample_error(posterior.rewards, rng)
        leader = leaders[rng.integers(len(leaders))]
        parent = self.words.parent(leader, tokens, rng)
        places = [self.pool.places.get(token, 0) for token in parent]
        [prompt] = self.words.write([[tokens[place] for place in places]]) or [leader]
        goal = self.other_goal() if is_other_trade_off else self.archive.goal
        effects = posterior.rewards.tokens + error
        return Start(prompt, places, effects, goal, rng.permutation(len(places)))

    def other_goal(self) -> Goal:
        names = self.archive.goal.names
        method = tchebycheff(self.rng.dirichlet(np.ones(len(names))).tolist())
        return Goal(names, method, method, floors={})


def climb(starts: list[Start], means: np.ndarray, samples: int) -> np.ndarray:
    """Replace each token in turn with the pool's best, for starts that have the same goal.

    From their mean rewards `[starts, objectives]` to places in the pool, `[starts, tokens]`.
    """
    goal = starts[0].goal
    each = np.arange(len(starts))
    places = np.array([start.places for start in starts])
    effects = np.array([start.effects for start in starts])
    counts = np.array([np.bincount(row, minlength=effects.shape[1]) for row in places])
    for index in np.array([start.order for start in starts]).T:
        old = places[each, index]
        counts[each, old] -= 1
        gains = ((counts + 1) ** REPEATS - counts**REPEATS)[..., None] * effects
        options = means[:, None] + gains - gains[each, old, None]
        new = goal.order(goal.guess(options, samples), options)[:, 0]
        places[each, index] = new
        counts[each, new] += 1
        means = options[each, new]
    return places


def distinct(*groups: list[str]) -> list[str]:
    return list(dict.fromkeys(prompt for group in groups for prompt in group))
