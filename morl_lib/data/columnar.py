"""Parquet, Arrow and what `datasets` saves. Each can be counted before it is converted."""

from collections.abc import Mapping

import pandas as pd
import pyarrow as pa

from morl_lib.base.settings import check_choice
from morl_lib.data.cells import check_count, numbered
from morl_lib.data.source import Source


def read_parquet(file: Source) -> pd.DataFrame:
    from pyarrow.dataset import dataset

    try:
        check_count(dataset(file.location(), format="parquet").count_rows(), file.path)
        return numbered(pd.read_parquet(file.location()))
    except pa.ArrowException as error:
        raise ValueError(f"Cannot open {file.path} as Parquet: {error}") from None


def read_arrow(file: Source) -> pd.DataFrame:
    """Either of Arrow's layouts: `datasets` writes the stream, and pandas the file."""
    with pa.memory_map(str(file.location())) as handle:
        try:
            try:
                table = pa.ipc.open_file(handle).read_all()
            except pa.ArrowInvalid:
                handle.seek(0)
                table = pa.ipc.open_stream(handle).read_all()
        except (pa.ArrowException, OSError) as error:
            raise ValueError(f"Cannot open {file.path} as Arrow: {error}") from None
        check_count(len(table), file.path)
        return numbered(table.to_pandas())


def read_folder(file: Source) -> pd.DataFrame:
    from datasets import load_from_disk

    try:
        data = load_from_disk(str(file.location()))
    except FileNotFoundError as error:
        raise ValueError(
            f"{file.path} is a folder, but not a whole one from `save_to_disk`. "
            "Name a file in it, or give what `datasets.load_dataset` returns."
        ) from error
    if isinstance(data, Mapping):
        splits = [str(name) for name in data]
        if file.split is None and len(splits) > 1:
            raise file.unsettled(f"has the splits {splits}", split=splits[0])
        split = splits[0] if file.split is None else file.split
        check_choice("split", split, splits)
        data = data[split]
    elif file.split is not None:
        raise ValueError(f"{file.path} has no splits, so leave out `split`.")
    check_count(len(data), file.path)
    return numbered(data.to_pandas())
