"""Run a whole study: each notebook through papermill."""

from collections.abc import Callable, Sequence
from concurrent.futures import Future, wait
from contextlib import AbstractContextManager, closing, suppress
from pathlib import Path
from typing import Any

from tqdm import tqdm

from morl_lib.engine.settings import check_flag
from morl_lib.runs.saving import folder as run_folder
from morl_lib.runs.saving.folder import is_finished
from morl_lib.runs.saving.storage import locked
from morl_lib.study.jobs import fitting, visible_gpus
from morl_lib.study.kernel import Call, Cluster, Kernel, Machine, NotebookError
from morl_lib.study.params_file import without_keys
from morl_lib.study.project import REPORT_NOTEBOOKS, check_notebooks, find_project
from morl_lib.study.report import PARTS
from morl_lib.study.step_cell import parameters_of, steps_in
from morl_lib.study.study import Baseline, Run, Step, Study
from morl_lib.study.survey import select, survey

BAR = "{desc} {percentage:3.0f}%|{bar}| {elapsed} gone, {remaining} left"
REFRESH_SECONDS = 10  # of the bar, which reads a file for each run
SCORE = """from morl_lib.study.evaluation import score_one
from morl_lib.study.study import Study

score_one(Study.open({profile!r}, {out!r}, {overrides!r}), {row!r})"""
Workers = Machine | Cluster


def run_study(
    profile: str,
    out: str | None,
    overrides: Sequence[str],
    *,
    only: Sequence[str] = (),
    index: int | None = None,
    overwrite: bool = False,
    train_only: bool = False,
    jobs: int | None = None,
    scheduler: str | None = None,
) -> Study:
    """Train what is not finished, then evaluate and report. A failed run does not stop the rest."""
    study = Study.open(profile, out, overrides)
    shared = {"profile": str(profile), "out": str(study.folder), "overrides": list(overrides)}
    notebooks = find_project(profile) / "notebooks"
    check_notebooks(notebooks)
    step_of = steps_in(notebooks / "01_train.ipynb", dict(shared))
    statuses, changes = survey(study, select(study, only, index), step_of, rescore=True)
    if not check_flag("overwrite", overwrite) and changes:
        message = changes[0]
        if len(changes) > 1:
            message += f"\n{len(changes) - 1} more of the runs have changed; --dry-run lists them."
        raise FileExistsError(message)
    pending = [run for run, status in statuses.items() if status != "finished"]
    total = len(statuses)
    print(f"{study.profile.name}: {total - len(pending)} of {total} runs are already finished.")
    if (len(pending) <= 1) if train_only else not (pending or unscored(study)):
        jobs = 1  # there is no work to share

    failures = []
    shared["overrides"], keys = without_keys(overrides)  # papermill saves what it is given
    prepare = Call("00_prepare", study.folder, shared)
    # The elements of a job array would queue for notebook 00, and 01 builds what it needs.
    is_prepared = index is not None and train_only
    usable = None
    if not (jobs or scheduler) and visible_gpus() and study.profile.is_built_in():
        with Kernel(notebooks, keys) as kernel, preparing(study):
            kernel.execute(*prepare)
            jobs, usable = fitting(*kernel.gpu_memory())
        is_prepared = True
        print(f"Jobs at a time: up to {jobs}. `--jobs` sets another number.")
    jobs = jobs or 1
    is_shared = bool(scheduler) or jobs > 1
    workers = (
        Cluster(notebooks, scheduler, keys) if scheduler else Machine(notebooks, jobs, keys, usable)
    )
    with closing(workers):
        if not is_prepared and (pending or jobs > 1):
            with preparing(study):
                workers.submit([prepare])[0].result()
        if pending:
            clear_changed(study, [run for run in pending if statuses[run] == "changed"], step_of)
            failures = train_all(workers, study, pending, shared)
        try:
            if study.sweeps() and not (train_only or failures or rows_to_score(study)):
                print("Nothing is evaluated yet, since a sweep needs all its runs.")
            elif len(failures) < total and not train_only:
                with locked(study.folder, wait=-1):
                    if is_shared:
                        score_all(workers, study, shared)
                    evaluate_all(workers, study, shared)
        except NotebookError as error:
            failures.append(str(error))
    if failures:
        raise NotebookError("\n".join(failures))
    return study


def preparing(study: Study) -> AbstractContextManager[Any]:
    print("Preparing data, models and shortlists. The first time, this takes minutes.")
    return locked(study.folder, wait=-1)  # another command may have other runs of this study


def clear_changed(study: Study, changed: list[Run], step_of: Callable[[Run], Step]) -> None:
    """Clear each changed run, unless another command has replaced it since the survey."""
    for task in {run.task for run in changed}:  # its reward may be what has changed
        run_folder.clear(study.folder / str(Baseline(task, "untrained policy")))
        study.forget_baselines(task)
    for run in changed:
        with suppress(BlockingIOError), locked(study.path(run)):  # its notebook will say so
            statuses, _ = survey(study, [run], step_of, rescore=True)
            if statuses[run] == "changed":
                run_folder.clear(study.path(run))


def train_all(
    workers: Workers, study: Study, pending: list[Run], shared: dict[str, Any]
) -> list[str]:
    """Run notebook 01 for each pending run, and return a message for each that failed."""

    def share(run: Run, future: Future[None]) -> float:
        if future.done():
            return 1.0
        drawn = run_folder.progress(study.path(run))["samples_used"]
        return float(drawn / study.profile.budget(run.entry))

    calls = [Call("01_train", study.path(run), shared | parameters_of(run)) for run in pending]
    futures = workers.submit(calls)
    follow("training", futures, lambda: list(map(share, pending, futures)))
    failures = []
    for run, future in zip(pending, futures, strict=True):
        if future.exception():
            failures.append(str(future.exception()))
        elif not is_finished(study.path(run)):  # sys.exit leaves no error in a notebook
            failures.append(f"{study.path(run) / '01_train.ipynb'} left no finished run.")
    return failures


def rows_to_score(study: Study) -> list[Run | Baseline]:
    runs = study.reported(run for run in study.grid() if is_finished(study.path(run)))
    tasks = dict.fromkeys(run.task for run in runs)
    return [*runs, *(baseline for task in tasks for baseline in study.baselines(task))]


def unscored(study: Study) -> list[Run | Baseline]:
    """The rows that lack scores, or all the rows if the profile has changed."""
    before = study.as_last_evaluated()
    if before and before.profile.model_dump() == study.profile.model_dump():
        return [row for row in rows_to_score(study) if not study.is_evaluated(row)]
    return rows_to_score(study)


def score_all(workers: Workers, study: Study, shared: dict[str, Any]) -> None:
    """Score the rows side by side. Notebook 02 then scores any that are left, or fails on them."""
    rows = unscored(study)
    is_paid = any(task.paid_models() for task in study.profile.tasks.values())
    if is_paid or not rows:  # more jobs would not make a server faster
        return
    cells = [SCORE.format(**shared, row=str(row)) for row in rows]
    folders = map(study.evaluation_path, rows)
    futures = workers.submit([Call("score", f, {}, c) for f, c in zip(folders, cells, strict=True)])
    follow("scoring", futures, lambda: [future.done() for future in futures])


def evaluate_all(workers: Workers, study: Study, shared: dict[str, Any]) -> None:
    rows = rows_to_score(study)
    evaluation, *others = REPORT_NOTEBOOKS
    futures = workers.submit([Call(evaluation, study.folder, shared)])
    follow("evaluating", futures, lambda: list(map(study.is_evaluated, rows)))
    futures[0].result()
    for notebook in others:
        workers.submit([Call(notebook, study.folder, shared)])[0].result()


def rebuild_report(study: Study, notebooks: Path) -> None:
    """Run notebooks 02 to 04 on a study's saved scores."""
    check_notebooks(notebooks)
    evaluation, *others = REPORT_NOTEBOOKS
    parameters: dict[str, Any] = {"out": str(study.folder)}
    with locked(study.folder, wait=-1), Kernel(notebooks) as kernel:
        kernel.execute(evaluation, study.folder / PARTS, parameters | {"rebuild": True})
        for notebook in others:
            kernel.execute(notebook, study.folder / PARTS, parameters)


def follow(name: str, futures: list[Future[None]], shares: Callable[[], list[float]]) -> None:
    """Wait for notebooks in other processes, and show how much of each part is done."""
    start = shares()
    waiting = set(futures)
    with tqdm(desc=name, total=len(start), initial=sum(start), bar_format=BAR, smoothing=0) as bar:
        while waiting:
            done, waiting = wait(waiting, timeout=REFRESH_SECONDS)
            for future in done:
                if waiting and future.exception():
                    bar.write(f"{future.exception()}\nThe other runs continue.")
            bar.update(sum(shares()) - bar.n)
