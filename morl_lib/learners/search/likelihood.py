"""How likely the task model is to write some target outputs, under one prompt or another.

This draws no outputs and calls no reward, and it is far less noisy than a sampled reward.
"""

import re
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from morl_lib.learners.words import Words
from morl_lib.models.hf import HFModel
from morl_lib.models.pretrained import batch_tokens, batches, pad

Trial = tuple[Sequence[int], str, str]  # a prompt's tokens, an input and an output


class Likelihood:
    def __init__(self, model: HFModel, template: str, words: Words) -> None:
        self.model, self.words, self.context = model, words, model.context()
        self.seq2seq = model.load().config.is_encoder_decoder
        template, bare = model.wrap(template), words.tokens("a")
        self.parts = template.partition("{prompt}")[::2]
        framed = bare if model.is_chat() else words.tokenizer("a").input_ids
        first = framed.index(bare[0])
        self.opening, self.closing = framed[:first], framed[first + len(bare) :]
        # Outputs are stored stripped, though a causal model may have begun them with a space.
        self.gap = "" if re.search(r'[\s"(]$', template) else " "

    @torch.inference_mode()
    def screen(self, prompts: list[str], targets: pd.DataFrame, first: int, keep: int) -> list[str]:
        """The `keep` likeliest, best first.

        All meet the `first` targets. Then the best third meets twice as many more, and so on.
        """
        totals, model = pd.Series(0.0, index=prompts), self.model.load()
        pairs, count = list(zip(targets["input"], targets["output"], strict=True)), first
        while len(totals) > keep and pairs:
            trials = [(self.words.tokens(p), *pair) for p in totals.index for pair in pairs[:count]]
            losses = np.empty(len(trials))
            lengths = [sum(map(len, self.encode(*trial))) for trial in trials]
            for batch in batches(lengths, min(batch_tokens(), 4096)):  # logits are large
                losses[batch] = self.losses(model, [trials[i] for i in batch]).tolist()
            totals += losses.reshape(len(totals), -1).sum(1)
            totals = totals.nsmallest(max(len(totals) // 3, keep))
            pairs, count = pairs[count:], 2 * count
        return list(totals.index[:keep])

    @torch.enable_grad()
    def gradient(self, prompt: list[int], targets: pd.DataFrame) -> Tensor:
        """Of the targets' loss, with respect to the prompt's embeddings `[tokens, width]`."""
        model, embedded = self.model.load(gradients=True), []

        def watch(_: Any, __: Any, embeddings: Tensor) -> Tensor:
            embedded.append(embeddings.requires_grad_())
            return embeddings.clone()

        trials = [(prompt, *pair) for pair in zip(targets["input"], targets["output"], strict=True)]
        with self.embedding(model).register_forward_hook(watch):
            loss = self.losses(model, trials).sum()
        gradients = torch.autograd.grad(loss, embedded[0])[0].float()
        starts = [len(self.frame(text)[0]) for text in targets["input"]]
        return torch.stack(
            [g[i : i + len(prompt)] for g, i in zip(gradients, starts, strict=True)]
        ).sum(0)

    def embedding(self, model: Any) -> Any:
        return (model.get_encoder() if self.seq2seq else model).get_input_embeddings()

    def losses(self, model: Any, trials: Sequence[Trial]) -> Tensor:
        """The negative log-likelihood of each trial's output."""
        reads, answers = zip(*(self.encode(*trial) for trial in trials), strict=True)
        labels, real = pad(answers, 0)
        if self.seq2seq:
            start = model.generation_config.decoder_start_token_id
            (ids, mask), offsets = pad(reads, 0), [0] * len(reads)
            inputs = {"decoder_input_ids": pad([[start, *answer[:-1]] for answer in answers], 0)[0]}
        else:
            ids, mask = pad(
                [read + answer[:-1] for read, answer in zip(reads, answers, strict=True)], 0
            )
            inputs, offsets = {}, [len(read) - 1 for read in reads]
        rows, places = real.nonzero().T
        before = rows, places + rows.new_tensor(offsets)[rows]
        # The head is a third of a small model, so it reads only the states that matter.
        head = model.get_output_embeddings()
        with head.register_forward_pre_hook(lambda _, states: states[0][before][None]):
            logits = model(input_ids=ids, attention_mask=mask, use_cache=False, **inputs).logits[0]
        losses = torch.nn.functional.cross_entropy(
            logits.float(), labels[rows, places], reduction="none"
        )
        return losses.new_zeros(labels.shape).index_put((rows, places), losses).sum(1)

    def frame(self, text: str) -> tuple[list[int], list[int]]:
        """The tokens before and after the prompt, for an input."""
        before, after = (self.words.tokens(part.replace("{input}", text)) for part in self.parts)
        return self.opening + before, after + self.closing

    def encode(self, prompt: Sequence[int], text: str, output: str) -> tuple[list[int], list[int]]:
        """What the model reads, and as much as fits of what it should write."""
        before, after = self.frame(text)
        read = [*before, *prompt, *after]
        if self.seq2seq:
            return read, (self.opening + self.words.tokens(output) + self.closing)[: self.context]
        return read, self.words.tokens(self.gap + output)[: self.context - len(read)]
