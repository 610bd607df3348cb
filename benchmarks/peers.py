"""`compose` beside other optimisers: one model, the same rows, and one budget of outputs.

Finished runs are kept in `--out`, so the same command resumes. `peers_report.py` reads them.
"""

import argparse
import contextlib
import io
import json
import time
from itertools import product
from pathlib import Path

import no_model
import numpy as np
import optimisers
import pandas as pd
from opik_peer import opik
from tasks import BOOKINGS, HELD_OUT, benchmark, few_shot, pairs_of

from morl_lib import Compose, optimize

BUDGET = 1000
TASKS = [*HELD_OUT, *BOOKINGS]
OURS = {"compose": Compose(), "nearest": Compose(nearest=True)}
PEERS = {"mipro": optimisers.mipro, "capo": optimisers.capo, "opik": opik}
WAYS = ["no-model", "instruction", "random", *OURS, *PEERS, "knn"]

# A peer must be told how many examples to show. That is found for it, outside its budget.
COUNTS = [1, 2, 4, 8, 16, 32]
COUNTING_ROWS = 50
DRAWS = 2  # sets of random examples of each size


def random_prompts(bench, rows, count, inputs, seed=0):
    examples = pairs_of(rows.sample(count, random_state=seed))
    return [few_shot(bench.instruction, examples)] * len(inputs)


def best_count(name, way, out):
    """The number of examples, nearest or else random, that does best on seed 0's training rows."""
    kind = "nearest" if way == "knn" else "random"
    path = out / name / f"count-{kind}.json"
    if not path.exists():
        bench = benchmark(name, seed=0)
        inputs = bench.rows["input"][:COUNTING_ROWS].tolist()
        others = bench.rows[COUNTING_ROWS:]
        scorer = optimisers.Scorer(bench.task, bench.rows)
        means = {}
        for count in COUNTS:
            if way == "knn":
                draws = [optimisers.knn_prompts(bench.instruction, others, count, inputs)]
            else:
                draws = [random_prompts(bench, others, count, inputs, n) for n in range(DRAWS)]
            records = [record for prompts in draws for record in scorer(prompts, inputs)]
            means[count] = np.mean([record["right"] for record in records])
        path.write_text(json.dumps(means))
    means = json.loads(path.read_text())
    return int(max(means, key=means.get))


def learn(name, way, bench, seed, out):
    """The prompt for each test input, and the number of outputs that were spent on finding it."""
    inputs = bench.test["input"].tolist()
    if way == "instruction":
        return [bench.instruction] * len(inputs), 0
    if way in OURS:
        folder = out / name / f"{way}-{seed}"
        options = {"learner": OURS[way], "max_samples": BUDGET, "seed": seed, "out": folder}
        result = optimize(bench.rows, **bench.task, instruction=bench.instruction, **options)
        return [result.choose()] * len(inputs), result.samples_used
    count = best_count(name, way, out)
    if way == "random":
        return random_prompts(bench, bench.rows, count, inputs, seed), 0
    if way == "knn":
        return optimisers.knn_prompts(bench.instruction, bench.rows, count, inputs), 0
    scorer = optimisers.Scorer(bench.task, bench.rows, BUDGET)
    prompt = PEERS[way](scorer, bench.instruction, bench.rows, count, seed)
    return [prompt] * len(inputs), len(scorer.known)


def tested(name, way, seed, out):
    """Each test row with its output, whether that is right, and the tokens that were read."""
    bench = benchmark(name, seed)
    inputs = bench.test["input"].tolist()
    if way == "no-model":
        outputs = no_model.BASELINES[name](bench.rows, inputs)
        right = bench.task["rewards"]["right"](outputs, inputs, bench.test["reference"].tolist())
        return bench.test[["input", "reference"]].assign(
            prompt="", output=outputs, right=right, tokens=0, spent=0
        )
    with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
        prompts, spent = learn(name, way, bench, seed, out)
    records = optimisers.Scorer(bench.task, bench.test)(prompts, inputs)
    return pd.DataFrame(records).assign(prompt=list(map(str, prompts)), spent=spent)


def measure(name, way, seed, out):
    path = out / name / f"{way}-{seed}.parquet"
    if path.exists():
        return
    start = time.perf_counter()
    path.parent.mkdir(parents=True, exist_ok=True)
    tested(name, way, seed, out).assign(task=name, way=way, seed=seed).to_parquet(path)
    print(f"{name}, {way}, seed {seed}: {time.perf_counter() - start:.0f} s", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("outputs/peers"))
    parser.add_argument("--tasks", nargs="*", default=TASKS, choices=TASKS)
    parser.add_argument("--ways", nargs="*", default=WAYS, choices=WAYS)
    parser.add_argument("--seeds", nargs="*", type=int, default=[0, 1, 2])
    args = parser.parse_args()
    for seed, name, way in product(args.seeds, args.tasks, args.ways):
        measure(name, way, seed, args.out)
