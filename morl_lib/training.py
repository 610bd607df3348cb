"""The one training loop: take steps, validate, keep the best checkpoint, record everything."""

import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd
from torch import Tensor
from tqdm.auto import tqdm

from morl_lib import runs
from morl_lib.data import checksum
from morl_lib.methods import METHODS
from morl_lib.policy import Policy
from morl_lib.provenance import provenance
from morl_lib.sql import SQL, Plan
from morl_lib.task import Task, objectives

Callback = Callable[[pd.DataFrame], None]


@dataclass(frozen=True)
class Job:
    """Everything that decides a run's result."""

    task: Task
    train: pd.DataFrame
    validation: pd.DataFrame
    method: str
    choose_by: str
    learner: SQL
    max_samples: int
    seed: int

    def describe(self) -> dict[str, Any]:
        return {
            "format_version": runs.FORMAT_VERSION,
            **self.task.describe(),
            "data": {"train": checksum(self.train), "validation": checksum(self.validation)},
            "method": self.method,
            "choose_by": self.choose_by,
            "learner": "sql",
            "sql": self.learner.model_dump(mode="json"),
            "max_samples": self.max_samples,
            "seed": self.seed,
        }


class Checkpoint(NamedTuple):
    value: float
    step: int
    prompt: str
    weights: dict[str, Tensor]


class Log:
    """Every scored output, and a row of means for each batch of them."""

    def __init__(self, names: list[str]) -> None:
        self.names, self.start = names, time.monotonic()
        self.outputs: list[pd.DataFrame] = []
        self.rows: list[dict[Any, Any]] = []
        self.samples_used = 0

    def add(self, split: str, step: int, scored: pd.DataFrame, loss: float = float("nan")) -> None:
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
    job: Job, folder: Path | None, checkpoint_seconds: float, callback: Callback | None
) -> runs.Result:
    log, params = Log(list(job.task.rewards)), job.describe()
    plan = job.learner.plan(job.max_samples, len(job.validation))
    job.task.prepare(job.train, job.validation)
    if folder:
        runs.start_run(folder, params)
    policy = job.learner.untrained_policy(job.task, job.train, job.seed)
    made_by = provenance(job.task, job.learner.policy, params["data"])

    best, saved_at = None, log.seconds()
    steps = job.learner.steps(policy, job.task, job.train, job.method, job.seed)
    with tqdm(desc=job.method, total=plan.outputs, unit="output") as bar:
        for step in range(1, plan.steps + 1):
            log.add("train", step, *next(steps))
            if step in plan.validation_steps:
                checkpoint = validate(job, policy, plan, step, log)
                if best is None or checkpoint.value >= best.value:
                    best = checkpoint
            if folder and log.seconds() - saved_at >= checkpoint_seconds:
                runs.save_progress(folder, log.history(), best.weights if best else None)
                saved_at = log.seconds()
            bar.update(log.samples_used - bar.n)
            if callback:
                callback(log.history())

    assert best is not None  # the last step is always validated
    result = runs.Result(
        best_prompt=best.prompt,
        best_step=best.step,
        samples_used=log.samples_used,
        seconds=log.seconds(),
        stop_reason="max_samples",
        history=log.history(),
        outputs=pd.concat(log.outputs, ignore_index=True),
        params=params,
        provenance=made_by,
        checkpoint=best.weights,
    )
    if folder:
        runs.save_run(folder, result)
    return result


def validate(job: Job, policy: Policy, plan: Plan, step: int, log: Log) -> Checkpoint:
    """Score the greedy prompts, on the same inputs and under the same noise every time."""
    inputs, samples = job.validation.head(plan.validation_rows), plan.validation_samples
    prompts = policy.greedy(inputs["input"].tolist())
    scored = job.task.sample(inputs.assign(prompt=prompts), samples, f"validation/{job.seed}")
    log.add("validation", step, scored)
    value = METHODS[job.choose_by](job.task.tensor(scored, samples), 1).mean().item()
    return Checkpoint(value, step, statistics.mode(prompts), policy.checkpoint())
