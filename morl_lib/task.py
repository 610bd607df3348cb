"""A task turns (prompt, input) pairs into scored outputs. Everything is scored through it."""

import re
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import pandas as pd
import torch
from torch import Tensor
from tqdm.auto import tqdm

from morl_lib.base import limits
from morl_lib.base.settings import check_choice, describe
from morl_lib.data import references_of
from morl_lib.models import SENTENCE_END, HFModel, ModelFunction, call_function
from morl_lib.rewards import BuiltIn, Reward

Stop = Literal["sentence"] | None

TEXT_COLUMNS = ["input", "reference", "output"]
RESERVED = {*TEXT_COLUMNS, "split", "step", "row", "prompt", "product", "average", "loss"}
RESERVED |= {"samples_used", "seconds"}
CHUNK = 1024  # outputs drawn and scored at a time


@dataclass(frozen=True)
class Task:
    model: HFModel | ModelFunction
    rewards: Mapping[str, Reward]
    template: str = "{prompt} {input}"
    stop: Stop = None

    def __post_init__(self) -> None:
        if not isinstance(self.model, HFModel) and not callable(self.model):
            raise TypeError(f"The model must be a name or a function, not {self.model!r:.80}.")
        if not isinstance(self.rewards, Mapping) or not self.rewards:
            raise ValueError("`rewards` must map at least one name to a function.")
        if len(self.rewards) > limits.OBJECTIVES:
            raise ValueError(f"{len(self.rewards)} rewards pass the limit of {limits.OBJECTIVES}.")
        for name, reward in self.rewards.items():
            if not isinstance(name, str) or name in RESERVED:
                raise ValueError(f"A reward cannot be named {name!r}: avoid {sorted(RESERVED)}.")
            if not callable(reward):
                raise TypeError(f"The reward {name!r} must be a function, not {reward!r:.80}.")
        for field in ("{prompt}", "{input}"):
            if field not in self.template:
                raise ValueError(f"The template {self.template!r} has no {field}.")
        if self.stop is not None:
            check_choice("stop", self.stop, ["sentence"])

    def describe(self) -> dict[str, Any]:
        return {
            "model": describe(self.model),
            "rewards": {name: describe(reward) for name, reward in self.rewards.items()},
            "template": self.template,
            "stop": self.stop,
        }

    def check_references(self, *tables: pd.DataFrame) -> None:
        have = {"reference" in table for table in tables}
        if len(have) > 1:
            raise ValueError("Some of the data has references and some has none. Give all or none.")
        for name, reward in self.rewards.items():
            if isinstance(reward, BuiltIn) and reward.needs_references() and False in have:
                raise ValueError(
                    f"The reward {name!r} needs a `reference` column in the data. "
                    "If it has another name, give `reference_column`."
                )

    def prepare(self, *tables: pd.DataFrame, prompts: Sequence[str] = ("",)) -> None:
        """Check the tables against the task, and then load every model, so faults show early."""
        self.check_references(*tables)
        if isinstance(model := self.model, HFModel):
            longest = max(prompts, key=lambda prompt: len(model.prefixes([prompt])[0]))
            for table in tables:
                inputs, rows = table["input"].tolist(), table["row"]
                names = [f"{t[:30]!r}… in row {row}" for t, row in zip(inputs, rows, strict=True)]
                prefixes = model.prefixes([self.fill(longest, text) for text in inputs])
                model.check_context(prefixes, model.limits(inputs), names)
            model.load()
        for reward in self.rewards.values():
            if isinstance(reward, BuiltIn):
                reward.load()

    def sample(
        self,
        pairs: pd.DataFrame,
        samples: int,
        seed: int | str,
        shared_noise: bool = True,
        progress: str | None = None,
    ) -> pd.DataFrame:
        """Each row of `pairs`, `samples` times over, with an output and its rewards.

        With `shared_noise`, the j-th output for an input has the same sampling noise under every
        prompt, so prompts differ less by luck. `progress` labels a progress bar.
        """
        pair, draw = np.divmod(np.arange(len(pairs) * samples), samples)
        table = pairs.iloc[pair].reset_index(drop=True)
        keys = zip(table["row"] if shared_noise else pair, draw, strict=True)
        seeds = [zlib.crc32(f"{seed}/{row}/{j}".encode()) for row, j in keys]
        scored = []
        quiet = progress is None or len(table) <= CHUNK
        with tqdm(desc=progress, total=len(table), unit="output", disable=quiet) as bar:
            for start in range(0, len(table), CHUNK):
                chunk = table[start : start + CHUNK]
                outputs = self.generate(chunk, seeds[start : start + CHUNK])
                scored.append(self.judge(chunk.assign(output=outputs)))
                bar.update(len(chunk))
        return pd.concat(scored)

    def generate(self, pairs: pd.DataFrame, seeds: list[int]) -> list[str]:
        inputs = pairs["input"].tolist()
        texts = [self.fill(*pair) for pair in zip(pairs["prompt"], inputs, strict=True)]
        stop = SENTENCE_END if self.stop else None
        if isinstance(self.model, HFModel):
            outputs = self.model.generate(texts, inputs, seeds, stop)
        else:
            outputs = call_function(self.model, texts)
        return [(stop.split(text, maxsplit=1)[0] if stop else text).strip() for text in outputs]

    def fill(self, prompt: str, text: str) -> str:
        """The template, filled in one pass, so that braces anywhere else stay as they are."""
        fields = {"{prompt}": prompt, "{input}": text}
        return re.sub(r"\{prompt\}|\{input\}", lambda field: fields[field[0]], self.template)

    def judge(self, outputs: pd.DataFrame) -> pd.DataFrame:
        """Add a column for each reward to a table of inputs and outputs."""
        return outputs.assign(**{name: self.reward(name, outputs) for name in self.rewards})

    def reward(self, name: str, table: pd.DataFrame) -> np.ndarray:
        """One reward's scores, checked so that nothing but numbers in [0, 1] reaches a learner."""
        outputs = table["output"].tolist()
        try:
            values = self.rewards[name](outputs, table["input"].tolist(), references_of(table))
        except Exception as error:
            error.add_note(f"This came from the reward {name!r}.")
            raise
        try:
            scores = np.array(values, dtype=float)
        except (TypeError, ValueError):
            raise ValueError(
                f"The reward {name!r} returned {values!r:.80}, not numbers, "
                f"for the outputs {outputs!r:.200}."
            ) from None
        if scores.shape != (len(outputs),):
            raise ValueError(
                f"The reward {name!r} must return one number for each of {len(outputs)} outputs, "
                f"but returned {values!r:.80} (shape {scores.shape}) for {outputs!r:.200}."
            )
        bad = np.flatnonzero(~((scores >= 0) & (scores <= 1)))
        if bad.size:
            raise ValueError(
                f"The reward {name!r} returned {list(values)[bad[0]]!r}, not a number in [0, 1], "
                f"for the output {outputs[bad[0]]!r:.200}."
            )
        return scores

    def tensor(self, scored: pd.DataFrame, samples: int) -> Tensor:
        """The rewards in a table from `sample`, as `[pairs, samples, objectives]`."""
        rewards = torch.tensor(scored[list(self.rewards)].to_numpy())
        return rewards.reshape(-1, samples, len(self.rewards))


def objectives(scored: pd.DataFrame, names: list[str]) -> pd.DataFrame:
    """Each output's rewards, with their product and their average."""
    rewards = scored[names]
    return rewards.assign(product=rewards.prod(axis=1), average=rewards.mean(axis=1))
