"""A stem is a run of tokens with which several prefixes open. It is read and cached once.

Each row then attends to its stem's keys and to its own, as in Hydragen (Juravsky et al. 2024).
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor

from morl_lib.base import lazy
from morl_lib.models.pretrained import Tokens, forward, pad, to_device

SHORTEST = 16  # tokens; a shorter stem is as quickly read again
# These take any attention function, and need nothing of it but a scaled dot product.
SHARING = {"gemma", "gpt2", "gpt_neox", "llama", "mistral", "olmo2", "opt", "phi", "qwen2", "qwen3"}


def find_stems(model: Any, prefixes: Sequence[Tokens]) -> dict[Tokens, Tokens]:
    """The stem of each prefix that gains by one. A prefix keeps at least a token of its own."""
    if model.config.model_type not in SHARING or getattr(model.config, "sliding_window", None):
        return {}
    ordered = sorted({prefix for prefix in prefixes if len(prefix) > SHORTEST})
    common = [shared_length(a[:-1], b[:-1]) for a, b in pairwise(ordered)]

    def best(start: int, end: int) -> tuple[int, dict[Tokens, Tokens]]:
        """The tokens saved in `ordered[start:end]`, by one stem or by those of its parts."""
        if end - start < 2:
            return 0, {}
        length = min(common[start : end - 1])
        cuts = [i + 1 for i in range(start, end - 1) if common[i] == length]
        parts = [best(*part) for part in pairwise([start, *cuts, end])]
        together, apart = (end - start - 1) * length, sum(saved for saved, _ in parts)
        if length >= SHORTEST and together >= apart:
            return together, dict.fromkeys(ordered[start:end], ordered[start][:length])
        return apart, {prefix: stem for _, stems in parts for prefix, stem in stems.items()}

    return best(0, len(ordered))[1]


def shared_length(one: Tokens, other: Tokens) -> int:
    unequal = (place for place, (a, b) in enumerate(zip(one, other, strict=False)) if a != b)
    return next(unequal, min(len(one), len(other)))


class Stems:
    """Each layer's keys and values `[stems, heads, tokens, width]`."""

    def __init__(self, model: Any, stems: Sequence[Tokens]) -> None:
        lazy.transformers.AttentionInterface.register("stems", attend)
        self.model, (ids, self.mask) = model, pad(stems, 0)
        _, cache = forward(model.base_model, None, input_ids=ids, attention_mask=self.mask)
        self.layers = [(layer.keys, layer.values) for layer in cache.layers]
        self.lengths = self.mask.sum(1)

    @contextmanager
    def attended(self, stem: np.ndarray, mask: Tensor, new: int) -> Iterator[dict[str, Any]]:
        """Yields the model's arguments for reading `new` tokens, the last of each row of `mask`."""
        config = self.model.config
        usual, config._attn_implementation = config._attn_implementation, "stems"
        try:
            yield {"stem_attention": Attention(self, stem, mask, new)}
        finally:
            config._attn_implementation = usual


class Attention:
    """For one pass. The rows of a stem stand side by side, so one matrix product serves them."""

    def __init__(self, stems: Stems, stem: np.ndarray, mask: Tensor, new: int) -> None:
        counts = np.eye(len(stems.mask), dtype=np.int64)[stem].cumsum(0)
        self.layers, self.stem, self.places = stems.layers, to_device(stem), int(counts.max())
        self.place = to_device(counts[np.arange(len(stem)), stem] - 1)
        visible = torch.cat([stems.mask[self.stem], mask], dim=1).bool()
        causal = visible.new_ones(new, visible.shape[1]).tril(visible.shape[1] - new)
        self.hidden = ~(visible[:, None, None, None] & causal)

    def __call__(self, layer: int, query: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        """From `[rows, heads, tokens, width]` to `[rows, new, heads, width]`."""
        stem_keys, stem_values = self.layers[layer]
        (rows, heads, new, _), key_heads = query.shape, keys.shape[1]
        query = query.reshape(rows, key_heads, -1, query.shape[-1])  # some heads share their keys
        scores = torch.cat([self.times(query, stem_keys.mT), query @ keys.mT], dim=-1)
        scores = scores.unflatten(2, (-1, new)).masked_fill_(self.hidden, -torch.inf)
        weights = scores.softmax(-1).flatten(2, 3)
        on_stem, on_own = weights.split([stem_keys.shape[2], keys.shape[2]], dim=-1)
        output = self.times(on_stem, stem_values) + on_own @ values
        return output.reshape(rows, heads, new, -1).transpose(1, 2).contiguous()

    def times(self, rows: Tensor, stems: Tensor) -> Tensor:
        """Each of `[rows, heads, m, k]` times its stem's matrices in `[stems, heads, k, n]`."""
        grid = rows.new_zeros(len(stems), rows.shape[1], self.places, *rows.shape[2:])
        grid[self.stem, :, self.place] = rows
        product = (grid.flatten(2, 3) @ stems).unflatten(2, (self.places, -1))
        return product[self.stem, :, self.place]


def attend(
    module: Any, query: Tensor, keys: Tensor, values: Tensor, attention_mask: None, **options: Any
) -> tuple[Tensor, None]:
    attention = options["stem_attention"]
    return attention(module.layer_idx, query * options["scaling"], keys, values), None
