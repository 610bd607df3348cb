"""Notices an edit to a reward that its fingerprint misses, by scoring saved outputs again.

A noisy reward cannot be checked so, nor can one that depends on its batch or its earlier calls.
To find those, a run makes the same check on itself when it stops, where that cannot affect it.
"""

import warnings
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, Self

import numpy as np
import pandas as pd

from morl_lib.runs.identity.describe import CODE, after_use, describe
from morl_lib.runs.identity.fingerprint import checksum
from morl_lib.runs.job import Job
from morl_lib.runs.ledger import Ledger
from morl_lib.runs.log import Log
from morl_lib.runs.models import Model
from morl_lib.runs.result import Result
from morl_lib.runs.saving.folder import RESCORING
from morl_lib.runs.saving.storage import DamagedFile, read_json, write_json
from morl_lib.runs.seeding import seeded

MOST_OUTPUTS = 16  # that each reward scores again
MOST_STEPS = 32  # whose outputs are read, to choose those
TOLERANCE = 1e-3  # two scores that differ by less are the same
# In a fingerprint, the random generators of Python, NumPy and torch. A call would use up draws.
GENERATORS = {checksum(kind) for kind in ("Random", "RandomState", "Generator")}

OutputsAt = Callable[[list[int]], pd.DataFrame]  # a run's outputs at those steps


class WouldPay(Exception):
    """A reward asked a server, through a judge that it wraps."""


class Unpaid(Ledger):
    def ask(self, role: str, model: Model, *arguments: Any, **options: Any) -> Any:
        if model.is_hosted():
            raise WouldPay
        return super().ask(role, model, *arguments, **options)


class Rescoring:
    """The check of one run. Its file is written only if some reward or step must be left out."""

    def __init__(self, job: Job, folder: Path, steps: Any, read: OutputsAt) -> None:
        self.job = job
        self.path = folder / RESCORING
        self.steps = np.unique(steps)
        self.read = read
        self.record: dict[str, Any] = {"unrepeatable": [], "first_step": 0}
        with suppress(FileNotFoundError, DamagedFile):
            self.record = read_json(self.path)

    @classmethod
    def of_result(cls, job: Job, result: Result, folder: Path) -> Self:
        return cls(job, folder, result.history["step"], lambda at: result.outputs_where(step=at))

    @classmethod
    def of_log(cls, log: Log, folder: Path) -> Self:
        steps = [row["step"] for row in log.rows]

        def read(at: list[int]) -> pd.DataFrame:
            return pd.concat(log.batch(number) for number, step in enumerate(steps) if step in at)

        return cls(log.job, folder, steps, read)

    def changes(self) -> dict[str, str]:
        """A line for each reward that now gives other scores, by its path in the settings."""
        lines = {}
        for name, sample in self.samples().items():
            try:
                with seeded(name), suppress(WouldPay):
                    line = self.change(name, sample)
                    if line:
                        lines[f"rewards.{name}"] = line
            except Exception as error:
                warnings.warn(
                    f"The reward {name!r} could not be checked for edits, since it raised "
                    f"{type(error).__name__} on the saved outputs.",
                    stacklevel=1,
                )
        return lines

    def change(self, name: str, sample: pd.DataFrame) -> str | None:
        saved = sample[name].to_numpy()
        scores = self.score(name, sample)
        if agree(scores, saved):
            return None
        # Confirm it in other batches, since noise or the batch may explain the difference.
        for half in (slice(0, None, 2), slice(1, None, 2))[: len(sample)]:
            if not agree(self.score(name, sample[half]), scores[half]):
                return None
        worst = np.abs(scores - saved).argmax()
        return (
            f"rewards.{name}: the reward has changed, or does not repeat itself. It gives "
            f"{scores[worst]:.3f} in place of {saved[worst]:.3f} to the saved output "
            f"{sample['output'].iloc[worst]!r:.80}"
        )

    def note_unrepeatable(self) -> None:
        """Record the rewards that do not repeat their scores, though they cannot have changed."""
        for name, sample in self.samples().items():
            repeats = False
            with seeded(name), suppress(Exception):
                repeats = agree(self.score(name, sample), sample[name])
            if not repeats:
                self.record["unrepeatable"].append(name)
                write_json(self.path, self.record)

    def note_correction(self) -> None:
        """Record that the steps so far were scored by a reward that has since been corrected."""
        write_json(self.path, {"unrepeatable": [], "first_step": int(self.steps[-1]) + 1})

    def samples(self) -> dict[str, pd.DataFrame]:
        """The outputs to score again, for each reward that can be checked."""
        names = list(filter(self.can_check, self.job.task.rewards))
        steps = self.steps[self.steps >= self.record["first_step"]]
        if not (names and len(steps)):
            return {}
        places = np.linspace(0, len(steps) - 1, MOST_STEPS).astype(int)
        outputs = self.read(steps[places].tolist())
        if "output" not in outputs:  # the run was shared without its texts
            return {}
        if self.job.task.model.is_hosted():  # a text that the server refused scored 0 unasked
            outputs = outputs[outputs["output"] != ""]
        splits = {"train": self.job.train, "validation": self.job.validation}
        rows = pd.concat(table.assign(split=split) for split, table in splits.items())
        keys = ["split", "row", "input"]
        outputs = outputs[[*keys, "prompt", "output", *names]].merge(rows, on=keys)
        steady = [name for name in names if len(outputs) and not varies(outputs, name)]
        return {name: spread(outputs, name) for name in steady}

    def can_check(self, name: str) -> bool:
        task = self.job.task
        code = describe(task.rewards[name]).get(CODE)  # None if built in, or with `stands_for`
        if not code or GENERATORS.intersection(code.values()):
            return False
        needs_unsaved = "probabilities" in task.extras(name)
        return not (needs_unsaved or name in self.record["unrepeatable"])

    def score(self, name: str, sample: pd.DataFrame) -> np.ndarray:
        task = self.job.task
        before = describe(task.rewards[name])
        with Unpaid().active():
            scores = task.reward(name, sample)
        after_use(before, describe(task.rewards[name]))  # a cache that it has filled is no edit
        return scores


def agree(scores: Any, others: Any) -> bool:
    return np.allclose(scores, others, rtol=0, atol=TOLERANCE)


def varies(outputs: pd.DataFrame, name: str) -> bool:
    """Whether the run itself has two scores for one output of one prompt and row."""
    scores = outputs.groupby(["split", "row", "prompt", "output"])[name]
    return not agree(scores.min(), scores.max())


def spread(outputs: pd.DataFrame, name: str) -> pd.DataFrame:
    """A sample with as many distinct texts, and as many distinct scores, as it can have."""
    shuffled = outputs.sample(frac=1, random_state=0).drop_duplicates(["input", "output", name])
    repeats_of_text = shuffled.groupby(["output", name]).cumcount()
    repeats_of_score = shuffled.groupby([name, repeats_of_text]).cumcount()
    return shuffled.iloc[np.lexsort([repeats_of_score, repeats_of_text])[:MOST_OUTPUTS]]
