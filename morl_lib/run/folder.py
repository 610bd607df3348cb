"""The folder that stores a result. `docs/runs.md` gives the format."""

import io
from collections.abc import Iterable, Sequence
from os import PathLike
from pathlib import Path
from typing import Any

import pandas as pd
import pyarrow.parquet
import safetensors.torch

from morl_lib.base.storage import DamagedFile, as_path, read_json, reading, write_bytes, write_json
from morl_lib.run.outputs import SavedOutputs, parsing, write_outputs
from morl_lib.run.result import FINISHED, Result

FORMAT_VERSION = 1
SUMMARY = ["best_prompt", "best_step", "floors_met", "samples_used", "seconds", "stop_reason"]
SUMMARY += ["provenance"]
DATA_FILES = ["history.parquet", "scores.parquet", "texts.parquet", "checkpoint.safetensors"]


def is_finished(folder: Path) -> bool:
    try:
        return bool(read_json(folder / "result.json").get("stop_reason", FINISHED) == FINISHED)
    except FileNotFoundError:
        return False
    except DamagedFile:
        if not (folder / "resume").is_dir():
            raise
        return False  # going on from the last checkpoint writes it again


def damaged(folder: Path, needed: Sequence[str] = DATA_FILES[:2]) -> list[Path]:
    """The data files that are cut short, or are `needed` and missing. It reads only their ends."""
    found = []
    for path in (folder / name for name in dict.fromkeys([*needed, *DATA_FILES])):
        try:
            if path.suffix == ".parquet":
                pyarrow.parquet.read_metadata(path)
            else:
                safetensors.safe_open(path, "pt")
        except (OSError, ValueError, safetensors.SafetensorError):
            if path.name in needed or path.exists():
                found.append(path)
    return found


def read_versioned(path: Path) -> dict[str, Any]:
    content = read_json(path)
    if (version := content.get("format_version")) != FORMAT_VERSION:
        raise ValueError(
            f"{path.parent} is in format {version}, and this version reads {FORMAT_VERSION}. "
            "Open it with the version that made it, or a later one."
        )
    return dict(content)


def load_run(folder: str | PathLike[str]) -> Result:
    """Open a run, without loading a model."""
    folder = as_path(folder)
    if not (folder / "result.json").is_file():
        resumable = (folder / "resume").is_dir()
        hint = " Run it again to go on from its checkpoint." if resumable else ""
        raise FileNotFoundError(f"{folder} holds no finished run: it has no result.json.{hint}")
    summary = read_versioned(folder / "result.json")
    with reading(folder / "checkpoint.safetensors") as path:
        checkpoint = safetensors.torch.load(path.read_bytes()) if path.exists() else None
    outputs: Any = SavedOutputs(folder)
    return Result(
        **{name: summary[name] for name in SUMMARY},
        history=read_table(folder / "history.parquet"),
        outputs=outputs,
        params=read_json(folder / "params.json"),
        checkpoint=checkpoint,
    )


def save_run(folder: Path, result: Result, batches: Iterable[pd.DataFrame] | None = None) -> None:
    """Remove `result.json` first and write it last: it marks the other files as one whole.

    Any `batches` stand for the result's outputs.
    """
    for name in ("result.json", "checkpoint.safetensors"):
        (folder / name).unlink(missing_ok=True)
    write_table(folder / "history.parquet", result.history)
    if result.checkpoint:
        write_bytes(folder / "checkpoint.safetensors", safetensors.torch.save(result.checkpoint))
    write_outputs(folder, batches or [result.outputs])
    summary = {name: getattr(result, name) for name in SUMMARY}
    write_json(folder / "result.json", {"format_version": FORMAT_VERSION, **summary})


def save_outputs(folder: Path, outputs: pd.DataFrame) -> None:
    write_outputs(folder, [outputs])


def load_outputs(folder: Path) -> pd.DataFrame:
    return SavedOutputs(folder).read()


def read_table(path: Path) -> pd.DataFrame:
    data = io.BytesIO(path.read_bytes())
    with parsing(path):
        return pd.read_parquet(data)


def write_table(path: Path, table: pd.DataFrame) -> None:
    write_bytes(path, table.to_parquet(index=False, compression="zstd"))
