"""A model is known by its weights and by how it reads text, and not by the commit that has them."""

import hashlib
import re
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path
from pickle import UnpicklingError

import safetensors.torch
import torch

from morl_lib.base import lazy
from morl_lib.base.storage import digest, read_json
from morl_lib.models.int8 import SAMPLE
from morl_lib.models.pretrained import from_pretrained, load_config, locate

WEIGHTS = ["model.safetensors", "model.safetensors.index.json"]
WEIGHTS += ["pytorch_model.bin", "pytorch_model.bin.index.json"]  # in transformers' own order
REMARKS = ["transformers_version", "_name_or_path", "dtype", "torch_dtype"]  # in config.json
FORMAT_1_FILES = {".safetensors", ".bin", ".json", ".jinja", ".model", ".txt"}


def fingerprint(name: str) -> str:
    """A checksum of a model's tensors, configuration and tokenizer, whichever files hold them."""
    load_config(name)  # names a model that is missing
    if (weights := first_file(name, *WEIGHTS)) is None:
        raise OSError(f"Cannot load the model {name!r}: found none of {', '.join(WEIGHTS)}.")
    files = sorted(weights.parent.glob("[!.]*"))
    return contents(name, weights, tuple((file, file.stat().st_mtime_ns) for file in files))


@cache
def contents(name: str, weights: Path, files: object) -> str:
    """`files` only keeps an earlier answer from being used after they have changed."""
    shards = [weights.name]
    if weights.suffix == ".json":
        shards = sorted(set(read_json(weights)["weight_map"].values()))
    # A set, since one format stores tied tensors twice and the other once.
    tensors = {
        part for shard in shards for part in tensor_checksums(Path(str(first_file(name, shard))))
    }
    config = read_json(weights.with_name("config.json"))
    config = {key: value for key, value in config.items() if key not in REMARKS}
    tokenizer = from_pretrained(lazy.transformers.AutoTokenizer, name)
    reading = [tokenizer.get_vocab(), tokenizer(SAMPLE, verbose=False).input_ids]
    return digest(sorted(tensors), config, reading, tokenizer.chat_template, tokenizer.eos_token_id)


def tensor_checksums(path: Path) -> Iterator[str]:
    try:
        if path.suffix == ".safetensors":
            tensors = safetensors.torch.load_file(path)
        else:
            tensors = torch.load(path, "cpu", weights_only=True)
    except (RuntimeError, EOFError, UnpicklingError, safetensors.SafetensorError) as error:
        raise OSError(
            f"{path} is damaged: {error}. Put back a copy, or delete it to download it."
        ) from None
    for tensor in tensors.values():
        as_bytes = tensor.contiguous().view(-1).view(torch.uint8)
        yield hashlib.sha256(as_bytes.numpy().data).hexdigest()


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
        with suppress(OSError, ValueError):  # it is gone, or cannot be reached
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
    path = lazy.transformers.utils.cached_file(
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
