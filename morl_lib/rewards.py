"""Rewards: `fn(outputs, inputs, references)` gives each output a number in [0, 1]."""

from collections.abc import Callable, Sequence
from functools import cache
from importlib.resources import files
from typing import Any, Literal, Self

import pandas as pd
import torch
import transformers
from pydantic import Field, PositiveInt, model_validator
from sacrebleu import metrics
from torch import Tensor

from morl_lib.base.settings import Settings, check_choice
from morl_lib.engine.pretrained import (
    Precision,
    Tokens,
    batch_tokens,
    batches,
    load_config,
    load_model,
    load_tokenizer,
    pad,
    revision,
    tokenize,
)

__all__ = ["bertscore", "bleu", "chrf", "classifier", "length"]

Reward = Callable[[list[str], list[str], list[str] | None], Sequence[float]]

MAX_TOKENS = 512  # an encoder reads this much of a text


class BuiltIn(Settings):
    """A reward that its options describe in full, so that its scores can be cached."""

    def load(self) -> Any:
        """Load the reward's model, if it has one, and raise if it cannot be used."""

    def revision(self) -> str | None:
        return None

    def needs_references(self) -> bool:
        return False

    def __call__(
        self, outputs: list[str], inputs: list[str], references: list[str] | None
    ) -> list[float]:
        raise NotImplementedError


class BERTScore(BuiltIn):
    """Rescaled BERTScore F1 (Zhang et al. 2020), clipped to [0, 1]; a blank output scores 0."""

    kind: Literal["bertscore"] = "bertscore"
    model: str = "FacebookAI/roberta-large"
    against: Literal["input", "reference"] | None = None
    layer: PositiveInt | None = None
    baseline: float | None = Field(None, lt=1)
    precision: Precision = "auto"

    def load(self) -> Any:
        layer, _ = calibration(self.model, self.layer, self.baseline)
        return load_model(
            transformers.AutoModel, self.model, self.precision, num_hidden_layers=layer
        )

    def revision(self) -> str:
        return revision(self.model)

    def needs_references(self) -> bool:
        return self.against == "reference"

    @torch.inference_mode()
    def __call__(
        self, outputs: list[str], inputs: list[str], references: list[str] | None
    ) -> list[float]:
        targets = references if references and self.against != "input" else inputs
        pairs = [(a.strip(), b.strip()) for a, b in zip(outputs, targets, strict=True)]
        distinct = [pair for pair in dict.fromkeys(pairs) if all(pair)]
        if not distinct:
            return [0.0] * len(pairs)
        vectors = self.embed([text for pair in distinct for text in pair])
        _, baseline = calibration(self.model, self.layer, self.baseline)
        lengths = [max(vectors[a].size(0), vectors[b].size(0)) for a, b in distinct]
        scores: dict[tuple[str, str], float] = {}
        for batch in batches(lengths, batch_tokens()):
            some = [distinct[i] for i in batch]
            f1 = greedy_f1([(vectors[a], vectors[b]) for a, b in some])
            rescaled = ((f1 - baseline) / (1 - baseline)).nan_to_num().clamp(0, 1)
            scores |= dict(zip(some, rescaled.tolist(), strict=True))
        return [scores.get(pair, 0.0) for pair in pairs]

    def embed(self, texts: list[str]) -> dict[str, Tensor]:
        """Unit vectors `[tokens, width]` for each distinct text."""
        # RoBERTa's published scores assume a space before the first word.
        tokenizer = load_tokenizer(self.model, add_prefix_space=True)

        def read(output: Any, mask: Tensor) -> list[Tensor]:
            unit = torch.nn.functional.normalize(output.last_hidden_state[mask].float(), dim=-1)
            return list(unit.split(mask.sum(1).tolist()))

        return encode(self.load(), tokenizer, texts, read, "right")


def greedy_f1(pairs: list[tuple[Tensor, Tensor]]) -> Tensor:
    """Match each token to its nearest. The start and end tokens can be matched, but not scored."""
    (outputs, in_output), (targets, in_target) = map(stack, zip(*pairs, strict=True))
    similarity = (outputs @ targets.mT).where(in_output[:, :, None] & in_target[:, None], -1)

    def mean(nearest: Tensor, real: Tensor) -> Tensor:
        # Token i is neither the end nor padding just when token i + 1 is real.
        return (nearest[:, 1:-1] * real[:, 2:]).sum(1) / real[:, 2:].sum(1)

    precision, recall = mean(similarity.amax(2), in_output), mean(similarity.amax(1), in_target)
    return 2 * precision * recall / (precision + recall)


def stack(texts: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    """Padded vectors and their mask. torch's `pad_sequence` launches a kernel for each text."""
    vectors = torch.cat(list(texts))
    lengths = torch.tensor([text.size(0) for text in texts])
    mask = (torch.arange(int(lengths.max())) < lengths[:, None]).to(vectors.device)
    return vectors.new_zeros(*mask.shape, vectors.size(1)).index_put_((mask,), vectors), mask


@cache
def calibration(model: str, layer: int | None, baseline: float | None) -> tuple[int, float]:
    """The layer to read and the F1 of unrelated texts: the bert-score package's, unless given."""
    if layer is not None and baseline is not None:
        return layer, baseline
    from bert_score.utils import model2layers  # takes seconds to import

    tables = files("bert_score") / "rescale_baseline" / "en"
    known = [name for name in model2layers if (tables / f"{name}.tsv").is_file()]
    known = [name for name in known if "xlnet" not in name]  # its texts have no start token
    name = model if model in known else model.rpartition("/")[2]
    check_choice("BERTScore model (any other needs `layer` and `baseline`)", name, known)
    layer = layer or model2layers[name]
    if baseline is None:
        baseline = float(pd.read_csv(str(tables / f"{name}.tsv"))["F"][layer])
    return layer, baseline


class Classifier(BuiltIn):
    """The probability of one label, matched by name and ignoring case."""

    kind: Literal["classifier"] = "classifier"
    model: str
    label: str
    precision: Precision = "auto"

    def source(self) -> str:
        """The name or folder to load."""
        return self.model

    def label_index(self) -> int:
        labels = {name.lower(): i for i, name in load_config(self.source()).id2label.items()}
        check_choice(f"{self.model} label", self.label.lower(), labels)
        return int(labels[self.label.lower()])

    def load(self) -> Any:
        self.label_index()
        kind = transformers.AutoModelForSequenceClassification
        return load_model(kind, self.source(), self.precision)

    def revision(self) -> str:
        return revision(self.model)

    @torch.inference_mode()
    def __call__(
        self, outputs: list[str], inputs: list[str], references: list[str] | None
    ) -> list[float]:
        label, model, tokenizer = self.label_index(), self.load(), load_tokenizer(self.source())
        config = model.config
        apart = config.num_labels == 1 or config.problem_type == "multi_label_classification"

        def read(output: Any, _: Tensor) -> Any:
            logits = output.logits.float()
            return (logits.sigmoid() if apart else logits.softmax(-1))[:, label].tolist()

        scores = encode(model, tokenizer, outputs, read, tokenizer.padding_side)
        return [scores[text] for text in outputs]


def encode(
    model: Any, tokenizer: Any, texts: list[str], read: Callable[[Any, Tensor], Any], side: str
) -> dict[str, Any]:
    """Each text's row of `read(output, mask)`. Texts with the same tokens are encoded once."""
    limit = min(MAX_TOKENS, tokenizer.model_max_length)
    tokens = tokenize(tokenizer, texts, truncation=True, max_length=limit)
    tokens = [row or (tokenizer.eos_token_id,) for row in tokens]  # GPT-2 reads "" as nothing
    distinct, results = list(dict.fromkeys(tokens)), dict[Tokens, Any]()
    filler = model.config.pad_token_id  # a model without one takes a text at a time
    for batch in batches(list(map(len, distinct)), 0 if filler is None else batch_tokens()):
        rows = [distinct[i] for i in batch]
        ids, mask = pad(rows, filler or 0, side)
        output = model(input_ids=ids, attention_mask=mask)
        results |= zip(rows, read(output, mask.bool()), strict=True)
    return {text: results[row] for text, row in zip(texts, tokens, strict=True)}


class Overlap(BuiltIn):
    """One of sacreBLEU's sentence scores, on 0-1."""

    def metric(self) -> Any:
        raise NotImplementedError

    def needs_references(self) -> bool:
        return vars(self).get("against") != "input"

    def __call__(
        self, outputs: list[str], inputs: list[str], references: list[str] | None
    ) -> list[float]:
        if (targets := references if self.needs_references() else inputs) is None:
            raise ValueError(f"{type(self).__name__} needs references.")
        metric, pairs = self.metric(), list(zip(outputs, targets, strict=True))
        scores = {(a, b): metric.sentence_score(a, [b]).score / 100 for a, b in set(pairs)}
        return [min(scores[pair], 1.0) for pair in pairs]  # rounding passes 100


class BLEU(Overlap):
    """Sentence BLEU against the reference, over n-grams up to `order`."""

    kind: Literal["bleu"] = "bleu"
    order: PositiveInt = 1

    def metric(self) -> Any:
        return metrics.BLEU(max_ngram_order=self.order, effective_order=True)


class ChrF(Overlap):
    """The F-score of character n-grams (Popović 2015)."""

    kind: Literal["chrf"] = "chrf"
    against: Literal["input", "reference"] = "reference"

    def metric(self) -> Any:
        return metrics.CHRF()


class Length(BuiltIn):
    """1 for an output of `least` to `most` words, and less by the factor that it misses by."""

    kind: Literal["length"] = "length"
    least: PositiveInt = 1
    most: PositiveInt
    unit: Literal["words", "characters"] = "words"

    @model_validator(mode="after")
    def _check_order(self) -> Self:
        if self.least > self.most:
            raise ValueError(f"`least` ({self.least}) is above `most` ({self.most}).")
        return self

    def __call__(
        self, outputs: list[str], inputs: list[str], references: list[str] | None
    ) -> list[float]:
        sizes = (len(text.split() if self.unit == "words" else text) for text in outputs)
        return [min(n / self.least, self.most / max(n, self.most)) for n in sizes]


def bertscore(model: str = "FacebookAI/roberta-large", **options: Any) -> BERTScore:
    """Content kept: against the reference where there is one, and the input otherwise.

    Options: `against` ("input" or "reference"), `layer`, `baseline`, `precision`.
    """
    return BERTScore(model=model, **options)


def classifier(model: str, label: str, **options: Any) -> Classifier:
    """The probability of `label` under a sequence classifier. Option: `precision`."""
    reward = Classifier(model=model, label=label, **options)
    reward.label_index()
    return reward


def bleu(order: int = 1) -> BLEU:
    """Sentence BLEU against the reference, on 0-1. Unigrams by default."""
    return BLEU(order=order)


def chrf(against: Literal["input", "reference"] = "reference") -> ChrF:
    """Sentence chrF, on 0-1. It needs no model, and suits any language."""
    return ChrF(against=against)


def length(words: int | None = None, **options: Any) -> Length:
    """Nearness to a length: `length(12)`, `length(most=12)` or `length(least=5, most=12)`.

    Option: `unit` ("words" or "characters").
    """
    return Length(**({} if words is None else {"least": words, "most": words}) | options)
