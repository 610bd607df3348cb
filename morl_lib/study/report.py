"""Write a study's tables, figures and `report.html`, from saved scores alone."""

import base64
from collections.abc import Iterable, Sequence
from itertools import chain
from pathlib import Path
from typing import Any

import jinja2
import matplotlib.pyplot as plt
import pandas as pd
from matplotlib.figure import Figure

from morl_lib.base.storage import atomic, write_bytes
from morl_lib.show.figures import STYLE
from morl_lib.show.text import Table, quote
from morl_lib.study import checks, claims, paper, plots, summary, tables
from morl_lib.study.findings import Finding
from morl_lib.study.observations import observations
from morl_lib.study.pairs import pairs
from morl_lib.study.pool import saved_verdicts
from morl_lib.study.questions import questions
from morl_lib.study.study import Study

FIGURE_NAMES = {"style": "figure5", "translation": "figure6"}
LEGIBLE_DPI = 58  # a screen too narrow for this scrolls a figure, and does not shrink it
TABLES = [tables.show_table1, tables.show_table2, checks.show_table3, checks.show_table4]


def draw_figures(study: Study) -> dict[str, Figure]:
    """By file name."""
    tasks = plots.trading_tasks(study)
    figures = {"products": plots.products(study)}
    figures |= {"figure1": plots.figure1(study, tasks[0])} if tasks else {}
    figures |= {pairwise_name(task): plots.pairwise(study, task) for task in tasks}
    if study.profile.evaluation.curve_points:
        figures["budget"] = plots.budget(study)
    return figures


def pairwise_name(task: str) -> str:
    return FIGURE_NAMES.get(task, f"pairwise-{task}")


def save_figure(study: Study, name: str, figure: Figure) -> None:
    with plt.rc_context(STYLE | {"figure.autolayout": False}):
        with atomic(study.folder / f"{name}.png") as draft:
            figure.savefig(draft, dpi=150)
        figure.set_layout_engine(None)  # laying it out again would take longer than drawing it
        with atomic(study.folder / f"{name}.pdf") as draft:
            figure.savefig(draft, metadata={"CreationDate": None})


def write_figures(study: Study) -> dict[str, Figure]:
    """Save each figure as PNG and PDF, and return them by file name."""
    figures = draw_figures(study)
    for name, figure in figures.items():
        save_figure(study, name, figure)
    return figures


def write_tables(study: Study) -> dict[str, list[Table]]:
    """Save each table as CSV and LaTeX, and return their parts, one for each task."""
    tasks, shown = study.evaluated_tasks(), {}
    keys = [(study.profile.name, task) for task in tasks]
    notes = {task: study.missing(task).strip() for task in tasks}
    for number, show in enumerate(TABLES, 1):
        parts = shown[name := f"table{number}"] = [show(study, task) for task in tasks]
        values = [part.rows if part.numbers is None else part.numbers for part in parts]
        table = pd.concat(values, keys=keys, names=["profile", "task"]).droplevel(-1)
        table = table[interleaved(part.columns for part in values)]
        if any(notes.values()):
            table["note"] = table.index.get_level_values("task").map(notes)
        write_csv(study.folder / f"{name}.csv", table)
        floats = [
            (tables.printed_table1(study, task) if number == 1 else part).latex(f"{name}-{task}")
            for task, part in zip(tasks, parts, strict=True)
        ]
        write_bytes(study.folder / f"{name}.tex", "\n".join(floats).encode())
    return shown


def write_findings(study: Study) -> dict[str, Sequence[Finding]]:
    """Save every comparison behind the claims and questions, and return those."""
    findings: dict[str, Sequence[Finding]] = {"claims": claims.claims(study)}
    findings |= {"observations": observations(study)}
    findings |= {"questions": questions(study), "pairs": pairs(study)}
    path, name = study.folder / "findings.csv", study.profile.name
    parts = {(name, each.title): each.values() for kind in findings.values() for each in kind}
    write_csv(path, pd.concat(parts, names=["profile", "finding"]).droplevel(-1))
    return findings


def write_csv(path: Path, table: pd.DataFrame) -> None:
    """The byte-order mark tells a spreadsheet that the file is UTF-8."""
    table = table.map(as_text).rename(index=as_text, columns=as_text)
    write_bytes(path, table.to_csv(float_format="%.2f").encode("utf-8-sig"))


def as_text(cell: Any) -> Any:
    """An apostrophe keeps a spreadsheet from reading a name as a formula."""
    return f"'{cell}" if isinstance(cell, str) and cell.lstrip().startswith(tuple("=+-@")) else cell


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


def prompts_table(study: Study) -> Table:
    runs = list(filter(study.is_evaluated, study.grid()))
    runs.sort(key=lambda run: (run.task, study.profile.runs.index(run.entry)))
    rows = [{"run": str(run), **study.summary(run)} for run in runs]
    table = pd.DataFrame(rows)[["run", "best_prompt", "best_step", "samples_used"]]
    table["best_prompt"] = table["best_prompt"].map(quote)
    table.columns = ["run", "prompt", "chosen at step", "outputs drawn"]
    caption = (
        f"Each run's best prompt on validation inputs, profile {study.profile.name}. For a "
        "policy conditioned on the input, this is the most frequent one."
    )
    missed = ", ".join(row["run"] for row in rows if not row["floors_met"])
    if missed:
        caption += f" No prompt met the floors in {missed}."
    return Table(table, caption)


def precisions(study: Study) -> dict[str, list[str]]:
    """The rows of Table 1 by the precision that scored them, the commonest first."""
    found: dict[str, list[str]] = {}
    for task in study.evaluated_tasks():
        for row in chain(*study.groups(task).values()):
            made_by = study.evaluation_summary(row)["provenance"]
            used = {model["precision"] for model in made_by["models"].values()}
            found.setdefault(" and ".join(sorted(used)), []).append(str(row))
    return dict(sorted(found.items(), key=lambda item: -len(item[1])))


def write_report(study: Study) -> Path:
    """Rebuild every table and figure, and gather them in one self-contained page."""
    shown = write_tables(study) | {"prompts": [prompts_table(study)]}
    if paper.follows_paper(study):
        tasks = [task for task in study.evaluated_tasks() if task in paper.TASKS]
        shown["paper"] = [paper.beside_paper(study, task) for task in tasks]
    images = {
        name: {
            "data": base64.b64encode((study.folder / f"{name}.png").read_bytes()).decode(),
            "least_width": round(LEGIBLE_DPI * figure.get_figwidth()),
        }
        for name, figure in write_figures(study).items()
    }
    loader = jinja2.PackageLoader("morl_lib.study", ".")
    template = jinja2.Environment(loader=loader, autoescape=True).get_template("report.html.jinja")
    page = template.render(
        profile=study.profile,
        missing=list(map(str, study.missing_runs())),
        parts=shown | write_findings(study),
        on_pool=saved_verdicts(study.folder / "pool"),
        images=images,
        summaries=[summary.summarise(study, task) for task in study.evaluated_tasks()],
        terms=summary.terms(study),
        precisions=precisions(study),
        smaller=paper.follows_paper(study) and paper.PAPER_OUTPUTS // paper.budget(study),
    )
    path = study.folder / "report.html"
    write_bytes(path, page.encode())
    return path
