"""A run's batches, of which only those not yet saved are held in memory."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from typing import Any

import pandas as pd

from morl_lib.learners.job import Record

Read = Callable[[], pd.DataFrame]


class Entries(Sequence[Record]):
    def __init__(self, records: Iterable[tuple[Read, dict[Any, Any]]] = ()) -> None:
        self.records: list[tuple[pd.DataFrame | Read, dict[Any, Any]]] = list(records)
        self.held_bytes = 0

    def __len__(self) -> int:
        return len(self.records)

    def __getitem__(self, place: Any) -> Any:
        if isinstance(place, slice):
            return [self[i] for i in range(len(self))[place]]
        outputs, row = self.records[place]
        return outputs() if callable(outputs) else outputs, row

    def row(self, place: int) -> dict[Any, Any]:
        """Of the history. Unlike indexing, this reads no outputs."""
        return self.records[place][1]

    def outputs(self) -> Iterator[pd.DataFrame]:
        return (outputs for outputs, _ in self)

    def readable(self) -> pd.DataFrame:
        """All the outputs but those whose file is lost."""
        batches = []
        for place in range(len(self)):
            with suppress(OSError, ValueError):
                batches.append(self[place][0])
        return pd.concat(batches or [pd.DataFrame()], ignore_index=True)

    def append(self, outputs: pd.DataFrame, row: dict[Any, Any]) -> None:
        self.records.append((outputs, row))
        self.held_bytes += outputs.memory_usage(deep=True).sum()

    def release(self, reads: list[Read], end: int) -> None:
        """Let go of the last batches before `end`, which can now be read back."""
        for place, read in enumerate(reads, end - len(reads)):
            self.records[place] = read, self.row(place)
        self.held_bytes = 0
