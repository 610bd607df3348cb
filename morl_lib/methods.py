"""Ways to combine rewards. Each takes `[prompts, samples, objectives]`, on 0-1."""

from collections.abc import Callable

import moocore
import numpy as np
import torch
from scipy.optimize import nnls
from torch import Tensor


def expectation(values: Tensor, best_of: int = 1) -> Tensor:
    """The mean over samples (dimension 1); RLPrompt first keeps the best of each `best_of`."""
    return values.unflatten(1, (-1, best_of)).amax(2).mean(1)


def average(rewards: Tensor, best_of: int = 1) -> Tensor:
    """Equation 1: the expected mean of the rewards, `[prompts]`."""
    return expectation(rewards.mean(-1), best_of)


def product(rewards: Tensor, best_of: int = 1) -> Tensor:
    """Section 3.1.2: the expected product (not the product of the means), `[prompts]`."""
    return expectation(rewards.prod(-1), best_of)


def hvi(rewards: Tensor, best_of: int = 1) -> Tensor:
    """Section 3.1.1: the volume between 0 and each prompt's reward vectors, `[prompts]`.

    It takes no mean over samples, so `best_of` does not change it.
    """
    if 1 in rewards.shape[1:]:  # one sample spans a box, and one objective a line
        return rewards.prod(-1).amax(-1)
    origin = np.zeros(rewards.shape[-1])
    clouds = rewards.numpy(force=True)
    return rewards.new_tensor([moocore.hypervolume(c, ref=origin, maximise=True) for c in clouds])


def mgda(rewards: Tensor, best_of: int = 1) -> Tensor:
    """Algorithm 2, lines 9-11: each objective keeps its own reward, `[prompts, objectives]`.

    `min_norm_weights` combines the gradients of their losses.
    """
    return expectation(rewards, best_of)


def min_norm_weights(gradients: Tensor) -> Tensor:
    """Equation 7: the λ on the simplex that minimises |Σ λ_i g_i|, for `[objectives, size]`.

    Solved exactly: if u ≥ 0 minimises |Σ u_i g_i|² + (Σ u_i - 1)², then λ = u / Σ u_i.
    """
    pieces = (piece.double() for piece in gradients.split(2**16, dim=1))  # each fits a CPU's cache
    gram = torch.stack([piece @ piece.T for piece in pieces]).sum(0).numpy(force=True)
    values, vectors = np.linalg.eigh(gram / (gram.max() or 1))
    root = np.sqrt(values.clip(min=0))[:, None] * vectors.T  # root.T @ root is the Gram matrix
    u, _ = nnls(np.vstack([root, np.ones(len(gram))]), np.append(np.zeros(len(gram)), 1))
    return torch.from_numpy(u / u.sum()).to(gradients)


def weighted_tchebycheff(rewards: Tensor, weights: Tensor, best_of: int = 1) -> Tensor:
    """Not in the paper: the expectation of 1 - max_j w_j (1 - r_j), `[prompts]`, with max w = 1.

    A twentieth goes to the mean gap, so that raising any weighted reward counts for something.
    """
    gaps = weights / weights.max() * (1 - rewards)
    return expectation(1 - 0.95 * gaps.amax(-1) - 0.05 * gaps.mean(-1), best_of)


METHODS: dict[str, Callable[[Tensor, int], Tensor]] = {
    "average": average,
    "product": product,
    "hvi": hvi,
    "mgda": mgda,
}
