"""Which prompt is a run's result."""

import statistics
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from morl_lib.learners.job import Batch, Job, Record, State


class Held(NamedTuple):
    place: int  # in the run's entries
    batch: Batch


class Choice:
    """The best validated prompt or, for a run that stops early, the learner's leader."""

    def __init__(self, job: Job) -> None:
        self.job = job
        self.best: Held | None = None
        self.leading: Held | None = None

    def add(self, place: int, batch: Batch) -> None:
        if batch.split == "train":
            self.leading = None if batch.leader is None else Held(place, batch)
        elif self.best is None or self.beats(batch, self.best.batch):
            self.best = Held(place, batch)

    def beats(self, later: Batch, earlier: Batch) -> bool:
        """A tie goes to the later, unless the earlier is a starting prompt."""
        new, old = self.job.goal.ranks(torch.stack([self.rewards(later), self.rewards(earlier)]))
        return new > old or (new == old and earlier.step > 0)

    def rewards(self, batch: Batch) -> Tensor:
        return self.job.task.tensor(
            batch.scored, len(batch.scored) // batch.scored["row"].nunique()
        )

    def chosen(self, finished: bool) -> tuple[str, Batch, bool]:
        """The prompt, its batch, and whether it is known to meet the floors."""
        held = self.best if finished else self.leading or self.best
        assert held is not None  # every learner starts with a leader and ends on a validation
        batch, goal = held.batch, self.job.goal
        if batch.leader is not None:
            return batch.leader, batch, not goal.floors
        missed = goal.shortfall(self.rewards(batch).mean((0, 1)).numpy())
        return statistics.mode(batch.scored["prompt"]), batch, not missed

    def state(self) -> State:
        return {
            name: held and [held.place, held.batch.checkpoint, held.batch.leader]
            for name, held in (("best", self.best), ("leading", self.leading))
        }

    def restore(self, state: State, entries: Sequence[Record]) -> None:
        def held(place: int, checkpoint: dict[str, Tensor] | None, leader: str | None) -> Held:
            scored, row = entries[place]
            return Held(
                place, Batch(row["split"], row["step"], scored, row["loss"], checkpoint, leader)
            )

        self.best, self.leading = (state[k] and held(*state[k]) for k in ("best", "leading"))
