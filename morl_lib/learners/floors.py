"""Floors for a policy, as Lagrange multipliers."""

import numpy as np
import torch
from torch import Tensor

from morl_lib.goal import Goal

RATE = 0.3


class LagrangeMultipliers:
    """A multiplier rises while the policy's mean is below its floor, and falls while above.

    Rewards are `[prompts, samples, objectives]`. Without floors every multiplier stays at 0.
    """

    def __init__(self, goal: Goal, best_of: int) -> None:
        self.goal, self.best_of = goal, best_of
        self.values, self.margins = np.zeros((2, len(goal.names)))

    def adjust(self, rewards: Tensor) -> None:
        self.values = (self.values + RATE * (self.gaps(rewards) + self.margins)).clip(min=0)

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
