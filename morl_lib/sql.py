"""The paper's learner: soft Q-learning of a prompt policy (Algorithms 1 and 2)."""

import copy
from collections import deque
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any, ClassVar, Self

import numpy as np
import pandas as pd
import torch
from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt, model_validator
from torch import Tensor
from torch.nn.utils import clip_grad_norm_, parameters_to_vector

from morl_lib.base import limits
from morl_lib.base.settings import if_given
from morl_lib.data import cross
from morl_lib.learners.floors import LagrangeMultipliers
from morl_lib.learners.job import Batch, Job, Make, Move, Plan, Record, State
from morl_lib.learners.order import InputOrder
from morl_lib.learners.protocol import Learner
from morl_lib.learners.shortlist import Shortlist
from morl_lib.learners.words import whole_words
from morl_lib.losses import shape_reward, soft_q_loss
from morl_lib.methods import inner_products, min_norm_gradient
from morl_lib.models.hf import HFModel
from morl_lib.models.source import Pretrained
from morl_lib.policy import Policy, Rollout
from morl_lib.task import CHUNK, Task


class SQL(Learner):
    """The learner's options, set for a laptop. `docs/parameters.md` explains each."""

    name: ClassVar[str] = "sql"
    has_policy: ClassVar[bool] = True

    policy: str = "distilbert/distilgpt2"
    policy_revision: str | None = if_given()
    conditioned: bool = False
    prompt_length: int = Field(5, ge=1, le=limits.PROMPT_TOKENS)
    whole_words: bool = False
    repeats: bool = True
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
        step, samples = self.prompts * self.samples, self.validation_samples or 4
        fewest = (1 + starting_prompts) * samples  # one input, for each of those and one checkpoint
        if max_samples < (least := max(step + fewest, 4 * fewest)):
            raise ValueError(
                f"max_samples={max_samples} is too small for one step of {self.prompts} prompts × "
                f"{self.samples} samples and its validation. Give at least {least}."
            )
        share = min(max_samples // 4, max_samples - step)
        affordable, steps = share // samples - starting_prompts, (max_samples - share) // step
        checkpoints = min(self.validations, affordable, steps)
        checks = checkpoints + starting_prompts
        rows = min(validation_rows, self.validation_inputs, share // (checks * samples))
        if self.validation_samples is None:  # make up for few rows, or luck picks the checkpoint
            samples = max(samples, min(128, share // checks) // rows)
        training = max_samples - checks * rows * samples
        return Plan(training // step, step, checkpoints, rows, samples)

    def extend(self, plan: Plan, outputs: int) -> Plan:
        checks = min(self.validations, plan.validations_within(outputs // 4))
        steps = max(outputs - checks * plan.validation_outputs, 0) // plan.step_outputs
        return plan._replace(steps=steps, validations=min(checks, steps), after=plan.last)

    def room(self) -> str:
        return " a" * 2 * self.prompt_length  # a policy's token may be several of the model's

    def backbone(self) -> HFModel:
        return HFModel(self.policy, revision=self.policy_revision, precision="float32")

    def pretrained(self) -> dict[str, Pretrained]:
        return {"policy": self.backbone()}

    def leaders(self, history: pd.DataFrame) -> pd.DataFrame:
        return history.query("split == 'validation' and step > 0")

    def is_conditioned(self) -> bool:
        return self.conditioned

    def new_policy(self, seed: int) -> Policy:
        shape = self.prompt_length, self.hidden_size, self.conditioned, self.repeats
        policy = Policy(self.backbone().pinned(), *shape, seed)
        policy.top_k = self.top_k
        if self.whole_words:
            policy.allowed = policy.tokens = policy.tokens.new_tensor(whole_words(policy.tokenizer))
        return policy

    def untrained_policy(
        self,
        task: Task,
        train: pd.DataFrame,
        seed: int,
        budget: int | None = None,
        folder: Path | None = None,
    ) -> Policy:
        """Where training starts: near uniform over the shortlist, if there is one."""
        policy = self.new_policy(seed)
        if self.rescale_states:
            policy.rescale_states()
        if self.shortlist:
            chosen = self.shortlist.build(task, train, policy.tokenizer, budget, folder)
            policy.tokens = policy.tokens.new_tensor(chosen) if chosen else policy.tokens
        if not self.repeats and len(policy.tokens) < self.prompt_length:
            raise ValueError(
                f"A shortlist of {len(policy.tokens)} cannot fill {self.prompt_length} tokens "
                "without repeats. Raise its `per_reward` or `common`, or set `repeats=True`."
            )
        return policy

    def learn(self, job: Job, state: State | None, entries: Sequence[Record]) -> "Trainer":
        if state is None:
            policy = self.untrained_policy(
                job.task, job.train, job.seed, job.max_samples, job.folder
            )
            return Trainer(self, job, policy)
        return Trainer(self, job, self.new_policy(job.seed)).restore(state)


class Trainer:
    def __init__(self, options: SQL, job: Job, policy: Policy) -> None:
        self.options, self.job, self.policy = options, job, policy
        self.updater = Updater(policy, options, job.goal.combiner)
        self.multipliers = LagrangeMultipliers(job.goal, options.best_of)
        self.memory: deque[tuple[int, Rollout, Tensor]] = deque(maxlen=options.replay_capacity)
        self.order = InputOrder(job.train, job.seed)

    def spend(self, plan: Plan, make: Make) -> None:
        """Train the policy, and validate its greedy prompts at even intervals."""
        self.job.validate_starts(plan, make)
        count = plan.validations
        checks = {plan.after + plan.steps * (i + 1) // count for i in range(count)}
        for step in range(plan.after + 1, plan.last + 1):
            validated = step > min(checks) or plan.after > 0 or bool(self.job.starting_prompts)
            make(Move(partial(self.train, step, validated)))
            if step in checks:
                make(Move(partial(self.validate, step, plan), plan.validation_outputs > CHUNK))

    def train(self, step: int, validated: bool) -> Batch:
        """One step of Algorithms 1 and 2."""
        options, task, policy, rng = self.options, self.job.task, self.policy, self.order.rng
        # Line 2: sample prompts for the next input.
        example = self.job.train.iloc[[row := self.order.next()]]
        rollout = policy.sample(example["input"].item(), options.prompts, options.top_k, rng)

        # Lines 3-8: sample outputs for each prompt, and score them.
        pairs, noise = cross(rollout.prompts, example), int(rng.integers(2**62))
        scored = task.sample(pairs, options.samples, noise, options.shared_noise)
        rewards = task.tensor(scored, options.samples).contiguous()  # as it will be if restored

        # From line 9: combine the rewards by the method, and descend.
        self.multipliers.adjust(rewards)
        loss = self.updater.update(rollout, self.multipliers.reward(rewards))

        # Not in the paper: replay stored batches, and let the shortlist grow.
        if options.replay:
            self.memory.append((row, rollout, rewards))
            for past in rng.integers(len(self.memory), size=options.replay):
                _, old_rollout, old_rewards = self.memory[past]
                self.updater.update(old_rollout, self.multipliers.reward(old_rewards))
        if options.shortlist:
            policy.admit(rollout.states, options.shortlist.growth)
        if validated:
            return Batch("train", step, scored, loss)
        [leader] = policy.greedy(example["input"].tolist())
        return Batch("train", step, scored, loss, policy.checkpoint(), leader)

    def validate(self, step: int, plan: Plan) -> Batch:
        greedy = self.policy.greedy(self.job.validation["input"].tolist()[: plan.validation_rows])
        scored = self.job.validate(greedy, plan)
        self.multipliers.aim(self.job.task.tensor(scored, plan.validation_samples))
        return Batch("validation", step, scored, checkpoint=self.policy.checkpoint())

    def state(self) -> State:
        """The memory leaves out the frozen model's states: they are large, and can be redone."""
        return self.updater.state() | {
            "turns": self.order.state(),
            "prices": [self.multipliers.values.tolist(), self.multipliers.margins.tolist()],
            "memory": [(row, rollout.actions, rewards) for row, rollout, rewards in self.memory],
        }

    def restore(self, state: State) -> Self:
        self.updater.restore(state)
        self.order.restore(state["turns"])
        self.multipliers.values, self.multipliers.margins = np.array(state["prices"])
        for row, actions, rewards in state["memory"]:
            rollout = self.policy.repeat(self.job.train["input"].iloc[row], actions)
            self.memory.append((row, rollout, rewards))
        return self


class Updater:
    """Adam on the policy's MLP, and the target MLP that trails it."""

    def __init__(
        self, policy: Policy, options: SQL, combiner: Callable[[Tensor], Tensor] | None = None
    ) -> None:
        self.policy, self.options, self.combiner = policy, options, combiner or min_norm_gradient
        self.weights = list(policy.mlp.parameters())
        self.target = copy.deepcopy(policy.mlp).requires_grad_(False)
        self.adam = torch.optim.Adam(self.weights, lr=options.learning_rate, fused=True)
        self.updates = 0

    def losses(self, rollout: Rollout, reward: Tensor) -> list[Tensor]:
        """One loss for a reward `[prompts]`, or one for each column of `[prompts, objectives]`.

        An objective that is the same for all prompts is left out. Its gradient is small but
        not zero, so it would take all of MGDA's weight.
        """
        q, target_q = self.policy.q_along(rollout), self.policy.q_along(rollout, self.target)
        columns = (
            [reward] if reward.ndim == 1 else [r for r in reward.T if r.max() - r.min() > 1e-6]
        )
        scale, shift = self.options.reward_scale, self.options.reward_shift
        shaped = [shape_reward(column, scale, shift) for column in columns]
        return [soft_q_loss(q, target_q, rollout.actions, r) for r in shaped]

    def combine(self, losses: list[Tensor]) -> float:
        """Algorithm 2, line 12: set the gradient to the combination of those of `losses`.

        Returns Σ λ_i L_i, for the λ whose Σ λ_i ∇L_i is nearest to that.
        """
        parts = (torch.autograd.grad(loss, self.weights, retain_graph=True) for loss in losses)
        gradients = torch.stack(list(map(parameters_to_vector, parts)))
        combined = self.combiner(gradients)
        pieces = combined.split([weight.numel() for weight in self.weights])
        for weight, piece in zip(self.weights, pieces, strict=True):
            weight.grad = piece.reshape(weight.shape).clone()
        gram = inner_products(torch.cat([gradients, combined[None]]))
        lambdas, *_ = np.linalg.lstsq(gram[:-1, :-1], gram[:-1, -1])
        return float(lambdas @ torch.stack(losses).tolist())

    @torch.enable_grad()
    def update(self, rollout: Rollout, reward: Tensor) -> float:
        """Take one gradient step and return its loss, or NaN if there was nothing to learn."""
        if not (losses := self.losses(rollout, reward)):
            return float("nan")
        self.adam.zero_grad()
        if reward.ndim == 1:
            losses[0].backward()
            loss = losses[0].item()
        else:
            loss = self.combine(losses)
        clip_grad_norm_(self.weights, self.options.max_grad_norm, error_if_nonfinite=True)
        self.updates += 1
        self.adam.step()
        for follower, weight in zip(self.target.parameters(), self.weights, strict=True):
            follower.lerp_(weight.detach(), self.options.polyak)
        return loss

    def state(self) -> State:
        """A copy, so that an update which is cut short spoils nothing."""
        return {
            "updates": self.updates,
            "policy": copied(self.policy.state()),
            "target": copied(self.target.state_dict()),
            "adam": [copied(moments) for moments in self.adam.state.values()],
        }

    def restore(self, state: State) -> None:
        self.updates = state["updates"]
        self.policy.restore(state["policy"])
        self.target.load_state_dict(state["target"])
        moments = {"state": dict(enumerate(state["adam"]))}
        self.adam.load_state_dict(self.adam.state_dict() | moments)


def copied(tensors: dict[str, Any]) -> dict[str, Tensor]:
    return {name: tensor.clone() for name, tensor in tensors.items()}
