"""The paper's Table 1 and its five claims, judged from saved scores alone."""

import re
from collections import Counter
from collections.abc import Iterator
from itertools import combinations

import numpy as np
import pandas as pd
import torch

from morl_lib.base.intervals import Estimate
from morl_lib.methods import METHODS
from morl_lib.show.text import Table, quote
from morl_lib.study.findings import PRODUCT, WEAKEST, Claim, Comparison, compare
from morl_lib.study.study import Run, Study
from morl_lib.study.tables import table1

PAPER_OUTPUTS = 12_000 * 8 * 128  # for one run
PAPER_TABLE = {  # its three rewards, product and average
    "style": {
        "average": (19.56, 79.25, 38.28, 30.91, 45.69),
        "product": (34.58, 57.78, 35.11, 36.04, 42.49),
        "hvi": (25.39, 67.91, 38.76, 32.44, 44.02),
        "mgda": (22.37, 66.51, 38.11, 31.16, 42.33),
    },
    "translation": {
        "average": (32.07, 32.00, 46.36, 65.48, 36.81),
        "product": (32.95, 31.70, 46.47, 65.98, 37.04),
        "hvi": (31.18, 30.51, 48.69, 63.21, 36.79),
        "mgda": (31.46, 31.85, 46.03, 62.87, 36.45),
    },
}
TASKS = list(PAPER_TABLE)
GROUP_SIZES = (4, 16, 128)  # outputs for each prompt: this project's, and up to the paper's


def follows_paper(study: Study) -> bool:
    """Whether the profile has the paper's methods, and its tasks with three rewards each."""
    tasks, labels = study.profile.tasks, {entry.label for entry in study.profile.runs}
    return labels >= set(METHODS) and all(t in tasks and len(tasks[t].rewards) == 3 for t in TASKS)


def budget(study: Study) -> int:
    """The most outputs that a run of the paper's methods draws."""
    return max(study.profile.budget(e) for e in study.profile.runs if e.label in METHODS)


def beside_paper(study: Study, task: str) -> Table:
    names = [*study.profile.tasks[task].rewards, "product", "average"]
    paper = pd.DataFrame(PAPER_TABLE[task], index=names).T.map("{:.1f}".format)
    ours = table1(study, task)[names].map("{:.1f}".format)
    cells = ours.reindex(paper.index, fill_value="not run") + " / " + paper
    caption = f"{task.capitalize()}. Each cell is profile {study.profile.name} / the paper."
    return Table(cells.reset_index(names="method"), caption)


def claims(study: Study) -> list[Claim]:
    if not follows_paper(study):
        return []
    judges = (highest_product, collapse, balance, outliers, shared_words)
    return [judge(study) for judge in judges]


def others(method: str) -> list[str]:
    return [other for other in METHODS if other != method]


def highest_product(study: Study) -> Claim:
    return Claim(
        "1. product reaches the highest expected product, on both tasks.",
        PRODUCT,
        [compare(study, t, "product", "product", m) for t in TASKS for m in others("product")],
    )


def collapse(study: Study) -> Claim:
    return Claim(
        "2. average reaches the highest average on style by sacrificing an objective, and "
        "collapses on translation too.",
        "The weakest objective is the lowest of a test input's mean rewards, averaged over inputs. "
        f"Outputs for each input: {study.profile.evaluation.test_samples}. With few of them it is "
        "lower than it would be with the paper's 128.",
        [compare(study, "style", "average", "average", m) for m in others("average")]
        + [compare(study, t, WEAKEST, m, "average") for t in TASKS for m in others("average")],
    )


def balance(study: Study) -> Claim:
    return Claim(
        "3. hvi and product balance the objectives better than mgda.",
        "Balance is measured by the weakest objective, as collapse is.",
        [compare(study, t, WEAKEST, m, "mgda") for t in TASKS for m in ("hvi", "product")],
    )


def outliers(study: Study) -> Claim:
    samples, comparisons = study.profile.evaluation.volume_samples, []
    sizes = [size for size in GROUP_SIZES if size <= samples]
    for task in TASKS:
        names = list(study.profile.tasks[task].rewards)
        clouds = [study.scores(run, "volume")[names] for run in study.evaluated_runs(task)]
        rewards = [cloud.to_numpy().reshape(-1, samples, len(names)) for cloud in clouds]
        for size in sizes:
            moved = {
                method: np.array([[shift(each, method, size) for each in run] for run in rewards])
                for method in METHODS
            }
            for other in others("hvi"):
                measure, decisive = f"% moved, {size} outputs", size == sizes[-1]
                comparison = Comparison(task, measure, "hvi", other, decisive=decisive)
                comparisons.append(comparison.of(moved["hvi"], moved[other], paired=True))
    return Claim(
        "4. hvi is sensitive to one outlying output.",
        "How far each method's reward moves when the output with the highest product is left out. "
        f"Every run's prompt wrote {samples} outputs for each of "
        f"{study.profile.evaluation.volume_inputs} validation inputs, and these are cut into "
        "groups. Intervals are over inputs and all the runs, whatever their method. The "
        "largest groups decide the verdict, and those marked * do not.",
        comparisons or [Comparison("both", "% moved", "hvi", "the others")],
    )


def shift(rewards: np.ndarray, method: str, size: int) -> float:
    """The change in percent when each group of `rewards` `[samples, objectives]` loses its best."""
    groups = torch.tensor(rewards[: len(rewards) // size * size]).unflatten(0, (-1, size))
    ranked = groups.take_along_dim(groups.prod(-1, keepdim=True).argsort(dim=1, stable=True), 1)
    whole, without = METHODS[method](ranked, 1), METHODS[method](ranked[:, :-1], 1)
    return (100 * (whole - without).abs().sum() / whole.sum()).nan_to_num().item()


def shared_words(study: Study) -> Claim:
    return Claim(
        "5. The methods' best prompts share tokens.",
        "Of the pairs of best prompts that differ in both method and seed, the percentage with a "
        "word in common, whatever its case. Chance is the same for prompts of the untrained "
        "policy, and the interval is from 2,000 such draws. Tokens that join in lower case count "
        f"as one word, so some sharing is missed. {' '.join(commonest(study, t) for t in TASKS)}",
        [against_chance(study, task) for task in TASKS],
    )


def best_words(study: Study, task: str) -> dict[Run, set[str]]:
    runs = [run for run in study.evaluated_runs(task) if run.label in METHODS]
    return {run: words(study.summary(run)["best_prompt"]) for run in runs}


def commonest(study: Study, task: str) -> str:
    prompts = best_words(study, task).values()
    counts = Counter(word for prompt in prompts for word in sorted(prompt)).most_common(4)
    shared = ", ".join(f"{count} hold {quote(word)}" for word, count in counts if count > 1)
    return f"Of {len(prompts)} prompts on {task}, {shared or 'no two share a word'}."


def against_chance(study: Study, task: str) -> Comparison:
    """Runs with the same seed start on the same prompts, so they are not paired."""
    best = best_words(study, task)
    pairs = list(unrelated(list(best)))
    comparison = Comparison(task, "% of pairs", "learned", "chance")
    if not pairs or not (untrained := study.groups(task).get("untrained policy")):
        return comparison

    def sharing(prompts: list[set[str]]) -> float:
        return 100 * sum(bool(prompts[i] & prompts[j]) for i, j in pairs) / len(pairs)

    learned = sharing(list(best.values()))
    pool = [words(p) for row in untrained for p in study.scores(row, "test", by="prompt").index]
    draws = np.random.default_rng(0).integers(len(pool), size=(2000, len(best)))
    chance = np.array([sharing([pool[i] for i in draw]) for draw in draws])
    low, high = learned - np.quantile(chance, [0.975, 0.025])
    gap = Estimate(learned - chance.mean(), low, high, np.mean(chance <= learned).item())
    return comparison._replace(first_value=learned, second_value=chance.mean(), gap=gap)


def unrelated(runs: list[Run]) -> Iterator[tuple[int, int]]:
    for (i, one), (j, other) in combinations(enumerate(runs), 2):
        if one.label != other.label and one.seed != other.seed:
            yield i, j


def words(prompt: str) -> set[str]:
    """Tokens may meet with no space, as in `whereinWhereas`."""
    found = re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+|[^\WA-Za-z]+", prompt)
    return {word.lower() for word in found}
