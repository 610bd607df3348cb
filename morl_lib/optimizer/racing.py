"""What `search` and `compose` share: successive halving, a front, and `one_hot`."""

import math
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import moocore
import numpy as np
import scipy  # which imports `sparse` on first use

T = TypeVar("T")
B = TypeVar("B", int, float)


def successive_halving(
    candidates: list[T], budgets: Sequence[B], kept: float, rung: Callable[[list[T], B], list[T]]
) -> list[T]:
    """The last rung's candidates, best first.

    `rung(candidates, budget)` scores and ranks the candidates. The best share `kept` advances.
    """
    for budget in budgets[:-1]:
        ranked = rung(candidates, budget)
        candidates = ranked[: math.ceil(len(ranked) * kept)]
    return rung(candidates, budgets[-1])


def widen_front(points: np.ndarray, chosen: list[int], count: int) -> list[int]:
    """Add to `chosen` the `points` that most raise its hypervolume, up to `count` in all."""
    origin = np.zeros(points.shape[1])
    chosen = list(chosen)
    if points.shape[1] == 1:
        return chosen

    def volume_with(other: int) -> float:
        return float(moocore.hypervolume(points[[*chosen, other]], ref=origin, maximise=True))

    front = np.flatnonzero(moocore.is_nondominated(points, maximise=True)).tolist()
    others = [place for place in front if place not in chosen]
    while others and len(chosen) < count:
        chosen.append(max(others, key=volume_with))
        others.remove(chosen[-1])
    return chosen


def one_hot(groups: np.ndarray) -> Any:
    """A sparse one-hot matrix `[items, groups]`. An item whose group is -1 gets a row of zeros."""
    rows = np.flatnonzero(groups >= 0)
    shape = len(groups), groups.max() + 1
    return scipy.sparse.csr_array((np.ones(len(rows)), (rows, groups[rows])), shape)
