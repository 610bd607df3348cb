"""Files with one text a line, alone or in parallel."""

import warnings
from collections.abc import Sequence
from itertools import islice

import pandas as pd

from morl_lib.data.cells import check_stream, names
from morl_lib.data.delimited import NO_SEPARATOR, SEPARATORS, cells, read_delimited
from morl_lib.data.headers import HEADER_WITHIN, without_empty_rows
from morl_lib.data.source import Source


def read_text(file: Source, column: str) -> pd.DataFrame:
    """A file whose name leaves open whether it holds lines or a table."""
    top = list(islice(filter(str.strip, file.lines()), HEADER_WITHIN))
    tabs = len(top) > 1 and all("\t" in line.strip() for line in top)
    told = file.separator is not None or file.header_row is not None
    if told or has_header(top, column):
        return read_delimited(file, column, commas=False)
    if tabs:
        fault = f"has tabs but no column {column!r}, so whole lines are the inputs"
        advice = file.advice(fault, format="lines")
        warnings.warn(f"{advice} For one column, give `input_column`.", stacklevel=2)
    return read_lines(file, column)


def has_header(top: list[str], column: str) -> bool:
    """Prose may hold the column's name too, so only a line with the shape of a header counts."""
    if not top:
        return False
    if column != "input" and names(cells(top[0], NO_SEPARATOR), column):
        return True
    if any("\t" in line.strip() and names(cells(line, "\t"), column) for line in top):
        return True
    return any(
        all(separator in line for line in top[:2]) and names(cells(top[0], separator), column)
        for separator in SEPARATORS
    )


def read_lines(file: Source, column: str) -> pd.DataFrame:
    return side_by_side([file]).set_axis([column], axis=1)


def side_by_side(files: Sequence[Source]) -> pd.DataFrame:
    """A column for each file. Only a line that is blank in all of them is dropped."""
    for file in files:
        check_stream(filter(str.strip, file.lines()), file.path)
    columns = [[line.strip() for line in file.lines()] for file in files]
    count = min(map(len, columns))
    if any(any(lines[count:]) for lines in columns):
        sizes = [f"{f.path} has {len(lines):,}" for f, lines in zip(files, columns, strict=True)]
        raise ValueError(f"Parallel files must have as many lines, but {' and '.join(sizes)}.")
    places = [f"line {number}" for number in range(1, count + 1)]
    kept = {i: lines[:count] for i, lines in enumerate(columns)}
    return without_empty_rows(pd.DataFrame(kept, index=places, dtype=object))
