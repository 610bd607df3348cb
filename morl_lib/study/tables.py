"""Formats the numbers that notebook 02 computes, and writes tables as CSV and LaTeX."""

import itertools
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from morl_lib.runs.earned import EARNED, OTHER_ROWS
from morl_lib.runs.imports import is_path
from morl_lib.runs.saving.storage import read_json, write_bytes
from morl_lib.runs.show.text import Table
from morl_lib.study.study import Study, interleaved

PRODUCT_SCALE = 1000  # the scale that fits the paper's product column; all else is on 0-100
MARK = "most outputs are"
NOT_MEASURES = ("seeds", "splits", "product_se", MARK)
COLUMN_NOTES = {
    "product": " The product is 1000 × the expected product.",
    EARNED: (
        f" An output's earned score is its score minus its mean score against {OTHER_ROWS} other "
        "inputs of similar length, and is 0 for a copy of the input."
    ),
    "worst label": " The worst label is the lowest recall of any label.",
    "corpus BLEU": " Corpus BLEU is the standard one, over 4-grams.",
}


def scale(measure: str) -> int:
    """What a table multiplies a measure on 0-1 by."""
    return PRODUCT_SCALE if measure == "product" else 100


def marks(study: Study, task: str) -> pd.Series:
    """For each row of Table 1, what most of its outputs are if they ignore or copy their input."""
    rows = study.rows(task)
    kinds = pd.Series(map(study.gaming, rows), [row.label for row in rows])

    def mark(seeds: pd.Series) -> str:
        counts = seeds[seeds != ""].value_counts()
        if len(seeds) == 1:
            return "".join(counts.index)
        return ", ".join(
            f"{kind} in {count} of {len(seeds)} seeds" for kind, count in counts.items()
        )

    return kinds.replace("same", "the same").groupby(level=0, sort=False).agg(mark)


def measures(study: Study, task: str, numbers: pd.DataFrame) -> list[str]:
    """The columns to show. With one reward, the product and the average would only repeat it."""
    hidden = {*NOT_MEASURES, *(f"{name}_{end}" for name in numbers for end in ("min", "max"))}
    if study.headline(task) != "product":
        hidden |= {"product", "average"}
    rewards = [name for name in study.profile.tasks[task].rewards if name in numbers]
    return [name for name in dict.fromkeys([*rewards, *numbers]) if name not in hidden]


def mean_cells(study: Study, task: str, numbers: pd.DataFrame, has_range: Any) -> pd.DataFrame:
    """Each measure as text, with its range from `_min` to `_max` in the rows that have one."""
    cells = pd.DataFrame(index=numbers.index)
    for name in measures(study, task, numbers):
        texts = numbers[name].map("{:.1f}".format)
        if f"{name}_min" in numbers:
            texts = texts.mask(has_range, texts + " " + ranges(numbers, name))
        cells[heading(study, task, name)] = texts.where(numbers[name].notna(), "")
    return cells


def heading(study: Study, task: str, measure: str) -> str:
    """A measure's name in a table. With one reward there is no product to speak of."""
    if measure == EARNED:
        return f"earned {study.headline(task)}"
    return study.profile.tasks[task].label(measure)


def ranges(numbers: pd.DataFrame, name: str) -> list[str]:
    ends = zip(numbers[f"{name}_min"], numbers[f"{name}_max"], strict=True)
    return [f"({least:.1f}–{greatest:.1f})" for least, greatest in ends]


def column_notes(names: list[str]) -> str:
    return "".join(note for name, note in COLUMN_NOTES.items() if name in names)


def about_choices(study: Study, task: str) -> str:
    """Sentences on how each row's checkpoint or prompt, and a sweep's value, was chosen."""
    runs = {run.label: run for run in study.evaluated_runs(task)}
    by_rule: dict[str, list[str]] = {}
    for label, run in runs.items():
        entry = run.entry
        name = entry.choose_by or ("tchebycheff" if entry.method == "tchebycheff" else "product")
        if is_path(entry.method):  # it chooses by itself, unless it combines gradients
            saved = read_json(study.path(run) / "params.json")["choose_by"]
            name = saved if isinstance(saved, str) else saved.get("function", name)
        has_floors = bool(entry.floors.keys() & study.profile.tasks[task].rewards.keys())
        name = study.headline(task) if name == "product" else name
        rule = f"by “{name}”" + (", within its floors" if has_floors else "")
        by_rule.setdefault(rule, []).append(f"“{label}”")
    (usual, _), *others = sorted(by_rule.items(), key=lambda pair: -len(pair[1]))
    exceptions = "".join(f"; for {', '.join(labels)}, {rule}" for rule, labels in others)
    text = f" Each run's checkpoint or prompt was chosen on validation inputs, {usual}{exceptions}."
    for entry in study.profile.runs:
        for run in [run for run in runs.values() if entry.sweep and run.entry in entry.variants()]:
            values = list(itertools.product(*entry.sweep.values()))
            best = zip(entry.sweep, values[entry.variants().index(run.entry)], strict=True)
            chosen = ", ".join(f"{path} = {value}" for path, value in best)
            text += f" “{run.label}” has {chosen}, the best of {len(values)} on validation."
    return text


def format_table1(study: Study, task: str, numbers: pd.DataFrame) -> Table:
    """One task's Table 1. In print, only the headline has a range, and the best are bold."""
    numbers = numbers.dropna(axis=1, how="all")
    headline = study.headline(task)
    names = measures(study, task, numbers)
    has_range = numbers["seeds"] > 1
    errors = numbers.get("product_se", pd.Series(np.nan, numbers.index))
    gamed = marks(study, task).reindex(numbers.index, fill_value="")
    marked = {MARK: gamed} if gamed.any() else {}
    errors = (errors * scale(headline) / PRODUCT_SCALE).map("{:.1f}".format)

    def cells(with_ranges: bool) -> pd.DataFrame:
        means = mean_cells(study, task, numbers, has_range & with_ranges)
        return means.assign(**{f"s.e. of {headline}": errors}, **marked).reset_index()

    inputs = study.scores(study.evaluated_runs(task)[0], "test").index.nunique()
    samples = study.profile.evaluation.test_samples
    caption = (
        f"{study.title(task)}. Means over {inputs} test inputs × "
        f"{samples} {'output' if samples == 1 else 'outputs'}, on 0–100. The standard error "
        f"(s.e.) is over inputs, and brackets give the range over seeds.{column_notes(names)}"
    )
    caption += about_choices(study, task)
    if marked:
        caption += (
            " The last column marks a row if over half of its outputs are copies (they keep every "
            "word of their input), or are the same as another input's."
        )
    if any(run.edit for run in study.evaluated_runs(task)):
        caption += " A row marked as an edit was trained with edited code, which params.json holds."

    printed = cells(with_ranges=False)
    if has_range.any():
        spans = np.where(has_range, ranges(numbers, headline), "")
        printed.insert(len(printed.columns) - len(marked), f"range of {headline}", spans)
    model_free = [row.label for row in study.baselines(task) if not row.uses_model]
    means = numbers[names].round(1)
    means.loc[means.index.isin(model_free) | (gamed != "")] = np.nan
    bold = {(row, column + 1) for row, column in np.argwhere(means == means.max()).tolist()}
    about_bold = " Bold is the highest mean among the unmarked rows that use the model."
    for_print = Table(printed, caption + about_bold, bold=bold)
    values = numbers.assign(**marked).reset_index()
    return Table(cells(with_ranges=True), caption, 1, numbers=values, printed=for_print)


def format_splits(study: Study, name: str, numbers: pd.DataFrame) -> Table:
    """Table 1's means over the splits of one of `study.families()`."""
    tasks = study.families()[name]
    numbers = numbers.dropna(axis=1, how="all")
    cells = mean_cells(study, tasks[0], numbers, numbers["splits"] > 1)
    if (numbers["splits"] < len(tasks)).any():
        cells["number of splits"] = numbers["splits"]
    caption = (
        f"{study.title(name)}. Means over {len(tasks)} splits, on test inputs and on 0–100. "
        "Brackets give the range over the splits."
    )
    caption += column_notes(measures(study, tasks[0], numbers)) + study.missing(name)
    return Table(cells.reset_index(), caption)


def format_estimates(estimates: pd.DataFrame, caption: str, number: int) -> Table:
    """A table whose cells are `Estimate`s. Its file has columns for the ends of each interval."""
    numbers = pd.DataFrame(index=estimates.index)
    for name, column in estimates.items():
        numbers[[name, f"{name}_low", f"{name}_high"]] = [estimate[:3] for estimate in column]
    cells = estimates.map(lambda estimate: estimate.text(".2f", "–"))
    return Table(cells.reset_index(), caption, number, numbers=numbers.reset_index())


def with_missing_runs(study: Study, task: str, table: Table) -> Table:
    """A task's table, with the runs that it lacks named in its caption."""
    printed = table.printed and with_missing_runs(study, task, table.printed)
    return replace(table, caption=table.caption + study.missing(task), printed=printed)


def write_table_files(study: Study, name: str, parts: dict[str, Table]) -> None:
    """Save a table that has a part for each task, as one CSV file and one of LaTeX."""
    if not parts:  # any such files are from earlier scores
        for suffix in ("csv", "tex"):
            (study.folder / f"{name}.{suffix}").unlink(missing_ok=True)
        return
    values = [part.rows if part.numbers is None else part.numbers for part in parts.values()]
    keys = [(study.profile.name, task) for task in parts]
    table = pd.concat(values, keys=keys, names=["profile", "task"]).droplevel(-1)
    table = table[interleaved(part.columns for part in values)]
    notes = {task: study.missing(task).strip() for task in parts}
    if any(notes.values()):
        table["note"] = table.index.get_level_values("task").map(notes)
    write_csv(study.folder / f"{name}.csv", table)
    floats = [(part.printed or part).latex(f"{name}-{task}") for task, part in parts.items()]
    write_bytes(study.folder / f"{name}.tex", "\n".join(floats).encode())


def write_csv(path: Path, table: pd.DataFrame) -> None:
    """The byte-order mark tells a spreadsheet that the file is UTF-8."""
    table = table.map(as_text).rename(index=as_text, columns=as_text)
    write_bytes(path, table.to_csv(float_format="%.2f").encode("utf-8-sig"))


def as_text(cell: Any) -> Any:
    """Put an apostrophe before a text that a spreadsheet would read as a formula."""
    return f"'{cell}" if isinstance(cell, str) and cell.lstrip().startswith(tuple("=+-@")) else cell
