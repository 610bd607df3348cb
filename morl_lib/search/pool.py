"""The few hundred tokens that a search builds its prompts from."""

from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import islice
from typing import Any

import numpy as np
import scipy  # which imports `sparse` on first use

from morl_lib.learning.words import Words
from morl_lib.search.fitting import Fitter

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
        cells = [
            (count**REPEATS, row, self.places[token])
            for row, prompt in enumerate(prompts)
            for token, count in Counter(self.words.tokens(prompt)).items()
            if token in self.places
        ]
        values, *places = np.array(cells).reshape(-1, 3).T
        shape = len(prompts), len(self.places)
        return scipy.sparse.csr_array((values, np.array(places, dtype=int)), shape=shape)

    def likeness(self) -> np.ndarray:
        """The expected correlation `[pool, pool]` of effects: like tokens act alike."""
        alone = np.eye(len(self.places))
        if self.fitter is None:
            return alone
        directions = self.fitter.direction(self.tokens).cpu().double().numpy()
        return np.asarray((1 - KINSHIP) * alone + KINSHIP * directions @ directions.T)
