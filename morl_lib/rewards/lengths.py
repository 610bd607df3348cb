"""Rewards for the length of an output, and for the length of its prompt."""

from typing import Any, Literal, Self

import regex
from pydantic import PositiveInt, model_validator

from morl_lib.engine.pretrained import load_tokenizer, tokenize
from morl_lib.rewards.builtin import BuiltIn, References

# About one word of a script without spaces: a Chinese character, or a few of Japanese or Thai.
UNSPACED_WORD = regex.compile(r"\p{Han}|\p{Hiragana}{1,3}|[\p{Katakana}ー]+|[\p{Thai}\p{Lao}]{1,5}")


class Length(BuiltIn):
    """For an output of n words: n / `least` if too short, `most` / n if too long, otherwise 1."""

    kind: Literal["length"] = "length"
    least: PositiveInt = 1
    most: PositiveInt
    unit: Literal["words", "characters"] = "words"

    def __init__(self, /, words: int | None = None, **options: Any) -> None:
        """`length(most=12)` is a limit. `length(12)` is a target: `length(least=12, most=12)`."""
        bounds = {} if words is None else {"least": words, "most": words}
        super().__init__(**bounds | options)

    @model_validator(mode="after")
    def _check_order(self) -> Self:
        if self.least > self.most:
            raise ValueError(f"`least` ({self.least}) is above `most` ({self.most}).")
        return self

    def __call__(
        self, outputs: list[str], inputs: list[str], references: References
    ) -> list[float]:
        return [
            min(n / self.least, self.most / max(n, self.most)) for n in sizes(outputs, self.unit)
        ]


class PromptLength(BuiltIn):
    """For a prompt of n words: `most` / n if it is too long, otherwise 1."""

    positional = ("most",)

    kind: Literal["prompt_length"] = "prompt_length"
    most: PositiveInt
    unit: Literal["words", "characters"] = "words"
    tokenizer: str | None = None
    """A model's name. If given, length is counted in that model's tokens, and `unit` is ignored."""

    def load(self) -> Any:
        return self.tokenizer and load_tokenizer(self.tokenizer)

    def __call__(
        self, outputs: list[str], inputs: list[str], references: References, *, prompts: list[str]
    ) -> list[float]:
        if self.tokenizer:
            tokens = tokenize(self.load(), prompts, add_special_tokens=False, verbose=False)
            counts = list(map(len, tokens))
        else:
            counts = sizes(prompts, self.unit)
        return [self.most / max(n, self.most) for n in counts]


def sizes(texts: list[str], unit: str) -> list[int]:
    if unit == "characters":
        return list(map(len, texts))
    return [len(UNSPACED_WORD.sub(" word ", text).split()) for text in texts]
