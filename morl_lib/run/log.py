"""A run's record of what its learner has drawn."""

import statistics
import time
from typing import Any

import pandas as pd

from morl_lib.learners.job import Batch, Job, State
from morl_lib.run.choice import Choice
from morl_lib.run.entries import Entries
from morl_lib.run.result import FINISHED, Result
from morl_lib.task import objectives


class Log:
    def __init__(self, job: Job) -> None:
        self.job, self.start, self.choice = job, time.monotonic(), Choice(job)
        self.entries = Entries()

    def add(self, batch: Batch) -> None:
        place, scored = {"split": batch.split, "step": batch.step}, batch.scored
        prompt = statistics.mode(scored["prompt"]) if batch.prompt is None else batch.prompt
        used = self.samples_used() + batch.unscored + len(scored)
        row = place | {"samples_used": used, "seconds": self.seconds()}
        row |= {"loss": batch.loss, "prompt": prompt}
        means = objectives(scored, self.job.goal.names).mean().to_dict()
        self.choice.add(len(self.entries), batch)
        self.entries.append(scored.assign(**place), row | means)

    def history(self) -> pd.DataFrame:
        return pd.DataFrame([row for _, row in self.entries.records])

    def samples_used(self) -> int:
        return self.entries.row(-1)["samples_used"] if self.entries else 0

    def seconds(self) -> float:
        return time.monotonic() - self.start

    def state(self) -> State:
        return {"entries": len(self.entries), **self.choice.state()}

    def restore(self, state: State, entries: Entries) -> None:
        self.entries, self.start = entries, self.start - entries.row(-1)["seconds"]
        self.choice.restore(state, entries)

    def result(self, stop_reason: str, params: Any, made_by: Any, outputs: Any = None) -> Result:
        """With `outputs` in the place of its own, which it would otherwise read into memory."""
        if outputs is None:
            outputs = self.entries.readable()
        prompt, batch, floors_met = self.choice.chosen(finished=stop_reason == FINISHED)
        return Result(
            best_prompt=prompt,
            best_step=batch.step,
            floors_met=floors_met,
            samples_used=self.samples_used(),
            seconds=self.seconds(),
            stop_reason=stop_reason,
            history=self.history(),
            outputs=outputs,
            params=params,
            provenance=made_by,
            checkpoint=batch.checkpoint,
        )
