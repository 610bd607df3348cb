"""The paper's learner: soft Q-learning of a prompt policy (Algorithms 1 and 2)."""

import copy
from collections import deque
from collections.abc import Iterator
from typing import ClassVar, Self

import numpy as np
import pandas as pd
import torch
from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt, model_validator
from torch import Tensor
from torch.nn.utils import clip_grad_norm_, parameters_to_vector

from morl_lib import limits
from morl_lib.data import cross, in_turn
from morl_lib.job import Batch, Job, Plan
from morl_lib.losses import shape_reward, soft_q_loss
from morl_lib.methods import min_norm_weights
from morl_lib.policy import Policy, Rollout
from morl_lib.prices import Prices
from morl_lib.settings import Settings
from morl_lib.shortlist import Shortlist
from morl_lib.task import Task
from morl_lib.words import whole_words


class SQL(Settings):
    """The learner's options, set for a laptop. `docs/parameters.md` explains each."""

    name: ClassVar[str] = "sql"

    policy: str = "distilbert/distilgpt2"
    conditioned: bool = False
    prompt_length: int = Field(5, ge=1, le=limits.PROMPT_TOKENS)
    whole_words: bool = False
    hidden_size: PositiveInt = 2048
    rescale_states: bool = True
    top_k: PositiveInt | None = None

    prompts: int = Field(32, ge=2)
    samples: PositiveInt = 4
    shared_noise: bool = True
    best_of: PositiveInt = 1

    reward_scale: PositiveFloat = 100
    reward_shift: float = -20
    learning_rate: PositiveFloat = 1e-4
    max_grad_norm: PositiveFloat = 5
    polyak: float = Field(0.001, ge=0, le=1)

    shortlist: Shortlist | None = Shortlist()
    replay: NonNegativeInt = 3
    replay_capacity: PositiveInt = 256

    validations: PositiveInt = 5
    validation_inputs: PositiveInt = 100
    validation_samples: PositiveInt | None = None

    @model_validator(mode="after")
    def _check_groups(self) -> Self:
        if self.samples % self.best_of:
            raise ValueError(f"best_of ({self.best_of}) must divide samples ({self.samples}).")
        return self

    def plan(self, max_samples: int, validation_rows: int, starting_prompts: int = 0) -> Plan:
        """Give validation at most a quarter of the outputs, and training the rest."""
        step, row = self.prompts * self.samples, self.validation_samples or 4
        fewest = (1 + starting_prompts) * row
        if max_samples < (least := max(step + fewest, 4 * fewest)):
            raise ValueError(
                f"max_samples={max_samples} is too small for one step of {self.prompts} prompts × "
                f"{self.samples} samples and its validation. Give at least {least}."
            )
        share = min(max_samples // 4, max_samples - step)
        own = min(self.validations, share // row - starting_prompts, (max_samples - share) // step)
        count = own + starting_prompts
        rows = min(validation_rows, self.validation_inputs, share // (count * row))
        if self.validation_samples is None:  # make up for few rows, or luck picks the checkpoint
            row = max(row, min(128, share // count) // rows)
        return Plan((max_samples - count * rows * row) // step, step, own, rows, row)

    def new_policy(self, seed: int) -> Policy:
        return Policy(self.policy, self.prompt_length, self.hidden_size, self.conditioned, seed)

    def untrained_policy(self, task: Task, train: pd.DataFrame, seed: int) -> Policy:
        """Where training starts: near uniform over the shortlist, if there is one."""
        policy = self.new_policy(seed)
        if self.rescale_states:
            policy.rescale_states()
        if self.whole_words:
            policy.allowed = policy.tokens = policy.tokens[whole_words(policy.tokenizer)]
        if self.shortlist:
            chosen = self.shortlist.build(task, train, policy.tokenizer)
            policy.tokens = policy.tokens.new_tensor(chosen) if chosen else policy.tokens
        return policy

    def learn(self, job: Job, plan: Plan) -> Iterator[Batch]:
        return self.steps(self.untrained_policy(job.task, job.train, job.seed), job, plan)

    def steps(self, policy: Policy, job: Job, plan: Plan) -> Iterator[Batch]:
        """Train `policy`, and validate its greedy prompts at even intervals."""
        task, rng = job.task, np.random.default_rng(job.seed)
        updater, prices = Updater(policy, self), Prices(job.goal, self.best_of)
        memory: deque[tuple[Rollout, Tensor]] = deque(maxlen=self.replay_capacity)
        checks = {plan.steps * (i + 1) // plan.validations for i in range(plan.validations)}
        for step, row in zip(range(1, plan.steps + 1), in_turn(job.train, rng), strict=False):
            example = job.train.iloc[[row]]
            rollout = policy.sample(example["input"].item(), self.prompts, self.top_k, rng)
            pairs, noise = cross(rollout.prompts, example), int(rng.integers(2**62))
            scored = task.sample(pairs, self.samples, noise, self.shared_noise)
            rewards = task.tensor(scored, self.samples)
            prices.adjust(rewards)
            loss = updater.update(rollout, prices.reward(rewards))

            if self.replay:
                memory.append((rollout, rewards))
                for past in rng.integers(len(memory), size=self.replay):
                    updater.update(memory[past][0], prices.reward(memory[past][1]))
            if self.shortlist:
                policy.admit(rollout.states, self.shortlist.growth)
            if step > min(checks) or job.starting_prompts:
                yield Batch("train", step, scored, loss)
            else:  # nothing is validated yet
                [leader] = policy.greedy(example["input"].tolist())
                yield Batch("train", step, scored, loss, policy.checkpoint(), leader)

            if step in checks:
                greedy = policy.greedy(job.validation["input"].tolist()[: plan.validation_rows])
                scored = job.validate(greedy, plan)
                prices.aim(task.tensor(scored, plan.validation_samples))
                yield Batch("validation", step, scored, checkpoint=policy.checkpoint())


class Updater:
    """Adam on the policy's MLP, and the target MLP that trails it."""

    def __init__(self, policy: Policy, options: SQL) -> None:
        self.policy, self.options = policy, options
        self.weights = list(policy.mlp.parameters())
        self.target = copy.deepcopy(policy.mlp).requires_grad_(False)
        self.adam = torch.optim.Adam(self.weights, lr=options.learning_rate, fused=True)

    def losses(self, rollout: Rollout, reward: Tensor) -> list[Tensor]:
        """One loss for a reward `[prompts]`, or one for each column of `[prompts, objectives]`.

        An objective that is the same for all prompts is left out. Its gradient is small but
        not zero, so it would take all of MGDA's weight.
        """
        q = self.policy.q_values(rollout.states)
        target_q = self.policy.q_values(rollout.states, self.target)
        columns = (
            [reward] if reward.ndim == 1 else [r for r in reward.T if r.max() - r.min() > 1e-6]
        )
        scale, shift = self.options.reward_scale, self.options.reward_shift
        shaped = [shape_reward(column, scale, shift) for column in columns]
        return [soft_q_loss(q, target_q, rollout.actions, r) for r in shaped]

    def combine(self, losses: list[Tensor]) -> Tensor:
        """Algorithm 2, line 12: Σ λ_i L_i, with the λ that make its gradient shortest."""
        if len(losses) == 1:
            return losses[0]
        gradients = [torch.autograd.grad(loss, self.weights, retain_graph=True) for loss in losses]
        lambdas = min_norm_weights(torch.stack([parameters_to_vector(g) for g in gradients]))
        return lambdas @ torch.stack(losses)

    def update(self, rollout: Rollout, reward: Tensor) -> float:
        """Take one gradient step and return its loss, or NaN if there was nothing to learn."""
        if not (losses := self.losses(rollout, reward)):
            return float("nan")
        loss = self.combine(losses)
        self.adam.zero_grad()
        loss.backward()
        clip_grad_norm_(self.weights, self.options.max_grad_norm, error_if_nonfinite=True)
        self.adam.step()
        for follower, weight in zip(self.target.parameters(), self.weights, strict=True):
            follower.lerp_(weight.detach(), self.options.polyak)
        return loss.item()
