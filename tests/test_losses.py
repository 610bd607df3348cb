from math import log

import pytest
import torch

from morl_lib.losses import shape_reward, soft_q_loss


def test_loss_on_a_case_worked_by_hand():
    """Two tokens from a vocabulary of two, with reward 2.

    The policy gives the chosen tokens probability 3/4 and 1/2, so A = (ln 3/4, ln 1/2).
    The target's values are (ln 2, ln 8).
    """
    q = torch.tensor([[[1.0, 3.0], [2.0, 2.0]]]).log()
    target = torch.tensor([[[1.0, 1.0], [3.0, 5.0]]]).log()
    single_step = [log(3 / 4) - (log(8) - log(2)), log(1 / 2) - (2 - log(8))]
    multi_step = [log(3 / 8) - (2 - log(2)), log(1 / 2) - (2 - log(8))]
    by_hand = sum(error**2 for error in single_step + multi_step) / 2

    loss = soft_q_loss(q, target, torch.tensor([[1, 0]]), torch.tensor([2.0]))
    assert loss.item() == pytest.approx(by_hand) == pytest.approx(4.394, abs=1e-3)


def test_loss_is_a_mean_over_prompts_and_leaves_the_target_alone():
    torch.manual_seed(0)
    q, target = (torch.randn(3, 4, 6, requires_grad=True) for _ in range(2))
    parts = (q, target, torch.randint(6, (3, 4)), torch.randn(3))
    loss = soft_q_loss(*parts)
    alone = [soft_q_loss(*(part[[i]] for part in parts)).item() for i in range(3)]
    assert loss.item() == pytest.approx(sum(alone) / 3)
    loss.backward()
    assert q.grad.abs().sum() > 0
    assert target.grad is None


def test_reward_is_standardised_by_the_population_spread():
    assert shape_reward(torch.tensor([0.2, 0.6])).tolist() == pytest.approx([-120, 80], abs=1e-2)


def test_equal_rewards_give_the_shift():
    assert shape_reward(torch.full((4,), 0.25)).tolist() == [-20] * 4
