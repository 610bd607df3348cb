"""A stem is a run of tokens with which several prefixes open. It is read and cached once.

Each row then attends to its stem's keys and to its own, as in Hydragen (Juravsky et al. 2024).
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache, partial
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from morl_lib.engine import lazy
from morl_lib.engine.kernels import using_attention
from morl_lib.engine.pretrained import Tokens, forward, pad, to_device

SHORTEST = 16  # tokens; a shorter stem is as quickly read again
LEAST_SAVED = 128  # tokens; every stem costs as much attention as the one with the most rows
HIDDEN = -1e30  # a score that gets no weight, yet keeps a row of padding finite
KEPT_BYTES = 300_000_000  # of recent stems, since a race asks about the same prompts again
BLOCK = 64  # new tokens that attend at once; their scores then take less memory than the cache
# These take any attention function, and need nothing of it but a scaled dot product.
SHARING = {"gemma", "gpt2", "gpt_neox", "llama", "mistral", "olmo2", "opt", "phi", "qwen2", "qwen3"}


def find_stems(model: Any, prefixes: Sequence[Tokens]) -> dict[Tokens, Tokens]:
    """The stem of each prefix that gains by one. A prefix keeps at least a token of its own."""
    if model.config.model_type not in SHARING or getattr(model.config, "sliding_window", None):
        return {}
    ordered = sorted({prefix for prefix in prefixes if len(prefix) > SHORTEST})
    common = [shared_length(a[:-1], b[:-1]) for a, b in pairwise(ordered)]

    # Split the prefixes into ever smaller groups, where neighbours have least in common.
    splits: list[tuple[range, int, list[range]]] = []
    pending = [range(len(ordered))]
    while pending:
        group = pending.pop()
        if len(group) > 1:
            length = min(common[group.start : group.stop - 1])
            cuts = [i for i in group[1:] if common[i - 1] == length]
            parts = [range(*ends) for ends in pairwise([group.start, *cuts, group.stop])]
            splits.append((group, length, parts))
            pending += parts

    # From the smallest up, a part takes its group's stem if that saves more than its own stems do.
    saved: Counter[range] = Counter()
    stems: dict[Tokens, Tokens] = {}
    for group, length, parts in reversed(splits):
        saved[group] = sum(saved[part] for part in parts)
        joining = [part for part in parts if len(part) * length > saved[part]]
        gain = sum(len(part) * length - saved[part] for part in joining) - length
        if length >= SHORTEST and gain >= LEAST_SAVED:
            saved[group] += gain
            members = [ordered[place] for part in joining for place in part]
            stems |= dict.fromkeys(members, members[0][:length])
    return stems


def shared_length(one: Tokens, other: Tokens) -> int:
    unequal = (place for place, (a, b) in enumerate(zip(one, other, strict=False)) if a != b)
    return next(unequal, min(len(one), len(other)))


def read(model: Any, stem: Tokens) -> Tensor:
    """A stem's keys and values `[tokens, layers, 2, heads, width]`, kept for later calls."""
    known = recent_stems(model)
    states = known.pop(stem, None)
    if states is None:
        _, cache = forward(model.base_model, None, input_ids=pad([stem], 0)[0])
        layers = [torch.cat([layer.keys, layer.values]) for layer in cache.layers]
        states = torch.stack(layers).permute(3, 0, 1, 2, 4)
    known[stem] = states
    while sum(kept.nbytes for kept in known.values()) > KEPT_BYTES:
        del known[next(iter(known))]
    return states


@lru_cache(1)
def recent_stems(model: Any) -> dict[Tokens, Tensor]:
    return {}


class Stems:
    """Each layer's keys and values `[stems, heads, 1 + tokens, width]`. The first is blank."""

    def __init__(self, model: Any, stems: Sequence[Tokens]) -> None:
        lazy.transformers.AttentionInterface.register("stems", attend)
        self.model = model
        _, mask = pad(stems, 0)
        states = [read(model, stem) for stem in stems]
        both = pad_sequence(states, batch_first=True).permute(2, 3, 0, 4, 1, 5)
        blank = partial(torch.nn.functional.pad, pad=(0, 0, 1, 0))
        self.layers = [(blank(keys), blank(values)) for keys, values in both]
        self.lengths = mask.sum(1)
        self.padding = blank(mask[..., None].to(model.dtype).log()).mT[:, None]  # 0 or -inf

    @contextmanager
    def attended(self, stem: np.ndarray, mask: Tensor) -> Iterator[dict[str, Any]]:
        """Yields the model's arguments for one pass, in which row i follows `stem[i]`."""
        with using_attention(self.model, "stems"):
            yield {"stem_attention": Attention(self, stem, mask)}


class Attention:
    """The attention of one pass. A stem's rows stand together, so one product serves them."""

    def __init__(self, stems: Stems, stem: np.ndarray, mask: Tensor) -> None:
        counts = np.eye(len(stems.lengths), dtype=np.int64)[stem].cumsum(0)
        self.stems = stems
        self.stem = to_device(stem)
        self.place = to_device(counts[np.arange(len(stem)), stem] - 1)  # among its stem's rows
        self.places = int(counts.max())
        self.padding = mask[:, None, None, None] == 0

    def __call__(self, layer: int, query: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        """From `[rows, heads, tokens, width]` to `[rows, new, heads, width]`."""
        outputs = []
        end = keys.shape[2] - query.shape[2]
        for block in query.split(BLOCK, dim=2):
            end += block.shape[2]
            outputs.append(self.attend_block(layer, block, keys[:, :, :end], values[:, :, :end]))
        return torch.cat(outputs, dim=1)

    def attend_block(self, layer: int, query: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        """Attend for the tokens of `query`, which are the last of `keys`.

        A row's own tokens enter its stem's softmax as one score, their log-sum-exp, in the blank.
        """
        stem_keys, stem_values = self.stems.layers[layer]
        rows, heads, new, width = query.shape
        _, key_heads, total, _ = keys.shape
        query = query.reshape(rows, key_heads, -1, width)  # some heads share their keys

        hidden = self.padding[..., :total]
        if new > 1:  # no token may see a later one
            hidden = hidden | hidden.new_ones(new, total).triu(total - new + 1)
        own = (query @ keys.mT).float().unflatten(2, (-1, new))
        own = own.masked_fill_(hidden, HIDDEN).flatten(2, 3)
        own_weights = own.softmax(-1)
        own_output = own_weights.to(values.dtype) @ values
        own_score = own.amax(-1, keepdim=True) - own_weights.amax(-1, keepdim=True).log()

        scores = (self.by_stem(query) @ stem_keys.mT).add_(self.stems.padding)
        scores[..., :1] = self.by_stem(own_score)
        weights = scores.softmax(-1)
        output = self.by_row(weights @ stem_values) + self.by_row(weights[..., :1]) * own_output
        return output.reshape(rows, heads, new, -1).transpose(1, 2)

    def by_stem(self, rows: Tensor) -> Tensor:
        """From `[rows, heads, m, n]` to `[stems, heads, places * m, n]`."""
        grid = rows.new_zeros(len(self.stems.lengths), rows.shape[1], self.places, *rows.shape[2:])
        grid[self.stem, :, self.place] = rows
        return grid.flatten(2, 3)

    def by_row(self, grid: Tensor) -> Tensor:
        return grid.unflatten(2, (self.places, -1))[self.stem, :, self.place]


def attend(
    module: Any, query: Tensor, keys: Tensor, values: Tensor, attention_mask: None, **options: Any
) -> tuple[Tensor, None]:
    attention = options["stem_attention"]
    return attention(module.layer_idx, query * options["scaling"], keys, values), None
