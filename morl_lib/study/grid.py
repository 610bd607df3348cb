"""Run a whole study: each notebook through papermill."""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import pandas as pd
from tqdm import tqdm

from morl_lib.runs import is_finished, set_aside
from morl_lib.study.kernel import Kernel, NotebookError
from morl_lib.study.project import find_project
from morl_lib.study.study import Baseline, Run, Study

BAR = "{desc} {percentage:3.0f}%|{bar}| {elapsed} gone, {remaining} left"


def run_study(profile: str, out: str | None, overrides: Sequence[str]) -> Study:
    """Train what is not finished, then evaluate and report. A failed run does not stop the rest."""
    study = Study.open(profile, out, overrides)
    shared = {"profile": profile, "out": str(study.folder), "overrides": list(overrides)}
    for task in study.profile.tasks:
        study.splits(task)  # refuses bad data now, and not from inside a notebook
    pending = [run for run in study.grid() if not is_finished(study.path(run))]
    for run in study.grid():
        if run not in pending:
            study.train(run)  # opens the run, and refuses one with other settings
    total = len(study.grid())
    print(f"{study.profile.name}: {total - len(pending)} of {total} runs are already finished.")

    failures = []
    with Kernel(find_project(profile) / "notebooks") as kernel:
        if pending:
            print("Preparing data, models and shortlists. The first time, this takes minutes.")
            kernel.execute("00_prepare", study.folder, shared)
            failures = train_all(kernel, study, pending, shared)
        try:
            if len(failures) < total:
                evaluate_all(kernel, study, shared)
                for notebook in ("03_pairwise_plots", "04_prompt_tables"):
                    kernel.execute(notebook, study.folder, shared)
        except NotebookError as error:
            failures.append(error)
    if failures:
        raise NotebookError("\n".join(map(str, failures)))
    return study


def train_all(
    kernel: Kernel, study: Study, pending: list[Run], shared: dict[str, Any]
) -> list[NotebookError]:
    failures = []
    with tqdm(total=len(pending), bar_format=BAR, smoothing=0) as bar:
        for done, run in enumerate(pending):
            bar.set_description_str(f"training {done + 1}/{len(pending)} {run}")
            parameters = shared | {"task": run.task, "method": run.label, "seed": run.seed}
            parameters["learner"] = run.entry.learner
            if (study.path(run) / "params.json").exists():  # or the bar would show the old history
                set_aside(study.path(run))
            try:
                with following(bar, partial(share_trained, study, run, done)):
                    kernel.execute("01_train", study.path(run), parameters)
                if not is_finished(study.path(run)):  # sys.exit leaves no error in a notebook
                    raise NotebookError(f"{study.path(run) / '01_train.ipynb'} left no result.")
            except NotebookError as error:
                bar.write(f"{run} failed; the other runs go on.")
                failures.append(error)
            bar.update(done + 1 - bar.n)
    return failures


def share_trained(study: Study, run: Run, before: int) -> float:
    """`before`, plus the share of its budget that a run had spent when it last saved."""
    history = study.path(run) / "history.parquet"
    used = pd.read_parquet(history)["samples_used"].max() if history.exists() else 0
    return float(before + used / study.profile.budget(run.entry))


def evaluate_all(kernel: Kernel, study: Study, shared: dict[str, Any]) -> None:
    rows: list[Run | Baseline] = [run for run in study.grid() if is_finished(study.path(run))]
    rows += [baseline for task in {run.task for run in rows} for baseline in study.baselines(task)]

    def scored() -> int:
        return sum(map(study.is_evaluated, rows))

    bar = tqdm(desc="evaluating", total=len(rows), initial=scored(), bar_format=BAR, smoothing=0)
    with bar, following(bar, scored):
        kernel.execute("02_evaluate", study.folder, shared)


@contextmanager
def following(bar: tqdm, position: Callable[[], float]) -> Iterator[None]:
    """Keep the bar at `position()` while a notebook works in another process."""
    over = threading.Event()

    def follow() -> None:
        while not over.wait(10):
            bar.update(position() - bar.n)
        bar.update(position() - bar.n)

    thread = threading.Thread(target=follow, daemon=True)
    thread.start()
    try:
        yield
    finally:
        over.set()
        thread.join()
