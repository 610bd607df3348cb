"""Identifies a model by its weights and its tokenizer, whichever commit holds them."""

import hashlib
from collections.abc import Iterator
from functools import cache, singledispatch
from pathlib import Path
from pickle import UnpicklingError
from typing import Any

import safetensors.torch
import torch

from morl_lib.engine import lazy
from morl_lib.engine.pretrained import (
    Pretrained,
    cached_until_changed,
    file_stamps,
    from_pretrained,
    load_config,
    locate,
    resolve_precision,
)
from morl_lib.runs.saving.storage import digest, read_json

COMMIT_LENGTH = 40  # a folder's revision is a shorter checksum
# How a tokenizer reads this text is part of a model's checksum, so the text must never change.
SAMPLE = (
    "The rain had stopped by noon, so we walked to the old market and bought 12 apples. "
    '"Why didn\'t you tell me?" she asked. I do not know what he wants, but it was a lovely day! '
    "Prices rose by 3% last year, according to a report that was published in Berlin on Monday."
)

WEIGHTS = ["model.safetensors", "model.safetensors.index.json"]
WEIGHTS += ["pytorch_model.bin", "pytorch_model.bin.index.json"]  # in transformers' own order
REMARKS = ["transformers_version", "_name_or_path", "dtype", "torch_dtype"]  # in config.json
TOKEN_IDS = ["bos_token_id", "decoder_start_token_id", "eos_token_id", "forced_bos_token_id"]


@singledispatch
def record_of(model: Pretrained) -> dict[str, Any]:
    """What a run saves of a model, in its provenance."""
    name = model.pinned()
    return {
        "revision": revision(name),
        "weights": fingerprint(name),
        "token_ids": token_ids(name),
        "precision": resolve_precision(model.precision, name),
    }


@singledispatch
def matches(model: Pretrained, record: dict[str, Any]) -> bool:
    """Whether a saved `record` is of this model."""
    now = record_of(model)
    if record["revision"] == now["revision"]:
        return True
    if "weights" not in record:  # the first release saved only the revision, so look that up
        if not len(record["revision"]) == len(now["revision"]) == COMMIT_LENGTH:
            return False
        try:
            record = record_of(model.model_copy(update={"revision": record["revision"]}))
        except (OSError, ValueError):  # the commit is gone, or cannot be reached
            return False
    return all(record[key] == now[key] for key in ("weights", "token_ids") if key in record)


def fingerprint(name: str) -> str:
    """A checksum of a model's tensors, configuration and tokenizer, whichever files hold them."""
    load_config(name)  # names a model that is missing
    weights = first_file(name, *WEIGHTS)
    if weights is None:
        raise OSError(f"Cannot load the model {name!r}: found none of {', '.join(WEIGHTS)}.")
    return str(contents_checksum(name, weights))


@cached_until_changed
def contents_checksum(name: str, weights: Path) -> str:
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
            f"{path} is damaged: {error}. Restore a copy, or delete it to download it again."
        ) from None
    for tensor in tensors.values():
        as_bytes = tensor.contiguous().view(-1).view(torch.uint8)
        yield hashlib.sha256(as_bytes.numpy().data).hexdigest()


def token_ids(name: str) -> dict[str, Any]:
    """The ids with which generation starts and ends, from the file that transformers reads."""
    settings = read_json(Path(str(first_file(name, "generation_config.json", "config.json"))))
    return {key: settings.get(key) for key in TOKEN_IDS}


def revision(name: str) -> str:
    """The commit of a model from the hub, or a checksum of the files in its folder."""
    load_config(name)  # names a model that is missing
    if Path(locate(name)[0]).is_dir():
        return str(folder_checksum(name))
    return Path(str(first_file(name, "config.json"))).parent.name


@cached_until_changed
def folder_checksum(name: str) -> str:
    folder, _ = locate(name)
    checksums = []
    for file in sorted(file_stamps(name)):
        with Path(folder, file).open("rb") as opened:
            checksums.append((file, hashlib.file_digest(opened, "sha256").hexdigest()))
    return digest(checksums)


def first_file(name: str, *files: str) -> Path | None:
    place, commit = locate(name)
    for file in files:
        path = Path(place, file) if Path(place).is_dir() else download(place, commit, file)
        if path and path.is_file():
            return path
    return None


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
