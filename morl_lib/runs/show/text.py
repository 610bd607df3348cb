"""Show prompts and outputs as text, whatever they hold, in HTML, LaTeX and spreadsheets."""

import html
import re
import unicodedata
from collections.abc import Collection, Sequence
from dataclasses import dataclass

import pandas as pd
from pylatexenc.latexencode import unicode_to_latex

NO_MATHS = "tex2jax_ignore mathjax_ignore"  # MathJax would read $…$ as a formula
WRAPPED = r">{\raggedright\arraybackslash}X"
CELL = "text-align: left; padding: 0.3em 1em 0.3em 0.3em; line-height: 1.4"
NO_WIDER = "display: grid; grid-template-columns: minmax(0, 1fr)"  # than the screen, in a widget
LONG_RUN = re.compile(r"\S{8}(?=\S{6})")  # may break after 8 characters, if 6 more follow
FLATTERED = (
    "The winner's score is flattered: it was chosen on these rows, so expect less on others."
)


def quote(text: str) -> str:
    """Text in curly quotes, with line breaks and the like spelt out.

    The quotes show a leading space, and stop a spreadsheet from reading `=1`, `NA` or `007` as
    a formula, a gap or a number.
    """
    shown = [c if c.isprintable() and c != "\\" else repr(c)[1:-1] for c in text]
    if text and unicodedata.combining(text[0]):  # it would sit on the opening quote
        shown[0] = ascii(text[0])[1:-1]
    return f"“{''.join(shown)}”"


def brief(text: str, most: int = 90) -> str:
    """A text in quotes, with the middle left out if it is long."""
    if len(text) <= most:
        return quote(text)
    return f"{quote(text[: most // 2])} … {quote(text[-most // 2 :])} ({len(text):,} characters)"


@dataclass(frozen=True)
class Table:
    """A captioned table that displays itself in a notebook."""

    rows: pd.DataFrame
    caption: str
    number: int | None = None  # LaTeX leaves it out, and numbers its own tables
    decimals: int = 1
    numbers: pd.DataFrame | None = None  # what the rows were written from, if they are text
    bold: Collection[tuple[int, int]] = ()  # in LaTeX, by the positions of row and column
    printed: "Table | None" = None  # a narrower form, for LaTeX
    to_copy: Sequence[str] = ()  # for each row, the exact text that the report's button copies

    def title(self) -> str:
        return f"Table {self.number}. {self.caption}" if self.number else self.caption

    def cells(self) -> pd.DataFrame:
        return self.rows.map(lambda x: f"{x:.{self.decimals}f}" if isinstance(x, float) else str(x))

    def __repr__(self) -> str:
        if self.rows.columns.empty:
            return self.title()
        return f"{self.title()}\n{self.cells().to_string(index=False)}"

    def _repr_html_(self) -> str:
        title = f'<p style="overflow-wrap: anywhere">{html.escape(self.title())}</p>'
        if self.rows.columns.empty:
            return f'<div class="{NO_MATHS}">{title}</div>'
        table = self.cells().to_html(index=False, border=0, justify="left")
        table = table.replace("<th>", f'<th style="{CELL}">')
        table = table.replace("<td>", f'<td style="{CELL}; white-space: pre-wrap">')
        table = f'<div class="scroll" style="overflow-x: auto">{table}</div>'
        return f'<div class="{NO_MATHS}" style="{NO_WIDER}">{title}{table}</div>'

    def latex(self, label: str | None = None) -> str:
        """A float for pdfLaTeX, with the packages booktabs, tabularx and fontenc's T1."""
        cells = self.cells()
        columns = [alignment(column) for _, column in cells.items()]
        texts = cells.map(to_latex).to_numpy(copy=True)
        wrapped = [kind == WRAPPED for kind in columns]
        texts[:, wrapped] = cells.loc[:, wrapped].map(breakable)
        for place in self.bold:
            texts[place] = rf"\textbf{{{texts[place]}}}"
        names = list(map(stacked, cells.columns, columns))
        header, *body = (" & ".join(row) + r" \\" for row in [names, *texts])
        kind = "tabularx" if any(wrapped) else "tabular"
        width = r"{\linewidth}" if any(wrapped) else ""
        lines = [
            r"\begin{table*}\centering\scriptsize\setlength{\tabcolsep}{3pt}",
            rf"\begin{{{kind}}}{width}{{{''.join(columns)}}}",
            *(r"\toprule", header, r"\midrule", *body, r"\bottomrule"),
            rf"\end{{{kind}}}",
            rf"\caption{{{to_latex(self.caption)}}}",
            *([rf"\label{{tab:{label}}}"] if label else []),
            r"\end{table*}",
        ]
        return "\n".join(lines) + "\n"


def alignment(column: pd.Series) -> str:
    """LaTeX's type for a column: quoted texts wrap, and numbers stand to the right."""
    if column.str.startswith("“").any():
        return WRAPPED
    return "r" if all(re.match(r"[-+(]?\d|nan$|$", cell) for cell in column) else "l"


def stacked(name: str, column: str) -> str:
    """A column's heading in LaTeX. Over numbers it has a word on each line, to stay narrow."""
    words = [f"{{{to_latex(word)}}}" for word in name.split()]
    if column != "r" or len(words) < 2:
        return to_latex(name)
    return r"\shortstack[r]{" + r"\\".join(words) + "}"


def to_latex(text: str) -> str:
    """Latin letters and punctuation as themselves, and anything else as `<U+FFFD>`."""
    known = "".join(c if ord(c) < 0x100 or c in "–—‘’“”…" else f"<U+{ord(c):04X}>" for c in text)  # noqa: RUF001
    return str(unicode_to_latex(known)).replace("--", "-{}-").replace("  ", r" \ ")


def breakable(text: str) -> str:
    """A text in LaTeX for a narrow column, where a long run with no space may break."""
    pieces = LONG_RUN.sub("\\g<0>\0", text).split("\0")
    return r"\allowbreak{}".join(map(to_latex, pieces))
