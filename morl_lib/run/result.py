"""What a run found: its best prompt, its front and its policy."""

from dataclasses import dataclass, field
from os import PathLike
from typing import Any

import moocore
import pandas as pd
import torch
from pandas.api.types import is_scalar
from torch import Tensor

from morl_lib.base.storage import as_path, write_bytes
from morl_lib.data import as_table
from morl_lib.learners.protocol import Learner
from morl_lib.methods import hvi
from morl_lib.policy import Policy
from morl_lib.run.export import as_code
from morl_lib.run.learners import saved_learner
from morl_lib.run.outputs import SavedOutputs
from morl_lib.show.text import quote
from morl_lib.task import TEXT_COLUMNS

FINISHED = "max_samples"  # any other `stop_reason` is "interrupted" or "error"
ENDINGS = {"interrupted": " It was interrupted.", "error": " It stopped on an error."}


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
    """A row for each output drawn, with its rewards and, if the folder has them, its texts.

    A saved run reads it when it is first used. `outputs_where` reads only a part.
    """
    params: dict[str, Any] = field(repr=False)
    provenance: dict[str, Any] = field(repr=False)
    checkpoint: dict[str, Tensor] | None = field(repr=False)

    def outputs_where(self, texts: bool = True, **values: Any) -> pd.DataFrame:
        """The outputs with a given value in each column, as in `split="train", step=[1, 2]`."""
        if unknown := values.keys() - {"split", "step", "row", "prompt"}:
            raise ValueError(f"Outputs are found by split, step, row or prompt, not {unknown}.")
        values = {name: [v] if is_scalar(v) else list(v) for name, v in values.items()}
        if isinstance(source := vars(self)["outputs"], SavedOutputs):
            return source.read(values, texts)
        found = source[source[list(values)].isin(values).all(axis=1)].reset_index(drop=True)
        return found if texts else found.drop(columns=TEXT_COLUMNS, errors="ignore")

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
    def learner(self) -> Learner:
        return saved_learner(self.params)

    @property
    def conditioned(self) -> bool:
        return self.learner.is_conditioned()

    @property
    def has_policy(self) -> bool:
        return self.learner.has_policy and self.best_step > 0

    def policy(self) -> Policy:
        """The policy at the chosen checkpoint. This loads its frozen model."""
        if not self.has_policy:
            raise ValueError(
                "There is no policy: another learner or a starting prompt gave this result."
            )
        if self.checkpoint is None:
            raise FileNotFoundError(
                "This needs checkpoint.safetensors, which the run folder lacks."
            )
        policy = self.learner.new_policy(self.params["seed"])
        policy.restore(self.checkpoint)
        return policy

    def prompt_for(self, inputs: Any) -> list[str]:
        """The greedy prompt for each input."""
        texts = as_table(inputs, reference_column=None, every_row=True)["input"].tolist()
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
            write_bytes(as_path(path), code.encode())
        return code

    def _repr_html_(self) -> str:
        from morl_lib.show.display import summary  # matplotlib is slow to import

        caption = (
            f"Best prompt: {quote(self.best_prompt)}, from {self.samples_used:,} outputs in "
            f"{self.seconds / 60:.1f} minutes.{ENDINGS.get(self.stop_reason, '')}"
        )
        if not self.floors_met:
            caption += " It is not known to meet the floors."
        return summary(caption, self.history, self.front, list(self.params["rewards"]))


class ReadOnUse:
    """The field `outputs`, which may be given as `SavedOutputs`."""

    def __set__(self, result: Result, outputs: pd.DataFrame | SavedOutputs) -> None:
        vars(result)["outputs"] = outputs

    def __get__(self, result: Result | None, _: Any) -> Any:
        if result is None:
            return self
        if isinstance(outputs := vars(result)["outputs"], SavedOutputs):
            vars(result)["outputs"] = outputs.read()
        return vars(result)["outputs"]


Result.outputs = ReadOnUse()  # in the class, it would be taken for a default
