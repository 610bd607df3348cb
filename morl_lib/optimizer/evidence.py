"""What `compare` returns: scores, with the evidence for and against them."""

import re
from typing import Any

import numpy as np
import pandas as pd

from morl_lib.rewards.guards import signs
from morl_lib.rewards.overlap import Exact
from morl_lib.runs.earned import EARNED
from morl_lib.runs.groups import Groups
from morl_lib.runs.intervals import Estimate, bounded_mean
from morl_lib.runs.layout import fill_fields
from morl_lib.runs.ledger import USAGE
from morl_lib.runs.prompt import as_prompt
from morl_lib.runs.rows import has_labels, key_of, references_of, row_keys
from morl_lib.runs.show.text import Table, brief, quote
from morl_lib.runs.task import DETAILS, TEXT_COLUMNS, TOKENS, Task, mean_scores, objectives

COMMONEST = "always the commonest"
SHOWN = 4  # inputs, in a notebook


class Evidence:
    """Prompts' scores on the same rows and seeds, from 0 to 1. The last prompt is the baseline.

    Attributes:
        outputs: A row for each output, prompt by prompt, with its texts, its rewards and the
            other columns of its row.
        tokens: For each prompt, the mean number of tokens that the model read for an input.
        usage: For the model and any judge: requests, tokens, and dollars.
    """

    def __init__(
        self,
        prompts: list[str],
        task: Task,
        scored: pd.DataFrame,
        table: pd.DataFrame,
        others: pd.DataFrame,
        groups: Groups | None,
        best_of: int,
        usage: dict[str, Any],
    ) -> None:
        self.prompts = prompts
        self.names = list(task.rewards)
        self.exact = next((r for r in task.rewards.values() if isinstance(r, Exact)), Exact())
        self.references = dict(zip(table["row"], references_of(table) or [], strict=False))
        others = others.rename(columns={name: f"{name} in the data" for name in [*scored, EARNED]})
        self.outputs = scored.drop(columns=DETAILS).join(others, on="row")
        self.groups = groups
        self.group_numbers = groups.numbers(table) if groups else None
        self.tokens = scored[TOKENS].to_numpy().reshape(len(prompts), -1).mean(1)
        self.keys = row_keys(table).to_numpy()
        self.has_labels = has_labels(table)
        self.best_of = best_of
        self.usage = pd.DataFrame.from_dict(usage, orient="index")[USAGE].rename_axis("role")

    def parts(self) -> list[pd.DataFrame]:
        size = len(self.outputs) // len(self.prompts)
        return [self.outputs[i : i + size] for i in range(0, len(self.outputs), size)]

    @property
    def scores(self) -> pd.DataFrame:
        """Each prompt's mean rewards, `product`, `average`, any `earned product` and groups'."""
        scores = mean_scores(self.prompts, self.outputs, self.names)
        earned = pd.DataFrame([part.filter([EARNED]).mean() for part in self.parts()])
        by_group = pd.DataFrame([self.by_row(part).mean() for part in self.parts()])
        return scores.join(earned).join(by_group[self.group_measures()])

    def group_measures(self) -> list[str]:
        names = self.names if len(self.names) == 1 else [*self.names, "product"]
        return self.groups.by_group(names) if self.groups else []

    def by_row(self, part: pd.DataFrame) -> pd.DataFrame:
        """One prompt's means on each row. A group's measure is NaN on the rows of other groups."""
        means = objectives(part, self.names).groupby(part["row"]).mean()
        columns = [means]
        for number, group in enumerate(self.groups.names if self.groups else []):
            columns.append(means[self.group_numbers == number].add_suffix(f": {group}"))
        return pd.concat(columns, axis=1)[[*means, *self.group_measures()]]

    @property
    def gains(self) -> pd.DataFrame:
        """Each mean minus the baseline's, with a 95% paired interval over distinct rows."""
        *means, baseline = map(self.by_row, self.parts())
        rows = []
        for prompt, own in zip(self.prompts, means, strict=False):
            by_key = (own - baseline).groupby(self.keys)
            copies = by_key.count()
            for name, gaps in by_key.mean().items():
                has = copies[name] > 0
                gain = bounded_mean(gaps[has].to_numpy(), -1, copies[name][has].to_numpy())
                rows.append((str(prompt), name, gain.value, gain.low, gain.high))
        return pd.DataFrame(rows, columns=["prompt", "measure", "gain", "low", "high"])

    @property
    def audit(self) -> pd.DataFrame:
        """The share of each prompt's outputs that shows each sign of gaming."""
        shares = pd.DataFrame([signs(part).mean() for part in self.parts()])
        return self.scores[["prompt"]].join(shares)

    @property
    def accuracy(self) -> pd.DataFrame | None:
        """Each prompt's accuracy for each label, or None if the references are not labels."""
        if not self.has_labels:
            return None
        right = [self.is_right(part).groupby(part["reference"]).mean() for part in self.parts()]
        return pd.DataFrame(right, index=pd.Index(self.scores["prompt"], name="prompt"))

    @property
    def labels(self) -> pd.DataFrame | None:
        """Each prompt's `precision`, `recall` and `F1` for each label, or None without labels.

        The last rows are for a baseline with no model, which always gives the commonest label.
        """
        if not self.has_labels:
            return None
        first = self.parts()[0]
        commonest = first.assign(output=first["reference"].mode()[0])
        names = [*map(str, self.prompts), COMMONEST]
        tables = map(self.label_scores, [*self.parts(), commonest])
        return pd.concat(tables, keys=names, names=["prompt", "label"]).reset_index()

    def label_scores(self, outputs: pd.DataFrame) -> pd.DataFrame:
        by_label = self.is_right(outputs).groupby(outputs["reference"])
        texts = outputs["output"].tolist()
        precision = {}
        for label, _ in by_label:
            gives_it = np.array(self.exact(texts, [], [label] * len(texts)), bool)
            precision[label] = self.is_right(outputs[gives_it]).mean() if gives_it.any() else np.nan
        table = pd.DataFrame({"precision": precision, "recall": by_label.mean()})
        harmonic = 2 / (1 / table["precision"] + 1 / table["recall"])
        return table.assign(
            F1=harmonic.fillna(0), rows=by_label.size() * len(self.keys) // len(texts)
        )

    def is_right(self, outputs: pd.DataFrame) -> pd.Series:
        """Whether each output is its reference, by the task's own `exact` reward if it has one."""
        references: Any = [self.references[row] for row in outputs["row"]]
        return pd.Series(self.exact(outputs["output"].tolist(), [], references), outputs.index)

    def tables(self) -> list[Table]:
        numbers = np.arange(len(self.prompts)) + 1

        def numbered(rows: pd.DataFrame, caption: str) -> Table:
            rows = rows.reset_index(drop=True)
            rows.insert(0, "#", numbers[: len(rows)], allow_duplicates=True)
            return Table(rows, caption, decimals=3)

        measures = self.names if len(self.names) == 1 else [*self.names, "product", "average"]
        scores = self.scores.filter([*measures, EARNED])
        scores.insert(0, "prompt", list(map(brief, self.prompts)))
        scores.insert(len(scores.columns), "tokens", self.tokens.round().astype(int), True)
        caption = f"Means over {len(self.keys)} rows."
        if self.best_of > 1:
            caption += (
                f" Each output is the best of {self.best_of} by these same rewards, which inflates"
                f" the scores and takes {self.best_of} times the work."
            )
        tables = [numbered(scores, caption)]
        if len(self.prompts) > 1:
            gains = self.gains[self.gains["measure"].isin(measures)]
            texts = [Estimate(*row).text("+.3f", " to ") for row in gains.to_numpy()[:, 2:]]
            cells = pd.DataFrame(np.reshape(texts, (-1, len(measures))), columns=measures)
            caption = (
                f"Gains over prompt {numbers[-1]}. A 95% interval that holds 0 decides nothing."
            )
            tables.append(numbered(cells, caption))
        audit = self.audit.drop(columns="prompt")
        if self.groups:
            by_group = self.scores[self.group_measures()].T.set_axis(numbers, axis=1)
            by_group = by_group.add_prefix("prompt ").reset_index(names="mean")
            tables.append(Table(by_group, "Means in each group.", decimals=3))
        labels = self.labels
        if labels is not None:
            called = [*map(str, numbers), COMMONEST]
            labels["prompt"] = np.repeat(called, len(labels) // len(called))
            labels["label"] = labels["label"].map(quote)
            caption = "For each label. Its recall is the share of its rows that were right."
            tables.append(Table(labels, caption, decimals=3))
            audit = audit.drop(columns=["same", "opening"])  # labels are meant to recur
        tables.append(numbered(audit, "The share of outputs with each sign of gaming."))
        firsts = [part.drop_duplicates("row")[:SHOWN].reset_index() for part in self.parts()]
        shown = firsts[0].filter(TEXT_COLUMNS[:-1])
        for number, part in zip(numbers, firsts, strict=True):
            shown[f"output {number}"] = part["output"]
        return [
            *tables,
            Table(shown.map(quote), "The first outputs. The attribute outputs has them all."),
        ]

    def __repr__(self) -> str:
        return "\n\n".join(map(repr, self.tables()))

    def _repr_html_(self) -> str:
        return "".join(table._repr_html_() for table in self.tables())


def best_of_each(scored: pd.DataFrame, best_of: int, names: list[str]) -> pd.DataFrame:
    """The best of every `best_of` consecutive outputs, by product, with ties broken by average."""
    measures = objectives(scored, names)
    products = measures["product"].to_numpy().reshape(-1, best_of)
    averages = measures["average"].to_numpy().reshape(-1, best_of)
    best = np.lexsort([-averages, -products])[:, 0]
    return scored.iloc[np.arange(len(best)) * best_of + best].reset_index(drop=True)


def shown_rows(prompt: str, table: pd.DataFrame, task: Task) -> int:
    """How many of the rows a prompt has among its fixed examples."""
    rows = table.to_dict("records")
    examples = as_prompt(prompt).examples
    if examples:
        known = {key_of(list(example.values())[:-1]) for example in examples}
        return sum(key_of(list(task.example(row, "").values())[:-1]) in known for row in rows)
    text = key_of(prompt)

    def is_in_text(row: dict[Any, Any]) -> bool:
        """Whether the prompt has the row's fields and reference, or else its filled template."""
        *fields, reference = task.example(row, row.get("reference", "")).values()
        if not all(key_of(field) in text for field in fields):
            return False
        if not reference:
            whole = key_of(fill_fields(task.template.replace("{prompt}", ""), row))
            is_framed = whole != key_of(row["input"])
            return is_framed and whole in text
        gap = len(task.template) + sum(map(len, fields[1:]))  # from an input to its answer
        asked, answer = (rf"(?<!\w){re.escape(key_of(t))}(?!\w)" for t in (fields[0], reference))
        return bool(re.search(f"{asked}.{{0,{gap}}}{answer}", text))

    return sum(map(is_in_text, rows))
