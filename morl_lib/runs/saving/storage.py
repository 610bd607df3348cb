"""The cache folder, content keys, locks, and atomic writes."""

import errno
import hashlib
import io
import json
import os
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import filelock
import pandas as pd
import platformdirs
from safetensors import SafetensorError

SCRATCH = ".writing-"


class DamagedFile(ValueError):
    """A file of a run, a study or the cache is not as it was written."""

    def __str__(self) -> str:
        path, fault = self.args
        return (
            f"{path} is damaged: {fault}. Restore a copy, or repeat the call or command that "
            "wrote it: a run is rebuilt from its folder `resume`. If that fails, start it again "
            "with `overwrite=True` or `--overwrite`."
        )


def as_path(path: str | bytes | os.PathLike[Any]) -> Path:
    """A path as a shell would take it, with `~` for the home folder."""
    return Path(os.fsdecode(path)).expanduser()


def cache_folder() -> Path:
    """Where corpora, word scores and stand-in classifiers are kept between runs."""
    return as_path(os.environ.get("MORL_CACHE_DIR") or platformdirs.user_cache_dir("morl-prompt"))


def digest(*values: Any) -> str:
    """A short checksum of anything that JSON can hold."""
    return hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()[:16]


@contextmanager
def atomic(path: Path) -> Iterator[Path]:
    """Yield a scratch path, and move what was written there to `path` on success."""
    with scratch_beside(path) as scratch:
        temporary = scratch / path.name
        yield temporary
        flush(temporary)
        temporary.replace(path)


@contextmanager
def scratch_beside(path: Path) -> Iterator[Path]:
    """A temporary folder beside `path`, so that moving files from it needs no more disk space."""
    with naming_a_full_disk(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent, prefix=SCRATCH) as scratch:
            yield Path(scratch)


def flush(path: Path) -> None:
    """Force a file onto the disk, or a power cut could leave its name without its contents."""
    handle = os.open(path, os.O_RDONLY)
    try:
        os.fsync(handle)
    finally:
        os.close(handle)


@contextmanager
def naming_a_full_disk(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise
        remedy = "Earlier saves are intact. Free some space, and repeat the call or command."
        message = f"The disk or quota is full, so {path} was not written. {remedy}"
        raise OSError(error.errno, message) from error


@contextmanager
def locked(folder: Path, name: str = ".lock", wait: float = 2) -> Iterator[None]:
    """Keep other processes out. The system frees the lock when its holder dies.

    A kernel outlives a killed parent by up to a second, hence the `wait`; -1 waits forever.
    """
    folder.mkdir(parents=True, exist_ok=True)
    with ExitStack() as stack:
        try:
            stack.enter_context(filelock.FileLock(folder / name, timeout=wait))
        except filelock.Timeout:
            raise BlockingIOError(
                f"{folder} is locked: another process is running it. Wait for that one, or stop it."
            ) from None
        yield


@contextmanager
def reading(path: Path) -> Iterator[Path]:
    """Turn an error in parsing the file into a `DamagedFile`, which names it and the remedy."""
    try:
        yield path
    except (ValueError, SafetensorError) as error:
        raise DamagedFile(path, str(error)) from None


def write_bytes(path: Path, data: bytes) -> None:
    with atomic(path) as temporary:
        temporary.write_bytes(data)


def write_json(path: Path, value: Any) -> None:
    write_bytes(path, json.dumps(value, indent=2).encode() + b"\n")


def read_json(path: Path) -> Any:
    with reading(path):
        content = json.loads(path.read_bytes())
        if not isinstance(content, dict):
            raise ValueError("it holds no JSON object")
        return content


@contextmanager
def parsing(path: Path) -> Iterator[None]:
    """The same as `reading` for Parquet, since Arrow reports some damage as an OSError."""
    with reading(path):
        try:
            yield
        except OSError as error:
            raise ValueError(error) from None


def read_table(path: Path) -> pd.DataFrame:
    data = io.BytesIO(path.read_bytes())
    with parsing(path):
        return pd.read_parquet(data)


def write_table(path: Path, table: pd.DataFrame) -> None:
    write_bytes(path, table.to_parquet(index=False, compression="zstd"))
