"""A file's options, and its lines of text."""

import io
import lzma
import tarfile
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal

from pandas.io.common import get_handle
from pydantic import Field, PositiveInt

from morl_lib.base.settings import Settings

Format = Literal["lines", "csv", "json", "jsonl", "excel", "parquet", "arrow"]
BAD_ARCHIVE = (OSError, EOFError, lzma.LZMAError, tarfile.TarError, zipfile.BadZipFile, zlib.error)


class Source(Settings):
    """What a reader needs to know of a `DataFile`."""

    path: Path
    encoding: str = "utf-8"
    separator: str | None = Field(None, min_length=1, max_length=1)
    quotes: bool | None = None
    """Whether a double quote opens a cell, as a spreadsheet writes it, or is plain text."""
    header_row: PositiveInt | None = None
    sheet: str | None = None
    format: Format | None = None
    """How to read the file, if not by its suffix."""
    field: str | None = None
    """The key that holds the rows of a JSON file."""
    split: str | None = None
    """The split to take from a saved `DatasetDict`."""
    references: Path | tuple[Path, ...] | None = None
    """One file or several, whose lines are the references for the lines of `path`."""

    def location(self) -> Path:
        """Where the file is, given that it exists."""
        try:
            path = self.path.expanduser().absolute()
            found = path.is_file() or path.is_dir()
        except PermissionError:
            raise
        except (OSError, RuntimeError):  # a text that is too long for a name, or starts with ~
            found = False
        if not found:
            raise FileNotFoundError(
                f"There is no file {str(self.path)!r:.200} (the working folder is {Path.cwd()}). "
                "To give texts themselves, put them in a list."
            )
        return path

    def lines(self) -> Iterator[str]:
        """The lines one by one, unpacked as pandas unpacks a file of this name."""
        path = self.location()
        try:
            with (
                get_handle(path, "rb", compression="infer", is_text=False) as opened,
                io.TextIOWrapper(opened.handle, self.encoding) as text,
            ):
                for number, line in enumerate(text):
                    if "\0" in line:
                        raise UnicodeError("it holds zero bytes")
                    yield line.removeprefix("\ufeff") if number == 0 else line
        except UnicodeDecodeError as error:
            near = error.object[max(error.start - 20, 0) : error.end + 20]
            raise self.wrong_encoding(f"{error.reason} in {near!r}") from None
        except (UnicodeError, LookupError) as error:
            raise self.wrong_encoding(str(error)) from None
        except PermissionError:
            raise
        except (ValueError, *BAD_ARCHIVE) as error:
            raise ValueError(f"Cannot open {self.path}: {error}") from None

    def wrong_encoding(self, why: str) -> ValueError:
        return ValueError(
            f"{self.path} is not {self.encoding} text: {why}. Save it as UTF-8, or give "
            f"DataFile({str(self.path)!r}, encoding=...); Windows writes 'cp1252' or 'utf-16'."
        )

    def advice(self, fault: str, **option: Any) -> str:
        [(name, value)] = option.items()
        example = f"DataFile({str(self.path)!r}, {name}={value!r})"
        return f"{self.path} {fault}. Settle it with `{name}`, as in {example}."

    def unsettled(self, fault: str, **option: Any) -> ValueError:
        return ValueError(self.advice(fault, **option))
