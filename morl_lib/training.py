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
from morl_lib.job import Batch, Job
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
    """Every scored output, and a row of means for each batch of them."""

    def __init__(self, names: list[str]) -> None:
        self.names, self.start = names, time.monotonic()
        self.outputs: list[pd.DataFrame] = []
        self.rows: list[dict[Any, Any]] = []
        self.samples_used = 0

    def add(self, batch: Batch) -> None:
        split, step, scored, loss, _ = batch
        self.outputs.append(scored.assign(split=split, step=step))
        self.samples_used += len(scored)
        self.rows.append(
            {"split": split, "step": step, "samples_used": self.samples_used}
            | {"seconds": self.seconds(), "loss": loss, "prompt": statistics.mode(scored["prompt"])}
            | objectives(scored, self.names).mean().to_dict()
        )

    def history(self) -> pd.DataFrame:
        return pd.DataFrame(self.rows)

    def seconds(self) -> float:
        return time.monotonic() - self.start


def train(
    job: Job,
    learner: Learner,
    folder: Path | None,
    checkpoint_seconds: float,
    callback: Callback | None,
) -> runs.Result:
    log, params = Log(job.goal.names), describe_run(job, learner)
    plan = learner.plan(job.max_samples, len(job.validation), len(job.starting_prompts))
    job.task.prepare(job.train, job.validation)
    policy = learner.policy if isinstance(learner, SQL) else None
    if folder:
        runs.start_run(folder, params)
    learning = learner.learn(job, plan)
    made_by = provenance(job.task, policy, params["data"])

    starts = (Batch("validation", 0, job.validate(p, plan)) for p in job.starting_prompts)
    best, best_rank, saved_at = None, (-float("inf"), 0.0), log.seconds()
    total = plan.outputs(len(job.starting_prompts))
    with tqdm(desc=learner.name, total=total, unit="output") as bar:
        for batch in itertools.chain(starts, learning):
            log.add(batch)
            if batch.split == "validation":
                rank = job.goal.rank(job.task.tensor(batch.scored, plan.validation_samples))
                # A tie goes to the later, unless the earlier is the user's own.
                if rank > best_rank or (rank == best_rank and best and best.step > 0):
                    best, best_rank = batch, rank
            if folder and log.seconds() - saved_at >= checkpoint_seconds:
                runs.save_progress(folder, log.history(), best.checkpoint if best else None)
                saved_at = log.seconds()
            bar.update(len(batch.scored))
            if callback:
                callback(log.history())

    assert best is not None  # every learner ends on a validation
    result = runs.Result(
        best_prompt=statistics.mode(best.scored["prompt"]),
        best_step=best.step,
        floors_met=best_rank[0] == 0,
        samples_used=log.samples_used,
        seconds=log.seconds(),
        stop_reason="max_samples",
        history=log.history(),
        outputs=pd.concat(log.outputs, ignore_index=True),
        params=params,
        provenance=made_by,
        checkpoint=best.checkpoint,
    )
    if folder:
        runs.save_run(folder, result)
    return result
