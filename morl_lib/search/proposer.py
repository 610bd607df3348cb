"""The prompts that enter a race."""

from itertools import islice
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from morl_lib.job import Job
from morl_lib.models import HFModel
from morl_lib.pretrained import load_tokenizer
from morl_lib.search.archive import Archive
from morl_lib.search.fitting import Fitter
from morl_lib.search.likelihood import Likelihood
from morl_lib.search.words import Words

if TYPE_CHECKING:
    from morl_lib.search.learner import Search

BROOD = 4  # children bred for each one that races
FINDS = 8  # words kept from each audition


class Proposer:
    def __init__(self, options: "Search", job: Job, rng: np.random.Generator) -> None:
        self.options, self.rng, model = options, rng, job.task.model
        vocabulary = model.name if isinstance(model, HFModel) else options.tokenizer
        self.words = Words(vocabulary, options.prompt_length)
        self.pool = self.words.allowed
        if options.shortlist:
            tokenizer = load_tokenizer(options.tokenizer)
            chosen = options.shortlist.build(job.task, job.train, tokenizer)
            self.pool = self.words.among([tokenizer.decode(chosen)]) or self.pool
        self.fitter = None
        if isinstance(model, HFModel):
            self.fitter = Fitter(Likelihood(model, job.task.template, self.words))
        self.heard: set[int] = set()
        self.finds: list[int] = []
        self.favourites: list[str] = []

    def propose(self, leaders: list[str], archive: Archive) -> list[list[str]]:
        """Two lanes: the model's suggestions, and the leaders with their likeliest children."""
        count, words, rng = self.options.candidates, self.words, self.rng
        suggested, bred = [], []
        if len(archive.scored):
            targets = archive.targets().sample(frac=1, random_state=rng)
            if self.fitter and len(targets):
                suggested = self.suggest(self.fitter, leaders, targets)
            seen = self.pool + words.among([*targets["output"], *suggested])
            pools = [seen, self.finds, archive.best_tokens(FINDS)]
            bred = archive.ranked(words.breed(leaders, pools, BROOD * count, rng))
        random = words.write(rng.choice(self.pool, (count, words.length)).tolist())
        suggested = suggested[: count - len(leaders)]
        others = [prompt for prompt in distinct(leaders, bred, random) if prompt not in suggested]
        return [others[: count - len(suggested)], suggested]

    def suggest(self, fitter: Fitter, leaders: list[str], targets: pd.DataFrame) -> list[str]:
        """Half a field of new prompts that make the targets likely."""
        count, words, rng = self.options.candidates, self.words, self.rng
        chants = self.audition(fitter, leaders, targets)
        start = words.parent(leaders[0], self.pool, rng)
        fitted = fitter.fit(start, targets, self.options.gradient_steps, rng)
        bred = words.breed(leaders[:2] + chants[:2] + self.favourites, [self.finds], count, rng)
        new = [prompt for prompt in distinct(chants, fitted, bred) if prompt not in leaders]
        best = fitter.likelihood.screen(new, targets[::-1], first=4, keep=count // 2)
        self.favourites = best[:4]
        return best

    def audition(self, fitter: Fitter, leaders: list[str], targets: pd.DataFrame) -> list[str]:
        """Try new words alone, each repeated to fill the prompt, which makes its effect stand out.

        Half are the commonest that are left, and half resemble the leaders' words.
        """
        known = self.words.among(leaders + self.favourites) or self.pool
        tried: list[int] = []
        for source in (self.words.allowed, fitter.nearest(known)):
            unheard = (token for token in source if token not in self.heard)
            tried += islice(unheard, self.options.auditions // 2)
            self.heard.update(tried)
        chants = self.words.write([token] * self.words.length for token in tried)
        best = fitter.likelihood.screen(chants, targets, first=1, keep=FINDS)
        self.finds += self.words.among(best)
        return best


def distinct(*groups: list[str]) -> list[str]:
    return list(dict.fromkeys(prompt for group in groups for prompt in group))
