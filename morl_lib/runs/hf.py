"""A local model from transformers."""

import json
import re
from collections.abc import Callable, Mapping
from functools import lru_cache
from os import PathLike
from typing import Annotated, Any, Literal, Self

import numpy as np
import torch
from pydantic import (
    BeforeValidator,
    NonNegativeFloat,
    NonNegativeInt,
    PlainSerializer,
    PositiveFloat,
    PositiveInt,
    field_validator,
)
from torch import Tensor

from morl_lib.engine import labels as label_engine
from morl_lib.engine import lazy, sampler
from morl_lib.engine import text as portable
from morl_lib.engine.kernels import is_packed
from morl_lib.engine.pretrained import (
    Precision,
    Tokens,
    is_masked,
    load_config,
    load_model,
    load_tokenizer,
    special_tokens,
    tokenize,
    vocabulary,
    whole_words,
)
from morl_lib.engine.settings import Settings
from morl_lib.optimizer.endpoint import Endpoint
from morl_lib.runs.identity.weights import Pretrained
from morl_lib.runs.imports import Function
from morl_lib.runs.models import FunctionModel, Model, Reply, Request, Stop

MASK = "<mask>"
MOST_CLASSES = 100
MOST_NAMED = 5  # inputs, in the error about those that are too long
CACHED_LOGS = 2**26  # words' log-probabilities that are kept, so that new words cost no new pass
CHAT_ROOM = 128  # tokens for a chat model's output, where no reference says how many it needs
CACHED = 8  # models or tokenizers, so that one which is replaced can be freed
THOUGHT_TAGS = ("<think>", "</think>")
# A label's word follows these with no space: a line break, an opening quote or bracket, or a
# character of a script that has no spaces.
JOINS_NEXT_WORD = re.compile(
    r"""(\n|(^|\s)["']|[(\[“«\u0e00-\u0eff\u3000-\u9fff\uff00-\uffef])\Z"""
)


class HFModel(Pretrained, Model):
    """A causal, chat or encoder-decoder model, by name or folder, and how to sample from it.

    For an input of n tokens an output has at most max(`length_ratio` * n, n + `length_slack`,
    `room`), unless `max_new_tokens` is given. With `labels` it is a classifier, and may be a masked
    model.
    """

    name: str
    top_k: PositiveInt = 10
    temperature: NonNegativeFloat = 1.0
    """0 is greedy decoding."""
    length_ratio: PositiveFloat = 1.5
    length_slack: NonNegativeInt = 10
    room: NonNegativeInt | None = None
    """Tokens that any output may have; by default enough for the longest reference."""
    max_new_tokens: PositiveInt | None = None
    chat: bool | None = None
    """Whether texts go through the chat template; by default, if the model has one."""
    system: str | None = None
    """A system message, for a chat model."""
    labels: dict[str, str] | Literal["learn"] | None = None
    """The word for each label, as in `{"0": "terrible", "1": "great"}`, or "learn"."""
    classes: tuple[str, ...] | None = None
    """The labels whose words are learned; by default those that the references name."""
    precision: Precision = "auto"

    def __init__(self, name: str | PathLike[str] | None = None, **options: Any) -> None:
        super().__init__(**options | {"name": name})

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

    def is_greedy(self) -> bool:
        return bool(self.labels) or self.temperature == 0 or self.top_k == 1

    def label_names(self) -> list[str]:
        return list((self.classes if self.learns_words() else self.labels) or [])

    def learns_words(self) -> bool:
        return self.labels == "learn"

    def is_masked(self) -> bool:
        return is_masked(self.pinned())

    def is_seq2seq(self) -> bool:
        return bool(load_config(self.pinned()).is_encoder_decoder)

    def is_chat(self) -> bool:
        has_template = bool(self.tokenizer().chat_template)
        if (self.chat or self.system) and not has_template:
            raise ValueError(f"{self.name} has no chat template. Leave out `chat` and `system`.")
        if self.system and self.chat is False:
            raise ValueError("A `system` message needs the chat template. Leave out `chat=False`.")
        return has_template and self.chat is not False

    def tokenizer(self) -> Any:
        return load_tokenizer(self.pinned())

    def auto_class(self) -> Any:
        if self.is_seq2seq():
            return lazy.transformers.AutoModelForSeq2SeqLM
        if not self.is_masked():
            return lazy.transformers.AutoModelForCausalLM
        if not self.labels:
            raise ValueError(
                f"{self.name} is a masked model, which writes no text. To classify with it, give "
                f"HFModel(name, labels='learn') and put {MASK} in the template. Otherwise choose "
                "a causal, chat or encoder-decoder model."
            )
        return lazy.transformers.AutoModelForMaskedLM

    def load(self, gradients: bool = False) -> Any:
        model = load_model(self.auto_class(), self.pinned(), self.precision)
        if gradients and is_packed(model):
            return load_model(self.auto_class(), self.pinned(), self.precision, pack=False)
        return model

    def for_task(self, template: str, references: list[str]) -> Self:
        if self.learns_words():
            self.has_space_before_answer(template)  # which checks its mask
            return self.model_copy(update={"classes": self.classes_of(references), "room": 0})
        if isinstance(self.labels, dict):
            gap = " " if self.has_space_before_answer(template) else ""
            spelt = {k: w if w[:1].isspace() else gap + w for k, w in self.labels.items()}
            return self.model_copy(update={"labels": spelt, "room": 0})
        if self.room is not None or self.max_new_tokens:
            return self.model_copy(update={"room": self.room or 0})
        if references:
            longest = max(map(len, self.bare_tokens(references)))
            room = int(self.length_ratio * longest) + self.length_slack
        else:
            room = CHAT_ROOM if self.is_chat() else 0
        return self.model_copy(update={"room": room})

    def classes_of(self, references: list[str]) -> tuple[str, ...]:
        if self.is_seq2seq():
            raise ValueError(f"labels='learn' needs a masked or causal model, unlike {self.name}.")
        classes = self.classes or tuple(sorted({text.strip() for text in references}))
        if not 2 <= len(classes) <= MOST_CLASSES:
            raise ValueError(
                f"labels='learn' takes the labels from the references, which must name 2 to "
                f"{MOST_CLASSES} of them, not {len(classes)}."
            )
        return classes

    def has_space_before_answer(self, template: str) -> bool:
        if not self.is_masked():
            return not (self.is_chat() or self.is_seq2seq() or JOINS_NEXT_WORD.search(template))
        before, *after = re.split(f"{MASK}|{re.escape(self.tokenizer().mask_token)}", template)
        if len(after) != 1:
            raise ValueError(
                f"{self.name} is a masked model, so the template needs one {MASK}, as in "
                f"'{{input}} {{prompt}} {MASK} .'; {template!r} has {len(after)}."
            )
        return before.endswith(" ")

    def as_helper(self, tokens: int) -> Self:
        limit = max(self.max_new_tokens or 0, tokens)
        return self.model_copy(update={"max_new_tokens": limit, "labels": None})

    @property
    def escape(self) -> Callable[[str], str]:
        controls, pattern = control_texts(self.tokenizer())
        return lambda text: (
            portable.escape_controls(text, controls) if pattern.search(text) else text
        )

    def wrap(self, requests: list[Request], chat: bool) -> list[str]:
        """All the text that the model reads for each request, up to the start of its reply."""
        tokenizer = self.tokenizer()
        if self.is_masked():
            return [request.text.replace(MASK, tokenizer.mask_token) for request in requests]
        if chat:
            return [portable.chat_text(tokenizer, r.messages(self.system)) for r in requests]
        if self.is_seq2seq():
            return [request.text for request in requests]
        return [portable.without_trailing_spaces(request.text) for request in requests]

    def prefixes(self, requests: list[Request]) -> list[Tokens]:
        """The tokens that the model reads for each request."""
        is_chat = self.is_chat()
        keys = [Request(r.text, turns=r.turns, raw=r.raw or not is_chat) for r in requests]
        tokens: dict[Request, Tokens] = {}
        for raw in (True, False):
            some = [key for key in dict.fromkeys(keys) if key.raw == raw]
            rows = portable.encode(self.tokenizer(), self.wrap(some, chat=not raw), framed=raw)
            tokens |= zip(some, map(tuple, rows), strict=True)
        return [tokens[key] for key in keys]

    def bare_tokens(self, texts: list[str]) -> list[Tokens]:
        return tokenize(self.tokenizer(), texts, add_special_tokens=False, verbose=False)

    def context(self) -> int:
        """The most tokens that the model reads."""
        config = load_config(self.pinned()).get_text_config()
        limit = self.tokenizer().model_max_length
        stated = int(getattr(config, "max_position_embeddings", None) or limit)
        return min(stated, limit) if self.is_masked() else stated  # RoBERTa states two too many

    def least_limits(self, requests: list[Request]) -> list[int]:
        """The tokens that each output must have room for."""
        if self.learns_words():
            return [0 if self.is_masked() else 1] * len(requests)
        if self.labels:
            longest = max(map(len, self.label_tokens()))
            return [0 if self.is_masked() else longest] * len(requests)
        if self.max_new_tokens:
            return [self.max_new_tokens] * len(requests)
        sizes = map(len, self.bare_tokens([request.input for request in requests]))
        return [max(int(self.length_ratio * n), n + self.length_slack) for n in sizes]

    def needs(self, prefixes: list[Tokens], limits: list[int]) -> list[int]:
        """How much of the context each text and its output take."""
        need = max if self.is_seq2seq() else sum
        return list(map(need, zip(map(len, prefixes), limits, strict=True)))

    def check_length(self, requests: list[Request], names: list[str]) -> None:
        self.auto_class()
        self.check_context(self.needs(self.prefixes(requests), self.least_limits(requests)), names)

    def check_context(self, needs: list[int], names: list[str]) -> None:
        context = self.context()
        long = [f"{name} needs {n}" for name, n in zip(names, needs, strict=True) if n > context]
        if long:
            named = ", ".join(long[:MOST_NAMED])
            unnamed = len(long[MOST_NAMED:])
            others = f", and {unnamed} more need too many" if unnamed else ""
            raise ValueError(
                f"With its prompt and output, the input {named} tokens{others}, but "
                f"{self.name} holds {context}. Shorten or drop such inputs, or lower the model's "
                "`max_new_tokens`."
            )

    def answer(self, requests: list[Request], stop: Stop | None) -> list[Reply]:
        prefixes = self.prefixes(requests)
        limits = self.least_limits(requests)
        names = [f"{request.input[:60]!r}…" for request in requests]
        self.check_context(self.needs(prefixes, limits), names)
        if self.learns_words():
            return self.classified(prefixes, self.learned_scores(prefixes, requests))
        if self.labels:
            return self.classified(prefixes, self.given_scores(prefixes))
        if self.room and not self.max_new_tokens:  # as much of it as the context has left
            context = self.context()
            taken = [0] * len(prefixes) if self.is_seq2seq() else list(map(len, prefixes))
            rooms = [min(self.room, context - tokens) for tokens in taken]
            limits = list(map(max, limits, rooms))
        return self.generate(prefixes, limits, [request.seed for request in requests], stop)

    def generate(
        self, prefixes: list[Tokens], limits: list[int], seeds: list[int], stop: Stop | None
    ) -> list[Reply]:
        model = self.load()
        tokenizer = self.tokenizer()
        ends = end_tokens(model, tokenizer)
        hidden = hidden_tokens(tokenizer)
        # Some chat templates open the model's reasoning for it.
        is_thinking = tokenizer.decode(prefixes[0][-4:]).rstrip().endswith(THOUGHT_TAGS[0])

        def text_of(tokens: list[int]) -> str:
            text = str(tokenizer.decode([token for token in tokens if token not in hidden]))
            return THOUGHT_TAGS[0] + text if is_thinking else text

        def is_done(tokens: list[int]) -> bool:
            """Whether one more letter would no longer be kept."""
            if tokens[-1] in ends or not stop:
                return tokens[-1] in ends
            answer = portable.tidy_output(text_of(tokens) + "x")
            return portable.tidy_output(answer, stop.kept) != answer

        top_k, temperature = (1, 1.0) if self.is_greedy() else (self.top_k, self.temperature)
        stops = stop_tokens(model, tokenizer, stop)
        drawn = sampler.sample(model, prefixes, limits, seeds, stops, top_k, temperature, is_done)
        replies = []
        for row, prefix, limit in zip(drawn, prefixes, limits, strict=True):
            is_cut_off = len(row) == limit and not is_done(row)
            replies.append(Reply(text_of(row), len(prefix), len(row), is_cut_off))
        return replies

    def label_tokens(self) -> list[Tokens]:
        tokenizer = self.tokenizer()
        words = list(self.labels.values()) if isinstance(self.labels, dict) else []
        labels = [tuple(portable.word_tokens(tokenizer, word)) for word in words]
        for word, tokens in zip(words, labels, strict=True):
            if not tokens or tokenizer.unk_token_id in tokens:
                raise ValueError(f"{self.name} cannot spell the label's word {word!r}.")
            if len(tokens) > 1 and self.is_masked():
                raise ValueError(
                    f"The label's word {word!r} is {len(tokens)} tokens, but a mask of {self.name} "
                    "holds one. Choose a commoner word, or give labels='learn'."
                )
            if sum(other[: len(tokens)] == tokens for other in labels) > 1:
                raise ValueError(f"Another label's word starts with {word!r}. Make them differ.")
        return labels

    def given_scores(self, prefixes: list[Tokens]) -> Tensor:
        """`[texts, labels]`: the log-probability of each label's word."""
        labels = self.label_tokens()
        if self.is_masked():
            return self.at_masks(prefixes, [token for [token] in labels])
        return label_engine.after(self.load(), prefixes, labels)

    def learned_scores(self, prefixes: list[Tokens], requests: list[Request]) -> Tensor:
        """`[texts, labels]`: each label's bias, plus its words' weighted log-probabilities."""
        logs = self.word_logs(prefixes)
        scores = np.empty((len(prefixes), len(self.label_names())))
        for text in dict.fromkeys(request.words for request in requests):
            words = json.loads(text or "{}")
            if set(words) != set(self.label_names()):
                raise ValueError(
                    f"This prompt has words for {list(words)}, and not for {self.label_names()}."
                )
            rows = [place for place, request in enumerate(requests) if request.words == text]
            for column, label in enumerate(self.label_names()):
                places = np.searchsorted(self.word_ids(), words[label]["tokens"])
                weights = list(words[label]["words"].values())
                scores[rows, column] = words[label]["bias"] + logs[np.ix_(rows, places)] @ weights
        return torch.from_numpy(scores)

    def word_ids(self) -> list[int]:
        return whole_words(self.tokenizer())

    def word_logs(self, prefixes: list[Tokens]) -> np.ndarray:
        """The log-probability of each whole word in the place of the answer, `[texts, words]`."""
        model = self.load()
        ids = self.word_ids()
        known = recent_logs(model)
        new = [prefix for prefix in dict.fromkeys(prefixes) if prefix not in known]
        if new:
            if self.is_masked():
                logs = self.at_masks(new, ids)
            else:
                logs = label_engine.at_ends(model, new, ids)
            known.update(zip(new, map(np.copy, logs.numpy(force=True)), strict=True))
        found = np.stack([known[prefix] for prefix in prefixes])
        for oldest in list(known)[: -max(CACHED_LOGS // len(ids), len(prefixes))]:
            del known[oldest]
        return found

    def classified(self, prefixes: list[Tokens], scores: Tensor) -> list[Reply]:
        """The likeliest label for each text, with the probability of each among the labels."""
        replies = []
        for prefix, row in zip(prefixes, scores.double().softmax(-1).tolist(), strict=True):
            probabilities = dict(zip(self.label_names(), row, strict=True))
            likeliest = max(probabilities, key=probabilities.__getitem__)
            replies.append(Reply(likeliest, len(prefix), 1, probabilities=probabilities))
        return replies

    def at_masks(self, prefixes: list[Tokens], tokens: list[int]) -> Tensor:
        """The log-probabilities `[texts, tokens]` at each text's mask."""
        mask = self.tokenizer().mask_token_id
        places = [prefix.index(mask) for prefix in prefixes]
        return label_engine.at_masks(self.load(), prefixes, places, tokens)


def as_model(given: Any) -> Model:
    """The model for a name or folder, a function, or what is a model already."""
    if isinstance(given, str | PathLike):
        return HFModel(given)
    if isinstance(given, Model):
        return given
    if not callable(given):
        raise TypeError(f"The model must be a name or a function, not {given!r:.80}.")
    return FunctionModel(function=given)


def from_option(given: Any) -> Model:
    """The model that a judge's option or a params file names. A name alone decodes greedily."""
    if isinstance(given, Mapping):
        kinds = {"endpoint": Endpoint, "function": Function}
        given = kinds.get(given.get("kind", ""), HFModel)(**given)
    return HFModel(given, temperature=0) if isinstance(given, str) else as_model(given)


def to_option(model: Any) -> Any:
    """A model as a params file would have it. It imports no function that the file names."""
    named = model.function if isinstance(model, FunctionModel) else model
    return named.model_dump(mode="json") if isinstance(named, Settings) else model.describe()


ModelOption = Annotated[Any, BeforeValidator(from_option), PlainSerializer(to_option)]


@lru_cache(CACHED)
def control_texts(tokenizer: Any) -> tuple[list[str], re.Pattern[str]]:
    """The texts that a tokenizer reads as control tokens, and a pattern for any of them."""
    texts = [token.content for token in tokenizer.added_tokens_decoder.values() if token.special]
    texts = [text for text in dict.fromkeys([*texts, MASK]) if len(text) > 1]
    return texts, re.compile("|".join(map(re.escape, texts)))


@lru_cache(CACHED)
def hidden_tokens(tokenizer: Any) -> set[int]:
    """The special tokens that an output leaves out: all but those around its reasoning."""
    tokens = special_tokens(tokenizer)
    return {token for token in tokens if tokenizer.decode([token]) not in THOUGHT_TAGS}


@lru_cache(1)
def recent_logs(model: Any) -> dict[Tokens, np.ndarray]:
    return {}


def end_tokens(model: Any, tokenizer: Any) -> set[int]:
    ends = model.generation_config.eos_token_id
    return {*(ends if isinstance(ends, list) else [ends]), tokenizer.eos_token_id} - {None}


@lru_cache(CACHED)
def stop_tokens(model: Any, tokenizer: Any, stop: Stop | None) -> Tensor:
    """A mask `[vocabulary]` of the tokens at which an output may end."""
    stops = torch.zeros(len(model.get_output_embeddings().weight), dtype=torch.bool)
    if stop:
        pieces = vocabulary(tokenizer)[: len(stops)]
        stops[[token for token, piece in enumerate(pieces) if re.search(stop.marks, piece)]] = True
    stops[list(end_tokens(model, tokenizer))] = True
    return stops
