"""The header among the rows of a sheet or a delimited file, and the table under it."""

import pandas as pd

from morl_lib.data.cells import names, same_name
from morl_lib.data.source import Source

HEADER_WITHIN = 20  # rows; any above the header are a title

Rows = dict[int, list[str]]  # by their numbers, from 1


def possible_headers(file: Source, rows: Rows, column: str) -> list[int]:
    numbers = range(1, HEADER_WITHIN + 1) if file.header_row is None else [file.header_row]
    return [number for number in numbers if names(rows.get(number, []), column)]


def find_header(file: Source, rows: Rows, column: str) -> int:
    if not (found := possible_headers(file, rows, column)):
        start = [row for row in rows.values() if filled(row)][:2]
        raise ValueError(
            f"{file.path} has no header with a column {column!r}; it starts {start!r:.200}. "
            "Give `input_column`, or else `separator` or `header_row` to DataFile. "
            "A text file with one input a line and no header takes format='lines'."
        )
    first, *later = found
    for number in later:  # most likely a cell of data, unless it too looks like a header
        if filled(rows[number]) > filled(rows[first]) or not filled(rows[number - 1]):
            fault = f"could have its header in row {first} or {number}"
            raise file.unsettled(fault, header_row=number)
    return first


def under_header(file: Source, rows: Rows, unit: str) -> pd.DataFrame:
    header, *body = ([cell.strip() for cell in row] for row in rows.values())
    width, kept = max(i + 1 for i, name in enumerate(header) if name), {}
    widest = max(len(header), min(map(len, filter(any, body)), default=0))
    for number, row in zip(list(rows)[1:], body, strict=True):
        if unit == "line" and any(row) and (any(row[width:]) or len(row) > widest):
            raise ValueError(
                f"Line {number} of {file.path} has more cells than the header has names. "
                "Put a cell that holds the separator in double quotes, or name the column."
            )
        cells = (row + [""] * width)[:width]
        if width == 1 or not all(map(same_name, cells, header)):  # joined files repeat headers
            kept[f"{unit} {number}"] = cells
    return pd.DataFrame(list(kept.values()), index=list(kept), columns=header[:width], dtype=object)


def without_empty_rows(table: pd.DataFrame) -> pd.DataFrame:
    return table.loc[(table != "").any(axis=1)]


def filled(row: list[str]) -> int:
    return sum(bool(cell.strip()) for cell in row)
