"""Content kept, as BERTScore measures it."""

from collections.abc import Sequence
from functools import cache
from importlib.resources import files
from typing import Any, ClassVar, Literal

import pandas as pd
import torch
from pydantic import Field, PositiveInt
from torch import Tensor

from morl_lib.base import lazy
from morl_lib.base.settings import check_choice
from morl_lib.models.encoder import encode
from morl_lib.models.pretrained import Precision, batch_tokens, batches, load_model, load_tokenizer
from morl_lib.models.source import Pretrained
from morl_lib.rewards.builtin import BuiltIn, References, best_match

Embedded = tuple[Tensor, Tensor]  # a text's unit vectors `[tokens, width]`, and which are scored


class BERTScore(BuiltIn, Pretrained):
    """Rescaled BERTScore F1 (Zhang et al. 2020), clipped to [0, 1]; a blank output scores 0."""

    rates_words: ClassVar[bool] = False  # it would take minutes to pick the inputs' own words

    kind: Literal["bertscore"] = "bertscore"
    model: str = "FacebookAI/roberta-large"
    against: Literal["input", "reference"] | None = None
    layer: PositiveInt | None = None
    baseline: float | None = Field(None, lt=1)
    precision: Precision = "auto"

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
        """The start and end tokens, of a model that has them, can be matched but not scored."""
        # RoBERTa's published scores assume a space before the first word.
        tokenizer = load_tokenizer(self.pinned(), add_prefix_space=True)
        ends = [tokenizer.cls_token_id, tokenizer.sep_token_id]
        if ends == [None, None] and tokenizer.bos_token_id in tokenizer("a").input_ids:
            ends = [tokenizer.bos_token_id, tokenizer.eos_token_id]

        def read(output: Any, ids: Tensor, mask: Tensor) -> Any:
            real, lengths = mask.nonzero(as_tuple=True), mask.sum(1).tolist()
            unit = torch.nn.functional.normalize(output.last_hidden_state[real].float(), dim=-1)
            scored = ~torch.isin(ids[real], ids.new_tensor([t for t in ends if t is not None]))
            return zip(unit.split(lengths), scored.split(lengths), strict=True)

        return encode(self.load(), tokenizer, texts, read, "right")


def greedy_f1(pairs: list[tuple[Embedded, Embedded]]) -> Tensor:
    """Match each token to its nearest."""
    (outputs, in_output, of_output), (targets, in_target, of_target) = map(
        stack, zip(*pairs, strict=True)
    )
    similarity = (outputs @ targets.mT).where(in_output[:, :, None] & in_target[:, None], -1)
    precision = (similarity.amax(2) * of_output).sum(1) / of_output.sum(1)
    recall = (similarity.amax(1) * of_target).sum(1) / of_target.sum(1)
    return 2 * precision * recall / (precision + recall)


def stack(texts: Sequence[Embedded]) -> tuple[Tensor, Tensor, Tensor]:
    """Padded vectors, and masks of the real and the scored ones, with no kernel for each text."""
    vectors, scored = (torch.cat(parts) for parts in zip(*texts, strict=True))
    lengths = torch.tensor([text.size(0) for text, _ in texts])
    mask = (torch.arange(int(lengths.max())) < lengths[:, None]).to(vectors.device)
    padded = vectors.new_zeros(*mask.shape, vectors.size(1)).masked_scatter_(
        mask[..., None], vectors
    )
    return padded, mask, mask.masked_scatter(mask, scored)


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


def bertscore(model: str = "FacebookAI/roberta-large", **options: Any) -> BERTScore:
    """Content kept: against the reference where there is one, and the input otherwise.

    Options: `against` ("input" or "reference"), `layer`, `baseline`, `precision`, `revision`.
    """
    return BERTScore(model=model, **options)
