"""What produced a run: code, packages, models, data and hardware."""

import os
import platform
import shutil
import subprocess
from collections.abc import Mapping
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch

from morl_lib.engine.pretrained import Pretrained
from morl_lib.runs.identity.describe import changes
from morl_lib.runs.identity.weights import matches, record_of

PACKAGES = ["morl-prompt", "torch", "transformers", "bert-score", "sacrebleu", "moocore", "numpy"]


def provenance(models: Mapping[str, Pretrained], checksums: dict[str, str]) -> dict[str, Any]:
    return {
        "commit": commit(),
        "python": platform.python_version(),
        "packages": {name: version(name) for name in PACKAGES},
        "models": {name: record_of(model) for name, model in models.items()},
        "data": checksums,
        "hardware": {
            "system": f"{platform.system()} {platform.machine()}",
            "cpu": torch.cpu.get_capabilities().get("cpu_name"),
            "cores": os.cpu_count(),
            "gpu": torch.cuda.get_device_name() if torch.cuda.is_available() else None,
        },
    }


def outdated(
    then: dict[str, Any],
    now: dict[str, Any],
    records: dict[str, Any],
    models: Mapping[str, Pretrained],
) -> list[str]:
    """Why saved scores no longer hold: a line for each setting, function or model that differs."""
    return changes(then, now) or changed_models(records, models)


def changed_models(records: dict[str, Any], models: Mapping[str, Pretrained]) -> list[str]:
    """A line for each model that is not the one of its saved record."""
    return [
        f"models.{name}.revision: saved {record['revision']!r}, now "
        f"{record_of(models[name])['revision']!r}, with other weights, tokenizer or end tokens. "
        "A model from the hub can be pinned with `revision`."
        for name, record in records.items()
        if not matches(models[name], record)
    ]


def commit() -> str | None:
    """The checkout's commit, with `-dirty` after edits; None for an installed package."""
    root = Path(__file__).parents[3]
    if not (root / ".git").exists() or not shutil.which("git"):
        return None
    command = ["git", "describe", "--always", "--dirty", "--abbrev=40", "--exclude=*"]
    return subprocess.run(command, cwd=root, capture_output=True, text=True).stdout.strip() or None
