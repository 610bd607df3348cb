"""`compose` beside three baselines, on five tasks of instruction induction (Honovich et al. 2022).

Each way of making a prompt gets 120 rows and 1,500 outputs, and is tested on 100 other rows. What
is done is kept in `--out`, so the same command goes on, and prints the table of all that is there.
"""

import argparse
from itertools import product
from pathlib import Path

import numpy as np
import pandas as pd

from morl_lib import Compose, HFModel, compare, optimize, rewards, score
from morl_lib.base.intervals import difference
from morl_lib.data import as_table, split
from morl_lib.profiles.downloads import fetch

INSTRUCTIONS = {
    "active_to_passive": "Write the input sentence in the passive voice.",
    "negation": "Negate the input sentence.",
    "sentiment": "Determine whether the movie review is positive or negative.",
    "singular_to_plural": "Convert the input word to its plural form.",
    "translation_en-es": "Translate the word into Spanish.",
}
TASK = {
    "model": HFModel("HuggingFaceTB/SmolLM2-135M-Instruct", temperature=0, chat=False),
    "template": "{prompt}\nInput: {input}\nOutput:",
    "stop": "line",
    "rewards": {"right": rewards.exact()},
}
REWRITER = "HuggingFaceTB/SmolLM2-360M-Instruct"
ROWS, BUDGET, DRAWS = 120, 1500, 2


def read(task, part):
    """Any listed translation is right."""
    more = ["possible_translations"] if task.startswith("translation") else []
    table = as_table(fetch(f"instruction-induction/{part}/{task}.json"), "input", "output", more)
    others = table[more[0]] if more else [[]] * len(table)
    references = [[first, *rest] for first, rest in zip(table["reference"], others, strict=True)]
    return as_table({"input": table["input"], "reference": references}).drop_duplicates("input")


def with_examples(instruction, rows, rng):
    chosen = rows.sample(4, random_state=rng).itertuples()
    return instruction + "".join(f"\nInput: {r.input}\nOutput: {r.reference}" for r in chosen)


def alone(instruction, rows, seed, out):
    return [instruction]


def random_examples(instruction, rows, seed, out):
    rng = np.random.default_rng([seed, 1])
    return [with_examples(instruction, rows, rng) for _ in range(DRAWS)]


def random_search(instruction, rows, seed, out):
    """As in DSPy: each random set of examples meets all the validation rows."""
    (train, validation), rng = split(rows, balanced=True), np.random.default_rng(seed)
    prompts = [with_examples(instruction, train, rng) for _ in range(BUDGET // len(validation))]
    return [prompts[score(prompts, validation, **TASK, samples=1)["right"].idxmax()]]


def compose(instruction, rows, seed, out, rewriter=None):
    options = {"learner": Compose(rewriter=rewriter), "max_samples": BUDGET, "seed": seed}
    return [optimize(rows, **TASK, instruction=instruction, **options, out=out).best_prompt]


def rewriting(instruction, rows, seed, out):
    return compose(instruction, rows, seed, out, REWRITER)


WAYS = {way.__name__: way for way in (alone, random_examples, random_search, compose, rewriting)}


def measure(task, way, seed, folder):
    path = folder / task / f"{way}-{seed}.parquet"
    if path.exists() or (way == "alone" and seed):
        return
    test, known = read(task, "execute"), read(task, "induce")
    rows = known[~known["input"].isin(test["input"])].sample(ROWS, random_state=seed)
    prompts = WAYS[way](INSTRUCTIONS[task], rows, seed, path.with_suffix(""))
    outputs = compare(prompts, test, **TASK, samples=1).outputs
    path.parent.mkdir(parents=True, exist_ok=True)
    outputs.assign(task=task, way=way, seed=seed).to_parquet(path)


def report(folder):
    outputs = pd.concat(map(pd.read_parquet, folder.glob("*/*.parquet")))
    right = 100 * outputs.groupby(["way", "seed", "task", "row"])["right"].mean()
    by_seed = right.groupby(["task", "way", "seed"]).mean()
    by_seed.to_csv(folder / "scores.csv", float_format="%.1f")
    table = by_seed.groupby(["task", "way"]).mean().unstack().filter(WAYS)
    table.loc["mean"] = table.mean()
    print(table.round(1).to_string())
    pairs = [("compose", "random_examples"), ("compose", "random_search"), ("rewriting", "compose")]
    for first, second in pairs:
        if {first, second} <= set(table):
            gaps = (right[first] - right[second]).dropna().unstack(["task", "row"]).dropna()
            values = gaps.to_numpy() if len(gaps) > 1 else gaps.to_numpy()[0]
            gain = difference(values, np.zeros(gaps.shape[1])).text("+.1f", " to ")
            print(f"{first} less {second}, over {len(gaps)} seeds and {gaps.shape[1]} rows: {gain}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("outputs/induction"))
    parser.add_argument("--tasks", nargs="*", default=list(INSTRUCTIONS), choices=INSTRUCTIONS)
    parser.add_argument("--ways", nargs="*", default=list(WAYS), choices=WAYS)
    parser.add_argument("--seeds", nargs="*", type=int, default=[0, 1, 2])
    args = parser.parse_args()
    for seed, task, way in product(args.seeds, args.tasks, args.ways):
        measure(task, way, seed, args.out)
    report(args.out)
