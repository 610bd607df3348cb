"""Tables 1 and 2, from saved scores alone."""

from dataclasses import replace

import numpy as np
import pandas as pd

from morl_lib.show.text import Table, quote
from morl_lib.study.study import Baseline, Run, Study

PRODUCT_SCALE = 1000  # the scale that fits the paper's product column; all else is on 0-100


def input_means(study: Study, row: Run | Baseline) -> pd.DataFrame:
    """Each test input's mean rewards, product and average, on the scales of Table 1."""
    means = study.scores(row, "test").groupby("row").mean()
    return (100 * means).assign(product=PRODUCT_SCALE * means["product"])


def table1(study: Study, task: str) -> pd.DataFrame:
    """Test means for each method and baseline, with their least and greatest over seeds."""
    groups = study.groups(task)
    table = pd.DataFrame([summarise(study, group) for group in groups.values()])
    return table.set_index(pd.Index(groups, name="method"))


def summarise(study: Study, seeds: list[Run | Baseline]) -> dict[str, float]:
    by_input = [input_means(study, row) for row in seeds]
    by_seed = pd.DataFrame([means.mean() for means in by_input])
    summaries = [study.evaluation_summary(row) for row in seeds]
    if "corpus_bleu" in summaries[0]:
        by_seed["corpus BLEU"] = [summary["corpus_bleu"] for summary in summaries]
    return {
        "seeds": len(seeds),
        **by_seed.mean(),
        "product_se": pd.concat(by_input)["product"].groupby("row").mean().sem(),
        **by_seed.min().add_suffix("_min"),
        **by_seed.max().add_suffix("_max"),
    }


def measures(table: pd.DataFrame) -> list[str]:
    """The columns of `table1` that are means over seeds."""
    return [name for name in table if f"{name}_min" in table]


def show_table1(study: Study, task: str) -> Table:
    return as_cells(study, task, table1(study, task), ranges=True)


def printed_table1(study: Study, task: str) -> Table:
    """For a page: only the product has its range, and each column's highest is bold."""
    table = table1(study, task)
    shown = as_cells(study, task, table, ranges=False)
    if (several := table["seeds"] > 1).any():
        ranges = table.apply("({0.product_min:.1f}–{0.product_max:.1f})".format, axis=1)
        shown.rows["range of product"] = ranges.where(several, "").to_numpy()
    copies = [row.label for row in study.baselines(task) if row.is_copy]
    means = table[measures(table)].round(1)
    means.loc[means.index.isin(copies)] = np.nan
    is_best = means == means.max()
    bold = {(row, column + 1) for row, column in np.argwhere(is_best).tolist()}
    caption = f"{shown.caption} Bold is the highest mean among the rows that use the model."
    return replace(shown, caption=caption, bold=bold)


def as_cells(study: Study, task: str, table: pd.DataFrame, *, ranges: bool) -> Table:
    """Table 1 as text, with or without each mean's range over seeds."""
    settings, sizes = study.profile.tasks[task], study.profile.evaluation

    def cell(row: pd.Series, name: str) -> str:
        if row["seeds"] == 1 or not ranges:
            return f"{row[name]:.1f}"
        return f"{row[name]:.1f} ({row[f'{name}_min']:.1f}–{row[f'{name}_max']:.1f})"

    names = measures(table)
    cells = pd.DataFrame({settings.label(n): table.apply(cell, axis=1, args=(n,)) for n in names})
    cells["s.e. of product"] = table["product_se"].map("{:.1f}".format)
    inputs = study.scores(study.evaluated_runs(task)[0], "test").index.nunique()
    caption = (
        f"{task.capitalize()}, profile {study.profile.name}. Means over {inputs} test inputs × "
        f"{sizes.test_samples} outputs, on 0–100; the product is 1000 × the expected product, with "
        "its standard error over inputs. Brackets give the range over seeds, if there are several."
    )
    if "corpus BLEU" in table:
        caption += " Corpus BLEU is the standard one, over 4-grams."
    caption += study.missing(task)
    return Table(cells.reset_index(), caption, number=1, numbers=table.reset_index())


def table2(study: Study, task: str) -> pd.DataFrame:
    """The best and the median test output by product, from the first seed of each method."""
    names = list(study.profile.tasks[task].rewards)
    first = [seeds[0] for seeds in study.groups(task).values() if isinstance(seeds[0], Run)]
    examples = (study.saved(run, "examples").assign(method=run.label) for run in first)
    rows = pd.concat(examples, ignore_index=True)
    texts = rows.filter(["prompt", "input", "reference", "output"]).map(quote)
    return pd.concat([rows[["method", "example"]], texts, 100 * rows[names]], axis=1)


def show_table2(study: Study, task: str) -> Table:
    caption = (
        f"{task.capitalize()}, profile {study.profile.name}. For the first seed of each method, "
        "the test output with the highest product (best) and the median one (typical)."
    )
    table = table2(study, task)
    cells = table.rename(columns=study.profile.tasks[task].label)
    return Table(cells, caption + study.missing(task), number=2, numbers=table)
