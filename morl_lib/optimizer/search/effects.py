"""Bayesian linear regression of a trial's scores on its prompt's tokens."""

from collections.abc import Iterable, Sequence
from functools import cached_property
from itertools import chain, islice
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import scipy  # which imports `sparse` on first use

from morl_lib.optimizer.racing import one_hot
from morl_lib.optimizer.search.screening import Embeddings
from morl_lib.optimizer.search.words import Words

REPEATS = 0.5  # a token that is used n times has n to this power times its effect
EMBEDDING_SHARE = 0.75  # how much of a token's effect its embedding is expected to explain
# Prior standard deviations of effects, in units of one trial's noise.
TOKEN_SPREADS = np.geomspace(0.04, 4, 14)  # cross-validation picks one for each target
PROMPT_SPREAD = 0.1  # of a prompt's own effect; the tokens' spread is used if it is larger
LEAST_NOISE = 0.01  # of a trial, so that Thompson samples still explore after a perfect fit
MANY = 20_000  # above this many trials, draws with the same prompts are merged for speed


class TokenSet:
    """The few hundred tokens that a search builds its prompts from."""

    def __init__(self, words: Words, embeddings: Embeddings | None) -> None:
        self.words = words
        self.embeddings = embeddings
        self.places: dict[int, int] = {}

    @property
    def tokens(self) -> list[int]:
        return list(self.places)

    def admit(self, tokens: Iterable[int], most: int | None = None) -> None:
        """Add the tokens that are new, or only the first `most` of those."""
        for token in islice((token for token in tokens if token not in self.places), most):
            self.places[token] = len(self.places)

    def uses(self, prompts: Sequence[str]) -> Any:
        """A sparse matrix `[prompts, tokens]` of token counts, raised to the power `REPEATS`."""
        tokens = list(map(self.words.tokens, prompts))
        rows = np.arange(len(prompts)).repeat(list(map(len, tokens)))
        places = np.array([self.places.get(token, -1) for token in chain(*tokens)], dtype=int)
        cells = np.stack([rows, places])[:, places >= 0]
        shape = len(prompts), len(self.places)
        counts = scipy.sparse.csr_array((np.ones(cells.shape[1]), cells), shape)  # repeats add up
        return counts.power(REPEATS)

    def likeness(self) -> np.ndarray:
        """The prior correlation `[tokens, tokens]` of effects, from embedding similarity."""
        alone = np.eye(len(self.places))
        if self.embeddings is None:
            return alone
        directions = self.embeddings.direction(self.tokens).cpu().double().numpy()
        return np.asarray(
            (1 - EMBEDDING_SHARE) * alone + EMBEDDING_SHARE * directions @ directions.T
        )


class Fit(NamedTuple):
    level: np.ndarray  # [targets]: the intercept, for an average input
    tokens: np.ndarray  # [tokens in the set, targets]
    prompts: pd.DataFrame  # what each tried prompt adds to the effects of its tokens
    errors: np.ndarray  # [axes, targets]: the standard errors of `tokens`, along `Ridge.axes`


class Ridge:
    """Ridge regression for any prior spread, from one eigendecomposition."""

    def __init__(self, gram: np.ndarray, root: np.ndarray) -> None:
        self.gram = gram
        self.evidence, rotation = np.linalg.eigh(root.T @ gram @ root)
        self.axes = root @ rotation

    def variances(self, spreads: np.ndarray) -> np.ndarray:
        return np.asarray(1 / (self.evidence[:, None] + spreads**-2))

    def solve(self, moments: np.ndarray, spreads: np.ndarray) -> np.ndarray:
        return np.asarray(self.axes @ (self.variances(spreads) * (self.axes.T @ moments)))


class Effects:
    """The regression, for `trials` that each have a `prompt`, an input's `row` and a `noise`.

    The trials that share an input and a sampling seed form a *draw*. Only differences within a draw
    count, so that no token is credited with an easy input or a lucky seed.
    """

    def __init__(self, trials: pd.DataFrame, token_set: TokenSet) -> None:
        self.token_set = token_set
        self.which, self.prompts = trials["prompt"].factorize()
        self.rows = trials["row"].factorize()[0]
        self.draws = trials.groupby(["noise", "row"]).ngroup().to_numpy()
        self.prompt_uses = token_set.uses(self.prompts.tolist())
        self.uses = self.prompt_uses[self.which]
        # Each further trial of the same prompt says less about its tokens.
        self.weights = 1 / (1 + np.bincount(self.which)[self.which] * PROMPT_SPREAD**2)

        root = np.linalg.cholesky(token_set.likeness())
        units = self.rows if self.rows.any() else self.draws
        self.folds = [self.weights * (units % 2 == half) for half in (0, 1)]
        self.typical, self.copies = self.typical_trials(units % 2)
        self.typical_draws = np.unique(self.draws[self.typical], return_inverse=True)[1]
        self.halves = [Ridge(self.gram(weights), root) for weights in self.folds]
        self.whole = Ridge(self.halves[0].gram + self.halves[1].gram, root)

    def typical_trials(self, fold: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Representative trials, and how many trials each stands for in a Gram matrix.

        All the draws of a rung have the same prompts, so in each fold one draw represents the rest.
        """
        if len(self.draws) <= MANY:
            return np.arange(len(self.draws)), np.ones(len(self.draws))
        marks = np.random.default_rng(0).random((len(self.prompts), 2))
        kinds = np.bincount(self.draws, marks[self.which, fold])
        _, first, counts = np.unique(kinds, return_index=True, return_counts=True)
        copies = np.bincount(first, counts, len(kinds))[self.draws]
        return np.flatnonzero(copies), copies[copies > 0]

    def gram(self, weights: np.ndarray) -> np.ndarray:
        """The weighted XᵀX of `uses`, centred within each draw."""
        uses = self.uses[self.typical]
        draws = self.typical_draws
        weighted = scipy.sparse.diags_array(weights[self.typical] * self.copies) @ uses
        sums = (one_hot(draws).T @ weighted).toarray()
        means = sums / np.bincount(draws, self.weights[self.typical] * self.copies)[:, None]
        return np.asarray((uses.T @ weighted).toarray() - sums.T @ means)

    @cached_property
    def prompt_gram(self) -> Any:
        """The unweighted XᵀX of a column for each prompt, centred within each draw."""
        entries = one_hot(self.which[self.typical])
        draws = self.typical_draws
        counted = scipy.sparse.diags_array(self.copies) @ entries
        met = one_hot(draws).T @ counted
        return entries.T @ counted - (met.T / np.bincount(draws, self.copies)) @ met

    def centre(self, values: np.ndarray) -> np.ndarray:
        return np.asarray(values - group_means(values, self.draws, self.weights)[self.draws])

    def spreads(self, moments: list[np.ndarray]) -> np.ndarray:
        """Each target's prior spread, by cross-validation between two halves of the inputs."""
        losses = np.zeros((len(TOKEN_SPREADS), moments[0].shape[1]))
        for loss, spread in zip(losses, TOKEN_SPREADS, strict=True):
            for one, other in [(0, 1), (1, 0)]:
                effects = self.halves[one].solve(moments[one], spread)
                loss += (effects * (self.halves[other].gram @ effects - 2 * moments[other])).sum(0)
        return np.asarray(TOKEN_SPREADS[losses.argmin(0)])

    def fit(self, targets: np.ndarray) -> Fit:
        """Fit `targets`, which has a row of numbers for each trial."""
        centred = self.centre(targets)
        moments = [self.uses.T @ (w[:, None] * centred) for w in self.folds]
        spreads = self.spreads(moments)
        tokens = self.whole.solve(moments[0] + moments[1], spreads)
        left = targets - self.uses @ tokens
        prompts = self.own_effects(left, spreads.clip(min=PROMPT_SPREAD))
        level = group_means(left - prompts[self.which], self.rows).mean(0)
        noise = self.centre(left).std(0).clip(min=LEAST_NOISE)
        errors = self.whole.variances(spreads) ** 0.5 * noise
        return Fit(level, tokens, pd.DataFrame(prompts, index=self.prompts), errors)

    def own_effects(self, left: np.ndarray, spreads: np.ndarray) -> np.ndarray:
        """Each prompt's effect beyond its tokens. A joint fit, as leaders mostly race leaders."""
        gram = self.prompt_gram
        moments = group_sums(left - group_means(left, self.draws)[self.draws], self.which)
        priors = (scipy.sparse.eye_array(len(moments)) / spread**2 for spread in spreads)
        return np.column_stack(
            [scipy.sparse.linalg.cg(gram + p, m)[0] for p, m in zip(priors, moments.T, strict=True)]
        )

    def predict(self, fit: Fit, prompts: Sequence[str] | None = None) -> np.ndarray:
        """The targets of `prompts`, by default those that were tried."""
        if prompts is None:
            return np.asarray(fit.level + self.prompt_uses @ fit.tokens + fit.prompts.to_numpy())
        own = fit.prompts.reindex(prompts, fill_value=0).to_numpy()
        return np.asarray(fit.level + self.token_set.uses(prompts) @ fit.tokens + own)

    def sample_error(self, fit: Fit, rng: np.random.Generator) -> np.ndarray:
        """A draw from the posterior of the error in `fit.tokens`."""
        return np.asarray(self.whole.axes @ rng.normal(scale=fit.errors))


def group_sums(values: np.ndarray, groups: np.ndarray) -> np.ndarray:
    return np.column_stack([np.bincount(groups, column) for column in values.T])


def group_means(values: np.ndarray, groups: np.ndarray, weights: Any = 1.0) -> np.ndarray:
    weights = np.broadcast_to(weights, len(values))[:, None]
    return np.asarray(group_sums(weights * values, groups) / group_sums(weights, groups))
