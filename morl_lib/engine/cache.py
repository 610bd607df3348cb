"""An attention cache that changes in place.

It extends classes of transformers, which takes seconds to import, so it is imported on first use.
"""

from functools import lru_cache
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers.cache_utils import DynamicCache, DynamicLayer, EncoderDecoderCache

from morl_lib.engine.pretrained import to_device


def preallocate(cache: Any, rows: int, steps: int) -> None:
    """Make a cache's layers change in place. Other kinds, such as sliding windows, are left."""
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
        tokens = self.get_seq_length()
        sources, targets = row_copies(parents)
        for buffer in self.buffers:
            # torch copies one element at a time, so give it the widest that it has.
            wide = buffer.view(torch.complex128) if buffer.shape[-1] % 8 == 0 else buffer
            wide[targets, :, :tokens] = wide[sources, :, :tokens]
        self.expose(len(parents), tokens)


@lru_cache(maxsize=1)  # every layer asks
def row_copies(parents: Tensor) -> tuple[Tensor, Tensor]:
    """The rows to copy and where they go, for `parents` on the CPU."""
    sources = parents.numpy()
    targets = np.flatnonzero(sources != np.arange(len(sources)))
    return to_device(sources[targets]), to_device(targets)
