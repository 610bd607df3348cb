"""A finding is a claim or a question, with the comparisons between rows that bear on it."""

import html
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pandas as pd

from morl_lib.runs.intervals import Estimate, difference
from morl_lib.runs.show.text import NO_MATHS, Table

WEAKEST = "weakest objective"
ALPHA = 0.025  # one-sided, as at one end of a 95% interval


class Comparison(NamedTuple):
    """Whether the `first` is higher than the `second`."""

    task: str
    measure: str
    first: str
    second: str
    first_value: float = np.nan
    second_value: float = np.nan
    gap: Estimate = Estimate(np.nan)
    decisive: bool = True

    @property
    def result(self) -> str:
        if np.isnan(self.gap.value):
            return "not measured"
        return "higher" if self.gap.low > 0 else "lower" if self.gap.high < 0 else "undecided"

    def of(self, first: np.ndarray, second: np.ndarray, *, paired: bool = False) -> "Comparison":
        """Fill in the figures, from values in the shapes that `difference` takes.

        `paired` means that both sides come from the same runs, so the runs' variance cancels.
        """
        if not (first.size and second.size):
            return self
        gap = difference(first - second, 0 * first[0]) if paired else difference(first, second)
        return self._replace(first_value=first.mean(), second_value=second.mean(), gap=gap)


def compare_rows(
    by_input: pd.DataFrame, task: str, measure: str, first: str, second: str
) -> Comparison:
    """Compare two rows of Table 1, given each measure by task, method, seed and input."""
    sides = (values_of(by_input, task, measure, method) for method in (first, second))
    return Comparison(task, measure, first, second).of(*sides)


def values_of(by_input: pd.DataFrame, task: str, measure: str, method: str) -> np.ndarray:
    """One row's measure as `[seeds, inputs]`, or as `[inputs]` for a baseline that has no seed."""
    keys = by_input.index
    is_wanted = keys.isin([task], level="task") & keys.isin([method], level="method")
    if not is_wanted.any():
        return np.empty(0)
    values = by_input.loc[is_wanted, measure].unstack("row")
    return values.to_numpy()[0] if "" in values.index.unique("seed") else values.to_numpy()


@dataclass(frozen=True)
class Finding:
    title: str
    caption: str
    comparisons: list[Comparison]

    def answer(self) -> str:
        """A claim's verdict. A question has none."""
        return ""

    def values(self) -> pd.DataFrame:
        rows = pd.DataFrame(self.comparisons).drop(columns="gap")
        gaps = pd.DataFrame([each.gap for each in self.comparisons]).drop(columns="p_lower")
        results = [each.result for each in self.comparisons]
        return rows.join(gaps.rename(columns={"value": "difference"})).assign(result=results)

    def table(self) -> Table:
        def cells(each: Comparison) -> list[str]:
            if each.result == "not measured":
                return [each.first, each.second, ""]
            first, second = each.first_value, each.second_value
            gap = each.gap.text("+.1f", " to ")
            return [f"{each.first}, {first:.1f}", f"{each.second}, {second:.1f}", gap]

        rows = [
            [
                each.task,
                each.measure,
                *cells(each),
                each.result if each.decisive else f"{each.result} *",
            ]
            for each in self.comparisons
        ]
        columns = ["task", "measure", "first", "second", "difference", "the first is"]
        return Table(pd.DataFrame(rows, columns=columns), self.caption)

    def __repr__(self) -> str:
        return "\n".join(filter(None, [self.title, self.answer(), repr(self.table())]))

    def heading(self) -> str:
        title, answer = html.escape(self.title), html.escape(self.answer())
        return f'<section class="{NO_MATHS}"><h3>{title}</h3><p><b>{answer}</b></p></section>'

    def _repr_html_(self) -> str:
        return self.heading() + self.table()._repr_html_()


class Claim(Finding):
    """A claim holds if the first is higher in all of its decisive comparisons."""

    def verdict(self) -> str:
        """Supported, undecided or contradicted. The last uses Bonferroni's correction."""
        decisive = [each for each in self.comparisons if each.decisive]
        if any(each.gap.p_lower < ALPHA / len(decisive) for each in decisive):
            return "contradicted"
        return "supported" if all(each.result == "higher" for each in decisive) else "undecided"

    def answer(self) -> str:
        return " ".join([f"{self.verdict().capitalize()}.", *self.limits()])

    def limits(self) -> list[str]:
        """For the undecided comparisons, the largest difference that their intervals allow."""
        rows = super().values().query("decisive and result == 'undecided'")
        return [
            f"On {task}, the intervals rule out a difference in the {measure} of more than "
            f"{max(-part['low'].min(), part['high'].max()):.1f} where they are undecided."
            for (task, measure), part in rows.groupby(["task", "measure"], sort=False)
            if part["low"].notna().all()
        ]

    def values(self) -> pd.DataFrame:
        return super().values().assign(verdict=self.verdict())
