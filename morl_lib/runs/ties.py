"""Gives a user's function of gradients a row for every objective, though a tied one has no loss."""

from contextlib import suppress

from torch import Tensor

from morl_lib.policy import Policy
from morl_lib.runs.goal import Goal, checked
from morl_lib.sql import UpdateOptions, Updater

NO_STEP = 1e-3  # a combined gradient's length, as a share of the shortest objective's


class EveryObjective(Updater):
    """A tied objective's row is zero, so the function's weights keep their meaning.

    A row of zeros stops a function that seeks the least norm, and breaks one that normalises. Such
    a function is called again with the other rows' mean there, which leaves their hull unchanged.
    """

    def __init__(self, policy: Policy, options: UpdateOptions, goal: Goal) -> None:
        super().__init__(policy, options, self.combine)
        self.goal = goal
        self.untied: list[int] = []

    def combine_gradients(self, losses: dict[int, Tensor]) -> Tensor:
        self.untied = list(losses)
        return super().combine_gradients(losses)

    def combine(self, gradients: Tensor) -> Tensor:
        if len(gradients) >= len(self.goal.names):
            return checked(self.goal.combiner, gradients, gradients.shape[1])
        with suppress(ValueError):  # as for a NaN
            combined = self.combine_with(gradients, gradients.new_zeros(gradients.shape[1]))
            if combined.norm() > NO_STEP * gradients.norm(dim=1).min():
                return combined
        return self.combine_with(gradients, gradients.mean(0))

    def combine_with(self, gradients: Tensor, tied_row: Tensor) -> Tensor:
        rows = tied_row.repeat(len(self.goal.names), 1)
        rows[self.untied] = gradients
        return checked(self.goal.combiner, rows, len(tied_row))
