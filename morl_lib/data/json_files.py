"""JSON and JSON Lines. Numbers stay as they were typed."""

import json
from typing import Any

import pandas as pd

from morl_lib.base.settings import check_choice
from morl_lib.data.cells import check_stream
from morl_lib.data.records import fields_with_rows, from_mapping, from_rows
from morl_lib.data.source import Source

DECODER = json.JSONDecoder(parse_int=str, parse_float=str)


def read_json(file: Source, column: str) -> pd.DataFrame:
    """One document or else, as in `datasets`, one on each line."""
    try:
        data = DECODER.decode("".join(file.lines()).rstrip() or "[]")
    except json.JSONDecodeError as error:
        if error.msg == "Extra data" and file.field is None:
            return line_by_line(file, column)
        raise no_json(file, error.lineno, error) from None
    data = rows_in(file, data, column)
    if isinstance(data, dict):
        return from_mapping(data, column, file.path)
    return from_rows(data if isinstance(data, list) else [data], column, file.path)


def rows_in(file: Source, data: Any, column: str) -> Any:
    if file.field is not None:
        if not isinstance(data, dict):
            raise ValueError(f"{file.path} has no keys at its top, so leave out `field`.")
        check_choice("field", file.field, data)
        return data[file.field]
    if not isinstance(data, dict) or not (fields := fields_with_rows(data, column)):
        return data
    if len(fields) > 1:
        raise file.unsettled(f"has rows under each of {fields!r:.200}", field=fields[0])
    return data[fields[0]]


def read_json_lines(file: Source, column: str) -> pd.DataFrame:
    if next(filter(str.strip, file.lines()), "").lstrip().startswith("["):
        return read_json(file, column)
    return line_by_line(file, column)


def line_by_line(file: Source, column: str) -> pd.DataFrame:
    check_stream(filter(str.strip, file.lines()), file.path)
    rows = {}
    for number, line in enumerate(file.lines(), 1):
        if text := line.removeprefix("\ufeff").strip():  # joined files repeat the mark
            try:
                rows[f"line {number}"] = DECODER.decode(text)
            except json.JSONDecodeError as error:
                raise no_json(file, number, error) from None
    return from_rows(rows.values(), column, file.path).set_axis(list(rows))


def no_json(file: Source, number: int, error: json.JSONDecodeError) -> ValueError:
    return ValueError(f"Line {number} of {file.path} is no JSON: {error.msg}.")
