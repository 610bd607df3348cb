"""The outputs in a folder, written and read a part at a time, since they may outgrow memory.

Their texts are kept apart, so that scores can be shared without the corpus.
"""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
from pyarrow.parquet import ParquetFile, ParquetWriter

from morl_lib.runs.saving.storage import atomic, parsing
from morl_lib.runs.task import TEXT_COLUMNS

GROUP_BYTES = 2**23  # of a row group, in memory
SMALL_BYTES = 2**20  # a smaller file is not kept open, so hundreds of runs can be loaded


def write_outputs(folder: Path, batches: Iterable[pd.DataFrame]) -> None:
    groups = gathered(batches)
    first = next(groups)
    texts = first.filter(TEXT_COLUMNS)
    parts = {"scores": first.drop(columns=texts.columns), "texts": texts}
    with ExitStack() as stack:
        writers = []
        for name, part in parts.items():
            schema = pa.Schema.from_pandas(part, preserve_index=False)
            temporary = stack.enter_context(atomic(folder / f"{name}.parquet"))
            file = stack.enter_context(temporary.open("wb"))
            writers.append(stack.enter_context(ParquetWriter(file, schema, compression="zstd")))
        for group in chain([first], groups):
            for writer in writers:
                writer.write_table(pa.Table.from_pandas(group, writer.schema, False, nthreads=1))


def gathered(batches: Iterable[pd.DataFrame]) -> Iterator[pd.DataFrame]:
    """The batches, joined into tables of about the size of a row group."""
    group = []
    size = 0
    for batch in batches:
        group.append(batch)
        size += batch.memory_usage(deep=True).sum()
        if size >= GROUP_BYTES:
            yield pd.concat(group, ignore_index=True)
            group = []
            size = 0
    if group:
        yield pd.concat(group, ignore_index=True)


class SavedOutputs:
    """A folder's outputs. Their files stay open, so a later save or deletion changes nothing."""

    def __init__(self, folder: Path, columns: list[str] | None = None) -> None:
        scores = folder / "scores.parquet"
        texts = folder / "texts.parquet"
        self.columns = columns
        self.files: dict[Path, ParquetFile] = {}
        for path in [scores, texts] if texts.exists() else [scores]:
            is_small = path.stat().st_size < SMALL_BYTES
            source = pa.BufferReader(path.read_bytes()) if is_small else pa.OSFile(str(path))
            with parsing(path):
                self.files[path] = ParquetFile(source)

    def __reduce__(self) -> tuple[Any, ...]:
        """An open file cannot be pickled, so a copy is the table itself."""
        return pd.DataFrame, (self.read(),)

    def read(self, where: dict[str, list[Any]] | None = None, texts: bool = True) -> pd.DataFrame:
        """The rows that have one of the listed values in each column of `where`."""
        files = list(self.files.items())
        parts = []
        with parsing(files[0][0]):
            places = find(files[0][1], where) if where else None
        for path, file in files if texts else files[:1]:
            with parsing(path):
                parts.append((file.read() if places is None else take(file, places)).to_pandas())
        table = pd.concat(parts, axis=1)
        return table.filter(self.columns) if self.columns else table


def row_groups(file: ParquetFile) -> Iterator[tuple[int, int, int]]:
    """Each row group's number, its first row and its size."""
    sizes = [file.metadata.row_group(group).num_rows for group in range(file.num_row_groups)]
    return zip(range(len(sizes)), np.cumsum([0, *sizes]), sizes, strict=False)


def find(file: ParquetFile, where: dict[str, list[Any]]) -> np.ndarray:
    """The numbers of the rows that match `where`."""
    places = []
    for group, start, _ in row_groups(file):
        keys = file.read_row_group(group, list(where)).to_pandas()
        places.append(start + np.flatnonzero(keys.isin(where).all(axis=1)))
    return np.concatenate(places)


def take(file: ParquetFile, places: np.ndarray) -> pa.Table:
    """The rows of those numbers. Only the row groups that hold them are read."""
    parts = [file.schema_arrow.empty_table()]
    for group, start, size in row_groups(file):
        inside = places[(start <= places) & (places < start + size)]
        if len(inside):
            parts.append(file.read_row_group(group).take(inside - start))
    return pa.concat_tables(parts)
