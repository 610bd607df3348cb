"""Cells between commas, tabs, semicolons or bars."""

import csv
import re
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import islice
from typing import Any

import pandas as pd

from morl_lib.data.cells import EMPTY, check_stream, listed, names
from morl_lib.data.headers import (
    HEADER_WITHIN,
    Rows,
    find_header,
    under_header,
    without_empty_rows,
)
from morl_lib.data.source import Source

SEPARATORS = ",\t;|"
NO_SEPARATOR = "\0"  # in a file of one column, commas and the rest are text
LARGEST_CELL = 2**31 - 1  # the most that `csv` takes on every system


def read_delimited(file: Source, column: str, commas: bool = True) -> pd.DataFrame:
    """`commas` is whether the file is named as a CSV, where quotes are expected."""

    def separator_of(line: str) -> str:
        def fit(separator: str) -> tuple[bool, int]:
            return names(row := cells(line, separator), column), len(row)

        if file.separator is not None:
            return file.separator
        return max(NO_SEPARATOR + SEPARATORS, key=fit)

    depth = HEADER_WITHIN if file.header_row is None else file.header_row
    top = dict(enumerate(islice(file.lines(), depth), 1))
    first = find_header(
        file, {n: cells(line, separator_of(line)) for n, line in top.items()}, column
    )
    separator, quotes = separator_of(top[first]), file.quotes is not False
    # Scripts that write tabs or bars seldom quote their cells.
    seldom_quoted = separator in "\t|" or (separator == NO_SEPARATOR and not commas)
    with cells_of_any_size():
        body = reader(islice(file.lines(), first, None), separator, quotes)
        check_stream(filter(any, body), file.path)
        lines = list(islice(file.lines(), first - 1, None))
        rows = parse(file, lines, first, separator, quotes, seldom_quoted and file.quotes is None)
    if file.quotes is None and (joined := joined_rows(rows, lines, separator)):
        fault = f"has quotes that join rows at {listed([f'line {number}' for number in joined])}"
        advice = file.advice(fault, quotes=False)
        advice += " If the cells do hold line breaks, give quotes=True."
        if seldom_quoted:
            raise ValueError(advice)
        warnings.warn(advice, stacklevel=2)
    table = under_header(file, rows, "line")
    if quotes and table.shape[1] == 1:  # writers tell a blank cell from an empty line so
        blank = [n for n, row in rows.items() if row == [""] and lines[n - first].strip() == '""']
        table.loc[[f"line {number}" for number in blank]] = EMPTY
    return without_empty_rows(table)


def parse(
    file: Source, lines: list[str], first: int, separator: str, quotes: bool, unsure: bool
) -> Rows:
    """Strictly, since one stray quote would otherwise swallow the rows below it."""
    source, rows, number = reader(lines, separator, quotes, strict=True), {}, first
    try:
        for row in source:
            if unsure and any(separator in cell and "\n" in cell for cell in row):
                raise file.unsettled(f"has quotes that join rows at line {number}", quotes=False)
            rows[number], number = row, first + source.line_num
    except csv.Error as error:
        if unsure and not re.search(f'(?m)(^|[{separator}])"', "".join(lines[: number - first])):
            return parse(file, lines, first, separator, quotes=False, unsure=False)
        fault = f"has a stray quote at line {number} ({error})"
        raise file.unsettled(fault, quotes=False) from None
    return rows


def joined_rows(rows: Rows, lines: list[str], separator: str) -> list[int]:
    """The rows of several lines that could each be a row, were the quotes plain text.

    There are none if the file shows that its writer quotes cells, by doubling a quote in one.
    """
    if len(rows) == len(lines):
        return []
    first, *starts = rows
    width, joined = len(rows[first]), []
    for start, end in zip(starts, [*starts[1:], first + len(lines)], strict=False):
        own = [line for line in lines[start - first : end - first] if line.strip()]
        text = "".join(own)
        if any('"' in cell and '"' + cell.replace('"', '""') + '"' in text for cell in rows[start]):
            return []
        if len(own) > 1 and all(line.count(separator) + 1 == width for line in own):
            joined.append(start)
    return joined


def cells(line: str, separator: str) -> list[str]:
    """The cells of a line that may be a header."""
    return next(reader([line[: csv.field_size_limit()]], separator))


def reader(lines: Iterable[str], separator: str, quotes: bool = True, strict: bool = False) -> Any:
    quoting: Any = csv.QUOTE_MINIMAL if quotes else csv.QUOTE_NONE
    return csv.reader(
        lines, delimiter=separator, skipinitialspace=True, quoting=quoting, strict=strict
    )


@contextmanager
def cells_of_any_size() -> Iterator[None]:
    """The limit belongs to the whole process, so it is put back."""
    before = csv.field_size_limit(LARGEST_CELL)
    try:
        yield
    finally:
        csv.field_size_limit(before)
