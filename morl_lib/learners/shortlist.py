"""A few hundred tokens to start from, found by the rewards alone.

Among 50,000 tokens a small budget rarely tries a useful one twice. Words that score well as
outputs tend to help as prompts, and scoring them draws nothing from the task model.
"""

import re
from collections import Counter
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from pydantic import NonNegativeInt, PositiveInt

from morl_lib.base.settings import Settings
from morl_lib.learners.word_scores import built_in_scores, own_scores
from morl_lib.models.pretrained import vocabulary
from morl_lib.rewards.builtin import BuiltIn
from morl_lib.task import Task


class Shortlist(Settings):
    words: PositiveInt | None = None
    """How many of the vocabulary's words to score, commonest first.

    With None a built-in reward scores them all, and any other as many as the run has outputs.
    """
    per_reward: PositiveInt = 48
    """How many of each reward's best words to take."""
    common: PositiveInt = 48
    """How many of the training texts' commonest words to add."""
    growth: NonNegativeInt = 1
    """How many other tokens the policy lets in at each step."""

    def build(
        self,
        task: Task,
        train: pd.DataFrame,
        tokenizer: Any,
        budget: int | None = None,
        folder: Path | None = None,
    ) -> list[int]:
        """The token ids to start with. A user's reward scores `budget` words, saved in `folder`."""
        every = vocabulary_words(tokenizer)[: self.words]
        texts = " ".join(train.filter(["input", "reference"]).to_numpy().flat)
        counts = every.map(Counter(re.findall(r"[\w'\u2019]+", texts)))
        chosen = set(best(every, counts.to_numpy(), self.common))
        for name, reward in task.rewards.items():
            if task.extras(name) or not getattr(reward, "rates_words", True):
                continue
            if isinstance(reward, BuiltIn):
                words, scores = every, built_in_scores(task, name, train, every.tolist())
            else:
                words = every[: self.words or budget]
                scores = own_scores(task, name, train, words.tolist(), folder)
            useful = scores > np.nanmin(scores, initial=1)
            chosen.update(best(words[useful], scores[useful], self.per_reward))
        return sorted(chosen)


def best(words: pd.Series, scores: np.ndarray, count: int) -> pd.Index:
    """The ids of the top words. Of spellings that differ only in case, the best stands for all."""
    ranked = words.iloc[np.argsort(-scores, kind="stable")]
    return ranked.index[~ranked.str.lower().duplicated()][:count]


def vocabulary_words(tokenizer: Any) -> pd.Series:
    """Tokens that are a space and a word, by id, which in a BPE vocabulary is by frequency."""
    pieces = enumerate(vocabulary(tokenizer))
    words = pd.Series({i: p[1:] for i, p in pieces if re.fullmatch(r" [^\W\d_]+", p)})
    if words.empty:
        raise ValueError(
            "A shortlist needs a byte-level vocabulary like GPT-2's, unlike that of "
            f"{tokenizer.name_or_path}. Choose another, or set `shortlist=None`."
        )
    return words
