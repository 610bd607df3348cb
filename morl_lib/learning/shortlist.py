"""A few hundred tokens to start from, found by the rewards alone.

Among 50,000 tokens a small budget rarely tries a useful one twice. Words that score well as
outputs tend to help as prompts, and scoring them draws nothing from the task model.
"""

import re
from collections import Counter
from typing import Any

import numpy as np
import pandas as pd
from pydantic import NonNegativeInt, PositiveInt
from tqdm.auto import tqdm

from morl_lib.base.settings import Settings, describe
from morl_lib.base.storage import atomic, cache_folder, digest
from morl_lib.data import checksum, references_of
from morl_lib.engine.pretrained import vocabulary
from morl_lib.rewards import BERTScore, BuiltIn, Classifier
from morl_lib.task import CHUNK, Task


class Shortlist(Settings):
    words: PositiveInt | None = None
    """How many of the vocabulary's words to score, commonest first; None scores them all."""
    per_reward: PositiveInt = 48
    """How many of each reward's best words to take."""
    common: PositiveInt = 48
    """How many of the training texts' commonest words to add."""
    growth: NonNegativeInt = 1
    """How many other tokens the policy lets in at each step."""

    def build(self, task: Task, train: pd.DataFrame, tokenizer: Any) -> list[int]:
        """The token ids to start with."""
        words = vocabulary_words(tokenizer)[: self.words]
        # Each word stands as the output for one training input, in rotation.
        table = train.iloc[np.arange(len(words)) % len(train)].assign(output=words.to_numpy())
        texts = " ".join([*train["input"], *(references_of(train) or [])])
        counts = words.map(Counter(re.findall(r"[\w'\u2019]+", texts)))
        chosen = set(best(words, counts.to_numpy(), self.common))
        for name, reward in task.rewards.items():
            if isinstance(reward, BERTScore):  # it would take minutes to pick the common words
                continue
            scores = word_scores(task, name, table)
            useful = scores > scores.min()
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


def word_scores(task: Task, name: str, table: pd.DataFrame) -> np.ndarray:
    """One reward's scores. A user's function may change unseen, so only built-ins are cached."""

    def compute() -> np.ndarray:
        # Spellings that an uncased model reads alike then share a chunk, and are scored once.
        order = np.argsort(table["output"].str.lower().to_numpy(), kind="stable")
        starts = tqdm(range(0, len(table), CHUNK), desc=f"shortlist: {name}", leave=False, delay=1)
        scores = [task.reward(name, table.iloc[order[i : i + CHUNK]]) for i in starts]
        return np.concatenate(scores)[order.argsort()]

    reward = task.rewards[name]
    if not isinstance(reward, BuiltIn):
        return compute()
    inputs = None if isinstance(reward, Classifier) else checksum(table)
    key = digest(describe(reward), reward.revision(), table["output"].tolist(), inputs)
    path = cache_folder() / "word-scores" / f"{key}.npy"
    if not path.exists():
        with atomic(path) as draft:
            np.save(draft, compute())
    return np.asarray(np.load(path))
