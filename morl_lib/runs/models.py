"""What a task needs of a model, and the model that is a user's function."""

from collections.abc import Callable, Mapping, Sequence, Set
from typing import Any, NamedTuple, Self

import pandas as pd

from morl_lib.engine.settings import Settings
from morl_lib.engine.stops import Stop
from morl_lib.runs.identity.describe import describe
from morl_lib.runs.layout import as_messages, rough_tokens

ModelFunction = Callable[[list[str]], Sequence[str]]
Turn = tuple[str, str]  # a role, and what it says


class Request(NamedTuple):
    text: str
    input: str = ""
    """The row's own text, by which an output's length is limited."""
    seed: int = 0
    turns: tuple[Turn, ...] = ()
    """On a chat model, the messages before `text`."""
    raw: bool = False
    """Whether a chat model reads `text` without its chat template."""
    words: str = ""
    """For a classifier that learns them, each label's words, as JSON."""

    def messages(self, system: str | None = None) -> list[dict[str, str]]:
        return as_messages([*self.turns, ("user", self.text)], system)


class Reply(NamedTuple):
    output: str
    input_tokens: int = 0
    output_tokens: int = 0
    cut_off: bool = False
    """Whether it reached its limit of tokens before it ended."""
    probabilities: dict[str, float] | None = None
    """Of each label, from a classifier."""
    refused: bool = False
    """Whether a server refused the text, so that the output is blank and scores 0."""


class Model(Settings):
    """A frozen model. A subclass must define `answer`; the rest has defaults."""

    def answer(self, requests: list[Request], stop: Stop | None) -> list[Reply]:
        """A reply to each request. What follows `stop` is not needed."""
        raise NotImplementedError

    def is_greedy(self) -> bool:
        """Whether a text is known to give the same output every time."""
        return False

    def is_hosted(self) -> bool:
        """Whether a server runs it, so that its replies may cost money."""
        return False

    def sender(self, ledger: Any, asker: tuple[str, str]) -> Any:
        """For a hosted model: what sends the ledger's requests, in place of `answer`."""
        raise NotImplementedError

    def is_chat(self) -> bool:
        return False

    def label_names(self) -> list[str]:
        """The only outputs that it gives, if it is a classifier."""
        return []

    def learns_words(self) -> bool:
        """Whether it is a classifier whose label words come with each prompt."""
        return False

    def for_task(self, template: str, references: list[str]) -> Self:
        """The model with the options that depend on the task. It raises if it cannot serve that."""
        return self

    def as_helper(self, tokens: int) -> Self:
        """The model as a judge or a rewriter, which writes free text of up to `tokens` tokens."""
        return self

    def beside(self, model: "Model") -> Self:
        """The model as a helper of a task's `model`, without the system message meant for that."""
        system = getattr(self, "system", None)
        is_shared = system and system == getattr(model, "system", None)
        return self.model_copy(update={"system": None}) if is_shared else self

    @property
    def escape(self) -> Callable[[str], str]:
        """A function that marks a user's text, so that no part is read as a control token."""
        return str

    def check_length(self, requests: list[Request], names: list[str]) -> None:
        """Refuse the requests, called `names` in the error, that leave no tokens for an output."""

    def load(self) -> Any:
        """Do whatever is slow or may fail, before the first reply."""


class FunctionModel(Model):
    """A user's function from texts to as many outputs."""

    function: ModelFunction

    def describe(self) -> Any:
        return describe(self.function)

    def is_greedy(self) -> bool:
        owner = getattr(self.function, "__self__", None)
        return bool(getattr(self.function, "greedy", getattr(owner, "greedy", False)))

    def answer(self, requests: list[Request], stop: Stop | None) -> list[Reply]:
        texts = [request.text for request in requests]
        outputs: Any = self.function(list(texts))
        unordered = str | bytes | Mapping | Set | pd.DataFrame
        if isinstance(outputs, unordered) or not hasattr(outputs, "__len__"):
            raise TypeError(f"The model must return a list of strings, not {outputs!r:.80}.")
        if len(outputs) != len(texts):
            raise ValueError(f"The model returned {len(outputs)} outputs for {len(texts)} texts.")
        replies = []
        for text, output in zip(texts, outputs, strict=True):
            if not isinstance(output, str):
                raise TypeError(
                    f"The model returned {output!r:.80}, not a string, for {text!r:.200}."
                )
            replies.append(Reply(saveable(output), rough_tokens(text), rough_tokens(output)))
        return replies


def saveable(text: str) -> str:
    """Replace half of a surrogate pair, as a cut-off reply may have, since it cannot be saved."""
    return text.encode(errors="replace").decode()
