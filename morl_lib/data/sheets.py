"""Rows of cells with a header among them, and how delimited text is split into such rows."""

import csv
import re
import warnings
from collections.abc import Iterator
from itertools import islice
from typing import Any

import pandas as pd

from morl_lib.data.cells import folded, has_name
from morl_lib.data.data_file import DataFile

HEADER_WITHIN = 20  # rows: more than any title takes
NO_SEPARATOR = "\0"  # for a file of one column, in which commas and tabs are text
LARGEST_CELL = 2**31 - 1  # the highest limit that `csv` accepts on every system

Rows = dict[int, list[Any]]  # by number, from 1; a blank cell is ""


def find_header(file: DataFile, rows: Rows, column: str, reference: str) -> int:
    """The number of the first row that names `column`, if nothing but a title is above it."""
    if file.names is not None:
        return file.header_row or 0  # the names stand above the first row
    found = rows_that_name(file, rows, column)
    if not found:
        start = [row for row in rows.values() if any(row)][:2]
        raise ValueError(
            f"{file.path} has no header with a column {column!r}; it starts {start!r:.200}. "
            "Give `input_column`, or else `separator`, `header_row` or `encoding` to DataFile. "
            f"A file with no header takes names={[column, reference]}, or format='lines' if "
            "each line is one input."
        )
    first = found[0]
    header = rows[first]
    for number in found[1:]:
        if filled(rows[number]) > filled(header) or not any(rows.get(number - 1, [])):
            fault = f"could have its header in row {first} or {number}"
            raise file.ambiguous(fault, header_row=number)
    if file.header_row is not None or has_name(header, reference):
        return first
    above = [row for number, row in rows.items() if number < first]
    as_wide = any(filled(row) > 1 and width(row) >= width(header) for row in above)
    if as_wide or filled(rows.get(first - 1, [])) >= filled(header):
        start = [row for row in above if any(row)][:2]
        raise ValueError(
            f"{file.path} has no column {column!r} in its first rows, {start!r:.200}. Name one "
            f"with `input_column`. If row {first} is the header, give "
            f"{file.example(header_row=first)}."
        )
    return first


def rows_that_name(file: DataFile, rows: Rows, column: str) -> list[int]:
    numbers = [file.header_row] if file.header_row else range(1, HEADER_WITHIN + 1)
    return [number for number in numbers if has_name(rows.get(number, []), column)]


def filled(row: list[Any]) -> int:
    return sum(map(bool, row))


def width(row: list[Any]) -> int:
    """The number of cells up to the last that is filled."""
    return max((position for position, cell in enumerate(row, 1) if cell), default=0)


def as_frame(header: list[Any], body: Rows, unit: str) -> pd.DataFrame:
    """The cells under the header's names, without empty rows."""
    header = header[: width(header)]
    names = list(map(folded, header))
    kept = {}
    for number, row in body.items():
        cells = (row + [""] * len(header))[: len(header)]
        # Files that were joined repeat their header.
        repeated = len(header) > 1 and list(map(folded, cells)) == names
        if any(cells) and not repeated:
            kept[f"{unit} {number}"] = cells
    return pd.DataFrame(list(kept.values()), list(kept), header, dtype=object)


def read_delimited(file: DataFile, column: str, reference: str) -> pd.DataFrame:
    lines = list(islice(file.lines(), file.header_row or HEADER_WITHIN))
    separators = [file.separator or separator_beside(column, line) for line in lines]
    fallback = next(filter(None, separators), ",")  # for the lines that do not name the column
    top = {i + 1: split(line, separators[i] or fallback) for i, line in enumerate(lines)}
    first = find_header(file, top, column, reference)
    if file.names is None:
        separator = separators[first - 1] or fallback
    else:
        usual = "," if file.kind() == "csv" else "\t"
        separator = file.separator or (usual if len(file.names) > 1 else NO_SEPARATOR)
    limit = csv.field_size_limit(LARGEST_CELL)
    try:
        file.check_length(islice(delimited_rows(file, first, separator), 1, None))
        body = dict(delimited_rows(file, first, separator))
    finally:
        csv.field_size_limit(limit)  # it belongs to the whole process
    header = body.pop(first)
    check_widths(file, header, body)
    if file.quotes is None:
        check_quotes(file, len(header), body, separator)
    return as_frame(header, body, "line")


def separator_beside(column: str, line: str) -> str | None:
    """The comma, tab, semicolon or bar next to the column's name, if the line has that name."""
    margin = r'(?:"|[^\S\t])*'  # quotes, and any space but a tab
    name = margin + re.escape(folded(column)) + margin
    at_start = rf"^{name}([,\t;|]|$)"
    further_on = rf"([,\t;|]){name}(?:\2|$)"
    match = re.search(f"{at_start}|{further_on}", line.casefold())
    return (match[1] or match[2] or NO_SEPARATOR) if match else None


def split(line: str, separator: str) -> list[str]:
    """The cells of one line that may be a header."""
    start = line[: csv.field_size_limit()]
    cells = next(csv.reader([start], delimiter=separator, skipinitialspace=True))
    return [cell.strip() for cell in cells]


def delimited_rows(file: DataFile, first: int, separator: str) -> Iterator[tuple[int, list[str]]]:
    """The header and each later row that is not empty, with the line on which it starts."""
    skip = first - 1
    if file.names is not None:
        skip = first
        yield first, list(file.names)
    reader = csv.reader(
        islice(file.lines(), skip, None),
        delimiter=separator,
        skipinitialspace=True,
        quoting=csv.QUOTE_NONE if file.quotes is False else csv.QUOTE_MINIMAL,
        strict=True,  # or else one stray quote would swallow the rows below it
    )
    number = skip + 1
    try:
        for row in reader:
            cells = [cell.strip() for cell in row]
            if any(cells):
                yield number, cells
            number = skip + reader.line_num + 1
    except csv.Error as error:
        fault = f"has a stray quote at line {number} ({error})"
        raise file.ambiguous(fault, quotes=False) from None


def check_widths(file: DataFile, header: list[str], body: Rows) -> None:
    named = width(header)
    # Some programs end every row with a separator.
    most = max(len(header), min(map(len, body.values()), default=0))
    for number, row in body.items():
        if any(row[named:]) or len(row) > most:
            raise ValueError(
                f"Line {number} of {file.path} has more cells than there are names of columns. "
                "Put a cell that holds the separator in double quotes, or name the column."
            )
        if file.names and file.separator is None and len(row) < named:
            raise file.ambiguous(f"has fewer cells than names at line {number}", separator=";")


def check_quotes(file: DataFile, columns: int, body: Rows, separator: str) -> None:
    """Catch stray quotes: `"Great` in one row and `15"` in a later one look like one cell."""
    # Scripts that write tabs or bars seldom quote their cells.
    seldom_quoted = separator in "\t|" or (separator == NO_SEPARATOR and file.kind() != "csv")
    for number, row in body.items():
        broken = [cell for cell in row if "\n" in cell]
        if not broken:
            continue
        lines = filter(None, separator.join(row).split("\n"))
        whole_rows = all(line.count(separator) + 1 == columns for line in lines)
        if whole_rows or (seldom_quoted and separator in "".join(broken)):
            if any('""' in line for line in file.lines()):  # its writer does quote cells
                return
            message = (
                f"{file.path} has quotes that join rows at line {number}. If they are plain text, "
                f"give {file.example(quotes=False)}. If the cell has line breaks, give quotes=True."
            )
            if seldom_quoted:
                raise ValueError(message)
            warnings.warn(message, stacklevel=2)
            return
