"""A run's result, and the folder that stores it. `docs/runs.md` gives the format."""

import shutil
from dataclasses import dataclass, field
from itertools import count
from os import PathLike
from pathlib import Path
from typing import Any

import moocore
import pandas as pd
import torch
from safetensors.torch import load_file, save_file
from torch import Tensor

from morl_lib.data import as_table
from morl_lib.export import as_code
from morl_lib.methods import hvi
from morl_lib.policy import Policy
from morl_lib.settings import differences
from morl_lib.sql import SQL
from morl_lib.storage import atomic, read_json, write_json
from morl_lib.task import TEXT_COLUMNS

FORMAT_VERSION = 1
FINISHED = "max_samples"  # any other `stop_reason` is "interrupted" or "error"
SUMMARY = ["best_prompt", "best_step", "floors_met", "samples_used", "seconds", "stop_reason"]
SUMMARY += ["provenance"]
FILES = ["result.json", "history.parquet", "scores.parquet", "texts.parquet"]
FILES += ["checkpoint.safetensors", "params.json"]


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
            with atomic(Path(path)) as draft:
                draft.write_text(code, encoding="utf-8")
        return code

    def _repr_html_(self) -> str:
        from morl_lib.display import summary  # matplotlib is slow to import

        return summary(self)


def is_finished(folder: Path) -> bool:
    path = folder / "result.json"
    return path.is_file() and read_json(path).get("stop_reason", FINISHED) == FINISHED


def load_run(folder: str | PathLike[str]) -> Result:
    """Open a run, without loading a model."""
    folder = Path(folder)
    if not (folder / "result.json").is_file():
        raise FileNotFoundError(f"{folder} holds no finished run: it has no result.json.")
    summary = read_json(folder / "result.json")
    if (version := summary.get("format_version")) != FORMAT_VERSION:
        raise ValueError(f"{folder} is in format {version}; this version reads {FORMAT_VERSION}.")
    checkpoint = folder / "checkpoint.safetensors"
    return Result(
        **{name: summary[name] for name in SUMMARY},
        history=pd.read_parquet(folder / "history.parquet"),
        outputs=load_outputs(folder),
        params=read_json(folder / "params.json"),
        checkpoint=load_file(checkpoint) if checkpoint.exists() else None,
    )


def load_same_run(folder: Path, params: dict[str, Any]) -> Result:
    """Open a finished run, provided that it was made with `params`."""
    result = load_run(folder)
    if changed := list(differences(result.params, params)):
        raise FileExistsError(
            f"{folder} holds a finished run with other settings. Choose another output folder, "
            "or delete this one.\n  " + "\n  ".join(changed)
        )
    return result


def start_run(folder: Path, params: dict[str, Any]) -> None:
    """Claim a folder that is empty, apart from notebooks, or that holds an unfinished run."""
    marker = folder / "params.json"
    unfinished = marker.is_file() and "format_version" in read_json(marker)
    others = [f.name for f in folder.glob("[!.]*") if f.suffix != ".ipynb"]
    if others and not unfinished:
        raise FileExistsError(f"{folder} holds {others[0]} and no run. Choose an empty folder.")
    set_aside(folder)
    write_json(marker, params)


def set_aside(folder: Path) -> None:
    """Keep the work of an attempt that stopped early, as a run of its own in `stopped-<N>`."""
    if (folder / "result.json").is_file():
        kept = next(path for n in count(1) if not (path := folder / f"stopped-{n}").exists())
        with atomic(kept) as draft:
            draft.mkdir()
            for name in FILES:
                if (folder / name).exists():
                    shutil.copyfile(folder / name, draft / name)
    for name in FILES[:-1]:
        (folder / name).unlink(missing_ok=True)


def save_progress(
    folder: Path, history: pd.DataFrame, checkpoint: dict[str, Tensor] | None
) -> None:
    write_table(folder / "history.parquet", history)
    if checkpoint:
        with atomic(folder / "checkpoint.safetensors") as draft:
            save_file(checkpoint, draft)


def save_run(folder: Path, result: Result) -> None:
    """Write `result.json` last: it is what marks a run as whole."""
    save_progress(folder, result.history, result.checkpoint)
    save_outputs(folder, result.outputs)
    summary = {name: getattr(result, name) for name in SUMMARY}
    write_json(folder / "result.json", {"format_version": FORMAT_VERSION, **summary})


def save_outputs(folder: Path, outputs: pd.DataFrame) -> None:
    """Keep the texts apart, so that scores can be shared without the corpus."""
    texts = outputs.filter(TEXT_COLUMNS)
    write_table(folder / "texts.parquet", texts)
    write_table(folder / "scores.parquet", outputs.drop(columns=texts.columns))


def load_outputs(folder: Path) -> pd.DataFrame:
    scores, texts = pd.read_parquet(folder / "scores.parquet"), folder / "texts.parquet"
    return scores.join(pd.read_parquet(texts)) if texts.exists() else scores


def write_table(path: Path, table: pd.DataFrame) -> None:
    with atomic(path) as draft:
        table.to_parquet(draft, index=False, compression="zstd")
