"""Inputs as one table: `row`, `input` and, optionally, `reference`."""

from collections.abc import Iterable, Iterator, Mapping
from os import PathLike
from typing import Any

import numpy as np
import pandas as pd

from morl_lib.storage import digest

MIN_ROWS = 8
MAX_VALIDATION_ROWS = 256


def as_table(data: Any) -> pd.DataFrame:
    """Read a list of strings, or a DataFrame, Dataset or dict with the columns above."""
    if isinstance(data, str | bytes | PathLike) or not isinstance(data, Iterable):
        raise TypeError(f"The data must be a list of strings or a table, not {data!r:.80}.")
    if hasattr(data, "to_pandas"):
        data = data.to_pandas()
    if not isinstance(data, pd.DataFrame | Mapping):
        data = {"input": list(data)}
    if "input" not in data:
        raise ValueError(f"The data has no column 'input'; its columns are {list(data)}.")
    columns = {name: list(data[name]) for name in ("input", "reference") if name in data}
    if not columns["input"]:
        raise ValueError("The data has no rows.")
    for name, texts in columns.items():
        for row, text in enumerate(texts):
            if not isinstance(text, str) or not text.strip():
                raise ValueError(f"The {name} in row {row} is {text!r:.80}, not text.")
    return pd.DataFrame(columns).reset_index(names="row")


def split(table: pd.DataFrame) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Hold out a quarter of the distinct inputs for validation, the same for every seed."""
    distinct = table["input"].drop_duplicates()
    if len(distinct) < MIN_ROWS:
        raise ValueError(
            f"Splitting off validation rows takes {MIN_ROWS} distinct inputs, not {len(distinct)}. "
            "Add more, or pass `validation`."
        )
    held_out = distinct.sample(min(len(distinct) // 4, MAX_VALIDATION_ROWS), random_state=0)
    return table[~table["input"].isin(held_out)], table.loc[held_out.index]


def references_of(table: pd.DataFrame) -> list[str] | None:
    return table["reference"].tolist() if "reference" in table else None


def checksum(table: pd.DataFrame) -> str:
    return digest(table["input"].tolist(), references_of(table))


def in_turn(table: pd.DataFrame, rng: np.random.Generator) -> Iterator[int]:
    """Positions in `table` without end, shuffled anew for each pass."""
    while True:
        yield from rng.permutation(len(table))


def cross(prompts: list[str], table: pd.DataFrame) -> pd.DataFrame:
    """Every prompt with every input, prompt by prompt."""
    return pd.DataFrame({"prompt": prompts}).merge(table, how="cross")
