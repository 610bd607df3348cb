"""New tokens for the pool: those that make the task model likelier to write good outputs."""

from itertools import islice

import numpy as np
import pandas as pd

from morl_lib.learners.search.fitting import Fitter

FINDS = 12  # tokens kept from an audition


class Scout:
    def __init__(self, fitter: Fitter, auditions: int, gradient_steps: int) -> None:
        self.fitter, self.words, self.screen = fitter, fitter.words, fitter.likelihood.screen
        self.auditions, self.gradient_steps = auditions, gradient_steps
        self.heard: set[int] = set()

    def suggest(
        self, start: list[int], known: list[int], targets: pd.DataFrame, rng: np.random.Generator
    ) -> list[str]:
        """Prompts of new tokens: fitted from the tokens `start`, and auditioned."""
        targets = targets.sample(frac=1, random_state=rng)
        fitted = self.fitter.fit(start, targets, self.gradient_steps, rng)
        return self.screen(fitted, targets[::-1], first=4, keep=3) + self.audition(known, targets)

    def audition(self, known: list[int], targets: pd.DataFrame) -> list[str]:
        """Try new tokens alone, each repeated to fill the prompt, so that its effect stands out.

        Half are the commonest that are left, and half resemble the `known` ones.
        """
        tried: list[int] = []
        for source in (self.words.allowed, self.fitter.nearest(known)):
            unheard = (token for token in source if token not in self.heard)
            tried += islice(unheard, self.auditions // 2)
            self.heard.update(tried)
        chants = self.words.write([token] * self.words.length for token in tried)
        return self.screen(chants, targets, first=1, keep=FINDS)
