"""An `HFModel` with `labels` is a classifier: it scores each label by its words."""

import json
import re
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from morl_lib.engine import labels as label_engine
from morl_lib.engine.pretrained import Tokens, whole_words
from morl_lib.engine.text import word_tokens
from morl_lib.runs.hf import HFModel
from morl_lib.runs.layout import MASK
from morl_lib.runs.models import Reply, Request

MOST_CLASSES = 100
CACHED_LOGS = 2**26  # log-probabilities to cache, so that trying other words needs no model pass
# A label's word follows these with no space: a line break, an opening quote or bracket, or a
# character of a script that has no spaces.
JOINS_NEXT_WORD = re.compile(
    r"""(\n|(^|\s)["']|[(\[“«\u0e00-\u0eff\u3000-\u9fff\uff00-\uffef])\Z"""
)


class WordClassifier:
    def __init__(self, model: HFModel) -> None:
        self.model = model
        self.tokenizer = model.tokenizer()

    def scores(self, prefixes: list[Tokens], requests: list[Request]) -> Tensor:
        """The logits `[texts, labels]`."""
        raise NotImplementedError

    def answer(self, prefixes: list[Tokens], requests: list[Request]) -> list[Reply]:
        """The likeliest label for each text, with the probability of each among the labels."""
        rows = self.scores(prefixes, requests).double().softmax(-1).tolist()
        replies = []
        for prefix, row in zip(prefixes, rows, strict=True):
            probabilities = dict(zip(self.model.label_names(), row, strict=True))
            likeliest = max(probabilities, key=probabilities.__getitem__)
            replies.append(Reply(likeliest, len(prefix), 1, probabilities=probabilities))
        return replies

    def has_space_before_answer(self, template: str) -> bool:
        """Whether a label word needs a leading space. Checks that a masked model gets one mask."""
        model = self.model
        if not model.is_masked():
            return not (model.is_chat() or model.is_seq2seq() or JOINS_NEXT_WORD.search(template))
        before, *after = re.split(f"{MASK}|{re.escape(self.tokenizer.mask_token)}", template)
        if len(after) != 1:
            raise ValueError(
                f"{model.name} is a masked model, so the template needs one {MASK}, as in "
                f"'{{input}} {{prompt}} {MASK} .'; {template!r} has {len(after)}."
            )
        return before.endswith(" ")

    def at_masks(self, prefixes: list[Tokens], tokens: list[int]) -> Tensor:
        """The log-probabilities `[texts, tokens]` at each text's mask."""
        mask = self.tokenizer.mask_token_id
        places = [prefix.index(mask) for prefix in prefixes]
        return label_engine.at_masks(self.model.load(), prefixes, places, tokens)


class GivenWords(WordClassifier):
    """Each label has one word, which the user gives."""

    @property
    def words(self) -> dict[str, str]:
        assert isinstance(self.model.labels, dict)
        return self.model.labels

    def options_for(self, template: str, references: list[str]) -> dict[str, Any]:
        """The model's options for a task: each word gets a space, if the template calls for one."""
        gap = " " if self.has_space_before_answer(template) else ""
        spelt = {label: w if w[:1].isspace() else gap + w for label, w in self.words.items()}
        return {"labels": spelt}

    def label_tokens(self) -> list[Tokens]:
        name = self.model.name
        labels = [tuple(word_tokens(self.tokenizer, word)) for word in self.words.values()]
        for word, tokens in zip(self.words.values(), labels, strict=True):
            if not tokens or self.tokenizer.unk_token_id in tokens:
                raise ValueError(f"{name} cannot tokenize the label word {word!r}.")
            if len(tokens) > 1 and self.model.is_masked():
                raise ValueError(
                    f"The label's word {word!r} is {len(tokens)} tokens, but a mask of {name} "
                    "holds one. Choose a commoner word, or give labels='learn'."
                )
            if sum(other[: len(tokens)] == tokens for other in labels) > 1:
                raise ValueError(f"Another label's word starts with {word!r}. Make them differ.")
        return labels

    def answer_tokens(self) -> int:
        """The tokens that the longest answer adds to a text. It raises for an unusable word."""
        longest = max(map(len, self.label_tokens()))
        return 0 if self.model.is_masked() else longest

    def scores(self, prefixes: list[Tokens], requests: list[Request]) -> Tensor:
        """The log-probability of each label's word."""
        labels = self.label_tokens()
        if self.model.is_masked():
            return self.at_masks(prefixes, [token for [token] in labels])
        return label_engine.after(self.model.load(), prefixes, labels)


class LearnedWords(WordClassifier):
    """Each label has several weighted words, which come with the prompt."""

    def options_for(self, template: str, references: list[str]) -> dict[str, Any]:
        """The model's options for a task: its labels are those that the references name."""
        model = self.model
        self.has_space_before_answer(template)  # to check its mask
        if model.is_seq2seq():
            raise ValueError(f"labels='learn' needs a masked or causal model, not {model.name}.")
        classes = model.classes or tuple(sorted({text.strip() for text in references}))
        if not 2 <= len(classes) <= MOST_CLASSES:
            raise ValueError(
                f"labels='learn' takes the labels from the references, which must name 2 to "
                f"{MOST_CLASSES} of them, not {len(classes)}."
            )
        return {"classes": classes}

    def answer_tokens(self) -> int:
        return 0 if self.model.is_masked() else 1

    def scores(self, prefixes: list[Tokens], requests: list[Request]) -> Tensor:
        """Each label's bias, plus its words' weighted log-probabilities."""
        names = self.model.label_names()
        logs = self.word_logs(prefixes)
        scores = np.empty((len(prefixes), len(names)))
        for text in dict.fromkeys(request.words for request in requests):
            words = json.loads(text or "{}")
            if set(words) != set(names):
                raise ValueError(f"This prompt has label words for {list(words)}, not for {names}.")
            rows = [place for place, request in enumerate(requests) if request.words == text]
            for column, label in enumerate(names):
                places = np.searchsorted(self.word_ids(), words[label]["tokens"])
                weights = list(words[label]["words"].values())
                scores[rows, column] = words[label]["bias"] + logs[np.ix_(rows, places)] @ weights
        return torch.from_numpy(scores)

    def word_ids(self) -> list[int]:
        return whole_words(self.tokenizer)

    def word_logs(self, prefixes: list[Tokens]) -> np.ndarray:
        """The log-probability of each whole word in the place of the answer, `[texts, words]`."""
        model = self.model.load()
        ids = self.word_ids()
        known = recent_logs(model)
        new = [prefix for prefix in dict.fromkeys(prefixes) if prefix not in known]
        if new:
            if self.model.is_masked():
                logs = self.at_masks(new, ids)
            else:
                logs = label_engine.at_ends(model, new, ids)
            known.update(zip(new, map(np.copy, logs.numpy(force=True)), strict=True))
        found = np.stack([known[prefix] for prefix in prefixes])
        for oldest in list(known)[: -max(CACHED_LOGS // len(ids), len(prefixes))]:
            del known[oldest]
        return found


@lru_cache(1)
def recent_logs(model: Any) -> dict[Tokens, np.ndarray]:
    return {}
