"""The library's own time and memory, with an instant model, at a budget and at ten times that."""

import argparse
import tempfile
import time
import warnings
import zlib
from typing import Any

import pandas as pd
from step import alone, peak_gigabytes

from morl_lib import SQL, Compose, Search, optimize

INPUTS = [
    f"Input {number} is about as long as a sentence and its reference. " * 3
    for number in range(400)
]


def checksum(outputs: list[str], *_: Any) -> list[float]:
    return [zlib.crc32(text.encode()) / 2**32 for text in outputs]


def measure(name: str, outputs: int) -> dict[str, Any]:
    warnings.simplefilter("ignore")
    large_steps = SQL(prompts=8, samples=512, replay=0, shortlist=None, hidden_size=64, top_k=50)
    learner = {"sql": large_steps, "search": Search(shortlist=None), "compose": Compose()}[name]
    rows = {"input": INPUTS} | ({"reference": INPUTS} if name == "compose" else {})
    with tempfile.TemporaryDirectory() as folder:
        start = time.perf_counter()
        task = {"model": list, "rewards": {"checksum": checksum}}
        result = optimize(rows, **task, learner=learner, max_samples=outputs, out=folder)
        micros = 1e6 * (time.perf_counter() - start) / result.samples_used
    return {"learner": name, "outputs": outputs, "µs each": micros, "peak GB": peak_gigabytes()}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--learners", nargs="+", default=["sql", "search", "compose"])
    parser.add_argument("--outputs", nargs="+", type=int, default=[40_000, 400_000])
    args = parser.parse_args()
    rows = [alone(measure, name, outputs) for name in args.learners for outputs in args.outputs]
    print(pd.DataFrame(rows).round(2).to_string(index=False))
