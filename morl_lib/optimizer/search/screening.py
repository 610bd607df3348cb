"""Token screening: finds tokens that make the task model likelier to write good outputs."""

import re
from collections.abc import Sequence
from itertools import islice
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor
from torch.nn.functional import normalize

from morl_lib.engine.pretrained import batch_tokens, batches, pad
from morl_lib.optimizer.search.words import Words
from morl_lib.runs.hf import HFModel
from morl_lib.runs.models import Request

Trial = tuple[Sequence[int], str, str]  # a prompt's tokens, an input and an output

SCREENED_TOKENS = 12  # how many of the screened tokens enter the race
FITTED_PROMPTS = 3  # and how many of the prompts that gradients found
FITTED_TARGETS = 4  # targets in the first stage for those prompts, which are few and alike
KEEP_ONE_IN = 3  # each stage of a screening keeps one prompt in this many
PAIRS = 6  # inputs and outputs in one gradient step
RATE = 0.5  # Adam's learning rate, relative to the typical size of a vector's entries
MOST_TOKENS = 4096  # the limit for a batch, since each token has logits for the whole vocabulary


class TokenScreener:
    """Finds prompts by the likelihood of target outputs and its gradient, without generating."""

    def __init__(self, embeddings: "Embeddings", token_count: int, gradient_steps: int) -> None:
        self.embeddings = embeddings
        self.words = embeddings.words
        self.token_count = token_count
        self.gradient_steps = gradient_steps
        self.tried: set[int] = set()

    def untried_tokens(self, known: list[int]) -> list[int]:
        """Tokens to screen: half are the commonest untried ones, and half resemble `known`."""
        tokens: list[int] = []
        for source in (self.words.allowed, self.embeddings.nearest(known)):
            untried = (token for token in source if token not in self.tried)
            tokens += islice(untried, self.token_count // 2)
            self.tried.update(tokens)
        return tokens

    def suggest(
        self, start: list[int], tokens: list[int], targets: pd.DataFrame, rng: np.random.Generator
    ) -> list[str]:
        """The best prompts found by gradient steps from `start`, and the best of `tokens`.

        Each of `tokens` is repeated to fill a prompt, so that its effect stands out.
        """
        screen = self.embeddings.likelihood.screen
        targets = targets.sample(frac=1, random_state=rng)
        fitted = self.embeddings.fit(start, targets, self.gradient_steps, rng)
        repeated = self.words.write([token] * self.words.length for token in tokens)
        return [
            *screen(fitted, targets[::-1], first=FITTED_TARGETS, keep=FITTED_PROMPTS),
            *screen(repeated, targets, first=1, keep=SCREENED_TOKENS),
        ]


class Embeddings:
    """The task model's token embeddings, centred and scaled to unit length."""

    def __init__(self, likelihood: "Likelihood") -> None:
        self.likelihood = likelihood
        self.words = likelihood.words
        model = likelihood.model.load()
        self.embed = likelihood.embedding(model)
        self.allowed = torch.tensor(self.words.allowed, device=model.device)
        self.centre = self.embed(self.allowed).float().mean(0)
        self.directions = self.direction(self.words.allowed)

    def direction(self, tokens: list[int]) -> torch.Tensor:
        return normalize(self.embed(self.allowed.new_tensor(tokens)) - self.centre)

    def nearest(self, tokens: list[int]) -> list[int]:
        """All allowed tokens, sorted by mean cosine similarity to their two nearest in `tokens`."""
        likeness = self.directions @ self.direction(tokens).T
        order = likeness.topk(min(2, len(tokens))).values.sum(1).argsort(descending=True)
        return self.allowed[order].tolist()

    def fit(
        self, start: list[int], targets: pd.DataFrame, steps: int, rng: np.random.Generator
    ) -> list[str]:
        """The prompts that gradient descent visits from the tokens `start`, the latest first.

        As in Algorithm 1 of Wen et al. (2023), the gradient at the nearest tokens updates some
        continuous vectors. They are kept at unit length, or they would seldom reach a new token.
        """
        free = self.direction(start)
        adam = torch.optim.Adam([free], lr=RATE / free.shape[1] ** 0.5)
        visited = []
        for _ in range(steps):
            visited.append(self.allowed[(free @ self.directions.T).argmax(1)].tolist())
            pairs = targets.sample(min(PAIRS, len(targets)), random_state=rng)
            free.grad = self.likelihood.gradient(visited[-1], pairs)
            adam.step()
            free.copy_(normalize(free))
        return self.words.write(reversed(visited))


class Likelihood:
    """The likelihood of given outputs under a prompt. It is far less noisy than a reward."""

    def __init__(self, model: HFModel, template: str, words: Words) -> None:
        self.model = model
        self.words = words
        self.context = model.context()
        self.seq2seq = model.load().config.is_encoder_decoder
        [template] = model.wrap([Request(template)], model.is_chat())
        bare = words.tokens("a")
        self.parts = template.partition("{prompt}")[::2]
        framed = bare if model.is_chat() else words.tokenizer("a").input_ids
        first = framed.index(bare[0])
        self.opening = framed[:first]
        self.closing = framed[first + len(bare) :]
        # Outputs are stored stripped, though a causal model may have begun them with a space.
        self.gap = "" if re.search(r'[\s"(]$', template) else " "

    @torch.inference_mode()
    def screen(self, prompts: list[str], targets: pd.DataFrame, first: int, keep: int) -> list[str]:
        """The `keep` prompts that make the targets likeliest, best first.

        All are scored on the `first` targets, the best third on twice as many more, and so on.
        """
        totals = pd.Series(0.0, index=prompts)
        model = self.model.load()
        pairs = list(zip(targets["input"], targets["output"], strict=True))
        count = first
        while len(totals) > keep and pairs:
            trials = [(self.words.tokens(p), *pair) for p in totals.index for pair in pairs[:count]]
            losses = np.empty(len(trials))
            lengths = [sum(map(len, self.encode(*trial))) for trial in trials]
            for batch in batches(lengths, min(batch_tokens(), MOST_TOKENS)):
                losses[batch] = self.losses(model, [trials[i] for i in batch]).tolist()
            totals += losses.reshape(len(totals), -1).sum(1)
            totals = totals.nsmallest(max(len(totals) // KEEP_ONE_IN, keep))
            pairs = pairs[count:]
            count *= 2
        return list(totals.index[:keep])

    @torch.enable_grad()
    def gradient(self, prompt: list[int], targets: pd.DataFrame) -> Tensor:
        """The gradient of the targets' loss in the prompt's embeddings, `[tokens, width]`."""
        model = self.model.load(gradients=True)
        embedded = []

        def watch(_: Any, __: Any, embeddings: Tensor) -> Tensor:
            embedded.append(embeddings.requires_grad_())
            return embeddings.clone()

        trials = [(prompt, *pair) for pair in zip(targets["input"], targets["output"], strict=True)]
        with self.embedding(model).register_forward_hook(watch):
            loss = self.losses(model, trials).sum()
        gradients = torch.autograd.grad(loss, embedded[0])[0].float()
        starts = [len(self.frame(text)[0]) for text in targets["input"]]
        pairs = zip(gradients, starts, strict=True)
        at_prompts = [gradient[start : start + len(prompt)] for gradient, start in pairs]
        return torch.stack(at_prompts).sum(0)

    def embedding(self, model: Any) -> Any:
        return (model.get_encoder() if self.seq2seq else model).get_input_embeddings()

    def losses(self, model: Any, trials: Sequence[Trial]) -> Tensor:
        """The negative log-likelihood of each trial's output."""
        reads, answers = zip(*(self.encode(*trial) for trial in trials), strict=True)
        labels, real = pad(answers, 0)
        if self.seq2seq:
            start = model.generation_config.decoder_start_token_id
            ids, mask = pad(reads, 0)
            offsets = [0] * len(reads)
            inputs = {"decoder_input_ids": pad([[start, *answer[:-1]] for answer in answers], 0)[0]}
        else:
            wholes = [read + answer[:-1] for read, answer in zip(reads, answers, strict=True)]
            ids, mask = pad(wholes, 0)
            inputs = {}
            offsets = [len(read) - 1 for read in reads]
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
        """The tokens that the model reads, and the target's tokens, cut to fit the context."""
        before, after = self.frame(text)
        read = [*before, *prompt, *after]
        if self.seq2seq:
            return read, (self.opening + self.words.tokens(output) + self.closing)[: self.context]
        return read, self.words.tokens(self.gap + output)[: self.context - len(read)]
