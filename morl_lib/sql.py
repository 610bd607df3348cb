"""The paper's learner: soft Q-learning of a prompt policy (Algorithms 1 and 2)."""

import copy
import warnings
from collections import deque
from collections.abc import Callable
from pathlib import Path
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np
import pandas as pd
import torch
from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt, model_validator
from torch import Tensor
from torch.nn.utils import clip_grad_norm_, parameters_to_vector

from morl_lib.engine.pretrained import whole_words
from morl_lib.losses import shape_reward, soft_q_loss
from morl_lib.methods import inner_products, min_norm_gradient
from morl_lib.policy import Policy, Rollout
from morl_lib.runs import limits
from morl_lib.runs.goal import Goal
from morl_lib.runs.hf import HFModel
from morl_lib.runs.job import MOST_VALIDATION, Batch, InputOrder, Job, Learner, Log, State
from morl_lib.runs.rows import cross, with_prompts
from morl_lib.runs.shortlist import Shortlist
from morl_lib.runs.task import CHUNK, Task

VALIDATION_SAMPLES = 4  # for each input, unless `validation_samples` is given
VALIDATION_OUTPUTS = 128  # with few inputs, each gets more samples, up to this many in all
MULTIPLIER_RATE = 0.3  # a multiplier's change in one step, for each unit of distance from its floor
SAME_REWARD = 1e-6  # prompts that differ by less are alike on that objective


class Plan(NamedTuple):
    steps: int
    checks: set[int]
    """The steps after which the greedy prompt is validated."""
    validation_rows: int
    validation_samples: int


class SQL(Learner):
    """The learner's options, set for a laptop. `docs/parameters.md` explains each."""

    name: ClassVar[str] = "sql"

    policy: str = "distilbert/distilgpt2"
    policy_revision: str | None = None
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

    def learn(self, job: Job, log: Log) -> None:
        plan = self.plan(job, log)
        agent = Agent(self, job, log.state)
        policy = agent.policy
        rng = agent.order.rng
        validation = job.validation[: plan.validation_rows]

        def validate_starting_prompts() -> None:
            for prompt in job.starting_prompts[log.steps("validation").count(0) :]:
                scored = job.validate(cross([prompt], validation), plan.validation_samples)
                log.add(Batch("validation", 0, scored, prompt), state=agent.state)

        def validate(step: int) -> None:
            """The greedy prompts, if that is due at this step and was not done before a stop."""
            if step not in plan.checks or step in log.steps("validation"):
                return
            validate_starting_prompts()
            if len(validation) * plan.validation_samples > CHUNK:
                log.save()
            pairs = with_prompts(validation, policy.greedy(validation["input"].tolist()))
            scored = job.validate(pairs, plan.validation_samples)
            agent.multipliers.aim(job.task.tensor(scored, plan.validation_samples))
            batch = Batch("validation", step, scored, checkpoint=policy.checkpoint())
            log.add(batch, state=agent.state)

        if job.max_cost is None:  # or they might take all the money before the first step
            validate_starting_prompts()

        done = max(log.steps("train"), default=log.first_step)
        validate(done)
        for step in range(done + 1, log.first_step + plan.steps + 1):
            # Line 2: sample prompts for the next input.
            position = agent.order.next()
            example = job.train.iloc[[position]]
            rollout = policy.sample(example["input"].item(), self.prompts, self.top_k, rng)

            # Lines 3-8: sample outputs for each prompt, and score them.
            pairs = cross(rollout.prompts, example)
            noise = int(rng.integers(2**62))
            scored = job.task.sample(pairs, self.samples, noise, self.shared_noise)
            rewards = job.task.tensor(scored, self.samples).contiguous()  # as if it were restored

            # From line 9: combine the rewards by the method, and descend.
            agent.multipliers.adjust(rewards)
            loss = agent.update(rollout, rewards)

            # Not in the paper: replay stored batches, and let the shortlist grow.
            if self.replay:
                agent.memory.append((position, rollout, rewards))
                for past in rng.integers(len(agent.memory), size=self.replay):
                    agent.update(*agent.memory[past][1:])
            if self.shortlist:
                policy.admit(rollout.states, self.shortlist.growth)

            batch = Batch("train", step, scored, loss=loss)
            if not log.choice.candidates:  # so the greedy prompt is the result, if the run stops
                [leader] = policy.greedy(example["input"].tolist())
                batch = batch._replace(leader=leader, checkpoint=policy.checkpoint())
            log.add(batch, state=agent.state)
            validate(step)

    def check_budget(self, max_samples: int, starting_prompts: int) -> None:
        # The least validation is of one input, for each starting prompt and one checkpoint.
        validation = (1 + starting_prompts) * (self.validation_samples or VALIDATION_SAMPLES)
        least = max(self.prompts * self.samples + validation, int(validation / MOST_VALIDATION))
        if max_samples < least:
            raise ValueError(
                f"max_samples={max_samples} is too small for one step of {self.prompts} prompts × "
                f"{self.samples} samples and its validation. Give at least {least}."
            )

    def plan(self, job: Job, log: Log) -> Plan:
        """Give validation at most a quarter of each budget, and training the rest."""
        budget, *raised = log.budgets
        starts = len(job.starting_prompts)
        step_outputs = self.prompts * self.samples
        samples = self.validation_samples or VALIDATION_SAMPLES
        share = min(int(MOST_VALIDATION * budget), budget - step_outputs)
        checks = min(self.validations, share // samples - starts, (budget - share) // step_outputs)
        each = share // (checks + starts)
        rows = min(len(job.validation), self.validation_inputs, each // samples)
        if self.validation_samples is None:
            samples = max(samples, min(VALIDATION_OUTPUTS, each) // rows)

        check_outputs = rows * samples
        spent = starts * check_outputs
        last = log.first_step
        due: set[int] = set()
        for total in [budget, *raised]:
            if total != budget:  # its validations keep their size, so that their scores compare
                affordable = int(MOST_VALIDATION * (total - spent)) // check_outputs
                checks = min(self.validations, max(affordable, 1))
            steps = max(total - spent - checks * check_outputs, 0) // step_outputs
            if not steps and total == log.budgets[-1]:
                warnings.warn("The raised max_samples adds too few for another step.", stacklevel=1)
            checks = min(checks, steps)
            due |= {last + steps * (number + 1) // checks for number in range(checks)}
            last += steps
            spent += steps * step_outputs + checks * check_outputs
        return Plan(last - log.first_step, due, rows, samples)

    def longest_prompt(self) -> str:
        return " a" * 2 * self.prompt_length  # a policy's token may be several of the model's

    def backbone(self) -> HFModel:
        return HFModel(self.policy, revision=self.policy_revision, precision="float32")

    def models(self) -> dict[str, Any]:
        return {"policy": self.backbone()}

    def new_policy(self, seed: int) -> Policy:
        name = self.backbone().pinned()
        policy = Policy(
            name, self.prompt_length, self.hidden_size, self.conditioned, self.repeats, seed
        )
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


class Agent:
    """All that training changes: the policy, its optimiser, the multipliers and the memory."""

    def __init__(self, options: SQL, job: Job, state: State | None) -> None:
        if state:
            self.policy = options.new_policy(job.seed)
        else:
            self.policy = options.untrained_policy(
                job.task, job.train, job.seed, job.max_samples, job.folder
            )
        self.updater = Updater(self.policy, options, job.goal.combiner)
        self.multipliers = LagrangeMultipliers(job.goal, options.best_of)
        self.order = InputOrder(len(job.train), job.seed)
        self.memory: deque[tuple[int, Rollout, Tensor]] = deque(maxlen=options.replay_capacity)
        if state:
            self.restore(state, job.train)

    def update(self, rollout: Rollout, rewards: Tensor) -> float:
        return self.updater.update(rollout, self.multipliers.reward(rewards))

    def state(self) -> State:
        """The memory leaves out the frozen model's states: they are large, and can be redone."""
        return self.updater.state() | {
            "order": self.order.state(),
            "multipliers": [self.multipliers.values.tolist(), self.multipliers.margins.tolist()],
            "memory": [(row, rollout.actions, rewards) for row, rollout, rewards in self.memory],
        }

    def restore(self, state: State, train: pd.DataFrame) -> None:
        self.updater.restore(state)
        self.order.restore(state["order"])
        self.multipliers.values, self.multipliers.margins = np.array(state["multipliers"])
        for row, actions, rewards in state["memory"]:
            rollout = self.policy.repeat(train["input"].iloc[row], actions)
            self.memory.append((row, rollout, rewards))


class LagrangeMultipliers:
    """A multiplier for each floor. It rises while the mean is below it, and falls above.

    Rewards are `[prompts, samples, objectives]`. Without floors every multiplier stays at 0.
    """

    def __init__(self, goal: Goal, best_of: int) -> None:
        self.goal = goal
        self.best_of = best_of
        self.values = np.zeros(len(goal.names))
        self.margins = np.zeros(len(goal.names))

    def adjust(self, rewards: Tensor) -> None:
        step = MULTIPLIER_RATE * (self.gaps(rewards) + self.margins)
        self.values = (self.values + step).clip(min=0)

    def aim(self, greedy_rewards: Tensor) -> None:
        """The greedy prompt may miss a floor that the policy meets. If so, aim that much higher."""
        self.margins = (self.margins + self.gaps(greedy_rewards)).clip(min=0)

    def gaps(self, rewards: Tensor) -> np.ndarray:
        return self.goal.gaps(rewards.mean((0, 1)).numpy())

    def reward(self, rewards: Tensor) -> Tensor:
        """The method's reward, or each of MGDA's, plus the rewards times their multipliers."""
        bonus = rewards.mean(1) @ torch.from_numpy(self.values)
        reward = self.goal.reward(rewards, self.best_of)
        return reward + (bonus if reward.ndim == 1 else bonus[:, None])


class Updater:
    """Adam on the policy's MLP, and the target MLP that trails it."""

    def __init__(
        self, policy: Policy, options: SQL, combiner: Callable[[Tensor], Tensor] | None = None
    ) -> None:
        self.policy = policy
        self.options = options
        self.combiner = combiner or min_norm_gradient
        self.weights = list(policy.mlp.parameters())
        self.target = copy.deepcopy(policy.mlp).requires_grad_(False)
        self.adam = torch.optim.Adam(self.weights, lr=options.learning_rate, fused=True)
        self.updates = 0

    def losses(self, rollout: Rollout, reward: Tensor) -> list[Tensor]:
        """One loss for a reward `[prompts]`, or one for each column of `[prompts, objectives]`.

        An objective that is the same for all prompts is left out. Its gradient is small but
        not zero, so it would take all of MGDA's weight.
        """
        q = self.policy.q_along(rollout)
        target_q = self.policy.q_along(rollout, self.target)
        columns = [reward]
        if reward.ndim == 2:
            columns = [column for column in reward.T if column.max() - column.min() > SAME_REWARD]
        options = self.options
        shaped = [shape_reward(r, options.reward_scale, options.reward_shift) for r in columns]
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
        losses = self.losses(rollout, reward)
        if not losses:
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
        """A copy of the weights and of Adam's moments, which an interrupted update cannot spoil."""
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
