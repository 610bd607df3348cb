"""The probability of a label: under a classifier, or under the task model itself."""

from typing import Any, Literal

import torch
from torch import Tensor

from morl_lib.base import lazy
from morl_lib.base.settings import check_choice
from morl_lib.models.encoder import encode, first_token_only
from morl_lib.models.pretrained import Precision, load_config, load_model, load_tokenizer
from morl_lib.models.source import Pretrained
from morl_lib.rewards.builtin import BuiltIn, References, each


class Classifier(BuiltIn, Pretrained):
    """The probability of one label, matched by name and ignoring case."""

    kind: Literal["classifier"] = "classifier"
    model: str
    label: str
    precision: Precision = "auto"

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
        label, model, tokenizer = self.label_index(), self.load(), load_tokenizer(self.source())
        config = model.config
        apart = config.num_labels == 1 or config.problem_type == "multi_label_classification"

        def read(output: Any, *_: Tensor) -> Any:
            logits = output.logits.float()
            return (logits.sigmoid() if apart else logits.softmax(-1))[:, label].tolist()

        with first_token_only(model):
            scores = encode(model, tokenizer, outputs, read, tokenizer.padding_side)
        return [scores[text] for text in outputs]


class LabelProbability(BuiltIn):
    """The probability that a task model with `labels` gives to the reference."""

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
        return [max(chances[label.strip()] for label in each(right)) for chances, right in rows]


def classifier(model: str, label: str, **options: Any) -> Classifier:
    """The probability of `label` under a sequence classifier. Options: `precision`, `revision`."""
    reward = Classifier(model=model, label=label, **options)
    reward.label_index()
    return reward


def label_probability() -> LabelProbability:
    """The right label's probability, for an `HFModel` with `labels`. Smoother than `exact`."""
    return LabelProbability()
