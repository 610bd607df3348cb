"""The widgets, and how each change reaches the others."""

import html
from collections.abc import Mapping
from functools import cache
from os import PathLike
from typing import Any

import ipywidgets as w
import pandas as pd
from IPython.display import display

from morl_lib.base.storage import as_path
from morl_lib.data import as_table
from morl_lib.explore import saved
from morl_lib.explore.scatter import Scatter
from morl_lib.explore.trial import try_prompt
from morl_lib.goal import Goal
from morl_lib.models import ModelFunction
from morl_lib.rewards import Reward
from morl_lib.run.folder import load_run
from morl_lib.show.text import NO_MATHS, Table, quote
from morl_lib.task import TEXT_COLUMNS

SHOWN = 8  # outputs in a table
WIDE = {"width": "auto", "max_width": "44em"}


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
        self.model, self.rewards, self.offered = model, rewards or {}, ""
        self.tasks = saved.find_runs(as_path(folder))
        self.open = cache(lambda name: load_run(as_path(folder) / name))

        self.task = w.Dropdown(options=list(self.tasks), description="task", layout=WIDE)
        self.controls = w.VBox(layout={"width": "26em"})
        self.scatter = Scatter(lambda position: setattr(self.point, "index", position))
        self.point = w.Dropdown(description="selected", layout=WIDE)
        self.chosen, self.reading, self.outcome = w.HTML(), w.HTML(), w.HTML()
        self.prompt = w.Textarea(description="prompt", rows=1, layout=WIDE)
        hint = "One a line. If empty, 16 of the run's own."
        self.inputs = w.Textarea(description="inputs", placeholder=hint, layout=WIDE)
        self.button = w.Button(description="Load the model and try", layout={"width": "16em"})

        self.task.observe(self.change_task, "value")
        self.point.observe(self.select, "index")
        self.button.on_click(self.attempt)
        self.change_task()

    def _ipython_display_(self) -> None:
        top = w.HBox([self.controls, self.scatter.canvas], layout={"flex_flow": "row wrap"})
        trial = [self.prompt, self.inputs, self.button, self.outcome]
        parts = [self.task, top, self.chosen, self.point, self.reading, *trial]
        display(w.VBox(parts).add_class("mathjax_ignore"))

    def change_task(self, _: Any = None) -> None:
        runs, self.outcome.value = self.tasks[self.task.value], ""
        self.names = names = list(self.open(runs[0]).params["rewards"])
        self.runs = w.SelectMultiple(options=runs, value=runs[:8], description="runs", layout=WIDE)
        self.x = w.Dropdown(options=names, value=names[0], description="across")
        self.y = w.Dropdown(options=[*names, "product"], index=1, description="up")
        self.weights = {name: slider(name, 1, most=4, step=0.1) for name in names}
        self.floors = {name: slider(name, 0, most=1, step=0.01) for name in names}
        weights, floors = list(self.weights.values()), list(self.floors.values())
        for control in (self.runs, self.x, self.y, *weights, *floors):
            control.observe(self.choose, "value")
        sliders = [w.Label("Weights"), *weights, w.Label("Floors"), *floors]
        self.controls.children = [self.runs, self.x, self.y, *sliders]
        self.choose()

    def choose(self, _: Any = None) -> None:
        """Rank the prompts under the weights and floors, and select the first."""
        names = self.runs.value or self.runs.options
        self.outputs = saved.validated({name: self.open(name) for name in names})
        goal = Goal(self.names, "product", "product", values(self.floors))
        self.means = saved.points(self.outputs, values(self.weights), goal)
        self.point.index = None
        self.point.options = [f"{quote(prompt)} from {run}" for run, prompt in self.means.index]
        if self.means.empty:
            self.chosen.value = note("These runs stopped before they validated a prompt.")
            self.offer(self.open(names[0]).best_prompt)
            return
        missed = goal.shortfall(self.means[self.names].to_numpy()[0])
        verdict = "No prompt meets the floors. The nearest" if missed else "Chosen"
        caption = f"{verdict}: {self.point.options[0]}. Its product has the weights as powers."
        self.chosen.value = Table(self.means[:1], caption, decimals=3)._repr_html_()
        self.point.index = 0

    def select(self, _: Any = None) -> None:
        position = self.point.index
        floors = values(self.floors) | {"product": 0}
        self.scatter.draw(self.means, self.x.value, self.y.value, floors, position)
        if position is None:
            self.reading.value = ""
            return
        outputs = self.selected()
        self.offer(outputs["prompt"].iloc[0])
        self.reading.value = self.table(outputs)
        if "output" not in outputs:
            self.reading.value += note("This run's folder has no texts. Try its prompt below.")

    def offer(self, prompt: str) -> None:
        """Put a prompt in the box, unless the user has typed there."""
        if self.prompt.value in ("", self.offered):
            self.prompt.value = self.offered = prompt

    def selected(self) -> pd.DataFrame:
        rows = self.outputs.index == self.means.index[self.point.index]
        return self.outputs[rows].dropna(axis=1)  # other runs may have texts that this one lacks

    def attempt(self, _: Any = None) -> None:
        self.button.disabled, self.outcome.value = True, note("Loading the models and scoring…")
        try:
            run = self.open(self.runs.options[0])  # all of a task's runs are scored alike
            typed = [line for line in self.inputs.value.split("\n") if line.strip()]
            if not typed and "input" not in run.outputs:
                raise ValueError("This run's folder has no texts, so type some inputs.")
            known = run.outputs.sort_values("split", ascending=False, kind="stable")
            inputs = as_table(typed or known.drop_duplicates("input")[:16])
            scored = try_prompt(self.prompt.value, inputs, run.params, self.model, self.rewards)
            self.outcome.value = self.table(scored)
            if missing := [name for name in self.names if name not in scored]:
                self.outcome.value += note(f"{missing} need references, or Explorer(…, rewards=…).")
        except Exception as error:  # a widget would hide it in the log
            self.outcome.value = note(f"{type(error).__name__}: {error}")
        finally:
            self.button.disabled = False

    def table(self, outputs: pd.DataFrame) -> str:
        """The first output of each of the first inputs, under the means of all."""
        rewards, first = outputs.filter(self.names), outputs.drop_duplicates("row")[:SHOWN]
        means = ", ".join(f"{name} {mean:.2f}" for name, mean in rewards.mean().items())
        prompts = outputs["prompt"].unique()
        about = quote(prompts[0]) if len(prompts) == 1 else "A prompt for each input"
        caption = f"{about}, over {len(outputs)} outputs: {means}."
        texts = TEXT_COLUMNS if len(prompts) == 1 else ["prompt", *TEXT_COLUMNS]
        rows = first.filter([*texts, *self.names])
        rows = rows.map(lambda cell: quote(cell) if isinstance(cell, str) else cell)
        return Table(rows, caption, decimals=2)._repr_html_()


def slider(name: str, value: float, most: float, step: float) -> w.FloatSlider:
    return w.FloatSlider(value, max=most, step=step, description=name, continuous_update=False)


def values(sliders: Mapping[str, w.FloatSlider]) -> dict[str, float]:
    return {name: slider.value for name, slider in sliders.items()}


def note(text: str) -> str:
    return f'<p class="{NO_MATHS}"><i>{html.escape(text)}</i></p>'
