"""The look of every figure, and the figures of a single run."""

import base64
import io
import math
from contextlib import ContextDecorator
from typing import Any, cast

import matplotlib.pyplot as plt
import pandas as pd
import seaborn as sns
from matplotlib.axes import Axes
from matplotlib.figure import Figure

COLOURS = sns.color_palette("colorblind")
MARKERS = "os^Dv<>P"
STYLE: dict[Any, Any] = {**sns.axes_style("ticks"), "text.parse_math": False, "pdf.fonttype": 42}
STYLE |= {"axes.spines.top": False, "axes.spines.right": False, "legend.frameon": False}
UNIT = (-0.03, 1.03)
CURVE_LABELS = ["a training batch", "running mean", "a prompt on validation inputs"]
PANELS_IN_A_ROW = 5  # more would be too small on a page
LEAST_WIDTH = 5  # inches, since one panel is narrower than its legend
TITLE_HEIGHT = 0.4  # inches
SMOOTHING = 8  # a running mean covers an eighth of the run,
LEAST_WINDOW = 3  # or this many batches of a short one

Z = 1.96  # standard errors in a 95% interval
FRONT = COLOURS[0]
BASELINE = COLOURS[2]
CHOSEN = COLOURS[3]
BEATEN = "0.7"  # grey
MOST_NAMED = 8  # points whose labels say what they are made of

styled = cast(ContextDecorator, plt.rc_context(STYLE))


def panel_grid(rows: int, columns: int, title: str, size: float = 2.8) -> tuple[Figure, Any]:
    """A figure and its axes, `[rows, columns]`."""
    shape = (max(size * columns, LEAST_WIDTH), size * rows + TITLE_HEIGHT)
    figure, axes = plt.subplots(rows, columns, figsize=shape, layout="constrained", squeeze=False)
    plt.close(figure)  # a notebook shows the returned figure, and would otherwise show it twice
    figure.suptitle(title, fontsize=11, wrap=True)
    return figure, axes


def panels(
    count: int, title: str, size: float = 3.6, most_in_a_row: int = PANELS_IN_A_ROW
) -> tuple[Figure, Any]:
    """A figure with `count` panels, in rows of equal length."""
    rows = math.ceil(count / most_in_a_row)
    figure, axes = panel_grid(rows, math.ceil(count / rows), title, size)
    for spare in axes.flat[count:]:
        spare.remove()
    return figure, axes.flat[:count]


@styled
def learning_curves(history: pd.DataFrame, names: list[str], title: str) -> Figure:
    """Each reward and their product, against the outputs drawn."""
    measures = [*names, "product"] if len(names) > 1 else names
    figure, axes = panels(len(measures), title, size=2.7)
    for axis, name in zip(axes, measures, strict=True):
        draw_curve(axis, history, name)
    figure.legend(axes[0].lines, CURVE_LABELS, loc="outside lower center", ncols=3)
    return figure


def as_image(figure: Figure, description: str) -> str:
    """A figure as an HTML image."""
    image = io.BytesIO()
    figure.savefig(image, dpi=100)
    source = f"data:image/png;base64,{base64.b64encode(image.getvalue()).decode()}"
    return f'<img alt="{description}" style="max-width: 100%" src="{source}">'


def draw_curve(axis: Axes, history: pd.DataFrame, name: str) -> None:
    train = history[history["split"] == "train"]
    validation = history[history["split"] == "validation"]
    window = max(len(train) // SMOOTHING, LEAST_WINDOW)
    smooth = train[name].rolling(window, min_periods=1).mean()
    axis.plot(train["samples_used"], train[name], ".", color=COLOURS[0], alpha=0.3)
    axis.plot(train["samples_used"], smooth, color=COLOURS[0])
    axis.plot(validation["samples_used"], validation[name], "D", color=COLOURS[3])
    axis.set(title=name, xlabel="outputs drawn", ylim=(0, None) if name == "product" else UNIT)


@styled
def plot_front(
    points: pd.DataFrame, x: str, y: str, cost: str, is_chosen: pd.Series, baselines: pd.DataFrame
) -> Figure:
    """`Result.plot`'s figure. `points` are as `Result.numbered` gives them."""
    figure, [[axis]] = panel_grid(1, 1, "", size=4)
    figure.set_figwidth(6.8)
    draw_front(axis, points, points["#"] > 0, x, y, cost)
    mark_starts(axis, points[points["is start"]], x, y)
    draw_baselines(axis, baselines.filter([y]), x, y)
    mark_chosen(axis, points[is_chosen], x, y)

    front = points[points["#"] > 0]
    is_named = len(front) <= MOST_NAMED and front["made of"].nunique() > 1
    for _, point in front.iterrows():
        label = f"#{point['#']}  {point['made of']}" if is_named else f"#{point['#']}"
        place = {"xytext": (8, -13), "textcoords": "offset points", "fontsize": 8}
        axis.annotate(label, (point[x], point[y]), annotation_clip=False, **place)
    labels = {x: x, y: y, cost: f"{cost} read for each input"}
    axis.set(xlabel=labels[x], ylabel=labels[y])
    axis.set_title("Validated prompts, with 95% intervals", fontsize=11)
    axis.margins(x=0.15, y=0.08)
    if x == cost:
        axis.set_xlim(left=0)
    figure.legend(loc="outside lower center", ncols=4, columnspacing=1, fontsize=9)
    return figure


def draw_front(
    axis: Axes, points: pd.DataFrame, is_on_front: Any, x: str, y: str, cost: str
) -> None:
    """Every point with its intervals, and the staircase that joins the front."""
    draw_points(axis, points[~is_on_front], x, y, BEATEN, "beaten by another")
    draw_points(axis, points[is_on_front], x, y, FRONT, "the front")
    steps = staircase(points[is_on_front], x, y, cost)
    where: Any = "post" if x == cost else "pre"
    axis.step(steps[x], steps[y], where=where, color=FRONT, linewidth=1.2, zorder=2, gid="front")


def mark_starts(axis: Axes, starts: pd.DataFrame, x: str, y: str) -> None:
    look = {"color": BASELINE, "fillstyle": "none", "markersize": 12, "markeredgewidth": 1.5}
    mark(axis, starts, x, y, "your starting prompt", marker="s", **look)


def mark_chosen(axis: Axes, chosen: pd.DataFrame, x: str, y: str) -> None:
    mark(axis, chosen, x, y, "chosen", marker="*", color=CHOSEN, markersize=19)


def mark(axis: Axes, points: pd.DataFrame, x: str, y: str, label: str, **look: Any) -> None:
    if len(points):
        axis.plot(points[x], points[y], linestyle="", label=label, zorder=4, **look)


def draw_baselines(axis: Axes, baselines: pd.DataFrame, x: str, y: str) -> None:
    """A dashed line at each baseline's level, on either axis whose measure it has."""
    for draw_line, measure in ((axis.axvline, x), (axis.axhline, y)):
        for name, level in baselines.get(measure, {}).items():
            draw_line(level, color=BASELINE, linestyle="--", linewidth=1, label=name)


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


def staircase(front: pd.DataFrame, x: str, y: str, cost: str) -> pd.DataFrame:
    """The points that no other beats on these two axes, from left to right."""
    ordered = front.sort_values(x, ascending=x == cost)
    quality = -ordered[y] if y == cost else ordered[y]
    return ordered[quality >= quality.cummax()].sort_values(x)
