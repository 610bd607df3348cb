"""A local model as a task's model: `LM`, with chat templates, and optionally as a classifier."""

import re
from collections.abc import Callable, Mapping
from functools import lru_cache
from os import PathLike
from typing import Any, Literal, Self

from pydantic import NonNegativeInt, field_validator

from morl_lib.engine import lazy
from morl_lib.engine.pretrained import Tokens
from morl_lib.engine.stops import Stop
from morl_lib.engine.text import encode, escape_controls
from morl_lib.lm import CACHED, LM
from morl_lib.runs.layout import MASK, chat_text
from morl_lib.runs.models import FunctionModel, Model, Reply, Request

CHAT_OUTPUT_TOKENS = 128  # the default `room` of a chat model, if there are no references


class HFModel(LM, Model):
    """A causal, chat or encoder-decoder model, by name or folder, and how to sample from it.

    For an input of n tokens an output has at most max(`length_ratio` * n, n + `length_slack`,
    `room`), and more if it reasons, unless `max_new_tokens` is given. With `labels` it is a
    classifier, and may be a masked model.
    """

    room: NonNegativeInt | None = None
    """The minimum limit on an output's tokens; by default enough for the longest reference."""
    chat: bool | None = None
    """Whether texts go through the chat template; by default, if the model has one."""
    system: str | None = None
    """A system message, for a chat model."""
    labels: dict[str, str] | Literal["learn"] | None = None
    """The word for each label, as in `{"0": "terrible", "1": "great"}`, or "learn"."""
    classes: tuple[str, ...] | None = None
    """The labels whose words are learned; by default those that the references name."""

    __init__ = LM.__init__  # so that `help` and type checkers know that the name may come first

    @field_validator("labels", mode="before")
    @classmethod
    def _name_labels(cls, given: Any) -> Any:
        if isinstance(given, list | tuple):
            given = {str(word).strip(): word for word in given}
        if isinstance(given, Mapping):
            if len(given) < 2:
                raise ValueError(f"A classifier needs two labels or more, not {dict(given)}.")
            return {str(label): word for label, word in given.items()}
        return given

    def classifier(self) -> Any:
        """The object that scores this model's `labels`."""
        from morl_lib.optimizer.classifiers import GivenWords, LearnedWords

        return LearnedWords(self) if self.learns_words() else GivenWords(self)

    def is_greedy(self) -> bool:
        return bool(self.labels) or super().is_greedy()

    def label_names(self) -> list[str]:
        return list((self.classes if self.learns_words() else self.labels) or [])

    def learns_words(self) -> bool:
        return self.labels == "learn"

    def is_chat(self) -> bool:
        has_template = bool(self.tokenizer().chat_template)
        if (self.chat or self.system) and not has_template:
            raise ValueError(f"{self.name} has no chat template. Leave out `chat` and `system`.")
        if self.system and self.chat is False:
            raise ValueError("A `system` message needs the chat template. Leave out `chat=False`.")
        return has_template and self.chat is not False

    def auto_class(self) -> Any:
        if self.labels and self.is_masked():
            return lazy.transformers.AutoModelForMaskedLM
        return super().auto_class()

    def for_task(self, template: str, references: list[str]) -> Self:
        if self.labels:
            options = self.classifier().options_for(template, references)
            return self.model_copy(update=options | {"room": 0})
        if self.room is not None or self.max_new_tokens:
            return self.model_copy(update={"room": self.room or 0})
        if references:
            longest = max(map(len, self.bare_tokens(references)))
            output_tokens = int(self.length_ratio * longest) + self.length_slack
        else:
            output_tokens = CHAT_OUTPUT_TOKENS if self.is_chat() else 0
        return self.model_copy(update={"room": output_tokens})

    def as_helper(self, tokens: int) -> Self:
        limit = max(self.max_new_tokens or 0, tokens)
        # A helper's request has no input, so the slack is its limit, and reasoning may add to it.
        changes = {"length_slack": limit, "max_new_tokens": None, "room": 0, "labels": None}
        return self.model_copy(update=changes)

    @property
    def escape(self) -> Callable[[str], str]:
        controls, pattern = control_texts(self.tokenizer())
        return lambda text: escape_controls(text, controls) if pattern.search(text) else text

    def wrap(self, requests: list[Request], chat: bool) -> list[str]:
        """All the text that the model reads for each request, up to the start of its reply."""
        tokenizer = self.tokenizer()
        if self.is_masked():
            return [request.text.replace(MASK, tokenizer.mask_token) for request in requests]
        if chat:
            return [chat_text(tokenizer, request.messages(self.system)) for request in requests]
        return self.as_read([request.text for request in requests])

    def prefixes(self, requests: list[Request]) -> list[Tokens]:
        """The tokens that the model reads for each request."""
        is_chat = self.is_chat()
        keys = [Request(r.text, turns=r.turns, raw=r.raw or not is_chat) for r in requests]
        tokens: dict[Request, Tokens] = {}
        for raw in (True, False):
            some = [key for key in dict.fromkeys(keys) if key.raw == raw]
            rows = encode(self.tokenizer(), self.wrap(some, chat=not raw), framed=raw)
            tokens |= zip(some, map(tuple, rows), strict=True)
        return [tokens[key] for key in keys]

    def least_limits(self, requests: list[Request]) -> list[int]:
        """The tokens that the context must have left for each output."""
        if self.labels:
            return [self.classifier().answer_tokens()] * len(requests)
        return self.limits([request.input for request in requests])

    def check_length(self, requests: list[Request], names: list[str]) -> None:
        self.auto_class()
        self.check_context(self.prefixes(requests), self.least_limits(requests), names)

    def answer(self, requests: list[Request], stop: Stop | None) -> list[Reply]:
        prefixes = self.prefixes(requests)
        limits = self.least_limits(requests)
        self.check_context(prefixes, limits, [f"{request.input[:60]!r}…" for request in requests])
        if self.labels:
            return list(self.classifier().answer(prefixes, requests))
        if self.room and not self.max_new_tokens:  # as much of it as the context has left
            context = self.context()
            taken = [0] * len(prefixes) if self.is_seq2seq() else list(map(len, prefixes))
            allowed = [min(self.room, context - tokens) for tokens in taken]
            limits = list(map(max, limits, allowed))
        outputs = self.generate(prefixes, limits, [request.seed for request in requests], stop)
        return [
            Reply(output.text, len(prefix), output.tokens, output.is_cut_off)
            for prefix, output in zip(prefixes, outputs, strict=True)
        ]


def as_model(given: Any) -> Model:
    """The model for a name or folder, a function, or what is a model already."""
    if isinstance(given, str | PathLike):
        return HFModel(given)
    if isinstance(given, Model):
        return given
    if not callable(given):
        kind = type(given).__name__  # its value is not shown, since options may hold a key
        raise TypeError(f"The model must be a name or a function, but its type is {kind}.")
    return FunctionModel(function=given)


@lru_cache(CACHED)
def control_texts(tokenizer: Any) -> tuple[list[str], re.Pattern[str]]:
    """The texts that a tokenizer reads as control tokens, and a pattern for any of them."""
    texts = [token.content for token in tokenizer.added_tokens_decoder.values() if token.special]
    texts = [text for text in dict.fromkeys([*texts, MASK]) if len(text) > 1]
    return texts, re.compile("|".join(map(re.escape, texts)))
