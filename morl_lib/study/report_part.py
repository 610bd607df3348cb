"""What one of notebooks 02 to 04 shows is also saved, as its part of the report."""

import base64
import io
from pathlib import Path
from typing import Any

import matplotlib.pyplot as plt
from IPython.display import display
from matplotlib.figure import Figure

from morl_lib.runs.saving.storage import atomic, write_bytes, write_json
from morl_lib.runs.show.figures import STYLE
from morl_lib.runs.show.text import Table
from morl_lib.study.findings import Finding
from morl_lib.study.plots import plotted_numbers
from morl_lib.study.report import PARTS, scores_checksum
from morl_lib.study.study import Study
from morl_lib.study.tables import with_missing_runs, write_table_files

DPI = 150  # sharp on a dense screen


class ReportPart:
    """Each method shows something in the notebook, and saves it if the study may be written to.

    Showing a heading again replaces its section, so a cell can be edited and run again.
    """

    def __init__(self, study: Study, notebook: str, may_write: bool) -> None:
        self.study = study
        self.path: Path = study.folder / PARTS / f"{notebook}.json"
        self.may_write = may_write
        self.content: dict[str, Any] = {"headlines": {}, "prompts": {}, "sections": {}}
        self.content["scores"] = scores_checksum(study)
        self.save()

    def show(self, heading: str, *items: Table | Finding) -> None:
        """A section of tables or findings. A finding with no comparisons is left out."""
        kept = [item for item in items if isinstance(item, Table) or item.comparisons]
        display(*kept)
        self.content["sections"][heading] = list(map(as_json, kept))
        self.save()

    def table(self, name: str, heading: str, parts: dict[str, Table]) -> None:
        """A table with a part for each task. It is also saved as `name`.csv and `name`.tex."""
        parts = {task: with_missing_runs(self.study, task, part) for task, part in parts.items()}
        if self.may_write:
            write_table_files(self.study, name, parts)
        self.show(heading, *parts.values())

    def figure(self, name: str, heading: str, figure: Figure, caption: str = "") -> None:
        """A figure, which is also saved as `name`.png and `name`.pdf."""
        png = io.BytesIO()
        with plt.rc_context(STYLE | {"figure.autolayout": False}):
            figure.savefig(png, dpi=DPI, format="png")
            figure.set_layout_engine(None)  # laying it out again would take longer than drawing it
            if self.may_write:
                write_bytes(self.study.folder / f"{name}.png", png.getvalue())
                with atomic(self.study.folder / f"{name}.pdf") as temporary:
                    figure.savefig(temporary, metadata={"CreationDate": None})
        image = base64.b64encode(png.getvalue()).decode()
        # Where no image can be shown or compared, as under nbval, its numbers stand for it.
        shown = {"image/png": image, "text/plain": plotted_numbers(figure).to_string()}
        width = round(figure.dpi * figure.get_figwidth())
        display(shown, raw=True, metadata={"image/png": {"width": width}})
        saved = {"image": image, "inches": figure.get_figwidth(), "caption": caption}
        self.content["sections"][heading] = [saved]
        self.save()

    def headline(self, name: str, finding: str, details: str, table: Table) -> None:
        """What the report says first of a task. `morl study` prints it, with the table."""
        print(finding, details)
        shown = repr(with_missing_runs(self.study, name, table))
        self.content["headlines"][name] = {"finding": finding, "details": details, "table": shown}
        self.save()

    def offer_prompt(self, name: str, task: str, prompt: str, about: str, code: str = "") -> None:
        """The prompt that the report opens with. `code` is copied if its text is not enough."""
        offer = {"task": task, "text": str(prompt), "about": about, "code": code}
        self.content["prompts"][name] = offer
        self.save()

    def save(self) -> None:
        if self.may_write:
            write_json(self.path, self.content)


def as_json(item: Table | Finding) -> dict[str, Any]:
    if isinstance(item, Finding):
        values = item.values().to_dict("records")
        own = {"title": item.title, "answer": item.answer(), "comparisons": values}
        return as_json(item.table()) | own
    cells = item.cells()
    return {
        "caption": item.title(),
        "columns": list(map(str, cells.columns)),
        "rows": cells.to_numpy().tolist(),
        "to_copy": list(map(str, item.to_copy)),
    }
