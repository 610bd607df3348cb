"""How well a text reads, to a causal language model."""

from typing import Any, ClassVar, Literal

import numpy as np
import pandas as pd
import torch
from pydantic import PositiveFloat

from morl_lib.models.encoder import MAX_TOKENS
from morl_lib.models.hf import HFModel
from morl_lib.models.pretrained import Precision, batch_tokens, batches, load_config, pad, tokenize
from morl_lib.models.source import Pretrained
from morl_lib.rewards.builtin import BuiltIn, References


class Fluency(BuiltIn, Pretrained):
    """`half` / (`half` + the output's perplexity); a blank output scores 0."""

    rates_words: ClassVar[bool] = False

    kind: Literal["fluency"] = "fluency"
    model: str = "distilbert/distilgpt2"
    half: PositiveFloat = 500
    precision: Precision = "auto"

    def reader(self) -> HFModel:
        return HFModel(self.pinned(), precision=self.precision)

    def load(self) -> Any:
        if load_config(self.pinned()).is_encoder_decoder:
            raise ValueError(f"Fluency needs a causal model, unlike {self.model}.")
        return self.reader().load()

    def __call__(
        self, outputs: list[str], inputs: list[str], references: References
    ) -> list[float]:
        self.load()
        texts = pd.Series([text.strip() for text in outputs])
        table = surprise(self.reader(), distinct := texts.drop_duplicates()).set_axis(distinct)
        scores = self.half / (self.half + np.exp(table["nats"] / table["tokens"]))
        return list(scores.fillna(0)[texts])


@torch.inference_mode()
def surprise(reader: HFModel, texts: pd.Series) -> pd.DataFrame:
    """Each text's tokens, and their negative log-likelihood as the start of a document."""
    model, tokenizer = reader.load(), reader.tokenizer()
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


def fluency(model: str = "distilbert/distilgpt2", **options: Any) -> Fluency:
    """Near 1 for an output that reads well, and ½ at a perplexity of `half` (500).

    Repetition lowers perplexity too. Options: `half`, `precision`, `revision`.
    """
    return Fluency(model=model, **options)
