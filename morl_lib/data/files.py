"""A user's file, its options, and the reader that its suffix calls for."""

import json
import re
from collections.abc import Mapping
from itertools import islice
from pathlib import Path
from typing import Any

import pandas as pd
import pyarrow as pa

from morl_lib.data import sheets, workbooks
from morl_lib.data.cells import CHAT_COLUMNS, JsonNumber, check_count, folded, has_name, is_chat
from morl_lib.data.data_file import KINDS, MOST_AT_ONCE, DataFile
from morl_lib.data.frames import from_columns, from_rows, from_table
from morl_lib.engine.settings import check_choice

JSON = json.JSONDecoder(parse_int=JsonNumber, parse_float=JsonNumber)
ONLY_FOR = {
    "field": ["json"],
    "orient": ["json"],
    "split": ["folder"],
    "names": ["csv", "tsv", "text", "xlsx", "excel"],
}


def read_file(file: DataFile, column: str, reference: str = "reference") -> pd.DataFrame:
    """A file's rows that are not empty, given the names of the input and reference columns."""
    kind = file.kind()
    for option, kinds in ONLY_FOR.items():
        if getattr(file, option) is not None and kind not in kinds:
            raise ValueError(f"`{option}` does not apply to {file.path}. Leave it out.")
    if file.references is not None:
        paths = [file.references] if isinstance(file.references, Path) else file.references
        lines = side_by_side([file, *(file.model_copy(update={"path": p}) for p in paths)])
        references = lines.iloc[:, 1:].to_numpy().tolist()
        return pd.DataFrame({column: lines[0], reference: references})
    if kind is None:
        raise ValueError(
            f"The suffix of {file.path} is none of {', '.join(KINDS)}. If each line is one "
            f"input, give {file.example(format='lines')}. Otherwise name another `format`, "
            "or load the file yourself and give the table."
        )
    try:
        return READERS[kind](file, column, reference)
    except pa.ArrowException as error:
        raise ValueError(f"Cannot open {file.path} as {kind}: {error}") from None


def read_text(file: DataFile, column: str, reference: str) -> pd.DataFrame:
    """A text file has one input a line, unless it has a header. An unclear one is refused."""
    if file.separator or file.header_row or file.names:
        return sheets.read_delimited(file, column, reference)
    top = list(islice(filter(str.strip, file.lines()), sheets.HEADER_WITHIN))
    tabbed = [line for line in top if "\t" in line.strip()]
    if any(sheets.separator_beside(column, line) == "\t" for line in tabbed):
        return sheets.read_delimited(file, column, reference)
    separator = sheets.separator_beside(column, top[0]) if top else None
    if separator is not None:
        names = sheets.split(top[0], separator)
        if has_name(names, reference) or (len(names) == 1 and column != "input"):
            return sheets.read_delimited(file, column, reference)
        is_sentence = top[0].rstrip().endswith((".", "!", "?"))
        if not is_sentence and all(separator in line for line in top[:2]):
            raise looks_like_a_table(file, file.example(separator=separator))
    if tabbed and sum("\t" in line for line in top) >= len(top) / 2:
        names_option = file.example(names=[column, reference])
        raise looks_like_a_table(file, f"`input_column` or, if it has no header, {names_option}")
    return read_lines(file, column, reference)


def looks_like_a_table(file: DataFile, remedy: str) -> ValueError:
    return ValueError(
        f"{file.path} looks like a table. If it is one, give {remedy}. "
        "If each whole line is an input, give format='lines'."
    )


def read_lines(file: DataFile, column: str, reference: str) -> pd.DataFrame:
    return side_by_side([file]).set_axis([column], axis=1)


def side_by_side(files: list[DataFile]) -> pd.DataFrame:
    """A column of lines for each file. Only a line that is blank in all of them is dropped."""
    for file in files:
        if file.kind() not in ("text", "lines", None):
            raise file.ambiguous("is a parallel file, but not named as plain text", format="lines")
        file.check_length(filter(str.strip, file.lines()))
    columns = [[line.strip() for line in file.lines()] for file in files]
    count = min(map(len, columns))
    if any(any(lines[count:]) for lines in columns):
        sizes = [f"{f.path} has {len(lines):,}" for f, lines in zip(files, columns, strict=True)]
        raise ValueError(f"Parallel files need as many lines each, but {' and '.join(sizes)}.")
    rows = enumerate(zip(*columns, strict=False), 1)
    kept = {f"line {number}": row for number, row in rows if any(row)}
    return pd.DataFrame(list(kept.values()), list(kept), range(len(files)), dtype=object)


def read_json_lines(file: DataFile, column: str, reference: str) -> pd.DataFrame:
    file.check_length(filter(str.strip, file.lines()))
    advice = f" If the whole file is one JSON value, give {file.example(format='json')}."
    rows: dict[str, Any] = {}
    for number, line in enumerate(file.lines(), 1):
        text = line.removeprefix("\ufeff").strip()  # files that were joined repeat the mark
        if not text:
            continue
        try:
            row = JSON.decode(text)
        except json.JSONDecodeError as error:
            raise not_json(file, number, error.msg, "" if rows else advice) from None
        if isinstance(row, list) and not rows and not is_chat(row):
            raise ValueError(f"Line {number} of {file.path} is a list, not a row.{advice}")
        rows[f"line {number}"] = row
    return from_rows(rows.values(), column, file.path).set_axis(list(rows))


def read_json(file: DataFile, column: str, reference: str) -> pd.DataFrame:
    data = load_json(file, column)
    if file.field is not None:
        if not isinstance(data, dict):
            raise ValueError(f"{file.path} has no keys at its top, so leave out `field`.")
        check_choice("field", file.field, data)
        data = data[file.field]
    if file.orient is not None:
        return oriented(file, data, column)
    if not isinstance(data, dict) or not data:
        return from_rows(data if isinstance(data, list) else [], column, file.path)
    wanted = map(folded, [column, str(column).split(".")[0], *CHAT_COLUMNS])
    inputs = [data[key] for name in wanted for key in data if folded(key) == name]
    if not inputs:
        raise ValueError(
            f"There is no column {column!r} in {file.path}, whose keys are {list(data)!r:.200}. "
            "Name one with `input_column`. Or give DataFile field=... if one key holds the rows, "
            "orient='index' if each key holds a row, or orient='split' if pandas wrote it so."
        )
    if is_chat(inputs[0]) or not isinstance(inputs[0], list | dict):
        return from_rows([data], column, file.path)
    # Other values, such as a version, are not columns.
    columns = {key: cells for key, cells in data.items() if type(cells) is type(inputs[0])}
    return from_columns(columns, file.path)


def load_json(file: DataFile, column: str) -> Any:
    lines = []
    size = 0
    for line in file.lines():
        lines.append(line)
        size += len(line)
        if size > MOST_AT_ONCE:
            raise ValueError(
                f"{file.path} exceeds the limit of {MOST_AT_ONCE:,} characters for JSON. "
                "Give a sample of its rows, or save them as JSON Lines."
            )
    text = "".join(lines)
    # Rows are counted by their key, since parsing too many would fill the memory.
    file.check_length(re.finditer(f'"{re.escape(str(column))}" *:', text, re.IGNORECASE))
    try:
        return JSON.decode(text.rstrip() or "[]")
    except json.JSONDecodeError as error:
        advice = f" If each line is a row, give {file.example(format='jsonl')}."
        raise not_json(file, error.lineno, error.msg, advice) from None


def oriented(file: DataFile, data: Any, column: str) -> pd.DataFrame:
    try:
        if file.orient == "split":
            frame = pd.DataFrame(data["data"], columns=data["columns"], dtype=object)
            return from_table(frame, file.path)
        frame = from_rows(data.values(), column, file.path)
        return frame.set_axis([f"row {key!r}" for key in data])
    except (AttributeError, KeyError, TypeError):
        raise ValueError(f"{file.path} is not laid out as orient={file.orient!r}.") from None


def not_json(file: DataFile, line: int, why: str, advice: str) -> ValueError:
    return ValueError(f"Line {line} of {file.path} is not JSON: {why}.{advice}")


def read_parquet(file: DataFile, column: str, reference: str) -> pd.DataFrame:
    from pyarrow import dataset, parquet

    check_count(dataset.dataset(file.location(), format="parquet").count_rows(), file.path)
    return from_table(parquet.read_table(file.location()), file.path)


def read_arrow(file: DataFile, column: str, reference: str) -> pd.DataFrame:
    """pandas writes Arrow's file layout, which starts with a mark, and `datasets` its stream."""
    mark = b"ARROW1"
    with pa.memory_map(str(file.location())) as handle:
        opener = pa.ipc.open_file if handle.read(len(mark)) == mark else pa.ipc.open_stream
        handle.seek(0)
        try:
            return from_table(opener(handle).read_all(), file.path)
        except OSError as error:
            raise ValueError(f"Cannot open {file.path} as arrow: {error}") from None


def read_folder(file: DataFile, column: str, reference: str) -> pd.DataFrame:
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
            raise file.ambiguous(f"has the splits {splits}", split=splits[0])
        split = file.split or splits[0]
        check_choice("split", split, splits)
        data = data[split]
    elif file.split is not None:
        raise ValueError(f"{file.path} has no splits, so leave out `split`.")
    return from_table(data, file.path)


READERS = {
    "csv": sheets.read_delimited,
    "tsv": sheets.read_delimited,
    "xlsx": workbooks.read_xlsx,
    "excel": workbooks.read_workbook,
    "text": read_text,
    "lines": read_lines,
    "json": read_json,
    "jsonl": read_json_lines,
    "parquet": read_parquet,
    "arrow": read_arrow,
    "folder": read_folder,
}
