"""A frame's columns by name, and their cells as text."""

import datetime
from collections.abc import Mapping
from decimal import Decimal
from typing import Any

import numpy as np
import pandas as pd

from morl_lib.base import limits
from morl_lib.data.cells import EMPTY, MISSING, NoValue, is_list, same_name
from morl_lib.data.records import PAST_THE_END

SCALARS = (int, float, np.number, np.bool_, Decimal, datetime.date, datetime.time)

Cell = str | list[str] | NoValue


def matching(frame: pd.DataFrame, name: str) -> list[pd.Series]:
    """The columns called `name`, or else so but for case, or else nested as `outer.inner`."""
    found = [i for i, label in enumerate(frame.columns) if label == name]
    found = found or [i for i, label in enumerate(frame.columns) if same_name(label, name)]
    if found or "." not in str(name):
        return [frame.iloc[:, i] for i in found]
    outer, inner = name.rsplit(".", 1)
    return [
        pd.Series(
            [c.get(inner) if isinstance(c, Mapping) else None for c in cells],
            frame.index,
            "O",
            name,
        )
        for cells in matching(frame, outer)
        if any(isinstance(cell, Mapping) and inner in cell for cell in cells)
    ]


def find_column(frame: pd.DataFrame, name: str, source: str, remedy: str) -> pd.Series:
    if len(found := matching(frame, name)) != 1:
        fault = "more than one" if found else "no"
        labels = []
        for label, cell in frame.iloc[0].items():
            nested = isinstance(cell, Mapping)
            labels += [f"{label}.{key}" for key in cell] if nested else [label]
        raise ValueError(
            f"There is {fault} column {name!r} in {source}, whose columns are {labels!r:.400}. "
            f"{remedy}".strip()
        )
    return found[0]


def as_texts(column: pd.Series, role: str, source: str, lists: bool = True) -> list[Cell]:
    """Each cell as a TSV would hold it. Only what is absent becomes a `NoValue`."""
    if column.dtype.kind == "M":  # pandas leaves out the times if all are midnight
        column = column.astype(str).where(column.notna())
    # As a Python float, a float32 of 0.1 would gain digits.
    cells = list(column.array) if column.dtype.kind == "f" else column.tolist()
    # One missing value turns a column of integers into floats.
    floats = (cell for cell in cells if isinstance(cell, float | np.floating) and cell == cell)
    whole = all(float(cell).is_integer() for cell in floats)

    def refuse(place: str, fault: str) -> ValueError:
        return ValueError(f"In {source}, the {role} in {place} {fault}.")

    def text_of(cell: Any, place: str) -> str | NoValue:
        if isinstance(cell, str):
            if len(cell) > limits.CHARACTERS:
                fault = f"has {len(cell):,} characters; the limit is {limits.CHARACTERS:,}"
                raise refuse(place, fault)
            return str(cell) if cell.strip() else EMPTY
        if isinstance(cell, NoValue):
            return cell
        if cell is PAST_THE_END:
            raise refuse(place, "is missing, as the columns differ in length")
        if pd.api.types.is_scalar(cell) and pd.isna(cell):
            return MISSING
        if whole and isinstance(cell, float | np.floating) and float(cell).is_integer():
            return str(int(cell))
        if isinstance(cell, SCALARS):
            return str(cell)
        if isinstance(cell, Mapping) and cell:
            example = f"{column.name}.{next(iter(cell))}"
            raise refuse(place, f"is {cell!r:.80}, not text. Name a part, such as {example!r}")
        raise refuse(place, f"is {cell!r:.80}, not text")

    def read(cell: Any, place: str) -> Cell:
        if not (lists and is_list(cell)):
            return text_of(cell, place)
        texts = [text_of(item, place) for item in cell]
        return [text if isinstance(text, str) else "" for text in texts]

    return [read(cell, place) for cell, place in zip(cells, column.index.tolist(), strict=True)]
