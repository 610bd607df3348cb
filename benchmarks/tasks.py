"""The tasks that the benchmarks measure `compose` on. `docs/data.md` has the credits."""

import json
from functools import cache
from typing import NamedTuple

import pandas as pd

from morl_lib import DataFile, HFModel, rewards
from morl_lib.data import as_table
from morl_lib.runs.rows import row_keys, without
from morl_lib.study.corpora import fetch

SMALL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEMPLATE = "{prompt}\nInput: {input}\nOutput:"
# `compose` was tuned on these tasks of instruction induction, and on bookings.
TUNED_ON = {
    "active_to_passive": "Write the input sentence in the passive voice.",
    "negation": "Negate the input sentence.",
    "sentiment": "Determine whether the movie review is positive or negative.",
    "singular_to_plural": "Convert the input word to its plural form.",
    "translation_en-es": "Translate the word into Spanish.",
}
# These chose no setting. Keep it so: they are for the comparison in `peers.py` alone.
HELD_OUT = {
    "letters_list": "Spell the input word, with a space between its letters.",
    "orthography_starts_with": "List the words that start with the letter in brackets.",
    "synonyms": "Write a word that means the same as the input word.",
}
BOOKINGS = {"bookings": "Write the details of the restaurant booking as JSON."}
INSTRUCTIONS = TUNED_ON | HELD_OUT | BOOKINGS
ROWS = 120  # to learn from; bookings gives all that it has
TEST_ROWS = 100


class Benchmark(NamedTuple):
    instruction: str
    rows: pd.DataFrame
    test: pd.DataFrame
    task: dict


def few_shot(instruction, examples):
    return instruction + "".join(f"\nInput: {text}\nOutput: {answer}" for text, answer in examples)


def pairs_of(rows):
    return list(zip(rows["input"], rows["reference"], strict=True))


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


@cache
def tables(name):
    """The rows to learn from and the test rows, which share none."""
    if name == "bookings":
        known = bookings("train_3")
        test = without(bookings("test"), known)
    else:
        known = induction(name, "induce")
        test = induction(name, "execute")
    known, test = (table[~row_keys(table).duplicated()] for table in (known, test))
    return without(known, test), test.sample(min(TEST_ROWS, len(test)), random_state=0)


def benchmark(name, seed, model=SMALL, chat=False):
    known, test = tables(name)
    rows = known.sample(len(known) if name == "bookings" else ROWS, random_state=seed)
    task = {
        "model": HFModel(model, temperature=0, chat=chat),
        "template": TEMPLATE,
        "stop": "line",
        "rewards": {"right": rewards.exact()},
    }
    return Benchmark(INSTRUCTIONS[name], rows, test, task)
