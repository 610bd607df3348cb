"""Three questions that the paper does not ask, answered from saved scores alone."""

from pathlib import Path

from morl_lib.profiles.profile import Entry
from morl_lib.study.findings import PRODUCT, Comparison, Finding, compare, measured
from morl_lib.study.study import Study


def questions(study: Study) -> list[Finding]:
    """Those that the study has the baselines for."""
    asked = (ask(study) for ask in (plain_rivals, shortlist_or_learning, transfer))
    return [finding for finding in asked if finding.comparisons]


def learned(study: Study, task: str) -> dict[str, Entry]:
    """The rows of Table 1 that are not baselines."""
    return {run.label: run.entry for run in study.evaluated_runs(task)}


def plain_rivals(study: Study) -> Finding:
    comparisons = [
        compare(study, task, "product", label, rival)
        for task in study.evaluated_tasks()
        for rival in ("plain instruction", "copy the input")
        if rival in study.groups(task)
        for label in learned(study, task)
    ]
    title = "Do learned prompts beat a plain instruction, and copying the input?"
    return Finding(title, PRODUCT, comparisons)


def shortlist_or_learning(study: Study) -> Finding:
    comparisons, untrained = [], "untrained policy"
    for task in study.evaluated_tasks():
        if untrained in study.groups(task):
            entries = learned(study, task).values()  # a variant may start from another policy
            policies = [
                e.label
                for e in entries
                if e.has_policy and study.profile.learner(e) == study.profile.sql
            ]
            comparisons.append(compare(study, task, "product", untrained, "no prompt"))
            comparisons += [compare(study, task, "product", each, untrained) for each in policies]
    return Finding(
        "How much of the gain is the shortlist's, and how much is learning?",
        f"{PRODUCT} The untrained policy writes random prompts from the shortlist, if there is "
        "one. Its gain over no prompt is what such tokens give unchosen. A method's gain over it "
        "is what training and the choice of a checkpoint add.",
        comparisons,
    )


def transfer(study: Study) -> Finding:
    comparisons = []
    for task in study.evaluated_tasks():
        rows = filter(study.is_evaluated, study.transfers(task))
        products = {row.label: measured(study, [row], "product") for row in rows}
        if (unprompted := products.pop("no prompt", None)) is not None:
            model = study.profile.tasks[task].transferred().model
            name = vars(model).get("path") or Path(vars(model)["name"]).name
            comparisons += [
                Comparison(task, f"product on {name}", label, "no prompt").of(values, unprompted)
                for label, values in products.items()
            ]
    return Finding(
        "Does a prompt transfer to another model?",
        f"{PRODUCT} A learner's best prompt is that of its run with the highest validation product "
        "on the model that it was learned for. Each is one prompt (for a conditioned policy, its "
        "most frequent), so intervals are over inputs.",
        comparisons,
    )
