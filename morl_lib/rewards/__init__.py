"""Rewards: `fn(outputs, inputs, references)` gives each output a number in [0, 1].

One that has a keyword-only parameter `prompts`, `probabilities` or a task's column gets that too.
"""

from morl_lib.optimizer.judge import Judge
from morl_lib.rewards.builtin import Reward
from morl_lib.rewards.guards import NotCopied, NotEchoed
from morl_lib.rewards.language import BERTScore, Classifier, Fluency, LabelProbability, classifier
from morl_lib.rewards.lengths import Length, PromptLength
from morl_lib.rewards.overlap import BLEU, ChrF, Exact
from morl_lib.rewards.structured import Fields, ValidJSON

__all__ = [
    "AnyBuiltIn",
    "Reward",
    "bertscore",
    "bleu",
    "chrf",
    "classifier",
    "exact",
    "fields",
    "fluency",
    "json",
    "judge",
    "label_probability",
    "length",
    "not_copied",
    "not_echoed",
    "prompt_length",
]

bertscore = BERTScore
bleu = BLEU
chrf = ChrF
exact = Exact
fields = Fields
fluency = Fluency
json = ValidJSON
judge = Judge
label_probability = LabelProbability
length = Length
not_copied = NotCopied
not_echoed = NotEchoed
prompt_length = PromptLength

AnyBuiltIn = (
    BERTScore
    | BLEU
    | ChrF
    | Classifier
    | Exact
    | Fields
    | Fluency
    | Judge
    | LabelProbability
    | Length
    | NotCopied
    | NotEchoed
    | PromptLength
    | ValidJSON
)
