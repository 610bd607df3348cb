"""Learn a prompt, or score and compare some."""

import os
import warnings
from collections.abc import Iterable, Mapping
from functools import partial
from numbers import Real
from typing import Any

import pandas as pd

from morl_lib.base.settings import check_flag, check_integer, check_texts
from morl_lib.base.storage import as_path
from morl_lib.data import as_table, cross, split
from morl_lib.data.rows import warn_of_imbalance
from morl_lib.goal import Goal, Method, default_choice
from morl_lib.learners.job import Job
from morl_lib.learners.protocol import Learner
from morl_lib.models.function import ModelFunction
from morl_lib.models.hf import HFModel
from morl_lib.models.protocol import as_model
from morl_lib.rewards import Reward
from morl_lib.run.evidence import Evidence
from morl_lib.run.learners import AnyLearner, as_learner
from morl_lib.run.result import Result
from morl_lib.run.training import Callback, Training
from morl_lib.run.verdict import doubts
from morl_lib.task import Stop, Task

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
    columns: Iterable[str] = (),
    instruction: str | Iterable[str] | None = None,
    method: Method = "product",
    floors: Mapping[str, float] | None = None,
    learner: AnyLearner | None = None,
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
    It warns if the prompt's outputs look wrong, or if its gain over a baseline may be luck.

    Args:
        data: A file's path, a `DataFile`, a list of strings, a DataFrame or a `datasets.Dataset`.
        model: A name or folder, an `HFModel`, or a function from texts to one output each.
        rewards: Named functions `fn(outputs, inputs, references)`, each scoring on [0, 1].
        template: What the model reads, with `{prompt}` and `{input}` filled in.
        stop: "line" keeps an output's first line. "sentence" cuts it before a double quote, or
            after `.`, `!` or `?`.
        input_column: The column of a table or file that holds the inputs.
        reference_column: The column with the wanted outputs, if any; None ignores it.
        columns: More columns of the data, for the template and for rewards that ask for them.
        instruction: What you would type as the prompt, or several to choose among.
        method: "average", "product", "hvi", "mgda", `tchebycheff(weights)`, `by_gradients(fn)`,
            or a function from rewards `[prompts, samples, objectives]` to `[prompts]`.
        floors: The least acceptable mean of some rewards, as in `{"content": 0.4}`.
        learner: "compose", "search" or "sql"; `Compose(...)`, `Search(...)` or `SQL(...)` to set
            its options; or a function of `Trials`. The default is "compose" given an
            `instruction`, "sql" for a method that combines gradients, and otherwise "search".
        starting_prompts: Your own. They are validated too, and win unless something beats them.
        validation: Inputs for choosing the result; by default a quarter of `data`.
        choose_by: The method that makes that choice; by default `method`, or "product" if that
            combines gradients.
        max_samples: The most outputs to draw from the model, validation included.
        seed: Fixes the learner's draws, the order of inputs and all sampling.
        out: A folder for the run. If it holds this run, that goes on, or is returned if it is
            finished. A larger `max_samples` goes on too; any other change is refused.
        overwrite: Delete the run in `out`, and start again.
        checkpoint_seconds: How often the run is saved in `out`; 0 saves every step.
        callback: Called with the history after every batch of outputs.
    """
    task = make_task(model, rewards, template, stop, columns)
    choose_by = default_choice(method) if choose_by is None else choose_by
    goal = Goal(list(rewards), method, choose_by, {} if floors is None else floors)
    instructions = [] if instruction is None else check_texts("`instruction`", instruction)
    chosen = make_learner(learner, goal, instructions)
    starts = check_texts("`starting_prompts`", starting_prompts) + instructions + chosen.baselines()
    budget, seed = check_integer("max_samples", max_samples, 0), check_integer("seed", seed, 0)
    if not (isinstance(checkpoint_seconds, Real) and float(checkpoint_seconds) >= 0):
        raise ValueError(f"checkpoint_seconds must be 0 or more, not {checkpoint_seconds!r}.")
    overwrite = check_flag("overwrite", overwrite)

    read = partial(
        as_table, input_column=input_column, reference_column=reference_column, columns=task.columns
    )
    if validation is None:
        tables = split(read(data), balanced=chosen.balances_labels)
        if not chosen.balances_labels:
            warn_of_imbalance(*tables)
    else:
        tables = read(data), read(validation)
    folder = None if out is None else as_path(out)
    job = Job(task, *tables, goal, list(dict.fromkeys(starts)), budget, seed, folder)
    return train(job, chosen, checkpoint_seconds, callback, overwrite)


def train(
    job: Job, learner: Learner, seconds: float, callback: Callback | None, overwrite: bool
) -> Result:
    """Run a job, or open it if it is finished, and warn of whatever the user should know."""
    training = Training(job, learner)
    if not overwrite and (reuse := training.reuse()):
        warnings.warn(reuse, stacklevel=3)
    result = training.result(seconds, callback, overwrite)
    for doubt in doubts(result, job):
        warnings.warn(doubt, stacklevel=3)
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
    columns: Iterable[str] = (),
    samples: int = 16,
    seed: int = 0,
) -> pd.DataFrame:
    """Each prompt's mean rewards, `product` and `average`, from `samples` outputs for each input.

    The other arguments are those of `optimize`. All prompts meet the same sampling noise.
    """
    task: dict[str, Any] = {"model": model, "rewards": rewards, "template": template, "stop": stop}
    task |= {"input_column": input_column, "reference_column": reference_column, "columns": columns}
    return compare(prompts, data, **task, samples=samples, seed=seed).scores


def compare(
    prompts: Iterable[str],
    data: Any,
    *,
    model: Model,
    rewards: Mapping[str, Reward],
    template: str = "{prompt} {input}",
    stop: Stop = None,
    input_column: str = "input",
    reference_column: str | None = "reference",
    columns: Iterable[str] = (),
    samples: int = 16,
    seed: int = 0,
) -> Evidence:
    """`score` with evidence: intervals against the last prompt, an audit, and the outputs."""
    task = make_task(model, rewards, template, stop, columns)
    table = as_table(data, input_column, reference_column, task.columns)
    if not (prompts := check_texts("`prompts`", prompts)):
        raise ValueError("`prompts` must hold at least one string.")
    samples, seed = check_integer("samples", samples, 1), check_integer("seed", seed, 0)
    task.prepare(table, prompts=prompts)
    scored = task.sample(cross(prompts, table), samples, seed, progress="scoring")
    return Evidence(prompts, list(task.rewards), scored)


def make_task(
    model: Model,
    rewards: Mapping[str, Reward],
    template: str,
    stop: Stop,
    columns: Iterable[str] = (),
) -> Task:
    return Task(as_model(model), rewards, template, stop, tuple(check_texts("`columns`", columns)))


def make_learner(learner: AnyLearner | None, goal: Goal, instructions: list[str]) -> Learner:
    if learner is None:
        learner = "compose" if instructions else "search"
        learner = "sql" if goal.combiner else learner
    return as_learner(learner).instructed(instructions).for_goal(goal)
