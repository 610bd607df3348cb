"""How much of its reference an output has, by its characters or its words."""

import unicodedata
import warnings
from typing import Any, Literal

from pydantic import PositiveInt, field_validator
from sacrebleu import metrics

from morl_lib.base.settings import check_choice, if_given
from morl_lib.rewards.builtin import UNSPACED, BuiltIn, References, Reward, best_match, words_of


class Overlap(BuiltIn):
    """A score of two texts that needs no model."""

    def score(self, pairs: list[tuple[str, str]]) -> list[float]:
        raise NotImplementedError

    def needs_references(self) -> bool:
        return vars(self).get("against") != "input"

    def __call__(
        self, outputs: list[str], inputs: list[str], references: References
    ) -> list[float]:
        if (targets := references if self.needs_references() else inputs) is None:
            raise ValueError(f"{type(self).__name__} needs references.")
        return best_match(self.score, outputs, targets)


class Exact(Overlap):
    """1 for an output that is its reference."""

    kind: Literal["exact"] = "exact"
    loose: bool = False

    def score(self, pairs: list[tuple[str, str]]) -> list[float]:
        return [float(self.form(a) == self.form(b)) for a, b in pairs]

    def form(self, text: str) -> list[str]:
        text = unicodedata.normalize("NFC", text.strip())
        return (self.loose and words_of(text)) or [text]


class BLEU(Overlap):
    """Sentence BLEU against the reference, over n-grams up to `order`."""

    kind: Literal["bleu"] = "bleu"
    order: PositiveInt = 1
    tokenize: str | None = if_given()

    @field_validator("tokenize")
    @classmethod
    def _check_tokenizer(cls, given: str | None) -> str | None:
        if given is not None:
            check_choice("tokenize", given, list(metrics.BLEU.TOKENIZERS))
        return given

    def load(self) -> Any:
        return metrics.BLEU(
            max_ngram_order=self.order, tokenize=self.tokenize, effective_order=True
        )

    def score(self, pairs: list[tuple[str, str]]) -> list[float]:
        if self.tokenize is None and any(UNSPACED.search(reference) for _, reference in pairs):
            warnings.warn(
                "BLEU splits at spaces, so text without them scores near 0. Give "
                "bleu(tokenize='zh') for Chinese or tokenize='char' for any script, or use chrf().",
                stacklevel=1,
            )
        return sentence_scores(self.load(), pairs)


class ChrF(Overlap):
    """The F-score of character n-grams (Popović 2015)."""

    kind: Literal["chrf"] = "chrf"
    against: Literal["input", "reference"] = "reference"

    def score(self, pairs: list[tuple[str, str]]) -> list[float]:
        return sentence_scores(metrics.CHRF(), pairs)


def sentence_scores(metric: Any, pairs: list[tuple[str, str]]) -> list[float]:
    """sacreBLEU's, on 0-1. Its rounding can pass 100."""
    return [min(metric.sentence_score(a, [b]).score / 100, 1.0) for a, b in pairs]


def exact(loose: bool = False) -> Exact:
    """1 for an output that is its reference. With `loose`, case and punctuation do not count."""
    return Exact(loose=loose)


def bleu(order: int = 1, tokenize: str | None = None) -> BLEU:
    """Sentence BLEU, on 0-1. Unigrams by default; `tokenize` names a tokenizer of sacreBLEU."""
    return BLEU(order=order, tokenize=tokenize)


def chrf(against: Literal["input", "reference"] = "reference") -> ChrF:
    """Sentence chrF, on 0-1. It needs no model, and suits any language."""
    return ChrF(against=against)


def label(name: str, reward: Reward | None) -> str:
    """What a table or an axis calls a reward. BLEU with no qualifier would mean 4-grams."""
    return f"{name} (unigram)" if isinstance(reward, BLEU) and reward.order == 1 else name
