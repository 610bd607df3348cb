"""The tasks that the benchmarks measure `compose` on. `docs/data.md` has the credits."""

import json
from functools import cache
from typing import NamedTuple

import numpy as np
import pandas as pd

from morl_lib import DataFile, HFModel, rewards
from morl_lib.data import as_table
from morl_lib.runs.rows import row_keys, without
from morl_lib.study.corpora import fetch

SMALL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEMPLATE = "{prompt}\nInput: {input}\nOutput:"
INDUCTION = {
    "active_to_passive": "Write the input sentence in the passive voice.",
    "negation": "Negate the input sentence.",
    "sentiment": "Determine whether the movie review is positive or negative.",
    "singular_to_plural": "Convert the input word to its plural form.",
    "translation_en-es": "Translate the word into Spanish.",
}
INSTRUCTIONS = INDUCTION | {
    "bookings": "Write the details of the restaurant booking as JSON.",
    "asset": "Simplify the sentence.",
}
ROWS = 120  # to learn from; bookings gives all that it has
TEST_ROWS = 100
MOST_TOKENS = 512  # at which a prompt adds nothing to a hypervolume


class Benchmark(NamedTuple):
    instruction: str
    rows: pd.DataFrame
    test: pd.DataFrame
    task: dict


def few_shot(instruction, examples):
    return instruction + "".join(f"\nInput: {text}\nOutput: {answer}" for text, answer in examples)


def pairs_of(rows):
    return list(zip(rows["input"], rows["reference"], strict=True))


def shortness(outputs, inputs, references):
    return [max(1 - len(a) / len(b), 0) for a, b in zip(outputs, inputs, strict=True)]


def axes_of(name, means):
    """`[prompts, 2]`: what a front is measured on, from the prompts' mean rewards and tokens."""
    if name == "asset":
        return means[["chrF", "shortness"]].to_numpy()
    return np.column_stack([means["right"], (1 - means["tokens"] / MOST_TOKENS).clip(lower=0)])


def induction(name, part):
    """Any listed translation is right."""
    file = DataFile(
        fetch(f"instruction-induction/{part}/{name}.json"), field="examples", orient="index"
    )
    more = ["possible_translations"] if name.startswith("translation") else []
    table = as_table(file, "input", "output", more)
    others = table[more[0]] if more else [[]] * len(table)
    references = [[first, *rest] for first, rest in zip(table["reference"], others, strict=True)]
    return as_table({"input": table["input"], "reference": references})


def bookings(part):
    """The rows that have slots, with those as a JSON object."""
    rows = []
    for row in json.loads(fetch(f"restaurant8k/{part}.json").read_bytes()):
        text = row["userInput"]["text"]
        spans = {label["slot"]: label["valueSpan"] for label in row.get("labels", [])}
        slots = {
            s: text[spans[s].get("startIndex", 0) : spans[s]["endIndex"]] for s in sorted(spans)
        }
        if slots:
            rows.append({"input": text, "reference": slots})
    return as_table(rows)


def asset(part):
    references = [fetch(f"asset/asset.{part}.simp.{number}") for number in range(10)]
    return as_table(
        DataFile(fetch(f"asset/asset.{part}.orig"), format="lines", references=references)
    )


@cache
def tables(name):
    """The rows to learn from and the test rows, which share none."""
    if name == "bookings":
        known = bookings("train_3")
        test = without(bookings("test"), known)
    elif name == "asset":
        known = asset("valid")
        test = asset("test")
    else:
        known = induction(name, "induce")
        test = induction(name, "execute")
    known, test = (table[~row_keys(table).duplicated()] for table in (known, test))
    return without(known, test), test.sample(min(TEST_ROWS, len(test)), random_state=0)


def benchmark(name, seed, model=SMALL, chat=False):
    known, test = tables(name)
    rows = known.sample(len(known) if name == "bookings" else ROWS, random_state=seed)
    goals = {"right": rewards.exact()}
    if name == "asset":
        goals = {"chrF": rewards.chrf(), "shortness": shortness}
    task = {"template": TEMPLATE, "stop": "line", "rewards": goals}
    room = 0 if name == "asset" else None  # a simplification needs no more than its input
    task["model"] = HFModel(model, temperature=0, chat=chat, room=room)
    return Benchmark(INSTRUCTIONS[name], rows, test, task)
