"""What produced a run: code, packages, models, data and hardware."""

import os
import platform
import shutil
import subprocess
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch

from morl_lib.engine.pretrained import resolve_precision, revision
from morl_lib.models import HFModel
from morl_lib.rewards import BuiltIn
from morl_lib.task import Task

PACKAGES = ["morl-prompt", "torch", "transformers", "bert-score", "sacrebleu", "moocore", "numpy"]


def provenance(task: Task, policy: str | None, checksums: dict[str, str]) -> dict[str, Any]:
    models = {"policy": {"revision": revision(policy), "precision": "float32"}} if policy else {}
    if isinstance(task.model, HFModel):
        models["task"] = model_record(revision(task.model.name), task.model.name, task.model)
    for name, reward in task.rewards.items():
        if isinstance(reward, BuiltIn) and (commit_id := reward.revision()):
            models[f"reward:{name}"] = model_record(commit_id, vars(reward)["model"], reward)
    return {
        "commit": commit(),
        "python": platform.python_version(),
        "packages": {name: version(name) for name in PACKAGES},
        "models": models,
        "data": checksums,
        "hardware": {
            "system": f"{platform.system()} {platform.machine()}",
            "cpu": torch.cpu.get_capabilities().get("cpu_name"),
            "cores": os.cpu_count(),
            "gpu": torch.cuda.get_device_name() if torch.cuda.is_available() else None,
        },
    }


def model_record(commit_id: str, name: str, settings: Any) -> dict[str, str]:
    return {"revision": commit_id, "precision": resolve_precision(settings.precision, name)}


def commit() -> str | None:
    """The checkout's commit, with `-dirty` after edits; None for an installed package."""
    root = Path(__file__).parents[2]
    if not (root / ".git").exists() or not shutil.which("git"):
        return None
    command = ["git", "describe", "--always", "--dirty", "--abbrev=40", "--exclude=*"]
    return subprocess.run(command, cwd=root, capture_output=True, text=True).stdout.strip() or None
