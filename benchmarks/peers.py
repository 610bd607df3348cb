"""`compose` beside DSPy, CAPO and GEPA: one model, the same rows, and one budget of outputs.

What is done is kept in `--out`, so the same command goes on. `peers_report.py` reads it.
"""

import argparse
import contextlib
import io
import time
from itertools import product
from pathlib import Path

import moocore
import optimisers
import pandas as pd
from tasks import INDUCTION, INSTRUCTIONS, axes_of, benchmark

from morl_lib import Compose, optimize
from morl_lib.runs.rows import references_of

BUDGET = 1000
# For the peers, at no charge: the best of 2, 4, 8 and 16 random examples on training rows, or 32
# where that gains over 3 points on 16.
EXAMPLES = {
    "active_to_passive": 16,
    "negation": 32,
    "sentiment": 32,
    "singular_to_plural": 8,
    "translation_en-es": 4,
    "bookings": 16,
    "asset": 2,
}
NEAREST = {"bookings": [4, 1, 2, 8], "asset": [2, 1, 4]}  # for KNNFewShot, where fronts count
VALIDATED = 20  # rows that a peer's prompt must have met, to stand on its front
OURS = {
    "compose": {},
    "compose-half": {"max_samples": BUDGET // 2},
    "average": {"method": "average"},
    "hvi": {"method": "hvi"},
}
PEERS = ["mipro", "capo", "capo-shortest", "knn", "gepa"]


def is_planned(name, way, seed):
    if way == "gepa" or (way, name) == ("knn", "bookings"):  # every seed has all the bookings
        return seed == 0
    if way == "compose-half":
        return name in INDUCTION
    return name == "asset" or way not in ("average", "hvi", "capo-shortest")


def our_prompts(name, way, bench, seed, folder):
    """The chosen prompt, and then the rest of the front."""
    options = {"max_samples": BUDGET, "seed": seed, "out": folder} | OURS[way]
    learner = Compose(nearest=name == "bookings")
    result = optimize(
        bench.rows, **bench.task, instruction=bench.instruction, learner=learner, **options
    )
    front = [] if name in INDUCTION else filter(None, result.front["prompt"])
    return list(dict.fromkeys([result.choose(), *front])), result.samples_used


def peer_prompts(name, way, bench, seed):
    """The chosen prompt, the bare instruction, and all that no other beat in validation."""
    scorer = optimisers.Scorer(bench.task, bench.rows, BUDGET)
    rows = bench.rows
    if way == "capo-shortest":  # a peer shows a row's first reference, where `compose` chooses one
        rows = rows.assign(reference=[min(some, key=len) for some in references_of(rows)])
    optimiser = getattr(optimisers, way.removesuffix("-shortest"))
    chosen = optimiser(scorer, bench.instruction, rows, EXAMPLES[name], seed)
    if name in INDUCTION:
        return [chosen], len(scorer.known)
    groups = scorer.table().groupby("prompt")
    means = groups.mean(numeric_only=True)[groups.size() >= VALIDATED]
    front = means.index[moocore.is_nondominated(axes_of(name, means), maximise=True)]
    return list(dict.fromkeys([chosen, bench.instruction, *front])), len(scorer.known)


def knn_prompts(name, bench, inputs):
    """KNNFewShot validates nothing, so its front is each number of examples."""
    counts = NEAREST.get(name, [EXAMPLES[name]])
    return {
        f"{bench.instruction}\n[KNNFewShot, k={count}]": optimisers.knn_prompts(
            bench.instruction, bench.rows, count, inputs
        )
        for count in counts
    }


def measure(name, way, seed, out):
    path = out / name / f"{way}-{seed}.parquet"
    if path.exists() or not is_planned(name, way, seed):
        return
    start = time.perf_counter()
    bench = benchmark(name, seed)
    inputs = bench.test["input"].tolist()
    with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
        if way == "knn":
            used = 0
            by_input = knn_prompts(name, bench, inputs)
        else:
            if way in OURS:
                prompts, used = our_prompts(name, way, bench, seed, path.with_suffix(""))
            else:
                prompts, used = peer_prompts(name, way, bench, seed)
            by_input = {prompt: [prompt] * len(inputs) for prompt in prompts}
    tester = optimisers.Scorer(bench.task, bench.test)
    tested = pd.concat(
        pd.DataFrame(tester(prompts, inputs)).assign(point=point, prompt=str(label))
        for point, (label, prompts) in enumerate(by_input.items())
    )
    path.parent.mkdir(parents=True, exist_ok=True)
    tested.assign(task=name, way=way, seed=seed, outputs=used).to_parquet(path)
    print(f"{name}, {way}, seed {seed}: {time.perf_counter() - start:.0f} s", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("outputs/peers"))
    parser.add_argument("--tasks", nargs="*", default=list(INSTRUCTIONS), choices=INSTRUCTIONS)
    parser.add_argument("--ways", nargs="*", default=[*OURS, *PEERS], choices=[*OURS, *PEERS])
    parser.add_argument("--seeds", nargs="*", type=int, default=[0, 1, 2])
    args = parser.parse_args()
    for seed, name, way in product(args.seeds, args.tasks, args.ways):
        measure(name, way, seed, args.out)
