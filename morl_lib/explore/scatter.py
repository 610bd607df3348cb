"""A plot of prompts that answers to clicks."""

import re
from collections.abc import Callable
from itertools import cycle
from typing import Any

import moocore
import numpy as np
import pandas as pd
from ipympl.backend_nbagg import Canvas, FigureManager
from matplotlib.figure import Figure

from morl_lib.explore.tables import scale, scaled
from morl_lib.show.figures import COLOURS, MARKERS, styled

REACH = 15  # how far from a point a click may land, in pixels


class Scatter:
    """`on_select` gets the position of the clicked row in the means that were last drawn."""

    @styled
    def __init__(self, on_select: Callable[[int], None]) -> None:
        self.on_select, self.places = on_select, np.empty((0, 2))
        self.figure = Figure((5, 3.9), layout="constrained")
        self.axis, self.canvas = self.figure.subplots(), Canvas(self.figure)
        FigureManager(self.canvas, 0)
        self.canvas.header_visible = self.canvas.footer_visible = False
        self.canvas.toolbar_visible = self.canvas.resizable = False
        self.canvas.mpl_connect("button_press_event", self.click)

    @styled
    def draw(
        self,
        means: pd.DataFrame,
        x: str,
        y: str,
        floors: dict[str, float],
        selected: int | None,
        label: Callable[[str], str] = str,
    ) -> None:
        """For `means` by run and prompt, with the chosen one first. Seeds share a colour."""
        axis, self.places = self.axis, scaled(means[[x, y]]).to_numpy(float)
        groups = np.array([re.sub(r".*?([^/]+)/seed\d+$", r"\1", run) for run, _ in means.index])

        def mark(places: np.ndarray, **look: Any) -> Any:
            return axis.scatter(places[:, 0], places[:, 1], **look)

        axis.clear()
        keys = {}
        for group, colour, marker in zip(sorted(set(groups)), cycle(COLOURS), cycle(MARKERS)):
            keys[group] = mark(self.places[groups == group], s=30, color=colour, marker=marker)
        if selected is not None:
            front = np.unique(moocore.filter_dominated(self.places, maximise=True), axis=0)
            [keys["front"]] = axis.step(*front.T, color="0.4", lw=1, zorder=0)
            ring = {"facecolor": "none", "edgecolor": "0.1"}
            keys["chosen"] = mark(self.places[:1], s=420, marker="*", **ring)
            keys["selected"] = mark(self.places[[selected]], s=220, **ring)
        for line, name in ((axis.axvline, x), (axis.axhline, y)):
            if floors[name]:
                line(scale(name) * floors[name], color="0.5", linestyle="--")
        axis.margins(0.1)
        axis.set(xlabel=label(x), ylabel=label(y), title="Mean rewards on validation inputs")
        if keys:
            place: dict[str, Any] = {"loc": "upper center", "bbox_to_anchor": (0.5, -0.2)}
            axis.legend(keys.values(), list(keys), fontsize=8, ncols=3, markerscale=0.7, **place)
        self.canvas.draw_idle()

    def click(self, event: Any) -> None:
        distances = np.hypot(*(self.axis.transData.transform(self.places) - (event.x, event.y)).T)
        if len(distances) and distances.min() <= REACH * self.canvas.device_pixel_ratio:
            self.on_select(int(distances.argmin()))
