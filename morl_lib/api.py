"""Learn a prompt, or score some."""

import operator
import os
import warnings
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from morl_lib import runs
from morl_lib.data import as_table, cross, split
from morl_lib.methods import METHODS
from morl_lib.models import HFModel, ModelFunction
from morl_lib.rewards import Reward
from morl_lib.settings import Settings, check_choice
from morl_lib.sql import SQL
from morl_lib.task import Stop, Task, objectives
from morl_lib.training import Callback, Job, train

Model = str | os.PathLike[str] | HFModel | ModelFunction


def optimize(
    data: Any,
    *,
    model: Model,
    rewards: Mapping[str, Reward],
    template: str = "{prompt} {input}",
    stop: Stop = None,
    method: str = "product",
    learner: str | SQL = "sql",
    validation: Any = None,
    choose_by: str | None = None,
    max_samples: int = 12_000,
    seed: int = 0,
    out: str | os.PathLike[str] | None = None,
    checkpoint_seconds: float = 30,
    callback: Callback | None = None,
) -> runs.Result:
    """Learn a prompt that steers a frozen model toward all of `rewards`.

    Args:
        data: A list of strings, or a table with the columns `input` and, optionally, `reference`.
        model: A name or folder, an `HFModel`, or a function from texts to one output each.
        rewards: Named functions `fn(outputs, inputs, references)`, each scoring on [0, 1].
        template: What the model reads, with `{prompt}` and `{input}` filled in.
        stop: "sentence" cuts outputs before a double quote or after `.`, `!` or `?`.
        method: "average", "product", "hvi" or "mgda".
        learner: "sql", or `SQL(...)` to set its options.
        validation: Inputs for choosing the checkpoint; by default a quarter of `data`.
        choose_by: The method that ranks checkpoints; by default `method`, or "product" for "mgda".
        max_samples: The most outputs to draw from the model, validation included.
        seed: Fixes the policy's start, the order of inputs and all sampling.
        out: A folder for the run. If it holds this same run, finished, that is returned.
        checkpoint_seconds: How often the history and the best checkpoint are written to `out`.
        callback: Called with the history after every step.
    """
    check_choice("method", method, METHODS)
    choose_by = choose_by or ("product" if method == "mgda" else method)
    check_choice("choose_by", choose_by, [name for name in METHODS if name != "mgda"])
    if not isinstance(learner, SQL):
        check_choice("learner", learner, ["sql"])
        learner = SQL()
    task = make_task(model, rewards, template, stop)
    tables = split(as_table(data)) if validation is None else (as_table(data), as_table(validation))
    max_samples, seed = whole("max_samples", max_samples, 0), whole("seed", seed, 0)
    job = Job(task, *tables, method, choose_by, learner, max_samples, seed)

    folder = None if out is None else Path(out)
    if folder is None or not runs.is_finished(folder):
        return train(job, folder, checkpoint_seconds, callback)
    result = runs.load_same_run(folder, job.describe())
    if not all(isinstance(part, Settings) for part in (task.model, *rewards.values())):
        warnings.warn(
            f"Returning the finished run in {folder}. It knows your functions by name alone, "
            "so choose another folder if you have changed them.",
            stacklevel=2,
        )
    return result


def score(
    prompts: Iterable[str],
    data: Any,
    *,
    model: Model,
    rewards: Mapping[str, Reward],
    template: str = "{prompt} {input}",
    stop: Stop = None,
    samples: int = 16,
    seed: int = 0,
) -> pd.DataFrame:
    """Each prompt's mean rewards, `product` and `average`, from `samples` outputs for each input.

    The other arguments are those of `optimize`. All prompts meet the same sampling noise.
    """
    prompts = [prompts] if isinstance(prompts, str) else list(prompts)
    if not prompts or not all(isinstance(prompt, str) for prompt in prompts):
        raise ValueError(f"`prompts` must be one or more strings, not {prompts!r:.80}.")
    task, table = make_task(model, rewards, template, stop), as_table(data)
    samples, seed = whole("samples", samples, 1), whole("seed", seed, 0)
    task.prepare(table)
    scored = task.sample(cross(prompts, table), samples, seed, progress="scoring")
    position = np.arange(len(scored)) // (len(table) * samples)
    means = objectives(scored, list(rewards)).groupby(position).mean()
    return pd.DataFrame({"prompt": prompts}).join(means)


def make_task(model: Model, rewards: Mapping[str, Reward], template: str, stop: Stop) -> Task:
    if isinstance(model, str | os.PathLike):
        model = HFModel(os.fspath(model))
    return Task(model, rewards, template, stop)


def whole(name: str, value: Any, least: int) -> int:
    if not hasattr(value, "__index__") or value < least:
        raise ValueError(f"{name} must be a whole number, {least} or more, not {value!r}.")
    return operator.index(value)
