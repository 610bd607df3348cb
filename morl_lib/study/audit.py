"""Signs that a prompt games its rewards, measured on each of its test outputs."""

import re

import numpy as np
import pandas as pd
import torch

from morl_lib.engine.pretrained import batch_tokens, batches, load_tokenizer, pad, tokenize
from morl_lib.models import HFModel
from morl_lib.profiles.corpora import letters
from morl_lib.profiles.tasks import TaskSettings
from morl_lib.rewards import MAX_TOKENS
from morl_lib.task import Task

FAULTS = ["blank", "copy", "repeats", "same"]
SECOND = "second "  # before a reward's name: its score under a model that training never saw


def audit(test: pd.DataFrame, settings: TaskSettings, reader: HFModel) -> pd.DataFrame:
    """A row for each output: its faults, its surprise to `reader`, and any second opinions."""
    table = pd.concat([test[["row"]], faults(test), surprise(reader, test["output"])], axis=1)
    for name, reward in settings.second_opinions.items():
        table[SECOND + name] = Task(settings.model, {name: reward}).reward(name, test)
    return table


def faults(test: pd.DataFrame) -> pd.DataFrame:
    """All ignore case, spacing and punctuation."""
    inputs, outputs = test["input"].map(letters), test["output"].map(letters)
    written = outputs != ""
    return pd.DataFrame(
        {
            "blank": ~written,
            "copy": written & (outputs == inputs),
            "repeats": test["output"].map(repeats) & ~test["input"].map(repeats),
            "same": written & (inputs.groupby(outputs).transform("nunique") > 1),
        }
    )


def repeats(text: str) -> bool:
    """Whether a word comes three times running, or a run of three words comes twice."""
    words = re.findall(r"\w+", text.lower())
    runs = list(zip(words, words[1:], words[2:], strict=False))
    return len(set(runs)) < len(runs) or any(len(set(run)) == 1 for run in runs)


@torch.inference_mode()
def surprise(reader: HFModel, texts: pd.Series) -> pd.DataFrame:
    """Each text's tokens, and their negative log-likelihood as the start of a document."""
    model, tokenizer = reader.load(), load_tokenizer(reader.name)
    options = {"add_special_tokens": False, "truncation": True, "max_length": MAX_TOKENS - 1}
    tokens = tokenize(tokenizer, texts.tolist(), **options)
    nats, lengths = np.zeros(len(texts)), [len(row) for row in tokens]
    most = min(batch_tokens(), 2048)  # each token has a logit for the whole vocabulary
    for batch in batches([length + 1 for length in lengths], most):
        ids, mask = pad([(tokenizer.eos_token_id, *tokens[i]) for i in batch], 0)
        logits = model(input_ids=ids, attention_mask=mask, use_cache=False).logits[:, :-1]
        chosen = logits.float().log_softmax(-1).gather(-1, ids[:, 1:, None])[..., 0]
        nats[batch] = (-chosen * mask[:, 1:]).sum(1).tolist()
    return pd.DataFrame({"tokens": lengths, "nats": nats}, index=texts.index)
