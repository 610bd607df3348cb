"""What a study's folder holds: its runs' summaries, and the scores of each row."""

from typing import Any

import pandas as pd

from morl_lib.base.storage import read_json
from morl_lib.run.folder import read_table
from morl_lib.run.learners import LEARNERS
from morl_lib.study.layout import Baseline, Layout, Run
from morl_lib.task import objectives


class Saved(Layout):
    """Nothing here loads a model or reads the data."""

    def summary(self, run: Run) -> dict[str, Any]:
        return dict(read_json(self.path(run) / "result.json"))

    def validation_product(self, run: Run) -> float:
        checks = read_table(self.path(run) / "history.parquet").query("split == 'validation'")
        chosen = checks["prompt"] == self.summary(run)["best_prompt"]
        return float(checks.loc[chosen, "product"].max())

    def is_evaluated(self, row: Run | Baseline) -> bool:
        return (self.evaluation_path(row) / "evaluation.json").is_file()

    def evaluation_summary(self, row: Run | Baseline) -> dict[str, Any]:
        return dict(read_json(self.evaluation_path(row) / "evaluation.json"))

    def evaluated_runs(self, task: str) -> list[Run]:
        return [run for run in self.grid() if run.task == task and self.is_evaluated(run)]

    def evaluated_tasks(self) -> list[str]:
        return [task for task in self.profile.tasks if self.evaluated_runs(task)]

    def missing_runs(self) -> list[Run]:
        return [run for run in self.grid() if not self.is_evaluated(run)]

    def missing(self, task: str) -> str:
        """A sentence on the runs that a task's tables lack, and on tasks that have no tables."""
        others = set(self.evaluated_tasks()) - {task}
        runs = [str(run) for run in self.missing_runs() if run.task not in others]
        return f" Missing runs: {', '.join(runs)}." if runs else ""

    def groups(self, task: str) -> dict[str, list[Run | Baseline]]:
        """The evaluated seeds of each row of Table 1."""
        groups: dict[str, list[Run | Baseline]] = {}
        rows: list[Run | Baseline] = [*self.evaluated_runs(task), *self.baselines(task)]
        for row in filter(self.is_evaluated, rows):
            groups.setdefault(row.label, []).append(row)
        return groups

    def rival(self, task: str) -> Baseline:
        """The baseline to beat: the best published prompt, or else the instruction, or none."""
        fixed = [baseline for baseline in self.baselines(task) if baseline.prompt is not None]
        published = [baseline for baseline in fixed if baseline.label.startswith("published")]
        plain = fixed[1 : 1 + len(self.profile.tasks[task].instructions())]
        return max(
            published or plain or fixed[:1],
            key=lambda baseline: self.scores(baseline, "test")["product"].mean(),
        )

    def audit(self, row: Run | Baseline) -> pd.DataFrame:
        """The audit of each test output, row for row with its scores."""
        return self.saved(row, "audit").set_index("row")

    def scores(self, row: Run | Baseline, split: str, by: str = "row") -> pd.DataFrame:
        """The saved rewards of each output, with their product and average, indexed by `by`."""
        scores = self.saved(row, "scores").set_index(by)
        return objectives(scores[scores["split"] == split], list(self.settings(row).rewards))

    def saved(self, row: Run | Baseline, name: str) -> pd.DataFrame:
        return read_table(self.evaluation_path(row) / f"{name}.parquet")

    def best_runs(self, task: str) -> dict[str, Run]:
        """Each learner's run with the highest validation product."""
        ranked = sorted(self.evaluated_runs(task), key=self.validation_product)
        return {run.entry.learner_name: run for run in ranked}

    def transfers(self, task: str) -> list[Baseline]:
        """Each learner's best prompt and the fixed ones, if the task has a `transfer_model`."""
        if self.profile.tasks[task].transfer_model is None:
            return []
        best = {name: self.summary(r)["best_prompt"] for name, r in self.best_runs(task).items()}
        names = [name for name in dict.fromkeys([*LEARNERS, *sorted(best)]) if name in best]
        rows = [Baseline(task, f"best of {name}", best[name]) for name in names]
        rows += [baseline for baseline in self.baselines(task) if baseline.prompt is not None]
        return [row._replace(transfer=True) for row in rows]
