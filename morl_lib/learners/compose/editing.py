"""Instructions for a masked model that differ from an old one by a word, which it proposes."""

import numpy as np
import pandas as pd

from morl_lib.learners.words import whole_words
from morl_lib.models.hf import ANSWER, HFModel
from morl_lib.models.labels import at_masks
from morl_lib.task import Task, fill

ROWS = 8  # that the model reads for one edit
WORDS = 12  # that it proposes


def edit(
    task: Task, model: HFModel, instruction: str, rows: pd.DataFrame, most_tokens: int, seed: int
) -> list[str]:
    """Mask a word, or the gap beside one, and draw words that fit there, given the right labels."""
    rng, words, tokenizer = np.random.default_rng(seed), instruction.split(), model.tokenizer()
    has_room = len(model.bare_tokens([f" {instruction}"])[0]) < most_tokens
    replaced = 0 if not words or (has_room and rng.random() < 0.5) else 1
    place = int(rng.integers(len(words) + 1 - replaced))

    def with_word(word: str) -> str:
        return " ".join([*words[:place], word, *words[place + replaced :]])

    texts, labels = [], model.labels or {}
    for row in rows.to_dict("records"):
        answered = model.adapt(task.template).replace(ANSWER, "{ answer}")
        fields = {" answer": labels[row["reference"].strip()].strip(), "prompt": with_word(ANSWER)}
        texts.append(fill(answered, row | fields))
    prefixes, allowed = model.prefixes(texts), whole_words(tokenizer)
    places = list(map(model.answer_place, texts, prefixes))
    chances = at_masks(model.load(), prefixes, places, allowed).mean(0).numpy(force=True)
    drawn = np.argsort(-(chances + rng.gumbel(size=len(chances))))[:WORDS]
    return [with_word(tokenizer.decode([allowed[i]]).strip()) for i in drawn]
