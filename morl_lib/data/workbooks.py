"""Workbooks. A cell is read as the text that it shows, which is what the sheet's CSV holds."""

import datetime
import io
import warnings
import zipfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, contextmanager, suppress
from contextvars import ContextVar
from itertools import repeat
from typing import Any, TypeVar
from xml.etree import ElementTree

import pandas as pd

from morl_lib.data.cells import NoValue, check_count
from morl_lib.data.data_file import DataFile
from morl_lib.data.number_formats import DAY_ZERO, shown
from morl_lib.data.sheets import HEADER_WITHIN, Rows, as_frame, find_header, rows_that_name, width
from morl_lib.engine.settings import check_choice

ERROR = NoValue("holds an error, such as #N/A")
FORMULA = NoValue("is a formula that gave no text, or was never computed")
XLS_SHORT_DATE = 14  # the number of the built-in format that openpyxl calls "mm-dd-yy"
MAC_DAY_ZERO = datetime.datetime(1904, 1, 1)
BY_VALUE = ContextVar("BY_VALUE", default=False)

T = TypeVar("T")


def by_value(read: Callable[[], T]) -> T:
    """Call `read` with cells read as version 0.2 read them, which its stored runs need."""
    token = BY_VALUE.set(True)
    try:
        return read()
    finally:
        BY_VALUE.reset(token)


def cell_text(value: Any, code: str | None = None) -> str:
    if value is None or not BY_VALUE.get():
        return shown(value, code)
    if isinstance(value, float) and value.is_integer():
        return str(int(value))
    return f"{value} 00:00:00" if type(value) is datetime.date else str(value)


def read_xlsx(file: DataFile, column: str, reference: str) -> pd.DataFrame:
    """openpyxl streams the cells, so one that is far from the others costs no memory."""
    name = find_sheet(file, xlsx_sheets(file, last=file.header_row or HEADER_WITHIN), column)
    rows = xlsx_sheets(file, name)[name]
    if any(FORMULA in row for row in rows.values()):
        # openpyxl gives formulas or their results, not both. A formula with no result stays.
        for number, results in xlsx_sheets(file, name, results=True)[name].items():
            rows[number] = [new or old for new, old in zip(results, rows[number], strict=True)]
    return sheet_frame(file, rows, column, reference)


def read_workbook(file: DataFile, column: str, reference: str) -> pd.DataFrame:
    """Any kind of workbook, whatever its suffix."""
    import xlrd

    with opening(file, "a workbook") as handle:
        content = handle.read()
        kind = "" if BY_VALUE.get() else xlrd.inspect_format(content=content)
    if kind == "xlsx":
        with suppress(ValueError):  # calamine opens some that openpyxl refuses
            return read_xlsx(file, column, reference)
    reader = {"xls": xls_sheets, "ods": ods_sheets}.get(kind, unformatted_sheets)
    with opening(file, "a workbook"):
        sheets = {name: sheet_rows(rows) for name, rows in reader(content)}
    return sheet_frame(file, sheets[find_sheet(file, sheets, column)], column, reference)


@contextmanager
def opening(file: DataFile, kind: str, advice: str = "") -> Iterator[Any]:
    with file.location().open("rb") as handle, warnings.catch_warnings():
        warnings.simplefilter("ignore")  # of styles and extensions, which do not matter here
        try:
            yield handle
        except Exception as error:  # the readers have no common class of errors
            raise ValueError(f"Cannot open {file.path} as {kind}: {error}.{advice}") from None


def xlsx_sheets(
    file: DataFile, only: str | None = None, last: int | None = None, results: bool = False
) -> dict[str, Rows]:
    import openpyxl
    from openpyxl.utils.escape import unescape

    def text_of(cell: Any) -> str | NoValue:
        if cell.data_type in ("e", "f"):
            return ERROR if cell.data_type == "e" else FORMULA
        if isinstance(cell.value, str):
            return unescape(cell.value)
        return cell_text(cell.value, cell.number_format)

    sheets = {}
    with (
        opening(file, ".xlsx", " For other workbooks, give format='excel'.") as handle,
        closing(openpyxl.load_workbook(handle, read_only=True, data_only=results)) as book,
    ):
        for sheet in [book[only]] if only else book.worksheets:
            sheet.reset_dimensions()  # some programs save a wrong size
            rows = sheet.iter_rows(max_row=last)
            sheets[sheet.title] = sheet_rows(map(text_of, row) for row in rows)
    return sheets


def xls_sheets(content: bytes) -> Iterator[tuple[str, Any]]:
    import xlrd

    book = xlrd.open_workbook(
        file_contents=content, formatting_info=True, ragged_rows=True, logfile=io.StringIO()
    )

    def text_of(cell: Any) -> str | NoValue:
        if cell.ctype == xlrd.XL_CELL_ERROR:
            return ERROR
        if isinstance(cell.value, str):
            return cell.value
        key = book.xf_list[cell.xf_index].format_key
        code = "mm-dd-yy" if key == XLS_SHORT_DATE else book.format_map[key].format_str
        value = bool(cell.value) if cell.ctype == xlrd.XL_CELL_BOOLEAN else cell.value
        return shown(value, code, MAC_DAY_ZERO if book.datemode else DAY_ZERO)

    for sheet in book.sheets():
        yield sheet.name, (map(text_of, row) for row in sheet.get_rows())


def ods_sheets(content: bytes) -> Iterator[tuple[str, Any]]:
    """An OpenDocument file stores what each cell shows, which calamine does not return."""
    with zipfile.ZipFile(io.BytesIO(content)) as archive:
        document = ElementTree.fromstring(archive.read("content.xml"))
    for sheet in document.iterfind(".//{*}spreadsheet/{*}table"):
        yield attribute(sheet, "name"), ods_rows(sheet)


def ods_rows(sheet: ElementTree.Element) -> Iterator[list[str | NoValue]]:
    for row in sheet.iterfind(".//{*}table-row"):
        cells = []
        for cell in row:
            cells += [ods_cell(cell)] * int(attribute(cell, "number-columns-repeated") or 1)
        yield from repeat(cells[: width(cells)], int(attribute(row, "number-rows-repeated") or 1))


def ods_cell(cell: ElementTree.Element) -> str | NoValue:
    if attribute(cell, "value-type") == "error":
        return ERROR
    text = "\n".join(map(ods_text, cell.iterfind("{*}p")))
    day = attribute(cell, "date-value")
    if day and (not text or text == datetime.datetime.fromisoformat(day).ctime()):
        return day.replace("T", " ").removesuffix(" 00:00:00")  # pandas stores no format
    return text or attribute(cell, "value")


def ods_text(element: ElementTree.Element) -> str:
    spaces = {"s": " " * int(attribute(element, "c") or 1), "tab": "\t", "line-break": "\n"}
    own = spaces.get(element.tag.rpartition("}")[2], element.text or "")
    return own + "".join(ods_text(child) + (child.tail or "") for child in element)


def attribute(element: ElementTree.Element, name: str) -> str:
    """The last attribute of this name in any namespace. LibreOffice marks errors in its own."""
    values = {key.rpartition("}")[2]: value for key, value in element.items()}
    return values.get(name, "")


def unformatted_sheets(content: bytes) -> Iterator[tuple[str, Any]]:
    """calamine also reads .xlsb, but gives values without their formats."""
    from python_calamine import CalamineWorkbook, CellError

    def text_of(value: Any) -> str | NoValue:
        return ERROR if isinstance(value, CellError) else cell_text(value)

    book = CalamineWorkbook.from_filelike(io.BytesIO(content))
    for name in book.sheet_names:
        sheet = book.get_sheet_by_name(name)
        check_count(sheet.total_height, f"the sheet {name!r}")
        rows = sheet.to_python(skip_empty_area=False, preserve_errors=not BY_VALUE.get())
        yield name, (map(text_of, row) for row in rows)


def sheet_rows(rows: Iterable[Iterable[str | NoValue]]) -> Rows:
    """The rows that are not empty, with their texts stripped."""
    kept = {}
    for number, row in enumerate(rows, 1):
        cells = [cell.strip() if isinstance(cell, str) else cell for cell in row]
        if any(cells):
            kept[number] = cells
    return kept


def find_sheet(file: DataFile, sheets: dict[str, Rows], column: str) -> str:
    if file.sheet is not None:
        check_choice("sheet", file.sheet, sheets)
        return file.sheet
    found = [name for name, rows in sheets.items() if rows_that_name(file, rows, column)]
    if file.names is not None:
        found = [name for name, rows in sheets.items() if rows]
    if len(found) > 1:
        raise file.ambiguous(f"has inputs in each of the sheets {found}", sheet=found[0])
    return (found or list(sheets))[0]


def sheet_frame(file: DataFile, rows: Rows, column: str, reference: str) -> pd.DataFrame:
    first = find_header(file, rows, column, reference)
    body = {number: row for number, row in rows.items() if number > first}
    check_count(len(body), file.path)
    return as_frame(list(file.names or rows[first]), body, "row")
