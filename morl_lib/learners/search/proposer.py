"""The prompts that enter a race."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from morl_lib.goal import Goal, tchebycheff
from morl_lib.learners.job import Job
from morl_lib.learners.search.archive import Archive
from morl_lib.learners.search.fitting import Fitter
from morl_lib.learners.search.likelihood import Likelihood
from morl_lib.learners.search.options import Options
from morl_lib.learners.search.pool import REPEATS, Pool
from morl_lib.learners.search.scout import Scout
from morl_lib.learners.words import Words
from morl_lib.models.pretrained import load_tokenizer

RANDOM_POOL = 256  # tokens to start from, if there is no shortlist
SIDE_BETS = 8  # one bet in this many serves another trade-off, for the front
GROWTH = 3  # tokens that each source adds to the pool in a round


class Start(NamedTuple):
    """The random part of a bet."""

    prompt: str
    places: list[int]  # of its tokens, in the pool
    effects: np.ndarray  # [pool, objectives]
    goal: Goal
    order: np.ndarray  # in which its tokens are replaced


class Proposer:
    def __init__(
        self, options: Options, job: Job, rng: np.random.Generator, pool: Sequence[int]
    ) -> None:
        self.options, self.rng, model = options, rng, job.task.model.pretrained()
        vocabulary = model.pinned() if model else options.tokenizer
        self.words = Words(vocabulary, options.prompt_length, options.whole_words)
        self.fitter, self.scout = None, None
        if model and not (model.labels or job.task.columns):  # a scout reads plain text
            self.fitter = Fitter(Likelihood(model, job.task.template, self.words))
            self.scout = Scout(self.fitter, options.auditions, options.gradient_steps)
        self.pool = Pool(self.words, self.fitter)
        self.pool.admit(pool)
        if options.shortlist and not pool:
            tokenizer = load_tokenizer(options.tokenizer)
            chosen = options.shortlist.build(
                job.task, job.train, tokenizer, job.max_samples, job.folder
            )
            self.pool.admit(self.words.among([tokenizer.decode(chosen)]))
        if not self.pool.tokens:
            self.pool.admit(rng.permutation(self.words.allowed).tolist(), RANDOM_POOL)
        self.archive = Archive(job, options.trial_outputs, self.pool)

    def propose(self, leaders: list[str], scouting: bool) -> list[str]:
        """The leaders, and then what a scout suggests, the archive's bets and random prompts."""
        count, suggested, bets = self.options.candidates, [], []
        if len(self.archive.scored):
            suggested = self.grow(leaders, scouting)[: count // 2]
            bets = self.bets(leaders, 2 * count)
        return distinct(leaders, suggested, bets, self.dealt(2 * count))[:count]

    def dealt(self, count: int) -> list[str]:
        """Random prompts, which use every token before they use any twice."""
        tokens, length = self.pool.tokens, self.words.length
        decks = [self.rng.permutation(tokens) for _ in range(count * length // len(tokens) + 1)]
        hands = np.concatenate(decks)[: count * length].reshape(count, length)
        return self.words.write(hands.tolist())

    def grow(self, leaders: list[str], scouting: bool) -> list[str]:
        """Let new tokens into the pool. Returns a scout's prompts, if one went out."""
        archive, words, rng = self.archive, self.words, self.rng
        known, targets = words.within(leaders[:2]) or self.pool.tokens, archive.targets()
        others = self.fitter.nearest(known) if self.fitter else rng.permutation(words.allowed)
        archive.admit(list(map(int, others)), GROWTH)
        archive.admit(words.among(targets["output"]), GROWTH)
        if not (self.scout and scouting and len(targets)):
            return []
        suggested = self.scout.suggest(words.parent(leaders[0], known, rng), known, targets, rng)
        archive.admit(words.within(suggested))
        return suggested

    def bets(self, leaders: list[str], count: int) -> list[str]:
        """Thompson sampling: each prompt is the best under one draw of the tokens' effects.

        The draws are shrunk by various amounts, so that some bets are cautious.
        """
        archive, tokens = self.archive, np.array(self.pool.tokens)
        effects, rewards, *_ = archive.beliefs
        starts = [self.start(leaders, number % SIDE_BETS == 0) for number in range(1, count + 1)]
        means = effects.predict(rewards, [start.prompt for start in starts])
        best = np.empty((count, self.words.length), int)
        main = [bet for bet, start in enumerate(starts) if start.goal is archive.goal]
        for bets in [main, *([bet] for bet in range(count) if bet not in main)]:
            best[bets] = climb([starts[bet] for bet in bets], means[bets], archive.samples)
        return self.words.write(tokens[best].tolist())

    def start(self, leaders: list[str], is_side_bet: bool) -> Start:
        rng, tokens = self.rng, self.pool.tokens
        effects, rewards, *_ = self.archive.beliefs
        error = rng.uniform(0.3, 1) * effects.sample_posterior(rewards, rng)
        leader = leaders[rng.integers(len(leaders))]
        parent = self.words.parent(leader, tokens, rng)
        places = [self.pool.places.get(token, 0) for token in parent]
        [prompt] = self.words.write([[tokens[place] for place in places]]) or [leader]
        goal = self.other_goal() if is_side_bet else self.archive.goal
        return Start(prompt, places, rewards.tokens + error, goal, rng.permutation(len(places)))

    def other_goal(self) -> Goal:
        names = self.archive.goal.names
        method = tchebycheff(self.rng.dirichlet(np.ones(len(names))).tolist())
        return Goal(names, method, method, floors={})


def climb(starts: list[Start], means: np.ndarray, samples: int) -> np.ndarray:
    """Replace each token in turn with the pool's best, for starts that have the same goal.

    From their mean rewards `[starts, objectives]` to places in the pool, `[starts, tokens]`.
    """
    goal, each = starts[0].goal, np.arange(len(starts))
    places = np.array([start.places for start in starts])
    effects = np.array([start.effects for start in starts])
    counts = np.array([np.bincount(row, minlength=effects.shape[1]) for row in places])
    for index in np.array([start.order for start in starts]).T:
        old = places[each, index]
        counts[each, old] -= 1
        gains = ((counts + 1) ** REPEATS - counts**REPEATS)[..., None] * effects
        options = means[:, None] + gains - gains[each, old, None]
        places[each, index] = new = goal.order(goal.guess(options, samples), options)[:, 0]
        counts[each, new] += 1
        means = options[each, new]
    return places


def distinct(*groups: list[str]) -> list[str]:
    return list(dict.fromkeys(prompt for group in groups for prompt in group))
