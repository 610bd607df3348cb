from itertools import combinations

import pytest
import torch

from morl_lib.methods import METHODS, average, hvi, mgda, min_norm_weights, product


def random(*shape, seed):
    return torch.rand(*shape, dtype=torch.float64, generator=torch.Generator().manual_seed(seed))


def test_known_values():
    rewards = torch.tensor([[[1.0, 0.2], [0.4, 0.8]]])
    assert average(rewards).item() == pytest.approx(0.6)
    assert product(rewards).item() == pytest.approx(0.26)  # the product of the means is 0.35
    assert hvi(rewards).item() == pytest.approx(0.2 + 0.32 - 0.08)
    assert mgda(rewards)[0].tolist() == pytest.approx([0.7, 0.5])


def test_best_of_keeps_the_best_of_each_group():
    rewards = torch.tensor([0.1, 0.5, 0.9, 0.2])[None, :, None]
    assert average(rewards, best_of=2).item() == pytest.approx(0.7)


@pytest.mark.parametrize("objectives", [1, 2, 3, 5])
def test_hypervolume_equals_inclusion_exclusion(objectives):
    rewards = random(4, 6, objectives, seed=objectives)
    rewards[0, :3, 0] = 0  # points on an axis enclose nothing
    expected = [
        sum(
            (-1) ** (size + 1) * torch.stack(boxes).amin(0).prod().item()
            for size in range(1, 7)
            for boxes in combinations(cloud, size)
        )
        for cloud in rewards
    ]
    assert hvi(rewards).tolist() == pytest.approx(expected)


@pytest.mark.parametrize("method", METHODS)
def test_zero_rewards_give_zero(method):
    assert not METHODS[method](torch.zeros(2, 3, 3), 1).any()


@pytest.mark.parametrize("seed", range(20))
def test_mgda_equals_the_closed_form_for_two_objectives(seed):
    first, second = gradients = random(2, 3, seed=seed) - 0.3
    weight = ((second - first) @ second / (first - second).square().sum()).clamp(0, 1).item()
    assert min_norm_weights(gradients).tolist() == pytest.approx([weight, 1 - weight], abs=1e-9)


@pytest.mark.parametrize("scale", [1e-8, 1, 1e8])
@pytest.mark.parametrize(("objectives", "size"), [(3, 50), (5, 3), (8, 20)])
def test_mgda_meets_the_kkt_conditions(objectives, size, scale):
    """At the optimum d, every g_i·d is at least |d|², with equality wherever λ_i > 0."""
    for seed in range(10):
        gradients = random(objectives, size, seed=seed) - 0.3
        weights = min_norm_weights(scale * gradients)
        direction = weights @ gradients
        slack = gradients @ direction - direction @ direction
        assert weights.min() >= 0
        assert weights.sum().item() == pytest.approx(1)
        assert slack.min() > -1e-9
        assert (weights * slack).abs().max() < 1e-9


@pytest.mark.parametrize("value", [0.0, 1.0])
def test_mgda_weights_stay_on_the_simplex_for_zero_or_identical_gradients(value):
    weights = min_norm_weights(torch.full((3, 4), value))
    assert weights.min() >= 0
    assert weights.sum().item() == pytest.approx(1)
