"""The order in which a learner meets its inputs."""

from typing import Any

import numpy as np
import pandas as pd
import torch


class InputOrder:
    """Positions in a table without end, shuffled anew for each pass, and a seed's other draws."""

    def __init__(self, table: pd.DataFrame, seed: int) -> None:
        self.rows, self.rng, self.left = len(table), np.random.default_rng(seed), np.arange(0)

    def next(self) -> int:
        order = self.left if len(self.left) else self.rng.permutation(self.rows)
        self.left = order[1:]
        return int(order[0])

    def state(self) -> dict[str, Any]:
        return {"rng": self.rng.bit_generator.state, "left": torch.from_numpy(self.left)}

    def restore(self, state: dict[str, Any]) -> None:
        self.rng.bit_generator.state, self.left = state["rng"], state["left"].numpy()
