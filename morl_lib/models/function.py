"""A task model that is a user's function."""

import re
from collections.abc import Callable, Mapping, Sequence, Set
from dataclasses import dataclass
from typing import Any

import pandas as pd

from morl_lib.base.describe import describe
from morl_lib.models.hf import Replies

ModelFunction = Callable[[list[str]], Sequence[str]]


@dataclass(frozen=True)
class FunctionModel:
    """A user's function from texts to as many outputs."""

    function: ModelFunction

    def describe(self) -> Any:
        return describe(self.function)

    def pretrained(self) -> None:
        return None

    def is_greedy(self) -> bool:
        return False

    def label_names(self) -> list[str]:
        return []

    def adapt(self, template: str) -> str:
        return template

    def check_length(self, texts: list[str], inputs: list[str], names: list[str]) -> None:
        """Its context is not known."""

    def load(self) -> None:
        """It loads itself."""

    def reply(
        self, texts: list[str], inputs: list[str], seeds: list[int], stop: re.Pattern[str] | None
    ) -> Replies:
        return {"output": self(texts)}

    def __call__(self, texts: list[str]) -> list[str]:
        """Its outputs, checked to be one string for each text."""
        outputs: Any = self.function(list(texts))
        unordered = str | bytes | Mapping | Set | pd.DataFrame
        if isinstance(outputs, unordered) or not hasattr(outputs, "__len__"):
            raise TypeError(f"The model must return a list of strings, not {outputs!r:.80}.")
        if len(outputs) != len(texts):
            raise ValueError(f"The model returned {len(outputs)} outputs for {len(texts)} texts.")
        for text, output in zip(texts, outputs, strict=True):
            if not isinstance(output, str):
                raise TypeError(
                    f"The model returned {output!r:.80}, not a string, for {text!r:.200}."
                )
        # Half of a surrogate pair, as from a cut-off reply, is no character and cannot be saved.
        return [output.encode(errors="replace").decode() for output in outputs]
