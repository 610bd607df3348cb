"""What `compare` returns: scores, with the evidence for and against them."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from morl_lib.base.intervals import Estimate, difference
from morl_lib.data.rows import has_labels
from morl_lib.run.audit import signs
from morl_lib.show.text import Table, brief, quote
from morl_lib.task import TEXT_COLUMNS, mean_scores, objectives

SHOWN = 4  # inputs, in a notebook


@dataclass(frozen=True, repr=False, eq=False)
class Evidence:
    """Some prompts on the same inputs and noise. The last is the baseline. All is on 0-1."""

    prompts: list[str]
    names: list[str]
    outputs: pd.DataFrame
    """A row for each output, prompt by prompt, with its texts and rewards."""

    def parts(self) -> list[pd.DataFrame]:
        size = len(self.outputs) // len(self.prompts)
        return [self.outputs[i : i + size] for i in range(0, len(self.outputs), size)]

    @property
    def scores(self) -> pd.DataFrame:
        """What `score` gives."""
        return mean_scores(self.prompts, self.outputs, self.names)

    @property
    def gains(self) -> pd.DataFrame:
        """Each mean less the baseline's, with a 95% paired t interval over inputs."""
        means = [objectives(p, self.names).groupby(p["input"]).mean() for p in self.parts()]
        rows = [
            (prompt, name, *difference(own[name].to_numpy(), means[-1][name].to_numpy())[:3])
            for prompt, own in zip(self.prompts[:-1], means, strict=False)
            for name in own
        ]
        return pd.DataFrame(rows, columns=["prompt", "measure", "gain", "low", "high"])

    @property
    def audit(self) -> pd.DataFrame:
        """The share of each prompt's outputs that shows each sign of gaming."""
        shares = pd.DataFrame([signs(part).mean() for part in self.parts()])
        return pd.DataFrame({"prompt": self.prompts}).join(shares)

    @property
    def accuracy(self) -> pd.DataFrame | None:
        """If the references are a few labels, the share of each label's rows that is right."""
        if not has_labels(self.outputs):
            return None
        right = [
            p["output"].eq(p["reference"].str.strip()).groupby(p["reference"]).mean()
            for p in self.parts()
        ]
        return pd.DataFrame(right, index=pd.Index(self.prompts, name="prompt"))

    def tables(self) -> list[Table]:
        numbers = np.arange(len(self.prompts)) + 1

        def numbered(rows: pd.DataFrame, caption: str) -> Table:
            rows = rows.reset_index(drop=True)
            rows.insert(0, "#", numbers[: len(rows)], allow_duplicates=True)
            return Table(rows, caption, decimals=3)

        scores, inputs = self.scores, self.outputs["input"].nunique()
        tables = [
            numbered(
                scores.assign(prompt=scores["prompt"].map(brief)), f"Means over {inputs} inputs."
            )
        ]
        if len(self.prompts) > 1:
            texts = [Estimate(*row).text("+.3f", " to ") for row in self.gains.to_numpy()[:, 2:]]
            cells = pd.DataFrame(
                np.reshape(texts, (len(numbers) - 1, -1)), columns=scores.columns[1:]
            )
            caption = (
                f"Gains over prompt {numbers[-1]}. A 95% interval that holds 0 decides nothing."
            )
            tables.append(numbered(cells, caption))
        audit = self.audit.drop(columns="prompt")
        if (accuracy := self.accuracy) is not None:
            by_label = accuracy.rename(columns=quote).rename_axis(columns=None)
            tables.append(numbered(by_label, "Accuracy for each label."))
            audit = audit.drop(columns=["same", "opening"])  # labels are meant to recur
        tables.append(numbered(audit, "The share of outputs with each sign of gaming."))
        firsts = [part.drop_duplicates("row")[:SHOWN].reset_index() for part in self.parts()]
        shown = firsts[0].filter(TEXT_COLUMNS[:-1])
        shown = shown.assign(
            **{f"output {n}": p["output"] for n, p in zip(numbers, firsts, strict=True)}
        )
        return [*tables, Table(shown.map(quote), "The first outputs; `.outputs` has them all.")]

    def __repr__(self) -> str:
        return "\n\n".join(map(repr, self.tables()))

    def _repr_html_(self) -> str:
        return "".join(table._repr_html_() for table in self.tables())
