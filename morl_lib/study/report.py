"""Write a study's tables, figures and `report.html`, from saved scores alone."""

import base64
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

import jinja2
import matplotlib.pyplot as plt
import pandas as pd
from matplotlib.figure import Figure

from morl_lib.runs.saving.storage import atomic, read_json, write_bytes
from morl_lib.runs.show.figures import STYLE
from morl_lib.runs.show.text import Table, quote
from morl_lib.study import checks, confirmation, plots, summary, tables
from morl_lib.study.findings import Finding
from morl_lib.study.observations import observations
from morl_lib.study.pairs import pairs
from morl_lib.study.paper import PAPER_OUTPUTS, TASKS, beside_paper, budget, claims, follows_paper
from morl_lib.study.pool import VERDICTS, saved_verdicts
from morl_lib.study.questions import questions
from morl_lib.study.study import Study

FIGURE_NAMES = {"style": "figure5", "translation": "figure6"}
DPI = 150  # sharp on a dense screen
PNG_WIDTH = slice(16, 20)  # the bytes of a PNG's header that hold its width
LEGIBLE_DPI = 58  # a screen too narrow for this scrolls a figure, and does not shrink it
TABLES = [tables.show_table1, tables.show_table2, checks.show_table3, checks.show_table4]


def figures(study: Study) -> dict[str, Callable[[], Figure]]:
    """What draws each of the study's figures, by file name."""
    tasks = plots.trading_tasks(study)
    drawers: dict[str, Callable[[], Figure]] = {"products": partial(plots.products, study)}
    if tasks:
        drawers["figure1"] = partial(plots.figure1, study, tasks[0])
    for task in tasks:
        drawers[pairwise_name(task)] = partial(plots.pairwise, study, task)
    if study.profile.evaluation.curve_points:
        drawers["budget"] = partial(plots.budget, study)
    return drawers


def pairwise_name(task: str) -> str:
    return FIGURE_NAMES.get(task, f"pairwise-{task}")


def save_figure(study: Study, name: str, figure: Figure) -> Path:
    """Save a figure as PNG and PDF, and return the PNG's path."""
    with plt.rc_context(STYLE | {"figure.autolayout": False}):
        with atomic(study.folder / f"{name}.png") as draft:
            figure.savefig(draft, dpi=DPI)
        figure.set_layout_engine(None)  # laying it out again would take longer than drawing it
        with atomic(study.folder / f"{name}.pdf") as draft:
            figure.savefig(draft, metadata={"CreationDate": None})
    return study.folder / f"{name}.png"


def is_drawn(study: Study, name: str) -> bool:
    """Whether a figure was saved since the last evaluation, which ends by writing the profile."""
    evaluated_at = (study.folder / "profile.json").stat().st_mtime_ns
    paths = [study.folder / f"{name}.{suffix}" for suffix in ("png", "pdf")]
    return all(path.is_file() and path.stat().st_mtime_ns > evaluated_at for path in paths)


def write_figures(study: Study, redraw: bool) -> dict[str, dict[str, Any]]:
    """Save each figure, and return what the page needs of it, by file name."""
    images = {}
    for name, draw in figures(study).items():
        if redraw or not is_drawn(study, name):
            save_figure(study, name, draw())
        png = (study.folder / f"{name}.png").read_bytes()
        inches = int.from_bytes(png[PNG_WIDTH]) / DPI
        images[name] = {
            "data": base64.b64encode(png).decode(),
            "least_width": round(LEGIBLE_DPI * inches),
        }
    return images


def write_tables(study: Study) -> dict[str, list[Table]]:
    """Save each table as CSV and LaTeX, and return their parts, one for each task."""
    tasks = study.evaluated_tasks()
    shown = {}
    keys = [(study.profile.name, task) for task in tasks]
    notes = {task: study.missing(task).strip() for task in tasks}
    for number, show in enumerate(TABLES, 1):
        name = f"table{number}"
        parts = [show(study, task) for task in tasks]
        shown[name] = parts
        values = [part.rows if part.numbers is None else part.numbers for part in parts]
        table = pd.concat(values, keys=keys, names=["profile", "task"]).droplevel(-1)
        table = table[interleaved(part.columns for part in values)]
        if any(notes.values()):
            table["note"] = table.index.get_level_values("task").map(notes)
        write_csv(study.folder / f"{name}.csv", table)
        printed = [tables.printed_table1(study, task) for task in tasks] if number == 1 else parts
        floats = [part.latex(f"{name}-{task}") for task, part in zip(tasks, printed, strict=True)]
        write_bytes(study.folder / f"{name}.tex", "\n".join(floats).encode())
    return shown


def write_findings(study: Study) -> dict[str, Sequence[Finding]]:
    """Save every comparison behind the claims and questions, and return those."""
    findings: dict[str, Sequence[Finding]] = {
        "claims": claims(study),
        "observations": observations(study),
        "questions": questions(study),
        "pairs": pairs(study),
    }
    name = study.profile.name
    parts = {(name, each.title): each.values() for kind in findings.values() for each in kind}
    table = pd.concat(parts, names=["profile", "finding"]).droplevel(-1)
    write_csv(study.folder / "findings.csv", table)
    return findings


def write_csv(path: Path, table: pd.DataFrame) -> None:
    """The byte-order mark tells a spreadsheet that the file is UTF-8."""
    table = table.map(as_text).rename(index=as_text, columns=as_text)
    write_bytes(path, table.to_csv(float_format="%.2f").encode("utf-8-sig"))


def as_text(cell: Any) -> Any:
    """Put an apostrophe before a text that a spreadsheet would read as a formula."""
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


def confirmed_verdicts(study: Study) -> dict[str, Any] | None:
    """Notebook 07's `sentences`, `table` and `about`, from fresh outputs."""
    path = study.folder / confirmation.FOLDER / VERDICTS
    return dict(read_json(path)) if path.is_file() else None


def write_report(study: Study, redraw: bool = True) -> Path:
    """Rebuild every table and figure, and gather them in one self-contained page.

    Without `redraw`, it keeps the figures that were saved since the last evaluation.
    """
    shown = write_tables(study) | {"prompts": [prompts_table(study)]}
    if follows_paper(study):
        tasks = [task for task in study.evaluated_tasks() if task in TASKS]
        shown["paper"] = [beside_paper(study, task) for task in tasks]
    confirmed = confirmed_verdicts(study)
    families = study.families()
    with_splits = [name for name, tasks in families.items() if len(tasks) > 1]
    loader = jinja2.PackageLoader("morl_lib.study", ".")
    template = jinja2.Environment(loader=loader, autoescape=True).get_template("report.html.jinja")
    page = template.render(
        study=study,
        profile=study.profile,
        wording=summary,
        missing=list(map(str, study.missing_runs())),
        parts=shown | write_findings(study),
        confirmed=confirmed,
        on_pool=None if confirmed else saved_verdicts(study.folder / "pool"),
        images=write_figures(study, redraw),
        families=families,
        over_splits={name: summary.over_splits(study, name) for name in with_splits},
        summaries={task: summary.summarise(study, task) for task in study.evaluated_tasks()},
        has_product="product" in map(study.headline, study.evaluated_tasks()),
        terms=summary.terms(study),
        precisions=precisions(study),
        smaller=follows_paper(study) and PAPER_OUTPUTS // budget(study),
    )
    path = study.folder / "report.html"
    write_bytes(path, page.encode())
    return path
