"""The one training loop: record what a learner draws, and keep its best validated prompt."""

import itertools
import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import pandas as pd
from tqdm.auto import tqdm

from morl_lib import runs
from morl_lib.job import Batch, Job, Plan
from morl_lib.provenance import provenance
from morl_lib.search import Search
from morl_lib.sql import SQL
from morl_lib.task import objectives

Callback = Callable[[pd.DataFrame], None]
Learner = SQL | Search
LEARNERS: dict[str, type[Learner]] = {SQL.name: SQL, Search.name: Search}


def describe_run(job: Job, learner: Learner) -> dict[str, Any]:
    options = {"learner": learner.name, learner.name: learner.model_dump(mode="json")}
    return {"format_version": runs.FORMAT_VERSION, **job.describe(), **options}


class Log:
    """Every scored output, a row of means for each batch of them, and the best batch so far."""

    def __init__(self, job: Job, plan: Plan) -> None:
        self.job, self.plan, self.start = job, plan, time.monotonic()
        self.entries: list[tuple[pd.DataFrame, dict[Any, Any]]] = []
        self.best: Batch | None = None
        self.best_rank = (-float("inf"), 0.0)
        self.leading: Batch | None = None

    def add(self, batch: Batch) -> None:
        place, scored = {"split": batch.split, "step": batch.step}, batch.scored
        if batch.split == "validation":
            self.compare(batch)
        else:
            self.leading = None if batch.leader is None else batch
        row = place | {"samples_used": self.samples_used() + len(scored), "seconds": self.seconds()}
        row |= {"loss": batch.loss, "prompt": statistics.mode(scored["prompt"])}
        means = objectives(scored, self.job.goal.names).mean().to_dict()
        self.entries.append((scored.assign(**place), row | means))

    def compare(self, batch: Batch) -> None:
        rank = self.job.goal.rank(self.job.task.tensor(batch.scored, self.plan.validation_samples))
        # A tie goes to the later, unless the earlier is the user's own.
        if rank > self.best_rank or (rank == self.best_rank and self.best and self.best.step > 0):
            self.best, self.best_rank = batch, rank

    def history(self) -> pd.DataFrame:
        return pd.DataFrame([row for _, row in self.entries])

    def samples_used(self) -> int:
        return self.entries[-1][1]["samples_used"] if self.entries else 0

    def seconds(self) -> float:
        return time.monotonic() - self.start

    def result(self, stop_reason: str, params: Any, made_by: Any) -> runs.Result:
        """The best validated prompt or, for a run that stopped early, the learner's leader."""
        best = self.best if stop_reason == runs.FINISHED else self.leading or self.best
        assert best is not None  # every learner starts with a leader and ends on a validation
        prompts = best.scored["prompt"] if best.leader is None else [best.leader]
        return runs.Result(
            best_prompt=statistics.mode(prompts),
            best_step=best.step,
            floors_met=self.best_rank[0] == 0 if best is self.best else not self.job.goal.floors,
            samples_used=self.samples_used(),
            seconds=self.seconds(),
            stop_reason=stop_reason,
            history=self.history(),
            outputs=pd.concat([outputs for outputs, _ in self.entries], ignore_index=True),
            params=params,
            provenance=made_by,
            checkpoint=best.checkpoint,
        )


def train(
    job: Job,
    learner: Learner,
    folder: Path | None,
    checkpoint_seconds: float,
    callback: Callback | None,
) -> runs.Result:
    plan = learner.plan(job.max_samples, len(job.validation), len(job.starting_prompts))
    log, params = Log(job, plan), describe_run(job, learner)
    room = " a" * 2 * learner.prompt_length  # a policy's token may be several of the model's
    job.task.prepare(job.train, job.validation, prompts=[room, *job.starting_prompts])
    if folder:
        runs.start_run(folder, params)
    learning = learner.learn(job, plan)
    policy = learner.policy if isinstance(learner, SQL) else None
    made_by = provenance(job.task, policy, params["data"])

    def finish(stop_reason: str) -> runs.Result:
        result = log.result(stop_reason, params, made_by)
        if folder:
            runs.save_run(folder, result)
        return result

    starts = (Batch("validation", 0, job.validate(p, plan)) for p in job.starting_prompts)
    total, saved_at = plan.outputs(len(job.starting_prompts)), log.seconds()
    try:
        with tqdm(desc=learner.name, total=total, unit="output") as bar:
            for batch in itertools.chain(starts, learning):
                log.add(batch)
                if folder and log.seconds() - saved_at >= checkpoint_seconds:
                    checkpoint = log.best.checkpoint if log.best else None
                    runs.save_progress(folder, log.history(), checkpoint)
                    saved_at = log.seconds()
                bar.update(len(batch.scored))
                if callback:
                    callback(log.history())
    except KeyboardInterrupt:
        if not log.entries:
            raise
        return finish("interrupted")
    except Exception as error:
        if log.entries:
            vars(error)["result"] = finish("error")
            where = f"load_run({str(folder)!r})" if folder else "sys.last_value.result"
            error.add_note(f"The work so far is kept, as this error's `result` and as {where}.")
        raise
    return finish(runs.FINISHED)
