"""The few hundred tokens that a search builds its prompts from."""

from collections.abc import Iterable, Sequence
from itertools import chain, islice
from typing import Any

import numpy as np
import scipy  # which imports `sparse` on first use

from morl_lib.learners.search.fitting import Fitter
from morl_lib.learners.words import Words

REPEATS = 0.5  # a token that is used n times has n to this power times its effect
KINSHIP = 0.75  # how much of a token's effect its embedding is expected to explain


class Pool:
    def __init__(self, words: Words, fitter: Fitter | None) -> None:
        self.words, self.fitter = words, fitter
        self.places: dict[int, int] = {}

    @property
    def tokens(self) -> list[int]:
        return list(self.places)

    def admit(self, tokens: Iterable[int], most: int | None = None) -> None:
        """Let in those that are new, or the first `most` of them."""
        for token in islice((token for token in tokens if token not in self.places), most):
            self.places[token] = len(self.places)

    def uses(self, prompts: Sequence[str]) -> Any:
        """A sparse matrix `[prompts, pool]` of how much each prompt uses each token."""
        tokens = list(map(self.words.tokens, prompts))
        rows = np.arange(len(prompts)).repeat(list(map(len, tokens)))
        places = np.array([self.places.get(token, -1) for token in chain(*tokens)], dtype=int)
        cells, shape = np.stack([rows, places])[:, places >= 0], (len(prompts), len(self.places))
        counts = scipy.sparse.csr_array((np.ones(cells.shape[1]), cells), shape)  # repeats add up
        return counts.power(REPEATS)

    def likeness(self) -> np.ndarray:
        """The expected correlation `[pool, pool]` of effects: like tokens act alike."""
        alone = np.eye(len(self.places))
        if self.fitter is None:
            return alone
        directions = self.fitter.direction(self.tokens).cpu().double().numpy()
        return np.asarray((1 - KINSHIP) * alone + KINSHIP * directions @ directions.T)
