"""Partial outputs and their attention cache, for any causal or encoder-decoder model."""

import inspect
from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

import numpy as np
import torch
from torch import Tensor

from morl_lib.models.padding import skipping_padding
from morl_lib.models.pretrained import Tokens, forward, pad, to_device
from morl_lib.models.stems import Stems

SPAN = 2**32  # more than any vocabulary, so one number can hold a branch and a token


def paddable(model: Any) -> bool:
    """Whether prefixes of unequal length can share a batch: a causal model must take positions."""
    arguments = inspect.signature(model.forward).parameters
    return bool(model.config.is_encoder_decoder) or "position_ids" in arguments


class Branches:
    """Row i starts on the branch of `prefixes[branch[i]]`, and may grow by `steps` tokens.

    With `stems`, prefix j follows the stem numbered `stem[j]`. Who is on which branch is kept in
    NumPy, since a GPU would have to be waited for at each change.
    """

    def __init__(
        self,
        model: Any,
        prefixes: Sequence[Tokens],
        branch: np.ndarray,
        steps: int,
        stems: Stems | None = None,
        stem: Sequence[int] = (),
    ) -> None:
        self.model, self.branch, self.steps = model, branch, steps
        self.stems, self.stem = stems, np.array(stem)
        self.paddable = paddable(model)
        self.cache: Any = None
        self.encoded: Any = None
        if model.config.is_encoder_decoder:
            ids, self.mask = pad(prefixes, 0)
            with skipping_padding(model, self.mask):
                self.encoded = model.get_encoder()(input_ids=ids, attention_mask=self.mask)
            config = model.generation_config  # a forced first token may name the language
            start = (config.decoder_start_token_id, config.forced_bos_token_id)
            self.unread, _ = pad([[token for token in start if token is not None]] * len(ids), 0)
        else:
            self.unread, self.mask = pad(prefixes, 0, side="left")

    def next_logits(self) -> Tensor:
        """Logits `[branches, vocabulary]`. `self.branch` says which are whose."""
        from morl_lib.models.cache import preallocate  # takes seconds to import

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
            if self.cache is None and self.encoded is None:
                stack.enter_context(skipping_padding(self.model, self.mask))
            if self.stems:
                inputs["position_ids"] = positions + self.stems.lengths[to_device(self.stem), None]
                inputs |= stack.enter_context(self.stems.attended(self.stem, self.mask, count))
            # Given a strided slice of the states, torch copies the head's weights for each row.
            head = self.model.get_output_embeddings()
            stack.enter_context(head.register_forward_pre_hook(lambda _, x: x[0].contiguous()))
            output, cache = forward(self.model, self.cache, **inputs)
        self.cache = cache if hasattr(cache, "reorder_cache") else None
        return output.logits[:, -1]

    def grow(self, tokens: np.ndarray, going: np.ndarray) -> None:
        """Give each row its token, and keep the rows that `going` marks."""
        children, child = np.unique((self.branch * SPAN + tokens)[going], return_inverse=True)
        rows = assign_cache_rows(children // SPAN)
        self.branch, children = rows[child], children[rows.argsort()]
        parents, new = children // SPAN, to_device(children[:, None] % SPAN)
        if self.cache is None:  # a model without one reads everything again
            self.unread = torch.cat([self.unread[to_device(parents)], new], dim=1)
        else:
            self.cache.reorder_cache(torch.from_numpy(parents))
            self.unread = new
        self.select(parents)
        if self.encoded is None:
            self.mask = torch.nn.functional.pad(self.mask, (0, 1), value=1)

    def select(self, parents: np.ndarray) -> None:
        rows = to_device(parents)
        self.mask = self.mask[rows]
        if self.stems:
            self.stem = self.stem[parents]
        if self.encoded is not None:
            self.encoded = type(self.encoded)(last_hidden_state=self.encoded[0][rows])


def assign_cache_rows(parents: np.ndarray) -> np.ndarray:
    """A row for each child. A first child keeps its parent's, and the others fill the gaps."""
    stays = (np.diff(parents, prepend=-1) > 0) & (parents < len(parents))
    rows = parents.copy()
    rows[~stays] = np.setdiff1d(np.arange(len(parents)), parents[stays])
    return rows
