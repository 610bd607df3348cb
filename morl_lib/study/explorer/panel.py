"""The widgets and the plot with which a prompt is chosen."""

import math
import re
from collections.abc import Callable, Mapping
from functools import cache
from itertools import cycle
from os import PathLike
from pathlib import Path
from typing import Any

import ipywidgets as w
import numpy as np
import pandas as pd
from ipympl.backend_nbagg import Canvas, FigureManager
from IPython.display import display
from matplotlib.figure import Figure

from morl_lib.rewards.builtin import Reward
from morl_lib.rewards.overlap import label
from morl_lib.runs.choice import order_within_limits
from morl_lib.runs.goal import Goal
from morl_lib.runs.intervals import UNCERTAINTY
from morl_lib.runs.models import ModelFunction
from morl_lib.runs.saving.folder import load_run
from morl_lib.runs.saving.storage import as_path
from morl_lib.runs.show import figures
from morl_lib.runs.show.figures import COLOURS, MARKERS, styled
from morl_lib.runs.show.text import FLATTERED, Table
from morl_lib.study.explorer import saved
from morl_lib.study.explorer.trial import WIDE, Form, note, outputs_table, rebuilt
from morl_lib.study.tables import scale

# So many of each fit on a laptop's screen beside the plot.
SHOWN_RUNS = 3
SHOWN_PROMPTS = 5
SHOWN_INPUTS = 8

MOST_WEIGHT = 4  # with a higher power, the other rewards would hardly count
REACH = 15  # how far from a point a click may land, in pixels
NARROW = {"width": "19em"}
SELECTED = {"marker": "o", "color": "0.1", "fillstyle": "none", "markersize": 21}
WITHOUT_KERNEL = "The explorer's panel shows here when this notebook runs in Jupyter."


class Explorer:
    """Explore the runs in and under `folder`.

    To try prompts with a `model` or `rewards` that were your own functions, give them again.

    Attributes:
        means: The ranking on screen, by run and prompt. Rewards are on 0-1.
    """

    def __init__(
        self,
        folder: str | PathLike[str],
        model: ModelFunction | None = None,
        rewards: Mapping[str, Reward] | None = None,
    ) -> None:
        self.folder = as_path(folder)
        self.tasks = saved.find_runs(self.folder)
        self.open = cache(lambda name: load_run(self.folder / name))
        self.candidates = cache(lambda name: saved.candidates(name, self.open(name)))
        self.has_test = cache(lambda name: saved.is_tested(self.open(name), self.folder / name))
        self.tested = cache(lambda n: saved.tested_result(n, self.open(n), self.folder / n))

        self.task = w.Dropdown(options=list(self.tasks), description="task", layout=WIDE)
        self.about = w.HTML()
        self.filters = w.VBox()
        self.controls = w.VBox(layout={"flex": "none"})
        self.scatter = Scatter(lambda position: setattr(self.point, "index", position))
        self.chosen = w.HTML()
        self.point = w.Dropdown(description="selected", layout=WIDE)
        self.reading = w.HTML()
        self.form = Form(model, rewards or {})

        self.task.observe(self.change_task, "value")
        self.point.observe(self.select, "index")
        self.change_task()

    def export(self, path: str | PathLike[str] | None = None) -> Path | str:
        """Save the prompt in the box, and return the file's path. With none, return the code."""
        code = self.form.typed_prompt().export(path)
        return code if path is None else as_path(path).resolve()

    def _ipython_display_(self) -> None:
        plot = w.HBox([self.controls, self.scatter.canvas], layout={"flex_flow": "row wrap"})
        parts = [self.task, self.about, self.filters, plot, self.chosen, self.point, self.reading]
        panel = w.VBox([*parts, self.form.widget]).add_class("mathjax_ignore")
        display(panel._repr_mimebundle_() | {"text/plain": WITHOUT_KERNEL}, raw=True)

    def change_task(self, _: Any = None) -> None:
        runs = self.tasks[self.task.value]
        first = self.open(runs[0])
        self.names = first.names
        self.cost = first.cost_column
        known = rebuilt(first.params, {})
        self.label = lambda name: label(name, known.get(name))
        self.form.label = self.label
        self.form.examples = saved.examples({self.folder / run: self.open(run) for run in runs})
        self.form.inputs.value = ""
        self.form.references.value = ""
        self.about.value = note(saved.about_task(self.folder / runs[0]))
        self.form.start(first.best_prompt, first)
        self.shown: tuple[str, str] | None = None
        self.make_controls(runs)
        self.choose()

    def make_controls(self, runs: list[str]) -> None:
        tested = list(filter(self.has_test, runs))  # a sweep's rejected values are not
        shown = tested if len(tested) > 1 else runs
        self.runs = w.SelectMultiple(options=runs, value=shown, layout=WIDE)
        self.runs.description = f"runs ({len(runs)})"
        self.runs.rows = min(len(runs), SHOWN_RUNS)
        self.filters.children = [self.runs] if len(runs) > 1 else []

        entries = [each for run in runs for each in self.candidates(run).values()]
        has_product = len(self.names) > 1
        self.measures = [*self.names, "product"] if has_product else self.names
        # Prompts without examples are about equally long, so their trade-off is between rewards.
        has_examples = any(each.prompt.examples or each.prompt.nearest for each in entries)
        axes = self.names if has_product and not has_examples else [self.cost, self.measures[-1]]
        options = [(self.label(name), name) for name in [*self.measures, self.cost]]
        self.x = w.Dropdown(options=options, value=axes[0], description="across", layout=NARROW)
        self.y = w.Dropdown(options=options, value=axes[1], description="up", layout=NARROW)
        for axis in (self.x, self.y):
            axis.observe(self.draw, "value")

        most_tokens = math.ceil(max((each.means[self.cost] for each in entries), default=1))
        self.weights = {name: slider(name, 1, MOST_WEIGHT, step=0.1) for name in self.names}
        self.own_floors = self.floors_of_runs()
        self.floors = {name: slider(name, 100 * self.own_floors[name], 100) for name in self.names}
        self.max_tokens = slider("tokens", most_tokens, most_tokens)
        self.runs.observe(self.change_runs, "value")
        for control in (self.max_tokens, *self.weights.values(), *self.floors.values()):
            control.observe(self.choose, "value")
        weights = [w.Label("Weights"), *self.weights.values()] if has_product else []
        floors = [w.Label("Floors, on 0–100"), *self.floors.values()]
        limit = [w.Label("At most"), self.max_tokens]
        self.controls.children = [self.x, self.y, *weights, *floors, *limit]

    def chosen_runs(self) -> list[str]:
        return list(self.runs.value or self.runs.options)

    def floors_of_runs(self) -> dict[str, float]:
        """For each reward, the lowest floor that any of the chosen runs had."""
        floors = [self.open(run).params["floors"] for run in self.chosen_runs()]
        return {name: min(own.get(name, 0) for own in floors) for name in self.names}

    def change_runs(self, _: Any = None) -> None:
        """Move each floor to that of the chosen runs, unless the user has moved it."""
        before = self.own_floors
        self.own_floors = self.floors_of_runs()
        for name, control in self.floors.items():
            if control.value == 100 * before[name]:
                control.value = 100 * self.own_floors[name]
        self.choose()

    def points(
        self, runs: list[str], floors: dict[str, float], is_weighted: bool
    ) -> list[saved.Point]:
        """One run's points in its order of preference, or those of several by their product."""
        if len(runs) == 1:
            run = self.open(runs[0])
            order = run.preferred(run.params["floors"] | floors, front_first=not is_weighted).index
            return [self.candidates(runs[0])[place] for place in order]
        if self.is_tested:
            points = list(map(self.tested, runs))
        else:
            points = [each for run in runs for each in self.candidates(run).values()]
        return sorted(points, key=lambda each: -each.means["product"])

    def choose(self, _: Any = None) -> None:
        """Rank the prompts under the weights and limits, and select the first."""
        runs = self.chosen_runs()
        self.is_tested = len(runs) > 1 and all(map(self.has_test, runs))
        floors = {name: each.value / 100 for name, each in self.floors.items()}
        weights = {name: each.value for name, each in self.weights.items()}
        self.has_choice = any(weights.values())
        is_weighted = self.has_choice and set(weights.values()) != {1}
        entries = self.points(runs, floors, is_weighted)
        self.point.index = None
        if not entries:
            self.means = pd.DataFrame()
            self.point.options = []
            self.shown = None
            self.chosen.value = note("These runs stopped before they validated a prompt.")
            self.form.start(self.open(runs[0]).best_prompt, self.open(runs[0]))
            self.draw()
            return
        goal = Goal(self.names, "product", "product", floors)
        if len(runs) == 1:  # its groups, and any floors on them, have no sliders but still hold
            goal = self.open(runs[0]).goal(self.open(runs[0]).params["floors"] | floors)
        index = pd.MultiIndex.from_tuples([(each.run, each.key) for each in entries])
        means = pd.DataFrame([each.means for each in entries], index)
        means = means.fillna(dict.fromkeys(goal.measures, 0))
        excess = (means[self.cost].to_numpy() - self.max_tokens.value).clip(min=0)
        order = order_within_limits(means, goal, excess, weights if is_weighted else None)
        if not is_weighted:  # after its choice a run lists its front, where a prompt may score 0
            by_score = goal.order(means["product"].to_numpy(), means[goal.measures].values, excess)
            order = np.append(order[0], by_score[by_score != order[0]])
        self.ranked = [entries[place] for place in order]
        self.means = means.iloc[order]

        self.point.options = [
            f"{each.title()} from {each.run}" if len(runs) > 1 else each.title()
            for each in self.ranked
        ]
        self.point.index = 0
        self.chosen.value = self.leaders(goal)._repr_html_()
        params = [self.open(run).params for run in runs]
        if self.is_tested:
            self.chosen.value += note(
                "These are the runs' results, with the report's test scores. Pick one run to see "
                "all its validated prompts."
            )
        elif not all(saved.scored_alike(params[0], other) for other in params):
            self.chosen.value += note(
                "Some of these runs were validated with other models, so their scores do not "
                "compare exactly. Notebook 02 scores all of them alike."
            )

    def leaders(self, goal: Goal) -> Table:
        best = self.means.iloc[0]
        verdict = "Chosen"
        if not self.has_choice:
            verdict = "Raise a weight above 0 to choose. With equal weights"
        elif best[self.cost] > self.max_tokens.value:
            verdict = "No prompt is that short. The nearest"
        elif goal.shortfall(best[goal.measures].to_numpy(float)):
            verdict = "No prompt meets the floors. The nearest"
        caption = f"{verdict}: {self.point.options[0]}. {FLATTERED}"
        names = [[each.run, each.title()] for each in self.ranked[:SHOWN_PROMPTS]]
        scores = self.scaled(self.means[:SHOWN_PROMPTS])[[*self.measures, self.cost]]
        scores = scores.rename(columns=self.label).reset_index(drop=True)
        rows = pd.concat([pd.DataFrame(names, columns=["from", "prompt"]), scores], axis=1)
        return Table(rows if len(self.chosen_runs()) > 1 else rows.drop(columns="from"), caption)

    def scaled(self, means: pd.DataFrame) -> pd.DataFrame:
        """The means on the scales of a study's report."""
        measures = [*self.names, "product"]
        scales = {name + end: scale(name) for name in measures for end in ("", *UNCERTAINTY)}
        return means * [scales.get(name, 1) for name in means]

    def draw(self, _: Any = None) -> None:
        x = self.x.value
        y = self.y.value
        self.scatter.clear(self.axis_label(x), self.axis_label(y))
        if self.means.empty:
            return
        points = self.scaled(self.means)
        axis = self.scatter.axis
        self.scatter.draw_points(points, x, y, self.cost)
        figures.mark_starts(axis, points[[each.is_start for each in self.ranked]], x, y)
        if self.has_choice:
            figures.mark_chosen(axis, points[:1], x, y)
        if self.point.index is not None:
            figures.mark(axis, points.iloc[[self.point.index]], x, y, "selected", **SELECTED)

        # Runs that were scored alike have the same baselines.
        baselines = pd.concat(self.open(run).baselines for run in self.chosen_runs())
        baselines = self.scaled(baselines.groupby(level=0).first())
        if self.is_tested:  # they were scored on validation rows
            baselines = baselines[:0]
        figures.draw_baselines(axis, baselines, x, y)

        limits = {name: each.value for name, each in self.floors.items() if each.value}
        if self.max_tokens.value < self.max_tokens.max:
            limits[self.cost] = self.max_tokens.value
        for draw_line, measure in ((axis.axvline, x), (axis.axhline, y)):
            if measure in limits:
                draw_line(limits[measure], color="0.4", linestyle=":")
        self.scatter.finish()

    def axis_label(self, name: str) -> str:
        return f"{name} read for each input" if name == self.cost else self.label(name)

    def select(self, _: Any = None) -> None:
        """Show a point's outputs, and put its prompt in the box."""
        if self.point.index is None:
            self.reading.value = ""
            return
        self.draw()
        entry = self.ranked[self.point.index]
        reading = ""
        if "output" not in entry.outputs:
            reading = note("This run's folder has no texts. Try its prompt below.")
        elif len(entry.outputs):
            reading = outputs_table(entry.outputs, self.names, self.label, SHOWN_INPUTS)
        self.reading.value = reading
        if (entry.run, entry.key) != self.shown:
            self.shown = (entry.run, entry.key)
            self.form.start(entry.prompt, self.open(entry.run))


def slider(name: str, value: float, most: float, step: float = 1) -> w.FloatSlider:
    shown = ".1f" if step < 1 else ".0f"
    look = {"description": name, "readout_format": shown, "layout": NARROW}
    return w.FloatSlider(value, max=most, step=step, continuous_update=False, **look)


class Scatter:
    """The picture of `Result.plot`, for several runs. `on_select` gets a clicked point's place."""

    @styled
    def __init__(self, on_select: Callable[[int], None]) -> None:
        self.on_select = on_select
        self.places = np.empty((0, 2))
        self.figure = Figure((5.2, 4.4), layout="constrained")
        self.axis = self.figure.subplots()
        self.canvas = Canvas(self.figure)
        FigureManager(self.canvas, 0)
        self.canvas.header_visible = False
        self.canvas.footer_visible = False
        self.canvas.toolbar_visible = False
        self.canvas.resizable = False
        self.canvas.mpl_connect("button_press_event", self.click)

    @styled
    def clear(self, x_label: str, y_label: str) -> None:
        self.places = np.empty((0, 2))
        self.axis.clear()
        self.axis.set(xlabel=x_label, ylabel=y_label)
        self.axis.set_title("Prompts, with 95% intervals", fontsize=11)
        self.canvas.draw_idle()

    @styled
    def draw_points(self, points: pd.DataFrame, x: str, y: str, cost: str) -> None:
        """Draw `points`, which are by run and prompt. Of several methods, each has its own mark."""
        self.places = points[[x, y]].to_numpy(float)
        figures.draw_front(self.axis, points, figures.is_unbeaten(points, x, y, cost), x, y, cost)

        methods = np.array([re.sub(r".*?([^/]+)/seed\d+$", r"\1", run) for run, _ in points.index])
        if len(set(methods)) > 1:
            looks = zip(sorted(set(methods)), cycle(COLOURS[1:]), cycle(MARKERS))
            for method, colour, marker in looks:
                look = {"marker": marker, "color": colour, "markersize": 4}
                figures.mark(self.axis, points[methods == method], x, y, method, **look)

    @styled
    def finish(self) -> None:
        handles, labels = self.axis.get_legend_handles_labels()
        keys = dict(zip(labels, handles, strict=True))  # a baseline may have a line on each axis
        place: dict[str, Any] = {"loc": "upper center", "bbox_to_anchor": (0.5, -0.17)}
        self.axis.legend(keys.values(), list(keys), fontsize=8, ncols=3, markerscale=0.7, **place)
        self.axis.margins(0.08)
        self.canvas.draw_idle()

    def click(self, event: Any) -> None:
        offsets = self.axis.transData.transform(self.places) - (event.x, event.y)
        distances = np.linalg.norm(offsets, axis=1)
        if len(distances) and distances.min() <= REACH * self.canvas.device_pixel_ratio:
            self.on_select(int(distances.argmin()))
