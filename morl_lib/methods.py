"""Ways to combine rewards.

A method is a function from one input's rewards `[prompts, samples, objectives]`, on 0-1, to
`[prompts]`. Or it is `by_gradients(fn)`, and combines the gradients of a loss for each objective.
"""

from collections.abc import Callable
from dataclasses import dataclass

import moocore
import numpy as np
import scipy
import torch
from torch import Tensor

# The shares of a Tchebycheff value.
WIDEST_GAP = 0.95
MEAN_GAP = 0.05


@dataclass(frozen=True)
class ByGradients:
    combine: Callable[[Tensor], Tensor]


def by_gradients(combine: Callable[[Tensor], Tensor]) -> ByGradients:
    """The method that steps along `combine(gradients)`, from `[objectives, size]` to `[size]`."""
    if not callable(combine):
        raise TypeError(f"by_gradients takes a function, not {combine!r:.80}.")
    return ByGradients(combine)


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


vars(hvi)["samples"] = 4  # for a learner that would take one, whose volume is only its product


def mgda(rewards: Tensor, best_of: int = 1) -> Tensor:
    """Algorithm 2, lines 9-11: each objective keeps its own reward, `[prompts, objectives]`.

    `min_norm_gradient` combines the gradients of their losses.
    """
    return expectation(rewards, best_of)


def min_norm_weights(gradients: Tensor) -> Tensor:
    """Equation 7: the λ on the simplex that minimises |Σ λ_i g_i|, for `[objectives, size]`.

    Solved exactly: if u ≥ 0 minimises |Σ u_i g_i|² + (Σ u_i - 1)², then λ = u / Σ u_i.
    """
    gram = inner_products(gradients)
    values, vectors = np.linalg.eigh(gram / (gram.max() or 1))
    root = np.sqrt(values.clip(min=0))[:, None] * vectors.T  # root.T @ root is the Gram matrix
    u, _ = scipy.optimize.nnls(
        np.vstack([root, np.ones(len(gram))]), np.append(np.zeros(len(gram)), 1)
    )
    return torch.from_numpy(u / u.sum()).to(gradients)


def min_norm_gradient(gradients: Tensor) -> Tensor:
    """Algorithm 2, line 12: Σ λ_i g_i, the shortest mixture of the gradients, `[size]`."""
    return min_norm_weights(gradients) @ gradients


def inner_products(rows: Tensor) -> np.ndarray:
    """The Gram matrix of `[rows, size]`, in float64."""
    pieces = (piece.double() for piece in rows.split(2**16, dim=1))  # each fits a CPU's cache
    return torch.stack([piece @ piece.T for piece in pieces]).sum(0).numpy(force=True)


def weighted_tchebycheff(rewards: Tensor, weights: Tensor, best_of: int = 1) -> Tensor:
    """Not in the paper: the expectation of 1 - max_j w_j (1 - r_j), `[prompts]`, with max w = 1.

    A twentieth goes to the mean gap, so that raising any weighted reward counts for something.
    """
    gaps = weights / weights.max() * (1 - rewards)
    return expectation(1 - WIDEST_GAP * gaps.amax(-1) - MEAN_GAP * gaps.mean(-1), best_of)


# The reward that each of the paper's methods gives a prompt.
METHODS: dict[str, Callable[[Tensor, int], Tensor]] = {
    "average": average,
    "product": product,
    "hvi": hvi,
    "mgda": mgda,
}
