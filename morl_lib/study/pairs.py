"""Each row of Table 1 against each other one."""

from itertools import combinations

import pandas as pd

from morl_lib.runs.show.text import Table
from morl_lib.study.findings import Comparison, Finding, measured
from morl_lib.study.questions import about_headlines
from morl_lib.study.study import Study
from morl_lib.study.tables import called


class Pairs(Finding):
    """The comparisons of all the pairs of rows on one task."""

    def answer(self) -> str:
        decided = sum(each.result in ("higher", "lower") for each in self.comparisons)
        return f"{decided} of {len(self.comparisons)} pairs differ by more than their 95% interval."

    def matrix(self) -> Table:
        labels = list(dict.fromkeys(name for c in self.comparisons for name in (c.first, c.second)))
        cells = pd.DataFrame("", labels, labels)
        for each in self.comparisons:
            mark = "*" if each.result in ("higher", "lower") else ""
            cells.loc[each.first, each.second] = f"{each.gap.value:+.1f}{mark}"
            cells.loc[each.second, each.first] = f"{-each.gap.value:+.1f}{mark}"
        cells.columns = [str(number) for number in range(1, len(labels) + 1)]
        cells.insert(0, "row", [f"{number}. {label}" for number, label in enumerate(labels, 1)])
        measure = called(self.comparisons[0].measure)
        caption = f"Each row's {measure} less each column's. A star marks an interval without 0."
        return Table(cells, caption)

    def _repr_html_(self) -> str:
        intervals = (
            f"<details><summary>Every interval</summary>{self.table()._repr_html_()}</details>"
        )
        return self.heading() + self.matrix()._repr_html_() + intervals


def pairs(study: Study) -> list[Pairs]:
    return [task_pairs(study, task) for task in study.evaluated_tasks()]


def task_pairs(study: Study, task: str) -> Pairs:
    headline = study.headline(task)
    scores = {}
    for label, rows in study.groups(task).items():
        values = measured(study, rows, headline)
        scores[label] = values.ravel() if len(rows) == 1 else values
    comparisons = [
        Comparison(task, headline, first, second).of(scores[first], scores[second])
        for first, second in combinations(scores, 2)
    ]
    caption = (
        f"{about_headlines(study, [task])} Intervals are over inputs and seeds, but leave out the "
        "luck of a row's only seed. They are not corrected for their number, so about one in "
        "twenty misses."
    )
    return Pairs(f"Each row against each other one, on {task}", caption, comparisons)
