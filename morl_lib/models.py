"""The frozen task model: one from transformers, or a function."""

import re
from collections.abc import Callable, Sequence
from functools import cache
from os import PathLike
from typing import Any

import torch
import transformers
from pydantic import NonNegativeInt, PositiveFloat, PositiveInt
from torch import Tensor

from morl_lib.base.settings import Settings
from morl_lib.engine import sampler
from morl_lib.engine.kernels import is_packed
from morl_lib.engine.pretrained import (
    Precision,
    Tokens,
    load_config,
    load_model,
    load_tokenizer,
    tokenize,
    vocabulary,
)

ModelFunction = Callable[[list[str]], Sequence[str]]

CHAT_OPTIONS = {"add_generation_prompt": True, "enable_thinking": False}
SENTENCE_END = re.compile(r'(?=")|(?<=[.!?])')
"""Where `stop="sentence"` cuts: before a double quote, or after `.`, `!` or `?`."""


class HFModel(Settings):
    """A causal, chat or encoder-decoder model, by name or folder, and how to sample from it.

    For an input of n tokens an output has at most max(`length_ratio` * n, n + `length_slack`),
    unless `max_new_tokens` is given.
    """

    name: str
    top_k: PositiveInt = 10
    temperature: PositiveFloat = 1.0
    length_ratio: PositiveFloat = 1.5
    length_slack: NonNegativeInt = 10
    max_new_tokens: PositiveInt | None = None
    chat: bool | None = None
    """Whether texts go in as a user's message; by default, if the model has a chat template."""
    precision: Precision = "auto"

    def __init__(self, name: str | PathLike[str] | None = None, **options: Any) -> None:
        super().__init__(**options | {"name": str(name) if isinstance(name, PathLike) else name})

    def auto_class(self) -> Any:
        if load_config(self.name).is_encoder_decoder:
            return transformers.AutoModelForSeq2SeqLM
        return transformers.AutoModelForCausalLM

    def load(self, gradients: bool = False) -> Any:
        model = load_model(self.auto_class(), self.name, self.precision)
        if gradients and is_packed(model):
            return load_model(self.auto_class(), self.name, self.precision, pack=False)
        return model

    def is_chat(self) -> bool:
        has_template = bool(load_tokenizer(self.name).chat_template)
        if self.chat and not has_template:
            raise ValueError(f"{self.name} has no chat template. Leave out `chat=True`.")
        return has_template and self.chat is not False

    def wrap(self, text: str) -> str:
        """All that the model reads of `text`, up to the start of its reply."""
        if not self.is_chat():
            return text
        return str(
            load_tokenizer(self.name).apply_chat_template(
                [{"role": "user", "content": text}], tokenize=False, **CHAT_OPTIONS
            )
        )

    def prefixes(self, texts: list[str]) -> list[Tokens]:
        options = {"add_special_tokens": not self.is_chat(), "verbose": False}
        return tokenize(load_tokenizer(self.name), list(map(self.wrap, texts)), **options)

    def limits(self, inputs: list[str]) -> list[int]:
        """The most tokens that each input's output may have."""
        if self.max_new_tokens:
            return [self.max_new_tokens] * len(inputs)
        options = {"add_special_tokens": False, "verbose": False}
        sizes = map(len, tokenize(load_tokenizer(self.name), inputs, **options))
        return [max(int(self.length_ratio * n), n + self.length_slack) for n in sizes]

    def context(self) -> int:
        """The most tokens that the model reads."""
        config = load_config(self.name).get_text_config()
        stated = getattr(config, "max_position_embeddings", None)
        return int(stated or load_tokenizer(self.name).model_max_length)

    def check_context(self, prefixes: list[Tokens], limits: list[int], names: list[str]) -> None:
        """Refuse the inputs, known by their `names`, that leave no room for an output."""
        context, need = self.context(), max if load_config(self.name).is_encoder_decoder else sum
        needs = zip(names, map(need, zip(map(len, prefixes), limits, strict=True)), strict=True)
        if long := [f"{name} needs {tokens}" for name, tokens in needs if tokens > context]:
            others = f", and {len(long) - 5} more need too many" * (len(long) > 5)
            raise ValueError(
                f"With its prompt and output, the input {', '.join(long[:5])} tokens{others}, but "
                f"{self.name} holds {context}. Shorten or drop such inputs, or lower the model's "
                "`max_new_tokens`."
            )

    def generate(
        self, texts: list[str], inputs: list[str], seeds: list[int], stop: re.Pattern[str] | None
    ) -> list[str]:
        """One output for each text, ending at the first token in which `stop` matches."""
        prefixes, limits = self.prefixes(texts), self.limits(inputs)
        self.check_context(prefixes, limits, [f"{text[:60]!r}…" for text in inputs])
        model, tokenizer = self.load(), load_tokenizer(self.name)
        stops = stop_tokens(model, tokenizer, stop)
        tokens = sampler.sample(model, prefixes, limits, seeds, stops, self.top_k, self.temperature)
        return list(tokenizer.batch_decode(tokens, skip_special_tokens=True))


@cache
def stop_tokens(model: Any, tokenizer: Any, stop: re.Pattern[str] | None) -> Tensor:
    """A mask `[vocabulary]` of the model's end tokens and those in which `stop` matches."""
    mask = torch.zeros(len(model.get_output_embeddings().weight), dtype=torch.bool)
    if stop:
        pieces = vocabulary(tokenizer)[: len(mask)]
        mask[[token for token, piece in enumerate(pieces) if stop.search(piece)]] = True
    if model.generation_config.eos_token_id is not None:
        mask[model.generation_config.eos_token_id] = True
    return mask.to(model.device)


def call_function(model: ModelFunction, texts: list[str]) -> list[str]:
    """The outputs of a user's model, checked to be one string for each text."""
    outputs = model(texts)
    if isinstance(outputs, str) or not hasattr(outputs, "__len__"):
        raise TypeError(f"The model must return a list of strings, not {outputs!r:.80}.")
    if len(outputs) != len(texts):
        raise ValueError(f"The model returned {len(outputs)} outputs for {len(texts)} texts.")
    for text, output in zip(texts, outputs, strict=True):
        if not isinstance(output, str):
            raise TypeError(f"The model returned {output!r:.80}, not a string, for {text!r:.200}.")
    # Half of a surrogate pair, as from a cut-off reply, is no character and could not be saved.
    return [output.encode(errors="replace").decode() for output in outputs]
