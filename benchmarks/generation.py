"""Time greedy outputs under prompts with examples: ours, stock `generate`, and `llama-server`."""

import argparse
import time

import pandas as pd
import torch
from llama import MODEL, SLOTS, serving
from stock import Stock

from morl_lib import Endpoint, HFModel, rewards
from morl_lib.data import as_table
from morl_lib.engine.pretrained import resolve_precision
from morl_lib.runs.rows import cross
from morl_lib.runs.task import Task
from morl_lib.study.corpora import PAIRS

PROMPTS = 4
EXAMPLES = 4
NEW_TOKENS = 12
TASK = {"rewards": {"short": rewards.length(NEW_TOKENS)}, "template": "{prompt}\nIn: {input}\nOut:"}


def case(sentences, rows):
    """Each call has prompts of its own, so that no engine has read them before."""
    prompts = [
        "Rewrite it."
        + "".join(
            f"\nIn: {pair.modern}\nOut: {pair.shakespearean}"
            for pair in sentences.sample(EXAMPLES, random_state=rows * PROMPTS + n).itertuples()
        )
        for n in range(PROMPTS)
    ]
    return cross(prompts, as_table(sentences["modern"][:rows].tolist()))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", nargs="+", type=int, default=[4, 16], help="for each prompt")
    args = parser.parse_args()
    sentences = PAIRS["style-sample"]().to_pandas()
    precision = resolve_precision("auto")
    threads = torch.get_num_threads()
    ours = Task(HFModel(MODEL, temperature=0, chat=False, max_new_tokens=NEW_TOKENS), **TASK)
    with serving(threads) as address:
        options = {"chat": False, "temperature": 0, "max_tokens": NEW_TOKENS, "concurrency": SLOTS}
        engines = {
            "ours": ours,
            "generate": Stock(ours, getattr(torch, precision)),
            "llama-server": Task(Endpoint("any", address, **options), **TASK),
        }
        seconds = pd.DataFrame(index=pd.Index(args.rows, name="rows"))
        for name, engine in engines.items():
            for rows in [1, *args.rows]:  # the first loads the model
                pairs = case(sentences, rows)
                start = time.perf_counter()
                engine.generate(pairs, [0] * len(pairs))
                seconds.loc[rows, name] = time.perf_counter() - start
    seconds = seconds.loc[args.rows]
    print(f"Seconds on {threads} threads, in {precision}:\n{seconds.round(1)}")
    print(f"As multiples of ours:\n{seconds.div(seconds['ours'], axis=0).round(1)}")


if __name__ == "__main__":
    main()
