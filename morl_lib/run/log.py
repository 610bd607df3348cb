"""A run's record: what its learner has drawn, and its best validated prompt."""

import statistics
import time
from typing import Any

import pandas as pd

from morl_lib.learning.job import Batch, Job, Record, State
from morl_lib.run.result import FINISHED, Result
from morl_lib.task import objectives


class Log:
    def __init__(self, job: Job) -> None:
        self.job, self.start = job, time.monotonic()
        self.entries: list[Record] = []
        self.best: tuple[int, Batch] | None = None  # each with its place in `entries`
        self.leading: tuple[int, Batch] | None = None

    def add(self, batch: Batch) -> None:
        place, scored = {"split": batch.split, "step": batch.step}, batch.scored
        if batch.split == "train":
            self.leading = None if batch.leader is None else (len(self.entries), batch)
        elif self.best is None or self.beats(batch, self.best[1]):
            self.best = len(self.entries), batch
        row = place | {"samples_used": self.samples_used() + len(scored), "seconds": self.seconds()}
        row |= {"loss": batch.loss, "prompt": statistics.mode(scored["prompt"])}
        means = objectives(scored, self.job.goal.names).mean().to_dict()
        self.entries.append((scored.assign(**place), row | means))

    def rank(self, batch: Batch) -> tuple[float, ...]:
        """The mean reward settles ties, such as products of 0, so the best is not dominated."""
        samples = len(batch.scored) // batch.scored["row"].nunique()
        rewards = self.job.task.tensor(batch.scored, samples)
        return *self.job.goal.rank(rewards), rewards.mean().item()

    def beats(self, later: Batch, earlier: Batch) -> bool:
        """A tie goes to the later, unless the earlier is the user's own."""
        new, old = self.rank(later), self.rank(earlier)
        return new > old or (new == old and earlier.step > 0)

    def history(self) -> pd.DataFrame:
        return pd.DataFrame([row for _, row in self.entries])

    def samples_used(self) -> int:
        return self.entries[-1][1]["samples_used"] if self.entries else 0

    def seconds(self) -> float:
        return time.monotonic() - self.start

    def state(self) -> State:
        best, leading = (
            held and [held[0], held[1].checkpoint, held[1].leader]
            for held in (self.best, self.leading)
        )
        return {"entries": len(self.entries), "best": best, "leading": leading}

    def restore(self, state: State, entries: list[Record]) -> None:
        def held(place: int, checkpoint: Any, leader: str | None) -> tuple[int, Batch]:
            scored, row = entries[place]
            return place, Batch(row["split"], row["step"], scored, row["loss"], checkpoint, leader)

        self.entries, self.start = entries, self.start - entries[-1][1]["seconds"]
        self.best, self.leading = (state[k] and held(*state[k]) for k in ("best", "leading"))

    def result(self, stop_reason: str, params: Any, made_by: Any) -> Result:
        """The best validated prompt or, for a run that stopped early, the learner's leader."""
        chosen = self.best if stop_reason == FINISHED else self.leading or self.best
        assert chosen is not None  # every learner starts with a leader and ends on a validation
        best = chosen[1]
        prompts = best.scored["prompt"] if best.leader is None else [best.leader]
        return Result(
            best_prompt=statistics.mode(prompts),
            best_step=best.step,
            floors_met=self.rank(best)[0] == 0 if chosen is self.best else not self.job.goal.floors,
            samples_used=self.samples_used(),
            seconds=self.seconds(),
            stop_reason=stop_reason,
            history=self.history(),
            outputs=pd.concat([outputs for outputs, _ in self.entries], ignore_index=True),
            params=params,
            provenance=made_by,
            checkpoint=best.checkpoint,
        )
