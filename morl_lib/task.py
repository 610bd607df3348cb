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
from morl_lib.base.describe import describe
from morl_lib.base.settings import check_choice
from morl_lib.data.rows import references_of
from morl_lib.data.table import REFERENCE_LIST
from morl_lib.models.hf import STOPS, Replies
from morl_lib.models.protocol import Model, as_model
from morl_lib.models.source import Pretrained
from morl_lib.rewards.builtin import BuiltIn, Reward, each, extras

Stop = Literal["sentence", "line"] | None

TEXT_COLUMNS = ["input", "reference", "output"]
RESERVED = {*TEXT_COLUMNS, "split", "step", "row", "prompt", "product", "average", "loss"}
RESERVED |= {"samples_used", "seconds", REFERENCE_LIST}
CHUNK = 1024  # outputs drawn and scored at a time


@dataclass(frozen=True)
class Task:
    model: Model
    rewards: Mapping[str, Reward]
    template: str = "{prompt} {input}"
    stop: Stop = None
    columns: Sequence[str] = ()
    """More of the data, for the rewards and the template."""

    def __post_init__(self) -> None:
        object.__setattr__(self, "model", as_model(self.model))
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
            check_choice("stop", self.stop, STOPS)
        for name in self.columns:
            if name in {*RESERVED, *self.rewards, "prompts", "probabilities"}:
                raise ValueError(f"The name {name!r} in `columns` is taken. Rename that column.")

    def describe(self) -> dict[str, Any]:
        return {
            "model": self.model.describe(),
            "rewards": {name: describe(reward) for name, reward in self.rewards.items()},
            "template": self.template,
            "stop": self.stop,
        } | ({"columns": list(self.columns)} if self.columns else {})

    def pretrained(self) -> dict[str, Pretrained]:
        """The parts that rest on a pretrained model, by their names in a run's provenance."""
        parts = {f"reward:{name}": reward for name, reward in self.rewards.items()}
        named = {"task": self.model.pretrained(), **parts}
        return {name: part for name, part in named.items() if isinstance(part, Pretrained)}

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

    def offered(self) -> list[str]:
        """What a reward may ask for, beside the outputs, inputs and references."""
        return ["prompts", *self.columns, *(["probabilities"] if self.model.label_names() else [])]

    def extras(self, name: str) -> list[str]:
        return [extra for extra in extras(self.rewards[name]) if extra in self.offered()]

    def check_extras(self) -> None:
        offered = self.offered()
        for name, reward in self.rewards.items():
            missing = [extra for extra in extras(reward) if extra not in offered]
            if missing and not hasattr(reward, "__wrapped__"):  # a decorator may supply it
                raise ValueError(
                    f"The reward {name!r} asks for `{missing[0]}`, but the task offers {offered}. "
                    "`probabilities` needs an HFModel with `labels`, and a column of the data must "
                    "be listed in `columns`."
                )

    def check_labels(self, table: pd.DataFrame) -> None:
        labels = self.model.label_names()
        for row, right in zip(table["row"], references_of(table) or [], strict=False):
            if labels and (wrong := [text for text in each(right) if text.strip() not in labels]):
                raise ValueError(
                    f"The reference {wrong[0]!r:.80} in row {row} is none of the labels {labels}."
                )

    def prepare(self, *tables: pd.DataFrame, prompts: Sequence[str] = ("",)) -> None:
        """Check the tables against the task, and then load every model, so faults show early."""
        self.check_references(*tables)
        self.check_extras()
        model = self.model.pretrained()
        longest = max(prompts, key=lambda text: len(model.prefixes([text])[0] if model else text))
        for table in tables:
            self.check_labels(table)
            inputs, rows = table["input"].tolist(), table["row"]
            names = [f"{t[:30]!r}… in row {row}" for t, row in zip(inputs, rows, strict=True)]
            self.model.check_length(self.texts(table.assign(prompt=longest)), inputs, names)
        self.model.load()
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
        scored, known = [], dict[str, dict[str, Any]]()
        quiet = progress is None or len(table) <= CHUNK
        with tqdm(desc=progress, total=len(table), unit="output", disable=quiet) as bar:
            for start in range(0, len(table), CHUNK):
                chunk = table[start : start + CHUNK]
                replies = self.reply(chunk, seeds[start : start + CHUNK], known)
                outputs = chunk.assign(output=replies["output"])
                scored.append(self.judge(outputs, replies.get("probabilities")))
                bar.update(len(chunk))
        return pd.concat(scored)

    def reply(
        self, pairs: pd.DataFrame, seeds: list[int], known: dict[str, dict[str, Any]]
    ) -> Replies:
        """The model's answers. A greedy model is asked once for a text, and `known` holds those."""
        texts, inputs = self.texts(pairs), pairs["input"].tolist()
        if not self.model.is_greedy():
            return self.ask(texts, inputs, seeds)
        if new := {text: of for text, of in zip(texts, inputs, strict=True) if text not in known}:
            replies = self.ask(list(new), list(new.values()), seeds[: len(new)])
            for i, text in enumerate(new):
                known[text] = {name: values[i] for name, values in replies.items()}
        return {name: [known[text][name] for text in texts] for name in known[texts[0]]}

    def ask(self, texts: list[str], inputs: list[str], seeds: list[int]) -> Replies:
        stop = STOPS[self.stop] if self.stop and not self.model.label_names() else None
        replies = self.model.reply(texts, inputs, seeds, stop)
        outputs = [text.strip() for text in replies["output"]]
        if stop:
            outputs = [stop.split(text, maxsplit=1)[0].strip() for text in outputs]
        return replies | {"output": outputs}

    def generate(self, pairs: pd.DataFrame, seeds: list[int]) -> list[str]:
        return self.reply(pairs, seeds, {})["output"]

    def texts(self, pairs: pd.DataFrame) -> list[str]:
        """What the model reads for each row."""
        template, names = self.model.adapt(self.template), ["prompt", "input", *self.columns]
        rows = zip(*(pairs[name].tolist() for name in names), strict=True)
        return [fill(template, dict(zip(names, row, strict=True))) for row in rows]

    def fill(self, prompt: str, text: str) -> str:
        return fill(self.template, {"prompt": prompt, "input": text})

    def judge(self, outputs: pd.DataFrame, probabilities: Any = None) -> pd.DataFrame:
        """Add a column for each reward to a table of outputs, and drop what only rewards read."""
        scores = {name: self.reward(name, outputs, probabilities) for name in self.rewards}
        return outputs.drop(columns=[REFERENCE_LIST, *self.columns], errors="ignore").assign(
            **scores
        )

    def reward(self, name: str, table: pd.DataFrame, probabilities: Any = None) -> np.ndarray:
        """One reward's scores, checked so that nothing but numbers in [0, 1] reaches a learner."""
        reward, outputs, more = self.rewards[name], table["output"].tolist(), {}
        for extra in self.extras(name):
            column = "prompt" if extra == "prompts" else extra
            more[extra] = probabilities if extra == "probabilities" else table[column].tolist()
        try:
            values = reward(list(outputs), table["input"].tolist(), references_of(table), **more)
        except Exception as error:
            error.add_note(f"This came from the reward {name!r}.")
            raise
        try:
            scores = np.array(untracked(values), dtype=float)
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


def fill(template: str, fields: Mapping[str, Any]) -> str:
    """Filled in one pass, so that braces anywhere else stay as they are. A list has commas."""

    def text(field: re.Match[str]) -> str:
        return ", ".join(each(fields[field[1]])) if field[1] in fields else field[0]

    return re.sub(r"\{([^{}]+)\}", text, template)


def untracked(values: Any) -> Any:
    """Tensors as plain numbers, whatever their type, device or gradient."""
    if isinstance(values, list | tuple):
        return [value.tolist() if isinstance(value, Tensor) else value for value in values]
    return values.tolist() if isinstance(values, Tensor) else values


def objectives(scored: pd.DataFrame, names: list[str]) -> pd.DataFrame:
    """Each output's rewards, with their product and their average."""
    rewards = scored[names]
    return rewards.assign(product=rewards.prod(axis=1), average=rewards.mean(axis=1))


def mean_scores(prompts: list[str], scored: pd.DataFrame, names: list[str]) -> pd.DataFrame:
    """A row for each prompt, of outputs that come prompt by prompt."""
    position = np.arange(len(scored)) // (len(scored) // len(prompts))
    means = objectives(scored, names).groupby(position).mean()
    return pd.DataFrame({"prompt": prompts}).join(means)
