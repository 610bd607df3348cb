"""The picture of a trade-off: validated prompts, with the front that joins the best of them."""

from typing import Any

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from morl_lib.show.figures import COLOURS, grid, styled

Z = 1.96  # standard errors in a 95% interval
FRONT, CHOSEN, BASELINE, BEATEN = COLOURS[0], COLOURS[3], COLOURS[2], "0.7"
MOST_NAMED = 8  # points whose labels say what they are made of


@styled
def plot_front(
    points: pd.DataFrame, x: str, y: str, cost: str, is_chosen: pd.Series, baselines: pd.DataFrame
) -> Figure:
    """`points` has each measure and its `_se`, its number `#` on the front or 0, and `is start`."""
    figure, [[axis]] = grid(1, 1, "", size=4)
    figure.set_figwidth(6.8)
    front = points[points["#"] > 0]
    draw_points(axis, points[points["#"] == 0], x, y, BEATEN, "beaten by another")
    draw_points(axis, front, x, y, FRONT, "the front")
    draw_staircase(axis, front, x, y, cost)

    starts = points[points["is start"]]
    if len(starts):
        look = {"color": BASELINE, "fillstyle": "none", "markersize": 12, "markeredgewidth": 1.5}
        axis.plot(starts[x], starts[y], "s", label="your starting prompt", **look)
    if y in baselines:
        for name, level in baselines[y].items():
            axis.axhline(level, color=BASELINE, linestyle="--", linewidth=1, label=name)
    chosen = points[is_chosen]
    if len(chosen):
        axis.plot(chosen[x], chosen[y], "*", color=CHOSEN, markersize=19, zorder=4, label="chosen")

    is_named = len(front) <= MOST_NAMED and front["made of"].nunique() > 1
    for _, point in front.iterrows():
        label = f"#{point['#']}  {point['made of']}" if is_named else f"#{point['#']}"
        place = {"xytext": (8, -13), "textcoords": "offset points", "fontsize": 8}
        axis.annotate(label, (point[x], point[y]), annotation_clip=False, **place)
    labels = [f"{name} read for each input" if name == cost else name for name in (x, y)]
    axis.set(xlabel=labels[0], ylabel=labels[1])
    axis.set_title("Validated prompts, with 95% intervals", fontsize=11)
    axis.margins(x=0.15, y=0.08)
    if x == cost:
        axis.set_xlim(left=0)
    figure.legend(loc="outside lower center", ncols=4, columnspacing=1, fontsize=9)
    return figure


def draw_points(
    axis: Axes, points: pd.DataFrame, x: str, y: str, colour: object, label: str
) -> None:
    if len(points):
        errors = [
            Z * points[f"{name}_se"].fillna(0) if f"{name}_se" in points else None
            for name in (x, y)
        ]
        look: Any = {"color": colour, "elinewidth": 0.8, "zorder": 3, "label": label}
        axis.errorbar(points[x], points[y], xerr=errors[0], yerr=errors[1], fmt="o", **look)


def draw_staircase(axis: Axes, front: pd.DataFrame, x: str, y: str, cost: str) -> None:
    steps = staircase(front, x, y, cost)
    where: Any = "post" if x == cost else "pre"
    axis.step(steps[x], steps[y], where=where, color=FRONT, linewidth=1.2, zorder=2, gid="front")


def staircase(front: pd.DataFrame, x: str, y: str, cost: str) -> pd.DataFrame:
    """The points that no other beats on these two axes, from left to right."""
    ordered = front.sort_values(x, ascending=x == cost)
    quality = -ordered[y] if y == cost else ordered[y]
    return ordered[quality >= quality.cummax()].sort_values(x)
