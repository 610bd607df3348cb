"""Three questions that the paper does not ask, answered from saved scores alone."""

from pathlib import Path

from morl_lib.study.findings import PRODUCT, Comparison, Finding, compare, measured
from morl_lib.study.profile import Entry
from morl_lib.study.study import Study
from morl_lib.study.tables import called


def questions(study: Study) -> list[Finding]:
    """The questions that the study has the baselines for."""
    asked = (ask(study) for ask in (plain_rivals, shortlist_or_learning, transfer))
    return [finding for finding in asked if finding.comparisons]


def about_headlines(study: Study, tasks: list[str] | None = None) -> str:
    """A sentence on the measure that is compared on the `tasks`, by default all."""
    sentences = []
    for headline in dict.fromkeys(map(study.headline, tasks or study.evaluated_tasks())):
        reward = f"The {called(headline)} on 0–100, on inputs that training never saw."
        sentences.append(PRODUCT if headline == "product" else reward)
    return " ".join(sentences)


def learned(study: Study, task: str) -> dict[str, Entry]:
    """The rows of Table 1 that are not baselines."""
    return {run.label: run.entry for run in study.evaluated_runs(task)}


def plain_rivals(study: Study) -> Finding:
    comparisons = [
        compare(study, task, study.headline(task), label, rival)
        for task in study.evaluated_tasks()
        for rival in ("plain instruction", "copy the input")
        if rival in study.groups(task)
        for label in learned(study, task)
    ]
    title = "Do learned prompts beat a plain instruction, and copying the input?"
    return Finding(title, about_headlines(study), comparisons)


def shortlist_or_learning(study: Study) -> Finding:
    untrained = "untrained policy"
    comparisons = []
    for task in study.evaluated_tasks():
        if untrained not in study.groups(task):
            continue
        headline = study.headline(task)
        comparisons.append(compare(study, task, headline, untrained, "no prompt"))
        for label, entry in learned(study, task).items():
            # A variant may start from another policy.
            if entry.has_policy and study.profile.learner(entry) == study.profile.sql:
                comparisons.append(compare(study, task, headline, label, untrained))
    return Finding(
        "How much of the gain is the shortlist's, and how much is learning?",
        f"{about_headlines(study)} The untrained policy writes random prompts from the shortlist, "
        "if there is one. Its gain over no prompt is what such tokens give unchosen. A method's "
        "gain over it is what training and the choice of a checkpoint add.",
        comparisons,
    )


def transfer(study: Study) -> Finding:
    comparisons = []
    for task in study.evaluated_tasks():
        headline = study.headline(task)
        rows = filter(study.is_evaluated, study.transfers(task))
        scores = {row.label: measured(study, [row], headline) for row in rows}
        unprompted = scores.pop("no prompt", None)
        if unprompted is None:
            continue
        model = vars(study.profile.tasks[task].transferred().model)
        measure = f"{headline} on {model.get('path') or Path(model['name']).name}"
        for label, values in scores.items():
            comparisons.append(Comparison(task, measure, label, "no prompt").of(values, unprompted))
    return Finding(
        "Does a prompt transfer to another model?",
        f"{about_headlines(study)} A learner's best prompt is that of its run with the highest "
        "validation score on the model that it was learned for. Each is one prompt (for a "
        "conditioned policy, its most frequent), so intervals are over inputs.",
        comparisons,
    )
