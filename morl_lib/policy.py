"""The policy of Figure 2: a frozen language model, a trained MLP, and the frozen LM head."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np
import torch
import transformers
from torch import Tensor, nn

from morl_lib.pretrained import device, forward, load_model, load_tokenizer

LOGIT_BIAS = -10


class Rollout(NamedTuple):
    prompts: list[str]
    states: Tensor  # [prompts, tokens, width]: the frozen model's state before each token
    actions: Tensor  # [prompts, tokens]: positions in `Policy.tokens`


class Policy:
    """Writes prompts from `tokens`: the whole vocabulary, unless a shortlist narrows it.

    It stays in float32, because at the start the logits differ by less than bfloat16 can show.
    """

    def __init__(self, name: str, length: int, hidden: int, conditioned: bool, seed: int) -> None:
        model = load_model(transformers.AutoModelForCausalLM, name, "float32")
        # The head's own weights may be packed, and unpacking copies them.
        tied = getattr(model.config, "tie_word_embeddings", False)
        head = model.get_input_embeddings() if tied else model.get_output_embeddings()
        self.backbone, self.head = model.base_model, head.weight.to_dense()
        self.tokenizer = load_tokenizer(name)
        self.length, self.conditioned = length, conditioned
        self.tokens = torch.arange(len(self.tokenizer), device=device())

        width, generator = self.head.shape[1], torch.Generator().manual_seed(seed)
        first, second = nn.Linear(width, hidden), nn.Linear(hidden, width)
        for layer in (first, second):
            nn.init.xavier_uniform_(layer.weight, gain=1e-4, generator=generator)
            nn.init.constant_(layer.bias, -1e-4)
        self.mlp = nn.Sequential(first, nn.ReLU(), second).to(device())
        self.scale = torch.ones(width, device=device())

    def rescale_states(self) -> None:
        """Divide each feature of the state by its root mean square over random prompts.

        A few of GPT-2's features are huge and nearly constant. Left so, they make all states look
        alike to the MLP, and a short run learns to repeat one token.
        """
        prompts = np.random.default_rng(0).integers(len(self.tokenizer), size=(64, self.length - 1))
        ids = torch.tensor([self.context("a") + row for row in prompts.tolist()], device=device())
        states = self.backbone(ids, attention_mask=torch.ones_like(ids)).last_hidden_state[
            :, -self.length :
        ]
        self.scale = states.square().mean((0, 1)).sqrt()

    def q_values(self, states: Tensor, mlp: nn.Module | None = None) -> Tensor:
        """The logits `[..., len(self.tokens)]`, under the policy's MLP or a target's."""
        return (mlp or self.mlp)(states) @ self.head[self.tokens].T + LOGIT_BIAS

    def sample(self, text: str, count: int, top_k: int | None, rng: np.random.Generator) -> Rollout:
        """Algorithm 1, line 2: draw `count` prompts for one input."""

        def choose(q: Tensor) -> Tensor:
            return (q + torch.from_numpy(rng.gumbel(size=q.shape)).to(q)).argmax(-1)

        def choose_among_top(q: Tensor) -> Tensor:
            best, positions = q.topk(min(top_k or 0, q.shape[-1]))
            return positions.gather(-1, choose(best)[:, None])[:, 0]

        return self.rollout(text, count, choose_among_top if top_k else choose)

    def sample_each(
        self, inputs: list[str], top_k: int | None, rng: np.random.Generator
    ) -> list[str]:
        """One sampled prompt for each input."""
        if not self.conditioned:
            return self.sample("", len(inputs), top_k, rng).prompts
        return [self.sample(text, 1, top_k, rng).prompts[0] for text in inputs]

    def greedy(self, inputs: list[str]) -> list[str]:
        """The most likely token at each position, for each input."""
        contexts = inputs if self.conditioned else [""] * len(inputs)
        best = {c: self.rollout(c, 1, lambda q: q.argmax(-1)).prompts[0] for c in set(contexts)}
        return [best[context] for context in contexts]

    def context(self, text: str) -> list[int]:
        """What the frozen model reads before the prompt."""
        if not self.conditioned:
            return [self.tokenizer.eos_token_id]
        room = self.backbone.config.max_position_embeddings - self.length
        return list(self.tokenizer(text, truncation=True, max_length=room).input_ids)

    @torch.no_grad()
    def rollout(self, text: str, count: int, choose: Callable[[Tensor], Tensor]) -> Rollout:
        ids = torch.tensor([self.context(text)] * count, device=device())
        states, actions, cache = [], [], None
        for _ in range(self.length):
            output, cache = forward(self.backbone, cache, input_ids=ids)
            states.append(output.last_hidden_state[:, -1] / self.scale)
            actions.append(choose(self.q_values(states[-1])))
            new = self.tokens[actions[-1], None]
            ids = torch.cat([ids, new], dim=1) if cache is None else new
        chosen = torch.stack(actions, 1)
        prompts = self.tokenizer.batch_decode(
            self.tokens[chosen].tolist(), clean_up_tokenization_spaces=False
        )
        return Rollout(prompts, torch.stack(states, 1), chosen)

    @torch.no_grad()
    def admit(self, states: Tensor, count: int) -> None:
        """Let in the `count` outside tokens with the highest mean Q-value in `states`.

        The head ties each token to its embedding, so these resemble the tokens that have paid.
        """
        q = self.head[: len(self.tokenizer)] @ self.mlp(states).mean((0, 1))
        q[self.tokens] = -torch.inf
        best = q.topk(min(count, len(q) - len(self.tokens))).indices
        self.tokens = torch.cat([self.tokens, best])

    def checkpoint(self) -> dict[str, Tensor]:
        state = {**self.mlp.state_dict(), "tokens": self.tokens, "scale": self.scale}
        return {name: tensor.to("cpu", copy=True) for name, tensor in state.items()}

    def restore(self, checkpoint: Mapping[str, Tensor]) -> None:
        self.mlp.load_state_dict({name: checkpoint[name] for name in self.mlp.state_dict()})
        self.tokens, self.scale = (checkpoint[name].to(device()) for name in ("tokens", "scale"))
