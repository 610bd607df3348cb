"""A model is known by its weights and by how it reads text, and not by the commit that has them."""

import hashlib
import re
from contextlib import suppress
from functools import cache
from pathlib import Path

from transformers.utils import cached_file

from morl_lib.base.storage import digest, read_json
from morl_lib.engine.pretrained import load_config, locate

WEIGHTS = ["model.safetensors", "model.safetensors.index.json"]
WEIGHTS += ["pytorch_model.bin", "pytorch_model.bin.index.json"]  # in transformers' own order
SETTINGS = ["config.json", "generation_config.json", "tokenizer_config.json"]
VOCABULARIES = ["tokenizer.json", "vocab.json", "vocab.txt", "spiece.model", "tokenizer.model"]
FORMAT_1_FILES = {".safetensors", ".bin", ".json", ".jinja", ".model", ".txt"}


def fingerprint(name: str) -> str:
    """A checksum of what decides a model's answers. A README is no part of it."""
    load_config(name)  # names a model that is missing
    files = [first_file(name, *WEIGHTS), first_file(name, *VOCABULARIES)]
    if files[0] and files[0].suffix == ".json":
        shards = sorted(set(read_json(files[0])["weight_map"].values()))
        files += [first_file(name, shard) for shard in shards]
    files.append(first_file(name, "chat_template.jinja"))
    settings = [read_json(path) for file in SETTINGS if (path := first_file(name, file))]
    for values in settings:
        for remark in ("transformers_version", "_name_or_path"):
            values.pop(remark, None)
    return digest([checksum(file) for file in files if file], settings)


def revision(name: str) -> str:
    """The commit of a model from the hub, or a checksum of the files in its folder."""
    load_config(name)
    if not (folder := Path(locate(name)[0])).is_dir():
        return snapshot(name).name
    files = sorted(file for file in folder.glob("[!.]*") if file.suffix in FORMAT_1_FILES)
    return digest([(file.name, checksum(file)) for file in files])


def known_as(name: str, earlier: str = "") -> list[str]:
    """A model's fingerprint, and then the revisions that have it. Older runs saved only those.

    It looks at the commits in the local cache, and at the commit `earlier`.
    """
    names, (place, _) = [fingerprint(name), revision(name)], locate(name)
    if earlier in names or Path(place).is_dir():
        return names
    commits = {folder.name for folder in snapshot(name).parent.iterdir()} | {earlier}
    for commit in sorted(commits - set(names)):
        with suppress(OSError):  # it is gone, or cannot be reached
            if (
                re.fullmatch("[0-9a-f]{40}", commit)
                and fingerprint(f"{place}@{commit}") == names[0]
            ):
                names.append(commit)
    return names


def snapshot(name: str) -> Path:
    return Path(str(first_file(name, "config.json"))).parent


def first_file(name: str, *files: str) -> Path | None:
    place, commit = locate(name)
    if Path(place).is_dir():
        return next((path for file in files if (path := Path(place, file)).is_file()), None)
    return next(filter(None, (download(place, commit, file) for file in files)), None)


@cache
def download(repository: str, commit: str | None, file: str) -> Path | None:
    path = cached_file(
        repository,
        file,
        revision=commit,
        _raise_exceptions_for_missing_entries=False,
        _raise_exceptions_for_connection_errors=False,  # offline, the cache has what was loaded
    )
    return Path(path) if path else None


def checksum(path: Path) -> str:
    return file_checksum(path.resolve(), path.stat().st_mtime_ns)


@cache
def file_checksum(path: Path, modified: int) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
