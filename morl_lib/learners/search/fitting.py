"""Moves in the task model's embedding space: along a gradient, or to a word's neighbours."""

import numpy as np
import pandas as pd
import torch
from torch.nn.functional import normalize

from morl_lib.learners.search.likelihood import Likelihood

PAIRS = 6  # inputs and outputs in one gradient step
RATE = 0.5  # Adam's, as a share of the typical size of a vector's entries


class Fitter:
    """Words are unit vectors from the centre of their embeddings."""

    def __init__(self, likelihood: Likelihood) -> None:
        self.likelihood, self.words = likelihood, likelihood.words
        model = likelihood.model.load()
        self.embed = likelihood.embedding(model)
        self.allowed = torch.tensor(self.words.allowed, device=model.device)
        self.centre = self.embed(self.allowed).float().mean(0)
        self.directions = self.direction(self.words.allowed)

    def direction(self, tokens: list[int]) -> torch.Tensor:
        return normalize(self.embed(self.allowed.new_tensor(tokens)) - self.centre)

    def nearest(self, tokens: list[int]) -> list[int]:
        """All words, by their mean likeness to the two of `tokens` that they are most like."""
        likeness = self.directions @ self.direction(tokens).T
        order = likeness.topk(min(2, len(tokens))).values.sum(1).argsort(descending=True)
        return self.allowed[order].tolist()

    def fit(
        self, start: list[int], targets: pd.DataFrame, steps: int, rng: np.random.Generator
    ) -> list[str]:
        """The prompts visited on the way from the tokens `start`, the latest first.

        The gradient is taken at the words nearest to some free vectors, and moves the vectors, as
        in Algorithm 1 of Wen et al. (2023). Left to grow, the vectors seldom reach a new word.
        """
        free = self.direction(start)
        adam = torch.optim.Adam([free], lr=RATE / free.shape[1] ** 0.5)
        visited = []
        for _ in range(steps):
            visited.append(self.allowed[(free @ self.directions.T).argmax(1)].tolist())
            pairs = targets.sample(min(PAIRS, len(targets)), random_state=rng)
            free.grad = self.likelihood.gradient(visited[-1], pairs)
            adam.step()
            free.copy_(normalize(free))
        return self.words.write(reversed(visited))
