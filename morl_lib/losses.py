"""The on-policy soft Q-learning loss (Guo et al. 2022), and the reward that enters it."""

import torch
from torch import Tensor


def shape_reward(reward: Tensor, scale: float = 100, shift: float = -20) -> Tensor:
    """r = scale * z + shift, with z standardised over the prompts (dimension 0) of one input."""
    z = (reward - reward.mean(0)) / (reward.std(0, correction=0) + 1e-6)
    return scale * z + shift


def soft_q_loss(q: Tensor, target_q: Tensor, actions: Tensor, reward: Tensor) -> Tensor:
    """The mean of the single-step and multi-step losses, summed over tokens.

    `q` and `target_q` are `[prompts, tokens, vocabulary]`, `actions` is `[prompts, tokens]` and
    `reward` is `[prompts]`. The gradient flows through `q` alone.
    """
    reward = reward.to(q)[:, None]
    advantage = q.gather(-1, actions[..., None])[..., 0] - q.logsumexp(-1)  # A_t = Q_t(z_t) - V_t
    value = target_q.detach().logsumexp(-1)
    next_value = torch.cat([value[:, 1:], reward], dim=1)
    advantage_to_go = advantage.flip(1).cumsum(1).flip(1)

    single_step = (advantage - (next_value - value)) ** 2
    multi_step = (advantage_to_go - (reward - value)) ** 2
    return ((single_step + multi_step) / 2).sum(1).mean()
