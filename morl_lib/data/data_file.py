"""A file of rows, and the options that say how to read it."""

import io
import lzma
import re
import tarfile
import zipfile
import zlib
from collections.abc import Iterable, Iterator
from itertools import islice
from os import PathLike
from pathlib import Path
from typing import Any, Literal, Self

from pandas.io.common import get_handle
from pydantic import Field, PositiveInt

from morl_lib.data.cells import check_count
from morl_lib.engine.settings import Settings
from morl_lib.runs import limits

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
BAD_ARCHIVE = (OSError, EOFError, lzma.LZMAError, tarfile.TarError, zipfile.BadZipFile, zlib.error)
# Characters in a line or a JSON file. Each is parsed whole, into several times as much memory.
MOST_AT_ONCE = 200_000_000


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
                            f"line {number} exceeds the limit of {len(line):,} characters."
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
