"""A user's file, and the reader that its name calls for."""

import zipfile
from os import PathLike
from pathlib import Path
from typing import Any, Self

import pandas as pd

from morl_lib.data.columnar import read_arrow, read_folder, read_parquet
from morl_lib.data.delimited import read_delimited
from morl_lib.data.json_files import read_json, read_json_lines
from morl_lib.data.source import Source
from morl_lib.data.text import read_lines, read_text, side_by_side
from morl_lib.data.workbooks import read_workbook

SUFFIXES = {
    "csv": (".csv",),
    "tsv": (".tsv", ".tab"),
    "text": (".txt",),
    "json": (".json",),
    "jsonl": (".jsonl", ".ndjson", ".jsonlines"),
    "excel": (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods"),
    "parquet": (".parquet", ".parq", ".pq"),
    "arrow": (".arrow", ".feather"),
}
KINDS = {suffix: kind for kind, suffixes in SUFFIXES.items() for suffix in suffixes}
COMPRESSED = (".gz", ".gzip", ".bz2", ".xz", ".zip", ".zst")
# Any other suffix, such as a language's code, means text. The lines of these are not inputs.
NOT_TEXT = (
    *(".doc", ".docx", ".odt", ".pdf", ".rtf", ".numbers", ".ipynb"),
    *(".htm", ".html", ".sgm", ".tmx", ".xlf", ".xliff", ".xml", ".toml", ".yaml", ".yml"),
    *(".db", ".sqlite", ".h5", ".npy", ".npz", ".orc", ".pickle", ".pkl"),
    *(".7z", ".rar", ".tar", ".tgz"),
)


class DataFile(Source):
    """A file, and the options that settle how to read it. Most files need none."""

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

    def read(self, column: str, reference_column: str = "reference") -> pd.DataFrame:
        """The rows that are not empty. The header is the row that names `column`.

        Files that have no header get the names given for their inputs and references.
        """
        kind = self.kind()
        for option, needed in {"field": "json", "split": "folder"}.items():
            if getattr(self, option) is not None and kind != needed:
                raise ValueError(f"`{option}` does not apply to {self.path}. Leave it out.")
        if self.references is not None:
            paths = [self.references] if isinstance(self.references, Path) else self.references
            files = [self.model_copy(update={"path": path}) for path in paths]
            lines = parallel([self, *files])
            references = lines.iloc[:, 1:].to_numpy().tolist()
            return pd.DataFrame({column: lines[0], reference_column: references})
        if kind in ("csv", "tsv"):
            return read_delimited(self, column, commas=kind == "csv")
        if kind in ("parquet", "arrow", "folder"):
            return {"parquet": read_parquet, "arrow": read_arrow, "folder": read_folder}[kind](self)
        readers = {"text": read_text, "lines": read_lines, "excel": read_workbook}
        readers |= {"json": read_json, "jsonl": read_json_lines}
        return readers[kind](self, column)

    def kind(self) -> str:
        path = self.location()
        if self.format is not None:
            return self.format
        suffix = inner_suffix(path)
        if path.is_dir():
            return "parquet" if suffix in SUFFIXES["parquet"] else "folder"
        if suffix not in KINDS and path.suffix.lower() == ".zip" and zipfile.is_zipfile(path):
            with zipfile.ZipFile(path) as archive:
                suffix = Path(next(iter(archive.namelist()), "")).suffix.lower()
        if suffix in NOT_TEXT:
            raise ValueError(
                f"{str(self.path)!r} is not the name of a {', '.join(KINDS)} or plain text file. "
                "Save it as one, or load it yourself and give the table."
            )
        return KINDS.get(suffix, "text")


def inner_suffix(path: Path) -> str:
    """The suffix that tells the format: `.csv` of `rows.csv.gz`."""
    if path.suffix.lower() in COMPRESSED:
        path = Path(path.stem)
    return path.suffix.lower()


def parallel(files: list[DataFile]) -> pd.DataFrame:
    """A column for each file, line by line."""
    for file in files:
        if file.kind() not in ("text", "lines"):
            fault = "is not named as plain text, which parallel files are"
            raise file.unsettled(fault, format="lines")
    return side_by_side(files)
