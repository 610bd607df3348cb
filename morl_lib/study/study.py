"""A study is a profile and an output folder. It trains each run, and reads what is saved."""

import re
import sys
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass, field, replace
from functools import lru_cache, partial
from pathlib import Path
from typing import Any, NamedTuple, Self

import pandas as pd

from morl_lib.engine.settings import check_choice, check_flag, check_integer
from morl_lib.policy import Policy
from morl_lib.runs.earned import EARNED
from morl_lib.runs.goal import NAMED
from morl_lib.runs.identity import edits
from morl_lib.runs.identity.describe import functions_in
from morl_lib.runs.imports import imported, is_path
from morl_lib.runs.job import Job, Learner, build_job, groups_for
from morl_lib.runs.learners import LEARNERS
from morl_lib.runs.ledger import check_prices
from morl_lib.runs.prompt import Prompt
from morl_lib.runs.result import Result
from morl_lib.runs.resume import Status
from morl_lib.runs.rows import checksum
from morl_lib.runs.saving import upgrade
from morl_lib.runs.saving.folder import load_run
from morl_lib.runs.saving.storage import DamagedFile, as_path, read_json, read_table
from morl_lib.runs.task import Task, hosted, objectives
from morl_lib.runs.training import Callback, Training
from morl_lib.study import costs
from morl_lib.study.entry import Entry
from morl_lib.study.params_file import lineage, profile_path
from morl_lib.study.profile import Profile, load_profile
from morl_lib.study.project import find_project
from morl_lib.study.tasks import TaskSettings

Step = Callable[..., Any] | None

INDEX = ["task", "method", "seed", "row"]  # of a study's frames; `row` numbers the inputs
CONSTANT = "constant output"  # the baseline that gives one text, whatever the input
IGNORES_INPUT = "ignores input"  # in an audit: whether an output is wrongly that of another input
MOST_GAMED = 0.5  # the share of outputs that may be copies, or the same, before a row is marked
KEPT_TABLES = 64  # in memory, since a report reads each row's scores dozens of times


class Run(NamedTuple):
    task: str
    entry: Entry
    seed: int
    edit: str = ""
    """Of an evaluated run that was trained with edited code: a short name for that edit."""

    @property
    def label(self) -> str:
        """Its row in Table 1. An edit gets a row of its own."""
        return f"{self.entry.label} (edit {self.edit})" if self.edit else self.entry.label

    def __hash__(self) -> int:
        return hash(str(self))

    def __str__(self) -> str:
        """The run's folder, relative to the study's."""
        return f"{self.task}/{self.entry.folder}/seed{self.seed}"


class Baseline(NamedTuple):
    """A fixed `prompt`, or the untrained policy of a `seed`.

    With neither it needs no model: its output is a copy of the input, or one constant text.
    """

    task: str
    label: str
    prompt: str | None = None
    seed: int | None = None
    transfer: bool = False
    """Whether it is scored on the task's `transfer_model`."""
    prefix: str = ""
    """The text that precedes a copied input."""

    @property
    def uses_model(self) -> bool:
        return self.prompt is not None or self.seed is not None

    def __str__(self) -> str:
        name = "-".join(re.findall(r"[\w.-]+", self.label))
        kind = "transfer" if self.transfer else "baselines"
        return f"{self.task}/{kind}/{name}" + ("" if self.seed is None else f"/seed{self.seed}")


@dataclass
class Study:
    profile: Profile
    folder: Path
    _splits: dict[str, dict[str, pd.DataFrame]] = field(default_factory=dict, repr=False)

    @classmethod
    def open(
        cls, profile: str | Path, out: str | Path | None = None, overrides: Sequence[str] = ()
    ) -> Self:
        """The study of a profile, in `out` or else in the project's `outputs/<profile>`."""
        loaded = load_profile(profile, overrides)
        for file in lineage(profile_path(profile)):  # a module may stand beside any of them
            if str(file.parent) not in sys.path:
                sys.path.append(str(file.parent))
        loaded.import_functions()
        folder = as_path(str(out)) if out else find_project(profile) / "outputs" / loaded.name
        return cls(loaded, folder.resolve())

    @classmethod
    def evaluated(cls, folder: str | Path) -> Self:
        """The study in `folder`, with the profile that it was last evaluated under."""
        path = as_path(folder) / "profile.json"
        if not path.is_file():
            raise FileNotFoundError(
                f"{folder} holds no evaluated study. Run notebooks/01_train.ipynb and then "
                "notebooks/02_evaluate.ipynb, or `morl study`."
            )
        study = cls(
            Profile.model_validate(upgrade.without_default_key(read_json(path))), path.parent
        )
        if not study.evaluated_tasks():
            unpaid = study.unpaid(study.profile.tasks)
            state = f"has no run's scores.{unpaid}" if unpaid else "has lost its scores."
            raise FileNotFoundError(f"{folder} {state} Run `morl study` again.")
        return study

    def as_last_evaluated(self) -> Self | None:
        with suppress(FileNotFoundError, ValueError):
            return self.evaluated(self.folder)
        return None

    # Its rows, which are its runs and its baselines, and the folder of each.

    def grid(self) -> list[Run]:
        """All the runs, seed by seed, so that a study cut short still covers every method."""
        profile = self.profile
        return [
            Run(task, entry, seed)
            for seed in profile.seeds
            for task in profile.tasks
            for entry in profile.entries(task)
        ]

    def run(self, task: str, method: str, seed: int, learner: str = "sql") -> Run:
        """One run, inside the grid or not. `method` may also name one of the profile's variants."""
        check_choice("task", task, self.profile.tasks)
        if not is_path(learner):
            check_choice("learner", learner, LEARNERS)
        listed = {e.unique_label: e for e in self.profile.entries(task) if e.learner == learner}
        if not is_path(method):
            check_choice("method", method, dict.fromkeys([*NAMED, *listed]))
        entry = listed.get(method)
        if not entry:
            plain = Entry(method=method, learner=learner)
            entry = listed.get(plain.label, plain)
            values = [name for name, each in listed.items() if each.label == entry.label != name]
            if values:
                raise ValueError(f"{method!r} is a sweep. As the method, give one of {values}.")
        return Run(task, entry, check_integer("seed", seed, 0))

    def reported(self, finished: Iterable[Run]) -> list[Run]:
        """Those of the `finished` runs that meet test inputs: of a sweep, only the best value's.

        That is the value whose seeds meet the floors most often, and then have the highest mean
        product on validation. A sweep has no best until all its runs are finished.
        """
        finished = list(finished)

        def merit(runs: list[Run]) -> tuple[int, float]:
            met = sum(self.summary(run)["floors_met"] for run in runs)
            return met, sum(map(self.validation_product, runs))

        left_out: set[Run] = set()
        for values in self.sweeps():
            runs = {run for seeds in values for run in seeds}
            left_out |= runs.difference(max(values, key=merit) if runs <= set(finished) else [])
        return [run for run in finished if run not in left_out]

    def sweeps(self) -> list[list[list[Run]]]:
        """For each sweep on each task, the runs of each of its values."""
        profile = self.profile
        return [
            [[Run(task, variant, seed) for seed in profile.seeds] for variant in entry.variants()]
            for entry in profile.runs
            for task in profile.tasks
            if entry.sweep and entry.covers(task)
        ]

    def path(self, run: Run) -> Path:
        return self.folder / str(run)

    def baselines(self, task: str) -> list[Baseline]:
        settings = self.profile.tasks[task]
        rows = [Baseline(task, "no prompt", "")]
        for number, instruction in enumerate(settings.instructions(), 1):
            label = "plain instruction" if number == 1 else f"instruction {number}"
            rows.append(Baseline(task, label, instruction))
        if any(entry.has_policy for entry in self.profile.entries(task)):
            rows += [Baseline(task, "untrained policy", seed=seed) for seed in self.profile.seeds]
        for kind, prompts in {
            "published": settings.published_prompts,
            "prompt": settings.other_prompts,
        }.items():
            rows += [Baseline(task, f"{kind}: {name}", text) for name, text in prompts.items()]
        if settings.copy_baseline:
            rows.append(Baseline(task, "copy the input"))
        for name, prefix in settings.copy_prefixes.items():
            rows.append(Baseline(task, f"copy after: {name}", prefix=prefix))
        if settings.constant_output is not None or settings.can_seek_constant():
            rows.append(Baseline(task, CONSTANT))
        return rows

    def settings(self, row: Run | Baseline) -> TaskSettings:
        settings = self.profile.tasks[row.task]
        return settings.transferred() if isinstance(row, Baseline) and row.transfer else settings

    def evaluation_path(self, row: Run | Baseline) -> Path:
        return self.path(row) / "evaluation" if isinstance(row, Run) else self.folder / str(row)

    # Training, which reads the data and loads models.

    def splits(self, task: str) -> dict[str, pd.DataFrame]:
        """The task's train, validation and test inputs."""
        if task not in self._splits:
            self._splits[task] = self.profile.tasks[task].splits(self.is_balanced(task))
        return self._splits[task]

    def is_balanced(self, task: str) -> bool:
        """Whether the split is stratified by label. Only the first entry decides that."""
        first = self.profile.entries(task)[:1]
        return any(self.profile.learner(entry).balances_labels for entry in first)

    def scorer(self, row: Run | Baseline) -> Task:
        """A row's task as it is reported."""
        return self.settings(row).task().for_data(*self.splits(row.task).values())

    def learner(self, run: Run, step: Step = None) -> Learner:
        """A run's learner. If that trains a policy, it takes `step` unless it names its own."""
        settings = self.profile.tasks[run.task]
        goal = run.entry.goal(list(settings.rewards))
        learner = self.profile.learner(run.entry).for_goal(goal, settings.instructions())
        if step and run.entry.has_policy and not vars(learner)["step"]:
            return learner.model_copy(update={"step": step})
        return learner

    def job(self, run: Run) -> Job:
        settings = self.profile.tasks[run.task]
        entry = run.entry
        # A run numbers its inputs from 0, whatever their rows in a file.
        splits = self.splits(run.task)
        train = splits["train"].assign(row=range(len(splits["train"])))
        validation = splits["validation"].assign(row=range(len(splits["validation"])))
        task = settings.training_task(entry.training_rewards).for_data(train, validation)
        learner = self.learner(run)
        groups = groups_for(task, None, train, validation)
        max_cost = entry.max_cost or self.profile.max_cost
        is_free = not hosted((learner.models() | task.models()).values())
        if is_free and any(each.paid_models() for each in self.profile.tasks.values()):
            max_cost = None  # it is meant for the evaluation, or for another task
        return build_job(
            learner,
            task,
            [*settings.starting_prompts, *entry.starting_prompts],
            settings.instructions(),
            validate_instructions=False,
            train=train,
            validation=validation,
            goal=replace(entry.goal(list(task.rewards)), groups=groups),
            max_samples=self.profile.budget(entry),
            seed=run.seed,
            max_cost=max_cost,
            folder=self.path(run),
            format_1_data=partial(self.format_1_data, run.task) if settings.data else None,
        )

    def stored_job(self, run: Run) -> Job:
        """A run's job, with its rows as they were read when it began."""
        unread = Study(self.profile, self.folder)
        return upgrade.as_read_then(self.job(run), partial(unread.job, run))

    def format_1_data(self, task: str) -> dict[str, str]:
        """The checksums that format 1 stored of a task's training and validation rows."""
        settings = self.profile.tasks[task]
        splits = upgrade.study_splits(
            settings.read_files(), settings.task(), self.is_balanced(task)
        )
        train = settings.short(splits["train"])
        return {"train": checksum(train), "validation": checksum(splits["validation"])}

    def status(
        self, run: Run, step: Step = None, any_edit: bool = False, rescore: bool = False
    ) -> Status:
        """How far a run has got. Raises `FileExistsError` if its folder has other settings.

        `any_edit` also accepts a run that was trained with edited code, as evaluation does.
        `rescore` also calls the user's rewards, to see whether they repeat a finished run's scores.
        """
        training = Training(self.stored_job(run), self.learner(run, step))
        if any_edit:
            training.params["edits"] = self.edits(run)
        status = training.stored().status
        if rescore and status == "finished" and self.has_own_rewards(run.task):
            training.check_scores(load_run(self.path(run)), self.path(run))
        return status

    def has_own_rewards(self, task: str) -> bool:
        return bool(functions_in(self.profile.tasks[task].task().describe()["rewards"]))

    def forget_baselines(self, task: str) -> None:
        """When a run is replaced, a user's reward may have changed where no checksum shows it."""
        if self.has_own_rewards(task):
            for row in [*self.baselines(task), *self.transfers(task)]:
                self.forget_evaluation(row)

    def train(
        self, run: Run, callback: Callback | None = None, overwrite: bool = False, step: Step = None
    ) -> Result:
        """Train a run from where it stopped, or return it if it is finished.

        `step` is your version of `morl_lib.sql.step`. A run of any other version is refused.
        """
        callbacks = [callback, imported(self.profile.callback) if self.profile.callback else None]

        def call_each(history: pd.DataFrame) -> None:
            history.attrs |= {"run": str(run), "task": run.task, "method": run.entry.unique_label}
            for each in filter(None, callbacks):
                each(history)

        overwrite = check_flag("overwrite", overwrite)
        if overwrite:
            self.forget_baselines(run.task)
        callback = call_each if any(callbacks) else None
        job = self.job(run) if overwrite else self.stored_job(run)
        training = Training(job, self.learner(run, step))
        return training.run(self.profile.checkpoint_seconds, callback, overwrite)

    def spending(
        self, task: str, folder: Path, max_cost: float | None = None
    ) -> AbstractContextManager[None]:
        """Caps a task's requests outside training, and keeps their replies and cost in `folder`."""
        paid = self.profile.tasks[task].paid_models()
        if max_cost and paid:
            check_prices(paid)
        return costs.spending(folder, max_cost or self.profile.cap(task), bool(paid))

    def untrained_policy(self, task: str, seed: int) -> Policy:
        """The policy that a task's `sql` runs start from. Without any, it has no shortlist."""
        entries = [entry for entry in self.profile.entries(task) if entry.has_policy]
        if not entries:
            return self.profile.sql.new_policy(seed)
        train = self.splits(task)["train"]
        training = self.profile.tasks[task].training_task().for_data(train)
        folder = self.folder / str(Baseline(task, "untrained policy"))
        budget = max(map(self.profile.budget, entries))
        return self.profile.sql.untrained_policy(training, train, seed, budget, folder)

    # What is saved. Nothing from here on loads a model or reads the data.

    def summary(self, run: Run) -> dict[str, Any]:
        return dict(read_json(self.path(run) / "result.json"))

    def edits(self, run: Run) -> dict[str, Any]:
        """The edited code that a run was trained with, by name."""
        with suppress(FileNotFoundError, DamagedFile):
            return dict(read_json(self.path(run) / "params.json").get("edits", {}))
        return {}

    def history(self, run: Run) -> pd.DataFrame:
        return read_table(self.path(run) / "history.parquet")

    def best_prompt(self, run: Run) -> Prompt:
        return Prompt.restored(upgrade.read(self.path(run) / "result.json")["best"])

    def validation_product(self, run: Run) -> float:
        checks = self.history(run).query("split == 'validation'")
        chosen = checks["prompt"] == self.summary(run)["best_prompt"]
        return float(checks.loc[chosen, "product"].max())

    def is_evaluated(self, row: Run | Baseline) -> bool:
        return (self.evaluation_path(row) / "evaluation.json").is_file()

    def forget_evaluation(self, row: Run | Baseline) -> None:
        """Leave a row out of the tables until it is evaluated again."""
        (self.evaluation_path(row) / "evaluation.json").unlink(missing_ok=True)

    def evaluation_summary(self, row: Run | Baseline) -> dict[str, Any]:
        return dict(read_json(self.evaluation_path(row) / "evaluation.json"))

    def evaluated_runs(self, task: str) -> list[Run]:
        runs = [run for run in self.grid() if run.task == task and self.is_evaluated(run)]
        return [run._replace(edit=edits.tag(self.edits(run))) for run in runs]

    def evaluated_tasks(self) -> list[str]:
        evaluated = {run.task for run in self.grid() if self.is_evaluated(run)}
        return [task for task in self.profile.tasks if task in evaluated]

    def title(self, task: str) -> str:
        """How a caption opens."""
        return f"{task.capitalize()}, profile {self.profile.name}"

    def families(self) -> dict[str, list[str]]:
        """The evaluated tasks, with the splits `<name>-<number>` of one task under that name."""
        tasks = self.profile.tasks
        families: dict[str, list[str]] = {}
        for task in self.evaluated_tasks():
            name = re.sub(r"-\d+$", "", task)
            splits = [other for other in tasks if re.fullmatch(rf"{re.escape(name)}-\d+", other)]
            is_alike = all(tasks[other].rewards == tasks[task].rewards for other in splits)
            is_split = len(splits) > 1 and is_alike and name not in tasks
            families.setdefault(name if is_split else task, []).append(task)
        return families

    def headline(self, task: str) -> str:
        """The measure that ranks a task's prompts: the product, or else its only reward."""
        names = list(self.profile.tasks[task].rewards)
        return names[0] if len(names) == 1 else "product"

    def missing_runs(self) -> list[Run]:
        """The runs that the tables lack, other than those of a sweep's rejected values."""
        rejected: set[Run] = set()
        for values in self.sweeps():
            if any(self.is_evaluated(run) for runs in values for run in runs):
                untested = (runs for runs in values if not any(map(self.is_evaluated, runs)))
                rejected.update(*untested)
        return [run for run in self.grid() if not (self.is_evaluated(run) or run in rejected)]

    def missing(self, name: str) -> str:
        """A sentence on the missing runs of a task or family, and of tasks with no tables."""
        others = set(self.evaluated_tasks()) - {name, *self.families().get(name, [])}
        runs = [str(run) for run in self.missing_runs() if run.task not in others]
        sentence = f" Missing runs: {', '.join(runs)}." if runs else ""
        return sentence + self.unpaid([task for task in self.profile.tasks if task not in others])

    def unpaid(self, tasks: Iterable[str]) -> str:
        """A sentence on the rows of some tasks that have no scores, since they reached the cap."""
        rows: list[Run | Baseline] = []
        for task in tasks:
            rows += [run for run in self.grid() if run.task == task]
            rows += [*self.baselines(task), *self.transfers(task)]
        missing = [row for row in rows if not self.is_evaluated(row)]
        names = [str(row) for row in missing if costs.ran_out(self.evaluation_path(row))]
        if not names:
            return ""
        return f" Left out, since scoring each costs more than max_cost: {', '.join(names)}."

    def rows(self, task: str) -> list[Run | Baseline]:
        """A task's evaluated runs and baselines."""
        return [*self.evaluated_runs(task), *filter(self.is_evaluated, self.baselines(task))]

    def frame(self, read: Callable[[Any], pd.DataFrame], task: str | None = None) -> pd.DataFrame:
        """What `read` gives for each run and baseline, under an index of task, method and seed."""
        tasks = [task] if task else self.evaluated_tasks()
        parts = {
            (row.task, row.label, "" if row.seed is None else str(row.seed)): read(row)
            for each in tasks
            for row in self.rows(each)
        }
        return pd.concat(parts, names=INDEX)[interleaved(parts.values())]

    def rewards(self, split: str, task: str | None = None) -> pd.DataFrame:
        """A row for each output, with a column for each reward, on 0-1. It is indexed by `INDEX`.

        A reward that a task lacks is NaN. Only runs have splits other than "test".
        """

        def read(row: Run | Baseline) -> pd.DataFrame:
            return self.scores(row, split)[list(self.settings(row).rewards)]

        return self.frame(read, task)

    def audits(self, task: str) -> pd.DataFrame:
        """The signs of gaming and any second opinions, row for row with the test `rewards`."""
        return self.frame(lambda row: self.saved(row, "audit").set_index("row"), task)

    def earned(self) -> pd.Series:
        """Each test output's earned product, row for row with the test `rewards`, or else NaN."""
        checks = self.frame(lambda row: self.saved(row, "audit").set_index("row").filter([EARNED]))
        return checks.reindex(columns=[EARNED])[EARNED]

    def gaming(self, row: Run | Baseline) -> str:
        """What most of a row's test outputs are, if they are "copies" or the "same" as others."""
        shares = self.saved(row, "audit").mean()
        if shares.get("keeps", shares["copy"]) > MOST_GAMED:
            return "copies"
        # An audit from before 0.3 does not know whether references recur, as labels do.
        has_references = bool({"recalls", "corpus_bleu"} & self.evaluation_summary(row).keys())
        ignoring = shares.get(IGNORES_INPUT, 0 if has_references else shares["same"])
        return "same" if ignoring + shares["blank"] > MOST_GAMED else ""

    def text_measures(self) -> pd.DataFrame:
        """What was measured on each seed's texts: corpus BLEU, or the worst label's recall."""

        def read(row: Run | Baseline) -> pd.DataFrame:
            summary = self.evaluation_summary(row)
            recalls = [100 * recall for recall in summary.get("recalls", {}).values()]
            worst = min(recalls, default=None)
            return pd.DataFrame({"corpus BLEU": [summary.get("corpus_bleu")], "worst label": worst})

        return self.frame(read).droplevel("row").astype(float).dropna(axis=1, how="all")

    def rival(self, task: str) -> Baseline | None:
        """The baseline to beat: the best published prompt, or else the instruction, or no prompt.

        It is None if none of those has scores.
        """
        fixed = [baseline for baseline in self.baselines(task) if baseline.prompt is not None]
        published = [baseline for baseline in fixed if baseline.label.startswith("published")]
        plain = fixed[1 : 1 + len(self.profile.tasks[task].instructions())]
        for kind in (published, plain, fixed[:1]):
            scored = list(filter(self.is_evaluated, kind))
            if scored:
                return max(scored, key=lambda row: self.scores(row, "test")["product"].mean())
        return None

    def scores(self, row: Run | Baseline, split: str, by: str = "row") -> pd.DataFrame:
        """The saved rewards of each output, with their product and average, indexed by `by`."""
        scores = self.saved(row, "scores").set_index(by)
        return objectives(scores[scores["split"] == split], list(self.settings(row).rewards))

    def saved(self, row: Run | Baseline, name: str) -> pd.DataFrame:
        path = self.evaluation_path(row) / f"{name}.parquet"
        status = path.stat()
        return read_version(path, (status.st_ino, status.st_mtime_ns, status.st_size)).copy()

    def best_runs(self, task: str) -> dict[str, Run]:
        """Each learner's run with the highest validation product, of those that are not gamed."""
        runs = [run for run in self.evaluated_runs(task) if not self.gaming(run)]
        ranked = sorted(runs, key=self.validation_product)
        return {run.entry.learner_name: run for run in ranked}

    def transfers(self, task: str) -> list[Baseline]:
        """Each learner's best prompt and the fixed ones, if the task has a `transfer_model`."""
        if self.profile.tasks[task].transfer_model is None:
            return []
        best = {name: self.best_prompt(r) for name, r in self.best_runs(task).items()}
        names = [name for name in dict.fromkeys([*LEARNERS, *sorted(best)]) if name in best]
        rows = [Baseline(task, f"best of {name}", best[name]) for name in names]
        rows += [baseline for baseline in self.baselines(task) if baseline.prompt is not None]
        return [row._replace(transfer=True) for row in rows]


@lru_cache(KEPT_TABLES)
def read_version(path: Path, version: tuple[int, ...]) -> pd.DataFrame:
    """A table, which is read again only if its `version` is new."""
    return read_table(path)


def interleaved(orders: Iterable[Iterable[str]]) -> list[str]:
    """Every name once, each after the names that come before it in its own order."""
    merged: list[str] = []
    for order in orders:
        place = 0
        for name in order:
            if name not in merged:
                merged.insert(place, name)
            place = merged.index(name) + 1
    return merged
