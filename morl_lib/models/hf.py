"""A task model from transformers."""

import re
from collections.abc import Mapping
from functools import cache
from os import PathLike
from typing import Any, Self

import torch
from pydantic import NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt, field_validator
from torch import Tensor

from morl_lib.base import lazy
from morl_lib.base.describe import describe
from morl_lib.base.settings import if_given
from morl_lib.models import labels as label_engine
from morl_lib.models import sampler
from morl_lib.models.kernels import is_packed
from morl_lib.models.pretrained import (
    Precision,
    Tokens,
    is_masked,
    load_config,
    load_model,
    load_tokenizer,
    tokenize,
    vocabulary,
)
from morl_lib.models.source import Pretrained

Replies = dict[str, list[Any]]  # an `output` for each text, and from a classifier `probabilities`

CHAT_OPTIONS = {"add_generation_prompt": True, "enable_thinking": False}
SENTENCE_END = re.compile(r'(?=")|(?<=[.!?])')  # before a double quote, or after `.`, `!` or `?`
LINE_END = re.compile(r"[\r\n]")
STOPS = {"sentence": SENTENCE_END, "line": LINE_END}
MASK = "<mask>"
ANSWER = "\0answer\0"  # stands for the template's mask, which an input's own must not be taken for


class HFModel(Pretrained):
    """A causal, chat or encoder-decoder model, by name or folder, and how to sample from it.

    For an input of n tokens an output has at most max(`length_ratio` * n, n + `length_slack`),
    unless `max_new_tokens` is given. With `labels` it is a classifier, and may be a masked model.
    """

    name: str
    top_k: PositiveInt = 10
    temperature: NonNegativeFloat = 1.0
    """0 is greedy decoding."""
    length_ratio: PositiveFloat = 1.5
    length_slack: NonNegativeInt = 10
    max_new_tokens: PositiveInt | None = None
    chat: bool | None = None
    """Whether texts go in as a user's message; by default, if the model has a chat template."""
    system: str | None = if_given()
    """A system message, for a chat model."""
    labels: dict[str, str] | None = if_given()
    """The word for each label, as in `{"0": " terrible", "1": " great"}`."""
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

    def describe(self) -> Any:
        return describe(self)

    def pretrained(self) -> Self:
        return self

    def is_greedy(self) -> bool:
        return bool(self.labels) or self.temperature == 0 or self.top_k == 1

    def label_names(self) -> list[str]:
        return list(self.labels or [])

    def is_masked(self) -> bool:
        return is_masked(self.pinned())

    def tokenizer(self) -> Any:
        return load_tokenizer(self.pinned())

    def auto_class(self) -> Any:
        if load_config(self.pinned()).is_encoder_decoder:
            return lazy.transformers.AutoModelForSeq2SeqLM
        if not self.is_masked():
            return lazy.transformers.AutoModelForCausalLM
        if not self.labels:
            raise ValueError(
                f"{self.name} is a masked model, which writes no text. To classify with it, give "
                f"HFModel(name, labels={{'0': ' terrible', '1': ' great'}}) and put {MASK} in the "
                "template. Otherwise choose a causal, chat or encoder-decoder model."
            )
        return lazy.transformers.AutoModelForMaskedLM

    def load(self, gradients: bool = False) -> Any:
        model = load_model(self.auto_class(), self.pinned(), self.precision)
        if gradients and is_packed(model):
            return load_model(self.auto_class(), self.pinned(), self.precision, pack=False)
        return model

    def is_chat(self) -> bool:
        has_template = bool(self.tokenizer().chat_template)
        if (self.chat or self.system) and not has_template:
            raise ValueError(f"{self.name} has no chat template. Leave out `chat` and `system`.")
        if self.system and self.chat is False:
            raise ValueError("A `system` message needs the chat template. Leave out `chat=False`.")
        return has_template and self.chat is not False

    def adapt(self, template: str) -> str:
        self.auto_class()
        if not self.is_masked():
            return template
        masks = "|".join(map(re.escape, [MASK, self.tokenizer().mask_token]))
        adapted, count = re.subn(masks, lambda _: ANSWER, template)
        if count != 1:
            raise ValueError(
                f"{self.name} is a masked model, so the template needs one {MASK}, as in "
                f"'{{input}} {{prompt}} {MASK} .'; {template!r} has {count}."
            )
        return adapted

    def wrap(self, text: str) -> str:
        """All that the model reads of `text`, up to the start of its reply."""
        if self.is_masked():
            return text.replace(ANSWER, self.tokenizer().mask_token)
        if not self.is_chat():
            return text
        messages = [{"role": "user", "content": text}]
        if self.system is not None:
            messages.insert(0, {"role": "system", "content": self.system})
        return str(self.tokenizer().apply_chat_template(messages, tokenize=False, **CHAT_OPTIONS))

    def prefixes(self, texts: list[str]) -> list[Tokens]:
        options = {"add_special_tokens": not self.is_chat(), "verbose": False}
        wrapped = {text: self.wrap(text) for text in dict.fromkeys(texts)}
        return tokenize(self.tokenizer(), [wrapped[text] for text in texts], **options)

    def bare_tokens(self, texts: list[str]) -> list[Tokens]:
        return tokenize(self.tokenizer(), texts, add_special_tokens=False, verbose=False)

    def limits(self, inputs: list[str]) -> list[int]:
        """The most tokens that each input's output may have."""
        if self.labels:
            longest = max(map(len, self.label_tokens()))
            return [0 if self.is_masked() else longest] * len(inputs)
        if self.max_new_tokens:
            return [self.max_new_tokens] * len(inputs)
        sizes = map(len, self.bare_tokens(inputs))
        return [max(int(self.length_ratio * n), n + self.length_slack) for n in sizes]

    def context(self) -> int:
        """The most tokens that the model reads."""
        config, limit = (
            load_config(self.pinned()).get_text_config(),
            self.tokenizer().model_max_length,
        )
        stated = int(getattr(config, "max_position_embeddings", None) or limit)
        return min(stated, limit) if self.is_masked() else stated  # RoBERTa states two too many

    def needs(self, prefixes: list[Tokens], limits: list[int]) -> list[int]:
        """How much of the context each text and its output take."""
        need = max if load_config(self.pinned()).is_encoder_decoder else sum
        return list(map(need, zip(map(len, prefixes), limits, strict=True)))

    def check_length(self, texts: list[str], inputs: list[str], names: list[str]) -> None:
        self.check_context(self.prefixes(texts), self.limits(inputs), names)

    def check_context(self, prefixes: list[Tokens], limits: list[int], names: list[str]) -> None:
        context, needs = self.context(), zip(names, self.needs(prefixes, limits), strict=True)
        if long := [f"{name} needs {tokens}" for name, tokens in needs if tokens > context]:
            others = f", and {len(long) - 5} more need too many" if len(long) > 5 else ""
            raise ValueError(
                f"With its prompt and output, the input {', '.join(long[:5])} tokens{others}, but "
                f"{self.name} holds {context}. Shorten or drop such inputs, or lower the model's "
                "`max_new_tokens`."
            )

    def reply(
        self, texts: list[str], inputs: list[str], seeds: list[int], stop: re.Pattern[str] | None
    ) -> Replies:
        if not self.labels:
            return {"output": self.generate(texts, inputs, seeds, stop)}
        chances = self.classify(texts, inputs)
        return {"output": [max(p, key=p.__getitem__) for p in chances], "probabilities": chances}

    def read(self, texts: list[str], inputs: list[str]) -> tuple[list[Tokens], list[int]]:
        """Each text's tokens and the limit of its output, if all fit the context."""
        prefixes, limits = self.prefixes(texts), self.limits(inputs)
        self.check_context(prefixes, limits, [f"{text[:60]!r}…" for text in inputs])
        return prefixes, limits

    def generate(
        self, texts: list[str], inputs: list[str], seeds: list[int], stop: re.Pattern[str] | None
    ) -> list[str]:
        """One output for each text, ending at the first token in which `stop` matches."""
        (prefixes, limits), model, tokenizer = (
            self.read(texts, inputs),
            self.load(),
            self.tokenizer(),
        )
        stops, blanks = stop_tokens(model, tokenizer, stop)
        top_k, temperature = (1, 1.0) if self.is_greedy() else (self.top_k, self.temperature)

        def is_done(row: list[int]) -> bool:
            return bool(stops[row[-1]]) and not (blanks is not None and blanks[row].all())

        tokens = sampler.sample(model, prefixes, limits, seeds, stops, top_k, temperature, is_done)
        return list(tokenizer.batch_decode(tokens, skip_special_tokens=True))

    def label_tokens(self) -> list[Tokens]:
        words = list((self.labels or {}).values())
        labels = self.bare_tokens(words)
        for word, tokens in zip(words, labels, strict=True):
            if not tokens or self.tokenizer().unk_token_id in tokens:
                raise ValueError(f"{self.name} cannot spell the label's word {word!r}.")
            if len(tokens) > 1 and self.is_masked():
                raise ValueError(
                    f"The label's word {word!r} is {len(tokens)} tokens, but a mask of {self.name} "
                    "holds one. Choose a commoner word, and put a space before it."
                )
            if sum(other[: len(tokens)] == tokens for other in labels) > 1:
                raise ValueError(f"Another label's word starts with {word!r}. Make them differ.")
        return labels

    def classify(self, texts: list[str], inputs: list[str]) -> list[dict[str, float]]:
        """The probability of each label, among the labels, for each text."""
        (prefixes, _), labels = self.read(texts, inputs), self.label_tokens()
        if self.is_masked():
            places = list(map(self.answer_place, texts, prefixes))
            scores = label_engine.at_masks(self.load(), prefixes, places, [t for [t] in labels])
        else:
            scores = label_engine.after(self.load(), prefixes, labels)
        rows = scores.double().softmax(-1).tolist()
        return [dict(zip(self.label_names(), row, strict=True)) for row in rows]

    def answer_place(self, text: str, tokens: Tokens) -> int:
        """Which of a text's tokens is the template's mask."""
        tokenizer = self.tokenizer()
        masks = [place for place, token in enumerate(tokens) if token == tokenizer.mask_token_id]
        return masks[text.partition(ANSWER)[0].count(tokenizer.mask_token)]


@cache
def stop_tokens(
    model: Any, tokenizer: Any, stop: re.Pattern[str] | None
) -> tuple[Tensor, Tensor | None]:
    """Masks `[vocabulary]`: of the tokens that end an output, and of any that do not yet open one.

    The first has the end tokens and those in which `stop` matches. The second has blank ones.
    """
    stops, blanks = torch.zeros(2, len(model.get_output_embeddings().weight), dtype=torch.bool)
    if stop:
        pieces = vocabulary(tokenizer)[: len(stops)]
        stops[[token for token, piece in enumerate(pieces) if stop.search(piece)]] = True
        blanks[[token for token, piece in enumerate(pieces) if not piece.strip()]] = True
    for ends in (model.generation_config.eos_token_id, tokenizer.eos_token_id):
        if ends is not None:
            stops[ends], blanks[ends] = True, False
    return stops, blanks if stop == LINE_END else None
