"""The boxes and buttons with which a prompt is tried."""

from collections.abc import Callable, Mapping
from typing import Any

import ipywidgets as w
import pandas as pd

from morl_lib.data import as_table
from morl_lib.explore import trial
from morl_lib.explore.tables import note, outputs_table
from morl_lib.models.protocol import ModelFunction
from morl_lib.rewards import Reward

WIDE = {"width": "auto", "max_width": "44em"}


class Form:
    """Outputs come first. A reward that needs a model of its own waits for a second button."""

    params: dict[str, Any]
    examples: pd.DataFrame
    """The inputs to use if none is typed."""
    label: Callable[[str], str]

    def __init__(
        self, given: Callable[[], tuple[ModelFunction | None, Mapping[str, Reward]]]
    ) -> None:
        self.given = given  # the user's own model and rewards, which a run's folder only names
        self.allowed: list[Reward] = []  # those that the user has agreed to load
        self.prompt = w.Textarea(description="prompt", rows=2, layout=WIDE)
        hint = "One a line. If empty, some from the runs."
        self.inputs = w.Textarea(description="inputs", placeholder=hint, layout=WIDE)
        hint = "The right output for each input, one a line."
        self.references = w.Textarea(description="references", placeholder=hint, layout=WIDE)
        self.button = w.Button(description="Load the model and try", layout={"width": "16em"})
        self.score = w.Button(description="Load those and score", layout={"width": "16em"})
        self.offer, self.progress, self.outcome = w.HTML(), w.Output(), w.HTML()
        boxes = [self.prompt, self.inputs, self.references]
        self.widget = w.VBox(
            [*boxes, self.button, self.offer, self.score, self.progress, self.outcome]
        )
        self.button.on_click(lambda _: self.attempt(load_rewards=False))
        self.score.on_click(lambda _: self.attempt(load_rewards=True))

    def start(self, prompt: str, params: dict[str, Any], examples: pd.DataFrame) -> None:
        """Turn to another prompt, under the settings of its run."""
        self.prompt.value, self.params, self.examples = prompt, params, examples
        self.references.layout.display = None if self.had_references() else "none"
        self.outcome.value = self.offer.value = ""
        self.score.layout.display = "none"

    def had_references(self) -> bool:
        """A run's folder may lack its texts, and then only its rewards can tell."""
        rewards = trial.rebuilt(self.params, {}).values()
        return "reference" in self.examples or any(trial.reads_references(r) for r in rewards)

    def attempt(self, load_rewards: bool) -> None:
        self.button.disabled = self.score.disabled = True
        self.offer.value = note("Loading and running the models…")
        if not load_rewards:
            self.outcome.value, self.score.layout.display = "", "none"
        with self.progress:  # where the bars of downloads and fine-tuning show
            try:
                self.run(load_rewards)
            except KeyboardInterrupt:
                self.offer.value = note("Interrupted. Press the button to start again.")
            except Exception as error:  # a widget would hide it in the log
                self.offer.value, self.outcome.value = "", note(f"{type(error).__name__}: {error}")
        self.progress.clear_output()
        self.button.disabled = self.score.disabled = False

    def run(self, load_rewards: bool) -> None:
        model, own_rewards = self.given()
        inputs, known = self.typed(), trial.rebuilt(self.params, own_rewards)
        usable = trial.usable(known, inputs, self.had_references())
        if load_rewards:
            self.allowed += usable.values()
        waiting = {n: trial.cost(r) for n, r in usable.items() if r not in self.allowed}
        waiting = {name: cost for name, cost in waiting.items() if cost}
        ready = {name: reward for name, reward in usable.items() if name not in waiting}
        scored = trial.sample(self.prompt.value, inputs, self.params, model, ready)

        page = outputs_table(scored, list(ready), self.label)
        if names := [name for name in known if name not in usable]:
            page += note(f"Type references to score {', '.join(names)}.")
        if names := [name for name in self.params["rewards"] if name not in known]:
            page += note(f"To score {', '.join(names)}, give Explorer(…, rewards=…).")
        costs = "; ".join(f"{name} {cost}" for name, cost in waiting.items())
        self.outcome.value = page
        self.offer.value = note(f"Not scored yet. The first time, {costs}.") if waiting else ""
        self.score.layout.display = None if waiting else "none"

    def typed(self) -> pd.DataFrame:
        inputs, references = (
            [line for line in box.value.split("\n") if line.strip()]
            for box in (self.inputs, self.references)
        )
        if not inputs and self.examples.empty:
            raise ValueError("These runs' folders have no texts, so type some inputs.")
        if not inputs:
            return as_table(self.examples)
        if references and len(references) != len(inputs):
            raise ValueError(f"There are {len(inputs)} inputs, but {len(references)} references.")
        return as_table({"input": inputs, "reference": references} if references else inputs)
