"""Answers the calls of a learner's function: from what the run has saved, and then afresh."""

import json
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import pandas as pd

from morl_lib.data import cross
from morl_lib.learners.job import Batch, Job, Make, Move, Record
from morl_lib.learners.order import InputOrder
from morl_lib.task import CHUNK, mean_scores

ENOUGH = 16  # trials, for a prompt to lead one that has had more
RIVALS = 16  # prompts that are kept in view, beside those of a call


class Journal:
    make: Make

    def __init__(self, name: str, job: Job, answers: list[str], entries: Sequence[Record]) -> None:
        self.name, self.job, self.order = name, job, InputOrder(job.train, job.seed)
        self.saved = [scored for scored, row in entries if row["split"] == "train"]
        self.answers, self.answered = tuple(answers), 0
        self.batches: list[pd.DataFrame] = []
        self.unscored = 0  # the cost of answers since the last batch
        self.validated = False
        self.totals: dict[str, np.ndarray] = {}  # of each prompt's trials, values and rewards
        self.leaders: list[str] = []
        self.busy = False
        self.failure: Exception | None = None

    def score(self, prompts: list[str], places: list[int], samples: int) -> pd.DataFrame:
        job, step, rows = self.job, len(self.batches) + 1, self.job.train.iloc[places]
        # An input may come up twice, and its noise goes by `row`.
        pairs = cross(prompts, rows.assign(row=range(len(rows))))
        turns, tables = pairs["row"].to_numpy().repeat(samples), []
        asked = pairs["prompt"].repeat(samples).tolist(), rows["row"].iloc[turns].tolist()

        def add(scored: pd.DataFrame) -> None:
            values = job.goal.values(job.task.tensor(scored, samples), pairs["row"]).numpy()
            table = mean_scores(prompts, scored, job.goal.names)
            table["value"] = values.reshape(len(prompts), -1).mean(1)
            table["shortfall"] = job.goal.shortfall(table[job.goal.names].to_numpy())
            more = {
                "step": step,
                "value": values.repeat(samples),
                "position": np.take(places, turns),
            }
            self.batches.append(scored.drop(columns="split", errors="ignore").assign(**more))
            self.rank(table, len(rows))
            tables.append(table)

        def draw() -> Batch:
            scored = job.task.sample(pairs, samples, f"trials/{job.seed}/{step}")
            self.saved.append(scored := scored.assign(row=asked[1]))
            try:
                add(scored)
            except Exception as error:  # the method's: it is raised once the outputs are recorded
                self.failure = error
            best = (self.leaders or prompts)[0]
            leader = None if self.validated else best
            return Batch("train", step, scored, leader=leader, prompt=best, unscored=self.unscored)

        self.call(Move(draw, slow=len(turns) > CHUNK))
        if not tables:
            if len(self.saved) < step:
                raise self.diverged("made its calls in another order")
            scored = self.saved[step - 1]
            if (scored["prompt"].tolist(), scored["row"].tolist()) != asked:
                raise self.diverged(f"asked for other prompts or rows in its call {step}")
            add(scored)
        self.unscored = 0
        return tables[0]

    def remember(self, ask: Callable[[], Any]) -> Any:
        def store() -> None:
            self.answers += (json.dumps(ask(), default=as_json),)

        self.call(Move(store))
        if len(self.answers) <= self.answered:
            raise self.diverged("made fewer calls, or made them in another order")
        self.answered += 1
        return json.loads(self.answers[self.answered - 1])

    def call(self, move: Move) -> None:
        """A failure ends the run even if the function catches it, or the run could not resume."""

        def afresh() -> Batch | None:
            if len(self.saved) > len(self.batches) or len(self.answers) > self.answered:
                raise self.diverged("made its calls in another order")
            return move.make()

        if self.busy:
            raise ValueError(f"The learner {self.name!r} called `trials` inside `trials.remember`.")
        if not self.failure:
            try:
                self.busy = True
                self.make(move._replace(make=afresh))
            except Exception as error:
                self.failure = error
            finally:
                self.busy = False
        if self.failure:
            raise self.failure

    def rank(self, table: pd.DataFrame, trials: int) -> None:
        """The leader, which is the result if the run stops, has the best mean over all calls."""
        means = table[["value", *self.job.goal.names]].to_numpy()
        for prompt, row in zip(table["prompt"], means, strict=True):
            self.totals[prompt] = self.totals.get(prompt, 0) + trials * np.append(1, row)
        prompts = list(dict.fromkeys([*self.leaders, *table["prompt"]]))
        totals = np.array([self.totals[prompt] for prompt in prompts])
        counts, means = totals[:, 0], totals[:, 1:] / totals[:, :1]
        untried = counts < min(counts.max() / 2, ENOUGH)
        order = np.lexsort([-means[:, 0], self.job.goal.shortfall(means[:, 1:]), untried])
        self.leaders = [prompts[i] for i in order[:RIVALS]]

    def outputs(self) -> pd.DataFrame:
        if self.batches:
            return pd.concat(self.batches, ignore_index=True)
        texts = ["prompt", *self.job.train.filter(["row", "input", "reference"]), "output"]
        return pd.DataFrame(columns=[*texts, *self.job.goal.names, "step", "value", "position"])

    def diverged(self, how: str) -> ValueError:
        return ValueError(
            f"On resuming, the learner {self.name!r} {how}. It must draw its chance from "
            "`trials.rng`, and get any answer that may differ through `trials.remember`. "
            "If you have changed it, pass `overwrite=True`."
        )


def as_json(value: Any) -> Any:
    if not hasattr(value, "tolist"):
        raise TypeError(f"`trials.remember` stores what JSON can hold, unlike {value!r:.80}.")
    return value.tolist()
