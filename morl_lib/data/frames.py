"""Rows, columns and Arrow tables as a frame whose index names each row for messages."""

from collections.abc import Iterable, Mapping
from itertools import islice
from typing import Any

import pandas as pd
import pyarrow as pa

from morl_lib.data.cells import PAST_THE_END, check_count, is_list
from morl_lib.runs import limits


def numbered(frame: pd.DataFrame) -> pd.DataFrame:
    return frame.reset_index(drop=True).rename("row {}".format)


def within_limit(rows: Iterable[Any], source: object) -> list[Any]:
    """The rows as a list. A stream is read no further than the limit."""
    kept = list(islice(rows, limits.ROWS + 1))
    check_count(len(kept), source)
    if type(rows).__module__.startswith("datasets."):
        if hasattr(rows, "column_names"):  # a row keeps its own keys, which are the columns
            return [{name: without_padding(cell) for name, cell in row.items()} for row in kept]
        return without_padding(kept)
    return kept


def from_rows(rows: Iterable[Any], column: str, source: object) -> pd.DataFrame:
    """A frame of rows that are dicts. Any other row is the value of `column`."""
    rows = within_limit(rows, source)
    records = [row if isinstance(row, Mapping) else {column: row} for row in rows]
    names = dict.fromkeys(name for record in records for name in record)
    columns = pd.Index(list(names), dtype=object)
    return numbered(pd.DataFrame(records, range(len(records)), columns, dtype=object))


def from_columns(columns: Mapping[Any, Any], source: object) -> pd.DataFrame:
    """A frame of columns that are lists or, as pandas writes by default, dicts keyed by row."""
    if columns and all(isinstance(cells, Mapping) for cells in columns.values()):
        check_count(max(map(len, columns.values())), source)
        series = {name: pd.Series(cells, dtype=object) for name, cells in columns.items()}
        return numbered(pd.concat(series, axis=1, sort=False))
    lists = {
        name: [] if isinstance(cells, Mapping) else within_limit(cells, source)
        for name, cells in columns.items()
    }
    count = max(map(len, lists.values()), default=0)
    # A short column is an error only if it is used.
    padded = {name: cells + [PAST_THE_END] * (count - len(cells)) for name, cells in lists.items()}
    return numbered(pd.DataFrame(padded, dtype=object))


def from_table(table: Any, source: object) -> pd.DataFrame:
    """A frame of a DataFrame, a Dataset, an Arrow table, or any table with `to_pandas`."""
    check_count(len(table), source)
    frame = numbered(table if isinstance(table, pd.DataFrame) else table.to_pandas())
    for name, cells in struct_columns(table).items():
        frame[name] = pd.Series(without_padding(cells), frame.index, object)
    return frame


def struct_columns(table: Any) -> dict[Any, list[Any]]:
    """Arrow's columns of dicts. `to_pandas` would turn some of their integers into floats."""
    if isinstance(table, pa.Table):
        names = [field.name for field in table.schema if "struct<" in str(field.type)]
        return table.select(names).to_pydict()
    if isinstance(table, pd.DataFrame):
        return {
            name: cells.tolist() for name, cells in table.items() if "struct<" in str(cells.dtype)
        }
    if hasattr(table, "features"):  # a Dataset
        names = [field.name for field in table.data.schema if "struct<" in str(field.type)]
        return table.select_columns(names).to_dict() if names else {}
    return {}


def without_padding(value: Any) -> Any:
    """Drop the None values with which Arrow gives every dict in a column the same keys."""
    if isinstance(value, Mapping):
        return {key: without_padding(item) for key, item in value.items() if item is not None}
    if is_list(value):
        return [without_padding(item) for item in value]
    return value
