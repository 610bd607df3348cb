"""The log-probability of each of a few labels, after a text or in the place of its mask."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from morl_lib.models.pretrained import Tokens, batch_tokens, batches, pad, to_device
from morl_lib.models.sampler import start


@torch.inference_mode()
def after(model: Any, prefixes: Sequence[Tokens], labels: Sequence[Tokens]) -> Tensor:
    """`[prefixes, labels]`. A prefix is read once, and then only labels of several tokens."""
    rows = [prefix for prefix in prefixes for _ in labels]
    wanted = list(labels) * len(prefixes)
    totals = torch.zeros(len(rows), dtype=torch.float32, device=model.device)
    lengths = np.array(list(map(len, wanted)))
    for batch, branches in start(model, rows, lengths.tolist()):
        live = np.array(batch)
        for step in range(branches.steps):
            chances = branches.next_logits().float().log_softmax(-1)
            tokens = np.array([wanted[i][step] for i in live])
            row, branch, token = to_device(np.stack([live, branches.branch, tokens]))
            totals[row] += chances[branch, token]
            if step + 1 < branches.steps:
                going = lengths[live] > step + 1
                live = live[going]
                branches.grow(tokens, going)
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
