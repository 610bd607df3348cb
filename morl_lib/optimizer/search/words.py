"""Converts between a short prompt's text and its tokens."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from functools import cache
from typing import Any

import numpy as np

from morl_lib.engine.pretrained import load_tokenizer, special_tokens, vocabulary, whole_words

MOST_CUT = 1 / 8  # the share of a prompt's tokens that may be cut off, for it to fit


class Words:
    """Writes prompts of `length` tokens, from all printable tokens or only from `whole` words."""

    def __init__(self, tokenizer: str, length: int, whole: bool = False) -> None:
        self.tokenizer = load_tokenizer(tokenizer)
        self.length = length
        self.allowed = (whole_words if whole else printable)(self.tokenizer)
        self.is_allowed = set(self.allowed).__contains__
        self.tokens = cache(self._tokens)

    def _tokens(self, text: str) -> list[int]:
        return list(self.tokenizer(text, add_special_tokens=False, verbose=False).input_ids)

    def among(self, texts: Iterable[str]) -> list[int]:
        """The words of `texts` that are one token, the commonest first."""
        words = Counter(word for text in texts for word in re.findall(r"\w+", text))
        spelt = (self.tokens(f" {word}") for word, _ in words.most_common())
        return [
            token for token, *more in filter(None, spelt) if self.is_allowed(token) and not more
        ]

    def within(self, prompts: Iterable[str]) -> list[int]:
        """The tokens of `prompts`."""
        return sorted({t for prompt in prompts for t in self.tokens(prompt) if self.is_allowed(t)})

    def write(self, candidates: Iterable[Sequence[int]]) -> list[str]:
        """The distinct texts of `candidates`, except those that re-tokenize to over `length`.

        Most long prompts do, so a text is first cut to `length` if that loses only a few tokens.
        """
        texts = [self.tokenizer.decode(list(tokens)) for tokens in candidates]
        for index, tokens in enumerate(map(self.tokens, texts)):
            if 0 < len(tokens) - self.length <= MOST_CUT * len(tokens):
                texts[index] = self.tokenizer.decode(tokens[: self.length])
        return [text for text in dict.fromkeys(texts) if len(self.tokens(text)) <= self.length]

    def parent(self, prompt: str, fillers: list[int], rng: np.random.Generator) -> list[int]:
        """A prompt's tokens, cut to length or filled up from `fillers`."""
        return [*self.tokens(prompt), *rng.choice(fillers, self.length).tolist()][: self.length]


@cache
def printable(tokenizer: Any) -> list[int]:
    """All tokens except special ones, blanks, control characters and partial characters."""
    special = set(special_tokens(tokenizer))
    return [
        token
        for token, text in enumerate(vocabulary(tokenizer))
        if text.strip() and text.isprintable() and "\ufffd" not in text and token not in special
    ]
