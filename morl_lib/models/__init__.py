"""The frozen task model: one from transformers, or a function."""

from morl_lib.models.function import ModelFunction
from morl_lib.models.hf import ANSWER, CHAT_OPTIONS, MASK, SENTENCE_END, STOPS, HFModel, Replies
from morl_lib.models.protocol import Model, as_model

__all__ = [
    "ANSWER",
    "CHAT_OPTIONS",
    "MASK",
    "SENTENCE_END",
    "STOPS",
    "HFModel",
    "Model",
    "ModelFunction",
    "Replies",
    "as_model",
]
