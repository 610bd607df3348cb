"""The policy of Figure 2: a frozen language model, a trained MLP, and the frozen LM head."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from morl_lib.engine import lazy
from morl_lib.engine.pretrained import (
    Tokens,
    device,
    forward,
    is_masked,
    load_model,
    load_tokenizer,
    special_tokens,
    start_token,
)

LOGIT_BIAS = -10  # RLPrompt's
INITIAL_SCALE = 1e-4  # of the MLP's weights, as in RLPrompt: the policy starts nearly uniform
PROMPTS_FOR_SCALE = 64  # enough to tell which features of a state are huge


class Rollout(NamedTuple):
    """Prompts that the policy wrote, with what a loss needs of them."""

    prompts: list[str]
    states: Tensor  # [prompts, tokens, width]: the frozen model's state before each token
    actions: Tensor  # [prompts, tokens]: each token, as a position in `Policy.tokens`
    input: str = ""  # the x that they were written for


class Policy:
    """Writes prompts from `tokens`: all but the special ones, unless a shortlist narrows them.

    It stays in float32, because at the start the logits differ by less than bfloat16 can show.
    """

    top_k: int | None = None  # of the tokens that it samples from

    def __init__(
        self,
        name: str,
        length: int = 5,
        hidden: int = 2048,
        conditioned: bool = True,
        repeats: bool = True,
        seed: int = 0,
    ) -> None:
        if is_masked(name):
            raise ValueError(f"A policy needs a causal model, and {name} is a masked one.")
        model = load_model(lazy.transformers.AutoModelForCausalLM, name, "float32")
        # The head's own weights may be packed, and unpacking copies them.
        tied = getattr(model.config, "tie_word_embeddings", False)
        head = model.get_input_embeddings() if tied else model.get_output_embeddings()
        self.backbone = model.base_model
        self.head = head.weight.to_dense()
        self.tokenizer = load_tokenizer(name)
        self.start = start_token(self.tokenizer)
        self.length = length
        self.conditioned = conditioned
        self.repeats = repeats
        ordinary = np.delete(np.arange(len(self.tokenizer)), special_tokens(self.tokenizer))
        self.allowed = torch.from_numpy(ordinary).to(device())
        self.tokens = self.allowed

        width = self.head.shape[1]
        generator = torch.Generator().manual_seed(seed)
        linear = partial(nn.utils.skip_init, nn.Linear, dtype=torch.float32)  # draws no numbers
        first = linear(width, hidden)
        second = linear(hidden, width)
        for layer in (first, second):
            nn.init.xavier_uniform_(layer.weight, gain=INITIAL_SCALE, generator=generator)
            nn.init.constant_(layer.bias, -INITIAL_SCALE)
        self.mlp = nn.Sequential(first, nn.ReLU(), second).to(device())
        self.scale = self.head.new_ones(width)

    @property
    def tokens(self) -> Tensor:
        return self._tokens

    @tokens.setter
    def tokens(self, tokens: Tensor) -> None:
        self._tokens = tokens
        self.head_rows = self.head[tokens]  # too large to copy for each call

    def rescale_states(self) -> None:
        """Divide each feature of the state by its root mean square over random prompts.

        A few of GPT-2's features are huge and nearly constant. Left so, they make all states look
        alike to the MLP, and a short run learns to repeat one token.
        """
        shape = (PROMPTS_FOR_SCALE, self.length - 1)
        prompts = np.random.default_rng(0).integers(len(self.tokenizer), size=shape)
        ids = torch.tensor([[*self.context("a"), *row] for row in prompts], device=device())
        states = self.backbone(ids, attention_mask=torch.ones_like(ids)).last_hidden_state
        self.scale = states[:, -self.length :].square().mean((0, 1)).sqrt()

    def q_values(self, states: Tensor, mlp: nn.Module | None = None) -> Tensor:
        """The logits `[..., len(self.tokens)]`, under the policy's MLP or a target's."""
        return (mlp or self.mlp)(states) @ self.head_rows.T + LOGIT_BIAS

    def q_along(self, rollout: Rollout, mlp: nn.Module | None = None) -> Tensor:
        """The logits `[prompts, tokens, len(self.tokens)]` that each token was chosen among."""
        q = self.q_values(rollout.states, mlp)
        if self.repeats:
            return q
        taken = nn.functional.one_hot(rollout.actions, q.shape[-1])
        return q.masked_fill(taken.cumsum(1) > taken, -torch.inf)

    def sample(self, text: str, count: int, top_k: int | None, rng: np.random.Generator) -> Rollout:
        """Algorithm 1, line 2: draw `count` prompts for one input."""
        choose = partial(draw, top_k=top_k, rng=rng)
        return self.rollout([self.context(text)] * count, choose)._replace(input=text)

    def repeat(self, text: str, actions: Tensor) -> Rollout:
        """The rollout in which `sample` took these `actions`."""
        columns = iter(actions.to(device()).T)
        rollout = self.rollout([self.context(text)] * len(actions), lambda _: next(columns))
        return rollout._replace(input=text)

    def sample_each(
        self, inputs: list[str], top_k: int | None, rng: np.random.Generator
    ) -> list[str]:
        """One sampled prompt for each input."""
        return self.write(list(map(self.context, inputs)), partial(draw, top_k=top_k, rng=rng))

    def greedy(self, inputs: list[str]) -> list[str]:
        """The most likely token at each position, for each input."""
        contexts = list(map(self.context, inputs))
        distinct = list(dict.fromkeys(contexts))
        best = dict(zip(distinct, self.write(distinct, lambda q: q.argmax(-1)), strict=True))
        return [best[context] for context in contexts]

    def write(self, contexts: list[Tokens], choose: Callable[[Tensor], Tensor]) -> list[str]:
        """A prompt for each context. Those of one length share a batch, and need no padding."""
        lengths = np.array(list(map(len, contexts)))
        prompts: dict[int, str] = {}
        for length in np.unique(lengths):
            rows = np.flatnonzero(lengths == length).tolist()
            written = self.rollout([contexts[i] for i in rows], choose).prompts
            prompts |= zip(rows, written, strict=True)
        return [prompts[i] for i in range(len(contexts))]

    def context(self, text: str) -> Tokens:
        """What the frozen model reads before the prompt."""
        if not self.conditioned:
            return (self.start,)
        room = self.backbone.config.get_text_config().max_position_embeddings - self.length
        return tuple(
            self.tokenizer(text, truncation=True, max_length=room).input_ids or [self.start]
        )

    @torch.no_grad()
    def rollout(self, contexts: list[Tokens], choose: Callable[[Tensor], Tensor]) -> Rollout:
        ids = torch.tensor(contexts, device=device())
        states: list[Tensor] = []
        actions: list[Tensor] = []
        cache = None
        for _ in range(self.length):
            output, cache = forward(self.backbone, cache, input_ids=ids)
            states.append(output.last_hidden_state[:, -1] / self.scale)
            q = self.q_values(states[-1])
            if actions and not self.repeats:
                q = q.scatter(1, torch.stack(actions, 1), -torch.inf)
            actions.append(choose(q))
            new = self.tokens[actions[-1], None]
            ids = torch.cat([ids, new], dim=1) if cache is None else new
        chosen = torch.stack(actions, 1)
        prompts = self.tokenizer.batch_decode(
            self.tokens[chosen].tolist(), clean_up_tokenization_spaces=False
        )
        return Rollout(prompts, torch.stack(states, 1), chosen)

    @torch.no_grad()
    def admit(self, states: Tensor, count: int) -> None:
        """Let in the `count` other `allowed` tokens with the highest mean Q-value in `states`.

        The head ties each token to its embedding, so these resemble the tokens that have paid.
        """
        outside = self.allowed[~torch.isin(self.allowed, self.tokens)]
        q = (self.head @ self.mlp(states).mean((0, 1)))[outside]
        best = outside[q.topk(min(count, len(q))).indices]
        self.tokens = torch.cat([self.tokens, best])

    def state(self) -> dict[str, Tensor]:
        return {**self.mlp.state_dict(), "tokens": self.tokens, "scale": self.scale}

    def checkpoint(self) -> dict[str, Tensor]:
        return {name: tensor.to("cpu", copy=True) for name, tensor in self.state().items()}

    def restore(self, checkpoint: Mapping[str, Tensor]) -> None:
        self.mlp.load_state_dict({name: checkpoint[name] for name in self.mlp.state_dict()})
        self.tokens = checkpoint["tokens"].to(device())
        self.scale = checkpoint["scale"].to(device())


def draw(q: Tensor, top_k: int | None, rng: np.random.Generator) -> Tensor:
    """A position in each row of `q`, from the softmax of the row or of its `top_k` largest."""
    if not top_k:
        return (q + torch.from_numpy(rng.gumbel(size=q.shape)).to(q)).argmax(-1)
    best, positions = q.topk(min(top_k, q.shape[-1]))
    return positions.gather(-1, draw(best, None, rng)[:, None])[:, 0]
