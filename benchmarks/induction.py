"""`compose` on five tasks of instruction induction, with a chat model used in each of two ways.

What is done is kept in `--out`, so the same command goes on, and prints all that is there.
"""

import argparse
from itertools import product
from pathlib import Path

import numpy as np
import pandas as pd
from tasks import SMALL, TUNED_ON, benchmark, few_shot, pairs_of

from morl_lib import Compose, compare, optimize
from morl_lib.runs.intervals import difference

REWRITER = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
WAYS = ["random", "plain", "default", "rewriter"]
HELP = (
    "random: four random examples, as plain text; plain: compose with chat=False; "
    "default: compose with no option; rewriter: the same, with a rewriter"
)


def prompt_of(way, bench, seed, outputs, folder):
    if way == "random":
        return few_shot(bench.instruction, pairs_of(bench.rows.sample(4, random_state=seed)))
    learner = Compose(rewriter=REWRITER if way == "rewriter" else None)
    options = {"learner": learner, "max_samples": outputs, "seed": seed, "out": folder}
    return optimize(bench.rows, **bench.task, instruction=bench.instruction, **options).choose()


def measure(name, way, seed, args):
    path = args.out / name / f"{way}-{seed}.parquet"
    if path.exists():
        return
    bench = benchmark(name, seed, args.model, chat=False if way in ("random", "plain") else None)
    prompt = prompt_of(way, bench, seed, args.outputs, path.with_suffix(""))
    evidence = compare([prompt], bench.test[: args.test_rows], **bench.task)
    layout = prompt.parts.layout if way in ("default", "rewriter") else "raw"
    about = {"task": name, "way": way, "seed": seed, "layout": layout, "tokens": evidence.tokens[0]}
    path.parent.mkdir(parents=True, exist_ok=True)
    evidence.outputs.assign(**about).to_parquet(path)


def report(folder):
    outputs = pd.concat(map(pd.read_parquet, folder.glob("*/*.parquet")))
    outputs["right"] *= 100
    runs = outputs.groupby(["task", "way", "seed", "layout"])[["right", "tokens"]].mean()
    runs.to_csv(folder / "scores.csv", float_format="%.1f")
    table = runs["right"].groupby(["task", "way"]).mean().unstack().filter(WAYS)
    table.loc["mean"] = table.mean()
    print(table.round(1).to_string())
    right = outputs.groupby(["way", "seed", "task", "row"])["right"].mean()
    for first, second in [("plain", "random"), ("default", "plain"), ("rewriter", "default")]:
        if {first, second} <= set(table):
            gaps = (right[first] - right[second]).dropna().unstack(["task", "row"]).dropna()
            values = gaps.to_numpy() if len(gaps) > 1 else gaps.to_numpy()[0]
            gain = difference(values, np.zeros(gaps.shape[1])).text("+.1f", " to ")
            print(f"{first} less {second}, over {len(gaps)} seeds and {gaps.shape[1]} rows: {gain}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("outputs/induction"))
    parser.add_argument("--model", default=SMALL)
    parser.add_argument("--outputs", type=int, default=300, help="the budget of a run")
    parser.add_argument("--test-rows", type=int, default=100)
    parser.add_argument("--tasks", nargs="*", default=list(TUNED_ON), choices=TUNED_ON)
    parser.add_argument("--ways", nargs="*", default=WAYS[:3], choices=WAYS, help=HELP)
    parser.add_argument("--seeds", nargs="*", type=int, default=[0])
    args = parser.parse_args()
    for seed, name, way in product(args.seeds, args.tasks, args.ways):
        measure(name, way, seed, args)
    report(args.out)
