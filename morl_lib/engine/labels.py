"""The log-probability of each of a few labels, after a text or in the place of its mask."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from morl_lib.engine.pretrained import Tokens, batch_tokens, batches, pad
from morl_lib.engine.sampler import start


@torch.inference_mode()
def after(model: Any, prefixes: Sequence[Tokens], labels: Sequence[Tokens]) -> Tensor:
    """`[prefixes, labels]`. A prefix is read once, and then only labels of several tokens."""
    rows = [prefix for prefix in prefixes for _ in labels]
    tokens, real = (part.repeat(len(prefixes), 1) for part in pad(labels, 0))
    totals, lengths = tokens.new_zeros(len(rows), dtype=torch.float32), real.sum(1)
    for batch, branches in start(model, rows, lengths.tolist()):
        live = tokens.new_tensor(batch)
        for step in range(branches.steps):
            chances, token = branches.next_logits().float().log_softmax(-1), tokens[live, step]
            totals[live] += chances[branches.branch, token]
            if step + 1 < branches.steps:
                going = (lengths[live] > step + 1).nonzero()[:, 0]
                live = live[going]
                branches.grow(token, going)
    return totals.view(len(prefixes), len(labels))


@torch.inference_mode()
def at_masks(
    model: Any, texts: Sequence[Tokens], places: Sequence[int], tokens: Sequence[int]
) -> Tensor:
    """`[texts, tokens]`, for one place in each text."""
    chances = torch.empty(len(texts), len(tokens), dtype=torch.float32, device=model.device)
    for batch in batches(list(map(len, texts)), batch_tokens(), tight=True):
        logits = logits_at(model, [texts[i] for i in batch], [places[i] for i in batch])
        chances[batch] = logits.float().log_softmax(-1)[:, list(tokens)]
    return chances


def logits_at(model: Any, texts: Sequence[Tokens], places: Sequence[int]) -> Tensor:
    """The head is as large as several layers, so it reads only the states at `places`."""
    ids, mask = pad(texts, model.config.pad_token_id or 0)
    where = torch.arange(len(ids), device=ids.device), ids.new_tensor(places)

    def narrow(_: Any, __: Any, output: Any) -> None:
        output["last_hidden_state"] = output[0][where][:, None]

    with model.base_model.register_forward_hook(narrow):
        return model(input_ids=ids, attention_mask=mask).logits[:, 0]
