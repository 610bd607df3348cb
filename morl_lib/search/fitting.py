"""Prompts under which the task model is likely to write the best outputs so far.

The gradient is taken at the tokens nearest to some free vectors, and moves the vectors, as in
Algorithm 1 of Wen et al. (2023), "Hard prompts made easy". Ours are unit vectors from the centre
of the embeddings: left to grow, they seldom reach a new token.
"""

import re
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor
from torch.nn.functional import normalize

from morl_lib.models import HFModel
from morl_lib.pretrained import pad, quietly
from morl_lib.search.words import Words

PAIRS = 6  # inputs and outputs in one gradient step
RATE = 0.5  # Adam's, as a share of the typical size of a vector's entries
IGNORED = -100  # the label that transformers leaves out of a loss
SLOT = 2**31  # stands for a token of the prompt


class Fitter:
    def __init__(self, model: HFModel, template: str, words: Words) -> None:
        self.model, self.words = model.load(gradients=True), words
        self.seq2seq = self.model.config.is_encoder_decoder
        self.parts = template.partition("{prompt}")[::2]
        framed, bare = words.tokenizer("a").input_ids, words.tokens("a")
        first = framed.index(bare[0])
        self.opening, self.closing = framed[:first], framed[first + len(bare) :]
        # Outputs are stored stripped, though a causal model may have begun them with a space.
        self.gap = "" if re.search(r'[\s"(]$', template) else " "
        self.allowed = torch.tensor(words.allowed, device=self.model.device)
        self.embed = (
            self.model.get_encoder() if self.seq2seq else self.model
        ).get_input_embeddings()
        embeddings = self.embed(self.allowed).float()
        self.centre = embeddings.mean(0)
        self.directions = normalize(embeddings - self.centre)

    def fit(
        self, start: list[int], targets: pd.DataFrame, steps: int, rng: np.random.Generator
    ) -> list[str]:
        """The prompts visited on the way from the tokens `start`, the latest first."""
        free = normalize(self.embed(self.allowed.new_tensor(start)) - self.centre)
        adam = torch.optim.Adam([free], lr=RATE / free.shape[1] ** 0.5)
        visited = []
        for _ in range(steps):
            tokens = self.allowed[(free @ self.directions.T).argmax(1)]
            visited.append(tokens.tolist())
            prompt = self.embed(tokens).requires_grad_()
            loss = self.loss(prompt, targets.sample(min(PAIRS, len(targets)), random_state=rng))
            free.grad = torch.autograd.grad(loss, prompt)[0].float()
            adam.step()
            free.copy_(normalize(free))
        return self.words.write(reversed(visited))

    def loss(self, prompt: Tensor, pairs: pd.DataFrame) -> Any:
        """The mean negative log-likelihood of the outputs' tokens, for a prompt's embeddings."""
        rows = list(map(self.encode, pairs["input"], pairs["output"]))
        ids, mask = pad([read for read, _ in rows], 0)
        labels, _ = pad([labels for _, labels in rows], IGNORED)
        slots = ids == SLOT

        def splice(_: Any, __: Any, embeddings: Tensor) -> Tensor:
            return embeddings.index_put((slots,), prompt.repeat(len(ids), 1))

        # Given `inputs_embeds` instead, some models would skip their scaling of embeddings.
        inputs = {"input_ids": ids.where(~slots, 0), "attention_mask": mask}
        with self.embed.register_forward_hook(splice), quietly():
            if not self.seq2seq:
                return self.model(**inputs, labels=labels, use_cache=False).loss
            encoded = self.model.get_encoder()(**inputs)
        return self.model(encoder_outputs=encoded, attention_mask=mask, labels=labels).loss

    def encode(self, text: str, output: str) -> tuple[list[int], list[int]]:
        """What the model reads, with slots for the prompt, and its labels."""
        before, after = (self.words.tokens(part.replace("{input}", text)) for part in self.parts)
        read = [*self.opening, *before, *[SLOT] * self.words.length, *after, *self.closing]
        if self.seq2seq:
            return read, self.words.tokenizer(text_target=output).input_ids
        answer = self.words.tokens(self.gap + output)
        return read + answer, [IGNORED] * len(read) + answer
