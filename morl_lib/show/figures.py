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

styled = cast(ContextDecorator, plt.rc_context(STYLE))


def grid(rows: int, columns: int, title: str, size: float = 2.8) -> tuple[Figure, Any]:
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
    figure, axes = grid(rows, math.ceil(count / rows), title, size)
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
    """As HTML."""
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
