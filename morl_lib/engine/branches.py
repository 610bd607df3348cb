"""Partial outputs and their attention cache, for any causal or encoder-decoder model."""

import inspect
from collections.abc import Sequence
from contextlib import ExitStack
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import DynamicCache, DynamicLayer, EncoderDecoderCache

from morl_lib.engine.pretrained import Tokens, forward, pad
from morl_lib.engine.stems import Stems

SPAN = 2**32  # more than any vocabulary, so one number can hold a branch and a token


def paddable(model: Any) -> bool:
    """Whether prefixes of unequal length can share a batch: a causal model must take positions."""
    arguments = inspect.signature(model.forward).parameters
    return bool(model.config.is_encoder_decoder) or "position_ids" in arguments


class Branches:
    """Row i starts on the branch of `prefixes[branch[i]]`, and may grow by `steps` tokens.

    With `stems`, prefix j follows the stem numbered `stem[j]`.
    """

    def __init__(
        self,
        model: Any,
        prefixes: Sequence[Tokens],
        branch: Tensor,
        steps: int,
        stems: Stems | None = None,
        stem: Sequence[int] = (),
    ) -> None:
        self.model, self.branch, self.steps = model, branch, steps
        self.stems, self.stem = stems, branch.new_tensor(stem)
        self.paddable = paddable(model)
        self.cache: Any = None
        self.encoded: Any = None
        if model.config.is_encoder_decoder:
            ids, self.mask = pad(prefixes, 0)
            self.encoded = model.get_encoder()(input_ids=ids, attention_mask=self.mask)
            config = model.generation_config  # a forced first token may name the language
            start = (config.decoder_start_token_id, config.forced_bos_token_id)
            self.unread, _ = pad([[token for token in start if token is not None]] * len(ids), 0)
        else:
            self.unread, self.mask = pad(prefixes, 0, side="left")

    def next_logits(self) -> Tensor:
        """Logits `[branches, vocabulary]`. `self.branch` says which are whose."""
        first, logits = self.cache is None, self.read()
        if first:
            preallocate(self.cache, len(self.branch), self.steps)
        return logits

    def read(self) -> Tensor:
        inputs: dict[str, Any]
        if self.encoded is None:
            count = self.unread.shape[1]
            back = torch.arange(-count, 0, device=self.mask.device)
            positions = (self.mask.sum(1, keepdim=True) + back).clamp(min=0)
            inputs = {"input_ids": self.unread, "position_ids": positions, "logits_to_keep": 1}
        else:
            inputs = {"decoder_input_ids": self.unread, "encoder_outputs": self.encoded}
        if self.paddable:
            inputs["attention_mask"] = self.mask
        with ExitStack() as stack:
            if self.stems:
                inputs["position_ids"] = positions + self.stems.lengths[self.stem, None]
                inputs |= stack.enter_context(self.stems.attended(self.stem, self.mask, count))
            # Given a strided slice of the states, torch copies the head's weights for each row.
            head = self.model.get_output_embeddings()
            stack.enter_context(head.register_forward_pre_hook(lambda _, x: x[0].contiguous()))
            output, cache = forward(self.model, self.cache, **inputs)
        self.cache = cache if hasattr(cache, "reorder_cache") else None
        return output.logits[:, -1]

    def grow(self, tokens: Tensor, going: Tensor) -> None:
        """Give each row its token, and keep the rows that `going` lists."""
        children, child = (self.branch * SPAN + tokens)[going].unique(return_inverse=True)
        rows = assign_cache_rows(children // SPAN)
        self.branch, children = rows[child], children[rows.argsort()]
        parents, tokens = children // SPAN, children[:, None] % SPAN
        if self.cache is None:  # a model without one reads everything again
            self.unread = torch.cat([self.unread[parents], tokens], dim=1)
        else:
            self.cache.reorder_cache(parents)
            self.unread = tokens
        self.select(parents)
        if self.encoded is None:
            self.mask = torch.nn.functional.pad(self.mask, (0, 1), value=1)

    def select(self, parents: Tensor) -> None:
        self.mask = self.mask[parents]
        if self.stems:
            self.stem = self.stem[parents]
        if self.encoded is not None:
            self.encoded = type(self.encoded)(last_hidden_state=self.encoded[0][parents])


def assign_cache_rows(parents: Tensor) -> Tensor:
    """A row for each child. A first child keeps its parent's, and the others fill the gaps."""
    stays = (parents.diff(prepend=parents[:1] - 1) > 0) & (parents < len(parents))
    free = torch.ones_like(stays).index_fill(0, parents[stays], False)
    return parents.masked_scatter(~stays, free.nonzero())


def preallocate(cache: Any, rows: int, steps: int) -> None:
    """Other kinds of layer, such as sliding windows, keep their own slower ways."""
    if isinstance(cache, EncoderDecoderCache):
        preallocate(cache.self_attention_cache, rows, steps)
        preallocate(cache.cross_attention_cache, rows, 0)
    elif isinstance(cache, DynamicCache):
        for index, layer in enumerate(cache.layers):
            if type(layer) is DynamicLayer:
                cache.layers[index] = PreallocatedLayer(layer, rows, steps)


class PreallocatedLayer(DynamicLayer):
    """One layer's keys and values `[branches, heads, tokens, width]`, changed in place.

    The stock layer copies itself twice a step: to reorder its rows, and to add a token.
    """

    def __init__(self, layer: Any, rows: int, steps: int) -> None:
        vars(self).update(vars(layer))
        self.buffers = []
        for states in (layer.keys, layer.values):
            branches, heads, tokens, width = states.shape
            self.buffers.append(states.new_empty(rows, heads, tokens + steps, width))
            self.buffers[-1][:branches, :, :tokens] = states
        self.expose(branches, tokens)

    def expose(self, branches: int, tokens: int) -> tuple[Tensor, Tensor]:
        self.keys, self.values = (buffer[:branches, :, :tokens] for buffer in self.buffers)
        return self.keys, self.values

    def update(
        self, key_states: Tensor, value_states: Tensor, *_: Any, **__: Any
    ) -> tuple[Tensor, Tensor]:
        tokens = self.get_seq_length()
        for buffer, states in zip(self.buffers, (key_states, value_states), strict=True):
            buffer[: len(states), :, tokens : tokens + 1] = states
        return self.expose(len(key_states), tokens + 1)

    def reorder_cache(self, parents: Tensor) -> None:
        tokens, (sources, targets) = self.get_seq_length(), row_copies(parents)
        for buffer in self.buffers:
            # torch copies one element at a time, so give it the widest that it has.
            wide = buffer.view(torch.complex128) if buffer.shape[-1] % 8 == 0 else buffer
            wide[targets, :, :tokens] = wide[sources, :, :tokens]
        self.expose(len(parents), tokens)


@lru_cache(maxsize=1)  # every layer asks, and `nonzero` waits for a GPU
def row_copies(parents: Tensor) -> tuple[Tensor, Tensor]:
    targets = (parents != torch.arange(len(parents), device=parents.device)).nonzero()[:, 0]
    return parents[targets], targets
