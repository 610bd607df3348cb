"""A reward's scores for single words, each of which stands as the output for one input."""

import time
import warnings
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from tqdm.auto import tqdm

from morl_lib.base.describe import describe
from morl_lib.base.storage import DamagedFile, atomic, cache_folder, digest, read_json, write_json
from morl_lib.data.rows import checksum
from morl_lib.rewards import Classifier
from morl_lib.task import CHUNK, Task

FOLDER = "shortlist"  # in a run's
OWN_CHUNK = 32  # words in one call of a user's reward, so that a failure loses little
SAVE_SECONDS = 5


def score(task: Task, name: str, train: pd.DataFrame, words: list[str], places: Any) -> np.ndarray:
    """Of the words at `places`. They take the training inputs in rotation."""
    rows = train.iloc[np.asarray(places) % len(train)]
    return task.reward(name, rows.assign(output=[words[place] for place in places]))


def built_in_scores(task: Task, name: str, train: pd.DataFrame, words: list[str]) -> np.ndarray:
    """These are cached for every run, since the reward's options say all that it does."""
    reward, model = task.rewards[name], task.pretrained().get(f"reward:{name}")
    inputs = None if isinstance(reward, Classifier) else checksum(train)
    key = digest(describe(reward), model and model.record()["weights"], words, inputs)
    path = cache_folder() / "word-scores" / f"{key}.npy"
    with suppress(FileNotFoundError, EOFError, ValueError):  # a damaged file is written again
        return np.asarray(np.load(path))
    # Spellings that an uncased model reads alike then share a chunk, and are scored once.
    order = np.argsort([word.lower() for word in words], kind="stable")
    starts = tqdm(range(0, len(words), CHUNK), desc=f"shortlist: {name}", leave=False, delay=1)
    parts = [score(task, name, train, words, order[i : i + CHUNK]) for i in starts]
    scores = np.concatenate(parts)[order.argsort()]
    with atomic(path) as draft:
        np.save(draft, scores)
    return scores


def own_scores(
    task: Task, name: str, train: pd.DataFrame, words: list[str], folder: Path | None
) -> np.ndarray:
    """These may cost money, so they are saved with the run as they come.

    A word that fails is asked again by the next run, and is NaN if it fails then too.
    """
    key = digest(name, describe(task.rewards[name]), checksum(train), words[:OWN_CHUNK])
    path = folder and folder / FOLDER / f"{key}.json"
    saved: dict[str, Any] = {"scores": [], "failed": None}
    if path:
        with suppress(FileNotFoundError, DamagedFile):
            saved = read_json(path)
    scores, saved_at = saved["scores"], time.monotonic()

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
        while (done := len(scores)) < len(words):
            if saved["failed"] == done:
                ask_alone(done)
            else:
                ask(range(done, min(done + OWN_CHUNK, len(words))))
            bar.update(len(scores) - bar.n)
            if path and time.monotonic() - saved_at > SAVE_SECONDS:
                write_json(path, saved)
                saved_at = time.monotonic()
    except Exception as error:
        kept = (
            f"A rerun goes on from {path.parent}." if path else "With `out`, a rerun would go on."
        )
        error.add_note(f"{kept} A learner with `shortlist=None` asks about no words.")
        raise
    finally:
        bar.close()
        if path:
            write_json(path, saved)
    return np.array(scores[: len(words)], dtype=float)
