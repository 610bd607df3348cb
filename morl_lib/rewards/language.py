"""Rewards that a pretrained language model gives: a label's probability, BERTScore and fluency."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import cache
from importlib.resources import files
from pathlib import Path
from typing import Any, ClassVar, Literal

import numpy as np
import pandas as pd
import torch
from pydantic import Field, PositiveFloat, PositiveInt
from torch import Tensor

from morl_lib.engine import lazy
from morl_lib.engine.pretrained import (
    Pretrained,
    Tokens,
    batch_tokens,
    batches,
    load_config,
    load_model,
    load_tokenizer,
    pad,
    start_token,
    tokenize,
)
from morl_lib.engine.settings import check_choice
from morl_lib.lm import LM
from morl_lib.rewards.builtin import BuiltIn, References, best_match, each

Embedded = tuple[Tensor, Tensor]  # unit vectors `[tokens, width]`, and a mask of scored tokens

MAX_TOKENS = 512  # a reward's model truncates longer texts
MAX_LOGIT_ROWS = 2048  # tokens in a batch, where each has a logit for the whole vocabulary
# For architectures whose classifier head reads only the first token: the module that follows the
# last layer's attention. From that module on, the other tokens cannot affect the result.
AFTER_ATTENTION = {
    "bert": "encoder.layer.{}.attention.output",
    "distilbert": "transformer.layer.{}.sa_layer_norm",
    "roberta": "encoder.layer.{}.attention.output",
}


class Classifier(BuiltIn, Pretrained):
    """Section 4.1's style and sentiment rewards: the probability of `label`, ignoring case."""

    kind: Literal["classifier"] = "classifier"
    model: str
    label: str

    def source(self) -> str:
        """The name or folder to load."""
        return self.pinned()

    def label_index(self) -> int:
        labels = {name.lower(): i for i, name in load_config(self.source()).id2label.items()}
        check_choice(f"{self.model} label", self.label.lower(), labels)
        return int(labels[self.label.lower()])

    def load(self) -> Any:
        self.label_index()
        kind = lazy.transformers.AutoModelForSequenceClassification
        return load_model(kind, self.source(), self.precision)

    @torch.inference_mode()
    def __call__(
        self, outputs: list[str], inputs: list[str], references: References
    ) -> list[float]:
        label = self.label_index()
        model = self.load()
        tokenizer = load_tokenizer(self.source())
        config = model.config
        apart = config.num_labels == 1 or config.problem_type == "multi_label_classification"

        def read(output: Any, *_: Tensor) -> Any:
            logits = output.logits.float()
            return (logits.sigmoid() if apart else logits.softmax(-1))[:, label].tolist()

        with first_token_only(model):
            scores = encode(model, tokenizer, outputs, read, tokenizer.padding_side)
        return [scores[text] for text in outputs]


def classifier(model: str, label: str, **options: Any) -> Classifier:
    """Make a `Classifier` and check its label at once, which reading a params file does not do."""
    reward = Classifier(model=model, label=label, **options)
    reward.label_index()
    return reward


class LabelProbability(BuiltIn):
    """The probability that a task model with `labels` gives the reference: a smoother `exact`."""

    kind: Literal["label_probability"] = "label_probability"

    def needs_references(self) -> bool:
        return True

    def __call__(
        self,
        outputs: list[str],
        inputs: list[str],
        references: References,
        *,
        probabilities: list[dict[str, float]],
    ) -> list[float]:
        rows = zip(probabilities, references or [], strict=True)
        return [max(row[label.strip()] for label in each(right)) for row, right in rows]


class BERTScore(BuiltIn, Pretrained):
    """Section 4.1's content reward: BERTScore F1 (Zhang et al. 2020).

    The F1 is rescaled by its `baseline` and clipped to [0, 1]. A blank output scores 0.
    """

    positional = ("model",)
    rates_words: ClassVar[bool] = False  # it would take minutes, only to pick the inputs' words

    kind: Literal["bertscore"] = "bertscore"
    model: str = "FacebookAI/roberta-large"
    against: Literal["input", "reference"] | None = None
    """By default the reference where there is one, and the input otherwise."""
    layer: PositiveInt | None = None
    baseline: float | None = Field(None, lt=1)

    def load(self) -> Any:
        layer, _ = calibration(self.model, self.layer, self.baseline)
        model = load_model(
            lazy.transformers.AutoModel, self.pinned(), self.precision, num_hidden_layers=layer
        )
        return model.get_encoder() if model.config.is_encoder_decoder else model

    def needs_references(self) -> bool:
        return self.against == "reference"

    def __call__(
        self, outputs: list[str], inputs: list[str], references: References
    ) -> list[float]:
        targets = references if references and self.against != "input" else inputs
        return best_match(self.score, outputs, targets)

    @torch.inference_mode()
    def score(self, pairs: list[tuple[str, str]]) -> list[float]:
        pairs = [(a.strip(), b.strip()) for a, b in pairs]
        distinct = [pair for pair in dict.fromkeys(pairs) if all(pair)]
        if not distinct:
            return [0.0] * len(pairs)
        embedded = self.embed([text for pair in distinct for text in pair])
        _, baseline = calibration(self.model, self.layer, self.baseline)
        lengths = [max(embedded[text][0].size(0) for text in pair) for pair in distinct]
        scores: dict[tuple[str, str], float] = {}
        for batch in batches(lengths, batch_tokens()):
            some = [distinct[i] for i in batch]
            f1 = greedy_f1([(embedded[a], embedded[b]) for a, b in some])
            rescaled = ((f1 - baseline) / (1 - baseline)).nan_to_num().clamp(0, 1)
            scores |= dict(zip(some, rescaled.tolist(), strict=True))
        return [scores.get(pair, 0.0) for pair in pairs]

    def embed(self, texts: list[str]) -> dict[str, Embedded]:
        """Embed each text's tokens. Start and end tokens can be matched to, but are not scored."""
        # RoBERTa's published scores assume a space before the first word.
        tokenizer = load_tokenizer(self.pinned(), add_prefix_space=True)
        ends = [tokenizer.cls_token_id, tokenizer.sep_token_id]
        if ends == [None, None] and tokenizer.bos_token_id in tokenizer("a").input_ids:
            ends = [tokenizer.bos_token_id, tokenizer.eos_token_id]

        def read(output: Any, ids: Tensor, mask: Tensor) -> Any:
            real = mask.nonzero(as_tuple=True)
            lengths = mask.sum(1).tolist()
            unit = torch.nn.functional.normalize(output.last_hidden_state[real].float(), dim=-1)
            scored = ~torch.isin(ids[real], ids.new_tensor([t for t in ends if t is not None]))
            return zip(unit.split(lengths), scored.split(lengths), strict=True)

        return encode(self.load(), tokenizer, texts, read, "right")


def greedy_f1(pairs: list[tuple[Embedded, Embedded]]) -> Tensor:
    """BERTScore's F1 of each pair, matching each token to the most similar in the other text."""
    outputs, in_output, of_output = stack([output for output, _ in pairs])
    targets, in_target, of_target = stack([target for _, target in pairs])
    similarity = (outputs @ targets.mT).where(in_output[:, :, None] & in_target[:, None], -1)
    precision = (similarity.amax(2) * of_output).sum(1) / of_output.sum(1)
    recall = (similarity.amax(1) * of_target).sum(1) / of_target.sum(1)
    return 2 * precision * recall / (precision + recall)


def stack(texts: Sequence[Embedded]) -> tuple[Tensor, Tensor, Tensor]:
    """Pad the texts' vectors in one operation. Also return masks of real and of scored tokens."""
    vectors = torch.cat([vectors for vectors, _ in texts])
    scored = torch.cat([scored for _, scored in texts])
    lengths = torch.tensor([text.size(0) for text, _ in texts])
    mask = (torch.arange(int(lengths.max())) < lengths[:, None]).to(vectors.device)
    padded = vectors.new_zeros(*mask.shape, vectors.size(1)).masked_scatter_(
        mask[..., None], vectors
    )
    return padded, mask, mask.masked_scatter(mask, scored)


@cache
def calibration(model: str, layer: int | None, baseline: float | None) -> tuple[int, float]:
    """The layer and the baseline (the F1 of unrelated texts). The defaults are bert-score's."""
    if layer is not None and baseline is not None:
        return layer, baseline
    from bert_score.utils import model2layers  # takes seconds to import

    tables = files("bert_score") / "rescale_baseline" / "en"
    known = [name for name in model2layers if (tables / f"{name}.tsv").is_file()]
    known = [name for name in known if "xlnet" not in name]  # its texts have no start token
    name = model if model in known else Path(model).name
    check_choice("BERTScore model (any other needs `layer` and `baseline`)", name, known)
    layer = layer or model2layers[name]
    if baseline is None:
        baseline = float(pd.read_csv(str(tables / f"{name}.tsv"))["F"][layer])
    return layer, baseline


class Fluency(BuiltIn, Pretrained):
    """`half` / (`half` + perplexity). A repetitive output scores well, and a blank one scores 0."""

    positional = ("model",)
    rates_words: ClassVar[bool] = False

    kind: Literal["fluency"] = "fluency"
    model: str = "distilbert/distilgpt2"
    half: PositiveFloat = 500

    def reader(self) -> LM:
        return LM(self.pinned(), precision=self.precision)

    def load(self) -> Any:
        if load_config(self.pinned()).is_encoder_decoder:
            raise ValueError(f"Fluency needs a causal model, and {self.model} is not one.")
        return self.reader().load()

    def __call__(
        self, outputs: list[str], inputs: list[str], references: References
    ) -> list[float]:
        self.load()
        texts = pd.Series([text.strip() for text in outputs])
        distinct = texts.drop_duplicates()
        table = surprise(self.reader(), distinct).set_axis(distinct)
        scores = self.half / (self.half + np.exp(table["nats"] / table["tokens"]))
        return list(scores.fillna(0)[texts])


@torch.inference_mode()
def surprise(reader: LM, texts: pd.Series) -> pd.DataFrame:
    """Each text's token count, and its negative log-likelihood as the start of a document."""
    model = reader.load()
    tokenizer = reader.tokenizer()
    start = start_token(tokenizer)
    options = {"add_special_tokens": False, "truncation": True, "max_length": MAX_TOKENS - 1}
    tokens = tokenize(tokenizer, texts.tolist(), **options)
    nats = np.zeros(len(texts))
    lengths = [len(row) for row in tokens]
    most = min(batch_tokens(), MAX_LOGIT_ROWS)
    for batch in batches([length + 1 for length in lengths], most):
        ids, mask = pad([(start, *tokens[i]) for i in batch], 0)
        logits = model(input_ids=ids, attention_mask=mask, use_cache=False).logits[:, :-1]
        chosen = logits.float().log_softmax(-1).gather(-1, ids[:, 1:, None])[..., 0]
        nats[batch] = (-chosen * mask[:, 1:]).sum(1).tolist()
    return pd.DataFrame({"tokens": lengths, "nats": nats}, index=texts.index)


def encode(
    model: Any,
    tokenizer: Any,
    texts: list[str],
    read: Callable[[Any, Tensor, Tensor], Any],
    side: str,
) -> dict[str, Any]:
    """Map each text to its row of `read(output, ids, mask)`. Duplicates are encoded only once."""
    limit = min(MAX_TOKENS, tokenizer.model_max_length)
    tokens = tokenize(tokenizer, texts, truncation=True, max_length=limit)
    tokens = [row or (tokenizer.eos_token_id,) for row in tokens]  # GPT-2 gives "" no tokens
    distinct = list(dict.fromkeys(tokens))
    results: dict[Tokens, Any] = {}
    filler = model.config.pad_token_id  # without a pad token, each batch holds one text
    most = 0 if filler is None else batch_tokens()
    for batch in batches(list(map(len, distinct)), most, tight=True):
        rows = [distinct[i] for i in batch]
        ids, mask = pad(rows, filler or 0, side)
        output = model(input_ids=ids, attention_mask=mask)
        results |= zip(rows, read(output, ids, mask.bool()), strict=True)
    return {text: results[row] for text, row in zip(texts, tokens, strict=True)}


def first_token_only(classifier: Any) -> AbstractContextManager[Any]:
    """After the last attention, compute only the first token, which is all that the head reads."""
    name = AFTER_ATTENTION.get(classifier.config.model_type)
    if not name:
        return nullcontext()
    part = classifier.base_model.get_submodule(name.format(classifier.config.num_hidden_layers - 1))
    return part.register_forward_pre_hook(lambda _, xs: tuple(x[:, :1].contiguous() for x in xs))
