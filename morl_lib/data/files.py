"""A user's file, its options, and the reader that its suffix calls for."""

import io
import json
import lzma
import re
import tarfile
import zipfile
import zlib
from collections.abc import Iterable, Iterator, Mapping
from itertools import islice
from os import PathLike
from pathlib import Path
from typing import Any, Literal, Self

import pandas as pd
import pyarrow as pa
from pandas.io.common import get_handle
from pydantic import Field, PositiveInt

from morl_lib.base import limits
from morl_lib.base.settings import Settings, check_choice
from morl_lib.data import sheets
from morl_lib.data.cells import CHAT_COLUMNS, JsonNumber, check_count, folded, has_name, is_chat
from morl_lib.data.frames import from_columns, from_rows, from_table

KINDS = {
    ".csv": "csv",
    ".txt": "text",
    ".json": "json",
    **dict.fromkeys([".tsv", ".tab"], "tsv"),
    **dict.fromkeys([".jsonl", ".ndjson", ".jsonlines"], "jsonl"),
    **dict.fromkeys([".xlsx", ".xlsm"], "xlsx"),
    **dict.fromkeys([".xlsb", ".xls", ".ods"], "excel"),
    **dict.fromkeys([".parquet", ".parq", ".pq"], "parquet"),
    **dict.fromkeys([".arrow", ".feather"], "arrow"),
}
CORPUS_SUFFIX = re.compile(r"|\.[a-z]{2}|\.\d+")  # as in `train`, `train.de` and `test.0`
COMPRESSED = (".gz", ".gzip", ".bz2", ".xz", ".zip", ".zst")
ONLY_FOR = {
    "field": ["json"],
    "orient": ["json"],
    "split": ["folder"],
    "names": ["csv", "tsv", "text", "xlsx", "excel"],
}
BAD_ARCHIVE = (OSError, EOFError, lzma.LZMAError, tarfile.TarError, zipfile.BadZipFile, zlib.error)
# Characters in a line or a JSON file. Each is parsed whole, into several times as much memory.
MOST_AT_ONCE = 200_000_000
JSON = json.JSONDecoder(parse_int=JsonNumber, parse_float=JsonNumber)


class DataFile(Settings):
    """A file, and the options that say how to read it. Most files need none."""

    path: Path
    encoding: str = "utf-8"
    separator: str | None = Field(None, min_length=1, max_length=1)
    quotes: bool | None = None
    """Whether a double quote opens a cell, as a spreadsheet writes it, or is plain text."""
    header_row: PositiveInt | None = None
    names: tuple[str, ...] | None = Field(None, min_length=1)
    """The names of the columns, for a file with no header."""
    sheet: str | None = None
    format: Literal["lines", "csv", "json", "jsonl", "excel", "parquet", "arrow"] | None = None
    """How to read the file, if not by its suffix."""
    field: str | None = None
    """The key that holds the rows of a JSON file."""
    orient: Literal["index", "split"] | None = None
    """The layout of a JSON file, as pandas names it."""
    split: str | None = None
    """The split to take from a saved `DatasetDict`."""
    references: Path | tuple[Path, ...] | None = None
    """One file or several, whose lines are the references for the lines of `path`."""

    def __init__(self, path: str | PathLike[str] | None = None, **options: Any) -> None:
        super().__init__(**options | {"path": path})

    def beside(self, folder: str | PathLike[str]) -> Self:
        """A copy whose paths are absolute. Relative ones start from `folder`."""

        def resolved(path: Path) -> Path:
            return (Path(folder).expanduser() / path.expanduser()).resolve()

        paths: dict[str, Any] = {"path": resolved(self.path)}
        if isinstance(self.references, Path):
            paths["references"] = resolved(self.references)
        elif self.references is not None:
            paths["references"] = tuple(map(resolved, self.references))
        return self.model_copy(update=paths)

    def read(self, column: str, reference: str = "reference") -> pd.DataFrame:
        """The rows that are not empty, given the names of the input and reference columns."""
        kind = self.kind()
        for option, kinds in ONLY_FOR.items():
            if getattr(self, option) is not None and kind not in kinds:
                raise ValueError(f"`{option}` does not apply to {self.path}. Leave it out.")
        if self.references is not None:
            paths = [self.references] if isinstance(self.references, Path) else self.references
            lines = side_by_side([self, *(self.model_copy(update={"path": p}) for p in paths)])
            references = lines.iloc[:, 1:].to_numpy().tolist()
            return pd.DataFrame({column: lines[0], reference: references})
        if kind is None:
            raise ValueError(
                f"The suffix of {self.path} is none of {', '.join(KINDS)}. If each line is one "
                f"input, give {self.example(format='lines')}. Otherwise name another `format`, "
                "or load the file yourself and give the table."
            )
        try:
            return READERS[kind](self, column, reference)
        except pa.ArrowException as error:
            raise ValueError(f"Cannot open {self.path} as {kind}: {error}") from None

    def kind(self) -> str | None:
        """The key of the file's reader in `READERS`, or None if its suffix is unknown."""
        path = self.location()
        if self.format is not None:
            return self.format
        suffix = inner_suffix(path)
        if path.is_dir():
            return "parquet" if KINDS.get(suffix) == "parquet" else "folder"
        if suffix not in KINDS and path.suffix.lower() == ".zip" and zipfile.is_zipfile(path):
            with zipfile.ZipFile(path) as archive:
                suffix = Path(next(iter(archive.namelist()), "")).suffix.lower()
        return "text" if CORPUS_SUFFIX.fullmatch(suffix) else KINDS.get(suffix)

    def location(self) -> Path:
        """Where the file is. It must exist."""
        try:
            path = self.path.expanduser().absolute()
            if path.is_file() or path.is_dir():
                return path
        except PermissionError:
            raise
        except (OSError, RuntimeError):  # a text that is too long for a name, or starts with ~
            pass
        raise FileNotFoundError(
            f"There is no file {str(self.path)!r:.200} (the working folder is {Path.cwd()}). "
            "To give texts themselves, put them in a list."
        )

    def lines(self) -> Iterator[str]:
        """The lines one by one, unpacked as pandas unpacks a file of this name."""
        path = self.location()
        try:
            with (
                get_handle(path, "rb", compression="infer", is_text=False) as opened,
                io.TextIOWrapper(opened.handle, self.encoding) as text,
            ):
                for number, line in enumerate(iter(lambda: text.readline(MOST_AT_ONCE), ""), 1):
                    if len(line) == MOST_AT_ONCE:
                        raise ValueError(
                            f"line {number} passes the limit of {len(line):,} characters."
                        )
                    yield line.removeprefix("\ufeff") if number == 1 else line
        except (UnicodeError, LookupError) as error:
            raise ValueError(
                f"{self.path} is not {self.encoding} text: {error}. Save it as UTF-8, or give "
                f"{self.example(encoding='cp1252')}; Windows writes 'cp1252' or 'utf-16'."
            ) from None
        except PermissionError:
            raise
        except (ValueError, *BAD_ARCHIVE) as error:
            raise ValueError(f"Cannot open {self.path}: {error}") from None

    def check_length(self, rows: Iterable[Any]) -> None:
        """Refuse too many rows, keeping none and reading no further than the limit."""
        check_count(sum(1 for _ in islice(rows, limits.ROWS + 1)), self.path)

    def example(self, **option: Any) -> str:
        [(name, value)] = option.items()
        return f"DataFile({str(self.path)!r}, {name}={value!r})"

    def ambiguous(self, fault: str, **option: Any) -> ValueError:
        return ValueError(
            f"{self.path} {fault}. Say how to read it, as in {self.example(**option)}."
        )


def inner_suffix(path: Path) -> str:
    """The suffix that tells the format: `.csv` of `rows.csv.gz`."""
    if path.suffix.lower() in COMPRESSED:
        path = Path(path.stem)
    return path.suffix.lower()


def read_text(file: DataFile, column: str, reference: str) -> pd.DataFrame:
    """One input a line, unless the file has a header. One that may be a table is refused."""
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
        raise ValueError(f"Parallel files must have as many lines, but {' and '.join(sizes)}.")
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
    # Other values, such as a version, are no columns.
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
                f"{file.path} passes the limit of {MOST_AT_ONCE:,} characters for JSON. "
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
    "xlsx": sheets.read_xlsx,
    "excel": sheets.read_workbook,
    "text": read_text,
    "lines": read_lines,
    "json": read_json,
    "jsonl": read_json_lines,
    "parquet": read_parquet,
    "arrow": read_arrow,
    "folder": read_folder,
}
