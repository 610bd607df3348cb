"""The top of a report: how each task came out, and its prompts with their scores."""

import re
from typing import NamedTuple

import pandas as pd

from morl_lib.runs.prompt import Prompt
from morl_lib.runs.show.text import Table, quote
from morl_lib.study.findings import Claim, Comparison, compare
from morl_lib.study.study import Baseline, Run, Study
from morl_lib.study.tables import called, input_means, show_split_means, table1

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


VERDICTS = {
    "supported": "These runs support this claim.",
    "contradicted": "These runs contradict this claim.",
    "undecided": "These runs leave this claim undecided.",
}


class ScoredPrompt(NamedTuple):
    label: str
    text: str
    scores: pd.Series
    """Its test means, on the scales of Table 1."""
    is_offered: bool
    """A fixed prompt, or a learner's best on validation inputs. No seed wins on the test."""
    caveat: str
    words: dict[str, list[str]]
    """The learned words that speak for each label, the strongest first."""
    worst_label: str
    """Of a classifier: its name and recall."""


class Summary(NamedTuple):
    task: str
    headline: str
    sentences: list[str]
    prompts: list[ScoredPrompt]
    """The highest test score first."""

    @property
    def best(self) -> ScoredPrompt:
        return next(prompt for prompt in self.prompts if prompt.is_offered)


class OverSplits(NamedTuple):
    sentence: str
    table: Table


def terms(study: Study) -> dict[str, str]:
    """What the study's learners and methods are."""
    used = [name for entry in study.profile.runs for name in (entry.learner, entry.method)]
    known = {name: meaning for name, meaning in TERMS.items() if name in used}
    own = {name: "is a function of this study's own." for name in used if name not in TERMS}
    return known | own


def about(study: Study, task: str) -> str:
    settings = study.profile.tasks[task]
    if settings.about:
        return settings.about
    if len(settings.rewards) > 1:
        return f"Its rewards are {', '.join(map(quote, settings.rewards))}."
    [(name, reward)] = settings.rewards.items()
    if getattr(settings.model, "labels", None) and reward.kind == "exact":
        return f"Its one reward, “{name}”, is the classifier's accuracy."
    return f"Its one reward is “{name}”."


def verdict(claim: Claim) -> str:
    """What the trained runs say of a claim."""
    return VERDICTS.get(claim.verdict(), f"These runs find {claim.verdict()}.")


def headline(verdicts: list[dict[str, str]]) -> str:
    """How the paper's claims fare on each task."""
    sentences = []
    for task in dict.fromkeys(row["task"] for row in verdicts):
        own = [row["verdict"] for row in verdicts if row["task"] == task]
        sentences.append(
            f"On {task}, of {len(own)} claims of the paper the evidence supports "
            f"{own.count('supported') or 'none'} and contradicts "
            f"{own.count('contradicted') or 'none'}."
        )
    return " ".join(sentences)


def without_counts(answer: str) -> str:
    """A pool's saved answer, without the counts in an opening such as "Undecided (6 …)"."""
    return re.sub(r"^(\w+) \(\d.*?\)", r"\1", answer)


def amount(measure: str, value: float) -> str:
    return f"a product of {value:.1f}" if measure == "product" else f"{value:.1f} on “{measure}”"


def over_splits(study: Study, name: str) -> OverSplits:
    """The leading learned row of one of `study.families()`, against the leading baseline."""
    tasks = study.families()[name]
    headline = study.headline(tasks[0])
    table = show_split_means(study, name)
    assert table.numbers is not None
    means = table.numbers[headline]
    is_learned = means.index.isin([entry.label for entry in study.profile.runs])
    leader = means[is_learned].idxmax()
    rival = means[~is_learned].idxmax()
    sentence = (
        f"Over {table.numbers['splits'][leader]} splits, “{leader}” has "
        f"{amount(headline, means[leader])} on average. "
        f"The best baseline, “{rival}”, has {means[rival]:.1f}."
    )
    return OverSplits(sentence, table)


def summarise(study: Study, task: str) -> Summary:
    return Summary(task, study.headline(task), outcome(study, task), scored_prompts(study, task))


def scored_prompts(study: Study, task: str) -> list[ScoredPrompt]:
    """The fixed prompts and each run's best, with the highest test score first."""
    headline = study.headline(task)
    chosen = study.best_runs(task).values()

    def scores(row: Run | Baseline) -> pd.Series:
        means = input_means(study, row).mean()
        return means if headline == "product" else means[[headline]]

    prompts = []
    for row in filter(study.is_evaluated, study.baselines(task)):
        if row.prompt is not None:
            worst = worst_label(study, row)
            prompts.append(ScoredPrompt(row.label, row.prompt, scores(row), True, "", {}, worst))
    for run in study.evaluated_runs(task):
        prompt = study.best_prompt(run)
        scored = ScoredPrompt(
            label=f"{run.label}, seed {run.seed}",
            text=str(prompt),
            scores=scores(run),
            is_offered=run in chosen,
            caveat=caveat(study, run),
            words=label_words(prompt),
            worst_label=worst_label(study, run),
        )
        prompts.append(scored)
    return sorted(prompts, key=lambda prompt: -prompt.scores[headline])


def caveat(study: Study, run: Run) -> str:
    sentences = []
    if study.scores(run, "test", by="prompt").index.nunique() > 1:
        sentences.append(
            "This run writes a prompt for each input. The scores are of those prompts, and this "
            "one only stands for them."
        )
    if study.best_prompt(run).parts.layout == "turns":
        sentences.append("The model reads it as turns: `load_run(folder).export()` gives those.")
    if not study.summary(run)["floors_met"]:
        sentences.append("It missed its floors on validation inputs.")
    return " ".join(sentences)


def label_words(prompt: Prompt) -> dict[str, list[str]]:
    shown = {}
    for label, own in (prompt.words or {}).items():
        shown[label] = [word.strip() for word, weight in own["words"].items() if weight > 0]
    return shown


def worst_label(study: Study, row: Run | Baseline) -> str:
    recalls = study.evaluation_summary(row).get("recalls")
    if not recalls:
        return ""
    label = min(recalls, key=recalls.get)
    return f"{100 * recalls[label]:.1f} for “{label}”"


def outcome(study: Study, task: str) -> list[str]:
    """Sentences that set the leading learned row against the next, and the baseline to beat."""
    headline = study.headline(task)
    means = table1(study, task)[headline].sort_values(ascending=False, kind="stable")
    learned = {run.label for run in study.evaluated_runs(task)}
    first, *others = (str(label) for label in means.index if label in learned)
    lead = "leads the learned rows, with" if others else "has"
    sentences = [f"“{first}” {lead} {amount(headline, means[first])}."]
    for rival in [*others[:1], study.rival(task).label]:
        sentences.append(in_words(compare(study, task, headline, first, rival)))
    copies = [row.label for row in study.baselines(task) if row.is_copy]
    better = [label for label in copies if means.get(label, 0) > means[first]]
    if better:
        sentences.append(
            f"“{better[0]}” uses no model and scores {means[better[0]]:.1f}, so the "
            f"{called(headline)} alone does not show that the task was done."
        )
    return sentences


def in_words(comparison: Comparison) -> str:
    gap = comparison.gap
    other = f"“{comparison.second}” ({comparison.second_value:.1f})"
    if round(gap.value, 1) == 0:
        return f"It is level with {other}."
    side = "ahead of" if gap.value >= 0 else "behind"
    if comparison.result != "undecided":
        return f"It is {side} {other} by more than luck: {gap.text('+.1f', ' to ')}."
    if pd.isna(gap.low):
        return f"It is {side} {other}, but one seed cannot tell that from luck."
    return f"It is {side} {other}, but that may be luck: {gap.text('+.1f', ' to ')}."
