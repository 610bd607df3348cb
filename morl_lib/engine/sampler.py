"""Batched top-k sampling from a causal or encoder-decoder model.

Rows with the same prefix and the same tokens so far share one *branch*, which the model
reads once. Each row has a seed that fixes its noise, so its output does not depend on the
rest of the batch, and two prompts can be compared under the same noise.
"""

import inspect
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from typing import Any

import numpy as np
import torch
from torch import Tensor

from morl_lib.engine.kernels import skipping_padding
from morl_lib.engine.pretrained import Tokens, batches, forward, pad, to_device
from morl_lib.engine.shared_prefixes import Stems, find_stems

# Each batch ends on steps that read all the weights for a few rows, so fewer batches are faster.
CPU_CACHE_BYTES = 1_000_000_000
# But a CPU pays for padding. Above SHORT tokens, the longest row is within BAND times the shortest.
SHORT = 64
BAND = 1.5
SPAN = 2**32  # more than any vocabulary, so one number can hold a branch and a token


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
) -> Iterator[tuple[list[int], "Branches"]]:
    """Batches of rows that fit in memory together, each with its branches."""
    budget = token_budget(model)
    found = find_stems(model, prefixes) if rope_switch(model) == math.inf else {}
    stem_of = [found.get(prefix, ()) for prefix in prefixes]
    rests = [prefix[len(stem) :] for prefix, stem in zip(prefixes, stem_of, strict=True)]
    distinct = sorted(set(found.values()))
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
    """Rows that fit in `budget` tokens, and that change nothing for each other."""
    can_pad = paddable(model)
    switch = rope_switch(model)
    groups: dict[tuple[int | str, int], list[int]] = {}
    for row in rows:
        length = len(prefixes[row])
        kind: int | str = length  # it may join only rows of its own length
        if can_pad and length + limits[row] <= switch:
            kind = "short"
        elif can_pad and length > switch:
            kind = "long"
        band = int(math.log(max(length / SHORT, 1), BAND)) if model.device.type == "cpu" else 0
        groups.setdefault((kind, band), []).append(row)
    for group in groups.values():
        for batch in batches([len(prefixes[i]) + limits[i] for i in group], budget):
            yield [group[i] for i in batch]


def paddable(model: Any) -> bool:
    """Whether prefixes of unequal length can share a batch: a causal model must take positions."""
    arguments = inspect.signature(model.forward).parameters
    return bool(model.config.is_encoder_decoder) or "position_ids" in arguments


def rope_switch(model: Any) -> float:
    """The length beyond which LongRoPE encodes a whole batch's positions anew."""
    config = model.config.get_text_config(decoder=True)
    rope = getattr(config, "rope_parameters", None) or {}
    if rope.get("rope_type") != "longrope":
        return math.inf
    return int(rope["original_max_position_embeddings"])


def token_budget(model: Any) -> int:
    """How many tokens' keys and values one batch may cache."""
    config = model.config.get_text_config(decoder=True)
    room = CPU_CACHE_BYTES
    if model.device.type == "cuda":  # half of what is free, counting what torch holds in reserve
        spare = torch.cuda.memory_reserved() - torch.cuda.memory_allocated()
        room = (torch.cuda.mem_get_info()[0] + spare) // 2
    layers = [config] * config.num_hidden_layers
    if getattr(config, "is_heterogeneous", False):  # its layers differ, as Gemma 4's do
        layers = config.per_layer_config
    width = 0
    for layer in layers:
        heads = getattr(layer, "num_attention_heads", 0) * (getattr(layer, "head_dim", 0) or 0)
        width += max(layer.hidden_size, heads)
    return int(room // (2 * width * model.dtype.itemsize))


def decode(
    branches: "Branches",
    limits: np.ndarray,
    seeds: np.ndarray,
    stops: np.ndarray,
    top_k: int,
    temperature: float,
    is_done: Callable[[list[int]], bool] | None,
) -> np.ndarray:
    """Draw each row's tokens, `[rows, longest limit]`, with -1 after a row's end."""
    vocabulary = len(stops)
    live = np.arange(len(limits))
    outputs = np.full((len(live), branches.steps), -1)
    for step in range(branches.steps):
        logits, candidates = branches.next_logits().topk(min(top_k, vocabulary))
        branch, seed = to_device(np.stack([branches.branch, seeds[live]]))
        candidates = candidates[branch]
        noise = gumbel(seed[:, None], step * vocabulary + candidates)
        scores = logits[branch].float() / temperature + noise
        drawn = candidates.gather(1, scores.argmax(1, keepdim=True))
        tokens = drawn.numpy(force=True)[:, 0]  # waits for a GPU
        outputs[live, step] = tokens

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


class Branches:
    """Partial outputs and their attention cache.

    Row i starts on the branch of `prefixes[branch[i]]`, and may grow by `steps` tokens. With
    `stems`, prefix j follows the stem numbered `stem[j]`. Each row's branch is kept in NumPy,
    since reading it from a GPU would wait for the GPU at each step.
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
        self.model = model
        self.branch = branch
        self.steps = steps
        self.stems = stems
        self.stem = np.array(stem)
        self.paddable = paddable(model)
        self.cache: Any = None
        self.encoded: Any = None
        if model.config.is_encoder_decoder:
            ids, self.mask = pad(prefixes, 0)
            with skipping_padding(model, self.mask):
                self.encoded = model.get_encoder()(input_ids=ids, attention_mask=self.mask)
            self.unread, _ = pad([decoder_start(model.generation_config)] * len(ids), 0)
        else:
            self.unread, self.mask = pad(prefixes, 0, side="left")
        self.tokens = self.unread  # all so far, kept up only while they may be read again
        # Phi's `generate` drops its cache when a text first passes the switch of its LongRoPE.
        rereads = hasattr(model.config, "original_max_position_embeddings")
        self.reread_at = rope_switch(model) + 1 if rereads else math.inf

    def next_logits(self) -> Tensor:
        """Logits `[branches, vocabulary]`. `self.branch` says which are whose."""
        from morl_lib.engine.cache import preallocate  # takes seconds to import

        is_first = self.cache is None
        logits = self.read()
        if is_first:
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
                inputs |= stack.enter_context(self.stems.attended(self.stem, self.mask))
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
        self.branch = rows[child]
        children = children[rows.argsort()]
        parents = children // SPAN
        new = to_device(children[:, None] % SPAN)
        if self.cache is None or self.tokens.shape[1] < self.reread_at < math.inf:
            self.tokens = torch.cat([self.tokens[to_device(parents)], new], dim=1)
            self.cache = None if self.tokens.shape[1] == self.reread_at else self.cache
        if self.cache is None:  # read everything again
            self.unread = self.tokens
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


def decoder_start(config: Any) -> list[int]:
    """The tokens that `generate` gives a decoder first. A forced one may name the language."""
    first = config.decoder_start_token_id
    tokens = [config.bos_token_id if first is None else first, config.forced_bos_token_id]
    return [token for token in tokens if token is not None]


def assign_cache_rows(parents: np.ndarray) -> np.ndarray:
    """A cache row for each child. A first child keeps its parent's, and others fill gaps."""
    stays = (np.diff(parents, prepend=-1) > 0) & (parents < len(parents))
    rows = parents.copy()
    rows[~stays] = np.setdiff1d(np.arange(len(parents)), parents[stays])
    return rows
