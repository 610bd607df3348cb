"""Inputs as one table: `row`, `input` and, optionally, `reference`."""

from collections.abc import Iterable, Mapping
from itertools import islice
from os import PathLike
from typing import Any

import numpy as np
import pandas as pd

from morl_lib.base import limits
from morl_lib.base.storage import digest
from morl_lib.files import DataFile, folded, same_name

MIN_ROWS = 8
MOST_HELD_OUT = {"validation": 256, "test": 1024}


def as_table(
    data: Any, input_column: str = "input", reference_column: str | None = "reference"
) -> pd.DataFrame:
    """Read a file, a list of strings, or a DataFrame, Dataset or dict.

    Only the default `reference_column` may be absent, and None leaves the references out.
    """
    frame, source = as_frame(data, input_column)
    if not len(frame):
        raise ValueError(f"There are no rows in {source}.")
    if len(frame) > limits.ROWS:
        raise ValueError(
            f"There are {len(frame):,} rows in {source}; the limit is {limits.ROWS:,}."
        )
    wanted = {"input": input_column}
    present = "reference" in map(folded, frame.columns)
    if reference_column is not None and (present or reference_column != "reference"):
        wanted["reference"] = reference_column
    columns = {role: find_column(frame, name, role, source) for role, name in wanted.items()}
    for role, texts in columns.items():
        for place, text in zip(frame.index, texts, strict=True):
            if fault := fault_of(text):
                remedy = " For no references, give reference_column=None." * (role == "reference")
                raise ValueError(f"In {source}, the {role} in {place} {fault}.{remedy}")
    return pd.DataFrame(columns).reset_index(names="row")


def as_frame(data: Any, input_column: str) -> tuple[pd.DataFrame, str]:
    """The data with each row's place as its index, and what to call the data."""
    if isinstance(data, str | PathLike):
        data = DataFile(data)
    if isinstance(data, DataFile):
        return data.read(input_column), str(data.path)
    if isinstance(data, bytes) or not isinstance(data, Iterable):
        raise TypeError(f"The data must be a file, a list of strings or a table, not {data!r:.80}.")
    if hasattr(data, "to_pandas"):
        data = data.to_pandas()
    if isinstance(data, Mapping):
        if any(isinstance(rows, str) for rows in data.values()):
            raise TypeError(f"Each column must be a list of strings, unlike in {data!r:.80}.")
        data = pd.DataFrame({name: pd.Series([*rows], dtype=object) for name, rows in data.items()})
    if not isinstance(data, pd.DataFrame):
        rows = islice(data, limits.ROWS + 1)
        records = [row if isinstance(row, Mapping) else {input_column: row} for row in rows]
        data = pd.DataFrame(records, dtype=object)
    return data.reset_index(drop=True).rename("row {}".format), "the data"


def find_column(frame: pd.DataFrame, name: str, role: str, source: str) -> list[Any]:
    """The column called `name`, or else the one that differs from it only in case."""
    labels = list(frame.columns)
    found = [label for label in labels if label == name]
    found = found or [label for label in labels if same_name(label, name)]
    if len(found) != 1:
        fault = "more than one" if found else "no"
        raise ValueError(
            f"There is {fault} column {name!r} in {source}, whose columns are {labels!r:.200}. "
            f"Name one with `{role}_column`."
        )
    return frame[found[0]].tolist()


def fault_of(text: Any) -> str | None:
    if isinstance(text, float) and np.isnan(text):
        return "is missing"
    if not isinstance(text, str):
        return f"is {text!r:.80}, not text"
    if len(text) > limits.CHARACTERS:
        return f"has {len(text):,} characters; the limit is {limits.CHARACTERS:,}"
    return None if text.strip() else "is empty"


def split(table: pd.DataFrame, name: str = "validation") -> tuple[pd.DataFrame, pd.DataFrame]:
    """Hold out a quarter of the distinct inputs, the same for every seed."""
    distinct = table["input"].drop_duplicates()
    if len(distinct) < MIN_ROWS:
        raise ValueError(
            f"Splitting off {name} rows takes {MIN_ROWS} distinct inputs, not {len(distinct)}. "
            f"Add more, or give `{name}` rows of their own."
        )
    held_out = distinct.sample(min(len(distinct) // 4, MOST_HELD_OUT[name]), random_state=0)
    return table[~table["input"].isin(held_out)], table.loc[held_out.index]


def references_of(table: pd.DataFrame) -> list[str] | None:
    return table["reference"].tolist() if "reference" in table else None


def checksum(table: pd.DataFrame) -> str:
    return digest(table["input"].tolist(), references_of(table))


def cross(prompts: list[str], table: pd.DataFrame) -> pd.DataFrame:
    """Every prompt with every input, prompt by prompt."""
    return pd.DataFrame({"prompt": prompts}).merge(table, how="cross")
