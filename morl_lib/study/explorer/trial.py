"""Try a prompt under a saved run's model and rewards, and show outputs."""

import html
from collections.abc import Callable, Mapping
from typing import Any

import ipywidgets as w
import pandas as pd

from morl_lib.data import as_table
from morl_lib.engine.pretrained import Pretrained
from morl_lib.optimizer.label_words import sharing_words
from morl_lib.rewards.builtin import BuiltIn, Reward
from morl_lib.rewards.language import BERTScore
from morl_lib.runs.hf import HFModel, as_model
from morl_lib.runs.identity.describe import functions_in
from morl_lib.runs.models import ModelFunction
from morl_lib.runs.prompt import Prompt
from morl_lib.runs.result import Result
from morl_lib.runs.rows import cross
from morl_lib.runs.show.text import NO_MATHS, Table, brief, quote
from morl_lib.runs.task import TEXT_COLUMNS, Task
from morl_lib.study.stand_in import StandIn
from morl_lib.study.tasks import reward_from

OUTPUTS = 8  # for all the inputs together, so that a trial takes seconds
SPARE_LINES = 4  # in the prompt's box, for lines that wrap and for typing
MOST_LINES = 24
WIDE = {"width": "auto", "max_width": "44em"}


class Form:
    """The boxes that try a prompt. A reward that needs a model waits for a second button."""

    result: Result
    examples: pd.DataFrame
    """The inputs to use if none is typed."""
    label: Callable[[str], str]

    def __init__(self, model: ModelFunction | None, rewards: Mapping[str, Reward]) -> None:
        """The user's own model and rewards, which a run's folder only names."""
        self.model = model
        self.rewards = rewards
        self.allowed: list[Reward] = []  # those that the user has agreed to load
        self.prompt = w.Textarea(description="prompt", layout=WIDE)
        self.selected = Prompt("")
        self.edit = ""  # the last text that the user typed and then left
        self.restore = w.Button(description="Bring back my edit", layout={"display": "none"})
        hint = "One a line. If empty, the runs' inputs are used."
        self.inputs = w.Textarea(description="inputs", placeholder=hint, layout=WIDE)
        hint = "The right output for each input, one a line."
        self.references = w.Textarea(description="references", placeholder=hint, layout=WIDE)
        self.button = w.Button(description="Load the model and try", layout={"width": "16em"})
        self.score = w.Button(description="Load those and score", layout={"width": "16em"})
        self.offer = w.HTML()
        self.progress = w.Output()
        self.outcome = w.HTML()
        boxes = [self.prompt, self.restore, self.inputs, self.references]
        self.widget = w.VBox(
            [*boxes, self.button, self.offer, self.score, self.progress, self.outcome]
        )
        self.prompt.observe(self.fit_box, "value")
        self.restore.on_click(lambda _: setattr(self.prompt, "value", self.edit))
        self.button.on_click(lambda _: self.attempt(load_rewards=False))
        self.score.on_click(lambda _: self.attempt(load_rewards=True))

    def fit_box(self, _: Any = None) -> None:
        self.prompt.rows = min(self.prompt.value.count("\n") + SPARE_LINES, MOST_LINES)

    def start(self, prompt: Prompt, result: Result) -> None:
        """Turn to another prompt, under the settings of its run. An edit is put aside."""
        if self.prompt.value != self.selected:
            self.edit = self.prompt.value
            self.restore.layout.display = None
        self.prompt.value = str(prompt)
        self.selected = prompt
        self.result = result
        self.references.layout.display = None if self.had_references() else "none"
        self.outcome.value = self.offer.value = ""
        self.score.layout.display = "none"

    def typed_prompt(self) -> Prompt:
        """The text in the box, with its layout if the run knows it, and with any label words."""
        prompt = self.result.prompt_named(self.prompt.value)
        if self.selected.words:
            prompt = self.result.prompt_named(sharing_words([prompt, self.selected])[0])
        return prompt

    def had_references(self) -> bool:
        """Whether the run had references. If its folder lacks texts, only its rewards tell."""
        rewards = rebuilt(self.result.params, {}).values()
        return "reference" in self.examples or any(reads_references(r) for r in rewards)

    def attempt(self, load_rewards: bool) -> None:
        self.button.disabled = self.score.disabled = True
        self.offer.value = note("Loading and running the models…")
        if not load_rewards:
            self.outcome.value = ""
            self.score.layout.display = "none"
        with self.progress:  # where the bars of downloads and fine-tuning show
            try:
                self.run(load_rewards)
            except KeyboardInterrupt:
                self.offer.value = note("Interrupted. Press the button to start again.")
            except Exception as error:  # a widget would hide it in the log
                self.offer.value = ""
                self.outcome.value = note(f"{type(error).__name__}: {error}")
        self.progress.clear_output()
        self.button.disabled = self.score.disabled = False

    def run(self, load_rewards: bool) -> None:
        params = self.result.params
        inputs = self.typed_inputs()
        known = rebuilt(params, self.rewards)
        offered = usable(known, inputs, self.had_references())
        if load_rewards:
            self.allowed += offered.values()
        waiting = {n: cost(r) for n, r in offered.items() if cost(r) and r not in self.allowed}
        ready = {name: reward for name, reward in offered.items() if name not in waiting}
        scored = sample(self.typed_prompt(), inputs, params, self.model, ready)

        page = outputs_table(scored, list(ready), self.label)
        need_references = [name for name in known if name not in offered]
        if need_references:
            page += note(f"Type references to score {', '.join(need_references)}.")
        need_functions = [name for name in params["rewards"] if name not in known]
        if need_functions:
            page += note(f"To score {', '.join(need_functions)}, give Explorer(…, rewards=…).")
        costs = "; ".join(f"{name} {work}" for name, work in waiting.items())
        self.outcome.value = page
        self.offer.value = note(f"Not scored yet. The first time, {costs}.") if waiting else ""
        self.score.layout.display = None if waiting else "none"

    def typed_inputs(self) -> pd.DataFrame:
        inputs = lines(self.inputs)
        references = lines(self.references)
        if not inputs and self.examples.empty:
            raise ValueError("These runs' folders have no texts, so type some inputs.")
        if not inputs:
            return as_table(self.examples)
        if references and len(references) != len(inputs):
            raise ValueError(f"There are {len(inputs)} inputs, but {len(references)} references.")
        return as_table({"input": inputs, "reference": references} if references else inputs)


def lines(box: w.Textarea) -> list[str]:
    return [line for line in box.value.split("\n") if line.strip()]


def rebuilt(params: dict[str, Any], given: Mapping[str, Reward]) -> dict[str, Reward]:
    """A run's rewards, less any function or hosted judge that was not given.

    Opening a folder imports nothing, and sends no key to an address that it names.
    """
    rewards = {}
    for name, saved in params["rewards"].items():
        if name in given:
            rewards[name] = given[name]
        elif not functions_in(saved) and "endpoint" not in str(saved.get("model")):
            rewards[name] = reward_from(saved)
    return rewards


def reads_references(reward: Reward, run_had_them: bool = False) -> bool:
    """Whether a reward needs references. Without them BERTScore would use the input."""
    if isinstance(reward, BERTScore) and reward.against != "input" and run_had_them:
        return True
    return isinstance(reward, BuiltIn) and reward.needs_references()


def usable(
    rewards: Mapping[str, Reward], inputs: pd.DataFrame, run_had_references: bool = False
) -> dict[str, Reward]:
    """The rewards, except those that read references which `inputs` lack."""
    return {
        name: reward
        for name, reward in rewards.items()
        if "reference" in inputs or not reads_references(reward, run_had_references)
    }


def cost(reward: Reward) -> str | None:
    """What a reward does before its first score, if that may take long."""
    if isinstance(reward, StandIn):
        return f"downloads a corpus and fine-tunes {reward.model} on it, which takes minutes"
    return f"downloads {reward.pinned()}" if isinstance(reward, Pretrained) else None


def sample(
    prompt: str,
    inputs: pd.DataFrame,
    params: dict[str, Any],
    model: ModelFunction | None,
    rewards: Mapping[str, Reward],
) -> pd.DataFrame:
    """Outputs with the scores of `rewards`, if any. The same call gives the same outputs."""
    columns = params["columns"]
    if columns:
        raise ValueError(f"This run also reads the columns {columns}. Try prompts with `compare`.")
    is_local = "name" in params["model"] and "kind" not in params["model"]
    chosen = HFModel(**params["model"]) if is_local else model
    if chosen is None:
        raise ValueError(
            "This run's model was a function or an Endpoint. Give it as Explorer(…, model=…)."
        )
    unscored = {"unscored": lambda outputs, *_: [0] * len(outputs)}  # a task needs one reward
    task = Task(as_model(chosen), rewards or unscored, params["template"], params["stop"])
    task.prepare(inputs, prompts=[prompt])
    samples = 1 if task.model.is_greedy() else max(OUTPUTS // len(inputs), 1)
    return task.sample(cross([prompt], inputs), samples, seed=0)


def outputs_table(
    outputs: pd.DataFrame, names: list[str], label: Callable[[str], str], most: int | None = None
) -> str:
    """All the outputs, or the first one for each of `most` inputs, under the means of all."""
    scores = 100 * outputs.filter(names).rename(columns=label)
    prompts = outputs["prompt"].unique()
    inputs = outputs["row"].nunique()
    about = brief(prompts[0]) if len(prompts) == 1 else "A prompt for each input"
    means = ", ".join(f"{name} {mean:.1f}" for name, mean in scores.mean().items())
    caption = f"{about}, over {len(outputs)} outputs{': ' if means else ''}{means}."
    texts = outputs.filter(TEXT_COLUMNS if len(prompts) == 1 else ["prompt", *TEXT_COLUMNS])
    rows = pd.concat([texts.map(quote), scores], axis=1)
    if most:
        rows = rows[~outputs["row"].duplicated().to_numpy()][:most]
    if len(rows) < len(outputs):
        caption += f" Here is the first output for {len(rows)} of {inputs} inputs."
    return Table(rows, caption)._repr_html_()


def note(text: str) -> str:
    return f'<p class="{NO_MATHS}" style="line-height: 1.4"><i>{html.escape(text)}</i></p>'
