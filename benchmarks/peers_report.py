"""The tables and the figure of `peers.py`. Every score is on test rows.

The interval of a difference covers rows and seeds, and that of a ratio rows alone.
"""

import argparse
from pathlib import Path

import moocore
import numpy as np
import pandas as pd
from tasks import INDUCTION, INSTRUCTIONS, axes_of

from morl_lib.runs.intervals import Estimate, difference, ratio
from morl_lib.runs.show.figures import COLOURS, MARKERS, panel_grid, staircase, styled

NAMES = {
    "compose": "ours",
    "mipro": "MIPROv2",
    "capo": "CAPO",
    "knn": "KNNFewShot",
    "gepa": "GEPA",
    "capo-shortest": "CAPO, given the shortest references",
}
FIXED_PEERS = ["mipro", "capo", "gepa"]
PEERS = [*FIXED_PEERS, "knn"]
MEASURES = ["right", "chrF", "shortness", "score", "tokens"]
RESAMPLES = 1000


def by_row(outputs, measure):
    """`[seeds, rows]`."""
    return outputs.pivot(index="seed", columns=["task", "input"], values=measure).sort_index(axis=1)


def gain(ours, theirs, measure="right"):
    """In points, paired by seed and row. A peer's only seed meets each of ours."""
    ours, theirs = (100 * by_row(side, measure) for side in (ours, theirs))
    gaps = (ours - (theirs.iloc[0] if len(theirs) == 1 else theirs)).to_numpy()
    if np.isnan(gaps).any():
        return "some runs are missing"
    paired = gaps if len(gaps) > 1 else gaps[0]
    return difference(paired, np.zeros(gaps.shape[1])).text("+.1f", " to ")


def report_induction(outputs):
    ways = dict(list(outputs[outputs["task"].isin(INDUCTION)].groupby("way")))
    table = pd.DataFrame({way: own.groupby("task")["right"].mean() for way, own in ways.items()})
    table.loc["mean"] = table.mean(skipna=False)
    print(f"Percentage exactly right:\n{(100 * table).round(1)}")
    print("Mean tokens:", {way: round(own["tokens"].mean()) for way, own in ways.items()})
    for way in sorted(ways.keys() - {"compose"}):
        print(f"compose less {way}: {gain(ways['compose'], ways[way])}")


def report_bookings(outputs):
    outputs = outputs[outputs["task"] == "bookings"]
    chosen = dict(list(outputs[outputs["point"] == 0].groupby("way")))
    means = pd.DataFrame({way: own[["right", "tokens"]].mean() for way, own in chosen.items()})
    print(f"\nThe chosen prompts on bookings:\n{means.round(3)}")
    best = means.loc["right"].filter(FIXED_PEERS).idxmax()
    times = ratio(*(by_row(chosen[way], "right").mean().to_numpy() for way in ("compose", best)))
    print(f"compose over {best}: {times.text('.2f', ' to ')}")

    # Our points stand in the order of their validation scores, so the first that fits is chosen.
    ours = outputs[outputs["way"] == "compose"]
    tokens = ours.groupby(["seed", "point"])["tokens"].transform("mean")
    for limit in means.loc["tokens", "knn"] * np.array([1, 0.5]):
        fitting = ours[tokens <= limit]
        first = fitting[fitting["point"] == fitting.groupby("seed")["point"].transform("min")]
        print(
            f"Within {limit:.0f} tokens: {first['right'].mean():.3f} in "
            f"{first['tokens'].mean():.0f}, on {first['seed'].nunique()} seeds; "
            f"less knn: {gain(first, chosen['knn'])}"
        )


def fronts(outputs, task):
    """By way, each seed's `[prompts, rows, measures]`. All get the bare instruction."""
    outputs = outputs[outputs["task"] == task]
    bare = outputs[outputs["prompt"] == INSTRUCTIONS[task]].drop_duplicates("input")
    found = {}
    for (way, _), own in outputs.groupby(["way", "seed"]):
        parts = [bare, *(part for _, part in own.groupby("point"))]
        points = [part.sort_values("input")[MEASURES].to_numpy(float) for part in parts]
        found.setdefault(way, []).append(np.stack(points))
    return found


def hypervolume(task, seeds, rows=slice(None)):
    """The mean over the seeds, on some of the rows."""
    means = (dict(zip(MEASURES, front[:, rows].mean(1).T, strict=True)) for front in seeds)
    points = (axes_of(task, pd.DataFrame(each)) for each in means)
    return np.mean([moocore.hypervolume(each, ref=[0, 0], maximise=True) for each in points])


def report_hypervolumes(outputs, task):
    ways = fronts(outputs, task)
    volumes = pd.Series({way: hypervolume(task, seeds) for way, seeds in ways.items()})
    print(f"\nHypervolumes on {task}:\n{volumes.round(3).to_string()}")
    count = ways["compose"][0].shape[1]
    resamples = np.random.default_rng(0).integers(count, size=(RESAMPLES, count))
    for rival in [volumes.filter(PEERS).idxmax(), *volumes.filter(["capo-shortest"]).index]:
        ratios = [
            hypervolume(task, ways["compose"], rows) / hypervolume(task, ways[rival], rows)
            for rows in resamples
        ]
        times = Estimate(volumes["compose"] / volumes[rival], *np.quantile(ratios, [0.025, 0.975]))
        print(f"compose over {rival}: {times.text('.2f', ' to ')}")


def report_methods(outputs):
    chosen = outputs[(outputs["task"] == "asset") & (outputs["point"] == 0)]
    means = chosen.groupby(["way", "seed"])[MEASURES[1:]].mean()
    print(f"\nThe chosen prompts on ASSET, where compose has the method product:\n{means.round(3)}")
    ways = dict(list(chosen.groupby("way")))
    for way in sorted(ways.keys() & {"average", "hvi"}):
        ours = ways["compose"][ways["compose"]["seed"].isin(ways[way]["seed"])]
        gains = {name: gain(ways[way], ours, name) for name in ("chrF", "shortness", "score")}
        print(f"{way} less product: {gains}")


@styled
def figure(outputs):
    """A mark for each tested prompt, and a line for each seed's front."""
    figure, [axes] = panel_grid(1, 2, "", size=4.4)
    panels = {"bookings": ("tokens", "right"), "asset": ("shortness", "chrF")}
    handles = {}
    for axis, (task, (x, y)) in zip(axes, panels.items(), strict=True):
        ways = fronts(outputs, task)
        for (way, name), colour, marker in zip(NAMES.items(), COLOURS, MARKERS, strict=False):
            look = {"color": colour, "zorder": 3 if way == "compose" else 2}
            for front in ways.get(way, []):
                points = pd.DataFrame(front.mean(1), columns=MEASURES)
                steps = staircase(points, x, y, "tokens")
                where = "post" if x == "tokens" else "pre"
                width = 1.6 if way == "compose" else 0.7
                axis.step(steps[x], steps[y], where=where, linewidth=width, alpha=0.7, **look)
                [handles[name]] = axis.plot(steps[x], steps[y], marker, markersize=5, **look)
    axes[0].set(title="Restaurant bookings, as JSON", xlim=(0, None))
    axes[0].set(xlabel="tokens read for each input", ylabel="share exactly right")
    axes[1].set(title="Simplifying sentences (ASSET)", xlim=(0, None))
    axes[1].set(xlabel="shortness of the output", ylabel="chrF with the references")
    figure.legend(handles.values(), handles, loc="outside lower center", ncols=6, fontsize=9)
    return figure


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("outputs/peers"))
    folder = parser.parse_args().out
    outputs = pd.concat(map(pd.read_parquet, folder.glob("*/*.parquet")), ignore_index=True)
    report_induction(outputs)
    report_bookings(outputs)
    report_hypervolumes(outputs, "bookings")
    report_hypervolumes(outputs, "asset")
    report_methods(outputs)
    prompts = outputs.groupby(["task", "way", "seed", "outputs", "point", "prompt"])
    prompts[MEASURES].mean().to_csv(folder / "scores.csv", float_format="%.3f")
    scores = outputs.drop(columns=["prompt", "reference", "output"])
    scores["input"] = scores.groupby("task")["input"].rank(method="dense").astype(int)
    scores.to_parquet(folder / "rows.parquet", compression="zstd")  # without the corpora's texts
    figure(outputs).savefig(folder / "fronts.png", dpi=150)
