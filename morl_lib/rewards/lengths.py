"""The length of an output, and that of its prompt."""

import warnings
from typing import Any, Literal, Self

from pydantic import PositiveInt, model_validator

from morl_lib.engine.pretrained import load_tokenizer, tokenize
from morl_lib.rewards.builtin import UNSPACED, BuiltIn, References


class Length(BuiltIn):
    """1 for an output of `least` to `most` words, and less by the factor that it misses by."""

    kind: Literal["length"] = "length"
    least: PositiveInt = 1
    most: PositiveInt
    unit: Literal["words", "characters"] = "words"

    def __init__(self, /, words: int | None = None, **options: Any) -> None:
        """`length(12)` is short for `length(least=12, most=12)`."""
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
    """1 for a prompt of up to `most` words, and less by the factor that it is longer by."""

    positional = ("most",)

    kind: Literal["prompt_length"] = "prompt_length"
    most: PositiveInt
    unit: Literal["words", "characters"] = "words"
    tokenizer: str | None = None
    """A model's name, to count its tokens in place of `unit`."""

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
    if any(UNSPACED.search(text) for text in texts):
        message = "Words are counted at spaces. For text without them, give unit='characters'."
        warnings.warn(message, stacklevel=1)
    return [len(text.split()) for text in texts]
