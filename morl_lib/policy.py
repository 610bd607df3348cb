"""The policy π_θ (Figure 2, Section 2.1): a frozen backbone, a trained MLP, a frozen LM head."""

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

LOGIT_BIAS = -10  # added to every logit, as in RLPrompt
INITIAL_SCALE = 1e-4  # of the MLP's weights, as in RLPrompt: the policy starts nearly uniform
PROMPTS_FOR_SCALE = 64  # random prompts that `rescale_states` measures the hidden states on


class Rollout(NamedTuple):
    """The prompts z that the policy wrote, with the states and actions that the loss needs."""

    prompts: list[str]
    states: Tensor  # [prompts, tokens, width]: the backbone's hidden state before each token
    actions: Tensor  # [prompts, tokens]: each token, as an index into `Policy.tokens`
    input: str = ""  # the input x that the prompts were written for


class Policy:
    """Writes a prompt token by token. Its logits are the Q-values, and only its MLP is trained.

    name: the hub name or folder of the causal model that supplies the backbone and the LM head.
    length: the number of tokens in a prompt.
    hidden: the width of the MLP's hidden layer.
    conditioned: whether it reads the input x, as in Algorithm 1, or ignores x, as in RLPrompt.
    repeats: whether a token may appear more than once in a prompt.
    seed: the seed of the MLP's initial weights.

    It chooses among `tokens`: the vocabulary without its special tokens, or a shortlist of those.
    It stays in float32, because at the start the logits differ by less than bfloat16 can show.
    """

    top_k: int | None = None  # the `top_k` used in training, kept so that evaluation can match it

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
        # Prefer tied embeddings: the head's weights may be packed, and unpacking copies them.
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
        linear = partial(nn.utils.skip_init, nn.Linear, dtype=torch.float32)  # uses no global RNG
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
        self.head_rows = self.head[tokens]  # selected once: too large to copy on every call

    def rescale_states(self) -> None:
        """Not in the paper: divide each hidden feature by its RMS over random prompts.

        A few of GPT-2's features are huge and nearly constant. Unscaled, they make all states look
        alike to the MLP, and a short run learns to repeat one token.
        """
        shape = (PROMPTS_FOR_SCALE, self.length - 1)
        prompts = np.random.default_rng(0).integers(len(self.tokenizer), size=shape)
        ids = torch.tensor([[*self.context("a"), *row] for row in prompts], device=device())
        states = self.backbone(ids, attention_mask=torch.ones_like(ids)).last_hidden_state
        self.scale = states[:, -self.length :].square().mean((0, 1)).sqrt()

    def q_values(self, states: Tensor, mlp: nn.Module | None = None) -> Tensor:
        """The Q-values `[..., len(self.tokens)]`. For target Q-values, pass the target MLP."""
        return (mlp or self.mlp)(states) @ self.head_rows.T + LOGIT_BIAS

    def q_along(self, rollout: Rollout, mlp: nn.Module | None = None) -> Tensor:
        """The Q-values at each position of each prompt, `[prompts, tokens, len(self.tokens)]`."""
        q = self.q_values(rollout.states, mlp)
        if self.repeats:
            return q
        taken = nn.functional.one_hot(rollout.actions, q.shape[-1])
        return q.masked_fill(taken.cumsum(1) > taken, -torch.inf)

    def sample(self, text: str, count: int, top_k: int | None, rng: np.random.Generator) -> Rollout:
        """Line 2 of Algorithms 1 and 2: sample k = `count` prompts for the input x = `text`."""
        choose = partial(draw, top_k=top_k, rng=rng)
        return self.rollout([self.context(text)] * count, choose)._replace(input=text)

    def repeat(self, text: str, actions: Tensor) -> Rollout:
        """Rebuild the rollout in which `sample` took these `actions` for the input `text`."""
        columns = iter(actions.to(device()).T)
        rollout = self.rollout([self.context(text)] * len(actions), lambda _: next(columns))
        return rollout._replace(input=text)

    def sample_each(
        self, inputs: list[str], top_k: int | None, rng: np.random.Generator
    ) -> list[str]:
        """One sampled prompt for each input."""
        return self.write(list(map(self.context, inputs)), partial(draw, top_k=top_k, rng=rng))

    def greedy(self, inputs: list[str]) -> list[str]:
        """Each input's greedy prompt, which has the most likely token at each position."""
        contexts = list(map(self.context, inputs))
        distinct = list(dict.fromkeys(contexts))
        best = dict(zip(distinct, self.write(distinct, lambda q: q.argmax(-1)), strict=True))
        return [best[context] for context in contexts]

    def write(self, contexts: list[Tokens], choose: Callable[[Tensor], Tensor]) -> list[str]:
        """Write a prompt for each context. Contexts are batched by length, to avoid padding."""
        lengths = np.array(list(map(len, contexts)))
        prompts: dict[int, str] = {}
        for length in np.unique(lengths):
            rows = np.flatnonzero(lengths == length).tolist()
            written = self.rollout([contexts[i] for i in rows], choose).prompts
            prompts |= zip(rows, written, strict=True)
        return [prompts[i] for i in range(len(contexts))]

    def context(self, text: str) -> Tokens:
        """The tokens that the backbone reads before the prompt: the input's, or a start token."""
        if not self.conditioned:
            return (self.start,)
        room = self.backbone.config.get_text_config().max_position_embeddings - self.length
        return tuple(
            self.tokenizer(text, truncation=True, max_length=room).input_ids or [self.start]
        )

    @torch.no_grad()
    def rollout(self, contexts: list[Tokens], choose: Callable[[Tensor], Tensor]) -> Rollout:
        """Write a prompt after each equally long context. `choose` maps Q-values to actions."""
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
        """Extend the shortlist with the `count` unlisted tokens of the highest mean Q-value.

        A token's Q-value depends on its embedding, so these resemble the tokens that scored well.
        This is not in the paper.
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
    """Sample an index from the softmax of each row of `q`, or of its `top_k` largest values."""
    if not top_k:
        return (q + torch.from_numpy(rng.gumbel(size=q.shape)).to(q)).argmax(-1)
    best, positions = q.topk(min(top_k, q.shape[-1]))
    return positions.gather(-1, draw(best, None, rng)[:, None])[:, 0]
