"""What a run is after: a method that combines the rewards, and floors under their means."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from numbers import Real
from typing import Any, Self

import numpy as np
import torch
from pydantic import NonNegativeFloat, model_validator
from torch import Tensor

from morl_lib.base.settings import Settings, check_choice, describe
from morl_lib.methods import METHODS, weighted_tchebycheff

METHOD_NAMES = [*METHODS, "tchebycheff"]
ROUNDING = 1e-9  # a mean that is this close to its floor meets it


class Tchebycheff(Settings):
    weights: dict[str, NonNegativeFloat] | list[NonNegativeFloat]

    @model_validator(mode="after")
    def _check_weights(self) -> Self:
        if not any(self.weights.values() if isinstance(self.weights, dict) else self.weights):
            raise ValueError("At least one weight must be above 0.")
        return self

    def ordered(self, names: list[str]) -> list[float]:
        """The weight of each reward in `names`."""
        given = self.weights
        for name in given if isinstance(given, dict) else []:
            check_choice("reward in the weights", name, names)
        if len(given) != len(names):
            raise ValueError(f"Give a weight for each of {names}, not {given}.")
        return [given[name] for name in names] if isinstance(given, dict) else given


def tchebycheff(weights: Mapping[str, float] | Iterable[float]) -> Tchebycheff:
    """The method that closes each output's widest weighted gap between a reward and 1.

    Give the weights by name, or in the order of the rewards. Only their ratios matter.
    """
    return Tchebycheff(weights=dict(weights) if isinstance(weights, Mapping) else list(weights))


Method = str | Tchebycheff


@dataclass(frozen=True)
class Goal:
    names: list[str]
    method: Method
    choose_by: Method
    floors: Mapping[str, float]

    def __post_init__(self) -> None:
        one_number = [name for name in METHOD_NAMES if name != "mgda"]
        for what, choices in (("method", METHOD_NAMES), ("choose_by", one_number)):
            if isinstance(given := getattr(self, what), Tchebycheff):
                given.ordered(self.names)
            else:
                check_choice(what, given, choices)
        if not isinstance(self.floors, Mapping):
            raise ValueError(f"`floors` must map rewards' names to numbers, not {self.floors!r}.")
        for name, floor in self.floors.items():
            check_choice("reward in floors", name, self.names)
            if not isinstance(floor, Real) or not 0 <= floor <= 1:
                raise ValueError(f"The floor of {name!r} must be in [0, 1], not {floor!r}.")

    def describe(self) -> dict[str, Any]:
        methods = {"method": self.method, "choose_by": self.choose_by}
        return {
            **{key: m if isinstance(m, str) else describe(m) for key, m in methods.items()},
            "floors": {name: float(floor) for name, floor in self.floors.items()},
        }

    def reward(self, rewards: Tensor, best_of: int = 1) -> Tensor:
        """What a learner climbs, for rewards `[prompts, samples, objectives]`."""
        return self.combine(self.method, rewards, best_of)

    def guess(self, means: np.ndarray) -> np.ndarray:
        """The values of prompts whose every output had the rewards `[prompts, objectives]`."""
        return self.reward(torch.from_numpy(means.clip(0, 1))[:, None]).numpy()

    def rank(self, rewards: Tensor) -> tuple[float, float]:
        """Orders prompts by their rewards `[inputs, samples, objectives]`: floors come first."""
        shortfall = self.shortfall(rewards.mean((0, 1)).numpy())
        return -float(shortfall), self.combine(self.choose_by, rewards, 1).mean().item()

    def order(self, values: np.ndarray, means: np.ndarray) -> np.ndarray:
        """Indices, best first: by the floors under `means`, and then by `values`."""
        return np.lexsort([-values, self.shortfall(means)])

    def combine(self, method: Method, rewards: Tensor, best_of: int) -> Tensor:
        if method == "tchebycheff":
            method = tchebycheff([1] * len(self.names))
        if isinstance(method, str):
            return METHODS[method](rewards, best_of)
        weights = rewards.new_tensor(method.ordered(self.names))
        return weighted_tchebycheff(rewards, weights, best_of)

    def gaps(self, means: np.ndarray) -> np.ndarray:
        """Each floor less its reward's mean, for means `[..., objectives]`."""
        return np.array([self.floors.get(name, 0) for name in self.names]) - means

    def shortfall(self, means: np.ndarray) -> np.ndarray:
        """By how much in all the means `[..., objectives]` miss their floors."""
        return np.asarray((self.gaps(means) - ROUNDING).clip(min=0).sum(-1))
