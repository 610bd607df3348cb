"""Tables 1 and 2, and the means over splits, from saved scores alone."""

from dataclasses import replace

import numpy as np
import pandas as pd

from morl_lib.runs.show.text import Table, quote
from morl_lib.study.study import Baseline, Run, Study

PRODUCT_SCALE = 1000  # the scale that fits the paper's product column; all else is on 0-100
WORST_LABEL = "worst label"
ABOUT_WORST_LABEL = " The worst label is the lowest recall of any label."


def scale(measure: str) -> int:
    return PRODUCT_SCALE if measure == "product" else 100


def called(measure: str) -> str:
    """What a sentence calls a measure."""
    return "product" if measure == "product" else f"reward {quote(measure)}"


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
    """One row of Table 1, from the seeds of a method or a baseline."""
    by_input = [input_means(study, row) for row in seeds]
    by_seed = pd.DataFrame([means.mean() for means in by_input])
    summaries = [study.evaluation_summary(row) for row in seeds]
    if "corpus_bleu" in summaries[0]:
        by_seed["corpus BLEU"] = [summary["corpus_bleu"] for summary in summaries]
    if all("recalls" in summary for summary in summaries):
        by_seed[WORST_LABEL] = [100 * min(summary["recalls"].values()) for summary in summaries]
    return {
        "seeds": len(seeds),
        **by_seed.mean(),
        "product_se": pd.concat(by_input)["product"].groupby("row").mean().sem(),
        **by_seed.min().add_suffix("_min"),
        **by_seed.max().add_suffix("_max"),
    }


def measures(study: Study, task: str, table: pd.DataFrame) -> list[str]:
    """The columns of `table1` to show. The product and average of one reward would repeat it."""
    repeats = [] if study.headline(task) == "product" else ["product", "average"]
    return [name for name in table if f"{name}_min" in table and name not in repeats]


def split_means(study: Study, tasks: list[str]) -> pd.DataFrame:
    """Table 1 over the splits of one task: each mean, with its least and greatest split."""
    tables = pd.concat(table1(study, task) for task in tasks)
    by_row = tables[measures(study, tasks[0], tables)].groupby("method", sort=False)
    ends = [by_row.min().add_suffix("_min"), by_row.max().add_suffix("_max")]
    return pd.concat([by_row.size().rename("splits"), by_row.mean(), *ends], axis=1)


def show_split_means(study: Study, name: str) -> Table:
    """The table of means over the splits of one of `study.families()`."""
    tasks = study.families()[name]
    table = split_means(study, tasks)
    cells = mean_cells(study, tasks[0], table, table["splits"] > 1)
    if (table["splits"] < len(tasks)).any():
        cells["number of splits"] = table["splits"]
    caption = (
        f"{name}, profile {study.profile.name}. Means over {len(tasks)} splits, on test inputs and "
        "on 0–100. Brackets give the range over the splits."
    )
    if study.headline(tasks[0]) == "product":
        caption += " The product is 1000 × the expected product."
    if WORST_LABEL in table:
        caption += ABOUT_WORST_LABEL
    return Table(cells.reset_index(), caption + missing_in(study, name), numbers=table)


def missing_in(study: Study, name: str) -> str:
    """A sentence on the runs that a mean over splits lacks."""
    runs = [str(run) for run in study.missing_runs() if run.task.rpartition("-")[0] == name]
    return f" Missing runs: {', '.join(runs)}." if runs else ""


def main_tables(study: Study) -> list[Table]:
    """The mean of each task that has splits, and then Table 1 of each other task."""
    families = study.families().items()
    means = [show_split_means(study, name) for name, tasks in families if len(tasks) > 1]
    return means + [show_table1(study, tasks[0]) for _, tasks in families if len(tasks) == 1]


def mean_cells(study: Study, task: str, table: pd.DataFrame, has_range: pd.Series) -> pd.DataFrame:
    """Each measure as text, with its range in the rows that have one."""

    def cell(row: str, name: str) -> str:
        mean = table[name][row]
        if pd.isna(mean):
            return ""
        if not has_range[row]:
            return f"{mean:.1f}"
        return f"{mean:.1f} ({table[f'{name}_min'][row]:.1f}–{table[f'{name}_max'][row]:.1f})"

    cells = pd.DataFrame(index=table.index)
    for name in measures(study, task, table):
        cells[study.profile.tasks[task].label(name)] = [cell(row, name) for row in table.index]
    return cells


def show_table1(study: Study, task: str) -> Table:
    return as_cells(study, task, table1(study, task), ranges=True)


def printed_table1(study: Study, task: str) -> Table:
    """Table 1 for print: only the headline has its range, and each column's best is bold."""
    table = table1(study, task)
    shown = as_cells(study, task, table, ranges=False)
    headline = study.headline(task)
    has_range = table["seeds"] > 1
    if has_range.any():
        ends = zip(table[f"{headline}_min"], table[f"{headline}_max"], strict=True)
        ranges = [f"({least:.1f}–{greatest:.1f})" for least, greatest in ends]
        shown.rows[f"range of {headline}"] = np.where(has_range, ranges, "")
    copies = [row.label for row in study.baselines(task) if row.is_copy]
    means = table[measures(study, task, table)].round(1)
    means.loc[means.index.isin(copies)] = np.nan
    is_best = means == means.max()
    bold = {(row, column + 1) for row, column in np.argwhere(is_best).tolist()}
    caption = f"{shown.caption} Bold is the highest mean among the rows that use the model."
    return replace(shown, caption=caption, bold=bold)


def as_cells(study: Study, task: str, table: pd.DataFrame, *, ranges: bool) -> Table:
    """Table 1 as text, with or without each mean's range over seeds."""
    headline = study.headline(task)
    cells = mean_cells(study, task, table, (table["seeds"] > 1) & ranges)
    errors = table["product_se"] * (scale(headline) / PRODUCT_SCALE)
    cells[f"s.e. of {headline}"] = errors.map("{:.1f}".format)
    inputs = study.scores(study.evaluated_runs(task)[0], "test").index.nunique()
    product = "; the product is 1000 × the expected product" if headline == "product" else ""
    caption = (
        f"{task.capitalize()}, profile {study.profile.name}. Means over {inputs} test inputs × "
        f"{study.profile.evaluation.test_samples} outputs, on 0–100{product}, with its standard "
        "error over inputs. Brackets give the range over seeds, if there are several."
    )
    if WORST_LABEL in table:
        caption += ABOUT_WORST_LABEL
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
        f"the test output with the highest {called(study.headline(task))} (best) and the median "
        "one (typical)."
    )
    table = table2(study, task)
    cells = table.rename(columns=study.profile.tasks[task].label)
    return Table(cells, caption + study.missing(task), number=2, numbers=table)
