"""The widgets with which a prompt is chosen, and how each change reaches the others."""

from collections.abc import Mapping
from functools import cache
from os import PathLike
from typing import Any

import ipywidgets as w
import pandas as pd
from IPython.display import display

from morl_lib.base.storage import as_path
from morl_lib.explore import saved
from morl_lib.explore.form import WIDE, Form
from morl_lib.explore.scatter import Scatter
from morl_lib.explore.tables import note, outputs_table, scaled
from morl_lib.explore.trial import rebuilt
from morl_lib.goal import Goal
from morl_lib.models.protocol import ModelFunction
from morl_lib.rewards import Reward
from morl_lib.rewards.overlap import label
from morl_lib.run.folder import load_run
from morl_lib.show.text import Table, brief

SHOWN = 8  # inputs in the table of a prompt's saved outputs
NARROW = {"width": "19em"}
WITHOUT_KERNEL = "The explorer's panel shows here when this notebook runs in Jupyter."


class Explorer:
    """Explore the runs in and under `folder`.

    To try prompts with a `model` or `rewards` that were your own functions, give them again.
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

        self.task = w.Dropdown(options=list(self.tasks), description="task", layout=WIDE)
        self.filters, self.controls = w.VBox(), w.VBox(layout={"flex": "none"})
        self.scatter = Scatter(lambda position: setattr(self.point, "index", position))
        self.point = w.Dropdown(description="selected", layout=WIDE)
        self.chosen, self.reading = w.HTML(), w.HTML()
        self.model, self.rewards = model, rewards or {}
        self.form = form = Form(lambda: (self.model, self.rewards))
        self.prompt, self.inputs = form.prompt, form.inputs
        self.button, self.outcome = form.button, form.outcome

        self.task.observe(self.change_task, "value")
        self.point.observe(self.select, "index")
        self.change_task()

    def _ipython_display_(self) -> None:
        plot = w.HBox([self.controls, self.scatter.canvas], layout={"flex_flow": "row wrap"})
        parts = [self.task, self.filters, plot, self.chosen, self.point, self.reading]
        panel = w.VBox([*parts, self.form.widget]).add_class("mathjax_ignore")
        display(panel._repr_mimebundle_() | {"text/plain": WITHOUT_KERNEL}, raw=True)

    def change_task(self, _: Any = None) -> None:
        runs = self.tasks[self.task.value]
        self.names = names = list(self.open(runs[0]).params["rewards"])
        known = rebuilt(self.open(runs[0]).params, {})
        self.label = self.form.label = lambda name: label(name, known.get(name))
        self.examples = saved.examples({self.folder / run: self.open(run) for run in runs})
        self.inputs.value = self.form.references.value = ""
        self.shown: tuple[str, str] | None = None

        self.runs = w.SelectMultiple(options=runs, value=runs, layout=WIDE)
        self.runs.description = f"runs ({len(runs)})"
        self.runs.rows = min(len(runs), 3)
        axes = [(self.label(name), name) for name in [*names, "product"]]
        self.x = w.Dropdown(options=axes, index=0, description="across", layout=NARROW)
        self.y = w.Dropdown(options=axes, index=1, description="up", layout=NARROW)
        self.weights = {name: slider(name, 1, most=4, step=0.1, form=".1f") for name in names}
        self.floors = {name: slider(name, 0, most=1, step=0.01, form=".0%") for name in names}
        weights, floors = list(self.weights.values()), list(self.floors.values())
        for control in (self.runs, *weights, *floors):
            control.observe(self.choose, "value")
        for axis in (self.x, self.y):
            axis.observe(self.draw, "value")
        self.filters.children = [self.runs]
        sliders = [w.Label("Weights"), *weights, w.Label("Floors"), *floors]
        self.controls.children = [self.x, self.y, *sliders]
        self.choose()

    def choose(self, _: Any = None) -> None:
        """Rank the prompts under the weights and floors, and select the first."""
        runs = {name: self.open(name) for name in self.runs.value or self.runs.options}
        self.outputs = saved.validated(runs)
        goal = Goal(self.names, "product", "product", values(self.floors))
        self.means = saved.points(self.outputs, values(self.weights), goal)
        self.point.index = None
        self.point.options = [f"{brief(prompt)} from {run}" for run, prompt in self.means.index]
        if self.means.empty:
            self.chosen.value = note("These runs stopped before they validated a prompt.")
            first, self.shown = next(iter(runs.values())), None
            self.form.start(first.best_prompt, first.params, self.examples)
            self.draw()
            return
        missed = goal.shortfall(self.means[self.names].to_numpy()[0])
        verdict = "No prompt meets the floors. The nearest" if missed else "Chosen"
        caption = f"{verdict}: {self.point.options[0]}. The product has the weights as powers."
        best = scaled(self.means[:5]).rename(columns=self.label).rename(index=brief, level=1)
        rows = best.reset_index(names=["from", "prompt"], allow_duplicates=True)
        self.chosen.value = Table(rows, caption)._repr_html_()
        if not saved.scored_alike(list(runs.values())):
            self.chosen.value += note(
                "Some of these runs were validated with other models, so their scores do not "
                "compare exactly. The study's report scores all of them alike."
            )
        self.point.index = 0

    def draw(self, _: Any = None) -> None:
        floors = values(self.floors) | {"product": 0}
        self.scatter.draw(
            self.means, self.x.value, self.y.value, floors, self.point.index, self.label
        )

    def select(self, _: Any = None) -> None:
        if self.point.index is None:
            self.reading.value = ""
            return
        self.draw()
        outputs, key = self.selected(), self.means.index[self.point.index]
        self.reading.value = outputs_table(outputs, self.names, self.label, SHOWN)
        if "output" not in outputs:
            self.reading.value += note("This run's folder has no texts. Try its prompt below.")
        if key != self.shown:
            self.shown = key
            self.form.start(outputs["prompt"].iloc[0], self.open(key[0]).params, self.examples)

    def attempt(self, _: Any = None) -> None:
        """Try the prompt in the box, and load whatever its rewards need."""
        self.form.attempt(load_rewards=True)

    def selected(self) -> pd.DataFrame:
        run, _ = key = self.means.index[self.point.index]
        keys = self.outputs.loc[self.outputs.index == key, ["split", "step", "prompt"]]
        return self.open(run).outputs_where(**{name: keys[name].unique() for name in keys})


def slider(name: str, value: float, most: float, step: float, form: str) -> w.FloatSlider:
    look = {"description": name, "readout_format": form, "layout": {"width": "22em"}}
    return w.FloatSlider(value, max=most, step=step, continuous_update=False, **look)


def values(sliders: Mapping[str, w.FloatSlider]) -> dict[str, float]:
    return {name: slider.value for name, slider in sliders.items()}
