"""The frozen task model: one from transformers, or a function."""

import re
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import torch
import transformers
from pydantic import NonNegativeInt, PositiveFloat, PositiveInt
from torch import Tensor

from morl_lib import sampler
from morl_lib.kernels import is_packed
from morl_lib.pretrained import (
    Precision,
    load_config,
    load_model,
    load_tokenizer,
    tokenize,
    vocabulary,
)
from morl_lib.settings import Settings

ModelFunction = Callable[[list[str]], Sequence[str]]

SENTENCE_END = re.compile(r'(?=")|(?<=[.!?])')
"""Where `stop="sentence"` cuts: before a double quote, or after `.`, `!` or `?`."""


class HFModel(Settings):
    """A causal or encoder-decoder model, by name or folder, and how to sample from it.

    For an input of n tokens an output has at most max(`length_ratio` * n, n + `length_slack`).
    """

    name: str
    top_k: PositiveInt = 10
    temperature: PositiveFloat = 1.0
    length_ratio: PositiveFloat = 1.5
    length_slack: NonNegativeInt = 10
    precision: Precision = "auto"

    def __init__(self, name: str | None = None, **options: Any) -> None:
        super().__init__(**options | {"name": name})

    def auto_class(self) -> Any:
        if load_config(self.name).is_encoder_decoder:
            return transformers.AutoModelForSeq2SeqLM
        return transformers.AutoModelForCausalLM

    def load(self, gradients: bool = False) -> Any:
        model = load_model(self.auto_class(), self.name, self.precision)
        if gradients and is_packed(model):
            return load_model(self.auto_class(), self.name, self.precision, pack=False)
        return model

    def limits(self, inputs: list[str]) -> list[int]:
        """The most tokens that each input's output may have."""
        sizes = map(len, tokenize(load_tokenizer(self.name), inputs, add_special_tokens=False))
        return [max(int(self.length_ratio * n), n + self.length_slack) for n in sizes]

    def generate(
        self, texts: list[str], inputs: list[str], seeds: list[int], stop: re.Pattern[str] | None
    ) -> list[str]:
        """One output for each text, ending at the first token in which `stop` matches."""
        model, tokenizer = self.load(), load_tokenizer(self.name)
        prefixes, limits = tokenize(tokenizer, texts), self.limits(inputs)

        context = getattr(model.config, "max_position_embeddings", None)
        seq2seq = model.config.is_encoder_decoder
        for prefix, limit, text in zip(prefixes, limits, inputs, strict=True):
            needed = max(len(prefix), limit) if seq2seq else len(prefix) + limit
            if context and needed > context:
                raise ValueError(
                    f"The input {text[:60]!r}… needs {needed} tokens with its prompt and output, "
                    f"but {self.name} holds {context}. Shorten it or leave it out."
                )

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
    return list(outputs)
