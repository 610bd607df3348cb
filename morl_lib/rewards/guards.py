"""Guards give 0 to an output that games other rewards, and 1 to any other."""

from typing import ClassVar, Literal

import pandas as pd
from pydantic import NonNegativeInt, PositiveInt

from morl_lib.rewards.builtin import BuiltIn, References, each, opening, words_of

ECHO = 3  # words in a row


class Guard(BuiltIn):
    rates_words: ClassVar[bool] = False
    is_guard: ClassVar[bool] = True


class NotCopied(Guard):
    """0 for an output that still holds every word of its input, whatever it adds to them."""

    positional = ("skip",)

    kind: Literal["not_copied"] = "not_copied"
    skip: NonNegativeInt = 0
    """How many of the input's first words a copy may lack. BERTScore barely sees the first."""

    def __call__(
        self, outputs: list[str], inputs: list[str], references: References
    ) -> list[float]:
        return [float(not keeps(*pair, self.skip)) for pair in zip(outputs, inputs, strict=True)]


class NotEchoed(Guard):
    """0 for an output that repeats three words of its prompt that its input and reference lack."""

    positional = ("letters",)

    kind: Literal["not_echoed"] = "not_echoed"
    letters: PositiveInt | None = None
    """A single word of the prompt is an echo too, if it has this many."""

    def __call__(
        self, outputs: list[str], inputs: list[str], references: References, *, prompts: list[str]
    ) -> list[float]:
        rows = zip(outputs, prompts, inputs, references or inputs, strict=True)
        return [
            float(not echoes(a, prompt, [b, *each(c)], self.letters)) for a, prompt, b, c in rows
        ]


def keeps(output: str, text: str, skip: int = 0) -> bool:
    """Whether an output still holds every word of its input, after the first `skip`."""
    words = words_of(text)
    needed = words[skip:] or words  # a copy of a very short input lacks none of it
    return bool(needed) and set(needed) <= set(words_of(output))


def echoes(output: str, prompt: str, excused: list[str], letters: int | None = None) -> bool:
    """Whether it has three words in a row of the prompt (all of a shorter one), unless excused."""
    size = min(ECHO, len(words_of(prompt)))
    if not size:
        return False
    long = {word for word in words_of(prompt) if letters and len(word) >= letters}
    if long.intersection(words_of(output)).difference(*map(words_of, excused)):
        return True
    shared = runs(output, size) & runs(prompt, size)
    return bool(shared.difference(*(runs(text, size) for text in excused)))


def stock_openings(outputs: pd.DataFrame) -> pd.Series:
    """Which have the commonest of the opening words that their input and reference lack."""
    known = outputs.filter(["input", "reference"]).agg(" ".join, axis=1).map(words_of)
    firsts = outputs["output"].map(opening)
    added = firsts.where([bool(a) and a not in b for a, b in zip(firsts, known, strict=True)])
    return added.isin(added.mode()[:1])


def runs(text: str, size: int) -> set[tuple[str, ...]]:
    words = words_of(text)
    return {tuple(words[i : i + size]) for i in range(len(words) - size + 1)}
