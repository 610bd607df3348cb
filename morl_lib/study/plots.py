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
from morl_lib.show.figures import COLOURS, MARKERS, UNIT, grid, panels, styled
from morl_lib.study.study import Study
from morl_lib.study.tables import PRODUCT_SCALE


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
    """Those with a trade-off to draw."""
    return [task for task in study.evaluated_tasks() if len(objectives_of(study, task)) > 1]


@styled
def products(study: Study) -> Figure:
    """Table 1's product column, with a mark for every seed."""
    tasks, styles = study.evaluated_tasks(), looks(study)
    title = f"Profile {study.profile.name}: a bar is the mean on test inputs, and a mark one seed"
    figure, axes = panels(len(tasks), title, size=4.6)
    most = max(len(study.groups(task)) for task in tasks)
    figure.set_figheight(axes[0].get_gridspec().nrows * (1.3 + 0.26 * most))
    for axis, task in zip(axes, tasks, strict=True):
        groups = study.groups(task)
        for place, (label, rows) in enumerate(groups.items()):
            seeds = [PRODUCT_SCALE * study.scores(row, "test")["product"].mean() for row in rows]
            style = styles.get(label, {"color": "0.4", "marker": "o"})
            axis.barh(place, np.mean(seeds), 0.7, color=style["color"], alpha=0.35, lw=0)
            if rows[0].seed is not None:
                axis.scatter(seeds, [place] * len(seeds), 24, lw=0, **style)
            end = (max(seeds), place)
            axis.annotate(f"{np.mean(seeds):.1f}", end, (6, -3), textcoords="offset points", size=9)
        axis.margins(x=0.12)
        axis.set_yticks(range(len(groups)), list(groups))
        axis.set(title=task, xlabel="1000 × expected product", ylim=(most - 0.4, -0.6))
    return figure


@styled
def pairwise(study: Study, task: str) -> Figure:
    """Figures 5 and 6, with a row of panels for each method, and a last row for their centres."""
    runs, styles, settings = study.evaluated_runs(task), looks(study), study.profile.tasks[task]
    points = {run: study.scores(run, "figure").groupby("row").mean() for run in runs}
    everyone, pairs = pd.concat(points.values()), reward_pairs(objectives_of(study, task))
    labels = list(dict.fromkeys(run.label for run in runs))
    figure, rows = grid(len(labels) + 1, len(pairs), pairwise_title(study, task))
    for axes, (x, y) in zip(rows.T, pairs, strict=True):
        for axis, label in zip(axes, labels, strict=False):
            seeds = [means for run, means in points.items() if run.label == label]
            own, centres = pd.concat(seeds), pd.DataFrame([means.mean() for means in seeds])
            axis.scatter(everyone[x], everyone[y], 6, color="0.88", lw=0)
            axis.scatter(own[x], own[y], 12, alpha=0.7, lw=0, **styles[label])
            centre = own[x].mean(), own[y].mean()
            axis.scatter(*centre, 110, color="black", marker="+")
            axis.set_title(f"{label} ({centre[0]:.2f}, {centre[1]:.2f})", fontsize=10, wrap=True)
            axis.set(xlim=UNIT, ylim=UNIT)
            hollow = {"marker": styles[label]["marker"], "edgecolor": styles[label]["color"]}
            axes[-1].scatter(centres[x], centres[y], 45, facecolor="none", lw=1.5, **hollow)
        axes[-1].set_title("each seed's centre, enlarged", fontsize=10)
        axes[-1].margins(0.15)
        for axis in axes:
            axis.set(xlabel=settings.label(x), ylabel=settings.label(y))
    columns = min(len(labels), 2 * len(pairs), 6)  # more would not fit
    figure.legend(rows[-1, 0].collections, labels, loc="outside lower center", ncols=columns)
    return figure


def reward_pairs(names: list[str]) -> list[tuple[str, str]]:
    """Three rewards are paired in the paper's order. Of over four, each is set against the next."""
    if len(names) == 3:
        content, second, sentiment = names
        return [(content, sentiment), (sentiment, second), (content, second)]
    return list(itertools.pairwise(names) if len(names) > 4 else itertools.combinations(names, 2))


def pairwise_title(study: Study, task: str) -> str:
    samples, prompts = study.profile.evaluation.figure_samples, "under its run's prompt"
    if any(run.entry.has_policy for run in study.evaluated_runs(task)):
        prompts = "under a prompt sampled from the policy, if any; Table 1 has the greedy prompt"
    return (
        f"{task.capitalize()}, profile {study.profile.name}. A mark is the mean of {samples} "
        f"outputs for one validation input, {prompts}. A cross is a method's centre, and grey "
        "marks are the other methods'."
    )


@styled
def volumes(clouds: Mapping[str, pd.DataFrame], title: str) -> Figure:
    """A panel for each set of outputs on two rewards, with both measures of volume shaded."""
    figure, axes = panels(len(clouds), title)
    for axis, (label, cloud) in zip(axes, clouds.items(), strict=True):
        points = cloud.to_numpy()
        front = moocore.filter_dominated(points, maximise=True)
        x, y = front[front[:, 0].argsort()].T
        axis.fill_between([0, *x], [y[0], *y], step="pre", color=COLOURS[9], alpha=0.3, lw=0)
        # A rectangle shaped like the mean output, whose area is the expected product.
        mean, expected = points.mean(0), points.prod(1).mean()
        width, height = mean * np.sqrt(expected / (mean.prod() or 1))
        axis.add_patch(Rectangle((0, 0), width, height, color=COLOURS[0], alpha=0.55, lw=0))
        axis.scatter(*points.T, 16, color="0.15", alpha=0.7, lw=0, zorder=3)
        volume = hvi(torch.tensor(points)[None]).item()
        measures = f"average {mean.mean():.2f}, product {expected:.2f}, hypervolume {volume:.2f}"
        axis.set(xlabel=cloud.columns[0], ylabel=cloud.columns[1], xlim=UNIT, ylim=UNIT)
        axis.set_title(f"{label}\n{measures}", fontsize=9)
    shapes = [axes[0].collections[1], axes[0].collections[0], axes[0].patches[0]]
    labels = ["output", "hypervolume", "expected product"]
    figure.legend(shapes, labels, loc="outside lower center", ncols=3, fontsize=9)
    return figure


def figure1(study: Study, task: str) -> Figure:
    """The first validation input's outputs under each method's greedy prompt, first seed."""
    names, clouds = objectives_of(study, task)[:2], dict[str, pd.DataFrame]()
    samples = study.profile.evaluation.volume_samples
    for run in study.evaluated_runs(task):
        cloud = study.scores(run, "volume")[names].head(samples)
        cloud = cloud.rename(columns=study.profile.tasks[task].label)
        clouds.setdefault(f"trained with {run.label}", cloud)
    title = f"{task.capitalize()}, profile {study.profile.name}: {samples} outputs for one input"
    return volumes(clouds, title)


@styled
def budget(study: Study) -> Figure:
    """The test product of each run's leading prompt, against the outputs that it had drawn."""
    tasks, inputs = study.evaluated_tasks(), study.profile.evaluation.curve_inputs
    title = f"Profile {study.profile.name}: a line is one run's leading prompt, on test inputs"
    figure, axes = panels(len(tasks), title, size=4.2)
    styles, handles = looks(study), {}
    for axis, task in zip(axes, tasks, strict=True):
        for run in study.evaluated_runs(task):
            curve = study.scores(run, "curve", by="samples_used")["product"].groupby(level=0).mean()
            (handles[run.label],) = axis.plot(PRODUCT_SCALE * curve, **styles[run.label])
        rival = study.rival(task)
        # The curves have only the first output of the first inputs.
        level = study.scores(rival, "test")["product"].groupby("row").first()[:inputs].mean()
        axis.axhline(PRODUCT_SCALE * level, color="0.3", linestyle="--")
        axis.annotate(
            rival.label,
            (0.02, PRODUCT_SCALE * level),
            (0, 4),
            ("axes fraction", "data"),
            "offset points",
        )
        axis.set(title=task, xlabel="outputs drawn", ylabel="1000 × product")
        axis.set(xlim=(0, None), ylim=(0, 1.1 * axis.get_ylim()[1]))
    figure.legend(handles.values(), list(handles), loc="outside lower center", ncols=3)
    return figure
