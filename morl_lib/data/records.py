"""Lists and dicts as tables, in the layouts that pandas and `datasets` write."""

from collections.abc import Iterable, Mapping, Sequence
from itertools import islice
from typing import Any

import pandas as pd

from morl_lib.base import limits
from morl_lib.data.cells import check_count, folded, names, numbered, same_name
from morl_lib.data.chats import CHAT_COLUMNS, is_chat

PAST_THE_END = object()  # pads a column that is shorter than another


def from_rows(rows: Iterable[Any], column: str, source: object) -> pd.DataFrame:
    """A row that is not a dict is the value of `column`."""
    rows = list(islice(rows, limits.ROWS + 1))
    check_count(len(rows), source)
    records = [row if isinstance(row, Mapping) else {column: row} for row in rows]
    return numbered(pd.DataFrame(records, index=range(len(records)), dtype=object))


def from_mapping(data: Mapping[Any, Any], column: str, source: object) -> pd.DataFrame:
    """Columns by name, rows by key, or one row."""
    inputs = [cells for name, cells in data.items() if same_name(name, column)]
    if not inputs and isinstance(data.get("columns"), list) and isinstance(data.get("data"), list):
        check_count(len(data["data"]), source)
        if all(isinstance(row, list) for row in data["data"]):
            return numbered(pd.DataFrame(data["data"], columns=data["columns"], dtype=object))
    if is_one_row(data, column):
        return from_rows([data], column, source)
    lists = {name: cells for name, cells in data.items() if isinstance(cells, list)}
    if lists and not any(isinstance(cells, Mapping) for cells in inputs):
        return from_columns(lists, source)
    dicts = {name: cells for name, cells in data.items() if isinstance(cells, Mapping)}
    if not dicts:
        return from_rows([data] if data else [], column, source)
    # pandas writes columns, each keyed by row, unless it is told to write rows.
    if inputs or all(str(key).isdigit() for key in next(iter(dicts.values()))):
        check_count(max(map(len, dicts.values())), source)
        columns = {name: pd.Series(cells, dtype=object) for name, cells in dicts.items()}
        return numbered(pd.concat(columns, axis=1, sort=False))
    table = from_rows(dicts.values(), column, source)
    return table.set_axis([f"row {key!r}" for key in dicts])


def is_one_row(data: Mapping[Any, Any], column: str) -> bool:
    """Whether it holds one input or one chat, and not a column of them."""
    if inputs := [cell for name, cell in data.items() if same_name(name, column)]:
        return any(is_chat(cell) or not isinstance(cell, list | Mapping) for cell in inputs)
    return any(is_chat(cell) for name, cell in data.items() if folded(name) in CHAT_COLUMNS)


def from_columns(columns: Mapping[Any, Sequence[Any]], source: object) -> pd.DataFrame:
    count = max(map(len, columns.values()))
    check_count(count, source)
    padded = {
        name: pd.Series([*cells, *[PAST_THE_END] * (count - len(cells))], dtype=object)
        for name, cells in columns.items()
    }
    return numbered(pd.DataFrame(padded))


def fields_with_rows(data: Mapping[Any, Any], column: str) -> list[Any]:
    """The keys under which there is a whole table: those with `column`, if any has it."""
    if any(same_name(key, column) and not holds_rows(data[key]) for key in data):
        return []
    if is_one_row(data, column):
        return []
    found = {}
    for key, value in data.items():
        if holds_rows(value):
            found[key] = any(names(row, column) for row in members(value))
        elif isinstance(value, Mapping) and any(
            same_name(name, column) and isinstance(cells, list) for name, cells in value.items()
        ):
            found[key] = True
    if any(found.values()):
        return [key for key in found if found[key]]
    if any(isinstance(data[key], list) and data[key] for key in data.keys() - found.keys()):
        return []  # they are columns of dicts, among others
    return list(found)


def holds_rows(value: Any) -> bool:
    rows = members(value)
    return bool(rows) and all(isinstance(row, Mapping) for row in rows)


def members(value: Any) -> list[Any]:
    """What a list or a dict holds, less any nulls."""
    if isinstance(value, Mapping):
        value = list(value.values())
    return [row for row in value if row is not None] if isinstance(value, list) else []
