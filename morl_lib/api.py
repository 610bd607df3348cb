"""Learn a prompt, or score some."""

import os
import warnings
from collections.abc import Iterable, Mapping
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from morl_lib.base.settings import check_choice, check_integer
from morl_lib.base.storage import locked
from morl_lib.data import as_table, cross, split
from morl_lib.goal import Goal, Method
from morl_lib.learning.job import Job
from morl_lib.models import HFModel, ModelFunction
from morl_lib.rewards import BuiltIn, Reward
from morl_lib.run.folder import load_run
from morl_lib.run.result import FINISHED, Result
from morl_lib.run.training import LEARNERS, Callback, Learner, Training
from morl_lib.search import Search
from morl_lib.task import Stop, Task, objectives

Model = str | os.PathLike[str] | HFModel | ModelFunction


def optimize(
    data: Any,
    *,
    model: Model,
    rewards: Mapping[str, Reward],
    template: str = "{prompt} {input}",
    stop: Stop = None,
    input_column: str = "input",
    reference_column: str | None = "reference",
    method: Method = "product",
    floors: Mapping[str, float] | None = None,
    learner: str | Learner | None = None,
    starting_prompts: Iterable[str] = (),
    validation: Any = None,
    choose_by: Method | None = None,
    max_samples: int = 12_000,
    seed: int = 0,
    out: str | os.PathLike[str] | None = None,
    overwrite: bool = False,
    checkpoint_seconds: float = 30,
    callback: Callback | None = None,
) -> Result:
    """Learn a prompt that steers a frozen model toward all of `rewards`.

    Interrupted, it returns the best so far. An error carries the work so far as its `result`.

    Args:
        data: A file's path, a `DataFile`, a list of strings, a DataFrame or a `datasets.Dataset`.
        model: A name or folder, an `HFModel`, or a function from texts to one output each.
        rewards: Named functions `fn(outputs, inputs, references)`, each scoring on [0, 1].
        template: What the model reads, with `{prompt}` and `{input}` filled in.
        stop: "sentence" cuts outputs before a double quote or after `.`, `!` or `?`.
        input_column: The column of a table or file that holds the inputs.
        reference_column: The column with the wanted outputs, if any; None ignores it.
        method: "average", "product", "hvi", "mgda" or `tchebycheff(weights)`.
        floors: The least acceptable mean of some rewards, as in `{"content": 0.4}`.
        learner: "search" or "sql", or `Search(...)` or `SQL(...)` to set its options.
            The default is "search", and "sql" for "mgda".
        starting_prompts: Your own. They are validated first, and win unless something beats them.
        validation: Inputs for choosing the result; by default a quarter of `data`.
        choose_by: The method that makes that choice; by default `method`, or "product" for "mgda".
        max_samples: The most outputs to draw from the model, validation included.
        seed: Fixes the learner's draws, the order of inputs and all sampling.
        out: A folder for the run. If it holds this run, that goes on, or is returned if it is
            finished. A larger `max_samples` goes on too; any other change is refused.
        overwrite: Delete the run in `out`, and start again.
        checkpoint_seconds: How often the run is saved in `out`; 0 saves every step.
        callback: Called with the history after every batch of outputs.
    """
    task = make_task(model, rewards, template, stop)
    choose_by = choose_by or ("product" if method == "mgda" else method)
    goal = Goal(list(rewards), method, choose_by, {} if floors is None else floors)
    read = partial(as_table, input_column=input_column, reference_column=reference_column)
    tables = split(read(data)) if validation is None else (read(data), read(validation))
    starts = list(dict.fromkeys(texts("starting_prompts", starting_prompts)))
    job = Job(
        task,
        *tables,
        goal,
        starts,
        check_integer("max_samples", max_samples, 0),
        check_integer("seed", seed, 0),
    )
    folder = None if out is None else Path(out)
    training = Training(job, make_learner(learner, method), folder)
    status = "new" if overwrite else training.status()
    own = [
        part for part in (task.model, *rewards.values()) if not isinstance(part, HFModel | BuiltIn)
    ]
    if status != "new" and own:
        warnings.warn(
            f"Using the {status} run in {folder}. It knows your functions by name alone, so pass "
            "overwrite=True if you have changed what they return.",
            stacklevel=2,
        )
    if folder and status == "finished":
        result = load_run(folder)
    else:
        with locked(folder) if folder else nullcontext():
            result = training.run(checkpoint_seconds, callback, overwrite)
    if result.stop_reason != FINISHED:
        warnings.warn("Interrupted: this is the best prompt so far.", stacklevel=2)
    elif not result.floors_met:
        warnings.warn(f"No prompt met the floors {floors}; this came nearest.", stacklevel=2)
    return result


def score(
    prompts: Iterable[str],
    data: Any,
    *,
    model: Model,
    rewards: Mapping[str, Reward],
    template: str = "{prompt} {input}",
    stop: Stop = None,
    input_column: str = "input",
    reference_column: str | None = "reference",
    samples: int = 16,
    seed: int = 0,
) -> pd.DataFrame:
    """Each prompt's mean rewards, `product` and `average`, from `samples` outputs for each input.

    The other arguments are those of `optimize`. All prompts meet the same sampling noise.
    """
    if not (prompts := texts("prompts", prompts)):
        raise ValueError("`prompts` must hold at least one string.")
    task = make_task(model, rewards, template, stop)
    table = as_table(data, input_column, reference_column)
    samples, seed = check_integer("samples", samples, 1), check_integer("seed", seed, 0)
    task.prepare(table, prompts=prompts)
    scored = task.sample(cross(prompts, table), samples, seed, progress="scoring")
    position = np.arange(len(scored)) // (len(table) * samples)
    means = objectives(scored, list(rewards)).groupby(position).mean()
    return pd.DataFrame({"prompt": prompts}).join(means)


def make_task(model: Model, rewards: Mapping[str, Reward], template: str, stop: Stop) -> Task:
    if isinstance(model, str | os.PathLike):
        model = HFModel(model)
    return Task(model, rewards, template, stop)


def make_learner(learner: str | Learner | None, method: Method) -> Learner:
    if learner is None:
        learner = "sql" if method == "mgda" else "search"
    if not isinstance(learner, Learner):
        check_choice("learner", learner, LEARNERS)
        learner = LEARNERS[learner]()
    return learner.for_method(method) if isinstance(learner, Search) else learner


def texts(name: str, given: Any) -> list[str]:
    items = list(given) if isinstance(given, Iterable) and not isinstance(given, str) else [given]
    if not all(isinstance(item, str) for item in items):
        raise ValueError(f"`{name}` must be strings, not {given!r:.80}.")
    return items
