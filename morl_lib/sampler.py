"""Batched top-k sampling from a causal or encoder-decoder model.

Rows with the same prefix and the same tokens so far share one *branch*, which the model
reads once. Each row has a seed that fixes its noise, so its output does not depend on the
rest of the batch, and two prompts can be compared under the same noise.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from morl_lib.pretrained import batches, forward, pad

CACHED_TOKENS = 12_288  # for one batch; GPT-2 keeps 74 kB for each in float32

Tokens = tuple[int, ...]


@torch.inference_mode()
def sample(
    model: Any,
    prefixes: Sequence[Tokens],
    limits: Sequence[int],
    seeds: Sequence[int],
    stops: Tensor,
    top_k: int,
    temperature: float,
) -> list[list[int]]:
    """New tokens for each prefix, up to its limit or its first token in the mask `stops`."""
    outputs: list[list[int]] = [[] for _ in prefixes]
    lengths = [len(prefix) + limit for prefix, limit in zip(prefixes, limits, strict=True)]
    for rows in batches(lengths, CACHED_TOKENS):
        distinct: dict[Tokens, int] = {}
        branch, limit, seed = torch.tensor(
            [(distinct.setdefault(prefixes[i], len(distinct)), limits[i], seeds[i]) for i in rows],
            device=model.device,
        ).T
        branches = Branches(model, list(distinct))
        tokens = decode(branches, branch, limit, seed, stops, top_k, temperature)
        for row, drawn in zip(rows, tokens.tolist(), strict=True):
            outputs[row] = [token for token in drawn if token >= 0]
    return outputs


class Branches:
    """Partial outputs and their attention cache."""

    def __init__(self, model: Any, prefixes: Sequence[Tokens]) -> None:
        self.model, self.cache, self.encoded = model, None, None
        if model.config.is_encoder_decoder:
            ids, self.mask = pad(prefixes, 0)
            self.encoded = model.get_encoder()(input_ids=ids, attention_mask=self.mask)[0]
            start = model.generation_config.decoder_start_token_id
            self.unread = torch.full_like(ids[:, :1], start)
        else:
            self.unread, self.mask = pad(prefixes, 0, side="left")

    def next_logits(self) -> Tensor:
        """Read the unread tokens, and return logits `[branches, vocabulary]`."""
        inputs: dict[str, Any]
        if self.encoded is None:
            positions = (self.mask.cumsum(1) - 1).clamp(min=0)[:, -self.unread.shape[1] :]
            inputs = {"input_ids": self.unread, "position_ids": positions, "logits_to_keep": 1}
        else:
            inputs = {"decoder_input_ids": self.unread, "encoder_outputs": (self.encoded,)}
        # Given a strided slice of the states, torch copies the head's weights once for each row.
        head = self.model.get_output_embeddings()
        with head.register_forward_pre_hook(lambda _, states: states[0].contiguous()):
            output, self.cache = forward(self.model, self.cache, **inputs, attention_mask=self.mask)
        return output.logits[:, -1]

    def grow(self, parents: Tensor, tokens: Tensor) -> None:
        """Replace the branches by `parents`, each followed by its token."""
        assert self.cache is not None
        self.cache.reorder_cache(parents)
        self.unread, self.mask = tokens[:, None], self.mask[parents]
        if self.encoded is None:
            self.mask = torch.nn.functional.pad(self.mask, (0, 1), value=1)
        else:
            self.encoded = self.encoded[parents]


def decode(
    branches: Branches,
    branch: Tensor,
    limits: Tensor,
    seeds: Tensor,
    stops: Tensor,
    top_k: int,
    temperature: float,
) -> Tensor:
    """Tokens `[rows, longest limit]`, with -1 after a row's end. Row i starts on `branch[i]`."""
    vocabulary = len(stops)
    outputs = limits.new_full((len(limits), int(limits.max())), -1)
    live = torch.arange(len(limits), device=limits.device)
    for step in range(outputs.shape[1]):
        logits, candidates = branches.next_logits().topk(min(top_k, vocabulary))
        logits, candidates = logits[branch].float() / temperature, candidates[branch]
        noise = gumbel(seeds[live, None], step * vocabulary + candidates)
        tokens = candidates.gather(1, (logits + noise).argmax(1, keepdim=True))[:, 0]
        outputs[live, step] = tokens

        going = ~stops[tokens] & (step + 1 < limits[live])
        live = live[going]
        if not len(live):
            break
        children, branch = (branch * vocabulary + tokens)[going].unique(return_inverse=True)
        branches.grow(children // vocabulary, children % vocabulary)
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
