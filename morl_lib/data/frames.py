"""Whatever was given as data, as a frame whose index says where each row stands."""

import os
import warnings
from collections.abc import Iterable, Mapping, Sized
from itertools import islice
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from morl_lib.base import limits
from morl_lib.data.cells import check_count, numbered
from morl_lib.data.data_file import KINDS, DataFile, inner_suffix, parallel
from morl_lib.data.records import fields_with_rows, from_mapping, from_rows

IN_MEMORY = "the data"
FOR_FILES = (
    "Give one file by its path alone, parallel files as "
    "DataFile('source.txt', references='target.txt'), and the parts of a table joined into one."
)


def as_frame(data: Any, input_column: str, reference_column: str) -> tuple[pd.DataFrame, str]:
    """The frame, and what to call the data."""
    if isinstance(data, str | PathLike):
        data = DataFile(data)
    if isinstance(data, DataFile):
        return data.read(input_column, reference_column), str(data.path)
    if isinstance(data, bytes) or not (isinstance(data, Iterable) or is_table(data)):
        raise TypeError(f"The data must be a file, a list of strings or a table, not {data!r:.80}.")
    if isinstance(data, Mapping):
        return from_dict(data, input_column, reference_column)
    if isinstance(data, Sized):
        check_count(len(data), IN_MEMORY)
        if hasattr(data, "to_pandas"):  # a stream has it too, but may never end
            data = data.to_pandas()
    if isinstance(data, np.ndarray) and data.ndim == 2 and data.shape[1] == 1:
        data = data[:, 0]
    if isinstance(data, pd.Series) and data.dtype != object:
        data = data.to_frame(input_column)
    if isinstance(data, np.ndarray) and (data.ndim == 2 or data.dtype.names is not None):
        data = pd.DataFrame(data)
    if isinstance(data, pd.DataFrame):
        return numbered(data), IN_MEMORY
    return from_rows(first_rows(data), input_column, IN_MEMORY), IN_MEMORY


def from_dict(
    data: Mapping[Any, Any], input_column: str, reference_column: str
) -> tuple[pd.DataFrame, str]:
    """Columns, a file for each column, splits, or what a JSON file held."""
    values = list(data.values())
    if values and all(isinstance(value, PathLike | DataFile) for value in values):
        files = [value if isinstance(value, DataFile) else DataFile(value) for value in values]
        source = " and ".join(str(file.path) for file in files)
        return parallel(files).set_axis(list(data), axis=1), source
    if values and all(map(is_table, values)):
        splits = list(data)
    else:
        if any(
            isinstance(value, str | bytes) or not isinstance(value, Iterable) for value in values
        ):
            raise TypeError(
                f"Each column must be a list of strings, unlike in {data!r:.80}. {FOR_FILES}"
            )
        data = {k: v if isinstance(v, Mapping) else first_rows(v) for k, v in data.items()}
        splits = fields_with_rows(data, input_column)
    if len(splits) > 1:
        raise ValueError(
            f"The data has the splits {splits!r:.200}. Give one, as in data[{splits[0]!r}]."
        )
    if splits:
        return as_frame(data[splits[0]], input_column, reference_column)
    return from_mapping(data, input_column, IN_MEMORY), IN_MEMORY


def is_table(value: Any) -> bool:
    """A DataFrame, a Dataset or the like, but not one column of it."""
    return hasattr(value, "columns") or hasattr(value, "column_names")


def first_rows(data: Iterable[Any]) -> list[Any]:
    """Enough rows to know whether there are too many. Files are no rows."""
    rows = list(islice(data, limits.ROWS + 1))
    if rows and all(isinstance(row, PathLike | DataFile) for row in rows):
        raise ValueError(f"A list of files could be parallel files or parts of one. {FOR_FILES}")
    return rows


def warn_of_file_names(inputs: list[str]) -> None:
    def is_file_name(text: str) -> bool:
        if len(text.split()) == 1 and inner_suffix(Path(text)) in KINDS:
            return True
        return os.path.isfile(os.path.expanduser(text))  # noqa: PTH111, PTH113 (these never raise)

    if all(map(is_file_name, inputs)):
        warnings.warn(
            f"The inputs are the names {inputs!r:.200}, not what those files hold. {FOR_FILES}",
            stacklevel=3,
        )
