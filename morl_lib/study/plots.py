"""The study's figures, from saved scores alone."""

import itertools
from collections.abc import Mapping
from typing import Any

import moocore
import numpy as np
import pandas as pd
import torch
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle

from morl_lib.methods import METHODS, hvi
from morl_lib.runs.show.figures import COLOURS, MARKERS, UNIT, grid, panels, styled
from morl_lib.study.study import Study
from morl_lib.study.tables import scale

BARS_FRAME = 1.3  # inches of a panel of bars, for its title and axis
BAR_HEIGHT = 0.26  # inches, which fit a line of text
MOST_LEGEND_COLUMNS = 6  # more would not fit
VOLUMES_IN_A_ROW = 3  # panels, whose text is then legible on a page
MOST_FULLY_PAIRED = 4  # rewards, whose six pairs fill a row of panels


def looks(study: Study) -> dict[str, dict[str, Any]]:
    """Each method's colour and marker, the same in every figure."""
    labels = dict.fromkeys([*METHODS, *(entry.label for entry in study.profile.runs)])
    if len(labels) > len(MARKERS):  # then the paper's methods cannot keep theirs unused
        labels = dict.fromkeys(entry.label for entry in study.profile.runs)
    styles = zip(labels, itertools.cycle(COLOURS), itertools.cycle(MARKERS), strict=False)
    return {label: {"color": colour, "marker": marker} for label, colour, marker in styles}


def objectives_of(study: Study, task: str) -> list[str]:
    """The rewards that are traded against each other, which guards are not."""
    settings = study.profile.tasks[task]
    return [name for name in settings.rewards if name not in settings.guards()]


def trading_tasks(study: Study) -> list[str]:
    """The tasks that have a trade-off to draw."""
    return [task for task in study.evaluated_tasks() if len(objectives_of(study, task)) > 1]


def axis_label(measure: str) -> str:
    return "1000 × expected product" if measure == "product" else f"{measure}, on 0–100"


def marks(study: Study, tasks: list[str]) -> dict[str, list[float]]:
    """Each row's headline on test inputs: for each seed of one task, or for each of its splits."""
    found: dict[str, list[float]] = {}
    for task in tasks:
        headline = study.headline(task)
        for label, rows in study.groups(task).items():
            seeds = [scale(headline) * study.scores(row, "test")[headline].mean() for row in rows]
            found.setdefault(label, []).extend(seeds if len(tasks) == 1 else [np.mean(seeds)])
    return found


@styled
def products(study: Study) -> Figure:
    """Table 1's product, or its only reward, with a mark for every seed or split."""
    families = study.families()
    styles = looks(study)
    bars = {name: marks(study, tasks) for name, tasks in families.items()}
    unit = "split" if any(len(tasks) > 1 for tasks in families.values()) else "seed"
    title = f"Profile {study.profile.name}: a bar is the mean on test inputs, and a mark one {unit}"
    figure, axes = panels(len(families), title, size=4.6)
    most = max(map(len, bars.values()))
    figure.set_figheight(axes[0].get_gridspec().nrows * (BARS_FRAME + BAR_HEIGHT * most))
    for axis, (name, tasks) in zip(axes, families.items(), strict=True):
        for place, (label, values) in enumerate(bars[name].items()):
            style = styles.get(label, {"color": "0.4", "marker": "o"})
            mean = np.mean(values)
            axis.barh(place, mean, height=0.7, color=style["color"], alpha=0.35, lw=0)
            if label in styles or len(values) > 1:
                axis.scatter(values, [place] * len(values), s=24, lw=0, **style)
            end = (max(values), place)
            axis.annotate(f"{mean:.1f}", end, xytext=(6, -3), textcoords="offset points", size=9)
        axis.margins(x=0.12)
        axis.set_yticks(range(len(bars[name])), list(bars[name]))
        axis.set(title=name, xlabel=axis_label(study.headline(tasks[0])), ylim=(most - 0.4, -0.6))
    return figure


@styled
def pairwise(study: Study, task: str) -> Figure:
    """Figures 5 and 6: a panel for each pair of rewards, and under it each seed's mean."""
    styles = looks(study)
    settings = study.profile.tasks[task]
    runs = study.evaluated_runs(task)
    by_input = [study.scores(run, "figure").groupby("row").mean() for run in runs]
    points = pd.concat(by_input, keys=[(r.label, r.seed) for r in runs])
    centres = points.groupby(level=[0, 1], sort=False).mean()
    labels = points.index.unique(0)
    pairs = reward_pairs(objectives_of(study, task))
    figure, axes = grid(2, len(pairs), f"{task.capitalize()}, profile {study.profile.name}")
    for (whole, enlarged), (x, y) in zip(axes.T, pairs, strict=True):
        for label in labels:
            whole.scatter(x, y, data=points.loc[label], s=9, alpha=0.6, lw=0, **styles[label])
            enlarged.scatter(x, y, data=centres.loc[label], s=45, lw=0, **styles[label])
        whole.set(xlim=UNIT, ylim=UNIT, title="each input")
        enlarged.set(xmargin=0.15, ymargin=0.15, title="each seed's mean, enlarged")
        for axis in (whole, enlarged):
            axis.title.set_fontsize(10)
            axis.set(xlabel=settings.label(x), ylabel=settings.label(y))
    columns = min(len(labels), 2 * len(pairs), MOST_LEGEND_COLUMNS)
    figure.legend(axes[1, 0].collections, labels, loc="outside lower center", ncols=columns)
    return figure


def reward_pairs(names: list[str]) -> list[tuple[str, str]]:
    """The pairs to plot: three rewards in the paper's order, and many each with the next."""
    if len(names) == 3:
        content, second, sentiment = names
        return [(content, sentiment), (sentiment, second), (content, second)]
    if len(names) > MOST_FULLY_PAIRED:
        return list(itertools.pairwise(names))
    return list(itertools.combinations(names, 2))


@styled
def volumes(clouds: Mapping[str, pd.DataFrame], title: str) -> Figure:
    """A panel for each set of outputs on two rewards, with both measures of volume shaded."""
    figure, axes = panels(len(clouds), title, size=3, most_in_a_row=VOLUMES_IN_A_ROW)
    for axis, (label, cloud) in zip(axes, clouds.items(), strict=True):
        points = cloud.to_numpy()
        front = moocore.filter_dominated(points, maximise=True)
        x, y = front[front[:, 0].argsort()].T
        axis.fill_between([0, *x], [y[0], *y], step="pre", color=COLOURS[9], alpha=0.3, lw=0)
        # A rectangle shaped like the mean output, whose area is the expected product.
        mean = points.mean(0)
        expected = points.prod(1).mean()
        width, height = mean * np.sqrt(expected / (mean.prod() or 1))
        axis.add_patch(Rectangle((0, 0), width, height, color=COLOURS[0], alpha=0.55, lw=0))
        axis.scatter(*points.T, s=16, color="0.15", alpha=0.7, lw=0, zorder=3)
        volume = hvi(torch.tensor(points)[None]).item()
        measures = f"product {expected:.2f}, hypervolume {volume:.2f}"
        axis.set(xlabel=cloud.columns[0], ylabel=cloud.columns[1], xlim=UNIT, ylim=UNIT)
        axis.set_title(f"{label}\n{measures}", fontsize=10)
    shapes = [axes[0].collections[1], axes[0].collections[0], axes[0].patches[0]]
    labels = ["output", "hypervolume", "expected product"]
    figure.legend(shapes, labels, loc="outside lower center", ncols=3, fontsize=9)
    return figure


def figure1(study: Study, task: str) -> Figure:
    """The first validation input's outputs under each method's greedy prompt, first seed."""
    names = objectives_of(study, task)[:2]
    clouds: dict[str, pd.DataFrame] = {}
    samples = study.profile.evaluation.volume_samples
    for run in study.evaluated_runs(task):
        cloud = study.scores(run, "volume")[names].head(samples)
        cloud = cloud.rename(columns=study.profile.tasks[task].label)
        clouds.setdefault(f"trained with {run.label}", cloud)
    title = f"{task.capitalize()}, profile {study.profile.name}: {samples} outputs for one input"
    return volumes(clouds, title)


@styled
def budget(study: Study) -> Figure:
    """The test score of each run's leading prompt, against the outputs that it had drawn."""
    tasks = study.evaluated_tasks()
    inputs = study.profile.evaluation.curve_inputs
    title = f"Profile {study.profile.name}: a line is one run's leading prompt, on test inputs"
    figure, axes = panels(len(tasks), title, size=4.2)
    styles = looks(study)
    handles = {}
    for axis, task in zip(axes, tasks, strict=True):
        headline = study.headline(task)
        for run in study.evaluated_runs(task):
            scores = study.scores(run, "curve", by="samples_used")[headline]
            curve = scale(headline) * scores.groupby(level=0).mean()
            handles[run.label] = axis.plot(curve, **styles[run.label])[0]
        rival = study.rival(task)
        # The curves have only the first output of the first inputs.
        firsts = study.scores(rival, "test")[headline].groupby("row").first()
        level = scale(headline) * firsts[:inputs].mean()
        axis.axhline(level, color="0.3", linestyle="--")
        axis.annotate(
            rival.label,
            xy=(0.02, level),
            xycoords=("axes fraction", "data"),
            xytext=(0, 4),
            textcoords="offset points",
        )
        axis.set(title=task, xlabel="outputs drawn", ylabel=axis_label(headline))
        axis.set(xlim=(0, None), ylim=(0, 1.1 * axis.get_ylim()[1]))
    figure.legend(handles.values(), list(handles), loc="outside lower center", ncols=3)
    return figure
