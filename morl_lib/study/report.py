"""Collects what notebooks 02 to 04 saved into one self-contained page, `report.html`."""

from pathlib import Path
from typing import Any

import jinja2
import pandas as pd

from morl_lib.runs.saving.storage import digest, read_json, write_bytes
from morl_lib.study import confirmation
from morl_lib.study.costs import costs
from morl_lib.study.pool import VERDICTS, saved_verdicts
from morl_lib.study.project import REPORT_NOTEBOOKS
from morl_lib.study.study import Study
from morl_lib.study.tables import write_csv

PARTS = "report-parts"  # in a study's folder


def scores_checksum(study: Study) -> str:
    """Identifies the study's evaluation, so that no report mixes the parts of two."""
    rows = [row for task in study.evaluated_tasks() for row in study.rows(task)]
    summaries = {str(row): study.evaluation_summary(row) for row in rows}
    return digest(read_json(study.folder / "profile.json"), summaries)


def saved_parts(study: Study) -> dict[str, Any]:
    """What each notebook saved, by its name, unless the scores have changed since."""
    checksum = scores_checksum(study)
    parts = {path.stem: read_json(path) for path in sorted((study.folder / PARTS).glob("*.json"))}
    return {name: part for name, part in parts.items() if part["scores"] == checksum}


def collected(parts: dict[str, Any], kind: str) -> dict[str, Any]:
    """The `headlines`, `prompts` or `sections` of all the parts, less any that is empty."""
    return {key: item for part in parts.values() for key, item in part[kind].items() if item}


def write_findings(study: Study, sections: dict[str, Any]) -> None:
    """Save every comparison that the sections hold."""
    findings = [item for items in sections.values() for item in items if "comparisons" in item]
    parts = {(study.profile.name, f["title"]): pd.DataFrame(f["comparisons"]) for f in findings}
    if parts:
        table = pd.concat(parts, names=["profile", "finding"]).droplevel(-1)
        write_csv(study.folder / "findings.csv", table)


def about_money(study: Study) -> str:
    """What the study has cost, and which rows it could not pay for. Empty if it was free."""
    spent = costs(study.folder).sum()
    sentences = ""
    if spent.any():
        sentences = f"Training cost ${spent['training']:.4f}, and evaluation "
        sentences += f"${spent['evaluation']:.4f}."
    unpaid = study.unpaid(study.profile.tasks)
    if unpaid:
        sentences += f"{unpaid} Raise max_cost to score them: no reply is paid for twice."
    return sentences.strip()


def write_report(study: Study) -> Path:
    parts = saved_parts(study)
    sections = collected(parts, "sections")
    write_findings(study, sections)
    verdicts = study.folder / confirmation.FOLDER / VERDICTS
    loader = jinja2.PackageLoader("morl_lib.study", ".")
    template = jinja2.Environment(loader=loader, autoescape=True).get_template("report.html.jinja")
    page = template.render(
        profile=study.profile,
        families=study.families(),
        missing_runs=list(map(str, study.missing_runs())),
        money=about_money(study),
        costs=costs(study.folder).map("{:.4f}".format).reset_index().to_numpy().tolist(),
        missing_parts=[name for name in REPORT_NOTEBOOKS if name not in parts],
        headlines=collected(parts, "headlines"),
        prompts=collected(parts, "prompts"),
        sections=sections,
        confirmed=read_json(verdicts) if verdicts.is_file() else None,
        on_pool=saved_verdicts(study.folder / "pool"),
    )
    path = study.folder / "report.html"
    write_bytes(path, page.encode())
    return path
