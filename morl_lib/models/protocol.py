"""What a task needs of its model."""

import re
from os import PathLike
from typing import Any, Protocol, runtime_checkable

from morl_lib.models.function import FunctionModel
from morl_lib.models.hf import HFModel, Replies


@runtime_checkable
class Model(Protocol):
    def describe(self) -> Any:
        """What a run saves of it."""

    def pretrained(self) -> HFModel | None:
        """Itself, if its tokenizer and weights can be read."""

    def is_greedy(self) -> bool:
        """Whether a text is known to give the same output every time."""

    def label_names(self) -> list[str]:
        """The only outputs that it gives, if it is a classifier."""

    def adapt(self, template: str) -> str:
        """The template to fill for it. Raises if it cannot use this one."""

    def check_length(self, texts: list[str], inputs: list[str], names: list[str]) -> None:
        """Refuse the inputs, known by their `names`, whose texts leave no room for an output."""

    def load(self) -> Any:
        """Do whatever is slow or may fail, before the first reply."""

    def reply(
        self, texts: list[str], inputs: list[str], seeds: list[int], stop: re.Pattern[str] | None
    ) -> Replies:
        """Answer each text, under the noise of its seed. What follows `stop` is not needed."""


def as_model(given: Any) -> Model:
    """From a name or folder, a function, or what is a model already."""
    if isinstance(given, str | PathLike):
        return HFModel(given)
    if isinstance(given, Model):
        return given
    if not callable(given):
        raise TypeError(f"The model must be a name or a function, not {given!r:.80}.")
    return FunctionModel(given)
