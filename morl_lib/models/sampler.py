"""Batched top-k sampling from a causal or encoder-decoder model.

Rows with the same prefix and the same tokens so far share one *branch*, which the model
reads once. Each row has a seed that fixes its noise, so its output does not depend on the
rest of the batch, and two prompts can be compared under the same noise.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from morl_lib.models.branches import Branches, paddable
from morl_lib.models.pretrained import Tokens, batches, to_device
from morl_lib.models.stems import Stems, find_stems

# Each batch ends on steps that read all the weights for a few rows, so fewer batches are faster.
CPU_CACHE_BYTES = 1_000_000_000


@torch.inference_mode()
def sample(
    model: Any,
    prefixes: Sequence[Tokens],
    limits: Sequence[int],
    seeds: Sequence[int],
    stops: Tensor,
    top_k: int,
    temperature: float,
    is_done: Callable[[list[int]], bool] | None = None,
) -> list[list[int]]:
    """New tokens for each prefix, up to its limit or its first token in the mask `stops`.

    With `is_done`, such a token only may end an output: that is asked of the output's tokens,
    there and one token later.
    """
    outputs: list[list[int]] = [[] for _ in prefixes]
    ends = stops.numpy(force=True)
    for rows, branches in start(model, prefixes, limits):
        limit, seed = np.array([(limits[i], seeds[i]) for i in rows]).T
        tokens = decode(branches, limit, seed, ends, top_k, temperature, is_done)
        for row, drawn in zip(rows, tokens.tolist(), strict=True):
            outputs[row] = [token for token in drawn if token >= 0]
    return outputs


def start(
    model: Any, prefixes: Sequence[Tokens], limits: Sequence[int]
) -> Iterator[tuple[list[int], Branches]]:
    """Rows that fit in memory together, and their branches."""
    found, budget = find_stems(model, prefixes), token_budget(model)
    stem_of = [found.get(prefix, ()) for prefix in prefixes]
    rests = [prefix[len(stem) :] for prefix, stem in zip(prefixes, stem_of, strict=True)]
    distinct = list(dict.fromkeys(found.values()))
    groups = [[distinct[i] for i in b] for b in batches(list(map(len, distinct)), budget // 2)]
    no_stem: list[Tokens] = [()]
    for group in [no_stem, *groups]:
        stems = Stems(model, group) if group[0] else None
        numbers = {stem: number for number, stem in enumerate(group)}
        chosen = [row for row, stem in enumerate(stem_of) if stem in numbers]
        room = budget - len(group) * len(group[-1])
        for rows in row_batches(model, chosen, rests, limits, max(room, budget // 2)):
            starts: dict[tuple[int, Tokens], int] = {}
            branch = [starts.setdefault((numbers[stem_of[i]], rests[i]), len(starts)) for i in rows]
            stem, unread = zip(*starts, strict=True)
            steps = max(limits[i] for i in rows)
            yield rows, Branches(model, unread, np.array(branch), steps, stems, stem)


def row_batches(
    model: Any, rows: list[int], prefixes: Sequence[Tokens], limits: Sequence[int], budget: int
) -> Iterator[list[int]]:
    mixed = paddable(model)
    groups: dict[int, list[int]] = {}
    for row in rows:
        groups.setdefault(0 if mixed else len(prefixes[row]), []).append(row)
    for group in groups.values():
        for batch in batches([len(prefixes[i]) + limits[i] for i in group], budget):
            yield [group[i] for i in batch]


def token_budget(model: Any) -> int:
    """How many tokens' keys and values one batch may cache."""
    config = model.config.get_text_config(decoder=True)
    room = CPU_CACHE_BYTES
    if model.device.type == "cuda":  # half of what is free, counting what torch holds in reserve
        spare = torch.cuda.memory_reserved() - torch.cuda.memory_allocated()
        room = (torch.cuda.mem_get_info()[0] + spare) // 2
    heads = getattr(config, "num_attention_heads", 0) * (getattr(config, "head_dim", 0) or 0)
    width = max(config.hidden_size, heads)
    return int(room // (2 * config.num_hidden_layers * width * model.dtype.itemsize))


def decode(
    branches: Branches,
    limits: np.ndarray,
    seeds: np.ndarray,
    stops: np.ndarray,
    top_k: int,
    temperature: float,
    is_done: Callable[[list[int]], bool] | None,
) -> np.ndarray:
    """Tokens `[rows, longest limit]`, with -1 after a row's end."""
    vocabulary, live = len(stops), np.arange(len(limits))
    outputs = np.full((len(live), branches.steps), -1)
    for step in range(branches.steps):
        logits, candidates = branches.next_logits().topk(min(top_k, vocabulary))
        branch, seed = to_device(np.stack([branches.branch, seeds[live]]))
        logits, candidates = logits[branch], candidates[branch]
        noise = gumbel(seed[:, None], step * vocabulary + candidates)
        drawn = candidates.gather(1, (logits.float() / temperature + noise).argmax(1, True))
        outputs[live, step] = tokens = drawn.numpy(force=True)[:, 0]  # waits for a GPU

        ended = stops[tokens]
        if is_done:
            for place in np.flatnonzero(ended | stops[outputs[live, max(step - 1, 0)]]):
                ended[place] = is_done(outputs[live[place], : step + 1].tolist())
        going = ~ended & (step + 1 < limits[live])
        if not going.any():
            break
        live = live[going]
        branches.grow(tokens, going)
    return outputs


def gumbel(seeds: Tensor, counters: Tensor) -> Tensor:
    """Standard Gumbel noise that is a pure function of a 32-bit seed and a counter.

    The argmax of logits plus such noise is a draw from their softmax. The bits come from
    SplitMix64 (Steele et al. 2014), in wrapping signed arithmetic.
    """
    bits = ((seeds << 31) + counters) * (0x9E3779B97F4A7C15 - 2**64)
    for shift, multiplier in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        bits = (bits ^ ((bits >> shift) & (2 ** (64 - shift) - 1))) * (multiplier - 2**64)
    uniform = (((bits >> 41) & (2**23 - 1)) + 0.5) / 2**23
    return -torch.log(-torch.log(uniform))
