"""What all readers share: names of columns, cells with no value, and the limit on rows."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any

import numpy as np
import pandas as pd

from morl_lib.base import limits

MOST_LISTED = 20  # rows in one message


@dataclass(frozen=True)
class NoValue:
    """Stands for a cell that cannot be used. Its row is left out if its column is wanted."""

    why: str  # completes "the input in row 3 ..."


MISSING, EMPTY = NoValue("is missing"), NoValue("is empty")


def folded(name: object) -> str:
    """What two spellings of a column's name share."""
    return str(name).removeprefix("\ufeff").strip().casefold()


def same_name(one: object, other: object) -> bool:
    return folded(one) == folded(other)


def names(labels: Iterable[Any], column: str) -> bool:
    return folded(column) in map(folded, labels)


def is_list(cell: Any) -> bool:
    """Arrow and Parquet give their lists as arrays."""
    return isinstance(cell, list | tuple | np.ndarray)


def numbered(frame: pd.DataFrame) -> pd.DataFrame:
    return frame.reset_index(drop=True).rename("row {}".format)


def listed(places: Sequence[str]) -> str:
    shown = ", ".join(places[:MOST_LISTED])
    if len(places) > MOST_LISTED:
        return f"{shown} and {len(places) - MOST_LISTED:,} more"
    return shown


def check_count(count: int, source: object) -> None:
    if count > limits.ROWS:
        raise ValueError(
            f"There are more than {limits.ROWS:,} rows in {source}; the limit is {limits.ROWS:,}. "
            "Give a sample of them."
        )


def check_stream(rows: Iterable[Any], source: object) -> None:
    """Refuse too many rows, keeping none and reading no further than the limit."""
    check_count(sum(1 for _ in islice(rows, limits.ROWS + 1)), source)
