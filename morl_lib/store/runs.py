"""A run's result, and the folder that stores it. `docs/runs.md` gives the format."""

import io
from dataclasses import dataclass, field
from os import PathLike
from pathlib import Path
from typing import Any

import moocore
import pandas as pd
import safetensors.torch
import torch
from torch import Tensor

from morl_lib.data import as_table
from morl_lib.methods import hvi
from morl_lib.policy import Policy
from morl_lib.show.export import as_code
from morl_lib.sql import SQL
from morl_lib.store.storage import read_json, reading, write_bytes, write_json
from morl_lib.task import TEXT_COLUMNS

FORMAT_VERSION = 1
FINISHED = "max_samples"  # any other `stop_reason` is "interrupted" or "error"
SUMMARY = ["best_prompt", "best_step", "floors_met", "samples_used", "seconds", "stop_reason"]
SUMMARY += ["provenance"]
DATA_FILES = ["history.parquet", "scores.parquet", "texts.parquet", "checkpoint.safetensors"]


@dataclass(frozen=True, eq=False)
class Result:
    """What `optimize` and `load_run` return. Rewards are on 0-1."""

    best_prompt: str
    """The best on validation inputs; a conditioned policy's most frequent one.

    In a run that stopped early it may be the leader on training inputs, not yet validated.
    """
    best_step: int
    """0 if a starting prompt won."""
    floors_met: bool
    """If not, `best_prompt` is the one that came nearest to them."""
    samples_used: int
    seconds: float
    stop_reason: str
    history: pd.DataFrame = field(repr=False)
    """A row for each training step and each validation, with its mean rewards."""
    outputs: pd.DataFrame = field(repr=False)
    """A row for each output drawn, with its rewards and, if the folder has them, its texts."""
    params: dict[str, Any] = field(repr=False)
    provenance: dict[str, Any] = field(repr=False)
    checkpoint: dict[str, Tensor] | None = field(repr=False)

    @property
    def front(self) -> pd.DataFrame:
        """The validated prompts that no other dominates, by their mean validation rewards.

        For a conditioned policy a row is a checkpoint, with its step and its most frequent prompt.
        """
        names = list(self.params["rewards"])
        validated = self.history[self.history["split"] == "validation"]
        keys = ["step", "prompt"] if self.conditioned else ["prompt"]
        means = validated.groupby(keys)[[*names, "product", "average"]].mean()
        if len(means) > 1:
            points = means[names].to_numpy()
            means = means[moocore.is_nondominated(points, maximise=True, keep_weakly=True)]
        return means.sort_values("product", ascending=False).reset_index()

    @property
    def hypervolume(self) -> float:
        """The volume between 0 and the front."""
        points = self.front[list(self.params["rewards"])].to_numpy()
        return hvi(torch.tensor(points)[None]).item() if len(points) else 0.0

    @property
    def conditioned(self) -> bool:
        return self.params["learner"] == "sql" and bool(self.params["sql"]["conditioned"])

    @property
    def has_policy(self) -> bool:
        return self.params["learner"] == "sql" and self.best_step > 0

    def policy(self) -> Policy:
        """The policy at the chosen checkpoint. This loads its frozen model."""
        if not self.has_policy:
            raise ValueError("There is no policy: a search or a starting prompt gave this result.")
        if self.checkpoint is None:
            raise FileNotFoundError(
                "This needs checkpoint.safetensors, which the run folder lacks."
            )
        policy = SQL(**self.params["sql"]).new_policy(self.params["seed"])
        policy.restore(self.checkpoint)
        return policy

    def prompt_for(self, inputs: Any) -> list[str]:
        """The greedy prompt for each input."""
        texts = as_table(inputs)["input"].tolist()
        if self.conditioned and self.has_policy:
            return self.policy().greedy(texts)
        return [self.best_prompt] * len(texts)

    def export(self, path: str | PathLike[str] | None = None, prompt: str | None = None) -> str:
        """Plain transformers code that uses `prompt`, by default the best, as this run did.

        It is returned, and written to `path` if that is given.
        """
        if prompt is None and self.conditioned and self.has_policy:
            raise ValueError("This policy writes a prompt for each input. Choose one: `prompt=`.")
        code = as_code(self.best_prompt if prompt is None else prompt, self.params)
        if path is not None:
            write_bytes(Path(path), code.encode())
        return code

    def _repr_html_(self) -> str:
        from morl_lib.show.display import summary  # matplotlib is slow to import

        return summary(self)


def is_finished(folder: Path) -> bool:
    path = folder / "result.json"
    return path.is_file() and read_json(path).get("stop_reason", FINISHED) == FINISHED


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
    folder = Path(folder)
    if not (folder / "result.json").is_file():
        hint = " Run it again to go on from its checkpoint." * (folder / "resume").is_dir()
        raise FileNotFoundError(f"{folder} holds no finished run: it has no result.json.{hint}")
    summary = read_versioned(folder / "result.json")
    with reading(folder / "checkpoint.safetensors") as path:
        checkpoint = safetensors.torch.load(path.read_bytes()) if path.exists() else None
    return Result(
        **{name: summary[name] for name in SUMMARY},
        history=read_table(folder / "history.parquet"),
        outputs=load_outputs(folder),
        params=read_json(folder / "params.json"),
        checkpoint=checkpoint,
    )


def save_run(folder: Path, result: Result) -> None:
    """Remove `result.json` first and write it last: it marks the other files as one whole."""
    for name in ("result.json", "checkpoint.safetensors"):
        (folder / name).unlink(missing_ok=True)
    write_table(folder / "history.parquet", result.history)
    if result.checkpoint:
        write_bytes(folder / "checkpoint.safetensors", safetensors.torch.save(result.checkpoint))
    save_outputs(folder, result.outputs)
    summary = {name: getattr(result, name) for name in SUMMARY}
    write_json(folder / "result.json", {"format_version": FORMAT_VERSION, **summary})


def save_outputs(folder: Path, outputs: pd.DataFrame) -> None:
    """Keep the texts apart, so that scores can be shared without the corpus."""
    texts = outputs.filter(TEXT_COLUMNS)
    write_table(folder / "texts.parquet", texts)
    write_table(folder / "scores.parquet", outputs.drop(columns=texts.columns))


def load_outputs(folder: Path) -> pd.DataFrame:
    scores, texts = read_table(folder / "scores.parquet"), folder / "texts.parquet"
    return scores.join(read_table(texts)) if texts.exists() else scores


def read_table(path: Path) -> pd.DataFrame:
    with reading(path):
        return pd.read_parquet(io.BytesIO(path.read_bytes()))


def write_table(path: Path, table: pd.DataFrame) -> None:
    write_bytes(path, table.to_parquet(index=False, compression="zstd"))
