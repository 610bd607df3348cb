"""The tables of `peers.py`, as Markdown. Every score is on test rows.

It also saves each run's prompt with its score, and each row's score without the corpora's texts.
"""

import argparse
from pathlib import Path

import numpy as np
import pandas as pd

from morl_lib.runs.intervals import difference

NAMES = {
    "compose": "ours, default `Compose()`",
    "nearest": "ours, `nearest=True`",
    "mipro": "MIPROv2, adapted",
    "knn": "KNNFewShot",
    "capo": "CAPO, adapted",
    "opik": "Opik's evolution, adapted",
    "random": "random examples",
    "instruction": "the instruction alone",
    "no-model": "a rule or tagger, with no language model",
}
TASKS = {
    "letters_list": "spelling",
    "orthography_starts_with": "words by letter",
    "synonyms": "synonyms",
    "bookings": "bookings (tuned on)",
}
PAIRS = [  # fixed examples meet fixed examples, and nearest ones meet nearest ones
    *(("compose", peer) for peer in ("mipro", "capo", "opik", "random")),
    ("nearest", "knn"),
]


def markdown(table):
    lines = [[table.index.name, *table.columns], ["---"] * (1 + table.shape[1])]
    lines += table.reset_index().to_numpy().tolist()
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def scores_table(rows):
    """The percentage right, and in brackets the tokens that are read for an input."""
    runs = rows.groupby(["way", "task"])
    means = runs[["right", "tokens"]].mean()
    cells = (100 * means["right"]).map("{:.0f}".format)
    cells += means["tokens"].map(lambda tokens: f" ({tokens:,.0f})" if tokens else "")
    cells = cells.where(runs["seed"].nunique() == rows["seed"].nunique(), "unfinished")
    table = cells.unstack(fill_value="").reindex(index=NAMES, columns=TASKS, fill_value="")
    return table.rename(index=NAMES, columns=TASKS).rename_axis("% right (tokens read)")


def gain(rows, ours, theirs):
    """In points, with a 95% interval over seeds and rows, paired by both. It needs all the runs."""
    right = 100 * rows.pivot(index=["way", "seed"], columns="input", values="right")
    seeds = rows["seed"].unique()
    first, second = (right.reindex([(way, seed) for seed in seeds]) for way in (ours, theirs))
    gaps = first.to_numpy() - second.to_numpy()
    if not gaps.size or np.isnan(gaps).any():
        return ""
    return difference(gaps, np.zeros(gaps.shape[1])).text("+.1f", " to ")


def gains_table(rows):
    gains = {
        name: [gain(rows[rows["task"] == task], *pair) for pair in PAIRS]
        for task, name in TASKS.items()
    }
    names = [f"{NAMES[ours]}, over {NAMES[theirs]}" for ours, theirs in PAIRS]
    return pd.DataFrame(gains, pd.Index(names, name="gain in points"))


def save(outputs, folder):
    runs = outputs.groupby(["task", "way", "seed"])
    scores = runs.agg(right=("right", "mean"), tokens=("tokens", "mean"), spent=("spent", "first"))
    scores["prompt"] = runs["prompt"].first()  # KNNFewShot's is that of the first test row
    scores.to_csv(folder / "scores.csv", float_format="%.3f")
    rows = outputs[["task", "way", "seed", "right", "tokens"]]
    rows = rows.assign(input=outputs.groupby("task")["input"].rank(method="dense").astype(int))
    rows.to_parquet(folder / "rows.parquet", compression="zstd")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("outputs/peers"))
    folder = parser.parse_args().out
    runs = sorted(folder.glob("*/*.parquet"))
    if runs:  # the published folder has only what `save` wrote
        save(pd.concat(map(pd.read_parquet, runs), ignore_index=True), folder)
    rows = pd.read_parquet(folder / "rows.parquet")
    print(markdown(scores_table(rows)), markdown(gains_table(rows)), sep="\n\n")
