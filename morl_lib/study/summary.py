"""The top of a report: how each task came out, and its prompts with their scores."""

from typing import NamedTuple

import pandas as pd

from morl_lib.study.findings import Comparison, compare
from morl_lib.study.study import Baseline, Run, Study
from morl_lib.study.tables import input_means, table1

TERMS = {
    "sql": "is the paper's learner, which trains a small policy to write a few tokens. A row named "
    "after a method alone has this learner.",
    "search": "is a learner that races prompts of a few tokens against each other.",
    "compose": "is a learner that builds a prompt from an instruction, examples and some tokens.",
    "average": "is the method that takes the mean of an output's rewards.",
    "product": "is the method that multiplies them, so that an output must do well on all.",
    "hvi": "is the method that takes the volume under a prompt's best outputs (the hypervolume).",
    "mgda": "is the method that keeps a loss for each reward, and mixes their gradients.",
    "tchebycheff": "is the method that attends to the weakest reward, after weighting.",
}


class Prompt(NamedTuple):
    label: str
    text: str
    scores: pd.Series
    """Its test means, on the scales of Table 1."""
    is_offered: bool
    """A fixed prompt, or a learner's best on validation inputs. No seed wins on the test."""
    caveat: str = ""


class Summary(NamedTuple):
    task: str
    sentences: list[str]
    prompts: list[Prompt]
    """The highest test product first."""

    @property
    def best(self) -> Prompt:
        return next(prompt for prompt in self.prompts if prompt.is_offered)


def terms(study: Study) -> dict[str, str]:
    """What the study's learners and methods are."""
    used = [name for entry in study.profile.runs for name in (entry.learner, entry.method)]
    known = {name: meaning for name, meaning in TERMS.items() if name in used}
    return known | {
        name: "is a function of this study's own." for name in used if name not in TERMS
    }


def summarise(study: Study, task: str) -> Summary:
    return Summary(task, outcome(study, task), scored_prompts(study, task))


def scored_prompts(study: Study, task: str) -> list[Prompt]:
    runs, chosen = study.evaluated_runs(task), study.best_runs(task).values()

    def learned(run: Run) -> Prompt:
        summary, caveats = study.summary(run), []
        if study.scores(run, "test", by="prompt").index.nunique() > 1:
            caveats.append(
                "This policy writes a prompt for each input. The scores are the policy's, and the "
                "prompt is only its most frequent."
            )
        if not summary["floors_met"]:
            caveats.append("It missed its floors on validation inputs.")
        label, scores = f"{run.label}, seed {run.seed}", input_means(study, run).mean()
        return Prompt(label, summary["best_prompt"], scores, run in chosen, " ".join(caveats))

    def fixed(row: Baseline) -> Prompt:
        return Prompt(row.label, row.prompt or "", input_means(study, row).mean(), True)

    baselines = [row for row in study.baselines(task) if row.prompt is not None]
    prompts = [*map(fixed, filter(study.is_evaluated, baselines)), *map(learned, runs)]
    return sorted(prompts, key=lambda prompt: -prompt.scores["product"])


def outcome(study: Study, task: str) -> list[str]:
    """The leading learned row, against the next and against the baseline to beat."""
    products = table1(study, task)["product"].sort_values(ascending=False, kind="stable")
    learned = {run.label for run in study.evaluated_runs(task)}
    first, *others = (str(label) for label in products.index if label in learned)
    lead = "has the highest product of the learned rows," if others else "has a product of"
    sentences = [f"“{first}” {lead} {products[first]:.1f}."]
    for rival in [*others[:1], study.rival(task).label]:
        sentences.append(in_words(compare(study, task, "product", first, rival)))
    copies = [row.label for row in study.baselines(task) if row.is_copy]
    if better := [label for label in copies if products.get(label, 0) > products[first]]:
        sentences.append(
            f"“{better[0]}” uses no model and scores {products[better[0]]:.1f}, so the product "
            "alone does not show that the task was done."
        )
    return sentences


def in_words(comparison: Comparison) -> str:
    gap, other = comparison.gap, f"“{comparison.second}” ({comparison.second_value:.1f})"
    if round(gap.value, 1) == 0:
        return f"It is level with {other}."
    side = "ahead of" if gap.value >= 0 else "behind"
    if comparison.result != "undecided":
        return f"It is {side} {other} by more than luck: {gap.text('+.1f', ' to ')}."
    if pd.isna(gap.low):
        return f"It is {side} {other}, but one seed cannot tell that from luck."
    return f"It is {side} {other}, but that may be luck: {gap.text('+.1f', ' to ')}."
