"""Prompts as a few tokens, and new prompts bred from old ones."""

import re
from collections.abc import Iterable, Sequence
from functools import cache
from typing import Any

import numpy as np

from morl_lib.pretrained import load_tokenizer


class Words:
    """Writes prompts of `length` tokens, each a whole word or a punctuation mark."""

    def __init__(self, tokenizer: str, length: int) -> None:
        self.tokenizer, self.length = load_tokenizer(tokenizer), length
        self.allowed = whole_words(self.tokenizer)
        self.is_allowed = set(self.allowed).__contains__
        self.tokens = cache(self._tokens)

    def _tokens(self, text: str) -> list[int]:
        return list(self.tokenizer(text, add_special_tokens=False, verbose=False).input_ids)

    def among(self, texts: Iterable[str]) -> list[int]:
        """The words of `texts` that are one token."""
        words = {word for text in texts for word in re.findall(r"\w+", text)}
        singles = {tokens[0] for word in words if len(tokens := self.tokens(f" {word}")) == 1}
        return sorted(filter(self.is_allowed, singles))

    def write(self, candidates: Iterable[Sequence[int]]) -> list[str]:
        """The distinct texts of `candidates`, less those that read back as more tokens."""
        texts = [self.tokenizer.decode(list(tokens)) for tokens in candidates]
        return [text for text in dict.fromkeys(texts) if len(self.tokens(text)) <= self.length]

    def parent(self, prompt: str, pool: list[int], rng: np.random.Generator) -> list[int]:
        """A prompt's tokens, cut to length or filled up from `pool`."""
        return [*self.tokens(prompt), *rng.choice(pool, self.length).tolist()][: self.length]

    def breed(
        self, parents: list[str], pools: list[list[int]], count: int, rng: np.random.Generator
    ) -> list[str]:
        """Up to `count` children. Each is a parent with one or two tokens changed.

        A new token is as likely to come from the parents as from each of `pools`.
        """
        genes = np.array([self.parent(prompt, self.allowed, rng) for prompt in parents])
        sources = [genes.ravel(), *(np.array(pool) for pool in pools if pool)]
        children = genes[rng.integers(len(genes), size=count)]
        for child in children:
            for place in rng.integers(self.length, size=rng.integers(1, 3)):
                child[place] = rng.choice(sources[rng.integers(len(sources))])
        return self.write(children.tolist())


@cache
def whole_words(tokenizer: Any) -> list[int]:
    """Written twice, such a token gives two words or two marks, whatever the tokenizer."""
    doubled = tokenizer.batch_decode([[token, token] for token in range(len(tokenizer))])
    pattern = re.compile(r" ?([^\W\d_]+) \1|([^\w\s\x00-\x1f\x7f-\U0010ffff])\2")
    return [token for token, text in enumerate(doubled) if pattern.fullmatch(text)]
