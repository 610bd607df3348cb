"""The sheet of a workbook that has the inputs."""

import warnings
from contextlib import closing

import pandas as pd

from morl_lib.base.settings import check_choice
from morl_lib.data.cells import NoValue, check_stream
from morl_lib.data.headers import (
    Rows,
    find_header,
    possible_headers,
    under_header,
    without_empty_rows,
)
from morl_lib.data.source import Source


def read_workbook(file: Source, column: str) -> pd.DataFrame:
    sheet, rows = find_sheet(file, column)
    first = find_header(file, rows, column)
    check_stream((n for n, row in rows.items() if n > first and any(row)), file.path)
    hidden = errors_and_formulas(file, sheet)
    last = max([*rows, *(number for number, _ in hidden or {})])
    table = under_header(file, {n: rows.get(n, []) for n in range(first, last + 1)}, "row")
    if hidden is None:
        table.loc[(table == "").all(axis=1)] = NoValue("is empty or holds an error")
        return table
    cells = table.to_numpy(copy=True)
    positions = {place: position for position, place in enumerate(table.index)}
    for (number, i), cell in hidden.items():
        position = positions.get(f"row {number}")
        if position is not None and i < table.shape[1] and cells[position, i] == "":
            cells[position, i] = cell
    return without_empty_rows(pd.DataFrame(cells, table.index, table.columns, dtype=object))


def find_sheet(file: Source, column: str) -> tuple[str, Rows]:
    from python_calamine import CalamineError

    try:
        book = pd.read_excel(
            file.location(), None, header=None, dtype=str, na_filter=False, engine="calamine"
        )
    except CalamineError as error:
        raise ValueError(f"Cannot open {file.path} as a workbook: {error}") from None
    sheets = {name: dict(enumerate(s.to_numpy().tolist(), 1)) for name, s in book.items()}
    if file.sheet is not None:
        check_choice("sheet", file.sheet, sheets)
        return file.sheet, sheets[file.sheet]
    named = [name for name, rows in sheets.items() if possible_headers(file, rows, column)]
    if len(named) > 1:
        raise file.unsettled(f"has a column {column!r} in the sheets {named}", sheet=named[0])
    name = (named or list(sheets))[0]
    return name, sheets[name]


def errors_and_formulas(file: Source, name: str) -> dict[tuple[int, int], NoValue] | None:
    """The cells that calamine may give as blank though they are not, by row number and column.

    None if openpyxl cannot read the workbook, as with `.xls` and `.ods`.
    """
    import openpyxl

    faults = {
        "e": NoValue("holds an error, such as #N/A"),
        "f": NoValue("is a formula that gave an error or no text, or was never computed"),
    }
    with file.location().open("rb") as handle, warnings.catch_warnings():
        warnings.simplefilter("ignore")  # of styles and extensions, which do not matter here
        try:
            with closing(openpyxl.load_workbook(handle, read_only=True)) as book:
                book[name].reset_dimensions()
                return {
                    (cell.row, cell.column - 1): faults[cell.data_type]
                    for row in book[name].iter_rows()
                    for cell in row
                    if cell.data_type in faults
                }
        except Exception:  # it has no error class of its own
            return None
