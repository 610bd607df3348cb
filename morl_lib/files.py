"""A user's file as a table of text, indexed by where each row stands in the file."""

import csv
import io
import json
import re
from os import PathLike
from pathlib import Path
from typing import Any

import pandas as pd
from pydantic import Field, PositiveInt

from morl_lib.base.settings import Settings, check_choice

SEPARATORS = ",\t;|"
NO_SEPARATOR = "\0"  # in a file of one column, commas and the rest are text
HEADER_WITHIN = 20  # rows; any above the header are a title

Rows = dict[int, list[str]]  # by their numbers, from 1


class DataFile(Settings):
    """A file, and the options that settle how to read it. Most files need none."""

    path: Path
    encoding: str = "utf-8"
    separator: str | None = Field(None, min_length=1, max_length=1)
    quotes: bool | None = None
    """Whether a double quote opens a cell, as a spreadsheet writes it, or is plain text."""
    header_row: PositiveInt | None = None
    sheet: str | None = None

    def __init__(self, path: str | PathLike[str] | None = None, **options: Any) -> None:
        super().__init__(**options | {"path": path})

    def read(self, column: str) -> pd.DataFrame:
        """The rows that are not empty. The header is the row that names `column`."""
        readers = dict.fromkeys([".csv", ".tsv"], self.delimited)
        readers |= dict.fromkeys([".xlsx", ".xlsm", ".xls", ".ods"], self.workbook)
        readers |= {".jsonl": self.json_lines, ".parquet": self.parquet, ".txt": self.plain}
        if (suffix := self.path.suffix.lower()) not in readers:
            raise ValueError(
                f"{str(self.path)!r:.80} is not the name of a {', '.join(readers)} file. "
                "To give texts themselves, put them in a list."
            )
        table = readers[suffix](column)
        return table[~(table.isna() | table.isin([""])).all(axis=1)]

    def lines(self) -> list[str]:
        try:
            text = self.path.expanduser().read_text(self.encoding)
        except (UnicodeError, LookupError) as error:
            raise self.wrong_encoding(str(error)) from None
        if "\0" in text:
            raise self.wrong_encoding("it holds zero bytes")
        return io.StringIO(text.removeprefix("\ufeff")).readlines()

    def plain(self, column: str) -> pd.DataFrame:
        if self.separator or self.header_row:
            return self.delimited(column)
        rows = {number: [line] for number, line in enumerate(self.lines(), 1)}
        return self.under_header({0: [column]} | rows, "line")

    def parquet(self, column: str) -> pd.DataFrame:
        return pd.read_parquet(self.path).reset_index(drop=True).rename("row {}".format)

    def json_lines(self, column: str) -> pd.DataFrame:
        records = {}
        for number, line in enumerate(self.lines(), 1):
            try:
                value = json.loads(line.strip() or "{}", parse_int=str, parse_float=str)
            except json.JSONDecodeError as error:
                raise ValueError(f"Line {number} of {self.path} is no JSON: {error.msg}.") from None
            records[f"line {number}"] = value if isinstance(value, dict) else {column: value}
        return pd.DataFrame(list(records.values()), index=list(records))

    def workbook(self, column: str) -> pd.DataFrame:
        from python_calamine import CalamineError

        try:
            book = pd.read_excel(
                self.path, None, header=None, dtype=str, na_filter=False, engine="calamine"
            )
        except CalamineError as error:
            raise ValueError(f"Cannot open {self.path} as a workbook: {error}") from None
        sheets = {name: dict(enumerate(s.to_numpy().tolist(), 1)) for name, s in book.items()}
        if self.sheet is not None:
            check_choice("sheet", self.sheet, sheets)
            sheets = {self.sheet: sheets[self.sheet]}
        named = [name for name, rows in sheets.items() if self.headers(rows, column)]
        if len(named) > 1:
            raise self.unsettled(f"has a column {column!r} in the sheets {named}", sheet=named[0])
        rows = sheets[(named or list(sheets))[0]]
        first = self.header(rows, column)
        return self.under_header({n: row for n, row in rows.items() if n >= first}, "row")

    def delimited(self, column: str) -> pd.DataFrame:
        lines = self.lines()

        def cells(line: str, separator: str) -> list[str]:
            return next(reader([line[: csv.field_size_limit()]], separator))

        def separator_of(line: str) -> str:
            def fit(separator: str) -> tuple[bool, int]:
                return names(row := cells(line, separator), column), len(row)

            return self.separator or max(NO_SEPARATOR + SEPARATORS, key=fit)

        top = enumerate(lines[: self.header_row or HEADER_WITHIN], 1)
        first = self.header({n: cells(line, separator_of(line)) for n, line in top}, column)
        separator = separator_of(lines[first - 1])
        rows = self.parse(lines[first - 1 :], first, separator, self.quotes is not False)
        return self.under_header(rows, "line")

    def parse(self, lines: list[str], first: int, separator: str, quotes: bool) -> Rows:
        """Strictly, since one stray quote would otherwise swallow the rows below it."""
        quoting = csv.QUOTE_MINIMAL if quotes else csv.QUOTE_NONE
        source, rows, number = reader(lines, separator, quoting=quoting, strict=True), {}, first
        # Scripts that write tabs or bars seldom quote their cells.
        unsure = quotes and separator in "\t|" and self.quotes is None
        try:
            for row in source:
                if unsure and any(separator in cell and "\n" in cell for cell in row):
                    raise self.unsettled(
                        f"has quotes that join rows at line {number}", quotes=False
                    )
                rows[number], number = row, first + source.line_num
        except csv.Error as error:
            if unsure and not re.search(
                f'(?m)(^|[{separator}])"', "".join(lines[: number - first])
            ):
                return self.parse(lines, first, separator, quotes=False)
            fault = f"has a stray quote or a huge cell at line {number} ({error})"
            raise self.unsettled(fault, quotes=False) from None
        return rows

    def headers(self, rows: Rows, column: str) -> list[int]:
        numbers = [self.header_row] if self.header_row else range(1, HEADER_WITHIN + 1)
        return [number for number in numbers if names(rows.get(number, []), column)]

    def header(self, rows: Rows, column: str) -> int:
        if not (found := self.headers(rows, column)):
            start = [row for row in rows.values() if filled(row)][:2]
            raise ValueError(
                f"{self.path} has no header with a column {column!r}; it starts {start!r:.200}. "
                "Give `input_column`, or else `separator` or `header_row` to DataFile. "
                "A file with no header must be a .txt, with one input a line."
            )
        first, *later = found
        for number in later:  # most likely a cell of data, unless it too looks like a header
            if filled(rows[number]) > filled(rows[first]) or not filled(rows[number - 1]):
                fault = f"could have its header in row {first} or {number}"
                raise self.unsettled(fault, header_row=number)
        return first

    def under_header(self, rows: Rows, unit: str) -> pd.DataFrame:
        header, *body = ([cell.strip() for cell in row] for row in rows.values())
        width, kept = max(i + 1 for i, name in enumerate(header) if name), {}
        widest = max(len(header), min(map(len, filter(any, body)), default=0))
        for number, row in zip(list(rows)[1:], body, strict=True):
            if unit == "line" and any(row) and (any(row[width:]) or len(row) > widest):
                raise ValueError(
                    f"Line {number} of {self.path} has more cells than the header has names. "
                    "Put a cell that holds the separator in double quotes, or name the column."
                )
            cells = (row + [""] * width)[:width]
            if width == 1 or not all(map(same_name, cells, header)):  # joined files repeat headers
                kept[f"{unit} {number}"] = cells
        return pd.DataFrame(list(kept.values()), index=list(kept), columns=header[:width])

    def wrong_encoding(self, why: str) -> ValueError:
        return ValueError(
            f"{self.path} is not {self.encoding} text: {why}. Save it as UTF-8, or give "
            f"DataFile({str(self.path)!r}, encoding=...); Windows writes 'cp1252' or 'utf-16'."
        )

    def unsettled(self, fault: str, **option: Any) -> ValueError:
        [(name, value)] = option.items()
        example = f"DataFile({str(self.path)!r}, {name}={value!r})"
        return ValueError(f"{self.path} {fault}. Settle it with `{name}`, as in {example}.")


def reader(lines: list[str], separator: str, **options: Any) -> Any:
    return csv.reader(lines, delimiter=separator, skipinitialspace=True, **options)


def folded(name: object) -> str:
    """What two spellings of a column's name share."""
    return str(name).removeprefix("\ufeff").strip().casefold()


def same_name(one: object, other: object) -> bool:
    return folded(one) == folded(other)


def names(row: list[str], column: str) -> bool:
    return folded(column) in map(folded, row)


def filled(row: list[str]) -> int:
    return sum(bool(cell.strip()) for cell in row)
