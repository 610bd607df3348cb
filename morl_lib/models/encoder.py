"""Runs an encoder over texts, in batches of like length."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from torch import Tensor

from morl_lib.models.pretrained import Tokens, batch_tokens, batches, pad, tokenize

MAX_TOKENS = 512  # an encoder reads this much of a text
# In these architectures a classifier reads only the first token, and from this part of the last
# layer on no token sees another.
AFTER_ATTENTION = {
    "bert": "encoder.layer.{}.attention.output",
    "distilbert": "transformer.layer.{}.sa_layer_norm",
    "roberta": "encoder.layer.{}.attention.output",
}


def encode(
    model: Any,
    tokenizer: Any,
    texts: list[str],
    read: Callable[[Any, Tensor, Tensor], Any],
    side: str,
) -> dict[str, Any]:
    """Each text's row of `read(output, ids, mask)`. Texts with the same tokens are encoded once."""
    limit = min(MAX_TOKENS, tokenizer.model_max_length)
    tokens = tokenize(tokenizer, texts, truncation=True, max_length=limit)
    tokens = [row or (tokenizer.eos_token_id,) for row in tokens]  # GPT-2 reads "" as nothing
    distinct, results = list(dict.fromkeys(tokens)), dict[Tokens, Any]()
    filler = model.config.pad_token_id  # a model without one takes a text at a time
    most = 0 if filler is None else batch_tokens()
    for batch in batches(list(map(len, distinct)), most, tight=True):
        rows = [distinct[i] for i in batch]
        ids, mask = pad(rows, filler or 0, side)
        output = model(input_ids=ids, attention_mask=mask)
        results |= zip(rows, read(output, ids, mask.bool()), strict=True)
    return {text: results[row] for text, row in zip(texts, tokens, strict=True)}


def first_token_only(classifier: Any) -> AbstractContextManager[Any]:
    """Spare the last layer the tokens that the head does not read."""
    if not (name := AFTER_ATTENTION.get(classifier.config.model_type)):
        return nullcontext()
    part = classifier.base_model.get_submodule(name.format(classifier.config.num_hidden_layers - 1))
    return part.register_forward_pre_hook(lambda _, xs: tuple(x[:, :1].contiguous() for x in xs))
