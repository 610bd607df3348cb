"""The same step through stock library calls: `generate`, `BERTScorer` and `pipeline`."""

from collections.abc import Callable
from typing import Any

import pandas as pd
import torch
import transformers
from bert_score import BERTScorer

from morl_lib.engine.pretrained import device, from_pretrained, quietly
from morl_lib.engine.text import tidy_output
from morl_lib.rewards.language import BERTScore, Classifier, calibration
from morl_lib.runs.hf import HFModel
from morl_lib.runs.task import Task

BATCH = 64  # BERTScorer's default; pipeline's default of 1 would flatter us


class Stock:
    """Has `Task`'s `generate` and `reward`, and loads its own copy of every model."""

    def __init__(self, task: Task, dtype: torch.dtype) -> None:
        assert isinstance(task.model, HFModel)
        self.task = task
        self.options = task.model
        self.model = from_pretrained(self.options.auto_class(), self.options.name, dtype=dtype)
        self.model.to(device())
        torch.backends.cuda.enable_cudnn_sdp(False)  # as for ours: it plans anew for each shape
        self.seq2seq = self.model.config.is_encoder_decoder
        side = "right" if self.seq2seq else "left"
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(
            self.options.name, padding_side=side
        )
        self.tokenizer.pad_token = self.tokenizer.pad_token or self.tokenizer.eos_token
        with quietly():
            self.scorers = {name: scorer(reward, dtype) for name, reward in task.rewards.items()}

    def generate(self, pairs: pd.DataFrame, seeds: list[int]) -> list[str]:
        torch.manual_seed(seeds[0])
        requests = self.task.requests(pairs)
        texts = [request.text for request in requests]
        batch = self.tokenizer(texts, padding=True, return_tensors="pt").to(device())
        limits = self.options.least_limits(requests)
        tokens = self.model.generate(
            **batch,
            **{"do_sample": True, "top_k": self.options.top_k} if self.options.temperature else {},
            max_new_tokens=max(limits),
            pad_token_id=self.tokenizer.pad_token_id,
        )
        new = tokens[:, 1 if self.seq2seq else batch.input_ids.shape[1] :].tolist()
        cut = [row[:limit] for row, limit in zip(new, limits, strict=True)]
        outputs = self.tokenizer.batch_decode(cut, skip_special_tokens=True)
        stop = self.task.stop_rule()
        return [tidy_output(text, stop and stop.kept) for text in outputs]

    def reward(self, name: str, table: pd.DataFrame) -> Any:
        outputs = [text or "." for text in table["output"]]  # BERTScorer raises on a blank
        return self.scorers[name](outputs, table.get("reference", table["input"]).tolist())


def scorer(reward: Any, dtype: torch.dtype) -> Callable[[list[str], list[str]], Any]:
    if isinstance(reward, BERTScore):
        layer, _ = calibration(reward.model, reward.layer, reward.baseline)
        package = BERTScorer(reward.model, num_layers=layer, device=str(device()))
        package._model.to(dtype)
        return lambda outputs, targets: package.score(outputs, targets, batch_size=BATCH)
    if isinstance(reward, Classifier):
        pipeline = transformers.pipeline(
            "text-classification", reward.source(), dtype=dtype, device=device(), top_k=None
        )
        return lambda outputs, _: pipeline(outputs, batch_size=BATCH)
    return lambda outputs, targets: reward(outputs, targets, targets)
