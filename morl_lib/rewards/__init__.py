"""Rewards: `fn(outputs, inputs, references)` gives each output a number in [0, 1].

One that has a keyword-only parameter `prompts`, `probabilities` or a task's column gets that too.
"""

from morl_lib.rewards.builtin import BuiltIn, Reward
from morl_lib.rewards.classifiers import Classifier, LabelProbability, classifier, label_probability
from morl_lib.rewards.guards import NotCopied, NotEchoed, not_copied, not_echoed
from morl_lib.rewards.language import Fluency, fluency
from morl_lib.rewards.lengths import Length, PromptLength, length, prompt_length
from morl_lib.rewards.overlap import BLEU, ChrF, Exact, Overlap, bleu, chrf, exact
from morl_lib.rewards.similarity import BERTScore, bertscore, calibration

__all__ = [
    "BLEU",
    "BERTScore",
    "BuiltIn",
    "ChrF",
    "Classifier",
    "Exact",
    "Fluency",
    "LabelProbability",
    "Length",
    "NotCopied",
    "NotEchoed",
    "Overlap",
    "PromptLength",
    "Reward",
    "bertscore",
    "bleu",
    "calibration",
    "chrf",
    "classifier",
    "exact",
    "fluency",
    "label_probability",
    "length",
    "not_copied",
    "not_echoed",
    "prompt_length",
]
