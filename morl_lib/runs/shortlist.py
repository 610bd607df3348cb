"""A few hundred tokens to start from, found by the rewards alone.

Among 50,000 tokens a small budget rarely tries a useful one twice. Words that score well as
outputs tend to help as prompts, and scoring them draws nothing from the task model.
"""

import re
import time
import warnings
from collections import Counter
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from pydantic import NonNegativeInt, PositiveInt
from tqdm import tqdm

from morl_lib.engine.pretrained import vocabulary
from morl_lib.engine.settings import Settings
from morl_lib.rewards.builtin import BuiltIn
from morl_lib.rewards.language import Classifier
from morl_lib.runs.identity.describe import after_use, changes, describe
from morl_lib.runs.identity.weights import record_of
from morl_lib.runs.rows import checksum
from morl_lib.runs.saving.storage import (
    DamagedFile,
    atomic,
    cache_folder,
    digest,
    read_json,
    write_json,
)
from morl_lib.runs.task import CHUNK, Task

WORD_SCORES = "shortlist"  # in a run's folder
OWN_CHUNK = 32  # words in one call of a user's reward, so that a failure loses little
SAVE_SECONDS = 5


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
    """How many other tokens the policy adds to the shortlist at each step."""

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
                words = every
                scores = built_in_scores(task, name, train, words.tolist())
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


def score(task: Task, name: str, train: pd.DataFrame, words: list[str], places: Any) -> np.ndarray:
    """A reward's scores for the words at `places`, as outputs for the training inputs in turn."""
    rows = train.iloc[np.asarray(places) % len(train)]
    return task.reward(name, rows.assign(output=[words[place] for place in places]))


def built_in_scores(task: Task, name: str, train: pd.DataFrame, words: list[str]) -> np.ndarray:
    """A built-in reward's score for each word. Its options decide them, so they are cached."""
    reward = task.rewards[name]
    model = task.pretrained().get(f"reward:{name}")
    inputs = None if isinstance(reward, Classifier) else checksum(train)
    key = digest(describe(reward), model and record_of(model)["weights"], words, inputs)
    path = cache_folder() / "word-scores" / f"{key}.npy"
    with suppress(FileNotFoundError, EOFError, ValueError):  # a damaged file is written again
        return np.asarray(np.load(path))
    # Spellings that an uncased model reads alike then share a chunk, and are scored once.
    order = np.argsort([word.lower() for word in words], kind="stable")
    starts = tqdm(range(0, len(words), CHUNK), desc=f"shortlist: {name}", leave=False, delay=1)
    parts = [score(task, name, train, words, order[i : i + CHUNK]) for i in starts]
    scores = np.concatenate(parts)[order.argsort()]
    with atomic(path) as temporary:
        np.save(temporary, scores)
    return scores


def own_scores(
    task: Task, name: str, train: pd.DataFrame, words: list[str], folder: Path | None
) -> np.ndarray:
    """A user's reward's score for each word, saved as it comes, since it may cost money.

    A word on which the reward fails is retried by the next run, and is NaN if it fails then too.
    """
    path = (
        folder and folder / WORD_SCORES / f"{digest(name, checksum(train), words[:OWN_CHUNK])}.json"
    )
    reward = describe(task.rewards[name])
    saved: dict[str, Any] = {"scores": [], "failed": None}
    if path:
        with suppress(FileNotFoundError, DamagedFile):
            earlier = read_json(path)
            if earlier["raised"] or not changes(earlier["reward"], reward):
                saved = earlier
    saved["raised"] = False
    scores = saved["scores"]
    saved_at = time.monotonic()

    def save() -> None:
        if path:
            write_json(path, saved | {"reward": after_use(reward, describe(task.rewards[name]))})

    def ask_alone(place: int) -> None:
        try:
            scores.extend(score(task, name, train, words, [place]).tolist())
        except Exception as error:
            if saved["failed"] != place:
                saved["failed"] = place
                error.add_note(f"The shortlist asked it to score the word {words[place]!r}.")
                raise
            message = f"The shortlist leaves out {words[place]!r}: {name!r} failed on it again."
            warnings.warn(f"{message} {error!r:.200}", stacklevel=1)
            scores.append(None)

    def ask(places: range) -> None:
        try:
            scores.extend(score(task, name, train, words, places).tolist())
        except Exception as error:
            for place in places:  # to find which it was
                ask_alone(place)
            error.add_note(
                f"The shortlist asked it to score the words {[words[i] for i in places]}."
            )
            raise

    bar = tqdm(desc=f"shortlist: {name}", total=len(words), leave=False, delay=1)
    try:
        while len(scores) < len(words):
            done = len(scores)
            if saved["failed"] == done:
                ask_alone(done)
            else:
                ask(range(done, min(done + OWN_CHUNK, len(words))))
            bar.update(len(scores) - bar.n)
            if time.monotonic() - saved_at > SAVE_SECONDS:
                save()
                saved_at = time.monotonic()
    except Exception as error:
        saved["raised"] = True  # so its scores are kept, even if the reward is then edited
        kept = (
            f"A rerun resumes from {path.parent}." if path else "With `out`, a rerun would resume."
        )
        error.add_note(f"{kept} To skip the scoring of words, set `shortlist=None`.")
        raise
    finally:
        bar.close()
        save()
    return np.array(scores[: len(words)], dtype=float)
